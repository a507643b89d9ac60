"""Prediction for a batch, which walks no tree: see `gbtrees.ops.trees.program`.

The logits equal `training_predict`'s, bit for bit. Buckets are uint8 ``[feature, row]``, padded to
whole batches.
"""

from typing import Any

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2, aligned_zeros
from gbtrees.ops.runtime.intrinsics import (
    flat,
    join_bytes,
    load,
    order_for_joining,
    permute,
    stack_array,
    store,
    where,
)
from gbtrees.ops.runtime.kernels import inlined, kernel
from gbtrees.ops.trees.masks import BYTE_LANES, Batch, place_rows, room_for_batch, start_batch
from gbtrees.ops.trees.program import BATCH_ROWS, Program

_MOST_SHUFFLED = 64  # leaves
_LOGITS_AT_ONCE = _TREES_AT_ONCE = 8
_PLACES_AT_ONCE = _TREES_AT_ONCE * BATCH_ROWS


def predict_batch(program: Program, buckets: Array, logits: Array) -> None:
    """Add every tree to float32 ``logits[row, k]``."""
    arguments = program, buckets.view(np.int8), room_for_batch(program)
    if (n_logits := logits.shape[1]) == 1:
        _predict_numbers(*arguments, logits.reshape(-1))
        return
    shape = -(-n_logits // _LOGITS_AT_ONCE), BATCH_ROWS, _LOGITS_AT_ONCE
    _predict_vectors(*arguments, aligned_zeros(shape, np.float32).reshape(shape[0], -1), logits)


def list_batch(program: Program, buckets: Array, found: Array) -> None:
    """Write to int32 ``found[tree, row]`` the leaf that each row reaches, counted from its root."""
    _list_leaves(program, buckets.view(np.int8), room_for_batch(program), found)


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
        own = order_for_joining(load(places, row, BYTE_LANES))
        a, b = _pick_byte(tables, first, own), _pick_byte(tables, first + size, own)
        c = _pick_byte(tables, first + 2 * size, own)
        d = _pick_byte(tables, first + 3 * size, own)
        for i, values in enumerate(join_bytes((a, b, c, d))):
            store(sums, row + 8 * i, load(sums, row + 8 * i, 8) + values)


@kernel
def _predict_numbers(
    program: Program, buckets: Array2[np.int8], batch: Batch, logits: Array1[np.float32]
) -> None:
    places, sums = stack_array(BATCH_ROWS, np.int8), stack_array(BATCH_ROWS, np.float32)
    for start in range(0, len(logits), BATCH_ROWS):
        own = logits[start : start + BATCH_ROWS]
        start_batch(program, buckets, start, batch)
        for row in range(BATCH_ROWS):
            sums[row] = own[row] if row < len(own) else 0
        padded = sums[: -(-len(own) // BYTE_LANES) * BYTE_LANES]
        for tree in range(len(program.starts) - 1):
            first, n_leaves = place_rows(program, tree, batch, places)
            if n_leaves <= _MOST_SHUFFLED:
                _add_by_shuffles(program.leaf_bytes, first, places, padded)
            else:
                values = flat(program.leaf_values)[first:]
                for row in range(len(own)):
                    sums[row] += values[np.uint8(places[row])]
        for row in range(len(own)):
            own[row] = sums[row]


@inlined
def _add_vectors(values: Array, firsts: Array, places: Array, n_rows: int, sums: Array) -> None:
    """Add the leaves of some trees. Lanes past the last logit gather values that nobody reads."""
    width = np.uintp(values.shape[1])
    for group in range(len(sums)):
        own, offset = sums[group], np.uintp(group * _LOGITS_AT_ONCE)
        for row in range(n_rows):
            total = load(own, row * _LOGITS_AT_ONCE, _LOGITS_AT_ONCE)
            for i in range(_TREES_AT_ONCE):
                if i < len(firsts):
                    leaf = firsts[i] + np.uint8(places[i * BATCH_ROWS + row])
                    total = total + load(values, leaf * width + offset, _LOGITS_AT_ONCE)
            store(own, row * _LOGITS_AT_ONCE, total)


@kernel
def _predict_vectors(
    program: Program,
    buckets: Array2[np.int8],
    batch: Batch,
    sums: Array2[np.float32],
    logits: Array2[np.float32],
) -> None:
    """`sums` has a row for each group of logits that are added at once."""
    n_trees, n_logits = len(program.starts) - 1, logits.shape[1]
    places, firsts = stack_array(_PLACES_AT_ONCE, np.int8), stack_array(_TREES_AT_ONCE, np.uint64)
    for start in range(0, len(logits), BATCH_ROWS):
        own = logits[start : start + BATCH_ROWS]
        start_batch(program, buckets, start, batch)
        for row in range(len(own)):
            for k in range(n_logits):
                place = row * _LOGITS_AT_ONCE + k % _LOGITS_AT_ONCE
                sums[k // _LOGITS_AT_ONCE, place] = own[row, k]
        for first in range(0, n_trees, _TREES_AT_ONCE):
            n_now = min(_TREES_AT_ONCE, n_trees - first)
            for i in range(n_now):
                firsts[i] = place_rows(program, first + i, batch, places[i * BATCH_ROWS :])[0]
            _add_vectors(program.leaf_values, firsts[:n_now], places, len(own), sums)
        for row in range(len(own)):
            for k in range(n_logits):
                place = row * _LOGITS_AT_ONCE + k % _LOGITS_AT_ONCE
                own[row, k] = sums[k // _LOGITS_AT_ONCE, place]


@kernel
def _list_leaves(
    program: Program, buckets: Array2[np.int8], batch: Batch, found: Array2[np.int32]
) -> None:
    places = stack_array(BATCH_ROWS, np.int8)
    for start in range(0, found.shape[1], BATCH_ROWS):
        start_batch(program, buckets, start, batch)
        for tree in range(len(found)):
            nodes = program.leaf_nodes[place_rows(program, tree, batch, places)[0] :]
            own = found[tree, start:]
            for row in range(min(len(own), BATCH_ROWS)):
                own[row] = nodes[np.uint8(places[row])]
