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

from gbtrees.ops.arrays import Array, Array1, Array2, Array3
from gbtrees.ops.buckets import LANES, MAX_BUCKETS, SparseBuckets
from gbtrees.ops.grow.shards import LOOKAHEAD
from gbtrees.ops.runtime.intrinsics import (
    convert,
    flat,
    keep_apart,
    load,
    prefetch,
    reinterpret,
    splat,
    stack_array,
    store,
    transpose,
    unpack,
    view_lanes,
)
from gbtrees.ops.runtime.kernels import Scalar, by_storage, inlined, kernel

# Scratch cells per feature. Not a power of two, or all features would compete for a few cache sets.
STRIDE = MAX_BUCKETS + 9
BLOCK_FEATURES = 16  # so that their scratch about fits the nearest cache
SPARE_WORDS = 3  # a vector load may read this far past a row's last word


class Words(NamedTuple):
    """Every row's coarse gradients and Hessians, seen in two widths."""

    whole: Array1[np.int32]  # [n_rows * n_words + SPARE_WORDS]
    halves: Array1[np.int16]  # the same memory as int16


class Scratch(NamedTuple):
    """Each thread's packed cells, seen in two widths. All zero between a flush and the next use."""

    whole: Array2[np.int64]  # [n_threads, n_cells * cell_width]
    halves: Array2[np.int32]  # the same memory as int32
    feature_starts: Array1[np.int64]  # [n_features]: each feature's first cell


class Run(NamedTuple):
    """Some rows of one shard, ``first_row + rows[:n_rows]``, and the block of features to sum."""

    first_row: int
    rows: Array  # uint16, with at least `LOOKAHEAD` items after the run
    n_rows: int
    block: int
    n_features: int


def cell_width(n_words: int) -> int:
    """Words per scratch cell: a whole number of the vectors that add to it."""
    return n_words if n_words <= 2 else (n_words + 3) // 4 * 4


_compiled_cell_width = inlined(cell_width)


@inlined
def _packed(word: int) -> Scalar:
    return (np.int64(word) >> 16 << 32) + (word & 0xFFFF)


@inlined
def _add_quad(cells: Array, quad: int, buckets: Scalar, packed: Scalar) -> None:
    for j in range(4):
        cells[np.uintp((4 * quad + j) * STRIDE + (buckets >> 8 * j & 255))] += packed


@inlined
def _add_single_words(table: Array, stride: int, run: Run, words: Array, cells: Array) -> None:
    keep_apart()
    rows, n_features = run.rows, run.n_features
    for i in range(run.n_rows):
        ahead = rows[i + LOOKAHEAD]
        prefetch(table, ahead * stride)
        prefetch(words, ahead)
        # All buckets are loaded first: a load that follows the stores has to wait.
        first, packed = rows[i] * stride, _packed(words[rows[i]])
        low = reinterpret(load(table, first, 8), np.int64)
        high = reinterpret(load(table, first + 8, 8), np.int64)
        _add_quad(cells, 0, low, packed)
        if n_features > 4:
            _add_quad(cells, 1, low >> 32, packed)
            if n_features > 8:
                _add_quad(cells, 2, high, packed)
                if n_features > 12:
                    _add_quad(cells, 3, high >> 32, packed)
    for j in range(n_features, n_features + 3 & ~3):  # the padding of each row counted as features
        cells[j * STRIDE] = 0


@inlined
def _add_word_vectors(
    table: Array, offset: int, run: Run, n_words: int, halves: Array, cells: Array
) -> None:
    keep_apart()
    rows, n_rows, n_features = run.rows, run.n_rows, run.n_features
    width = 2 * _compiled_cell_width(n_words)
    offsets = stack_array(BLOCK_FEATURES, np.int64)
    for i in range(n_rows):
        ahead = rows[i + LOOKAHEAD]
        prefetch(table, ahead * table.shape[1])
        prefetch(halves, ahead * 2 * n_words)
        first, buckets = rows[i] * 2 * n_words, table[rows[i], offset:]
        if n_words == 2:
            pair = convert(load(halves, first, 4), np.int32)
            for j in range(n_features):
                cell = (j * STRIDE + buckets[j]) * 4
                store(cells, cell, load(cells, cell, 4) + pair)
            continue
        quad = convert(load(halves, first, 8), np.int32)
        for j in range(n_features):
            cell = offsets[j] = (j * STRIDE + buckets[j]) * width
            store(cells, cell, load(cells, cell, 8) + quad)
        for lane in range(8, width, 8):
            quad = convert(load(halves, first + lane, 8), np.int32)
            for j in range(n_features):
                store(cells, offsets[j] + lane, load(cells, offsets[j] + lane, 8) + quad)


def _accumulate_dense(
    table: Array, run: Run, n_words: int, words: Words, scratch: Scratch, thread: int
) -> None:
    line, offset = divmod(run.block * BLOCK_FEATURES, table.shape[2])
    buckets = table[line, run.first_row :]
    for i in range(min(run.n_rows, LOOKAHEAD)):
        prefetch(buckets, run.rows[i] * buckets.shape[1])
        prefetch(words.whole, (run.first_row + run.rows[i]) * n_words)
    if n_words == 1:
        _add_single_words(
            flat(buckets)[offset:],
            table.shape[2],
            run,
            words.whole[run.first_row :],
            scratch.whole[thread],
        )
    else:
        halves = words.halves[2 * n_words * run.first_row :]
        _add_word_vectors(buckets, offset, run, n_words, halves, scratch.halves[thread])


def _accumulate_sparse(
    table: SparseBuckets, run: Run, n_words: int, words: Words, scratch: Scratch, thread: int
) -> None:
    cells, width = scratch.whole[thread], _compiled_cell_width(n_words)
    for k in range(n_words):
        for i in range(run.n_rows):
            row = run.first_row + run.rows[i]
            packed = _packed(words.whole[row * n_words + k])
            cells[len(cells) - width + k] += packed  # the node's total, for `_complete_sparse`
            entries = table.cells[table.row_starts[row] : table.row_starts[row + 1]]
            for entry in range(len(entries)):
                cells[np.uintp(entries[entry] * width + k)] += packed


def _complete_dense(table: Array, n_words: int, cells: Array) -> None:
    pass


def _complete_sparse(table: SparseBuckets, n_words: int, cells: Array) -> None:
    """Credit the rows that have no entry to the bucket for zero."""
    width = _compiled_cell_width(n_words)
    for k in range(n_words):
        total, cells[len(cells) - width + k] = cells[len(cells) - width + k], 0
        for feature in range(len(table.zero_buckets)):
            start, absent = table.cell_starts[feature], total
            for cell in range(start, table.cell_starts[feature + 1]):
                absent -= cells[np.uintp(cell * width + k)]
            cells[(start + table.zero_buckets[feature]) * width + k] += absent


# `accumulate` adds a run of rows to a thread's scratch, and `complete` readies it for the flush.
# A dense table is uint8 [line, row, byte]. A line has up to four blocks side by side, each padded
# with zeros to `BLOCK_FEATURES`. A sparse table is a single block.
accumulate = by_storage(_accumulate_dense, _accumulate_sparse)
complete = by_storage(_complete_dense, _complete_sparse)


@inlined
def _take_cell(cells: Array, place: int) -> Any:
    cell = load(cells, place, 4)
    store(cells, place, splat(np.int64(0), 4))
    return view_lanes(cell, np.int32)


@inlined
def _flush_vectors(cells: Array, first_cell: int, n_words: int, planes: Array, adds: bool) -> None:
    """`flush` for four words at a time, whose halves go to eight planes."""
    keep_apart()
    n_cells, width = len(planes) // (2 * n_words), _compiled_cell_width(n_words)
    for word in range(0, n_words, 4):
        h = splat(np.int32(0), LANES)
        for cell in range(0, n_cells, LANES):
            place = (first_cell + cell) * width + word
            a = h + _take_cell(cells, place)
            b = a + _take_cell(cells, place + width)
            c = b + _take_cell(cells, place + 2 * width)
            d = c + _take_cell(cells, place + 3 * width)
            e = d + _take_cell(cells, place + 4 * width)
            f = e + _take_cell(cells, place + 5 * width)
            g = f + _take_cell(cells, place + 6 * width)
            h = g + _take_cell(cells, place + 7 * width)
            columns = transpose((a, b, c, d, e, f, g, h))
            for plane in range(LANES):
                if plane < 2 * (n_words - word):
                    sums, at = convert(columns[plane], planes.dtype), (2 * word + plane) * n_cells
                    sums = sums + load(planes, at + cell, LANES) if adds else sums
                    store(planes, at + cell, sums)


@inlined
def _flush_words(cells: Array, n_words: int, planes: Array, adds: bool) -> None:
    """`flush` for cells of one word or two, which start at the feature's first."""
    n_cells, running = len(planes) // (2 * n_words), stack_array(MAX_BUCKETS, np.int64)
    for word in range(n_words):
        total = 0
        for group in range(n_cells // LANES):
            for lane in range(LANES):
                total += cells[np.uintp((group * LANES + lane) * n_words + word)]
                running[np.uintp(group * LANES + lane)] = total
        for cell in range(0, n_cells, LANES):
            low, high = unpack(load(running, cell, LANES))
            hessians, gradients = convert(low, planes.dtype), convert(high, planes.dtype)
            at = 2 * word * n_cells + cell
            if adds:
                hessians = hessians + load(planes, at, LANES)
                gradients = gradients + load(planes, at + n_cells, LANES)
            store(planes, at, hessians)
            store(planes, at + n_cells, gradients)
            if word == n_words - 1:
                for i in range(n_words):
                    store(cells, cell * n_words + i * LANES, splat(np.int64(0), LANES))


@inlined
def flush(cells: Array, first_cell: int, n_words: int, planes: Array, adds: bool) -> None:
    """Move one feature's scratch cells into its `planes`, adding to them or overwriting them."""
    if n_words > 2:
        _flush_vectors(cells, first_cell, n_words, planes, adds)
    elif n_words == 2:  # a constant, so that each width has its own loops
        _flush_words(cells[2 * first_cell :], np.int64(2), planes, adds)
    else:
        _flush_words(cells[first_cell:], np.int64(1), planes, adds)


@inlined
def subtract(parent: Array, child: Array) -> None:
    """Turn (part of) a parent's histogram into that of the other child."""
    for cell in range(0, len(parent), LANES):
        store(parent, cell, load(parent, cell, LANES) - load(child, cell, LANES))


@kernel
def fill_blocks(
    buckets: Array2[np.uint8],
    block_starts: Array1[np.int64],
    start: int,
    stop: int,
    blocks: Array3[np.uint8],
) -> None:
    """Copy some rows of ``buckets[feature, row]`` to the table that histograms read."""
    for first in range(start, stop, 256):
        for block in range(len(block_starts) - 1):
            line, offset = divmod(block * BLOCK_FEATURES, blocks.shape[2])
            rows = blocks[line, first : min(first + 256, stop)]
            for j in range(block_starts[block + 1] - block_starts[block]):
                column = buckets[block_starts[block] + j, first:]
                for row in range(len(rows)):
                    rows[row, np.uintp(offset + j)] = column[row]
