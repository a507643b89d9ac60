"""The command's reading of CSV files, beside `pandas.read_csv`; and how text models scale.

python -m benchmarks.reading DIR
"""

import argparse
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.report import print_table
from gbtrees import GBTreesRegressor
from gbtrees.cli.sheet import open_sheet

_TABLES = ("adult", "california_housing", "hard/rossmann_sales", "hard/clothing_reviews")
_FILE_ROWS = 400_000


def least_seconds(work: Callable[[], Any]) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(seconds() for _ in range(3))


def compare_reading(source: Path, path: Path) -> dict[str, Any]:
    frame = pd.read_parquet(source)
    frame.sample(_FILE_ROWS, replace=True, random_state=0).to_csv(path, index=False)
    dates = list(frame.select_dtypes("datetime"))
    options = argparse.Namespace(
        encoding=None, separator=None, decimal=None, date_order=None, quiet=True
    )

    def read() -> list[Any]:
        sheet = open_sheet(str(path), ["target"], options)
        return [sheet.infer(name, advice="") for name in sheet.names]

    seconds = least_seconds(read)
    pandas_seconds = least_seconds(lambda: pd.read_csv(path, parse_dates=dates))
    return {"table": source.stem, "seconds": seconds, "over pandas": seconds / pandas_seconds}


def measure_growth() -> Iterator[dict[str, Any]]:
    """Yield the cost of a fit to generated text, and that at ten times its rows or its length."""
    for n_rows, n_words in ((10_000, 40), (100_000, 40), (10_000, 400)):
        words = np.random.default_rng(0).zipf(1.3, (n_rows, n_words)) % 50_000
        X = pd.DataFrame({"note": [" ".join(f"w{k}" for k in row) for row in words.tolist()]})
        y, model = (words % 7 == 0).mean(axis=1), GBTreesRegressor(preset="plain", n_jobs=1)
        model.fit(X[:500], y[:500])
        tracemalloc.start()
        start = time.perf_counter()
        model.fit(X, y)
        seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield {"rows": n_rows, "words": n_words, "seconds": seconds, "peak MB": peak / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path, help="folder of tables")
    parser.add_argument("--no-growth", action="store_true", help="only the reading")
    options = parser.parse_args()
    suite = options.suite
    with tempfile.TemporaryDirectory() as folder:
        rows = [compare_reading(suite / f"{t}.parquet", Path(folder, "t.csv")) for t in _TABLES]
    print_table(f"Reading {_FILE_ROWS:,} rows", pd.DataFrame(rows))
    if not options.no_growth:
        print_table("Fitting text", pd.DataFrame(measure_growth()))


if __name__ == "__main__":
    main()
