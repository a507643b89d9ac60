"""A quantity's predictive distribution, and its intervals, from the errors on held-out rows.

A row's score is its error, in units of its spread and of the usual error on that side. Rows are
calibrated in *bands* of their predictions, so that each band has a shape of its own. Where a target
is never negative, a band's share of zeros is counted apart, and its scores are those of the rest.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.stored import take
from gbtrees.data.table import Table
from gbtrees.model.calibration.blank_errors import BlankErrors
from gbtrees.model.calibration.empirical import Calibrated, Empirical, Shape
from gbtrees.model.calibration.scores import (
    STREAM_SCORES,
    STREAM_SCORES_OF_A_KIND,
    Scores,
    require_rows,
    scores_from_arrays,
    scores_to_arrays,
)
from gbtrees.model.calibration.spread import Spread
from gbtrees.model.calibration.unsigned import UnsignedScores
from gbtrees.model.forecast import Forecast
from gbtrees.ops.arrays import Array

_FEWEST_BAND_ROWS = 60
_LARGEST_SCORE = 1e200


class Band(NamedTuple):
    """The calibration of some rows of one output."""

    scores: Scores  # signed, of the rows that are not counted as zeros
    n_rows: float
    zero_share: float

    @classmethod
    def of(cls, scores: Array, is_zero: Array, thinning: int) -> Self:
        kept = Scores.of(scores[~is_zero], thinning, is_signed=True)
        return cls(kept, len(scores), np.count_nonzero(is_zero) / max(len(scores), 1))

    def updated(self, scores: Array, is_zero: Array, size: int) -> "Band":
        if not len(scores):
            return self
        n_rows = min(self.n_rows + len(scores), size)
        change = min(len(scores) / n_rows, 1) * (is_zero.mean() - self.zero_share)
        zero_share = min(max(self.zero_share + change, 0.0), 1.0)
        return Band(self.scores.updated(scores[~is_zero], size), n_rows, zero_share)


@dataclass(frozen=True, eq=False)
class Margins:
    """A regressor's calibration. Predictions and targets are float64 ``[n_rows, n_outputs]``."""

    bands: Sequence[Sequence[Band]]  # by output: that of all the rows, then one for each range
    edges: Array  # float64 [n_outputs, n_ranges - 1]: between the ranges of the predictions
    spread: Spread
    blanks: BlankErrors
    sides: Array  # float64 [2, n_outputs]: the usual error below and above, at a spread of 1
    domain: Array  # int32 [2, n_outputs]: whether all targets were 0 or more, and whether whole
    unsigned: UnsignedScores | None = None  # which give the intervals of a file of version 1 or 2

    def distribution(
        self, table: Table, predictions: Array, n_threads: int, widths: Any = 1.0
    ) -> Calibrated:
        """`widths` is a factor on each row's spread, here and in calibrating."""
        shapes, zero_chances = self._by_range
        ids = self._ranges(predictions) + (self.edges.shape[1] + 1) * np.arange(len(self.edges))
        is_unsigned, is_whole = self.domain.astype(bool)
        # Among whole numbers, the rows that are not zeros start at 1.
        lowest = np.where(is_unsigned, is_whole & (zero_chances[ids] > 0), -np.inf)
        rest = Empirical(
            shapes=shapes,
            shape_ids=ids,
            centres=predictions,
            scales=self._spreads(table, predictions, n_threads) * widths,
            lowest=lowest,
            highest=np.inf,
            is_whole=is_whole,
        )
        return Calibrated(zero_chances[ids], rest)

    def intervals(
        self, table: Table, predictions: Array, coverage: float, n_threads: int, widths: Any = 1.0
    ) -> Array:
        """Return ``[n_rows, n_outputs, 2]``."""
        require_rows(int(min(overall.n_rows for overall, *_ in self.bands)), coverage)
        distribution = self.distribution(table, predictions, n_threads, widths)
        if self.unsigned is None:
            return distribution.bounds(coverage)
        units = self.sides[:, None] * distribution.rest.scales
        ranges = self._ranges(predictions)
        return self.unsigned.bounds(predictions, ranges, units, self.domain, coverage)

    def updated(
        self, table: Table, y: Array, predictions: Array, n_threads: int, widths: Any = 1.0
    ) -> Self:
        """Return the margins after rows that the model predicted before it learned them."""
        y = y.reshape(predictions.shape)
        spreads = self._spreads(table, predictions, n_threads) * widths
        halves = y / 2 - predictions / 2
        with np.errstate(over="ignore"):
            scores = halves / spreads / np.where(halves < 0, *self.sides) * 2
        scores = scores.clip(-_LARGEST_SCORE, _LARGEST_SCORE)
        domain = self.domain & domain_of(y)
        is_zero = counted_zeros(y, domain)
        places = self._ranges(predictions)
        bands = []
        for k, (overall, *ranges) in enumerate(self.bands):
            known = ~np.isnan(y[:, k])
            for i in np.unique(places[known, k]):
                rows = known & (places[:, k] == i)
                ranges[i] = ranges[i].updated(
                    scores[rows, k], is_zero[rows, k], STREAM_SCORES_OF_A_KIND
                )
            overall = overall.updated(scores[known, k], is_zero[known, k], STREAM_SCORES)
            bands.append([overall, *ranges])
        blanks = self.blanks.updated(table, scores)
        return replace(self, bands=bands, blanks=blanks, domain=domain, unsigned=None)

    def to_arrays(self) -> dict[str, Array]:
        arrays = {"sides": self.sides, "domain": self.domain, "edges": self.edges}
        arrays |= self.spread.to_arrays() | self.blanks.to_arrays()
        if self.unsigned is not None:
            return arrays | self.unsigned.to_arrays()
        counts = [[(band.n_rows, band.zero_share) for band in bands] for bands in self.bands]
        tables = [band.scores for bands in self.bands for band in bands]
        return arrays | {"bands": np.array(counts, np.float64), **scores_to_arrays(tables)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema, n_outputs: int) -> Self:
        sides = take(arrays, "sides", "float64", (2, n_outputs))
        edges = take(arrays, "edges", "float64", (n_outputs, None))
        n_bands = edges.shape[1] + 2
        if not (np.isfinite(sides).all() and (sides > 0).all()):
            raise ValueError("a margin is negative or infinite")
        unsigned = None
        if "bands" in arrays:
            counts = take(arrays, "bands", "float64", (n_outputs, n_bands, 2)).reshape(-1, 2)
            if not ((counts >= 0) & (counts <= [2**53, 1])).all():
                raise ValueError("a band's count or share is out of range")
            pairs = zip(scores_from_arrays(arrays), counts.tolist(), strict=True)
            flat = [Band(scores, *band_counts) for scores, band_counts in pairs]
        else:
            unsigned = UnsignedScores.from_arrays(arrays, n_outputs, n_bands)
            flat = [Band(sizes.mirrored(), sizes.n_rows, 0.0) for sizes in unsigned.either_side]
        return cls(
            bands=[flat[k * n_bands : (k + 1) * n_bands] for k in range(n_outputs)],
            edges=edges,
            spread=Spread.from_arrays(arrays, schema, n_outputs),
            blanks=BlankErrors.from_arrays(arrays, schema, n_outputs),
            sides=sides,
            domain=take(arrays, "domain", "int32", (2, n_outputs)),
            unsigned=unsigned,
        )

    def _spreads(self, table: Table, predictions: Array, n_threads: int) -> Array:
        return self.spread.of(table, predictions, n_threads) * self.blanks.widths(table)

    def _ranges(self, predictions: Array) -> Array:
        return (self.edges < predictions[..., None]).sum(axis=-1)

    @cached_property
    def _by_range(self) -> tuple[list[Shape], Array]:
        """Return the shape and the chance of a zero in each range, for one output after another."""
        shapes = []
        zero_chances = []
        for k, (overall, *ranges) in enumerate(self.bands):
            for band in ranges:
                scores = (band if band.scores.n_rows >= _FEWEST_BAND_ROWS else overall).scores
                errors = scores.values * np.where(scores.values < 0, *self.sides[:, k])
                shapes.append(Shape.of(scores.ranks, errors))
                # As if it had one more row, of the usual kind: then neither outcome is ruled out.
                share = (band.n_rows * band.zero_share + overall.zero_share) / (band.n_rows + 1)
                zero_chances.append(share * self.domain[0, k])
        return shapes, np.array(zero_chances)


def counted_zeros(y: Array, domain: Array) -> Array:
    """Return which targets are zeros of a quantity that is never negative."""
    return (y == 0) & (domain[0] > 0)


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
