"""Default models on real tables: what their SHAP values cost, and how well they add up."""

import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.libraries import make_model
from benchmarks.report import progress
from datasets import Table

_ROWS = 256


def run(tables: Iterable[Table], threads: int) -> pd.DataFrame:
    return pd.DataFrame([_check(table, threads) for table in tables])


def _check(table: Table, threads: int) -> dict[str, Any]:
    progress(table.name)
    train, test = table.split(seed=0)
    model, X = make_model("gbtrees", train, threads).fit(train.X, train.y), test.X[:_ROWS]
    model.shap_values(X[:1])
    start = time.perf_counter()
    result = model.shap_values(X)
    seconds = time.perf_counter() - start
    raw = getattr(model, "decision_function", model.predict)(X)
    gaps = np.abs(result.base_values + result.values.sum(axis=1) - raw)
    return {
        "table": table.name,
        "trees": model.n_trees_,
        "outputs": raw[0].size,
        "ms per row": 1e3 * seconds / len(X),
        "largest gap, in standard deviations of the raw prediction": gaps.max() / raw.std(),
    }
