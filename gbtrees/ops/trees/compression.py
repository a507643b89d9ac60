"""One sweep of `gbtrees.training.online.compression`, which explains it, over all the trees."""

from typing import NamedTuple

import numpy as np

from gbtrees.ops.adagrad import descend
from gbtrees.ops.arrays import Array1, Array2, Array3
from gbtrees.ops.runtime.kernels import inlined, kernel
from gbtrees.ops.trees.ensemble import FEATURE, LEFT, RIGHT


class Sweep(NamedTuple):
    """The trees as they shrink, and the sample of rows whose logits they should keep."""

    starts: Array1[np.int64]
    nodes: Array2[np.int32]  # a folded split has -1 for its children
    parents: Array1[np.int32]  # [n_nodes]: counted from the root
    is_kept: Array1[np.bool_]
    values: Array2[np.float64]  # times their tree's weight
    priors: Array1[np.float64]  # [n_nodes]: each node's share of the training rows
    levels: Array1[np.float64]  # [n_nodes]: about the penalty at which a split would fold
    leaves: Array2[np.int32]  # [n_trees, n_rows], as first reached
    hessians: Array2[np.float32]  # [n_rows, logits_dimension]; each column sums to about 1
    errors: Array2[np.float32]  # the same shape: logits less the original ones
    sums: Array3[np.float64]  # [3, most nodes in a tree, logits_dimension]
    owners: Array1[np.int32]  # [most nodes in a tree]: the leaf that a node is now part of


@inlined
def _shrink_pair(sweep: Sweep, first: int, node: int, l1: float) -> None:
    """Shrink two sibling leaves toward their mean, and fold them into `node` if both reach it."""
    values, curvatures = sweep.values[first:], sweep.sums[1]
    pair, level = (sweep.nodes[first + node, LEFT], sweep.nodes[first + node, RIGHT]), 0.0
    for k in range(values.shape[1]):
        left, right = curvatures[pair[0], k], curvatures[pair[1], k]
        mean = (left * values[pair[0], k] + right * values[pair[1], k]) / (left + right)
        values[node, k], curvatures[node, k] = mean, left + right
        for child in pair:
            curvature, offset = curvatures[child, k], values[child, k] - mean
            level = max(level, abs(offset) * np.sqrt(curvature))
            values[child, k] = mean + descend(offset, curvature, 1.0, l1, 0.0, 0.0)
    sweep.levels[first + node] = level
    if level <= l1:
        sweep.is_kept[first + pair[0]] = sweep.is_kept[first + pair[1]] = False
        for field in range(sweep.nodes.shape[1]):
            sweep.nodes[first + node, field] = -1 if field in (FEATURE, LEFT, RIGHT) else 0


@inlined
def _find_owners(sweep: Sweep, first: int, n_nodes: int) -> None:
    for node in range(n_nodes):
        is_kept = sweep.is_kept[first + node]
        sweep.owners[node] = node if is_kept else sweep.owners[sweep.parents[first + node]]


@inlined
def _step_tree(sweep: Sweep, first: int, n_nodes: int, l1: float) -> None:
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
def take_sweep(sweep: Sweep, l1: float) -> None:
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
