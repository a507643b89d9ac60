"""Opening a data file, Parquet or delimited text, as a `Sheet`."""

import re
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from gbtrees.cli.files import read_bytes, to_utf8
from gbtrees.cli.reading.delimited import Cells, read_cells
from gbtrees.cli.reading.sheet import Sheet
from gbtrees.data.parsing.numbers import read_numbers

# What pandas calls a column that has no name, in CSV and in Parquet.
UNNAMED = re.compile(r"Unnamed: \d+|__index_level_\d+__")
_LONGEST_LABEL = 40
_TOTAL = re.compile(
    r"\b((sub)?total(s|e|es)?|sum(me|a)?|gesamt\w*|overall|итого)\b|合计|合計", re.IGNORECASE
)


def open_sheet(
    path: str, expected: Collection[str], options: Namespace, keeps_empty_rows: bool = False
) -> Sheet:
    """`expected` names columns that should be there, and `options` say how text is written."""
    data = None if Path(path).is_dir() else read_bytes(path)
    if data is None or data.startswith(b"PAR1\x15") or data[:4] == data[-4:] == b"PAR1":
        sheet = _open_parquet(path, data)
    else:
        data, encoding = to_utf8(data, path, options.encoding)
        sheet = _open_text(path, data, expected, options.separator, keeps_empty_rows)
        if not (options.encoding or encoding.startswith("utf")):
            sheet.notes.append(f"Read {path!r} as {encoding}. If that is wrong, give --encoding.")
    if not sheet.columns or not len(sheet):
        raise ValueError(f"{path!r} has no rows of data.")
    sheet.parser.chosen = {"number": options.decimal, "datetime": options.date_order}
    return sheet


def _open_parquet(path: str, data: bytes | None) -> Sheet:
    try:
        if data is None:
            table = pyarrow.parquet.read_table(Path(path).resolve())
        else:
            table = pyarrow.parquet.ParquetFile(pa.BufferReader(data)).read()
    except (OSError, pa.ArrowException) as error:
        raise ValueError(f"Cannot read {path!r} as Parquet: {error}") from None
    return Sheet(path, table.column_names, list(map(_computable, table.columns)))


def _computable(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Few of Arrow's functions take string views."""
    return values.cast(pa.large_string()) if str(values.type) == "string_view" else values


def _open_text(
    path: str, data: bytes, expected: Collection[str], separator: str | None, keeps_empty_rows: bool
) -> Sheet:
    if re.match(rb'\s*(\[\s*)?\{\s*"', data):
        raise ValueError(f"{path!r} holds JSON. Give a CSV or Parquet file.")
    try:
        cells = read_cells(data, expected, separator, keeps_empty_rows)
    except ValueError as error:
        raise ValueError(f"Cannot read {path!r}. {error}") from None
    n_rows = len(cells.lines) - _ends_with_totals(cells)
    kept = [j for j, c in enumerate(cells.columns) if cells.names[j] or c.null_count < len(c)]
    sheet = Sheet(
        path=path,
        names=[cells.names[j] or f"Unnamed: {j}" for j in kept],
        columns=[cells.columns[j][:n_rows] for j in kept],
        lines=cells.lines[:n_rows],
        written=[cells.written[j][:n_rows] for j in kept],
    )
    sheet.parser.favours_points = cells.separator != ";"  # semicolons come with decimal commas
    if n_rows < len(cells.lines):
        sheet.notes.append(f"Left out the totals in line {cells.lines[-1]} of {path!r}.")
    for row in np.flatnonzero(np.diff(cells.lines[:n_rows]) > 1)[:1]:
        if not any(re.search("[\r\n]", column[row].as_py() or "") for column in cells.written):
            sheet.notes.append(f"Left out blank rows, the first after {sheet.place(row)}.")
    return sheet


def _ends_with_totals(cells: Cells) -> bool:
    """Return whether the last row is labelled as a total, and some column does add up to it."""
    if len(cells.lines) < 3:
        return False
    last = [column[-1].as_py() or "" for column in cells.columns]
    if not any(len(text) <= _LONGEST_LABEL and _TOTAL.search(text) for text in last):
        return False
    sums = (c for c, text in zip(cells.columns, last, strict=True) if re.search(r"\d", text))
    readings = (r.to_numpy() for column in sums for r in read_numbers(column).values())
    return any(r[-1] != 0 and np.isclose(np.nansum(r[:-1]), r[-1], rtol=1e-4) for r in readings)
