"""New buckets, for columns whose values in new rows lie beyond or between the old ones."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gbtrees.data.libraries import sparse
from gbtrees.data.table import ALL, Table
from gbtrees.features.block import NewFeatures
from gbtrees.features.bucketizer import is_sparse_enough
from gbtrees.features.edges import column_edges, sparse_edges
from gbtrees.features.kinds.calendar import PART_NAMES, CalendarParts
from gbtrees.features.kinds.columns import Values
from gbtrees.model.editing import add_features
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.ops.edges import round_edges
from gbtrees.ops.trees.ensemble import FEATURE, LEFT, RIGHT
from gbtrees.training.tuning import StreamSettings


class Gate(NamedTuple):
    """A split that parts some new rows from all the old ones, which new trees then leave alone."""

    split: tuple[int, int, int]  # its feature, low and high
    side: int  # of the new rows


def has_left_buckets(model: Model, table: Table, settings: StreamSettings) -> bool:
    """Return whether some column's values vary within its outermost bucket."""
    if table.sparse is not None or not (blocks := list(model.features.of_kind(Values))):
        return False
    starts = model.features.edge_starts
    edges = np.append(model.features.edges, np.nan)
    features = np.concatenate([ids for _, ids in blocks])
    columns = np.concatenate([block.columns for block, _ in blocks])
    has_edges = starts[features + 1] > starts[features]
    ends = np.full((2, columns.max() + 1), np.nan)
    np.fmin.at(ends[0], columns, edges[np.where(has_edges, starts[features], -1)])
    np.fmax.at(ends[1], columns, edges[np.where(has_edges, starts[features + 1] - 1, -1)])
    columns = np.unique(columns)
    values = table.block(slice(None))[columns]
    return bool(_vary_beyond(values, ends[:, columns], model, settings).any())


def add_new_buckets(model: Model, table: Table, settings: StreamSettings) -> Model:
    """Return a model that predicts the same, but on whose buckets trees can tell these rows apart.

    An imported model needs them most, since its only edges are the thresholds of its trees.
    """
    features = model.features
    if not _is_mostly_zeros(model, table):
        return add_features(model, find_new_buckets(model, table, settings)[0])
    if not features.are_the_columns:
        return model
    # A copy of a column would make sparse rows dense, so only one that no tree tests gets edges.
    matrix = sparse.csr_array(table.block(ALL).T) if table.sparse is None else table.sparse
    edges = sparse_edges(matrix, model.record.parameters.max_bins)
    untested = np.setdiff1d(np.flatnonzero(features.n_buckets == 2), model.trees.nodes[:, FEATURE])
    return replace(model, features=features.with_edges({j: edges[j] for j in untested.tolist()}))


def find_new_buckets(
    model: Model, table: Table, settings: StreamSettings
) -> tuple[list[NewFeatures], Gate | None]:
    """Return copies of the features that these rows would bucket much better.

    If the rows all lie beyond one's old edges, it gets an edge between them and the old rows, and
    that is returned as a gate.
    """
    if _is_mostly_zeros(model, table):
        return [], None
    max_bins = model.record.parameters.max_bins
    added: list[NewFeatures] = []
    gate = None
    for definition, copies in _edges_by_definition(model).items():
        block = (Values if len(definition) == 1 else CalendarParts).of([definition])
        values = block.values_of(table, 0)
        known = np.concatenate(copies)
        first, last = (known.min(), known.max()) if len(known) else (np.nan, np.nan)
        edges = column_edges(values.copy(), max(max_bins - 1, 2))
        has_left = _vary_beyond(values[None], np.array([[first], [last]]), model, settings)[0]
        if len(copies) >= settings.most_copies or not (has_left or len(edges) > 2 * len(known)):
            continue
        feature = model.features.n_direct + len(added)
        least = np.fmin.reduce(values)
        most = np.fmax.reduce(values)
        if gate is None and max_bins > 2 and least > last:
            edges = np.union1d(edges, _round_edge(last, least))
            gate = Gate((feature, 0, 1), RIGHT)
        elif gate is None and max_bins > 2 and most < first:
            edges = np.union1d(edges, _round_edge(most, first))
            gate = Gate((feature, 1, len(edges)), LEFT)
        added.append(NewFeatures(block, [edges]))
    return added, gate


def _round_edge(below: float, above: float) -> Array:
    """Return one edge between an old edge and a row's value, which their midpoint would reveal."""
    edge = np.array([max(np.nextafter(below / 2 + above / 2, -np.inf), below)])
    round_edges(np.array([below, above]), edge)
    return edge


def _is_mostly_zeros(model: Model, table: Table) -> bool:
    """Return whether some rows are sparse, or are the dense form of what the model takes sparse."""
    if table.sparse is not None or not model.features.are_the_columns:
        return table.sparse is not None
    n_entries = int(np.count_nonzero(table.block(ALL)))
    return is_sparse_enough(n_entries, table.n_rows, len(model.schema.columns))


def _edges_by_definition(model: Model) -> dict[tuple[int, ...], list[Array]]:
    """Return the edges of each copy of a column, or of a column and a part of its dates."""
    features = model.features
    edges: dict[tuple[int, ...], list[Array]] = {}
    for feature in range(features.n_direct):
        block, i = features.locate(feature)
        if isinstance(block, Values | CalendarParts):
            definition = tuple(int(field[i]) for field in block.to_arrays().values())
            edges.setdefault(definition, []).append(features.edges_of(feature))
    record = model.record
    for j, column in enumerate(features.schema.columns):
        has_parts = record.parameters.derived_features and record.constraints.may_combine([j])
        for part in PART_NAMES if has_parts and column.kind == "datetime" else []:
            edges.setdefault((j, part), [np.empty(0)])  # it may not have varied in the fit
        if column.kind == "number" and not column.is_id:
            edges.setdefault((j,), [np.empty(0)])
    return edges


def _vary_beyond(values: Array, ends: Array, model: Model, settings: StreamSettings) -> Array:
    """Return, for each row of `values`, whether many of them differ within an outermost bucket.

    `ends` are the first edges and the last ones, or NaN where there are none.
    """
    share = max(settings.share_beyond, 2 / model.record.parameters.max_bins)
    least = np.maximum(settings.fewest_beyond, share * values.shape[1] * ~np.isnan(ends[1]))
    ordered = np.sort(values, axis=1)
    n_present = (~np.isnan(ordered)).sum(axis=1)
    n_low, n_not_high = (ordered <= ends[:, :, None]).sum(axis=2)
    varies = np.zeros(len(values), bool)
    for start, stop in ((0, n_low), (n_not_high, n_present)):
        middle = ordered[
            np.arange(len(values)), ((start + stop) // 2).clip(max=values.shape[1] - 1)
        ]
        varies |= stop - start - (ordered == middle[:, None]).sum(axis=1) >= least
    return varies
