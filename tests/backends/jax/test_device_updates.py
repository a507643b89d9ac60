import copy
from unittest.mock import patch

import numpy as np
import pytest
from inside import assert_same_model, model_of, table_of
from numpy.testing import assert_allclose, assert_array_equal
from sample_tasks import task
from simulated import compilations, loading_of, on_devices

import gbtrees
from gbtrees.backends.jax import backend
from gbtrees.model.predictor import LogitPredictor

SMALL = {"max_depth": 4, "max_bins": 15, "l1_regularization": 0.5}


def first_fit(kind):
    """A model from the Numba backend, and new rows that have drifted."""
    model, X, y, more = task(kind, **SMALL)
    _, later, labels, groups = task(kind, 300, seed=1)
    return model.fit(X, y, **more), (later.assign(income=later["income"] + 1), labels), groups


def on_jax(model):
    return copy.deepcopy(model).set_params(backend="jax")


@pytest.mark.parametrize("kind", ["squared_error", "multiclass", "ranking"])
def test_partial_fit_on_devices_moves_the_leaves_as_on_the_host(kind):
    model, rows, more = first_fit(kind)
    weights = None if more else np.linspace(0.5, 2, len(rows[1]))
    before = model_of(model).trees.values
    with patch.object(LogitPredictor, "leaves", side_effect=AssertionError("found on the host")):
        actual = model_of(on_jax(model).partial_fit(*rows, sample_weight=weights, **more))
    expected = model_of(model.partial_fit(*rows, sample_weight=weights, **more))
    assert abs(expected.trees.values - before).max() > 0.1
    assert actual.trees.values.dtype == actual.accumulators.dtype == np.float32
    assert_allclose(actual.trees.values, expected.trees.values, rtol=1e-4, atol=1e-5)
    assert_allclose(actual.accumulators, expected.accumulators, rtol=1e-4)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_devices_find_the_hosts_leaves_batch_by_batch(platform, monkeypatch):
    estimator, X, y, _ = task("squared_error", 403, n_estimators=21, **SMALL)
    model, table = model_of(estimator.fit(X, y)), table_of(estimator, X)
    monkeypatch.setattr(backend, "_BATCH_BYTES", 8000)
    with on_devices(platform=platform):
        actual = backend.DeviceBackend().leaves(model, table, 1)
    assert_array_equal(actual, model.predictor.leaves(table, 1), strict=True)


def test_a_saved_model_is_updated_in_the_sharded_table_alike_on_any_devices(tmp_path):
    model, rows, _ = first_fit("squared_error")
    on_jax(model).save(tmp_path / "model.gbt")
    with on_devices(1):
        expected = on_jax(model).partial_fit(*rows)
    with loading_of(model):
        actual = gbtrees.load(tmp_path / "model.gbt").partial_fit(*rows)
    assert_same_model(actual, expected)


def test_a_stream_of_updates_compiles_nothing_more():
    model, (X, y), _ = first_fit("squared_error")
    model = on_jax(model).partial_fit(X[:100], y[:100])
    with compilations() as names:
        for rows in slice(100, 107), slice(107, 300):
            model.partial_fit(X[rows], y[rows])
    assert names == []


def test_new_trees_grow_on_the_devices():
    model, rows, _ = first_fit("squared_error")
    actual = model_of(on_jax(model).partial_fit(*rows, n_new_trees=1, pace=0)).trees
    expected = model_of(model.partial_fit(*rows, n_new_trees=1, pace=0)).trees
    assert len(actual.weights) > 8
    assert_array_equal(actual.nodes, expected.nodes)
