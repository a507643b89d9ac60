"""The features of one tree, and the copy of their buckets that histograms read.

A dense *table* is uint8 ``[line, row, byte]``. A line holds some *blocks* of features side by side,
each padded to the same width. Only the features that were drawn for the tree are in it, so the
others cost nothing. Features of few buckets are *bundled*: they share a byte, so that one update
of its joint histogram serves them all. Sparse buckets are their own table, and a single block.
"""

from typing import NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2, Array3
from gbtrees.ops.buckets import MAX_BUCKETS
from gbtrees.ops.randomness import random_bits
from gbtrees.ops.runtime.intrinsics import flat, load, splat, stack_array, store, total
from gbtrees.ops.runtime.kernels import inlined, kernel

BLOCK_FEATURES = 16  # so that their scratch about fits the nearest cache
WIDE_BLOCK_FEATURES = 32  # for single words, where fetching each row once matters more
# Scratch cells per byte. Not a power of two, or all features would compete for a few cache sets.
STRIDE = MAX_BUCKETS + 9

_MOST_BUNDLED_BUCKETS = 16
_TILE_ROWS = 256
_TILE_SIZE = WIDE_BLOCK_FEATURES // 4 * _TILE_ROWS


class Layout(NamedTuple):
    """Where the table and the scratch histogram have a tree's features, by their ranks."""

    block_width: int
    bits: Array1[np.int64]  # [n_features]: that each takes up in the table
    positions: Array1[np.int64]  # [n_drawn]: its first bit within its block
    first_cells: Array1[np.int64]  # [n_drawn]
    n_bytes: Array1[np.int64]  # [n_blocks]


def new_layout(n_buckets: Array, n_drawn: int, block_starts: Array, bundles: bool) -> Layout:
    """Return one for `place_features` to fill."""
    bits = np.frexp(np.maximum(n_buckets - 1, 3))[1].astype(np.int64)
    bits[(n_buckets > _MOST_BUNDLED_BUCKETS) | (not bundles)] = 8
    return Layout(
        block_width=-(-int(np.diff(block_starts).max()) // BLOCK_FEATURES) * BLOCK_FEATURES,
        bits=bits,
        positions=np.zeros(n_drawn, np.int64),
        first_cells=np.zeros(n_drawn, np.int64),
        n_bytes=np.zeros(len(block_starts) - 1, np.int64),
    )


def count_scratch_cells(layout: Layout) -> int:
    """Return those of a dense block: of its bytes, and then of the features that are unbundled."""
    return layout.block_width * (STRIDE + _MOST_BUNDLED_BUCKETS)


@inlined
def _count_hashes_up_to(limit: int, key: int, n_features: int) -> int:
    count = 0
    for feature in range(n_features):
        count += random_bits(key, feature) <= np.uint32(limit)
    return count


@kernel
def list_drawn(key: int, n_features: int, drawn: Array1[np.int64]) -> None:
    """Fill `drawn`, in ascending order, with the features whose hashes are least."""
    low, high = 0, 0xFFFFFFFF
    while low < high:
        middle = (low + high) // 2
        count = _count_hashes_up_to(middle, key, n_features)
        if count >= len(drawn):
            high = middle
        if count <= len(drawn):
            low = middle + (count < len(drawn))
    n_listed = 0
    for feature in range(n_features):
        if random_bits(key, feature) <= low:
            drawn[n_listed] = feature
            n_listed += 1


@kernel
def place_features(drawn: Array1[np.int64], block_starts: Array1[np.int64], layout: Layout) -> None:
    """Give each feature of a dense table its place. A small one joins the last open bundle."""
    for block in range(len(block_starts) - 1):
        n_bytes = free = 0  # `free` is the open bundle's next bit, and a whole byte if it is full
        for rank in range(block_starts[block], block_starts[block + 1]):
            bits = layout.bits[drawn[rank]]
            if 0 < free % 8 <= 8 - bits:
                position, place = free, rank - block_starts[block]
                first_cell = layout.block_width * STRIDE + place * _MOST_BUNDLED_BUCKETS
            else:
                position, first_cell, n_bytes = 8 * n_bytes, n_bytes * STRIDE, n_bytes + 1
            layout.positions[rank], layout.first_cells[rank] = position, first_cell
            free = position + bits if bits < 8 else free
        layout.n_bytes[block] = n_bytes


@kernel
def fill_table(
    buckets: Array2[np.uint8],
    drawn: Array1[np.int64],
    block_starts: Array1[np.int64],
    layout: Layout,
    start: int,
    stop: int,
    table: Array3[np.uint32],
) -> None:
    """Copy some rows of ``buckets[feature, row]`` to a table that is seen as words of 4 bytes."""
    tile = stack_array(_TILE_SIZE, np.uint32)  # [word, row]
    row_width = np.uintp(table.shape[2])
    for block in range(len(block_starts) - 1):
        line, offset = divmod(block * layout.block_width // 4, table.shape[2])
        n_words = (layout.n_bytes[block] + 15) // 16 * 4
        for first in range(start, stop, _TILE_ROWS):
            n_rows = min(_TILE_ROWS, stop - first)
            for i in range(n_words * _TILE_ROWS):
                tile[i] = 0
            for rank in range(block_starts[block], block_starts[block + 1]):
                word, shift = divmod(layout.positions[rank], 32)
                column, words = buckets[drawn[rank], first:], tile[word * _TILE_ROWS :]
                for row in range(n_rows):
                    words[row] |= np.uint32(column[row]) << np.uint32(shift & 31)
            for word in range(0, n_words, 4):
                rows, words = flat(table[line, first:])[offset + word :], tile[word * _TILE_ROWS :]
                for row in range(np.uintp(n_rows)):
                    for j in range(np.uintp(4)):
                        rows[row * row_width + j] = words[j * np.uintp(_TILE_ROWS) + row]


@inlined
def unbundle(layout: Layout, drawn: Array, first_rank: int, stop_rank: int, cells: Array) -> None:
    """Sum each joint histogram of single words into those of its features, from the highest bits.

    That of the lowest feature is what remains at the joint one's start.
    """
    for rank in range(stop_rank - 1, first_rank - 1, -1):
        position = layout.positions[rank]
        if position & 7 == 0:
            continue
        joint, n_lower = (position >> 3) * STRIDE, 1 << (position & 7)
        for bucket in range(1 << layout.bits[drawn[rank]]):
            sums = splat(np.int64(0), 4)
            for lower in range(joint, joint + n_lower, 4):
                words = load(cells, lower + bucket * n_lower, 4)
                store(cells, lower + bucket * n_lower, splat(np.int64(0), 4))
                store(cells, lower, load(cells, lower, 4) + words)
                sums = sums + words
            cells[layout.first_cells[rank] + bucket] = total(sums)
