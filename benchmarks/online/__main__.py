"""python -m benchmarks.online SUITE [--only drift steady compress]"""

import argparse
import copy
import pickle
import timeit
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.libraries import make_model
from benchmarks.measure import loss_on
from benchmarks.online.streams import retrained, updated
from benchmarks.report import describe_machine, print_machine, print_table
from benchmarks.suite import read_table
from datasets import Table

_MODELS: dict[str, dict[str, Any]] = {"auto": {}, "plain": {"preset": "plain", "n_estimators": 300}}
_TABLES = ("bike_sharing", "california_housing", "wine_quality", "adult", "higgs_7k", "satellite")
_MOST_ROWS = 20_000


def drift(suite: Path, threads: int) -> pd.DataFrame:
    hours = read_table(suite, "bike_sharing")
    rows = []
    busy_hours = replace(hours, name="over 200 rentals", task="binary", y=hours.y > 200)
    for table in (hours, busy_hours, read_table(suite, "amazon_access")):
        loss, seconds = retrained(table, threads)
        for name, settings in _MODELS.items():
            own = updated(table, threads, **settings)
            ratios = {
                "loss ratio": own["updated"] / loss,
                "speed-up": 1e3 * seconds / own["update ms"],
            }
            rows.append({"stream": table.name, "preset": name, **own, "LightGBM": loss, **ratios})
    return pd.DataFrame(rows)


def steady(suite: Path, threads: int) -> pd.DataFrame:
    rows = []
    for table in (_shuffled(read_table(suite, name)) for name in _TABLES):
        runs = {name: updated(table, threads, **settings) for name, settings in _MODELS.items()}
        rows.append(
            {"table": table.name} | {n: r["updated"] / r["frozen"] for n, r in runs.items()}
        )
    return pd.DataFrame(rows)


def compress(suite: Path, threads: int) -> pd.DataFrame:
    rows = []
    for name in _TABLES:
        train, test = _shuffled(read_table(suite, name)).split(0)
        for preset, settings in _MODELS.items():
            model = make_model("gbtrees", train, threads, **settings).fit(train.X, train.y)
            whole = _costs(model, test)
            for size in (0.5, 0.25, 0.1):
                small = copy.copy(model).compress(train.X, train.y, size=size)
                rows.append({"preset": preset, "size": size, **_costs(small, test) / whole})
    by_size = pd.DataFrame(rows).groupby(["preset", "size"], sort=False)
    means = by_size.agg(lambda ratios: np.exp(np.log(ratios).mean()))
    return means.assign(**{"worst loss": by_size["loss"].max()}).reset_index()


def _costs(model: Any, test: Table) -> pd.Series:
    seconds = min(timeit.repeat(lambda: model.predict(test.X), number=1, repeat=5))
    size = len(pickle.dumps(model))
    return pd.Series({"file": size, "predict time": seconds, "loss": loss_on(model, test)})


def _shuffled(table: Table) -> Table:
    rows = np.random.default_rng(0).permutation(len(table))[:_MOST_ROWS]
    return replace(table, X=table.X.iloc[rows], y=table.y[rows])


def main() -> None:
    parts = {
        "drift": (drift, "Streams in time order, against LightGBM retrained at each step"),
        "steady": (steady, "Shuffled streams: loss with updates over loss without"),
        "compress": (compress, "Compressed over whole: geometric means over the tables"),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    print_machine(describe_machine(["gbtrees", "lightgbm"], options.threads))
    for name in options.only:
        print_table(parts[name][1], parts[name][0](options.suite, options.threads))


if __name__ == "__main__":
    main()
