"""Default fits on raw tables with text or in time order, beside the peers' recorded losses.

    python -m benchmarks.hard DIR --kind text

`DIR` is a suite whose index also gives each table's `kind`, and the `date_column` of one that is
sorted by time. Such a table is tested on its last quarter, and any other on a random quarter.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.libraries import make_model
from benchmarks.measure import loss_on
from benchmarks.report import geometric_mean, print_table
from benchmarks.suite import read_table
from benchmarks.trust.coverage import measure_sets, share_inside
from datasets import Table

_LEAST_COUNTED = 0.8  # in the mean, so that one large win cannot hide the other tables


def split(table: Table, date_column: str) -> tuple[Table, Table]:
    if not date_column:
        return table.split(0)
    dates = table.X[date_column]
    is_past = (dates < dates.iloc[len(table) * 3 // 4]).to_numpy()
    return (
        replace(table, X=table.X[is_past], y=table.y[is_past]),
        replace(table, X=table.X[~is_past], y=table.y[~is_past]),
    )


def measure(table: Table, date_column: str, peers: pd.DataFrame) -> dict[str, Any]:
    train, test = split(table, date_column)
    start = time.process_time()
    model = make_model("gbtrees", train, 1, 0).fit(train.X, train.y)
    loss, seconds = loss_on(model, test), time.process_time() - start
    if table.task == "regression":
        coverage = share_inside(model.predict_interval(test.X), test.y)
    else:
        coverage = measure_sets(model, test, 0.9)["coverage"]
    return {
        "table": table.name,
        "loss": loss / peers["loss"].min(),
        "time": seconds / peers.loc["catboost", "cpu_seconds"],
        "coverage": coverage,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path, help="folder of tables and the peers' recorded losses")
    parser.add_argument("--kind", required=True, help="such as text or time")
    options = parser.parse_args()
    index = pd.read_csv(options.suite / "index.csv", keep_default_na=False)
    recorded = pd.read_csv(options.suite / "baselines.csv").query("seed == 0")
    peers = recorded.set_index(["dataset", "library"])
    rows = pd.DataFrame(
        measure(read_table(options.suite, one.name), one.date_column, peers.loc[one.name])
        for one in index[index["kind"] == options.kind].itertuples()
    )
    print_table("Loss over the better peer's, time over CatBoost's, and coverage at 0.9", rows)
    print(f"\nMean loss: {geometric_mean(rows['loss'].clip(lower=_LEAST_COUNTED)):.3f}")


if __name__ == "__main__":
    main()
