"""The trend of a forecast, which goes on where trees cannot leave the range that they saw."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.stored import require_sound
from gbtrees.data.table import Table
from gbtrees.features.expressions import Expression, Expressions
from gbtrees.model.terms.term import Term
from gbtrees.ops.arrays import Array

Level = str | float  # of a category, or of a column of whole numbers


@dataclass(frozen=True, eq=False)
class Series:
    """The series of a panel: some combinations of the values of a few columns.

    They are numbered in order. Every combination that is not listed has the number after the last.
    """

    columns: tuple[int, ...] = ()
    levels: tuple[tuple[Level, ...], ...] = ()  # of each series

    def __len__(self) -> int:
        return len(self.levels)

    def places(self, table: Table) -> Array:
        """Return each row's series."""
        keys = np.zeros(table.n_rows, np.int64)
        for column, known in zip(self.columns, self._floats(table.schema), strict=True):
            keys = keys * (len(known) + 1) + _find(table.column(column), known)
        return _find(keys, self._keys) if self.columns else keys

    def express(self, ops: Expressions, zeros: Expression) -> Expression:
        """Return `places` for an exporter. `zeros` is an integer for each row."""
        keys = zeros
        for column, known in zip(self.columns, self._floats(ops.schema), strict=True):
            digits = ops.columns([column]).look_up(known, np.arange(len(known)), len(known))
            keys = keys * (len(known) + 1) + digits
        return keys.look_up(self._keys, np.arange(len(self)), len(self)) if self.columns else keys

    @classmethod
    def from_data(cls, data: Any, schema: Schema) -> Self:
        series = cls(tuple(data["columns"]), tuple(map(tuple, data["series"])))
        is_sound = (
            all(is_column(column, schema) for column in series.columns)
            and all(len(levels) == len(series.columns) for levels in series.levels)
            and bool(series.levels) == bool(series.columns)
            and all(np.isfinite(floats).all() for floats in series._floats(schema))
        )
        require_sound(is_sound, "its trend does not fit its columns")
        return series

    def _floats(self, schema: Schema) -> list[Array]:
        """Return, for each column, the floats that a table has for its distinct levels."""
        floats = []
        for column, levels in zip(self.columns, self._distinct, strict=True):
            if schema.columns[column].kind == "category":
                levels = [schema.columns[column].level_codes[level] for level in levels]
            floats.append(np.array(levels, np.float64))
        return floats

    @cached_property
    def _distinct(self) -> list[list[Any]]:
        return [sorted(set(levels)) for levels in zip(*self.levels, strict=True)]

    @cached_property
    def _keys(self) -> Array:
        """Each series' places among the levels of its columns, as the digits of one number."""
        keys = np.zeros(len(self), np.int64)
        for levels, distinct in zip(zip(*self.levels, strict=True), self._distinct, strict=True):
            digits = {level: digit for digit, level in enumerate(distinct)}
            keys = keys * (len(distinct) + 1) + np.array([digits[level] for level in levels])
        return keys


@dataclass(frozen=True, eq=False)
class Trend(Term):
    """A level and a slope for each series, in logits, for the rows whose time is past `end`.

    At a *horizon* ``h`` past the end, the slope has acted for ``h / (1 + h / reach)``, so it fades.
    """

    kind = "trend"

    time_column: int
    end: float
    series: Series
    levels: Array  # float64 [n_series + 1, n_logits]
    slopes: Array  # the same shape, for each unit of time
    reach: float

    def logits(self, table: Table) -> Array:
        horizons = np.fmax(table.column(self.time_column) - self.end, 0)
        if not horizons.any():
            return np.zeros((table.n_rows, self.levels.shape[1]))
        return np.where(horizons[:, None] > 0, self.at(table, horizons), 0)

    def at(self, table: Table, horizons: Array) -> Array:
        """Return the logits of some rows at the given horizons."""
        places = self.series.places(table)
        with np.errstate(over="ignore", divide="ignore"):
            durations = 1 / (1 / horizons + 1 / self.reach)
        return self.levels[places] + self.slopes[places] * durations[:, None]

    def express(self, ops: Expressions) -> Expression:
        horizons = ops.columns([self.time_column]) - self.end
        places = self.series.express(ops, zeros=horizons.equals(np.nan).astype(np.int64))
        durations = self.reach / (self.reach / horizons + 1)
        logits = places.pick_rows(self.levels) + places.pick_rows(self.slopes) * durations
        return logits.put(~(horizons > 0), 0)

    def attribute(self, table: Table) -> dict[int, Array]:
        """The overall trend goes to the time, and how a series differs from it to its columns."""
        overall = replace(self, series=Series(), levels=self.levels[-1:], slopes=self.slopes[-1:])
        shared = overall.logits(table)
        each = (self.logits(table) - shared) / max(len(self.series.columns), 1)
        return dict.fromkeys(self.series.columns, each) | {self.time_column: shared}

    def to_data(self) -> dict[str, Any]:
        return {
            "time_column": self.time_column,
            "end": self.end,
            "columns": self.series.columns,
            "series": self.series.levels,
            "levels": self.levels.tolist(),
            "slopes": self.slopes.tolist(),
            "reach": self.reach,
        }

    @classmethod
    def from_data(cls, data: Any, schema: Schema, n_logits: int) -> Self:
        trend = cls(
            time_column=data["time_column"],
            end=float(data["end"]),
            series=Series.from_data(data, schema),
            levels=np.array(data["levels"], np.float64),
            slopes=np.array(data["slopes"], np.float64),
            reach=float(data["reach"]),
        )
        is_sound = (
            is_column(trend.time_column, schema)
            and np.isfinite(trend.end)
            and trend.levels.shape == trend.slopes.shape == (len(trend.series) + 1, n_logits)
            and 0 < trend.reach < np.inf
            and float(abs(trend.levels).max()) + float(abs(trend.slopes).max()) * trend.reach < 1e30
        )
        require_sound(is_sound, "its trend does not fit its columns or its target")
        return trend


def is_column(position: Any, schema: Schema) -> bool:
    """Return whether a value from a file is the position of a column."""
    return type(position) is int and 0 <= position < len(schema.columns)


def _find(values: Array, known: Array) -> Array:
    """Return each value's place among the `known` ones, or their number if it is not there."""
    order = known.argsort()
    places = order[known[order].searchsorted(values).clip(max=len(known) - 1)]
    return np.where(known[places] == values, places, len(known))
