"""From a table to buckets, a chunk of rows at a time, so that the input is never copied whole."""

from typing import Any

import numpy as np

from gbtrees.data.libraries import sparse
from gbtrees.data.table import Table
from gbtrees.features.block import BucketBlock, ColumnBlock
from gbtrees.features.feature_set import FeatureSet
from gbtrees.features.formulas import KernelBlock
from gbtrees.ops.arrays import Array
from gbtrees.ops.bucketize import bucketize, bucketize_entries
from gbtrees.ops.buckets import SparseBuckets, cell_starts_of
from gbtrees.ops.features import compute_features
from gbtrees.ops.runtime.threads import chunks_of, parallel_map
from gbtrees.ops.trees.program import BATCH_ROWS

MAX_DENSITY = 0.1  # a fuller matrix is quicker, and no larger, as one byte for each value

_CHUNK_VALUES = 1 << 17  # which about fit the cache
_MOST_COLUMNS_FOR_A_BATCH = 4096  # with more, a chunk is half a batch, to save memory
_CHUNK_ENTRIES = 1 << 16


class Bucketizer:
    """Computes the buckets of some features. Buckets ``[i]`` are those of feature ``wanted[i]``."""

    def __init__(self, features: FeatureSet, wanted: Array | None = None) -> None:
        wanted = np.arange(len(features)) if wanted is None else wanted.astype(np.int64)
        self.wanted = wanted = features.with_their_inputs(wanted)
        self._features = features
        self._direct = wanted[wanted < features.n_direct]
        self._in_turn = np.arange(len(wanted))
        self._table, starts = features.search_table
        self._starts = starts[wanted]

        # What the kernel does not compute: each item has its place among `wanted`.
        self._other_features: list[tuple[int, ColumnBlock, int]] = []
        self._bucket_blocks: list[tuple[int, BucketBlock, Array, Any]] = []
        for block, ids in zip(features.blocks, features.ids, strict=True):
            if isinstance(block, KernelBlock):
                continue
            chosen = np.flatnonzero(np.isin(ids, wanted))
            places = wanted.searchsorted(ids[chosen])
            if isinstance(block, ColumnBlock):
                pairs = zip(places.tolist(), chosen.tolist(), strict=True)
                self._other_features += [(place, block, feature) for place, feature in pairs]
            elif isinstance(block, BucketBlock) and len(chosen):
                inputs = _as_slice_if_leading(wanted.searchsorted(block.inputs))
                for run in np.split(self._in_turn[: len(chosen)], _breaks_in(places)):
                    self._bucket_blocks.append((int(places[run[0]]), block, chosen[run], inputs))

        width = max(len(wanted), len(features.schema.columns))
        self.chunk_rows = min(max(_CHUNK_VALUES // width // BATCH_ROWS, 1), 8) * BATCH_ROWS
        if width > _MOST_COLUMNS_FOR_A_BATCH:
            self.chunk_rows = BATCH_ROWS // 2

    def fill(self, block: Array, buckets: Array, first_row: int) -> None:
        """Write the buckets of ``block[column, row]`` to ``buckets[:, first_row:]``."""
        features = self._features
        block = features.imputation.apply(block)
        if features.are_the_columns:
            bucketize(self._table, self._starts, block, self._direct, buckets, first_row)
            return
        values = np.empty((len(self._direct), block.shape[1]))
        compute_features(features.formulas, self._direct, block, values)
        for place, owner, feature in self._other_features:
            columns = block[list(owner.reads(feature))]
            values[place] = owner.compute(features.schema, feature, columns)
        in_turn = self._in_turn[: len(values)]
        bucketize(self._table, self._starts, values, in_turn, buckets, first_row)
        self._fill_from_buckets(buckets, first_row, block.shape[1])

    def put(self, places: Array, values: Array, buckets: Array) -> None:
        """Write the buckets of ``values[i]``, given for feature ``wanted[places[i]]``."""
        for i, place in enumerate(places.tolist()):
            source = self._in_turn[i : i + 1]
            bucketize(self._table, self._starts[place:], values, source, buckets[place:], 0)

    def bucketize(self, table: Table, n_threads: int) -> Array:
        """Return uint8 ``[len(wanted), n_rows]``."""
        buckets = np.empty((len(self.wanted), table.n_rows), np.uint8)

        def fill(rows: slice) -> None:
            self.fill(table.block(rows), buckets, rows.start)

        parallel_map(fill, chunks_of(table.n_rows, self.chunk_rows), n_threads)
        return buckets

    def bucketize_among_all(self, table: Table, n_threads: int) -> Array:
        """Return room for the buckets of every feature, in which the wanted ones are written."""
        buckets = np.empty((len(self._features), table.n_rows), np.uint8)

        def fill(rows: slice) -> None:
            chunk = np.empty((len(self.wanted), rows.stop - rows.start), np.uint8)
            self.fill(table.block(rows), chunk, 0)
            buckets[self.wanted, rows] = chunk

        if len(self.wanted):
            parallel_map(fill, chunks_of(table.n_rows, self.chunk_rows), n_threads)
        return buckets

    def refresh(self, buckets: Array) -> None:
        """Compute the features of bucket blocks from their inputs' present buckets."""
        for rows in chunks_of(buckets.shape[1], self.chunk_rows):
            self._fill_from_buckets(buckets, rows.start, rows.stop - rows.start)

    def _fill_from_buckets(self, buckets: Array, first_row: int, n_rows: int) -> None:
        rows = slice(first_row, first_row + n_rows)
        for place, owner, chosen, inputs in self._bucket_blocks:
            values = owner.compute(np.ascontiguousarray(buckets[inputs, rows]))
            bucketize(self._table, self._starts[place:], values, chosen, buckets[place:], first_row)


def _as_slice_if_leading(places: Array) -> Array | slice:
    """A slice needs no copy, which matters to the prediction of one row."""
    return slice(len(places)) if places[-1] == len(places) - 1 else places


def _breaks_in(places: Array) -> Array:
    return np.flatnonzero(np.diff(places) > 1) + 1


def is_sparse_enough(n_entries: float, n_rows: int, n_columns: int) -> bool:
    """Return whether a matrix with so many entries is bucketized as a sparse one."""
    return n_entries < MAX_DENSITY * n_rows * n_columns


def sparse_buckets(features: FeatureSet, matrix: Any, n_threads: int) -> SparseBuckets:
    """Return the buckets of a CSR or CSC matrix whose columns are the features."""
    table, starts = features.search_table
    cell_starts = cell_starts_of(features.n_buckets)
    zero_buckets = np.empty(len(features), np.uint8)
    zeros = np.zeros(len(features))
    bucketize_entries(table, starts, np.arange(len(features)), zeros, zero_buckets)
    cells = np.empty(matrix.nnz, np.uint32)

    def fill(entries: slice) -> None:
        if matrix.format == "csr":
            columns = matrix.indices[entries].astype(np.int64)
        else:
            columns = (
                matrix.indptr.searchsorted(np.arange(entries.start, entries.stop), "right") - 1
            )
        buckets = np.empty(len(columns), np.uint8)
        bucketize_entries(table, starts, columns, matrix.data[entries].astype(np.float64), buckets)
        cells[entries] = cell_starts[columns] + buckets

    parallel_map(fill, chunks_of(matrix.nnz, _CHUNK_ENTRIES), n_threads)
    if matrix.format == "csc":
        matrix = sparse.csc_array((cells, matrix.indices, matrix.indptr), matrix.shape).tocsr()
        cells = matrix.data
    return SparseBuckets(matrix.indptr.astype(np.int64), cells, cell_starts, zero_buckets)


def cell_places(cell_starts: Array, wanted: Array) -> Array:
    """Return the `places` of the kernel `spread_entries`, for the features `wanted`."""
    places = np.full(len(cell_starts) - 1, -1)
    places[wanted] = np.arange(len(wanted))
    firsts = np.repeat(places * 256 - cell_starts[:-1], np.diff(cell_starts))
    return firsts + np.arange(cell_starts[-1])
