"""Bucket edges: finding them from a sorted sample, and finding a value's bucket.

A feature with ``m`` ascending float64 edges has ``m + 2`` buckets. A missing value is in bucket 0,
and any other in bucket 1 plus the number of edges below it.
"""

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.runtime.intrinsics import keep_apart, reinterpret, stack_array
from gbtrees.ops.runtime.kernels import Scalar, inlined, kernel

_KEYS_AT_ONCE = 384
_FINEST = 16  # no bucket of a many-valued feature is made smaller than 1/16 of an even share
_FARTHEST_MOVE = 0.125  # of the way to the next edge, when an edge is rounded


@inlined
def _cut(ends: Array, size: int, cuts: Array) -> int:
    """Cut runs of equal values into buckets of about `size` rows; return how many cuts it takes.

    ``ends[i]`` counts the rows up to run ``i``. A run of at least `size` rows stands alone.
    """
    n_cuts, first, done = 0, 0, 0
    while n_cuts <= len(cuts):
        last, length = first, min(len(ends) - first, size)  # each run has a row at least
        if ends[first + length - 1] - done == length:  # and here, no more than one
            last, length = first + length - 1, 1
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
    n_runs, n_rows, value = 0, 0, np.nan
    for i in range(len(values)):
        value, is_new = values[i], values[i] != value
        if np.isnan(value):
            break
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


@inlined
def _on_grid(value: float, exponent: int) -> float:
    """Return the nearest multiple of a power of ten. Dividing by one rounds as a literal does."""
    if exponent < 0:
        return float(np.rint(value * 10.0**-exponent) / 10.0**-exponent)
    return float(np.rint(value / 10.0**exponent) * 10.0**exponent)


@kernel
def round_edges(values: Array1[np.float64], edges: Array1[np.float64]) -> None:
    """Move each of the `edges` that has a single one of the sorted `values` beside it.

    A run of midpoints would give back the values. So the edge becomes the roundest number, other
    than a value, in the middle half of its gap. It may also pass a single value that is very close.
    """
    previous = -np.inf
    for i in range(len(edges)):
        middle = edges[i]
        following = edges[i + 1] if i + 1 < len(edges) else np.inf
        width = min(middle - previous, following - middle)
        previous = middle
        at = np.searchsorted(values, middle, side="right")
        below = values[at - 1]
        above = values[at]
        is_below_single = at < 2 or values[at - 2] != below
        is_above_single = at + 1 == len(values) or values[at + 1] != above
        inside = above / 4 - below / 4
        if not ((is_below_single or is_above_single) and 1e-290 < inside < 1e290):
            continue
        outside = max(inside, width * _FARTHEST_MOVE) if width < 1e290 else inside
        low = middle - (outside if is_below_single else inside)
        high = middle + (outside if is_above_single else inside)
        coarsest = int(np.ceil(np.log10(max(high - low, inside))))
        for exponent in range(coarsest, coarsest - 4, -1):
            edge = _on_grid(low / 2 + high / 2, exponent) + 0.0
            place = min(np.searchsorted(values, edge), len(values) - 1)
            if low <= edge <= high and values[place] != edge:
                edges[i] = edge
                break


def search_table(edges: Array, edge_starts: Array) -> tuple[Array, Array]:
    """Lay every feature's edges out for searching: the table, and where each feature starts.

    A feature has its depth, a spare word, and a binary tree of `_key`s. The root is at 2, and the
    lower and the higher child of ``i`` are at ``2 * i`` and ``2 * i - 1``, since subtracting a
    comparison takes one instruction. The least key is 0, which all but a missing value exceed.
    """
    counts = np.diff(edge_starts)
    depths = np.frexp(counts + 1)[1].astype(np.int64)
    starts = np.concatenate([[0], np.cumsum((1 << depths) + 1)])
    table = np.zeros(starts[-1], np.uint64)
    table[starts[:-1]] = depths
    _fill_trees(edges.astype(np.float64), edge_starts.astype(np.int64), starts, table)
    return table, starts


@inlined
def _key(value: float) -> Scalar:
    """Return an unsigned integer that sorts as the value does, since those compare more quickly."""
    bits = reinterpret(value + 0.0, np.int64)  # -0.0 is zero too
    return np.uint64(bits ^ (bits >> 63 | -(1 << 63)) if value == value else 0)


@kernel
def _fill_trees(
    edges: Array1[np.float64],
    edge_starts: Array1[np.int64],
    starts: Array1[np.int64],
    table: Array1[np.uint64],
) -> None:
    for feature in range(len(starts) - 1):
        bounds = edges[edge_starts[feature] : edge_starts[feature + 1]]
        tree = table[starts[feature] : starts[feature + 1]]
        n_leaves = len(tree) - 1
        for rank in range(1, n_leaves):
            edge = np.nan if rank == 1 else bounds[rank - 2] if rank - 2 < len(bounds) else np.inf
            # The rank's lowest set bit gives the node's height, and the rest its place in that row.
            tree[(2 * n_leaves - rank) // (2 * (rank & -rank)) + 1] = _key(edge)


@inlined
def _down(tree: Array, node: Scalar, key: Scalar) -> Scalar:
    return node + node - np.uint64(tree[node] < key)


@inlined
def _search(tree: Array, key: Scalar) -> Scalar:
    node = np.uint64(2)
    for _ in range(tree[0]):
        node = _down(tree, node, key)
    return (np.uint64(2) << tree[0]) - node


@inlined
def _search_all(tree: Array, keys: Array, buckets: Array) -> None:
    """Six searches go down together, so that none waits for its own loads."""
    keep_apart()
    depth, n_together = tree[0], len(keys) - len(keys) % 6
    first_leaf = np.uint64(2) << depth
    for start in range(0, n_together, 6):
        six, results = keys[start:], buckets[start:]
        a = b = c = d = e = f = np.uint64(2)
        for _ in range(depth):
            a, b, c = _down(tree, a, six[0]), _down(tree, b, six[1]), _down(tree, c, six[2])
            d, e, f = _down(tree, d, six[3]), _down(tree, e, six[4]), _down(tree, f, six[5])
        for i, node in enumerate((a, b, c, d, e, f)):
            results[i] = first_leaf - node
    for i in range(n_together, len(keys)):
        buckets[i] = _search(tree, keys[i])


@kernel
def bucketize(
    table: Array1[np.uint64],
    starts: Array1[np.int64],
    values: Array2[np.float64],
    sources: Array1[np.int64],
    buckets: Array2[np.uint8],
    first_row: int,
) -> None:
    """Write the buckets of ``values[sources[i]]`` to ``buckets[i, first_row:]``.

    ``starts[i]`` is where that feature's edges start in `table`.
    """
    keys = stack_array(_KEYS_AT_ONCE, np.uint64)
    for i in range(len(sources)):
        for start in range(0, values.shape[1], _KEYS_AT_ONCE):
            column = values[sources[i], start : start + _KEYS_AT_ONCE]
            for row in range(len(column)):
                keys[row] = _key(column[row])
            _search_all(table[starts[i] :], keys[: len(column)], buckets[i, first_row + start :])


@kernel
def bucketize_entries(
    table: Array1[np.uint64],
    starts: Array1[np.int64],
    features: Array1[np.int64],
    values: Array1[np.float64],
    buckets: Array1[np.uint8],
) -> None:
    """Write the bucket of each of `values` in its own feature."""
    for i in range(len(values)):
        buckets[i] = _search(table[starts[features[i]] :], _key(values[i]))
