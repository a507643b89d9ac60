"""Prediction by a finished ensemble. The logits equal `training_predict`'s, bit for bit.

A batch does not walk the trees. Every split is tested for many rows at once, on one byte per row:
each row carries the number of the leaf that it has reached so far, a left child keeps its parent's
number, and split ``i`` of a tree gives ``i + 1`` to the rows that it sends right.

A tree's splits on sets are tested first, each into a row of bytes that then passes for a feature.

A few rows do walk, through many trees at once, on nodes packed for that.

Both need trees as the booster makes them: `low` is 0 or 1, and a split's children come after it,
side by side.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2, aligned_zeros
from gbtrees.ops.runtime.intrinsics import (
    flat,
    load,
    permute,
    splat,
    stack_array,
    store,
    view_lanes,
    where,
)
from gbtrees.ops.runtime.kernels import Scalar, inlined, kernel
from gbtrees.ops.trees.ensemble import (
    FEATURE,
    HIGH,
    LEFT,
    LOW,
    NARROW,
    RIGHT,
    SET,
    Trees,
    has_sets,
    in_set,
    left_buckets,
    roots_of,
)

BATCH_ROWS = 128  # more would not fit the registers of AVX2
MAX_FAST_LEAVES = 256

_TREES_AT_ONCE = 8
_LEAVES_AT_ONCE = _TREES_AT_ONCE * BATCH_ROWS
_WALKED_AT_ONCE = 32
_FOURFOLD = 0x01010101
_BATCH_WORDS = BATCH_ROWS // 4

TEST = np.dtype(
    [
        ("column", np.uint32),  # where the feature, less `low`, starts among the shifted buckets
        # Each is an int8, four times over: spreading 32 bits over a vector costs only a load.
        ("limit", np.uint32),  # the least shifted bucket that goes right
        ("leaf", np.uint32),
        ("right_leaf", np.uint32),
    ],
    align=True,
)
SET_TEST = np.dtype(
    [
        ("column", np.uint32),  # where the three rows of its feature start among the shifted ones
        # Bit ``k`` of byte ``16 * h + i`` says that bucket ``128 * h + 16 * k + i`` goes right.
        ("table", np.int8, 32),
    ],
    align=True,
)
STEP = np.dtype(
    [
        ("left", np.uint32),  # counted over all trees; a leaf's is itself
        ("feature", np.uint32),
        ("low", np.uint8),
        ("span", np.uint8),
    ],
    align=True,
)


class Program(NamedTuple):
    """An ensemble laid out for batches. Tree ``t`` has one more leaf than it has tests."""

    test_starts: Array1[np.int64]  # [n_trees + 1]; its leaves start at test_starts[t] + t
    tests: Annotated[Array1[np.void], TEST]  # [n_splits]
    leaf_values: Array2[np.float32]  # [n_leaves, logits_dimension], times the tree's weight
    set_starts: Array1[np.int64]  # [n_trees + 1]
    set_tests: Annotated[Array1[np.void], SET_TEST]  # [n_splits on sets]
    set_features: Array1[np.int64]  # those that they test
    first_result: int  # where their results start among the shifted buckets

    def scratch(self) -> Array:
        """Room for one batch: two rows for a feature, three more if sets test it, and results."""
        n_results = int(np.diff(self.set_starts).max(initial=0))
        return aligned_zeros((self.first_result + n_results * BATCH_ROWS,), np.int8)


def compile_program(trees: Trees, n_features: int) -> Program | None:
    """None if a tree has too many leaves."""
    n_splits = np.diff(trees.starts) // 2
    if n_splits.max(initial=0) >= MAX_FAST_LEAVES:
        return None
    test_starts = np.concatenate([[0], np.cumsum(n_splits)])
    leaf_values = np.empty((test_starts[-1] + len(n_splits), trees.values.shape[1]), np.float32)
    is_set = has_sets(trees.nodes)
    splits, set_starts = trees.nodes[is_set], np.flatnonzero(is_set).searchsorted(trees.starts)
    features, places = np.unique(splits[:, FEATURE].astype(np.int64), return_inverse=True)
    set_tests = np.empty(len(splits), SET_TEST)
    set_tests["column"] = (2 * n_features + 3 * places) * BATCH_ROWS
    tables = np.packbits(~left_buckets(splits).reshape(-1, 2, 8, 16), axis=2, bitorder="little")
    set_tests["table"] = tables.reshape(-1, 32).view(np.int8)
    first_result = (2 * n_features + 3 * len(features)) * BATCH_ROWS
    tests = np.empty(test_starts[-1], TEST)
    program = Program(
        test_starts, tests, leaf_values, set_starts, set_tests, features, first_result
    )
    _fill_program(trees, is_set, program)
    return program


@kernel
def _fill_program(trees: Trees, is_set: Array1[np.bool_], program: Program) -> None:
    leaves = stack_array(512, np.int64)
    for tree in range(len(trees.weights)):
        start, first_test, n_tests = trees.starts[tree], program.test_starts[tree], 0
        nodes, leaves[0] = trees.nodes[start : trees.starts[tree + 1]], 0
        result = program.first_result
        for node in range(len(nodes)):
            if nodes[node, LEFT] < 0:
                for k in range(trees.values.shape[1]):
                    value = trees.weights[tree] * trees.values[start + node, k]
                    program.leaf_values[first_test + tree + leaves[node], k] = value
                continue
            test, n_tests = program.tests[first_test + n_tests], n_tests + 1
            span = nodes[node, HIGH] - nodes[node, LOW]
            test.column = (2 * nodes[node, FEATURE] + nodes[node, LOW]) * BATCH_ROWS
            if is_set[start + node]:
                test.column, span, result = result, 0, result + BATCH_ROWS
            test.limit, test.leaf = (span - 127 & 255) * _FOURFOLD, leaves[node] * _FOURFOLD
            test.right_leaf = (n_tests if span < 255 else leaves[node]) * _FOURFOLD
            leaves[nodes[node, LEFT]], leaves[nodes[node, RIGHT]] = leaves[node], n_tests


@inlined
def _spread(fourfold: Scalar) -> Any:
    return view_lanes(splat(fourfold, _BATCH_WORDS), np.int8)


@inlined
def _test_sets(tests: Array, shifted: Array, result: int) -> None:
    """Write -128 for the rows that go left, and more for the others, by two byte shuffles."""
    for i in range(len(tests)):
        first, lower, upper = (
            tests[i].column,
            load(tests[i].table, 0, 16),
            load(tests[i].table, 16, 16),
        )
        for row in range(0, BATCH_ROWS, 16):
            places = load(shifted, first + row, 16)
            bits = permute(lower, places) & load(shifted, first + BATCH_ROWS + row, 16)
            bits = bits + (permute(upper, places) & load(shifted, first + 2 * BATCH_ROWS + row, 16))
            store(shifted, result + i * BATCH_ROWS + row, bits + -128)


@inlined
def _find_leaves(program: Program, tree: int, shifted: Array, leaves: Array) -> None:
    if len(program.set_tests):
        own = program.set_tests[program.set_starts[tree] : program.set_starts[tree + 1]]
        _test_sets(own, shifted, program.first_result)
    tests = program.tests[program.test_starts[tree] : program.test_starts[tree + 1]]
    reached = splat(np.int8(0), BATCH_ROWS)
    for i in range(len(tests)):
        test = tests[i]
        is_right = load(shifted, test.column, BATCH_ROWS) >= _spread(test.limit)
        moves = is_right & (reached == _spread(test.leaf))
        reached = where(moves, _spread(test.right_leaf), reached)
    store(leaves, 0, reached)


@inlined
def _add_leaves(values: Array, firsts: Array, leaves: Array, sums: Array) -> None:
    if len(firsts) == _TREES_AT_ONCE and sums.shape[1] == 1:
        for row in range(len(sums)):
            total = flat(sums)[row]
            for i in range(_TREES_AT_ONCE):
                total += flat(values)[firsts[i] + np.uint8(leaves[i * BATCH_ROWS + row])]
            flat(sums)[row] = total
        return
    for i in range(len(firsts)):
        for row in range(len(sums)):
            leaf = firsts[i] + np.uint8(leaves[np.uintp(i * BATCH_ROWS + row)])
            for k in range(sums.shape[1]):
                sums[row, k] += values[leaf, k]


@inlined
def _shift_batch(program: Program, buckets: Array, start: int, shifted: Array) -> None:
    """Write each bucket less 128, and less 129, which wraps a missing value round to the top.

    Either way a test is then one signed comparison.
    """
    for feature in range(len(buckets)):
        column = load(buckets, feature * buckets.shape[1] + start, BATCH_ROWS)
        store(shifted, 2 * feature * BATCH_ROWS, column + -128)
        store(shifted, (2 * feature + 1) * BATCH_ROWS, column + 127)
    for i in range(len(program.set_features)):  # its byte in a table, and its bit in either half
        own, rows = (
            buckets[program.set_features[i], start:],
            shifted[(2 * len(buckets) + 3 * i) * BATCH_ROWS :],
        )
        for row in range(BATCH_ROWS):
            bit = 1 << (own[row] >> 4 & 7)
            rows[row] = own[row] & 15
            rows[BATCH_ROWS + row] = bit if own[row] >= 0 else 0
            rows[2 * BATCH_ROWS + row] = 0 if own[row] >= 0 else bit


@kernel
def list_batch(
    program: Program, buckets: Array2[np.int8], shifted: Array1[np.int8], found: Array2[np.int32]
) -> None:
    """As `predict_batch`, but write each leaf's value, as an int32, to ``found[tree, row]``."""
    starts, leaves = program.test_starts, stack_array(BATCH_ROWS, np.int8)
    for start in range(0, found.shape[1], BATCH_ROWS):
        _shift_batch(program, buckets, start, shifted)
        for tree in range(len(found)):
            _find_leaves(program, tree, shifted, leaves)
            values, own = flat(program.leaf_values[starts[tree] + tree :]), found[tree, start:]
            for row in range(min(len(own), BATCH_ROWS)):
                own[row] = np.int32(values[np.uint8(leaves[row])])


@kernel
def predict_batch(
    program: Program, buckets: Array2[np.int8], shifted: Array1[np.int8], logits: Array2[np.float32]
) -> None:
    """Add every tree to `logits`; `buckets` is int8 ``[feature, row]``, padded to whole batches.

    `shifted` is the program's `scratch`.
    """
    starts, n_trees = program.test_starts, len(program.test_starts) - 1
    leaves, firsts = stack_array(_LEAVES_AT_ONCE, np.int8), stack_array(_TREES_AT_ONCE, np.uint64)
    for start in range(0, len(logits), BATCH_ROWS):
        _shift_batch(program, buckets, start, shifted)
        for first in range(0, n_trees, _TREES_AT_ONCE):
            n_now = min(_TREES_AT_ONCE, n_trees - first)
            for i in range(n_now):
                _find_leaves(program, first + i, shifted, leaves[i * BATCH_ROWS :])
                firsts[i] = starts[first + i] + first + i
            sums = logits[start : start + BATCH_ROWS]
            _add_leaves(program.leaf_values, firsts[:n_now], leaves, sums)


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
