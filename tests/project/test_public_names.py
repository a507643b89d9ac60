import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import gbtrees

MODULES = gbtrees, gbtrees.ops, gbtrees.embedding, gbtrees.mlflow
NAMED = [getattr(module, name) for module in MODULES for name in module.__all__]
MEMBERS = [
    member.fget if isinstance(member, property) else member
    for one in filter(inspect.isclass, NAMED)
    for name, member in inspect.getmembers(one)
    if name[0] != "_" and not name.startswith("set_")
]
PUBLIC = {
    one.__qualname__: one
    for one in NAMED + MEMBERS
    if callable(one) and getattr(one, "__module__", "").startswith("gbtrees")
}


def test_completion_offers_no_internal_module():
    for module in MODULES:
        assert [name for name in dir(module) if name[0] != "_"] == sorted(module.__all__)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_names_every_parameter_and_its_examples_run(name, tmp_path, monkeypatch):
    text = inspect.getdoc(PUBLIC[name])
    parameters = set(inspect.signature(PUBLIC[name]).parameters) - {"self", "_rows"}
    assert text and not parameters - set(re.findall(r"\w+", text))
    monkeypatch.chdir(tmp_path)
    examples = doctest.DocTestParser().get_doctest(
        text, {"np": np, name: PUBLIC[name]}, name, None, 0
    )
    assert not doctest.DocTestRunner().run(examples).failed


def test_only_the_estimators_know_their_private_attributes():
    package = Path(gbtrees.__file__).parent
    private = [
        name for name in dir(gbtrees.GBTreesRegressor) if re.fullmatch("_[A-Za-z_]*[^_]", name)
    ]
    pattern = re.compile(rf"(?<!self)\.({'|'.join(private)}|_fitted_state)\b")
    outside = (path for path in package.rglob("*.py") if path.parent.name != "estimators")
    assert [path.name for path in outside if pattern.search(path.read_text("utf-8"))] == []
