"""Choosing columns, and tuning with Optuna."""

import numpy as np
import optuna
import pandas as pd
import polars as pl
import pytest
from sample_tasks import task
from scipy import sparse
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import gbtrees
from gbtrees import GBTreesClassifier, GBTreesRanker, GBTreesRegressor, select_features

N = 600
RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "noise": RNG.normal(size=N),
        "size": RNG.normal(size=N),
        "code": RNG.integers(100, size=N).astype(str).astype(object) + "x",
        "town": RNG.choice(["Oslo", "Lima", None], N),
        "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(RNG.integers(400, size=N), "D"),
    }
)
Y = X["size"] + 2 * (X["town"] == "Oslo") + RNG.normal(0, 0.5, N)
QUICK = {"n_bags": 1, "learning_rate": 0.3, "max_depth": 3, "derived_features": False}
QUICK |= {"time_column": None, "n_jobs": 1, "random_state": 0}


def test_the_columns_that_matter_are_kept():
    selection = select_features(GBTreesRegressor(**QUICK), X, Y)
    assert selection.columns == ["size", "town"]
    assert selection.losses.index.tolist() == [5, 4, 3, 2, 1]
    assert selection.losses["loss"][1] > 1.5 * selection.losses["loss"][2]
    assert selection.estimator.score(selection.transform(X[X.columns[::-1]]), Y) > 0.8


def test_a_loss_is_that_of_cross_validation():
    model = GBTreesClassifier(**QUICK)
    selection = select_features(model, X, Y > 1, min_features=5)
    scores = gbtrees.cross_fit(model, X, Y > 1, cv=3, scoring="neg_log_loss").scores
    assert selection.losses["loss"][5] == pytest.approx(-scores.mean())


def test_choosing_among_noise_does_not_look_like_skill():
    noise = RNG.normal(size=(150, 200))
    model = GBTreesRegressor(preset="plain", n_estimators=10, max_depth=2, random_state=0)
    y = RNG.normal(size=150)
    assert select_features(model, noise, y, step=0.7).losses["loss"].min() > 0.98 * y.std()


@pytest.mark.parametrize(
    "parameters",
    [
        {"monotonic_cst": {"noise": 1, "size": 1}, "categorical_features": ["code", "town"]},
        {
            "monotonic_cst": [1, 1, 0, 0, 0],
            "categorical_features": [False, False, True, True, False],
        },
        {"monotonic_cst": {1: 1}, "interaction_cst": [[0, 2], [1, 3]], "categorical_features": [3]},
    ],
)
def test_parameters_follow_their_columns(parameters):
    model = GBTreesRegressor(**QUICK, **parameters)
    selection = select_features(model, X, Y, cv=2, step=0.6, min_features=2)
    assert selection.columns == ["size", "town"]
    rows = pd.DataFrame({"size": np.linspace(-2, 2, 200), "town": "Lima"})
    assert (np.diff(selection.estimator.predict(rows)) >= 0).all()


def test_named_columns_are_never_dropped():
    model = GBTreesRanker(preset="plain", n_estimators=5, group_column="query")
    rows = X.assign(query=np.arange(N) // 20)
    selection = select_features(model, rows, np.digitize(Y, [0, 2]), keep=["noise"], step=0.5)
    assert selection.losses["columns"].iloc[-1] == ["noise", "query"]


@pytest.mark.parametrize("convert", [np.asarray, sparse.coo_array, pl.from_pandas, "records"])
def test_any_container_gives_the_same_choice(convert):
    numbers = X[["noise", "size"]]
    rows = numbers.to_dict("records") if convert == "records" else convert(numbers)
    selection = select_features(GBTreesRegressor(**QUICK), rows, X["size"], cv=2)
    assert selection.support.tolist() == [False, True]
    assert selection.transform(rows).shape == (N, 1)


@pytest.mark.parametrize("kind", ["cox", "quantiles", "multilabel", "own regression", "targets"])
def test_every_task_has_a_loss(kind):
    model, rows, y, more = task(kind)
    losses = select_features(model, rows, y, cv=2, step=0.9, **more).losses["loss"]
    assert (losses > 0).all()


def test_optunas_best_parameters_fit_the_best_model_again():
    model = make_pipeline(GBTreesRegressor(preset="plain", n_estimators=5, random_state=0))

    def score(settings):
        return gbtrees.cross_fit(clone(model).set_params(**settings), X, Y, cv=2).scores.mean()

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(0))
    study.optimize(lambda trial: score(gbtrees.suggest(trial, model)), n_trials=3)
    assert study.best_params.keys() == gbtrees.search_space(model).keys()
    assert score(study.best_params) == study.best_value
