"""LambdaMART, and the NDCG that it climbs.

A row's gain, such as ``2**relevance - 1``, is discounted by ``log2(rank + 1)``. Each pair of a
query's rows with unequal gains gets a logistic loss, weighted by the change in NDCG if the two
swapped places.
"""

import math
from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from gbtrees.data.accepts import PENALTY, check, integer, is_listing, one_of
from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.elementary import exp
from gbtrees.ops.randomness import row_hashes
from gbtrees.ops.runtime.intrinsics import load, reinterpret, splat, store, where
from gbtrees.ops.runtime.kernels import inlined, kernel
from gbtrees.ops.runtime.threads import parallel_map
from gbtrees.tasks.losses.base import BoundLoss, Domain, Floats, Link, Loss
from gbtrees.tasks.outputs import Identity

Gain = str | list[float]  # "exponential", "linear", or the gain of each relevance from 0
MAX_GRADE = 31  # a larger relevance is a place or a count, which an exponential gain would distort

_TOP_RANKS = 30  # a pair counts only if one of its rows is ranked this high, or within the cut-off
_ROWS_PER_THREAD = 2048
_GAPS = (4_000_000, 1_035_711, 204_585, 40_412, 7_983, 1_577, 701, 301, 132, 57, 23, 10, 4, 1)
_SCORE, _ODDS, _GAIN, _GRADIENT, _HESSIAN = range(5)
_LANES = 8
_LANE_NUMBERS = np.arange(_LANES, dtype=np.int32)


class Queries(NamedTuple):
    """The rows, arranged by query, with what their NDCG is made of."""

    rows: Array1[np.int64]  # query by query, shuffled within each so that ties favour no row
    starts: Array1[np.int64]  # [n_queries + 1]
    gains: Floats  # in the order of `rows`
    discounts: Floats  # by rank
    cutoff: int
    keys: Array1[np.int64]  # in the order of `rows`: score and place, sorted as of the last call


def _gains(relevance: Array, starts: Array, gain: Gain) -> Array:
    """NDCG does not change with the scale of a query's gains, so they are kept within a float32."""
    values = relevance if isinstance(gain, str) else np.take(gain, relevance.astype(np.intp))
    tops = np.maximum.reduceat(values, starts[:-1]).repeat(np.diff(starts))
    if gain != "exponential":
        return np.ldexp(values, -np.frexp(tops)[1]).astype(np.float32)
    excess = (tops - MAX_GRADE).clip(0)
    with np.errstate(under="ignore"):
        return (np.exp2(values - excess) - np.exp2(-excess)).astype(np.float32)


def _queries(relevance: Array, groups: Array, cutoff: int | None, gain: Gain) -> Queries:
    rows = np.argsort(groups, kind="stable")
    starts = np.flatnonzero(np.diff(groups[rows], prepend=-1, append=-1))
    sizes = np.diff(starts)
    places = np.arange(len(rows)) - np.repeat(starts[:-1], sizes)
    longest = int(sizes.max())
    rows = rows[np.lexsort((row_hashes(0, longest)[places], groups[rows]))]
    gains = _gains(relevance[rows], starts, gain)
    discounts = (1 / np.log2(np.arange(longest + _LANES) + 2)).astype(np.float32)
    return Queries(rows, starts, gains, discounts, min(cutoff or longest, longest), places)


def _best_totals(queries: Queries, cutoff: int) -> Array:
    """Return each query's DCG in its best order."""
    numbers = np.repeat(np.arange(len(queries.starts) - 1), np.diff(queries.starts))
    ranks = np.arange(len(numbers)) - queries.starts[numbers]
    best = queries.gains[np.lexsort((-queries.gains, numbers))].astype(np.float64)
    return np.bincount(numbers, best * queries.discounts[ranks] * (ranks < cutoff))


@inlined
def _rank(keys: Array, rows: Array, logits: Array) -> None:
    """Sort `keys` by falling logit. Shell's sort, which is quick on the last round's order."""
    for i in range(len(keys)):
        place = keys[i] & 0xFFFFFFFF
        bits = np.int64(reinterpret(np.float32(0) - logits[np.uintp(rows[place])], np.int32))
        keys[i] = (bits ^ (bits >> 31) & 0x7FFFFFFF) << 32 | place
    for gap in _GAPS:
        for i in range(gap, len(keys) if gap == 1 or 8 * gap < len(keys) else 0):
            key, j = keys[np.uintp(i)], i
            while j >= gap and keys[np.uintp(j - gap)] > key:
                keys[np.uintp(j)] = keys[np.uintp(j - gap)]
                j -= gap
            keys[np.uintp(j)] = key


@inlined
def _add_pairs(ranked: Array, discounts: Array, top: int, n_rows: int, has_spread: bool) -> float:
    """Add the derivatives of the pairs of the row at rank `top` and each row below it."""
    scores, odds, gains = ranked[_SCORE], ranked[_ODDS], ranked[_GAIN]
    pulls = curvatures = sizes = splat(np.float32(0), _LANES)
    for i in range(top + 1, n_rows, _LANES):
        rise = load(gains, i, _LANES) - gains[top]
        weight = rise * (load(discounts, i, _LANES) - discounts[top])
        weight = where(load(_LANE_NUMBERS, 0, _LANES) <= n_rows - 1 - i, weight, 0)
        if has_spread:  # pairs that are nearly tied swap most readily
            weight = weight / (load(scores, i, _LANES) * -1 + scores[top] + 0.01)
        other_odds = load(odds, i, _LANES)
        below = other_odds / (other_odds + odds[top])
        above = below * -1 + 1
        size = where(rise > 0, weight * -1, weight)
        pull, curvature = weight * where(rise > 0, above, below), size * below * above
        store(ranked[_GRADIENT], i, load(ranked[_GRADIENT], i, _LANES) + pull)
        store(ranked[_HESSIAN], i, load(ranked[_HESSIAN], i, _LANES) + curvature)
        pulls, curvatures = pulls + pull, curvatures + curvature
        sizes = sizes + where(rise > 0, pull * -1, pull)
    spare, total = ranked[_HESSIAN + 1], 0.0
    store(spare, 0, pulls)
    store(spare, _LANES, curvatures)
    store(spare, 2 * _LANES, sizes)
    for lane in range(_LANES):
        ranked[_GRADIENT, top] -= spare[lane]
        ranked[_HESSIAN, top] += spare[_LANES + lane]
        total += spare[2 * _LANES + lane]
    return 2 * total


@kernel
def _lambdas(
    queries: Queries,
    best_totals: Array2[np.float64],
    mean_size: float,
    first: int,
    stop: int,
    ranked: Array2[np.float32],
    logits: Floats,
    gradients: Floats,
    hessians: Floats,
    losses: Floats,
) -> None:
    """For queries `first` to `stop`. `best_totals` is ``[(cut-off, top ranks), query]``."""
    for query in range(first, stop):
        span = slice(queries.starts[query], queries.starts[query + 1])
        rows, keys, gains = queries.rows[span], queries.keys[span], queries.gains[span]
        _rank(keys, rows, logits)
        n_rows, dcg, total = len(rows), 0.0, 0.0
        for i in range(n_rows + _LANES):
            place = keys[min(i, n_rows - 1)] & 0xFFFFFFFF
            ranked[_SCORE, i], ranked[_GAIN, i] = logits[rows[place]], gains[place]
            ranked[_ODDS, i] = exp(ranked[_SCORE, i] - ranked[_SCORE, 0])
            ranked[_GRADIENT, i] = ranked[_HESSIAN, i] = 0
        for i in range(min(n_rows, queries.cutoff)):
            dcg += np.float64(ranked[_GAIN, i]) * queries.discounts[i]
        has_spread = ranked[_SCORE, 0] > ranked[_SCORE, n_rows - 1]
        for top in range(min(n_rows - 1, max(queries.cutoff, _TOP_RANKS))):
            total += _add_pairs(ranked, queries.discounts, top, n_rows, has_spread)
        # A query counts by the logarithm of its pull, so that long ones do not drown the rest.
        factor = math.log2(1 + total / best_totals[1, query]) / total if total > 0 else 0.0
        ndcg = dcg / best_totals[0, query] if best_totals[0, query] > 0 else 1.0
        for i in range(n_rows):
            row = rows[keys[i] & 0xFFFFFFFF]
            gradients[row] = ranked[_GRADIENT, i] * factor
            hessians[row] = ranked[_HESSIAN, i] * factor
            losses[row] = (1 - ndcg) * mean_size / n_rows


class RankingScore(Identity):
    """Only its order within a query has a meaning."""

    raw_name = predicted_name = "score"
    estimates_y = False


class LambdaMart(Loss):
    """Its reported loss is 1 less the mean NDCG at `cutoff`."""

    name = "lambdamart"
    problem = "ranking"
    domain = Domain("a relevance from 0 to 1e38", low=0.0, high=1e38)
    output = RankingScore()
    metric_name = "1 - NDCG"
    max_step = 4.0
    is_pointwise = False
    is_groupwise = True

    def __init__(
        self, cutoff: int | None, gain: Gain = "exponential", mean_size: float | None = None
    ) -> None:
        self.cutoff = cutoff
        self.gain = gain
        self.settings = {} if gain == "exponential" else {"gain": gain}
        self._mean_size = mean_size

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        gain = parameters.get("gain", "auto")
        if is_listing(gain):
            gain = [float(check("Each gain", value, PENALTY)) for value in gain]
        elif check("gain", gain, one_of("auto", "exponential", "linear")) == "auto":
            gain = "exponential"
        return cls(check("ndcg_at", parameters.get("ndcg_at"), integer(1) | one_of(None)), gain)

    def for_groups(self, mean_size: float) -> "LambdaMart":
        return LambdaMart(self.cutoff, self.gain, mean_size)

    def check(self, y: Array, name: str) -> None:
        super().check(y, name)
        if not isinstance(self.gain, str):
            need = f"a whole relevance below {len(self.gain)}, the length of gain"
            self.require((y < len(self.gain)) & (y % 1 == 0), y, name, need)

    def fit_link(self, y: Array, weights: Array | None, offsets: Array | None = None) -> Link:
        return Link(np.zeros(1, np.float32))

    def targets(self, y: Array, link: Link) -> Array:
        return y.astype(np.float32)

    def bind(
        self, targets: Array, weights: Array | None, groups: Array | None, n_threads: int
    ) -> BoundLoss:
        assert groups is not None
        queries = _queries(targets, groups, self.cutoff, self.gain)
        cutoffs = queries.cutoff, max(queries.cutoff, _TOP_RANKS)
        best_totals = np.array([_best_totals(queries, cutoff) for cutoff in cutoffs])
        n_threads = min(n_threads, 1 + len(targets) // _ROWS_PER_THREAD)
        ends = queries.starts.searchsorted(np.linspace(0, len(targets), n_threads + 1)).tolist()
        shape = _HESSIAN + 2, len(queries.discounts) + 2 * _LANES
        mean_size = self._mean_size or len(targets) / (len(queries.starts) - 1)
        jobs = []
        for first, stop in pairwise(ends):
            ranked = np.zeros(shape, np.float32)
            jobs.append(partial(_lambdas, queries, best_totals, mean_size, first, stop, ranked))

        def derivatives(*arrays: Array) -> None:
            parallel_map(lambda job: job(*arrays), jobs, n_threads)

        return derivatives

    def level_targets(self, targets: Array) -> Array:
        return (targets.clip(max=MAX_GRADE) + np.log1p((targets - MAX_GRADE).clip(0)))[None]


def ndcg(
    relevance: Array,
    scores: Array,
    groups: Array,
    cutoff: int | None,
    weights: Array | None = None,
    gain: Gain = "exponential",
) -> float:
    """Return the mean over the queries, each weighted by its rows' mean weight.

    Tied rows share their discounts evenly. A query with no relevant row counts as 1.
    """
    queries = _queries(relevance, groups, cutoff, gain)
    sizes = np.diff(queries.starts)
    numbers = np.repeat(np.arange(len(sizes)), sizes)
    ranks = queries.keys
    order = np.lexsort((-scores[queries.rows], numbers))
    ranked = scores[queries.rows[order]]
    ties = np.cumsum((ranks == 0) | (np.diff(ranked, prepend=np.nan) != 0)) - 1
    discounts = queries.discounts[ranks] * (ranks < queries.cutoff)
    tie_discounts = np.bincount(ties, discounts) / np.bincount(ties)
    dcg = np.bincount(numbers, queries.gains[order] * tie_discounts[ties])
    best = _best_totals(queries, queries.cutoff)
    ratios = np.divide(dcg, best, np.ones(len(best)), where=best > 0)
    query_weights = None if weights is None else np.bincount(numbers, weights[queries.rows]) / sizes
    return float(np.average(ratios, weights=query_weights))
