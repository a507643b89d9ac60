"""The buckets of a sparse matrix's rows for prediction, in time that follows its entries."""

from typing import Any

import numpy as np

from gbtrees.data.inputs.sparse_input import Indices
from gbtrees.features.feature_set import FeatureSet
from gbtrees.ops.arrays import Array, Array1
from gbtrees.ops.bucketize import bucketize_entries
from gbtrees.ops.runtime.kernels import kernel


class SparseBucketizer:
    """For features that are a matrix's columns. Buckets ``[i]`` are those of ``wanted[i]``."""

    def __init__(self, features: FeatureSet, wanted: Array) -> None:
        self._table, starts = features.search_table
        self._starts = starts[wanted]
        in_turn = np.arange(len(wanted))
        self._places = np.full(len(features), -1, np.int32)
        self._places[wanted] = in_turn
        zero_buckets = np.empty(len(wanted), np.uint8)
        bucketize_entries(self._table, self._starts, in_turn, np.zeros(len(wanted)), zero_buckets)
        self._zero_buckets = zero_buckets[:, None]

    def fill(self, matrix: Any, rows: slice, buckets: Array) -> None:
        """Write some rows of a canonical CSR matrix to the contiguous ``buckets[i, row]``."""
        row_starts = matrix.indptr[rows.start : rows.stop + 1]
        entries = slice(row_starts[0], row_starts[-1])
        columns = matrix.indices[entries]
        values = matrix.data[entries].astype(np.float64)
        places, cells = np.empty((2, len(values)), np.int64)
        width = buckets.shape[1]
        n_kept = _keep_wanted(row_starts, columns, self._places, width, values, places, cells)
        found = np.empty(n_kept, np.uint8)
        bucketize_entries(self._table, self._starts, places, values[:n_kept], found)
        buckets[:] = self._zero_buckets
        buckets.put(cells[:n_kept], found)


@kernel
def _keep_wanted(
    row_starts: Indices,
    columns: Indices,
    place_of_column: Array1[np.int32],
    width: int,
    values: Array1[np.float64],
    places: Array1[np.int64],
    cells: Array1[np.int64],
) -> int:
    """Move the `values` of wanted columns to the front, and return how many they are.

    Write the place of each one's column, and its cell in buckets that are `width` rows wide.
    """
    n_kept = 0
    for row in range(len(row_starts) - 1):
        for entry in range(row_starts[row] - row_starts[0], row_starts[row + 1] - row_starts[0]):
            place = place_of_column[np.uintp(columns[np.uintp(entry)])]
            # Every entry is written: a branch here would often be mispredicted.
            values[np.uintp(n_kept)] = values[np.uintp(entry)]
            places[np.uintp(n_kept)] = place
            cells[np.uintp(n_kept)] = place * width + row
            n_kept += place >= 0
    return n_kept
