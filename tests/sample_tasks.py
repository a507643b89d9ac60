"""An estimator and a small table for every kind of loss and target."""

import numpy as np
from samples import mixed_frame
from scipy import special

from gbtrees import GBTreesClassifier, GBTreesRanker, GBTreesRegressor, GBTreesSurvival

REGRESSIONS = (
    "squared_error",
    "absolute_error",
    "huber",
    "quantile",
    "poisson",
    "gamma",
    "tweedie",
)
SINGLE_OUTPUT = (*REGRESSIONS, "binary", "ranking", "cox", "aft", "own regression", "own binary")
KINDS = (*SINGLE_OUTPUT, "multiclass", "multilabel", "quantiles", "targets")


def pseudo_huber(y, raw):
    root = np.sqrt(1 + (raw - y) ** 2)
    return (raw - y) / root, 1 / root


def logistic(y, raw):
    chance = special.expit(raw)
    return chance - y, chance * (1 - chance)


def task(kind, n_rows=400, seed=0, **options):
    """An unfitted estimator, X, y, and any more arguments that `fit` needs."""
    X, y = mixed_frame(n_rows, seed)
    options = {"preset": "plain", "n_estimators": 8, "n_jobs": 1} | options
    if kind in REGRESSIONS:
        return GBTreesRegressor(loss=kind, quantile=0.8, **options), X, np.exp(y / 4), {}
    if kind in ("cox", "aft"):
        records = np.rec.fromarrays([np.arange(n_rows) % 4 > 0, np.exp(y / 4)], names="event,time")
        return GBTreesSurvival(loss=kind, **options), X, records, {}
    if kind == "ranking":
        groups = {"groups": np.arange(n_rows) % (n_rows // 10)}
        return GBTreesRanker(**options), X, np.digitize(y, [1, 3, 5]), groups
    cls, own, target = {
        "binary": (GBTreesClassifier, {}, y > 2),
        "own binary": (GBTreesClassifier, {"loss": logistic}, y > 2),
        "multiclass": (GBTreesClassifier, {}, np.digitize(y, [1, 4])),
        "multilabel": (GBTreesClassifier, {}, np.c_[y > 2, X["plan"] == "guest"]),
        "own regression": (GBTreesRegressor, {"loss": pseudo_huber}, y),
        "quantiles": (GBTreesRegressor, {"loss": "quantile", "quantile": [0.1, 0.5, 0.9]}, y),
        "targets": (GBTreesRegressor, {}, np.c_[y, 1000 * y * y]),
    }[kind]
    return cls(**own, **options), X, target, {}
