"""Copies of a row stay together, and rows that merely coincide stay separate."""

import numpy as np
import pandas as pd
import pytest
from inside import assert_same_model, model_of
from scipy import sparse
from sklearn.metrics import log_loss

import gbtrees
from gbtrees import GBTreesClassifier, GBTreesRegressor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2400, 5))
Y = X[:, 0] + RNG.normal(size=2400)
TWICE = np.tile(np.arange(400), 2)


def coverage(model, X, y):
    low, high = model.predict_interval(X, coverage=0.9).T
    return np.mean((low <= y) & (y <= high))


def groups_copies(model):
    return model_of(model).record.groups_copies


@pytest.mark.parametrize("rows", [TWICE, RNG.integers(400, size=1600)])
def test_intervals_keep_their_coverage(rows):
    assert coverage(GBTreesRegressor().fit(X[rows], Y[rows]), X[400:], Y[400:]) > 0.85


@pytest.mark.parametrize("ids", [np.arange(800), [f"line {i}" for i in range(800)]])
def test_a_column_that_numbers_the_rows_does_not_hide_copies(ids):
    frame = pd.DataFrame(X[TWICE]).rename(columns=str).assign(id=ids)
    assert groups_copies(GBTreesRegressor(n_estimators=5).fit(frame, Y[TWICE]))


def test_copies_are_found_in_sparse_rows_and_by_an_exact_target():
    matrix = sparse.random_array((400, 300), density=0.03, format="csr", random_state=0)
    for table in (matrix[TWICE], np.sign(X[TWICE, :3])):
        assert groups_copies(GBTreesRegressor(n_estimators=5).fit(table, Y[TWICE]))


@pytest.mark.parametrize("least", [-np.inf, 0])
def test_oversampling_does_not_make_probabilities_overconfident(least):
    labels, repeated = Y > 0, np.flatnonzero(Y[:400] > least)
    rows, weights = np.r_[:400, repeated, repeated], np.where(least < Y[400:], 3, 1)
    found = GBTreesClassifier().fit(X[rows], labels[rows]).predict_proba(X[400:])
    assert log_loss(labels[400:], found, sample_weight=weights) < 0.6


def test_rows_that_coincide_are_not_copies():
    rng = np.random.default_rng(1)
    hidden = rng.normal(size=(3000, 1))
    flags = (hidden + 0.5 * rng.normal(size=(3000, 14)) > 0).astype(float)
    grid = rng.integers(0, 6, (3000, 2))
    for table, y in [(flags, hidden[:, 0] + rng.normal(size=3000) > 0), (grid, grid.sum(1) % 3)]:
        assert not groups_copies(GBTreesClassifier(n_estimators=5).fit(table, y))
    y = np.sin(grid.prod(axis=1))
    assert GBTreesRegressor().fit(grid, y).score(grid, y) > 0.99


def test_copies_never_remove_a_level():
    rng = np.random.default_rng(0)
    product = rng.integers(150, size=2000)
    names = np.array([f"{code:x}" for code in rng.integers(2**40, size=150)])
    orders = pd.DataFrame({"product": names[product], "price": X[product, 0], "kg": X[product, 1]})
    shelf = rng.integers(4, size=150)[product]
    model = GBTreesClassifier(n_bags=2, n_estimators=100).fit(orders[:1500], shelf[:1500])
    assert model.score(orders[1500:], shelf[1500:]) > 0.95


def test_groups_overrule_copies():
    model = GBTreesRegressor(n_estimators=5).fit(X[TWICE], Y[TWICE], groups=np.arange(800))
    assert not groups_copies(model)


def test_cross_fit_keeps_copies_in_one_fold():
    model = GBTreesRegressor(preset="plain")
    assert gbtrees.cross_fit(model, X[TWICE], Y[TWICE]).scores.mean() < 0.55


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_warm_start_keeps_the_same_hold_outs():
    options = {"learning_rate": 0.05, "derived_features": False, "warm_start": True}
    model = GBTreesRegressor(n_estimators=4, **options).fit(X[TWICE], Y[TWICE])
    model.set_params(n_estimators=8).fit(X[TWICE], Y[TWICE])
    assert_same_model(model, GBTreesRegressor(n_estimators=8, **options).fit(X[TWICE], Y[TWICE]))
