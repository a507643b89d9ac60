"""The trend of a forecast in a file of format version 2. New fits have a `Level` instead."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.stored import require_sound
from gbtrees.data.table import Table
from gbtrees.features.expressions import Expression, Expressions
from gbtrees.model.series import Series, is_column
from gbtrees.model.terms.term import Term
from gbtrees.ops.arrays import Array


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
        places = self.series.places(table)
        with np.errstate(over="ignore", divide="ignore"):
            durations = 1 / (1 / horizons + 1 / self.reach)
        logits = self.levels[places] + self.slopes[places] * durations[:, None]
        return np.where(horizons[:, None] > 0, logits, 0)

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
            **self.series.to_data(),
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
