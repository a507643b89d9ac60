"""The time, peak memory and test loss of one fit.

CatBoost has an allocator of its own that keeps what an earlier fit freed, so its peak reads low.
"""

import ctypes
import gc
import math
import re
import time
import timeit
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numba.core import event
from sklearn.metrics import log_loss, root_mean_squared_error
from threadpoolctl import threadpool_limits

from datasets import Table

BATCH_CELLS = 10**6


@dataclass(frozen=True)
class Fit:
    seconds: float
    megabytes: float  # peak resident memory above that before the fit; NaN outside Linux
    loss: float
    compiled: bool  # Numba compiled something during the fit, so the time is not typical
    predict_seconds: float = math.nan


def measure_fit(model: Any, train: Table, test: Table, threads: int) -> Fit:
    """Fit `model` on `train`, then score it on `test`."""
    with threadpool_limits(threads), event.install_recorder("numba:compile") as compilations:
        before = _reset_peak_memory()
        start = time.perf_counter()
        model.fit(train.X, train.y)
        seconds = time.perf_counter() - start
        megabytes = _peak_memory() - before
    return Fit(seconds, megabytes, loss_on(model, test), bool(compilations.buffer))


def time_batch(model: Any, test: Table) -> float:
    """Return the lesser of two times to predict the test rows, repeated to `BATCH_CELLS`."""
    n_rows = max(len(test), BATCH_CELLS // test.X.shape[1])
    X = test.X.take(np.arange(n_rows) % len(test), axis=0)
    predict = model.predict if test.task == "regression" else model.predict_proba
    return min(timeit.repeat(lambda: predict(X), number=1, repeat=2))


def loss_on(model: Any, test: Table) -> float:
    """RMSE for regression, and log loss otherwise."""
    if test.task == "regression":
        return float(root_mean_squared_error(test.y, model.predict(test.X)))
    return class_loss(model, test, model.predict_proba(test.X))


def class_loss(model: Any, test: Table, probabilities: Any) -> float:
    probabilities = np.asarray(probabilities, np.float64)
    probabilities = probabilities / probabilities.sum(axis=1, keepdims=True)
    return float(log_loss(test.y, probabilities, labels=model.classes_))


def _reset_peak_memory() -> float:
    """Return freed memory to the system, or the fit would reuse it unseen, and restart the peak."""
    gc.collect()
    with suppress(AttributeError, OSError, TypeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return math.nan
    return _peak_memory()


def _peak_memory() -> float:
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 / 1e6 if found else math.nan
