import numpy as np
import pandas as pd
import pytest
from inside import blocks_of, formulas_of, model_of
from numpy.testing import assert_array_equal
from samples import fitted, numbers, rmse

from gbtrees import GBTreesClassifier, GBTreesRegressor
from gbtrees.features.kinds.ridge import RidgeScores
from gbtrees.features.kinds.statistic import Statistics
from gbtrees.model.parameters import read_parameters
from gbtrees.training import recipe
from gbtrees.training.config import tuned


def kinds_in(model):
    return {block.kind for block in model_of(model).features.blocks}


def errors_with_and_without_derived(X, y, n_train):
    models = [
        GBTreesRegressor(derived_features=derived, n_estimators=100).fit(X[:n_train], y[:n_train])
        for derived in ("auto", False)
    ]
    return models[0], *(rmse(model.predict(X[n_train:]), y[n_train:]) for model in models)


def test_a_ridge_score_is_kept_for_a_linear_target():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 12))
    model, derived, raw = errors_with_and_without_derived(X, X @ rng.normal(size=12), 1000)
    assert "ridge" in kinds_in(model)
    assert derived < raw / 2


def test_a_product_is_kept_where_the_target_follows_one():
    X = np.random.default_rng(0).normal(size=(3000, 5))
    model, derived, raw = errors_with_and_without_derived(X, np.sin(2 * X[:, 0] * X[:, 1]), 2000)
    assert {"x0 * x1", "x1 * x0"} & set(formulas_of(model))
    assert derived < raw / 2


def test_many_products_are_found_among_many_columns_and_no_score_reads_them():
    X = np.random.default_rng(0).normal(size=(4000, 12))
    y = X @ np.linspace(1, 2, 12) + sum(X[:, j] * X[:, j + 5] for j in range(5))
    model, derived, raw = errors_with_and_without_derived(X, y, 3000)
    features = model_of(model).features
    products = {frozenset(name.split(" * ")) for name in formulas_of(model)}
    assert len(products & {frozenset({f"x{j}", f"x{j + 5}"}) for j in range(5)}) >= 3
    (scores,) = blocks_of(features, RidgeScores)
    assert (len(scores), len(scores.inputs)) == (1, 12)
    assert derived < 0.6 * raw


def test_a_pair_of_categories_is_kept_where_only_the_pair_tells():
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 25, (2, 8000))
    X = pd.DataFrame({"a": a.astype(str), "b": b.astype(str)})
    model, derived, raw = errors_with_and_without_derived(X, rng.normal(size=(25, 25))[a, b], 7000)
    assert {frozenset(e.columns) for e in blocks_of(model_of(model).features, Statistics)} >= {
        frozenset({0, 1})
    }
    assert derived < 0.7 * raw


def step_and_noise():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 6))
    return X, (X[:, 0] > 0) + rng.normal(size=5000)


def test_a_small_bag_derives_nothing_where_nothing_pays():
    assert kinds_in(GBTreesRegressor(n_bags=2).fit(*step_and_noise())) == {"values"}


def test_only_half_of_the_members_see_refused_features():
    model = GBTreesRegressor(n_bags=4).fit(*step_and_noise())._model
    owners = np.repeat(model.members, np.diff(model.trees.starts))
    assert set(owners[model.trees.nodes[:, 0] >= 6]) == {1, 2}


def test_features_that_clearly_harm_are_not_even_spare():
    X, y = step_and_noise()
    with tuned(probes={"clear_harm": -1.0}):  # as if each had lost by much
        assert kinds_in(GBTreesRegressor(n_bags=4).fit(X, y)) == {"values"}


def test_two_columns_being_equal_is_found():
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(4000, 8))
    is_equal = rng.random(4000) < 0.1
    X[is_equal, 5] = X[is_equal, 2]
    model, derived, raw = errors_with_and_without_derived(X, is_equal * 1.0, 3000)
    assert "distance" in kinds_in(model)
    assert derived < raw / 10


def test_negative_zero_is_zero_in_a_ratio():
    rng = np.random.default_rng(0)
    X = np.round(rng.normal(size=(2000, 3)) * 3)
    y = np.clip(X[:, 0] / (X[:, 1] + 0.01), -3, 3) + 0.1 * rng.normal(size=2000)
    model = GBTreesRegressor(n_estimators=30).fit(X + 0.0, y)
    assert any(" / " in formula for formula in formulas_of(model))
    assert_array_equal(model.predict(X), model.predict(X + 0.0))


def test_a_first_blank_in_a_small_category_goes_with_the_majority():
    X = pd.DataFrame({"plan": ["a"] * 20 + ["b"] * 380})
    model = GBTreesRegressor(preset="plain").fit(X, 100.0 * (X["plan"] == "a"))
    assert model.predict({"plan": None}) == model.predict({"plan": "b"})


def test_a_group_with_a_whole_class_is_always_trained_on():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 3, 600)
    X = y[:, None] + 0.1 * rng.normal(size=(600, 2))
    assert GBTreesClassifier().fit(X, y, groups=y).predict_proba(X)[np.arange(600), y].mean() > 0.95


def test_a_group_with_most_rows_is_always_trained_on():
    X = np.random.default_rng(0).normal(size=(2000, 2))
    y, groups = np.sin(3 * X[:, 0]), np.arange(2000).clip(1959) // 20
    assert GBTreesRegressor().fit(X, y, groups=groups).score(X, y) > 0.99


def test_a_warm_start_on_other_rows_keeps_the_features_and_says_so():
    rng = np.random.default_rng(0)
    shop, effect = rng.integers(0, 200, 9300), rng.normal(size=200)
    X = pd.DataFrame(rng.normal(size=(9300, 6))).rename(columns=str)
    y, X["shop"] = X.sum(axis=1).to_numpy() + effect[shop], shop.astype(str)
    model = GBTreesRegressor(n_estimators=60, warm_start=True).fit(X[:8000], y[:8000])
    before, features = rmse(model.predict(X[8300:]), y[8300:]), model_of(model).features
    with pytest.warns(UserWarning, match="other rows"):
        model.set_params(n_estimators=70).fit(X[8000:8300], y[8000:8300])
    assert model_of(model).features is features
    assert rmse(model.predict(X[8300:]), y[8300:]) < 1.1 * before


@pytest.mark.parametrize("n_rows", [100, 5_000, 50_000, 10**6, 10**9])
@pytest.mark.parametrize("n_logits", [1, 10, 26, 100])
def test_the_default_stays_under_the_tree_budget(n_rows, n_logits):
    asked = read_parameters(GBTreesRegressor().get_params())
    found = recipe.resolve(asked, recipe.Facts(n_rows, 0, n_logits, n_rows))
    assert found.n_bags * found.n_estimators * max(n_logits, 10) <= 10 * recipe.TREE_BUDGET


def test_weak_columns_that_only_a_ridge_score_can_use_are_kept():
    X = numbers(600, 8)[0]
    model = fitted("regression", X, X @ 0.6 ** np.arange(8), preset="auto")
    assert (model.feature_importances_[:7] > 0).all()  # the last is too weak to tell from noise


@pytest.mark.parametrize("n_levels", [2, 12])
@pytest.mark.parametrize("seed", range(3))
def test_a_dominant_category_leaves_the_test_error_near_the_held_out_one(seed, n_levels):
    X, y = numbers(2000, seed=seed)
    level = np.random.default_rng(seed).integers(0, n_levels, 2000)
    X, y = pd.DataFrame(X).assign(level=level.astype(str)), y + 1000 * level
    model = GBTreesRegressor(n_estimators=300).fit(X[:1000], y[:1000])
    assert rmse(model.predict(X[1000:]), y[1000:]) < 2 * model.history_["validation"].min()


@pytest.mark.parametrize("loss", ["absolute_error", "huber", "quantile"])
def test_a_robust_loss_reaches_a_far_group_but_not_a_few_outliers(loss):
    X, y = numbers(2000)
    is_far = X[:, 4] > 1.3
    y, wild = y + 1e4 * is_far, np.flatnonzero(~is_far)[:3]
    y[wild] = -1e6
    model = GBTreesRegressor(loss=loss, n_estimators=300, n_bags=1).fit(X, y)
    predictions = model.predict(X)
    assert np.median(abs(predictions - y)[is_far]) < 200
    assert abs(predictions[wild]).max() < 100


def test_a_stray_zero_in_each_column_does_not_cost_their_ratio():
    X = np.random.default_rng(0).lognormal(size=(3000, 4))
    y = np.sin(3 * np.log(X[:, 0] / X[:, 1]))
    X[0, 0] = X[1, 1] = 0
    model, derived, raw = errors_with_and_without_derived(X, y, 2000)
    assert {"x0 / x1", "x1 / x0"} & set(formulas_of(model))
    assert derived < 0.6 * raw


def test_variants_get_more_rounds_only_with_their_lower_rate():
    def changed(**given):
        asked = read_parameters(GBTreesRegressor(preset="best", **given).get_params())
        variants = recipe.resolve(asked, recipe.Facts(5000, 0, 1, 5000)).variants
        return {name for one in variants for name in one} & {"learning_rate", "n_estimators"}

    assert changed() == {"learning_rate", "n_estimators"}
    assert changed(learning_rate=0.1) == set()


def test_an_amount_that_matters_in_a_narrow_range_is_learned():
    rng = np.random.default_rng(1)
    X = np.c_[rng.integers(0, 10, (3000, 2)), rng.integers(100, 1_500_000, 3000)]
    is_near_limit = (X[:, 2] > 950_000) & (X[:, 2] < 1_000_000)
    y = rng.random(3000) < np.where(is_near_limit, 0.6, 0.02 + 0.015 * X[:, 0])
    near, far = GBTreesClassifier().fit(X, y).predict_proba([[5, 5, 975_000], [5, 5, 500_000]]).T[1]
    assert near > 1.5 * far
