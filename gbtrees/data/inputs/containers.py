"""Any accepted ``X`` behind one face: a shape, column labels, and a vector per column.

Columns of polars and Arrow are opened through narwhals.
"""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gbtrees.data.accepts import check_shape
from gbtrees.data.disk.sources import is_source, spooled
from gbtrees.data.disk.spool import SpooledFrame
from gbtrees.data.inputs import matching, records
from gbtrees.data.libraries import is_pandas, is_sparse, is_stored_index, pd, sparse
from gbtrees.data.times import zone_of
from gbtrees.data.vectors import Coded, Typed, Vector, as_category, blank, from_array, from_objects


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
        if (matrix := as_sparse_matrix(X)) is not None:
            return replace(_open_sparse(matrix), labels=X.columns.tolist())
        columns = [series for _, series in X.items()]
        return Container(X.shape, X.columns.tolist(), lambda j: from_pandas(columns[j]))
    if isinstance(X, Mapping) and not is_sparse(X):  # a DOK matrix is a dict
        return _open_rows(records.as_one_row(X))
    if isinstance(X, list | tuple):
        return _open_rows(X)
    if is_sparse(X):
        return _open_sparse(X)
    if is_source(X):
        return _open(spooled(X).loaded_if_small())
    if isinstance(X, SpooledFrame):
        return Container(
            X.shape, X.names, lambda j: from_narwhals(to_narwhals(X.column(j))), is_on_disk=True
        )
    frame = to_narwhals(X)
    if frame is not None:
        _require_two_dimensions(frame.shape)
        names = frame.columns
        return Container(frame.shape, names, lambda j: from_narwhals(frame.get_column(names[j])))
    if not (hasattr(X, "__array__") or isinstance(X, Sequence)) or isinstance(X, str | bytes):
        raise TypeError(
            "X must be an array, a frame, a sparse matrix, a dict or a list of rows; "
            f"found {type(X).__name__}."
        )
    return _open_rows(X) if isinstance(X, Sequence) else _open_array(np.asarray(X))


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


def from_pandas(series: Any) -> Vector:
    """Wrap a pandas Series, Index or extension array."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype | pd.SparseDtype):
        return from_array(np.asarray(series))
    array = getattr(series, "array", series)
    if is_pandas(dtype, "CategoricalDtype"):
        levels = _distinct(dtype.categories)
        return Coded(array.codes, levels, declared=True, ordered=bool(dtype.ordered))
    if is_pandas(dtype, "DatetimeTZDtype"):
        return Typed(array.tz_convert(None).to_numpy(), zone=zone_of(dtype.tz))
    if is_pandas(dtype, "ArrowDtype"):
        return from_narwhals(to_narwhals(array.__arrow_array__()))
    if dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype"):
        return _from_nullable(array)
    codes, distinct = array.factorize()
    return Coded(codes, _distinct(distinct))


def as_sparse_matrix(frame: "pd.DataFrame") -> Any:
    """Return a frame of numbers as a CSC matrix, if most of its columns are sparse around zero."""
    dtypes = frame.dtypes.tolist()
    are_sparse = [is_pandas(dtype, "SparseDtype") and dtype.fill_value == 0 for dtype in dtypes]
    if 2 * sum(are_sparse) <= len(dtypes) or not len(frame):
        return None
    rows = []
    values = []
    for (_, series), stays in zip(frame.items(), are_sparse, strict=True):
        dtype = series.dtype.subtype if isinstance(series.dtype, pd.SparseDtype) else series.dtype
        if not (isinstance(dtype, np.dtype) and dtype.kind in "biuf"):
            return None
        array = series.array if stays else pd.arrays.SparseArray(series.to_numpy(), fill_value=0)
        if dtype.kind in "iu" and (abs(array.sp_values) > 2**53).any():
            return None
        rows.append(array.sp_index.to_int_index().indices)
        values.append(array.sp_values.astype(np.float64))
    starts = np.cumsum([0, *map(len, rows)])
    return sparse.csc_array((np.concatenate(values), np.concatenate(rows), starts), frame.shape)


def _distinct(values: Any) -> Any:
    """Keep pandas' own array, whose values are boxed only when used, unless NumPy's will do."""
    return np.asarray(values) if isinstance(values.dtype, np.dtype) else values


def _from_nullable(array: Any) -> Typed:
    dtype = array.dtype.numpy_dtype
    missing = np.asarray(array.isna())
    if not missing.any():
        return Typed(array.to_numpy(dtype))
    return Typed(array.to_numpy(dtype, na_value=dtype.type(0).item()), missing)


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


def from_narwhals(series: Any) -> Vector:
    """Wrap a narwhals Series. Nothing here needs pyarrow, unless the series is Arrow's."""
    import narwhals as nw

    series = series.alias("values")  # polars reads a name such as "*" or "^a$" as a pattern
    dtype = series.dtype
    if dtype == nw.Datetime and dtype.time_zone:
        return Typed(series.to_numpy(), zone=zone_of(dtype.time_zone))
    if dtype.is_float() or dtype in (nw.Datetime, nw.Date, nw.Duration):
        return Typed(series.to_numpy())
    if dtype == nw.Boolean or (dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128)):
        return _from_integers(series, False if dtype == nw.Boolean else 0)
    if isinstance(dtype, nw.List | nw.Array) and dtype.inner in (nw.Float32, nw.Float64):
        return from_objects(series.to_numpy())  # an array for each row, and no object for an item
    if dtype not in (nw.String, nw.Categorical, nw.Enum):
        return from_objects(series.to_list())
    return replace(_from_text(series), declared=dtype != nw.String)


def _from_text(series: Any) -> Coded:
    import narwhals as nw

    if series.implementation.is_polars():
        return _from_polars_text(series.cast(nw.String))
    try:
        # Arrow's own conversion: narwhals goes by way of NumPy, which loses a dictionary's nulls.
        return as_category(from_pandas(series.to_native().to_pandas()))
    except (AttributeError, ValueError, TypeError, NotImplementedError):
        # pandas refuses some dictionaries, such as those with a null or repeated entry.
        return as_category(from_objects(series.to_list()))


def _from_integers(series: Any, filler: int) -> Typed:
    """Fill the nulls, since converting with them would round the integers to floats."""
    if not series.null_count():
        return Typed(series.to_numpy())
    return Typed(series.fill_null(filler).to_numpy(), series.is_null().to_numpy())


def _from_polars_text(series: Any) -> Coded:
    import narwhals as nw

    distinct = series.drop_nulls().unique().to_list()
    if not distinct:
        return Coded(np.full(len(series), -1, np.int8), np.empty(0, object), declared=True)
    codes = series.replace_strict(distinct, list(range(len(distinct))), return_dtype=nw.Int32)
    return Coded(codes.fill_null(-1).to_numpy(), np.array(distinct, object), declared=True)
