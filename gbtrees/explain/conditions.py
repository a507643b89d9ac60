"""A split in the user's terms: which rows go left."""

from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.display import MISSING_TEXT
from gbtrees.features.block import BucketBlock
from gbtrees.features.feature_set import FeatureSet
from gbtrees.ops.arrays import Array
from gbtrees.ops.trees.ensemble import FEATURE, HIGH, LOW, left_buckets

_LEVELS_SHOWN = 4
_LEVELS_LENGTH = 24
_COLUMNS_SHOWN = 3  # in the name of a score


class Condition(NamedTuple):
    """One split, as the columns of the table of trees give it."""

    feature: str  # a column's name, or a formula of names
    threshold: Any  # values up to it go left; None for categories, or if only blanks are split off
    levels: tuple[Any, ...] | None  # those that go left, with None for a blank
    missing_left: bool | None  # None where there is no one blank: for a score, or several columns
    unseen_left: bool | None  # for categories
    condition: str


class Conditions:
    """Describes the splits on some features."""

    def __init__(self, features: FeatureSet) -> None:
        self._features = features
        self._schema = features.schema
        self._levels: dict[int, tuple[Array, Array]] = {}
        self._shares = features.source_shares()

    def describe(self, split: Array) -> Condition:
        """Return the condition of one node."""
        feature, low, high = split[[FEATURE, LOW, HIGH]].tolist()
        name = self.name(feature)
        block, place = self._features.locate(feature)
        edges = self._features.edges_of(feature)
        if block.is_of_levels:
            condition = self._of_levels(name, feature, left_buckets(split[None])[0])
            return self._in_order(condition, feature) if block.keeps_order else condition
        if not 0 < high <= len(edges):
            text = f"{name} is not {MISSING_TEXT}" if low else f"{name} is {MISSING_TEXT}"
            return Condition(name, None, None, not low, None, text)
        threshold, text = block.threshold(self._schema, place, float(edges[high - 1]), edges)
        missing_left = None if isinstance(block, BucketBlock) else not low
        text = block.condition(self._schema, place, name, text)
        return Condition(name, threshold, None, missing_left, None, text)

    def buckets(self, feature: int) -> dict[int, tuple[Any, tuple[Any, ...] | None]]:
        """Return the greatest value of each bucket, or its levels. A blank is the level None."""
        block, place = self._features.locate(feature)
        if block.is_of_levels:
            levels, buckets = self._bucket_levels(feature)
            used = np.unique(buckets).tolist()
            return {bucket: (None, tuple(levels[buckets[:-1] == bucket])) for bucket in used}
        edges = self._features.edges_of(feature)
        ends = [block.threshold(self._schema, place, edge, edges)[0] for edge in edges.tolist()]
        return {0: (None, (None,))} | {b: (end, None) for b, end in enumerate([*ends, np.inf], 1)}

    def name(self, feature: int) -> str:
        """Return the name of a feature, in the user's terms."""
        block, place = self._features.locate(feature)
        name = block.describe(self._schema, place)
        if not isinstance(block, BucketBlock):
            return name
        shares = self._shares[[feature]].toarray()[0]
        largest = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)]
        columns = [self._schema.names[j] for j in largest[:_COLUMNS_SHOWN]]
        if len(largest) > len(columns):
            columns.append("…")
        return f"{name} of {', '.join(columns)}"

    def _in_order(self, condition: Condition, feature: int) -> Condition:
        (column,) = self._features.sources[feature]
        left = set(condition.levels or ())
        order = [level for level in self._schema.columns[column].order if level in left]
        text = f"{condition.feature} ≤ {order[-1]}" if order else condition.condition
        return condition._replace(condition=text)

    def _of_levels(self, name: str, feature: int, goes_left: Array) -> Condition:
        if feature not in self._levels:
            self._levels[feature] = self._bucket_levels(feature)
        levels, buckets = self._levels[feature]
        is_left = goes_left[buckets]
        left = levels[is_left[:-1]]
        right = levels[~is_left[:-1]]
        # Unseen levels go with the side that is not listed, unless that list is far the longer.
        listed, other = (right, left) if is_left[-1] else (left, right)
        lists_left = bool(is_left[-1]) == (len(listed) > max(len(other), _LEVELS_SHOWN))
        text = _membership(name, left if lists_left else right, lists_left)
        missing_left = bool(is_left[0]) if levels[0] is None else None
        return Condition(name, None, tuple(left), missing_left, bool(is_left[-1]), text)

    def _bucket_levels(self, feature: int) -> tuple[Array, Array]:
        """Return the levels that a feature tells apart, and their buckets, then an unseen one's."""
        block, place = self._features.locate(feature)
        levels, values = block.level_values(self._schema, place)
        return levels, self._features.buckets_of(feature, values)


def _membership(name: str, levels: Array, is_in: bool) -> str:
    texts = [_level_text(level) for level in levels[:_LEVELS_SHOWN]]
    while len(texts) > 1 and len("".join(texts)) > _LEVELS_LENGTH:
        texts.pop()
    if len(levels) == 1:
        return f"{name} is {'' if is_in else 'not '}{texts[0]}"
    if len(levels) > len(texts):
        texts.append(f"… {len(levels) - len(texts):,} more")
    return f"{name} {'' if is_in else 'not '}in {{{', '.join(texts)}}}"


def _level_text(level: Any) -> str:
    if isinstance(level, tuple):
        return f"({', '.join(map(_level_text, level))})"
    return MISSING_TEXT if level is None else level
