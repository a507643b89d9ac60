"""A derived feature's value goes back to the columns that earned it, row by row."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from samples import KEEPING_EVERY_FAMILY, estimator_for, rmse

from gbtrees.training.config import tuned


def explained(X, y, feature):
    """The values of a model that leans on features whose name matches `feature`."""
    model = estimator_for(preset="auto", n_estimators=60, n_bags=2).fit(X, y)
    gains = model.trees_to_dataframe().groupby("feature")["gain"].sum()
    assert gains.filter(regex=feature).sum() > 0.3 * gains.sum()
    return model, model.shap_values(X).values


def test_a_linear_score_gives_each_column_its_own_term():
    X, slopes = np.random.default_rng(0).normal(size=(1500, 6)), np.array([3, -2, 2, 1, 1, 0])
    values = explained(X, X @ slopes, "linear score")[1]
    terms = (X - X.mean(axis=0)) * slopes
    assert max(rmse(values[:, j], terms[:, j]) / abs(slopes[j]) for j in range(5)) < 0.2
    assert np.abs(values[:, 5]).mean() < 0.03


def test_a_product_of_skewed_columns_is_shared_as_shapley_would():
    rng = np.random.default_rng(0)
    a, b = rng.uniform(-1, 3, 2000), rng.uniform(-2, 2, 2000) * (rng.random(2000) < 0.6) + 1
    X = pd.DataFrame({"a": a, "b": b, "c": rng.normal(size=2000)})
    y = np.abs(a * b - 1)
    values = explained(X, y, r"[ab] \* [ab]")[1]
    every = np.abs(np.outer(a, b) - 1)
    shapley = (every.mean(axis=1) - every.mean() + y - every.mean(axis=0)) / 2
    assert rmse(values[:, 0], shapley) < 0.6 * rmse(values[:, :2].mean(axis=1), shapley)
    assert np.abs(values[:, 2]).mean() < 0.1 * y.std()


def test_a_pair_of_categories_gives_each_its_main_effect_and_half_the_rest():
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 12, (2, 3000))
    joint, main = rng.normal(size=(12, 12)), np.linspace(-1, 1, 12)
    joint -= joint.mean(axis=0)
    joint -= joint.mean(axis=1, keepdims=True)
    X = pd.DataFrame({"a": a, "b": b}).astype("category")
    with tuned(probes=KEEPING_EVERY_FAMILY):
        model, values = explained(X, joint[a, b] + main[a], r"\([ab], [ab]\)|linear score")
    assert rmse(values[:, 0], main[a] + joint[a, b] / 2) < 0.25  # the fit errs by 0.16
    assert rmse(values[:, 1], joint[a, b] / 2) < 0.15
    assert rmse(model.shap_interaction_values(X).values[:, 0, 1], joint[a, b] / 2) < 0.2


def shapley_values(predict, row, background):
    """The exact values of one row, from the model's answers for every order of the columns."""
    values = np.zeros(len(row))
    orders = list(permutations(range(len(row))))
    for order in orders:
        mixed = background.copy()
        for j in order:
            values[j] -= predict(mixed).mean()
            mixed[:, j] = row[j]
            values[j] += predict(mixed).mean()
    return values / len(orders)


@pytest.mark.parametrize("has_background", [False, True])
def test_columns_that_cancel_in_a_score_get_about_their_shapley_values(has_background):
    rng = np.random.default_rng(0)
    billed = rng.uniform(100, 1000, 3000)
    fees = rng.uniform(0, 60, 3000)
    X = np.column_stack([billed, fees, billed + fees + rng.normal(0, 15, 3000)])
    y = X @ [1, 1, -1] + 8 * rng.logistic(size=3000) > 0
    model = estimator_for("binary", preset="auto", n_estimators=60, n_bags=2).fit(X, y)
    assert len(model.linear_terms())
    background = X[-100:]
    exact = np.array([shapley_values(model.decision_function, row, background) for row in X[:12]])
    found = model.shap_values(X[:12], background=background if has_background else None).values
    assert abs(found - exact).mean() < 0.35 * abs(exact).mean()
