"""The cells of delimited text, all still text.

`csv.Sniffer` finds the separator, and Arrow splits the rows. What is left to do here is to tell the
table from what people put around it, and to name the line of any fault.
"""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gbtrees.cli.output import counted
from gbtrees.data.disk.sources import with_progress
from gbtrees.data.disk.spool import SpooledColumn, SpooledFrame
from gbtrees.data.parsing.numbers import ends_with_sum
from gbtrees.data.parsing.texts import trimmed
from gbtrees.data.schema import MARKERS, composed

BATCH_SIZE = 1 << 22  # characters
_SIZE_PER_COLUMN = 1 << 13  # so that a batch of a wide table still has many rows
_MAX_HEADER_SIZE = 1 << 20
_MAX_ROW_SIZE = 1 << 24
_MAX_COLUMNS = 1 << 17
_HEAD_ROWS = 60  # among which the header is looked for

_SEPARATORS = "\t;,|"
_NUMBER = r'^[\s"]*[+-]?\d[\d.,:/ -]*[\s"]*$'
_UNIT = r"[(\[].*[)\]]|(1/|10+ ?)?[^\d<>=~].{0,19}"
_QUOTED = rb'("[^"]*(?:""[^"]*)*")'
_TOTAL = re.compile(r"(?i)\b((sub)?total(s|e|es)?|sum(me|a)?|gesamt\w*|overall|итого)\b|合计|合計")


def folded(name: str) -> str:
    """Return the form in which the names of columns are compared."""
    return composed(name).casefold()


class _Row(NamedTuple):
    """A row near the top of the file, which may be the header. Lines count from 1."""

    first_line: int
    last_line: int
    cells: list[str]


class CsvReader:
    """Reads one file in batches. `expected` names some columns, which tells its header.

    A blank line is left out. So is a row of empty cells, unless it `keeps_empty_rows`.
    """

    def __init__(
        self,
        text: IO[str],
        expected: Collection[str],
        separator: str | None,
        keeps_empty_rows: bool,
    ) -> None:
        csv.field_size_limit(2 * _MAX_ROW_SIZE)
        pa.enable_signal_handlers(False)  # they take a thread, and a batch is soon over
        head = text.read(_MAX_HEADER_SIZE) + text.readline(_MAX_HEADER_SIZE + 1)
        if re.match(r'\s*(\[\s*)?\{\s*"', head):
            raise ValueError("It holds JSON. Give a CSV or Parquet file.")
        lines = io.StringIO(head.removeprefix("\ufeff"), newline="").readlines()
        expected = set(map(folded, expected))
        self.separator = separator or _find_separator(lines, expected)
        self.line_before_blanks: int | None = (
            None  # the first that has blank rows, then data, below
        )
        self.line_of_totals: int | None = None
        self.line_of_units: int | None = None
        self.line_of_second_header: int | None = None  # as files that were joined have
        self._header = _find_header(lines, expected, self.separator)
        self._width = len(self._header.cells)
        self._text = text
        self._keeps_empty_rows = keeps_empty_rows
        self._short_rows: dict[int, int] = {}  # the first line that has each number of cells
        text.seek(0)
        for _ in range(self._header.last_line):
            text.readline()

    def read(self, shows_progress: bool) -> tuple[SpooledFrame, SpooledColumn]:
        """Return the names and cells with their padding, and the line on which each row starts."""
        frame = SpooledFrame.of_batches(with_progress(self._batches(), shows_progress))
        *columns, lines = frame.columns
        # Spreadsheets leave out empty cells at the end of a row, so a row may stop before columns
        # that are mostly empty. Otherwise it has lost a cell, and nothing tells which.
        n_filled = [len(column) - column.null_count for column in columns]
        for n_cells, line in self._short_rows.items():
            if 2 * max(n_filled[n_cells:]) >= max(n_filled):
                raise self._uneven(line, n_cells)
        if len(lines) >= 3 and _ends_with_totals(columns):
            self.line_of_totals = lines.last_value()
            for column in frame.columns:
                column.drop_last_row()
        # A separator at the end of each line makes a column that has no name and no values.
        names = [
            cell if cell.strip() else f"Unnamed: {j}" for j, cell in enumerate(self._header.cells)
        ]
        kept = [j for j, cell in enumerate(self._header.cells) if cell.strip() or n_filled[j]]
        return SpooledFrame(names, columns).select(kept), lines

    def _batches(self) -> Iterator[pa.Table]:
        """Yield tables whose last column is the line of each row."""
        size = max(BATCH_SIZE, _SIZE_PER_COLUMN * self._width)
        first_line = self._header.last_line + 1
        rest = b""
        is_first = True
        is_last = False
        while not is_last:
            text = self._text.read(size)
            is_last = len(text) < size
            end_of_line = self._text.readline(_MAX_ROW_SIZE + 1)
            body = rest + (text + end_of_line).encode()
            if len(end_of_line) > _MAX_ROW_SIZE:
                raise _too_long(first_line + len(body.splitlines()) - 1)
            table, starts, rest = self._read_rows(body, first_line)
            table = table.append_column("line", pa.array(first_line + starts[:-1]))
            first_line += int(starts[-1])
            if rest and is_last:
                raise ValueError(f"Line {first_line} opens a quote that is not closed.")
            if len(rest) > _MAX_ROW_SIZE:
                raise _too_long(first_line)
            table = self._without_headers(self._without_blank_rows(table, body, starts, is_last))
            if is_first and _starts_with_units(table.columns[:-1]):
                self.line_of_units = table["line"][0].as_py()
                table = table[1:]
            is_first = False
            yield table

    def _read_rows(self, body: bytes, first_line: int) -> tuple[pa.Table, np.ndarray, bytes]:
        """Return the whole rows, the number of lines above each and above the rest, and the rest.

        The rest is a row that ends inside quotes, which the next batch may close.
        """
        # With a blank line added, the last row is never data: it is that line, or else the rest.
        ending = b"\n" if body.endswith(b"\n") or not body else b"\n\n"
        aligned = _without_alignment(body, self.separator, self._width)
        table, uneven = _split(aligned + ending, self.separator, self._width)
        starts = np.arange(len(table))
        rest = b""
        if b'"' in body and len(table) <= len(lines := aligned.splitlines()):
            breaks = (pc.count_substring_regex(cells, "\r\n?|\n") for cells in table[:-1].columns)
            starts[1:] += np.cumsum(sum(counts.fill_null(0).to_numpy() for counts in breaks))
            self._check_quotes(table, lines, starts, first_line)
            rest = b"".join(body.splitlines(keepends=True)[starts[-1] :])
        uneven.pop(len(table) - 1, None)
        for row, cells in uneven.items():
            if "".join(cells[self._width :]).strip():
                raise self._uneven(first_line + starts[row], len(cells))
            if len(cells) < self._width and "".join(cells).strip():
                self._short_rows.setdefault(len(cells), first_line + starts[row])
        return table[:-1], starts, rest

    def _check_quotes(
        self, table: pa.Table, lines: list[bytes], starts: np.ndarray, first_line: int
    ) -> None:
        """Tell a cell of several lines from a stray quote, which swallows the rows below it."""
        is_one_line = np.diff(starts) == 1
        usual = table[:-1].filter(is_one_line)[:1000]
        shares = [pc.mean(pc.match_substring_regex(cells, _NUMBER)) for cells in usual.columns]
        number_columns = [j for j, share in enumerate(shares) if (share.as_py() or 0) >= 0.8]

        def looks_like_a_row(line: str) -> bool:
            cells = line.split(self.separator)
            is_whole = len(cells) == self._width > 1
            return is_whole and all(re.match(_NUMBER, cells[j]) for j in number_columns)

        for row in np.flatnonzero(~is_one_line):
            texts = [line.decode() for line in lines[starts[row] : starts[row + 1]]]
            line = first_line + starts[row]
            try:
                next(csv.reader(texts, delimiter=self.separator, strict=True))
            except csv.Error:
                raise ValueError(f"Line {line} opens a quote that is not closed.") from None
            can_tell = number_columns or len(texts) >= 10
            if can_tell and sum(map(looks_like_a_row, texts)) >= 0.8 * len(texts):
                raise ValueError(
                    f"Line {line} opens a quote that takes in the rows down to line "
                    f"{line + len(texts) - 1}. Remove both quotes, or double them."
                )

    def _without_blank_rows(
        self, table: pa.Table, body: bytes, starts: np.ndarray, is_last: bool
    ) -> pa.Table:
        is_kept = np.zeros(len(table), bool)
        for cells in table.columns[:-1]:
            is_kept |= trimmed(cells).is_valid().to_numpy()
            if is_kept.all():
                return table
        if self._keeps_empty_rows:
            lines = body.splitlines()
            blanks = b" " if self.separator == "\t" else None
            is_kept[~is_kept] = [bool(lines[i].strip(blanks)) for i in starts[:-1][~is_kept]]
            if self._width == 1:
                # A missing value is then a blank line too. Only those that end the file are not.
                is_kept = np.maximum.accumulate(is_kept[::-1])[::-1] | (not is_last)
        table = table.filter(is_kept)
        gaps = np.flatnonzero(np.diff(np.flatnonzero(is_kept)) > 1)
        if len(gaps) and not self.line_before_blanks:
            self.line_before_blanks = table["line"][gaps[0]].as_py()
        return table

    def _without_headers(self, table: pa.Table) -> pa.Table:
        """Return the rows without any that repeats the header, if that has several names."""
        is_header = np.full(len(table), self._width > 1)
        for name, cells in zip(self._header.cells, table.columns, strict=False):
            if not is_header.any():
                return table
            texts = pc.utf8_trim(cells.fill_null(""), " \t\ufeff")
            is_header &= pc.equal(texts, name.strip()).to_numpy()
        if is_header.any() and not self.line_of_second_header:
            self.line_of_second_header = table["line"][is_header.argmax()].as_py()
        return table.filter(~is_header)

    def _uneven(self, line: int, n_cells: int) -> ValueError:
        advice = (
            f" Put quotes around a value with {self.separator!r}." if n_cells > self._width else ""
        )
        return ValueError(
            f"Line {line} has {counted(n_cells, 'field')}, but the header on line "
            f"{self._header.first_line} has {self._width}.{advice}"
        )


def _find_separator(lines: list[str], expected: set[str]) -> str:
    """Go by the line that names the columns, as pandas does. Cells are full of commas."""

    def count_names(line: str, boundary: str) -> int:
        return len(expected.intersection(map(str.strip, re.split(boundary, folded(line)))))

    def likeness_to_a_header(line: str) -> tuple[int, int, bool]:
        has_separator = not set(line).isdisjoint(_SEPARATORS)
        return count_names(line, r'[\t;,|"]'), count_names(line, r'[\s;,|"]'), has_separator

    first_lines = islice(filter(str.strip, lines), _HEAD_ROWS)
    header = max(first_lines, key=likeness_to_a_header, default="")[:4096]
    sniffer = csv.Sniffer()
    # If names hold other separators, it takes the first of these that the line has.
    sniffer.preferred = sorted(
        _SEPARATORS, key=lambda mark: (-count_names(header, f"[{mark}]"), -header.count(mark))
    )
    try:
        return sniffer.sniff(header, _SEPARATORS).delimiter
    except csv.Error:
        # The names have only spaces between them. Or there is one, and its cells may have commas.
        return " " if count_names(header, r'[ "]') and " " in header.strip() else "\t"


def _find_header(lines: list[str], expected: set[str], separator: str) -> _Row:
    """The header has the most expected names, and the most rows of its own width below it."""
    skips_spaces = separator == " " or _hides_a_quote("".join(lines).encode(), separator)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=skips_spaces)
    rows: list[_Row] = []
    last_line = 0
    while len(rows) < _HEAD_ROWS and (cells := next(reader, None)) is not None:
        if "".join(cells).strip():
            rows.append(_Row(last_line + 1, reader.line_num, cells))
        last_line = reader.line_num
    if not rows:
        raise ValueError("It is empty.")
    n_filled = [sum(bool(cell.strip()) for cell in row.cells) for row in rows]

    def rank(i: int) -> tuple[int, bool, bool, int]:
        cells = rows[i].cells
        n_names = len(expected.intersection(map(folded, cells)))
        n_alike = sum(len(row.cells) == len(cells) for row in rows[i:])
        return n_names, 2 * n_filled[i] > max(n_filled), len(cells) > 1 or n_names > 0, n_alike

    header = rows[max(range(len(rows)), key=rank)]
    if sum(map(len, lines[header.first_line - 1 : header.last_line])) > _MAX_HEADER_SIZE:
        raise ValueError(
            f"The header on line {header.first_line} is longer than the limit of "
            f"{_MAX_HEADER_SIZE >> 20} MiB. If the table is that wide, save it as Parquet."
        )
    if len(header.cells) > _MAX_COLUMNS:
        raise ValueError(
            f"Its header has {len(header.cells):,} columns, more than the limit of "
            f"{_MAX_COLUMNS:,} for a text file. Save it as Parquet."
        )
    return header


def _split(body: bytes, separator: str, width: int) -> tuple[pa.Table, dict[int, list[str]]]:
    """Return all the rows, made `width` cells long, and the cells of those that were not."""
    names = list(map(str, range(width)))
    uneven = {}

    def set_aside(row: Any) -> str:
        uneven[row.number - 1] = next(csv.reader([row.text], delimiter=separator))
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.BufferReader(body),
        # Threads would not know the numbers of their rows.
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(body) + 1, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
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
    if not uneven:
        # Arrow cut each column from room for the whole body. Kept, it would leave holes that large.
        return pa.table([pa.concat_arrays(cells.chunks) for cells in table.columns], names), {}
    # Any cells too many are joined to the last, so that no line break goes uncounted.
    rows = ([*cells[: width - 1], "".join(cells[width - 1 :])] for cells in uneven.values())
    records = [{name: cell for name, cell in zip(names, row, strict=False) if cell} for row in rows]
    table = pa.concat_tables([table, pa.Table.from_pylist(records, table.schema)])
    positions = np.append(np.delete(np.arange(len(table)), list(uneven)), list(uneven))
    return table.take(np.argsort(positions)), uneven


def _hides_a_quote(body: bytes, separator: str) -> bool:
    """Return whether a space comes before a quote that is neither doubled nor the end of a cell."""
    pattern = rb'"(?<= ")[^"%b\r\n]' % re.escape(separator.encode())
    return b'"' in body and re.search(pattern, body) is not None


def _without_alignment(body: bytes, separator: str, width: int) -> bytes:
    """Do what `skipinitialspace` does in Python's reader, since Arrow's has no such option."""
    if separator == " ":
        # Two spaces are an empty cell, unless that would make too many cells.
        head = re.sub(_QUOTED, b"x", body[:_MAX_HEADER_SIZE]).splitlines()
        if any(line.count(b" ") >= width for line in head):
            return re.sub(_QUOTED + rb"|(?<![^ \r\n]) +", rb"\1", body)
    elif _hides_a_quote(body, separator):
        return re.sub(
            rb"(?<![^%b\r\n]) *%b" % (re.escape(separator.encode()), _QUOTED), rb"\1", body
        )
    return body


def _starts_with_units(columns: list[pa.ChunkedArray]) -> bool:
    """Return whether the first row has no number, and units above the columns of numbers.

    A lone one must be in brackets, or have nothing beside it, since it may be a stray word.
    """
    units = []
    n_others = 0
    for column in columns:
        first, *rest = trimmed(column[:_HEAD_ROWS]).to_pylist() or [None]
        below = [text for text in rest if text and text not in MARKERS]
        if not first or first in MARKERS:
            continue
        if first in below or re.match(_NUMBER, first):
            return False
        has_numbers = sum(bool(re.match(_NUMBER, text)) for text in below) > 0.8 * len(below)
        if has_numbers and not re.fullmatch(_UNIT, first):
            return False
        units += [first] if has_numbers else []
        n_others += not has_numbers
    if len(set(units)) == 1 and (len(units[0]) > 5 or len(units) == 1):
        return units[0][0] in "([" or (not n_others and len(columns) > 1)
    return bool(units)


def _ends_with_totals(columns: list[SpooledColumn]) -> bool:
    """Return whether the last row is labelled as a total, and some column does add up to it."""
    last_row = [(column.last_value() or "").strip() for column in columns]
    if not any(len(text) <= 40 and _TOTAL.search(text) for text in last_row):
        return False
    pairs = zip(columns, last_row, strict=True)
    return any(ends_with_sum(column.load()) for column, text in pairs if re.search(r"\d", text))


def _too_long(line: int) -> ValueError:
    return ValueError(
        f"Line {line} has a cell or a row longer than the limit of {_MAX_ROW_SIZE >> 20} MiB. "
        "Shorten it, or close its quote."
    )
