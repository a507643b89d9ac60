"""A model's leaf table as an embedding table, trained by the rule of `gbtrees.backends.leaf_table`.

A mini-batch is a few rows, so every device sees all of it and steps the leaves of its own shard.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gbtrees.backends.jax.config import TableConfig
from gbtrees.backends.jax.shapes import padded, size_class
from gbtrees.backends.jax.state import SHARED, SPLIT, DeviceArray, DeviceState, Slots, program
from gbtrees.backends.jax.tables import (
    DeviceRule,
    ShardedTable,
    descend,
    read_parameters,
    update_rows,
)
from gbtrees.backends.jax.walk import replica_of
from gbtrees.backends.leaf_table import MINI_BATCH_ROWS, LeafStep
from gbtrees.ops.arrays import Array
from gbtrees.ops.trees.ensemble import Trees

_FEWEST_TREES = 128
_MAX_PAIRS = 1 << 22  # of rows, compared at once


def load_leaves(state: DeviceState, values: Array, accumulators: Array) -> ShardedTable:
    config = TableConfig("leaves", *values.shape)
    n_shards = len(state.devices)
    table = ShardedTable(state, config)
    for shard in range(n_shards):
        rows = config.shard_rows(n_shards, shard)
        table.load(values[rows], accumulators[rows], n_shards, shard)
    return table


def load_model(state: DeviceState, trees: Trees, accumulators: Array) -> DeviceState:
    """Return `state` with a replica of `trees`, its values gathered from the sharded table."""
    table = load_leaves(state, trees.values, accumulators)
    replica = replica_of(trees)
    values = table.gather(np.arange(len(trees.values)), replica.nodes.shape[1])
    return replace(state, model=state.share(replace(replica, values=values)))


@program(SHARED, SHARED, gives=SHARED)
def add_leaves(state: DeviceState, places: DeviceArray, weights: DeviceArray) -> DeviceArray:
    """Return ``[row, logit]``, from the places ``[2, tree, row]`` of the rows' leaves."""
    # The devices pool the leaves, not their sums, whose rounding would depend on the shards.
    values = read_parameters(state, places.reshape(2, -1)).reshape(*places.shape[1:], -1)
    return (weights[:, None, None] * values).sum(axis=0)


def _sum_by_leaf(places: DeviceArray, terms: DeviceArray) -> DeviceArray:
    """Return ``[tree, row, term]``: the sum over the rows that share the row's leaf."""

    def sum_tree(leaves: DeviceArray) -> DeviceArray:
        # A product, as a GPU's scatter-add would round differently from run to run.
        shares_leaf = (leaves[:, :, None] == leaves[:, None]).all(axis=0).astype(jnp.float32)
        return jnp.dot(shares_leaf, terms, precision=lax.Precision.HIGHEST)

    n_at_once = min(max(_MAX_PAIRS // len(terms) ** 2, 1), places.shape[1])
    return lax.map(sum_tree, places.swapaxes(0, 1), batch_size=n_at_once)


@program(SHARED, SHARED, SHARED, SHARED, gives=SPLIT)
def step_leaves(
    state: DeviceState,
    places: DeviceArray,
    weights: DeviceArray,
    derivatives: DeviceArray,
    step: DeviceArray,
) -> Slots:
    """`derivatives` is ``[(gradient, Hessian), logit, row]``, and `step` holds a `LeafStep`."""
    gradients, hessians = derivatives
    share, rate, bound, l1, l2 = step
    sums = _sum_by_leaf(places, jnp.concatenate([gradients, gradients**2, hessians]).T)
    gradients, squares, hessians = jnp.split(sums, 3, axis=-1)
    least = jnp.maximum(rate * hessians, rate / bound * abs(gradients))
    rule = DeviceRule(share * rate / weights[:, None, None], l1, l2)

    def update(old: Slots) -> Slots:
        accumulators = old.accumulators + squares
        slowed = old._replace(accumulators=jnp.maximum(accumulators, least * least))
        return descend(slowed, rule, gradients)._replace(accumulators=accumulators)

    return update_rows(state.optimizer, places[1], places[0] == state.id, update)


class DeviceLeafTable:
    """The LeafTable protocol on the sharded table."""

    def __init__(self, state: DeviceState, trees: Trees, accumulators: Array) -> None:
        self._table = load_leaves(state, trees.values, accumulators)
        self._state = self._table.whole("train")
        self._roots = trees.starts[:-1, None]
        room = size_class(len(trees.weights), _FEWEST_TREES)
        self._weights = state.share(padded(trees.weights, room, fill=1))

    def partial_logits(self, leaves: Array) -> Array:
        sums = add_leaves(self._state, self._places(leaves), self._weights)
        return jax.device_get(sums)[: leaves.shape[1]].astype(np.float64)

    def descend(self, leaves: Array, gradients: Array, hessians: Array, step: LeafStep) -> None:
        places = self._places(leaves)
        derivatives = padded(np.stack([gradients.T, hessians.T]), places.shape[-1])
        settings = np.array(step, np.float32)
        slots = step_leaves(self._state, places, self._weights, derivatives, settings)
        self._state = replace(self._state, optimizer=slots)

    def retrieve(self) -> tuple[Array, Array]:
        assert self._state.optimizer is not None
        self._table.keep(self._state.optimizer)
        return self._table.retrieve(num_shards=1, shard_id=0)

    def _places(self, leaves: Array) -> Array:
        n_trees, n_rows = leaves.shape
        places = np.full((2, len(self._weights), size_class(n_rows, MINI_BATCH_ROWS)), -1, np.int32)
        places[:, :n_trees, :n_rows] = self._table.places[:, self._roots + leaves]
        return places
