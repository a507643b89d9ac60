"""Bucket edges: finding them from a sorted sample, and finding a value's bucket.

A feature with ``m`` ascending float64 edges has ``m + 2`` buckets. A missing value is in bucket 0,
and any other in bucket 1 plus the number of edges below it.
"""

from typing import Any

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.runtime.intrinsics import count_true, load, splat
from gbtrees.ops.runtime.kernels import inlined, kernel

GROUP = 16  # a search compares a value with the last edge of each group, then with one group
_FINEST = 16  # no bucket of a many-valued feature is made smaller than 1/16 of an even share


@inlined
def _cut(ends: Array, size: int, cuts: Array) -> int:
    """Cut runs of equal values into buckets of about `size` rows; return how many cuts it takes.

    ``ends[i]`` counts the rows up to run ``i``. A run of at least `size` rows stands alone.
    """
    n_cuts, first, done = 0, 0, 0
    while n_cuts <= len(cuts):
        last, length = first, len(ends) - first
        while length > 1:  # the first run that fills the bucket
            half = length >> 1
            last += half & ((ends[np.uintp(last + half - 1)] - done - size) >> 63)
            length -= half
        last -= last > first and ends[last] - ends[last - 1] >= size
        if last == len(ends) - 1:
            break
        if n_cuts < len(cuts):
            cuts[n_cuts] = last
        n_cuts, first, done = n_cuts + 1, last + 1, ends[last]
    return n_cuts


@kernel
def find_edges(
    values: Array1[np.float64],
    n_more_zeros: int,
    ends: Array1[np.int64],
    cuts: Array1[np.int64],
    edges: Array1[np.float64],
) -> int:
    """Write up to ``len(edges)`` edges for the sorted `values`, and return how many.

    A 0 among `values` stands for `n_more_zeros` more. `values` is overwritten; `ends` (int64, as
    long as `values`) and `cuts` (int64, as long as `edges`) are scratch.
    """
    n_runs = n_rows = 0
    for i in range(len(values)):
        value = values[i]
        if np.isnan(value):
            break
        is_new = i == 0 or value != values[np.uintp(n_runs - 1)]
        n_runs += is_new
        n_rows += 1 + n_more_zeros * (is_new and value == 0)
        values[np.uintp(n_runs - 1)], ends[np.uintp(n_runs - 1)] = value, n_rows
    if n_runs < 2:
        return 0
    n_bins = len(edges) + 1
    low = 1 if n_runs <= n_bins else max(n_rows // (_FINEST * n_bins), 1)
    high, size, n_cuts = n_rows, low, 0
    while True:  # the smallest bucket size that fits
        n_cuts = _cut(ends[:n_runs], size, cuts)
        low, high = (low, size) if n_cuts <= len(cuts) else (size + 1, high)
        if low >= high and size == high:
            break
        size = min((low + high) // 2, 16 * low)
    for i in range(n_cuts):
        below, above = values[cuts[i]], values[cuts[i] + 1]
        middle = below / 2 + above / 2
        edges[i] = middle if below <= middle < above else below
    return n_cuts


def search_table(edges: Array, edge_starts: Array) -> tuple[Array, Array]:
    """Lay every feature's edges out for searching: the table, and where each feature starts."""
    counts = np.diff(edge_starts)
    starts = np.concatenate([[0], np.cumsum(GROUP * (counts // GROUP + 2))])
    table = np.full(starts[-1], np.inf)
    rank = np.arange(len(edges)) - np.repeat(edge_starts[:-1], counts)
    first = np.repeat(starts[:-1], counts)
    table[first + GROUP + rank] = edges
    is_last = rank % GROUP == GROUP - 1
    table[(first + rank // GROUP)[is_last]] = edges[is_last]
    return table, starts


@inlined
def _group_of(last_edges: Any, value: float) -> int:
    return count_true(splat(value, GROUP) > last_edges)


@inlined
def _bucket_in_group(table: Array, start: int, group: int, value: float) -> int:
    within = count_true(splat(value, GROUP) > load(table, start + GROUP * (group + 1), GROUP))
    return GROUP * group + within + (value == value)


@kernel
def bucketize(
    table: Array1[np.float64],
    starts: Array1[np.int64],
    values: Array2[np.float64],
    sources: Array1[np.int64],
    buckets: Array2[np.uint8],
    first_row: int,
) -> None:
    """Write the buckets of ``values[sources[i]]`` to ``buckets[i, first_row:]``.

    ``starts[i]`` is where that feature's edges start in `table`.
    """
    for i in range(len(sources)):
        column, out = values[sources[i]], buckets[i, first_row:]
        start, last_edges = starts[i], load(table, starts[i], GROUP)
        # Two passes: each has a short chain of dependent steps, so many rows overlap.
        for row in range(len(column)):
            out[row] = _group_of(last_edges, column[row])
        for row in range(len(column)):
            out[row] = _bucket_in_group(table, start, np.int64(out[row]), column[row])


@kernel
def bucketize_entries(
    table: Array1[np.float64],
    starts: Array1[np.int64],
    features: Array1[np.int64],
    values: Array1[np.float64],
    buckets: Array1[np.uint8],
) -> None:
    """Write the bucket of each of `values` in its own feature."""
    for i in range(len(values)):
        start = starts[features[i]]
        group = _group_of(load(table, start, GROUP), values[i])
        buckets[i] = _bucket_in_group(table, start, group, values[i])
