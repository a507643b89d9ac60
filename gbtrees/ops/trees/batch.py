"""Prediction for a batch, which walks no tree: see `gbtrees.ops.trees.program`.

The logits equal `training_predict`'s, bit for bit. Buckets are int8 ``[feature, row]``, padded to
whole batches, and `lines` is the program's `scratch`.
"""

from typing import Any

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.runtime.intrinsics import (
    count_true,
    flat,
    keep_apart,
    load,
    permute,
    splat,
    stack_array,
    store,
    view_lanes,
    where,
)
from gbtrees.ops.runtime.kernels import Scalar, inlined, kernel
from gbtrees.ops.trees.program import (
    BATCH_ROWS,
    BITS,
    BOTTOMS,
    ENTRIES,
    INPUTS,
    LEAVES,
    LIMIT,
    LIMITS,
    LINE,
    LINES,
    RESULT,
    SETS,
    SPARE_LEAVES,
    UNSURE,
    UPPERS,
    Program,
)

_LANES = 64  # one register of AVX-512, or two of AVX2
_WORDS = _LANES // 4
_TREES_AT_ONCE = 8
_LEAVES_AT_ONCE = _TREES_AT_ONCE * BATCH_ROWS


def room_for_totals(n_logits: int) -> Array:
    """Return the `totals` of `predict_batch`."""
    return np.zeros((BATCH_ROWS, -(-n_logits // SPARE_LEAVES) * SPARE_LEAVES), np.float32)


@inlined
def _spread(fourfold: Scalar) -> Any:
    return view_lanes(splat(fourfold, _WORDS), np.int8)


@inlined
def _fill_lines(program: Program, buckets: Array, start: int, lines: Array) -> None:
    """Write each bucket less 128, and less 129, which wraps a missing value round to the top.

    Either way a test is then one signed comparison.
    """
    for feature in range(len(buckets)):
        column = load(buckets, feature * buckets.shape[1] + start, BATCH_ROWS)
        store(lines, 2 * feature * BATCH_ROWS, column + -128)
        store(lines, (2 * feature + 1) * BATCH_ROWS, column + 127)
        lines[program.first_flag + 1 + feature] = count_true(column == 0) > 0
    for i in range(len(program.set_features)):  # its byte in a table, and its bit in either half
        own = buckets[program.set_features[i], start:]
        rows = lines[(2 * len(buckets) + 3 * i) * BATCH_ROWS :]
        for row in range(BATCH_ROWS):
            bit = 1 << (own[row] >> 4 & 7)
            rows[row] = own[row] & 15
            rows[BATCH_ROWS + row] = bit if own[row] >= 0 else 0
            rows[2 * BATCH_ROWS + row] = 0 if own[row] >= 0 else bit


@inlined
def _test_sets(program: Program, tree: int, lines: Array) -> None:
    """Write -128 for the rows that go left, and more for the others, by two byte shuffles."""
    result = program.first_set_result
    for i in range(program.starts[tree, SETS], program.starts[tree + 1, SETS]):
        first = program.set_lines[np.uintp(i)]
        lower, upper = (
            load(program.set_tables, 32 * i, 16),
            load(program.set_tables, 32 * i + 16, 16),
        )
        for row in range(0, BATCH_ROWS, 16):
            places = load(lines, first + row, 16)
            bits = permute(lower, places) & load(lines, first + BATCH_ROWS + row, 16)
            bits = bits + (permute(upper, places) & load(lines, first + 2 * BATCH_ROWS + row, 16))
            store(lines, result + row, bits + -128)
        result += BATCH_ROWS


@inlined
def _test(unit: Array, which: int, lines: Array, row: int) -> Any:
    """Return whether each row goes left."""
    return _spread(unit[LIMITS + which]) > load(lines, unit[LINES + which] + row, _LANES)


@inlined
def _ones(mask: Any) -> Any:
    """Return -1 where the mask holds and else 0, as a comparison leaves it."""
    return where(mask, splat(np.int8(-1), _LANES), 0)


@inlined
def _pick_leaves(unit: Array, lines: Array, row: int) -> Any:
    left = _spread(unit[INPUTS + 1]) + _ones(_test(unit, 1, lines, row))
    right = _spread(unit[INPUTS + 3]) + _ones(_test(unit, 2, lines, row))
    return where(_test(unit, 0, lines, row), left, right)


@inlined
def _pick_side(unit: Array, side: int, lines: Array, row: int) -> Any:
    left = load(lines, unit[INPUTS + 2 * side] + row, _LANES)
    right = load(lines, unit[INPUTS + 2 * side + 1] + row, _LANES)
    return where(_test(unit, 1 + side, lines, row), left, right)


@inlined
def _pick_lines(unit: Array, lines: Array, row: int) -> Any:
    left, right = _pick_side(unit, 0, lines, row), _pick_side(unit, 1, lines, row)
    return where(_test(unit, 0, lines, row), left, right)


@inlined
def _run_units(program: Program, tree: int, lines: Array, leaves: Array) -> None:
    first, stop, result = program.starts[tree], program.starts[tree + 1], np.uint32(0)
    for i in range(first[BOTTOMS], stop[BOTTOMS]):
        unit = program.bottoms[np.uintp(i)]
        one, other = _pick_leaves(unit, lines, 0), _pick_leaves(unit, lines, _LANES)
        result = unit[RESULT]
        store(lines, result, one)
        store(lines, result + _LANES, other)
    for i in range(stop[UPPERS] - 1, first[UPPERS] - 1, -1):
        unit = program.uppers[np.uintp(i)]
        one, other = _pick_lines(unit, lines, 0), _pick_lines(unit, lines, _LANES)
        result = unit[RESULT]
        store(lines, result, one)
        store(lines, result + _LANES, other)
    store(leaves, 0, load(lines, result, BATCH_ROWS))


@inlined
def _find_leaves(program: Program, tree: int, lines: Array, leaves: Array) -> Scalar:
    """Write each row's place among the program's leaves, counted from the one that is returned."""
    _test_sets(program, tree, lines)
    bits = program.bits[program.starts[tree, BITS] : program.starts[tree + 1, BITS]]
    one = other = splat(np.int8(0), _LANES)
    has_blanks = lines[program.first_flag :]
    has_table = len(bits) > 0
    for i in range(len(bits)):
        limit, line, unsure = _spread(bits[i, LIMIT]), bits[i, LINE], bits[i, UNSURE]
        one = one + one - _ones(limit > load(lines, line, _LANES))
        other = other + other - _ones(limit > load(lines, line + _LANES, _LANES))
        has_table &= has_blanks[unsure] == 0
    if has_table:
        store(leaves, 0, one)
        store(leaves, _LANES, other)
        return program.starts[tree, ENTRIES]
    _run_units(program, tree, lines, leaves)
    return program.starts[tree, LEAVES]


@inlined
def _add_eight(tables: Any, leaves: Array, sums: Array) -> None:
    keep_apart()  # so that each table has a register
    for row in range(len(sums)):
        total = sums[row]
        for i in range(_TREES_AT_ONCE):
            total += tables[i][np.uint8(leaves[i * BATCH_ROWS + row])]
        sums[row] = total


@inlined
def _add_values(values: Array, firsts: Array, leaves: Array, sums: Array) -> None:
    """Add the leaves of some trees to one logit."""
    if len(firsts) == _TREES_AT_ONCE:
        a, b, c, d = (
            values[firsts[0] :],
            values[firsts[1] :],
            values[firsts[2] :],
            values[firsts[3] :],
        )
        e, f, g, h = (
            values[firsts[4] :],
            values[firsts[5] :],
            values[firsts[6] :],
            values[firsts[7] :],
        )
        _add_eight((a, b, c, d, e, f, g, h), leaves, sums)
        return
    for i in range(len(firsts)):
        for row in range(len(sums)):
            sums[row] += values[firsts[i] + np.uint8(leaves[np.uintp(i * BATCH_ROWS + row)])]


@inlined
def _add_vectors(values: Array, firsts: Array, leaves: Array, n_rows: int, totals: Array) -> None:
    """The same for several logits. Lanes past the last of them gather values that nobody reads."""
    width = np.uintp(values.shape[1])
    for k in range(0, totals.shape[1], SPARE_LEAVES):
        for row in range(n_rows):
            total = load(totals, row * totals.shape[1] + k, SPARE_LEAVES)
            for i in range(_TREES_AT_ONCE):
                if i < len(firsts):
                    leaf = firsts[i] + np.uint8(leaves[i * BATCH_ROWS + row])
                    total = total + load(values, leaf * width + np.uintp(k), SPARE_LEAVES)
            store(totals, row * totals.shape[1] + k, total)


@kernel
def predict_batch(
    program: Program,
    buckets: Array2[np.int8],
    lines: Array1[np.int8],
    totals: Array2[np.float32],
    logits: Array2[np.float32],
) -> None:
    """Add every tree to `logits`. `totals` is from `room_for_totals`."""
    n_trees, n_logits = len(program.starts) - 1, logits.shape[1]
    leaves, firsts = stack_array(_LEAVES_AT_ONCE, np.int8), stack_array(_TREES_AT_ONCE, np.uint64)
    for start in range(0, len(logits), BATCH_ROWS):
        sums = logits[start : start + BATCH_ROWS]
        _fill_lines(program, buckets, start, lines)
        for row in range(len(sums) if n_logits > 1 else 0):
            for k in range(n_logits):
                totals[row, k] = sums[row, k]
        for first in range(0, n_trees, _TREES_AT_ONCE):
            n_now = min(_TREES_AT_ONCE, n_trees - first)
            for i in range(n_now):
                firsts[i] = _find_leaves(program, first + i, lines, leaves[i * BATCH_ROWS :])
            if n_logits == 1:
                _add_values(flat(program.leaf_values), firsts[:n_now], leaves, flat(sums))
            else:
                _add_vectors(program.leaf_values, firsts[:n_now], leaves, len(sums), totals)
        for row in range(len(sums) if n_logits > 1 else 0):
            for k in range(n_logits):
                sums[row, k] = totals[row, k]


@kernel
def list_batch(
    program: Program, buckets: Array2[np.int8], lines: Array1[np.int8], found: Array2[np.int32]
) -> None:
    """Write to ``found[tree, row]`` the leaf that each row reaches, counted from its root."""
    leaves = stack_array(BATCH_ROWS, np.int8)
    for start in range(0, found.shape[1], BATCH_ROWS):
        _fill_lines(program, buckets, start, lines)
        for tree in range(len(found)):
            nodes = program.leaf_nodes[_find_leaves(program, tree, lines, leaves) :]
            own = found[tree, start:]
            for row in range(min(len(own), BATCH_ROWS)):
                own[row] = nodes[np.uint8(leaves[row])]
