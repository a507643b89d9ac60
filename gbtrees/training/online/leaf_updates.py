"""Training a fitted model on new rows, with none of the old."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from gbtrees.backends.leaf_table import MINI_BATCH_ROWS, LeafStep, LeafTable
from gbtrees.backends.protocol import Backend
from gbtrees.features.feature_set import FeatureSet
from gbtrees.features.kinds.hidden_units import HiddenUnits
from gbtrees.model.editing import append_trees
from gbtrees.model.ensemble import LARGEST_LEAF, Ensemble
from gbtrees.model.model import Model
from gbtrees.model.monotone import restore_order
from gbtrees.model.record import Pace
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import derive_key, row_hashes
from gbtrees.tasks.losses.base import Loss
from gbtrees.tasks.outputs import Output
from gbtrees.training.blending import HeldOut
from gbtrees.training.config import Context
from gbtrees.training.dataset import Dataset, Part
from gbtrees.training.learners.trees import quick_fit
from gbtrees.training.online.error_limits import has_error_limits, limit_errors
from gbtrees.training.online.new_levels import (
    absorb_statistics,
    find_stumps,
    for_leaves,
    train_stumps,
)
from gbtrees.training.plan import BagSettings
from gbtrees.training.training_set import TrainingSet
from gbtrees.training.tuning import Tuning

_COUPLED_BATCH_ROWS = 256  # for a loss that compares rows with one another
_CHUNK_LEAVES = 1 << 23  # found at once
# The rate, in Newton steps of a typical recent row. Under a logit or log link, a few surprising
# rows make most of that step, so less of it is taken.
_RATE_OF_ERRORS, _RATE = 2.0, 0.6
_RULED_OUT = 22.0  # a base logit, which only a class without rows reaches
_REMEMBERED_ROWS = 200


def update(
    model: Model,
    data: Part,
    loss: Loss,
    backend: Backend,
    local: Backend,
    n_threads: int,
    pace: float,
    n_new_trees: int,
) -> Model:
    """Return `model` after a pass over `data`, whose levels it must know.

    `backend` keeps the leaf table and grows any new trees, and `local` finds the rows' leaves.
    """
    loss = loss.linked(model.link)
    data = in_model_units(data, model, loss)
    stumps = find_stumps(model, data)
    features, later = absorb_statistics(model, stumps, data, loss, n_threads)
    model = train_stumps(model.with_same_splits(features=features), stumps, data, loss, n_threads)
    settled = for_leaves(model, stumps, data)
    table = backend.leaf_table(model.trees, model.accumulators, n_threads)
    model = before = _train_leaves(model, settled, loss, table, local, n_threads, pace)
    if n_new_trees:
        changes = {"n_estimators": n_new_trees, "early_stopping": False}
        trees = boost_further(
            before, model.features, (data, None), loss, backend, n_threads, changes
        )
        model = append_trees(model, trees)
    largest = float(abs(model.trees.values).max()) * float(model.trees.weights.max())
    if not (largest < LARGEST_LEAF and np.isfinite(model.accumulators).all()):
        raise ValueError("These rows are too far out of the model's scale. Nothing was changed.")
    return model.with_same_splits(features=later)


def admit_classes(model: Model, y: Array, output: Output, n_rows: int) -> Model:
    """Give each class or label that was ruled out, and is now in `y`, its share of `n_rows`."""
    base = model.link.base
    if not output.has_classes or abs(base).max() < _RULED_OUT:
        return model
    if output.picks_one_class:
        counts = np.bincount(y, minlength=len(base)) * (base < -_RULED_OUT)
        lifted = np.log(counts.clip(1) / n_rows)
    else:
        counts = (y.reshape(len(y), -1) == (base < 0)).sum(axis=0) * (abs(base) > _RULED_OUT)
        lifted = np.sign(base) * np.log((n_rows - counts + 1) / counts.clip(1))
    base = np.where(counts > 0, lifted, base).astype(np.float32)
    return replace(model, link=model.link._replace(base=base)) if counts.any() else model


def limit_influence(model: Model, batch: HeldOut, loss: Loss) -> tuple[Model, Part]:
    """Return `model` with its next limits on errors, and the rows with their wild targets moved."""
    data, raw = batch[:2]
    if not has_error_limits(loss):
        return model, data
    y, limits = limit_errors(data.y, raw, loss, model.link, model.record.error_limits)
    if y is not data.y:
        in_model_units(data, model, loss.linked(model.link))  # which refuses the absurd
    return model.with_record(error_limits=limits), replace(data, y=y)


def in_model_units(data: Part, model: Model, loss: Loss) -> Part:
    """Without its rows of weight 0, and with targets and weights on the scales of `model`."""
    if data.weights is not None:
        data = data.take(np.flatnonzero(data.weights))
    with np.errstate(over="ignore"):
        weights = (
            np.ones(len(data)) if data.weights is None else data.weights
        ) / model.record.mean_weight
        data = replace(data, weights=weights.astype(np.float32)).with_targets(loss, model.link)
    assert data.weights is not None
    for name, values in (("y", data.y), ("sample_weight", data.weights)):
        if values.dtype == np.float32 and (abs(values) >= 1e12).any():
            raise ValueError(f"{name} is far out of the scale that the model was fitted on.")
    if data.weights.max() < 1e-12:
        raise ValueError("sample_weight is far out of the scale that the model was fitted on.")
    return data


def _train_leaves(
    model: Model,
    data: Part,
    loss: Loss,
    table: LeafTable,
    local: Backend,
    n_threads: int,
    pace: float,
) -> Model:
    parameters, recent = model.record.parameters, model.record.recent
    pace *= _RATE_OF_ERRORS if loss.is_of_errors else _RATE
    bound = np.inf if loss.is_of_errors else loss.step_bound(data.y)
    penalty = (
        1 / max(model.record.mean_weight, 1) / max(int(model.covers[0]), 1)
    )  # a row's share of them
    l1, l2 = parameters.l1_regularization / model.link.unit, parameters.l2_regularization
    for batch, leaves in _mini_batches(model, data, loss, local, n_threads):
        logits = model.link.start(len(batch), batch.offsets) + table.partial_logits(leaves)
        for term in model.terms:
            logits += term.logits(batch.table)
        gradients, hessians, _ = batch.derivatives(loss, logits)
        recent = _remember(recent, gradients, hessians)
        if recent.squares > 0 and recent.hessians > 0:
            rate = pace * (recent.squares * recent.rows) ** 0.5 / recent.hessians
            penalties = l1 * penalty * len(batch), l2 * penalty * len(batch)
            step = LeafStep(1 / len(leaves), min(rate, 1e12), bound, *penalties)
            table.descend(leaves, gradients, hessians, step)
    values, accumulators = table.retrieve()
    model = model.with_same_splits(values=values, accumulators=accumulators)
    directions = model.record.constraints.feature_directions(model.features)
    restore_order(model.trees, accumulators, directions)
    return model.with_record(recent=recent)


def _remember(recent: Pace, gradients: Array, hessians: Array) -> Pace:
    kept = _REMEMBERED_ROWS / (_REMEMBERED_ROWS + len(gradients))
    new = Pace.of(gradients, hessians)
    return Pace(*(old * kept + more for old, more in zip(recent, new, strict=True)))


def _mini_batches(
    model: Model, data: Part, loss: Loss, local: Backend, n_threads: int
) -> Iterator[tuple[Part, Array]]:
    """Shuffled, so that sorted rows leave no bias; and the leaves that their rows reach."""
    size = MINI_BATCH_ROWS if loss.is_pointwise else _COUPLED_BATCH_ROWS
    groups = np.arange(len(data)) if data.groups is None or loss.is_pointwise else data.groups
    hashes = row_hashes(len(data), int(groups.max()) + 1)[groups]
    order = np.argsort(hashes, kind="stable")
    evenly = np.linspace(0, len(data), -(-len(data) // size) + 1)[:-1].astype(np.int64)
    ends = [*np.unique(hashes[order].searchsorted(hashes[order][evenly])).tolist(), len(data)]
    per_chunk = max(_CHUNK_LEAVES // len(model.rounds) // size, 1)
    for first in range(0, len(ends) - 1, per_chunk):
        own = ends[first : first + per_chunk + 1]
        leaves = local.leaves(model, data.table.take(order[own[0] : own[-1]]), n_threads)
        for start, stop in pairwise(own):
            yield data.take(order[start:stop]), leaves[:, start - own[0] : stop - own[0]].copy()


def boost_further(
    model: Model,
    features: FeatureSet,
    rows: tuple[Part, Part | None],
    loss: Loss,
    backend: Backend,
    n_threads: int,
    changes: dict[str, Any],
) -> Ensemble:
    """Return trees on `features`, boosted on from the model's own logits.

    `rows` are those to train on and any to stop on, and `changes` are to the fit's parameters.
    """
    link = model.link

    def started(data: Part) -> Dataset:
        moved = (model.predictor.logits(data.table, n_threads) - link.base) * link.scale
        return Dataset.of(
            replace(data, offsets=moved + (0 if data.offsets is None else data.offsets))
        )

    parameters = replace(model.record.parameters, n_bags=1, variants=None, **changes)
    tuning = Tuning()
    training = TrainingSet(
        data=started(rows[0]),
        loss=loss,
        link=link,
        constraints=model.record.constraints,
        tuning=tuning,
        key=derive_key(model.record.seed, len(model.rounds)),
        max_bins=parameters.max_bins,
        most_threads=n_threads,
        weight_unit=max(model.record.mean_weight, 1),
        has_fixed_features=True,
    )
    return quick_fit(
        rows=training,
        features=features,
        settings=BagSettings(parameters, tuning.plain_options),
        context=Context(backend, n_threads),
        held_out=None if rows[1] is None else started(rows[1]),
        allowed=~features.mask(lambda block: isinstance(block, HiddenUnits)),
    ).ensemble()
