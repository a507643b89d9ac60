"""What a forecast learns from later rows: first its level, and then its shape."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gbtrees.model.model import Model
from gbtrees.tasks.losses.base import Loss
from gbtrees.training.dataset import Part
from gbtrees.training.forecasting.responses import response_of
from gbtrees.training.online.level_updates import follow_level
from gbtrees.training.tuning import ForecastSettings

Learn = Callable[[Model, Part], Model]


def learn_by_period(
    model: Model, rows: Part, loss: Loss, settings: ForecastSettings, learn: Learn
) -> Model:
    """Let the ordinary trees `learn` the earlier rows, and the forecast the later ones."""
    if (forecast := model.forecast) is None:
        return learn(model, rows)
    is_later = forecast.is_later(rows.table) & np.isfinite(rows.table.column(forecast.column))
    if not is_later.all():
        model = learn(model, rows.take(np.flatnonzero(~is_later)))
    if not is_later.any():
        return model
    rows = rows.take(np.flatnonzero(is_later))
    level = forecast.level
    if level is not None:
        weights = np.ones(len(rows)) if rows.weights is None else rows.weights
        scaled = replace(rows, weights=weights / model.record.mean_weight)
        response = response_of(scaled, loss, model.link, level.units if level.is_factor else None)
        shapes = response.shapes_of(forecast.shape.raw(rows.table))
        level, levels = follow_level(level, response, shapes, settings)
        rows = replace(response.without(levels), weights=rows.weights)
    shape = learn(Model.from_ensemble(forecast.shape, model.task, model.record), rows)
    forecast = replace(forecast, shape=shape.to_ensemble(), level=level, is_updated=True)
    return model.with_same_splits(forecast=forecast)
