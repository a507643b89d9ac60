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
from gbtrees.model.forecast import Forecast
from gbtrees.ops.arrays import Array

_SLACK = 1 + 4e-15  # or rounding could shut out all the targets that tie with a bound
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
    """How a forecast's errors grow with the distance from the last rows that the model learned.

    After `x` periods their variance has grown by a factor of ``1 + linear * x + quadratic * x**2``.
    """

    last: float  # the latest time that was learned
    period: float
    linear: float
    quadratic: float

    def widths(self, forecast: Forecast, table: Table) -> Array:
        """Return a factor on each row's error. A level that is a factor scales errors too."""
        horizons = table.column(forecast.column) - self.last
        x = horizons.clip(0, 1e12 * self.period)[:, None] / self.period
        widths = np.sqrt(1 + self.linear * x + self.quadratic * x**2)
        if forecast.level is not None and forecast.scales:
            widths = widths * forecast.level.at(table).clip(1e-6)
        return np.asarray(widths)

    def inflated(self, factor: float) -> "Widening":
        return self._replace(linear=self.linear * factor, quadratic=self.quadratic * factor)

    def to_arrays(self) -> dict[str, Array]:
        return {"widening": np.array(self)}

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array]) -> "Widening":
        widening = Widening(*take(arrays, "widening", "float64", (4,)).tolist())
        is_sound = np.isfinite(widening).all() and 0 < widening.period < 1e290
        if not (is_sound and 0 <= widening.linear < 1e30 and 0 <= widening.quadratic < 1e30):
            raise ValueError("the widening of intervals is not positive and finite")
        return widening
