"""Growing the trees that a stream calls for, which no change of the leaves can give.

A model tries when its rows have doubled, when its errors have risen, or when a column has left its
buckets. It grows trees on the older of its recent rows, and stops them on the newest. Those rows
may share one day's luck, so the trees only go on trial: later batches give them their weight. After
a failure the model waits twice as long.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from gbtrees.features.block import BucketBlock
from gbtrees.features.kinds.hidden_units import HiddenUnits
from gbtrees.features.kinds.statistic import Statistics
from gbtrees.model.editing import (
    add_features,
    append_trees,
    put_beneath_gate,
    remove_features,
    take_trees,
)
from gbtrees.model.ensemble import Ensemble
from gbtrees.model.model import Model
from gbtrees.model.stream import Evidence, Growth
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import derive_key
from gbtrees.ops.trees.ensemble import FEATURE
from gbtrees.tasks.losses.base import Loss
from gbtrees.training.config import Context
from gbtrees.training.dataset import Dataset, Part
from gbtrees.training.learners.trees import quick_fit
from gbtrees.training.online.leaf_updates import (
    Update,
    candidates_of,
    in_model_units,
    with_candidates,
)
from gbtrees.training.online.new_buckets import find_new_buckets, has_left_buckets
from gbtrees.training.online.stream_rows import RecentRows
from gbtrees.training.plan import BagSettings
from gbtrees.training.training_set import TrainingSet
from gbtrees.training.tuning import StreamSettings, Tuning


def growth_of(model: Model, settings: StreamSettings, n_rows: int | None = None) -> Growth:
    """Return the model's place in its stream, which starts with the `n_rows` of its fit."""
    learning = model.record.learning
    if learning.growth is not None:
        return learning.growth
    n_rows = n_rows or int(model.covers[0])
    return Growth(n_rows, n_rows, settings.least_wait, 0, learning.pace.mean_square)


def grow_as_needed(model: Model, recent: RecentRows, n_new: int, update: Update) -> Model:
    """Return `model`, perhaps with trees on trial. The last `n_new` of its rows have just come."""
    settings = update.settings
    growth = growth_of(model, settings)
    if not (n_rows := _rows_to_grow_on(model, recent, n_new, settings)):
        return model
    loss = update.loss.linked(model.link)
    model, n_dropped = _end_trial(model, settings)
    n_grown = growth.n_grown - n_dropped
    n_trees = min(settings.parameters["n_estimators"], settings.most_trees - n_grown)
    rows = in_model_units(recent.latest(n_rows), model, loss)
    grown = _grow(model, rows, loss, n_trees, update) if n_trees > 0 else None
    n_to_wait = settings.least_wait
    if grown is None or n_dropped:
        n_to_wait = min(2 * growth.n_to_wait, settings.most_wait)
    growth = Growth(
        n_seen=growth.n_seen,
        n_tried=growth.n_seen,
        n_to_wait=n_to_wait,
        n_grown=n_grown + len((grown or model).rounds) - len(model.rounds),
        usual_square=growth.usual_square,
    )
    if grown is None:  # such errors are then beyond help, and no longer a reason to try
        growth = growth._replace(usual_square=model.record.learning.pace.mean_square)
    return (grown or model).with_learning(growth=growth)


def boost_further(
    model: Model,
    rows: Part,
    held_out: Part | None,
    loss: Loss,
    context: Context,
    changes: dict[str, Any],
    is_hidden: Array | bool = False,
) -> Ensemble:
    """Return trees that are boosted on from the model's own logits.

    `changes` are to the fit's parameters, and `is_hidden` masks features.
    """
    link = model.link

    def started(part: Part) -> Dataset:
        moved = (model.predictor.logits(part.table, context.n_threads) - link.base) * link.scale
        offsets = moved if part.offsets is None else moved + part.offsets
        return Dataset.of(replace(part, offsets=offsets))

    parameters = replace(model.record.parameters, n_bags=1, variants=None, **changes)
    tuning = Tuning()
    training = TrainingSet(
        data=started(rows),
        loss=loss,
        link=link,
        constraints=model.record.constraints,
        tuning=tuning,
        key=derive_key(model.record.seed, len(model.rounds)),
        max_bins=parameters.max_bins,
        most_threads=context.n_threads,
        weight_unit=max(model.record.mean_weight, 1),
        has_fixed_features=True,
    )
    is_hidden = is_hidden | model.features.mask(lambda block: isinstance(block, HiddenUnits))
    bag = quick_fit(
        rows=training,
        features=model.features,
        settings=BagSettings(parameters, tuning.plain_options),
        context=context,
        held_out=None if held_out is None else started(held_out),
        allowed=None if np.all(is_hidden) else np.logical_not(is_hidden),
    )
    return bag.ensemble()


def _rows_to_grow_on(model: Model, recent: RecentRows, n_new: int, settings: StreamSettings) -> int:
    """Return how many of the latest rows call for new trees, or 0."""
    growth = growth_of(model, settings)
    n_since = growth.n_seen - growth.n_tried
    n_rows = min(n_since, recent.n_rows)
    if n_rows < settings.fewest_rows:
        return 0
    if n_since >= growth.n_tried:
        return recent.n_rows
    if n_since < growth.n_to_wait or n_since % settings.least_wait >= n_new:
        return 0
    has_risen = model.record.learning.pace.mean_square > settings.rise * growth.usual_square
    if has_risen or has_left_buckets(model, recent.latest(settings.least_wait).table, settings):
        return min(n_rows, max(settings.latest_rows, n_new))
    return 0


def _end_trial(model: Model, settings: StreamSettings) -> tuple[Model, int]:
    """Give the trees on trial to every pace, or drop them. Also return how many were dropped."""
    candidates = candidates_of(model, settings)
    if not len(candidates.trial):
        return model, 0
    nodes = candidates.trial_nodes
    weight = candidates.trial_evidence.weights[1]
    tables = candidates.tables.copy()
    tables[1:, nodes] = np.float32(weight) * candidates.trial
    n_trees = len(model.rounds)
    if weight < settings.least_trial_weight:
        roots = model.trees.starts[:-1]
        model = take_trees(model, np.flatnonzero((roots < nodes.start) | (roots >= nodes.stop)))
        model = replace(
            model, rounds=np.unique(model.rounds, return_inverse=True)[1].astype(np.int32)
        )
        tables = np.delete(tables, nodes, axis=1)
    ended = replace(candidates, tables=tables, trial_start=tables.shape[1], trial=tables[0, :0])
    return with_candidates(model, ended), n_trees - len(model.rounds)


def _grow(model: Model, rows: Part, loss: Loss, n_trees: int, update: Update) -> Model | None:
    """Return the model with trees on trial and the buckets that they use, or None if none help."""
    settings = update.settings
    n_older = len(rows) - round(settings.held_share * len(rows))
    if rows.groups is not None and not loss.is_of_rows:
        n_older = int((rows.groups == rows.groups[n_older]).argmax())
    if not n_older:
        return None
    newest = rows.take(np.arange(n_older, len(rows)))
    added, gate = find_new_buckets(model, rows.table, settings)
    wider = add_features(model, added)
    trees = boost_further(
        model=wider,
        rows=rows.take(np.arange(n_older)),
        held_out=newest,
        loss=loss,
        context=Context(update.local, update.n_threads),
        changes=settings.parameters | {"n_estimators": n_trees},
        is_hidden=_has_seen_own_target(wider, settings),
    )
    if gate is not None and not model.record.constraints.groups:
        trees = put_beneath_gate(trees, gate.split, gate.side, int(model.covers[0]))
    logits = newest.logits(model, update.n_threads)
    changes = trees.predictor.logits(newest.table, update.n_threads) - model.link.base
    if not _helps(changes, logits, newest, loss, settings):
        return None

    unused = np.setdiff1d(
        model.features.n_direct + np.arange(len(added)), trees.trees.nodes[:, FEATURE]
    )
    grown = remove_features(append_trees(wider, trees), unused)
    weight = settings.first_trial_weight
    candidates = replace(
        candidates_of(model, settings).extended(0 * grown.trees.values),
        trial_start=len(model.trees.values),
        trial=trees.trees.values,
        trial_evidence=Evidence.of([1 - weight, weight]),
    )
    return with_candidates(grown, candidates)


def _has_seen_own_target(model: Model, settings: StreamSettings) -> Array:
    """Mask statistics of few rows, which have taken in the recent ones, and scores of them."""
    features = model.features
    is_thin = features.mask(
        lambda block: isinstance(block, Statistics) and block.counts.mean() < settings.rows_per_key
    )
    return is_thin | (features.mask(lambda block: isinstance(block, BucketBlock)) & is_thin.any())


def _helps(changes: Array, logits: Array, rows: Part, loss: Loss, settings: StreamSettings) -> bool:
    """Each row's change of loss is taken from its gradients at both ends, which any loss has."""
    gradients = sum(rows.derivatives(loss, x)[0].astype(float) for x in (logits, logits + changes))
    gains = -(gradients * changes).sum(axis=1)
    return bool(gains.mean() > settings.least_improvement * gains.std() / len(gains) ** 0.5)
