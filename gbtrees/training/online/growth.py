"""Growing the buckets and trees that a stream calls for, which no change of the leaves can give.

A model tries to grow when the rows that it has seen have doubled, when a column's values vary
beyond its buckets, or when its errors have become unusual. It grows trees on the older of its
recent rows, and keeps them only if they clearly lower the loss on the newest. After a failure it
waits twice as long.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gbtrees.backends.protocol import Backend
from gbtrees.data.table import Table
from gbtrees.features.edges import edges_of
from gbtrees.features.feature_set import Definition, Features
from gbtrees.model.editing import append_trees, insert_features
from gbtrees.model.model import Model
from gbtrees.model.record import Stream
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import CALENDAR, CALENDAR_PARTS, LOOKUP, SCORE, VALUE
from gbtrees.ops.trees.ensemble import FEATURE, LEAF, LEFT, RIGHT, widened
from gbtrees.tasks.losses.base import Loss
from gbtrees.training.dataset import Dataset
from gbtrees.training.featurizer import values_of
from gbtrees.training.grower import Tree
from gbtrees.training.online.leaves import boost_further, in_model_units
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
    definitions, starts = model.features.definitions, model.features.edge_starts
    edges = np.append(model.features.edges, np.nan)
    own = np.flatnonzero(definitions[:, 0] == VALUE)
    columns, has_edges = definitions[own, 1], starts[own + 1] > starts[own]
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
    model: Model, data: Dataset, loss: Loss, backend: Backend, n_threads: int, n_trees: int
) -> Model | None:
    """Return the model with more trees and the buckets that they use, or None if none help."""
    n_older = len(data) - round(_HELD_SHARE * len(data))
    if data.groups is not None:
        n_older = int((data.groups == data.groups[n_older]).argmax())
    if not n_older:
        return None
    older, newest = data.take(np.arange(n_older)), data.take(np.arange(n_older, len(data)))
    definitions, edges, gate = _new_buckets(model, data.table)
    wider, first = insert_features(model, definitions, edges)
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
        n_old_rows = int(model.covers[0])
        trees = [_gated(tree, first + gate[0], gate[1], n_old_rows) for tree in trees]
    # Only the new features that the trees test are kept, so those after them move up.
    tested = np.concatenate([tree.nodes[:, FEATURE] for tree in trees])
    is_used = np.isin(first + np.arange(len(definitions)), tested)
    for tree in trees:
        ids = tree.nodes[:, FEATURE]
        ids -= (first + np.flatnonzero(~is_used)).searchsorted(ids).astype(ids.dtype)
    used = np.flatnonzero(is_used)
    grown = insert_features(model, [definitions[i] for i in used], [edges[i] for i in used])[0]
    grown = append_trees(grown, trees, _SCHEDULE["learning_rate"])
    return grown if _is_better(grown, model, newest, loss, n_threads) else None


def _new_buckets(
    model: Model, table: Table
) -> tuple[list[Definition], list[Array], tuple[int, int] | None]:
    """Return copies of the features that these rows would bucket much better, and their edges.

    If the rows all lie beyond one's old edges, it gets an edge between them and the old rows. Its
    place in the list is then also returned, with that edge's split as `_gated` takes it.
    """
    features, max_bins = model.features, model.record.parameters.max_bins
    old: dict[Definition, list[Array]] = {}
    for f, (kind, j, part) in enumerate(features.definitions.tolist()):
        if kind in (VALUE, CALENDAR):
            old.setdefault((kind, j, part), []).append(features.edges_of(f))
    for j, column in enumerate(features.schema.columns):
        if column.kind == "number" and not column.is_id:  # it may have been screened out
            old.setdefault((VALUE, j, 0), [np.empty(0)])
        has_parts = (
            model.record.parameters.derived_features and model.record.constraints.may_combine([j])
        )
        for part in CALENDAR_PARTS if has_parts and column.kind == "datetime" else ():
            old.setdefault((CALENDAR, j, part), [np.empty(0)])
    definitions: list[Definition] = []
    edges, gate = [], None
    for definition, copies in old.items() if table.sparse is None else ():
        values, known = values_of(table, definition, slice(None)), np.concatenate(copies)
        first, last = (known.min(), known.max()) if len(known) else (np.nan, np.nan)
        own = edges_of(values.copy(), max(max_bins - 1, 2))
        has_left = _vary_beyond(values[None], np.array([first]), np.array([last]), model)[0]
        if len(copies) >= MOST_COPIES or not (has_left or len(own) > 2 * len(known)):
            continue
        least, most = np.fmin.reduce(values), np.fmax.reduce(values)
        if gate is None and max_bins > 2 and (least > last or most < first):
            side = int(least > last)
            between = np.nextafter(last / 2 + least / 2, -np.inf) if side else most / 2 + first / 2
            own = np.union1d(own, [between])
            gate = len(definitions), 1 if side else -len(own)
        definitions.append(definition)
        edges.append(own)
    return definitions, edges, gate


def _gated(tree: Tree, feature: int, high: int, n_old_rows: int) -> Tree:
    """Return `tree` beneath a split that gives 0 to the range of the model's earlier rows.

    Buckets up to ``abs(high)`` go left. The earlier rows are there if `high` is positive.
    """
    order = np.r_[0, 0, np.arange(len(tree.nodes))]
    nodes, values, accumulators, covers, gains = (array[order] for array in tree)
    nodes[:, [LEFT, RIGHT]] += 2 * (nodes[:, [LEFT]] >= 0)
    leaf = 1 if high > 0 else 2
    nodes[0], nodes[leaf] = widened(
        [(feature, int(high < 0), abs(high), 1, 2), LEAF], nodes.shape[1]
    )
    values[[0, leaf]], gains[[0, leaf]] = 0, 0
    covers[[0, leaf]] = covers[0] + n_old_rows, n_old_rows
    return Tree(nodes, values, accumulators, covers, gains)


def _without_own_targets(features: Features) -> Features:
    """Return features in which statistics of few rows, and scores made of them, have one bucket."""
    kinds, sources, _ = features.definitions.T
    thin = [i for i, e in enumerate(features.encoders) if e.counts.mean() < _ROWS_PER_KEY]
    is_hidden = ((kinds == LOOKUP) & np.isin(sources, thin)) | ((kinds == SCORE) & bool(thin))
    sizes = np.diff(features.edge_starts)
    return replace(
        features,
        edges=features.edges[np.repeat(~is_hidden, sizes)],
        edge_starts=np.cumsum([0, *sizes * ~is_hidden], dtype=np.int64),
    )


def _is_better(new: Model, old: Model, data: Dataset, loss: Loss, n_threads: int) -> bool:
    """Each row's change of loss is taken from its gradients at both ends, which any loss has."""
    logits: Sequence[Array] = [data.logits(model, n_threads) for model in (new, old)]
    gradients = sum(data.derivatives(loss, own)[0].astype(np.float64) for own in logits)
    gains = (gradients * (logits[1] - logits[0])).sum(axis=1)
    return bool(gains.mean() > _LEAST_IMPROVEMENT * gains.std() / len(gains) ** 0.5)
