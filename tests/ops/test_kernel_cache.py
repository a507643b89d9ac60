import errno
from pathlib import Path

import numba
import pytest

from gbtrees.ops.runtime.kernels import Kernel, source_digest
from gbtrees.ops.sums import ordered_means


def test_an_edit_in_any_folder_changes_the_digest(tmp_path):
    (tmp_path / "grow" / "inner").mkdir(parents=True)
    digests = {source_digest(tmp_path)}
    for name in ("a.py", "grow/b.py", "grow/inner/c.py"):
        (tmp_path / name).write_text("x = 1")
        digests.add(source_digest(tmp_path))
    assert len(digests) == 4


def test_a_kernels_cache_is_named_after_its_source():
    assert (
        kernel := Kernel(ordered_means.function)
    ).digest in kernel.dispatcher.py_func.__qualname__


@pytest.fixture
def new_kernel(tmp_path, monkeypatch):
    """Call it for one kernel as a new process would find it, with its cache in `tmp_path`."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def make():
        def double(x):
            return 2 * x

        return Kernel(double).dispatcher

    return make


def is_loaded(double, x):
    n_hits = sum(double.stats.cache_hits.values())
    assert double(x) == 2 * x
    return sum(double.stats.cache_hits.values()) > n_hits


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda b: b[: len(b) // 2], lambda b: b[:900] + b"!" * 99 + b[999:]]
)
def test_a_damaged_entry_is_compiled_again_and_repaired(new_kernel, tmp_path, damage):
    assert not is_loaded(new_kernel(), 3)
    (path,) = tmp_path.rglob("*.nbc")
    path.write_bytes(damage(path.read_bytes()))
    assert not is_loaded(new_kernel(), 3)
    assert is_loaded(new_kernel(), 3)


def test_a_failed_write_is_harmless_and_leaves_nothing(new_kernel, tmp_path, monkeypatch):
    def fill_the_disk(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    assert not is_loaded(new_kernel(), 3)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_an_entry_is_never_taken_for_that_of_other_types(new_kernel, tmp_path):
    assert not is_loaded(new_kernel(), 3) and not is_loaded(new_kernel(), 0.25)
    assert is_loaded(new_kernel(), 3) and is_loaded(new_kernel(), 0.25)
    first, other = tmp_path.rglob("*.nbc")
    first.write_bytes(other.read_bytes())
    assert is_loaded(new_kernel(), 3) + is_loaded(new_kernel(), 0.25) == 1
