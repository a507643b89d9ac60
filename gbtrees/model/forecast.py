"""What a model of dated rows does after the last of them.

Such a model has two sets of trees, each beneath a *gate*: a first split on whether the row is later
than the training rows. Trees for the past were validated on random rows, and may follow every
passing event. Trees for the future were validated on later rows, and a trend may be added to them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gbtrees.data.stored import require_sound
from gbtrees.data.table import Table
from gbtrees.features.feature_set import FeatureSet
from gbtrees.features.kinds.columns import Values
from gbtrees.model.terms.trend import is_column
from gbtrees.ops.arrays import Array


@dataclass(frozen=True, eq=False)
class Forecast:
    """Which of a model's trees and features are for the future, and how they were chosen."""

    column: int  # that orders the rows
    end: float  # its last value in training
    first_member: int  # this bag member and those after it are for the future
    features: range  # those that were added for it, starting with the gate
    choices: Mapping[str, Any]  # what forward validation chose, as `forecast_` shows it
    drift: float  # how far the level may move unforeseen in a unit of time, in typical errors
    is_updated: bool = False  # whether `partial_fit` has trained it on later rows

    def horizons(self, table: Table) -> Array:
        """Return how far past the end each row is: 0 if it is not, or if it has no time."""
        return np.fmax(table.column(self.column) - self.end, 0)

    def to_data(self) -> dict[str, Any]:
        return vars(self) | {"features": [self.features.start, self.features.stop]}

    @classmethod
    def from_data(cls, data: Any, features: FeatureSet) -> Self:
        """Undo `to_data`. Raise ValueError unless the data is sound."""
        forecast = cls(
            column=data["column"],
            end=float(data["end"]),
            first_member=data["first_member"],
            features=range(*data["features"]),
            choices=dict(data["choices"]),
            drift=float(data["drift"]),
            is_updated=bool(data["is_updated"]),
        )
        is_sound = is_column(forecast.column, features.schema) and np.isfinite(forecast.end)
        is_sound = is_sound and type(forecast.first_member) is int and forecast.first_member > 0
        require_sound(is_sound, "its forecast has no sound time column")
        require_sound(0 <= forecast.drift < np.inf, "its forecast's drift is negative or infinite")
        added = forecast.features
        is_sound = 0 <= added.start < added.stop <= features.n_direct and added.step == 1
        is_sound = is_sound and isinstance(features.locate(added.start)[0], Values)
        require_sound(
            is_sound and features.sources[added.start] == (forecast.column,), "it has no gate"
        )
        return forecast
