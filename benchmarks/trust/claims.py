"""Tweedie totals and intervals on claim costs, of which nine in ten are zero.

python -m benchmarks.trust.claims DIR
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.report import print_table
from benchmarks.trust.coverage import lightgbm_intervals, share_inside
from datasets import Table
from gbtrees import GBTreesRegressor


def measure(table: Table, seed: int, threads: int) -> dict[str, float]:
    """Our intervals are asked for the coverage that LightGBM's 90% intervals reach."""
    train, test = table.split(seed)
    model = GBTreesRegressor(loss="tweedie", n_jobs=threads).fit(train.X, train.y)
    peer = lightgbm_intervals(table, 0.9, seed, threads)
    own = model.predict_interval(test.X, share_inside(peer, test.y))
    mean = model.predict(test.X).mean()
    return {
        "seed": seed,
        "over the test total": mean / test.y.mean(),
        "over the training mean": mean / train.y.mean(),
        "coverage": share_inside(own, test.y),
        "LightGBM's coverage": share_inside(peer, test.y),
        "width / LightGBM's": np.diff(own).mean() / np.diff(peer).mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path, help="folder with extra/belgian_motor.parquet")
    parser.add_argument("--threads", type=int, default=2, help="default: 2")
    options = parser.parse_args()
    X = pd.read_parquet(options.suite / "extra" / "belgian_motor.parquet").drop(columns="target")
    table = Table("claims", "regression", X.drop(columns="claim_amount"), X["claim_amount"].values)
    rows = [measure(table, seed, options.threads) for seed in range(3)]
    print_table("Predicted totals, and intervals", pd.DataFrame(rows))


if __name__ == "__main__":
    main()
