"""By default, a model grows the buckets and trees that its stream calls for."""

import pickle

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from inside import model_of
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import roc_auc_score

from gbtrees import GBTreesClassifier, GBTreesRegressor
from gbtrees.training.config import tuned

rng = np.random.default_rng


def follow(model, X, y, n_rows, is_pickled=False, **options):
    for start in range(0, len(y), n_rows):
        model.partial_fit(X[start : start + n_rows], y[start : start + n_rows], **options)
        model = pickle.loads(pickle.dumps(model)) if is_pickled else model
    return model


@pytest.mark.parametrize("is_pickled", [False, True])
def test_a_stream_that_starts_with_one_class_learns_the_other(is_pickled):
    X = rng(12).normal(size=(3000, 4))
    y, first = X[:, 0] > 1.3, np.flatnonzero(X[:300, 0] <= 1.3)
    model = GBTreesClassifier(n_estimators=60).partial_fit(X[first], y[first], [False, True])
    model = follow(model, X[300:2000], y[300:2000], 200, is_pickled)
    assert roc_auc_score(y[2000:], model.predict_proba(X[2000:])[:, 1]) > 0.99


@pytest.mark.parametrize("n_first", [50, 600])
@pytest.mark.parametrize("is_dated", [False, True])
def test_a_column_that_was_all_nan_in_fit_learns_the_words_that_come(is_dated, n_first):
    X = pd.DataFrame(rng(0).normal(size=(2000, 3)), columns=["a", "b", "c"])
    X["plan"] = rng(1).choice(["basic", "plus"], 2000)
    X.loc[: n_first + 199, "plan"] = np.nan
    if is_dated:
        X["day"] = pd.date_range("2020", periods=2000)
    y = (X["a"] + X["b"] + X["c"] + 10 * (X["plan"] == "plus")).to_numpy()
    model = GBTreesRegressor(n_estimators=60).fit(X[:n_first].astype({"plan": float}), y[:n_first])
    model = pickle.loads(pickle.dumps(follow(model, X[n_first:1800], y[n_first:1800], 200)))
    new = X[1800:]
    gap = model.predict(new.assign(plan="plus")) - model.predict(new.assign(plan="basic"))
    assert gap.mean() == pytest.approx(10, abs=2)
    assert np.isfinite(model.predict_interval(new)).all()
    shap = model.shap_values(new[:5])
    assert_allclose(shap.base_values + shap.values.sum(axis=1), model.predict(new[:5]), atol=1e-3)


def test_one_word_does_not_keep_a_blank_column_from_learning_numbers():
    X = pd.DataFrame(rng(0).normal(size=(2500, 2)), columns=["a", "score"])
    X.loc[:599, "score"] = np.nan
    y = X["a"] + 5 * X["score"].fillna(0)
    model = GBTreesRegressor(n_estimators=60).fit(X[:500], y[:500])
    model.partial_fit(X[500:600].assign(score=["pending", *[None] * 99]), y[500:600])
    assert follow(model, X[600:2200], y[600:2200], 200).score(X[2200:], y[2200:]) > 0.9


def test_a_dense_batch_of_zeros_adds_no_features_to_a_sparse_model():
    X = sparse.random_array((600, 300), density=0.02, format="csr", random_state=0)
    y = X[:, :30].sum(axis=1)
    model = GBTreesRegressor(preset="plain", n_estimators=5).fit(X[:50], y[:50])
    model.partial_fit(X[50:].toarray(), y[50:], n_new_trees=3)
    assert model_of(model).features.are_the_columns


def test_a_class_that_the_first_rows_lack_is_learned():
    X = rng(1).normal(size=(4000, 3))
    y = np.where(X[:, 1] > 1, 2, X[:, 0] > 0)
    first = np.flatnonzero(y[:600] < 2)
    model = GBTreesClassifier(n_estimators=60).partial_fit(X[first], y[first], [0, 1, 2])
    assert follow(model, X[600:3000], y[600:3000], 200).score(X[3000:], y[3000:]) > 0.97


@pytest.mark.parametrize("n_rows", [1, 100])
def test_a_stream_that_starts_with_one_row_learns_numbers_and_levels(n_rows):
    r = rng(2)
    shop = r.integers(8, size=1300)
    X = pd.DataFrame({"a": r.normal(size=1300), "shop": shop.astype(str)})
    y = 1e5 * (X["a"] + shop % 3 + 0.2 * r.normal(size=1300))
    model = follow(GBTreesRegressor().partial_fit(X[:1], y[:1]), X[1:301], y[1:301], n_rows)
    assert model.score(X[301:], y[301:]) > 0.9
    low, high = model.predict_interval(X[301:]).T
    assert np.mean((low <= y[301:]) & (y[301:] <= high)) > 0.82


@pytest.mark.parametrize(("start", "n_rows"), [(1, 500), (5, 32), (-3, 500)])
def test_a_new_range_is_learned_and_the_old_one_is_kept(start, n_rows):
    r = rng(79)
    old, new = r.uniform(0, 1, (1500, 2)), r.uniform(0, 1, (4000, 2)) + np.array([start, 0])
    model = GBTreesRegressor(n_estimators=100).fit(old, 10 * old[:, 0] + 0.1 * r.normal(size=1500))
    model = follow(model, new[:3000], 10 * new[:3000, 0] + 0.1 * r.normal(size=3000), n_rows)
    assert model.score(new[3000:], 10 * new[3000:, 0]) > 0.9
    assert n_rows < 100 or model.score(old, 10 * old[:, 0]) > 0.9
    rows = np.vstack([old[:50], new[:50], [np.nan, 1]])
    expected, values = model.predict(rows), model.shap_values(rows)
    assert_allclose(values.base_values + values.values.sum(axis=1), expected, atol=1e-3)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(rows), expected)
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    assert_array_equal(session.run(None, {"X": rows})[0][:, 0], expected)


def varying_later():
    X = rng(3).normal(size=(5000, 3))
    X[:, 1], X[:3000, 1] = X[:, 1] > 0, 0
    return X, X[:, 0] + X[:, 1] + 0.3 * rng(4).normal(size=5000)


def test_a_column_that_starts_to_vary_is_learned():
    X, y = varying_later()
    model = follow(GBTreesRegressor().fit(X[:3000], y[:3000]), X[3000:4000], y[3000:4000], 50)
    assert model.score(X[4000:], y[4000:]) > 0.9


@tuned(stream={"most_trees": 3})
def test_growth_keeps_to_its_limit_and_can_be_turned_off():
    X, y = varying_later()
    for options, n_new_trees, n_grown in [
        ({}, "auto", 3),
        ({}, 0, 0),
        ({"preset": "plain"}, "auto", 0),
    ]:
        model = GBTreesRegressor(n_estimators=20, **options).fit(X[:3000], y[:3000])
        n_trees = model.n_trees_
        assert (
            follow(model, X[3000:], y[3000:], 200, n_new_trees=n_new_trees).n_trees_
            == n_trees + n_grown
        )


def test_growth_keeps_a_monotone_constraint():
    old, new = rng(5).uniform(0, 1, (2, 1000, 1)) + np.array([0, 1])[:, None, None]
    model = GBTreesRegressor(monotonic_cst=[1], n_estimators=30).fit(old, old[:, 0])
    follow(model, new, 3 * new[:, 0] - 4, 250)
    assert (np.diff(model.predict(np.linspace(-1, 3, 400)[:, None])) >= -1e-6).all()


def test_a_steady_stream_grows_nothing():
    X = rng(6).normal(size=(6000, 3))
    y = X[:, 0] + rng(7).normal(size=6000)
    model = GBTreesRegressor().fit(X[:2000], y[:2000])
    n_trees = model.n_trees_
    assert follow(model, X[2000:], y[2000:], 100).n_trees_ == n_trees


def test_a_small_stream_keeps_the_forecast_that_was_asked_for():
    steps = np.arange(400.0)
    X = pd.DataFrame({"step": steps, "noise": np.random.default_rng(0).normal(size=400)})
    model = GBTreesRegressor(time_column="step").fit(X[:40], steps[:40])
    for start in range(40, 320, 40):
        model.partial_fit(X[start : start + 40], steps[start : start + 40])
    assert model.predict(X[-1:]) > 350
