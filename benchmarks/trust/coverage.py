"""Coverage and width of intervals, beside conformalised quantile regression, and of sets."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.model_selection import train_test_split

from benchmarks.libraries import make_model, prepare
from datasets import Table

_CALIBRATION_SHARE = 0.2


def measure_intervals(
    model: Any, table: Table, coverage: float, seed: int, threads: int
) -> dict[str, float]:
    """`model` was fitted on the training part of ``table.split(seed)``."""
    test = table.split(seed)[1]
    own = model.predict_interval(test.X, coverage)
    peer = lightgbm_intervals(table, coverage, seed, threads)
    width, peer_width = np.diff(own).mean(), np.diff(peer).mean()
    return {
        "coverage": share_inside(own, test.y),
        "LightGBM's coverage": share_inside(peer, test.y),
        "width": width,
        "LightGBM's width": peer_width,
        "width / LightGBM's": width / peer_width,
    }


def measure_sets(model: Any, test: Table, coverage: float) -> dict[str, float]:
    sets = model.predict_set(test.X, coverage)
    return {
        "coverage": (sets & (model.classes_ == test.y[:, None])).any(axis=1).mean(),
        "classes per set": sets.sum(axis=1).mean(),
        "empty sets": (~sets.any(axis=1)).mean(),
        "accuracy": (model.predict(test.X) == test.y).mean(),
    }


def lightgbm_intervals(table: Table, coverage: float, seed: int, threads: int) -> np.ndarray:
    """Two default quantile models, both moved outward by one margin from rows they did not see."""
    train, test = prepare("lightgbm", table).split(seed)
    X, X_held, y, y_held = train_test_split(
        train.X, train.y, test_size=_CALIBRATION_SHARE, random_state=seed
    )
    train = replace(train, X=X, y=y)
    low, high = (
        make_model("lightgbm", train, threads, seed, objective="quantile", alpha=alpha).fit(X, y)
        for alpha in ((1 - coverage) / 2, (1 + coverage) / 2)
    )
    misses = np.sort(np.maximum(low.predict(X_held) - y_held, y_held - high.predict(X_held)))
    margin = misses[min(int(np.ceil((len(misses) + 1) * coverage)), len(misses)) - 1]
    return np.column_stack([low.predict(test.X) - margin, high.predict(test.X) + margin])


def share_inside(intervals: np.ndarray, y: np.ndarray) -> float:
    return float(((intervals[:, 0] <= y) & (y <= intervals[:, 1])).mean())
