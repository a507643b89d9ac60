"""Prediction for a few rows, which walk many trees at once, on nodes packed for that.

The logits equal `training_predict`'s, bit for bit. The trees must be as the booster makes them:
`low` is 0 or 1, and a split's children come after it, side by side.
"""

from typing import Annotated

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.runtime.intrinsics import flat, stack_array
from gbtrees.ops.runtime.kernels import Scalar, inlined, kernel
from gbtrees.ops.trees.ensemble import (
    FEATURE,
    HIGH,
    LEFT,
    LOW,
    NARROW,
    SET,
    Trees,
    in_set,
    roots_of,
)

_WALKED_AT_ONCE = 32

STEP = np.dtype(
    [
        ("left", np.uint32),  # counted over all trees; a leaf's is itself
        ("feature", np.uint32),
        ("low", np.uint8),
        ("span", np.uint8),
    ],
    align=True,
)


def compile_steps(trees: Trees) -> Array:
    """Return the nodes as `STEP`s."""
    nodes, steps = trees.nodes, np.zeros(len(trees.nodes), STEP)
    is_split, roots = nodes[:, LEFT] >= 0, roots_of(trees)
    steps["left"] = np.where(is_split, roots + nodes[:, LEFT], np.arange(len(nodes)))
    steps["feature"], steps["low"] = nodes[:, FEATURE] * is_split, nodes[:, LOW] * is_split
    steps["span"] = np.where(is_split, nodes[:, HIGH] - nodes[:, LOW], 255)
    return steps


@inlined
def _take_step(nodes: Array, steps: Array, node: int, buckets: Array, row: int) -> Scalar:
    step = steps[node]
    bucket = buckets[step.feature, row]
    is_right = np.uint8(bucket - step.low) > step.span
    if nodes.shape[1] > NARROW:
        is_right |= in_set(flat(nodes), nodes.shape[1] * np.int64(node) + SET, np.int64(bucket))
    return step.left + is_right


@kernel
def find_leaves(
    trees: Trees,
    steps: Annotated[Array1[np.void], STEP],
    buckets: Array2[np.uint8],
    leaves: Array2[np.int32],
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
                child = reached[row] = _take_step(trees.nodes, steps, node, buckets, np.uintp(row))
                has_moved = np.uint32(has_moved | steps[np.uint32(child)].left ^ child)
        for row in range(len(reached)):
            reached[row] -= root


@kernel
def predict_rows(
    trees: Trees,
    steps: Annotated[Array1[np.void], STEP],
    buckets: Array2[np.uint8],
    logits: Array2[np.float32],
) -> None:
    """Add every tree to `logits`, a row at a time; `buckets` is uint8 ``[feature, row]``.

    Many trees take a step before any takes the next, so that their loads overlap.
    """
    n_trees, reached = len(trees.weights), stack_array(_WALKED_AT_ONCE, np.uint32)
    for first in range(0, n_trees, _WALKED_AT_ONCE):
        roots, weights = trees.starts[first:], trees.weights[first : first + _WALKED_AT_ONCE]
        for row in range(len(logits)):
            for i in range(len(weights)):
                reached[i] = roots[i]
            has_moved = np.uint32(1)
            while has_moved:
                has_moved = np.uint32(0)
                for i in range(len(weights)):
                    has_moved = np.uint32(has_moved | steps[reached[i]].left ^ reached[i])
                    reached[i] = _take_step(trees.nodes, steps, reached[i], buckets, row)
            for k in range(logits.shape[1]):
                total = logits[row, k]
                for i in range(len(weights)):
                    total += weights[i] * trees.values[reached[i], k]
                logits[row, k] = total
