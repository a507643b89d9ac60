"""Exact sums over all devices' rows, with no type wider than int32.

Terms have 16 bits, so a *span* of 65,536 rows sums within an int32. The spans' sums are cut into
halves that are added up apart. Such a *wide* sum has those two *parts* on its first axis, or one
part if all rows together fit a span. Terms of 30 bits are first cut into two *limbs*.
"""

import jax.numpy as jnp
import numpy as np

from gbtrees.backends.jax.state import DeviceArray, DeviceState
from gbtrees.ops.arrays import Array
from gbtrees.ops.grow.gradients import COARSE_BITS, SHARD_ROWS

_HALF_BITS = 16
_LOW_HALF = (1 << _HALF_BITS) - 1


def count_spans(room: int) -> int:
    return -(-room // SHARD_ROWS)


def count_parts(state: DeviceState, room: int) -> int:
    return 1 if room * len(state.devices) <= SHARD_ROWS else 2


def widen(spans: DeviceArray, n_parts: int) -> DeviceArray:
    """Return the wide sum over the first axis."""
    parts = [spans] if n_parts == 1 else [spans & _LOW_HALF, spans >> _HALF_BITS]
    return jnp.stack([part.sum(axis=0, dtype=jnp.int32) for part in parts])


def carry(wide: DeviceArray) -> DeviceArray:
    """Return the same sum with 16 bits in its low part, however the rows were cut into spans."""
    if len(wide) == 1:
        return wide
    return jnp.stack([wide[0] & _LOW_HALF, wide[1] + (wide[0] >> _HALF_BITS)])


def to_float(wide: DeviceArray) -> DeviceArray:
    """Return the nearest float32 to a sum that has been through `carry`, or to a difference."""
    low = wide[0].astype(jnp.float32)
    if len(wide) == 1:
        return low
    return wide[1].astype(jnp.float32) * 2.0**_HALF_BITS + low


def to_count(wide: DeviceArray) -> DeviceArray:
    """Return a sum that is known to fit an int32."""
    return wide[0] if len(wide) == 1 else wide[0] + (wide[1] << _HALF_BITS)


def cut(values: DeviceArray) -> DeviceArray:
    """Return integers in ``[-2**30, 2**30)`` as two int16 limbs, on a new first axis."""
    return jnp.stack([values & (1 << COARSE_BITS) - 1, values >> COARSE_BITS]).astype(jnp.int16)


def limbs_to_float(wide: DeviceArray) -> DeviceArray:
    """Return the sums of some integers, from those of their limbs: ``[part, limb, ...]``."""
    low, high = to_float(carry(wide))
    return high * 2.0**COARSE_BITS + low


def total(state: DeviceState, values: DeviceArray) -> DeviceArray:
    """Return the sums over rows of ``values[plane, row]``, as ``[part, limb, plane]``."""
    n_planes, room = values.shape
    limbs = cut(values).reshape(2, n_planes, count_spans(room), -1)
    spans = jnp.moveaxis(limbs.sum(axis=-1, dtype=jnp.int32), -1, 0)
    return state.add_shares(widen(spans, count_parts(state, room)))


def join_parts(wide: Array) -> Array:
    """On the host: return a wide sum as int64."""
    whole = wide[0].astype(np.int64)
    return whole if len(wide) == 1 else whole + (wide[1].astype(np.int64) << _HALF_BITS)


def join_total(wide: Array) -> list[int]:
    """On the host: return the exact sum of each plane of a `total`."""
    low, high = join_parts(wide)
    return (low + (high << COARSE_BITS)).tolist()
