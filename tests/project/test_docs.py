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


@pytest.mark.parametrize("page", EXAMPLES)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch, short_probes):
    monkeypatch.chdir(tmp_path)
    # Every step is taken, but with few trees.
    monkeypatch.setattr(recipe, "_SIZES", [one._replace(n_estimators=30) for one in recipe._SIZES])
    names = {}
    for block in EXAMPLES[page]:
        exec(block, names)
    assert any(name.lower().startswith("gbtrees") for name in names)
