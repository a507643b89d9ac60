"""Prediction for a batch, which walks no tree: see `gbtrees.ops.trees.program`.

The logits equal `training_predict`'s, bit for bit. Buckets are uint8 ``[feature, row]``, padded to
whole batches.

Bit ``k`` of a mask's byte ``j`` is for row ``k * MASK + j``. So eight masks, taken as the bits of a
number, become a byte for each row by shifts alone, and the other way round.
"""

from typing import Any, NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2, aligned_zeros
from gbtrees.ops.buckets import WIDE_LANES
from gbtrees.ops.runtime.intrinsics import (
    convert,
    count_true,
    flat,
    join_bytes,
    keep_apart,
    load,
    order_for_joining,
    permute,
    splat,
    stack_array,
    store,
    view_lanes,
    where,
)
from gbtrees.ops.runtime.kernels import Scalar, has_avx512, inlined, kernel
from gbtrees.ops.trees.program import (
    ALL_ROWS,
    BATCH_ROWS,
    BLANKS_MATTER,
    BOUNDARIES,
    ENTRIES,
    FIRST_BOUNDARY,
    FIRST_RANGE,
    FIRST_SET,
    LEAVES,
    MASK,
    SETS,
    SPLITS,
    TEST,
    BatchProgram,
)

BYTE_LANES = 32  # one register of AVX2
_NINE_MASKS = 9 * MASK
_LADDER = 17 * MASK
_MOST_SHUFFLED = 64  # leaves
_LOGITS_AT_ONCE = _TREES_AT_ONCE = 8
_PLACES_AT_ONCE = _TREES_AT_ONCE * BATCH_ROWS


class Batch(NamedTuple):
    """What is known of the rows at hand."""

    masks: Array1[np.int8]
    # For each feature that sets test: the rows' bytes in a table, and their bits in either half.
    set_keys: Array1[np.int8]
    has_blanks: Array1[np.bool_]  # [1 + feature]; the first stays False


def _room_for_batch(program: BatchProgram) -> Batch:
    """Return a `Batch` for one thread to use."""
    masks = aligned_zeros((FIRST_RANGE + len(program.ranges) * MASK,), np.int8)
    masks[ALL_ROWS : ALL_ROWS + MASK] = -1
    set_keys = aligned_zeros((3 * len(program.set_features) * BATCH_ROWS,), np.int8)
    return Batch(masks, set_keys, np.zeros(len(program.range_starts), np.bool_))


@inlined
def _swap_bits(first: Any, second: Any, shift: int, lower: int) -> tuple[Any, Any]:
    """Swap the bits `lower` of `second` with those of `first` that lie `shift` higher."""
    changed = (first >> shift ^ second) & lower
    return first ^ changed << shift, second ^ changed


@inlined
def _words(masks: Array, which: int) -> Any:
    return view_lanes(load(masks, which * MASK, MASK), np.int64)


@inlined
def _transpose_bits(source: Array, result: Array) -> None:
    """Turn a byte for each row into the eight masks of its bits, or those masks into bytes."""
    fours, twos, ones = 0x0F0F0F0F0F0F0F0F, 0x3333333333333333, 0x5555555555555555
    a, e = _swap_bits(_words(source, 0), _words(source, 4), 4, fours)
    b, f = _swap_bits(_words(source, 1), _words(source, 5), 4, fours)
    c, g = _swap_bits(_words(source, 2), _words(source, 6), 4, fours)
    d, h = _swap_bits(_words(source, 3), _words(source, 7), 4, fours)
    (a, c), (b, d) = _swap_bits(a, c, 2, twos), _swap_bits(b, d, 2, twos)
    (e, g), (f, h) = _swap_bits(e, g, 2, twos), _swap_bits(f, h, 2, twos)
    (a, b), (c, d) = _swap_bits(a, b, 1, ones), _swap_bits(c, d, 1, ones)
    (e, f), (g, h) = _swap_bits(e, f, 1, ones), _swap_bits(g, h, 1, ones)
    for i, words in enumerate((a, b, c, d, e, f, g, h)):
        store(result, i * MASK, view_lanes(words, np.int8))


@inlined
def _fill_ladder(bits: Array, ladder: Array) -> None:
    """From the masks of a number's four bits, write those of its being at least 0, 1, ... 16."""
    store(ladder, 0, splat(np.int8(-1), MASK))
    store(ladder, 16 * MASK, splat(np.int8(0), MASK))
    for place in range(4):
        bit = load(bits, place * MASK, MASK)
        for i in range(1 << place):
            lower = load(ladder, i * MASK, MASK)
            store(ladder, i * MASK, bit | lower)
            store(ladder, (i + (1 << place)) * MASK, bit & lower)


@inlined
def _test_ranges(program: BatchProgram, feature: int, column: Array, batch: Batch) -> None:
    """A bucket is compared in two halves of four bits, whose masks all the tests share."""
    bits = stack_array(BATCH_ROWS, np.int8)
    upper, lower = stack_array(_LADDER, np.int8), stack_array(_LADDER, np.int8)
    _transpose_bits(column, bits)
    _fill_ladder(bits, lower)
    _fill_ladder(bits[4 * MASK :], upper)
    blanks = (load(upper, MASK, MASK) | load(lower, MASK, MASK)) ^ -1
    batch.has_blanks[feature + 1] = count_true(blanks == 0) < MASK
    for i in range(program.range_starts[feature], program.range_starts[feature + 1]):
        code = np.int64(program.ranges[np.uintp(i)])
        sixteens, rest = (code >> 5) * MASK, (code >> 1 & 15) * MASK
        above = load(upper, sixteens, MASK) & load(lower, rest + MASK, MASK)
        above = above | load(upper, sixteens + MASK, MASK)
        store(batch.masks, FIRST_RANGE + i * MASK, above | blanks & -(code & 1))


@inlined
def _start_batch(program: BatchProgram, buckets: Array, start: int, batch: Batch) -> None:
    """Take the rows from `start` on of int8 ``buckets[feature, row]``."""
    for feature in range(len(buckets)):
        _test_ranges(program, feature, buckets[feature, start:], batch)
    for i in range(len(program.set_features)):
        column, keys = (
            buckets[program.set_features[i], start:],
            batch.set_keys[3 * i * BATCH_ROWS :],
        )
        for row in range(BATCH_ROWS):
            bit = 1 << (column[row] >> 4 & 7)
            keys[row] = column[row] & 15
            keys[BATCH_ROWS + row] = bit if column[row] >= 0 else 0
            keys[2 * BATCH_ROWS + row] = 0 if column[row] >= 0 else bit


@inlined
def _test_sets(program: BatchProgram, tree: int, batch: Batch) -> None:
    """Each row's bit of a set's table is looked up by two byte shuffles."""
    result, keys = FIRST_SET, batch.set_keys
    for i in range(program.starts[tree, SETS], program.starts[tree + 1, SETS]):
        first = 3 * BATCH_ROWS * np.int64(program.set_places[np.uintp(i)])
        lower = load(program.set_tables, 32 * i, 16)
        upper = load(program.set_tables, 32 * i + 16, 16)
        for half in range(0, MASK, BYTE_LANES):
            test = splat(np.int8(0), BYTE_LANES)
            for k in range(8):
                row = first + half + k * MASK
                places = load(keys, row, BYTE_LANES)
                hits = permute(lower, places) & load(keys, row + BATCH_ROWS, BYTE_LANES)
                hits = hits | permute(upper, places) & load(keys, row + 2 * BATCH_ROWS, BYTE_LANES)
                test = test | where(hits == 0, splat(np.int8(1 << k), BYTE_LANES), 0)
            store(batch.masks, result + half, test ^ -1)
        result += MASK


@inlined
def _count_boundaries(boundaries: Array, masks: Array, step: int, carry: Any, bits: Array) -> Any:
    """Write three bits of the leaf numbers, from the one worth `step` up, and return the first.

    A bit flips at each boundary whose number is a multiple of its worth. `carry` is the bit above.
    """
    ones = twos = fours = splat(np.int8(0), MASK)
    last = len(boundaries) - 1  # which is empty
    for first in range(0, last - step, 8 * step):
        for i in range(1, 8):
            number = first + i if step == 1 else min(first + i * step, last)
            boundary = load(masks, boundaries[np.uintp(number)], MASK)
            if i & 1:
                ones = ones ^ boundary
            elif i & 2:
                twos = twos ^ boundary
            else:
                fours = fours ^ boundary
    store(bits, 2 * MASK, carry ^ fours)
    store(bits, MASK, carry ^ fours ^ twos)
    store(bits, 0, carry ^ fours ^ twos ^ ones)
    return carry ^ fours ^ twos ^ ones


@inlined
def _number_leaves(splits: Array, boundaries: Array, masks: Array, bits: Array) -> None:
    """Write the masks of the bits of each row's leaf number."""
    for i in range(len(splits)):
        goes_right = load(masks, splits[i].before, MASK) & load(masks, splits[i].test, MASK)
        store(masks, FIRST_BOUNDARY + i * MASK, goes_right | load(masks, splits[i].after, MASK))
    carry = _count_boundaries(boundaries, masks, 64, splat(np.int8(0), MASK), bits[6 * MASK :])
    carry = _count_boundaries(boundaries, masks, 8, carry, bits[3 * MASK :])
    _count_boundaries(boundaries, masks, 1, carry, bits)


@inlined
def _place_rows(
    program: BatchProgram, tree: int, batch: Batch, places: Array
) -> tuple[Scalar, Scalar]:
    """Write each row's place in a run of the program's leaves. Return its start and its length."""
    first, stop = program.starts[tree], program.starts[tree + 1]
    _test_sets(program, tree, batch)
    bits, table = stack_array(_NINE_MASKS, np.int8), program.bits[tree]
    has_table = stop[LEAVES] > first[ENTRIES]
    for i in range(8):
        has_table &= not batch.has_blanks[table[i, BLANKS_MATTER]]
    if has_table:
        for i in range(8):
            store(bits, i * MASK, load(batch.masks, table[i, TEST], MASK))
    else:
        boundaries = program.boundaries[first[BOUNDARIES] : stop[BOUNDARIES]]
        _number_leaves(program.splits[first[SPLITS] : stop[SPLITS]], boundaries, batch.masks, bits)
    _transpose_bits(bits, places)
    if has_table:
        return first[ENTRIES], stop[LEAVES] - first[ENTRIES]
    return first[LEAVES], first[ENTRIES] - first[LEAVES]


def predict_batch(program: BatchProgram, buckets: Array, logits: Array) -> None:
    """Add every tree to float32 ``logits[row, k]``."""
    batch = _room_for_batch(program)
    if logits.shape[1] == 1:
        _predict_numbers(program, buckets.view(np.int8), batch, has_avx512(), logits.reshape(-1))
    else:
        n_groups = -(-logits.shape[1] // _LOGITS_AT_ONCE)
        sums = aligned_zeros((n_groups, BATCH_ROWS * _LOGITS_AT_ONCE), np.float32)
        _predict_vectors(program, buckets.view(np.int8), batch, sums, logits)


def list_batch(program: BatchProgram, buckets: Array, leaves: Array) -> None:
    """Write to int32 ``leaves[tree, row]`` the leaf that a row reaches, counted from its root."""
    _list_leaves(program, buckets.view(np.int8), _room_for_batch(program), leaves)


@inlined
def _pick_byte(tables: Array, first: int, places: Any) -> Any:
    """Look a byte up in the 64 from `first` on. A shuffle reaches 16 of them."""
    within, is_even = places & 15, places & 16 == 0
    a, b = permute(load(tables, first, 16), within), permute(load(tables, first + 16, 16), within)
    c = permute(load(tables, first + 32, 16), within)
    d = permute(load(tables, first + 48, 16), within)
    return where(places > 31, where(is_even, c, d), where(is_even, a, b))


@inlined
def _add_by_shuffles(tables: Array, first: int, places: Array, sums: Array) -> None:
    """Look many rows' values up at once, a byte at a time. That is quicker than a load for each."""
    size = tables.shape[1]
    for row in range(0, len(sums), BYTE_LANES):
        ids = order_for_joining(load(places, row, BYTE_LANES))
        a, b = _pick_byte(tables, first, ids), _pick_byte(tables, first + size, ids)
        c = _pick_byte(tables, first + 2 * size, ids)
        d = _pick_byte(tables, first + 3 * size, ids)
        for i, values in enumerate(join_bytes((a, b, c, d))):
            store(sums, row + 8 * i, load(sums, row + 8 * i, 8) + values)


@inlined
def _add_by_permutes(values: Array, places: Array, sums: Array) -> None:
    """As `_add_by_shuffles`, for AVX-512, one of whose registers holds 16 whole values."""
    keep_apart()
    a, b = load(values, 0, WIDE_LANES), load(values, WIDE_LANES, WIDE_LANES)
    c, d = load(values, 2 * WIDE_LANES, WIDE_LANES), load(values, 3 * WIDE_LANES, WIDE_LANES)
    for row in range(0, len(sums), WIDE_LANES):
        ids = convert(load(places, row, WIDE_LANES), np.int32)
        found = where(ids > 15, permute(b, ids & 15), permute(a, ids & 15))
        found = where(ids > 31, permute(c, ids & 15), found)
        found = where(ids > 47, permute(d, ids & 15), found)
        store(sums, row, load(sums, row, WIDE_LANES) + found)


@kernel
def _predict_numbers(
    program: BatchProgram,
    buckets: Array2[np.int8],
    batch: Batch,
    is_wide: bool,
    logits: Array1[np.float32],
) -> None:
    places, sums = stack_array(BATCH_ROWS, np.int8), stack_array(BATCH_ROWS, np.float32)
    for start in range(0, len(logits), BATCH_ROWS):
        out = logits[start : start + BATCH_ROWS]
        _start_batch(program, buckets, start, batch)
        for row in range(BATCH_ROWS):
            sums[row] = out[row] if row < len(out) else 0
        padded = sums[: -(-len(out) // BYTE_LANES) * BYTE_LANES]
        for tree in range(len(program.starts) - 1):
            first, n_leaves = _place_rows(program, tree, batch, places)
            if n_leaves <= _MOST_SHUFFLED and is_wide:
                _add_by_permutes(flat(program.leaf_values)[first:], places, padded)
            elif n_leaves <= _MOST_SHUFFLED:
                _add_by_shuffles(program.leaf_bytes, first, places, padded)
            else:
                values = flat(program.leaf_values)[first:]
                for row in range(len(out)):
                    sums[row] += values[np.uint8(places[row])]
        for row in range(len(out)):
            out[row] = sums[row]


@inlined
def _add_vectors(values: Array, firsts: Array, places: Array, n_rows: int, sums: Array) -> None:
    """Add the leaves of some trees. Lanes past the last logit gather values that nobody reads."""
    width = np.uintp(values.shape[1])
    for group in range(len(sums)):
        totals, offset = sums[group], np.uintp(group * _LOGITS_AT_ONCE)
        for row in range(n_rows):
            total = load(totals, row * _LOGITS_AT_ONCE, _LOGITS_AT_ONCE)
            for i in range(_TREES_AT_ONCE):
                if i < len(firsts):
                    leaf = firsts[i] + np.uint8(places[i * BATCH_ROWS + row])
                    total = total + load(values, leaf * width + offset, _LOGITS_AT_ONCE)
            store(totals, row * _LOGITS_AT_ONCE, total)


@kernel
def _predict_vectors(
    program: BatchProgram,
    buckets: Array2[np.int8],
    batch: Batch,
    sums: Array2[np.float32],
    logits: Array2[np.float32],
) -> None:
    """`sums` has a row for each group of logits that are added at once."""
    n_trees, n_logits = len(program.starts) - 1, logits.shape[1]
    places, firsts = stack_array(_PLACES_AT_ONCE, np.int8), stack_array(_TREES_AT_ONCE, np.uint64)
    for start in range(0, len(logits), BATCH_ROWS):
        out = logits[start : start + BATCH_ROWS]
        _start_batch(program, buckets, start, batch)
        for row in range(len(out)):
            for k in range(n_logits):
                place = row * _LOGITS_AT_ONCE + k % _LOGITS_AT_ONCE
                sums[k // _LOGITS_AT_ONCE, place] = out[row, k]
        for first in range(0, n_trees, _TREES_AT_ONCE):
            n_now = min(_TREES_AT_ONCE, n_trees - first)
            for i in range(n_now):
                firsts[i] = _place_rows(program, first + i, batch, places[i * BATCH_ROWS :])[0]
            _add_vectors(program.leaf_values, firsts[:n_now], places, len(out), sums)
        for row in range(len(out)):
            for k in range(n_logits):
                place = row * _LOGITS_AT_ONCE + k % _LOGITS_AT_ONCE
                out[row, k] = sums[k // _LOGITS_AT_ONCE, place]


@kernel
def _list_leaves(
    program: BatchProgram, buckets: Array2[np.int8], batch: Batch, leaves: Array2[np.int32]
) -> None:
    places = stack_array(BATCH_ROWS, np.int8)
    for start in range(0, leaves.shape[1], BATCH_ROWS):
        _start_batch(program, buckets, start, batch)
        for tree in range(len(leaves)):
            nodes = program.leaf_nodes[_place_rows(program, tree, batch, places)[0] :]
            out = leaves[tree, start:]
            for row in range(min(len(out), BATCH_ROWS)):
                out[row] = nodes[np.uint8(places[row])]
