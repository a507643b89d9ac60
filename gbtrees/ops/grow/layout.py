"""The features of one tree, and the copy of their buckets that histograms read.

A dense *table* is uint8 ``[line, row, byte]``. A line holds some *blocks* of features side by side,
each padded to the same whole width. Only the features that were drawn for the tree are in
it, so the others cost nothing. Sparse buckets are their own table, and a single block.
"""

import numpy as np

from gbtrees.ops.arrays import Array1, Array2, Array3
from gbtrees.ops.randomness import random_bits
from gbtrees.ops.runtime.intrinsics import flat, stack_array
from gbtrees.ops.runtime.kernels import inlined, kernel

_TILE_ROWS = 256
_TILE_SIZE = 4 * _TILE_ROWS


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
def fill_table(
    buckets: Array2[np.uint8],
    drawn: Array1[np.int64],
    block_starts: Array1[np.int64],
    block_width: int,
    start: int,
    stop: int,
    table: Array3[np.uint32],
) -> None:
    """Copy some rows of ``buckets[feature, row]`` to a table that is seen as words of 4 bytes."""
    words = stack_array(_TILE_SIZE, np.uint32)
    row_width = np.uintp(table.shape[2])
    for block in range(len(block_starts) - 1):
        line, offset = divmod(block * block_width // 4, table.shape[2])
        features = drawn[block_starts[block] : block_starts[block + 1]]
        last = len(features) - 1  # it also serves as padding
        for first in range(start, stop, _TILE_ROWS):
            n_rows = min(_TILE_ROWS, stop - first)
            for j in range(0, len(features), 16):
                for quad in range(min(4, (last - j) // 4 + 1)):
                    place = j + 4 * quad
                    a = buckets[features[place], first:]
                    b = buckets[features[min(place + 1, last)], first:]
                    c = buckets[features[min(place + 2, last)], first:]
                    d = buckets[features[min(place + 3, last)], first:]
                    joined = words[quad * _TILE_ROWS :]
                    for row in range(n_rows):
                        joined[row] = a[row] | b[row] << 8 | c[row] << 16 | d[row] << 24
                rows = flat(table[line, first:])[offset + j // 4 :]
                for row in range(np.uintp(n_rows)):
                    for quad in range(np.uintp(4)):
                        rows[row * row_width + quad] = words[quad * np.uintp(_TILE_ROWS) + row]
