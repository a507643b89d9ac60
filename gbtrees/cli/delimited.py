"""The cells of delimited text, all still text: its separator, its header and its rows."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from functools import reduce
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gbtrees.cli.levels import folded
from gbtrees.cli.messages import counted

_SEPARATORS = ",\t;|"
_HEAD_RECORDS, _HEAD_BYTES = 60, 2**21  # the header is looked for within both
_MAX_HEADER_BYTES, _MAX_LINE_BYTES, _MAX_COLUMNS = 2**20, 2**24, 2**17
_LONE_EMPTY_CELL = re.compile(rb'^""(?=\r?$)', re.MULTILINE)
_LINE_END = re.compile(rb"[\r\n]")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


class Cells(NamedTuple):
    names: list[str]
    columns: list[pa.ChunkedArray]  # trimmed text; an empty cell is null
    written: list[pa.ChunkedArray]  # the same with their padding, unless the name has some too
    lines: np.ndarray  # the line of the file on which each row starts, from 1
    separator: str


class _Record(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]


def read_cells(
    data: bytes, expected: Collection[str], separator: str | None, keeps_empty_rows: bool = False
) -> Cells:
    """`data` is UTF-8. `expected` names some columns, which tells the header from a title.

    A blank line is left out. So is a row of empty cells, unless `keeps_empty_rows`.
    """
    _check_line_lengths(data)
    csv.field_size_limit(_MAX_LINE_BYTES)
    head = data[:_HEAD_BYTES].decode(errors="ignore")
    separator, header = _find_header(head, set(map(folded, expected)), separator)
    lengths = [len(line[0].encode()) for line in islice(_LINE.finditer(head), header.last_line)]
    start, width = sum(lengths), len(header.cells)
    _check_header(header, sum(lengths[header.first_line - 1 :]), start)
    if width == 1:  # writers quote a lone empty cell, to tell its row from a blank line
        data = data[:start] + _LONE_EMPTY_CELL.sub(b"<NA>", data[start:])
    table = _read_regular(data, start, separator, width)
    if table is None:
        table, lines = _read_irregular(data[start:].decode(), separator, header)
    else:
        lines = np.arange(len(table)) + header.last_line + 1
    columns = [trimmed(c) if _may_have_spaces(c) else c for c in table.columns]
    names = [name.strip() for name in header.cells]
    triples = zip(header.cells, table.columns, columns, strict=True)
    written = [raw if name == name.strip() else tidy for name, raw, tidy in triples]
    if all(column.null_count for column in columns):
        is_kept = reduce(pc.or_, map(pc.is_valid, columns)).to_numpy()
        if keeps_empty_rows and separator != " ":
            is_kept = is_kept | _are_empty_rows(data, lines, is_kept, separator, width)
        columns, written = ([c.filter(is_kept) for c in own] for own in (columns, written))
        lines = lines[is_kept]
    return Cells(names, columns, written, lines, separator)


def _are_empty_rows(
    data: bytes, lines: np.ndarray, is_filled: np.ndarray, separator: str, width: int
) -> np.ndarray:
    """Return which of the rows that hold nothing are rows of missing values, not blank lines."""
    if width == 1:  # there is no separator to tell by, but blank lines come at the ends
        return np.maximum.accumulate(is_filled[::-1])[::-1]
    texts, are_rows = data.splitlines(), np.zeros(len(lines), bool)
    are_rows[~is_filled] = [separator.encode() in texts[line - 1] for line in lines[~is_filled]]
    return are_rows


def _check_line_lengths(data: bytes) -> None:
    """Refuse a line that is too long, before anything is spent on parsing it."""
    if len(data) > _MAX_HEADER_BYTES and not _LINE_END.search(data, 0, _MAX_HEADER_BYTES + 1):
        raise ValueError(_long_header(1))
    start = 0
    while len(data) - start > _MAX_LINE_BYTES:
        stop = start + _MAX_LINE_BYTES + 1
        end = max(data.rfind(b"\n", start, stop), data.rfind(b"\r", start, stop))
        if end < 0:
            raise ValueError(_long_row(_count_lines(data[: start + 1], 0)))
        start = end + 1


def _check_header(header: _Record, n_bytes: int, end: int) -> None:
    if n_bytes > _MAX_HEADER_BYTES or end > _HEAD_BYTES - 4:  # or it was cut off, in a character
        raise ValueError(_long_header(header.first_line))
    if len(header.cells) > _MAX_COLUMNS:
        raise ValueError(
            f"Its header has {len(header.cells):,} columns, more than the limit of "
            f"{_MAX_COLUMNS:,} for a text file. Save it as Parquet."
        )


def _long_header(line: int) -> str:
    return (
        f"The header on line {line} is longer than the limit of {_MAX_HEADER_BYTES >> 20} MiB. If "
        "the table is that wide, save it as Parquet."
    )


def _long_row(line: int) -> str:
    return (
        f"Line {line} has a cell or a row longer than the limit of {_MAX_LINE_BYTES >> 20} MiB. "
        "Shorten it, or close its quote."
    )


def _may_have_spaces(texts: pa.ChunkedArray) -> bool:
    """As signed bytes, ASCII's spaces and all that is not ASCII lie below "!"."""
    contents = (np.frombuffer(chunk.buffers()[2], np.int8) for chunk in texts.chunks)
    return any(content.min(initial=127) < ord("!") for content in contents)


def trimmed(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    texts = pc.utf8_trim_whitespace(texts)
    is_empty = pc.equal(texts, "")
    return pc.if_else(is_empty, None, texts) if pc.any(is_empty).as_py() else texts


def _records(text: str, separator: str, lines_above: int = 0) -> Iterator[_Record]:
    """Yield every record, blank ones too. Spaces before cells stay, unless one hides a quote."""
    lines = (match[0] for match in _LINE.finditer(text))
    skips = separator == " " or re.search(rf'(^|[{re.escape(separator)}\r\n]) +"', text) is not None
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=skips)
    last = lines_above
    try:
        for cells in reader:
            first, last = last + 1, lines_above + reader.line_num
            yield _Record(first, last, cells)
    except csv.Error:
        raise ValueError(_long_row(last + 1)) from None


def _is_filled(record: _Record) -> bool:
    return any(map(str.strip, record.cells))


def _find_header(head: str, expected: set[str], given: str | None) -> tuple[str, _Record]:
    """The header has the most expected names, and the most rows of its own width below it."""
    candidates = []
    for separator in given or f"{_SEPARATORS} ":
        records = list(islice(filter(_is_filled, _records(head, separator)), _HEAD_RECORDS))
        filled = [sum(map(bool, map(str.strip, record.cells))) for record in records]
        for position, record in enumerate(records):
            n_found = len(expected.intersection(map(folded, record.cells)))
            if separator == " " and not (given or (n_found and _has_only_spaces(record))):
                continue  # every file has spaces, so they need better evidence
            is_full, width = 2 * filled[position] > max(filled), len(record.cells)
            n_alike = sum(len(row.cells) == width for row in records[position:])
            rank = (n_found, is_full, width > 1 or n_found > 0, max(filled) > 1, n_alike)
            candidates.append((rank, separator, record))
    if not candidates:
        raise ValueError("It is empty.")
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _has_only_spaces(record: _Record) -> bool:
    return set("".join(record.cells)).isdisjoint(_SEPARATORS)


def _read_regular(data: bytes, start: int, separator: str, width: int) -> pa.Table | None:
    """The table if every line is one row, which is the usual case and the quick one."""
    has_quotes = data.find(b'"', start) >= 0
    if has_quotes and any(data.find(f'{s} "'.encode(), start) >= 0 for s in (separator, " ")):
        return None  # Arrow would not see a quote after a space
    try:
        # Blocks that stay in the cache are parsed twice as fast.
        table = _parse(memoryview(data)[start:], separator, width, has_quotes, 2**20)
    except pa.ArrowInvalid:
        return None
    return None if has_quotes and len(table) != _count_lines(data, start) else table


def _count_lines(data: bytes, start: int) -> int:
    n_ends = data.count(b"\n", start)
    if b"\r" in data:
        n_ends += data.count(b"\r", start) - data.count(b"\r\n", start)
    return n_ends + (data[-1] not in b"\r\n")


def _parse(body: Any, separator: str, width: int, has_quotes: bool, block_bytes: int) -> pa.Table:
    """A blank line gives a row of nulls. No row may be longer than `block_bytes`."""
    names = list(map(str, range(width)))
    return pyarrow.csv.read_csv(
        pa.BufferReader(body),
        pyarrow.csv.ReadOptions(
            column_names=names, block_size=max(block_bytes, min(width * 2**12, 2**27))
        ),
        pyarrow.csv.ParseOptions(
            delimiter=separator, newlines_in_values=has_quotes, ignore_empty_lines=False
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        ),
    )


def _read_irregular(body: str, separator: str, header: _Record) -> tuple[pa.Table, np.ndarray]:
    """The table, by way of rows written again at the header's width, and the line of each."""
    width = len(header.cells)
    n_named = max(j for j, name in enumerate(header.cells, 1) if name.strip())
    tidy, lines = io.StringIO(), []
    writer = csv.writer(tidy, delimiter=separator)
    file_lines = None
    for record in _records(body, separator, header.last_line):
        first, last, cells = record
        if last > first:
            file_lines = file_lines or [""] * (header.last_line + 1) + _LINE.findall(body)
            _require_closed_quotes(file_lines[first : last + 1], separator, first)
        if _is_filled(record) and (len(cells) < n_named or any(map(str.strip, cells[width:]))):
            advice = f" Put quotes around a value with {separator!r}." * (len(cells) > width)
            raise ValueError(
                f"Line {first} has {counted(len(cells), 'field')}, but the header on line "
                f"{header.first_line} has {width}.{advice}"
            )
        writer.writerow(cells[:width] + [""] * (width - len(cells)))
        lines.append(first)
    data = f"{tidy.getvalue()}\n".encode()
    table = _parse(data, separator, width, True, min(len(data), 2**30))
    return table[: len(lines)], np.array(lines, np.int64)


def _require_closed_quotes(lines: list[str], separator: str, first: int) -> None:
    """A stray quote would swallow the rows below it."""
    try:
        next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        raise ValueError(f"Line {first} opens a quote that is not closed.") from None
