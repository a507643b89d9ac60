"""Sums of gradients and Hessians by feature and bucket.

Rows are added into a small *scratch* histogram of packed cells. A cell has one int64 word per
logit, Hessian in the low half and gradient in the high, and one more word if rows are counted. The
halves cannot overflow within 65,536 rows, after which the scratch is flushed. A single logit can
instead *pack its counts* into the same word. That costs three bits of precision, and more flushes.

A flushed *histogram* is flat, ``[feature][plane][cell]``. Planes ``2w`` and ``2w + 1`` hold the two
halves of word ``w``, as running sums over the buckets: cell ``b`` is the left side of the split at
``b``, and the last cell is the node's total. It is int32 for a table of at most 65,536 rows, and
otherwise float64, which holds the same integers exactly.

Features are handled in *blocks* whose scratch fits the processor's nearest caches.
"""

from typing import Any, NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.buckets import LANES, WIDE_LANES, SparseBuckets
from gbtrees.ops.grow.gradients import BITS_FOR_COUNTS, COARSE_BITS, SHARD_ROWS
from gbtrees.ops.grow.layout import BLOCK_FEATURES, STRIDE, Layout, unbundle
from gbtrees.ops.grow.shards import LOOKAHEAD
from gbtrees.ops.runtime.intrinsics import (
    convert,
    deinterleave,
    flat,
    keep_apart,
    load,
    prefetch,
    reinterpret,
    running_sums,
    splat,
    stack_array,
    store,
    total,
    transpose,
    view_lanes,
)
from gbtrees.ops.runtime.kernels import Scalar, by_storage, inlined

SPARE_WORDS = 3  # a vector load may read this far past a row's last word

# The fields of a word that packs its counts, from the lowest: rows, Hessians, gradients.
_COUNT_BITS = 13
_HESSIAN_BITS = COARSE_BITS - BITS_FOR_COUNTS + _COUNT_BITS
_GRADIENT_SHIFT = _COUNT_BITS + _HESSIAN_BITS
_MOST_COUNTED = (1 << _COUNT_BITS) - 1


class Words(NamedTuple):
    """Every row's coarse gradients and Hessians, seen in two widths."""

    whole: Array1[np.int32]  # [n_rows * n_words + SPARE_WORDS]
    halves: Array1[np.int16]  # the same memory as int16
    n_words: int  # of a row, and of a scratch cell
    packs_counts: bool


class Scratch(NamedTuple):
    """Each thread's packed cells, seen in two widths. All zero between a flush and the next use."""

    whole: Array2[np.int64]  # [n_threads, n_cells * cell_width]
    halves: Array2[np.int32]  # the same memory as int32
    layout: Layout


class Run(NamedTuple):
    """Some rows of one shard, ``first_row + rows[:n_rows]``, and the block of features to sum."""

    first_row: int
    rows: Array  # uint16, with at least `LOOKAHEAD` items after the run
    n_rows: int
    block: int
    n_features: int  # as bytes of a dense table


def cell_width(n_words: int) -> int:
    """Words per scratch cell: a whole number of the vectors that add to it."""
    return n_words if n_words <= 2 else (n_words + 3) // 4 * 4


_compiled_cell_width = inlined(cell_width)


@inlined
def rows_per_flush(words: Words) -> int:
    return _MOST_COUNTED if words.packs_counts else SHARD_ROWS


@inlined
def _packed(word: int, packs_counts: bool) -> Scalar:
    gradient, hessian = np.int64(word) >> 16, word & 0xFFFF
    if packs_counts:
        return (gradient << _GRADIENT_SHIFT) + (hessian << _COUNT_BITS) + 1
    return (gradient << 32) + hessian


@inlined
def _add_quad(cells: Array, quad: int, buckets: Scalar, packed: Scalar, count: int) -> None:
    for j in range(4):
        if j >= count:
            break
        cells[np.uintp((4 * quad + j) * STRIDE + (buckets >> 8 * j & 255))] += packed


@inlined
def _add_eight(cells: Array, quad: int, buckets: Scalar, n_features: int, packed: Scalar) -> None:
    if n_features >= 4:
        _add_quad(cells, quad, buckets, packed, 4)
        if n_features >= 8:
            _add_quad(cells, quad + 1, buckets >> 32, packed, 4)
        else:
            _add_quad(cells, quad + 1, buckets >> 32, packed, n_features - 4)
    else:
        _add_quad(cells, quad, buckets, packed, n_features)


@inlined
def _add_sixteen(
    cells: Array, quad: int, table: Array, first: int, n_features: int, packed: Scalar
) -> None:
    # All buckets are loaded first: a load that follows the stores has to wait.
    low = reinterpret(load(table, first, 8), np.int64)
    high = reinterpret(load(table, first + 8, 8), np.int64)
    _add_eight(cells, quad, low, n_features, packed)
    if n_features > 8:
        _add_eight(cells, quad + 2, high, n_features - 8, packed)


@inlined
def _add_single_words(
    table: Array, stride: int, run: Run, words: Array, packs_counts: bool, cells: Array
) -> None:
    keep_apart()
    rows, n_features = run.rows, run.n_features
    for i in range(run.n_rows):
        ahead = rows[i + LOOKAHEAD]
        prefetch(table, ahead * stride)
        prefetch(words, ahead)
        first, packed = rows[i] * stride, _packed(words[rows[i]], packs_counts)
        _add_sixteen(cells, 0, table, first, n_features, packed)
        if n_features > 16:
            _add_sixteen(cells, 4, table, first + 16, n_features - 16, packed)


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


def _accumulate_dense(table: Array, run: Run, words: Words, scratch: Scratch, thread: int) -> None:
    line, offset = divmod(run.block * scratch.layout.block_width, table.shape[2])
    buckets, n_words = table[line, run.first_row :], words.n_words
    for i in range(min(run.n_rows, LOOKAHEAD)):
        prefetch(buckets, run.rows[i] * buckets.shape[1])
        prefetch(words.whole, (run.first_row + run.rows[i]) * n_words)
    if n_words == 1:
        _add_single_words(
            flat(buckets)[offset:],
            table.shape[2],
            run,
            words.whole[run.first_row :],
            words.packs_counts,
            scratch.whole[thread],
        )
    else:
        halves = words.halves[2 * n_words * run.first_row :]
        _add_word_vectors(buckets, offset, run, n_words, halves, scratch.halves[thread])


def _accumulate_sparse(
    table: SparseBuckets, run: Run, words: Words, scratch: Scratch, thread: int
) -> None:
    cells, width = scratch.whole[thread], _compiled_cell_width(words.n_words)
    halves = scratch.halves[thread]
    for i in range(run.n_rows):
        row = run.first_row + run.rows[i]
        entries = table.cells[table.row_starts[row] : table.row_starts[row + 1]]
        if width > 2:
            for lane in range(0, 2 * width, 8):
                quad = convert(load(words.halves, 2 * row * words.n_words + lane, 8), np.int32)
                last = len(halves) - 2 * width + lane  # the node's total, for `_complete_sparse`
                store(halves, last, load(halves, last, 8) + quad)
                for entry in range(len(entries)):
                    cell = entries[entry] * 2 * width + lane
                    store(halves, cell, load(halves, cell, 8) + quad)
            continue
        for k in range(width):
            packed = _packed(words.whole[row * width + k], np.bool_(False))
            cells[len(cells) - width + k] += packed
            for entry in range(len(entries)):
                cells[np.uintp(entries[entry] * width + k)] += packed


def _complete_dense(
    table: Array, layout: Layout, drawn: Array, first: int, stop: int, n_words: int, cells: Array
) -> None:
    unbundle(layout, drawn, first, stop, cells)


def _complete_sparse(
    table: SparseBuckets,
    layout: Layout,
    drawn: Array,
    first: int,
    stop: int,
    n_words: int,
    cells: Array,
) -> None:
    """Credit the rows that have no entry to the bucket for zero."""
    keep_apart()
    width = _compiled_cell_width(n_words)
    totals = cells[len(cells) - width :]
    for rank in range(first, stop):
        feature = np.uintp(drawn[rank])
        start, end = table.cell_starts[feature], table.cell_starts[feature + np.uintp(1)]
        zero = (start + table.zero_buckets[feature]) * width
        if width == 1:
            present = load(cells, start, LANES)
            for cell in range(start + LANES, end, LANES):
                present = present + load(cells, cell, LANES)
            cells[np.uintp(zero)] += totals[0] - total(present)
        elif width == 2:
            pair = load(totals, 0, 2)
            for cell in range(start, end):
                pair = pair - load(cells, 2 * cell, 2)
            store(cells, zero, load(cells, zero, 2) + pair)
        else:
            for word in range(0, width, 4):
                quad = load(totals, word, 4)
                for cell in range(start, end):
                    quad = quad - load(cells, cell * width + word, 4)
                store(cells, zero + word, load(cells, zero + word, 4) + quad)
    for word in range(width):
        totals[word] = 0


# `accumulate` adds a run of rows to a thread's scratch, and `complete` readies it for the flush
# of the drawn features from rank `first` up to `stop`.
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
def _put(planes: Array, place: int, sums: Any, adds: bool) -> None:
    sums = convert(sums, planes.dtype)
    store(planes, place, sums + load(planes, place, LANES) if adds else sums)


@inlined
def _put_halves(words: Any, before: Any, planes: Array, place: int, step: int, adds: bool) -> Any:
    """Write the running sums of some cells, which go on from `before`. Return their last."""
    sums, totals = running_sums(words)
    low, high = deinterleave(view_lanes(sums + before, np.int32))
    _put(planes, place, low, adds)
    _put(planes, place + step, high, adds)
    return before + totals


@inlined
def _take_lanes(cells: Array, place: int) -> Any:
    words = load(cells, place, LANES)
    store(cells, place, splat(np.int64(0), LANES))
    return words


@inlined
def _flush_single_words(cells: Array, first_cell: int, planes: Array, adds: bool) -> None:
    n_cells, before = len(planes) >> 1, splat(np.int64(0), LANES)
    for cell in range(0, n_cells, LANES):
        words = _take_lanes(cells, first_cell + cell)
        before = _put_halves(words, before, planes, cell, n_cells, adds)


@inlined
def _flush_pairs(cells: Array, first_cell: int, planes: Array, adds: bool) -> None:
    n_cells = len(planes) >> 2
    before_first = before_second = splat(np.int64(0), LANES)
    for cell in range(0, n_cells, LANES):
        first, second = deinterleave(load(cells, 2 * (first_cell + cell), WIDE_LANES))
        store(cells, 2 * (first_cell + cell), splat(np.int64(0), WIDE_LANES))
        before_first = _put_halves(first, before_first, planes, cell, n_cells, adds)
        place = 2 * n_cells + cell
        before_second = _put_halves(second, before_second, planes, place, n_cells, adds)


@inlined
def _flush_with_counts(cells: Array, first_cell: int, planes: Array, adds: bool) -> None:
    """`flush` for words that pack their counts. The planes are those of two words."""
    n_cells, before = len(planes) >> 2, splat(np.int64(0), LANES)
    for cell in range(0, n_cells, LANES):
        sums, totals = running_sums(_take_lanes(cells, first_cell + cell))
        sums, before = sums + before, before + totals
        low, high = deinterleave(view_lanes(sums, np.int32))
        middle = deinterleave(view_lanes(sums >> _COUNT_BITS, np.int32))[0]
        # A shift brings zeros in, so it takes the gradients as excesses over their least value.
        least = -(1 << 31)
        gradients = ((high ^ least) >> _GRADIENT_SHIFT - 32) + (least >> _GRADIENT_SHIFT - 32)
        _put(planes, cell, middle & (1 << _HESSIAN_BITS) - 1, adds)
        _put(planes, n_cells + cell, gradients, adds)
        _put(planes, 2 * n_cells + cell, low & _MOST_COUNTED, adds)


@inlined
def flush(cells: Array, first_cell: int, words: Words, planes: Array, adds: bool) -> None:
    """Move one feature's scratch cells into its `planes`, adding to them or overwriting them."""
    if words.packs_counts:
        _flush_with_counts(cells, first_cell, planes, adds)
    elif words.n_words == 1:
        _flush_single_words(cells, first_cell, planes, adds)
    elif words.n_words == 2:
        _flush_pairs(cells, first_cell, planes, adds)
    else:
        _flush_vectors(cells, first_cell, words.n_words, planes, adds)


@inlined
def subtract(parent: Array, child: Array) -> None:
    """Turn (part of) a parent's histogram into that of the other child."""
    for cell in range(0, len(parent), WIDE_LANES):
        store(parent, cell, load(parent, cell, WIDE_LANES) - load(child, cell, WIDE_LANES))
