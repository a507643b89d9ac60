"""How bucketized rows are stored, and how a kernel reads one bucket from any of the forms.

Bucket 0 holds the missing values of a feature, and buckets 1 and up its values in order. A
table of buckets is either a 2-D integer array ``[feature, row]`` or a `SparseBuckets`.
"""

from typing import Any, NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.runtime.kernels import by_storage, kernel

MAX_BUCKETS = 256
LANES = 8  # each feature's cells in a histogram are padded to a multiple
WIDE_LANES = 2 * LANES  # one register of AVX-512


class SparseBuckets(NamedTuple):
    """Compressed rows. An absent entry lies in its feature's bucket for zero."""

    row_starts: Array1[np.int64]  # [n_rows + 1]
    cells: Array1[np.uint32]  # [n_entries]: cell_starts[feature] + bucket, ascending within a row
    cell_starts: Array1[np.int64]  # [n_features + 1]
    zero_buckets: Array1[np.uint8]  # [n_features]


Buckets = Array2[np.uint8] | SparseBuckets


def cell_starts_of(n_buckets: Array) -> Array:
    """Return where each feature's cells begin in a histogram, and where the last ones end."""
    return np.concatenate([[0], np.cumsum(-(-n_buckets // LANES) * LANES)]).astype(np.int64)


def _dense_bucket_at(buckets: Any, feature: Any, row: Any) -> Any:
    return np.int64(buckets[np.uintp(feature), np.uintp(row)])


def _sparse_bucket_at(buckets: Any, feature: Any, row: Any) -> Any:
    first, last = buckets.cell_starts[feature], buckets.cell_starts[feature + 1]
    entry = buckets.row_starts[np.uintp(row)]
    length = buckets.row_starts[np.uintp(row + 1)] - entry
    if length > 0:
        while length > 1:
            half = length >> 1
            entry += half & ((buckets.cells[np.uintp(entry + half)] - last) >> 63)
            length -= half
        cell = buckets.cells[np.uintp(entry)]
        if np.uintp(cell - first) < np.uintp(last - first):
            return cell - first
    return np.int64(buckets.zero_buckets[feature])


# (buckets, feature, row): the bucket of one row in one feature
bucket_at = by_storage(_dense_bucket_at, _sparse_bucket_at)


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
