"""One step of a stream: from a fitted model and a batch to the next model."""

from collections.abc import Container
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from gbtrees.backends.registry import local_backend, run_update
from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.data.inputs.column_types import learn_column
from gbtrees.data.inputs.containers import open_container
from gbtrees.data.inputs.matching import match_columns
from gbtrees.data.schema import UNSEEN, Schema
from gbtrees.data.table import Table
from gbtrees.data.vectors import as_category
from gbtrees.features.feature_set import with_levels
from gbtrees.model.calibration.conformal import Conformal, finite_centres
from gbtrees.model.calibration.survival import Baseline
from gbtrees.model.model import Model
from gbtrees.model.parameters import AUTO
from gbtrees.ops.arrays import Array
from gbtrees.tasks.losses.base import Loss
from gbtrees.tasks.targets import Target
from gbtrees.training.arguments import read_arguments
from gbtrees.training.blending import HeldOut
from gbtrees.training.config import Config, Context
from gbtrees.training.dataset import Dataset, Part, TrainingData
from gbtrees.training.fit import fit_model
from gbtrees.training.online.error_limits import has_error_limits
from gbtrees.training.online.forecast_updates import learn_by_period
from gbtrees.training.online.leaf_updates import admit_classes, limit_influence, update
from gbtrees.training.online.new_levels import add_level_stumps
from gbtrees.training.online.new_trees import grow_as_needed, stream_of
from gbtrees.training.online.stream_rows import RecentRows, StreamRows, Waiting, admit
from gbtrees.training.preparation.prepare import normalize_weights
from gbtrees.training.start import Start

_FEWEST_REFITTED = 8  # new rows


def learn_batch(
    old: Model, config: Config, given: RowArguments, classes: Any, n_new_trees: Any, pace: float
) -> Model:
    """Return the model after it has learned a batch. The arguments are those of `partial_fit`."""
    n_threads = config.n_threads
    stream = stream_of(old)
    kept = old.record.stream_rows or StreamRows()
    model, data, target, waiting = _read_with_new_levels(old, config, given, classes, kept.waiting)
    data = data if data.weights is None else data.take(np.flatnonzero(data.weights))
    model = add_level_stumps(model, old.schema, data)
    n_seen = stream.n_seen + len(data)
    model = admit_classes(model, data.y, old.task.output, n_seen)
    model = model.with_record(training_link=None, stream=stream._replace(n_seen=n_seen))
    grows = n_new_trees == AUTO and not model.record.parameters.is_plain and pace > 0
    # A new fit would lose nothing if every row is at hand, or if none has taught a split.
    may_refit = grows and (kept.recent.n_rows >= stream.n_seen or not old.gains.any())

    batch = None
    tamed = data
    loss = target.loss
    if has_error_limits(loss) or old.calibration is not None:
        batch = HeldOut(data, model.raw(data.table, data.offsets, n_threads))
        model, tamed = limit_influence(model, batch, loss)
    recent = kept.recent.adding(data if may_refit else tamed) if grows else RecentRows()
    model = model.with_record(stream_rows=StreamRows(recent, waiting))
    if may_refit and _is_time_to_refit(model, recent):
        return _refit(model, config, recent, target)
    local = local_backend(config.backend, config.mixed_precision)
    if grows and not may_refit and model.forecast is None:
        model = grow_as_needed(model, recent, len(data), loss, local, n_threads)
    n_trees = 0 if n_new_trees == AUTO else n_new_trees
    new = run_update(
        lambda backend: learn_by_period(
            model,
            tamed,
            loss,
            config.tuning.forecast,
            lambda trees, rows: update(trees, rows, loss, backend, local, n_threads, pace, n_trees),
        ),
        backend=config.backend,
        mixed_precision=config.mixed_precision,
        cluster=config.cluster,
    )
    if batch is None or _is_the_fit_again(old, data, loss, config):
        return new
    return new.with_same_splits(calibration=_recalibrate(old, batch, n_threads))


def _recalibrate(model: Model, batch: HeldOut, n_threads: int) -> Baseline | Conformal | None:
    """Return the calibration of `model` after a `batch`, as `model` predicted it."""
    calibration = model.calibration
    part = batch.rows
    if isinstance(calibration, Baseline):
        weights = np.ones(len(part)) if part.weights is None else part.weights
        weights = weights / model.record.mean_weight
        return Baseline(calibration.curves.updated(part.y, batch.raw[:, 0], weights))
    if calibration is None or (centres := finite_centres(batch.raw, model.task)) is None:
        return calibration
    return calibration.updated(model.forecast, part.table, part.y, centres, n_threads)


def _is_time_to_refit(model: Model, recent: RecentRows) -> bool:
    """Return whether the rows have doubled. A model without a split tries sooner."""
    stream = stream_of(model)
    n_since = stream.n_seen - stream.n_tried
    enough = stream.n_tried if model.gains.any() else min(stream.n_tried, stream.n_to_wait)
    y = recent.latest(recent.n_rows).y if n_since >= max(enough, _FEWEST_REFITTED) else None
    return y is not None and bool((y != y[0]).any())


def _refit(old: Model, config: Config, recent: RecentRows, target: Target) -> Model:
    """Return a model that is fitted to the recent rows, with what `old` knows of its columns."""
    record = old.record
    rows = Dataset.of(recent.latest(recent.n_rows))
    model = fit_model(
        given=TrainingData(rows, None, target, old.task, record.constraints),
        config=config,
        context=Context(local_backend(config.backend, config.mixed_precision), config.n_threads),
        start=Start(record.seed, rows_are_prepared=True),
    )
    stream = stream_of(model)
    if not model.gains.any():
        stream = stream._replace(n_to_wait=min(2 * stream_of(old).n_to_wait, 2**60))
    return model.with_record(
        stream=stream, has_offset=record.has_offset, stream_rows=record.stream_rows
    )


def _is_the_fit_again(model: Model, data: Part, loss: Loss, config: Config) -> bool:
    """Return whether a batch is the very rows of the fit, whose errors would calibrate nothing."""
    if len(data) < model.covers[0]:
        return False
    link = model.record.training_link or model.link
    rows = normalize_weights(Dataset.of(data), config.tuning)[0].map(
        Part.with_targets, loss.linked(link), link
    )
    return rows.fingerprint() == model.record.fingerprint


def _read_with_new_levels(
    model: Model, config: Config, given: RowArguments, classes: Any, waiting: Waiting
) -> tuple[Model, Part, Target, Waiting]:
    """Return the model with the new levels that it admits, its rows, and those that still wait."""
    reader = config.reader._replace(on_unseen="ignore")
    reading = read_arguments(
        replace(config, reader=reader),
        given,
        previous=model,
        schema=_with_ids_open(model.schema),
        classes=classes,
    )
    data = reading.rows.gather()
    X = reader.with_groups(given).X
    keep = None if data.weights is None else data.weights > 0
    if not (new_levels := _unseen_levels(X, data.table, keep)):
        return model, data.recoded(model.schema), reading.target, waiting
    directions = model.record.constraints.directions
    if constrained := [j for j in new_levels if directions and directions[j]]:
        j = constrained[0]
        raise ValueError(
            f"Column {model.schema.names[j]!r} has a monotone constraint, but {new_levels[j][0]!r} "
            "has no place in the order that it had in fit. Declare every level in fit, even one "
            "with no rows yet, or make this one missing."
        )
    table = reader.read(X, with_levels(data.table.schema, new_levels))
    admitted, data, waiting = admit(replace(data, table=table), new_levels, waiting)
    schema = _with_ids_open(model.schema, among=[j for j, levels in admitted.items() if levels])
    if schema is not model.schema:
        model = model.with_same_splits(features=replace(model.features, schema=schema))
    model = model.with_levels(admitted)
    return model, data.recoded(model.schema), reading.target, waiting


def _with_ids_open(schema: Schema, among: Container[int] | None = None) -> Schema:
    """Return the schema in which ids are categories, since the first rows may have been too few."""
    return schema.with_columns(
        {
            j: replace(column, is_id=False, was_id=True)
            for j, column in enumerate(schema.columns)
            if column.is_id and column.kind == "category" and (among is None or j in among)
        }
    )


def _unseen_levels(X: Any, table: Table, keep: Array | None) -> dict[int, tuple[str, ...]]:
    """Return, by column, the new levels in the rows `keep` (a mask) of `X`, read as `table`."""
    schema = table.schema
    open_once = cache(partial(open_container, X))
    levels = {}
    for j, column in enumerate(schema.columns):
        if column.kind != "category" or column.text or column.vector_length:  # no levels to add
            continue
        is_new = (table.column(j) == UNSEEN) & (True if keep is None else keep)
        if is_new.any():
            container = open_once(schema.names)
            position = match_columns(container.labels, container.shape[1], schema, "the model")[j]
            vector = as_category(container.vector_at(position))
            levels[j] = learn_column(column.name, vector, is_new).levels
    return levels
