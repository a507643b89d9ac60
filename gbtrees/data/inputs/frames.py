"""Columns of pandas frames, and through narwhals those of polars and Arrow, as vectors."""

from dataclasses import replace
from typing import Any

import numpy as np

from gbtrees.data.libraries import is_pandas, pd, sparse
from gbtrees.data.vectors import Coded, Typed, Vector, as_category, from_array, from_objects
from gbtrees.data.zones import zone_of


def from_pandas(series: Any) -> Vector:
    """Wrap a pandas Series, Index or extension array."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype | pd.SparseDtype):
        return from_array(np.asarray(series))
    array = getattr(series, "array", series)
    if is_pandas(dtype, "CategoricalDtype"):
        return Coded(
            array.codes, _distinct(dtype.categories), declared=True, ordered=bool(dtype.ordered)
        )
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
    are_sparse = [is_pandas(one, "SparseDtype") and one.fill_value == 0 for one in dtypes]
    if 2 * sum(are_sparse) <= len(dtypes) or not len(frame):
        return None
    rows, values = [], []
    for (_, series), stays in zip(frame.items(), are_sparse, strict=True):
        dtype = series.dtype.subtype if isinstance(series.dtype, pd.SparseDtype) else series.dtype
        if not (isinstance(dtype, np.dtype) and dtype.kind in "biuf"):
            return None
        own = series.array if stays else pd.arrays.SparseArray(series.to_numpy(), fill_value=0)
        if dtype.kind in "iu" and (abs(own.sp_values) > 2**53).any():
            return None
        rows.append(own.sp_index.to_int_index().indices)
        values.append(own.sp_values.astype(np.float64))
    starts = np.cumsum([0, *map(len, rows)])
    return sparse.csc_array((np.concatenate(values), np.concatenate(rows), starts), frame.shape)


def _distinct(values: Any) -> Any:
    """Keep pandas' own array, whose values are boxed only when used, unless NumPy's will do."""
    return np.asarray(values) if isinstance(values.dtype, np.dtype) else values


def _from_nullable(array: Any) -> Typed:
    dtype, missing = array.dtype.numpy_dtype, np.asarray(array.isna())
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
