"""Fine sums over each leaf's rows, and the leaf rule that turns them into a finished tree."""

import numpy as np

from gbtrees.ops.adagrad import proximal_step
from gbtrees.ops.buckets import Array
from gbtrees.ops.compiler import kernel, piece
from gbtrees.ops.ensemble import LEFT, LOW, RIGHT
from gbtrees.ops.gradients import DROPPED_BITS
from gbtrees.ops.shards import Shards

GRADIENT, HESSIAN, SQUARE = range(3)
PRIOR_ROWS = 20  # a stored accumulator starts as if this many typical rows had been seen


@piece
def _add_leaf(
    rows: Array, gradients: Array, hessians: Array, g_scale: float, h_scale: float, sums: Array
) -> None:
    if gradients.shape[1] == 1:
        gradient_sum = hessian_sum = square_sum = 0
        for i in range(len(rows)):
            gradient = np.int64(gradients[rows[i], 0] * g_scale)
            gradient_sum += gradient
            hessian_sum += np.int64(hessians[rows[i], 0] * h_scale)
            square_sum += gradient * gradient >> 2 * DROPPED_BITS
        sums[GRADIENT, 0] += gradient_sum
        sums[HESSIAN, 0] += hessian_sum
        sums[SQUARE, 0] += square_sum
        return
    for i in range(len(rows)):
        for k in range(gradients.shape[1]):
            gradient = np.int64(np.int32(gradients[rows[i], k] * g_scale))
            sums[GRADIENT, k] += gradient
            sums[HESSIAN, k] += np.int32(hessians[rows[i], k] * h_scale)
            sums[SQUARE, k] += gradient * gradient >> 2 * DROPPED_BITS


@kernel
def sum_leaves(
    nodes: Array,
    shards: Shards,
    shard: int,
    gradients: Array,
    hessians: Array,
    gradient_scale: float,
    hessian_scale: float,
    tree_id: int,
    tree_ids: Array,
    node_ids: Array,
    sums: Array,
) -> None:
    """Add a shard's fine integers to `sums`, int64 ``[node, (GRADIENT, HESSIAN, SQUARE), logit]``.

    The per-row arrays are the shard's own. Each row's cache moves to its leaf's parent, whose
    value is zero, which leaves `training_predict` one step to walk.
    """
    g_scale, h_scale = np.float32(gradient_scale), np.float32(hessian_scale)
    for parent in range(len(nodes)):
        for side in range(2 if nodes[parent, LEFT] >= 0 else len(nodes) == 1):
            leaf = max(nodes[parent, LEFT + side], 0)
            if nodes[leaf, LEFT] >= 0:
                continue
            rows = shards.order[shards.ranges[shard, leaf, 0] : shards.ranges[shard, leaf, 1]]
            _add_leaf(rows, gradients, hessians, g_scale, h_scale, sums[leaf])
            cached = parent if leaf else -1
            for i in range(len(rows)):
                tree_ids[rows[i]], node_ids[rows[i]] = tree_id, cached


@piece
def _leaf_value(gradient: float, curvature: float, l1: float, bound: float) -> float:
    """One proximal Adagrad step from zero: Newton's step where that is small, never past `bound`."""
    if bound == np.inf:
        return -np.sign(gradient) * max(abs(gradient) - l1, 0.0) / curvature
    return proximal_step(0.0, (bound * curvature) ** 2, bound, l1, 0.0, gradient)[0]


@kernel
def finish_tree(
    nodes: Array,
    notes: Array,
    sums: Array,
    gradient_scale: float,
    hessian_scale: float,
    l1: float,
    l2: float,
    bound: float,
    gain_unit: float,
    values: Array,
    accumulators: Array,
    gains: Array,
) -> None:
    """Write each node's value (0 at a split), accumulator and gain; settle unseen missing values.

    An infinite `bound` gives Newton leaves.
    """
    square_unit = (2.0**DROPPED_BITS / gradient_scale) ** 2
    for node in range(len(nodes) - 1, -1, -1):
        left, right = nodes[node, LEFT], nodes[node, RIGHT]
        gains[node] = notes[node].gain * gain_unit if left >= 0 else 0
        if left >= 0 and not notes[node].saw_missing:
            nodes[node, LOW] = notes[left].count < notes[right].count  # to the larger side
        for k in range(values.shape[1]):
            if left >= 0:
                sums[node, SQUARE, k] = sums[left, SQUARE, k] + sums[right, SQUARE, k]
                values[node, k] = 0
            else:
                curvature = max(sums[node, HESSIAN, k], 1) / hessian_scale + l2
                gradient = sums[node, GRADIENT, k] / gradient_scale
                values[node, k] = _leaf_value(gradient, curvature, l1, bound)
    for node in range(len(nodes)):
        for k in range(values.shape[1]):
            prior = PRIOR_ROWS * sums[0, SQUARE, k] / max(notes[0].count, 1)
            accumulators[node, k] = max((sums[node, SQUARE, k] + prior) * square_unit, 1e-30)
