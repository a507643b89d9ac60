"""The kernels that are compiled when the package is built."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from samples import fitted, mixed_frame, raw

from gbtrees.ops.runtime import kernels
from gbtrees.ops.runtime.jit import build
from gbtrees.ops.sums import ordered_means

IS_CHECKED = "NUMBA_BOUNDSCHECK" in os.environ  # then Numba compiles every kernel


def digest_of_fits():
    (X, y), digest = mixed_frame(), hashlib.sha256()
    for task, preset in ("regression", "best"), ("binary", "auto"), ("multiclass", "plain"):
        model = fitted(task, X, y, preset=preset, n_estimators=6, n_bags=2)
        digest.update(raw(model, X).tobytes() + model.shap_values(X[:9]).values.tobytes())
    return digest.hexdigest()


@pytest.mark.skipif(IS_CHECKED, reason="the shipped code is set aside")
def test_every_kernel_is_shipped():
    missing = [kernel.name for kernel in kernels.all_kernels() if not kernel.shipped]
    assert not missing, "Run the tests through make, which compiles what has changed."


def test_the_kernels_are_found_with_the_requirements_of_the_build_alone():
    """Otherwise the install would go on without them."""
    absent = [
        "babel",
        "chardet",
        "narwhals",
        "pandas",
        "pyarrow",
        "scipy",
        "sklearn",
        "threadpoolctl",
    ]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
        "from gbtrees.ops.runtime.kernels import all_kernels; print(len(all_kernels()))"
    )
    n_found = int(subprocess.check_output([sys.executable, "-c", script]))
    assert n_found == len(kernels.all_kernels())


@pytest.mark.skipif(not IS_CHECKED, reason="is for make test-bounds, which compiles them anyway")
def test_numba_gives_the_same_bits_as_the_shipped_code():
    folders = os.pathsep.join(map(str, Path(__file__).parents[:3]))
    script = "import test_shipped; print(test_shipped.digest_of_fits())"
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "0", "PYTHONPATH": folders}
    shipped = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert shipped.strip() == digest_of_fits()


@pytest.mark.skipif(IS_CHECKED, reason="the shipped code is set aside")
def test_shipped_code_declines_arguments_that_it_was_not_compiled_for():
    from gbtrees.model.file.trees import _find_fault

    def call(*arguments):
        return kernels.shipped_code().call(_find_fault.shipped, arguments)

    starts = np.array([0, 2])
    two_roots = np.full((2, 8), -1, np.int32)
    n_buckets = np.array([4])
    n_parents = np.zeros(2, np.int32)
    strided = np.zeros(4, np.int32)[::2]
    for wrong in (n_parents.astype(float), strided, n_parents[None], n_parents.astype(">i4"), None):
        assert call(starts, two_roots, n_buckets, wrong) is NotImplemented
    assert call(starts, two_roots, n_buckets) is NotImplemented
    assert call(starts, two_roots, n_buckets, n_parents) == (1, 0)


def test_code_is_not_taken_for_that_of_other_source():
    edited = kernels.Kernel(ordered_means.function)
    edited.digest = "0" * 12
    assert edited.shipped == []


@pytest.mark.skipif(IS_CHECKED, reason="checked indices are not vectorised")
@pytest.mark.parametrize(
    ("processor", "triple", "register"),
    [
        ("generic", "aarch64-unknown-linux-gnu", ".4s"),
        ("x86-64-v4", "x86_64-unknown-linux-gnu", "%ymm"),
    ],
)
def test_vector_code_compiles_for_neon_and_avx512(processor, triple, register):
    from gbtrees.ops.network import project

    machine = build.machine_for(processor, triple)
    code = machine.emit_assembly(build.optimised(build.source_of(project, 0), machine))
    assert register in code or "%zmm" in code
