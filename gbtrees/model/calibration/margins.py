"""Conformal intervals for a quantity. `gbtrees.model.calibration.scores` explains scores.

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
from gbtrees.data.stored import take
from gbtrees.data.table import Table
from gbtrees.model.calibration.scores import (
    STREAM_SCORES,
    STREAM_SCORES_OF_A_KIND,
    Scores,
    scores_from_arrays,
    scores_to_arrays,
)
from gbtrees.model.calibration.spread import Spread
from gbtrees.ops.arrays import Array

_SLACK = 1 + 4e-15  # or rounding could shut out all the targets that tie with a bound
_FEWEST_BAND_ROWS = 60
_LARGEST_SCORE = 1e200

_LEAST_GROWTH, _MOST_GROWTH = 0.2, 4.0  # over the longest horizon that was validated
_N_STRETCHES = 8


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
    """A regressor's calibration. Predictions and targets are float64 ``[n_rows, n_outputs]``."""

    bands: Sequence[Sequence[Band]]  # by output: that of all the rows, then one for each range
    edges: Array  # float64 [n_outputs, n_ranges - 1]: between the ranges of the predictions
    spread: Spread
    sides: Array  # float64 [2, n_outputs]: the usual error below and above, at a spread of 1
    domain: Array  # int32 [2, n_outputs]: whether all targets were 0 or more, and whether whole

    def intervals(
        self, table: Table, predictions: Array, coverage: float, n_threads: int, widths: Any = 1.0
    ) -> Array:
        """Return ``[n_rows, n_outputs, 2]``. Each holds its prediction.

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
        lower = predictions - below * spreads
        upper = predictions + above * spreads
        lower = np.where(is_unsigned, lower.clip(0), lower)
        lower = np.minimum(np.where(is_whole, np.ceil(lower), lower), predictions)
        upper = np.maximum(np.where(is_whole, np.floor(upper), upper), predictions)
        return np.stack([lower, upper], axis=-1)

    def updated(
        self, table: Table, y: Array, predictions: Array, n_threads: int, widths: Any = 1.0
    ) -> Self:
        """Return the margins after rows that the model predicted before it learned them."""
        y = y.reshape(predictions.shape)
        spreads = self.spread.of(table, predictions, n_threads) * widths
        halves = y / 2 - predictions / 2
        with np.errstate(over="ignore"):
            scores = np.stack([-halves, halves]) / spreads / self.sides[:, None] * 2
        bands = []
        for k, (overall, *ranges) in enumerate(self.bands):
            known = ~np.isnan(y[:, k])
            known_scores = scores[:, known, k].clip(0, _LARGEST_SCORE)
            is_zero = y[known, k] == 0
            places = self.edges[k].searchsorted(predictions[known, k])
            for i in np.unique(places):
                rows = places == i
                ranges[i] = ranges[i].updated(
                    known_scores[:, rows], is_zero[rows], STREAM_SCORES_OF_A_KIND
                )
            bands.append([overall.updated(known_scores, is_zero, STREAM_SCORES), *ranges])
        return replace(self, bands=bands, domain=self.domain & domain_of(y))

    def to_arrays(self) -> dict[str, Array]:
        bands = [band for output_bands in self.bands for band in output_bands]
        zero_shares = np.array([band.zero_share for band in bands], float)
        tables = [scores for band in bands for scores in (band.either_side, band.above)]
        return {
            "sides": self.sides,
            "domain": self.domain,
            "edges": self.edges,
            "zero_shares": zero_shares.reshape(len(self.bands), -1),
            **scores_to_arrays(tables),
            **self.spread.to_arrays(),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema, n_outputs: int) -> Self:
        tables = scores_from_arrays(arrays)
        sides = take(arrays, "sides", "float64", (2, n_outputs))
        edges = take(arrays, "edges", "float64", (n_outputs, None))
        shares = take(arrays, "zero_shares", "float64", (n_outputs, edges.shape[1] + 2))
        if not (np.isfinite(sides).all() and (sides > 0).all() and (arrays["scores"] >= 0).all()):
            raise ValueError("a margin is negative or infinite")
        flat = list(map(Band._make, zip(tables[::2], tables[1::2], shares.flat, strict=True)))
        bands = [flat[k * shares.shape[1] : (k + 1) * shares.shape[1]] for k in range(n_outputs)]
        spread = Spread.from_arrays(arrays, schema, n_outputs)
        return cls(bands, edges, spread, sides, take(arrays, "domain", "int32", (2, n_outputs)))


def _suffices(band: Band, coverage: float) -> bool:
    return band.either_side.n_rows >= _FEWEST_BAND_ROWS and band.either_side.supports(coverage)


def domain_of(y: Array) -> Array:
    return np.array([~(y < 0).any(axis=0), ~(y % 1 > 0).any(axis=0)], np.int32)


class Widening(NamedTuple):
    """How a forecast's errors grow with the distance from the last rows that the model learned."""

    last: float  # the latest time that was learned
    rate: float  # of the growth of errors, as a share of those at that time

    @staticmethod
    def of(last: float, horizons: Array, errors: Array) -> "Widening":
        """Fit a line to the sizes of ``errors[row, output]``, which were made so far ahead."""
        sizes = (abs(errors) / abs(errors).mean(axis=0).clip(1e-300)).mean(axis=1)
        stretches = np.array_split(np.argsort(horizons), min(_N_STRETCHES, len(horizons)))
        x, y = np.array([(horizons[rows].mean(), sizes[rows].mean()) for rows in stretches]).T
        x /= horizons.max()
        slope = ((x - x.mean()) * y).mean() / (x.var() or np.inf)
        growth = slope / max(y.mean() - slope * x.mean(), 1e-9)
        return Widening(
            last, float(np.nan_to_num(growth).clip(_LEAST_GROWTH, _MOST_GROWTH) / horizons.max())
        )

    def widths(self, horizons: Array, drift: float = 0.0) -> Array:
        """Return ``[row, 1]``.

        A few forward splits cannot show how the trend may turn, so `Forecast.drift` adds to them.
        """
        horizons = horizons.clip(0, 1e12 / max(self.rate, drift))[:, None]
        return np.hypot(1 + self.rate * horizons, drift * horizons)

    def to_arrays(self) -> dict[str, Array]:
        return {"widening": np.array(self)}

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array]) -> "Widening":
        last, rate = take(arrays, "widening", "float64", (2,)).tolist()
        if not (np.isfinite(last) and 1e-280 < rate < np.inf):
            raise ValueError("the widening of intervals is not positive and finite")
        return Widening(last, rate)
