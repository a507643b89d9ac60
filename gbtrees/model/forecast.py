"""What a model of dated rows does after the last of them.

A *later* row gets a blend of two predictions. One is that of the model's ordinary trees. The other
is its series' `Level`, plus or times a *shape*: trees that learned what the level leaves, from the
calendar and the other columns, and that never saw the time itself.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from gbtrees.data.stored import arrays_under, prefixed, require_sound
from gbtrees.data.table import Table
from gbtrees.features.expressions import Expression, Expressions
from gbtrees.model.ensemble import Ensemble
from gbtrees.model.level import Level
from gbtrees.model.series import is_column
from gbtrees.model.stream import Evidence, Learning
from gbtrees.ops.arrays import Array


class LaterRows(NamedTuple):
    """The later rows of a table, and their forecast apart from the ordinary trees."""

    positions: Array
    raw: Array


class ForecastStream(NamedTuple):
    """Where a forecast stands in a stream of later rows."""

    frozen: Level | None  # as `fit` left it
    live: Level | None  # after every row so far
    evidence: Evidence  # on the ordinary trees, the frozen forecast, and the live one
    learning: Learning  # of the shape

    @property
    def live_share(self) -> float:
        """How far the served level and shape go from the frozen ones to the live ones."""
        _, of_frozen, of_live = self.evidence.weights.tolist()
        return float(of_live / (of_live + of_frozen or 1))

    def to_data(self) -> tuple[dict[str, Any], dict[str, Array]]:
        header, arrays = self.learning.to_data()
        header["frozen"], frozen = _level_to_data(self.frozen)
        header["live"], live = _level_to_data(self.live)
        arrays |= prefixed("frozen/", frozen) | prefixed("live/", live)
        return header, arrays | prefixed("evidence/", self.evidence._asdict())

    @classmethod
    def from_data(cls, header: Any, arrays: Mapping[str, Array], shape: Ensemble) -> Self:
        return cls(
            frozen=_level_from_data(header["frozen"], arrays_under(arrays, "frozen/"), shape),
            live=_level_from_data(header["live"], arrays_under(arrays, "live/"), shape),
            evidence=Evidence.from_arrays(arrays_under(arrays, "evidence/"), 3),
            learning=Learning.from_data(header, arrays, shape.trees.starts, len(shape.link.base)),
        )


@dataclass(frozen=True, eq=False)
class Forecast:
    """Its predictions are raw ones, ``[row, logit]``, without offsets."""

    column: int  # that orders the rows
    end: float  # its last value in `fit`
    ordinary_weight: float
    shape: Ensemble
    level: Level | None  # None if the loss cannot have one
    stream: ForecastStream | None = None  # once `partial_fit` has trained it on later rows

    @property
    def scales(self) -> bool:
        """Whether the target is never negative, so that the level is a factor."""
        return self.level is not None and self.level.is_factor

    def is_later(self, table: Table) -> Array:
        """Return the mask of the later rows. One with no time is not among them."""
        return np.asarray(table.column(self.column) > self.end)

    def predict_later(self, table: Table, n_threads: int = 1) -> LaterRows | None:
        """Return the forecast of the later rows, if there are any."""
        positions = np.flatnonzero(self.is_later(table))
        if not len(positions):
            return None
        later = table if len(positions) == table.n_rows else table.take(positions)
        return LaterRows(positions, self.with_level(self.shape.raw(later, None, n_threads), later))

    def with_level(self, shapes: Array, table: Table) -> Array:
        """Return the `shapes` of a table's rows, at their levels."""
        if self.level is None:
            return shapes
        levels = self.level.at(table)
        return shapes * levels if self.level.is_factor else shapes + levels

    def blend(self, ordinary: Array, later: LaterRows | None) -> Array:
        """Return the `ordinary` predictions of a table, changed in place for its `later` rows."""
        if later is not None:
            weight = self.ordinary_weight
            blended = ordinary[later.positions] * weight + later.raw * (1 - weight)
            ordinary[later.positions] = blended.clip(0) if self.scales else blended
        return ordinary

    def express(self, ops: Expressions, ordinary: Expression) -> Expression:
        """Return `blend` for an exporter."""
        link = self.shape.link
        raw = ops.logits(self.shape).rescale(link.scale, link.shift)
        if self.level is not None:
            levels = self.level.express(ops)
            raw = raw * levels if self.level.is_factor else raw + levels
        blended = ordinary * self.ordinary_weight + raw * (1 - self.ordinary_weight)
        blended = blended.maximum(0) if self.scales else blended
        return ordinary.put(ops.columns([self.column]) > self.end, blended)

    def to_data(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return JSON data and arrays. The shape has the model's own schema, which is left out."""
        shape, shape_arrays = self.shape.to_data()
        del shape["schema"]
        level, level_arrays = _level_to_data(self.level)
        header = vars(self) | {"shape": shape, "level": level}
        arrays = prefixed("shape/", shape_arrays) | prefixed("level/", level_arrays)
        if self.stream is not None:
            header["stream"], stream_arrays = self.stream.to_data()
            arrays |= prefixed("stream/", stream_arrays)
        return header, arrays

    @classmethod
    def from_data(cls, header: Any, arrays: Mapping[str, Array], ordinary: Ensemble) -> Self:
        """Undo `to_data`. Raise ValueError unless the data is sound."""
        shape = Ensemble.from_data(header["shape"], arrays_under(arrays, "shape/"), ordinary.schema)
        stream = header["stream"]
        if stream is not None:
            stream = ForecastStream.from_data(stream, arrays_under(arrays, "stream/"), shape)
        forecast = cls(
            column=header["column"],
            end=float(header["end"]),
            ordinary_weight=float(header["ordinary_weight"]),
            shape=shape,
            level=_level_from_data(header["level"], arrays_under(arrays, "level/"), shape),
            stream=stream,
        )
        has_time = is_column(forecast.column, ordinary.schema) and np.isfinite(forecast.end)
        require_sound(has_time, "its forecast has no sound time column")
        fits = len(shape.link.base) == len(ordinary.link.base)
        require_sound(
            fits and 0 <= forecast.ordinary_weight <= 1, "its forecast does not fit its target"
        )
        return forecast


def _level_to_data(level: Level | None) -> tuple[dict[str, Any] | None, dict[str, Array]]:
    return (None, {}) if level is None else level.to_data()


def _level_from_data(header: Any, arrays: Mapping[str, Array], shape: Ensemble) -> Level | None:
    if header is None:
        return None
    level = Level.from_data(header, arrays, shape.schema)
    fits = len(level.units) in (1, len(shape.link.base))
    require_sound(fits, "the level of its forecast does not fit its target")
    return level
