"""Growing the buckets and trees that a stream calls for, which no change of the leaves can give.

A model tries to grow when the rows that it has seen have doubled, when a column's values vary
beyond its buckets, or when its errors have become unusual. It grows trees on the older of its
recent rows, and keeps them only if they clearly lower the loss on the newest. After a failure it
waits twice as long.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gbtrees.backends.protocol import Backend
from gbtrees.data.table import Table
from gbtrees.features.block import BucketBlock, NewFeatures
from gbtrees.features.edges import column_edges
from gbtrees.features.feature_set import FeatureSet
from gbtrees.features.kinds.calendar import PART_NAMES, CalendarParts
from gbtrees.features.kinds.columns import Values
from gbtrees.features.kinds.statistic import Statistics
from gbtrees.model.editing import add_features, append_trees, put_beneath_gate, remove_features
from gbtrees.model.model import Model
from gbtrees.model.record import Stream
from gbtrees.ops.arrays import Array
from gbtrees.ops.trees.ensemble import FEATURE, LEFT, RIGHT
from gbtrees.tasks.losses.base import Loss
from gbtrees.training.dataset import Part
from gbtrees.training.online.leaf_updates import boost_further, in_model_units
from gbtrees.training.online.stream_rows import RecentRows

MOST_TREES = 2_000  # that are grown in all
MOST_COPIES = 8  # of a feature, each with its own buckets

_SCHEDULE: dict[str, Any] = {"learning_rate": 0.25, "early_stopping": True, "n_iter_no_change": 6}
_MOST_TREES_AT_ONCE = 100
_FEWEST_ROWS, _LEAST_WAIT, _LATEST_ROWS = 32, 128, 512
_CHECKED_ROWS = 128  # the latest, in which a column's values are looked at
_HELD_SHARE = 0.25
_LEAST_IMPROVEMENT = 2.0  # standard errors
_UNUSUAL = 10.0  # times the usual squared gradient
_FEWEST_BEYOND, _SHARE_BEYOND = 8, 0.1  # of the rows
_ROWS_PER_KEY = 30  # with fewer, a row that was taken in sees its own target in the statistics


def stream_of(model: Model, n_rows: int | None = None) -> Stream:
    """Return the model's place in its stream, which starts with the `n_rows` of its fit."""
    if model.record.stream is not None:
        return model.record.stream
    n_rows = n_rows or int(model.covers[0])
    return Stream(n_rows, n_rows, _LEAST_WAIT, 0, _mean_square(model))


def grow_as_needed(
    model: Model, recent: RecentRows, n_new: int, loss: Loss, backend: Backend, n_threads: int
) -> Model:
    """Return `model`, perhaps with more trees. The last `n_new` of its rows have just come."""
    stream = stream_of(model)
    n_since = stream.n_seen - stream.n_tried
    n_rows = min(n_since, recent.n_rows)
    if n_rows < _FEWEST_ROWS or stream.n_grown >= MOST_TREES:
        return model
    if n_since < stream.n_tried:
        n_rows = min(n_rows, max(_LATEST_ROWS, n_new))
        is_due = n_since >= stream.n_to_wait and n_since % _LEAST_WAIT < n_new
        is_unusual = _mean_square(model) > _UNUSUAL * stream.usual_square > 0
        if not (
            is_due and (is_unusual or _has_left_buckets(model, recent.latest(_CHECKED_ROWS).table))
        ):
            return model
    loss = loss.linked(model.link)
    data = in_model_units(recent.latest(n_rows), model, loss)
    n_trees = min(_MOST_TREES_AT_ONCE, MOST_TREES - stream.n_grown)
    if (grown := _grown(model, data, loss, backend, n_threads, n_trees)) is None:
        usual = max(stream.usual_square, _mean_square(model))
        stream = stream._replace(n_to_wait=min(2 * stream.n_to_wait, 2**60), usual_square=usual)
    else:
        n_grown = stream.n_grown + len(grown.rounds) - len(model.rounds)
        stream = stream._replace(n_to_wait=_LEAST_WAIT, n_grown=n_grown)
    return (grown or model).with_record(stream=stream._replace(n_tried=stream.n_seen))


def _mean_square(model: Model) -> float:
    return (
        model.record.recent.squares / model.record.recent.rows if model.record.recent.rows else 0.0
    )


def _has_left_buckets(model: Model, table: Table) -> bool:
    if table.sparse is not None:
        return False
    starts = model.features.edge_starts
    edges = np.append(model.features.edges, np.nan)
    if not (blocks := list(model.features.of_kind(Values))):
        return False
    own = np.concatenate([ids for _, ids in blocks])
    columns = np.concatenate([block.columns for block, _ in blocks])
    has_edges = starts[own + 1] > starts[own]
    ends = np.full((2, len(table.schema.columns)), np.nan)
    np.fmin.at(ends[0], columns, edges[np.where(has_edges, starts[own], -1)])
    np.fmax.at(ends[1], columns, edges[np.where(has_edges, starts[own + 1] - 1, -1)])
    columns = np.unique(columns)
    first, last = ends[:, columns]
    return bool(_vary_beyond(table.block(slice(None))[columns], first, last, model).any())


def _vary_beyond(values: Array, first: Array, last: Array, model: Model) -> Array:
    """Return, for each row of `values`, whether many of them differ within an outermost bucket.

    `first` and `last` are its outermost edges, or NaN if it has none.
    """
    share = max(_SHARE_BEYOND, 2 / model.record.parameters.max_bins)
    least = np.maximum(_FEWEST_BEYOND, share * values.shape[1] * ~np.isnan(last))
    ordered, rows = np.sort(values, axis=1), np.arange(len(values))
    n_present = (~np.isnan(ordered)).sum(axis=1)
    n_low, n_not_high = ((ordered <= edge[:, None]).sum(axis=1) for edge in (first, last))
    varies = np.zeros(len(values), bool)
    for start, stop in ((0, n_low), (n_not_high, n_present)):
        middle = ordered[rows, ((start + stop) // 2).clip(max=values.shape[1] - 1)]
        varies |= stop - start - (ordered == middle[:, None]).sum(axis=1) >= least
    return varies


def _grown(
    model: Model, data: Part, loss: Loss, backend: Backend, n_threads: int, n_trees: int
) -> Model | None:
    """Return the model with more trees and the buckets that they use, or None if none help."""
    n_older = len(data) - round(_HELD_SHARE * len(data))
    if data.groups is not None:
        n_older = int((data.groups == data.groups[n_older]).argmax())
    if not n_older:
        return None
    older, newest = data.take(np.arange(n_older)), data.take(np.arange(n_older, len(data)))
    added, gate = _new_buckets(model, data.table)
    wider = add_features(model, added)
    first = model.features.n_direct
    features = _without_own_targets(wider.features)
    trees = boost_further(
        wider,
        features,
        (older, newest),
        loss,
        backend,
        n_threads,
        _SCHEDULE | {"n_estimators": n_trees},
    )
    if gate is not None and not model.record.constraints.groups:
        place, high = gate
        split = (first + place, int(high < 0), abs(high))
        trees = put_beneath_gate(trees, split, RIGHT if high > 0 else LEFT, int(model.covers[0]))
    unused = np.setdiff1d(first + np.arange(len(added)), trees.trees.nodes[:, FEATURE])
    grown = remove_features(append_trees(wider, trees), unused)
    return grown if _is_better(grown, model, newest, loss, n_threads) else None


def _new_buckets(model: Model, table: Table) -> tuple[list[NewFeatures], tuple[int, int] | None]:
    """Return copies of the features that these rows would bucket much better, and their edges.

    If the rows all lie beyond one's old edges, it gets an edge between them and the old rows. Its
    place in the list is then also returned, with the last bucket that goes left, negated if the
    new rows do.
    """
    features, max_bins = model.features, model.record.parameters.max_bins
    old: dict[tuple[int, ...], list[Array]] = {}  # by column, and for a part of a date that part
    for f in range(features.n_direct):
        block, i = features.locate(f)
        if isinstance(block, Values | CalendarParts):
            key = tuple(int(field[i]) for field in block.to_arrays().values())
            old.setdefault(key, []).append(features.edges_of(f))
    for j, column in enumerate(features.schema.columns):
        if column.kind == "number" and not column.is_id:  # it may have been screened out
            old.setdefault((j,), [np.empty(0)])
        has_parts = (
            model.record.parameters.derived_features and model.record.constraints.may_combine([j])
        )
        for part in PART_NAMES if has_parts and column.kind == "datetime" else ():
            old.setdefault((j, part), [np.empty(0)])
    added: list[NewFeatures] = []
    gate = None
    for definition, copies in old.items() if table.sparse is None else ():
        block = (Values if len(definition) == 1 else CalendarParts).of([definition])
        values, known = block.values_of(table, 0), np.concatenate(copies)
        first, last = (known.min(), known.max()) if len(known) else (np.nan, np.nan)
        own = column_edges(values.copy(), max(max_bins - 1, 2))
        has_left = _vary_beyond(values[None], np.array([first]), np.array([last]), model)[0]
        if len(copies) >= MOST_COPIES or not (has_left or len(own) > 2 * len(known)):
            continue
        least, most = np.fmin.reduce(values), np.fmax.reduce(values)
        if gate is None and max_bins > 2 and (least > last or most < first):
            side = int(least > last)
            between = np.nextafter(last / 2 + least / 2, -np.inf) if side else most / 2 + first / 2
            own = np.union1d(own, [between])
            gate = len(added), 1 if side else -len(own)
        added.append(NewFeatures(block, [own]))
    return added, gate


def _without_own_targets(features: FeatureSet) -> FeatureSet:
    """Return features in which statistics of few rows, and scores made of them, have one bucket."""
    is_hidden = features.mask(
        lambda block: isinstance(block, Statistics) and block.counts.mean() < _ROWS_PER_KEY
    )
    is_hidden |= features.mask(lambda block: isinstance(block, BucketBlock)) & is_hidden.any()
    return features.with_edges(dict.fromkeys(np.flatnonzero(is_hidden).tolist(), np.empty(0)))


def _is_better(new: Model, old: Model, data: Part, loss: Loss, n_threads: int) -> bool:
    """Each row's change of loss is taken from its gradients at both ends, which any loss has."""
    logits: Sequence[Array] = [data.logits(model, n_threads) for model in (new, old)]
    gradients = sum(data.derivatives(loss, own)[0].astype(np.float64) for own in logits)
    gains = (gradients * (logits[1] - logits[0])).sum(axis=1)
    return bool(gains.mean() > _LEAST_IMPROVEMENT * gains.std() / len(gains) ** 0.5)
