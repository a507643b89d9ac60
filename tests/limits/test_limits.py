import json
import subprocess
import sys
import warnings

import numpy as np
import pytest
import refusals
from inside import assert_same_model
from samples import estimator_for, fitted, numbers

from benchmarks.limits.__main__ import main
from gbtrees.backends import workspace
from gbtrees.ops.runtime import job_board


@pytest.fixture(scope="module")
def errors():
    return json.loads(subprocess.check_output([sys.executable, refusals.__file__], timeout=600))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on a process")
@pytest.mark.parametrize("words", refusals.CASES)
def test_past_a_limit_the_refusal_is_clear_and_cheap(errors, words):
    assert words in errors[words]


def test_many_classes_need_two_rows_each_unless_they_are_listed():
    X, labels = np.arange(300.0)[:, None], np.arange(300)
    assert len(fitted("labels", X, labels // 2, n_estimators=1).classes_) == 150
    assert len(fitted("labels", X[:100], labels[:100], n_estimators=1).classes_) == 100
    model = estimator_for("labels", n_estimators=1)
    with pytest.raises(ValueError, match="GBTreesRegressor"):
        model.fit(X, labels)
    assert len(model.partial_fit(X, labels, classes=labels).classes_) == 300


def test_an_oblivious_level_too_large_to_hold_is_grown_depthwise(monkeypatch):
    X, y = numbers()
    monkeypatch.setattr(workspace, "_LEVEL_BYTES", 100_000)
    with pytest.warns(UserWarning, match="Depthwise trees are grown instead"):
        found = fitted("regression", X, y, grow_policy="oblivious")
    assert_same_model(found, fitted("regression", X, y))
    with warnings.catch_warnings(action="error"):
        fitted("regression", X, y, grow_policy="oblivious", max_depth=2)


@pytest.mark.parametrize("n_jobs", [1, 8])
def test_the_limit_on_cells_is_the_same_for_any_thread_count(monkeypatch, n_jobs):
    X, y = numbers(20_000, 3)
    monkeypatch.setattr(job_board, "MAX_ITEMS", 66)
    assert fitted("regression", X, y, n_estimators=1, n_jobs=n_jobs).n_trees_ == 1
    monkeypatch.setattr(job_board, "MAX_ITEMS", 65)
    with pytest.raises(ValueError, match="too many for one process"):
        fitted("regression", X, y, n_estimators=1, n_jobs=n_jobs)


def test_the_benchmark_reports_every_dimension(capsys):
    main(["--rows=100", "--columns=3", "--levels=8", "--classes=2", "--presets", "plain"])
    report = capsys.readouterr().out
    for larger in ("1,000 rows", "30 columns", "80 levels", "20 classes"):
        assert f"| {larger} |" in report
