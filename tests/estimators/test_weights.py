import numpy as np
import pytest
from inside import assert_same_model
from numpy.testing import assert_allclose
from samples import (
    PRESETS,
    TASKS,
    estimator_for,
    fitted,
    mixed_frame,
    numbers,
    raw,
    target_for,
    weights_for,
)
from scipy import sparse, special
from sklearn.base import clone


@pytest.mark.parametrize("task", TASKS)
def test_a_weight_of_k_counts_as_k_rows(task):
    X, y = numbers(400, seed=1)  # has no near tie between splits, for rounding to decide
    X, y, weights = np.round(X), target_for(task, y), np.arange(400) % 4
    rows, options = np.repeat(np.arange(400), weights), {"max_depth": 2, "l2_regularization": 20}
    weighted = estimator_for(task, **options).fit(X, y, weights)
    repeated = estimator_for(task, **options).fit(X[rows], y[rows])
    assert_allclose(raw(weighted, X[rows]), raw(repeated, X[rows]), atol=1e-5)
    assert_allclose(weighted.history_["train"], repeated.history_["train"], rtol=1e-5)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_row_of_weight_zero_leaves_no_trace(preset):
    X, y = mixed_frame()
    weights = np.where(np.arange(600) % 5, weights_for(y), 0)
    X.loc[weights == 0, "town"], y[weights == 0] = "ghost", 1e30
    kept = weights > 0
    expected = fitted("regression", X[kept], y[kept], weights[kept], preset=preset)
    assert_same_model(fitted("regression", X, y, weights, preset=preset), expected)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("task", TASKS)
def test_equal_weights_of_at_most_one_are_no_weights(preset, task):
    X, y = mixed_frame()
    expected = fitted(task, X, y, preset=preset)
    for weight in (1, 1e-9):
        assert_same_model(fitted(task, X, y, np.full(600, weight), preset=preset), expected)


@pytest.mark.parametrize("scale", [2.0**-600, 2.0**600])
def test_the_default_recipe_ignores_the_scale_of_the_weights(scale):
    X, y = mixed_frame()
    weights = weights_for(y)
    expected = raw(fitted("binary", X, y, weights, preset="auto"), X)
    found = raw(fitted("binary", X, y, weights * scale, preset="auto"), X)
    assert_allclose(found, expected, atol=1e-5)


def test_predictions_are_weighted_means():
    X, y = np.tile([[0], [0], [1], [1]], (50, 1)), np.tile([0.0, 10, 20, 30], 50)
    options = {"learning_rate": 1, "l2_regularization": 0}
    model = fitted("regression", X, y, np.tile([1, 9, 1e3, 1e-3], 50), **options)
    assert_allclose(model.predict([[0], [1]]), [9, 20], atol=1e-3)


@pytest.mark.parametrize("preset", PRESETS)
def test_class_weights_multiply_sample_weights(preset):
    X, y = mixed_frame()
    labels, weights = np.array(["a", "b", "c"])[target_for("multiclass", y)], weights_for(y)
    model = fitted("labels", X, labels, weights, preset=preset, class_weight={"c": 4, "a": 0.5})
    factors = np.select([labels == "c", labels == "a"], [4, 0.5], 1)
    assert_same_model(model, fitted("labels", X, labels, weights * factors, preset=preset))


@pytest.mark.parametrize("is_weighted", [False, True])
def test_balanced_classes_are_equally_likely(is_weighted):
    y = np.repeat([0, 1, 2], [300, 30, 3])
    weights = weights_for(y) if is_weighted else None
    model = fitted("labels", np.zeros((333, 1)), y, weights, class_weight="balanced")
    assert_allclose(model.predict_proba([[0]]), 1 / 3, atol=1e-5)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_class_of_weight_zero_is_kept_but_never_predicted(preset):
    X, y = numbers()
    model = fitted("multiclass", X, y, preset=preset, class_weight={1: 0})
    assert model.classes_.tolist() == [0, 1, 2]
    assert model.predict_proba(X)[:, 1].max() < 1e-6


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_counts_of_successes_and_failures_are_learned_as_weighted_rows(container):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 3))
    chances = special.expit(2 * X[:, 0])
    wins = rng.binomial(40, chances).clip(1, 39)
    twice, y, counts = container(np.r_[X, X]), np.repeat([1, 0], 500), np.r_[wins, 40 - wins]
    model = estimator_for("binary", preset="auto", n_estimators=100).fit(twice, y, counts)
    assert abs(model.predict_proba(X)[:, 1] - chances).mean() < 0.04
    assert_same_model(model, clone(model).fit(twice, y, counts, groups=np.arange(1000) % 500))


def test_a_score_takes_the_weights_and_labels_that_fit_takes():
    X, y = numbers()
    days = (y > 0).astype("i8").astype("M8[D]")
    model = fitted("labels", X, days)
    share = np.mean(model.predict(X) == days)
    assert model.score(X, days.astype("M8[ns]"), sample_weight=2.0) == pytest.approx(share)
    assert model.score(X, days + np.timedelta64(7, "D")) == 0
    with pytest.raises(ValueError, match="not among"):
        model.score(X, ["a"] * 600)
