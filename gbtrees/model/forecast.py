"""What a model of dated rows does after the last of them.

Such a model has two sets of trees, each beneath a *gate*: a first split on whether the row is later
than the training rows. Trees for the past were validated on random rows, and may follow every
passing event. Trees for the future were validated on later rows. A *trend* is added to those, since
trees cannot leave the range that they saw.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from gbtrees.data.schema import Column, Schema
from gbtrees.data.table import Table
from gbtrees.ops.arrays import Array

Level = str | float  # of a category, or of a column of whole numbers


@dataclass(frozen=True, eq=False)
class Trend:
    """A level and a slope for each *series*: each combination of the values of some columns.

    The last of each is for all the series that are not listed. Both are in logits. At a *horizon*
    ``h`` past the end, the slope has acted for ``h / (1 + h / reach)``, so it fades.
    """

    columns: tuple[int, ...]
    series: tuple[tuple[Level, ...], ...]
    levels: Array  # float64 [n_series + 1, n_logits]
    slopes: Array  # the same shape, for each unit of time
    reach: float

    def logits(self, table: Table, horizons: Array) -> Array:
        places = self.places(table)
        with np.errstate(over="ignore", divide="ignore"):
            durations = 1 / (1 / horizons + 1 / self.reach)
        return self.levels[places] + self.slopes[places] * durations[:, None]

    def places(self, table: Table) -> Array:
        """Return each row's series."""
        keys = np.zeros(table.n_rows, np.int64)
        for j, values in zip(self.columns, self.values(table.schema), strict=True):
            own, order = table.column(j), values.argsort()
            digits = order[values[order].searchsorted(own).clip(max=len(values) - 1)]
            keys = keys * (len(values) + 1) + np.where(values[digits] == own, digits, len(values))
        order = self.keys.argsort()
        places = np.append(order, len(order))[self.keys[order].searchsorted(keys)]
        return np.where(np.append(self.keys, -1)[places] == keys, places, len(order))

    def values(self, schema: Schema) -> list[Array]:
        """Return, for each column, the floats that a table has for its levels."""
        pairs = zip(self.columns, self._distinct, strict=True)
        return [_floats(schema.columns[j], levels) for j, levels in pairs]

    @cached_property
    def keys(self) -> Array:
        """Each series' places among the levels of its columns, as the digits of one number."""
        keys = np.zeros(len(self.series), np.int64)
        for i, levels in enumerate(self._distinct):
            digits = {level: digit for digit, level in enumerate(levels)}
            keys = keys * (len(levels) + 1) + np.array(
                [digits[one[i]] for one in self.series], np.int64
            )
        return keys

    @cached_property
    def _distinct(self) -> list[list[Level]]:
        return [sorted({one[i] for one in self.series}) for i in range(len(self.columns))]


def _floats(column: Column, levels: list[Any]) -> Array:
    codes = map(column.level_codes.__getitem__, levels) if column.kind == "category" else levels
    return np.fromiter(codes, np.float64)


@dataclass(frozen=True, eq=False)
class Forecast:
    column: int  # that orders the rows
    end: float  # its last value in training
    first_member: int  # this bag member and those after it are for the future
    features: range  # those that were added for it, starting with the gate
    trend: Trend | None
    choices: Mapping[str, Any]  # what forward validation chose, as `forecast_` shows it
    drift: float  # how far the level may move unforeseen in a unit of time, in typical errors
    is_updated: bool = False  # whether `partial_fit` has trained it on later rows

    def horizons(self, table: Table) -> Array:
        """Return how far past the end each row is: 0 if it is not, or if it has no time."""
        return np.fmax(table.column(self.column) - self.end, 0)

    def trend_logits(self, table: Table) -> Array | float:
        if self.trend is None or not (horizons := self.horizons(table)).any():
            return 0.0
        return np.where(horizons[:, None] > 0, self.trend.logits(table, horizons), 0)

    def to_dict(self) -> dict[str, Any]:
        data = vars(self) | {"features": [self.features.start, self.features.stop]}
        if (trend := self.trend) is not None:
            own = {"columns": trend.columns, "series": trend.series, "reach": trend.reach}
            data["trend"] = own | {"levels": trend.levels.tolist(), "slopes": trend.slopes.tolist()}
        return data

    @classmethod
    def from_dict(cls, data: Any, schema: Schema, n_logits: int) -> Self:
        """Rebuild a forecast from `to_dict`'s data, or raise an error if it is not sound."""
        column, end, first = data["column"], float(data["end"]), data["first_member"]
        if not (
            _is_column(column, schema) and np.isfinite(end) and type(first) is int and first > 0
        ):
            raise ValueError("its forecast has no sound time column")
        if not 0 <= (drift := float(data["drift"])) < np.inf:
            raise ValueError("its forecast's drift is negative or infinite")
        trend = data["trend"] and _read_trend(data["trend"], schema, n_logits)
        return cls(
            column,
            end,
            first,
            range(*data["features"]),
            trend or None,
            dict(data["choices"]),
            drift,
            bool(data["is_updated"]),
        )


def _is_column(j: Any, schema: Schema) -> bool:
    return type(j) is int and 0 <= j < len(schema.columns)


def _read_trend(data: Any, schema: Schema, n_logits: int) -> Trend:
    levels, slopes = (np.array(data[name], np.float64) for name in ("levels", "slopes"))
    series = tuple(map(tuple, data["series"]))
    trend = Trend(tuple(data["columns"]), series, levels, slopes, float(data["reach"]))
    is_sound = (
        levels.shape == slopes.shape == (len(series) + 1, n_logits)
        and 0 < trend.reach < np.inf
        and float(abs(levels).max()) + float(abs(slopes).max()) * trend.reach < 1e30
        and all(_is_column(j, schema) for j in trend.columns)
        and all(len(one) == len(trend.columns) for one in series)
        and bool(series) == bool(trend.columns)
        and all(np.isfinite(values).all() for values in trend.values(schema))
    )
    if not is_sound:
        raise ValueError("its trend does not fit its columns or its target")
    return trend
