"""The parameter reference matches the docstrings, and the switching guide the error messages."""

import inspect
import re
import runpy
from pathlib import Path

import pytest
from inside import config_of

import gbtrees
from gbtrees.interop.parameter_names import DIALECTS, NO_COUNTERPART, by_name
from gbtrees.tasks.losses.custom import CUSTOM

DOCS = Path(__file__).parents[2] / "docs"
WRITER = runpy.run_path(str(DOCS / "write_parameters.py"))
ESTIMATORS = WRITER["ESTIMATORS"]


def rows_under(page, *headings):
    """The cells of the tables in these sections, without their headers."""
    text = (DOCS / page).read_text(encoding="utf-8")
    sections = [text.split(f"\n## {heading}\n")[1].split("\n## ")[0] for heading in headings]
    lines = [line for section in sections for line in re.findall(r"^\|(.*)\|$", section, re.M)[2:]]
    return [[cell.strip() for cell in line.split("|")] for line in lines]


def code_in(*cells):
    return re.findall(r"`([^`]+)`", " ".join(cells))


def errors_for(name):
    """What the constructor, `set_params` and `fit` each say to a keyword."""
    model = gbtrees.GBTreesRegressor()
    for call in (type(model), model.set_params, lambda **given: model.fit([[0]], [0], **given)):
        with pytest.raises((TypeError, ValueError)) as caught:
            call(**{name: 1})
        yield str(caught.value)


RENAMED = [
    (code_in(row[0]), code_in(*row[1:4]))
    for row in rows_under("switching.md", "Parameters", "Arguments of `fit`")
]


def test_the_parameter_reference_is_current():
    is_current = WRITER["PAGE"].read_text(encoding="utf-8") == WRITER["page"]()
    assert is_current, "Run: python docs/write_parameters.py"


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_the_reference_has_every_parameter_with_its_default(estimator):
    rows = rows_under("parameters.md", "Every estimator", f"`{estimator.__name__}`")
    listed = {name: eval(*code_in(row[2])) for row in rows for name in code_in(row[0])}
    assert listed == estimator().get_params()


@pytest.mark.parametrize("name", ["fit", "partial_fit", "compress", "cross_fit", "ClusterSpec"])
def test_the_reference_has_every_argument(name):
    function = getattr(gbtrees, name, None) or getattr(gbtrees.GBTreesRegressor(), name)
    listed = code_in(*(row[0] for row in rows_under("parameters.md", f"`{name}`")))
    assert sorted(listed) == sorted(inspect.signature(function).parameters)


def test_every_alias_of_import_params_gets_an_error_that_names_a_parameter_of_the_guide():
    in_guide = {name for ours, _ in RENAMED for name in ours}
    parameters = set().union(*(estimator().get_params() for estimator in ESTIMATORS))
    for dialect in DIALECTS.values():
        aliases = " ".join(names for names, _ in dialect.names.values()).split()
        for name in set(aliases) - parameters - by_name(NO_COUNTERPART).keys():
            for error in errors_for(name):
                assert re.search(r"In gbtrees, use (\w+)", error)[1] in in_guide


@pytest.mark.parametrize(("ours", "theirs"), RENAMED, ids=[ours[0] for ours, _ in RENAMED])
def test_another_librarys_name_gets_an_error_that_names_ours(ours, theirs):
    real = {"set_callbacks", *inspect.signature(ESTIMATORS[0].fit).parameters}
    assert set(ours) <= real.union(*(estimator().get_params() for estimator in ESTIMATORS))
    for name in set(theirs) - set(ours):
        for error in errors_for(name):
            assert set(ours) <= set(re.findall(r"\w+", error.partition("In gbtrees, use")[2]))


def test_a_name_with_no_counterpart_gets_the_guides_advice():
    rows = rows_under("switching.md", "Parameters with no counterpart")
    listed = {" ".join(code_in(names)): advice.replace("`", "") for names, advice in rows}
    assert listed == NO_COUNTERPART
    for names, advice in listed.items():
        assert all(error.endswith(advice) for name in names.split() for error in errors_for(name))


def test_the_guide_lists_every_loss():
    listed = {tuple(code_in(*row[:2])) for row in rows_under("switching.md", "Losses")}
    losses = {
        (one.__name__, f'"{loss}"')
        for one in ESTIMATORS
        for loss in config_of(one()).problem.losses
    }
    assert listed == {pair for pair in losses if pair[1] != f'"{CUSTOM}"'}


def test_query_sizes_are_not_passed_off_as_query_ids():
    assert all("not the sizes" in error for error in errors_for("group"))


def test_a_parameter_given_to_fit_is_sent_to_the_constructor():
    with pytest.raises(TypeError, match="'verbose' is a parameter of the model"):
        gbtrees.GBTreesRegressor().fit([[0]], [0], verbose=False)


def test_the_manual_has_a_reference_for_every_public_name():
    text = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("api*.md"))
    assert sorted(re.findall(r"^::: gbtrees\.(\w+)$", text, re.M)) == sorted(gbtrees.__all__)
