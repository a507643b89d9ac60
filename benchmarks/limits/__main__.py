"""Fit a usual table, then one with ten times its rows, columns, category levels or classes."""

import argparse
import pickle
import time
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.measure import measure_fit
from benchmarks.report import describe_machine, print_machine, print_table, progress
from datasets import Table
from gbtrees import GBTreesClassifier

_ROUNDS = {"plain": 50, "auto": 20}  # fixed, so that early stopping hides no growth


class Shape(NamedTuple):
    rows: int = 50_000
    columns: int = 20  # of numbers
    levels: int = 1_000  # of each of two more columns
    classes: int = 5


def make_table(shape: Shape) -> Table:
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=shape[:2]).astype(np.float32)).add_prefix("x")
    quantity = X["x0"] + X["x1"] * X["x2"] + rng.normal(size=shape.rows)
    for name in ("shop", "item"):
        codes = rng.integers(0, shape.levels, shape.rows)
        X[name] = pd.Categorical.from_codes(codes, [f"{name} {i}" for i in range(shape.levels)])
        quantity += rng.normal(size=shape.levels)[codes]
    return Table("limits", "multiclass", X, pd.qcut(quantity.to_numpy(), shape.classes, False))


def measure(shape: Shape, preset: Any, threads: int) -> dict[str, float]:
    table, rounds = make_table(shape), _ROUNDS[preset]
    options: dict[str, Any] = {
        "n_estimators": rounds,
        "n_iter_no_change": rounds,
        "n_jobs": threads,
    }
    if preset == "auto":
        options["n_bags"] = 2  # or the recipe would give more rows fewer members
    model = GBTreesClassifier(preset=preset, **options)
    fit = measure_fit(model, table, table, threads)
    if fit.compiled:
        fit = measure_fit(model, table, table, threads)
    start = time.perf_counter()
    model.predict_proba(table.X)
    return {
        "fit s": fit.seconds,
        "peak MB": fit.megabytes,
        "predict s": time.perf_counter() - start,
        "file MB": len(pickle.dumps(model)) / 1e6,
    }


def compare(usual: Shape, preset: str, threads: int) -> pd.DataFrame:
    figures = {"usual": measure(usual, preset, threads)}
    for name, size in usual._asdict().items():
        progress(f"{preset}: {10 * size:,} {name}")
        larger = usual._replace(**{name: 10 * size})
        figures[f"{10 * size:,} {name}"] = measure(larger, preset, threads)
    frame = pd.DataFrame(figures).T
    ratios = (frame / frame.iloc[0]).rename(columns=lambda name: f"{name.split()[0]} ratio")
    return frame.join(ratios).reset_index(names="table")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.limits", description=__doc__)
    add = parser.add_argument
    for name, size in Shape()._asdict().items():
        add(f"--{name}", type=int, default=size, help=f"of the usual table; default: {size}")
    add("--presets", nargs="+", choices=_ROUNDS, default=[*_ROUNDS], help="default: both")
    add("--threads", type=int, default=2, help="default: 2")
    options = parser.parse_args(arguments)
    usual = Shape(*(getattr(options, name) for name in Shape._fields))
    if usual.columns < 3 or usual.levels < 1 or not 2 <= usual.classes <= usual.rows / 20:
        parser.error("it needs 3 columns, a level, 2 classes, and 20 rows for each class")
    print_machine(describe_machine(["gbtrees"], options.threads))
    for preset in options.presets:
        title = f"preset={preset!r}, {_ROUNDS[preset]} rounds, beside {usual}"
        print_table(title, compare(usual, preset, options.threads))


if __name__ == "__main__":
    main()
