"""Which nodes are split, and when. The trees are those of `gbtrees.ops.grow.growth`."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from gbtrees.backends.jax.gradients import random_bits
from gbtrees.backends.jax.growth import Grower, Growth
from gbtrees.backends.jax.shapes import rows_at
from gbtrees.backends.jax.state import DeviceArray
from gbtrees.backends.jax.walk import NOWHERE, look_up


def grow_depthwise(grower: Grower, root: Growth) -> Growth:
    """Split a level at a time. When leaves run out, those that gain most go first."""

    def add_level(growth: Growth) -> Growth:
        growth = grower.search_each_node(growth)
        gains = growth.splits.gain
        is_waiting = (growth.ids >= growth.first_new) & (gains > 0)
        n_waiting = is_waiting.sum(dtype=jnp.int32)
        n_free = _count_free_splits(grower, growth)
        priorities = jnp.where(n_waiting > n_free, gains, 1)
        order = _highest_first(jnp.where(is_waiting, priorities, 0))
        return grower.split(growth, order, jnp.minimum(n_waiting, n_free))

    return _grow_by_levels(grower, root, add_level)


def grow_oblivious(grower: Grower, root: Growth) -> Growth:
    """Give a whole level one split. A node that it cannot divide waits for the next."""

    def add_level(growth: Growth) -> Growth:
        growth = grower.search_whole_level(growth)
        is_leaf = growth.is_leaf
        is_divided = is_leaf & (growth.splits.gain > 0) & growth.sides.is_sound
        n_splits = jnp.minimum(is_divided.sum(dtype=jnp.int32), _count_free_splits(grower, growth))
        gains = jnp.where(is_leaf, growth.splits.gain / n_splits, growth.splits.gain)
        growth = growth._replace(splits=growth.splits._replace(gain=gains))
        growth = grower.split(growth, _highest_first(is_divided.astype(jnp.float32)), n_splits)
        waits = is_leaf & growth.is_leaf
        paths = growth.paths._replace(
            depths=growth.paths.depths + waits,
            keys=jnp.where(waits, random_bits(growth.paths.keys, 0), growth.paths.keys),
        )
        return growth._replace(paths=paths)

    return _grow_by_levels(grower, root, add_level)


def _grow_by_levels(grower: Grower, root: Growth, add_level: Callable[[Growth], Growth]) -> Growth:
    def goes_on(growth: Growth) -> DeviceArray:
        has_new_nodes = growth.first_new < growth.n_nodes
        is_shallow = growth.paths.depths[growth.n_nodes - 1] < grower.limits.max_depth
        return has_new_nodes & is_shallow & (growth.n_nodes < grower.limits.max_nodes)

    return lax.while_loop(goes_on, add_level, root)


def _count_free_splits(grower: Grower, growth: Growth) -> DeviceArray:
    return (grower.limits.max_nodes - growth.n_nodes) // 2


def _highest_first(priorities: DeviceArray) -> DeviceArray:
    """Return the nodes in order. Ties go to the older one."""
    ids = jnp.arange(len(priorities), dtype=jnp.int32)
    return lax.sort_key_val(-priorities, ids, is_stable=True)[1]


class _Kept(NamedTuple):
    """The splits that a leafwise tree is sure to have."""

    count: DeviceArray
    turns: DeviceArray  # int32 [node]: how many splits come before its own, or -1


def grow_leafwise(grower: Grower, root: Growth) -> Growth:
    """Always split the leaf that gains most.

    A pass over the rows for each split would waste the devices. So each step also splits the
    nodes that are likely to be wanted later, and those that never are get cut off at the end.
    """
    limits = grower.limits
    max_splits = limits.max_nodes // 2

    def best_leaf(growth: Growth, kept: _Kept) -> tuple[DeviceArray, DeviceArray]:
        """Return the leaf of the kept splits that gains most, and whether it is to be split."""
        is_leaf = (kept.turns < 0) & _are_kept(growth, kept)
        gains = jnp.where(is_leaf, growth.splits.gain, 0)
        return lax.argmax(gains, 0, jnp.int32), (gains.max() > 0) & (kept.count < max_splits)

    def keep_best(growth: Growth, kept: _Kept) -> tuple[_Kept, DeviceArray, DeviceArray]:
        """Keep the best splits in turn, up to the first that is yet to be made."""

        def keep(turn: tuple[_Kept, DeviceArray, DeviceArray]) -> tuple[_Kept, ...]:
            kept, node, _ = turn
            kept = _Kept(kept.count + 1, kept.turns.at[node].set(kept.count))
            return kept, *best_leaf(growth, kept)

        def is_made(turn: tuple[_Kept, DeviceArray, DeviceArray]) -> DeviceArray:
            _, node, is_wanted = turn
            return is_wanted & (growth.lefts[node] >= 0)

        return lax.while_loop(is_made, keep, (kept, *best_leaf(growth, kept)))

    def step(so_far: tuple[Growth, _Kept]) -> tuple[Growth, _Kept]:
        growth, kept = so_far
        growth = grower.search_each_node(growth)
        kept, needed, is_wanted = keep_best(growth, kept)
        n_missing = max_splits - kept.count
        gains = jnp.where(kept.turns < 0, growth.splits.gain, 0).at[needed].set(jnp.inf)
        order = _highest_first(gains)
        is_likely = (growth.ids < n_missing) & (gains[order] > 0) & (growth.lefts[order] < 0)
        # There must always be room for the missing splits, should every guess be wrong.
        n_spare = (len(gains) - growth.n_nodes) // 2 - n_missing
        n_most = jnp.clip(n_spare + 1, 1, limits.room.n_builds)
        n_splits = jnp.where(is_wanted, jnp.minimum(is_likely.sum(dtype=jnp.int32), n_most), 0)
        order = order[_highest_first(is_likely.astype(jnp.float32))]
        return grower.split(growth, order, n_splits), kept

    def goes_on(so_far: tuple[Growth, _Kept]) -> DeviceArray:
        return so_far[0].first_new < so_far[0].n_nodes

    nothing = _Kept(np.int32(0), jnp.full_like(root.lefts, -1))
    return _prune(grower, *lax.while_loop(goes_on, step, (root, nothing)))


def _are_kept(growth: Growth, kept: _Kept) -> DeviceArray:
    """Return whether each node is the root, or a child of a kept split."""
    is_child = (kept.turns[growth.paths.parents] >= 0) & (growth.ids < growth.n_nodes)
    return is_child | (growth.ids == 0)


def _prune(grower: Grower, growth: Growth, kept: _Kept) -> Growth:
    """Return the tree of the kept splits, with their children numbered in that order."""
    ids = growth.ids
    parents = growth.paths.parents
    is_kept = _are_kept(growth, kept)
    new_ids = jnp.where(ids == 0, 0, 2 * kept.turns[parents] + 2 - ids % 2)
    old_ids = jnp.zeros(grower.limits.room.n_nodes, jnp.int32)
    old_ids = old_ids.at[jnp.where(is_kept, new_ids, len(old_ids))].set(ids, mode="drop")
    # Each turn doubles the distance that a node looks up for its first kept ancestor.
    ancestors = jnp.where(is_kept, ids, parents)
    ancestors = lax.fori_loop(0, len(ids).bit_length(), lambda _, up: up[up], ancestors)
    reached = look_up(grower.state, new_ids[ancestors][None], growth.reached)[0]
    n_nodes = 2 * kept.count + 1
    turns = kept.turns[old_ids]
    paths = rows_at(growth.paths, old_ids)
    return growth._replace(
        n_nodes=n_nodes,
        lefts=jnp.where((turns >= 0) & (ids[: len(old_ids)] < n_nodes), 2 * turns + 1, -1),
        paths=paths._replace(parents=new_ids[paths.parents]),
        splits=rows_at(growth.splits, old_ids),
        sides=rows_at(growth.sides, old_ids),
        reached=jnp.where(growth.reached == NOWHERE, NOWHERE, reached),
    )


POLICIES = {"depthwise": grow_depthwise, "leafwise": grow_leafwise, "oblivious": grow_oblivious}
