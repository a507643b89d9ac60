"""The JAX backend's test loss beside the Numba backend's, on each table of a suite.

Each split is a random 75% to fit and 25% to test. Two fits that differ in one split of one tree go
their own ways from there, which moves a small table's test loss by a percent or two in either
direction. So a table is split again until `--test-rows` rows were tested, and losses are averaged.
A table whose `split` is "time" in the suite's index is tested once, on its last quarter.
Simulated devices are slow, which `--rows`, `--rounds` and `--probe-rounds` make up for.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from benchmarks.libraries import make_model
from benchmarks.measure import loss_on
from benchmarks.report import geometric_mean, print_table, progress
from benchmarks.suite import read_table, read_tasks
from datasets import Table, make_dense
from gbtrees.training.config import tuned
from gbtrees.training.tuning import ProbeSettings

BACKENDS: dict[str, dict[str, Any]] = {
    "numba": {},
    "jax": {"backend": "jax"},
    "mixed": {"backend": "jax", "mixed_precision": True},
}


def thinned(table: Table, n_rows: int | None) -> Table:
    """Return at most `n_rows` random rows, in their order."""
    rows = np.sort(np.random.default_rng(0).permutation(len(table))[:n_rows])
    return replace(table, X=table.X.iloc[rows], y=table.y[rows])


def make_untidy(n_rows: int, n_features: int) -> Table:
    """Return a synthetic table whose column x0 is a category, and whose x1 has blanks."""
    table = make_dense(n_rows, n_features, "binary")
    frame = pd.DataFrame(table.X).add_prefix("x")
    frame["x0"] = "level " + pd.qcut(frame["x0"], 20, labels=False).astype(str)
    frame["x1"] = frame["x1"].mask(frame.index % 10 == 0)
    return replace(table, name="untidy", X=frame)


def splits_of(table: Table, n_tested: int, is_in_time_order: bool) -> list[tuple[Table, Table]]:
    if is_in_time_order:
        return [(table[: len(table) * 3 // 4], table[len(table) * 3 // 4 :])]
    return [table.split(seed) for seed in range(max(-(-4 * n_tested // len(table)), 1))]


def compare(
    splits: Sequence[tuple[Table, Table]], settings: dict[str, Any], backends: Sequence[str]
) -> dict[str, Any]:
    table, n_splits, losses = splits[0][0], len(splits), dict.fromkeys(["numba", *backends], 0.0)
    for seed, (train, test) in enumerate(splits):
        for name in losses:
            model = make_model("gbtrees", train, 1, seed, **settings, **BACKENDS[name])
            model.fit(train.X, train.y).set_params(backend="numba", mixed_precision=False)
            losses[name] += loss_on(model, test) / n_splits
    ratios = {f"{name} / numba": losses[name] / losses["numba"] for name in backends}
    progress(f"{table.name}: {ratios}")
    return {"table": table.name, "splits": n_splits, "numba's loss": losses["numba"], **ratios}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("suite", type=Path, help="folder of tables, as benchmarks/suite.py describes")
    add("--tables", nargs="+", help="default: all")
    add("--preset", choices=["plain", "auto"], default="plain")
    add("--rounds", type=int, help="default: the preset's")
    add("--probe-rounds", type=int, help="of the trial fits that choose derived features")
    add("--rows", type=int, help="the most rows to take from a table; default: all")
    add("--backends", nargs="+", choices=["jax", "mixed"], default=["jax", "mixed"])
    add("--test-rows", type=int, default=4000, help="default: 4000")
    options = parser.parse_args(arguments)
    settings, rows = {"preset": options.preset, "n_estimators": options.rounds or "auto"}, []
    index = pd.read_csv(options.suite / "index.csv", index_col="name")
    probe = {"n_estimators": options.probe_rounds} if options.probe_rounds else {}
    for name in options.tables or read_tasks(options.suite):
        table = thinned(read_table(options.suite, name), options.rows)
        splits = splits_of(table, options.test_rows, index.loc[name].get("split") == "time")
        with tuned(probes={"parameters": ProbeSettings().parameters | probe}):
            rows.append(compare(splits, settings, options.backends))
    results = pd.DataFrame(rows)
    ratios = results.filter(like="/")
    results.loc[len(results), ["table", *ratios]] = "geometric mean", *ratios.apply(geometric_mean)
    results[list(ratios)] = results[list(ratios)].map(lambda ratio: f"{ratio - 1:+.2%}")
    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    print_table(f"Test loss on {devices}, {settings}", results)


if __name__ == "__main__":
    main()
