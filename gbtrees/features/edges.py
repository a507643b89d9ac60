"""Choosing bucket edges from a sample of the rows."""

from itertools import pairwise
from typing import Any

import numpy as np

from gbtrees.ops.arrays import Array
from gbtrees.ops.edges import find_edges, room_for_runs

STANDARD_STEPS = 64  # in one standard deviation
_MAX_DEVIATIONS = 4
_SPARSE_COLUMNS_AT_ONCE = 1024


def edges_of_each(samples: Array, max_bins: int, rounds: bool) -> list[Array]:
    """Return edges for each row of float64 `samples`, which is overwritten.

    They give each distinct value a bucket if they can, and else even shares of the rows. A few
    values that lie far from the rest, such as the code -9999, are kept apart from them. If it
    `rounds`, as it must for the user's own values, no edge gives back that of a single row.
    """
    samples.sort()
    starts = np.arange(len(samples) + 1) * samples.shape[1]
    return _find_edges(samples.ravel(), starts, samples.shape[1], max_bins, rounds)


def edges_of(values: Array, max_bins: int) -> Array:
    """Return `edges_of_each` for one sample of computed values."""
    return edges_of_each(values[None], max_bins, rounds=False)[0]


def column_edges(values: Array, max_bins: int) -> Array:
    """Return `edges_of_each` for one sample of the user's own values."""
    return edges_of_each(values[None], max_bins, rounds=True)[0]


def sparse_edges(matrix: Any, max_bins: int) -> list[Array]:
    """Return the edges of each column of a SciPy matrix: the same as those of its dense form."""
    matrix = matrix.tocsc()
    starts = matrix.indptr.astype(np.int64)
    values = matrix.data.astype(np.float64)
    for start, stop in pairwise(starts.tolist()):
        values[start:stop].sort()
    edges = []
    for first in range(0, matrix.shape[1], _SPARSE_COLUMNS_AT_ONCE):
        some = starts[first : first + _SPARSE_COLUMNS_AT_ONCE + 1]
        edges += _find_edges(values, some, matrix.shape[0], max_bins, rounds=True)
    return edges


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


def _find_edges(
    samples: Array, starts: Array, n_rows: int, max_bins: int, rounds: bool
) -> list[Array]:
    edges = np.empty((len(starts) - 1, max_bins - 1))
    n_edges = np.empty(len(edges), np.int64)
    find_edges(samples, starts, n_rows, rounds, room_for_runs(n_rows), edges, n_edges)
    return [found[:count].copy() for found, count in zip(edges, n_edges.tolist(), strict=True)]
