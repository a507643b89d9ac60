import copy
import pickle
import threading

import numpy as np
import pandas as pd
import pytest
from inside import assert_same_model, blocks_of, model_of, table_of
from numpy.testing import assert_allclose, assert_array_equal
from sample_tasks import KINDS, task
from samples import PRESETS, estimator_for, mixed_frame, numbers, raw, rmse

import gbtrees
from gbtrees import ops
from gbtrees.backends.leaf_table import LeafStep, LocalLeafTable
from gbtrees.features.kinds.statistic import Statistics

X, Y = numbers(4000)


def stream(model, X, y, size=100, **options):
    for start in range(0, len(y), size):
        model.partial_fit(X[start : start + size], y[start : start + size], **options)
    return model


def test_a_step_is_the_public_proximal_adagrad_op_on_the_leaf_table():
    estimator = estimator_for().fit(X, Y)
    model, gradients = model_of(estimator), np.float32([[0.7]])
    leaves = model.predictor.leaves(table_of(estimator, X[:1]), 1)
    table = LocalLeafTable(model.trees, model.accumulators)
    table.descend(leaves, gradients, 0 * gradients, LeafStep(0.1, 0.5, np.inf, 0.02, 0.3))
    expected = model.trees.values.copy(), model.accumulators.copy()
    rows = leaves[:, 0] + model.trees.starts[:-1]
    ops.sparse_apply_proximal_adagrad(*expected, 0.5, 0.02, 0.3, gradients.repeat(10, 0), rows)
    assert_allclose(table.retrieve(), expected, rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_every_task_follows_a_drift_and_goes_on_alike_after_saving(kind, tmp_path):
    model, X, y, extra = task(kind, 1000, n_estimators=30, max_depth=3)
    model.partial_fit(X, y, **extra)
    assert_same_model(model, task(kind, 1000, n_estimators=30, max_depth=3)[0].fit(X, y, **extra))
    drifted = X.assign(income=-X["income"])
    before = model.score(drifted, y, **extra)
    model.partial_fit(drifted, y, **extra).save(tmp_path / "model")
    other = gbtrees.load(tmp_path / "model").set_params(loss=model.loss, n_jobs=2)
    for _ in range(4):
        model.partial_fit(drifted, y, **extra), other.partial_fit(drifted, y, **extra)
    assert_same_model(other, model)
    assert model.score(drifted, y, **extra) > before + 0.05


@pytest.mark.parametrize("size", [1, 7, 2000])
@pytest.mark.parametrize("shift", [1, 1000])
def test_a_sudden_shift_is_learned_at_any_batch_size(size, shift):
    model = estimator_for(n_estimators=40, max_depth=3).fit(X[:2000], Y[:2000])
    n_rows = min(200 * size, 4000)  # it takes a second batch to tell a shift from a shock
    stream(model, X[-n_rows:], Y[-n_rows:] + shift, size)
    assert abs(np.mean(model.predict(X[:2000]) - Y[:2000]) - shift) < 0.15 * shift


@pytest.mark.parametrize("preset", PRESETS)
def test_updates_without_drift_do_no_harm(preset):
    X_test, y_test = numbers(4000, seed=1)
    model = estimator_for(preset=preset, n_estimators=100).fit(X[:2000], Y[:2000])
    before = rmse(model.predict(X_test), y_test)
    assert rmse(stream(model, X[2000:], Y[2000:]).predict(X_test), y_test) < 1.01 * before


def test_updates_are_free_of_the_scales_of_targets_and_weights():
    weights, found = 1 + np.arange(4000) % 3, []
    for scale in (1.0, 2.0**40):
        model = estimator_for(l2_regularization=0).fit(X, Y * scale, weights * scale)
        model.partial_fit(X, (Y + 1) * scale, sample_weight=weights[::-1] * scale)
        found.append(model.predict(X) / scale)
    assert_allclose(*found, rtol=1e-6)


def test_new_trees_learn_what_no_old_tree_can():
    model, y = estimator_for(n_estimators=30, max_depth=2).fit(X, X[:, 0]), X[:, 0] + X[:, 4]
    leaves_only = rmse(stream(copy.copy(model), X, y, 1000).predict(X), y)
    assert rmse(stream(model, X, y, 1000, n_new_trees=8).predict(X), y) < leaves_only / 3
    assert (model.n_trees_, model.n_iter_) == (62, 62)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("size", [10, 600])
@pytest.mark.parametrize("column", ["plan", "town", "shop"])
def test_a_new_level_is_learned_and_the_old_ones_are_kept(preset, column, size):
    (old, y), (new, y_new) = mixed_frame(1500), mixed_frame(600, seed=1)
    model = estimator_for(preset=preset, n_estimators=60, on_unseen="raise").fit(old, y)
    is_new, before = np.arange(600) % 3 == 0, model.predict(old)
    new[column] = new[column].astype(object).mask(is_new, "a new one")  # it sorts first
    stream(model, new, y_new + 9 * is_new, size)
    model = pickle.loads(pickle.dumps(model))
    assert abs(np.mean((model.predict(new) - y_new)[is_new]) - 9) < 1
    assert rmse(model.predict(old), before) < 0.6


def test_new_levels_alone_change_no_prediction_for_old_ones():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 12, (3000, 3))
    frame = pd.DataFrame(codes.astype(str), columns=[*"abc"]).assign(d=codes[:, 0] % 3 + 5.0)
    y = rng.normal(size=(12, 12))[codes[:, 0], codes[:, 1]]
    model = estimator_for(preset="auto", categorical_features=["d"]).fit(frame, y)
    assert any(
        len(encoder.columns) > 1 for encoder in blocks_of(model_of(model).features, Statistics)
    )
    before = model.predict(frame)
    model.partial_fit(pd.DataFrame({"a": ["0a"], "b": ["!"], "c": ["z"], "d": [1.0]}), [3], pace=0)
    assert_array_equal(model.predict(frame), before)


def test_classes_may_be_declared_before_they_are_seen():
    labels = np.array(["a", "b", "c"])[np.digitize(Y, [-1, 1])]
    model, known = estimator_for("labels", n_estimators=30), labels != "c"
    model.partial_fit(X[known], labels[known], classes=["c", "b", "a"])
    assert model.classes_.tolist() == ["a", "b", "c"]
    assert (stream(model, X, labels, 200).predict(X)[~known] == "c").mean() > 0.7
    with pytest.raises(ValueError, match="not the same as on the first call"):
        model.partial_fit(X, labels, classes=["a", "b"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": [1.0, np.nan]}, "NaN"),
        ({"y": [1.0]}, "inconsistent"),
        ({"y": [1.0, 1e300]}, "far out of the scale"),
        ({"y": [[1, 2], [3, 4]]}, "number of targets"),
        ({"sample_weight": [1, -1]}, "Negative"),
        ({"sample_weight": 1e-60}, "far out of the scale"),
        ({"n_new_trees": -1}, "n_new_trees"),
    ],
)
def test_a_bad_batch_changes_nothing(change, message):
    frame, y = mixed_frame()
    model = estimator_for().fit(frame, y)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        model.partial_fit(**{"X": frame[:2].assign(town="new"), "y": y[:2]} | change)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("change", [{"loss": "huber"}, {"monotonic_cst": [1, 0, 0, 0, 0]}])
def test_a_changed_objective_is_refused(change):
    with pytest.raises(ValueError, match=f"{next(iter(change))} changed"):
        estimator_for().fit(X, Y).set_params(**change).partial_fit(X, Y)


def test_updates_keep_the_balance_of_the_first_fit():
    y = np.quantile(Y, 0.9) < Y
    factors = dict(enumerate(len(y) / 2 / np.bincount(y)))
    balanced, fixed = (
        pickle.loads(pickle.dumps(estimator_for("binary", class_weight=choice).fit(X, y)))
        for choice in ("balanced", factors)
    )
    for start in range(0, 40, 4):
        for model in (balanced, fixed):
            model.partial_fit(X[start : start + 4], y[start : start + 4])
    assert_array_equal(balanced.predict_proba(X), fixed.predict_proba(X))


def test_a_balanced_model_learns_a_class_that_its_first_rows_lacked():
    y = np.digitize(X[:, 0], [0, 1])
    model = estimator_for("multiclass", class_weight="balanced")
    model.partial_fit(X[y < 2], y[y < 2], classes=[0, 1, 2])
    before = model.decision_function(X[y == 2])[:, 2]
    assert (model.partial_fit(X, y).decision_function(X[y == 2])[:, 2] > before).all()


def test_threads_see_whole_models_and_lose_no_update():
    model = estimator_for().fit(X, Y)
    twin, seen = copy.copy(model), []
    states = {twin.predict(X[:50]).tobytes()}
    states |= {twin.partial_fit(X[:200], -Y[:200]).predict(X[:50]).tobytes() for _ in range(20)}

    def learn():
        for _ in range(10):
            model.partial_fit(X[:200], -Y[:200])

    threads = [threading.Thread(target=learn) for _ in range(2)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        seen.append(model.predict(X[:50]).tobytes())
    assert set(seen) <= states
    assert_same_model(model, twin)


@pytest.mark.parametrize("kind", ["squared_error", "poisson", "multiclass", "cox", "ranking"])
def test_compressing_halves_the_nodes_and_keeps_the_predictions(kind):
    model, X, y, extra = task(kind, 2000, preset="auto", n_estimators=60, n_bags=3)
    X_new = task(kind, seed=1)[1]
    before, n_nodes = raw(model.fit(X, y, **extra), X_new), len(model_of(model).covers)
    small = pickle.loads(pickle.dumps(model.compress(X, y, **extra)))
    assert 0.35 < len(model_of(small).covers) / n_nodes <= 0.5
    assert rmse(raw(small, X_new), before) < 0.05 * before.std()
    assert_array_equal([*small.staged_predict(X_new)][-1], model.predict(X_new))
    small.partial_fit(X, y, n_new_trees=1, **extra)


def test_compressing_to_nothing_leaves_the_mean():
    model = estimator_for(preset="auto").fit(X, Y + 5).compress(X, Y + 5, size=1e-9)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(X), Y.mean() + 5, atol=0.1)


def test_a_batch_of_one_level_does_not_mislead_the_statistics_of_a_users_loss():
    shop = np.arange(3000) % 300
    X, y = pd.DataFrame({"shop": pd.Categorical(shop)}), shop / 30
    options = {"preset": "plain", "n_estimators": 40, "loss": lambda y, raw: (raw - y, y * 0 + 1)}
    model, best = gbtrees.GBTreesRegressor(**options).fit(X, y), shop >= 290
    for _ in range(5):
        model.partial_fit(X[best], y[best])
    assert_allclose(model.predict(X[best]), y[best], atol=0.5)
