"""The partitions of Dask frames and arrays, and how they are joined. Dask is imported lazily.

Partitions are joined so that a value means the same whichever others it meets. Dask's own `concat`
refuses categories of different types, such as those of a blank partition, and rounds large integers
that meet a partition of floats.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from gbtrees.data.inputs.column_types import has_large_integers
from gbtrees.data.inputs.targets import read_columns
from gbtrees.data.libraries import is_sparse, sparse
from gbtrees.ops.arrays import Array

_UNLIKE_OFFSET = "offset must be one number, or a Dask collection partitioned as X is."


def is_collection(value: Any) -> bool:
    return is_collection_type(value.__class__)


@lru_cache(maxsize=64)
def is_collection_type(cls: type) -> bool:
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

    lazy = {i: partitions_of(value) for i, value in enumerate(values) if is_collection(value)}
    results = list(values)
    for i, partitions in dask.compute(lazy)[0].items():
        require_same_columns(map(shape_of, partitions), f"a Dask {type(values[i]).__name__}")
        results[i] = joined(partitions)
    return tuple(results)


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

    shared = dask.delayed(_Shared(function, empty), traverse=False)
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
    """A function of rows and their offsets, which is in the graph once for all partitions."""

    def __init__(self, function: Callable[[Any, Any], Any], empty: Any) -> None:
        self._function = function
        self._empty = empty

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


class PartitionShape(NamedTuple):
    """What must be known of a partition to join it to others."""

    n_rows: int
    columns: list[Any]  # a frame's labels, or an array's shape without its rows


def count_rows(partition: Any) -> int:
    return partition.shape[0] if hasattr(partition, "shape") else len(partition)


def shape_of(partition: Any) -> PartitionShape:
    is_frame = isinstance(partition, pd.DataFrame)
    columns = partition.columns if is_frame else np.shape(partition)[1:]
    return PartitionShape(count_rows(partition), list(columns))


def require_same_columns(shapes: Iterable[PartitionShape], name: str) -> None:
    filled = [(i, shape.columns) for i, shape in enumerate(shapes) if shape.n_rows]
    for i, columns in filled[1:]:
        if columns != filled[0][1]:
            raise ValueError(
                f"The partitions of {name} must have the same columns in the same order, but "
                f"partition {filled[0][0]} has {filled[0][1]!r:.200} and partition {i} has "
                f"{columns!r:.200}."
            )


def joined(partitions: Sequence[Any]) -> Any:
    """Return the partitions end to end. They must have the same columns."""
    partitions = list(filter(count_rows, partitions)) or partitions[:1]
    first, *rest = partitions
    if not rest:
        return first
    if any(map(is_sparse, partitions)):
        return sparse.vstack(list(map(sparse.csr_matrix, partitions)), "csr")
    if isinstance(first, pd.Series | pd.DataFrame):
        join = _joined_series if isinstance(first, pd.Series) else _joined_frames
        return join(partitions).set_axis(first.index.append([other.index for other in rest]))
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
    if any(has_large_integers(np.asarray(piece.dropna())) for piece in pieces):
        pieces = [piece.astype(object) for piece in pieces]
    return pd.concat(pieces, ignore_index=True)


class Assembly:
    """Puts one argument's `n_rows` rows together from pieces, without holding both them and it.

    Each piece is copied into place as it arrives, in any order and on any thread, and Dask can then
    free it. The system gives an array its pages only when they are first written, so the whole
    grows as the pieces go.
    """

    def __init__(self, n_rows: int) -> None:
        self._n_rows = n_rows
        self._lock = threading.Lock()
        self._pieces: dict[int, Any] = {}  # by first row; of a frame, only the index
        self._array: Any = None  # for the pieces that have the first one's NumPy type
        self._n_in_array = 0
        self._columns: list[Assembly] = []  # of a frame
        self._labels: Any = None

    def add(self, first_row: int, piece: Any) -> None:
        with self._lock:
            if count_rows(piece) == self._n_rows:
                self._pieces[first_row] = piece
            elif isinstance(piece, pd.DataFrame):
                self._add_frame(first_row, piece)
            else:
                self._pieces[first_row] = self._placed(first_row, piece)

    def finish(self) -> Any:
        """Return what `joined` would make of the pieces, and let go of them."""
        pieces = [self._pieces.pop(row) for row in sorted(self._pieces)]
        array = self._array
        self._array = None
        if self._labels is not None:
            columns = {j: column.finish() for j, column in enumerate(self._columns)}
            frame = pd.DataFrame(columns, pd.RangeIndex(self._n_rows), copy=False)
            frame.index = pieces[0].append(pieces[1:])
            frame.columns = self._labels
            return frame
        if self._n_in_array < self._n_rows:
            return joined(pieces)
        if isinstance(pieces[0], np.ndarray):
            return array
        index = pieces[0].index.append([piece.index for piece in pieces[1:]])
        return pd.Series(array, index, name=pieces[0].name, copy=False)

    def _add_frame(self, first_row: int, frame: pd.DataFrame) -> None:
        self._columns = self._columns or [Assembly(self._n_rows) for _ in frame.columns]
        self._pieces[first_row] = frame.index
        self._labels = frame.columns
        positions = pd.RangeIndex(first_row, first_row + len(frame))
        for column, (_, series) in zip(self._columns, frame.items(), strict=True):
            column.add(first_row, pd.Series(series.array, positions, series.dtype, copy=False))

    def _placed(self, first_row: int, piece: Any) -> Any:
        """Return the piece as a view of `_array`, or else as a copy that keeps no frame alive."""
        is_series = isinstance(piece, pd.Series)
        dtype = piece.dtype if is_series or type(piece) is np.ndarray else None
        if isinstance(dtype, np.dtype) and dtype.kind in "biufmM":
            if self._array is None:
                self._array = np.empty((self._n_rows, *piece.shape[1:]), piece.dtype)
            if piece.dtype == self._array.dtype:
                view = self._array[first_row : first_row + len(piece)]
                view[:] = piece
                self._n_in_array += len(piece)
                if is_series:
                    return pd.Series(view, piece.index, name=piece.name, copy=False)
                return view
        return piece.copy() if is_series else piece
