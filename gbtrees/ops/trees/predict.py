"""Prediction for a few rows, which walk many trees at once, on nodes packed for that.

The logits equal `training_predict`'s, bit for bit. The trees must be as the booster makes them:
`low` is 0 or 1, and a split's children come after it, side by side.
"""

from typing import Annotated, NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.runtime.intrinsics import flat, prefetch, stack_array
from gbtrees.ops.runtime.kernels import Scalar, inlined, kernel
from gbtrees.ops.trees.ensemble import FEATURE, HIGH, LEFT, LOW, NARROW, SET, Trees, in_set

_WALKED_AT_ONCE = 32

STEP = np.dtype(
    [
        ("left", np.uint32),  # counted over all trees; a leaf's is itself
        ("feature", np.uint32),
        ("low", np.uint8),
        ("span", np.uint8),
        ("has_set", np.bool_),
    ],
    align=True,
)


class Steps(NamedTuple):
    """An ensemble's nodes, packed for walking."""

    nodes: Annotated[Array1[np.void], STEP]
    depths: Array1[np.int64]  # [n_trees]: the most steps to a leaf


def compile_steps(trees: Trees) -> Steps:
    steps = Steps(np.zeros(len(trees.nodes), STEP), np.zeros(len(trees.weights), np.int64))
    _pack(trees, np.zeros(np.diff(trees.starts).max(initial=0), np.int64), steps)
    return steps


@kernel
def _pack(trees: Trees, heights: Array1[np.int64], steps: Steps) -> None:
    for tree in range(len(trees.weights)):
        root = trees.starts[tree]
        for i in range(trees.starts[tree + 1] - root - 1, -1, -1):
            node, step = trees.nodes[root + i], steps.nodes[root + i]
            left = node[LEFT]
            if left < 0:
                step.left, step.span, heights[i] = root + i, 255, 0
            else:
                step.left, step.feature = root + left, node[FEATURE]
                step.low, step.span = node[LOW], node[HIGH] - node[LOW]
                for word in range(SET, len(node)):
                    step.has_set |= node[word] != 0
                heights[i] = 1 + max(heights[left], heights[left + 1])
        steps.depths[tree] = heights[0]


@inlined
def _take_step(nodes: Array, steps: Array, node: int, buckets: Array, row: int) -> Scalar:
    step = steps[node]
    bucket = buckets[step.feature, row]
    is_right = np.uint8(bucket - step.low) > step.span
    if nodes.shape[1] > NARROW:
        # A split with no set reads the first node's, which is in the cache, and so needs no branch.
        first = nodes.shape[1] * np.int64(node) * step.has_set + SET
        is_right |= step.has_set & in_set(flat(nodes), first, np.int64(bucket))
    # This also keeps loops of steps from being vectorised, since gathers take twice as long.
    prefetch(steps, step.left)
    return step.left + is_right


@kernel
def find_leaves(
    trees: Trees, steps: Steps, buckets: Array2[np.uint8], leaves: Array2[np.int32]
) -> None:
    """Write the node that each row reaches in each tree, counted from the tree's root.

    `buckets` is uint8 ``[feature, row]``, and `leaves` is int32 ``[tree, row]``.
    """
    for tree in range(len(leaves)):
        reached, root, has_moved = leaves[tree], np.int32(trees.starts[tree]), np.uint32(1)
        for row in range(len(reached)):
            reached[row] = root
        while has_moved:
            has_moved = np.uint32(0)
            for row in range(len(reached)):
                node = np.uint32(reached[row])
                child = reached[row] = _take_step(
                    trees.nodes, steps.nodes, node, buckets, np.uintp(row)
                )
                has_moved = np.uint32(has_moved | steps.nodes[np.uint32(child)].left ^ child)
        for row in range(len(reached)):
            reached[row] -= root


@kernel
def predict_rows(
    trees: Trees, steps: Steps, buckets: Array2[np.uint8], logits: Array2[np.float32]
) -> None:
    """Add every tree to `logits`, a row at a time; `buckets` is uint8 ``[feature, row]``.

    Many trees take a step before any takes the next, so that their loads overlap.
    """
    n_trees, reached = len(trees.weights), stack_array(_WALKED_AT_ONCE, np.uint32)
    for first in range(0, n_trees, _WALKED_AT_ONCE):
        roots, weights = trees.starts[first:], trees.weights[first : first + _WALKED_AT_ONCE]
        depths = steps.depths[first:]
        for row in range(len(logits)):
            depth = 0
            for i in range(len(weights)):
                reached[i], depth = roots[i], max(depth, depths[i])
            for _ in range(depth):
                for i in range(len(weights)):
                    reached[i] = _take_step(trees.nodes, steps.nodes, reached[i], buckets, row)
            for k in range(logits.shape[1]):
                total = logits[row, k]
                for i in range(len(weights)):
                    total += weights[i] * trees.values[reached[i], k]
                logits[row, k] = total
