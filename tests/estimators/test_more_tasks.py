"""Shares, gaps among several targets, any relevance, relative errors, pruning and sparse frames."""

import numpy as np
import onnxruntime
import optuna
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from sklearn import metrics

import gbtrees
from gbtrees import GBTreesClassifier, GBTreesRanker, GBTreesRegressor
from gbtrees.data.inputs.reading import learn_table

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1500, 4))
SIGNAL = X[:, 0] + 0.5 * X[:, 1]
SHARES = RNG.binomial(20, special.expit(2 * SIGNAL)) / 20
AMOUNTS = np.exp(3 + 2 * SIGNAL + 0.4 * RNG.normal(size=1500))
TARGETS = {"log_loss": SHARES, "rmsle": np.floor(AMOUNTS), "mape": AMOUNTS}
OLD, NEW = slice(1000), slice(1000, None)


def test_shares_are_predicted_within_their_range():
    model = GBTreesRegressor(loss="log_loss").fit(X[OLD], SHARES[OLD])
    assert (
        metrics.root_mean_squared_error(special.expit(2 * SIGNAL[NEW]), model.predict(X[NEW]))
        < 0.04
    )
    bounds = model.predict_interval(X[NEW])
    assert bounds.min() >= 0 and bounds.max() <= 1


def test_a_share_of_0_or_1_is_a_label():
    y = SIGNAL > 0
    soft = GBTreesRegressor(loss="log_loss", preset="plain").fit(X, y).predict(X)
    assert_allclose(
        soft, GBTreesClassifier(preset="plain").fit(X, y).predict_proba(X)[:, 1], atol=0.01
    )


@pytest.mark.parametrize(
    ("loss", "metric", "rival"),
    [
        ("rmsle", metrics.root_mean_squared_log_error, "poisson"),
        ("mape", metrics.mean_absolute_percentage_error, "gamma"),
    ],
)
def test_a_relative_loss_is_its_metric_and_does_best_on_it(loss, metric, rival):
    y = TARGETS[loss]
    plain = GBTreesRegressor(loss=loss, preset="plain").fit(X, y)
    assert plain.history_["train"][-1] == pytest.approx(metric(y, plain.predict(X)), rel=0.05)
    ours, other = (
        metric(y[NEW], GBTreesRegressor(loss=name).fit(X[OLD], y[OLD]).predict(X[NEW]))
        for name in (loss, rival)
    )
    assert ours < other


@pytest.mark.parametrize("loss", TARGETS)
def test_a_new_loss_goes_wherever_a_model_goes(loss, tmp_path):
    y, settings = TARGETS[loss], {"loss": loss, "preset": "plain", "n_estimators": 10}
    GBTreesRegressor(**settings).fit(X[OLD], y[OLD]).save(tmp_path / "m")
    model = gbtrees.load(tmp_path / "m")
    found = model.predict(X)
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    assert_allclose(session.run(None, {"X": X})[0][:, 0], found, rtol=1e-6, atol=1e-9)
    on_devices = GBTreesRegressor(**settings, backend="jax").fit(X[OLD], y[OLD])
    assert on_devices.history_["train"] == pytest.approx(model.history_["train"], rel=0.02)
    errors = [
        np.median(abs(m.predict(X) - y))
        for m in (gbtrees.load(tmp_path / "m"), model.partial_fit(X[NEW], y[NEW]))
    ]
    assert errors[1] < errors[0]


@pytest.mark.parametrize(("loss", "bad"), [("log_loss", 1.5), ("rmsle", -1), ("mape", 0)])
def test_a_target_outside_the_domain_is_refused_by_row(loss, bad):
    with pytest.raises(ValueError, match="row 7"):
        GBTreesRegressor(loss=loss).fit(X, np.where(np.arange(1500) == 7, bad, TARGETS[loss]))


def test_the_rmsle_scorer_takes_predictions_below_zero_as_zero():
    y, scoring = np.floor(AMOUNTS) * (X[:, 2] > 0), "neg_root_mean_squared_log_error"
    model = GBTreesRegressor(n_estimators=40, n_bags=1, scoring=scoring)
    result = gbtrees.cross_fit(model, X, y, cv=2, scoring=scoring)
    assert result.oof_predictions.min() < -1 and np.isfinite(result.scores).all()


def with_gaps(Y):
    return np.where(np.random.default_rng(1).random(Y.shape) < 0.4, np.nan, Y)


FRAME = pd.DataFrame(X).add_prefix("x").assign(shop=RNG.choice(list("abcdefghij"), 1500))
PAIR = special.expit(np.c_[2 * X[:, 0], 2 + X[:, 1]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "loss",
    ["squared_error", "huber", "absolute_error", "poisson", "gamma", "log_loss", "rmsle", "mape"],
)
def test_a_row_that_lacks_one_target_teaches_the_others(loss):
    seen = with_gaps(PAIR)
    model = GBTreesRegressor(loss=loss, n_estimators=120).fit(FRAME[OLD], seen[OLD])
    low, high = np.moveaxis(model.predict_interval(FRAME[NEW]), 2, 0)
    assert (((low <= PAIR[NEW]) & (PAIR[NEW] <= high)).mean(axis=0) > 0.82).all()
    for _ in range(2):
        assert model.score(FRAME[NEW], PAIR[NEW]) > 0.9 < model.score(FRAME[NEW], seen[NEW])
        model.partial_fit(FRAME[NEW][:100], seen[NEW][:100])


@pytest.mark.parametrize("backend", ["numba", "jax"])
def test_a_target_is_learned_where_the_first_is_never_known(backend):
    seen = np.where(np.c_[X[:, 1] > 0, X[:, 1] <= 0], np.nan, X[:, [0, 2]])
    model = GBTreesRegressor(preset="plain", n_estimators=40, backend=backend).fit(X, seen)
    assert model.score(X, seen) > 0.95


@pytest.mark.filterwarnings("error")
def test_gaps_go_with_dates_words_and_labels():
    frame = FRAME.assign(
        day=pd.date_range("2020-01-01", periods=1500),
        note=[
            f"a {'good' if x > 0 else 'poor'} thing number {i} of ours"
            for i, x in enumerate(X[:, 3])
        ],
    )
    Y = np.c_[X[:, 0] + np.arange(1500) / 300, X[:, 3] > 0]
    model = GBTreesRegressor(n_estimators=100).fit(frame[OLD], with_gaps(Y)[OLD])
    assert model.score(frame[NEW], Y[NEW]) > 0.8
    assert np.isfinite(model.predict_interval(frame[NEW])).all()
    flags = X[:, :2] > 0
    assert (
        GBTreesClassifier(n_estimators=50).fit(FRAME, with_gaps(flags)).score(FRAME, flags) > 0.95
    )


def test_a_target_of_nothing_but_gaps_is_refused():
    with pytest.raises(ValueError, match="Column 1 of y has no value"):
        GBTreesRegressor().fit(X, PAIR * [1, np.nan])


QUERIES = np.arange(1500) // 100
PLACES = SIGNAL.reshape(-1, 100).argsort(axis=1).argsort(axis=1).ravel()


@pytest.mark.parametrize(
    ("gain", "y", "worth"),
    [
        ("auto", PLACES, PLACES),
        ("auto", PLACES**4, PLACES**4),
        ("auto", PLACES // 20, 2.0 ** (PLACES // 20) - 1),
        ("linear", PLACES // 20, PLACES // 20),
        ("exponential", 3 * PLACES, 2.0 ** (3 * PLACES) - 1),
        ([0, 1, 10], PLACES // 40, np.take([0, 1, 10], PLACES // 40)),
    ],
)
def test_any_relevance_is_ranked_under_its_gain(gain, y, worth, tmp_path):
    GBTreesRanker(gain=gain, n_estimators=30).fit(FRAME[OLD], y[OLD], groups=QUERIES[OLD]).save(
        tmp_path / "m"
    )
    model = gbtrees.load(tmp_path / "m").partial_fit(FRAME[OLD], y[OLD], groups=QUERIES[OLD])
    scores = model.predict(FRAME[NEW]).reshape(-1, 100)
    expected = metrics.ndcg_score(worth[NEW].reshape(-1, 100), scores, k=10)
    assert model.score(FRAME[NEW], y[NEW], groups=QUERIES[NEW]) == pytest.approx(expected, 1e-5)
    assert PLACES[NEW].reshape(-1, 100)[range(5), scores.argmax(axis=1)].mean() > 85


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_a_poor_trial_is_pruned_in_its_first_rounds(direction):
    def objective(trial):
        rate = 0.1 if trial.number < 2 else 0.001
        GBTreesRegressor(learning_rate=rate, n_estimators=40).fit(X, SIGNAL, trial=trial)
        return 0

    study = optuna.create_study(direction=direction, pruner=optuna.pruners.MedianPruner(2))
    study.optimize(objective, n_trials=3)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "COMPLETE", "PRUNED"]
    assert [*study.trials[2].intermediate_values] == [10]


def test_a_frame_of_sparse_columns_stays_sparse_in_any_order():
    dense = pd.DataFrame(np.where(RNG.random((1500, 30)) < 0.03, 1.5, 0)).add_prefix("w")
    frame = dense.astype(pd.SparseDtype(float, 0.0)).assign(age=X[:, 0])
    dense, y = dense.assign(age=X[:, 0]), dense["w3"] + X[:, 0]
    assert learn_table(frame).sparse.nnz == np.count_nonzero(dense)
    model = GBTreesRegressor(preset="plain").fit(frame, y)
    expected = GBTreesRegressor(preset="plain").fit(dense, y).predict(dense)
    assert_array_equal(model.predict(frame.iloc[:, ::-1].assign(other=1)), expected)


@pytest.mark.parametrize("policy", ["depthwise", "leafwise", "oblivious"])
def test_the_least_gain_and_hessian_and_the_columns_of_a_tree_hold(policy):
    def trees(**settings):
        model = GBTreesRegressor(preset="plain", n_estimators=20, grow_policy=policy, **settings)
        return model.fit(X, 100 * SIGNAL, sample_weight=np.full(1500, 2.0)).trees_to_dataframe()

    assert 40 <= trees(min_child_weight=80)["cover"].min() < 45
    assert 2 * trees(min_split_gain=5e4)["gain"].min() > 5e4 > 2 * trees()["gain"].min()
    drawn = trees(colsample_bytree=0.5)
    assert drawn.groupby("tree")["feature"].nunique().max() == 2 < drawn["feature"].nunique()
