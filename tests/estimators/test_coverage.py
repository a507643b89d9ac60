"""Intervals and sets hold their coverage in parts of a table, and in a stream."""

import pickle

import numpy as np
import pytest
from inside import calibration_of
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from gbtrees import GBTreesClassifier, GBTreesRegressor, GBTreesSurvival

rng = np.random.default_rng


def are_inside(bounds, y):
    return (bounds[:, 0] <= y) & (y <= bounds[:, 1])


def test_where_most_targets_are_zero_intervals_start_there_and_are_narrow():
    r = rng(78)
    X = r.normal(size=(16_000, 4))
    y = (r.random(16_000) < 0.09 * np.exp(0.3 * X[:, 0])) * r.lognormal(7, 1, 16_000)
    model = GBTreesRegressor(loss="tweedie").fit(X[:8000], y[:8000])
    usual, wide = (model.predict_interval(X[8000:], coverage) for coverage in (0.8, 0.97))
    assert not usual[:, 0].any() and usual[:, 1].mean() < 1.5 * y.mean()
    assert_allclose(are_inside(wide, y[8000:]).mean(), 0.97, atol=0.01)


def test_coverage_holds_in_each_fifth_of_the_predictions():
    r = rng(1)
    X = r.uniform(size=(16_000, 2))
    errors = np.where(
        X[:, 0] < 0.4, r.uniform(-1, 1, 16_000), r.standard_t(2, 16_000) * X[:, 0] ** 4
    )
    y = 20 * X[:, 0] + errors
    model = GBTreesRegressor().fit(X[:6000], y[:6000])
    is_inside = are_inside(model.predict_interval(X[6000:]), y[6000:])
    fifths = np.array_split(is_inside[np.argsort(model.predict(X[6000:]))], 5)
    assert_allclose([fifth.mean() for fifth in fifths], 0.91, atol=0.05)


def test_sets_cover_each_class_on_request():
    r = rng(2)
    X = r.normal(size=(16_000, 3))
    y = np.digitize(X[:, 0] + r.normal(size=16_000), [0, 2.3])
    y[0] = 3
    model = GBTreesClassifier(n_estimators=60).fit(X[:6000], y[:6000])
    usual, apart = (model.predict_set(X[6000:], by_class=flag) for flag in (False, True))
    assert usual[y[6000:] == 2, 2].mean() < 0.7 and apart[:, 3].all()
    assert_allclose([apart[y[6000:] == k, k].mean() for k in range(3)], 0.9, atol=0.05)


@pytest.mark.parametrize(("noise", "n_rows"), [(1.5, 500), (0.05, 20)])
def test_intervals_follow_a_stream(noise, n_rows):
    X = rng(77).normal(size=(11_000, 3))
    y = X[:, 0] + rng(78).normal(size=11_000) * np.where(np.arange(11_000) < 1000, 0.3, noise)
    model = GBTreesRegressor(n_bags=2).fit(X[:1000], y[:1000])
    for start in range(1000, 8000, n_rows):
        model.partial_fit(X[start : start + n_rows], y[start : start + n_rows])
    bounds = model.predict_interval(X[8000:])
    assert_allclose(are_inside(bounds, y[8000:]).mean(), 0.9, atol=0.04)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict_interval(X[8000:]), bounds)


def test_sets_follow_a_stream():
    X = rng(3).normal(size=(10_000, 2))
    y = rng(4).random(10_000) < special.expit(X[:, 0] * np.where(np.arange(10_000) < 1000, 9, 1))
    model = GBTreesClassifier(n_bags=2).fit(X[:1000], y[:1000])
    for start in range(1000, 7000, 500):
        model.partial_fit(X[start : start + 500], y[start : start + 500])
    for by_class in (False, True):
        sets = model.predict_set(X[7000:], by_class=by_class)
        assert_allclose(sets[np.arange(3000), y[7000:].astype(int)].mean(), 0.9, atol=0.04)


def test_another_epoch_on_the_fits_own_rows_does_not_narrow_the_intervals():
    X = rng(5).normal(size=(600, 3))
    y = X[:, 0] + rng(6).normal(size=600)
    model = GBTreesRegressor().partial_fit(X, y)
    before = calibration_of(model)["calibration/scores"]
    assert_array_equal(calibration_of(model.partial_fit(X, y))["calibration/scores"], before)


@pytest.mark.parametrize("loss", ["cox", "aft"])
def test_survival_curves_follow_a_stream(loss):
    r = rng(7)
    X, is_later = r.normal(size=(15_000, 2)), np.arange(15_000) >= 1000
    times = np.exp(
        0.5 * X[:, 0] + np.where(is_later, 1 + r.normal(size=15_000), 0.3 * r.normal(size=15_000))
    )
    y = np.c_[times < 12, np.minimum(times, 12)]
    model = GBTreesSurvival(loss=loss, n_bags=2).fit(X[:1000], y[:1000])
    for start in range(1000, 15_000, 500):
        model.partial_fit(X[start : start + 500], y[start : start + 500])
    curve = model.predict_survival(X[-3000:], [1, 3, 8]).mean(axis=0)
    assert_allclose(curve, [np.mean(times[1000:] > t) for t in (1, 3, 8)], atol=0.05)
    assert len(calibration_of(model)["survival/times"]) <= 4096
