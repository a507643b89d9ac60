"""Finding values' buckets, by counting the edges below them many at a time.

A *search table* holds each feature's edges in *groups* of 16, padded with at least one infinity.
If there are several groups, one more comes before them, with the last edge of each.
"""

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2, aligned_zeros
from gbtrees.ops.runtime.intrinsics import count_true, keep_apart, load, splat, stack_array
from gbtrees.ops.runtime.kernels import Scalar, inlined, kernel

_GROUP = 16
_AT_ONCE = 256
_FEW_EDGES = 8  # up to here, it is quicker to compare one edge with many values
_START, _N_EDGES = range(2)


def search_table(edges: Array, edge_starts: Array) -> tuple[Array, Array]:
    """Return the table, and for each feature where it starts and how many edges it has."""
    counts = np.diff(edge_starts)
    has_top = counts >= _GROUP
    sizes = (counts // _GROUP + 1 + has_top) * _GROUP
    starts = np.cumsum(sizes) - sizes
    table = aligned_zeros((int(sizes.sum()),), np.float64)
    table[:] = np.inf
    ranks = np.arange(len(edges)) - np.repeat(edge_starts[:-1], counts)
    table[np.repeat(starts + has_top * _GROUP, counts) + ranks] = edges
    is_last = ranks % _GROUP == _GROUP - 1
    table[np.repeat(starts, counts // _GROUP) + ranks[is_last] // _GROUP] = edges[is_last]
    return table, np.column_stack([starts, counts]).astype(np.int64)


@inlined
def _count_below(table: Array, first: int, value: float) -> Scalar:
    return count_true(splat(value, _GROUP) > load(table, first, _GROUP))


@inlined
def _search(table: Array, start: int, n_edges: int, value: float) -> Scalar:
    count = _count_below(table, start, value)
    if n_edges >= _GROUP:
        count = count * _GROUP + _count_below(table, start + (count + 1) * _GROUP, value)
    return count + (value == value)


@inlined
def _search_all(table: Array, start: int, n_edges: int, values: Array, buckets: Array) -> None:
    keep_apart()
    if n_edges > _FEW_EDGES or len(values) < _GROUP:
        for row in range(len(values)):
            buckets[row] = _search(table, start, n_edges, values[row])
        return
    counts = stack_array(_AT_ONCE, np.int64)
    for first in range(0, len(values), _AT_ONCE):
        some, out = values[first : first + _AT_ONCE], buckets[first:]
        for row in range(len(some)):
            counts[row] = some[row] == some[row]
        for place in range(start, start + n_edges):
            edge = table[place]
            for row in range(len(some)):
                counts[row] += some[row] > edge
        for row in range(len(some)):
            out[row] = counts[row]


@kernel
def bucketize(
    table: Array1[np.float64],
    starts: Array2[np.int64],
    values: Array2[np.float64],
    sources: Array1[np.int64],
    buckets: Array2[np.uint8],
    first_row: int,
) -> None:
    """Write the buckets of ``values[sources[i]]`` to ``buckets[i, first_row:]``.

    ``starts[i]`` is that feature's row from `search_table`.
    """
    for i in range(len(sources)):
        start, n_edges = starts[i, _START], starts[i, _N_EDGES]
        _search_all(table, start, n_edges, values[sources[i]], buckets[i, first_row:])


@kernel
def bucketize_entries(
    table: Array1[np.float64],
    starts: Array2[np.int64],
    features: Array1[np.int64],
    values: Array1[np.float64],
    buckets: Array1[np.uint8],
) -> None:
    """Write the bucket of each of `values` in its own feature."""
    for i in range(len(values)):
        start, n_edges = starts[features[i], _START], starts[features[i], _N_EDGES]
        buckets[i] = _search(table, start, n_edges, values[i])
