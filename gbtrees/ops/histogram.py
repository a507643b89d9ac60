"""Sums of gradients and Hessians by feature and bucket.

Rows are added into a small *scratch* histogram of packed cells. A cell has one int64 word per
logit, Hessian in the low half and gradient in the high, and one more word if rows are counted. The
halves cannot overflow within 65,536 rows, after which the scratch is flushed.

A flushed *histogram* is flat, ``[feature][plane][cell]``. Planes ``2w`` and ``2w + 1`` hold the two
halves of word ``w``, as running sums over the buckets: cell ``b`` is the left side of the split at
``b``, and the last cell is the node's total. It is int32 for a table of at most 65,536 rows, and
otherwise float64, which holds the same integers exactly.

Features are handled in *blocks* whose scratch fits the processor's nearest caches.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload

from gbtrees.ops.buckets import LANES, MAX_BUCKETS, Array, SparseBuckets
from gbtrees.ops.compiler import PIECE_OPTIONS, piece
from gbtrees.ops.machine import prefetch, reinterpret, stack_array
from gbtrees.ops.shards import LOOKAHEAD
from gbtrees.ops.simd import convert, load, store, unpack

# Scratch cells per feature. Not a power of two, or all features would compete for a few cache sets.
STRIDE = MAX_BUCKETS + 9
SPARE_WORDS = 3  # a vector load may read this far past a row's last word


class Words(NamedTuple):
    """Every row's coarse gradients and Hessians, seen in two widths."""

    whole: Array  # int32 [n_rows * n_words + SPARE_WORDS]
    halves: Array  # the same memory as int16


class Scratch(NamedTuple):
    """Each thread's packed cells, seen in two widths. All zero between a flush and the next use."""

    whole: Array  # int64 [n_threads, n_cells * cell_width]
    halves: Array  # the same memory as int32
    feature_starts: Array  # int64 [n_features]: each feature's first cell


def _cell_width(n_words: int) -> int:
    """Words per scratch cell: a whole number of the vectors that add to it."""
    return n_words if n_words <= 2 else (n_words + 3) // 4 * 4


cell_width = _cell_width
_compiled_cell_width = piece(_cell_width)


@piece
def _packed(word: int) -> int:
    return (np.int64(word) >> 16 << 32) + (word & 0xFFFF)


@piece
def _add_single_words(
    block: Array, n_features: int, rows: Array, n_rows: int, words: Array, cells: Array
) -> None:
    n_quads = (n_features + 3) >> 2
    for i in range(n_rows):
        ahead = rows[i + LOOKAHEAD]
        prefetch(block, ahead * block.shape[1])
        prefetch(words, ahead)
        first, packed = rows[i] * block.shape[1], _packed(words[rows[i]])
        # Four buckets per load, one load ahead: a load that follows the stores has to wait.
        following = reinterpret(load(block, first, 4), np.uint32)
        for quad in range(n_quads):
            buckets = following
            following = reinterpret(load(block, first + 4 * quad + 4, 4), np.uint32)
            for j in range(4):
                cells[np.uintp((4 * quad + j) * STRIDE + (buckets >> 8 * j & 255))] += packed
    for j in range(n_features, 4 * n_quads):  # the padding of each row counted as features
        cells[j * STRIDE] = 0


@piece
def _add_word_vectors(
    block: Array,
    n_features: int,
    rows: Array,
    n_rows: int,
    n_words: int,
    halves: Array,
    cells: Array,
) -> None:
    width = 2 * _compiled_cell_width(n_words)
    offsets = stack_array(64, np.int64)
    for i in range(n_rows):
        ahead = rows[i + LOOKAHEAD]
        prefetch(block, ahead * block.shape[1])
        prefetch(halves, ahead * 2 * n_words)
        row = rows[i]
        first = row * 2 * n_words
        if n_words == 2:
            pair = convert(load(halves, first, 4), np.int32)
            for j in range(n_features):
                cell = (j * STRIDE + block[row, j]) * 4
                store(cells, cell, load(cells, cell, 4) + pair)
            continue
        quad = convert(load(halves, first, 8), np.int32)
        for j in range(n_features):
            cell = offsets[j] = (j * STRIDE + block[row, j]) * width
            store(cells, cell, load(cells, cell, 8) + quad)
        for lane in range(8, width, 8):
            quad = convert(load(halves, first + lane, 8), np.int32)
            for j in range(n_features):
                store(cells, offsets[j] + lane, load(cells, offsets[j] + lane, 8) + quad)


def _accumulate_dense(
    table, block, n_features, first_row, rows, n_rows, n_words, words, scratch, thread
):  # type: ignore[no-untyped-def]
    buckets = table[block, first_row:]
    if n_words == 1:
        cells = scratch.whole[thread]
        _add_single_words(buckets, n_features, rows, n_rows, words.whole[first_row:], cells)
    else:
        halves = words.halves[2 * n_words * first_row :]
        _add_word_vectors(
            buckets, n_features, rows, n_rows, n_words, halves, scratch.halves[thread]
        )


def _accumulate_sparse(
    table, block, n_features, first_row, rows, n_rows, n_words, words, scratch, thread
):  # type: ignore[no-untyped-def]
    cells, width = scratch.whole[thread], _compiled_cell_width(n_words)
    for k in range(n_words):
        for i in range(n_rows):
            row = first_row + rows[i]
            packed = _packed(words.whole[row * n_words + k])
            cells[len(cells) - width + k] += packed  # the node's total, for `_complete_sparse`
            entries = table.cells[table.row_starts[row] : table.row_starts[row + 1]]
            for entry in range(len(entries)):
                cells[np.uintp(entries[entry] * width + k)] += packed


def accumulate(
    table: Array | SparseBuckets,
    block: int,
    n_features: int,
    first_row: int,
    rows: Array,
    n_rows: int,
    n_words: int,
    words: Words,
    scratch: Scratch,
    thread: int,
) -> None:
    """Add rows ``first_row + rows[:n_rows]`` to a thread's scratch. For compiled code only.

    A dense `table` is uint8 ``[block, row, feature in block]``, with one spare row, and rows padded
    with zeros to a multiple of 4. A sparse one is a single block.
    """
    raise NotImplementedError


@overload(accumulate, jit_options=PIECE_OPTIONS, strict=False)
def _choose_accumulate(table: Any, *args: Any) -> Any:
    return _accumulate_dense if isinstance(table, types.Array) else _accumulate_sparse


def _complete_sparse(table, n_words, cells):  # type: ignore[no-untyped-def]
    width = _compiled_cell_width(n_words)
    for k in range(n_words):
        total, cells[len(cells) - width + k] = cells[len(cells) - width + k], 0
        for feature in range(len(table.zero_buckets)):
            start, absent = table.cell_starts[feature], total
            for cell in range(start, table.cell_starts[feature + 1]):
                absent -= cells[np.uintp(cell * width + k)]
            cells[(start + table.zero_buckets[feature]) * width + k] += absent


def complete(table: Array | SparseBuckets, n_words: int, cells: Array) -> None:
    """Credit the rows that a sparse table leaves out to the bucket for zero. For compiled code."""
    raise NotImplementedError


@overload(complete, jit_options=PIECE_OPTIONS, strict=False)
def _choose_complete(table: Any, n_words: Any, cells: Any) -> Any:
    return (
        (lambda table, n_words, cells: None) if isinstance(table, types.Array) else _complete_sparse
    )


@piece
def flush(cells: Array, first_cell: int, n_words: int, planes: Array, adds: bool) -> None:
    """Move one feature's scratch cells into its `planes`, adding to them or overwriting them."""
    n_cells, width = len(planes) // (2 * n_words), _compiled_cell_width(n_words)
    running = stack_array(MAX_BUCKETS, np.int64)
    for word in range(n_words):
        total, position = 0, np.uintp(first_cell * width + word)
        for group in range(n_cells // LANES):
            for lane in range(LANES):
                total += cells[position]
                cells[position] = 0
                running[group * LANES + lane] = total
                position += np.uintp(width)
        for cell in range(2 * word * n_cells, (2 * word + 1) * n_cells, LANES):
            low, high = unpack(load(running, cell - 2 * word * n_cells, LANES))
            hessians, gradients = convert(low, planes.dtype), convert(high, planes.dtype)
            if adds:
                hessians = hessians + load(planes, cell, LANES)
                gradients = gradients + load(planes, cell + n_cells, LANES)
            store(planes, cell, hessians)
            store(planes, cell + n_cells, gradients)


@piece
def subtract(parent: Array, child: Array) -> None:
    """Turn (part of) a parent's histogram into that of the other child."""
    for cell in range(0, len(parent), LANES):
        store(parent, cell, load(parent, cell, LANES) - load(child, cell, LANES))
