"""An ensemble laid out for `gbtrees.ops.trees.batch`, which tests splits on many rows at once.

A *mask* has one bit for each row of a batch. A split's *test* is the mask of the rows that would go
right there. Trees share their tests of ranges, so each is computed once for a batch.

A tree's leaves are numbered from left to right. *Boundary* ``j`` is the mask of the rows whose leaf
is number ``j`` or higher. A split makes the boundary between its two sides from its test and the
two boundaries around it. The boundaries then give the bits of each row's leaf number.

A tree with few distinct tests, as an oblivious one has, is also laid out as a *table*, in which the
tests themselves are the bits of an index. Where its splits differ only in the side for blanks, the
table serves the batches that have no blank there.

All masks lie in one array: two constants, one tree's boundaries in the order of its splits, that
tree's tests of sets, and the tests of ranges.

The trees must be as the booster makes them: `low` is 0 or 1, and children follow their
parent, side by side.
"""

from typing import Annotated, NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2, Array3
from gbtrees.ops.buckets import MAX_BUCKETS
from gbtrees.ops.runtime.intrinsics import stack_array
from gbtrees.ops.runtime.kernels import Scalar, inlined, kernel
from gbtrees.ops.trees.ensemble import FEATURE, HIGH, LEFT, LOW, SET, Trees, goes_left, has_sets

BATCH_ROWS = 512
MASK = BATCH_ROWS // 8  # its bytes: one cache line
MAX_FAST_LEAVES = 256
_SPARE_LEAVES = 64  # a vector load may read this far past the last leaf's values
NO_ROWS, ALL_ROWS, FIRST_BOUNDARY = 0, MASK, 2 * MASK
FIRST_SET = FIRST_BOUNDARY + MAX_FAST_LEAVES * MASK
FIRST_RANGE = FIRST_SET + MAX_FAST_LEAVES * MASK

# A row of `BatchProgram.starts`: where a tree's items of each kind start.
SETS, SPLITS, BOUNDARIES, LEAVES, ENTRIES = range(_N_STARTS := 5)
# A bit of a table's index has a test. If the splits with that test send blanks different ways, it
# also has their feature's place in `Batch.has_blanks`, or else 0.
TEST, BLANKS_MATTER = range(2)
# A split: its test, and the boundaries before and after its leaves.
SPLIT = np.dtype([("test", np.uint32), ("before", np.uint16), ("after", np.uint16)])

_MOST_BITS = 8
_MOST_ENTRIES_PER_LEAF = 4
_MOST_NODES = 2 * MAX_FAST_LEAVES


class BatchProgram(NamedTuple):
    """The trees as tests, splits and leaves. A mask is given by the place of its first byte."""

    starts: Array2[np.int64]  # [n_trees + 1, _N_STARTS]
    range_starts: Array1[np.int64]  # [n_features + 1]
    ranges: Array1[np.uint16]  # each is 2 * high + low
    set_features: Array1[np.int64]
    set_places: Array1[np.uint32]  # for each test of a set, its feature's among `set_features`
    # Bit ``k`` of byte ``16 * h + i`` says that bucket ``128 * h + 16 * k + i`` goes right.
    set_tables: Array2[np.int8]
    splits: Annotated[Array1[np.void], SPLIT]  # each comes after its parent
    boundaries: Array1[np.uint16]  # by number, padded with `NO_ROWS` to a multiple of 8
    bits: Array3[np.uint32]  # [n_trees, 8, 2], the lowest first
    leaf_nodes: Array1[np.int32]  # of leaves and of tables' entries, counted from the root
    leaf_values: Array2[np.float32]  # the same, times the tree's weight
    leaf_bytes: Array2[np.int8]  # [4, n]: the bytes of those values, if there is one logit

    def with_values(self, trees: Trees) -> "BatchProgram":
        """Return the program of trees that have the same splits."""
        shape = len(self.leaf_nodes) + _SPARE_LEAVES, trees.values.shape[1]
        program = self._replace(leaf_values=np.zeros(shape, np.float32))
        _fill_values(trees, program)
        if shape[1] > 1:
            return program
        return program._replace(leaf_bytes=program.leaf_values.view(np.int8).T.copy())


def compile_program(trees: Trees, n_features: int) -> BatchProgram | None:
    """Return None if a tree has too many leaves."""
    if np.diff(trees.starts).max(initial=0) >= _MOST_NODES:
        return None
    n_trees, n_splits = len(trees.weights), (len(trees.nodes) - len(trees.weights)) // 2
    is_set = has_sets(trees.nodes)
    set_features, n_sets = np.unique(trees.nodes[is_set, FEATURE]), np.count_nonzero(is_set)
    room = BatchProgram(
        starts=np.zeros((n_trees + 1, _N_STARTS), np.int64),
        range_starts=np.zeros(n_features + 1, np.int64),
        ranges=np.empty(n_splits, np.uint16),
        set_features=set_features.astype(np.int64),
        set_places=np.empty(n_sets, np.uint32),
        set_tables=np.zeros((n_sets, 32), np.int8),
        splits=np.empty(n_splits, SPLIT),
        boundaries=np.full(n_splits + 9 * n_trees, NO_ROWS, np.uint16),
        bits=np.full((n_trees, _MOST_BITS, 2), (NO_ROWS, 0), np.uint32),
        leaf_nodes=np.empty((1 + _MOST_ENTRIES_PER_LEAF) * (n_splits + n_trees), np.int32),
        leaf_values=trees.values[:0],
        leaf_bytes=np.empty((4, 0), np.int8),
    )
    places = np.zeros(n_features, np.uint32)
    places[set_features] = np.arange(len(set_features))
    _lay_out(trees, is_set, places, np.zeros((n_features, 2 * MAX_BUCKETS), np.uint32), room)
    return room._replace(
        ranges=room.ranges[: room.range_starts[-1]].copy(),
        leaf_nodes=room.leaf_nodes[: room.starts[-1, LEAVES]].copy(),
    ).with_values(trees)


@kernel
def _fill_values(trees: Trees, program: BatchProgram) -> None:
    for tree in range(len(trees.weights)):
        values, weight = trees.values[trees.starts[tree] :], trees.weights[tree]
        places = slice(program.starts[tree, LEAVES], program.starts[tree + 1, LEAVES])
        nodes, scaled = program.leaf_nodes[places], program.leaf_values[places]
        for k in range(values.shape[1]):
            for i in range(len(nodes)):
                scaled[i, k] = weight * values[np.uint32(nodes[i]), k]


@inlined
def _list_ranges(nodes: Array, is_set: Array, range_tests: Array, program: BatchProgram) -> None:
    """List the distinct tests of ranges, and write each one's mask to ``[feature, range]``."""
    for node in range(len(nodes)):
        if nodes[node, LEFT] >= 0 and not is_set[node]:
            range_tests[nodes[node, FEATURE], 2 * nodes[node, HIGH] + nodes[node, LOW]] = 1
    n_ranges = 0
    for feature in range(len(range_tests)):
        for code in range(range_tests.shape[1]):
            if range_tests[feature, code]:
                range_tests[feature, code] = FIRST_RANGE + n_ranges * MASK
                program.ranges[n_ranges] = code
                n_ranges += 1
        program.range_starts[feature + 1] = n_ranges


@inlined
def _differ_only_in_blanks(nodes: Array, node: int, other: int) -> Scalar:
    differences = (
        nodes[node, FEATURE] ^ nodes[other, FEATURE] | nodes[node, HIGH] ^ nodes[other, HIGH]
    )
    for word in range(SET, nodes.shape[1]):
        differences |= nodes[node, word] ^ nodes[other, word]
    return differences == 0


@inlined
def _add_set(
    nodes: Array, node: int, tests: Array, set_places: Array, program: BatchProgram, tree: int
) -> Scalar:
    """Return the test of a split on a set. It is new unless an earlier node has the same."""
    for twin in range(node - 1, -1, -1):
        if nodes[twin, LOW] == nodes[node, LOW] and _differ_only_in_blanks(nodes, twin, node):
            return np.int64(tests[twin])
    number = program.starts[tree + 1, SETS]
    program.set_places[number] = set_places[nodes[node, FEATURE]]
    for bucket in range(MAX_BUCKETS):
        bit = (1 - goes_left(nodes, node, bucket)) << (bucket >> 4 & 7)
        program.set_tables[number, bucket >> 7 << 4 | bucket & 15] |= bit
    program.starts[tree + 1, SETS] += 1
    return FIRST_SET + (number - program.starts[tree, SETS]) * MASK


@inlined
def _add_splits(nodes: Array, tests: Array, program: BatchProgram, tree: int) -> None:
    """List the splits, and the leaves from left to right."""
    n_leaves, firsts = stack_array(_MOST_NODES, np.int64), stack_array(_MOST_NODES, np.int64)
    for node in range(len(nodes) - 1, -1, -1):
        left = nodes[node, LEFT]
        n_leaves[node] = 1 if left < 0 else n_leaves[left] + n_leaves[left + 1]
    ends, firsts[0] = program.starts[tree + 1], 0
    boundaries, made = program.boundaries[ends[BOUNDARIES] :], FIRST_BOUNDARY
    boundaries[0] = ALL_ROWS
    for node in range(len(nodes)):
        first, left = firsts[node], nodes[node, LEFT]
        if left < 0:
            program.leaf_nodes[ends[LEAVES] + first] = node
            continue
        firsts[left], firsts[left + 1] = first, first + n_leaves[left]
        split = program.splits[ends[SPLITS]]
        split.before, split.after = boundaries[first], boundaries[first + n_leaves[node]]
        split.test, boundaries[firsts[left + 1]] = tests[node], made
        made += MASK
        ends[SPLITS] += 1
    ends[BOUNDARIES] += (n_leaves[0] + 8) // 8 * 8
    ends[LEAVES] += n_leaves[0]


@inlined
def _add_table(nodes: Array, tests: Array, program: BatchProgram, tree: int) -> None:
    """Add nothing if the tree has too many distinct tests."""
    ends, n_bits = program.starts[tree + 1], 0
    bits, examples = program.bits[tree], stack_array(_MOST_BITS, np.int64)
    bit_of = stack_array(_MOST_NODES, np.int64)
    for node in range(len(nodes)):
        if nodes[node, LEFT] < 0:
            continue
        bit = 0
        while bit < n_bits and not _differ_only_in_blanks(nodes, examples[bit], node):
            bit += 1
        if bit == _MOST_BITS or 2 << bit > _MOST_ENTRIES_PER_LEAF * (len(nodes) // 2 + 1):
            return
        if bit == n_bits:
            examples[bit], bits[bit, TEST], n_bits = node, tests[node], n_bits + 1
        if nodes[examples[bit], LOW] != nodes[node, LOW]:
            bits[bit, BLANKS_MATTER] = nodes[node, FEATURE] + 1
        bit_of[node] = bit
    for entry in range(1 << n_bits if n_bits else 0):
        node = 0
        while nodes[node, LEFT] >= 0:
            node = nodes[node, LEFT] + (entry >> bit_of[node] & 1)
        program.leaf_nodes[ends[LEAVES]] = node
        ends[LEAVES] += 1


@kernel
def _lay_out(
    trees: Trees,
    is_set: Array1[np.bool_],
    set_places: Array1[np.uint32],
    range_tests: Array2[np.uint32],
    program: BatchProgram,
) -> None:
    _list_ranges(trees.nodes, is_set, range_tests, program)
    tests = stack_array(_MOST_NODES, np.uint32)
    for tree in range(len(trees.weights)):
        nodes = trees.nodes[trees.starts[tree] : trees.starts[tree + 1]]
        for kind in range(_N_STARTS):
            program.starts[tree + 1, kind] = program.starts[tree, kind]
        for node in range(len(nodes)):
            if is_set[trees.starts[tree] + node]:
                tests[node] = _add_set(nodes, node, tests, set_places, program, tree)
            elif nodes[node, LEFT] >= 0:
                code = 2 * nodes[node, HIGH] + nodes[node, LOW]
                tests[node] = range_tests[nodes[node, FEATURE], code]
        _add_splits(nodes, tests, program, tree)
        program.starts[tree, ENTRIES] = program.starts[tree + 1, LEAVES]
        _add_table(nodes, tests, program, tree)
