"""What a forecast learns from later rows: its level, its shape, and how far to trust each.

Its candidates are the ordinary trees, the *frozen* shape and level that `fit` left, and the *live*
ones that follow the stream. It serves one shape and one level, each between those two.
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
from gbtrees.training.online.leaf_updates import (
    Update,
    candidates_of,
    in_model_units,
    weigh,
    with_candidates,
)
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
    shape = _live_shape(model, stream, update)
    shapes = shape.to_ensemble().raw(table, None, update.n_threads)

    live = stream.live
    taught = tested = rows
    if live is not None:
        weights = np.ones(len(rows)) if rows.weights is None else rows.weights
        scaled = replace(rows, weights=weights / model.record.mean_weight)
        response = response_of(
            scaled, update.loss, model.link, live.units if live.is_factor else None
        )
        # In hindsight the level makes up for a shape that has strayed. No forecast is so helped.
        tested = replace(response.without(_foreseen(live, table)), weights=rows.weights)
        live, levels = follow_level(live, response, response.shapes_of(shapes), settings)
        taught = replace(response.without(levels), weights=rows.weights)
    shape, frozen_shapes = learn_rows(shape, taught, lesson, as_foreseen=tested)

    frozen = replace(forecast, level=stream.frozen, ordinary_weight=stream.evidence.prior[0])
    ordinary = model.link.raw(model.predictor.logits(table, update.n_threads))
    later = LaterRows(np.arange(len(rows)), frozen.with_level(frozen_shapes, table))
    followed = replace(forecast, level=stream.live).with_level(shapes, table)
    candidates = np.stack([ordinary, later.raw, followed])
    evidence = _judge(stream.evidence, candidates, model, rows, update)

    stream = ForecastStream(stream.frozen, live, evidence, shape.record.learning)
    forecast = replace(
        forecast,
        ordinary_weight=float(evidence.weights[0]),
        shape=_mix_shapes(shape, stream.live_share, update).to_ensemble(),
        level=_mix_levels(stream.frozen, live, stream.live_share),
        stream=stream,
    )
    return model.with_same_splits(forecast=forecast), frozen.blend(ordinary, later)


def _live_shape(model: Model, stream: ForecastStream, update: Update) -> Model:
    """Return the forecast's shape as a model of its own, with all that its leaves have learned."""
    assert model.forecast is not None
    record = replace(model.record, learning=stream.learning)
    shape = Model.from_ensemble(model.forecast.shape, model.task, record)
    return with_candidates(shape, candidates_of(shape, update.settings))


def _start_stream(forecast: Forecast) -> ForecastStream:
    weight = forecast.ordinary_weight
    evidence = Evidence.of([weight, 0, 1 - weight])
    return ForecastStream(forecast.level, forecast.level, evidence, Learning())


def _foreseen(level: Level, table: Table) -> Array:
    """Return the level of some rows that it has not seen, in the units of its states."""
    return np.log(level.at(table)) if level.is_factor else level.at(table) / level.units


def _judge(evidence: Evidence, raw: Array, model: Model, rows: Part, update: Update) -> Evidence:
    """Return the evidence after the candidates' ``raw[candidate, row, logit]`` of these rows."""
    loss = update.loss.linked(model.link)
    targets = in_model_units(rows, model, loss)
    logits = (raw - model.link.shift) / model.link.scale
    served = np.tensordot(evidence.weights, logits, 1)
    served += model.link.start(len(targets), targets.offsets) - model.link.base
    derivatives = targets.derivatives(loss, served)
    # The ordinary trees never gain weight. Just past the fit they are as good as any forecast, so a
    # batch may favour them by chance, but further ahead they fall behind.
    return weigh(evidence, logits, derivatives, update.settings, most_of_first=evidence.prior[0])


def _mix_shapes(live: Model, share: float, update: Update) -> Model:
    """Return the shape whose leaves go a `share` of the way from the frozen ones to the live."""
    if share == 1:
        return live
    frozen = candidates_of(live, update.settings).tables[0]
    return live.with_same_splits(values=frozen + np.float32(share) * (live.trees.values - frozen))


def _mix_levels(frozen: Level | None, live: Level | None, share: float) -> Level | None:
    """Return the level that goes a `share` of the way from the frozen one to the live one."""
    if frozen is None or live is None or share == 1:
        return live
    n_known = len(frozen.series)  # a series that the stream brought has only its live level
    states = live.states
    foreseen = frozen.states_at(live.last)[np.arange(len(states)).clip(max=n_known)]
    is_old = (np.arange(len(states)) < n_known) | (np.arange(len(states)) == len(states) - 1)
    mixed = np.where(is_old[:, None, None], foreseen + share * (states - foreseen), states)
    return replace(live, own=mixed - live.common)
