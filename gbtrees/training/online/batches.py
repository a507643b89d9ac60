"""Reading a batch of a stream, and admitting its new levels and classes."""

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.data.inputs.column_types import learn_column
from gbtrees.data.inputs.containers import open_container
from gbtrees.data.inputs.matching import match_columns
from gbtrees.data.schema import UNSEEN, Schema
from gbtrees.data.table import Table
from gbtrees.data.vectors import as_category
from gbtrees.features.feature_set import with_levels
from gbtrees.model.forecast import Forecast
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.tasks.losses.base import Loss
from gbtrees.tasks.targets import Target
from gbtrees.training.arguments import read_arguments
from gbtrees.training.blending import HeldOut
from gbtrees.training.config import Config
from gbtrees.training.dataset import Part
from gbtrees.training.online.blank_columns import columns_with_first_words, with_categories
from gbtrees.training.online.error_limits import has_error_limits, limit_errors
from gbtrees.training.online.leaf_updates import in_model_units
from gbtrees.training.online.stream_rows import Waiting, admit
from gbtrees.training.tuning import TimeColumnSettings

_RULED_OUT = 22.0  # a base logit, which only a class without rows reaches


def read_batch(
    model: Model, config: Config, given: RowArguments, classes: Any, waiting: Waiting
) -> tuple[Model, Part, Target, Waiting]:
    """Return the model with any new levels, the rows that have a weight, and those that wait."""
    model, rows, target, waiting = _read_with_new_levels(model, config, given, classes, waiting)
    if rows.weights is not None:
        rows = rows.take(np.flatnonzero(rows.weights))
    rows = move_stray_times(rows, model.forecast, config.tuning.dates)
    return model, rows, target, waiting


def admit_classes(model: Model, y: Array, n_rows: int) -> Model:
    """Give each class or label that was ruled out, and is now in `y`, its share of `n_rows`."""
    base = model.link.base
    output = model.task.output
    if not output.has_classes or abs(base).max() < _RULED_OUT:
        return model
    if output.picks_one_class:
        counts = np.bincount(y, minlength=len(base)) * (base < -_RULED_OUT)
        lifted = np.log(counts.clip(1) / n_rows)
    else:
        counts = (y.reshape(len(y), -1) == (base < 0)).sum(axis=0) * (abs(base) > _RULED_OUT)
        lifted = np.sign(base) * np.log((n_rows - counts + 1) / counts.clip(1))
    base = np.where(counts > 0, lifted, base).astype(np.float32)
    if not counts.any():
        return model
    forecast = model.forecast
    if forecast is not None:
        link = forecast.shape.link._replace(
            base=np.where(counts > 0, base, forecast.shape.link.base)
        )
        forecast = replace(forecast, shape=replace(forecast.shape, link=link))
    return replace(model, link=model.link._replace(base=base), forecast=forecast)


def limit_influence(model: Model, batch: HeldOut, loss: Loss) -> tuple[Model, Part]:
    """Return `model` with its next limits on errors, and the rows with outlying targets moved."""
    data, raw = batch[:2]
    if not has_error_limits(loss):
        return model, data
    y, limits = limit_errors(data.y, raw, loss, model.link, model.record.error_limits)
    if y is not data.y:
        in_model_units(data, model, loss.linked(model.link))  # which refuses the absurd
    return model.with_record(error_limits=limits), replace(data, y=y)


def move_stray_times(rows: Part, forecast: Forecast | None, settings: TimeColumnSettings) -> Part:
    """Move a few rows that lie far past the rest of their batch, as mistyped years do, to its end.

    A forecast's level would otherwise jump ahead to them, and take the rows to come for old ones.
    """
    if forecast is None or forecast.level is None:
        return rows
    times = rows.table.column(forecast.column)
    if not len(known := times[np.isfinite(times)]):
        return rows
    high = np.quantile(known, 1 - settings.stray_share, method="lower")
    gap = max(high - known.min(), settings.stray_steps * forecast.level.step)
    is_stray = np.isfinite(times) & (times > max(high + gap, forecast.end))
    if not is_stray.any():
        return rows
    times[is_stray] = known[known <= high + gap].max()
    return replace(rows, table=rows.table.with_columns({forecast.column: times}))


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
    if categories := columns_with_first_words(model, X, data.table):
        model = with_categories(model, categories)
        return _read_with_new_levels(model, config, given, classes, waiting)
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


def _unseen_levels(X: Any, table: Table, keep: Array | None) -> dict[int, Sequence[str]]:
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
