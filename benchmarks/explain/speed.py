"""Each library's own TreeSHAP, on models of the same size from the same rows."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.libraries import Trees, like_for_like, make_model
from benchmarks.report import progress
from datasets import Table, make_dense

LIBRARIES = ["xgboost", "lightgbm", "gbtrees"]

_TRAIN_ROWS, _COLUMNS, _REPEATS = 20_000, 28, 3
_SHALLOW = Trees(100, depth=6)


class Case(NamedTuple):
    trees: Trees
    n_rows: int
    n_classes: int = 2
    is_pairwise: bool = False


CASES = {
    "100 trees of depth 6": Case(_SHALLOW, 1024),
    "the same, one row": Case(_SHALLOW, 1),
    "the same, interactions": Case(_SHALLOW, 32, is_pairwise=True),
    "100 trees of 255 leaves": Case(Trees(100, leaves=255), 128),
    "5 classes, 100 rounds of depth 6": Case(_SHALLOW, 256, n_classes=5),
}


def run(threads: int) -> pd.DataFrame:
    rows, models = [], {}
    for name, case in CASES.items():
        progress(name)
        table, row = _table(case), {"case": name, "rows": case.n_rows}
        for library in LIBRARIES:
            if (key := (library, case.trees, case.n_classes)) not in models:
                model = make_model(library, table, threads, **like_for_like(library, case.trees))
                models[key] = model.fit(table.X[:_TRAIN_ROWS], table.y[:_TRAIN_ROWS])
            if explain := _explainer(library, models[key], case, threads):
                row[library] = 1e3 * _seconds(explain, table.X[_TRAIN_ROWS:]) / case.n_rows
        rows.append(row)
    results = pd.DataFrame(rows)
    for peer in LIBRARIES[:-1]:
        results[f"speed-up on {peer}"] = results[peer] / results["gbtrees"]
    return results


def _table(case: Case) -> Table:
    n_rows = _TRAIN_ROWS + max(case.n_rows for case in CASES.values())
    table = make_dense(n_rows, _COLUMNS, "regression")
    y = pd.qcut(table.y, case.n_classes, labels=False).astype(np.int64)
    task = replace(table, task="binary" if case.n_classes == 2 else "multiclass", y=y)
    return task[: _TRAIN_ROWS + case.n_rows]


def _explainer(library: str, model: Any, case: Case, threads: int) -> Callable[[Any], Any] | None:
    """Peers are called beneath their scikit-learn wrappers. LightGBM has no interactions."""
    if library == "gbtrees":
        return model.shap_interaction_values if case.is_pairwise else model.shap_values
    if library == "lightgbm":
        predict = partial(model.booster_.predict, pred_contrib=True, num_threads=threads)
        return None if case.is_pairwise else predict
    from xgboost import DMatrix

    option = {"pred_interactions" if case.is_pairwise else "pred_contribs": True}
    return lambda X: model.get_booster().predict(DMatrix(X), **option)


def _seconds(explain: Callable[[Any], Any], X: Any) -> float:
    """The least time of a few calls, after one to warm up."""
    explain(X[:1])
    times = []
    for _ in range(_REPEATS if len(X) > 1 else 10 * _REPEATS):
        start = time.perf_counter()
        explain(X)
        times.append(time.perf_counter() - start)
    return min(times)
