"""What release 0.1.0 stored opens, gives the same answers, and trains further."""

import json
import pickle
import shutil
import warnings

import numpy as np
import pytest
import release_fixtures as release
from numpy.testing import assert_allclose, assert_array_equal

import gbtrees

ANSWERS = json.loads((release.FOLDER / "answers.json").read_text())


def assert_answers(model, expected):
    found = release.answers(model)
    assert found.keys() == expected.keys()
    for method, values in expected.items():
        if np.asarray(values).dtype.kind == "f":  # exp differs in its last bit between machines
            assert_allclose(found[method], values, rtol=1e-12, err_msg=method)
        else:
            assert_array_equal(found[method], values, err_msg=method)


def opened(name, suffix):
    path = release.FOLDER / f"{name}.{suffix}"
    return gbtrees.load(path) if suffix == "gbt" else pickle.loads(path.read_bytes())


@pytest.mark.parametrize("suffix", ["gbt", "pickle"])
@pytest.mark.parametrize("preset", release.PRESETS)
@pytest.mark.parametrize("task", release.TASKS)
def test_a_model_gives_its_answers_also_when_saved_again(task, preset, suffix, tmp_path):
    model, expected = opened(f"{task}_{preset}", suffix), ANSWERS[f"{task}_{preset}"]
    assert_answers(model, expected)
    model.save(tmp_path / "again.gbt")
    assert_answers(gbtrees.load(tmp_path / "again.gbt"), expected)


@pytest.mark.parametrize("suffix", ["gbt", "pickle"])
@pytest.mark.parametrize("preset", release.PRESETS)
@pytest.mark.parametrize("task", release.TASKS)
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_model_trains_further(task, preset, suffix):
    _, own, first_rows = release.task(task)
    model = opened(f"{task}_{preset}", suffix).set_params(**own)
    losses = model.history_["train"]
    with warnings.catch_warnings():
        if task == "cox":  # its times count to the last bit, in which exp differs between machines
            warnings.filterwarnings("ignore", "warm_start got other rows")
        model.set_params(warm_start=True, n_estimators=12).fit(**first_rows)
    assert len(model.history_["train"]) == 12
    assert model.history_["train"][-1] < losses[-1]

    model, rows = opened(f"{task}_{preset}", suffix).set_params(**own), release.task(task, 2)[2]
    before = model.score(**rows)
    assert model.partial_fit(**rows, n_new_trees=10).score(**rows) > before


@pytest.mark.parametrize("name", release.CHECKPOINTS)
def test_an_interrupted_checkpoint_resumes_where_it_stopped(name, tmp_path):
    model = opened(name, "gbt")
    assert model.n_trees_ == 14
    assert_array_equal(model.predict(release.new_rows()), ANSWERS[name]["so far"])
    shutil.copy(release.FOLDER / f"{name}.gbt", tmp_path / "checkpoint.gbt")
    with release.counting_trees() as grown:
        resumed = release.checkpointed_fit(name, tmp_path)
    n_checked = 4 * (name == "checkpoint_with_functions")  # grown again, to notice an edit
    assert len(grown) == 30 - 14 + n_checked
    assert_array_equal(resumed.predict(release.new_rows()), ANSWERS[name]["unbroken"]["predict"])
