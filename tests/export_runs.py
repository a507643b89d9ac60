"""Running exported SQL in real databases, and exported C once it is compiled.

PostgreSQL is the server that GBTREES_TEST_POSTGRES names. `make test-postgres` starts one.
"""

import ctypes
import os
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
from inside import model_of
from onnx_runs import as_input

from gbtrees.data.cells import level_text

POSTGRES = os.environ.get("GBTREES_TEST_POSTGRES")
DIALECTS = ["duckdb", "sqlite", *(["postgresql"] if POSTGRES else [])]
STRICT_C = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]


def quoted(name):
    return '"' + name.replace('"', '""') + '"'


def as_objects(column):
    return column.astype(object).where(column.notna(), None).tolist()


def in_duckdb(X, table):
    database = duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})
    database.from_df(X.reset_index(drop=True)).create("frame")
    database.execute(f"ALTER TABLE frame RENAME TO {quoted(table)}")
    return database


def in_sqlite(X, table):
    def stored(value):
        if isinstance(value, pd.Timedelta):
            return value.total_seconds()
        return value.isoformat(" ") if isinstance(value, pd.Timestamp) else value

    database = sqlite3.connect(":memory:")
    database.execute(f"CREATE TABLE {quoted(table)} ({', '.join(map(quoted, X))})")
    rows = zip(*(map(stored, as_objects(X[name])) for name in X), strict=True)
    database.executemany(f"INSERT INTO {quoted(table)} VALUES ({','.join('?' * X.shape[1])})", rows)
    return database


def in_postgresql(X, table):
    import psycopg

    def type_of(column):
        dtype = getattr(column.dtype, "categories", column).dtype
        times = "TIMESTAMPTZ" if getattr(dtype, "tz", None) else "TIMESTAMP"
        types = {"b": "BOOLEAN", "i": "BIGINT", "u": "BIGINT", "f": "FLOAT8", "m": "INTERVAL"}
        return (types | {"M": times}).get(dtype.kind, "TEXT")

    database = psycopg.connect(POSTGRES, autocommit=True, client_encoding="utf8")
    columns = ", ".join(f"{quoted(name)} {type_of(X[name])}" for name in X)
    database.execute(f"CREATE TEMPORARY TABLE {quoted(table)} ({columns})")
    with database.cursor().copy(f"COPY {quoted(table)} FROM STDIN") as copy:
        for row in zip(*(as_objects(X[name]) for name in X), strict=True):
            copy.write_row(row)
    return database


def database_of(dialect, X, table="rows"):
    """A connection, in which the frame is a table with the types that a user would give it."""
    load = {"duckdb": in_duckdb, "sqlite": in_sqlite, "postgresql": in_postgresql}[dialect]
    return closing(load(X, table))


def run_sql(model, X, dialect, table="rows", keep=(), **options):
    """The result of the exported query, as a frame in the order of `X`."""
    query = model.to_sql(table, dialect=dialect, keep=["row number", *keep], **options)
    with database_of(dialect, X.assign(**{"row number": range(len(X))}), table) as database:
        cursor = database.execute(query)
        result = pd.DataFrame(cursor.fetchall(), columns=[item[0] for item in cursor.description])
    return result.set_index("row number").sort_index()


def compile_c(source, optimization="-O0"):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.c").write_text(source, encoding="ascii")
        command = ["cc", *STRICT_C, optimization, "-shared", "-fPIC", "model.c", "-o", "model.so"]
        subprocess.run([*command, "-lm"], cwd=folder, check=True)
        return ctypes.CDLL(str(Path(folder, "model.so")))


def c_arguments(library, model, X):
    """The arrays of numbers and of texts for each row."""
    width = ctypes.c_int.in_dll(library, "gbtrees_n_columns").value
    names = [name.decode() for name in (ctypes.c_char_p * width).in_dll(library, "gbtrees_columns")]
    columns = model_of(model).schema.columns
    are_texts = {
        x.name for x in columns if x.kind == "category" or (x.kind == "number" and x.origin)
    }
    numbers = np.full((len(X), width), np.nan)
    texts = np.full((len(X), width), None)
    for j, name in enumerate(names):
        if name not in are_texts:
            numbers[:, j] = as_input(X[name], "tensor(double)")[:, 0]
        elif name in X:
            texts[:, j] = [x if x is None else level_text(x).encode() for x in as_objects(X[name])]
    return [
        ((ctypes.c_double * width)(*row_numbers), (ctypes.c_char_p * width)(*row_texts))
        for row_numbers, row_texts in zip(numbers, texts, strict=True)
    ]


def run_c(model, X, optimization="-O0", **options):
    """What the exported function returns for each row, and what it writes."""
    library = compile_c(model.to_c(**options), optimization)
    outputs = np.empty((len(X), ctypes.c_int.in_dll(library, "gbtrees_n_outputs").value))
    returned = [
        library.gbtrees_predict(numbers, texts, np.ctypeslib.as_ctypes(row))
        for (numbers, texts), row in zip(c_arguments(library, model, X), outputs, strict=True)
    ]
    return np.array(returned), outputs
