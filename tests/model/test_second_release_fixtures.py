"""What release 0.2.0 stored opens, gives the same answers, and trains further."""

import json
import pickle
import shutil

import numpy as np
import pytest
import second_release_fixtures as release
from numpy.testing import assert_allclose

import gbtrees

ANSWERS = json.loads((release.FOLDER / "answers.json").read_text())
STORED = [(kind, suffix) for kind in release.KINDS for suffix in ("gbt", "pickle")]


def opened(name, suffix="gbt"):
    path = release.FOLDER / f"{name}.{suffix}"
    return gbtrees.load(path) if suffix == "gbt" else pickle.loads(path.read_bytes())


def assert_answers(model, kind):
    found = release.answers(model, kind)
    assert found.keys() == ANSWERS[kind].keys()
    for method, values in ANSWERS[kind].items():
        assert_allclose(found[method], values, rtol=1e-12, err_msg=method)


@pytest.mark.parametrize(("kind", "suffix"), STORED)
def test_a_model_gives_its_answers(kind, suffix):
    assert_answers(opened(kind, suffix), kind)


@pytest.mark.parametrize("kind", release.KINDS)
def test_a_model_gives_its_answers_when_saved_again(kind, tmp_path):
    opened(kind).save(tmp_path / "again.gbt")
    assert_answers(gbtrees.load(tmp_path / "again.gbt"), kind)


@pytest.mark.parametrize(("kind", "suffix"), STORED)
def test_a_model_learns_from_new_rows(kind, suffix):
    X, y = release.rows_of(kind, n_rows=600, seed=9, first_day=300)
    X = release.as_categories(X) if kind == "imported" else X
    model = opened(kind, suffix)
    before = model.score(X, y)
    assert model.partial_fit(X, y, n_new_trees=10).score(X, y) > before


@pytest.mark.parametrize("kind", ["text", "forecast", "sets"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_warm_start_adds_rounds(kind):
    model = opened(kind)
    losses = model.history_["train"]
    model.set_params(warm_start=True, n_estimators=20).fit(*release.rows_of(kind))
    assert len(model.history_["train"]) == 20
    assert model.history_["train"][-1] < losses[-1]


@pytest.mark.parametrize("kind", release.CHECKPOINTS)
def test_a_checkpoint_opens_as_the_model_so_far(kind):
    predictions = opened(f"{kind}_checkpoint").predict(release.new_rows(kind))
    assert_allclose(predictions, ANSWERS[f"{kind}_checkpoint"]["predict"], rtol=1e-12)


@pytest.mark.parametrize("kind", release.CHECKPOINTS)
def test_a_checkpoint_resumes_to_the_model_of_the_unbroken_fit(kind, tmp_path):
    shutil.copy(release.FOLDER / f"{kind}_checkpoint.gbt", tmp_path / "checkpoint.gbt")
    resumed = release.checkpointed_fit(kind, tmp_path)
    rows = release.new_rows(kind)
    # A checkpoint holds the ordinary trees. The forecast is learned after them, as it is today.
    is_earlier = rows["day"] <= resumed.forecast_["end"] if kind == "forecast" else slice(None)
    expected = np.array(ANSWERS[kind]["predict"])
    assert_allclose(resumed.predict(rows)[is_earlier], expected[is_earlier], rtol=1e-12)
