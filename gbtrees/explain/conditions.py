"""A split in the user's terms: which rows go left."""

import calendar
import datetime as dt
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gbtrees.data.features import Features
from gbtrees.data.schema import Column
from gbtrees.explain.origins import buckets_of, codes_of, edges_of
from gbtrees.explain.units import MISSING_TEXT, decode, number_text, value_text
from gbtrees.ops import features as kinds
from gbtrees.ops.buckets import Array
from gbtrees.ops.ensemble import FEATURE, HIGH, LOW, left_buckets

_SIGNS = {kinds.DIFFERENCE: "-", kinds.PRODUCT: "*", kinds.RATIO: "/"}
_PARTS = {
    kinds.TIME_OF_DAY: "time of day",
    kinds.WEEKDAY: "weekday",
    kinds.DAY_OF_MONTH: "day of month",
    kinds.MONTH_AND_DAY: "month and day",
}
_LEVELS_SHOWN, _LEVELS_LENGTH = 4, 24
_COLUMNS_SHOWN = 3


class Condition(NamedTuple):
    feature: str  # a column's name, or a formula of names
    threshold: Any  # values up to it go left; None for categories, or if only blanks are split off
    levels: tuple[Any, ...] | None  # those that go left, with None for a blank
    missing_left: bool | None  # None where there is no one blank: for a score, or several columns
    unseen_left: bool | None  # for categories
    condition: str


class Conditions:
    """Describes the splits on some features."""

    def __init__(self, features: Features) -> None:
        self._features, self._columns = features, features.schema.columns
        self._levels: dict[int, tuple[Array, Array]] = {}
        self._shares = features.source_shares()

    def describe(self, split: Array) -> Condition:
        """The condition of one node."""
        feature, low, high = split[[FEATURE, LOW, HIGH]].tolist()
        name, edges = self.name(feature), edges_of(self._features, feature)
        kind = self._features.definitions[feature, 0]
        if kind in (kinds.INDICATOR, kinds.LOOKUP, *kinds.BY_LEVEL):
            condition = self._of_levels(name, feature, left_buckets(split[None])[0])
            return self._in_order(condition, feature) if kind == kinds.RANK else condition
        if not 0 < high <= len(edges):
            text = f"{name} is {'not ' * low}{MISSING_TEXT}"
            return Condition(name, None, None, not low, None, text)
        threshold, text = self._threshold(feature, float(edges[high - 1]))
        missing_left = None if kind == kinds.SCORE else not low
        if self._is_flag(feature):
            return Condition(name, threshold, None, missing_left, None, f"not {name}")
        return Condition(name, threshold, None, missing_left, None, f"{name} ≤ {text}")

    def buckets(self, feature: int) -> dict[int, tuple[Any, tuple[Any, ...] | None]]:
        """Return the greatest value of each bucket, or its levels. A blank is the level None."""
        if self._features.definitions[feature, 0] in (
            kinds.INDICATOR,
            kinds.LOOKUP,
            *kinds.BY_LEVEL,
        ):
            levels, buckets = self._bucket_levels(feature)
            return {
                b: (None, tuple(levels[buckets[:-1] == b])) for b in np.unique(buckets).tolist()
            }
        ends = [
            self._threshold(feature, edge)[0] for edge in edges_of(self._features, feature).tolist()
        ]
        return {0: (None, (None,))} | {b: (end, None) for b, end in enumerate([*ends, np.inf], 1)}

    def _is_flag(self, feature: int) -> bool:
        kind, j, place = self._features.definitions[feature].tolist()
        schema = self._features.schema
        return (
            kind == kinds.TEXT and place in schema.text_places[j][len(schema.texts[j].weights) : -2]
        )

    def name(self, feature: int) -> str:
        kind, first, second = self._features.definitions[feature].tolist()
        if kind == kinds.LOOKUP:
            names = [self._columns[j].name for j in self._features.encoders[first].columns]
            return names[0] if len(names) == 1 else f"({', '.join(names)})"
        if kind == kinds.SCORE:
            return self._score_name(feature, first)
        column = self._columns[first]
        if kind == kinds.TEXT:
            schema = self._features.schema
            return schema.texts[first].names(column.name)[schema.text_places[first].index(second)]
        if kind == kinds.DIFFERENCE:
            return f"{column.name} - {self._columns[second].name}"
        if kind in _SIGNS:
            return f"{_operand(column)} {_SIGNS[kind]} {_operand(self._columns[second])}"
        return f"{_PARTS[second]} of {column.name}" if kind == kinds.CALENDAR else column.name

    def _score_name(self, feature: int, score: int) -> str:
        shares = self._shares[[feature]].toarray()[0]
        largest = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)]
        names = [self._columns[j].name for j in largest[:_COLUMNS_SHOWN]]
        number = f" {score + 1}" * (len(self._features.terms) > 1)
        return f"linear score{number} of {', '.join(names)}{', …' * (len(largest) > len(names))}"

    def _threshold(self, feature: int, edge: float) -> tuple[Any, str]:
        kind, first, second = self._features.definitions[feature].tolist()
        if kind == kinds.CALENDAR:
            return _calendar_threshold(second, int(edge))
        unit = self._columns[first] if kind == kinds.VALUE else Column("", "number")
        if kind == kinds.DIFFERENCE:
            left, right = self._columns[first], self._columns[second]
            is_number = left.kind == "number"
            unit = Column("", "number" if is_number else "duration", left.origin - right.origin)
        if unit.kind != "number":
            time = pd.Index(decode(unit, np.array([edge])))[0]
            return time, value_text(time)
        if unit.origin and np.isfinite(edge):  # too large for a float
            whole = unit.origin + int(np.floor(edge))
            return whole, str(whole)
        return edge, _edge_text(edge, edges_of(self._features, feature))

    def _in_order(self, condition: Condition, feature: int) -> Condition:
        left = set(condition.levels or ())
        order = [
            x for x in self._columns[self._features.definitions[feature, 1]].order if x in left
        ]
        text = f"{condition.feature} ≤ {order[-1]}" if order else condition.condition
        return condition._replace(condition=text)

    def _of_levels(self, name: str, feature: int, goes_left: Array) -> Condition:
        if feature not in self._levels:
            self._levels[feature] = self._bucket_levels(feature)
        levels, buckets = self._levels[feature]
        is_left = goes_left[buckets]
        left, right = levels[is_left[:-1]], levels[~is_left[:-1]]
        # Unseen levels go with the side that is not listed, unless that list is far the longer.
        listed, other = (right, left) if is_left[-1] else (left, right)
        lists_left = bool(is_left[-1]) == (len(listed) > max(len(other), _LEVELS_SHOWN))
        text = _membership(name, left if lists_left else right, lists_left)
        missing_left = bool(is_left[0]) if levels[0] is None else None
        return Condition(name, None, tuple(left), missing_left, bool(is_left[-1]), text)

    def _bucket_levels(self, feature: int) -> tuple[Array, Array]:
        """The levels that a feature tells apart, and their buckets, followed by an unseen one's."""
        kind, first, second = self._features.definitions[feature].tolist()
        if kind == kinds.INDICATOR:
            levels = np.array([None, *self._columns[first].levels], object)
            values = np.append(np.arange(-1, len(levels) - 1) == second, np.nan)
            values[0] = 1.0 if second < 0 else np.nan
            return levels, buckets_of(self._features, feature, values)
        if kind in kinds.BY_LEVEL:
            values = np.roll(self._features.level_tables[second], -1)
            return np.array([None, *self._columns[first].levels], object), buckets_of(
                self._features, feature, values
            )
        encoder = self._features.encoders[first]
        parts = [
            np.array([None, *self._columns[j].levels], object)[codes + 1]
            for j, codes in zip(encoder.columns, codes_of(self._features, encoder), strict=True)
        ]
        levels = parts[0] if len(parts) == 1 else np.fromiter(zip(*parts, strict=True), object)
        return levels, buckets_of(self._features, feature, encoder.statistics[second])


def _operand(column: Column) -> str:
    name = f"seconds of {column.name}" if column.kind == "duration" else column.name
    return f"({name} - {column.origin})" if column.origin else name


def _edge_text(edge: float, edges: Array) -> str:
    """With enough digits to tell it from its neighbours."""
    others = edges[np.isfinite(edges) & (edges != edge)]
    gap = np.abs(others / 2 - edge / 2).min(initial=abs(edge))
    digits = np.log10(abs(edge)) - np.log10(gap) + 2 if np.isfinite(edge) and edge and gap else 0
    return number_text(edge, min(max(int(digits), 4), 17))


def _calendar_threshold(part: int, last: int) -> tuple[Any, str]:
    if part == kinds.TIME_OF_DAY:
        time = dt.time(last // 3600, last // 60 % 60, last % 60)
        return time, str(time)
    if part == kinds.WEEKDAY:
        return calendar.day_name[last], calendar.day_name[last]
    if part == kinds.DAY_OF_MONTH:
        return last, str(last)
    month, day = divmod(last, 100)  # an edge between two months is on no day of either
    if day == 0:
        month, day = month - 1, 31
    day = min(day, calendar.monthrange(2000, month)[1])
    return f"{month:02}-{day:02}", f"{day} {calendar.month_name[month]}"


def _membership(name: str, levels: Array, is_in: bool) -> str:
    texts = [_level_text(level) for level in levels[:_LEVELS_SHOWN]]
    while len(texts) > 1 and len("".join(texts)) > _LEVELS_LENGTH:
        texts.pop()
    if len(levels) == 1:
        return f"{name} is {'' if is_in else 'not '}{texts[0]}"
    more = [f"… {len(levels) - len(texts):,} more"] * (len(levels) > len(texts))
    return f"{name} {'' if is_in else 'not '}in {{{', '.join(texts + more)}}}"


def _level_text(level: Any) -> str:
    if isinstance(level, tuple):
        return f"({', '.join(map(_level_text, level))})"
    return MISSING_TEXT if level is None else level
