"""A new backend is a class and a line in the registry."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from samples import estimator_for, numbers

from gbtrees.backends import registry
from gbtrees.backends.protocol import GrownTree, LossSummary, TreeRows
from gbtrees.backends.threads import ThreadBackend
from gbtrees.ops.grow.gradients import DROPPED_BITS
from gbtrees.ops.grow.growth import NODE_STATISTICS
from gbtrees.ops.trees.ensemble import LEAF, trees_of


class StumpRows(TreeRows):
    """Squared error, with every tree split after the first feature's first value. No workspace."""

    def __init__(self, data):
        self.data = data
        self.total_weight = len(data.logits)
        self.leaves = np.where(data.buckets[0] <= 1, 1, 2)

    def advance(self, ensemble):
        trees = trees_of(ensemble)
        predictions = trees.weights @ trees.values[trees.starts[:-1, None] + self.leaves, 0]
        self.gradients = self.data.logits[:, 0] + predictions - self.data.targets.ravel()
        return LossSummary(0, float(abs(self.gradients).max()), 1.0)

    def grow(self, settings, draws):
        fine = (self.gradients * draws.quantization.gradient_scale).astype(np.int64)
        hessians = np.full(len(fine), int(draws.quantization.hessian_scale))
        sums = np.zeros((3, 3, 1), np.int64)
        np.add.at(sums[..., 0], self.leaves, np.c_[fine, hessians, fine**2 >> 2 * DROPPED_BITS])
        statistics = np.zeros(3, NODE_STATISTICS)
        statistics["count"] = len(fine), *np.bincount(self.leaves)[1:]
        statistics["lower"] = -np.inf
        statistics["upper"] = np.inf
        nodes = np.array([(0, 0, 1, 1, 2), LEAF, LEAF], np.int32)
        return GrownTree(nodes, statistics, sums, gain_unit=1.0, value_unit=1.0)


class StumpBackend(ThreadBackend):
    def rows(self, data, loss, n_threads, settings=None):
        return StumpRows(data)

    def predict(self, model, table, n_threads):
        return np.full((table.n_rows, 1), np.nan, np.float32)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(registry.BACKENDS, "stump", registry.BackendEntry(__name__, "StumpBackend"))


def test_a_registered_backend_chooses_its_own_splits():
    X, y = numbers()
    X[:, 0] = is_right = X[:, 0] > 0
    options = {"n_estimators": 2, "learning_rate": 1, "l2_regularization": 0}
    model = estimator_for(backend="stump", leaf_update="newton", **options).fit(X, y)
    expected = np.where(is_right, y[is_right].mean(), y[~is_right].mean())
    assert_allclose(model.predict(X), expected, atol=1e-5)


@pytest.mark.parametrize(("n_rows", "is_asked"), [(1, False), (4095, False), (4096, True)])
def test_a_registered_backend_predicts_only_large_batches(n_rows, is_asked):
    X, y = numbers(5000)
    model = estimator_for(n_estimators=1).fit(X, y).set_params(backend="stump")
    assert np.isnan(model.predict(X[:n_rows])).all() == is_asked


def test_a_backend_without_mixed_precision_refuses_it():
    with pytest.raises(ValueError, match='mixed_precision=True needs backend="jax"'):
        registry.local_backend("stump", mixed_precision=True)
