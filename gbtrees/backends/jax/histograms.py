"""Exact sums over all devices' rows, by node and bucket, with no type wider than int32.

Terms have 16 bits, so a *span* of 65,536 rows sums within an int32. The spans' sums are cut into
halves that are added up apart. Such a *wide* sum has those two parts on its first axis (or one, if
all rows together fit a span), and only the host joins them.

Histograms are made by scatter-add, or on a TPU's matrix unit, and both give the same integers. They
also count and sum the rows of each leaf, with the leaf's id in the place of a bucket.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gbtrees.backends.jax.shapes import FEATURE_BLOCK
from gbtrees.backends.jax.state import AXIS, DeviceArray, DeviceState
from gbtrees.ops.arrays import Array
from gbtrees.ops.grow.gradients import COARSE_BITS, SHARD_ROWS

_HALF_BITS = 16
_CHUNK_ROWS = 4096  # its one-hot matrix is made in the chip's own memory


def count_spans(room: int) -> int:
    return -(-room // SHARD_ROWS)


def count_parts(state: DeviceState, room: int) -> int:
    return 1 if room * len(state.devices) <= SHARD_ROWS else 2


def widen(spans: DeviceArray, n_parts: int) -> DeviceArray:
    """Return the wide sum over the first axis."""
    parts = [spans] if n_parts == 1 else [spans & (1 << _HALF_BITS) - 1, spans >> _HALF_BITS]
    return jnp.stack([part.sum(axis=0, dtype=jnp.int32) for part in parts])


def join_parts(wide: Array) -> Array:
    """On the host: a wide sum as int64."""
    whole = wide[0].astype(np.int64)
    return whole if len(wide) == 1 else whole + (wide[1].astype(np.int64) << _HALF_BITS)


def cut(values: DeviceArray) -> DeviceArray:
    """Integers in ``[-2**30, 2**30)`` as two int16 limbs, on a new first axis."""
    return jnp.stack([values & (1 << COARSE_BITS) - 1, values >> COARSE_BITS]).astype(jnp.int16)


def join_limbs(sums: Array) -> Array:
    """On the host: from the sums of the limbs that `cut` gave, the sums of the integers."""
    return sums[0] + (sums[1] << COARSE_BITS)


def total(state: DeviceState, values: DeviceArray) -> DeviceArray:
    """Return the wide sums over rows of the limbs of ``values[plane, row]``, for `join_total`."""
    n_planes, room = values.shape
    limbs = cut(values).reshape(2, n_planes, count_spans(room), -1)
    spans = jnp.moveaxis(limbs.sum(axis=-1, dtype=jnp.int32), -1, 0)
    return lax.psum(widen(spans, count_parts(state, room)), AXIS)


def join_total(wide: DeviceArray) -> list[int]:
    return [int(plane) for plane in join_limbs(join_parts(jax.device_get(wide)))]


class Terms(NamedTuple):
    """What is summed."""

    planes: DeviceArray  # int8 or int16 [plane, row]
    groups: DeviceArray  # int32 [row]; -1 leaves a row out
    n_groups: int
    n_buckets: int


def histograms(
    state: DeviceState, terms: Terms, buckets: DeviceArray, n_features: DeviceArray | int
) -> DeviceArray:
    """Wide sums ``[part, feature, group, plane, bucket]``. Padding features take no time."""
    block = min(FEATURE_BLOCK, len(buckets)) if state.has_matrix_unit else 1
    add_up = _multiply if state.has_matrix_unit else _scatter
    n_parts = count_parts(state, buckets.shape[1])

    def add_block(i: DeviceArray, sums: DeviceArray) -> DeviceArray:
        block_sums = add_up(terms, lax.dynamic_slice_in_dim(buckets, i * block, block), n_parts)
        return lax.dynamic_update_slice_in_dim(sums, block_sums, i * block, axis=1)

    shape = n_parts, len(buckets), terms.n_groups, len(terms.planes), terms.n_buckets
    n_blocks = (n_features + block - 1) // block
    return lax.psum(lax.fori_loop(0, n_blocks, add_block, jnp.zeros(shape, jnp.int32)), AXIS)


def sums_by_node(
    state: DeviceState, planes: DeviceArray, nodes: DeviceArray, n_nodes: int
) -> DeviceArray:
    """Wide sums ``[part, plane, node]``. A row whose node is -1 is left out."""
    terms = Terms(planes, jnp.minimum(nodes, 0), 1, n_nodes)
    return histograms(state, terms, nodes[None], 1)[:, 0, 0]


def _scatter(terms: Terms, buckets: DeviceArray, n_parts: int) -> DeviceArray:
    """One feature. Each span has cells of its own, which also spreads a GPU's atomic additions."""
    planes, groups, n_groups, n_buckets = terms
    n_spans = count_spans(len(groups))
    n_cells = n_spans * n_groups * n_buckets
    spans = jnp.arange(len(groups), dtype=jnp.int32) // SHARD_ROWS
    cells = (spans * n_groups + groups) * n_buckets + buckets[0].astype(jnp.int32)
    sums = jnp.zeros((n_cells, len(planes)), jnp.int32)
    sums = sums.at[jnp.where(groups < 0, n_cells, cells)].add(
        planes.T.astype(jnp.int32), mode="drop"
    )
    return widen(sums.reshape(n_spans, 1, n_groups, n_buckets, -1), n_parts).swapaxes(-1, -2)


def _multiply(terms: Terms, buckets: DeviceArray, n_parts: int) -> DeviceArray:
    """Return a block of features, as int8 products of one-hot buckets and each group's bytes."""
    planes, groups, n_groups, n_buckets = terms
    n_spans = count_spans(len(groups))
    chunk = min(_CHUNK_ROWS, len(groups))
    n_chunks = len(groups) // (n_spans * chunk)
    n_bytes = 1 if planes.dtype == jnp.int8 else 2
    n_columns = len(planes) * n_bytes + n_bytes - 1
    bucket_ids, group_ids = (jnp.arange(n, dtype=jnp.int32)[:, None] for n in (n_buckets, n_groups))

    def add_chunk(i: DeviceArray, sums: DeviceArray) -> DeviceArray:
        chunk_buckets, chunk_groups, chunk_planes = (
            lax.dynamic_slice_in_dim(array, i * chunk, chunk, axis=-1)
            for array in (buckets, groups, planes)
        )
        one_hot = (chunk_buckets[:, None].astype(jnp.int32) == bucket_ids).astype(jnp.int8)
        columns = jnp.where(chunk_groups == group_ids, _to_bytes(chunk_planes)[:, None], 0)
        columns = columns.reshape(n_columns * n_groups, chunk)
        return sums + jnp.einsum("fbr,cr->fcb", one_hot, columns, preferred_element_type=jnp.int32)

    def add_span(span: DeviceArray, wide: DeviceArray) -> DeviceArray:
        sums = jnp.zeros((len(buckets), n_columns * n_groups, n_buckets), jnp.int32)
        sums = lax.fori_loop(0, n_chunks, lambda i, s: add_chunk(span * n_chunks + i, s), sums)
        sums = sums.reshape(len(buckets), n_columns, n_groups, n_buckets)
        return wide + widen((sums if n_bytes == 1 else _from_bytes(sums))[None], n_parts)

    wide = jnp.zeros((n_parts, len(buckets), len(planes), n_groups, n_buckets), jnp.int32)
    return lax.fori_loop(0, n_spans, add_span, wide).swapaxes(2, 3)


def _to_bytes(planes: DeviceArray) -> DeviceArray:
    """High bytes, low bytes less 128 to fit an int8, and ones to count the 128s that are owed."""
    if planes.dtype == jnp.int8:
        return planes
    limbs = planes >> 8, (planes & 255) - 128, jnp.ones_like(planes[:1])
    return jnp.concatenate(limbs).astype(jnp.int8)


def _from_bytes(sums: DeviceArray) -> DeviceArray:
    high, low = jnp.split(sums[:, :-1], 2, axis=1)
    return 256 * high + low + 128 * sums[:, -1:]
