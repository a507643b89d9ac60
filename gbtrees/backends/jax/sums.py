"""Exact sums over all devices' rows, with no type wider than int32.

Terms have 16 bits, so a *span* of 65,536 rows sums within an int32. The spans' sums are cut into
halves that are added up apart. Such a *wide* sum has those two parts on its first axis (or one, if
all rows together fit a span), and only the host joins them.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gbtrees.backends.jax.state import AXIS, DeviceArray, DeviceState
from gbtrees.ops.arrays import Array
from gbtrees.ops.grow.gradients import COARSE_BITS, SHARD_ROWS

_HALF_BITS = 16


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
