"""Choosing bucket edges from a sample of the rows."""

from collections.abc import Sequence

import numpy as np

from gbtrees.ops.buckets import Array
from gbtrees.ops.edges import find_edges
from gbtrees.ops.randomness import row_hashes

SAMPLE_ROWS = 200_000


def sample_of(n_rows: int, size: int, key: int, span: range | None = None) -> Array | slice:
    """About `size` of the rows, in order, or all of them.

    With a `span`, only those of them that lie in it, counted from its start.
    """
    if n_rows <= size:
        return slice(None)
    span = range(n_rows) if span is None else span
    return np.flatnonzero(row_hashes(key, len(span), span.start) < size * 2**32 // n_rows)


def edges_of(values: Array, max_bins: int, n_more_zeros: int = 0) -> Array:
    """Edges that give every distinct value a bucket if they can, else even shares of the rows.

    `values` (float64) is overwritten. The sample also holds `n_more_zeros` zeros.
    """
    if n_more_zeros:
        values, n_more_zeros = np.append(values, 0.0), n_more_zeros - 1
    values.sort()
    edges = np.empty(max_bins - 1)
    scratch = np.empty(len(values), np.int64), np.empty(len(edges), np.int64)
    return edges[: find_edges(values, n_more_zeros, *scratch, edges)]


def join_edges(edges: Sequence[Array]) -> tuple[Array, Array]:
    """All features' edges in one array, and where each feature's start."""
    return np.concatenate(edges), np.cumsum([0, *map(len, edges)], dtype=np.int64)
