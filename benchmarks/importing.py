"""Other libraries' default models, after import, save and load: how they agree, and how fast.

    python -m benchmarks.importing DIR

A difference is in probabilities, or in units of the largest prediction. CatBoost gets each
category's codes as numbers. All predict on one thread.
"""

import argparse
import tempfile
import timeit
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import gbtrees
from benchmarks.libraries import PEERS, make_model, prepare
from benchmarks.report import geometric_mean, print_table, progress
from benchmarks.suite import read_table, read_tasks
from datasets import Table

_TRAINED_ROWS, _TIMED_ROWS, _CATBOOST_TREES = 10_000, 10_000, 100


def measure(library: str, table: Table) -> dict[str, Any]:
    table, settings = prepare(library, table), {}
    if library == "catboost":
        table, settings = replace(table, X=table.X.astype(float)), {"iterations": _CATBOOST_TREES}
    train, test = table.split(0)
    train = train[:_TRAINED_ROWS]
    theirs = make_model(library, train, 1, **settings).fit(train.X, train.y)
    with tempfile.TemporaryDirectory() as folder:
        gbtrees.import_model(theirs).save(Path(folder, "model.gbt"))
        ours = gbtrees.load(Path(folder, "model.gbt")).set_params(n_jobs=1)
    X = test.X.take(np.arange(_TIMED_ROWS) % len(test))
    method = "predict" if table.task == "regression" else "predict_proba"
    options = {"thread_count": 1} if library == "catboost" else {}
    calls = lambda: getattr(theirs, method)(X, **options), lambda: getattr(ours, method)(X)
    expected, found = (call() for call in calls)
    their_time, our_time = (min(timeit.repeat(call, number=1, repeat=2)) for call in calls)
    difference = abs(found - expected).max() / max(abs(expected).max(), 1)
    progress(f"{table.name}, {library}: {difference:.1e}, {their_time / our_time:.1f}x")
    return {"library": library, "difference": difference, "speed-up": their_time / our_time}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path, help="folder of tables")
    suite = parser.parse_args().suite
    tables = (read_table(suite, name) for name in read_tasks(suite))
    with threadpool_limits(1):
        runs = pd.DataFrame(measure(library, table) for table in tables for library in PEERS)
    summary = runs.groupby("library").agg(
        largest_difference=("difference", lambda values: f"{values.max():.1e}"),
        mean_speed_up=("speed-up", geometric_mean),
        least_speed_up=("speed-up", "min"),
    )
    print_table("Imported models", summary.reset_index())


if __name__ == "__main__":
    main()
