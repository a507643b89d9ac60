"""The partitions of Dask frames and arrays. Dask is imported only once one has been given."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gbtrees.backends.cluster.joining import count_rows, heading_of, joined, require_same_columns
from gbtrees.data.targets import read_columns
from gbtrees.ops.buckets import Array

_UNLIKE_OFFSET = "offset must be one number, or a Dask collection partitioned as X is."


def is_collection(value: Any) -> bool:
    # Wrappers such as xarray's have the method too, even around data in memory.
    return hasattr(type(value), "__dask_graph__") and any(
        parent.__module__.startswith("dask.") for parent in type(value).__mro__
    )


def _is_array(value: Any) -> bool:
    """Asked of the type, since a frame has an attribute for each column."""
    return is_collection(value) and hasattr(type(value), "chunks")


def partitions_of(collection: Any) -> list[Any]:
    """A Dask `Delayed` for each run of rows.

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
    """The values, with those that are Dask collections brought into this process."""
    if not any(map(is_collection, values)):
        return values
    import dask

    (parts,) = dask.compute([partitions_of(one) if is_collection(one) else [] for one in values])
    for own, value in zip(parts, values, strict=True):
        require_same_columns(map(heading_of, own), f"a Dask {type(value).__name__}")
    return tuple(joined(own) if own else one for own, one in zip(parts, values, strict=True))


def map_rows(function: Callable[[Any, Any], Array], X: Any, offset: Any, empty: Array) -> Any:
    """The lazy Dask array of ``function(rows of X, their offsets)``. `empty` is that of no rows."""
    import dask
    import dask.array as da

    partitions = partitions_of(X)
    lengths = X.chunks[0] if _is_array(X) else [np.nan] * len(partitions)
    shared = dask.delayed(_Shared(function, empty), traverse=False)  # in the graph once
    blocks = [
        da.from_delayed(
            dask.delayed(_Shared.apply)(shared, *own), (n, *empty.shape[1:]), meta=empty
        )
        for n, *own in zip(lengths, partitions, _offsets_for(lengths, offset), strict=True)
    ]
    return da.concatenate(blocks, allow_unknown_chunksizes=True)


def _offsets_for(lengths: Sequence[Any], offset: Any) -> list[Any]:
    """The offsets of each partition of so many rows, which is NaN where it is unknown."""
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
    def __init__(self, function: Callable[[Any, Any], Array], empty: Array) -> None:
        self._function, self._empty = function, empty

    def apply(self, X: Any, offset: Any) -> Array:
        if np.ndim(offset) and count_rows(offset) != count_rows(X):
            raise ValueError(_UNLIKE_OFFSET)
        return self._function(X, offset) if count_rows(X) else self._empty
