"""Opening a data file, Parquet or delimited text, as a `Sheet`."""

import re
from argparse import Namespace
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from gbtrees.cli.files import bytes_at, encoding_of, in_utf8, open_data
from gbtrees.cli.reading.delimited import Cells, read_cells
from gbtrees.cli.reading.sheet import Sheet
from gbtrees.data.disk.frame import SpooledColumn, SpooledFrame
from gbtrees.data.disk.sources import batch_rows, batches_of, with_progress
from gbtrees.data.disk.spool import Spool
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
    if Path(path).is_dir():
        sheet = _open_parquet(path, _batches_of_folder(Path(path)), options)
    else:
        with open_data(path) as file:
            start, end = bytes_at(file, 0, 5), bytes_at(file, -4, 4)
            if start == b"PAR1\x15" or start[:4] == end == b"PAR1":
                sheet = _open_parquet(path, _batches_of_file(file), options)
            else:
                sheet = _open_text(path, file, expected, options, keeps_empty_rows)
    if not sheet.columns or not len(sheet):
        raise ValueError(f"{path!r} has no rows of data.")
    sheet.parser.chosen = {"number": options.decimal, "datetime": options.date_order}
    return sheet


def _batches_of_folder(folder: Path) -> Iterator[pa.Table]:
    import pyarrow.dataset as ds

    yield from batches_of(ds.dataset(folder.resolve(), partitioning="hive"))


def _batches_of_file(file: IO[bytes]) -> Iterator[pa.Table]:
    reader = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
    if not reader.metadata.num_rows:
        yield reader.schema_arrow.empty_table()
    for batch in reader.iter_batches(batch_rows(len(reader.schema_arrow)), use_threads=False):
        yield pa.Table.from_batches([batch])


def _open_parquet(path: str, batches: Iterator[pa.Table], options: Namespace) -> Sheet:
    try:
        frame = SpooledFrame.of_batches(map(_computable, with_progress(batches, not options.quiet)))
    except (OSError, pa.ArrowException) as error:
        raise ValueError(f"Cannot read {path!r} as Parquet: {error}") from None
    return Sheet(path, list(frame.names), list(frame.columns))


def _computable(table: pa.Table) -> pa.Table:
    """Few of Arrow's functions take string views."""
    columns = [
        c.cast(pa.large_string()) if str(c.type) == "string_view" else c for c in table.columns
    ]
    return pa.table(columns, table.column_names)


def _open_text(
    path: str,
    file: IO[bytes],
    expected: Collection[str],
    options: Namespace,
    keeps_empty_rows: bool,
) -> Sheet:
    encoding = options.encoding or encoding_of(file, path)
    parts = in_utf8(file, encoding)
    try:
        if re.match(rb'\s*(\[\s*)?\{\s*"', first := next(parts)):
            raise ValueError("It holds JSON. Give a CSV or Parquet file.")
        batches = read_cells(chain([first], parts), expected, options.separator, keeps_empty_rows)
        sheet = _gather(path, with_progress(batches, not options.quiet, lambda one: len(one.lines)))
    except ValueError as error:
        raise ValueError(f"Cannot read {path!r}. {error}") from None
    if not (options.encoding or encoding.startswith("utf")):
        sheet.notes.append(f"Read {path!r} as {encoding}. If that is wrong, give --encoding.")
    return sheet


def _gather(path: str, batches: Iterable[Cells]) -> Sheet:
    spool, notes = Spool(), list[str]()
    lines, columns, padded = SpooledColumn(spool), list[SpooledColumn](), dict[int, SpooledColumn]()
    for cells in batches:
        columns = columns or [SpooledColumn(spool, pa.string()) for _ in cells.names]
        n_rows = len(cells.lines) - (cells.is_last and _ends_with_totals(cells, columns))
        if not notes and (line := _line_before_blank_rows(cells, n_rows)):
            notes.append(f"Left out blank rows, the first after line {line} of {path!r}.")
        if n_rows < len(cells.lines):
            notes.append(f"Left out the totals in line {cells.lines[-1]} of {path!r}.")
        for j, (tidy, written) in enumerate(zip(cells.columns, cells.written, strict=True)):
            if j not in padded and written is not tidy and not written.equals(tidy):
                padded[j] = columns[j].copy()
            if j in padded:
                padded[j].append(written[:n_rows])
            columns[j].append(tidy[:n_rows])
        lines.append(pa.chunked_array([cells.lines[:n_rows]]))
    kept = [j for j, own in enumerate(columns) if cells.names[j] or own.null_count < len(own)]
    sheet = Sheet(
        path=path,
        names=[cells.names[j] or f"Unnamed: {j}" for j in kept],
        columns=[columns[j] for j in kept],
        lines=lines,
        written=[padded.get(j, columns[j]) for j in kept],
        notes=notes,
    )
    sheet.parser.favours_points = cells.separator != ";"  # semicolons come with decimal commas
    return sheet


def _line_before_blank_rows(cells: Cells, n_rows: int) -> int | None:
    for row in np.flatnonzero(np.diff(cells.lines[:n_rows]) > 1)[:1]:
        if not any(re.search("[\r\n]", column[row].as_py() or "") for column in cells.written):
            return int(cells.lines[row])
    return None


def _ends_with_totals(cells: Cells, earlier: list[SpooledColumn]) -> bool:
    """Return whether the last row is labelled as a total, and some column does add up to it."""
    if not len(cells.lines) or len(earlier[0]) + len(cells.lines) < 3:
        return False
    last = [column[-1].as_py() or "" for column in cells.columns]
    if not any(len(text) <= _LONGEST_LABEL and _TOTAL.search(text) for text in last):
        return False
    sums = (
        pa.chunked_array(earlier[j].load().chunks + cells.columns[j].chunks)
        for j, text in enumerate(last)
        if re.search(r"\d", text)
    )
    readings = (r.to_numpy() for column in sums for r in read_numbers(column).values())
    return any(r[-1] != 0 and np.isclose(np.nansum(r[:-1]), r[-1], rtol=1e-4) for r in readings)
