"""The leaf table in training on new rows, and its form in this process.

A mini-batch gives each leaf that it reaches one proximal Adagrad step on the summed gradient. With
``T`` trees, a tree moves a logit by ``-rate * G / sqrt(accumulator) / T``, but never by more than
``1 / T`` of Newton's step on the mini-batch, or of `bound`: so together the trees cannot overshoot.
"""

from typing import NamedTuple, Protocol

import numpy as np

from gbtrees.ops.adagrad import descend
from gbtrees.ops.buckets import Array
from gbtrees.ops.compiler import Scalar, kernel, piece
from gbtrees.ops.ensemble import Trees
from gbtrees.ops.machine import flat

MINI_BATCH_ROWS = 64
LOGIT_UNIT = 2.0**-32  # of the integer sums, which do not depend on how the trees are sharded


class Step(NamedTuple):
    share: float  # 1 / T
    rate: float
    bound: float
    l1: float
    l2: float


class LeafTable(Protocol):
    """`leaves` is int32 ``[n_trees, n_rows]``: nodes counted from each tree's root."""

    def partial_logits(self, leaves: Array) -> Array:
        """float64 ``[n_rows, logits_dimension]``: the weighted sum of the rows' leaves."""

    def descend(self, leaves: Array, gradients: Array, hessians: Array, step: Step) -> None:
        """The derivatives are weighted, float32 ``[n_rows, logits_dimension]``."""

    def retrieve(self) -> tuple[Array, Array]:
        """The values and the accumulators."""


class LocalLeafTable:
    """Works on copies. `trees` may be any run of whole trees, with `starts` counted from 0."""

    def __init__(self, trees: Trees, accumulators: Array) -> None:
        self._trees = trees._replace(values=trees.values.copy())
        self._accumulators = accumulators.copy()
        self._sums = np.zeros((np.diff(trees.starts).max(initial=0), 4), np.float32)

    def partial_logits(self, leaves: Array) -> Array:
        sums = np.zeros((leaves.shape[1], self._trees.values.shape[1]), np.int64)
        _add_leaves(self._trees, leaves, sums)
        return sums * LOGIT_UNIT

    def descend(self, leaves: Array, gradients: Array, hessians: Array, step: Step) -> None:
        reached = np.empty(leaves.shape[1] + 1, np.uint32)
        state = self._trees, self._accumulators, self._sums, reached
        _descend(*state, leaves, gradients.T.copy(), hessians.T.copy(), Step(*map(float, step)))

    def retrieve(self) -> tuple[Array, Array]:
        return self._trees.values, self._accumulators


@kernel
def _add_leaves(trees: Trees, leaves: Array, sums: Array) -> None:
    width = np.uintp(sums.shape[1])
    for tree in range(len(leaves)):
        values, own = flat(trees.values[trees.starts[tree] :]), leaves[tree]
        factor = np.float64(trees.weights[tree]) / LOGIT_UNIT
        for k in range(width):
            for row in range(np.uintp(len(own))):
                flat(sums)[row * width + k] += np.int64(
                    factor * values[np.uint32(own[row]) * width + k]
                )


@piece
def _sum_by_leaf(
    leaves: Array, gradients: Array, hessians: Array, sums: Array, reached: Array
) -> Scalar:
    """Add to ``sums[leaf]`` the gradients, their squares, the Hessians and 1; list those leaves."""
    n_reached = np.uintp(0)
    for row in range(len(leaves)):
        leaf, gradient = np.uint32(leaves[row]), gradients[row]
        reached[n_reached] = leaf
        n_reached += np.uintp(sums[leaf, 3] == 0)
        sums[leaf, 0] += gradient
        sums[leaf, 1] += gradient * gradient
        sums[leaf, 2] += hessians[row]
        sums[leaf, 3] += np.float32(1)
    return n_reached


@kernel
def _descend(
    trees: Trees,
    accumulators: Array,
    sums: Array,
    reached: Array,
    leaves: Array,
    gradients: Array,
    hessians: Array,
    step: Step,
) -> None:
    """The derivatives are ``[logit, row]``. `sums` is all zero before and after."""
    per_bound = step.rate / step.bound
    for tree in range(len(leaves)):
        first, lr = np.uintp(trees.starts[tree]), step.share * step.rate / trees.weights[tree]
        for k in range(len(gradients)):
            for i in range(_sum_by_leaf(leaves[tree], gradients[k], hessians[k], sums, reached)):
                leaf, node = reached[i], first + reached[i]
                gradient = sums[leaf, 0]
                accumulators[node, k] += sums[leaf, 1]
                least = max(step.rate * sums[leaf, 2], per_bound * abs(gradient))
                slowed = max(accumulators[node, k], least * least)
                value = trees.values[node, k]
                trees.values[node, k] = descend(value, slowed, lr, step.l1, step.l2, gradient)
                sums[leaf, 0] = sums[leaf, 1] = sums[leaf, 2] = sums[leaf, 3] = 0
