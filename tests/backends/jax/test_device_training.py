import itertools
import math
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import jax
import numpy as np
import pytest
from inside import assert_same_model, leaf_counts, model_of
from numpy.testing import assert_allclose, assert_array_equal
from samples import TASKS, estimator_for, fitted, mixed_frame, numbers, raw, target_for, weights_for
from scipy import sparse
from simulated import compilations, loading_of, on_devices, traffic

import gbtrees
from gbtrees.backends.jax import backend, settings, shapes
from gbtrees.backends.jax.device_rows import DeviceRows
from gbtrees.training import config, grower

# Few shapes, so that few programs are compiled. 603 rows do not divide by four.
X, Y = numbers(603, missing=0.1)
SMALL = {"n_estimators": 4, "max_depth": 4, "max_bins": 15, "learning_rate": 0.5}
SMALL |= {"subsample": 0.7, "max_features": 0.6}
POLICIES = ["depthwise", "leafwise", "oblivious"]


def on_jax(task, *data, **options):
    return fitted(task, *(data or (X, Y)), backend="jax", **SMALL | options)


def assert_like_numba(task, *data, **options):
    """The same splits. The leaves may differ in their last bits, as `exp` does."""
    actual = on_jax(task, *data, **options)
    expected = fitted(task, *(data or (X, Y)), **SMALL | options)
    assert max(leaf_counts(expected)) > 2
    device, host = model_of(actual), model_of(expected)
    assert_array_equal(device.trees.nodes, host.trees.nodes)
    assert_array_equal(device.covers, host.covers)
    assert_allclose(device.trees.values, host.trees.values, rtol=1e-4, atol=1e-5)
    assert_allclose(device.accumulators, host.accumulators, rtol=1e-4)
    assert_allclose(device.gains, host.gains, rtol=1e-3, atol=1e-4)
    assert actual.history_.keys() == expected.history_.keys()
    for name, losses in actual.history_.items():
        assert_allclose(losses, expected.history_[name], rtol=1e-5)


@pytest.mark.parametrize("task", TASKS)
def test_devices_grow_numbas_trees(task):
    assert_like_numba(task)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_leaf_nodes": 11},
        {"max_depth": 6, "max_leaf_nodes": 40, "min_samples_leaf": 4},
        {"min_child_weight": 9, "min_split_gain": 2, "l1_regularization": 3},
        {"colsample_bytree": 0.7, "leaf_update": "newton"},
    ],
    ids=lambda options: " ".join(options),
)
def test_every_policy_grows_numbas_trees(policy, options):
    assert_like_numba("regression", grow_policy=policy, **options)


def test_an_oblivious_tree_with_constraints_and_sets_is_numbas():
    groups = [["income", "joined", "shop"], ["town", "income"]]
    constraints = {"monotonic_cst": {"income": 1, "noise": -1}, "interaction_cst": groups}
    assert_like_numba("regression", *mixed_frame(), grow_policy="oblivious", **constraints)


def test_a_leafwise_tree_is_numbas_when_its_best_splits_lie_beneath_a_poor_one():
    X = np.random.default_rng(0).normal(size=(603, 5))
    X[0] = np.nan
    y = np.nan_to_num(np.sign(X[:, :3]).prod(axis=1) * X[:, 3] + X[:, 4] / 5)
    assert_like_numba("regression", X, y, max_depth=None, max_leaf_nodes=32)


def test_histograms_too_large_to_keep_grow_numbas_trees(monkeypatch):
    monkeypatch.setattr(settings, "_SLOT_BYTES", 0)
    monkeypatch.setattr(settings, "_PASS_BYTES", 40_000)
    assert_like_numba("regression", max_depth=5)


def test_weights_and_a_least_leaf_size_grow_numbas_trees():
    assert_like_numba("binary", X, Y, weights_for(Y), min_samples_leaf=20)


def test_pooled_logits_grow_numbas_trees():
    assert_like_numba("labels", X, np.argsort(np.argsort(Y)) * 9 // len(Y), n_estimators=2)


def test_deep_trees_grow_numbas_trees():
    assert_like_numba("regression", *numbers(4000), max_depth=11, n_estimators=2)


@pytest.mark.parametrize("n_rows", [5, 60])
def test_tables_that_leave_a_device_empty_grow_numbas_trees(n_rows):
    assert_like_numba("regression", *numbers(n_rows, missing=0.1), l2_regularization=0, subsample=1)


def test_the_default_recipe_with_categories_and_early_stopping_grows_numbas_trees():
    options = {"preset": "auto", "n_bags": 2, "n_estimators": 20, "n_iter_no_change": 2}
    assert_like_numba("regression", *mixed_frame(), **options, derived_features=False)


def test_the_best_presets_variants_and_network_grow_numbas_trees():
    options = {"preset": "best", "n_bags": 1, "n_estimators": 2, "derived_features": False}
    assert_like_numba("regression", **options)


def test_a_time_limit_cuts_a_fit_short_and_its_params_reproduce_it(monkeypatch):
    ticks = itertools.count()  # each look at the clock takes a second
    monkeypatch.setattr(config, "monotonic", lambda: next(ticks))
    model = on_jax("regression", n_estimators=100, time_limit=15)
    assert 0 < len(leaf_counts(model)) < 15
    again = estimator_for(**model.params_, backend="jax").fit(X, Y)
    assert_array_equal(again.predict(X), model.predict(X))


def test_sparse_input_grows_numbas_trees():
    matrix = sparse.random(603, 30, density=0.08, format="csr", random_state=0)
    assert_like_numba("regression", matrix, matrix @ np.arange(30))


def test_sparse_input_too_large_to_make_dense_is_refused(monkeypatch):
    monkeypatch.setattr(shapes, "_MAX_DENSIFIED_BYTES", 1000)
    with pytest.raises(ValueError, match="sparse input"):
        on_jax("regression", sparse.random(603, 30, density=0.08, format="csr", random_state=0), Y)


@pytest.mark.parametrize(("task", "is_mixed"), [("multiclass", False), ("binary", True)])
def test_one_device_and_four_give_the_same_model(task, is_mixed):
    with on_devices(1):
        expected = on_jax(task, mixed_precision=is_mixed)
    assert_same_model(on_jax(task, mixed_precision=is_mixed), expected)


def test_sums_past_32_bits_give_numbas_model_on_any_number_of_devices():
    X, y = numbers(140_000, missing=0.1)
    options = {"n_estimators": 1, "max_depth": 3, "subsample": 1}
    assert_like_numba("regression", X, np.sign(y), **options)
    with on_devices(1):
        expected = on_jax("regression", X, np.sign(y), **options)
    assert_same_model(on_jax("regression", X, np.sign(y), **options), expected)


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_the_programs_for_an_accelerator_give_the_same_model(platform):
    with on_devices(platform=platform):
        actual = on_jax("binary", n_estimators=2)
    assert_same_model(actual, on_jax("binary", n_estimators=2))


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_mixed_precision_finds_nearly_the_same_gains_and_the_very_same_leaves(task):
    data = numbers(4000, missing=0.1)
    options = {"n_estimators": 1, "max_depth": 2, "min_samples_leaf": 400}
    narrow, wide = (
        model_of(on_jax(task, *data, **options, mixed_precision=x)) for x in (True, False)
    )
    assert not np.array_equal(narrow.gains, wide.gains)
    assert_allclose(narrow.gains, wide.gains, rtol=0.03)
    assert_array_equal(narrow.trees.nodes, wide.trees.nodes)
    assert_array_equal(narrow.trees.values, wide.trees.values, strict=True)
    assert_array_equal(narrow.accumulators, wide.accumulators, strict=True)


def test_a_default_fit_compiles_three_programs_and_another_fit_none():
    options = {"preset": "auto", "max_depth": 6, "n_estimators": 5, "n_bags": 2}
    with on_devices(3), compilations() as names:  # no other test has compiled for three
        on_jax("regression", **options)
    assert sorted(names) == ["jit(boost)", "jit(boost)", "jit(follow)"]
    with on_devices(3), compilations() as names:
        on_jax(
            "regression",
            *numbers(900, 4, missing=0.1),
            **options | {"n_estimators": 7, "derived_features": False},
        )
    assert names == []


@pytest.mark.parametrize("scoring", ["loss", "r2"])
def test_a_tree_takes_at_most_two_programs_and_100_kb_to_the_host(scoring, monkeypatch):
    monkeypatch.setattr(grower, "_RUN_SECONDS", 0)  # the worst case: one round at a time
    with traffic() as seen:
        model = on_jax("regression", max_depth=6, early_stopping=True, scoring=scoring)
    n_trees = len(model.history_["train"])
    assert n_trees == 4
    assert len(seen.programs) <= 2 * n_trees
    assert 0 < seen.n_bytes <= 100_000 * n_trees


def test_quick_rounds_share_a_program(monkeypatch):
    monkeypatch.setattr(grower, "_RUN_SECONDS", math.inf)
    with traffic() as seen:
        on_jax("regression", n_estimators=47)
    assert seen.programs == ["boost"] * 6  # of 1, 2, 4, 8, 16 and 16 rounds


def test_the_model_is_the_same_however_many_rounds_share_a_program(monkeypatch):
    # The second target is noise, and stops early: a run that assumed otherwise is dropped.
    y = np.c_[Y, np.random.default_rng(0).normal(size=len(Y))]
    options = {"preset": "auto", "n_bags": 1, "n_estimators": 30, "n_iter_no_change": 4}
    models = []
    for seconds in 0, math.inf:
        monkeypatch.setattr(grower, "_RUN_SECONDS", seconds)
        with traffic() as seen:
            models.append(on_jax("regression", X, y, **options, derived_features=False))
    assert "training_predict" in seen.programs  # by which the rows went back
    assert_same_model(*models)


def test_nothing_that_grows_with_the_rows_comes_back_to_the_host():
    def count_bytes(n_rows):
        with traffic() as seen:
            on_jax("regression", *numbers(n_rows, missing=0.1), n_estimators=1)
        return seen.n_bytes

    assert count_bytes(600) == count_bytes(4000)


def test_optimised_programs_resume_exactly_and_come_from_the_persistent_cache(tmp_path):
    script = """
import jax, numpy, gbtrees
events = []
jax.monitoring.register_event_listener(lambda event, **details: events.append(event))
X = numpy.random.default_rng(0).normal(size=(500, 3))
model = gbtrees.GBTreesRegressor(preset="plain", n_estimators=6, learning_rate=0.3, backend="jax")
expected = model.fit(X, X[:, 0] * X[:, 1]).predict(X)
jax.clear_caches()
model.set_params(n_estimators=3).fit(X, X[:, 0] * X[:, 1])
assert "/jax/compilation_cache/cache_hits" in events, events
model.set_params(n_estimators=6, warm_start=True).fit(X, X[:, 0] * X[:, 1])
numpy.testing.assert_array_equal(model.predict(X), expected)
"""
    environment = os.environ | {
        "XLA_FLAGS": "",
        "JAX_NUM_CPU_DEVICES": "1",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


def test_a_saved_model_goes_on_with_other_devices_through_the_sharded_table(tmp_path):
    with on_devices(1):
        on_jax("multiclass", n_estimators=2).save(tmp_path / "model.gbt")
    model = gbtrees.load(tmp_path / "model.gbt").set_params(warm_start=True, n_estimators=4)
    with loading_of(model):
        model.fit(X, target_for("multiclass", Y))
    assert_same_model(model, on_jax("multiclass"))


def test_a_checkpoint_resumes_through_the_sharded_table_to_the_unbroken_model(tmp_path):
    boost = DeviceRows.boost

    def interrupted(rows, ensemble, settings, keys, *arguments):
        if len(ensemble) == 2:
            raise KeyboardInterrupt
        return boost(rows, ensemble, settings, keys[:1], *arguments)

    watch = patch.object(DeviceRows, "boost", interrupted)
    with on_devices(1), watch, pytest.raises(KeyboardInterrupt):
        on_jax("multiclass", checkpoint_dir=tmp_path)
    with loading_of(on_jax("multiclass", n_estimators=2)):
        resumed = on_jax("multiclass", checkpoint_dir=tmp_path)
    assert_same_model(resumed, on_jax("multiclass"))


def test_a_batch_is_predicted_on_the_devices_as_on_the_host(monkeypatch):
    model = fitted("multiclass", X, Y, n_estimators=20)
    batch = numbers(5001, missing=0.1, seed=1)[0]
    expected = raw(model, batch)
    monkeypatch.setattr(backend, "_BATCH_BYTES", 20_000)
    with patch.object(backend, "training_predict", wraps=backend.training_predict) as walk:
        assert_allclose(raw(model.set_params(backend="jax"), batch), expected, atol=1e-5)
    assert walk.call_count > 1


def test_the_model_loads_and_predicts_without_jax(tmp_path):
    model, batch = on_jax("regression"), numbers(5000)[0]
    (tmp_path / "all").write_bytes(pickle.dumps((model, batch, model.predict(batch))))
    script = """
import pickle, sys, numpy, pytest
sys.modules["jax"] = None
model, batch, expected = pickle.load(open(sys.argv[1], "rb"))
numpy.testing.assert_allclose(model.predict(batch), expected, atol=1e-5)
from gbtrees import embedding
with pytest.raises(ImportError, match='"jax" extra'):
    embedding.configure(embedding.TableConfig("t", 1, 1))
with pytest.raises(ImportError, match='"jax" extra'):
    model.fit(batch, expected)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "all"], check=True)


def test_fits_on_several_threads_do_not_disturb_each_other():
    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(lambda _: on_jax("binary"), range(3)))
    for model in models:
        assert_same_model(model, on_jax("binary"))


def test_jaxs_64_bit_mode_changes_nothing():
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True):
        actual = on_jax("multiclass", max_depth=2)
    assert_same_model(actual, on_jax("multiclass", max_depth=2))


def test_divergence_is_reported():
    model = estimator_for(backend="jax", **SMALL | {"n_estimators": 50, "learning_rate": 1e30})
    with pytest.raises(ValueError, match="diverged"):
        model.set_params(leaf_update="newton").fit(X, Y)


@pytest.mark.parametrize("n_devices", [2, 4])
def test_the_users_own_mesh_and_strict_promotion_change_nothing(n_devices):
    X, y = numbers(5000)

    def predictions():
        model = estimator_for(n_estimators=2, max_depth=2, backend="jax").fit(X, y)
        return model.partial_fit(X[:64], y[:64]).predict(X)

    expected, mesh = predictions(), jax.make_mesh((n_devices,), ("batch",))
    with jax.set_mesh(mesh), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_array_equal(predictions(), expected)
