"""One Python value: what kind it is, the text of its level, and its float in a column."""

import datetime as dt
import math
import re
import reprlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from numbers import Complex, Real
from typing import Any
from uuid import UUID

import numpy as np

from gbtrees.data import times
from gbtrees.data.errors import Cell, DataError, DataTypeError
from gbtrees.data.libraries import is_pandas, pandas_has
from gbtrees.data.schema import MARKERS, MISSING, TRUTHS, UNSEEN, Column, Kind
from gbtrees.data.text import TAG_SEPARATOR

# The first match wins: NumPy's timedelta64 is an integer, and an IntEnum is a number.
_KINDS: tuple[tuple[Kind, Any], ...] = (
    ("datetime", (dt.date, np.datetime64)),
    ("duration", (dt.timedelta, dt.time, np.timedelta64)),
    ("number", (Real, Decimal, np.bool_)),
    ("category", (str, bytes, Enum, UUID)),
)
_PANDAS_KINDS: dict[str, Kind] = {"Period": "datetime", "Interval": "category"}
_TEXT = frozenset({str})
# NumPy would also parse text, hence the list.
_PLAIN_TYPES = frozenset({float, int, bool, type(None), np.float64, np.float32, np.int64, np.int32})
_TAG_LISTS = (list, tuple, set, frozenset, np.ndarray)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d[\d:.]*(Z|[+-]\d\d:\d\d)?)?")
_PLAIN_INTEGER = re.compile(r"-?[0-9]{1,18}")
_PLAIN_FLOAT = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")
_WHOLE = re.compile(r"-?[1-9]\d*")
PLURALS = {"number": "numbers", "category": "text", "datetime": "dates", "duration": "durations"}
CONVERTERS = {"number": "to_numeric", "datetime": "to_datetime", "duration": "to_timedelta"}


def is_missing(value: Any) -> bool:
    """Return whether the value is None, NA, or any type's NaN or NaT. No text is missing."""
    if _is_blank_type(value.__class__):
        return True
    if isinstance(value, Decimal):
        return value.is_nan()
    return isinstance(value, (float, np.generic)) and bool(value != value)


@lru_cache(maxsize=256)
def _is_blank_type(cls: type) -> bool:
    is_masked = issubclass(cls, np.ndarray) and cls is type(np.ma.masked)
    return is_masked or cls in map(type, (None, *pandas_has("NA", "NaT")))


def kind_of(value: Any) -> Kind | None:
    """Return the kind of column that a value belongs in, or None if it cannot be read."""
    if type(value) is np.timedelta64 and not times.has_fixed_length(value.dtype):
        return None
    return _kind_of_type(value.__class__) or ("category" if is_tags(value) else None)


def is_tags(value: Any) -> bool:
    """Return whether the value is a list or set of texts or whole numbers. It may be empty."""
    if not isinstance(value, _TAG_LISTS) or getattr(value, "ndim", 1) != 1:
        return False
    return all(tag is None or isinstance(tag, str | int | np.integer) for tag in value)


@lru_cache(maxsize=256)
def _kind_of_type(cls: type) -> Kind | None:
    kinds = [*_KINDS, *((kind, pandas_has(name)) for name, kind in _PANDAS_KINDS.items())]
    return next((kind for kind, types in kinds if issubclass(cls, types)), None)


def level_text(value: Any) -> str:
    """Return the canonical text of a readable value.

    Saved models hold these texts: never change them.

    Text is itself, and bytes are UTF-8. A whole number of any type is its decimal digits (True is
    "1"), and another number is the ``repr`` of its float64. Dates and durations are ISO 8601. An
    enum member is its value, a UUID is hyphenated, and an interval looks like "(0, 2.5]". Tags are
    sorted, with "|" between them.
    """
    if type(value) is str:
        return value
    if isinstance(value, Enum):
        return level_text(value.value) if kind_of(value.value) else value.name
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace")
    if isinstance(value, _TAG_LISTS):
        return TAG_SEPARATOR.join(sorted({str(tag).strip() for tag in value if tag is not None}))
    if is_pandas(value, "Interval"):
        ends = f"{level_text(value.left)}, {level_text(value.right)}"
        return ("[" if value.closed_left else "(") + ends + ("]" if value.closed_right else ")")
    kind = kind_of(value)
    if kind == "number":
        return str(int(value)) if is_whole(value) else repr(_to_float(value))
    if kind == "datetime":
        return times.datetime_text(value)
    return times.duration_text(value) if kind == "duration" else str(value)


def is_whole(number: Any) -> bool:
    return isinstance(number, int) or (math.isfinite(number) and int(number) == number)


def read_cell(column: Column, value: Any) -> float | None:
    """Return the float that stands for ``value`` in ``column``, or None if it does not belong.

    Text for another kind of column is left to `gbtrees.data.parsing`, unless a program would
    have written it so: a plain number, a boolean, an ISO date or a word for a blank.
    """
    if type(value) is str and column.kind == "category":
        known = column.level_codes.get(value)
        return column.code_of(value) if known is None else known
    if type(value) is str:
        value = _parse_plain(column, value)
    if is_missing(value):
        return MISSING if column.kind == "category" else math.nan
    if column.vector_length and not column.levels:
        return UNSEEN  # `gbtrees.data.vectors` reads its items, and refuses any other value
    kind = kind_of(value)
    if column.kind == "category":
        return _read_level(column, value) if kind else None
    if kind != column.kind:
        return math.nan if column.was_all_blank and not isinstance(value, str) else None
    if kind == "number":
        exact = column.origin and is_whole(value)
        return _to_float(int(value) - column.origin) if exact else _to_float(value) - column.origin
    if column.zone and isinstance(value, dt.datetime) and value.utcoffset() is not None:
        value = times.clock_of(column.zone, value)
    seconds, nanoseconds = times.split_value(value)
    return (seconds - column.origin) + nanoseconds / times.BILLION


def are_texts(values: Iterable[Any]) -> bool:
    return _TEXT.issuperset(map(type, values))


def are_plain_numbers(values: Iterable[Any]) -> bool:
    """Return whether NumPy makes float64 of the values as `read_cell` does in a plain column."""
    return _PLAIN_TYPES.issuperset(map(type, values))


def read_cells(column: Column, values: Sequence[Any]) -> Sequence[float | None]:
    """Return `read_cell` of each value."""
    if column.kind == "category" and are_texts(values):
        return column.codes_of(values)
    if column.is_plain and are_plain_numbers(values):
        with suppress(OverflowError):
            return np.array(values, np.float64).tolist()  # type: ignore[no-any-return]
    return [read_cell(column, value) for value in values]


def _parse_plain(column: Column, text: str) -> Any:
    """Return the value that a text plainly is in a column of numbers or times, or else the text."""
    if column.kind == "number" and not column.unit:
        if _PLAIN_INTEGER.fullmatch(text):
            return int(text)
        if column.convention != "," and _PLAIN_FLOAT.fullmatch(text):
            return float(text)
        if text.lower() in TRUTHS:
            return TRUTHS[text.lower()]
    elif column.kind == "datetime" and _ISO_DATE.fullmatch(text):
        with suppress(ValueError):
            return dt.datetime.fromisoformat(text)
    return None if text in MARKERS else text


def _read_level(column: Column, value: Any) -> float | None:
    code = column.code_of(level_text(value))
    if code != UNSEEN or column.text or (level := _spelled_otherwise(column, value)) is None:
        return code
    return column.level_codes[level] if column.has_number else None


def _spelled_otherwise(column: Column, value: Any) -> str | None:
    """Return the level, such as "0112" or "1.0", that turned into this number on its way here."""
    level = column.levels_by_number.get(_to_float(value)) if kind_of(value) == "number" else None
    return None if level is None or _WHOLE.fullmatch(level) else level  # long ones share floats


def _to_float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def cell_of(value: Any, row: int) -> Cell:
    """Return a value and its place, which a message shows as "'n/a' in row 17"."""
    if isinstance(value, np.generic) and value.dtype.kind not in "Mm":
        value = value.item()
    is_time = kind_of(value) in ("datetime", "duration")
    return Cell(row, str(value) if is_time else reprlib.repr(value))


def unreadable(name: str, value: Any, row: int) -> Exception:
    """Return the error for a value that no column can hold."""
    start = f"Column {name!r} holds "
    cell = cell_of(value, row)
    if isinstance(value, np.timedelta64):
        fault = ", whose unit has no fixed length."
        return DataError(start, cell, fault, remedy="Convert it to days.", column=name)
    if isinstance(value, Complex):
        start = f"Complex data not supported. {start}"
        return DataError(start, cell, ".", remedy="Split it into its two parts.", column=name)
    fault = (
        f", of type {type(value).__name__}. Each cell of the X argument must be a string, "
        "a number, a date, a duration, a list of tags, or a vector as long as the others."
    )
    return DataTypeError(start, cell, fault, remedy="Convert the column, or drop it.", column=name)


def mismatch(column: Column, value: Any, row: int) -> Exception:
    """Return the error for a value that ``read_cell`` turned down."""
    kind = kind_of(value)
    if kind is None:
        return unreadable(column.name, value, row)
    if column.kind == "category":
        level = _spelled_otherwise(column, value) or column.levels[0]
        fault = f"held text in fit, such as {level!r}, but holds numbers now, such as"
        remedy = "Give it the levels as they were written, not as numbers or codes."
    else:
        fault = f"held {PLURALS[column.kind]} in fit but holds {PLURALS[kind]} now, such as"
        remedy = f'Convert it with pandas.{CONVERTERS[column.kind]}(..., errors="coerce").'
    start = f"Column {column.name!r} {fault} "
    return DataError(start, cell_of(value, row), ".", remedy=remedy, column=column.name)
