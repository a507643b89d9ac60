"""What a forecast learns from later rows: its level, its shape, and how far to trust each.

Its candidates are the ordinary trees, the shape at the level that `fit` foresaw, and the shape at
a level that follows the stream.
"""

from dataclasses import replace

import numpy as np

from gbtrees.data.table import Table
from gbtrees.model.forecast import Forecast, ForecastStream, LaterRows
from gbtrees.model.level import Level
from gbtrees.model.model import Model
from gbtrees.model.stream import Evidence, Learning
from gbtrees.ops.arrays import Array
from gbtrees.training.dataset import Part
from gbtrees.training.forecasting.responses import response_of
from gbtrees.training.online.leaf_updates import Update, in_model_units, weigh
from gbtrees.training.online.learning import Lesson, learn_rows
from gbtrees.training.online.level_updates import follow_level
from gbtrees.training.tuning import ForecastSettings


def learn_later_rows(
    model: Model, rows: Part, lesson: Lesson, settings: ForecastSettings
) -> tuple[Model, Array]:
    """Return the model after some later rows, and the raw predictions of its frozen forecast."""
    forecast = model.forecast
    assert forecast is not None
    update = lesson.update
    table = rows.table
    stream = forecast.stream or _start_stream(forecast)
    ordinary = model.link.raw(model.predictor.logits(table, update.n_threads))
    shapes = forecast.shape.raw(table, None, update.n_threads)
    at_levels = [
        replace(forecast, level=x).with_level(shapes, table) for x in (stream.frozen, stream.live)
    ]
    evidence = _judge(stream.evidence, np.stack([ordinary, *at_levels]), model, rows, update)

    live = stream.live
    taught = tested = rows
    if live is not None:
        weights = np.ones(len(rows)) if rows.weights is None else rows.weights
        scaled = replace(rows, weights=weights / model.record.mean_weight)
        response = response_of(
            scaled, update.loss, model.link, live.units if live.is_factor else None
        )
        live, levels = follow_level(live, response, response.shapes_of(shapes), settings)
        taught = replace(response.without(levels), weights=rows.weights)
        # In hindsight the level makes up for a shape that has strayed, but no forecast is so helped.
        tested = replace(response.without(_levels_of(forecast, table)), weights=rows.weights)
    shape = Model.from_ensemble(
        forecast.shape, model.task, replace(model.record, learning=stream.learning)
    )
    shape, frozen_shapes = learn_rows(shape, taught, lesson, as_foreseen=tested)

    frozen = replace(forecast, level=stream.frozen, ordinary_weight=stream.evidence.prior[0])
    later = LaterRows(np.arange(len(rows)), frozen.with_level(frozen_shapes, table))
    of_ordinary, of_frozen, of_live = evidence.weights.tolist()
    forecast = replace(
        forecast,
        ordinary_weight=of_ordinary,
        shape=shape.to_ensemble(),
        level=_mix(stream.frozen, live, share=of_live / (of_live + of_frozen or 1)),
        stream=ForecastStream(stream.frozen, live, evidence, shape.record.learning),
    )
    return model.with_same_splits(forecast=forecast), frozen.blend(ordinary, later)


def _start_stream(forecast: Forecast) -> ForecastStream:
    weight = forecast.ordinary_weight
    evidence = Evidence.of([weight, 0, 1 - weight])
    return ForecastStream(forecast.level, forecast.level, evidence, Learning())


def _levels_of(forecast: Forecast, table: Table) -> Array:
    """Return the levels that a forecast gives some rows, in the units of its states."""
    level = forecast.level
    assert level is not None
    return np.log(level.at(table)) if level.is_factor else level.at(table) / level.units


def _judge(evidence: Evidence, raw: Array, model: Model, rows: Part, update: Update) -> Evidence:
    """Return the evidence after the candidates' ``raw[candidate, row, logit]`` of these rows."""
    loss = update.loss.linked(model.link)
    targets = in_model_units(rows, model, loss)
    logits = (raw - model.link.shift) / model.link.scale
    served = np.tensordot(evidence.weights, logits, 1)
    served += model.link.start(len(targets), targets.offsets) - model.link.base
    return weigh(evidence, logits, targets.derivatives(loss, served), update.settings)


def _mix(frozen: Level | None, live: Level | None, share: float) -> Level | None:
    """Return the level that goes a `share` of the way from the frozen one to the live one."""
    if frozen is None or live is None or share == 1:
        return live
    n_known = len(frozen.series)  # a series that the stream brought has only its live level
    states = live.states
    foreseen = frozen.states_at(live.last)[np.arange(len(states)).clip(max=n_known)]
    is_old = (np.arange(len(states)) < n_known) | (np.arange(len(states)) == len(states) - 1)
    mixed = np.where(is_old[:, None, None], foreseen + share * (states - foreseen), states)
    return replace(live, own=mixed - live.common)
