"""`training_predict` on the devices, each of which has a copy of the trees that are yet to walk.

It has the semantics of `gbtrees.ops.trees.walk`, for trees that were not post-pruned.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gbtrees.backends.jax.shapes import RowLayout, node_class, padded, size_class
from gbtrees.backends.jax.state import (
    BY_ROW,
    SHARED,
    SPLIT,
    DeviceArray,
    DeviceState,
    program,
    static,
)
from gbtrees.ops.trees.ensemble import FEATURE, SET, Trees

NOWHERE = -1  # the node of a row that takes no part
TREES_AT_ONCE = 16  # that `find_leaves` walks side by side
_PAST_ALL_TREES = np.iinfo(np.int32).max  # the cached tree of padding, which so never walks
_MAX_SELECTED = 2048


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Replica:
    """Consecutive trees of an ensemble. All arrays are padded."""

    tree_ids: DeviceArray  # int32 [2]: the first tree's id, and the id after the last
    starts: DeviceArray  # int32 [tree]
    weights: DeviceArray  # float32 [tree]
    nodes: DeviceArray  # int32 [field, node]
    values: DeviceArray  # float32 [logit, node]
    tree_room: int = static()  # no tree has more nodes, and as many can be read from any root


def replica_of(trees: Trees, first: int = 0) -> Replica:
    """Return the trees from `first` on, still in the host's memory."""
    starts = trees.starts[first:] - trees.starts[first]
    new_nodes = slice(trees.starts[first], None)
    tree_room = node_class(np.diff(starts).max(initial=0))
    n_trees = len(starts) - 1
    n_slots = size_class(n_trees, 1, factor=16)
    n_nodes = size_class(starts[:-1].max(initial=0) + tree_room, tree_room, factor=4)
    return Replica(
        tree_ids=np.array([first, first + n_trees], np.int32),
        starts=padded(starts[:-1].astype(np.int32), n_slots),
        weights=padded(trees.weights[first:], n_slots),
        nodes=padded(trees.nodes[new_nodes].T, n_nodes, fill=-1),
        values=padded(trees.values[new_nodes].T, n_nodes),
        tree_room=tree_room,
    )


class Cache(NamedTuple):
    """Where each row stopped in its walk, and its logits so far."""

    tree_ids: DeviceArray  # int32 [row]
    node_ids: DeviceArray  # int32 [row]
    logits: DeviceArray  # float32 [logit, row]


CACHE = Cache(SPLIT, SPLIT, BY_ROW)


def new_cache(layout: RowLayout, logits: DeviceArray, n_trees: int = 0) -> Cache:
    """Return the cache of rows whose placed `logits` hold the first `n_trees` trees."""
    return Cache(
        layout.place(np.full(layout.n_rows, n_trees, np.int32), fill=_PAST_ALL_TREES),
        layout.place(np.full(layout.n_rows, -1, np.int32)),
        logits,
    )


def _select(options: DeviceArray, ids: DeviceArray) -> DeviceArray:
    """Return ``options[..., ids[row], row]`` by comparing with every id: a TPU gathers slowly."""
    # At full shape: a mask that several fields shared would be written out to memory.
    shape = *options.shape[:-1], len(ids)
    is_chosen = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 2) == ids
    dtype = jnp.int32 if options.dtype == jnp.uint8 else options.dtype
    return jnp.where(is_chosen, options, 0).sum(axis=-2, dtype=dtype)


def look_up(state: DeviceState, table: DeviceArray, ids: DeviceArray) -> DeviceArray:
    """Return ``table[:, ids]``, and anything where an id is out of range."""
    if state.has_matrix_unit and table.shape[1] <= _MAX_SELECTED:
        return _select(table[:, :, None], ids)
    return jnp.take(table, ids, axis=1, mode="clip")


def _buckets_at(state: DeviceState, buckets: DeviceArray, features: DeviceArray) -> DeviceArray:
    if state.has_matrix_unit:
        return _select(buckets, features)
    return jnp.take_along_axis(buckets, features[None], axis=0, mode="clip")[0].astype(jnp.int32)


def step_down(
    state: DeviceState, tree: DeviceArray, buckets: DeviceArray, nodes: DeviceArray
) -> DeviceArray:
    """Return the next node on each row's path. A row at a leaf, or `NOWHERE`, stays."""
    fields = look_up(state, tree, nodes)
    feature, low, high, left, right = fields[:SET]
    bucket = _buckets_at(state, buckets, feature)
    is_left = (low <= bucket) & (bucket <= high)
    if len(tree) > SET:
        is_left &= _select(fields[SET:], bucket >> 5) >> (bucket & 31) & 1 == 0
    child = jnp.where(is_left, left, right)
    return jnp.where((feature < 0) | (nodes == NOWHERE), nodes, child)


def to_leaves(
    state: DeviceState, tree: DeviceArray, buckets: DeviceArray, nodes: DeviceArray
) -> DeviceArray:
    """Return the leaf beneath each row's node."""

    def any_at_split(nodes: DeviceArray) -> DeviceArray:
        return ((look_up(state, tree[FEATURE, None], nodes)[0] >= 0) & (nodes != NOWHERE)).any()

    return lax.while_loop(any_at_split, lambda nodes: step_down(state, tree, buckets, nodes), nodes)


def add_values(
    state: DeviceState,
    logits: DeviceArray,
    values: DeviceArray,
    leaves: DeviceArray,
    weight: DeviceArray,
    counted: DeviceArray | int = 0,
) -> DeviceArray:
    """Add to each row its leaf's weighted value, less one that it has `counted` already."""
    # The `where` also keeps a compiler from fusing the product with the sum. It would do so in
    # some programs only, and a resumed fit would then differ from an unbroken one.
    steps = weight * (look_up(state, values, leaves) - counted)
    return logits + jnp.where(leaves != NOWHERE, steps, 0)


@program(BY_ROW, SHARED, gives=BY_ROW)
def find_leaves(state: DeviceState, buckets: DeviceArray, roots: DeviceArray) -> DeviceArray:
    """Return ``[tree, row]``: the leaves that the rows reach from some `roots` of the replica.

    Each leaf is counted from its own root.
    """

    def walk(root: DeviceArray) -> DeviceArray:
        tree = lax.dynamic_slice_in_dim(state.model.nodes, root, state.model.tree_room, axis=1)
        return to_leaves(state, tree, buckets, jnp.zeros(buckets.shape[1], jnp.int32))

    return lax.map(walk, roots, batch_size=TREES_AT_ONCE)


def add_tree(state: DeviceState, buckets: DeviceArray, i: DeviceArray, cache: Cache) -> Cache:
    """Walk the replica's tree `i`, on from the cached node where a row has one in it."""
    model = state.model
    tree_id = state.model.tree_ids[0] + i
    tree, values = (
        lax.dynamic_slice_in_dim(table, model.starts[i], model.tree_room, axis=1)
        for table in (model.nodes, model.values)
    )
    walks = cache.tree_ids <= tree_id
    resumes = (cache.tree_ids == tree_id) & (cache.node_ids >= 0)
    counted = jnp.where(resumes, look_up(state, values, cache.node_ids), 0)
    origins = jnp.where(resumes, cache.node_ids, jnp.where(walks, 0, NOWHERE))
    leaves = to_leaves(state, tree, buckets, origins)
    return Cache(
        jnp.maximum(cache.tree_ids, tree_id),
        jnp.where(walks, leaves, cache.node_ids),
        add_values(state, cache.logits, values, leaves, model.weights[i], counted),
    )


@program(BY_ROW, CACHE, gives=CACHE)
def training_predict(state: DeviceState, buckets: DeviceArray, cache: Cache) -> Cache:
    """Add the partial logits of the state's replica, in tree order, and move the cache on."""
    first, stop = state.model.tree_ids
    cache = lax.fori_loop(0, stop - first, lambda i, c: add_tree(state, buckets, i, c), cache)
    return cache._replace(node_ids=jnp.where(stop == 0, 0, cache.node_ids))
