"""A table: the user's data, left where it is, served as float64 blocks in the schema's terms."""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gbtrees.data.disk.spool import Spool
from gbtrees.data.libraries import sparse
from gbtrees.data.schema import MISSING, UNSEEN, Column, Schema
from gbtrees.data.vectors import Converted, kept, words_of

RowIndex = slice | np.ndarray

ALL = slice(None)
_FLOAT64 = np.dtype(np.float64)
_FORMAT_LOCK = threading.Lock()


class MatrixStore:
    """A dense ``[n_rows, n_columns]`` matrix whose numbers need only a cast."""

    def __init__(self, matrix: np.ndarray) -> None:
        self._matrix = matrix

    def block(self, rows: RowIndex, n_rows: int) -> np.ndarray:
        matrix = self._matrix if rows is ALL else self._select(rows)
        return matrix.T.astype(_FLOAT64, "C")

    def column(self, j: int, rows: RowIndex) -> np.ndarray:
        return self._matrix[:, j][rows].astype(np.float64)

    def run_of_columns(self, first: int, count: int) -> "MatrixStore":
        return MatrixStore(self._matrix[:, first : first + count])

    def part(self, rows: RowIndex) -> "MatrixStore":
        return MatrixStore(self._select(rows))

    def with_columns(self, changed: dict[int, Converted]) -> "ColumnStore":
        return ColumnStore(list(self._matrix.T)).with_columns(changed)

    def _select(self, rows: RowIndex) -> np.ndarray:
        """A frame's matrix is laid out by column, and is best read in that order."""
        if type(rows) is np.ndarray and rows.dtype.kind != "b" and self._matrix.flags.f_contiguous:
            return self._matrix.T.take(rows, axis=1).T
        return self._matrix[rows]


class ColumnStore:
    """Separate columns, each of its own type. With a `spool`, they are on disk."""

    def __init__(self, columns: Sequence[Converted], spool: Spool | None = None) -> None:
        self._columns = columns
        self.spool = spool

    def block(self, rows: RowIndex, n_rows: int) -> np.ndarray:
        size = len(range(n_rows)[rows] if isinstance(rows, slice) else rows)
        block = np.empty((len(self._columns), size))
        for j, column in enumerate(self._columns):
            block[j] = column[rows]
        return block

    def column(self, j: int, rows: RowIndex) -> np.ndarray:
        return self._columns[j][rows].astype(np.float64)

    def part(self, rows: RowIndex) -> "ColumnStore":
        return ColumnStore([column[rows] for column in self._columns])

    def with_columns(self, changed: dict[int, Converted]) -> "ColumnStore":
        """Those past the last are appended, in order."""
        return ColumnStore([*(dict(enumerate(self._columns)) | changed).values()], self.spool)


class SparseStore:
    """A canonical CSR or CSC matrix. ``converted`` has all floats that are not its own."""

    def __init__(self, matrix: Any, converted: dict[int, Converted]) -> None:
        self.matrix = matrix
        self.converted = converted
        self._formats = {matrix.format: matrix}

    def block(self, rows: RowIndex, n_rows: int) -> np.ndarray:
        part = self._as_format("csr")
        if not (isinstance(rows, slice) and rows.indices(part.shape[0]) == (0, part.shape[0], 1)):
            part = part[rows]
        block = np.ascontiguousarray(part.toarray(order="F").T, np.float64)
        if n_further := max(max(self.converted, default=0) + 1 - len(block), 0):
            block = np.pad(block, ((0, n_further), (0, 0)))
        for j, column in self.converted.items():
            block[j] = column[rows]
        return block

    def column(self, j: int, rows: RowIndex) -> np.ndarray:
        if j in self.converted:
            return self.converted[j][rows].astype(np.float64)
        matrix = self._as_format("csc")
        entries = slice(matrix.indptr[j], matrix.indptr[j + 1])
        dense = np.zeros(matrix.shape[0])
        dense[matrix.indices[entries]] = matrix.data[entries]
        return np.ascontiguousarray(dense[rows])

    def part(self, rows: RowIndex) -> "SparseStore":
        matrix = self._as_format("csr")[rows]
        matrix.sum_duplicates()
        return SparseStore(matrix, {j: column[rows] for j, column in self.converted.items()})

    def with_columns(self, changed: dict[int, Converted]) -> "SparseStore":
        return SparseStore(self.matrix, self.converted | changed)

    def _as_format(self, name: str) -> Any:
        if name not in self._formats:
            with _FORMAT_LOCK:
                if name not in self._formats:
                    self._formats[name] = self.matrix.asformat(name)
        return self._formats[name]


class GappedStore:
    """A sparse matrix of numbers in which an absent entry is a blank."""

    def __init__(self, matrix: Any) -> None:
        self._matrix = matrix.tocsr()

    def block(self, rows: RowIndex, n_rows: int) -> np.ndarray:
        entries = self._matrix[rows].tocoo()
        block = np.full(entries.shape[::-1], np.nan)
        block[entries.col, entries.row] = entries.data
        return block

    def column(self, j: int, rows: RowIndex) -> np.ndarray:
        return GappedStore(self._matrix[:, [j]]).block(rows, 0)[0]

    def part(self, rows: RowIndex) -> "GappedStore":
        return GappedStore(self._matrix[rows])

    def with_columns(self, changed: dict[int, Converted]) -> ColumnStore:
        return ColumnStore(list(self.block(ALL, 0))).with_columns(changed)


Store = MatrixStore | ColumnStore | SparseStore | GappedStore


def _joined_sparse(stores: Sequence[Any]) -> SparseStore:
    converted: dict[int, Converted] = {
        j: np.concatenate([store.converted[j] for store in stores]) for j in stores[0].converted
    }
    return SparseStore(sparse.vstack([store.matrix for store in stores], "csr"), converted)


def recode(codes: np.ndarray, old: Column, new: Column) -> np.ndarray:
    """Turn the codes of a category under `old` into those that its texts have under `new`."""
    if old.kind != new.kind:  # one of them is from when the column had been all blank
        return np.full(len(codes), MISSING, np.int32)
    places = (codes - UNSEEN).astype(np.intp)
    lookup = np.full(len(old.levels) + 2, MISSING if new.is_id else UNSEEN, np.int32)
    lookup[1] = MISSING
    if new.levels or (new.knows_markers and not new.is_id):
        used = np.flatnonzero(np.bincount(places)[2:])
        lookup[used + 2] = [new.code_of(old.levels[code]) for code in used.tolist()]
    return lookup[places]


class Table:
    """Rows of input under a schema. Any number of threads may read it at once.

    A block has a row for each column, and then the further floats of categories.
    ``origins`` gives the position in the user's data of each of the store's rows, or of its first.
    """

    def __init__(
        self,
        schema: Schema,
        store: Store,
        n_rows: int,
        selection: np.ndarray | None = None,
        origins: np.ndarray | int = 0,
    ) -> None:
        self.schema = schema
        self.n_rows = n_rows
        self._store = store
        self._selection = selection
        self._origins = origins
        # An absent entry would not stand for 0 in a category, or in a column with an origin.
        self.is_sparse = type(store) is SparseStore and not store.converted

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the table's own rows only."""
        return Table, (self.schema, self._own_store(), self.n_rows, None, self.origins)

    @staticmethod
    def joined(tables: Sequence["Table"]) -> "Table":
        """Return one table with the rows of all."""
        if len(tables) == 1:
            return tables[0]
        origins = np.concatenate([table.origins for table in tables])
        store: Store
        if all(isinstance(table._store, SparseStore) for table in tables):
            store = _joined_sparse([table._own_store() for table in tables])
        else:
            store = MatrixStore(np.hstack([table.block(ALL) for table in tables]).T)
        return Table(tables[0].schema, store, len(origins), None, origins)

    def block(self, rows: RowIndex) -> np.ndarray:
        """Return a new C-contiguous float64 array ``[n_columns, k]`` of the given rows."""
        located = rows if self._selection is None else self._selection[rows]
        return self._store.block(located, self.n_rows)

    def column(self, j: int, rows: RowIndex = ALL) -> np.ndarray:
        """Return a new float64 array ``[k]``, equal to ``block(rows)[j]``."""
        return self._store.column(j, self._locate(rows))

    def is_blank(self, j: int) -> np.ndarray:
        """Return the mask of the rows that have a blank in a column."""
        values = self.column(j)
        return values == MISSING if self.schema.columns[j].kind == "category" else np.isnan(values)

    def columns(self, places: list[int], rows: RowIndex) -> np.ndarray:
        """Return a new C-contiguous array, equal to ``block(rows)[places]``."""
        first = places[0]
        if isinstance(self._store, MatrixStore) and places == [*range(first, first + len(places))]:
            return self._store.run_of_columns(first, len(places)).block(self._locate(rows), 0)
        return np.array([self.column(j, rows) for j in places])

    def take(self, rows: np.ndarray) -> "Table":
        """Return the table of the given rows, which may repeat. No data is copied."""
        selection = np.asarray(self._locate(rows))
        return Table(self.schema, self._store, len(selection), selection, self._origins)

    def copy(self) -> "Table":
        """Return a table that keeps only these rows alive, and that shares no memory."""
        store = self._store.part(self._locate(np.arange(self.n_rows)))
        return Table(self.schema, store, self.n_rows)

    def recoded(self, schema: Schema) -> "Table":
        """Return these rows under a schema whose categories have other levels.

        It may also be the first to have text models. The present levels are then their texts.
        """
        spool = self._store.spool if isinstance(self._store, ColumnStore) else None
        changed = {
            j: kept(recode(self._store.column(j, ALL), old, new), spool)
            for j, (old, new) in enumerate(zip(self.schema.columns, schema.columns, strict=True))
            if old.levels != new.levels or old.is_id != new.is_id or old.kind != new.kind
        }
        new_texts = {} if self.schema.texts else schema.texts
        for j in new_texts:
            used, codes = np.unique(self._store.column(j, ALL).astype(int), return_inverse=True)
            levels = self.schema.columns[j].levels
            texts = [levels[code] if code >= 0 else None for code in used.tolist()]
            floats = words_of(texts, schema.columns[j])
            words = (kept(feature[codes], spool) for feature in floats)
            changed |= zip(schema.text_places[j], words, strict=True)
        store = self._store.with_columns(changed) if changed else self._store
        return Table(schema, store, self.n_rows, self._selection, self._origins)

    def with_columns(self, changed: dict[int, Converted]) -> "Table":
        """Return these rows with other floats in some columns."""
        store = self._store if self._selection is None else self._own_store()
        origins = self._origins if self._selection is None else self.origins
        return Table(self.schema, store.with_columns(changed), self.n_rows, origins=origins)

    def starting_at(self, row: int) -> "Table":
        """This table, as the part of the user's data from ``row`` on."""
        return Table(self.schema, self._store, self.n_rows, self._selection, row)

    @property
    def origins(self) -> np.ndarray:
        """Each row's position in the user's data."""
        rows = np.arange(self.n_rows) if self._selection is None else self._selection
        return self._origins + rows if isinstance(self._origins, int) else self._origins[rows]

    @property
    def is_on_disk(self) -> bool:
        return isinstance(self._store, ColumnStore) and self._store.spool is not None

    @property
    def sparse_rows(self) -> Any:
        """As `sparse`, which must not be None, but always CSR."""
        return self.sparse if self.sparse.format == "csr" else self.sparse.tocsr()

    @cached_property
    def sparse(self) -> Any:
        """The canonical CSR or CSC matrix of sparse input, with the values that ``block`` gives.

        None unless the table `is_sparse`.
        """
        store: Any = self._store
        if not self.is_sparse:
            return None
        if self._selection is None:
            return store.matrix
        matrix = store.matrix[self._selection]
        matrix.sum_duplicates()
        return matrix

    def _own_store(self) -> Store:
        return self._store.part(self._locate(ALL))

    def _locate(self, rows: RowIndex) -> RowIndex:
        return rows if self._selection is None else self._selection[rows]
