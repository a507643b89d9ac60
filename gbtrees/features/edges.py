"""Choosing bucket edges from a sample of the rows."""

from typing import Any

import numpy as np

from gbtrees.ops.arrays import Array
from gbtrees.ops.edges import find_edges, round_edges

STANDARD_STEPS = 64  # in one standard deviation
_MAX_DEVIATIONS = 4

_FEWEST_FAR_ROWS = 5
_MOST_GAPS = 4
_WIDE_GAP = 0.25  # of the range of the middle nine tenths of the values


def edges_of(values: Array, max_bins: int) -> Array:
    """Return edges that give each distinct value a bucket if they can, else even shares of rows.

    A few values that lie far from the rest, such as the code -9999, are kept apart from them.
    `values` (float64) is overwritten.
    """
    values.sort()
    return _sorted_edges(values, max_bins, n_more_zeros=0)


def column_edges(values: Array, max_bins: int, n_more_zeros: int = 0) -> Array:
    """As `edges_of`, for the user's own values: no edge gives back that of a single row.

    The sample also holds `n_more_zeros` zeros.
    """
    n_zeros = min(n_more_zeros, 2)
    if n_zeros:
        values = np.append(values, np.zeros(n_zeros))
    values.sort()
    edges = _sorted_edges(values.copy(), max_bins, n_more_zeros - n_zeros)
    round_edges(values[: values.searchsorted(np.nan)], edges)
    return edges


def sparse_edges(matrix: Any, max_bins: int) -> list[Array]:
    """Return the edges of each column of a SciPy matrix: the same as those of its dense form."""
    matrix = matrix.tocsc()
    return [
        column_edges(entries.astype(np.float64), max_bins, matrix.shape[0] - len(entries))
        for entries in np.split(matrix.data, matrix.indptr[1:-1])
    ]


def standard_scores(edges: Array, buckets: Array, weights: Array) -> Array:
    """Return each bucket's standardised middle, in whole steps. A missing value is at the mean."""
    shares = np.bincount(buckets, weights, len(edges) + 2)[1:]
    finite = edges[np.isfinite(edges)]
    if np.count_nonzero(shares) < 2:
        return np.zeros(len(edges) + 2)
    if len(finite) < 2:
        middles = np.arange(len(shares), dtype=np.float64)
    else:
        edges = np.clip(edges, finite[0], finite[-1]) / abs(finite).max()
        bounds = np.concatenate([[2 * edges[0] - edges[1]], edges, [2 * edges[-1] - edges[-2]]])
        middles = (bounds[:-1] + bounds[1:]) / 2
    shares = shares / shares.sum()
    middles -= (middles * shares).sum()
    middles /= np.sqrt((middles**2 * shares).sum()) or 1
    return np.append(0, np.rint(middles.clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS) * STANDARD_STEPS))


def _sorted_edges(values: Array, max_bins: int, n_more_zeros: int) -> Array:
    gaps = _wide_gaps(values, n_more_zeros)[: max_bins // 8]
    if not len(gaps):
        return _even_edges(values, max_bins, n_more_zeros)
    edges = _even_edges(values.copy(), max_bins, n_more_zeros)
    if np.isin(gaps, edges).all():
        return edges
    return np.union1d(_even_edges(values, max_bins - len(gaps), n_more_zeros), gaps)


def _even_edges(values: Array, max_bins: int, n_more_zeros: int) -> Array:
    edges = np.empty(max_bins - 1)
    scratch_by_value = np.empty(len(values), np.int64)
    scratch_by_edge = np.empty(len(edges), np.int64)
    return edges[: find_edges(values, n_more_zeros, scratch_by_value, scratch_by_edge, edges)]


def _wide_gaps(values: Array, n_more_zeros: int) -> Array:
    """Return the middles of the widest gaps between sorted values, with some rows on each side.

    A gap must be wide beside the bulk of the values, and beside its own neighbours: those of a
    long tail are only the first.
    """
    values = values[: values.searchsorted(np.nan)]
    n_values = len(values) + n_more_zeros
    if n_values <= 255:  # each has a bucket of its own, unless the user asked for fewer
        return values[:0]
    margin = _FEWEST_FAR_ROWS - 1
    first_zero = values.searchsorted(0)
    ranks = np.array([n_values // 20, n_values // 2, n_values - 1 - n_values // 20])
    low, median, high = values[ranks - (ranks - first_zero).clip(0, n_more_zeros)] / 2
    if n_more_zeros:
        values = np.insert(values, first_zero, np.zeros(min(n_more_zeros, margin)))
    with np.errstate(invalid="ignore"):
        halves = values / 2  # whose differences cannot overflow
        at = margin + np.flatnonzero(np.diff(halves[margin:-margin]) > _WIDE_GAP * (high - low))
        below = halves[at]
        above = halves[at + 1]
        neighbours = np.maximum(below - halves[at - margin], halves[at + 1 + margin] - above)
        distances = np.minimum(abs(below - median), abs(above - median))
        at = at[above - below > np.maximum(neighbours, _WIDE_GAP * distances)]
        at = at[np.argsort(halves[at] - halves[at + 1], kind="stable")[:_MOST_GAPS]]
        middles = halves[at] + halves[at + 1]
    return np.where((values[at] <= middles) & (middles < values[at + 1]), middles, values[at])
