import numpy as np
import pandas as pd
import pytest
from inside import assert_same_model
from numpy.testing import assert_allclose, assert_array_equal
from samples import PRESETS, TASKS, estimator_for, fitted, mixed_frame, numbers, raw, rmse

from gbtrees import GBTreesClassifier, GBTreesRegressor

STUMP = {"n_estimators": 1, "max_depth": 1, "learning_rate": 1, "l2_regularization": 0}
STUMP |= {"leaf_update": "newton"}


@pytest.mark.parametrize("side", [0.0, 1.0])
@pytest.mark.parametrize("policy", ["depthwise", "leafwise", "oblivious"])
def test_the_side_for_missing_values_is_learned(side, policy):
    x = np.tile([1, 2, 3, 4, np.nan], 40)
    y = np.where(np.isnan(x), side, x > 2)
    model = fitted("regression", x[:, None], y, grow_policy=policy, **STUMP)
    assert_allclose(model.predict(x[:, None]), y, atol=1e-6)


def test_missing_is_told_from_every_value():
    x = np.tile([-np.inf, 0, np.inf, np.nan], 40)[:, None]
    y = np.isnan(x[:, 0]).astype(float)
    assert_allclose(fitted("regression", x, y, **STUMP).predict(x), y, atol=1e-6)


@pytest.mark.parametrize(("threshold", "expected"), [(40, 1), (160, 0)])
def test_a_value_first_missing_at_predict_follows_most_rows(threshold, expected):
    x = np.arange(200.0)[:, None]
    model = fitted("regression", x, 1.0 * (x[:, 0] > threshold), **STUMP)
    assert model.predict([[np.nan]])[0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("scale", [2.0**-900, 2.0**900])
def test_the_scale_of_the_target_does_not_matter(preset, scale):
    X, y = mixed_frame()
    expected = fitted("regression", X, y, preset=preset).predict(X)
    assert_array_equal(
        fitted("regression", X, y * scale, preset=preset).predict(X) / scale, expected
    )


def test_the_scale_and_offset_of_columns_and_the_targets_offset_do_not_matter():
    X, y = (np.round(64 * array) for array in numbers())
    moved = X * [1e-200, 1e200, 1, 1, 1] + [0, 0, 1e15, -1e9, 0]
    expected = fitted("regression", X, y).predict(X)
    assert rmse(fitted("regression", moved, y + 1e10).predict(moved) - 1e10, expected) < 0.01


def test_a_target_whose_range_overflows_is_refused():
    with pytest.raises(ValueError, match="range of y"):
        fitted("regression", [[0], [1], [2]], [-1.5e308, 1.5e308, 1.5e308])


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("n_rows", [1, 2, 300])
def test_a_constant_target_is_predicted_exactly(preset, n_rows):
    X = mixed_frame()[0][:n_rows]
    assert set(fitted("regression", X, np.full(n_rows, 0.1), preset=preset).predict(X)) == {0.1}


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("value", [1.0, np.nan, "same", None])
def test_a_column_that_says_nothing_gives_the_class_shares(preset, value):
    X, y = pd.DataFrame({"a": [value] * 400}), np.arange(400) % 4 == 0
    found = fitted("labels", X, y, preset=preset).predict_proba(X)
    assert_allclose(found, [[0.75, 0.25]] * 400, atol=0.02)


@pytest.mark.parametrize("n_rows", [2, 5, 99, 100, 101])
def test_the_defaults_fit_a_tiny_table(n_rows):
    x = np.arange(n_rows)[:, None]
    y = x[:, 0] >= n_rows / 2
    assert GBTreesClassifier(n_estimators=30).fit(x, y).score(x, y) > 0.95
    assert GBTreesRegressor(n_estimators=60).fit(x, y * 3.0).score(x, y * 3.0) > 0.9


@pytest.mark.parametrize("preset", PRESETS)
def test_a_class_of_one_row_keeps_its_column(preset):
    X, y = numbers()
    labels = np.where(np.arange(600) == 7, "rare", np.where(y > 0, "up", "down"))
    model = fitted("labels", X, labels, preset=preset)
    assert model.classes_.tolist() == ["down", "rare", "up"]
    assert 0 < model.predict_proba(X)[:, 1].mean() < 0.02


def test_a_diverging_fit_is_refused_rather_than_predicting_nan():
    options = {"learning_rate": 50, "leaf_update": "newton", "n_estimators": 100}
    with pytest.raises(ValueError, match="learning_rate"):
        fitted("regression", *numbers(), **options)


def test_a_quantity_or_one_class_is_refused_by_the_classifier():
    X, y = numbers()
    with pytest.raises(ValueError, match="regressor"):
        GBTreesClassifier().fit(X, y)
    with pytest.raises(ValueError, match="GBTreesRegressor"):
        GBTreesClassifier().fit(np.zeros((20_000, 1)), np.arange(20_000))
    with pytest.raises(ValueError, match="one class"):
        GBTreesClassifier().fit(X, ["a"] * len(X))


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("n_levels", [2, 3, 30, 600])
def test_a_category_of_any_cardinality_is_learned(preset, n_levels):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, n_levels, 8000)
    X = pd.DataFrame({"shop": [f"s{code}" for code in codes]})
    y = rng.permutation(np.linspace(-1, 1, n_levels))[codes]
    model = fitted("regression", X[:7000], y[:7000], preset=preset, n_estimators=40)
    assert model.score(X[7000:], y[7000:]) > 0.95


def test_a_category_separates_many_classes():
    codes = np.random.default_rng(0).integers(0, 40, 4000)
    X = pd.DataFrame({"shop": [f"s{code}" for code in codes]})
    model = fitted("labels", X, codes, learning_rate=0.5, n_estimators=30)
    assert model.score(X, codes) > 0.95


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("task", TASKS)
def test_a_column_of_pairs_does_not_overfit(preset, task):
    X = pd.DataFrame({"id": [f"u{i // 2}" for i in range(3000)]})
    y = np.random.default_rng(0).normal(size=3000)
    losses = fitted(task, X, y, preset=preset, n_estimators=20, max_depth=3).history_["train"]
    assert losses[-1] > 0.95 * losses[0]


@pytest.mark.parametrize("preset", PRESETS)
def test_an_id_column_costs_no_accuracy_on_new_rows(preset):
    X, y = mixed_frame(3000)
    errors = []
    for table in (X, X.assign(id=[f"u{i}" for i in range(3000)])):
        model = fitted("regression", table[:2000], y[:2000], preset=preset, n_estimators=40)
        errors.append(rmse(model.predict(table[2000:]), y[2000:]))
    assert errors[1] < 1.1 * errors[0]


def test_held_out_rows_are_not_in_the_statistics_that_they_are_scored_with():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 1500, 6000)
    y = rng.normal(size=1500)[codes] + rng.normal(size=6000)
    X = pd.DataFrame({"shop": [f"s{code}" for code in codes]})
    model = fitted("regression", X, y, preset="auto", n_estimators=30, early_stopping=True)
    assert model.history_["validation"].min() > 1  # the noise, which nothing can predict


def test_a_blank_category_is_a_level_of_its_own_and_an_unseen_one_is_average():
    levels = ["a", "b", "nan", "?", None]
    X, y = pd.DataFrame({"c": levels * 200}), np.tile([-4.0, 0, 2, -2, 4], 200)
    model = fitted("regression", X, y, learning_rate=0.5, n_estimators=20)
    assert_allclose(model.predict(X[:5]), y[:5], atol=0.1)
    assert abs(model.predict({"c": "new"})[0]) < 2.1


@pytest.mark.parametrize("preset", PRESETS)
def test_the_coding_of_a_category_does_not_matter(preset):
    X, y = mixed_frame()
    shops = X["shop"].cat.reorder_categories(X["shop"].cat.categories[::-1])
    other = X.assign(shop=shops.cat.add_categories("unused"), town=X["town"].astype("category"))
    model = fitted("binary", X, y, preset=preset)
    assert_same_model(fitted("binary", other, y, preset=preset), model)
    assert_array_equal(raw(model, other), raw(model, X))


@pytest.mark.parametrize("preset", PRESETS)
def test_importances_are_shares_by_input_column(preset):
    X, y = mixed_frame(1500)
    model = estimator_for(preset=preset, n_estimators=30).fit(X.assign(constant=1), y)
    shares = dict(zip(model.feature_names_in_, model.feature_importances_, strict=True))
    assert sum(shares.values()) == pytest.approx(1)
    assert shares["constant"] == 0
    assert min(shares["income"], shares["town"]) > 0.2 > 0.05 > shares["noise"]


def test_importances_are_shares_of_the_gain():
    X = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (50, 1))
    model = fitted("regression", X, X @ [1.0, 3.0], **STUMP | {"max_depth": 2})
    assert_allclose(model.feature_importances_, [0.1, 0.9], atol=1e-3)
