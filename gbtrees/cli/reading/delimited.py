"""The cells of delimited text, all still text: its separator, its header and its rows."""

import csv
import re
from collections.abc import Collection, Iterator
from functools import reduce
from itertools import compress, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gbtrees.cli.messages import counted
from gbtrees.cli.reading.levels import folded
from gbtrees.cli.reading.quotes import continued_lines, count_lines, end_of_rows
from gbtrees.data.parsing.texts import trimmed

BATCH_BYTES, _BYTES_PER_COLUMN = 1 << 23, 1 << 12

_SEPARATORS = ",\t;|"
_HEAD_RECORDS, _HEAD_BYTES = 60, 2**21  # the header is looked for within both
_MAX_HEADER_BYTES, _MAX_LINE_BYTES, _MAX_COLUMNS = 2**20, 2**24, 2**17
_SMALL_BLOCK = 2**20
_LONG_CELL = f"A cell is longer than the limit of {_MAX_LINE_BYTES >> 20} MiB."
_LONE_EMPTY_CELL = re.compile(rb'^""(?=\r?$)', re.MULTILINE)
_LINE_END = re.compile(rb"[\r\n]")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


class Cells(NamedTuple):
    names: list[str]
    columns: list[pa.ChunkedArray]  # trimmed text; an empty cell is null
    written: list[pa.ChunkedArray]  # the same with their padding, unless the name has some too
    lines: np.ndarray  # the line of the file on which each row starts, from 1
    separator: str
    is_last: bool  # of the file's batches


class _Record(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]


def read_cells(
    parts: Iterator[bytes],
    expected: Collection[str],
    separator: str | None,
    keeps_empty_rows: bool = False,
) -> Iterator[Cells]:
    """Yield the rows of UTF-8 text, a batch at a time.

    `expected` names some columns, which tells the header from a title. A blank line is left out. So
    is a row of empty cells, unless `keeps_empty_rows`.
    """
    pending = bytearray()

    def has(n_bytes: int) -> bool:
        while len(pending) < n_bytes and (part := next(parts, None)) is not None:
            pending.extend(part)
        return len(pending) >= n_bytes

    has(_HEAD_BYTES)
    separator, header, end = _read_header(bytes(pending[:_HEAD_BYTES]), expected, separator)
    is_last = False
    while not is_last:
        del pending[:end]
        # A batch is cut off only with as much to follow, so the last has the file's last rows.
        size, end = max(BATCH_BYTES, _BYTES_PER_COLUMN * len(header.cells)), 0
        while not (end or (is_last := not has(2 * size))):
            end = end_of_rows(pending, separator, size)
            if not end and size > _MAX_LINE_BYTES:
                raise ValueError(_long_row(header.last_line + 1))
            size *= 2
        body = bytes(pending[: end or None])
        yield _read_batch(body, separator, header, keeps_empty_rows, is_last)
        header = header._replace(last_line=header.last_line + count_lines(body))


def _read_header(
    head: bytes, expected: Collection[str], separator: str | None
) -> tuple[str, _Record, int]:
    """Return the separator, the header, and the position of the byte after it."""
    if len(head) > _MAX_HEADER_BYTES and not _LINE_END.search(head, 0, _MAX_HEADER_BYTES + 1):
        raise ValueError(_long_header(1))
    csv.field_size_limit(_MAX_LINE_BYTES)
    text = head.decode(errors="ignore")
    separator, header = _find_header(text, set(map(folded, expected)), separator)
    lengths = [len(line[0].encode()) for line in islice(_LINE.finditer(text), header.last_line)]
    _check_header(header, sum(lengths[header.first_line - 1 :]), sum(lengths))
    return separator, header, sum(lengths)


def _read_batch(
    body: bytes, separator: str, header: _Record, keeps_empty_rows: bool, is_last: bool
) -> Cells:
    """The `last_line` of `header` is that above `body`."""
    _check_line_lengths(body, header.last_line)
    if (width := len(header.cells)) == 1:
        # Writers quote a lone empty cell, to tell its row from a blank line.
        body = _LONE_EMPTY_CELL.sub(b"<NA>", body)
    table, lines = _read_rows(_without_alignment(body, separator, width), separator, header)
    columns = [trimmed(c) if _may_have_spaces(c) else c for c in table.columns]
    names = [name.strip() for name in header.cells]
    triples = zip(header.cells, table.columns, columns, strict=True)
    written = [raw if name == name.strip() else tidy for name, raw, tidy in triples]
    if all(column.null_count for column in columns):
        is_kept = reduce(pc.or_, map(pc.is_valid, columns)).to_numpy().copy()
        if keeps_empty_rows and separator != " " and width > 1:
            texts = [*body.splitlines(), b""]
            empty = lines[~is_kept] - header.last_line - 1
            is_kept[~is_kept] = [separator.encode() in texts[line] for line in empty]
        elif keeps_empty_rows and separator != " ":
            # There is no separator to tell a row by, but blank lines come at the end of a file.
            is_kept = np.maximum.accumulate(is_kept[::-1])[::-1] | (not is_last)
        columns, written = ([c.filter(is_kept) for c in own] for own in (columns, written))
        lines = lines[is_kept]
    return Cells(names, columns, written, lines, separator, is_last)


def _check_line_lengths(body: bytes, lines_above: int) -> None:
    """Refuse a line that is too long, before anything is spent on parsing it."""
    start = 0
    while len(body) - start > _MAX_LINE_BYTES:
        stop = start + _MAX_LINE_BYTES + 1
        end = max(body.rfind(b"\n", start, stop), body.rfind(b"\r", start, stop))
        if end < 0:
            raise ValueError(_long_row(lines_above + count_lines(body[: start + 1])))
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


def _records(text: str, separator: str) -> Iterator[_Record]:
    """Yield every record, blank ones too. Spaces before cells stay, unless one hides a quote."""
    lines = (match[0] for match in _LINE.finditer(text))
    skips = separator == " " or _hides_a_quote(text.encode(), separator)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=skips)
    last = 0
    try:
        for cells in reader:
            first, last = last + 1, reader.line_num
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


def _hides_a_quote(data: bytes, separator: str) -> bool:
    """Return whether a space comes before a quote that is neither doubled nor the end of a cell."""
    pattern = rb'"(?<= ")[^"%b\r\n]' % re.escape(separator.encode())
    return b'"' in data and re.search(pattern, data) is not None


def _without_alignment(body: bytes, separator: str, width: int) -> bytes:
    """Remove the spaces that would hide a quote from Arrow, or make empty cells between others."""
    quoted, mark = rb'("[^"]*(?:""[^"]*)*")', re.escape(separator.encode())
    if separator == " ":
        head = re.sub(quoted, b"x", body[:_HEAD_BYTES]).splitlines()
        is_aligned = any(line.count(b" ") >= width for line in head)
        return re.sub(quoted + rb"|(?<![^ \r\n]) +", rb"\1", body) if is_aligned else body
    if _hides_a_quote(body, separator):
        return re.sub(rb"(?<![^%b\r\n]) *%b" % (mark, quoted), rb"\1", body)
    return body


def _read_rows(body: bytes, separator: str, header: _Record) -> tuple[pa.Table, np.ndarray]:
    """Return the table, in which a blank line is a row of nulls, and the line of each row."""
    width = len(header.cells)
    try:
        table, uneven = _parse(body, separator, width, use_threads=True)
    except pa.ArrowInvalid:
        continued_lines(body, separator, width, header.last_line, 0)
        raise ValueError(_LONG_CELL) from None
    if b'"' in body and max(map(_longest, table.columns)) > _MAX_LINE_BYTES:
        raise ValueError(_LONG_CELL)
    n_rows = len(table) + len(uneven)
    continued = continued_lines(body, separator, width, header.last_line, n_rows)
    lines = np.delete(np.arange(n_rows + len(continued)), continued) + header.last_line + 1
    return _with_uneven_rows(table, uneven, lines, header, separator) if uneven else table, lines


def _parse(
    body: bytes, separator: str, width: int, use_threads: bool
) -> tuple[pa.Table, dict[int, list[str]]]:
    """Return the rows that have `width` cells, and the cells of each other row by its position."""
    names, others, has_quotes = list(map(str, range(width))), [], b'"' in body

    def set_aside(row: Any) -> str:
        others.append((row.number, row.text))
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.BufferReader(body or b"\n"),
        pyarrow.csv.ReadOptions(
            use_threads=use_threads, block_size=_block_bytes(body, width), column_names=names
        ),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=has_quotes,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        ),
    )
    if others and use_threads:  # threads do not know the numbers of their rows
        return _parse(body, separator, width, use_threads=False)
    return table, {n - 1: next(csv.reader([text], delimiter=separator)) for n, text in others}


def _block_bytes(body: bytes, width: int) -> int:
    """Blocks that stay in the cache are parsed twice as fast, but each must hold a whole row."""
    starts = range(0, len(body) - _SMALL_BLOCK, _SMALL_BLOCK // 4)
    is_short = all(_LINE_END.search(body, at, at + _SMALL_BLOCK // 4) for at in starts)
    return _SMALL_BLOCK if is_short and width < 256 and b'"' not in body else _MAX_LINE_BYTES + 2


def _longest(texts: pa.ChunkedArray) -> int:
    return pc.max(pc.binary_length(texts)).as_py() or 0


def _with_uneven_rows(
    table: pa.Table,
    uneven: dict[int, list[str]],
    lines: np.ndarray,
    header: _Record,
    separator: str,
) -> pa.Table:
    """Put back the rows that have more or fewer cells than the header, if those cells are empty.

    Spreadsheets leave out empty cells at the end of a row. So a row may stop before columns that
    are mostly empty. Otherwise it has lost a cell, and nothing tells which.
    """
    width, places = table.num_columns, np.array([*uneven])
    rows = (
        [cell or None for cell in cells[:width]] + [None] * (width - len(cells))
        for cells in uneven.values()
    )
    added = pa.table(
        [pa.array(own, pa.string()) for own in zip(*rows, strict=True)], table.schema.names
    )
    order = np.append(np.delete(np.arange(len(lines)), places), places)
    table = pa.concat_tables([table, added]).take(np.argsort(order))
    is_filled = [any(map(str.strip, cells)) for cells in uneven.values()]
    n_rows = max(len(table) - column.null_count for column in table.columns)
    are_usual = [2 * (len(table) - column.null_count) >= n_rows for column in table.columns]
    for row, cells in compress(uneven.items(), is_filled):
        if any(are_usual[len(cells) :]) or any(map(str.strip, cells[width:])):
            advice = f" Put quotes around a value with {separator!r}." * (len(cells) > width)
            raise ValueError(
                f"Line {lines[row]} has {counted(len(cells), 'field')}, but the header on line "
                f"{header.first_line} has {width}.{advice}"
            )
    return table
