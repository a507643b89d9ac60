"""The notebooks run in a real kernel, and are stored with clean outputs."""

import re
from pathlib import Path

import nbformat
import pytest
from absent_peers import ABSENT, skip_for
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
each_notebook = pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem
)

# Run first, so that every step is taken but with few trees.
FEW_ROUNDS = """
import sys
from functools import partial

sys.path.insert(0, "..")

from benchmarks import measure
from gbtrees.training import recipe
from gbtrees.training import config, tuning

measure.BATCH_CELLS = 1
recipe._SIZES = [size._replace(n_estimators=30) for size in recipe._SIZES]
_brief = tuning.ProbeSettings().parameters | {"n_estimators": 4}
_short = config.tuned(probes={"parameters": _brief})
_short.__enter__()
"""
FEW_ROUNDS_OF_CATBOOST = """
import catboost

for name in ("CatBoostClassifier", "CatBoostRegressor"):
    setattr(catboost, name, partial(getattr(catboost, name), iterations=30))
"""


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def outputs(notebook):
    return [output for cell in code_cells(notebook) for output in cell.outputs]


def count_pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@each_notebook
def test_notebook_runs_and_draws_its_pictures(path, tmp_path, monkeypatch):
    # The repository's layout, so that the files which a notebook writes stay out of the real one.
    (tmp_path / "notebooks").mkdir()
    for name in ("benchmarks", "datasets"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path / "notebooks")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    n_stored = count_pictures(notebook)
    code = "".join(cell.source for cell in code_cells(notebook))
    for peer in ABSENT:
        if peer in code:
            skip_for(peer)
    preamble = FEW_ROUNDS if "catboost" in ABSENT else FEW_ROUNDS + FEW_ROUNDS_OF_CATBOOST
    notebook.cells.insert(0, nbformat.v4.new_code_cell(preamble))
    NotebookClient(notebook, timeout=600).execute()
    assert count_pictures(notebook) == n_stored > 0


@each_notebook
def test_notebook_is_stored_small_and_after_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    for output in outputs(notebook):
        assert output.output_type != "error"
        assert output.get("name") != "stderr"
        views = [view for kind, view in output.get("data", {}).items() if kind.startswith("text/")]
        text = " ".join([output.get("text", ""), *views])
        assert not re.search(r"site-packages|/(home|Users|tmp|work)/", text)
    assert path.stat().st_size < 400_000


@each_notebook
def test_notebook_is_listed_and_its_links_lead_somewhere(path):
    assert f"({path.name})" in path.with_name("README.md").read_text(encoding="utf-8")
    cells = nbformat.read(path, as_version=4).cells
    prose = " ".join(cell.source for cell in cells if cell.cell_type == "markdown")
    assert [x for x in re.findall(r"\]\(([^)#]+)", prose) if not (path.parent / x).exists()] == []
