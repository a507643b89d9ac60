"""Deciding in fit what a column is: its kind, its origin or levels, and what its text holds.

A column of strings is first read as a category. Its levels are then its distinct texts, in memory
and on a cluster alike, and they decide what it is.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import compress, groupby
from operator import eq
from typing import Any

import numpy as np

from gbtrees.data import cells, times
from gbtrees.data.errors import DataError
from gbtrees.data.inputs import matching
from gbtrees.data.numbers import common_length
from gbtrees.data.schema import (
    BLANK_WORDS,
    LONGEST_SCALE,
    MARKERS,
    Column,
    Kind,
    LevelSource,
    Schema,
    caseless,
    composed,
    unpadded,
)
from gbtrees.data.text import TAG_SEPARATOR
from gbtrees.data.times import zone_of
from gbtrees.data.vectors import Coded, Typed, Vector, from_parsed
from gbtrees.data.zones import zone_seen

EXACT_IN_FLOAT64 = 2**53
_LARGEST_ORIGIN = 2**63 - 1024  # the largest int64 that is also a float64
_MOST_DISTINCT = 200_000
_DAY = 86_400
_LEAST_STEP_BITS = 20  # the origin of integers ends in at least so many binary zeros
_MOST_TAGS = 32  # a longer list of whole numbers is only a vector
_ROWS_PER_CODE = 10  # on average; declared numbers that repeat less may be measurements

_FEWEST_TEXTS = 20  # distinct ones, for their words to be looked at
_SIGN_OF_A_VALUE = re.compile(r"(?i)\d|true|false")
_LETTERS = re.compile(r"[^\W\d]{3}")


def learn_column(name: str, vector: Vector, keep: np.ndarray | None) -> Column:
    """Return the column that the rows in the mask ``keep`` call for. Categories must come coded."""
    if isinstance(vector, Coded):
        return _learn_coded(name, vector, keep)
    if vector.values.dtype.kind == "m":
        return Column(name, "duration")
    if vector.values.dtype.kind == "M":
        values = vector.present(keep)
        values = values[~np.isnat(values)]
        origin = _time_origin(values.min(), values.max()) if len(values) else 0
        return Column(name, "datetime", origin, zone=vector.zone or "")
    if _is_all_blank(vector):  # as a column of remarks may be, which then has no dtype of its own
        return Column(name, "number", tolerance="anything", has_blanks=True)
    return Column(name, "number", _typed_origin(vector, keep))


def _is_all_blank(vector: Typed) -> bool:
    values = vector.values
    return values.dtype.kind == "f" and all(np.isnan(part).all() for part in (values[:9], values))


def _time_origin(first: Any, last: Any) -> int:
    """Return a midnight before the first time, which is near them all and tells of none."""
    start = times.split_value(first)[0]
    step = _DAY * 2 ** ((times.split_value(last)[0] - start) // _DAY).bit_length()
    return (start - 1) // step * step


def telling_times(values: Sequence[Any]) -> list[Any]:
    """Return those of some dates and times that decide their origin and their zone."""
    ordered = sorted(values, key=times.split_value)
    zoned = (time for time in ordered if getattr(time, "tzinfo", None))
    by_week = {(zone_of(t.tzinfo, t), t.toordinal() // 7): t for t in zoned}
    return [ordered[0], *by_week.values(), ordered[-1]]


def has_large_integers(values: np.ndarray) -> bool:
    """Return whether the array holds integers that float64 may round."""
    if values.dtype.kind not in "iu" or values.dtype.itemsize < 8 or not values.size:
        return False
    return max(int(values.max()), -int(values.min())) > EXACT_IN_FLOAT64


def _typed_origin(vector: Typed, keep: np.ndarray | None) -> int:
    if not has_large_integers(vector.values):
        return 0
    return _integer_origin(np.unique(vector.present(keep)))


def _integer_origin(distinct: Sequence[int] | np.ndarray) -> int:
    """Return a round number amid sorted integers, if they need an origin.

    It goes by their middle half, since an end may be a sentinel. It is also a float64, so that
    subtracting it from a float is as exact as from an integer.
    """
    distinct = thinned(distinct)
    if not len(distinct):
        return 0
    low, middle, high = (int(distinct[len(distinct) * quarter // 4]) for quarter in (1, 2, 3))
    if abs(middle) <= EXACT_IN_FLOAT64:
        return 0
    # A float64 still holds the exact distance from the origin of all that lie near the middle.
    step = 2 ** min(max((high - low).bit_length(), _LEAST_STEP_BITS), 52)
    return int(float(max(-_LARGEST_ORIGIN, min(middle // step * step, _LARGEST_ORIGIN))))


def thinned(distinct: Any) -> Any:
    """Sorted integers, or those of them with the lowest hashes, which merge across slices."""
    if len(distinct) <= _MOST_DISTINCT:
        return distinct
    distinct = distinct if isinstance(distinct, np.ndarray) else np.array(distinct, object)
    bits = (distinct % 2**64 if distinct.dtype == object else distinct).astype(np.uint64)
    hashes = bits * np.uint64(0x9E3779B97F4A7C15)
    return distinct[np.sort(np.argpartition(hashes, _MOST_DISTINCT)[:_MOST_DISTINCT])]


def _learn_coded(name: str, vector: Coded, keep: np.ndarray | None) -> Column:
    used, values = vector.used(keep)
    if values and cells.are_texts(values):
        return Column(
            name=name,
            kind="category",
            levels=tuple(level for level, _ in groupby(sorted(values))),
            order=_order_of(vector) if vector.ordered else (),
            source="other" if vector.declared else "text",
            has_blanks=bool(vector.codes.min() < 0),
        )
    is_present = [type(value) is str or not cells.is_missing(value) for value in values]
    values = list(compress(values, is_present))
    has_blanks = not all(is_present) or bool(vector.codes.min() < 0)
    length = common_length(values) if values and not isinstance(values[0], str) else 0
    # Short lists of whole numbers may as well be tags.
    if length and not (length <= _MOST_TAGS and all(map(cells.is_tags, values))):
        return Column(name, "category", vector_length=length)
    by_kind = _values_by_kind(name, vector, used[is_present], values)
    if len(by_kind) > 1 and not vector.declared:
        _refuse_stray_values(name, vector, by_kind)
    if vector.declared or "category" in by_kind or not by_kind:
        levels = tuple(sorted(set(map(cells.level_text, values))))
        return Column(
            name=name,
            kind="category",
            levels=levels,
            order=_order_of(vector) if vector.ordered and levels else (),
            vector_length=length,
            source=_source(vector, by_kind),
            has_blanks=has_blanks,
        )
    if "datetime" in by_kind:
        first, *zoned, last = telling_times(values)
        zones = [zone_of(time.tzinfo, time) for time in zoned]
        instants = np.array([times.split_value(time)[0] for time in zoned], np.int64)
        return Column(name, "datetime", _time_origin(first, last), zone=zone_seen(zones, instants))
    if "duration" in by_kind:
        return Column(name, "duration")
    if any(isinstance(value, float | np.floating) or not cells.is_whole(value) for value in values):
        return Column(name, "number")
    return Column(name, "number", _integer_origin(sorted(set(map(int, values)))))


def _order_of(vector: Coded) -> tuple[str, ...]:
    """Return all the declared levels, with or without rows."""
    values = replace(vector, codes=np.arange(len(vector.distinct))).used()[1]
    return tuple(dict.fromkeys(map(cells.level_text, values)))


def _source(vector: Coded, by_kind: dict[Kind, dict[int, Any]]) -> LevelSource:
    others = [value for value in by_kind.get("category", {}).values() if not isinstance(value, str)]
    if any(map(cells.is_tags, others)):
        return "tags"
    if by_kind.keys() <= {"number"}:
        return "numbers"
    return "other" if vector.declared or others else "text"


def _values_by_kind(
    name: str, vector: Coded, codes: np.ndarray, values: list[Any]
) -> dict[Kind, dict[int, Any]]:
    """Return for each kind that occurs among some of the vector's values, those by their code."""
    by_kind: dict[Kind, dict[int, Any]] = {}
    for code, value in zip(codes.tolist(), values, strict=True):
        kind = cells.kind_of(value)
        if kind is None:
            raise cells.unreadable(name, value, vector.first_row(code))
        by_kind.setdefault(kind, {})[code] = value
    return by_kind


def _refuse_stray_values(name: str, vector: Coded, by_kind: dict[Kind, dict[int, Any]]) -> None:
    """Text beside one other kind of value is read as a column of text would be.

    Any other mixture is likely a mistake.
    """
    texts = by_kind.get("category", {}).values()
    if len(by_kind) == 2 and texts and not any(map(cells.is_tags, texts)):
        return
    rows = sorted(vector.first_row(list(group)) for group in by_kind.values())
    first, *others = (cells.cell_of(vector.value(row), row) for row in rows)
    raise DataError(
        f"Column {name!r} mixes kinds of value, such as ",
        first,
        *(part for cell in others for part in (" and ", cell)),
        ".",
        remedy='Convert it, as with pandas.to_numeric(..., errors="coerce"), or list it in '
        "categorical_features.",
        column=name,
    )


def interpreted(
    schema: Schema, text_features: Any, n_rows: int, quantities: Collection[int] = ()
) -> Schema:
    """Return `schema`, whose categories have all their texts as levels, with those read.

    The columns among `quantities` must be nothing but numbers, if they can be.
    """
    listed = matching.text_positions(text_features, schema.heading)
    parsed = _parsed(schema, n_rows, quantities)
    changed = {}
    for j, column in schema.described.items():
        column = parsed.get(j, column)
        if column.vector_length and not (text_features is not None and _may_be_tags(column)):
            column = Column(column.name, "category", vector_length=column.vector_length)
        if column.kind == "category" and column.levels:
            column = _as_category(column, j in listed, finds_texts=text_features is not None)
            column = _with_vocabulary(_with_measurements(column, n_rows))
        changed[j] = column
    return schema.with_columns(changed)


def as_stored(schema: Schema, stored: Schema, text_features: Any) -> Schema:
    """As `interpreted`, but as the release did whose model of these rows has the `stored` one."""
    listed = matching.text_positions(text_features, schema.heading)
    changed = {}
    for j, (column, old) in enumerate(zip(schema.columns, stored.columns, strict=True)):
        changed[j] = replace(old, is_id=False)
        if old.kind == "category":
            column = replace(column, vector_length=0)
            changed[j] = _as_category(column, j in listed, finds_texts=text_features is not None)
    return schema.with_columns(changed)


def _parsed(schema: Schema, n_rows: int, quantities: Collection[int]) -> dict[int, Column]:
    """Return those columns of text that hold vectors, numbers, dates or durations."""
    parsed = {}
    texts = {}
    for j, column in schema.described.items():
        if column.source != "text":
            continue
        if length := common_length(x for x in column.levels if x.strip() not in MARKERS):
            parsed[j] = Column(column.name, "category", vector_length=length)
        elif any(map(_SIGN_OF_A_VALUE.search, column.levels)):
            texts[j] = column
    if not texts:
        return parsed
    from gbtrees.data.parsing.parser import parse_levels

    for j, (column, values) in parse_levels(texts, n_rows, quantities).items():
        if column.has_number:
            parsed[j] = replace(texts[j], has_number=True, convention=column.convention)
        else:
            origin = learn_column(column.name, from_parsed(values), None).origin
            parsed[j] = replace(column, origin=origin)
    return parsed


def _may_be_tags(column: Column) -> bool:
    """Return whether a column's vectors are lists of whole numbers, and none repeats within one."""
    n_separators = column.vector_length - 1
    return all(level.count(TAG_SEPARATOR) == n_separators for level in column.levels)


def _as_category(column: Column, is_listed_text: bool, finds_texts: bool) -> Column:
    """Return the category with its levels tidied, and marked if it may get a text model."""
    if is_listed_text or (finds_texts and column.source == "tags"):
        return replace(column, awaits_text="surely", order=())
    if 0 < len(column.order) <= LONGEST_SCALE:
        return replace(column, levels=tuple(sorted(column.order)))
    if column.source != "text":
        return column
    column = replace(column, levels=_tidied(column.levels))
    words: Sequence[str] = column.levels
    if column.has_number:
        words = [level for level in words if _LETTERS.search(level)]
    may_be_text = finds_texts and len(words) >= _FEWEST_TEXTS
    return replace(column, awaits_text="perhaps") if may_be_text else column


def _with_measurements(column: Column, n_rows: int) -> Column:
    """Declared numbers that seldom repeat may be codes or measurements, so they are both."""
    n_levels = len(column.levels)
    is_declared = column.source == "numbers" and not (column.order or column.awaits_text)
    if not (is_declared and n_levels > _FEWEST_TEXTS and n_rows < _ROWS_PER_CODE * n_levels):
        return column
    numbers = np.array(column.levels, np.float64)
    count_rows = np.array_equal(numbers, np.floor(numbers)) and np.ptp(numbers) < 2 * n_levels
    return column if count_rows else replace(column, has_number=True)


def _with_vocabulary(column: Column) -> Column:
    """An empty text is a blank, as in a file. Letter case counts if it tells two levels apart."""
    if column.source == "tags":
        return column
    levels = column.levels
    if not (column.order or all(map(str.strip, levels))):
        levels = tuple(filter(str.strip, levels))
    n_spellings = _count_distinct(map(unpadded, levels))
    is_cased = _count_distinct(caseless(unpadded(level)) for level in levels) < n_spellings
    return replace(column, levels=levels, vocabulary="cased" if is_cased else "caseless")


def _count_distinct(texts: Iterable[str]) -> int:
    """By their hashes, since a set of a million ids would take more memory than the fit."""
    hashes = np.sort(np.fromiter(map(hash, texts), np.int64))
    return int(np.count_nonzero(np.diff(hashes))) + bool(len(hashes))


def _tidied(levels: Sequence[str]) -> Sequence[str]:
    """A level is not tidied into a word that ONNX runtimes put in place of a missing value."""
    if all(map(eq, levels, map(composed, levels))):
        return levels
    pairs = zip(levels, map(composed, levels), strict=True)
    return tuple(sorted({old if new in BLANK_WORDS else new for old, new in pairs}))
