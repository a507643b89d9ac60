from pathlib import Path

import gbtrees.ops
from gbtrees.ops.runtime.compiler import source_digest
from gbtrees.ops.statistics import ordered_means


def test_an_edit_in_any_folder_changes_the_digest(tmp_path):
    (tmp_path / "grow" / "inner").mkdir(parents=True)
    digests = {source_digest(tmp_path)}
    for name in ("a.py", "grow/b.py", "grow/inner/c.py"):
        (tmp_path / name).write_text("x = 1")
        digests.add(source_digest(tmp_path))
    assert len(digests) == 4


def test_a_kernels_cache_is_named_after_all_the_kernels_source():
    digest = source_digest(Path(gbtrees.ops.__file__).parent)
    assert ordered_means.py_func.__qualname__.endswith(digest)
