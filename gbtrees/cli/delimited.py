"""The cells of delimited text, all still text: its separator, its header and its rows."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gbtrees.cli.levels import folded
from gbtrees.cli.messages import counted

_SEPARATORS = ",\t;|"
_HEAD_RECORDS, _HEAD_CHARACTERS = 60, 2**21  # the header is looked for within both
_BLOCK_BYTES = 2**24
_LONE_EMPTY_CELL = re.compile(r'^""(?=\r?$)', re.MULTILINE)
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


class Cells(NamedTuple):
    names: list[str]
    columns: list[pa.ChunkedArray]  # trimmed text; an empty cell is null
    lines: np.ndarray  # the line of the file on which each row starts, from 1
    separator: str


class _Record(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]

    @property
    def n_filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def read_cells(text: str, expected: Collection[str], separator: str | None) -> Cells:
    """`expected` names some of the columns, which tells the header from a title above it."""
    csv.field_size_limit(2**31 - 1)
    separator, header = _find_header(text, set(map(folded, expected)), separator)
    start = next(islice(_LINE.finditer(text), header.last_line - 1, None)).end()
    body, width = text[start:].rstrip("\r\n"), len(header.cells)
    if width == 1:  # writers quote a lone empty cell, to tell its row from a blank line
        body = _LONE_EMPTY_CELL.sub("<NA>", body)
    table = _read_regular(body, separator, width)
    if table is None:
        tidy, numbers = _tidy(body, separator, header)
        table, lines = _parse(tidy, separator, width), np.array(numbers, np.int64)
    else:
        lines = np.arange(len(table)) + header.last_line + 1
    columns = [trimmed(column) for column in table.columns]
    is_filled = np.zeros(len(lines), bool)
    for column in columns:
        is_filled |= column.is_valid().to_numpy()
    if not is_filled.all():
        columns, lines = [column.filter(is_filled) for column in columns], lines[is_filled]
    return Cells([name.strip() for name in header.cells], columns, lines, separator)


def trimmed(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    texts = pc.utf8_trim_whitespace(texts)
    is_empty = pc.equal(texts, "")
    return pc.if_else(is_empty, None, texts) if pc.any(is_empty).as_py() else texts


def _records(text: str, separator: str, lines_above: int = 0) -> Iterator[_Record]:
    """The records that are not blank."""
    lines = (match[0] for match in _LINE.finditer(text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    last = lines_above
    for cells in reader:
        first, last = last + 1, lines_above + reader.line_num
        if any(map(str.strip, cells)):
            yield _Record(first, last, cells)


def _find_header(text: str, expected: set[str], given: str | None) -> tuple[str, _Record]:
    """The header has the most expected names, and the most rows of its own width below it."""
    head = text[:_HEAD_CHARACTERS]
    candidates = []
    for separator in given or _SEPARATORS:
        records = list(islice(_records(head, separator), _HEAD_RECORDS))
        fullest = max((record.n_filled for record in records), default=0)
        for position, record in enumerate(records):
            n_found = len(expected.intersection(map(folded, record.cells)))
            is_full, width = 2 * record.n_filled > fullest, len(record.cells)
            n_alike = sum(len(row.cells) == width for row in records[position:])
            rank = (n_found, is_full, width > 1 or n_found > 0, fullest > 1, n_alike)
            candidates.append((rank, separator, record))
    if not candidates:
        raise ValueError("It is empty.")
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _read_regular(body: str, separator: str, width: int) -> pa.Table | None:
    """The table if every line is one whole row, which is the usual case and the quick one."""
    if f'{separator} "' in body or '  "' in body:  # Arrow would not see these quotes
        return None
    try:
        table = _parse(body, separator, width)
    except pa.ArrowInvalid:
        return None
    n_lines = body.count("\n") + body.count("\r") - body.count("\r\n") + 1
    return table if len(table) == n_lines else None


def _parse(body: str, separator: str, width: int) -> pa.Table:
    names = list(map(str, range(width)))
    return pyarrow.csv.read_csv(
        pa.BufferReader(f"{body}\n".encode()),
        pyarrow.csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES),
        pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )


def _tidy(body: str, separator: str, header: _Record) -> tuple[str, list[int]]:
    """The rows written again, all of the header's width, and the line of each."""
    width = len(header.cells)
    n_named = max(j for j, name in enumerate(header.cells, 1) if name.strip())
    tidy, lines = io.StringIO(), []
    writer = csv.writer(tidy, delimiter=separator)
    file_lines = None
    for first, last, cells in _records(body, separator, header.last_line):
        if last > first:
            file_lines = file_lines or [""] * (header.last_line + 1) + _LINE.findall(body)
            _require_closed_quotes(file_lines[first : last + 1], separator, first)
        if len(cells) < n_named or any(map(str.strip, cells[width:])):
            advice = f" Put quotes around a value with {separator!r}." * (len(cells) > width)
            raise ValueError(
                f"Line {first} has {counted(len(cells), 'field')}, but the header on line "
                f"{header.first_line} has {width}.{advice}"
            )
        writer.writerow(cells[:width] + [""] * (width - len(cells)))
        lines.append(first)
    return tidy.getvalue(), lines


def _require_closed_quotes(lines: list[str], separator: str, first: int) -> None:
    """A stray quote would swallow the rows below it."""
    try:
        next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        raise ValueError(f"Line {first} opens a quote that is not closed.") from None
