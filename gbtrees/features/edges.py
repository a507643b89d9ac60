"""Choosing bucket edges from a sample of the rows."""

from collections.abc import Sequence

import numpy as np

from gbtrees.ops.arrays import Array
from gbtrees.ops.edges import find_edges
from gbtrees.ops.randomness import row_hashes

SAMPLE_ROWS = 200_000

_FEWEST_FAR_ROWS = 5
_MOST_GAPS = 4
_WIDE_GAP = 0.25  # of the range of the middle nine tenths of the values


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

    A few values that lie far from the rest, such as the code -9999, are kept apart from them.
    `values` (float64) is overwritten. The sample also holds `n_more_zeros` zeros.
    """
    if n_more_zeros:
        values, n_more_zeros = np.append(values, 0.0), n_more_zeros - 1
    values.sort()
    gaps = _wide_gaps(values, n_more_zeros)[: max_bins // 8]
    edges = _even_edges(values.copy() if len(gaps) else values, max_bins, n_more_zeros)
    if np.isin(gaps, edges).all():
        return edges
    return np.union1d(_even_edges(values, max_bins - len(gaps), n_more_zeros), gaps)


def has_far_values(values: Array) -> bool:
    """Return whether a wide gap parts some of the values from the rest."""
    return bool(len(_wide_gaps(np.sort(values), 0)))


def _even_edges(values: Array, max_bins: int, n_more_zeros: int) -> Array:
    edges = np.empty(max_bins - 1)
    scratch = np.empty(len(values), np.int64), np.empty(len(edges), np.int64)
    return edges[: find_edges(values, n_more_zeros, *scratch, edges)]


def _wide_gaps(values: Array, n_more_zeros: int) -> Array:
    """Return the middles of the widest gaps between sorted values, with some rows on each side.

    A gap must be wide beside the bulk of the values, and beside its own neighbours: those of a
    long tail are only the first.
    """
    values, n = values[: values.searchsorted(np.nan)], _FEWEST_FAR_ROWS - 1
    n_values, first_zero = len(values) + n_more_zeros, values.searchsorted(0)
    if n_values <= 255:  # each has a bucket of its own, unless the user asked for fewer
        return values[:0]
    ranks = np.array([n_values // 20, n_values // 2, n_values - 1 - n_values // 20])
    low, median, high = values[ranks - (ranks - first_zero).clip(0, n_more_zeros)] / 2
    values = (
        np.insert(values, first_zero, np.zeros(min(n_more_zeros, n))) if n_more_zeros else values
    )
    with np.errstate(invalid="ignore"):
        halves = values / 2  # whose differences cannot overflow
        at = n + np.flatnonzero(np.diff(halves[n:-n]) > _WIDE_GAP * (high - low))
        below, above = halves[at], halves[at + 1]
        neighbours = np.maximum(below - halves[at - n], halves[at + 1 + n] - above)
        distances = np.minimum(abs(below - median), abs(above - median))
        at = at[above - below > np.maximum(neighbours, _WIDE_GAP * distances)]
        at = at[np.argsort(halves[at] - halves[at + 1], kind="stable")[:_MOST_GAPS]]
        middles = halves[at] + halves[at + 1]
    return np.where((values[at] <= middles) & (middles < values[at + 1]), middles, values[at])


def join_edges(edges: Sequence[Array]) -> tuple[Array, Array]:
    """All features' edges in one array, and where each feature's start."""
    return np.concatenate(edges), np.cumsum([0, *map(len, edges)], dtype=np.int64)
