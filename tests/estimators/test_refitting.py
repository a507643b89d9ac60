import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from inside import assert_same_model
from numpy.testing import assert_array_equal
from samples import PRESETS, TASKS, estimator_for, fitted, mixed_frame, numbers, rmse, target_for
from sklearn.exceptions import NotFittedError

from gbtrees.training import booster


@settings(max_examples=30)
@given(
    task=st.sampled_from(TASKS),
    make_table=st.sampled_from([numbers, mixed_frame]),
    first=st.integers(1, 9),
    is_weighted=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "grow_policy": st.sampled_from(["depthwise", "leafwise", "mixed"]),
            "subsample": st.sampled_from([1.0, 0.5]),
            "n_bags": st.integers(1, 3),
            "early_stopping": st.booleans(),
            "n_iter_no_change": st.integers(1, 3),
            "learning_rate": st.sampled_from([0.1, 0.9]),
            "random_state": st.integers(0, 9),
        }
    ),
)
def test_a_warm_start_equals_one_long_fit(task, make_table, first, is_weighted, options):
    X, y = make_table(300)
    weights = 0.5 + np.arange(300) % 3 if is_weighted else None
    model = fitted(task, X, y, weights, n_estimators=first, warm_start=True, **options)
    model.set_params(n_estimators=10).fit(X, target_for(task, y), weights)
    assert_same_model(model, fitted(task, X, y, weights, **options))


@pytest.mark.parametrize("task", TASKS)
def test_a_warm_start_of_the_default_recipe_equals_one_long_fit_after_a_pickle(task):
    X, y = mixed_frame()
    options = {"preset": "auto", "learning_rate": 0.2}
    model = fitted(task, X, y, n_estimators=4, warm_start=True, **options)
    model = pickle.loads(pickle.dumps(model)).set_params(n_estimators=10)
    assert_same_model(model.fit(X, target_for(task, y)), fitted(task, X, y, **options))


@pytest.mark.parametrize("preset", PRESETS)
def test_a_warm_start_with_no_more_rounds_changes_nothing(preset):
    X, y = mixed_frame()
    model = fitted("regression", X, y, preset=preset, warm_start=True, random_state=None)
    before = pickle.loads(pickle.dumps(model))
    assert_same_model(model.fit(X, y), before)


def test_a_warm_start_keeps_the_old_trees_and_learns_from_new_rows():
    (X, y), (new_X, new_y) = numbers(), numbers(seed=1)
    model = fitted("regression", X, y, warm_start=True)
    before = model.predict(X)
    model.set_params(n_estimators=30, learning_rate=0.3).fit(new_X, new_y + 5)
    assert_array_equal(list(model.staged_predict(X))[9], before)
    assert rmse(model.predict(X), y + 5) < 1


@pytest.mark.parametrize("preset", PRESETS)
def test_a_warm_start_takes_new_levels_and_remembers_absent_ones(preset):
    (X, y), (new_X, new_y) = mixed_frame(), mixed_frame(seed=1)
    new_X["town"] = new_X["town"].replace("riga", "paris")
    model = fitted("regression", X, y, preset=preset, learning_rate=0.3, warm_start=True)
    model.set_params(n_estimators=12).fit(new_X, new_y)
    riga, doha = (model.predict(X.assign(town=town)).mean() for town in ("riga", "doha"))
    assert riga > doha + 3


def test_a_warm_start_may_begin_to_validate():
    X, y = numbers()
    model = fitted("regression", X, y, warm_start=True)
    history = model.set_params(n_estimators=15).fit(X, y, X_val=X, y_val=y).history_
    assert np.isnan(history["validation"][:10]).all()
    assert_array_equal(history["validation"][10:], history["train"][10:])


@pytest.mark.parametrize(
    "change",
    [
        {"n_estimators": 5},
        {"n_bags": 2},
        {"max_bins": 9},
        {"derived_features": True},
        {"categorical_features": [0]},
    ],
    ids=str,
)
def test_a_warm_start_refuses_what_it_cannot_continue(change):
    X, y = numbers()
    model = fitted("regression", X, y, warm_start=True)
    with pytest.raises(ValueError, match=next(iter(change))):
        model.set_params(**change).fit(X, y)


@pytest.mark.parametrize(
    "first",
    [{"early_stopping": False}, {"random_state": 1}, {"validation_fraction": 0.3}, {}],
    ids=str,
)
def test_a_warm_start_does_not_calibrate_on_rows_that_it_trained_on(first):
    X, y = numbers()
    later = {"early_stopping": True, "random_state": 0, "validation_fraction": 0.25}
    model = estimator_for(warm_start=True, **later | first)
    model = pickle.loads(pickle.dumps(model.fit(X, y, **{} if first else {"X_val": X, "y_val": y})))
    with pytest.warns(UserWarning, match="holds out rows that the first fit trained on"):
        model.set_params(n_estimators=15, **later).fit(X, y)
    with pytest.raises(ValueError, match="no calibration"):
        model.predict_interval(X)


def test_a_warm_start_refuses_a_new_class_or_other_columns():
    X, y = numbers()
    model = fitted("binary", X, y, warm_start=True)
    with pytest.raises(ValueError, match="classes"):
        model.fit(X, target_for("multiclass", y))
    with pytest.raises(ValueError, match="features"):
        model.fit(X[:, :3], target_for("binary", y))


def test_a_second_fit_forgets_the_first():
    X, y = numbers()
    model = fitted("multiclass", *mixed_frame()).fit(X, target_for("binary", y))
    assert_same_model(model, fitted("binary", X, y))
    assert not hasattr(model, "feature_names_in_")


def test_a_failed_first_fit_leaves_no_fitted_attribute():
    X, y = numbers()
    model = estimator_for("binary")
    with pytest.raises(ValueError, match="continuous"):
        model.fit(X, y)
    assert not any(hasattr(model, name) for name in ("classes_", "n_features_in_", "params_"))
    with pytest.raises(NotFittedError):
        model.predict(X)


@pytest.mark.parametrize("warm_start", [False, True])
@pytest.mark.parametrize("n_jobs", [1, 3])
def test_a_fit_that_fails_midway_leaves_the_earlier_model(monkeypatch, warm_start, n_jobs):
    X, y = mixed_frame()
    model = fitted("regression", X, y, n_bags=3, warm_start=warm_start, n_jobs=n_jobs)
    before, grow_tree, calls = pickle.loads(pickle.dumps(model)), booster.grow_tree, []

    def failing(*arguments):
        calls.append(None)
        if len(calls) > 4:
            raise MemoryError
        return grow_tree(*arguments)

    monkeypatch.setattr(booster, "grow_tree", failing)
    with pytest.raises(MemoryError):
        model.set_params(n_estimators=20).fit(*mixed_frame(seed=1))
    assert_same_model(model, before)
    assert_array_equal(model.predict(X), before.predict(X))
