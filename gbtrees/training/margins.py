"""Conformal intervals for a quantity. `gbtrees.training.conformal` explains scores.

A row's score is its error, in units of its spread and of the usual error on that side. Rows are
calibrated in *bands* of their predictions, so that coverage holds for low and high ones alike.

Where a target that is never negative is often zero, no lower bound could leave out only a few rows.
The interval then starts at zero, and all the rows that it may miss lie above it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.table import Table
from gbtrees.model.storage import take
from gbtrees.ops.buckets import Array
from gbtrees.training.conformal import (
    STREAM_SCORES,
    STREAM_SCORES_OF_A_KIND,
    Scores,
    scores_from_arrays,
    scores_to_arrays,
)
from gbtrees.training.conformal_spread import Spread, fit_spread
from gbtrees.training.dataset import Dataset

_SLACK = 1 + 4e-15  # or rounding could shut out all the targets that tie with a bound
_BAND_COUNTS = {4_000: 10, 500: 5, 300: 3}  # from so many rows
_FEWEST_BAND_ROWS = 60
_LARGEST_SCORE = 1e200


class Band(NamedTuple):
    """The calibration of some rows of one output."""

    either_side: Scores
    above: Scores  # with 0 for a target below its prediction; none unless some target is zero
    zero_share: float

    def reach(self, coverage: float, is_unsigned: bool) -> tuple[float, float]:
        """Return the scores to allow below the prediction and above it."""
        has_many_zeros = is_unsigned and self.zero_share > (1 - coverage) / 2
        if has_many_zeros and self.above.supports(coverage):
            return np.inf, self.above.bound(coverage)
        return (self.either_side.bound(coverage),) * 2

    def updated(self, scores: Array, is_zero: Array, size: int) -> "Band":
        """`scores` is ``[side, row]``."""
        if not len(is_zero):
            return self
        either_side = self.either_side.updated(scores.max(axis=0), size)
        change = min(len(is_zero) / either_side.n_rows, 1) * (
            np.count_nonzero(is_zero) / len(is_zero) - self.zero_share
        )
        zero_share = min(max(self.zero_share + change, 0.0), 1.0)
        above = self.above.updated(scores[1], size) if zero_share else self.above
        return Band(either_side, above, zero_share)


@dataclass(frozen=True, eq=False)
class Margins:
    """Predictions and targets are float64 ``[n_rows, n_outputs]``."""

    bands: Sequence[Sequence[Band]]  # by output: that of all the rows, then one for each range
    edges: Array  # float64 [n_outputs, n_ranges - 1]: between the ranges of the predictions
    spread: Spread
    sides: Array  # float64 [2, n_outputs]: the usual error below and above, at a spread of 1
    domain: Array  # int32 [2, n_outputs]: whether all targets were 0 or more, and whether whole

    def intervals(
        self, table: Table, predictions: Array, coverage: float, n_threads: int, widths: Any = 1.0
    ) -> Array:
        """``[n_rows, n_outputs, 2]``. Each holds its prediction.

        `widths` is a factor on each row's spread, here and in calibrating.
        """
        is_unsigned, is_whole = self.domain
        reach = np.empty((2, *predictions.shape))
        for k, (overall, *ranges) in enumerate(self.bands):
            usable = (band if _suffices(band, coverage) else overall for band in ranges)
            by_range = np.array([band.reach(coverage, is_unsigned[k]) for band in usable])
            reach[:, :, k] = by_range[self.edges[k].searchsorted(predictions[:, k])].T
        below, above = self.sides[:, None] * reach * _SLACK
        spreads = self.spread.of(table, predictions, n_threads) * widths
        lower, upper = predictions - below * spreads, predictions + above * spreads
        lower = np.where(is_unsigned, lower.clip(0), lower)
        lower = np.minimum(np.where(is_whole, np.ceil(lower), lower), predictions)
        upper = np.maximum(np.where(is_whole, np.floor(upper), upper), predictions)
        return np.stack([lower, upper], axis=-1)

    def updated(self, data: Dataset, predictions: Array, n_threads: int, widths: Any = 1.0) -> Self:
        """Return the margins after rows that the model predicted before it learned them."""
        y = data.y.reshape(predictions.shape)
        spreads, halves = (
            self.spread.of(data.table, predictions, n_threads) * widths,
            y / 2 - predictions / 2,
        )
        with np.errstate(over="ignore"):
            scores = np.stack([-halves, halves]) / spreads / self.sides[:, None] * 2
        bands = []
        for k, (overall, *ranges) in enumerate(self.bands):
            known = ~np.isnan(y[:, k])
            own, is_zero = scores[:, known, k].clip(0, _LARGEST_SCORE), y[known, k] == 0
            places = self.edges[k].searchsorted(predictions[known, k])
            for i in np.unique(places):
                rows = places == i
                ranges[i] = ranges[i].updated(own[:, rows], is_zero[rows], STREAM_SCORES_OF_A_KIND)
            bands.append([overall.updated(own, is_zero, STREAM_SCORES), *ranges])
        return replace(self, bands=bands, domain=self.domain & _domain_of(y))

    def to_arrays(self, with_spread: bool = True) -> dict[str, Array]:
        bands = [band for own in self.bands for band in own]
        own = {"sides": self.sides, "domain": self.domain, "edges": self.edges}
        own["zero_shares"] = np.array(
            [[band.zero_share for band in row] for row in self.bands], float
        )
        own |= scores_to_arrays(
            [scores for band in bands for scores in (band.either_side, band.above)]
        )
        return own | (self.spread.to_arrays() if with_spread else {})

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema, n_outputs: int) -> Self:
        tables = scores_from_arrays(arrays)
        sides = take(arrays, "sides", "float64", (2, n_outputs))
        edges = take(arrays, "edges", "float64", (n_outputs, None))
        shares = take(arrays, "zero_shares", "float64", (n_outputs, edges.shape[1] + 2))
        if not (np.isfinite(sides).all() and (sides > 0).all() and (arrays["scores"] >= 0).all()):
            raise ValueError("a margin is negative or infinite")
        flat = [Band(*one) for one in zip(tables[::2], tables[1::2], shares.flat, strict=True)]
        bands = [flat[k * shares.shape[1] : (k + 1) * shares.shape[1]] for k in range(n_outputs)]
        spread = Spread.from_arrays(arrays, schema, n_outputs)
        return cls(bands, edges, spread, sides, take(arrays, "domain", "int32", (2, n_outputs)))


def calibrate_margins(
    data: Dataset, predictions: Array, merits: Array, key: int, n_threads: int, widths: Any = 1.0
) -> Margins:
    """`merits` says which columns to prefer as signs of the spread, if they are many."""
    y = data.y.reshape(predictions.shape)
    halves = (y / 2 - predictions / 2) / widths  # which cannot overflow
    is_gap = np.isnan(y)
    halves[is_gap] = 0
    units = np.array([_large_error(column) for column in halves.T])
    with np.errstate(over="ignore"):
        errors = (np.stack([-halves, halves]) / units).clip(0, 1e100)  # [side, row, output]
    usual = errors.clip(max=1)  # an outlier counts in the ranks, but shapes no interval
    sizes = usual.max(axis=0)
    sizes = np.where(is_gap, sizes.sum(axis=0) / (~is_gap).sum(axis=0).clip(1), sizes)
    spread, spreads = fit_spread(data, predictions, sizes, merits, key, n_threads)
    sides = (usual / spreads).sum(axis=1) / np.count_nonzero(usual, axis=1).clip(1)
    sides = np.where(sides > 0, sides, sides[::-1])
    sides = np.where(sides > 0, sides, 1).clip(1e-100)
    scores = errors / spreads / sides[:, None]
    n_ranges = next((count for least, count in _BAND_COUNTS.items() if len(y) >= least), 1)
    edges = np.sort(predictions, axis=0)[np.arange(1, n_ranges) * len(y) // n_ranges].T.copy()
    bands = []
    for k, own in enumerate(np.moveaxis(scores, 2, 0)):
        known = ~is_gap[:, k]
        places, is_zero = edges[k].searchsorted(predictions[known, k]), y[known, k] == 0
        own = own[:, known]
        ranges = (_band(own[:, places == i], is_zero[places == i], 2) for i in range(n_ranges))
        bands.append([_band(own, is_zero, 1), *ranges])
    limits = np.finfo(np.float64)
    with np.errstate(over="ignore"):
        sides = (2 * sides * units).clip(limits.smallest_subnormal, limits.max)
    return Margins(bands, edges, spread, sides, _domain_of(y))


def _band(scores: Array, is_zero: Array, thinning: int) -> Band:
    above = Scores.of(scores[1] if is_zero.any() else scores[1, :0], thinning)
    return Band(
        Scores.of(scores.max(axis=0), thinning), above, is_zero.sum() / max(len(is_zero), 1)
    )


def _suffices(band: Band, coverage: float) -> bool:
    return band.either_side.n_rows >= _FEWEST_BAND_ROWS and band.either_side.supports(coverage)


def _domain_of(y: Array) -> Array:
    return np.array([~(y < 0).any(axis=0), ~(y % 1 > 0).any(axis=0)], np.int32)


def _large_error(errors: Array) -> float:
    sizes = np.abs(errors[errors != 0])
    return float(np.quantile(sizes, 0.99, method="lower")) if len(sizes) else 1.0
