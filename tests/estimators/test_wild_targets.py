"""One mistyped target is named by a fit and spoils no update, and a lasting shift is followed."""

import copy

import numpy as np
import pandas as pd
import pytest
from inside import adopt, model_of
from numpy.testing import assert_allclose
from samples import PRESETS, rmse
from sklearn.metrics import log_loss

from gbtrees import GBTreesClassifier, GBTreesRegressor, GBTreesSurvival


def squared(y, predictions):
    return predictions - y, 1.0


def shops(n_rows, seed):
    rng = np.random.default_rng(seed)
    shop = rng.integers(0, 20, n_rows)
    X = pd.DataFrame({"shop": [f"s{code}" for code in shop], "a": rng.normal(size=n_rows)})
    return X, 10 + X["a"].to_numpy() + shop % 3 + 0.3 * rng.normal(size=n_rows)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("loss", ["squared_error", "poisson", "gamma", "quantile", squared])
def test_a_wild_target_in_an_update_does_little_harm(preset, loss):
    fitted = GBTreesRegressor(preset=preset, loss=loss, n_estimators=60).fit(*shops(2000, 0))
    X_test, y_test = shops(1000, 1)
    for n_rows, n_wild, n_trees in [(1, 1, 0), (32, 1, 0), (32, 2, 0), (200, 1, 3)]:
        X, y = shops(n_rows, 2)
        y[:n_wild] = 1e7
        model = copy.copy(fitted).partial_fit(X, y, n_new_trees=n_trees)
        assert rmse(model.predict(X_test), y_test) < 1.3 * rmse(fitted.predict(X_test), y_test)


def test_a_wrong_class_as_the_first_row_of_a_stream_does_little_harm():
    (X, y), (X_test, y_test) = shops(2000, 0), shops(1000, 1)
    model, surest = GBTreesClassifier(n_estimators=60).fit(X, y > 11), y_test.argmax()
    before = log_loss(y_test > 11, model.predict_proba(X_test))
    model.partial_fit(X_test.iloc[[surest]], [False])
    assert log_loss(y_test > 11, model.predict_proba(X_test)) < 1.1 * before


def test_a_model_that_recorded_no_limit_has_one_too():
    model, (X, y) = GBTreesRegressor(n_estimators=60).fit(*shops(2000, 0)), shops(1000, 1)
    adopt(model, model_of(model).with_record(error_limits=None))
    assert rmse(model.partial_fit(X[:32], np.r_[-1e7, y[1:32]]).predict(X), y) < 0.45


def test_each_target_has_its_own_limit():
    X, y = shops(2000, 0)
    y = np.c_[y, 1e6 * y]
    model, batch = GBTreesRegressor(n_estimators=60).fit(X, y), y[:32].copy()
    batch[0, 0] = 1e4
    assert rmse(model.partial_fit(X[:32], batch).predict(X)[:, 0], y[:, 0]) < 0.4


def test_a_wild_survival_time_does_little_harm():
    X, y = shops(2000, 0)
    times = np.c_[np.ones(2000), np.exp(y)]
    model, batch = GBTreesSurvival(loss="aft", n_estimators=60).fit(X, times), times[:8].copy()
    batch[0, 1] = 1e-200
    assert rmse(np.log(model.partial_fit(X[:8], batch).predict(X)), y) < 0.4


@pytest.mark.parametrize("n_rows", [1, 32])
def test_a_lasting_shift_is_followed(n_rows):
    model, (X, y) = GBTreesRegressor(n_estimators=60).fit(*shops(2000, 0)), shops(320, 1)
    for start in range(0, 320, n_rows):
        model.partial_fit(X[start : start + n_rows], y[start : start + n_rows] + 1000)
    assert_allclose(model.predict(X).mean(), y.mean() + 1000, rtol=0.05)


def test_the_rare_large_amounts_of_the_fit_are_not_taken_for_slips():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40_000, 2)), 1000.0 * (rng.random(40_000) < 0.003)
    model = GBTreesRegressor(n_estimators=20).fit(X[:10_000], y[:10_000])
    assert model_of(model).record.error_limits.least[0] >= 1000


@pytest.mark.parametrize("wild", [[1e6], [-1e200], [1e6, -3e5]])
def test_a_wild_target_in_a_fit_is_named_with_the_losses_that_it_would_not_sway(wild):
    (X, y), (X_test, y_test) = shops(1000, 0), shops(1000, 1)
    y[5 : 5 + len(wild)] = wild
    with pytest.warns(UserWarning, match="in row 5, so far out.*huber"):
        GBTreesRegressor(n_estimators=10).fit(X, y)
    for loss in ("huber", "absolute_error"):
        model = GBTreesRegressor(loss=loss, n_estimators=60).fit(X, y)
        assert rmse(model.predict(X_test), y_test) < 0.44


@pytest.mark.filterwarnings("ignore:y holds")
def test_a_rare_sale_day_keeps_its_size():
    day = np.arange(1095)
    X = pd.DataFrame({"is_sale": day % 365 == 300, "weekday": day % 7})
    y = np.where(X["is_sale"], 5000, 100) + np.random.default_rng(0).normal(0, 5, 1095)
    assert GBTreesRegressor().fit(X, y).predict(X[300:301])[0] > 3500


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_far_group_gives_no_warning():
    X, y = shops(1000, 0)
    X.loc[:19, "a"], y[:20] = 50, 1e4
    assert GBTreesRegressor().fit(X, y).predict(X[:20]).min() > 9000
