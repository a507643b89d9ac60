"""Fitting a level that moves with time, overall and for each series of a panel.

It is a chain of straight pieces, fitted in logits by Newton's method. Trees then learn what it
leaves. Its last point and its slope carry it into the future.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from gbtrees.data.table import Table
from gbtrees.model.terms.trend import Series, Trend
from gbtrees.ops.arrays import Array
from gbtrees.tasks.losses.base import Link, Loss
from gbtrees.training.dataset import Part
from gbtrees.training.forecasting.time_order import YEAR

_MOST_SERIES, _MOST_SERIES_COLUMNS, _FEWEST_SERIES_ROWS = 20_000, 3, 12
_LEAST_SERIES_GAIN = 0.03  # of the variance that is left
_N_SEASONS = 24
_N_STEPS, _N_PARTS = 6, 4
# A slope whose turns were this share of it reaches for one training period. Few real ones are.
_STEADY_TURNS, _REACH_RANGE = 0.04, (0.2, 10)
_PRIOR_ROWS = 0.1  # that pull each point of a series toward the overall chain
_STIFFNESS = 0.02  # of a piece's rows, against a bend
_LARGEST_STEP = 2.0  # of a logit under a link


class Chains(NamedTuple):
    """The last series is the overall one."""

    time_column: int
    series: Series
    knots: Array  # evenly spaced times
    points: Array  # [series, knot, logit]
    turns: Array  # [logit]: the spread of the overall slope among the parts of the period

    def logits(self, table: Table, times: Array) -> Array:
        (pieces, shares), places = _pieces(self.knots, times), self.series.places(table)
        left, right = self.points[places, pieces], self.points[places, pieces + 1]
        return left + (right - left) * shares[:, None]

    def carried(self, n_pieces: int, overall: float, own: float, is_steady: bool) -> Trend:
        """Return the trend with the mean slope of the last pieces, times a factor.

        One factor is for the `overall` slope, and one for how a series' `own` differs from it.
        Unless it `is_steady`, a slope fades the sooner the more it has turned in the past.
        """
        first, span = max(len(self.knots) - 1 - n_pieces, 0), self.knots[-1] - self.knots[0]
        slopes = (self.points[:, -1] - self.points[:, first]) / (self.knots[-1] - self.knots[first])
        steadiness = _STEADY_TURNS * abs(slopes[-1]).sum() / (self.turns.sum() or 1e-100)
        reach = span * np.clip(np.inf if is_steady else min(steadiness, 1e9) ** 2, *_REACH_RANGE)
        slopes = overall * slopes[-1] + own * (slopes - slopes[-1])
        return Trend(
            self.time_column, self.knots[-1], self.series, self.points[:, -1], slopes, float(reach)
        )


def find_series(data: Part, times: Array, targets: Array) -> Series:
    """Return the combinations of a few columns that each follow a line of their own."""
    table, chosen, keys = data.table, list[int](), np.zeros(len(data), np.int64)
    moments = pd.factorize(times)[0]
    candidates = {
        j: codes
        for j in range(len(table.schema.columns))
        if (codes := _codes(table, j, moments)) is not None
    }
    least = _unexplained(keys, times, targets)
    while candidates and len(chosen) < _MOST_SERIES_COLUMNS:
        joined = {j: pd.factorize(keys * len(data) + codes)[0] for j, codes in candidates.items()}
        room = min(_MOST_SERIES, len(data) / _FEWEST_SERIES_ROWS)
        errors = {
            j: _unexplained(own, times, targets) for j, own in joined.items() if own.max() < room
        }
        if not errors or min(errors.values()) >= (1 - _LEAST_SERIES_GAIN) * least:
            break
        chosen.append(j := min(errors, key=errors.__getitem__))
        keys, least = joined[j], errors[j]
        del candidates[j]
    counted = np.bincount(keys, None if data.is_repeat is None else ~data.is_repeat)
    firsts = np.unique(keys, return_index=True)[1][counted >= _FEWEST_SERIES_ROWS / 2]
    levels = zip(*(_levels(table, j, firsts) for j in chosen), strict=True)
    known = tuple(one for one in levels if None not in one)
    each = [list(dict.fromkeys(own)) for own in zip(*known, strict=True)]
    if math.prod(map(len, each)) <= min(_MOST_SERIES, 10 * len(known)):  # the others may yet come
        known = known and tuple(product(*each))
    return Series(tuple(chosen), known) if known else Series()


def _codes(table: Table, j: int, moments: Array) -> Array | None:
    """Return a column's codes if it may name a series. Numbers must each occur at most times."""
    column, values = table.schema.columns[j], table.column(j)
    if column.is_id or not (
        column.levels or (column.kind == "number" and (np.modf(values)[0] == 0).all())
    ):
        return None
    codes, distinct = pd.factorize(values)
    n_pairs = len(pd.unique(moments * len(distinct) + codes))
    is_panel = n_pairs > 1.5 * moments.max() and n_pairs > 0.5 * len(distinct) * moments.max()
    return codes if column.levels or is_panel else None


def _levels(table: Table, j: int, rows: Array) -> list:
    column, values = table.schema.columns[j], table.column(j, rows).tolist()
    if column.kind != "category":
        return values
    return [column.levels[int(code)] if code >= 0 else None for code in values]


def _unexplained(keys: Array, times: Array, targets: Array) -> float:
    """Return the variance of ``targets[k, row]`` about a line for each key, allowing for chance."""
    counts = np.bincount(keys)

    def centred(values: Array) -> Array:
        return values - (np.bincount(keys, values) / counts)[keys]

    x, total = centred(times / np.ptp(times)), 0.0
    for y in map(centred, targets):
        slopes = np.bincount(keys, x * y) / np.bincount(keys, x * x).clip(1e-12)
        total += ((y - slopes[keys] * x) ** 2).sum()
    return total / max(len(keys) - 2 * len(counts), 1)


def fit_chains(
    data: Part,
    time_column: int,
    series: Series,
    n_pieces: int,
    has_seasons: bool,
    loss: Loss,
    link: Link,
) -> Chains:
    """`data.y` is as the loss takes it. Seasons are fitted beside the chains, and then left out."""
    times = data.table.column(time_column)
    knots, places = np.linspace(times.min(), times.max(), n_pieces + 1), series.places(data.table)
    pieces, shares = _pieces(knots, times)
    n_series, start = len(series.levels) + 1, link.start(len(data), data.offsets).astype(np.float64)
    chains = Chains(
        time_column,
        series,
        knots,
        np.zeros((n_series, n_pieces + 1, len(link.base))),
        np.zeros(len(link.base)),
    )
    parts = _pieces(np.linspace(knots[0], knots[-1], _N_PARTS + 1), times)
    seasons = (times % YEAR * _N_SEASONS // YEAR).astype(np.intp) * has_seasons
    effects = np.zeros((_N_SEASONS, len(link.base)))
    bound = np.inf if loss.has_constant_hessian else _LARGEST_STEP
    for _ in range(_N_STEPS):
        fitted = chains.logits(data.table, times) + effects[seasons]
        gradients, hessians = (
            a.astype(np.float64) for a in data.derivatives(loss, start + fitted)[:2]
        )
        hessians = np.maximum(hessians, abs(gradients) / 1e4).clip(1e-12)
        points, damping = chains.points.copy(), 0.5 if loss.output.picks_one_class else 1.0
        for k, weights in enumerate((hessians / hessians.mean(axis=0)).T):
            goals = fitted[:, k] - damping * gradients[:, k] / hessians[:, k] - effects[seasons, k]
            overall = _solve(places * 0, 1, pieces, shares, n_pieces, weights, goals)[0]
            rest = goals - np.interp(times, knots, overall)
            own = _solve(places, n_series, pieces, shares, n_pieces, weights, rest)
            own = _with_absent_series(own, series, np.bincount(places, minlength=n_series) > 0)
            points[:, :, k] += (overall + own - points[:, :, k]).clip(-bound, bound)
            rest -= own[places, pieces] * (1 - shares) + own[places, pieces + 1] * shares
            level = rest + np.interp(times, knots, overall)
            by_part = _solve(places * 0, 1, *parts, _N_PARTS, weights, level)[0]
            chains.turns[k] = np.diff(by_part).std() * _N_PARTS / np.ptp(knots)
            totals = np.bincount(seasons, weights, _N_SEASONS)
            change = np.bincount(seasons, weights * rest, _N_SEASONS) / (totals + 1)
            effects[:, k] += (change - (change * totals).sum() / totals.sum()).clip(-bound, bound)
        chains = chains._replace(points=points)
    # Coarse enough to hide the last bits, in which LAPACK builds differ.
    return chains._replace(
        points=np.rint(chains.points * 2**20) / 2**20,
        turns=chains.turns.astype(np.float32).astype(float),
    )


def _with_absent_series(chains: Array, series: Series, has_rows: Array) -> Array:
    """Give a combination that has no rows the sum of what each of its levels adds to the others."""
    chains[-1] = 0
    if not has_rows[:-1].any() or has_rows[:-1].all() or len(series.columns) < 2:
        return chains
    codes = [pd.factorize(np.array(own, object))[0] for own in zip(*series.levels, strict=True)]
    is_seen, guesses = has_rows[:-1], np.zeros(len(series.levels))
    for own in codes * _N_STEPS:
        errors = np.bincount(own, (chains[:-1, -1] - guesses) * is_seen)
        guesses += (errors / np.bincount(own, is_seen).clip(1))[own]
    chains[:-1][~is_seen] = guesses[~is_seen, None]
    return chains


def _pieces(knots: Array, times: Array) -> tuple[Array, Array]:
    """Return each time's piece, and how far along it the time lies."""
    positions = ((times - knots[0]) / (knots[1] - knots[0])).clip(0, len(knots) - 1)
    pieces = positions.astype(np.intp).clip(max=len(knots) - 2)
    return pieces, positions - pieces


def _solve(
    places: Array,
    n_series: int,
    pieces: Array,
    shares: Array,
    n_pieces: int,
    weights: Array,
    goals: Array,
) -> Array:
    """Return ``[series, knot]``: each series' chain, by penalised least squares."""

    def sums(values: Array) -> Array:
        totals = np.bincount(places * n_pieces + pieces, weights * values, n_series * n_pieces)
        return totals.reshape(n_series, n_pieces)

    left, right, identity = np.arange(n_pieces), np.arange(1, n_pieces + 1), np.eye(n_pieces + 1)
    matrix, vector = np.zeros((n_series, *identity.shape)), np.zeros((n_series, n_pieces + 1))
    for ends, own in ((left, 1 - shares), (right, shares)):
        matrix[:, ends, ends] += sums(own**2)
        vector[:, ends] += sums(own * goals)
    matrix[:, left, right] = matrix[:, right, left] = sums(shares * (1 - shares))
    steps, bends = np.diff(identity, 1, axis=0), np.diff(identity, 2, axis=0)
    sizes = matrix.sum(axis=(1, 2))[:, None, None] / n_pieces
    matrix += _PRIOR_ROWS * (steps.T @ steps + identity / 100) + _STIFFNESS * sizes * (
        bends.T @ bends
    )
    return np.linalg.solve(matrix, vector[..., None])[..., 0]
