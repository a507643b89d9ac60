"""Joining the trees for the past and for the future into one model, and parting them again."""

from dataclasses import replace

import numpy as np

from gbtrees.data.features import Features
from gbtrees.model.forecast import Forecast
from gbtrees.model.model import Model
from gbtrees.ops.buckets import Array
from gbtrees.ops.ensemble import FEATURE, LEAF, LEFT, RIGHT, Trees, join_nodes, widened

_PER_NODE = ("accumulators", "covers", "gains")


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
    arrays = {name: joined(False, name) for name in (*_PER_NODE, "rounds", "members", "rates")}
    model = Model(past.features, past.link, trees, forecast=forecast, **arrays)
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
