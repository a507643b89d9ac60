"""Where the rows of delimited text end, given that a quoted cell may hold line breaks.

Such a cell is told from a stray quote, which would swallow the rows below it.
"""

import re
from collections.abc import Sequence

import numpy as np

_NUMBER = re.compile(rb'[\s"]*[+-]?\d[\d.,:/ -]*[\s"]*')
_REST_OF_LINE = re.compile(rb"[^\r\n]*")
_COMPARED_BYTES = 1 << 16
_MANY_LINES, _NEARLY_ALL = 10, 0.8


def end_of_rows(body: bytes | bytearray, separator: str, limit: int) -> int:
    """Return where the last row ends that is whole within the first `limit` bytes, or else 0."""
    end = max(body.rfind(b"\n", 0, limit), body.rfind(b"\r", 0, limit)) + 1
    end += body[end - 1 : end + 1] == b"\r\n"
    if body.find(b'"', 0, end) < 0:
        return end
    mark = re.escape(separator.encode())
    cell = rb'(?:%(spaces)b"[^"]*(?:""[^"]*)*"(?!")|(?!%(spaces)b"))[^%(mark)b\r\n]*' % {
        b"spaces": b"" if separator == " " else b" *",
        b"mark": mark,
    }
    row, position = re.compile(rb"%b(?:%b%b)*(?:\r\n?|\n)" % (cell, mark, cell)), 0
    while found := row.match(body, position, end):
        position = found.end()
    return position


def count_lines(data: bytes) -> int:
    return _count_breaks(data) + (data[-1:] not in b"\r\n")


def continued_lines(
    body: bytes, separator: str, width: int, lines_above: int, n_rows: int
) -> np.ndarray:
    """Return the lines of `body`, from 0, that go on with the row of the line before.

    A parser has found `n_rows` rows in it. Raises ValueError for a stray or unclosed quote.
    """
    mark, continued = separator.encode(), list[int]()
    if b'"' not in body:
        return np.empty(0, np.int64)
    end = len(body.rstrip(b"\r\n"))
    # If each line is a row, only the last can have an open quote.
    position = _line_start(body, end) if n_rows == count_lines(body) else 0
    cell = re.compile(rb'"(?<![^%b\r\n]")[^"]*(?:""[^"]*)*(" *|\Z)' % re.escape(mark))
    numbers = _number_columns(body[:_COMPARED_BYTES].splitlines(), mark, width)
    line = _count_breaks(body[:position])
    for match in cell.finditer(body, position):
        if match[1] and not (b"\n" in match[0] or b"\r" in match[0]):
            continue
        line += _count_breaks(body[position : match.start()])
        position, n_breaks = match.start(), _count_breaks(match[0])
        if not match[1] or body[match.end() : match.end() + 1] not in mark + b"\r\n":
            raise ValueError(f"Line {lines_above + line + 1} opens a quote that is not closed.")
        rest = _REST_OF_LINE.match(body, match.end())
        lines = body[_line_start(body, position) : rest.end() if rest else None].splitlines()
        if _are_rows([one.split(mark) for one in lines], numbers, width):
            raise ValueError(
                f"Line {lines_above + line + 1} opens a quote that takes in the rows down to line "
                f"{lines_above + line + n_breaks + 1}. Remove both quotes, or double them."
            )
        continued += range(line + 1, line + n_breaks + 1)
    return np.array(continued, np.int64)


def _count_breaks(data: bytes) -> int:
    n_feeds = data.count(b"\n")
    return n_feeds + data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else n_feeds


def _line_start(body: bytes, position: int) -> int:
    start = body.rfind(b"\n", 0, position) + 1
    return max(start, body.rfind(b"\r", start, position) + 1)


def _number_columns(lines: Sequence[bytes], mark: bytes, width: int) -> list[int]:
    """Return the columns that nearly always hold a number, in the lines that are whole rows."""
    rows = (re.sub(rb'"[^"]*"', b"x", line).split(mark) for line in lines)
    columns = zip(*(cells for cells in rows if len(cells) == width), strict=True)
    shares = (np.mean([bool(_NUMBER.fullmatch(cell)) for cell in cells]) for cells in columns)
    return [j for j, share in enumerate(shares) if share >= _NEARLY_ALL]


def _are_rows(lines: Sequence[list[bytes]], numbers: list[int], width: int) -> bool:
    """Return whether the lines of one row, cut at every separator, look like rows of their own."""
    if width == 1 or not (numbers or len(lines) >= _MANY_LINES):
        return False
    alike = [len(one) == width and all(_NUMBER.fullmatch(one[j]) for j in numbers) for one in lines]
    return sum(alike) >= _NEARLY_ALL * len(alike)
