"""The SHAP values of a model with a forecast.

A later row's prediction is linear in the ordinary trees and in the shape, so their values add up
with that row's factors. What is left is the level's: the common part goes to the time, how a
series differs from it to the series' columns, and each of its curves to that column.
"""

from dataclasses import replace

import numpy as np

from gbtrees.data.table import Table
from gbtrees.explain.shap.explainer import Conversion, Explainer, Threads
from gbtrees.model.forecast import Forecast
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.threads import chunks_of

_CHUNK_ROWS = 4096


class ForecastExplainer(Explainer):
    """Earlier rows get the values of the ordinary trees alone."""

    def __init__(self, model: Model, forecast: Forecast) -> None:
        super().__init__(model)
        self._model = replace(model)  # a copy, or the model could never leave a weak dictionary
        self._forecast = forecast
        self._shape = Explainer(forecast.shape)

    def values(self, table: Table, places: Array, out: Array, threads: Threads) -> None:
        super().values(table, places, out, threads)
        if len(rows := np.flatnonzero(self._forecast.is_later(table))):
            later = table.take(rows)
            of_shape = np.zeros_like(out[rows])
            self._shape.values(later, places, of_shape, threads)
            out[rows] = self._blend(later, out[rows], of_shape)
            for j, effects in self._level_effects(later, out[rows].sum(axis=1)).items():
                out[rows, places[j]] += effects

    def interactions(self, table: Table, places: Array, out: Array, threads: Threads) -> None:
        super().interactions(table, places, out, threads)
        if len(rows := np.flatnonzero(self._forecast.is_later(table))):
            later = table.take(rows)
            of_shape = np.zeros_like(out[rows])
            self._shape.interactions(later, places, of_shape, threads)
            out[rows] = self._blend(later, out[rows], of_shape)
            for j, effects in self._level_effects(later, out[rows].sum(axis=(1, 2))).items():
                out[rows, places[j], places[j]] += effects

    def against(
        self,
        table: Table,
        background: Table,
        places: Array,
        out: Array,
        threads: Threads,
        convert: Conversion,
    ) -> None:
        forecast = self._forecast
        if not (forecast.is_later(table).any() or forecast.is_later(background).any()):
            super().against(table, background, places, out, threads, convert)
            return
        raw = self._model.raw(table)
        reference_raw = self._model.raw(background)
        reference_shapes = forecast.shape.raw(background)
        for i in range(background.n_rows):
            reference = background.take(np.array([i]))
            ordinary = np.zeros_like(out)
            of_shape = np.zeros_like(out)
            super().against(table, reference, places, ordinary, threads, _unchanged)
            self._shape.against(table, reference, places, of_shape, threads, _unchanged)
            contrast = self._blend(table, ordinary, of_shape)
            parts = self._level_parts(table, reference_shapes[i])
            for j, effects in self._level_parts(reference, reference_shapes[i]).items():
                parts[j] = parts[j] - effects
            rest = raw - reference_raw[i] - contrast.sum(axis=1)
            for j, effects in self._with_time(parts, rest).items():
                contrast[:, places[j]] += effects
            out += convert(contrast, slice(None), i) / background.n_rows

    def mean_sizes(self, table: Table, threads: Threads) -> Array:
        if not self._forecast.is_later(table).any():
            return super().mean_sizes(table, threads)
        places = np.arange(len(table.schema.columns))
        sizes = np.zeros(len(places))
        for rows in chunks_of(table.n_rows, _CHUNK_ROWS):
            values = np.zeros((rows.stop - rows.start, len(places), len(self.base_values)))
            self.values(table.take(np.arange(rows.start, rows.stop)), places, values, threads)
            sizes += abs(values).mean(axis=2).sum(axis=0)
        return sizes / table.n_rows

    def _blend(self, table: Table, ordinary: Array, of_shape: Array) -> Array:
        """Both have an axis of rows, one or two of columns, and one of logits."""
        forecast = self._forecast
        shape_weights = (1 - forecast.ordinary_weight) * forecast.is_later(table)[:, None]
        factors = shape_weights
        if forecast.level is not None and forecast.scales:
            factors = factors * forecast.level.at(table)
        column_axes = tuple(range(1, ordinary.ndim - 1))
        ordinary = ordinary * np.expand_dims(1 - shape_weights, column_axes)
        return np.asarray(ordinary + of_shape * np.expand_dims(factors, column_axes))

    def _level_effects(self, later: Table, explained: Array) -> dict[int, Array]:
        rest = self._model.raw(later) - self.base_values - explained
        return self._with_time(self._level_parts(later, self._shape.base_values), rest)

    def _level_parts(self, table: Table, shape: Array) -> dict[int, Array]:
        """Return what the series, and then each curve, add to a forecast that has this `shape`."""
        forecast = self._forecast
        if (level := forecast.level) is None:
            return {}
        shapes = np.tile(shape, (table.n_rows, 1))
        n_curves = len(level.effects.columns)
        levels = [replace(level, effects=level.effects.first(n)) for n in range(n_curves + 1)]
        totals = [
            replace(forecast, level=partial).with_level(shapes, table)
            for partial in (levels[0].without_series(), *levels)
        ]
        weights = (1 - forecast.ordinary_weight) * forecast.is_later(table)[:, None]
        of_series, *of_curves = np.diff(totals, axis=0) * weights
        parts = {j: of_series / len(level.series.columns) for j in level.series.columns}
        return parts | dict(zip(level.effects.columns.tolist(), of_curves, strict=True))

    def _with_time(self, parts: dict[int, Array], total: Array) -> dict[int, Array]:
        return parts | {self._forecast.column: total - sum(parts.values())}


def _unchanged(contrast: Array, rows: slice, reference: int) -> Array:
    return contrast
