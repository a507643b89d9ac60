"""Bag members to one flat model, and back to go on training."""

from collections.abc import Mapping, Sequence

import numpy as np

from gbtrees.data.features import Features
from gbtrees.losses.base import Link
from gbtrees.model.model import Model
from gbtrees.ops.buckets import Array
from gbtrees.ops.ensemble import Trees, join_nodes
from gbtrees.training.booster import CURVES, TRAIN, Member
from gbtrees.training.grower import Tree


def join_members(members: Sequence[Member], features: Features, link: Link) -> Model:
    """The model whose logits are the mean of those of the members that have trees."""
    ids = sorted((r, m) for m, member in enumerate(members) for r in range(len(member.trees)))
    trees = [members[m].trees[r] for r, m in ids]
    rates = np.array([members[m].rates[r] for r, m in ids], np.float64)
    nodes = join_nodes([tree.nodes for tree in trees])
    values, accumulators, covers, gains = map(np.concatenate, [*zip(*trees, strict=True)][1:])
    starts = np.cumsum([0, *(len(tree.nodes) for tree in trees)], dtype=np.int64)
    weights = rates / sum(bool(member.trees) for member in members)
    flat = Trees(starts, weights.astype(np.float32), nodes, values)
    rounds, member_ids = np.array(ids, np.int32).T.copy()
    return Model(features, link, flat, accumulators, covers, gains, rounds, member_ids, rates)


def split_members(model: Model, curves: Mapping[str, Array]) -> list[Member]:
    """The members that `join_members` and `stack_curves` took."""
    members = [
        Member(curves={name: curves[name][i].tolist() for name in CURVES})
        for i in range(len(curves[TRAIN]))
    ]
    trees = model.trees
    arrays = trees.nodes, trees.values, model.accumulators, model.covers, model.gains
    for i, member in enumerate(model.members):
        nodes = slice(trees.starts[i], trees.starts[i + 1])
        members[member].trees.append(Tree(*(array[nodes] for array in arrays)))
        members[member].rates.append(float(model.rates[i]))
    return members


def stack_curves(members: Sequence[Member]) -> dict[str, Array]:
    """Each curve as ``[member, round]``; a member that stopped early keeps its last figure."""
    return {name: _stack([member.curves[name] for member in members]) for name in CURVES}


def _stack(curves: Sequence[list[float]]) -> Array:
    length = max(map(len, curves))
    padded = [curve + (curve[-1:] or [np.nan]) * (length - len(curve)) for curve in curves]
    return np.array(padded, np.float64)
