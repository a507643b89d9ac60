"""Features that look a category's level up in a table: its group, or its rank in an order.

A bucket is one byte, so a column of many levels is dealt onto several *pages*, the commonest levels
first. Each page is a feature, in which a level has a bucket of its own or counts as missing.
"""

import numpy as np

from gbtrees.data.edges import edges_of
from gbtrees.data.features import Features, append_level_tables
from gbtrees.data.schema import UNSEEN
from gbtrees.ops.buckets import Array
from gbtrees.ops.features import LEVELS, RANK

_MOST_PAGES = 8
_FEWEST_ROWS = 12  # of a level on a page; statistics speak for the rarer ones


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
    """The edges with which each group, counted from 1, is its own bucket."""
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
