"""Prediction intervals and sets, for the past and for the future.

A model with a forecast has two calibrations. Rows past its training period get the one that comes
from forward validation.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gbtrees.data.stored import arrays_under, prefixed
from gbtrees.data.table import Table
from gbtrees.model.calibration.margins import Margins, Widening
from gbtrees.model.calibration.scores import SetScores
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array

_PREFIXES = "calibration/", "calibration/future/"  # of each period's arrays
_FUTURE = 1


@dataclass(frozen=True, eq=False)
class Conformal:
    """The calibration of a regressor or a classifier."""

    periods: tuple[Any, ...]  # `Margins` or `SetScores`: for the past, and perhaps for the future
    widening: Widening | None  # of the future's margins

    def intervals(
        self, model: Model, table: Table, centres: Array, coverage: float, n_threads: int
    ) -> Array:
        """Return the bounds around `centres`, as ``[n_rows, n_outputs, 2]``."""
        bounds = np.empty((*centres.shape, 2))
        for period, rows, own in self._by_period(model, table):
            widths = self._widths(model, period, own)
            bounds[rows] = self.periods[period].intervals(
                own, centres[rows], coverage, n_threads, widths
            )
        return bounds.clip(0, 1) if model.task.output.is_probability else bounds

    def sets(
        self, model: Model, table: Table, probabilities: Array, coverage: float, by_class: bool
    ) -> Array:
        """Return whether each row's set holds each class."""
        sets = np.empty(probabilities.shape, bool)
        for period, rows, _ in self._by_period(model, table):
            sets[rows] = self.periods[period].sets(probabilities[rows], coverage, by_class)
        return sets

    def updated(
        self, model: Model, table: Table, y: Array, predictions: Array, n_threads: int
    ) -> "Conformal":
        """Return the calibration after rows that `model` predicted before it learned them."""
        periods, widening = list(self.periods), self.widening
        for period, rows, own in self._by_period(model, table):
            if isinstance(old := periods[period], SetScores):
                periods[period] = old.updated(predictions[rows], y[rows])
                continue
            widths = self._widths(model, period, own)
            periods[period] = old.updated(own, y[rows], predictions[rows], n_threads, widths)
            if period == _FUTURE and widening is not None and model.forecast is not None:
                times = own.column(model.forecast.column)
                widening = widening._replace(
                    last=times[np.isfinite(times)].max(initial=widening.last)
                )
        return Conformal(tuple(periods), widening)

    def to_arrays(self) -> dict[str, Array]:
        arrays: dict[str, Array] = {}
        for prefix, period in zip(_PREFIXES, self.periods, strict=False):
            arrays |= prefixed(prefix, period.to_arrays())
        return arrays | prefixed(
            _PREFIXES[_FUTURE], self.widening.to_arrays() if self.widening else {}
        )

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array], model: Model) -> "Conformal | None":
        """Return what `to_arrays` stored for `model`, after checking it, or None if nothing."""
        past, future = (arrays_under(arrays, prefix) for prefix in _PREFIXES)
        stored, task = [past, future] if future and model.forecast else [past], model.task
        if not past:
            return None
        if task.classes is not None:
            return Conformal(
                tuple(SetScores.from_arrays(one, len(task.classes)) for one in stored), None
            )
        periods = tuple(Margins.from_arrays(one, model.schema, task.n_targets) for one in stored)
        return Conformal(periods, Widening.from_arrays(future) if len(stored) > _FUTURE else None)

    def _by_period(self, model: Model, table: Table) -> Iterator[tuple[int, Any, Table]]:
        """Yield each period that some of the rows lie in, with their positions and their table."""
        if model.forecast is None or len(self.periods) <= _FUTURE:
            yield 0, slice(None), table
            return
        is_later = model.forecast.horizons(table) > 0
        for period, is_own in enumerate((~is_later, is_later)):
            if len(rows := np.flatnonzero(is_own)):
                yield period, rows, table.take(rows)

    def _widths(self, model: Model, period: int, table: Table) -> Any:
        if period != _FUTURE or self.widening is None or model.forecast is None:
            return 1.0
        horizons = table.column(model.forecast.column) - self.widening.last
        return self.widening.widths(horizons, model.forecast.drift)


def conformal_of(model: Model) -> Conformal:
    """Return the model's calibration, or say why it has none."""
    if isinstance(model.calibration, Conformal):
        return model.calibration
    raise ValueError(
        "Intervals and sets are calibrated on rows that fit held out, and this model has no "
        'calibration. Nothing is held out under preset="plain", with early_stopping=False, or '
        "below 10 rows, and an imported model has none. Fit with early_stopping=True, or pass "
        "X_val and y_val."
    )
