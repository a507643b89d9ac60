"""Any accepted ``X`` behind one face: a shape, column labels, and a vector per column."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gbtrees.data.disk.frame import SpooledFrame
from gbtrees.data.disk.sources import is_source, spooled
from gbtrees.data.inputs import frames, matching, records
from gbtrees.data.libraries import is_pandas, is_sparse, is_stored_index, pd
from gbtrees.data.limits import check_shape
from gbtrees.data.vectors import Typed, Vector, blank, from_array, from_objects


@dataclass(frozen=True)
class Container:
    """``vector(j)`` opens column ``j``. `matrix` and `rows` offer faster ways, where they exist."""

    shape: tuple[int, int]
    labels: Sequence[Any] | None
    vector: Callable[[int], Vector]
    matrix: Any = None  # all of X, if it is one dense or sparse matrix of real numbers
    rows: Sequence[Sequence[Any]] | None = None  # all of X, if it is rows of Python values
    is_on_disk: bool = False  # then no vector should be held for long

    def vector_at(self, position: int | None) -> Vector:
        """Open a column that `matching.match_columns` found. An absent one is all missing."""
        return blank(self.shape[0]) if position is None else self.vector(position)

    def in_order(self, positions: Sequence[int | None]) -> "Container":
        """Return this container, with the `matrix` of the columns at these positions."""
        if self.matrix is None or list(positions) == list(range(self.shape[1])):
            return self
        return replace(self, matrix=None if None in positions else self.matrix[:, positions])


def open_container(X: Any, needed: Collection[str] = ()) -> Container:
    """Open ``X``, refusing it unless it has two dimensions, a row and a column.

    A stored pandas index is not one of its columns, unless it is among the `needed` names.
    """
    if is_sparse(X) and X.ndim == 2:  # opening it may allocate by its shape
        check_shape(*X.shape)
    container = _without_stored_index(_open(X), needed)
    check_shape(*container.shape)
    for size, what in zip(container.shape, ("sample", "feature"), strict=True):
        if size == 0:
            raise ValueError(
                f"X is empty: found 0 {what}(s) (shape={container.shape}) "
                "while a minimum of 1 is required."
            )
    return container


def _without_stored_index(container: Container, needed: Collection[str]) -> Container:
    labels = container.labels or ()
    kept = [j for j, name in enumerate(labels) if not is_stored_index(name) or name in needed]
    if len(kept) == len(labels):
        return container
    return Container(
        shape=(container.shape[0], len(kept)),
        labels=[labels[j] for j in kept],
        vector=lambda j: container.vector(kept[j]),
        rows=container.rows and records.in_order(container.rows, kept),
        is_on_disk=container.is_on_disk,
    )


def split_column(X: Any, column: Any, parameter: str) -> tuple[Any, Any]:
    """Return ``X`` without the column that `parameter` gives by name or position, and that
    column.
    """
    container = open_container(X, needed=_open(X).labels or ())
    heading = matching.heading_of(container.labels, container.shape[1])
    names, (j,) = heading.names, matching.column_positions([column], heading, parameter)
    others = [i for i in range(len(names)) if i != j]
    if container.rows is not None:
        X = pd.DataFrame(container.rows, columns=container.labels, dtype=object)
    if is_pandas(X, "DataFrame"):
        return X.iloc[:, others], X.iloc[:, j]
    if isinstance(X, SpooledFrame):
        return X.select(others), X.column(j)
    if is_sparse(X):
        return container.matrix[:, others], container.matrix[:, [j]].toarray().ravel()
    if not isinstance(X, np.ndarray) and (frame := frames.to_narwhals(X)) is not None:
        return frame.drop(names[j]).to_native(), frame.get_column(names[j]).to_native()
    X = X if np.ma.isMaskedArray(X) else np.asarray(X)
    return (
        (X[[names[i] for i in others]], X[names[j]]) if heading.named else (X[:, others], X[:, j])
    )


def _open(X: Any) -> Container:
    if isinstance(X, np.ndarray):
        return _open_array(X)
    if is_pandas(X, "DataFrame"):
        if (matrix := frames.as_sparse_matrix(X)) is not None:
            return replace(_open_sparse(matrix), labels=X.columns.tolist())
        columns = [series for _, series in X.items()]
        return Container(X.shape, X.columns.tolist(), lambda j: frames.from_pandas(columns[j]))
    if isinstance(X, Mapping) and not is_sparse(X):  # a DOK matrix is a dict
        return _open_rows(records.as_one_row(X))
    if isinstance(X, list | tuple):
        return _open_rows(X)
    if is_sparse(X):
        return _open_sparse(X)
    if is_source(X):
        return _open(spooled(X).loaded_if_small())
    if isinstance(X, SpooledFrame):
        return _open_spooled(X)
    frame = frames.to_narwhals(X)
    if frame is not None:
        _require_two_dimensions(frame.shape)
        names = frame.columns
        return Container(
            frame.shape, names, lambda j: frames.from_narwhals(frame.get_column(names[j]))
        )
    if not (hasattr(X, "__array__") or isinstance(X, Sequence)) or isinstance(X, str | bytes):
        raise TypeError(
            "X must be an array, a frame, a sparse matrix, a dict or a list of rows; "
            f"found {type(X).__name__}."
        )
    return _open_rows(X) if isinstance(X, Sequence) else _open_array(np.asarray(X))


def _open_spooled(X: SpooledFrame) -> Container:
    def vector(j: int) -> Vector:
        return frames.from_narwhals(frames.to_narwhals(X.column(j)))

    return Container(X.shape, X.names, vector, is_on_disk=True)


def _open_array(X: np.ndarray) -> Container:
    if (names := X.dtype.names) and X.ndim == 1:
        return Container((len(X), len(names)), names, lambda j: from_array(X[names[j]]))
    _require_two_dimensions(X.shape)
    masked = np.ma.is_masked(X)
    array = np.ma.array(np.asarray(X), mask=np.ma.getmask(X)) if masked else np.asarray(X)
    matrix = array if array.dtype.kind in "biuf" and not masked else None
    return Container((len(X), X.shape[1]), None, lambda j: from_array(array[:, j]), matrix)


def _open_rows(X: Sequence[Any]) -> Container:
    if len(X) and not (isinstance(X[0], Mapping) or records.is_row(X[0])):
        _require_two_dimensions((len(X),))
    labels, rows = records.split_rows(X)
    shape = (len(rows), len(rows[0]) if rows else 0)
    return Container(shape, labels, lambda j: from_objects(row[j] for row in rows), rows=rows)


def _open_sparse(X: Any) -> Container:
    _require_two_dimensions(X.shape)
    if X.dtype.kind == "c":
        raise ValueError("Complex data not supported. Split X into its real and imaginary parts.")
    matrix = X if X.format in ("csr", "csc") else X.tocsr()
    try:
        # Kernels trust the indices. The check rebinds attributes, so it gets a shallow copy.
        copy.copy(matrix).check_format(full_check=True)
    except ValueError as error:
        raise ValueError(f"X is a malformed sparse matrix: {error}.") from None
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return Container(X.shape, None, lambda j: Typed(matrix[:, [j]].toarray().ravel()), matrix)


def _require_two_dimensions(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"Expected a 2D table for X, found shape {shape}. Reshape your data with "
            "X.reshape(-1, 1) if it is one column, or X.reshape(1, -1) if it is one row."
        )
