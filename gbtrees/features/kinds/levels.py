"""Features that look a category's level up in a table: its group, or its rank in an order.

A bucket is one byte, so a column of many levels is dealt onto several *pages*, the commonest levels
first. Each page is a feature, in which a level has a bucket of its own or counts as missing.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gbtrees.data.schema import UNSEEN
from gbtrees.data.stored import require_sound, take
from gbtrees.features.edges import edges_of
from gbtrees.features.feature_set import Features, append_level_tables
from gbtrees.features.kinds.kind import FeatureKind, blank_and_levels, column_kind
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import BY_LEVEL, LEVELS, RANK

_MOST_PAGES = 8
_FEWEST_ROWS = 12  # of a level on a page; statistics speak for the rarer ones


class _ByLevel(FeatureKind):
    """`second` is the place of its table among `Features.level_tables`."""

    is_of_levels = True

    def is_sound(self, features: Features, first: int, second: int) -> bool:
        if column_kind(features, first) != "category":
            return False
        return len(features.level_tables[second]) == len(features.schema.columns[first].levels) + 2

    def level_values(self, features: Features, first: int, second: int) -> tuple[Array, Array]:
        values = np.roll(features.level_tables[second], -1)
        return blank_and_levels(features.schema.columns[first]), values


class Group(_ByLevel, code=LEVELS):
    """It stores the tables of ranks as well as its own."""

    is_blank_with_column = False

    def store(self, features: Features, header: dict[str, Any], arrays: dict[str, Array]) -> None:
        if features.level_tables:
            arrays["features/level_tables"] = features.formulas.tables
            arrays["features/table_starts"] = features.formulas.table_starts

    def restore(
        self, features: Features, header: Mapping[str, Any], arrays: Mapping[str, Array]
    ) -> Features:
        tables = []
        if "features/level_tables" in arrays:
            values = take(arrays, "features/level_tables", "float32", (None,), allows_nan=True)
            tables = np.split(values, take(arrays, "features/table_starts", "int64", (None,))[1:-1])
        places = features.definitions[np.isin(features.definitions[:, 0], BY_LEVEL), 2]
        require_sound(
            np.array_equal(places, np.arange(len(tables))),
            "the level tables do not fit their features",
        )
        return replace(features, level_tables=tuple(tables))


class Rank(_ByLevel, code=RANK):
    keeps_order = True


def with_pages(features: Features, j: int, counts: Array, max_bins: int) -> Features:
    """Add the pages of column `j`. `counts` are the rows of each code, counted from `UNSEEN`."""
    common = 1 + np.argsort(-counts[1:], kind="stable")[: _MOST_PAGES * max_bins]
    common = common[counts[common] >= _FEWEST_ROWS]
    tables, edges = [], []
    for page in np.array_split(common, -(-len(common) // max_bins)) if len(common) > 1 else ():
        tables.append(np.full(len(counts), np.nan))
        tables[-1][page] = 1 + np.arange(len(page))
        edges.append(group_edges(len(page)))
    return append_level_tables(features, LEVELS, j, tables, edges)


def group_edges(n_groups: int) -> Array:
    """Return the edges with which each group, counted from 1, is its own bucket."""
    return np.arange(1, n_groups) + 0.5


def with_rank(features: Features, j: int, counts: Array, max_bins: int) -> Features:
    """Add the rank of an ordered column `j`.

    A level with no rows gets a bucket too, which goes with either neighbour at each split.
    """
    column = features.schema.columns[j]
    ranks = {level: rank for rank, level in enumerate(column.order, 1)}
    table = np.array([*[np.nan] * -int(UNSEEN), *(ranks.get(x, np.nan) for x in column.levels)])
    edges = group_edges(len(ranks))
    if len(ranks) > max_bins:
        repeats = np.ceil(counts * min(1e5 / counts.sum(), 1)).astype(np.int64)
        edges = edges_of(table.repeat(repeats), max_bins)
    return append_level_tables(features, RANK, j, [table], [edges])
