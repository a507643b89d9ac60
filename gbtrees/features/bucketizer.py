"""From a table to buckets, a chunk of rows at a time, so that the input is never copied whole."""

import numpy as np

from gbtrees.data.table import Table
from gbtrees.features.feature_set import Features
from gbtrees.ops.arrays import Array
from gbtrees.ops.edges import bucketize
from gbtrees.ops.features import SCORE, compute_features, compute_scores
from gbtrees.ops.runtime.threads import chunks_of, parallel_map
from gbtrees.ops.trees.program import BATCH_ROWS

_CHUNK_VALUES = 1 << 17
_MOST_COLUMNS_FOR_A_BATCH = 4096


def _chunk_rows(width: int) -> int:
    """Return whole batches that about fit the cache, or half a batch to save memory."""
    if width > _MOST_COLUMNS_FOR_A_BATCH:
        return BATCH_ROWS // 2
    return min(max(_CHUNK_VALUES // width // BATCH_ROWS, 1), 8) * BATCH_ROWS


class Bucketizer:
    """Computes the buckets of some features. Buckets ``[i]`` are those of feature ``wanted[i]``."""

    def __init__(self, features: Features, wanted: Array | None = None) -> None:
        wanted = np.arange(len(features)) if wanted is None else wanted.astype(np.int64)
        self.wanted = wanted = features.with_their_inputs(wanted)
        self._features, numbers = features, features.definitions[wanted, 1].astype(np.int64)
        is_score, is_unit = features.definitions[wanted, 0] == SCORE, features.are_units[wanted]
        self._direct, self._scores = wanted[~is_score], numbers[is_score & ~is_unit]
        self._units, self._has_scores = numbers[is_unit], bool(is_score.any())
        self._in_turn = np.arange(len(wanted))
        self._table, starts = features.search_table
        self._starts = starts[wanted]
        width = max(len(wanted), len(features.schema.columns))
        self.chunk_rows = _chunk_rows(width)

    def fill(self, block: Array, buckets: Array, first_row: int) -> None:
        """Write the buckets of ``block[column, row]`` to ``buckets[:, first_row:]``."""
        self.fill_direct(block, buckets, first_row)
        if self._has_scores:
            self.fill_scores(buckets, first_row, block.shape[1])

    def fill_direct(self, block: Array, buckets: Array, first_row: int) -> None:
        block = self._features.imputed(block)
        values, sources = block, self._direct
        if not self._features.are_the_columns:
            values = np.empty((len(sources), block.shape[1]))
            sources = self._in_turn[: len(sources)]
            compute_features(self._features.formulas, self._direct, block, values)
        bucketize(self._table, self._starts, values, sources, buckets, first_row)

    def fill_scores(self, buckets: Array, first_row: int, n_rows: int) -> None:
        features, values = self._features, np.empty((len(self._scores), n_rows))
        compute_scores(
            features.term_starts, features.terms, self._scores, buckets, first_row, values
        )
        self.put(len(self._direct), values, buckets, first_row)
        if len(self._units) and (units := features.units) is not None:
            inputs = buckets[self.wanted.searchsorted(units.inputs), first_row : first_row + n_rows]
            sums, place = units.sums(inputs).T.astype(np.float64, order="C"), -len(self._units)
            bucketize(
                self._table, self._starts[place:], sums, self._units, buckets[place:], first_row
            )

    def put(self, place: int, values: Array, buckets: Array, first_row: int = 0) -> None:
        """Write the buckets of ``values[i]``, given for feature ``wanted[place + i]``."""
        sources = self._in_turn[: len(values)]
        bucketize(self._table, self._starts[place:], values, sources, buckets[place:], first_row)

    def bucketize(self, table: Table, n_threads: int) -> Array:
        """Return uint8 ``[len(wanted), n_rows]``."""
        buckets = np.empty((len(self.wanted), table.n_rows), np.uint8)
        chunks = chunks_of(table.n_rows, self.chunk_rows)
        parallel_map(
            lambda rows: self.fill(table.block(rows), buckets, rows.start), chunks, n_threads
        )
        return buckets

    def bucketize_among(self, table: Table, n_threads: int, buckets: Array) -> None:
        """Write the rows `wanted` of `buckets`, which has one for every feature."""

        def fill(rows: slice) -> None:
            own = np.empty((len(self.wanted), rows.stop - rows.start), np.uint8)
            self.fill(table.block(rows), own, 0)
            buckets[self.wanted, rows] = own

        parallel_map(
            fill, chunks_of(table.n_rows * bool(len(self.wanted)), self.chunk_rows), n_threads
        )

    def refresh_scores(self, buckets: Array) -> None:
        """Compute the scores from their inputs' present buckets."""
        for rows in chunks_of(buckets.shape[1] if self._has_scores else 0, self.chunk_rows):
            self.fill_scores(buckets, rows.start, rows.stop - rows.start)
