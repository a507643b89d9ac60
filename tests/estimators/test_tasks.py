"""Every loss and kind of target, through the estimators."""

import pickle

import numpy as np
import pandas as pd
import pytest
from inside import assert_same_model
from numpy.testing import assert_allclose, assert_array_equal
from sample_tasks import KINDS, task
from samples import PRESETS, estimator_for, mixed_frame, numbers, rmse
from scipy import special
from sklearn import metrics
from sklearn.model_selection import GridSearchCV, GroupKFold

import gbtrees
from gbtrees import GBTreesRanker, GBTreesSurvival

X, Y = numbers(2000)
RNG = np.random.default_rng(1)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_task_learns_and_survives_saving(kind, preset, tmp_path):
    model, X, y, extra = task(kind, preset=preset)
    model.fit(X, y, **extra)
    assert model.history_["train"][-1] < model.history_["train"][0]
    if preset == "auto":
        assert model.history_["validation"].min() < model.history_["validation"][0]
    assert_array_equal([*model.staged_predict(X)][-1], model.predict(X))
    model.save(tmp_path / "model")
    for other in (gbtrees.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert type(other) is type(model)
        assert_array_equal(other.predict(X), model.predict(X))
        assert_same_model(other, model)


@pytest.mark.parametrize("kind", KINDS)
def test_every_task_is_the_same_for_any_thread_count_and_after_a_warm_start(kind):
    model, X, y, extra = task(kind, 9000, n_estimators=6)
    other = task(kind, n_estimators=3, n_jobs=3, warm_start=True)[0].fit(X, y, **extra)
    other.set_params(n_estimators=6).fit(X, y, **extra)
    assert_same_model(other, model.fit(X, y, **extra))


@pytest.mark.parametrize(
    "loss", ["absolute_error", "huber", "quantile", "poisson", "gamma", "tweedie"]
)
def test_predictions_follow_the_scale_of_the_target(loss):
    y = np.exp(Y / 3)
    small, large = (estimator_for(loss=loss).fit(X, y * s).predict(X) / s for s in (2**-40, 2**50))
    assert_allclose(small, large, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "metric"),
    [
        ({"loss": "absolute_error"}, metrics.mean_absolute_error),
        (
            {"loss": "quantile", "quantile": 0.8},
            lambda *a: metrics.mean_pinball_loss(*a, alpha=0.8),
        ),
        ({"loss": "huber", "huber_delta": 0.3}, lambda y, p: special.huber(0.3, y - p).mean()),
        ({"loss": "poisson"}, metrics.mean_poisson_deviance),
        ({"loss": "gamma"}, metrics.mean_gamma_deviance),
        ({"loss": "tweedie"}, lambda *a: metrics.mean_tweedie_deviance(*a, power=1.5)),
    ],
)
def test_the_history_is_the_usual_metric(options, metric):
    y = 30 * np.exp(Y / 3)
    model = estimator_for(**options).fit(X, y)
    assert_allclose(model.history_["train"][-1], metric(y, model.predict(X)), rtol=1e-4)


@pytest.mark.parametrize("loss", ["absolute_error", "huber"])
def test_robust_losses_ignore_wild_targets(loss):
    y = np.where(RNG.random(len(Y)) < 0.05, 1e15, Y)
    model = estimator_for(loss=loss, n_estimators=100, max_depth=3, min_samples_leaf=20).fit(X, y)
    assert rmse(model.predict(X), Y) < 0.9


@pytest.mark.parametrize("preset", PRESETS)
def test_several_quantiles_cover_their_share_and_never_cross(preset):
    x = RNG.uniform(0, 1, (8000, 1))
    y, quantiles = x[:, 0] + (0.1 + x[:, 0]) * RNG.normal(size=8000), [0.1, 0.5, 0.51, 0.9]
    model = estimator_for(loss="quantile", quantile=quantiles, preset=preset, n_estimators=60)
    found = model.set_params(max_depth=3).fit(x[:4000], y[:4000]).predict(x[4000:])
    assert (np.diff(found) >= 0).all()
    assert_allclose((y[4000:, None] <= found).mean(axis=0), quantiles, atol=0.03)
    assert 0 < model.score(x, y) < 1


@pytest.mark.parametrize("preset", PRESETS)
def test_an_offset_is_the_log_of_the_exposure(preset):
    rng = np.random.default_rng(0)  # the shared one would depend on which tests ran before
    exposure, rate = 1e6 * rng.uniform(0.1, 3, len(X)), 1e-6 * np.where(X[:, 0] > 0, 6, 2)
    counts, offset = rng.poisson(rate * exposure), np.log(exposure)
    model = estimator_for(loss="poisson", preset=preset, n_estimators=40, max_depth=1)
    model.fit(X, counts, offset=offset)
    assert np.median(abs(model.predict(X) / rate - 1)) < 0.06
    assert_allclose(model.predict(X, offset=offset), model.predict(X) * exposure)


def test_a_huge_offset_of_an_error_loses_nothing():
    offset = 2.0**40 * RNG.integers(0, 5, len(Y))
    y = np.rint(Y * 64) / 64
    model = estimator_for().fit(X, y + offset, offset=offset)
    assert_same_model(model, estimator_for().fit(X, y))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_classifier_boosts_on_from_another_models_logits(n_classes):
    y = np.digitize(Y, [0, 2][: n_classes - 1])
    offset = estimator_for("labels").fit(X, y).decision_function(X)
    model = estimator_for("labels").fit(X, y, offset=offset)
    found = metrics.log_loss(y, model.predict_proba(X, offset=offset))
    assert_allclose(found, model.history_["train"][-1], rtol=1e-4)


def test_each_of_several_targets_is_learned_in_its_own_units():
    y = pd.DataFrame({"small": Y * 1e-6, "large": 1e9 + 1e6 * X[:, 3]})
    model = estimator_for(n_estimators=60).fit(X, y)
    assert (metrics.r2_score(y, model.predict(X), multioutput="raw_values") > 0.9).all()


def test_each_label_gets_its_own_probability():
    y = np.c_[Y > 0, X[:, 3] > 1, np.zeros(len(Y))].astype(int)
    model = estimator_for("labels", n_estimators=40).fit(X, y)
    assert model.predict_proba(X).shape == y.shape
    assert (model.predict(X) == y).mean(axis=0).min() > 0.95


@pytest.mark.parametrize(
    ("loss", "value"), [("poisson", -1), ("tweedie", -0.5), ("gamma", 0), ("gamma", -2)]
)
def test_a_target_outside_the_domain_names_the_loss_and_the_row(loss, value):
    good, bad = np.ones(len(Y)), np.where(np.arange(len(Y)) == 17, value, 1)
    with pytest.raises(ValueError, match=f"{loss}.* y holds {value} in row 17"):
        estimator_for(loss=loss).fit(X, bad)
    with pytest.raises(ValueError, match=f"{loss}.* y_val holds {value} in row 17"):
        estimator_for(loss=loss).fit(X, good, X_val=X, y_val=bad)


def test_a_users_squared_error_gives_the_built_in_model():
    own = estimator_for(loss=lambda y, raw: (raw - y, 1.0), max_depth=3).fit(X, 1e6 + 1e4 * Y)
    usual = estimator_for(leaf_update="newton", max_depth=3).fit(X, 1e6 + 1e4 * Y)
    assert rmse(own.predict(X), usual.predict(X)) < 100
    fall = np.diff(usual.history_["train"] ** 2 / 2)
    assert_allclose(np.diff(own.history_["train"]), fall, rtol=0.02)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y, raw: raw - y, "must return"),
        (lambda y, raw: (raw[1:], raw), "gradients of shape"),
        (lambda y, raw: (raw - y, raw * np.nan), "nan among its Hessians"),
    ],
)
def test_a_faulty_loss_function_is_told_why(function, message):
    with pytest.raises(ValueError, match=message):
        estimator_for(loss=function).fit(X, Y)


def test_a_loaded_model_asks_for_its_loss_function_before_training(tmp_path):
    estimator_for(loss=lambda y, raw: (raw - y, 1.0)).fit(X, Y).save(tmp_path / "model")
    with pytest.raises(ValueError, match="Set loss to your function again"):
        gbtrees.load(tmp_path / "model").fit(X, Y)


@pytest.mark.parametrize("form", [pd.DataFrame, np.array])
def test_a_group_column_stands_for_groups_and_is_no_feature(form):
    model, _, y, extra = task("ranking", len(X))
    table = form(np.c_[extra["groups"], X])
    table = table.add_prefix("c") if form is pd.DataFrame else table
    column = "c0" if form is pd.DataFrame else 0
    ranker = task("ranking", group_column=column)[0].fit(table, y)
    assert_array_equal(ranker.predict(table), model.fit(X, y, **extra).predict(X))
    assert ranker.score(table, y) == model.score(X, y, **extra)


def test_a_search_over_a_ranker_needs_no_routing():
    frame, y = mixed_frame()
    frame["query"] = [f"q{i % 40}" for i in range(len(y))]
    ranker = GBTreesRanker(group_column="query", preset="plain", n_estimators=20, n_jobs=1)
    search = GridSearchCV(ranker, {"max_depth": [1, 4]}, cv=GroupKFold(2), error_score="raise")
    search.fit(frame, np.digitize(y, [1, 3, 5]), groups=frame["query"])
    assert search.best_params_ == {"max_depth": 4} and search.best_score_ > 0.9


def test_a_ranker_refuses_rows_without_queries_or_with_negative_relevance():
    with pytest.raises(ValueError, match="Pass groups, "):
        GBTreesRanker().fit(X, Y > 0)
    with pytest.raises(ValueError, match=r"lambdamart.*row 0"):
        GBTreesRanker().fit(X, -np.ones(len(X)), groups=np.arange(len(X)) // 5)


@pytest.mark.parametrize("loss", ["cox", "aft"])
def test_survival_curves_are_calibrated(loss):
    times, ends = np.exp(X[:, 0] + 0.7 * RNG.normal(size=len(X))), RNG.exponential(5, len(X))
    y = np.rec.fromarrays([times <= ends, np.minimum(times, ends)], names="died,days")
    model = GBTreesSurvival(loss=loss, n_jobs=1, n_bags=3).fit(X, y)
    truth = special.ndtr((X[:, :1] - np.log([0.5, 2])) / 0.7)
    assert rmse(model.predict_survival(X, [0.5, 2]), truth) < 0.08
    assert model.score(X, pd.DataFrame(y)) > 0.78
    assert (np.corrcoef(model.predict(X), X[:, 0])[0, 1] > 0) == (loss == "aft")


def test_survival_targets_are_checked():
    with pytest.raises(ValueError, match="two fields"):
        GBTreesSurvival().fit(X, Y)
    with pytest.raises(ValueError, match="The time comes second"):
        GBTreesSurvival().fit(X, np.c_[abs(Y), Y > 0])
    with pytest.raises(ValueError, match=r"'aft' needs a time above 0.* row 0"):
        GBTreesSurvival(loss="aft").fit(X, np.c_[Y > 0, np.arange(len(Y))])
