"""The Python examples in the README and the docs run."""

import re
from pathlib import Path

import pytest

from gbtrees.training import recipe

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


def run_examples(page):
    names = {}
    for block in EXAMPLES[page]:
        exec(block, names)
    assert any(name.lower().startswith("gbtrees") for name in names)
    return names


@pytest.mark.parametrize("page", [page for page in EXAMPLES if page != "README.md"])
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch, short_probes):
    monkeypatch.chdir(tmp_path)
    # Every step is taken, but with few trees.
    sizes = [size._replace(n_estimators=30) for size in recipe._SIZES]
    monkeypatch.setattr(recipe, "_SIZES", sizes)
    run_examples(page)


def test_the_readmes_examples_run_at_full_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples("README.md")["auc"] == pytest.approx(0.84, abs=0.006)
