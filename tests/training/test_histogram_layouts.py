"""Bundled features, packed counts and drawn features each leave the trees as they would be."""

import numpy as np
import pytest
from inside import model_of, nodes_by_tree
from numpy.testing import assert_allclose, assert_array_equal
from samples import estimator_for

from gbtrees.ops.grow import layout
from gbtrees.ops.trees.ensemble import FEATURE
from gbtrees.training.config import tuned


def few_values(n_rows, n_columns):
    """Columns of 2 to 40 values, so that bundles of every size lie between whole bytes."""
    rng = np.random.default_rng(0)
    X = rng.integers(0, rng.choice([2, 3, 5, 9, 15, 40], n_columns), (n_rows, n_columns))
    X = np.where(rng.random(X.shape) < 0.02, np.nan, X)
    scores = np.nan_to_num(X / np.nanmax(X, axis=0) - 0.5) @ rng.normal(size=n_columns)
    return X, scores + rng.logistic(size=n_rows) > 0


@pytest.mark.parametrize("options", [{}, {"min_samples_leaf": 20}, {"colsample_bytree": 0.4}])
@pytest.mark.parametrize(("n_rows", "n_columns"), [(20_000, 7), (9_000, 50), (70_000, 37)])
def test_bundles_change_no_bit(n_rows, n_columns, options, monkeypatch):
    X, y = few_values(n_rows, n_columns)
    layouts = []
    new_layout = layout.new_layout

    def fit(may_bundle):
        def lay_out(n_buckets, n_drawn, block_starts, bundles):
            layouts.append(new_layout(n_buckets, n_drawn, block_starts, bundles and may_bundle))
            return layouts[-1]

        monkeypatch.setattr("gbtrees.backends.threads.new_layout", lay_out)
        return estimator_for("binary", n_estimators=4, **options).fit(X, y).decision_function(X)

    assert_array_equal(fit(may_bundle=True), fit(may_bundle=False))
    assert layouts[0].bits.min() < 8 == layouts[-1].bits.min()


@pytest.mark.parametrize("n_rows", [2_500, 20_000, 70_000])
def test_packed_counts_are_exact_and_cost_no_accuracy(n_rows):
    X, y = few_values(n_rows, 6)
    fewest = n_rows // 30
    losses = []
    for packs_from in (0, n_rows + 1):
        with tuned(plain_options={"packs_counts_from": packs_from}):
            model = estimator_for("binary", n_estimators=10, min_samples_leaf=fewest).fit(X, y)
        assert fewest <= model_of(model).covers.min() < 1.2 * fewest
        losses.append(model.history_["train"][-1])
    assert_allclose(*losses, rtol=1e-3)


@pytest.mark.parametrize(("n_features", "n_drawn"), [(1, 1), (9, 1), (9, 9), (100, 33)])
def test_every_feature_is_drawn_about_as_often(n_features, n_drawn):
    draws = np.empty((2_000, n_drawn), np.int64)
    for key, drawn in enumerate(draws):
        layout.list_drawn(key, n_features, drawn)
    assert (np.diff(draws) > 0).all()
    assert_allclose(np.bincount(draws.ravel()) / len(draws), n_drawn / n_features, atol=0.04)


def test_a_default_tree_keeps_to_one_draw_of_features():
    X, y = few_values(2_000, 60)
    model = estimator_for("binary", preset="auto", n_estimators=20, derived_features=False)
    used = [set(nodes[:, FEATURE]) - {-1} for nodes in nodes_by_tree(model.fit(X, y))]
    assert max(map(len, used)) <= np.ceil(60 * model.params_["max_features"])
    assert len(set.union(*used)) > 40
