"""One column of pandas, polars or Arrow as a `Vector`."""

import sys
from typing import Any

import numpy as np

from gbtrees.data.libraries import is_pandas, is_polars, pd
from gbtrees.data.times import zone_of
from gbtrees.data.vectors import Coded, Typed, Vector, as_category, from_array, from_objects

_FEW_TEXTS = 256  # up to here, finding the distinct texts takes longer than reading them all


def from_pandas(series: Any) -> Vector:
    """Wrap a pandas Series, Index or extension array, or the NumPy array behind one."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype) or is_pandas(dtype, "SparseDtype"):
        return from_array(np.asarray(series))
    array = series.array if is_pandas(series, "Series", "Index") else series
    if is_pandas(dtype, "CategoricalDtype"):
        levels = _distinct(dtype.categories)
        return Coded(array.codes, levels, declared=True, ordered=bool(dtype.ordered))
    if is_pandas(dtype, "StringDtype") and dtype.storage.startswith("pyarrow"):
        return _from_arrow_text(array.__arrow_array__())
    if is_pandas(dtype, "DatetimeTZDtype"):
        return Typed(array.tz_convert(None).to_numpy(), zone=zone_of(dtype.tz))
    if is_pandas(dtype, "ArrowDtype"):
        return from_arrow(array.__arrow_array__())
    if dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype"):
        return _from_nullable(array)
    codes, distinct = array.factorize()
    return Coded(codes, _distinct(distinct))


def pandas_array(frame: "pd.DataFrame", j: int) -> Any:
    """Return a column's values. Making a Series of them takes as long as predicting a few rows."""
    return frame._get_column_array(j) if hasattr(frame, "_get_column_array") else frame.iloc[:, j]


def _distinct(values: Any) -> Any:
    """Keep pandas' own array, whose values are boxed only when used, unless NumPy's will do."""
    if isinstance(values.dtype, np.dtype):
        return np.asarray(values)
    return values.array if is_pandas(values, "Index") else values


def _from_nullable(array: Any) -> Typed:
    dtype = array.dtype.numpy_dtype
    missing = np.asarray(array.isna())
    if not missing.any():
        return Typed(array.to_numpy(dtype))
    return Typed(array.to_numpy(dtype, na_value=dtype.type(0).item()), missing)


def from_series(series: Any) -> Vector:
    """Wrap a polars Series or an Arrow chunked array."""
    return from_polars(series) if is_polars(series, "Series") else from_arrow(series)


def from_arrow(array: Any) -> Vector:
    """Wrap an Arrow chunked array."""
    types = sys.modules["pyarrow"].types
    dtype = array.type
    if types.is_floating(dtype) or types.is_date(dtype) or types.is_duration(dtype):
        return Typed(array.to_numpy())
    if types.is_timestamp(dtype):
        return Typed(array.to_numpy(), zone=zone_of(dtype.tz) if dtype.tz else None)
    if types.is_boolean(dtype) or types.is_integer(dtype):
        return _from_integers(array, array.null_count, False if types.is_boolean(dtype) else 0)
    if str(dtype) in ("string", "large_string", "string_view"):
        return _from_arrow_text(array)
    if types.is_dictionary(dtype):
        try:
            return as_category(from_pandas(array.to_pandas()))
        except (ValueError, TypeError, NotImplementedError):
            # pandas refuses some dictionaries, such as those with a null or repeated entry.
            return as_category(from_objects(array.to_pylist()))
    is_list = types.is_list(dtype) or types.is_large_list(dtype) or types.is_fixed_size_list(dtype)
    if is_list and (types.is_float32(dtype.value_type) or types.is_float64(dtype.value_type)):
        return from_objects(array.to_numpy())  # an array for each row, and no object for an item
    return from_objects(array.to_pylist())


def _from_arrow_text(array: Any) -> Coded:
    if len(array) <= _FEW_TEXTS:
        return _from_texts(array.to_pylist())
    if str(array.type) == "string_view":
        array = array.cast("large_string")
    encoded = array.dictionary_encode().combine_chunks()
    codes = encoded.indices.fill_null(-1) if encoded.null_count else encoded.indices
    return Coded(codes.to_numpy(), encoded.dictionary.to_numpy(zero_copy_only=False))


def from_polars(series: Any) -> Vector:
    """Wrap a polars Series. Nothing here needs pyarrow."""
    pl = sys.modules["polars"]
    dtype = series.dtype
    kind = type(dtype)
    if dtype.is_float() or kind in (pl.Date, pl.Duration):
        return Typed(series.to_numpy())
    series = series.alias("values")  # polars reads a name such as "*" or "^a$" as a pattern
    if kind is pl.String:
        return _from_polars_text(series)
    if kind in (pl.Categorical, pl.Enum):
        return as_category(_from_polars_text(series.cast(pl.String)))
    if kind is pl.Datetime:
        return Typed(series.to_numpy(), zone=zone_of(dtype.time_zone) if dtype.time_zone else None)
    if kind is pl.Boolean or (dtype.is_integer() and "128" not in kind.__name__):
        return _from_integers(series, series.null_count(), False if kind is pl.Boolean else 0)
    if kind in (pl.List, pl.Array) and dtype.inner in (pl.Float32, pl.Float64):
        return from_objects(series.to_numpy())
    return from_objects(series.to_list())


def _from_polars_text(series: Any) -> Coded:
    if len(series) <= _FEW_TEXTS:
        return _from_texts(series.to_list())
    distinct = series.unique().drop_nulls()
    codes = series.cast(sys.modules["polars"].Enum(distinct)).to_physical()
    codes = codes.cast(int).fill_null(-1) if series.null_count() else codes
    return Coded(codes.to_numpy().astype(np.int32), np.array(distinct.to_list(), object))


def _from_texts(texts: list[str | None]) -> Coded:
    """Give each row a code of its own."""
    codes = np.arange(len(texts))
    if None in texts:
        codes[[text is None for text in texts]] = -1
    return Coded(codes, np.array(texts, object))


def _from_integers(series: Any, n_nulls: int, filler: int) -> Typed:
    """Fill the nulls, since converting with them would round the integers to floats."""
    if not n_nulls:
        return Typed(series.to_numpy())
    return Typed(series.fill_null(filler).to_numpy(), series.is_null().to_numpy())
