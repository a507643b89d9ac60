"""Prediction by a finished ensemble. The logits equal `training_predict`'s, bit for bit.

A batch does not walk the trees. Every split is tested for many rows at once, on one byte per row:
each row carries the number of the leaf that it has reached so far, a left child keeps its parent's
number, and split ``i`` of a tree gives ``i + 1`` to the rows that it sends right.
"""

from typing import NamedTuple

import numpy as np

from gbtrees.ops.buckets import Array
from gbtrees.ops.compiler import kernel, piece
from gbtrees.ops.ensemble import FEATURE, HIGH, LEFT, LOW, RIGHT, Trees
from gbtrees.ops.machine import flat, stack_array
from gbtrees.ops.simd import load, splat, store, where
from gbtrees.ops.walk import child_of, field_of

BATCH_ROWS = 256
MAX_LEAVES = 256
_TREES_AT_ONCE = 4
_WALKED_AT_ONCE = 256

TEST = np.dtype(
    [
        ("feature", np.uint32),
        ("shift", np.int8),  # a row goes right when bucket + shift > limit, in wrapping int8
        ("limit", np.int8),
        ("leaf", np.int8),
        ("right_leaf", np.int8),
    ]
)


class Program(NamedTuple):
    """An ensemble laid out for batches. Tree ``t`` has one more leaf than it has tests."""

    test_starts: Array  # int64 [n_trees + 1]; its leaves start at test_starts[t] + t
    tests: Array  # TEST [n_splits]
    leaf_values: Array  # float32 [n_leaves, logits_dimension], times the tree's weight


def compile_program(trees: Trees) -> Program | None:
    """None if a tree has too many leaves. Children must have higher ids than their parents."""
    n_splits = np.diff(trees.starts) // 2
    if n_splits.max(initial=0) >= MAX_LEAVES:
        return None
    test_starts = np.concatenate([[0], np.cumsum(n_splits)])
    leaf_values = np.empty((test_starts[-1] + len(n_splits), trees.values.shape[1]), np.float32)
    program = Program(test_starts, np.empty(test_starts[-1], TEST), leaf_values)
    _fill_program(trees, program)
    return program


@kernel
def _fill_program(trees: Trees, program: Program) -> None:
    leaves = stack_array(512, np.int64)
    for tree in range(len(trees.weights)):
        start, first_test, n_tests = trees.starts[tree], program.test_starts[tree], 0
        nodes, leaves[0] = trees.nodes[start : trees.starts[tree + 1]], 0
        for node in range(len(nodes)):
            if nodes[node, LEFT] < 0:
                for k in range(trees.values.shape[1]):
                    value = trees.weights[tree] * trees.values[start + node, k]
                    program.leaf_values[first_test + tree + leaves[node], k] = value
                continue
            test, n_tests = program.tests[first_test + n_tests], n_tests + 1
            test.feature, test.leaf, test.right_leaf = nodes[node, FEATURE], leaves[node], n_tests
            test.shift = 128 - nodes[node, LOW]
            test.limit = nodes[node, HIGH] - nodes[node, LOW] - 128
            leaves[nodes[node, LEFT]], leaves[nodes[node, RIGHT]] = leaves[node], n_tests


@piece
def _find_leaves(tests: Array, buckets: Array, start: int, leaves: Array) -> None:
    reached = splat(np.int8(0), BATCH_ROWS)
    for i in range(len(tests)):
        test = tests[i]
        column = load(buckets, test.feature * buckets.shape[1] + start, BATCH_ROWS)
        moves = (column + test.shift > test.limit) & (reached == test.leaf)
        reached = where(moves, splat(test.right_leaf, BATCH_ROWS), reached)
    store(leaves, 0, reached)


@kernel
def predict_batch(program: Program, buckets: Array, logits: Array) -> None:
    """Add every tree to `logits`; `buckets` is int8 ``[feature, row]``, padded to whole batches."""
    starts, values, n_trees = program.test_starts, program.leaf_values, len(program.test_starts) - 1
    leaves = stack_array(1024, np.int8)
    firsts = stack_array(_TREES_AT_ONCE, np.uint64)
    for start in range(0, len(logits), BATCH_ROWS):
        sums = logits[start : start + BATCH_ROWS]
        for first in range(0, n_trees, _TREES_AT_ONCE):
            n_now = min(_TREES_AT_ONCE, n_trees - first)
            for i in range(n_now):
                tests = program.tests[starts[first + i] : starts[first + i + 1]]
                _find_leaves(tests, buckets, start, leaves[i * BATCH_ROWS :])
                firsts[i] = starts[first + i] + first + i
            if n_now == _TREES_AT_ONCE and logits.shape[1] == 1:
                for row in range(len(sums)):
                    total = flat(sums)[row]
                    for i in range(_TREES_AT_ONCE):
                        total += flat(values)[firsts[i] + np.uint8(leaves[i * BATCH_ROWS + row])]
                    flat(sums)[row] = total
                continue
            for i in range(n_now):
                for row in range(len(sums)):
                    leaf = firsts[i] + np.uint8(leaves[np.uintp(i * BATCH_ROWS + row)])
                    for k in range(logits.shape[1]):
                        sums[row, k] += values[leaf, k]


@kernel
def predict_rows(trees: Trees, buckets: Array, logits: Array) -> None:
    """Add every tree to `logits`, a row at a time; `buckets` is uint8 ``[feature, row]``.

    Many trees take a step before any takes the next, so that their loads overlap.
    """
    nodes, n_trees = trees.nodes, len(trees.weights)
    reached = stack_array(_WALKED_AT_ONCE, np.uint64)
    walking = stack_array(_WALKED_AT_ONCE, np.uint8)
    for first in range(0, n_trees, _WALKED_AT_ONCE):
        roots, n_now = trees.starts[first:], min(_WALKED_AT_ONCE, n_trees - first)
        for row in range(len(logits)):
            n_walking = np.uintp(0)
            for i in range(n_now):
                reached[i], walking[n_walking] = roots[i], i
                n_walking += np.uintp(field_of(nodes, reached[i], LEFT) >= 0)
            while n_walking:
                n_left = np.uintp(0)
                for position in range(n_walking):
                    tree = walking[position]
                    node = reached[tree]
                    node = reached[tree] = np.uintp(roots[tree]) + child_of(
                        nodes, node, buckets, row
                    )
                    walking[n_left] = tree
                    n_left += np.uintp(field_of(nodes, node, LEFT) >= 0)
                n_walking = n_left
            for k in range(logits.shape[1]):
                total = logits[row, k]
                for i in range(n_now):
                    total += trees.weights[np.uintp(first + i)] * trees.values[reached[i], k]
                logits[row, k] = total
