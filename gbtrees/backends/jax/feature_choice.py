"""The features that a node may split on: its random sample, and its interaction constraints.

Both follow `gbtrees.ops.grow.growth`. A tree's features are sampled in *runs* of 32.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from gbtrees.backends.jax.gradients import random_bits
from gbtrees.backends.jax.shapes import padded
from gbtrees.backends.jax.state import DeviceArray, DeviceState
from gbtrees.ops.arrays import Array

_RUN = 32


class NodeSample(NamedTuple):
    """How many of a tree's features each node searches."""

    n_features: DeviceArray  # of the tree
    # int32 [run + 1]: the sample's share of the features before each run, as a quotient and a
    # remainder of `n_features`. The product that they come from may need more than 32 bits.
    quotients: DeviceArray
    remainders: DeviceArray


def plan_sample(n_sampled: int, n_features: int, feature_room: int) -> NodeSample | None:
    if n_sampled >= n_features:
        return None
    ends = np.minimum(np.arange(0, feature_room + 1, _RUN), n_features)
    quotients, remainders = np.divmod(ends * n_sampled, n_features)
    return NodeSample(np.int32(n_features), quotients.astype(np.int32), remainders.astype(np.int32))


def group_words(groups: Array, feature_room: int) -> Array | None:
    """Return `TreeSettings.groups` as int32 ``[feature, word]``, or None without constraints."""
    if not groups.shape[1]:
        return None
    return padded(np.ascontiguousarray(groups).view(np.int32).T, feature_room).T


def are_sampled(
    state: DeviceState, sample: NodeSample | None, ranks: DeviceArray, keys: DeviceArray
) -> DeviceArray:
    """Return bool ``[node, feature]``. `ranks` numbers the tree's features; the others have -1."""
    if sample is None:
        return jnp.broadcast_to(ranks >= 0, (len(keys), len(ranks)))
    keys = keys[:, None]
    n_features = sample.n_features
    shifts = (random_bits(keys, 2) % n_features.astype(jnp.uint32)).astype(jnp.int32)
    wanted = jnp.diff(sample.quotients + (sample.remainders + shifts) // n_features, axis=1)
    firsts = np.arange(0, len(ranks), _RUN, dtype=np.int32)
    steps = np.arange(_RUN, dtype=np.int32)[:, None, None]
    n_left = jnp.clip(n_features - firsts, 0, _RUN) - steps
    bits = random_bits(keys, 3 * (firsts + steps) + 3)
    # The top word of `bits * n_left`, from the halves of the bits.
    high = (bits >> 16).astype(jnp.int32)
    low = (bits & 0xFFFF).astype(jnp.int32)
    draws = jnp.where(n_left > 0, high * n_left + (low * n_left >> 16) >> 16, _RUN)

    def take(wanted: DeviceArray, draws: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        is_taken = draws < wanted
        return wanted - is_taken, is_taken

    _, is_taken = lax.scan(take, wanted, draws, unroll=state.unrolls)
    by_rank = is_taken.transpose(1, 2, 0).reshape(len(keys), -1)
    return jnp.take(by_rank, ranks, axis=1, mode="clip") & (ranks >= 0)


def may_interact(groups: DeviceArray, open_groups: DeviceArray) -> DeviceArray:
    """Return bool ``[node, feature]``, from the groups that hold each node's whole path."""
    return (open_groups[:, None] & groups != 0).any(axis=-1)
