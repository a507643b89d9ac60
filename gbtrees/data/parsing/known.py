"""Reading texts as values of a column whose kind, unit and convention `fit` has settled.

A text has the same value in any batch. Other texts can only cause the batch to be refused.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gbtrees.data.cells import CONVERTERS, PLURALS
from gbtrees.data.errors import Cell, DataError
from gbtrees.data.parsing.dates import DOTTED, ORDERS, by_clock, read_dates, read_durations
from gbtrees.data.parsing.numbers import DECIMAL_MARKS, have_units, read_numbers
from gbtrees.data.parsing.texts import ANY, Readings, Texts, as_texts, cleaned, without
from gbtrees.data.schema import MARKERS, Column, Kind

READERS: dict[Kind, Callable[[Texts, str | None, str], Readings]] = {
    "datetime": read_dates,
    "duration": read_durations,
    "number": read_numbers,
}

_CONVENTIONS = {"datetime": tuple(ORDERS), "duration": (ANY,), "number": DECIMAL_MARKS}
_BOUND = r"^[<>≤≥~]=? ?|\+$"  # as in "<0.5" and "90+"
_MOST_STRAYS = 5  # a batch with more, and with fewer values than those, holds something else


class TextError(ValueError):
    """A text that does not fit its column, or that has several `meanings`, by convention.

    The estimators and the command each word it for their users.
    """

    def __init__(self, column: Column, text: str, meanings: Mapping[str, Any]) -> None:
        super().__init__(column, text, meanings)
        self.column = column
        self.text = text
        self.meanings = meanings
        self.alternatives = " or ".join(dict.fromkeys(map(str, meanings.values())))
        self.expected = PLURALS[column.kind] + (f" in {column.unit!r}" if column.unit else "")

    def worded(self, row: int | None, remedy: str = "") -> DataError:
        """Return the error as an estimator gives it."""
        shown = repr(self.text[:60])
        fault = "is ambiguous:" if self.meanings else f"held {self.expected} in fit, but holds"
        return DataError(
            f"Column {self.column.name!r} {fault} ",
            shown if row is None else Cell(row, shown),
            f" may be {self.alternatives}." if self.meanings else ".",
            remedy=f"Convert it, as with pandas.{CONVERTERS[self.column.kind]}{remedy}.",
            column=self.column.name,
        )


def parse_strings(column: Column, strings: Sequence[str], row_of: Callable[[int], int]) -> Any:
    """Return the strings as values of `column`. An error names the row of a string's position."""
    texts = cleaned(as_texts(strings))
    try:
        return read_known(column, texts)
    except TextError as error:
        raise error.worded(row_of(position_of(error.text, texts))) from None


def position_of(text: str, texts: Texts) -> int:
    """Return where a text that an error names first is. There it may still be a bound."""
    position = pc.index(texts, text).as_py()
    return int(position if position >= 0 else pc.index(_without_bounds(texts), text).as_py())


def read_known(column: Column, texts: Texts) -> Any:
    """Return `cleaned` texts as values of `column`, or raise TextError."""
    texts = without_lone_units(texts, column.unit)
    if (values := _read_as_in_fit(column, texts)) is None:
        texts = without_strays(column, texts)
        values = _read_as_in_fit(column, texts) or _read_each(column, texts)
    return by_clock(values, texts, column.zone) if column.kind == "datetime" else values


def without_lone_units(texts: Texts, unit: str) -> Texts:
    """A missing number may still have its unit, as in "null bhp"."""
    if not unit:
        return texts
    rest = pc.utf8_trim_whitespace(pc.replace_substring(pc.utf8_lower(texts), unit, ""))
    return without(texts, pc.is_in(rest, pa.array(MARKERS, rest.type)))


def without_strays(column: Column, texts: Texts) -> Texts:
    """Return the texts with null for those that `column` tolerates. A bound becomes its number."""
    if not column.tolerance:
        return texts
    if column.kind == "number":
        texts = _without_bounds(texts)
    is_stray = pc.and_(
        texts.is_valid(), pc.coalesce(*_all_readings(column, texts).values()).is_null()
    )
    if column.tolerance == "text":
        if column.kind == "number":  # another unit has a meaning, which a blank would lose
            is_stray = pc.and_not(is_stray, have_units(texts))
        n_strays = pc.sum(is_stray).as_py()
        if n_strays > max(_MOST_STRAYS, len(texts) - texts.null_count - n_strays):
            return texts
    return without(texts, is_stray)


def _without_bounds(texts: Texts) -> Texts:
    return pc.replace_substring_regex(texts, _BOUND, "")


def _read_as_in_fit(column: Column, texts: Texts) -> Any:
    """Return the values, unless some text needs another convention than the column has."""
    is_plain = column.kind == "number" and column.convention != ","  # which has a quicker reader
    given = None if is_plain else column.convention or None
    readings = READERS[column.kind](texts, given, column.unit)
    values = readings.get(column.convention, readings.get(ANY))
    return values if values is not None and values.null_count == texts.null_count else None


def _all_readings(column: Column, texts: Texts) -> Readings:
    read = READERS[column.kind]
    conventions = _CONVENTIONS[column.kind]
    return {key: next(iter(read(texts, key, column.unit).values())) for key in conventions}


def _read_each(column: Column, texts: Texts) -> Any:
    """Read each text by the column's convention if it can be, or else by the only one that can."""
    readings = _all_readings(column, texts)
    any_reading = pc.coalesce(*readings.values())
    differences = (pc.not_equal(values, any_reading) for values in readings.values())
    is_ambiguous = reduce(pc.or_, (differs.fill_null(False) for differs in differences))
    usual = (
        readings[column.convention] if column.convention else _by_custom(column, texts, readings)
    )
    is_refused = pc.and_(usual.is_null(), pc.or_(is_ambiguous, any_reading.is_null()))
    if column.convention and not pc.any(pc.and_(is_refused, texts.is_valid())).as_py():
        is_foreign = pc.and_(usual.is_null(), texts.is_valid())
        is_native = pc.and_not(usual.is_valid(), is_ambiguous)
        if pc.sum(is_foreign).as_py() > pc.sum(is_native).as_py():  # so the others may be too
            is_refused = is_ambiguous
    if (row := pc.index(pc.and_(is_refused, texts.is_valid()), True).as_py()) >= 0:
        meanings = {key: values[row].as_py() for key, values in readings.items()}
        meanings = {key: value for key, value in meanings.items() if value is not None}
        raise TextError(column, texts[row].as_py(), meanings)
    return pc.coalesce(usual, any_reading)


def _by_custom(column: Column, texts: Texts, readings: Readings) -> Any:
    """A dot is a decimal point, a date with dots has the day first, and $1,234 is over 1,000."""
    if column.kind == "duration":
        return readings[ANY]
    if column.kind == "datetime":
        return pc.if_else(pc.match_substring_regex(texts, DOTTED), readings["dmy"], None)
    has_point = pc.match_substring(texts, "" if column.unit in ("$", "£") else ".")
    return pc.if_else(has_point, readings["."], None)
