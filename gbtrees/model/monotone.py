"""Making trees monotone again, after their leaves have been changed."""

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.runtime.kernels import Scalar, inlined, kernel
from gbtrees.ops.trees.ensemble import FEATURE, HIGH, LEFT, RIGHT, Trees


def restore_order(trees: Trees, accumulators: Array, directions: Array) -> None:
    """Clip the leaf values, in place, until the trees are monotone in `directions` again.

    Where the leaves on the two sides of a split overlap, both are clipped at the point that moves
    them least. Unlike fixed bounds, that lets the whole of a tree follow a drift.
    """
    if not directions.any():
        return
    size = np.diff(trees.starts).max()
    ranges = np.empty((size, 2), np.float32)
    listed = np.empty((2, size), np.int32)
    for k in range(trees.values.shape[1]):
        of_logit = trees._replace(values=trees.values[:, k : k + 1].copy())
        _restore_order(of_logit, accumulators[:, k : k + 1].copy(), directions, ranges, listed)
        trees.values[:, k] = of_logit.values[:, 0]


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
        of_tree = slice(trees.starts[tree], trees.starts[tree + 1])
        nodes, values = trees.nodes[of_tree], trees.values[of_tree]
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
                point = _part(
                    values, accumulators[of_tree], lower, upper, ranges[b, 0], ranges[a, 1]
                )
                ranges[node, 0], ranges[node, 1] = (
                    min(ranges[a, 0], point),
                    max(ranges[b, 1], point),
                )
            else:
                ranges[node, 0] = min(ranges[a, 0], ranges[b, 0])
                ranges[node, 1] = max(ranges[a, 1], ranges[b, 1])
