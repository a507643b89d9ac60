"""Wide sums over all devices' rows, by node and bucket, in one pass over the rows.

Each kind of device has a way of its own, and all give the same integers:

- A GPU adds every feature of every row to its cell in one scatter.
- A TPU multiplies one-hot matrices, since it scatters slowly.
- A CPU lists the rows that take part, and scatters them a cache's worth at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from gbtrees.backends.jax.cells import Cells
from gbtrees.backends.jax.shapes import FEATURE_BLOCK, for_tiles
from gbtrees.backends.jax.state import DeviceArray, DeviceState
from gbtrees.backends.jax.wide import count_parts, count_spans, widen
from gbtrees.ops.buckets import LANES
from gbtrees.ops.grow.gradients import SHARD_ROWS

_CHUNK_ROWS = 4096  # these stay in a CPU's cache, and their one-hot matrix in a TPU's own memory
_MAX_SCATTERED = 1 << 30  # terms in one scatter, in case the compiler writes them out first
_MAX_SPAN_CELLS = 1 << 27  # of all the spans in one scatter
_WORD_BITS = 32


class Terms(NamedTuple):
    """What is summed."""

    planes: DeviceArray  # int8 or int16 [plane, row]
    groups: DeviceArray  # int32 [row]; -1 leaves a row out
    n_groups: int

    def of_rows(self, first: DeviceArray, n_rows: int) -> "Terms":
        return self._replace(
            planes=_some_rows(self.planes, first, n_rows),
            groups=_some_rows(self.groups, first, n_rows),
        )


def histograms(state: DeviceState, terms: Terms, buckets: DeviceArray, cells: Cells) -> DeviceArray:
    """Return a histogram for each group: ``[part, group, lane, segment, plane]``."""
    add_up = {"cpu": _scatter_listed, "tpu": _multiply_blocks}.get(state.platform, _scatter_all)
    sums = state.add_shares(add_up(terms, buckets, cells, count_parts(state, buckets.shape[1])))
    return sums.reshape(len(sums), terms.n_groups, LANES, -1, len(terms.planes))


def sums_by_node(
    state: DeviceState, planes: DeviceArray, nodes: DeviceArray, n_nodes: int
) -> DeviceArray:
    """Return wide sums ``[part, plane, node]``. A row whose node is -1 is left out."""
    n_parts = count_parts(state, len(nodes))
    terms = Terms(planes, jnp.minimum(nodes, 0), n_groups=1)
    if state.has_matrix_unit:
        sums = _multiply(terms, nodes[None], n_nodes, n_parts)[:, 0, 0]
    else:
        sums = _scatter(terms, nodes[None], lambda places: places, n_nodes, n_parts).swapaxes(1, 2)
    return state.add_shares(sums)


def _some_rows(array: DeviceArray, first: DeviceArray, n_rows: int) -> DeviceArray:
    return lax.dynamic_slice_in_dim(array, first, n_rows, axis=-1)


def _scatter_all(terms: Terms, buckets: DeviceArray, cells: Cells, n_parts: int) -> DeviceArray:
    """Return ``[part, group * cell, plane]``, as the other two ways do."""
    features = jnp.arange(len(buckets), dtype=jnp.int32)[:, None]

    def place_of(some_buckets: DeviceArray) -> DeviceArray:
        places = cells.place_of(features, some_buckets).astype(jnp.int32)
        return jnp.where(features < cells.n_features, places, -1)

    return _scatter(terms, buckets, place_of, cells.size, n_parts)


def _scatter(
    terms: Terms,
    buckets: DeviceArray,
    place_of: Callable[[DeviceArray], DeviceArray],
    n_cells: int,
    n_parts: int,
) -> DeviceArray:
    """Each span has cells of its own, which also spreads a GPU's atomic additions."""
    n_planes, room = terms.planes.shape
    span_cells = terms.n_groups * n_cells
    most_spans = min(
        _MAX_SCATTERED // (SHARD_ROWS * len(buckets) * n_planes),
        _MAX_SPAN_CELLS // (span_cells * n_planes),
    )
    n_spans = count_spans(room)
    spans_at_once = max(n for n in range(1, max(most_spans, 1) + 1) if n_spans % n == 0)
    n_rows = room // n_spans * spans_at_once
    spans = jnp.arange(n_rows, dtype=jnp.int32) // SHARD_ROWS

    def add_spans(first: DeviceArray, wide: DeviceArray) -> DeviceArray:
        planes, groups, _ = terms.of_rows(first, n_rows)
        places = place_of(_some_rows(buckets, first, n_rows))
        sums = jnp.zeros((spans_at_once * span_cells, n_planes), jnp.int32)
        is_added = (groups >= 0) & (places >= 0)
        places = jnp.where(is_added, spans * span_cells + groups * n_cells + places, len(sums))
        sums = sums.at[places.astype(jnp.uint32)].add(planes.T.astype(jnp.int32), mode="drop")
        return wide + widen(sums.reshape(spans_at_once, span_cells, n_planes), n_parts)

    wide = jnp.zeros((n_parts, span_cells, n_planes), jnp.int32)
    return for_tiles(add_spans, wide, n_items=room, room=room, tile=n_rows)


def _scatter_listed(terms: Terms, buckets: DeviceArray, cells: Cells, n_parts: int) -> DeviceArray:
    n_planes, room = terms.planes.shape
    listed, n_listed = _list_rows(terms.groups >= 0)
    span_rows = min(room, SHARD_ROWS)
    chunk = min(_CHUNK_ROWS, room // 4)
    shape = terms.n_groups * cells.size, n_planes

    def add_chunk(first: DeviceArray, sums: DeviceArray) -> DeviceArray:
        rows = _some_rows(listed, first, chunk)
        is_listed = first + jnp.arange(chunk, dtype=jnp.int32) < n_listed
        planes = jnp.where(is_listed, jnp.take(terms.planes, rows, axis=1, mode="clip"), 0)
        planes = planes.T.astype(jnp.int32)
        groups = jnp.take(terms.groups, rows, mode="clip")
        origins = (jnp.maximum(groups, 0) * cells.size).astype(jnp.uint32)

        def add_feature(feature: DeviceArray, sums: DeviceArray) -> DeviceArray:
            column = jnp.take(buckets[feature], rows, mode="clip")
            return sums.at[origins + cells.place_of(feature, column)].add(planes, mode="drop")

        return lax.fori_loop(np.int32(0), cells.n_features, add_feature, sums)

    def add_span(first: DeviceArray, wide: DeviceArray) -> DeviceArray:
        sums = for_tiles(
            lambda row, sums: add_chunk(first + row, sums),
            jnp.zeros(shape, jnp.int32),
            n_items=jnp.minimum(n_listed - first, span_rows),
            room=span_rows,
            tile=chunk,
        )
        return wide + widen(sums[None], n_parts)

    wide = jnp.zeros((n_parts, *shape), jnp.int32)
    return for_tiles(add_span, wide, n_items=n_listed, room=room, tile=span_rows)


def _list_rows(is_chosen: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    """Return the chosen rows in order, padded with row 0, and how many they are."""
    # Counting the bits of words takes half the time of a running sum over all the rows.
    bits = np.uint32(1) << np.arange(_WORD_BITS, dtype=np.uint32)
    words = jnp.where(is_chosen.reshape(-1, _WORD_BITS), bits, 0).sum(axis=1, dtype=jnp.uint32)
    counts = lax.population_count(words)
    ends = jnp.cumsum(counts, dtype=jnp.uint32)
    places = (ends - counts)[:, None] + lax.population_count(words[:, None] & bits - 1)
    room = len(is_chosen)
    places = jnp.where(is_chosen, places.ravel(), room)
    # The others go to a spare place, since a CPU would mispredict which of them to drop.
    listed = jnp.zeros(room + 1, jnp.uint32).at[places].set(jnp.arange(room, dtype=jnp.uint32))
    return listed, ends[-1].astype(jnp.int32)


def _multiply_blocks(terms: Terms, buckets: DeviceArray, cells: Cells, n_parts: int) -> DeviceArray:
    def add_block(first: DeviceArray, sums: DeviceArray) -> DeviceArray:
        block = lax.dynamic_slice_in_dim(buckets, first, FEATURE_BLOCK)
        block_sums = _multiply(terms, block, cells.n_buckets, n_parts)
        return lax.dynamic_update_slice_in_dim(sums, block_sums, first, axis=1)

    shape = n_parts, len(buckets), terms.n_groups, len(terms.planes), cells.n_buckets
    sums = jnp.zeros(shape, jnp.int32)
    sums = for_tiles(add_block, sums, cells.n_features, room=len(buckets), tile=FEATURE_BLOCK)
    sums = sums.reshape(*shape[:-1], -1, LANES)
    segments = sums.at[:, cells.owners, :, :, cells.first_buckets // LANES]
    by_segment = segments.get(mode="fill", fill_value=0)  # [segment, part, group, plane, lane]
    return by_segment.transpose(1, 2, 4, 0, 3).reshape(n_parts, -1, len(terms.planes))


def _multiply(terms: Terms, buckets: DeviceArray, n_buckets: int, n_parts: int) -> DeviceArray:
    """Return ``[part, feature, group, plane, bucket]``, as products of int8 matrices.

    One has the one-hot buckets, and the other the bytes of each group's terms.
    """
    n_planes, room = terms.planes.shape
    n_groups = terms.n_groups
    span_rows = min(room, SHARD_ROWS)
    chunk = min(_CHUNK_ROWS, room)
    n_bytes = 1 if terms.planes.dtype == jnp.int8 else 2
    n_columns = n_planes * n_bytes + n_bytes - 1
    bucket_ids = jnp.arange(n_buckets, dtype=jnp.int32)[:, None]
    group_ids = jnp.arange(n_groups, dtype=jnp.int32)[:, None]

    def add_chunk(first: DeviceArray, sums: DeviceArray) -> DeviceArray:
        planes, groups, _ = terms.of_rows(first, chunk)
        chunk_buckets = _some_rows(buckets, first, chunk).astype(jnp.int32)
        one_hot = (chunk_buckets[:, None] == bucket_ids).astype(jnp.int8)
        columns = jnp.where(groups == group_ids, _to_bytes(planes)[:, None], 0)
        columns = columns.reshape(n_columns * n_groups, chunk)
        return sums + jnp.einsum("fbr,cr->fcb", one_hot, columns, preferred_element_type=jnp.int32)

    def add_span(first: DeviceArray, wide: DeviceArray) -> DeviceArray:
        sums = for_tiles(
            lambda row, sums: add_chunk(first + row, sums),
            jnp.zeros((len(buckets), n_columns * n_groups, n_buckets), jnp.int32),
            n_items=span_rows,
            room=span_rows,
            tile=chunk,
        )
        sums = sums.reshape(len(buckets), n_columns, n_groups, n_buckets)
        return wide + widen((sums if n_bytes == 1 else _from_bytes(sums))[None], n_parts)

    wide = jnp.zeros((n_parts, len(buckets), n_planes, n_groups, n_buckets), jnp.int32)
    return for_tiles(add_span, wide, n_items=room, room=room, tile=span_rows).swapaxes(2, 3)


def _to_bytes(planes: DeviceArray) -> DeviceArray:
    """High bytes, low bytes less 128 to fit an int8, and ones to count the 128s that are owed."""
    if planes.dtype == jnp.int8:
        return planes
    limbs = planes >> 8, (planes & 255) - 128, jnp.ones_like(planes[:1])
    return jnp.concatenate(limbs).astype(jnp.int8)


def _from_bytes(sums: DeviceArray) -> DeviceArray:
    high, low = jnp.split(sums[:, :-1], 2, axis=1)
    return 256 * high + low + 128 * sums[:, -1:]
