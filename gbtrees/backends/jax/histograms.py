"""Sums of planes of integers by node and bucket: by scatter-add, or on a TPU's matrix unit.

Both ways give the same integers. They also count and sum the rows of each leaf, with the leaf's id
in the place of a bucket.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from gbtrees.backends.jax.shapes import FEATURE_BLOCK
from gbtrees.backends.jax.state import AXIS, DeviceArray, DeviceState
from gbtrees.backends.jax.sums import count_parts, count_spans, widen
from gbtrees.ops.grow.gradients import SHARD_ROWS

_CHUNK_ROWS = 4096  # its one-hot matrix is made in the chip's own memory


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
    block, add_up = (
        (min(FEATURE_BLOCK, len(buckets)), _multiply) if state.has_matrix_unit else (1, _scatter)
    )
    n_parts = count_parts(state, buckets.shape[1])

    def add_block(i: DeviceArray, sums: DeviceArray) -> DeviceArray:
        found = add_up(terms, lax.dynamic_slice_in_dim(buckets, i * block, block), n_parts)
        return lax.dynamic_update_slice_in_dim(sums, found, i * block, axis=1)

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
    n_spans, chunk = count_spans(len(groups)), min(_CHUNK_ROWS, len(groups))
    n_chunks = len(groups) // (n_spans * chunk)
    n_bytes = 1 if planes.dtype == jnp.int8 else 2
    n_columns = len(planes) * n_bytes + n_bytes - 1
    bucket_ids, group_ids = (jnp.arange(n, dtype=jnp.int32)[:, None] for n in (n_buckets, n_groups))

    def add_chunk(i: DeviceArray, sums: DeviceArray) -> DeviceArray:
        own_buckets, own_groups, own_planes = (
            lax.dynamic_slice_in_dim(array, i * chunk, chunk, axis=-1)
            for array in (buckets, groups, planes)
        )
        one_hot = (own_buckets[:, None].astype(jnp.int32) == bucket_ids).astype(jnp.int8)
        columns = jnp.where(own_groups == group_ids, _to_bytes(own_planes)[:, None], 0)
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
