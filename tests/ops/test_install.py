"""Installs that are out of the ordinary, and builds on machines that are short of memory."""

import compileall
import os
import shutil
import subprocess
import sys
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest
from llvmlite import binding
from samples import fitted, numbers

import gbtrees
from gbtrees.ops.runtime import kernels
from gbtrees.ops.runtime.jit import build, compiler
from gbtrees.ops.sums import ordered_means

pytestmark = pytest.mark.skipif(
    "NUMBA_BOUNDSCHECK" in os.environ, reason="the shipped code is set aside"
)


@pytest.fixture
def package(tmp_path):
    """A copy of the package, which Python imports when it is run in `tmp_path`."""
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(gbtrees.__file__).parent, tmp_path / "gbtrees", ignore=ignored)


def run_beside(package, script):
    check = f"import gbtrees; assert gbtrees.__file__.startswith({str(package)!r})\n"
    command = [sys.executable, "-c", check + script]
    done = subprocess.run(command, cwd=package.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_numba_takes_the_place_of_a_compiled_module_that_does_not_load(package):
    for module in package.rglob("_shipped.*"):
        module.write_bytes(b"built for another system")
    script = """import numpy as np
from gbtrees.ops.sums import ordered_means
rows, ones, means = np.arange(2), np.ones(2, np.float32), np.empty(2)
sums = np.zeros((1, 2), np.int64)
ordered_means(np.zeros(2, np.int32), ones, ones, rows, rows + 1, 0.0, 1.0, sums, means)
print(means.tolist())"""
    done = run_beside(package, script)
    assert done.stdout.strip() == "[0.0, 0.5]"
    assert "do not load" in done.stderr


def test_a_package_of_bytecode_alone_runs_its_shipped_kernels(package):
    X, y = numbers(200)
    model = fitted("regression", X, y, n_estimators=3)
    model.save(package.parent / "model.gbt")
    assert compileall.compile_dir(package, legacy=True, quiet=1)
    for source in list(package.rglob("*.py")):
        source.unlink()
    script = f"""import sys, numpy
print(float(gbtrees.load_predictor("model.gbt").predict(numpy.array({X[:1].tolist()}))[0]))
assert "numba" not in sys.modules"""
    assert float(run_beside(package, script).stdout) == model.predict(X[:1])[0]


@pytest.mark.parametrize(
    ("n_cores", "gibibytes", "expected"), [(64, 256, 8), (2, 256, 2), (64, 2, 2), (64, 0.5, 1)]
)
def test_a_build_keeps_within_the_cores_and_the_memory(n_cores, gibibytes, expected, monkeypatch):
    monkeypatch.setattr(build.joblib, "cpu_count", lambda: n_cores)
    monkeypatch.setattr(build, "memory_limit", lambda: gibibytes * 2**30)
    assert build.count_processes() == expected


def test_a_build_whose_worker_is_killed_goes_on_with_one(tmp_path, monkeypatch):
    def write_missing(folder, files, triple, n_processes):
        if n_processes > 1:
            raise BrokenProcessPool

    monkeypatch.setattr(build, "_write_missing", write_missing)
    monkeypatch.setattr(build, "count_processes", lambda: 8)
    build.build(tmp_path, ["generic"], binding.get_process_triple())
    assert ordered_means.symbol(0, "generic") in (tmp_path / "kernels.h").read_text()


def test_a_numba_that_lays_arrays_out_otherwise_fails_the_build(monkeypatch):
    monkeypatch.setattr(compiler, "_ARRAY_FIELDS", ("data", "shape"))
    with pytest.raises(RuntimeError, match="Numba's arrays"):
        compiler.source_of(ordered_means, 0)


@pytest.mark.skipif(not binding.get_process_triple().startswith("x86_64"), reason="is for x86-64")
def test_the_best_instruction_set_is_the_one_that_llvm_finds():
    features = binding.get_host_cpu_features()
    expected = build.X86[features["avx2"] + features["avx512vl"]]
    assert kernels.shipped_code().instruction_sets()[0] == expected
