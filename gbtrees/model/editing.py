"""Changes to a model's trees: adding, cutting and ordering them, and joining a forecast on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gbtrees.features.feature_set import Definition, Features
from gbtrees.model.forecast import Forecast
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.features import SCORE
from gbtrees.ops.runtime.kernels import Scalar, inlined, kernel
from gbtrees.ops.trees.ensemble import FEATURE, HIGH, LEAF, LEFT, RIGHT, Trees, join_nodes, widened

_PER_NODE = ("accumulators", "covers", "gains")


def append_trees(model: Model, new: Sequence[Sequence[Array]], weight: float) -> Model:
    """Add trees of this weight in the whole ensemble, as further rounds of the longest member.

    Each is its nodes, values, accumulators, covers and gains.
    """
    trees, n_new = model.trees, len(new)
    nodes, values, accumulators, covers, gains = zip(*new, strict=True)

    def joined(old: Array, more: Sequence[Array]) -> Array:
        return np.concatenate([old, *more], dtype=old.dtype)

    starts = trees.starts[-1] + np.cumsum([*map(len, nodes)])
    weights = joined(trees.weights, [np.full(n_new, weight)])
    return replace(
        model,
        trees=Trees(
            joined(trees.starts, [starts]),
            weights,
            join_nodes([trees.nodes, *nodes]),
            joined(trees.values, values),
        ),
        accumulators=joined(model.accumulators, accumulators),
        covers=joined(model.covers, covers),
        gains=joined(model.gains, gains),
        rounds=joined(model.rounds, [model.n_rounds + np.arange(n_new)]),
        members=joined(model.members, [np.full(n_new, model.members[-1])]),
        rates=joined(model.rates, [np.full(n_new, weight * len(np.unique(model.members)))]),
    )


def insert_features(
    model: Model, definitions: Sequence[Definition], edges: Sequence[Array]
) -> tuple[Model, int]:
    """Add features before the scores, which must come last. Also return the first one's number."""
    features, n = model.features, len(definitions)
    first, starts = int((features.definitions[:, 0] != SCORE).sum()), features.edge_starts
    if not n:
        return model, first
    sizes = np.insert(np.diff(starts), first, [len(own) for own in edges])
    features = replace(
        features,
        definitions=np.insert(features.definitions, first, definitions, axis=0),
        edges=np.insert(features.edges, starts[first], np.concatenate(edges)),
        edge_starts=np.cumsum([0, *sizes], dtype=np.int64),
    )
    nodes = model.trees.nodes.copy()
    nodes[nodes[:, FEATURE] >= first, FEATURE] += n
    return replace(model, features=features, trees=model.trees._replace(nodes=nodes)), first


def keep_nodes(model: Model, is_kept: Array) -> Model:
    """Without the other nodes, which must be whole subtrees below what are now leaves.

    A tree that is left with one node is added to the base logits, unless all are.
    """
    trees, is_kept = model.trees, is_kept.copy()
    is_dead = np.add.reduceat(is_kept, trees.starts[:-1], dtype=np.int64) == 1
    is_dead[0] &= not is_dead.all()
    roots = trees.starts[:-1][is_dead]
    constant = (trees.weights[is_dead, None] * trees.values[roots]).sum(axis=0, dtype=np.float64)
    members = model.members[~is_dead]
    rounds = (np.cumsum(members[:, None] == np.unique(members), axis=0) - 1)[
        np.arange(len(members)), np.unique(members, return_inverse=True)[1]
    ]
    order = np.lexsort((members, rounds))
    kept_trees = np.flatnonzero(~is_dead)[order]
    parts = [
        a + np.flatnonzero(is_kept[a:b]) for a, b in trees.starts[np.c_[kept_trees, kept_trees + 1]]
    ]
    old, sizes = np.concatenate(parts), [*map(len, parts)]
    starts, new_ids = np.cumsum([0, *sizes], dtype=np.int64), np.zeros(len(is_kept), np.int32)
    new_ids[old] = np.arange(len(old)) - np.repeat(starts[:-1], sizes)
    nodes, old_roots = trees.nodes[old], np.repeat(trees.starts[kept_trees], sizes)
    for side in (LEFT, RIGHT):
        nodes[:, side] = np.where(nodes[:, FEATURE] >= 0, new_ids[old_roots + nodes[:, side]], -1)
    weights = trees.weights[kept_trees]
    share = len(np.unique(members)) / len(np.unique(model.members))
    return replace(
        model,
        link=model.link._replace(base=(model.link.base + constant).astype(np.float32)),
        trees=Trees(starts, weights, nodes, trees.values[old]),
        accumulators=model.accumulators[old],
        covers=model.covers[old],
        gains=np.where(nodes[:, FEATURE] >= 0, model.gains[old], 0),
        rounds=rounds[order].astype(np.int32),
        members=members[order],
        rates=model.rates[kept_trees] * share,
    )


def restore_order(model: Model, values: Array, accumulators: Array, directions: Array) -> None:
    """Clip new leaf `values`, in place, until the trees are monotone in `directions` again.

    Where the leaves on the two sides of a split overlap, both are clipped at the point that moves
    them least. Unlike fixed bounds, that lets the whole of a tree follow a drift.
    """
    if directions.any():
        size = np.diff(model.trees.starts).max()
        scratch = np.empty((size, 2), np.float32), np.empty((2, size), np.int32)
        _restore_order(model.trees._replace(values=values), accumulators, directions, *scratch)


@inlined
def _list_leaves(nodes: Array, root: int, listed: Array) -> int:
    listed[0], n_listed, i = root, 1, 0
    while i < n_listed:
        node = listed[i]
        if nodes[node, LEFT] < 0:
            i += 1
        else:
            listed[i], listed[n_listed] = nodes[node, LEFT], nodes[node, RIGHT]
            n_listed += 1
    return n_listed


@inlined
def _part(
    values: Array, weights: Array, lower: Array, upper: Array, low: Scalar, high: Scalar
) -> float:
    """Clip the leaves `lower` and `upper` at the best point of their overlap, and return that."""
    for _ in range(12):
        middle, pull = np.float32((low + high) / 2), 0.0
        for leaf in lower:
            pull += np.sqrt(weights[leaf, 0]) * max(values[leaf, 0] - middle, 0)
        for leaf in upper:
            pull += np.sqrt(weights[leaf, 0]) * min(values[leaf, 0] - middle, 0)
        low, high = (middle, high) if pull > 0 else (low, middle)
    for leaf in lower:
        values[leaf, 0] = min(values[leaf, 0], low)
    for leaf in upper:
        values[leaf, 0] = max(values[leaf, 0], low)
    return low


@kernel
def _restore_order(
    trees: Trees,
    accumulators: Array2[np.float32],
    directions: Array1[np.int8],
    ranges: Array2[np.float32],
    listed: Array2[np.int32],
) -> None:
    """From the leaves up: clipping keeps the order that was restored beneath."""
    for tree in range(len(trees.weights)):
        own = slice(trees.starts[tree], trees.starts[tree + 1])
        nodes, values = trees.nodes[own], trees.values[own]
        for node in range(len(nodes) - 1, -1, -1):
            a, b = nodes[node, LEFT], nodes[node, RIGHT]
            if a < 0:
                ranges[node, 0] = ranges[node, 1] = values[node, 0]
                continue
            direction = directions[nodes[node, FEATURE]] * (nodes[node, HIGH] > 0)
            a, b = (b, a) if direction < 0 else (a, b)
            if direction and ranges[a, 1] > ranges[b, 0]:
                lower = listed[0, : _list_leaves(nodes, a, listed[0])]
                upper = listed[1, : _list_leaves(nodes, b, listed[1])]
                point = _part(values, accumulators[own], lower, upper, ranges[b, 0], ranges[a, 1])
                ranges[node, 0], ranges[node, 1] = (
                    min(ranges[a, 0], point),
                    max(ranges[b, 1], point),
                )
            else:
                ranges[node, 0] = min(ranges[a, 0], ranges[b, 0])
                ranges[node, 1] = max(ranges[a, 1], ranges[b, 1])


def join_eras(past: Model, future: Model, forecast: Forecast) -> Model:
    """Return one model. Both have the features of `past`, which include the gate.

    The gains stay those of the past, and no training row is counted in the future. So importances
    and the SHAP values of past rows are those of `past`.
    """
    future = replace(future, members=future.members + forecast.first_member, gains=0 * future.gains)
    both = (
        _beneath_gate(past, forecast.features.start, 1),
        _beneath_gate(future, forecast.features.start, 2),
    )

    def joined(of_trees: bool, name: str) -> Array:
        return np.concatenate([getattr(one.trees if of_trees else one, name) for one in both])

    starts = np.append(both[0].trees.starts[:-1], both[1].trees.starts + both[0].trees.starts[-1])
    nodes = join_nodes([one.trees.nodes for one in both])
    trees = Trees(starts, joined(True, "weights"), nodes, joined(True, "values"))
    arrays: dict[str, Any] = {
        name: joined(False, name) for name in (*_PER_NODE, "rounds", "members", "rates")
    }
    model = replace(past, trees=trees, forecast=forecast, **arrays)
    return _with_trees(model, np.lexsort((model.members, model.rounds)))


def past_only(model: Model) -> Model:
    """Return the trees for the past without their gates, and without the forecast's features."""
    if (forecast := model.forecast) is None:
        return model
    added, roots = forecast.features, model.trees.nodes[model.trees.starts[:-1]]
    is_past = (model.members < forecast.first_member) & (roots[:, FEATURE] == added.start)
    if not is_past.any():
        raise ValueError(
            "warm_start cannot go on from this model, which has no trees for the past."
        )
    model = _with_trees(model, np.flatnonzero(is_past))
    firsts, nodes = model.trees.starts[:-1], model.trees.nodes.copy()
    nodes[:, [LEFT, RIGHT]] -= 2 * (nodes[:, [LEFT]] >= 0)
    is_kept = ~np.isin(np.arange(len(nodes)), np.r_[firsts, firsts + 2])
    if (nodes[firsts + 2, LEFT] >= 0).any() or np.isin(nodes[is_kept, FEATURE], added).any():
        raise ValueError("The model is damaged: a tree for the past reads the future.")
    nodes[nodes[:, FEATURE] >= added.stop, FEATURE] -= len(added)
    starts = model.trees.starts - 2 * np.arange(len(firsts) + 1)
    model = _with_nodes(replace(model, trees=model.trees._replace(nodes=nodes)), is_kept, starts)
    return replace(model, features=_without(model.features, added), forecast=None)


def _beneath_gate(model: Model, gate: int, side: int) -> Model:
    """Put each tree's root at node `side`, 1 or 2, of a split whose other child is a leaf of 0."""
    firsts, n_trees = model.trees.starts[:-1], len(model.rounds)
    order = np.insert(np.arange(len(model.covers)), firsts.repeat(2), firsts.repeat(2))
    model = _with_nodes(model, order, model.trees.starts + 2 * np.arange(n_trees + 1))
    roots, (_, _, nodes, values) = model.trees.starts[:-1], model.trees
    nodes[:, [LEFT, RIGHT]] += 2 * (nodes[:, [LEFT]] >= 0)
    nodes[roots], nodes[roots + 3 - side] = widened([(gate, 0, 1, 1, 2), LEAF], nodes.shape[1])
    for own in (roots, roots + 3 - side):
        values[own], model.gains[own] = 0, 0
    model.covers[roots + 2] = 0
    return model


def _with_nodes(model: Model, chosen: Array, starts: Array) -> Model:
    trees = Trees(
        starts, model.trees.weights, model.trees.nodes[chosen], model.trees.values[chosen]
    )
    return replace(model, trees=trees, **{name: getattr(model, name)[chosen] for name in _PER_NODE})


def _with_trees(model: Model, chosen: Array) -> Model:
    old, sizes = model.trees.starts[chosen], np.diff(model.trees.starts)[chosen]
    starts = np.append(0, np.cumsum(sizes))
    model = _with_nodes(model, np.arange(starts[-1]) + np.repeat(old - starts[:-1], sizes), starts)
    per_tree = {name: getattr(model, name)[chosen] for name in ("rounds", "members", "rates")}
    return replace(
        model, trees=model.trees._replace(weights=model.trees.weights[chosen]), **per_tree
    )


def _without(features: Features, added: range) -> Features:
    starts = features.edge_starts
    return replace(
        features,
        definitions=np.delete(features.definitions, added, axis=0),
        edges=np.delete(features.edges, slice(starts[added.start], starts[added.stop])),
        edge_starts=np.append(0, np.cumsum(np.delete(np.diff(starts), added))),
    )
