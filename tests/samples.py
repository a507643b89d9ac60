"""Small seeded tables, and estimators that fit them quickly."""

import numpy as np
import pandas as pd

from gbtrees import GBTreesClassifier, GBTreesRegressor

TASKS = ("regression", "binary", "multiclass")
PRESETS = ("plain", "auto")
KEEPING_EVERY_FAMILY = {"noise": -1e9, "least_gain": -1e9}  # of derived features, as tuned `probes`
TOWNS = np.array(["bern", "doha", "kyiv", "lima", "oslo", "riga"], object)


def numbers(n_rows=600, n_columns=5, missing=0.0, seed=0):
    """A matrix, and a quantity that depends on its first three columns."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns))
    y = 2 * X[:, 0] + X[:, 1] * X[:, 2] + 0.3 * rng.normal(size=n_rows)
    X[rng.random(X.shape) < missing] = np.nan
    return X, y


def mixed_frame(n_rows=600, seed=0):
    """Numbers, text, dates and blanks, and a quantity that depends on all but "noise"."""
    rng = np.random.default_rng(seed)
    town, shop, day = (rng.integers(0, n, n_rows) for n in (len(TOWNS), 40, 700))
    income, is_member = rng.normal(size=n_rows), rng.random(n_rows) < 0.4
    frame = pd.DataFrame(
        {
            "income": income,
            "town": TOWNS[town],
            "shop": pd.Categorical([f"s{i}" for i in shop]),
            "plan": np.where(is_member, "member", "guest"),
            "joined": pd.Timestamp("2022-01-01") + pd.to_timedelta(day, unit="D"),
            "noise": rng.integers(0, 50, n_rows),
        }
    )
    y = 2 * income + np.array([2, -2, 1, 0, -1, 3])[town] + shop % 2 + is_member + day / 400
    for name in ("income", "town", "joined"):
        frame[name] = frame[name].mask(rng.random(n_rows) < 0.05)
    return frame, y + 0.2 * rng.normal(size=n_rows)


def weights_for(y, seed=0):
    return np.random.default_rng(seed).uniform(0.5, 3, len(y))


def target_for(task, y):
    """Two or three uneven classes cut from `y`, or `y` itself for "regression" and "labels"."""
    if task in ("regression", "labels"):
        return y
    return np.digitize(y, np.quantile(y, [0.6] if task == "binary" else [0.3, 0.8]))


def estimator_for(task="regression", **options):
    cls = GBTreesRegressor if task == "regression" else GBTreesClassifier
    return cls(**{"preset": "plain", "n_estimators": 10, "n_jobs": 1} | options)


def fitted(task, X, y, sample_weight=None, **options):
    return estimator_for(task, **options).fit(X, target_for(task, y), sample_weight)


def raw(model, X):
    """A classifier's logits, or a regressor's predictions."""
    return getattr(model, "decision_function", model.predict)(X)


def rmse(found, expected):
    return float(np.sqrt(np.mean((found - expected) ** 2)))
