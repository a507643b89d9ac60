"""Where each series of a dated table stands at its end, and where it is heading.

A *state* is a level, followed by some *pending changes*, each with a timescale. At a *horizon*
``h`` past the last time, ``1 - exp(-h / timescale)`` of a change has come about. So one change is a
passing shock that wears off, and another a slope that fades. A series' state is the sum of a
common one and its own. A *channel* is a target or a logit; several quantiles share one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.stored import require_sound, take
from gbtrees.data.table import Table
from gbtrees.features.expressions import Expression, Expressions
from gbtrees.model.series import Series, is_column
from gbtrees.ops.arrays import Array

LARGEST_LOG_FACTOR = 100.0


class Filters(NamedTuple):
    """What `gbtrees.ops.kalman` goes on from in a stream, by ``[common or own, channel]``."""

    noise: Array  # the variance of an observation whose rows have a total weight of 1
    process: Array  # [..., state, state]: the covariance of one step's shocks
    covariance: Array  # [..., state, state]: of a typical series' error in its state
    newcomer: Array  # the variance of the level of a series that has had no rows


class Effects(NamedTuple):
    """A curve for each of some numeric columns, in the units of a level.

    It is straight between its knots, which reach well past the training rows. Trees are flat there,
    and the lag of a growing series soon gets there. A blank counts as its series' usual value.
    """

    columns: Array
    knots: Array  # [column, knot], ascending
    heights: Array  # [column, knot, channel]
    usual: Array  # [column, series + 1]

    def at(self, table: Table, places: Array) -> Array:
        """Return their sum, ``[row, channel]``, given each row's series."""
        values = np.empty((len(self.columns), table.n_rows))
        for row, column in zip(values, self.columns, strict=True):
            row[:] = table.column(column)
        return self.of_values(np.where(np.isnan(values), self.usual[:, places], values))

    def of_values(self, values: Array) -> Array:
        """Return their sum at ``values[column, row]``, of which none is blank."""
        total = np.zeros((values.shape[1], self.heights.shape[2]))
        for column, knots, heights in zip(values, self.knots, self.heights, strict=True):
            for k in range(total.shape[1]):
                total[:, k] += np.interp(column, knots, heights[:, k])
        return total

    def express(self, ops: Expressions, places: Expression, total: Expression) -> Expression:
        """Return `at` for an exporter, added to a `total`."""
        for column, knots, heights, usual in zip(*self, strict=True):
            values = ops.columns([column])
            values = values.put(values.is_nan(), places.pick_rows(usual[:, None]))
            shares = ((values - knots[:-1]) / np.diff(knots)).maximum(0).minimum(1)
            total += shares.matmul(np.diff(heights, axis=0)) + heights[0]
        return total

    def first(self, n_columns: int) -> "Effects":
        return Effects._make(array[:n_columns] for array in self)

    def of_series(self, places: Array) -> "Effects":
        """Return these for a new list of series, each like one of the present `places`."""
        return self._replace(usual=self.usual[:, places])


@dataclass(frozen=True, eq=False)
class Level:
    """It is added to a raw prediction, or if it `is_factor`, it is the logarithm of a factor."""

    time_column: int
    last: float  # the time that the states are of
    step: float  # of the grid that they were filtered on
    series: Series
    timescales: Array
    common: Array  # [channel, state]
    own: Array  # [series + 1, channel, state]; the last is for any other series
    units: Array  # [channel]: the raw prediction for each unit of a level that is added
    is_factor: bool
    filters: Filters
    effects: Effects

    def at(self, table: Table) -> Array:
        """Return what is added to each row, or its factor, as ``[row, channel]``."""
        places = self.series.places(table)
        states = self.states[places]
        horizons = np.fmax(table.column(self.time_column) - self.last, 0)
        # Change by change, so that a row's sum does not depend on its batch.
        change = np.zeros(states.shape[:2])
        for i, timescale in enumerate(self.timescales, start=1):
            change += states[:, :, i] * (1 - np.exp(-horizons / timescale))[:, None]
        levels = states[:, :, 0] + self.effects.at(table, places)
        if not self.is_factor:
            return np.asarray((levels + change) * self.units)
        levels = levels.clip(max=LARGEST_LOG_FACTOR)
        # A rise goes on in a straight line, since compound growth would soon be absurd.
        return np.asarray(np.exp(levels + change.clip(max=0)) * (1 + change.clip(0)))

    def express(self, ops: Expressions) -> Expression:
        """Return `at` for an exporter."""
        horizons = ops.columns([self.time_column]) - self.last
        horizons = horizons.put(~(horizons > 0), 0)
        places = self.series.express(ops, zeros=(horizons < 0).astype(np.int64))
        changes = [
            places.pick_rows(self.states[:, :, i]) * (-(horizons / -timescale).exp() + 1)
            for i, timescale in enumerate(self.timescales, start=1)
        ]
        change = sum(changes[1:], changes[0])
        levels = self.effects.express(ops, places, total=places.pick_rows(self.states[:, :, 0]))
        if not self.is_factor:
            return (levels + change) * self.units
        levels = levels.minimum(LARGEST_LOG_FACTOR)
        return (levels + change.minimum(0)).exp() * (change.maximum(0) + 1)

    def without_series(self) -> Self:
        """Return the common level alone."""
        effects = self.effects.of_series(np.array([-1]))
        return replace(self, series=Series(), own=np.zeros_like(self.own[:1]), effects=effects)

    def states_at(self, time: float) -> Array:
        """Return the `states` that go on as these would from a later time."""
        shares = 1 - np.exp(-max(time - self.last, 0) / self.timescales)
        change = (self.states[..., 1:] * shares).sum(axis=2, keepdims=True)
        pending = self.states[..., 1:] * (1 - shares)
        if self.is_factor:
            pending /= 1 + change.clip(0)
            change = change.clip(-LARGEST_LOG_FACTOR, 0) + np.log1p(change.clip(0))
        return np.concatenate([self.states[..., :1] + change, pending], axis=2)

    def slopes(self) -> Array:
        """Return how fast the series will move, on average, by channel and unit of time.

        The span is long enough for a passing shock to count little.
        """
        states = self.states[: max(len(self.series), 1)]
        span = self.timescales.max() / 16
        slopes = (states[..., 1:] * -np.expm1(-span / self.timescales)).sum(axis=2) / span
        if self.is_factor:
            slopes *= np.exp(states[..., 0])
        return np.asarray(slopes.mean(axis=0) * self.units)

    def to_data(self) -> tuple[dict[str, Any], dict[str, Array]]:
        header = {name: vars(self)[name] for name in ("time_column", "last", "step", "is_factor")}
        arrays = {name: vars(self)[name] for name in ("timescales", "common", "own", "units")}
        return (
            header | self.series.to_data(),
            arrays | self.filters._asdict() | self.effects._asdict(),
        )

    @classmethod
    def from_data(cls, header: Any, arrays: Mapping[str, Array], schema: Schema) -> Self:
        """Undo `to_data`. Raise ValueError unless the data is sound."""
        series = Series.from_data(header, schema)
        n_channels, n_states = take(arrays, "common", "float64", (None, None)).shape
        columns = take(arrays, "columns", "int64", (None,))
        n_knots = take(arrays, "knots", "float64", (None, None)).shape[1]
        shapes = {
            "timescales": (n_states - 1,),
            "common": (n_channels, n_states),
            "own": (len(series) + 1, n_channels, n_states),
            "units": (n_channels,),
            "noise": (2, n_channels),
            "process": (2, n_channels, n_states, n_states),
            "covariance": (2, n_channels, n_states, n_states),
            "newcomer": (2, n_channels),
            "knots": (len(columns), n_knots),
            "heights": (len(columns), n_knots, n_channels),
            "usual": (len(columns), len(series) + 1),
        }
        checked = {name: take(arrays, name, "float64", shape) for name, shape in shapes.items()}
        filters = Filters(**{name: checked.pop(name) for name in Filters._fields})
        effects = Effects(columns, *(checked.pop(name) for name in Effects._fields[1:]))
        level = cls(
            time_column=header["time_column"],
            last=float(header["last"]),
            step=float(header["step"]),
            series=series,
            is_factor=bool(header["is_factor"]),
            filters=filters,
            effects=effects,
            **checked,
        )
        positive = np.r_[level.step, level.timescales, level.units, filters.noise.ravel()]
        largest = LARGEST_LOG_FACTOR * 2 if level.is_factor else 1e30
        is_sound = (
            all(is_column(j, schema) for j in (level.time_column, *columns.tolist()))
            and n_knots > 1
            and (abs(effects.knots) < 1e305).all()
            and (np.diff(effects.knots) >= 0).all()
            and (abs(effects.heights) < 1e30).all()
            and n_states > 1
            and np.isfinite(np.r_[level.last, positive]).all()
            and (positive > 0).all()
            and all((abs(array) < 1e100).all() for array in filters)
            and (abs(level.common[:, 0]) + abs(level.own[:, :, 0]) <= largest).all()
            and (abs(level.common) + abs(level.own) < 1e30).all()
        )
        require_sound(is_sound, "the level of its forecast is out of range")
        return level

    @cached_property
    def states(self) -> Array:
        """``[series + 1, channel, state]``."""
        return np.asarray(self.common + self.own)
