"""Changes to an ensemble: adding and removing its features, its trees and its nodes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from gbtrees.features.block import NewFeatures
from gbtrees.model.ensemble import Ensemble
from gbtrees.ops.arrays import Array
from gbtrees.ops.trees.ensemble import FEATURE, LEAF, LEFT, RIGHT, Trees, join_nodes, widened

Edited = TypeVar("Edited", bound=Ensemble)  # a whole model stays one

_PER_NODE = ("accumulators", "covers", "gains")
_PER_TREE = ("rounds", "members", "rates")


def add_features(model: Edited, additions: Sequence[NewFeatures]) -> Edited:
    """Add features of columns. The first gets the number ``model.features.n_direct``."""
    if not (n_added := sum(len(new.block) for new in additions)):
        return model
    nodes = model.trees.nodes.copy()
    nodes[nodes[:, FEATURE] >= model.features.n_direct, FEATURE] += n_added
    features = model.features.extended(additions)
    return replace(model, features=features, trees=model.trees._replace(nodes=nodes))


def remove_features(model: Edited, dropped: Array) -> Edited:
    """Remove some features, ascending, which no tree tests."""
    nodes = model.trees.nodes.copy()
    nodes[:, FEATURE] -= dropped.searchsorted(nodes[:, FEATURE]).astype(np.int32)
    features = model.features.without(dropped)
    return replace(model, features=features, trees=model.trees._replace(nodes=nodes))


def append_trees(model: Edited, new: Ensemble) -> Edited:
    """Add one member's trees, at their full weight, as further rounds of the longest member."""
    new = replace(
        new,
        rounds=new.rounds + model.n_rounds,
        members=np.full_like(new.members, model.members[-1]),
        rates=new.rates * len(np.unique(model.members)),
    )
    return _concatenate(model, new)


def put_beneath_gate(
    model: Edited, gate: tuple[int, int, int], side: int, n_other_rows: int = 0
) -> Edited:
    """Put each tree on one `side`, `LEFT` or `RIGHT`, of a split whose other child is a leaf of 0.

    `gate` is that split's feature, low and high. The leaf covers `n_other_rows`.
    """
    firsts = model.trees.starts[:-1].repeat(2)
    starts = model.trees.starts + 2 * np.arange(len(model.trees.starts))
    model = take_nodes(model, np.insert(np.arange(len(model.covers)), firsts, firsts), starts)
    nodes = model.trees.nodes
    nodes[:, [LEFT, RIGHT]] += 2 * (nodes[:, [LEFT]] >= 0)
    roots = starts[:-1]
    leaves = roots + (2 if side == LEFT else 1)
    nodes[roots], nodes[leaves] = widened([(*gate, 1, 2), LEAF], nodes.shape[1])
    model.trees.values[np.r_[roots, leaves]] = model.gains[np.r_[roots, leaves]] = 0
    model.covers[roots] += n_other_rows
    model.covers[leaves] = n_other_rows
    return model


def keep_nodes(model: Edited, is_kept: Array) -> Edited:
    """Drop the other nodes, which must be whole subtrees below what are now leaves.

    A tree that is left with one node is added to the base logits, unless all are.
    """
    trees = model.trees
    sizes = np.add.reduceat(is_kept, trees.starts[:-1], dtype=np.int64)
    model = take_nodes(model, is_kept, np.append(0, np.cumsum(sizes)))
    nodes = model.trees.nodes
    new_ids = np.cumsum(is_kept) - 1
    old_roots = np.repeat(trees.starts[:-1], sizes)
    is_split = nodes[:, FEATURE] >= 0
    for side in (LEFT, RIGHT):
        children = new_ids[old_roots + nodes[:, side]] - new_ids[old_roots]
        nodes[:, side] = np.where(is_split, children, -1)
    model.gains[~is_split] = 0

    is_constant = sizes == 1
    is_constant[0] &= not is_constant.all()
    constants = trees.weights[is_constant, None] * trees.values[trees.starts[:-1][is_constant]]
    base = (model.link.base + constants.sum(axis=0, dtype=np.float64)).astype(np.float32)
    n_members = len(np.unique(model.members))
    model = take_trees(model, np.flatnonzero(~is_constant))
    for member in np.unique(model.members):
        model.rounds[model.members == member] = np.arange((model.members == member).sum())
    rates = model.rates * (len(np.unique(model.members)) / n_members)
    model = replace(model, link=model.link._replace(base=base), rates=rates)
    return take_trees(model, np.lexsort((model.members, model.rounds)))


def _concatenate(first: Edited, second: Ensemble) -> Edited:
    trees = Trees(
        starts=np.append(first.trees.starts[:-1], second.trees.starts + first.trees.starts[-1]),
        weights=np.concatenate([first.trees.weights, second.trees.weights]),
        nodes=join_nodes([first.trees.nodes, second.trees.nodes]),
        values=np.concatenate([first.trees.values, second.trees.values]),
    )
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(first, name), getattr(second, name)])
        for name in _PER_NODE + _PER_TREE
    }
    return replace(first, trees=trees, **arrays)


def take_nodes(model: Edited, chosen: Array, starts: Array) -> Edited:
    """Return a model with copies of some nodes, which the caller may go on to change."""
    trees = model.trees
    trees = Trees(starts, trees.weights, trees.nodes[chosen], trees.values[chosen])
    return replace(model, trees=trees, **{name: getattr(model, name)[chosen] for name in _PER_NODE})


def take_trees(model: Edited, chosen: Array) -> Edited:
    sizes = np.diff(model.trees.starts)[chosen]
    starts = np.append(0, np.cumsum(sizes))
    nodes = np.arange(starts[-1]) + np.repeat(model.trees.starts[chosen] - starts[:-1], sizes)
    model = take_nodes(model, nodes, starts)
    trees = model.trees._replace(weights=model.trees.weights[chosen])
    return replace(model, trees=trees, **{name: getattr(model, name)[chosen] for name in _PER_TREE})
