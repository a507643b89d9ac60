"""The partitions of Dask frames and arrays. Dask is imported only once one has been given.

Partitions end to end, so that a value means the same whichever others it is joined with.

Dask's own `concat` refuses categories of different types, such as those of a blank partition, and
rounds large integers that meet a partition of floats.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals
from scipy import sparse

from gbtrees.data.inputs.column_types import has_large_integers
from gbtrees.data.inputs.targets import read_columns
from gbtrees.ops.arrays import Array

_UNLIKE_OFFSET = "offset must be one number, or a Dask collection partitioned as X is."


def is_collection(value: Any) -> bool:
    return _is_collection_type(value.__class__)


@lru_cache(maxsize=64)
def _is_collection_type(cls: type) -> bool:
    # Wrappers such as xarray's have the method too, even around data in memory.
    is_dasks = any(parent.__module__.startswith("dask.") for parent in cls.__mro__)
    return is_dasks and hasattr(cls, "__dask_graph__")


def _is_array(value: Any) -> bool:
    """Asked of the type, since a frame has an attribute for each column."""
    return is_collection(value) and hasattr(type(value), "chunks")


def partitions_of(collection: Any) -> list[Any]:
    """Return a Dask `Delayed` for each run of rows.

    They are not optimised: ``frame[columns]`` and ``frame["y"]`` would each get a graph of its own,
    and after a shuffle, an order of its own.
    """
    if _is_array(collection) and collection.ndim:
        if max(collection.numblocks[1:], default=1) > 1:
            collection = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
        return collection.to_delayed(optimize_graph=False).ravel().tolist()
    if hasattr(type(collection), "divisions") and hasattr(collection, "index"):
        return _partitions_of_frame(collection)
    raise TypeError(f"Expected a Dask frame, series or array; found {type(collection).__name__}.")


def _partitions_of_frame(frame: Any) -> list[Any]:
    from dask._task_spec import Alias  # dask.task_spec lacks it in 2025.1
    from dask.delayed import Delayed
    from dask.highlevelgraph import HighLevelGraph

    # from_delayed(verify_meta=False) gives its aliases wrong keys, which breaks fusing them later.
    graph = {
        key: Alias(key, task.target) if isinstance(task, Alias) else task
        for key, task in frame.__dask_graph__().items()
    }
    keys = frame.__dask_keys__()
    layer = f"rows-{keys[0][0]}"
    shared = HighLevelGraph.from_collections(layer, graph)
    return [Delayed(key, shared, layer=layer) for key in keys]


def computed(*values: Any) -> tuple[Any, ...]:
    """Return the values, with those that are Dask collections brought into this process."""
    if not any(map(is_collection, values)):
        return values
    import dask

    (parts,) = dask.compute([partitions_of(one) if is_collection(one) else [] for one in values])
    for own, value in zip(parts, values, strict=True):
        require_same_columns(map(heading_of, own), f"a Dask {type(value).__name__}")
    return tuple(joined(own) if own else one for own, one in zip(parts, values, strict=True))


def map_rows(function: Callable[[Any, Any], Array], X: Any, offset: Any, empty: Array) -> Any:
    """Return the lazy Dask array of ``function(rows of X, their offsets)``.

    `empty` is that of no rows.
    """
    import dask.array as da

    results = _by_partition(function, X, offset, empty)
    blocks = [
        da.from_delayed(result, (n_rows, *empty.shape[1:]), meta=empty)
        for result, n_rows in zip(results, _lengths_of(X), strict=True)
    ]
    return da.concatenate(blocks, allow_unknown_chunksizes=True)


def collect_rows(function: Callable[[Any, Any], Any], X: Any, offset: Any) -> list[Any]:
    """Return ``function(rows of X, their offsets)`` for each partition that has rows, at once."""
    import dask

    results = dask.compute(*_by_partition(function, X, offset, None))
    if not (filled := [result for result in results if result is not None]):
        raise ValueError("X is empty: found 0 sample(s) while a minimum of 1 is required.")
    return filled


def _by_partition(
    function: Callable[[Any, Any], Any], X: Any, offset: Any, empty: Any
) -> list[Any]:
    import dask

    shared = dask.delayed(_Shared(function, empty), traverse=False)  # in the graph once
    pairs = zip(partitions_of(X), _offsets_for(_lengths_of(X), offset), strict=True)
    return [dask.delayed(_Shared.apply)(shared, *pair) for pair in pairs]


def _lengths_of(X: Any) -> Sequence[Any]:
    return X.chunks[0] if _is_array(X) else [np.nan] * len(X.__dask_keys__())


def _offsets_for(lengths: Sequence[Any], offset: Any) -> list[Any]:
    """Return the offsets of each partition of so many rows, which is NaN where it is unknown."""
    import dask.array as da

    if offset is None or np.isscalar(offset):
        return [offset] * len(lengths)
    n_rows = sum(lengths)
    if not (is_collection(offset) or np.isnan(n_rows)):
        offset = da.from_array(read_columns(offset, n_rows, "offset"), -1)
    if _is_array(offset) and offset.ndim and offset.shape[0] == n_rows:
        offset = offset.rechunk({0: lengths})
    if not is_collection(offset) or len(offsets := partitions_of(offset)) != len(lengths):
        raise ValueError(_UNLIKE_OFFSET)
    return offsets


class _Shared:
    def __init__(self, function: Callable[[Any, Any], Any], empty: Any) -> None:
        self._function, self._empty = function, empty

    def apply(self, X: Any, offset: Any) -> Any:
        if np.ndim(offset) and count_rows(offset) != count_rows(X):
            raise ValueError(_UNLIKE_OFFSET)
        return self._function(X, offset) if count_rows(X) else self._empty


def in_memory(X: Any) -> Any:
    """Return `X`, unless it is a Dask collection, which may be too large to gather unasked."""
    if is_collection(X):
        raise TypeError(
            "X is a Dask collection, but this method needs rows in memory. Pass X.compute(), or a "
            "part such as X.partitions[0].compute()."
        )
    return X


class Heading(NamedTuple):
    n_rows: int
    columns: list[Any]  # a frame's labels, or an array's shape without its rows


def count_rows(partition: Any) -> int:
    return partition.shape[0] if hasattr(partition, "shape") else len(partition)


def heading_of(partition: Any) -> Heading:
    is_frame = isinstance(partition, pd.DataFrame)
    columns = partition.columns if is_frame else np.shape(partition)[1:]
    return Heading(count_rows(partition), list(columns))


def require_same_columns(headings: Iterable[Heading], name: str) -> None:
    filled = [(i, heading.columns) for i, heading in enumerate(headings) if heading.n_rows]
    for i, columns in filled[1:]:
        if columns != filled[0][1]:
            raise ValueError(
                f"The partitions of {name} must have the same columns in the same order, but "
                f"partition {filled[0][0]} has {filled[0][1]!r:.200} and partition {i} has "
                f"{columns!r:.200}."
            )


def joined(partitions: Sequence[Any]) -> Any:
    """They must have the same columns."""
    first, *rest = partitions = [one for one in partitions if count_rows(one)] or partitions[:1]
    if not rest:
        return first
    if any(map(sparse.issparse, partitions)):
        return sparse.vstack(list(map(sparse.csr_matrix, partitions)), "csr")
    if isinstance(first, pd.Series | pd.DataFrame):
        join = _joined_series if isinstance(first, pd.Series) else _joined_frames
        return join(partitions).set_axis(first.index.append([one.index for one in rest]))
    return (np.ma if any(map(np.ma.isMaskedArray, partitions)) else np).concatenate(partitions)


def _joined_frames(frames: Sequence[Any]) -> Any:
    if all(frame.dtypes.equals(frames[0].dtypes) for frame in frames):
        return pd.concat(frames, ignore_index=True)
    by_column = zip(*([series for _, series in frame.items()] for frame in frames), strict=True)
    return pd.concat(map(_joined_series, by_column), axis=1).set_axis(frames[0].columns, axis=1)


def _joined_series(pieces: Sequence[Any]) -> Any:
    if all(piece.dtype == pieces[0].dtype for piece in pieces):
        return pd.concat(pieces, ignore_index=True)
    if all(isinstance(piece.dtype, pd.CategoricalDtype) for piece in pieces):
        if len({piece.cat.categories.dtype for piece in pieces}) > 1:
            pieces = [p.cat.rename_categories(p.cat.categories.astype(object)) for p in pieces]
        return pd.Series(union_categoricals(list(pieces), ignore_order=True), name=pieces[0].name)
    if any(map(_would_round, pieces)):
        pieces = [piece.astype(object) for piece in pieces]
    return pd.concat(pieces, ignore_index=True)


def _would_round(series: Any) -> bool:
    return has_large_integers(np.asarray(series.dropna()))
