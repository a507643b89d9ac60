"""The partitions of Dask frames and arrays. Dask is imported only once one has been given."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from gbtrees.ops.buckets import Array


def is_collection(value: Any) -> bool:
    return hasattr(type(value), "__dask_graph__")


def partitions_of(collection: Any) -> list[Any]:
    """A Dask `Delayed` for each run of rows.

    They are not optimised: ``frame[columns]`` and ``frame["y"]`` would each get a graph of its own,
    and after a shuffle, an order of its own.
    """
    if hasattr(collection, "chunks") and collection.ndim:
        if max(collection.numblocks[1:], default=1) > 1:
            collection = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
        return collection.to_delayed(optimize_graph=False).ravel().tolist()
    if hasattr(collection, "divisions") and hasattr(collection, "index"):
        return _partitions_of_frame(collection)
    raise TypeError(f"Expected a Dask frame, series or array; found {type(collection).__name__}.")


def _partitions_of_frame(frame: Any) -> list[Any]:
    from dask.delayed import Delayed
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import Alias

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
    return tuple(joined(own) if own else one for own, one in zip(parts, values, strict=True))


def count_rows(partition: Any) -> int:
    return partition.shape[0] if hasattr(partition, "shape") else len(partition)


def joined(partitions: Sequence[Any]) -> Any:
    """The partitions as one, as computing their collection would give them."""
    if len(partitions) == 1:
        return partitions[0]
    if sparse.issparse(partitions[0]):
        return sparse.vstack(partitions, "csr")
    if isinstance(partitions[0], np.ndarray):
        is_masked = any(map(np.ma.isMaskedArray, partitions))
        return (np.ma if is_masked else np).concatenate(partitions)
    from dask.dataframe.dispatch import concat

    return concat(list(partitions), uniform=True, ignore_index=True)


def map_rows(function: Callable[[Any, Any], Array], X: Any, offset: Any, empty: Array) -> Any:
    """The lazy Dask array of ``function(rows of X, their offsets)``. `empty` is that of no rows."""
    import dask
    import dask.array as da

    partitions = partitions_of(X)
    lengths = X.chunks[0] if hasattr(X, "chunks") else [np.nan] * len(partitions)
    offsets = [offset] * len(partitions)
    if offset is not None and not np.isscalar(offset):
        if not np.isnan(lengths).any():
            offset = da.asarray(offset).rechunk({0: lengths})
        offsets = partitions_of(offset) if is_collection(offset) else []
    if len(offsets) != len(partitions):
        raise ValueError("offset must be one number, or a Dask collection partitioned as X is.")
    shared = dask.delayed(_Shared(function, empty), traverse=False)  # in the graph once
    blocks = [
        da.from_delayed(
            dask.delayed(_Shared.apply)(shared, *own), (n, *empty.shape[1:]), meta=empty
        )
        for n, *own in zip(lengths, partitions, offsets, strict=True)
    ]
    return da.concatenate(blocks, allow_unknown_chunksizes=True)


class _Shared:
    def __init__(self, function: Callable[[Any, Any], Array], empty: Array) -> None:
        self._function, self._empty = function, empty

    def apply(self, X: Any, offset: Any) -> Array:
        return self._function(X, offset) if count_rows(X) else self._empty
