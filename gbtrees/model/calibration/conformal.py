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
from gbtrees.model.calibration.empirical import Calibrated
from gbtrees.model.calibration.margins import Margins, Widening
from gbtrees.model.calibration.scores import SetScores
from gbtrees.model.ensemble import Ensemble
from gbtrees.model.forecast import Forecast
from gbtrees.ops.arrays import Array
from gbtrees.tasks.task import Task

_PREFIXES = "calibration/", "calibration/future/"  # of each period's arrays
_FUTURE = 1


@dataclass(frozen=True, eq=False)
class Conformal:
    """The calibration of a regressor or a classifier."""

    periods: tuple[Any, ...]  # `Margins` or `SetScores`: for the past, and perhaps for the future
    widening: Widening | None  # of the future's margins

    def intervals(
        self,
        forecast: Forecast | None,
        table: Table,
        centres: Array,
        coverage: float,
        n_threads: int,
    ) -> Array:
        """Return the bounds around `centres`, as ``[n_rows, n_outputs, 2]``."""
        bounds = np.empty((*centres.shape, 2))
        for period, rows, part in self._by_period(forecast, table):
            margins = self.periods[period]
            widths = self._widths(forecast, period, part)
            bounds[rows] = margins.intervals(part, centres[rows], coverage, n_threads, widths)
        return bounds

    def distribution(
        self, forecast: Forecast | None, table: Table, centres: Array, n_threads: int
    ) -> Calibrated:
        """Return the distribution around `centres`, of which `intervals` gives two quantiles."""
        parts = []
        positions = []
        for period, rows, part in self._by_period(forecast, table):
            widths = self._widths(forecast, period, part)
            parts.append(self.periods[period].distribution(part, centres[rows], n_threads, widths))
            positions.append(rows)
        return parts[0] if len(parts) == 1 else Calibrated.joined(parts, positions)

    def sets(
        self,
        forecast: Forecast | None,
        table: Table,
        chances: Array,
        coverage: float,
        by_class: bool,
    ) -> Array:
        """Return whether each row's set holds each class."""
        sets = np.empty(chances.shape, bool)
        for period, rows, _ in self._by_period(forecast, table):
            sets[rows] = self.periods[period].sets(chances[rows], coverage, by_class)
        return sets

    def updated(
        self, forecast: Forecast | None, table: Table, y: Array, centres: Array, n_threads: int
    ) -> "Conformal":
        """Return the calibration after rows that the model predicted before it learned them."""
        periods = list(self.periods)
        widening = self.widening
        for period, rows, part in self._by_period(forecast, table):
            if isinstance(old := periods[period], SetScores):
                periods[period] = old.updated(centres[rows], y[rows])
                continue
            widths = self._widths(forecast, period, part)
            periods[period] = old.updated(part, y[rows], centres[rows], n_threads, widths)
            if period == _FUTURE and widening is not None and forecast is not None:
                times = part.column(forecast.column)
                last = times[np.isfinite(times)].max(initial=widening.last)
                widening = widening._replace(last=last)
        return Conformal(tuple(periods), widening)

    def to_arrays(self) -> dict[str, Array]:
        arrays = {} if self.widening is None else prefixed(_PREFIXES[1], self.widening.to_arrays())
        for prefix, period in zip(_PREFIXES, self.periods, strict=False):
            arrays |= prefixed(prefix, period.to_arrays())
        return arrays

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array], model: Ensemble, task: Task) -> "Conformal | None":
        """Return what `to_arrays` stored for `model`, after checking it, or None if nothing."""
        past, future = (arrays_under(arrays, prefix) for prefix in _PREFIXES)
        if not past:
            return None
        stored = [past, future] if future else [past]
        if task.classes is not None:
            return Conformal(
                tuple(SetScores.from_arrays(x, len(task.classes)) for x in stored), None
            )
        periods = tuple(Margins.from_arrays(x, model.schema, task.n_targets) for x in stored)
        return Conformal(periods, Widening.from_arrays(future) if len(stored) > _FUTURE else None)

    def _by_period(
        self, forecast: Forecast | None, table: Table
    ) -> Iterator[tuple[int, Any, Table]]:
        """Yield each period that some of the rows lie in, with their positions and their table."""
        if forecast is None or len(self.periods) <= _FUTURE:
            yield 0, slice(None), table
            return
        is_later = forecast.is_later(table)
        for period, is_within in enumerate((~is_later, is_later)):
            if len(rows := np.flatnonzero(is_within)):
                yield period, rows, table.take(rows)

    def _widths(self, forecast: Forecast | None, period: int, table: Table) -> Any:
        if period != _FUTURE or self.widening is None or forecast is None:
            return 1.0
        return self.widening.widths(forecast, table)


def finite_centres(raw: Array, task: Task) -> Array | None:
    """Return what intervals or sets are built around, unless there is none or some overflow."""
    if not len(raw):
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        centres = task.output.centres(raw)
    return centres if np.isfinite(centres).all() else None
