"""A cluster trains the very model that one process does."""

import itertools
import pickle
import warnings
from dataclasses import replace

import dask
import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster
from inside import blocks_of, leaf_counts, model_of
from partitioning import assert_same_fit, cut, fit_both
from sample_tasks import task
from samples import estimator_for, mixed_frame, numbers, target_for, weights_for
from scipy import sparse

from gbtrees import ClusterSpec
from gbtrees.backends import workspace
from gbtrees.backends.dask import backend, coordinator, relay
from gbtrees.backends.dask.spec import layout_of
from gbtrees.features import levels
from gbtrees.features.kinds.hidden_units import HiddenUnits
from gbtrees.features.kinds.ridge import RidgeScores
from gbtrees.features.kinds.statistic import Statistics
from gbtrees.training import config
from gbtrees.training.config import tuned

TIERS = [
    *map(ClusterSpec, ("BASIC", "STANDARD_1", "PREMIUM_1")),
    ClusterSpec("CUSTOM", workers=3, parameter_servers=2),
]
FEW = ["income", "town"]  # of a mixed frame's columns, each of which costs round trips


@pytest.mark.parametrize("spec", TIERS, ids=lambda spec: spec.scale_tier)
def test_every_tier_trains_the_single_process_model(address, monkeypatch, spec):
    sizes, grow = set(), coordinator.ServedRows.grow

    def watched_grow(self, settings, draws):
        sizes.add((len(self._workers), len(self._servers)))
        return grow(self, settings, draws)

    monkeypatch.setattr(coordinator.ServedRows, "grow", watched_grow)
    X, y = mixed_frame()
    X, preset = (X, "auto") if spec.scale_tier == "CUSTOM" else (X[FEW], "plain")
    estimator = estimator_for("binary", preset=preset, n_estimators=2, max_depth=3, n_bags=2)
    arguments = {"X": X, "y": target_for("binary", y)}
    fit_both(estimator, replace(spec, address=address), arguments, X=cut(X, 100, 100, 450))
    n_workers, n_servers, *_ = layout_of(spec)
    assert sizes == ({(n_workers, n_servers)} if n_servers else set())


def test_a_custom_spec_with_no_count_takes_all_workers_at_dasks_address(address, monkeypatch):
    sizes, close = [], backend.Session.close
    monkeypatch.setattr(
        backend.Session, "close", lambda it: (sizes.append(len(it.workers)), close(it))
    )
    with dask.config.set({"scheduler-address": address}):
        spec = ClusterSpec("CUSTOM", parameter_servers=2)
        estimator_for(n_estimators=1, cluster=spec).fit(*numbers())
    assert sizes == [3]


@pytest.mark.parametrize("n_servers", [0, 2])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("regression", {"subsample": 0.6, "max_features": 0.5, "l1_regularization": 1.0}),
        ("multiclass", {"grow_policy": "oblivious", "min_samples_leaf": 30}),
        ("binary", {"max_leaf_nodes": 9}),
        ("regression", {"monotonic_cst": {0: 1}, "interaction_cst": [[0, 1], [1, 2, 19]]}),
        ("binary", {"monotonic_cst": {0: 1, 19: -1}, "grow_policy": "oblivious"}),
    ],
)
def test_every_way_to_grow_a_tree_gives_the_same_one(on, kind, options, n_servers):
    X, y = numbers(900, 20, missing=0.1)
    X[:, 19], y = X[:, 3], y - 2 * np.nan_to_num(X[:, 3])
    arguments = {"X": X, "y": target_for(kind, y), "sample_weight": weights_for(y)}
    model = fit_both(estimator_for(kind, n_estimators=2, **options), on(3, n_servers), arguments)
    assert min(leaf_counts(model)) > 4


@pytest.mark.parametrize(("fan_out", "n_workers", "n_servers"), [(1, 3, 0), (2, 5, 2)])
def test_sums_that_are_merged_in_a_tree_give_the_same_model(
    on, monkeypatch, fan_out, n_workers, n_servers
):
    sizes, ask = set(), coordinator.ClusterRows._ask
    monkeypatch.setattr(relay, "FAN_OUT", fan_out)
    monkeypatch.setattr(
        coordinator.ClusterRows,
        "_ask",
        lambda it, question: sizes.add((len(it._workers), len(it._heads))) or ask(it, question),
    )
    X, y = numbers()
    estimator = estimator_for(n_estimators=2, max_depth=4, early_stopping=True)
    with dask.config.set({"gbtrees.worker-timeout": 0}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The Dask scheduler has")  # some take both roles
        fit_both(estimator, on(n_workers, n_servers), {"X": X, "y": y})
    assert sizes == {(n_workers, fan_out)}


@pytest.mark.parametrize("n_large", [0, 3, 1000])
def test_sums_travel_exactly_and_mostly_as_int32(n_large):
    sums = np.full((10, 100), 2.0**31 - 1)
    sums.flat[:n_large] = np.resize([2**31, -(2**31) - 1, 2**52], n_large)
    question = relay.Question(lambda rows: (rows,), ())
    sent = relay.Relay(sums).answer_once(0, question, slice(60))
    expected = 2 * sums[:, :60].astype(np.int64)
    np.testing.assert_array_equal(relay.added([sent, sent])[0], expected, strict=True)
    assert (len(pickle.dumps(sent)) < 0.7 * expected.nbytes) == (n_large < 1000)


def test_workers_may_be_threads_of_this_process(monkeypatch):
    monkeypatch.setattr("distributed.utils._get_ip", lambda *_, **__: "127.0.0.1")
    X, y = numbers(9000, 3)
    quiet = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    quiet |= {"worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=3, threads_per_worker=1, processes=False, **quiet) as cluster:
        address = cluster.scheduler_address
        spec = ClusterSpec("CUSTOM", parameter_servers=1, address=address)
        estimator = estimator_for(n_estimators=2, max_depth=10)
        fit_both(estimator, spec, {"X": X, "y": y}, X=cut(X, 100))


def test_scarce_histogram_slots_and_pooled_logits_change_nothing(on, monkeypatch):
    monkeypatch.setattr(workspace, "_MAX_SLOTS", 4)
    X, y = numbers(900)
    labels = np.argsort(np.argsort(y)) // 100
    fit_both(estimator_for("labels", n_estimators=2), on(2, 2), {"X": X, "y": labels})


@pytest.mark.parametrize("kind", ["quantiles", "tweedie", "multilabel", "targets", "aft"])
def test_every_pointwise_loss_trains_on_collections(on, kind):
    estimator, X, y, _ = task(kind, n_estimators=2, max_depth=3)
    X, offset = X[FEW], np.linspace(0, 0.5, len(X))
    lazy = {"X": cut(X, 30, 310), "y": cut(np.asarray(y), 200), "offset": cut(offset, 7)}
    fit_both(estimator, on(2), {"X": X, "y": y, "offset": offset}, **lazy)


@pytest.mark.parametrize("kind", ["regression", "binary"])
def test_a_users_own_loss_runs_on_the_workers(on, kind):
    def loss(y, raw):
        mean = raw if kind == "regression" else 1 / (1 + np.exp(-raw))
        return np.tanh(mean - y), np.full(len(y), 0.5)

    X, y = mixed_frame()
    X = X[["income", "shop"]]
    options = {"preset": "auto", "n_bags": 1, "derived_features": False}
    estimator = estimator_for(kind, loss=loss, n_estimators=2, max_depth=3, **options)
    with tuned(entities={"most_levels_by_sets": 0}):  # so that a small table gets statistics
        model = fit_both(estimator, on(2), {"X": X, "y": target_for(kind, y)}, X=cut(X, 100))
    assert blocks_of(model_of(model).features, Statistics)


def test_a_scorer_gets_the_held_out_rows_of_collections(on):
    def scoring(model, X, y):
        return -np.mean(abs(model.predict(X) - y) * (1 + X["noise"]))

    X, y = mixed_frame()
    X = X[["income", "noise"]]
    arguments = {"X": X, "y": y, "offset": np.linspace(0, 1, len(X))}
    estimator = estimator_for(n_estimators=3, max_depth=2, early_stopping=True, scoring=scoring)
    assert "score" in fit_both(estimator, on(3), arguments, X=cut(X, 100), y=cut(y, 7)).history_


def test_text_time_order_and_sets_of_levels_give_the_same_model(on):
    rng, day = np.random.default_rng(0), np.arange(600) // 2
    shop, mood = rng.integers(0, 24, len(day)), rng.integers(0, 2, len(day))
    fillers = (" ".join(f"w{k}" for k in words) for words in rng.integers(0, 200, (len(day), 8)))
    notes = [f"{['late', 'lovely'][i]} {words}" for i, words in zip(mood, fillers, strict=True)]
    X = pd.DataFrame({"day": pd.Timestamp("2022") + pd.to_timedelta(day, "D"), "note": notes})
    X["shop"], y = [f"s{i}" for i in shop], day / 50 + 4 * mood + 6 * (shop % 2)
    options = {"n_estimators": 3, "max_depth": 3, "n_bags": 1, "derived_features": False}
    estimator = estimator_for(preset="auto", time_column="day", **options)
    actual = fit_both(estimator, on(2, 1), {"X": X, "y": y}, X=cut(X, 250))
    intervals, model = actual.predict_interval(cut(X, 250)), model_of(actual)
    np.testing.assert_array_equal(intervals.compute(scheduler="sync"), actual.predict_interval(X))
    assert model.schema.texts and model.forecast is not None
    assert model.features.are_sets.any()


def test_the_best_preset_has_the_same_student(on):
    X, y = numbers(400, 4)
    estimator = estimator_for(preset="best", n_estimators=2, max_depth=2, n_bags=1)
    model = fit_both(estimator, on(2), {"X": X, "y": y}, X=cut(X, 100))
    assert model_of(model).members.max() == len(model.params_["variants"]) - 1


def test_networks_are_the_same(on):
    X, y = numbers(400, 4)
    variants = [{}, {"hidden_units": 64}]
    estimator = estimator_for(
        preset="auto", variants=variants, n_estimators=2, max_depth=2, n_bags=1
    )
    model = fit_both(estimator, on(2), {"X": X, "y": y}, X=cut(X, 100))
    assert blocks_of(model_of(model).features, HiddenUnits)


def test_the_parameters_of_a_fit_that_ran_out_of_time_give_its_model_in_one_process(
    on, monkeypatch
):
    ticks = itertools.count()  # each look at the clock takes a second
    monkeypatch.setattr(config, "monotonic", lambda: next(ticks))
    X, y = numbers()
    model = estimator_for(n_estimators=40, max_depth=2, time_limit=15, cluster=on(2))
    assert model.fit(cut(X, 100), y).n_iter_ < 40
    again = type(model)(**model.params_).fit(X, y)
    np.testing.assert_array_equal(model.predict(X), again.predict(X))


def test_derived_features_are_learned_from_slices(on, monkeypatch):
    monkeypatch.setattr(levels, "_SUMS_AT_ONCE", 20_000)
    X, y = mixed_frame(1500)
    rng = np.random.default_rng(0)
    X = X.assign(**{f"x{i}": rng.normal(size=len(X)) for i in range(8)})
    X["a"], X["b"] = rng.choice([*"abcdefgh"], (2, len(X)))
    y = y / 3 + X.filter(like="x").sum(axis=1) + 3 * ((X["a"] < "e") == (X["b"] < "e"))
    estimator = estimator_for(preset="auto", n_estimators=1, max_depth=3, n_bags=1)
    arguments = {"X": X, "y": y, "sample_weight": weights_for(y)}
    features = model_of(fit_both(estimator, on(2), arguments, X=cut(X, 40))).features
    assert blocks_of(features, RidgeScores)
    assert max(len(encoder.columns) for encoder in blocks_of(features, Statistics)) > 1


@pytest.mark.parametrize("kind", ["regression", "binary"])
def test_a_table_too_large_to_sort_gives_the_same_model(on, kind):
    X, y = numbers(210_000, 3, missing=0.02)
    X[:, 2] = np.random.default_rng(0).integers(0, 30, len(X))
    options = {"n_estimators": 1, "max_depth": 3, "n_bags": 1, "derived_features": False}
    options |= {"class_weight": "balanced"} if kind == "binary" else {}
    estimator = estimator_for(kind, preset="auto", categorical_features=[2], **options)
    arguments = {"X": X, "y": target_for(kind, y), "sample_weight": weights_for(y)}
    fit_both(estimator, on(2, 1), arguments, X=cut(X, 70_000, 71_000))


def test_sparse_rows_stay_sparse_though_one_slice_is_dense(on):
    X = sparse.random_array((600, 80), density=0.02, random_state=0).toarray()
    X[:200, :10] = numbers(200, 10)[0]
    arguments = {"X": sparse.csr_matrix(X), "y": X[:, :3].sum(axis=1)}
    fit_both(estimator_for(preset="auto", n_estimators=1, n_bags=1), on(3, 2), arguments)
    fit_both(estimator_for(n_estimators=2), on(3), arguments, X=cut(arguments["X"], 250))


@pytest.mark.parametrize("n_rows", [2, 40])
def test_a_tiny_table_with_whole_weights_may_leave_workers_idle(on, n_rows):
    X, y = numbers(n_rows)
    arguments = {"X": X, "y": y, "sample_weight": np.arange(n_rows) % 3 + (n_rows == 2)}
    fit_both(estimator_for(n_estimators=2), on(3, 2), arguments, X=cut(X, 1))


def test_a_slice_whose_weights_are_all_zero_shapes_nothing(on):
    X, y = mixed_frame()
    X = X[FEW].copy()
    X.loc[:150, "town"] = "nowhere"
    weights = np.where(np.arange(len(X)) < 250, 0, weights_for(y))
    arguments = {"X": X, "y": target_for("multiclass", y), "sample_weight": weights}
    estimator = estimator_for("multiclass", n_estimators=2, class_weight="balanced")
    fit_both(estimator, on(3), arguments, X=cut(X, 300), sample_weight=cut(weights, 10))


def test_groups_stay_whole_across_slices(on):
    X, y = mixed_frame()
    X = X[["income", "shop"]]
    groups = np.array([f"g{i}" for i in np.arange(len(X)) ** 2 % 47], object)
    arguments = {"X": X, "y": target_for("multiclass", y), "groups": groups}
    estimator = estimator_for("multiclass", n_estimators=1, early_stopping=True, n_bags=2)
    fit_both(estimator, on(3), arguments, X=cut(X, 300), groups=cut(groups, 11))


def test_validation_rows_may_be_lazy_or_not(on):
    (X, y), (X_val, y_val) = mixed_frame(), mixed_frame(200, seed=1)
    X, X_val = X[FEW], X_val[FEW]
    arguments = {"X": X, "y": y, "X_val": X_val, "y_val": y_val}
    estimator = estimator_for(n_estimators=2, max_depth=2, early_stopping=True, scoring="r2")
    for lazy in {"X_val": cut(X_val, 50)}, {"X": cut(X, 50)}, {}:
        fit_both(estimator, on(2), arguments, **lazy)


def test_a_warm_start_goes_on_from_collections(on):
    X, y = mixed_frame()
    X = X[["income", "shop"]]
    model = estimator_for(n_estimators=2, warm_start=True).fit(X, y)
    model.set_params(n_estimators=4, cluster=on(2, 1)).fit(cut(X, 123), y)
    assert_same_fit(model, estimator_for(n_estimators=4).fit(X, y))


def test_ranking_cuts_between_queries(on):
    ranker, X, y, _ = task("ranking", n_estimators=2, max_depth=2, early_stopping=True)
    X = X[["income"]]
    groups = np.sort(np.random.default_rng(0).integers(0, 30, len(X)))[::-1]
    arguments = {"X": X, "y": y, "groups": groups}
    fit_both(ranker, on(3, 1), arguments)
    fit_both(ranker, on(3), arguments, groups=cut(groups, 133, 134))
    X = X.assign(query=groups)
    fit_both(ranker.set_params(group_column="query"), on(3), {"X": X, "y": y}, X=cut(X, 99))


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize(
    ("kind", "message"), [("cox", "loss='cox' needs all"), ("ranking", "adjacent")]
)
def test_what_a_cluster_cannot_do_is_refused_by_name(on, kind, message, is_lazy):
    estimator, X, y, more = task(kind, cluster=on(2))
    with pytest.raises(ValueError, match=message):
        estimator.fit(cut(X, 100) if is_lazy else X, y, **more)
