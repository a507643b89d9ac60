"""Default models as C and as SQL: their size, and their time beside `load_predictor`'s.

    python -m benchmarks.exporting DIR [TABLE ...]

C and the predictor answer one row at a time, both called from Python. A database answers a table,
on one thread, and its time includes that of planning the query.
"""

import argparse
import ctypes
import io
import sqlite3
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pandas as pd

import gbtrees
from benchmarks.libraries import make_model
from benchmarks.report import print_table, progress
from benchmarks.suite import read_table, read_tasks
from datasets import Table

_SINGLE_ROWS = 200
_TABLE_ROWS = 2_000


def measure(table: Table) -> dict[str, Any]:
    train, test = table.split(0)
    model = make_model("gbtrees", train, 1).fit(train.X, train.y)
    file = io.BytesIO()
    model.save(file)
    predictor = gbtrees.load_predictor(io.BytesIO(file.getvalue()))
    X = test.X.take(np.arange(_TABLE_ROWS) % len(test))
    rows = X.astype(object).where(X.notna(), None)[:_SINGLE_ROWS].to_dict("records")
    source = model.to_c()
    function = _compile(source)
    arguments = [_c_arguments(row, predictor.columns) for row in rows]
    outputs = (ctypes.c_double * len(getattr(model, "classes_", [0])))()
    progress(table.name)
    return {
        "table": table.name,
        "C, MB": len(source) / 1e6,
        "C, µs": _microseconds(lambda: [function(*x, outputs) for x in arguments], _SINGLE_ROWS),
        "predictor, µs": _microseconds(lambda: list(map(predictor.predict, rows)), _SINGLE_ROWS),
        **_time_databases(model, X),
    }


def _compile(source: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.c").write_text(source)
        command = ["cc", "-O2", "-shared", "-fPIC", "model.c", "-o", "model.so", "-lm"]
        subprocess.run(command, cwd=folder, check=True)
        return ctypes.CDLL(str(Path(folder, "model.so"))).gbtrees_predict


def _c_arguments(row: dict[str, Any], columns: list[dict[str, Any]]) -> tuple[Any, Any]:
    numbers = (ctypes.c_double * len(columns))()
    texts = (ctypes.c_char_p * len(columns))()
    for j, column in enumerate(columns):
        value = row[column["name"]]
        if column["kind"] == "number":
            numbers[j] = np.nan if value is None else value
        elif value is not None:
            texts[j] = str(value).encode()
    return numbers, texts


def _time_databases(model: Any, X: pd.DataFrame) -> dict[str, float]:
    rename = {name: f"column{j}" for j, name in enumerate(X)}  # some differ only in their case
    X = X.rename(columns=rename)
    with closing(duckdb.connect(config={"threads": 1})) as duck:
        duck.from_df(X).create("rows")
        query = model.to_sql("rows", dialect="duckdb", rename=rename)
        in_duckdb = _microseconds(lambda: duck.execute(query).fetchall(), len(X), repeats=1)
    with closing(sqlite3.connect(":memory:")) as lite:
        X.to_sql("rows", lite, index=False)
        query = model.to_sql("rows", dialect="sqlite", rename=rename)
        in_sqlite = _microseconds(lambda: lite.execute(query).fetchall(), len(X), repeats=1)
    return {"DuckDB, µs": in_duckdb, "SQLite, µs": in_sqlite}


def _microseconds(action: Callable[[], Any], n_rows: int, repeats: int = 5) -> float:
    """Return the least processor time for a row."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        action()
        times.append(time.process_time() - start)
    return min(times) / n_rows * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path, help="folder of tables")
    parser.add_argument("tables", nargs="*", help="by default, all")
    options = parser.parse_args()
    names = options.tables or read_tasks(options.suite)
    runs = pd.DataFrame(measure(read_table(options.suite, name)) for name in names)
    print_table("Exported models", runs)


if __name__ == "__main__":
    main()
