"""The programs that grow a tree. Each row's node in it is `reached`; rows are never moved."""

import jax.numpy as jnp

from gbtrees.backends.jax.gradients import Derivatives, to_fine
from gbtrees.backends.jax.histograms import Terms, histograms, sums_by_node
from gbtrees.backends.jax.state import BY_ROW, SHARED, SPLIT, DeviceArray, DeviceState, program
from gbtrees.backends.jax.sums import cut
from gbtrees.backends.jax.walk import NOWHERE, look_up, step_down
from gbtrees.ops.grow.gradients import DROPPED_BITS

NO_NODE = -2  # pads a list of nodes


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
    high, low = abs(fine) >> DROPPED_BITS, abs(fine) & (1 << DROPPED_BITS) - 1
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
