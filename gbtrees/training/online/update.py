"""One step of a stream: from a fitted model and a batch to the next model."""

from dataclasses import replace
from typing import Any

import numpy as np

from gbtrees.backends.registry import run_update
from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.features.relevelling import features_with_levels, opened, unseen_levels, with_levels
from gbtrees.model.model import Model
from gbtrees.model.parameters import AUTO
from gbtrees.tasks.losses.base import Loss
from gbtrees.tasks.targets import Target
from gbtrees.training.arguments import read_arguments
from gbtrees.training.calibration import calibrate, recalibrated
from gbtrees.training.dataset import Dataset
from gbtrees.training.fit import fit
from gbtrees.training.held_out import HeldOut
from gbtrees.training.job import Job
from gbtrees.training.online.growth import grow_as_needed, stream_of
from gbtrees.training.online.leaves import admit_classes, limit_influence, update
from gbtrees.training.online.new_levels import add_level_stumps
from gbtrees.training.online.stream_rows import RecentRows, StreamRows, Waiting, admit
from gbtrees.training.settings import Settings
from gbtrees.training.sliced_dataset import SlicedDataset, normalize_weights
from gbtrees.training.wild_targets import has_error_limits

_FEWEST_REFITTED = 8  # new rows


def learn_batch(
    old: Model, settings: Settings, given: RowArguments, classes: Any, n_new_trees: Any, pace: float
) -> Model:
    """Return the model after it has learned a batch. The arguments are those of `partial_fit`."""
    n_threads = settings.n_threads
    stream = stream_of(old)
    kept = old.record.stream_rows or StreamRows()
    model, data, target, waiting = _read_with_new_levels(
        old, settings, given, classes, kept.waiting
    )
    data = data if data.weights is None else data.take(np.flatnonzero(data.weights))
    model, n_seen = add_level_stumps(model, old.schema, data), stream.n_seen + len(data)
    model = admit_classes(model, data.y, old.task.output, n_seen)
    model = model.with_record(training_link=None, stream=stream._replace(n_seen=n_seen))
    grows = n_new_trees == AUTO and not model.record.parameters.is_plain and pace > 0
    # A new fit would lose nothing if every row is at hand, or if none has taught a split.
    may_refit = grows and (kept.recent.n_rows >= stream.n_seen or not old.gains.any())

    batch, tamed, loss = None, data, target.loss
    if has_error_limits(loss) or old.calibration is not None:
        batch = HeldOut(data, model.raw(data.table, data.offsets, n_threads))
        model, tamed = limit_influence(model, batch, loss)
    recent = kept.recent.adding(data if may_refit else tamed) if grows else RecentRows()
    model = model.with_record(stream_rows=StreamRows(recent, waiting))
    if may_refit and _is_time_to_refit(model, recent):
        return _refitted(model, settings, recent, loss)
    local = settings.local_backend()
    if grows and not may_refit:
        model = grow_as_needed(model, recent, len(data), loss, local, n_threads)
    n_trees = 0 if n_new_trees == AUTO else n_new_trees
    new = run_update(
        lambda backend: update(model, tamed, loss, backend, local, n_threads, pace, n_trees),
        backend=settings["backend"],
        mixed_precision=settings["mixed_precision"],
        cluster=settings["cluster"],
    )
    if batch is None or _is_the_fit_again(old, data, loss):
        return new
    return new.annotated(calibration=recalibrated(old, batch, n_threads))


def _is_time_to_refit(model: Model, recent: RecentRows) -> bool:
    """Return whether the rows have doubled. A model without a split tries sooner."""
    stream = stream_of(model)
    n_since = stream.n_seen - stream.n_tried
    enough = stream.n_tried if model.gains.any() else min(stream.n_tried, stream.n_to_wait)
    y = recent.latest(recent.n_rows).y if n_since >= max(enough, _FEWEST_REFITTED) else None
    return y is not None and bool((y != y[0]).any())


def _refitted(old: Model, settings: Settings, recent: RecentRows, loss: Loss) -> Model:
    """Return a model that is fitted to the recent rows, with what `old` knows of its columns."""
    rows = SlicedDataset.of(recent.latest(recent.n_rows))
    record = old.record
    n_threads = settings.n_threads
    job = Job(
        loss=loss,
        parameters=settings.parameters,
        constraints=record.constraints,
        seed=record.seed,
        n_threads=n_threads,
        backend=settings.local_backend(),
        task=old.task,
    )
    model, held_out = fit(rows, None, job)
    stream = stream_of(model, len(rows))
    if not model.gains.any():
        stream = stream._replace(n_to_wait=min(2 * stream_of(old).n_to_wait, 2**60))
    model = model.with_record(
        stream=stream, has_offset=record.has_offset, stream_rows=record.stream_rows
    )
    return calibrate(model, rows, held_out, n_threads)


def _is_the_fit_again(model: Model, data: Dataset, loss: Loss) -> bool:
    """Return whether a batch is the very rows of the fit, whose errors would calibrate nothing."""
    if len(data) < model.covers[0]:
        return False
    link = model.record.training_link or model.link
    rows = normalize_weights(SlicedDataset.of(data))[0].map(
        Dataset.with_targets, loss.linked(link), link
    )
    return rows.fingerprint() == model.record.fingerprint


def _read_with_new_levels(
    model: Model, settings: Settings, given: RowArguments, classes: Any, waiting: Waiting
) -> tuple[Model, Dataset, Target, Waiting]:
    """Return the model with the new levels that it admits, its rows, and those that still wait."""
    reader = settings.reader._replace(on_unseen="ignore")
    reading = read_arguments(
        replace(settings, reader=reader),
        given,
        previous=model,
        schema=opened(model.schema),
        classes=classes,
    )
    data, X = reading.data.gather(), reader.with_groups(given).X
    keep = None if data.weights is None else data.weights > 0
    if not (new_levels := unseen_levels(X, data.table, keep)):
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
    model = model.with_features(features_with_levels(model.features, admitted))
    return model, data.recoded(model.schema), reading.target, waiting
