"""The leaf table in training on new rows, and its form in this process.

A mini-batch gives each leaf that it reaches one proximal Adagrad step on the summed gradient. With
``T`` trees, a tree moves a logit by ``-rate * G / sqrt(accumulator) / T``, but never by more than
``1 / T`` of Newton's step on the mini-batch, or of `bound`: so together the trees cannot overshoot.
"""

from typing import NamedTuple, Protocol

import numpy as np

from gbtrees.ops.adagrad import descend
from gbtrees.ops.arrays import Array, Array1, Array2, Array3
from gbtrees.ops.runtime.intrinsics import flat, load, splat, store
from gbtrees.ops.runtime.kernels import Scalar, inlined, kernel
from gbtrees.ops.runtime.threads import chunks_of, parallel_map
from gbtrees.ops.trees.ensemble import Trees

MINI_BATCH_ROWS = 64
LOGIT_UNIT = 2.0**-32  # of the integer sums, which do not depend on how the trees are sharded

_GRADIENT, _SQUARE, _HESSIAN, _COUNT = range(_N_TERMS := 4)  # what is summed by leaf
_FEWEST_TREES_OF_A_THREAD = 500


class LeafStep(NamedTuple):
    """The settings of one mini-batch's step, as the module's docstring uses them."""

    share: float  # 1 / T
    rate: float
    bound: float
    l1: float
    l2: float


class LeafTable(Protocol):
    """`leaves` is int32 ``[n_trees, n_rows]``: nodes counted from each tree's root."""

    def partial_logits(self, leaves: Array) -> Array:
        """Return float64 ``[n_rows, logits_dimension]``: the weighted sum of the rows' leaves."""

    def descend(self, leaves: Array, gradients: Array, hessians: Array, step: LeafStep) -> None:
        """The derivatives are weighted, float32 ``[n_rows, logits_dimension]``."""

    def retrieve(self) -> tuple[Array, Array]:
        """Return the values and the accumulators."""


def add_leaves(trees: Trees, leaves: Array) -> Array:
    """Return `LeafTable.partial_logits` of some trees, on this thread."""
    sums = np.zeros((leaves.shape[1], trees.values.shape[1]), np.int64)
    _add_leaves(trees, leaves, sums)
    return sums * LOGIT_UNIT


class LocalLeafTable:
    """Works on copies. `trees` may be any run of whole trees, with `starts` counted from 0."""

    def __init__(self, trees: Trees, accumulators: Array, n_threads: int = 1) -> None:
        self._trees = trees._replace(values=trees.values.copy())
        self._accumulators = accumulators.copy()
        self._most_nodes = np.diff(trees.starts).max(initial=0)
        n_trees = len(trees.weights)
        self._runs = chunks_of(n_trees, max(-(-n_trees // n_threads), _FEWEST_TREES_OF_A_THREAD))

    def partial_logits(self, leaves: Array) -> Array:
        def add(run: slice) -> Array:
            sums = np.zeros((leaves.shape[1], self._trees.values.shape[1]), np.int64)
            _add_leaves(self._run_of(run), leaves[run], sums)
            return sums

        return np.sum(parallel_map(add, self._runs, len(self._runs)), axis=0) * LOGIT_UNIT

    def descend(self, leaves: Array, gradients: Array, hessians: Array, step: LeafStep) -> None:
        terms = np.ones((*gradients.shape[::-1], _N_TERMS), np.float32)
        terms[..., _GRADIENT] = gradients.T
        terms[..., _SQUARE] = gradients.T * gradients.T
        terms[..., _HESSIAN] = hessians.T
        step = LeafStep(*map(float, step))

        def train(run: slice) -> None:
            sums = np.zeros((self._most_nodes, _N_TERMS), np.float32)
            reached = np.empty(leaves.shape[1] + 1, np.uint32)
            _descend(self._run_of(run), self._accumulators, sums, reached, leaves[run], terms, step)

        parallel_map(train, self._runs, len(self._runs))

    def retrieve(self) -> tuple[Array, Array]:
        return self._trees.values, self._accumulators

    def _run_of(self, run: slice) -> Trees:
        """Return some of the trees, whose `starts` still count in the whole table."""
        starts = self._trees.starts[run.start : run.stop + 1]
        return self._trees._replace(starts=starts, weights=self._trees.weights[run])


@kernel
def _add_leaves(trees: Trees, leaves: Array2[np.int32], sums: Array2[np.int64]) -> None:
    width = np.uintp(sums.shape[1])
    for tree in range(len(leaves)):
        values, ids = flat(trees.values[trees.starts[tree] :]), leaves[tree]
        factor = np.float64(trees.weights[tree]) / LOGIT_UNIT
        for k in range(width):
            for row in range(np.uintp(len(ids))):
                flat(sums)[row * width + k] += np.int64(
                    factor * values[np.uint32(ids[row]) * width + k]
                )


@inlined
def _sum_by_leaf(leaves: Array, terms: Array, sums: Array, reached: Array) -> Scalar:
    """Add each row's `terms` to its leaf's `sums`, all four at once, and list those leaves."""
    n_reached = np.uintp(0)
    for row in range(np.uintp(len(leaves))):
        leaf = np.uintp(np.uint32(leaves[row]))
        reached[n_reached] = leaf
        n_reached += np.uintp(sums[leaf, _COUNT] == 0)
        total = load(sums, np.uintp(_N_TERMS) * leaf, _N_TERMS) + load(
            terms, np.uintp(_N_TERMS) * row, _N_TERMS
        )
        store(sums, np.uintp(_N_TERMS) * leaf, total)
    return n_reached


@kernel
def _descend(
    trees: Trees,
    accumulators: Array2[np.float32],
    sums: Array2[np.float32],
    reached: Array1[np.uint32],
    leaves: Array2[np.int32],
    terms: Array3[np.float32],
    step: LeafStep,
) -> None:
    """`terms` is ``[logit, row, term]``. `sums` is all zero before and after."""
    per_bound, width = step.rate / step.bound, np.uintp(len(terms))
    for tree in range(len(leaves)):
        first, lr = np.uintp(trees.starts[tree]), step.share * step.rate / trees.weights[tree]
        for k in range(width):
            for i in range(_sum_by_leaf(leaves[tree], terms[k], sums, reached)):
                leaf = np.uintp(reached[np.uintp(i)])
                place, gradient = (first + leaf) * width + k, sums[leaf, _GRADIENT]
                flat(accumulators)[place] += sums[leaf, _SQUARE]
                least = max(step.rate * sums[leaf, _HESSIAN], per_bound * abs(gradient))
                slowed = max(flat(accumulators)[place], least * least)
                value = flat(trees.values)[place]
                flat(trees.values)[place] = descend(value, slowed, lr, step.l1, step.l2, gradient)
                store(sums, np.uintp(_N_TERMS) * leaf, splat(np.float32(0), _N_TERMS))
