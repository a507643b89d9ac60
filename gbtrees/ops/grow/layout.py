"""Kernels that move buckets between the forms in which they are stored."""

import numpy as np

from gbtrees.ops.arrays import Array1, Array2, Array3
from gbtrees.ops.buckets import SparseBuckets
from gbtrees.ops.grow.histogram import BLOCK_FEATURES
from gbtrees.ops.runtime.kernels import kernel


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


@kernel
def spread_entries(
    sparse: SparseBuckets,
    places: Array1[np.int64],
    start: int,
    stop: int,
    buckets: Array2[np.uint8],
) -> None:
    """Write some rows' entries into ``buckets[place, row - start]``, which holds zero's buckets.

    ``places[cell]`` is ``place * 256 + bucket``, or negative for a feature that is not needed.
    """
    for row in range(start, stop):
        for entry in range(sparse.row_starts[row], sparse.row_starts[row + 1]):
            place = places[sparse.cells[entry]]
            if place >= 0:
                buckets[place >> 8, row - start] = place & 255
