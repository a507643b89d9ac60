"""An ensemble laid out for `gbtrees.ops.trees.batch`, which tests splits on many rows at once.

A program works on *lines* of one byte for each row of a batch. In order, they are: two for each
feature, with its buckets; three for each feature that sets test; the results of one tree's tests of
sets; a constant for each leaf's number; and the results of one tree's units. After them comes a
byte that is 0, and a *flag* for each feature, which says whether the batch has a blank in it.

A *test* compares a line with a limit. A *unit* is a split and its two children: three tests that
pick one of four inputs. In a *bottom* unit those are numbers of leaves, each left one less by 1
than its right. In an *upper* unit they are lines. The first unit of a tree gives each row's leaf.

A tree with few distinct tests, as an oblivious one has, is also laid out as a *table*, in which the
tests' results are the bits of an index. Where its splits differ only in the side for blanks, the
table serves the batches that have no blank there.

The trees must be as the booster makes them: `low` is 0 or 1, and children follow their parent.
"""

from typing import NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2, aligned_zeros
from gbtrees.ops.runtime.intrinsics import stack_array
from gbtrees.ops.runtime.kernels import Scalar, inlined, kernel
from gbtrees.ops.trees.ensemble import FEATURE, HIGH, LEFT, LOW, SET, Trees, goes_left, has_sets

BATCH_ROWS = 128
MAX_FAST_LEAVES = 256
SPARE_LEAVES = 8  # a vector load may read this far past the last leaf's values

# A row of `Program.starts`: where a tree's items of each kind start.
SETS, BOTTOMS, UPPERS, BITS, LEAVES, ENTRIES = range(_N_STARTS := 6)
# A unit: three lines, their limits, four inputs, and the line for its result.
LINES, LIMITS, INPUTS, RESULT, UNIT_SIZE = 0, 3, 6, 10, 11
# A bit: its line and limit, and the place among the flags of one that must be 0.
LINE, LIMIT, UNSURE, BIT_SIZE = range(4)

_MOST_BITS = 8
_MOST_ENTRIES_PER_LEAF = 4
_MOST_NODES = 2 * MAX_FAST_LEAVES
# Limits and leaves' numbers are int8, four times over: spreading 32 bits costs only a load.
_FOURFOLD = 0x01010101


class Program(NamedTuple):
    """A line is given by the place of its first byte."""

    starts: Array2[np.int64]  # [n_trees + 1, _N_STARTS]
    set_lines: Array1[np.uint32]  # for each test of a set, the first of its feature's three
    # Bit ``k`` of byte ``16 * h + i`` says that bucket ``128 * h + 16 * k + i`` goes right.
    set_tables: Array2[np.int8]
    bottoms: Array2[np.uint32]
    uppers: Array2[np.uint32]  # each comes before those that it reads
    bits: Array2[np.uint32]  # the highest first
    leaf_nodes: Array1[np.int32]  # of leaves and of tables' entries, counted from the root
    leaf_values: Array2[np.float32]  # the same, times the tree's weight
    set_features: Array1[np.int64]
    first_set_result: int
    first_constant: int
    first_flag: int
    most_leaves: int

    def scratch(self) -> Array:
        """Return the lines for one batch."""
        lines = aligned_zeros((self.first_flag + self.first_set_result // BATCH_ROWS,), np.int8)
        constants = lines[self.first_constant : self.first_flag].reshape(-1, BATCH_ROWS)
        constants[: self.most_leaves] = np.arange(self.most_leaves).astype(np.int8)[:, None]
        return lines

    def with_values(self, trees: Trees) -> "Program":
        """Return the program of trees that have the same splits."""
        shape = len(self.leaf_nodes) + SPARE_LEAVES, trees.values.shape[1]
        program = self._replace(leaf_values=np.zeros(shape, np.float32))
        _fill_values(trees, program)
        return program


def compile_program(trees: Trees, n_features: int) -> Program | None:
    """Return None if a tree has too many leaves."""
    n_trees, most_leaves = len(trees.weights), int(np.diff(trees.starts).max(initial=0)) // 2 + 1
    if most_leaves > MAX_FAST_LEAVES:
        return None
    is_set, most = has_sets(trees.nodes), (len(trees.nodes) + n_trees) // 2
    uses_sets = np.bincount(trees.nodes[is_set, FEATURE], minlength=n_features) > 0
    features, n_sets = np.flatnonzero(uses_sets), np.count_nonzero(is_set)
    first_set_result = (2 * n_features + 3 * len(features)) * BATCH_ROWS
    first_constant = first_set_result + most_leaves * BATCH_ROWS * bool(n_sets)
    room = Program(
        starts=np.zeros((n_trees + 1, _N_STARTS), np.int64),
        set_lines=np.empty(n_sets, np.uint32),
        set_tables=np.zeros((n_sets, 32), np.int8),
        bottoms=np.empty((most, UNIT_SIZE), np.uint32),
        uppers=np.empty((most, UNIT_SIZE), np.uint32),
        bits=np.empty((_MOST_BITS * n_trees, BIT_SIZE), np.uint32),
        leaf_nodes=np.empty((1 + _MOST_ENTRIES_PER_LEAF) * most, np.int32),
        leaf_values=trees.values[:0],
        set_features=features,
        first_set_result=first_set_result,
        first_constant=first_constant,
        first_flag=first_constant + 2 * most_leaves * BATCH_ROWS,
        most_leaves=most_leaves,
    )
    set_lines = (2 * n_features + 3 * (np.cumsum(uses_sets) - 1)) * BATCH_ROWS
    _lay_out(trees, is_set, set_lines, room)
    ends = room.starts[-1]
    return room._replace(
        bottoms=room.bottoms[: ends[BOTTOMS]].copy(),
        uppers=room.uppers[: ends[UPPERS]].copy(),
        leaf_nodes=room.leaf_nodes[: ends[LEAVES]].copy(),
    ).with_values(trees)


@kernel
def _fill_values(trees: Trees, program: Program) -> None:
    for tree in range(len(trees.weights)):
        values, weight = trees.values[trees.starts[tree] :], trees.weights[tree]
        places = slice(program.starts[tree, LEAVES], program.starts[tree + 1, LEAVES])
        nodes, own = program.leaf_nodes[places], program.leaf_values[places]
        for k in range(values.shape[1]):
            for i in range(len(nodes)):
                own[i, k] = weight * values[np.uint32(nodes[i]), k]


@inlined
def _differ_only_in_blanks(nodes: Array, one: int, other: int) -> Scalar:
    differences = (
        nodes[one, FEATURE] ^ nodes[other, FEATURE] | nodes[one, HIGH] ^ nodes[other, HIGH]
    )
    for word in range(SET, nodes.shape[1]):
        differences |= nodes[one, word] ^ nodes[other, word]
    return differences == 0


@inlined
def _describe_nodes(
    nodes: Array, is_set: Array, set_lines: Array, program: Program, tree: int, lines: Array
) -> None:
    """Write the line of each split's test, and each leaf's number. List the leaves and the sets."""
    first, ends = program.starts[tree], program.starts[tree + 1]
    for node in range(len(nodes)):
        lines[node] = (2 * nodes[node, FEATURE] + nodes[node, LOW]) * BATCH_ROWS
        if nodes[node, LEFT] < 0:
            lines[node], program.leaf_nodes[ends[LEAVES]] = ends[LEAVES] - first[LEAVES], node
            ends[LEAVES] += 1
        if not is_set[node]:
            continue
        twin = node - 1
        while twin >= 0 and not (
            nodes[twin, LOW] == nodes[node, LOW] and _differ_only_in_blanks(nodes, twin, node)
        ):
            twin -= 1
        if twin >= 0:
            lines[node] = lines[twin]
            continue
        lines[node] = program.first_set_result + (ends[SETS] - first[SETS]) * BATCH_ROWS
        program.set_lines[ends[SETS]] = set_lines[nodes[node, FEATURE]]
        for bucket in range(256):
            bit = (1 - goes_left(nodes, node, bucket)) << (bucket >> 4 & 7)
            program.set_tables[ends[SETS], bucket >> 7 << 4 | bucket & 15] |= bit
        ends[SETS] += 1


@inlined
def _test_of(
    nodes: Array, is_set: Array, lines: Array, node: int, program: Program
) -> tuple[Scalar, Scalar]:
    """Return a line, and the limit below which a row goes left. At a `node` of -1, all do."""
    span = 255 if node < 0 else 0 if is_set[node] else nodes[node, HIGH] - nodes[node, LOW]
    if span == 255:
        return program.first_constant, _FOURFOLD
    return lines[node], (span - 127 & 255) * _FOURFOLD


@inlined
def _add_units(nodes: Array, is_set: Array, lines: Array, program: Program, tree: int) -> None:
    heights, roots = stack_array(_MOST_NODES, np.int64), stack_array(_MOST_NODES, np.int64)
    for node in range(len(nodes) - 1, -1, -1):
        left = nodes[node, LEFT]
        heights[node] = 0 if left < 0 else 1 + max(heights[left], heights[left + 1])
    ends, first_result = program.starts[tree + 1], program.most_leaves * BATCH_ROWS
    roots[0], n_done, n_units = 0, 0, 1
    while n_done < n_units:
        root = roots[n_done]
        is_bottom = heights[root] <= 2
        unit = program.bottoms[ends[BOTTOMS]] if is_bottom else program.uppers[ends[UPPERS]]
        ends[BOTTOMS if is_bottom else UPPERS] += 1
        unit[RESULT] = program.first_constant + first_result + n_done * BATCH_ROWS
        tested = root if heights[root] else -1
        unit[LINES], unit[LIMITS] = _test_of(nodes, is_set, lines, tested, program)
        for side in range(2):
            # A child of even height starts a unit of its own, so that the bottom ones are full.
            child = nodes[root, LEFT] + side if heights[root] else root
            tested = child if heights[child] & 1 else -1
            line, limit = _test_of(nodes, is_set, lines, tested, program)
            unit[LINES + 1 + side], unit[LIMITS + 1 + side] = line, limit
            for turn in range(2):
                below, place = nodes[child, LEFT] + turn if tested >= 0 else child, 2 * side + turn
                if is_bottom:
                    unit[INPUTS + place] = (lines[below] + turn * (tested < 0) & 255) * _FOURFOLD
                elif not heights[below]:
                    unit[INPUTS + place] = program.first_constant + lines[below] * BATCH_ROWS
                else:
                    n_units += roots[n_units - 1] != below
                    roots[n_units - 1] = below
                    unit[INPUTS + place] = unit[RESULT] + (n_units - 1 - n_done) * BATCH_ROWS
        n_done += 1


@inlined
def _add_table(nodes: Array, is_set: Array, lines: Array, program: Program, tree: int) -> None:
    """Add nothing if the tree has too many distinct tests."""
    ends, n_bits = program.starts[tree + 1], 0
    bits, examples = program.bits[ends[BITS] :], stack_array(_MOST_BITS, np.int64)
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
            bits[bit, LINE], bits[bit, LIMIT] = _test_of(nodes, is_set, lines, node, program)
            examples[bit], bits[bit, UNSURE], n_bits = node, 0, n_bits + 1
        if nodes[examples[bit], LOW] != nodes[node, LOW]:
            bits[bit, UNSURE] = nodes[node, FEATURE] + 1
        bit_of[node] = bit
    for entry in range(1 << n_bits if n_bits else 0):  # a bit is 1 for the rows that go left
        node = 0
        while nodes[node, LEFT] >= 0:
            node = nodes[node, LEFT] + 1 - (entry >> n_bits - 1 - bit_of[node] & 1)
        program.leaf_nodes[ends[LEAVES]] = node
        ends[LEAVES] += 1
    ends[BITS] += n_bits


@kernel
def _lay_out(
    trees: Trees, is_set: Array1[np.bool_], set_lines: Array1[np.int64], program: Program
) -> None:
    lines = stack_array(_MOST_NODES, np.int64)
    for tree in range(len(trees.weights)):
        own = slice(trees.starts[tree], trees.starts[tree + 1])
        for kind in range(_N_STARTS):
            program.starts[tree + 1, kind] = program.starts[tree, kind]
        _describe_nodes(trees.nodes[own], is_set[own], set_lines, program, tree, lines)
        _add_units(trees.nodes[own], is_set[own], lines, program, tree)
        program.starts[tree, ENTRIES] = program.starts[tree + 1, LEAVES]
        _add_table(trees.nodes[own], is_set[own], lines, program, tree)
