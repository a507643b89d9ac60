"""The programs that grow a tree. Each row's node in it is `reached`; rows are never moved.

Derivatives become integers by the rules and the hashes of `gbtrees.ops.grow.gradients`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from gbtrees.backends.jax.histograms import Terms, cut, histograms, sums_by_node, total
from gbtrees.backends.jax.losses import DeviceLoss
from gbtrees.backends.jax.shapes import row_numbers
from gbtrees.backends.jax.state import (
    AXIS,
    BY_ROW,
    SHARED,
    SPLIT,
    DeviceArray,
    DeviceState,
    program,
)
from gbtrees.backends.jax.walk import NOWHERE, look_up, step_down
from gbtrees.backends.protocol import Pools, Quantization
from gbtrees.ops.grow.gradients import COARSE_BITS, DROPPED_BITS, FINE_BITS, LOSS_UNIT

NARROW_BITS = 7  # with mixed precision, in the place of `COARSE_BITS`
NO_NODE = -2  # pads a list of nodes

_LARGEST_LOSS = np.nextafter(np.float32(2**FINE_BITS), np.float32(0))


class Derivatives(NamedTuple):
    """Weighted, float32 ``[logit, row]``. Padding has zeros."""

    gradients: DeviceArray
    hessians: DeviceArray


class DeviceQuantization(NamedTuple):
    """A `Quantization` in 32-bit numbers."""

    scales: DeviceArray  # float32 [2]: for gradients and Hessians
    words: DeviceArray  # uint32 [5], as `to_device_quantization` lists them
    pools: Pools | None


def scales_of(quantization: Quantization) -> DeviceArray:
    return np.array([quantization.gradient_scale, quantization.hessian_scale], np.float32)


def to_device_quantization(quantization: Quantization, share: int) -> DeviceQuantization:
    """`share` is the number of rows that each device was dealt."""
    _, _, rounding_key, subsample, sampling_key, pools = quantization
    most_sampled = max(int(subsample * 2.0**32) - 1, 0)
    words = [rounding_key >= 0, max(rounding_key, 0), sampling_key, most_sampled, share]
    return DeviceQuantization(scales_of(quantization), np.array(words, np.uint32), pools)


def random_bits(key: DeviceArray, position: DeviceArray) -> DeviceArray:
    """Return what `gbtrees.ops.randomness.random_bits` does."""
    bits = position * np.uint32(0x9E3779B1) ^ key
    bits = (bits ^ bits >> 16) * np.uint32(0x21F0AAAD)
    bits = (bits ^ bits >> 15) * np.uint32(0x735A2D97)
    return bits ^ bits >> 15


def to_fine(derivatives: Derivatives, scales: DeviceArray) -> Derivatives:
    return Derivatives(*((derivatives[i] * scales[i]).astype(jnp.int32) for i in range(2)))


@program(BY_ROW, BY_ROW, SPLIT, gives=(BY_ROW, SHARED, SHARED))
def differentiate(
    state: DeviceState,
    logits: DeviceArray,
    targets: DeviceArray,
    weights: DeviceArray,
    *,
    loss: DeviceLoss,
) -> tuple[Derivatives, DeviceArray, DeviceArray]:
    """Return the derivatives, their largest magnitudes, and the totals of the losses' two parts.

    Those are the whole part, and the remainder in `LOSS_UNIT`. Padding has weight 0.
    """
    *derivatives, losses = (
        jnp.where(weights > 0, values * weights, 0) for values in loss(logits, targets)
    )
    # Compared as bits, since not every device's maximum keeps a NaN.
    bits = [lax.bitcast_convert_type(abs(values), jnp.int32).max() for values in derivatives]
    largest = lax.bitcast_convert_type(lax.pmax(jnp.stack(bits), AXIS), jnp.float32)
    losses = jnp.clip(losses, -_LARGEST_LOSS, _LARGEST_LOSS)
    whole = jnp.trunc(losses)
    parts = jnp.stack([whole, (losses - whole) / LOSS_UNIT]).astype(jnp.int32)
    return Derivatives(*derivatives), largest, total(state, parts)


def _pool(derivatives: Derivatives, pools: Pools) -> Derivatives:
    def add(i: DeviceArray, sums: Derivatives) -> Derivatives:
        logits = pools.logits[i]
        factors = pools.factors[i][:, None]
        return Derivatives(
            sums.gradients + factors * derivatives.gradients[logits],
            sums.hessians + abs(factors) * derivatives.hessians[logits],
        )

    zeros = jnp.zeros((pools.logits.shape[1], derivatives.gradients.shape[1]), jnp.float32)
    return lax.fori_loop(0, len(pools.logits), add, Derivatives(zeros, zeros))


def _round(fine: Derivatives, bits: DeviceArray, n_bits: int, least_hessian: int) -> Derivatives:
    """Return the top `n_bits`, rounded up with the chance that the dropped bits give."""
    n_dropped = FINE_BITS - n_bits
    most = (1 << n_bits) - 1

    def rounded(values: DeviceArray, bits: DeviceArray, least: int) -> DeviceArray:
        dither = (bits & (1 << DROPPED_BITS) - 1).astype(jnp.int32) << n_dropped - DROPPED_BITS
        return jnp.clip(values + dither >> n_dropped, least, most)

    return Derivatives(
        rounded(fine.gradients, bits, -most), rounded(fine.hessians, bits >> 16, least_hessian)
    )


@program(BY_ROW, SPLIT, SHARED, gives=(BY_ROW, SPLIT, SHARED))
def quantize(
    state: DeviceState,
    derivatives: Derivatives,
    weights: DeviceArray,
    quantization: DeviceQuantization,
    *,
    counts_rows: bool,
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """Return the planes that histograms sum, each row's first node, and the totals of `start_tree`.

    The planes are each logit's Hessian and gradient in turn, then ones if `counts_rows`.
    """
    is_random, rounding_key, sampling_key, most_sampled, share = quantization.words
    if quantization.pools is not None:
        derivatives = _pool(derivatives, quantization.pools)
    fine = to_fine(derivatives, quantization.scales)
    n_logits, room = fine.gradients.shape
    is_row = weights > 0
    rows = row_numbers(state, share.astype(jnp.int32), room)
    positions = rows * n_logits + jnp.arange(n_logits, dtype=jnp.uint32)[:, None]
    bits = jnp.where(is_random, random_bits(rounding_key, positions), np.uint32(0x40004000))
    kept = _round(fine, bits, COARSE_BITS, least_hessian=1)
    totals = total(state, jnp.concatenate([kept.gradients**2, kept.hessians]) * is_row)
    if state.mixed_precision:
        kept = _round(fine, bits, NARROW_BITS, least_hessian=0)
    planes = jnp.stack([kept.hessians, kept.gradients], axis=1).reshape(-1, room)
    planes = jnp.concatenate([planes, jnp.ones((int(counts_rows), room), jnp.int32)])
    is_sampled = is_row & (random_bits(sampling_key, rows) <= most_sampled)
    nodes = jnp.where(is_sampled, np.int32(0), np.int32(NOWHERE))
    return planes.astype(jnp.int8 if state.mixed_precision else jnp.int16), nodes, totals


@program(BY_ROW, SPLIT, SHARED, gives=(SPLIT, SHARED))
def partition(
    state: DeviceState, buckets: DeviceArray, reached: DeviceArray, tree: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    """Move the rows of newly split nodes down, and count each node's rows: ``[part, node]``."""
    reached = step_down(state, tree, buckets, reached)
    ones = jnp.ones((1, len(reached)), jnp.int8)
    return reached, sums_by_node(state, ones, reached, tree.shape[1])[:, 0]


@program(BY_ROW, BY_ROW, SPLIT, SHARED, SHARED, gives=SHARED)
def node_histograms(
    state: DeviceState,
    buckets: DeviceArray,
    planes: DeviceArray,
    reached: DeviceArray,
    nodes: DeviceArray,
    n_features: DeviceArray,
    *,
    n_buckets: int,
) -> DeviceArray:
    """Wide sums ``[part, feature, node, plane, bucket]`` for the listed `nodes`."""
    places = jnp.arange(len(nodes), dtype=jnp.int32)[:, None]
    groups = jnp.where(reached == nodes[:, None], places, -1).max(axis=0)
    return histograms(state, Terms(planes, groups, len(nodes), n_buckets), buckets, n_features)


def _squares(fine: DeviceArray) -> DeviceArray:
    """Return ``fine**2 >> 2 * DROPPED_BITS``, whose first step would need 60 bits."""
    high = abs(fine) >> DROPPED_BITS
    low = abs(fine) & (1 << DROPPED_BITS) - 1
    return high * high + (2 * high * low + (low * low >> DROPPED_BITS) >> DROPPED_BITS)


@program(BY_ROW, SPLIT, SPLIT, SHARED, SHARED, SHARED, gives=(SPLIT, SHARED))
def sum_leaves(
    state: DeviceState,
    derivatives: Derivatives,
    reached: DeviceArray,
    cached_ids: tuple[DeviceArray, DeviceArray],
    scales: DeviceArray,
    parents: DeviceArray,
    tree_id: DeviceArray,
) -> tuple[tuple[DeviceArray, DeviceArray], DeviceArray]:
    """As `gbtrees.ops.grow.leaf_values.sum_leaves`: the new cached ids, and each leaf's fine sums.

    Those are wide, ``[part, limb, (gradient, Hessian, square), logit, node]``.
    """
    fine = to_fine(derivatives, scales)
    limbs = cut(jnp.stack([*fine, _squares(fine.gradients)]))
    sums = sums_by_node(state, limbs.reshape(-1, len(reached)), reached, len(parents))
    is_sampled = reached != NOWHERE
    tree_ids = jnp.where(is_sampled, tree_id, cached_ids[0])
    node_ids = jnp.where(is_sampled, look_up(state, parents[None], reached)[0], cached_ids[1])
    return (tree_ids, node_ids), sums.reshape(len(sums), *limbs.shape[:-1], -1)
