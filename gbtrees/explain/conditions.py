"""A split in the user's terms: which rows go left."""

from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.units import MISSING_TEXT
from gbtrees.features.catalog import kind_of_feature, source_shares
from gbtrees.features.feature_set import Features
from gbtrees.ops import features as kinds
from gbtrees.ops.arrays import Array
from gbtrees.ops.trees.ensemble import FEATURE, HIGH, LOW, left_buckets

_LEVELS_SHOWN, _LEVELS_LENGTH = 4, 24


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
        self._shares = source_shares(features)

    def describe(self, split: Array) -> Condition:
        """Return the condition of one node."""
        feature, low, high = split[[FEATURE, LOW, HIGH]].tolist()
        features, name = self._features, self.name(feature)
        kind, edges = kind_of_feature(features, feature), features.edges_of(feature)
        if kind.is_of_levels:
            condition = self._of_levels(name, feature, left_buckets(split[None])[0])
            return self._in_order(condition, feature) if kind.keeps_order else condition
        if not 0 < high <= len(edges):
            text = f"{name} is {'not ' * low}{MISSING_TEXT}"
            return Condition(name, None, None, not low, None, text)
        threshold, text = kind.threshold(features, feature, float(edges[high - 1]))
        missing_left = None if kind.code == kinds.SCORE else not low
        return Condition(
            name, threshold, None, missing_left, None, kind.condition(features, feature, name, text)
        )

    def buckets(self, feature: int) -> dict[int, tuple[Any, tuple[Any, ...] | None]]:
        """Return the greatest value of each bucket, or its levels. A blank is the level None."""
        features, kind = self._features, kind_of_feature(self._features, feature)
        if kind.is_of_levels:
            levels, buckets = self._bucket_levels(feature)
            return {
                b: (None, tuple(levels[buckets[:-1] == b])) for b in np.unique(buckets).tolist()
            }
        edges = features.edges_of(feature).tolist()
        ends = [kind.threshold(features, feature, edge)[0] for edge in edges]
        return {0: (None, (None,))} | {b: (end, None) for b, end in enumerate([*ends, np.inf], 1)}

    def name(self, feature: int) -> str:
        """Return the name of a feature, in the user's terms."""
        return kind_of_feature(self._features, feature).name(self._features, feature, self._shares)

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
        """Return the levels that a feature tells apart, and their buckets, followed by an unseen
        one's.
        """
        features, (_, first, second) = self._features, self._features.definitions[feature].tolist()
        levels, values = kind_of_feature(features, feature).level_values(features, first, second)
        return levels, features.buckets_of(feature, values)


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
