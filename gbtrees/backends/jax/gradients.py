"""From each row's logits to the integers that histograms sum.

It follows the rules and the hashes of `gbtrees.ops.grow.gradients`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from gbtrees.backends.jax.losses import DeviceLoss
from gbtrees.backends.jax.state import AXIS, DeviceArray, DeviceState
from gbtrees.backends.jax.wide import limbs_to_float, to_float, total
from gbtrees.backends.protocol import Pools
from gbtrees.ops.grow.gradients import COARSE_BITS, DROPPED_BITS, FINE_BITS, LOSS_UNIT

NARROW_BITS = 7  # with mixed precision, in the place of `COARSE_BITS`
TO_NEAREST = np.uint32(0x40004000)  # in the place of random bits

_LARGEST_LOSS = np.nextafter(np.float32(2**FINE_BITS), np.float32(0))
_LEAST_EXPONENT = -90


class Derivatives(NamedTuple):
    """Weighted, ``[logit, row]``. Padding has zeros."""

    gradients: DeviceArray
    hessians: DeviceArray


class Summary(NamedTuple):
    """A `gbtrees.backends.protocol.LossSummary` in 32-bit numbers."""

    loss: DeviceArray  # the `total` of the losses' whole parts, and of the rest in `LOSS_UNIT`
    largest: DeviceArray  # float32 [2]: of the gradients and of the Hessians


class Sums(NamedTuple):
    """Coarse sums over some rows, as float32."""

    gradients: list[DeviceArray]  # for each logit
    hessians: list[DeviceArray]
    counts: DeviceArray  # of the rows, or else the first Hessian, which is 0 only without a row


@dataclass(frozen=True)
class Planes:
    """What a histogram sums: each logit's Hessian and gradient in turn, and perhaps ones."""

    n_logits: int
    is_narrow: bool
    counts_rows: bool
    # A narrow Hessian can be 0, yet the split search takes a sum of 0 to mean no rows.
    lifts_hessians: bool

    def __len__(self) -> int:
        return 2 * self.n_logits + self.counts_rows

    def read(self, wide: DeviceArray) -> Sums:
        """Return the sums in ``wide[part, plane, ...]``."""
        planes = [to_float(wide[:, plane]) for plane in range(len(self))]
        terms = planes[: 2 * self.n_logits]
        if self.is_narrow:
            terms = [term * 2.0 ** (COARSE_BITS - NARROW_BITS) for term in terms]
        hessians = terms[::2]
        if self.lifts_hessians:
            hessians = [hessian + planes[-1] for hessian in hessians]
        return Sums(terms[1::2], hessians, counts=planes[-1] if self.counts_rows else hessians[0])


class Quantized(NamedTuple):
    """A round's coarse integers."""

    planes: DeviceArray  # int8 or int16 [plane, row]
    sum_squared_gradients: DeviceArray  # float32, over all rows and logits
    sum_hessians: DeviceArray


def random_bits(key: DeviceArray, position: DeviceArray | int) -> DeviceArray:
    """Return what `gbtrees.ops.randomness.random_bits` does."""
    bits = jnp.asarray(position).astype(jnp.uint32) * np.uint32(0x9E3779B1) ^ key
    bits = (bits ^ bits >> 16) * np.uint32(0x21F0AAAD)
    bits = (bits ^ bits >> 15) * np.uint32(0x735A2D97)
    return bits ^ bits >> 15


def differentiate(
    state: DeviceState,
    loss: DeviceLoss,
    logits: DeviceArray,
    targets: DeviceArray,
    weights: DeviceArray,
) -> tuple[Derivatives, Summary]:
    """Padding has weight 0."""
    *derivatives, losses = (
        jnp.where(weights > 0, values * weights, 0) for values in loss(logits, targets)
    )
    # Compared as bits, since not every device's maximum keeps a NaN.
    bits = lax.bitcast_convert_type(abs(jnp.stack(derivatives)), jnp.int32).max(axis=(1, 2))
    largest = lax.bitcast_convert_type(lax.pmax(bits, AXIS), jnp.float32)
    losses = jnp.clip(losses, -_LARGEST_LOSS, _LARGEST_LOSS)
    whole = jnp.trunc(losses)
    parts = jnp.stack([whole, (losses - whole) / LOSS_UNIT]).astype(jnp.int32)
    return Derivatives(*derivatives), Summary(total(state, parts), largest)


def fine_scales(largest: DeviceArray) -> DeviceArray:
    """Return what `gbtrees.ops.grow.gradients.fine_scale` does, from a float32's own exponent."""
    bits = lax.bitcast_convert_type(largest, jnp.int32)
    exponents = jnp.where(bits == 0, 0, jnp.maximum((bits >> 23) - 126, _LEAST_EXPONENT))
    return lax.bitcast_convert_type(FINE_BITS - exponents + 127 << 23, jnp.float32)


def to_fine(derivatives: Derivatives, scales: DeviceArray) -> Derivatives:
    return Derivatives(*((derivatives[i] * scales[i]).astype(jnp.int32) for i in range(2)))


def pool(derivatives: Derivatives, pools: Pools) -> Derivatives:
    """Return what `gbtrees.ops.grow.gradients.pool` gives for both derivatives."""

    def add(i: DeviceArray, sums: Derivatives) -> Derivatives:
        logits = pools.logits[i]
        factors = pools.factors[i][:, None]
        return Derivatives(
            sums.gradients + factors * derivatives.gradients[logits],
            sums.hessians + abs(factors) * derivatives.hessians[logits],
        )

    zeros = jnp.zeros((pools.logits.shape[1], derivatives.gradients.shape[1]), jnp.float32)
    return lax.fori_loop(0, len(pools.logits), add, Derivatives(zeros, zeros))


def quantize(
    state: DeviceState, planes: Planes, fine: Derivatives, bits: DeviceArray, is_row: DeviceArray
) -> Quantized:
    """Round the fine integers by some random `bits` for each."""
    coarse = _round(fine, bits, COARSE_BITS, least_hessian=1)
    totals = total(state, jnp.concatenate([coarse.gradients**2, coarse.hessians]) * is_row)
    squares, hessians = limbs_to_float(totals).reshape(2, -1).sum(axis=1)
    if planes.is_narrow:
        coarse = _round(fine, bits, NARROW_BITS, least_hessian=0)
    terms = jnp.stack([coarse.hessians, coarse.gradients], axis=1).reshape(-1, len(is_row))
    if planes.counts_rows:
        terms = jnp.concatenate([terms, jnp.ones_like(terms[:1])])
    return Quantized(terms.astype(jnp.int8 if planes.is_narrow else jnp.int16), squares, hessians)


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
