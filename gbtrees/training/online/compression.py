"""Making a fitted model smaller.

A leaf's parameter here is its value less the mean of it and its sibling. Tree by tree, each takes a
proximal Adagrad step toward the original logits, with an L1 penalty. Two siblings that reach
zero fold into their parent, which is then a leaf with a parameter of its own. The other leaves make
up for what is lost. The penalty rises over a few sweeps, until few enough nodes are left.

Aiming at the original logits rather than at the targets keeps the training rows from being
overfitted. The targets give each row's Hessian, which is how much its logits matter.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gbtrees.features.edges import sample_of
from gbtrees.model.editing import keep_nodes, restore_order
from gbtrees.model.model import Model
from gbtrees.ops.adagrad import descend
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.compiler import inlined, kernel
from gbtrees.ops.trees.ensemble import FEATURE, LEFT, RIGHT, parents_of, roots_of
from gbtrees.tasks.losses.base import Loss
from gbtrees.training.dataset import Dataset
from gbtrees.training.online.leaves import in_model_units

_MOST_ROWS = 50_000
_MOST_LEAVES = 1 << 28  # rows times trees, held at once
_N_STAGES = 4
_MOST_SWEEPS = 30


class _Sweep(NamedTuple):
    starts: Array
    nodes: Array  # a folded split has -1 for its children
    parents: Array  # int32 [n_nodes]: counted from the root
    is_kept: Array
    values: Array  # float64, times their tree's weight
    priors: Array  # float64 [n_nodes]: each node's share of the training rows
    levels: Array  # float64 [n_nodes]: about the penalty at which a split would fold
    leaves: Array  # [n_trees, n_rows], as first reached
    hessians: Array  # float32 [n_rows, logits_dimension]; each column sums to about 1
    errors: Array  # the same shape: logits less the original ones
    sums: Array  # float64 [3, most nodes in a tree, logits_dimension]
    owners: Array  # int32 [most nodes in a tree]: the leaf that a node is now part of


def compress(model: Model, data: Dataset, loss: Loss, share: float, n_threads: int) -> Model:
    """Return `model` with at most `share` of its nodes, or with one."""
    loss = loss.linked(model.link)
    size = min(_MOST_ROWS, _MOST_LEAVES // max(len(model.rounds), 16 * len(model.link.base)))
    data = in_model_units(data, model, loss)
    sweep = _start(model, data.take(sample_of(len(data), size, model.record.seed)), loss, n_threads)
    n_nodes, l1 = len(sweep.nodes), 0.0
    for stage in range(1, _MOST_SWEEPS):
        _take_sweep(sweep, l1)
        n_left = sweep.is_kept.sum() - (sweep.nodes[sweep.starts[:-1], LEFT] < 0).sum()
        levels = np.sort(sweep.levels[sweep.is_kept & (sweep.nodes[:, LEFT] >= 0)])
        if n_left <= share * n_nodes:
            break
        excess = (n_left - n_nodes * share ** min(stage / _N_STAGES, 1)) / 2
        l1 = levels[int(np.clip(excess + len(levels) / 500, 0, len(levels) - 1))] * 1.001 + 1e-30
        l1 *= 2 ** max(stage - 2 * _N_STAGES, 0)
    _take_sweep(sweep, 0.0)  # lets the survivors grow back
    weights = np.repeat(model.trees.weights, np.diff(sweep.starts))[:, None]
    values = np.where(sweep.nodes[:, LEFT, None] < 0, sweep.values / weights, 0).astype(np.float32)
    trees = model.trees._replace(nodes=sweep.nodes, values=values)
    model = keep_nodes(replace(model, trees=trees), sweep.is_kept)
    directions = model.record.constraints.feature_directions(model.features)
    restore_order(model, model.trees.values, model.accumulators, directions)
    return model


def _start(model: Model, data: Dataset, loss: Loss, n_threads: int) -> _Sweep:
    trees, sizes = model.trees, np.diff(model.trees.starts)
    logits = data.logits(model, n_threads)
    hessians = data.derivatives(loss, logits)[1].astype(np.float64) + 1e-30
    hessians += hessians.mean()  # a row that is certain now may not stay so
    hessians /= hessians.mean() * len(data)
    roots = roots_of(trees)
    parents = (parents_of(trees) - roots).clip(0).astype(np.int32)
    covers = model.covers.clip(1)
    return _Sweep(
        starts=trees.starts,
        nodes=trees.nodes.copy(),
        parents=parents,
        is_kept=np.ones(len(parents), bool),
        values=trees.values * np.repeat(trees.weights, sizes)[:, None].astype(np.float64),
        priors=covers / covers[roots],
        levels=np.zeros(len(parents)),
        leaves=model.predictor.leaves(data.table, n_threads),
        hessians=hessians.astype(np.float32),
        errors=np.zeros(hessians.shape, np.float32),
        sums=np.empty((3, sizes.max(), logits.shape[1])),
        owners=np.empty(sizes.max(), np.int32),
    )


@inlined
def _shrink_pair(sweep: _Sweep, first: int, node: int, l1: float) -> None:
    """Shrink two sibling leaves toward their mean, and fold them into `node` if both reach it."""
    values, curvatures = sweep.values[first:], sweep.sums[1]
    pair, level = (sweep.nodes[first + node, LEFT], sweep.nodes[first + node, RIGHT]), 0.0
    for k in range(values.shape[1]):
        left, right = curvatures[pair[0], k], curvatures[pair[1], k]
        mean = (left * values[pair[0], k] + right * values[pair[1], k]) / (left + right)
        values[node, k], curvatures[node, k] = mean, left + right
        for child in pair:
            curvature, own = curvatures[child, k], values[child, k] - mean
            level = max(level, abs(own) * np.sqrt(curvature))
            values[child, k] = mean + descend(own, curvature, 1.0, l1, 0.0, 0.0)
    sweep.levels[first + node] = level
    if level <= l1:
        sweep.is_kept[first + pair[0]] = sweep.is_kept[first + pair[1]] = False
        for field in range(sweep.nodes.shape[1]):
            sweep.nodes[first + node, field] = -1 if field in (FEATURE, LEFT, RIGHT) else 0


@inlined
def _find_owners(sweep: _Sweep, first: int, n_nodes: int) -> None:
    for node in range(n_nodes):
        is_own = sweep.is_kept[first + node]
        sweep.owners[node] = node if is_own else sweep.owners[sweep.parents[first + node]]


@inlined
def _step_tree(sweep: _Sweep, first: int, n_nodes: int, l1: float) -> None:
    nodes, values, sums = sweep.nodes[first:], sweep.values[first:], sweep.sums
    for node in range(n_nodes - 1, -1, -1):
        left, right = nodes[node, LEFT], nodes[node, RIGHT]
        if left < 0 and sweep.is_kept[first + node]:
            for k in range(values.shape[1]):
                sums[1, node, k] += sweep.priors[first + node]  # for the rows that are not here
                values[node, k] = descend(
                    values[node, k], sums[1, node, k] ** 2, 1.0, 0.0, 0.0, sums[0, node, k]
                )
        elif left >= 0 and nodes[left, LEFT] < 0 and nodes[right, LEFT] < 0:
            _shrink_pair(sweep, first, node, l1)
        elif left >= 0:
            sweep.levels[first + node] = max(
                sweep.levels[first + left], sweep.levels[first + right]
            )


@kernel
def _take_sweep(sweep: _Sweep, l1: float) -> None:
    sums, width = sweep.sums, sweep.values.shape[1]
    for tree in range(len(sweep.leaves)):
        first, leaves = sweep.starts[tree], sweep.leaves[tree]
        n_nodes, values = sweep.starts[tree + 1] - first, sweep.values[first:]
        _find_owners(sweep, first, n_nodes)
        for node in range(n_nodes):
            for k in range(width):
                sums[0, node, k] = sums[1, node, k] = 0
                sums[2, node, k] = -values[sweep.owners[node], k]
        for row in range(len(leaves)):
            leaf = np.uint32(sweep.owners[np.uint32(leaves[row])])
            for k in range(width):
                sums[0, leaf, k] += sweep.hessians[row, k] * sweep.errors[row, k]
                sums[1, leaf, k] += sweep.hessians[row, k]
        _step_tree(sweep, first, n_nodes, l1)
        _find_owners(sweep, first, n_nodes)
        for node in range(n_nodes):
            for k in range(width):
                sums[2, node, k] += values[sweep.owners[node], k]
        for row in range(len(leaves)):
            for k in range(width):
                sweep.errors[row, k] += sums[2, np.uint32(leaves[row]), k]
