"""Sizes are rounded up to a few classes, so that programs are seldom compiled again."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gbtrees.backends.jax.state import BY_ROW, SPLIT, DeviceArray, DeviceState
from gbtrees.features.bucketizer import cell_places
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import Buckets, SparseBuckets, spread_entries
from gbtrees.ops.grow.gradients import SHARD_ROWS

Arrays = TypeVar("Arrays")  # an array, or any tuple of them

FEATURE_BLOCK = 32  # the height of a TPU's tile of bytes

_FEWEST_ROWS = 1024
_MAX_ROWS = 1 << 30  # with padding, still numbered by an int32
_MAX_DENSIFIED_BYTES = 4 << 30  # on each device


def size_class(size: int, least: int, factor: int = 2) -> int:
    """Return the first of ``least * factor**k`` that holds `size`."""
    while least < size:
        least *= factor
    return least


def close_class(size: int, least: int, grain: int) -> int:
    """Return a power of two up to `grain`; then a multiple of it, with at most a quarter wasted."""
    power = size_class(size, least)
    step = min(power, max(grain, power // 8))
    return -(-max(size, 1) // step) * step


def node_class(n_nodes: int) -> int:
    return size_class(n_nodes, 128, factor=4)


def feature_class(n_features: int) -> int:
    return close_class(n_features, FEATURE_BLOCK, FEATURE_BLOCK)


def row_class(n_rows: int, n_devices: int, least: int = _FEWEST_ROWS) -> int:
    """Return the room on each device for its share of the rows."""
    return close_class(-(-n_rows // n_devices), least, SHARD_ROWS)


def padded(array: Array, length: int, fill: float = 0) -> Array:
    """Return a copy whose last axis is `length` long."""
    longer = np.full((*array.shape[:-1], length), fill, array.dtype)
    longer[..., : array.shape[-1]] = array
    return longer


class RowLayout:
    """Device ``d`` holds rows ``d * share`` to ``(d + 1) * share``, then padding up to `room`."""

    def __init__(self, state: DeviceState, n_rows: int, least_room: int = _FEWEST_ROWS) -> None:
        if n_rows > _MAX_ROWS:
            raise ValueError(f'backend="jax" takes at most {_MAX_ROWS} rows; found {n_rows}.')
        self._state = state
        self.n_rows = n_rows
        self.share = -(-n_rows // len(state.devices))
        self.room = row_class(n_rows, len(state.devices), least_room)

    def place(self, array: Array, fill: float = 0) -> DeviceArray:
        """Send ``array[row]`` or ``array[plane, row]`` to the devices."""
        spec = SPLIT if array.ndim == 1 else BY_ROW
        return self._join(lambda rows: padded(array[..., rows], self.room, fill), spec)

    def place_buckets(self, buckets: Buckets) -> DeviceArray:
        """Return ``[feature, row]`` with padding features, dense even if `buckets` is sparse."""
        if isinstance(buckets, SparseBuckets):
            return self._place_sparse(buckets)

        def block(rows: slice) -> Array:
            dense = np.zeros((feature_class(len(buckets)), self.room), buckets.dtype)
            dense[: len(buckets), : rows.stop - rows.start] = buckets[:, rows]
            return dense

        return self._join(block, BY_ROW)

    def collect(self, array: DeviceArray) -> Array:
        """Return what `place` took."""
        planes = array.shape[:-1]
        blocks = np.asarray(array).reshape(*planes, -1, self.room)[..., : self.share]
        return blocks.reshape(*planes, -1)[..., : self.n_rows]

    def _place_sparse(self, sparse: SparseBuckets) -> DeviceArray:
        n_features = len(sparse.zero_buckets)
        if (size := feature_class(n_features) * self.room) > _MAX_DENSIFIED_BYTES:
            raise ValueError(
                f'backend="jax" holds sparse input as a byte per row and column, which would take '
                f"{size / 2**30:.1f} GiB of each device for {self.n_rows} rows of {n_features} "
                f'columns; the limit is {_MAX_DENSIFIED_BYTES >> 30}. Use backend="numba".'
            )
        places = cell_places(sparse.cell_starts, np.arange(n_features))

        def block(rows: slice) -> Array:
            dense = np.zeros((feature_class(n_features), self.room), np.uint8)
            dense[:n_features] = sparse.zero_buckets[:, None]
            spread_entries(sparse, places, rows.start, rows.stop, dense)
            return dense

        return self._join(block, BY_ROW)

    def _join(self, block: Callable[[slice], Array], spec: Any) -> DeviceArray:
        ends = [min(d * self.share, self.n_rows) for d in range(len(self._state.devices) + 1)]
        return self._state.join([block(rows) for rows in map(slice, ends, ends[1:])], spec)


def row_numbers(state: DeviceState, share: DeviceArray, room: int) -> DeviceArray:
    """In a program: each of the device's rows' place in the whole table, as uint32."""
    return (state.id * share + jnp.arange(room, dtype=jnp.int32)).astype(jnp.uint32)


def for_tiles(
    step: Callable[[DeviceArray, Arrays], Arrays],
    start: Arrays,
    n_items: DeviceArray | int,
    room: int,
    tile: int,
) -> Arrays:
    """In a program: fold ``step(first item, so far)`` over tiles that cover `n_items` of `room`.

    There is no loop if one tile covers the room. A GPU waits for the host on every turn of one,
    unless `n_items` is known when the program is compiled.
    """
    if tile >= room:
        return step(np.int32(0), start)
    n_tiles = (n_items + tile - 1) // tile
    return lax.fori_loop(0, n_tiles, lambda i, so_far: step(jnp.int32(i) * tile, so_far), start)


def some(arrays: Arrays, first: DeviceArray, count: int) -> Arrays:
    """In a program: return a slice of each array's first axis."""
    return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, first, count), arrays)


def rows_at(arrays: Arrays, ids: DeviceArray) -> Arrays:
    """In a program: return ``array[ids]`` for each array, and anything for an id out of range."""
    return jax.tree.map(lambda array: jnp.take(array, ids, axis=0, mode="clip"), arrays)


def choose(is_chosen: DeviceArray, chosen: Arrays, others: Arrays) -> Arrays:
    """In a program: return ``where(is_chosen, ...)`` along each array's first axis."""

    def where(new: DeviceArray, old: DeviceArray) -> DeviceArray:
        return jnp.where(jnp.expand_dims(is_chosen, range(1, old.ndim)), new, old)

    return jax.tree.map(where, chosen, others)
