"""Deciding in fit what a column is: its kind, its origin or levels, and what its text holds.

A column of strings is first read as a category. Its levels are then its distinct texts, in memory
and on a cluster alike, and they decide what it is.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gbtrees.data import cells, times
from gbtrees.data.errors import DataError
from gbtrees.data.inputs import matching
from gbtrees.data.schema import (
    BLANK_WORDS,
    LONGEST_SCALE,
    Column,
    Kind,
    LevelSource,
    Schema,
    composed,
)
from gbtrees.data.times import common_zone, zone_of
from gbtrees.data.vectors import Coded, Typed, Vector, from_parsed

EXACT_IN_FLOAT64 = 2**53
_LARGEST_ORIGIN = 2**63 - 1024  # the largest int64 that is also a float64
_MOST_DISTINCT = 200_000

_FEWEST_TEXTS = 20  # distinct ones, for their words to be looked at
_SIGN_OF_A_VALUE = re.compile(r"(?i)\d|true|false")


def learn_column(name: str, vector: Vector, keep: np.ndarray | None) -> Column:
    """Return the column that the rows in the mask ``keep`` call for. Categories must come coded."""
    if isinstance(vector, Coded):
        return _learn_coded(name, vector, keep)
    if vector.values.dtype.kind == "m":
        return Column(name, "duration")
    if vector.values.dtype.kind == "M":
        values = vector.present(keep)
        values = values[~np.isnat(values)]
        origin = times.split_value(values.min())[0] if len(values) else 0
        return Column(name, "datetime", origin, zone=vector.zone or "")
    return Column(name, "number", _typed_origin(vector, keep))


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
    """Return the middle one of sorted integers, if they need an origin: an end may be a sentinel.

    It is rounded to a float64, so that subtracting it from a float is as exact as from an integer.
    """
    distinct = thinned(distinct)
    middle = int(distinct[len(distinct) // 2]) if len(distinct) else 0
    if abs(middle) <= EXACT_IN_FLOAT64:
        return 0
    return int(float(max(-_LARGEST_ORIGIN, min(middle, _LARGEST_ORIGIN))))


def thinned(distinct: Any) -> Any:
    """Sorted integers, or those of them with the lowest hashes, which merge across slices."""
    if len(distinct) <= _MOST_DISTINCT:
        return distinct
    distinct = distinct if isinstance(distinct, np.ndarray) else np.array(distinct, object)
    bits = (distinct % 2**64 if distinct.dtype == object else distinct).astype(np.uint64)
    hashes = bits * np.uint64(0x9E3779B97F4A7C15)
    return distinct[np.sort(np.argpartition(hashes, _MOST_DISTINCT)[:_MOST_DISTINCT])]


def _learn_coded(name: str, vector: Coded, keep: np.ndarray | None) -> Column:
    by_kind = _values_by_kind(name, vector, keep)
    values = [value for group in by_kind.values() for value in group.values()]
    if len(by_kind) > 1 and not vector.declared:
        _refuse_stray_values(name, vector, by_kind)
    if vector.declared or "category" in by_kind or not by_kind:
        levels = tuple(sorted(set(map(cells.level_text, values))))
        order = _order_of(vector) if vector.ordered and levels else ()
        return Column(name, "category", levels=levels, source=_source(vector, by_kind), order=order)
    if "datetime" in by_kind:
        origin = min(times.split_value(value)[0] for value in values)
        zones = {zone_of(time.tzinfo, time) for time in values if getattr(time, "tzinfo", None)}
        return Column(name, "datetime", origin, zone=common_zone(zones))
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
    name: str, vector: Coded, keep: np.ndarray | None
) -> dict[Kind, dict[int, Any]]:
    """Return for each kind that occurs, its values by their code."""
    by_kind: dict[Kind, dict[int, Any]] = {}
    used, values = vector.used(keep)
    if values and all(type(value) is str for value in values):
        return {"category": dict(zip(used.tolist(), values, strict=True))}
    for code, value in zip(used.tolist(), values, strict=True):
        if cells.is_missing(value):
            continue
        kind = cells.kind_of(value)
        if kind is None:
            raise cells.unreadable(name, value, vector.first_row(code))
        by_kind.setdefault(kind, {})[code] = value
    return by_kind


def _refuse_stray_values(name: str, vector: Coded, by_kind: dict[Kind, dict[int, Any]]) -> None:
    """Text beside whole numbers is a set of codes, and text may spell values like those beside it.

    Any other mixture is likely a mistake.
    """
    kinds = by_kind.keys() - {"category"}
    if kinds == {"number"} and all(map(cells.is_whole, by_kind["number"].values())):
        return
    if len(kinds) == 1 and all(isinstance(text, str) for text in by_kind["category"].values()):
        texts = [cells.level_text(value) for group in by_kind.values() for value in group.values()]
        from gbtrees.data.parsing.parser import parse_strings

        with suppress(ValueError):
            parse_strings(Column(name, kinds.pop()), texts, row_of=int)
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


def interpreted(schema: Schema, text_features: Any, n_rows: int) -> Schema:
    """Return `schema`, whose categories have all their texts as levels, with those read."""
    listed = matching.text_positions(text_features, schema.heading)
    texts = {j: c for j, c in enumerate(schema.columns) if c.source == "text"}
    changed = _parsed(texts, n_rows)
    for j, column in enumerate(schema.columns):
        if j in listed or (text_features is not None and column.source == "tags"):
            changed[j] = replace(column, awaits_text="surely", order=())
        elif 0 < len(column.order) <= LONGEST_SCALE:
            changed[j] = replace(column, levels=tuple(sorted(column.order)))
        elif j in texts and j not in changed:
            changed[j] = column = replace(column, levels=_tidied(column.levels))
            if text_features is not None and len(column.levels) >= _FEWEST_TEXTS:
                changed[j] = replace(column, awaits_text="perhaps")
    return schema.with_columns(changed)


def _parsed(columns: dict[int, Column], n_rows: int) -> dict[int, Column]:
    """Return those of the columns that hold numbers, dates or durations."""
    columns = {j: c for j, c in columns.items() if any(map(_SIGN_OF_A_VALUE.search, c.levels))}
    if not columns:
        return {}
    from gbtrees.data.parsing.parser import parse_levels

    return {
        j: replace(column, origin=learn_column(column.name, from_parsed(values), None).origin)
        for j, (column, values) in parse_levels(columns, n_rows).items()
    }


def _tidied(levels: Sequence[str]) -> tuple[str, ...]:
    """A level is not tidied into a word that ONNX runtimes put in place of a missing value."""
    pairs = zip(levels, map(composed, levels), strict=True)
    tidy = tuple(old if new in BLANK_WORDS else new for old, new in pairs)
    return tidy if tidy == levels else tuple(sorted(set(tidy)))
