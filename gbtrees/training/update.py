"""One step of a stream: from a fitted model and a batch to the next model."""

from typing import Any

import numpy as np

from gbtrees.backends.protocol import Backend
from gbtrees.backends.registry import local_backend, run_update
from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.model.model import Model
from gbtrees.model.parameters import AUTO
from gbtrees.ops.arrays import Array
from gbtrees.tasks.losses.base import Loss
from gbtrees.tasks.targets import Target
from gbtrees.training.blending import HeldOut
from gbtrees.training.config import Config, Context
from gbtrees.training.dataset import Dataset, Part, TrainingData
from gbtrees.training.fit import fit_model
from gbtrees.training.online.batches import admit_classes, limit_influence, read_batch
from gbtrees.training.online.calibration_updates import recalibrate
from gbtrees.training.online.forecast_updates import learn_later_rows
from gbtrees.training.online.leaf_updates import Update
from gbtrees.training.online.learning import Lesson, learn_rows
from gbtrees.training.online.log import log_batch
from gbtrees.training.online.new_trees import growth_of
from gbtrees.training.online.stream_rows import RecentRows, StreamRows
from gbtrees.training.preparation.prepare import normalize_weights
from gbtrees.training.start import Start
from gbtrees.training.tuning import StreamSettings


def learn_batch(
    old: Model, config: Config, given: RowArguments, classes: Any, n_new_trees: Any, pace: float
) -> Model:
    """Return the model after it has learned a batch. The arguments are those of `partial_fit`."""
    settings = config.tuning.stream
    kept = old.record.stream_rows or StreamRows()
    model, rows, target, waiting = read_batch(old, config, given, classes, kept.waiting)
    batch = HeldOut(rows, model.raw(rows.table, rows.offsets, config.n_threads))
    model = admit_classes(model, rows.y, growth_of(old, settings).n_seen + len(rows))
    model, limited = limit_influence(model, batch, target.loss)

    grows = n_new_trees == AUTO and not model.record.parameters.is_plain and pace > 0
    # A new fit loses nothing if every row is at hand, or if none has taught a split.
    may_refit = grows and (kept.every_row is not None or not old.gains.any())
    every_row = (kept.every_row or RecentRows()).adding(rows) if may_refit else None
    is_whole = (
        every_row is not None
        and every_row.n_rows == len(rows) + (kept.every_row or RecentRows()).n_rows
    )
    stream_rows = StreamRows(every_row if is_whole or not old.gains.any() else None, waiting)
    model = model.with_record(training_link=None, stream_rows=stream_rows)
    if stream_rows.every_row and _is_time_to_refit(model, stream_rows.every_row, settings):
        refitted = _refit(model, config, stream_rows.every_row, target)
        return log_batch(old, refitted, batch, frozen=None, loss=target.loss, settings=settings)

    def learn(backend: Backend) -> tuple[Model, Array]:
        local = local_backend(config.backend, config.mixed_precision)
        lesson = Lesson(
            update=Update(target.loss, settings, pace, backend, local, config.n_threads),
            old_schema=old.schema,
            grows=grows and not may_refit,
            n_new_trees=0 if n_new_trees == AUTO else n_new_trees,
        )
        return _learn_by_period(model, limited, lesson, config)

    new, frozen = run_update(
        learn,
        backend=config.backend,
        mixed_precision=config.mixed_precision,
        cluster=config.cluster,
    )
    if not _is_the_fit_again(old, rows, target.loss, config):
        new = new.with_same_splits(calibration=recalibrate(model, batch, config.n_threads))
    return log_batch(old, new, batch, frozen, target.loss, settings)


def _learn_by_period(
    model: Model, rows: Part, lesson: Lesson, config: Config
) -> tuple[Model, Array]:
    """Let the ordinary trees learn the earlier rows, and any forecast the later ones.

    Also return the frozen model's raw predictions, without offsets.
    """
    if (forecast := model.forecast) is None:
        return learn_rows(model, rows, lesson)
    is_later = forecast.is_later(rows.table) & np.isfinite(rows.table.column(forecast.column))
    frozen = np.empty((len(rows), len(model.link.base)))
    if len(earlier := np.flatnonzero(~is_later)):
        model, frozen[earlier] = learn_rows(model, rows.take(earlier), lesson)
    if len(later := np.flatnonzero(is_later)):
        model, frozen[later] = learn_later_rows(
            model, rows.take(later), lesson, config.tuning.forecast
        )
    return model, frozen


def _is_time_to_refit(model: Model, every_row: RecentRows, settings: StreamSettings) -> bool:
    """Return whether the rows have doubled. A model without a split tries sooner."""
    growth = growth_of(model, settings)
    n_since = every_row.n_since_fit
    enough = growth.n_tried if model.gains.any() else min(growth.n_tried, growth.n_to_wait)
    if n_since < max(enough, settings.fewest_refitted):
        return False
    y = every_row.latest(every_row.n_rows).y
    return bool((y != y[0]).any())


def _refit(old: Model, config: Config, every_row: RecentRows, target: Target) -> Model:
    """Return a model that is fitted to the rows, with what `old` knows of its columns."""
    record = old.record
    rows = Dataset.of(every_row.latest(every_row.n_rows))
    model = fit_model(
        given=TrainingData(rows, None, target, old.task, record.constraints),
        config=config,
        context=Context(local_backend(config.backend, config.mixed_precision), config.n_threads),
        start=Start(record.seed, rows_are_prepared=True),
    )
    settings = config.tuning.stream
    if not model.gains.any():
        n_to_wait = min(2 * growth_of(old, settings).n_to_wait, 2**60)
        model = model.with_learning(growth=growth_of(model, settings)._replace(n_to_wait=n_to_wait))
    stream_rows = record.stream_rows._replace(every_row=every_row._replace(n_since_fit=0))
    return model.with_record(has_offset=record.has_offset, stream_rows=stream_rows)


def _is_the_fit_again(model: Model, data: Part, loss: Loss, config: Config) -> bool:
    """Return whether a batch is the very rows of the fit, whose errors would calibrate nothing."""
    if model.calibration is None or len(data) < model.covers[0]:
        return False
    link = model.record.training_link or model.link
    rows = normalize_weights(Dataset.of(data), config.tuning)[0].map(
        Part.with_targets, loss.linked(link), link
    )
    return rows.fingerprint() == model.record.fingerprint
