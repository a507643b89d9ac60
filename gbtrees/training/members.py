"""Bag members to one flat model, and back for a warm start."""

from collections.abc import Sequence

import numpy as np

from gbtrees.data.features import Features
from gbtrees.losses.base import Link
from gbtrees.model.model import Model
from gbtrees.ops.buckets import Array
from gbtrees.ops.ensemble import Trees
from gbtrees.training.booster import Member
from gbtrees.training.grower import Tree


def join_members(members: Sequence[Member], features: Features, link: Link) -> Model:
    """The model whose logits are the mean of the members'."""
    ids = sorted((r, m) for m, member in enumerate(members) for r in range(len(member.trees)))
    trees = [members[m].trees[r] for r, m in ids]
    rates = np.array([members[m].rates[r] for r, m in ids], np.float64)
    nodes, values, accumulators, covers, gains = map(np.concatenate, zip(*trees, strict=True))
    starts = np.cumsum([0, *(len(tree.nodes) for tree in trees)], dtype=np.int64)
    flat = Trees(starts, (rates / len(members)).astype(np.float32), nodes, values)
    rounds, member_ids = np.array(ids, np.int32).T.copy()
    return Model(features, link, flat, accumulators, covers, gains, rounds, member_ids, rates)


def split_members(model: Model, training_losses: Array, held_out_losses: Array) -> list[Member]:
    """The members that `join_members` took. The losses are ``[member, round]``."""
    members = [
        Member([], [], training.tolist(), held_out.tolist())
        for training, held_out in zip(training_losses, held_out_losses, strict=True)
    ]
    trees = model.trees
    arrays = trees.nodes, trees.values, model.accumulators, model.covers, model.gains
    for i, member in enumerate(model.members):
        nodes = slice(trees.starts[i], trees.starts[i + 1])
        members[member].trees.append(Tree(*(array[nodes] for array in arrays)))
        members[member].rates.append(float(model.rates[i]))
    return members


def stack_losses(curves: Sequence[Sequence[float]]) -> Array:
    """``[member, round]``; a member that stopped early keeps its last loss."""
    length = max(map(len, curves))
    return np.array(
        [[*curve, *list(curve[-1:]) * (length - len(curve))] for curve in curves], np.float64
    )
