"""Fit on the first half of a table; then predict a batch, learn it, and go on to the next."""

import copy
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.libraries import make_model, prepare
from benchmarks.measure import loss_on
from datasets import Table

BATCH_ROWS = 168
_RETRAINED_TREES = 300


def follow(model: Any, table: Table, learn: Callable[[int, int], object]) -> tuple[float, float]:
    """The loss over the second half, and the median seconds of `learn(start, stop)`."""
    losses, sizes, seconds = [], [], []
    for start in range(len(table) // 2, len(table), BATCH_ROWS):
        batch = table[start : start + BATCH_ROWS]
        losses.append(loss_on(model, batch))
        sizes.append(len(batch))
        before = time.perf_counter()
        learn(start, start + len(batch))
        seconds.append(time.perf_counter() - before)
    power = 2 if table.task == "regression" else 1
    loss = np.average(np.power(losses, power), weights=sizes) ** (1 / power)
    return float(loss), float(np.median(seconds))


def updated(table: Table, threads: int, **settings: Any) -> dict[str, float]:
    half = len(table) // 2
    model = make_model("gbtrees", table, threads, **settings).fit(table.X[:half], table.y[:half])
    copy.copy(model).partial_fit(table.X[:BATCH_ROWS], table.y[:BATCH_ROWS])  # compiles
    frozen = loss_on(model, table[half:])
    loss, seconds = follow(model, table, lambda a, b: model.partial_fit(table.X[a:b], table.y[a:b]))
    return {"trees": model.n_trees_, "frozen": frozen, "updated": loss, "update ms": 1e3 * seconds}


def retrained(table: Table, threads: int) -> tuple[float, float]:
    table, half = prepare("lightgbm", table), len(table) // 2
    model = make_model("lightgbm", table, threads, n_estimators=_RETRAINED_TREES)
    model.fit(table.X[:half], table.y[:half])
    return follow(model, table, lambda _, stop: model.fit(table.X[:stop], table.y[:stop]))
