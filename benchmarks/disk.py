"""The command's peak memory on files of growing size. Linux only.

python -m benchmarks.disk [--rows 1000000 3000000] [--formats parquet csv] [--ids] [--limit 400]
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.report import print_table

_BATCH_ROWS = 100_000


def _batches(n_rows: int, n_columns: int, has_ids: bool) -> Iterator[pa.Table]:
    random = np.random.default_rng(0)
    for start in range(0, n_rows, _BATCH_ROWS):
        X = random.normal(size=(n_columns, min(_BATCH_ROWS, n_rows - start)))
        y = X[0] + X[1] * X[2] + np.sin(2 * X[3]) + random.normal(size=X.shape[1]) > 0
        columns = {f"x{j}": column for j, column in enumerate(X)} | {"target": y.astype(np.int64)}
        if has_ids:
            columns["key"] = np.char.mod("u%016x", random.integers(2**62, size=len(y)))
        yield pa.table(columns)


def write_table(path: Path, n_rows: int, n_columns: int, has_ids: bool = False) -> None:
    schema = next(_batches(1, n_columns, has_ids)).schema
    if path.suffix == ".csv":
        writer = pyarrow.csv.CSVWriter(path, schema)
    else:
        writer = pyarrow.parquet.ParquetWriter(path, schema, use_dictionary=False)
    with writer:
        for batch in _batches(n_rows, n_columns, has_ids):
            writer.write_table(batch)


def run_command(*arguments: object, limit: int | None = None) -> tuple[float, float]:
    """Return the peak resident memory in bytes, and the seconds. `limit` is in megabytes."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "gbtrees", *map(str, arguments), "--quiet"]
    process = subprocess.Popen(command)
    if limit is not None:  # as `ulimit -d` sets it
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (limit * 10**6,) * 2)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, command)
    return usage.ru_maxrss * 1024, time.perf_counter() - started


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 3_000_000])
    parser.add_argument("--columns", type=int, default=28)
    parser.add_argument("--formats", nargs="+", default=["parquet", "csv"])
    parser.add_argument("--presets", nargs="+", default=["plain", "auto"])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--ids", action="store_true", help="add a column of string ids")
    parser.add_argument("--limit", type=int, help="megabytes of data that a command may have")
    options, found = parser.parse_args(arguments), []
    with tempfile.TemporaryDirectory() as scratch:
        model, output = Path(scratch, "model.gbt"), Path(scratch, "predictions.csv")
        for form in options.formats:
            for n_rows in options.rows:
                write_table(
                    data := Path(scratch, f"data.{form}"), n_rows, options.columns, options.ids
                )
                train = "train", data, "--target", "target", "--model", model
                rounds = "--set", f"n_estimators={options.rounds}"
                commands = {
                    f"train, {preset}": (*train, *rounds, "--set", f"preset={preset}")
                    for preset in options.presets
                } | {"predict": ("predict", model, data, "--output", output)}
                for name, command in commands.items():
                    peak, seconds = run_command(*command, limit=options.limit)
                    found.append(
                        (form, name, n_rows, data.stat().st_size / 1e6, peak / 1e6, seconds)
                    )
    table = pd.DataFrame(found, columns=["format", "command", "rows", "file MB", "MB", "seconds"])
    steps = table.groupby(["format", "command"])[["MB", "rows"]].diff()
    print_table("From disk", table.assign(**{"bytes a further row": 1e6 * steps.MB / steps.rows}))


if __name__ == "__main__":
    main()
