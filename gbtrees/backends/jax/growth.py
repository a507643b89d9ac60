"""The state of a tree while it grows on the devices, and the steps that every policy takes.

Every device has all of the state, and takes the same decisions from the same sums. Rows are never
moved: `reached` has each row's node.

The children of the k-th split are nodes ``2k + 1`` and ``2k + 2``, which are *pair* ``k + 1``. The
root is the right half of pair 0. Histograms are kept in *slots*. A left child takes over its
parent's, and a right child gets the one of its pair's number.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gbtrees.backends.jax.cells import accumulate
from gbtrees.backends.jax.feature_choice import NodeSample, are_sampled, may_interact
from gbtrees.backends.jax.gains import Bounds, Rule
from gbtrees.backends.jax.gradients import random_bits
from gbtrees.backends.jax.histograms import Terms, histograms
from gbtrees.backends.jax.search import (
    Nodes,
    SearchSpace,
    Sides,
    Split,
    best_split,
    blank_split,
    direction_of,
    sides_of,
)
from gbtrees.backends.jax.shapes import Arrays, choose, for_tiles, rows_at
from gbtrees.backends.jax.state import DeviceArray, DeviceState, static
from gbtrees.backends.jax.walk import NOWHERE, look_up, step_down
from gbtrees.backends.jax.wide import carry, count_parts
from gbtrees.ops.buckets import LANES

_CPU_TILE = 4  # nodes: their histograms stay in the cache, and a narrow level wastes little


@dataclass(frozen=True)
class Room:
    """The sizes of a growing tree's arrays."""

    n_nodes: int  # of the finished tree
    n_grown_nodes: int  # a leafwise tree splits some nodes that it then does not keep
    most_new_nodes: int  # that one step has to search
    n_builds: int  # histograms that one pass over the rows fills
    n_slots: int
    subtracts: bool  # else there is no memory to keep parents, and the slots serve one pass only

    @property
    def pass_nodes(self) -> int:
        """The nodes whose histograms come of one pass."""
        return self.n_builds * (2 if self.subtracts else 1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TreeLimits:
    """What stays the same for all the trees of some rows."""

    max_depth: DeviceArray
    max_nodes: DeviceArray
    space: SearchSpace
    sample: NodeSample | None
    groups: DeviceArray | None  # int32 [feature, word]: a bit for each of its interaction groups
    room: Room = static()


class Paths(NamedTuple):
    """What each node has from its ancestors."""

    parents: DeviceArray  # int32 [node]
    depths: DeviceArray
    slots: DeviceArray
    keys: DeviceArray  # uint32 [node]: a hash of the path
    bounds: Bounds | None
    open_groups: DeviceArray | None  # int32 [node, word]: those that hold the whole path


class Growth(NamedTuple):
    """A tree so far."""

    n_nodes: DeviceArray
    first_new: DeviceArray  # the nodes from here on are the last step's children
    lefts: DeviceArray  # int32 [node]; -1 at a leaf
    paths: Paths
    splits: Split  # [node]: its split, or at a leaf the best one that it could make
    sides: Sides  # [node]
    histograms: DeviceArray  # running sums [slot, part, plane, lane, segment]
    reached: DeviceArray  # int32 [row]; `NOWHERE` if it is out of the sample

    @property
    def ids(self) -> DeviceArray:
        return jnp.arange(len(self.lefts), dtype=jnp.int32)

    @property
    def is_leaf(self) -> DeviceArray:
        return (self.lefts < 0) & (self.ids < self.n_nodes)

    @property
    def is_smaller(self) -> DeviceArray:
        """Whether each node is the one of its pair whose histogram is summed from rows."""
        is_left = self.ids % 2 == 1
        return (is_left == self.sides.is_left_smaller[self.paths.parents]) | (self.ids == 0)

    def table(self) -> DeviceArray:
        """Return the nodes of an ensemble, ``[field, node]``."""
        splits = self.splits
        is_split = self.lefts >= 0
        fields = jnp.stack([splits.feature, splits.low, splits.high, self.lefts, self.lefts + 1])
        leaf = np.array([-1, 0, 0, -1, -1] + [0] * splits.words.shape[1], np.int32)
        return jnp.where(is_split, jnp.concatenate([fields, splits.words.T]), leaf[:, None])


Visit = Callable[[Growth, DeviceArray, DeviceArray], Growth]  # of some nodes and their histograms


@dataclass(frozen=True)
class Grower:
    """The steps that grow one tree."""

    state: DeviceState
    limits: TreeLimits
    rule: Rule
    buckets: DeviceArray  # uint8 [feature, row]
    planes: DeviceArray  # [plane, row]
    ranks: DeviceArray  # int32 [feature]: its place among those drawn for this tree, or -1

    def start(self, key: DeviceArray, is_sampled: DeviceArray) -> Growth:
        """Return a tree that is only a root, and has not been searched."""
        limits = self.limits
        n_nodes = limits.room.n_grown_nodes
        bounds = None
        if limits.space.directions is not None:
            bounds = Bounds(-self.rule.step_bound, self.rule.step_bound)
        open_groups = None
        if limits.groups is not None:
            open_groups = np.full(limits.groups.shape[1], -1, np.int32)

        def for_each_node(fields: Arrays) -> Arrays:
            return jax.tree.map(lambda one: jnp.broadcast_to(one, (n_nodes, *one.shape)), fields)

        zero = np.int32(0)
        n_parts = count_parts(self.state, len(is_sampled))
        shape = n_parts, len(self.planes), LANES, len(limits.space.cells.owners)
        return Growth(
            n_nodes=np.int32(1),
            first_new=zero,
            lefts=for_each_node(np.int32(-1)),
            paths=for_each_node(Paths(zero, zero, zero, key, bounds, open_groups)),
            splits=for_each_node(blank_split(limits.space)),
            sides=for_each_node(Sides(np.False_, np.False_, np.float32(0))),
            histograms=jnp.zeros((limits.room.n_slots, *shape), jnp.int32),
            reached=jnp.where(is_sampled, np.int32(0), np.int32(NOWHERE)),
        )

    def search_each_node(self, growth: Growth) -> Growth:
        """Sum the new nodes' histograms, and find the best split of each."""

        def search_node(
            histogram: DeviceArray, bounds: Bounds | None, key: DeviceArray, is_allowed: DeviceArray
        ) -> tuple[Split, Sides]:
            nodes = Nodes(histogram[None], _as_one_node(bounds), n_nodes=1, tile=1)
            split = best_split(nodes, self.limits.space, self.rule, key, is_allowed)
            return split, sides_of(split, histogram, bounds, self.limits.space, self.rule)

        def search_tile(growth: Growth, nodes: DeviceArray, running: DeviceArray) -> Growth:
            paths = rows_at(growth.paths, nodes)
            is_allowed = are_sampled(self.state, self.limits.sample, self.ranks, paths.keys)
            is_allowed &= (paths.depths < self.limits.max_depth)[:, None]
            if self.limits.groups is not None:
                is_allowed &= may_interact(self.limits.groups, paths.open_groups)
            found = jax.vmap(search_node)(running, paths.bounds, paths.keys, is_allowed)
            splits, sides = jax.tree.map(
                lambda old, new: old.at[nodes].set(new, mode="drop"),
                (growth.splits, growth.sides),
                found,
            )
            return growth._replace(splits=splits, sides=sides)

        return self._sum_new_nodes(growth, search_tile)

    def search_whole_level(self, growth: Growth) -> Growth:
        """Sum the new nodes' histograms, and give every leaf the one split that suits them best."""
        growth = self._sum_new_nodes(growth)
        paths = growth.paths
        is_leaf = growth.is_leaf
        n_slots = self.limits.room.n_slots
        # The leaves have the first slots, one each.
        in_slots = jnp.zeros(n_slots, jnp.int32)
        in_slots = in_slots.at[jnp.where(is_leaf, paths.slots, n_slots)].set(
            growth.ids, mode="drop"
        )
        level = Nodes(
            histograms=growth.histograms,
            bounds=rows_at(paths.bounds, in_slots),
            n_nodes=(growth.n_nodes + 1) // 2,
            tile=self._tile(n_slots),
        )
        key = paths.keys[is_leaf.argmax()]
        is_allowed = are_sampled(self.state, self.limits.sample, self.ranks, key[None])[0]
        if self.limits.groups is not None:
            is_open = may_interact(self.limits.groups, rows_at(paths.open_groups, in_slots))
            is_allowed &= (is_open | (np.arange(n_slots) >= level.n_nodes)[:, None]).all(axis=0)
        split = best_split(level, self.limits.space, self.rule, key, is_allowed)
        sides_in_slot = partial(sides_of, split, space=self.limits.space, rule=self.rule)
        sides = jax.vmap(sides_in_slot)(level.histograms, level.bounds)
        return growth._replace(
            splits=choose(is_leaf, _as_one_node(split), growth.splits),
            sides=choose(is_leaf, rows_at(sides, paths.slots), growth.sides),
        )

    def split(self, growth: Growth, order: DeviceArray, n_splits: DeviceArray) -> Growth:
        """Split the first `n_splits` of the nodes in `order`, and move their rows down."""
        ids = growth.ids
        first_new = growth.n_nodes
        n_nodes = first_new + 2 * n_splits
        parents = jnp.take(order, (ids - first_new) // 2, mode="clip")
        is_new = (first_new <= ids) & (ids < n_nodes)
        is_new_left = is_new & (ids % 2 == 1)
        growth = growth._replace(
            n_nodes=n_nodes,
            first_new=first_new,
            lefts=growth.lefts.at[jnp.where(is_new_left, parents, len(ids))].set(ids, mode="drop"),
            paths=choose(is_new, self._child_paths(growth, parents), growth.paths),
        )
        reached = step_down(self.state, growth.table(), self.buckets, growth.reached)
        return growth._replace(reached=reached)

    def _child_paths(self, growth: Growth, parents: DeviceArray) -> Paths:
        """Return the path that each node would have as a child of its node in `parents`."""
        is_right = growth.ids % 2 == 0
        above = rows_at(growth.paths, parents)
        splits = rows_at(growth.splits, parents)
        bounds = None
        if above.bounds is not None:
            rise = direction_of(splits, self.limits.space) * jnp.where(is_right, 1, -1)
            middles = growth.sides.middle[parents]
            bounds = Bounds(
                lower=jnp.where(rise > 0, middles, above.bounds.lower),
                upper=jnp.where(rise < 0, middles, above.bounds.upper),
            )
        open_groups = None
        if self.limits.groups is not None:
            open_groups = above.open_groups & self.limits.groups[splits.feature]
        return Paths(
            parents=parents,
            depths=above.depths + 1,
            slots=jnp.where(is_right, growth.ids // 2, above.slots),
            keys=random_bits(above.keys, is_right),
            bounds=bounds,
            open_groups=open_groups,
        )

    def _sum_new_nodes(self, growth: Growth, visit: Visit | None = None) -> Growth:
        """Put the new nodes' histograms in slots, and `visit` them a few nodes at a time."""
        room = self.limits.room
        first_left = growth.first_new - 1 | 1
        n_new = growth.n_nodes - first_left
        tile = self._tile(room.pass_nodes)

        def make_pass(offset: DeviceArray, growth: Growth) -> Growth:
            first = first_left + offset
            built = self._build(growth, first)

            def nodes_at(place: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
                """Return a tile's nodes and their slots, out of range where there is no node."""
                places = place + np.arange(tile, dtype=np.int32)
                is_node = (first + places >= 0) & (first + places < growth.n_nodes)
                slots = rows_at(growth.paths.slots, first + places) if room.subtracts else places
                nodes = jnp.where(is_node, first + places, room.n_grown_nodes)
                return nodes, jnp.where(is_node, slots, room.n_slots)

            def fill_tile(place: DeviceArray, kept: DeviceArray) -> DeviceArray:
                nodes, slots = nodes_at(place)
                running = self._accumulate(built, place, tile)
                if not room.subtracts:
                    return kept.at[slots].set(running, mode="drop")
                lefts, rights = slots[::2], slots[1::2]
                is_right_smaller = rows_at(growth.is_smaller, nodes[1::2])
                larger = jax.vmap(carry)(rows_at(kept, lefts) - running)
                kept = kept.at[jnp.where(is_right_smaller, lefts, rights)].set(larger, mode="drop")
                return kept.at[jnp.where(is_right_smaller, rights, lefts)].set(running, mode="drop")

            def visit_tile(place: DeviceArray, growth: Growth) -> Growth:
                assert visit is not None
                nodes, slots = nodes_at(place)
                return visit(growth, nodes, rows_at(kept, slots))

            # In one loop, a compiler would repeat the filling in each step of the visit.
            n_nodes = jnp.minimum(n_new - offset, room.pass_nodes)
            over_tiles = partial(for_tiles, n_items=n_nodes, room=room.pass_nodes, tile=tile)
            kept = over_tiles(fill_tile, growth.histograms)
            growth = growth._replace(histograms=kept)
            return growth if visit is None else over_tiles(visit_tile, growth)

        return for_tiles(make_pass, growth, n_new, room=room.most_new_nodes, tile=room.pass_nodes)

    def _build(self, growth: Growth, first: DeviceArray) -> DeviceArray:
        """Pass over the rows, for the nodes from `first` on, or for the smaller of each pair."""
        room = self.limits.room
        places = growth.ids - first
        builds = jnp.where(growth.is_smaller, places // 2, -1) if room.subtracts else places
        builds = jnp.where((places >= 0) & (places < room.pass_nodes), builds, -1)
        groups = look_up(self.state, builds[None], growth.reached)[0]
        groups = jnp.where(growth.reached == NOWHERE, -1, groups)
        terms = Terms(self.planes, groups, room.n_builds)
        return histograms(self.state, terms, self.buckets, self.limits.space.cells)

    def _accumulate(self, built: DeviceArray, place: DeviceArray, n_nodes: int) -> DeviceArray:
        """Return the running sums that a pass has for `n_nodes` of its nodes, from `place` on."""
        step = 2 if self.limits.room.subtracts else 1
        sums = lax.dynamic_slice_in_dim(built, place // step, n_nodes // step, axis=1)
        running = accumulate(self.state, jnp.moveaxis(sums, -1, 2), self.limits.space.cells)
        return running.swapaxes(0, 1)

    def _tile(self, n_nodes: int) -> int:
        """Return how many of `n_nodes` are worked on at once."""
        return min(_CPU_TILE, n_nodes) if self.state.platform == "cpu" else n_nodes


def _as_one_node(fields: Arrays) -> Arrays:
    return jax.tree.map(lambda field: field[None], fields)
