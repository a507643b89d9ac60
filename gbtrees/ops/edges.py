"""Choosing bucket edges from sorted samples.

A feature with ``m`` ascending float64 edges has ``m + 2`` buckets. A missing value is in bucket 0,
and any other in bucket 1 plus the number of edges below it.

A sample is seen as *runs* of equal values, and a *cut* is the number of the run before an edge.
"""

from typing import NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.buckets import MAX_BUCKETS
from gbtrees.ops.runtime.intrinsics import stack_array
from gbtrees.ops.runtime.kernels import Scalar, inlined, kernel

_FINEST = 16  # no bucket of a many-valued feature is made smaller than 1/16 of an even share
_FARTHEST_MOVE = 0.125  # of the way to the next edge, when an edge is rounded

_FEWEST_FAR_ROWS = 5
_MOST_GAPS = 4
_WIDE_GAP = 0.25  # of the range of the middle nine tenths of the values


class Runs(NamedTuple):
    """The distinct values of a sample, ascending."""

    values: Array1[np.float64]
    ends: Array1[np.int64]  # the number of rows up to and including each


@inlined
def _find_runs(values: Array, n_more_zeros: int, room: Runs) -> int:
    """Write the runs of the sorted `values` and of some more zeros, and return how many."""
    n_runs, n_rows, last = 0, 0, np.nan
    for i in range(len(values) + 1):
        value = values[i] if i < len(values) else np.nan
        if n_more_zeros and not value < 0:
            n_runs, n_rows, last, n_more_zeros = n_runs + 1, n_rows + n_more_zeros, 0.0, 0
            room.values[n_runs - 1], room.ends[n_runs - 1] = last, n_rows
        if np.isnan(value):
            break
        n_runs += value != last
        n_rows, last = n_rows + 1, value
        room.values[np.uintp(n_runs - 1)], room.ends[np.uintp(n_runs - 1)] = value, n_rows
    return n_runs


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


@inlined
def _cut_evenly(ends: Array, cuts: Array) -> int:
    """Write up to ``len(cuts)`` cuts, for the smallest buckets that fit, and return how many."""
    n_rows, n_bins = ends[-1], len(cuts) + 1
    low = 1 if len(ends) <= n_bins else max(n_rows // (_FINEST * n_bins), 1)
    high, size = n_rows, low
    while True:
        n_cuts = _cut(ends, size, cuts)
        low, high = (low, size) if n_cuts <= len(cuts) else (size + 1, high)
        if low >= high and size == high:
            return n_cuts
        size = min((low + high) // 2, 16 * low)


@inlined
def _half_at(runs: Runs, rank: int) -> Scalar:
    """Return half of a value, so that differences cannot overflow."""
    return runs.values[np.searchsorted(runs.ends, rank, side="right")] / 2


@inlined
def _find_wide_gaps(runs: Runs, gaps: Array) -> int:
    """Write the cuts at the widest gaps that have some rows on each side, and return how many.

    A gap must be wide beside the bulk of the values, and beside its own neighbours: those of a
    long tail are only the first.
    """
    values, n_rows = runs.values, runs.ends[-1]
    if n_rows < MAX_BUCKETS:  # each has a bucket of its own, unless the user asked for fewer
        return 0
    bulk = _half_at(runs, n_rows - 1 - n_rows // 20) - _half_at(runs, n_rows // 20)
    median, n_gaps = _half_at(runs, n_rows // 2), 0
    for run in range(len(values) - 1):
        below, above = values[np.uintp(run)] / 2, values[np.uintp(run + 1)] / 2
        if not above - below > _WIDE_GAP * bulk:
            continue
        n_below = runs.ends[run]
        if min(n_below, n_rows - n_below) < _FEWEST_FAR_ROWS:
            continue
        is_wide = (
            above - below > below - _half_at(runs, n_below - _FEWEST_FAR_ROWS)
            and above - below > _half_at(runs, n_below + _FEWEST_FAR_ROWS - 1) - above
            and above - below > _WIDE_GAP * min(abs(below - median), abs(above - median))
        )
        if not is_wide:
            continue
        place = n_gaps  # the widest come first
        while (
            place and above - below > values[gaps[place - 1] + 1] / 2 - values[gaps[place - 1]] / 2
        ):
            place -= 1
        n_gaps = min(n_gaps + 1, len(gaps))
        for later in range(n_gaps - 1, place - 1, -1):
            gaps[later] = gaps[later - 1] if later > place else run
    return n_gaps


@inlined
def _has_cut(cuts: Array, run: int) -> bool:
    place = np.searchsorted(cuts, run)
    return bool(place < len(cuts) and cuts[place] == run)


@inlined
def _choose_cuts(runs: Runs, cuts: Array) -> int:
    """As `_cut_evenly`, but a few values that lie far from the rest are kept apart from them."""
    gaps = stack_array(_MOST_GAPS, np.int64)[: (len(cuts) + 1) // 8]
    gaps = gaps[: _find_wide_gaps(runs, gaps)]
    n_cuts, has_all = _cut_evenly(runs.ends, cuts), True
    for i in range(len(gaps)):
        has_all &= _has_cut(cuts[:n_cuts], gaps[i])
    if has_all:
        return n_cuts
    n_cuts = _cut_evenly(runs.ends, cuts[: len(cuts) - len(gaps)])
    for i in range(len(gaps)):
        if not _has_cut(cuts[:n_cuts], gaps[i]):
            place = n_cuts
            while place and cuts[place - 1] > gaps[i]:
                cuts[place], place = cuts[place - 1], place - 1
            cuts[place], n_cuts = gaps[i], n_cuts + 1
    return n_cuts


@inlined
def _on_grid(value: float, exponent: int) -> float:
    """Return the nearest multiple of a power of ten. Dividing by one rounds as a literal does."""
    if exponent < 0:
        return float(np.rint(value * 10.0**-exponent) / 10.0**-exponent)
    return float(np.rint(value / 10.0**exponent) * 10.0**exponent)


@inlined
def _round_edges(runs: Runs, cuts: Array, edges: Array) -> None:
    """Move each of the `edges` that has a run of one row beside it.

    A run of midpoints would give back the values. So the edge becomes the roundest number, other
    than a value, in the middle half of its gap. It may also pass a single value that is very close.
    """
    values, ends, previous = runs.values, runs.ends, -np.inf
    for i in range(len(edges)):
        middle, run = edges[i], cuts[i]
        following = edges[i + 1] if i + 1 < len(edges) else np.inf
        width = min(middle - previous, following - middle)
        previous = middle
        below, above = values[run], values[run + 1]
        is_below_single = ends[run] - (ends[run - 1] if run else 0) == 1
        is_above_single = ends[run + 1] - ends[run] == 1
        inside = above / 4 - below / 4
        if not ((is_below_single or is_above_single) and 1e-290 < inside < 1e290):
            continue
        outside = max(inside, width * _FARTHEST_MOVE) if width < 1e290 else inside
        low = middle - (outside if is_below_single else inside)
        high = middle + (outside if is_above_single else inside)
        nearby = values[
            cuts[i - 1] if i else 0 : cuts[i + 1] + 2 if i + 1 < len(edges) else len(values)
        ]
        coarsest = int(np.ceil(np.log10(max(high - low, inside))))
        for exponent in range(coarsest, coarsest - 4, -1):
            edge = _on_grid(low / 2 + high / 2, exponent) + 0.0
            if not low <= edge <= high:
                continue
            if (
                below < edge < above
                or nearby[min(np.searchsorted(nearby, edge), len(nearby) - 1)] != edge
            ):
                edges[i] = edge
                break


def room_for_runs(n_values: int) -> Runs:
    return Runs(np.empty(n_values + 1), np.empty(n_values + 1, np.int64))


def round_edges(values: Array, edges: Array) -> None:
    """Round other `edges` between some sorted values, as `find_edges` does its own."""
    _round_given_edges(values, room_for_runs(len(values)), edges)


@kernel
def _round_given_edges(values: Array1[np.float64], room: Runs, edges: Array1[np.float64]) -> None:
    n_runs = _find_runs(values, np.int64(0), room)
    runs = Runs(room.values[:n_runs], room.ends[:n_runs])
    cuts = stack_array(MAX_BUCKETS, np.int64)
    for i in range(len(edges)):
        cuts[i] = np.searchsorted(runs.values, edges[i], side="right") - 1
    _round_edges(runs, cuts, edges)


@kernel
def find_edges(
    samples: Array1[np.float64],
    starts: Array1[np.int64],
    n_rows: int,
    rounds: bool,
    room: Runs,
    edges: Array2[np.float64],
    n_edges: Array1[np.int64],
) -> None:
    """Write the edges of some sorted samples, which lie end to end, and how many each has.

    A sample of fewer than `n_rows` values has zeros for the rest.
    """
    cuts = stack_array(MAX_BUCKETS, np.int64)[: edges.shape[1]]
    for j in range(len(n_edges)):
        sample = samples[starts[j] : starts[j + 1]]
        n_runs = _find_runs(sample, n_rows - len(sample), room)
        runs = Runs(room.values[:n_runs], room.ends[:n_runs])
        n_edges[j] = _choose_cuts(runs, cuts) if n_runs > 1 else 0
        for i in range(n_edges[j]):
            below, above = runs.values[cuts[i]], runs.values[cuts[i] + 1]
            middle = below / 2 + above / 2
            edges[j, i] = middle if below <= middle < above else below
        if rounds:
            _round_edges(runs, cuts, edges[j, : n_edges[j]])
