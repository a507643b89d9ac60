"""Any accepted ``X`` behind one face: a shape, column labels, and a vector per column.

Frames of other libraries than pandas, polars and Arrow are opened through narwhals.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gbtrees.data.accepts import check_shape
from gbtrees.data.disk.sources import is_source, spooled
from gbtrees.data.disk.spool import SpooledFrame
from gbtrees.data.inputs import matching, records
from gbtrees.data.inputs.series import (
    from_arrow,
    from_pandas,
    from_polars,
    from_series,
    pandas_array,
)
from gbtrees.data.inputs.sparse_input import as_sparse_matrix, canonical_matrix
from gbtrees.data.libraries import is_arrow, is_pandas, is_polars, is_sparse, is_stored_index, pd
from gbtrees.data.vectors import Typed, Vector, blank, from_array, from_objects


@dataclass(slots=True)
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
        if self.matrix is None or positions == range(self.shape[1]):
            return self
        if None in positions or not is_sparse(self.matrix):  # a dense one is not copied
            return replace(self, matrix=None)
        return replace(self, matrix=self.matrix[:, positions])


def open_container(X: Any, needed: Collection[str] = ()) -> Container:
    """Open ``X``, refusing it unless it has two dimensions, a row and a column.

    A stored pandas index is not one of its columns, unless it is among the `needed` names.
    """
    container = _open(X)
    if container.labels and not matching.are_the_same(container.labels, needed):
        container = _without_stored_index(container, needed)
    check_shape(*container.shape)
    if 0 in container.shape:
        what = "feature" if container.shape[0] else "sample"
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
    """Return ``X`` without the column that `parameter` gives, and that column."""
    container = open_container(X, needed=_open(X).labels or ())
    heading = matching.heading_of(container.labels, container.shape[1])
    names = heading.names
    (j,) = matching.column_positions([column], heading, parameter)
    others = [i for i in range(len(names)) if i != j]
    if container.rows is not None:
        X = pd.DataFrame(container.rows, columns=container.labels, dtype=object)
    if is_pandas(X, "DataFrame"):
        return X.iloc[:, others], X.iloc[:, j]
    if isinstance(X, SpooledFrame):
        return X.select(others), X.column(j)
    if is_sparse(X):
        return container.matrix[:, others], container.matrix[:, [j]].toarray().ravel()
    if not isinstance(X, np.ndarray) and (frame := to_narwhals(X)) is not None:
        return frame.drop(names[j]).to_native(), frame.get_column(names[j]).to_native()
    X = X if np.ma.isMaskedArray(X) else np.asarray(X)
    if heading.named:
        return X[[names[i] for i in others]], X[names[j]]
    return X[:, others], X[:, j]


def _open(X: Any) -> Container:
    if isinstance(X, np.ndarray):
        return _open_array(X)
    if is_pandas(X, "DataFrame"):
        return _open_pandas(X)
    if is_sparse(X):  # before dicts, since a DOK matrix is one
        return _open_sparse(X)
    if isinstance(X, Mapping):
        return _open_rows(records.as_one_row(X))
    if isinstance(X, list | tuple):
        return _open_rows(X)
    if is_source(X):
        return _open(spooled(X).loaded_if_small())
    if isinstance(X, SpooledFrame):
        return Container(X.shape, X.names, lambda j: from_series(X.column(j)), is_on_disk=True)
    if is_polars(X, "DataFrame"):
        return Container(X.shape, X.columns, lambda j: from_polars(X.to_series(int(j))))
    if is_arrow(X, "Table"):
        return Container(X.shape, X.column_names, lambda j: from_arrow(X.column(int(j))))
    if (frame := to_narwhals(X)) is not None:
        _require_two_dimensions(frame.shape)
        return _open(to_polars_or_arrow(frame))
    if not (hasattr(X, "__array__") or isinstance(X, Sequence)) or isinstance(X, str | bytes):
        raise TypeError(
            "X must be an array, a frame, a sparse matrix, a dict or a list of rows; "
            f"found {type(X).__name__}."
        )
    return _open_rows(X) if isinstance(X, Sequence) else _open_array(np.asarray(X))


def _open_pandas(X: "pd.DataFrame") -> Container:
    labels = X.columns.tolist()
    shape = (len(X), len(labels))
    # It is true of a frame that is one NumPy array inside, which `to_numpy` then does not copy.
    if getattr(X, "_can_fast_transpose", False):
        first = pandas_array(X, 0)
        if isinstance(first, np.ndarray) and first.dtype.kind in "biuf":
            numbers = X.to_numpy()
            return Container(shape, labels, lambda j: Typed(numbers[:, j]), numbers)
    if (matrix := as_sparse_matrix(X)) is not None:
        return replace(_open_sparse(matrix), labels=labels)
    return Container(shape, labels, lambda j: from_pandas(pandas_array(X, j)))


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
    check_shape(*X.shape)  # before anything is allocated by that shape
    matrix = canonical_matrix(X)
    return Container(X.shape, None, lambda j: Typed(matrix[:, [j]].toarray().ravel()), matrix)


def _require_two_dimensions(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"Expected a 2D table for X, found shape {shape}. Reshape your data with "
            "X.reshape(-1, 1) if it is one column, or X.reshape(1, -1) if it is one row."
        )


def to_narwhals(data: Any) -> Any:
    """Return ``data`` as a narwhals DataFrame or Series, or None if it is neither."""
    import narwhals as nw

    if hasattr(data, "__dask_graph__") and hasattr(data, "columns"):
        raise TypeError("This method does not take a Dask frame. Call its compute() first.")
    wrapped = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError(f"Found a lazy {type(data).__name__}. Collect it into a frame first.")
    if isinstance(wrapped, nw.DataFrame | nw.Series):
        return wrapped
    if type(data).__name__ == "RecordBatch":
        return nw.from_arrow(data, backend="pyarrow")
    if hasattr(data, "__arrow_c_array__") and hasattr(data, "to_pylist"):
        return nw.new_series("", data, backend="pyarrow")
    return None


def to_polars_or_arrow(wrapped: Any) -> Any:
    """Return a narwhals DataFrame or Series as one that `gbtrees.data.inputs.series` reads."""
    if wrapped.implementation.is_polars() or wrapped.implementation.is_pyarrow():
        return wrapped.to_native()
    return wrapped.to_arrow() if len(wrapped.shape) == 2 else wrapped.to_frame().to_arrow()[0]
