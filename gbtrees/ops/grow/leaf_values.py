"""Fine sums over each leaf's rows, and the leaf rule that turns them into a finished tree."""

from typing import Annotated

import numpy as np

from gbtrees.ops.adagrad import proximal_step
from gbtrees.ops.arrays import Array, Array1, Array2, Array3, Array4
from gbtrees.ops.grow.gradients import DROPPED_BITS
from gbtrees.ops.grow.growth import NODE_STATISTICS
from gbtrees.ops.grow.shards import Shards
from gbtrees.ops.runtime.intrinsics import convert, flat, keep_apart, load, stack_array, store
from gbtrees.ops.runtime.kernels import inlined, kernel
from gbtrees.ops.trees.ensemble import LEFT, LOW, RIGHT
from gbtrees.ops.trees.walk import LOCATED

GRADIENT, HESSIAN, SQUARE = range(3)
PRIOR_ROWS = 20  # a stored accumulator starts as if this many typical rows had been seen

FADED_HESSIAN = 0.01  # a row's, at an error of about 50 spreads
FEWEST_IN_GROUP = 10  # fewer far rows are outliers, which a robust loss should not chase

_AT_ONCE = 256
_TERMS_SIZE = 4 * _AT_ONCE


@inlined
def _locate_rows(nodes: Array, shards: Shards, shard: int, node_ids: Array) -> None:
    """Write ``LOCATED - leaf`` for each of a shard's rows in the tree, and -1 for any other."""
    keep_apart()
    ranges = shards.ranges[shard]
    if ranges[0, 1] - ranges[0, 0] < len(node_ids):
        for row in range(len(node_ids)):
            node_ids[row] = -1
    for node in range(len(nodes)):
        if nodes[node, LEFT] < 0:
            rows = shards.order[ranges[node, 0] : ranges[node, 1]]
            for i in range(len(rows)):
                node_ids[rows[i]] = LOCATED - node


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
    sums: Array4[np.int64],
) -> None:
    """Add a shard's fine integers to ``sums[1 + node, copy, logit, term]``, and cache its leaves.

    The terms are `GRADIENT`, `HESSIAN`, `SQUARE` and a spare one. Rows take turns at the copies,
    whose number is a power of two, so that few wait for the store of the row before. Those that
    are not in the tree go to ``sums[0]``. The per-row arrays are the shard's own.
    """
    _locate_rows(nodes, shards, shard, node_ids)
    for row in range(len(tree_ids)):
        tree_ids[row] = tree_id
    g_scale, h_scale = np.float32(gradient_scale), np.float32(hessian_scale)
    n_copies, n_logits = sums.shape[1], sums.shape[2]
    terms = stack_array(_TERMS_SIZE, np.int32)
    row = logit = 0
    # In the order of the rows: by leaf, nearly every read would miss the cache.
    for first in range(0, gradients.size, _AT_ONCE):
        gs, hs = flat(gradients)[first : first + _AT_ONCE], flat(hessians)[first:]
        for i in range(len(gs)):
            fine = np.int64(np.int32(gs[i] * g_scale))
            terms[4 * i + GRADIENT] = fine
            terms[4 * i + HESSIAN] = np.int32(hs[i] * h_scale)
            terms[4 * i + SQUARE] = fine * fine >> 2 * DROPPED_BITS
            terms[4 * i + 3] = 0
        if n_logits == 1:
            leaves = node_ids[first:]
            for i in range(len(gs)):
                place = 4 * (~leaves[i] * n_copies + (i & n_copies - 1))
                store(sums, place, load(sums, place, 4) + convert(load(terms, 4 * i, 4), np.int64))
            continue
        done = 0
        while done < len(gs):
            n_now = min(n_logits - logit, len(gs) - done)
            start = 4 * ((~node_ids[row] * n_copies + (row & n_copies - 1)) * n_logits + logit)
            for i in range(0, 4 * n_now, 4):
                more = convert(load(terms, 4 * done + i, 4), np.int64)
                store(sums, start + i, load(sums, start + i, 4) + more)
            done, logit = done + n_now, logit + n_now
            if logit == n_logits:
                row, logit = row + 1, 0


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
