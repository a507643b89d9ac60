"""Edges and buckets of a SciPy CSR or CSC matrix, at a cost in proportion to its entries."""

from typing import Any

import numpy as np

from gbtrees.data.libraries import sparse
from gbtrees.data.table import Table
from gbtrees.features.edges import edges_of
from gbtrees.features.feature_set import Features
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import SparseBuckets, cell_starts_of
from gbtrees.ops.edges import bucketize_entries
from gbtrees.ops.runtime.threads import chunks_of, parallel_map

MAX_DENSITY = 0.1  # a fuller matrix is quicker, and no larger, as one byte per value

_CHUNK_ENTRIES = 1 << 16


def stays_sparse(table: Table) -> bool:
    matrix = table.sparse
    return matrix is not None and are_few(matrix.nnz, *matrix.shape)


def are_few(n_entries: float, n_rows: int, n_columns: int) -> bool:
    return n_entries < MAX_DENSITY * n_rows * n_columns


def mostly_zeros(table: Table) -> bool:
    """True of a sample from a table that `stays_sparse`, and from its dense form too."""
    sample = table.block(slice(None))[: len(table.schema.columns)]
    is_number = [column.kind == "number" for column in table.schema.columns]
    return bool((sample[is_number] == 0).sum() > (1 - 1.5 * MAX_DENSITY) * sample.size)


def sparse_edges(matrix: Any, max_bins: int) -> list[Array]:
    """Return each column's edges: the same as those of its dense form."""
    sample = matrix.tocsc()
    columns = np.split(sample.data, sample.indptr[1:-1])
    n_rows = sample.shape[0]
    return [edges_of(c.astype(np.float64), max_bins, n_rows - len(c)) for c in columns]


def sparse_buckets(features: Features, matrix: Any, n_threads: int) -> SparseBuckets:
    """Return the buckets of a matrix whose columns are the features."""
    table, starts = features.search_table
    n_features, cell_starts = len(features), cell_starts_of(features.n_buckets)
    zero_buckets = np.empty(n_features, np.uint8)
    bucketize_entries(table, starts, np.arange(n_features), np.zeros(n_features), zero_buckets)
    cells = np.empty(matrix.nnz, np.uint32)

    def fill(entries: slice) -> None:
        if matrix.format == "csr":
            columns = matrix.indices[entries].astype(np.int64)
        else:
            columns = (
                np.searchsorted(matrix.indptr, np.arange(entries.start, entries.stop), "right") - 1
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
    """Return the `places` of `gbtrees.ops.buckets.spread_entries`, for the features
    `wanted`.
    """
    places = np.full(len(cell_starts) - 1, -1)
    places[wanted] = np.arange(len(wanted))
    firsts = np.repeat(places * 256 - cell_starts[:-1], np.diff(cell_starts))
    return firsts + np.arange(cell_starts[-1])
