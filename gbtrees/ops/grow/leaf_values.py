"""Fine sums over each leaf's rows, and the leaf rule that turns them into a finished tree."""

from typing import Annotated

import numpy as np

from gbtrees.ops.adagrad import proximal_step
from gbtrees.ops.arrays import Array, Array1, Array2, Array3
from gbtrees.ops.grow.gradients import DROPPED_BITS
from gbtrees.ops.grow.growth import NODE_STATISTICS
from gbtrees.ops.grow.shards import Shards
from gbtrees.ops.runtime.intrinsics import flat
from gbtrees.ops.runtime.kernels import inlined, kernel
from gbtrees.ops.trees.ensemble import LEFT, LOW, RIGHT

GRADIENT, HESSIAN, SQUARE = range(3)
PRIOR_ROWS = 20  # a stored accumulator starts as if this many typical rows had been seen

FADED_HESSIAN = 0.01  # a row's, at an error of about 50 spreads
FEWEST_IN_GROUP = 10  # fewer far rows are outliers, which a robust loss should not chase


@inlined
def _add_fine(sums: Array, first: int, n_logits: int, gradient: float, hessian: float) -> None:
    fine = np.int64(np.int32(gradient))
    flat(sums)[np.uintp(first + GRADIENT * n_logits)] += fine
    flat(sums)[np.uintp(first + HESSIAN * n_logits)] += np.int32(hessian)
    flat(sums)[np.uintp(first + SQUARE * n_logits)] += fine * fine >> 2 * DROPPED_BITS


@kernel
def sum_leaves(
    nodes: Array2[np.int32],
    shards: Shards,
    shard: int,
    gradients: Array2[np.float32],
    hessians: Array2[np.float32],
    gradient_scale: float,
    hessian_scale: float,
    tree_id: int,
    tree_ids: Array1[np.int32],
    node_ids: Array1[np.int32],
    sums: Array3[np.int64],
    scratch: Array1[np.int32],
) -> None:
    """Add a shard's fine integers to `sums`, int64 ``[node, (GRADIENT, HESSIAN, SQUARE), logit]``.

    The per-row arrays are the shard's own, and `scratch` is int32 with room for a value per row
    and per node. Each row's cache moves to its leaf's parent, whose value is zero, which leaves
    `training_predict` one step to walk.
    """
    g_scale, h_scale = np.float32(gradient_scale), np.float32(hessian_scale)
    parents, leaves = scratch[: len(nodes)], scratch[len(nodes) :]
    for row in range(len(tree_ids)):
        leaves[row] = -1
    parents[0] = -1
    for node in range(len(nodes)):
        if nodes[node, LEFT] >= 0:
            parents[nodes[node, LEFT]] = parents[nodes[node, RIGHT]] = node
            continue
        rows = shards.order[shards.ranges[shard, node, 0] : shards.ranges[shard, node, 1]]
        for i in range(len(rows)):
            leaves[rows[i]] = node
    # In the order of the rows: by leaf, nearly every read would miss the cache.
    n_logits, gs, hs = gradients.shape[1], flat(gradients), flat(hessians)
    for row in range(len(tree_ids)):
        if leaves[row] < 0:
            continue
        leaf = np.uint32(leaves[row])
        tree_ids[row], node_ids[row] = tree_id, parents[leaf]
        if n_logits == 1:  # entering a vectorised loop costs more than one item
            _add_fine(sums, 3 * leaf, np.int64(1), gs[row] * g_scale, hs[row] * h_scale)
            continue
        for k in range(n_logits):
            at = np.uintp(row * n_logits + k)
            _add_fine(sums, 3 * leaf * n_logits + k, n_logits, gs[at] * g_scale, hs[at] * h_scale)


@inlined
def _leaf_value(gradient: float, curvature: float, l1: float, bound: float) -> float:
    """Return one proximal Adagrad step from zero: Newton's where that is small, never past
    `bound`.
    """
    if bound == np.inf:
        return -np.sign(gradient) * max(abs(gradient) - l1, 0.0) / curvature
    return proximal_step(0.0, (bound * curvature) ** 2, bound, l1, 0.0, gradient)[0]


@inlined
def _share_of_l2(hessian: float, n_rows: int) -> float:
    """Where Hessians fade with the error, the whole penalty would hold a far group back."""
    return min(hessian / (n_rows * FADED_HESSIAN), 1.0) if n_rows >= FEWEST_IN_GROUP else 1.0


@kernel
def finish_tree(
    nodes: Array2[np.int32],
    stats: Annotated[Array1[np.void], NODE_STATISTICS],
    sums: Array3[np.int64],
    gradient_scale: float,
    hessian_scale: float,
    l1: float,
    l2: float,
    bound: float,
    hessians_fade: bool,
    gain_unit: float,
    value_unit: float,
    values: Array2[np.float32],
    accumulators: Array2[np.float32],
    gains: Array1[np.float32],
) -> None:
    """Write each node's value (0 at a split), accumulator and gain; settle unseen missing values.

    An infinite `bound` gives Newton leaves. The units are those of the gains and bounds in `stats`.
    """
    square_unit = (2.0**DROPPED_BITS / gradient_scale) ** 2
    for node in range(len(nodes) - 1, -1, -1):
        left, right = nodes[node, LEFT], nodes[node, RIGHT]
        gains[node] = stats[node].gain * gain_unit if left >= 0 else 0
        if left >= 0 and not stats[node].saw_missing:
            nodes[node, LOW] = stats[left].count < stats[right].count  # to the larger side
        for k in range(values.shape[1]):
            if left >= 0:
                sums[node, SQUARE, k] = sums[left, SQUARE, k] + sums[right, SQUARE, k]
                values[node, k] = 0
            else:
                curvature = max(sums[node, HESSIAN, k], 1) / hessian_scale
                curvature += l2 * (
                    _share_of_l2(curvature, stats[node].count) if hessians_fade else 1
                )
                gradient = sums[node, GRADIENT, k] / gradient_scale
                value = max(
                    _leaf_value(gradient, curvature, l1, bound), stats[node].lower * value_unit
                )
                values[node, k] = min(value, stats[node].upper * value_unit)
    for node in range(len(nodes) - 1, -1, -1):
        left = nodes[node, LEFT]
        for k in range(values.shape[1]):
            prior = PRIOR_ROWS * sums[0, SQUARE, k] / max(stats[0].count, 1)
            accumulators[node, k] = max((sums[node, SQUARE, k] + prior) * square_unit, 1e-30)
            if left >= 0:
                accumulators[node, k] = accumulators[left, k] + accumulators[left + 1, k]
