"""Derivatives, and their integers, by the rules and the hashes of `gbtrees.ops.grow.gradients`."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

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
from gbtrees.backends.jax.sums import total
from gbtrees.backends.jax.walk import NOWHERE
from gbtrees.backends.protocol import Pools, Quantization
from gbtrees.ops.grow.gradients import COARSE_BITS, DROPPED_BITS, FINE_BITS, LOSS_UNIT

NARROW_BITS = 7  # with mixed precision, in the place of `COARSE_BITS`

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
    rounding = quantization.rounding_key >= 0, max(quantization.rounding_key, 0)
    sampling = quantization.sampling_key, max(int(quantization.subsample * 2.0**32) - 1, 0)
    return DeviceQuantization(
        scales_of(quantization),
        np.array([*rounding, *sampling, share], np.uint32),
        quantization.pools,
    )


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
        logits, factors = pools.logits[i], pools.factors[i][:, None]
        return Derivatives(
            sums.gradients + factors * derivatives.gradients[logits],
            sums.hessians + abs(factors) * derivatives.hessians[logits],
        )

    zeros = jnp.zeros((pools.logits.shape[1], derivatives.gradients.shape[1]), jnp.float32)
    return lax.fori_loop(0, len(pools.logits), add, Derivatives(zeros, zeros))


def _round(fine: Derivatives, bits: DeviceArray, n_bits: int, least_hessian: int) -> Derivatives:
    """Return the top `n_bits`, rounded up with the chance that the dropped bits give."""
    n_dropped, most = FINE_BITS - n_bits, (1 << n_bits) - 1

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
    device_quantization: DeviceQuantization,
    *,
    counts_rows: bool,
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """Return the planes that histograms sum, each row's first node, and the totals of `start_tree`.

    The planes are each logit's Hessian and gradient in turn, then ones if `counts_rows`.
    """
    is_random, rounding_key, sampling_key, most_sampled, share = device_quantization.words
    fine = to_fine(
        derivatives
        if device_quantization.pools is None
        else _pool(derivatives, device_quantization.pools),
        device_quantization.scales,
    )
    (n_logits, room), is_row = fine.gradients.shape, weights > 0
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
