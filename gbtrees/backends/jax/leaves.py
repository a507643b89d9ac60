"""How a model's leaf table reaches the devices: as an embedding table, shard by shard."""

from dataclasses import replace

import numpy as np

from gbtrees.backends.jax.config import TableConfig
from gbtrees.backends.jax.replica import replica_of
from gbtrees.backends.jax.state import DeviceState
from gbtrees.backends.jax.tables import ShardedTable
from gbtrees.ops.arrays import Array
from gbtrees.ops.trees.ensemble import Trees


def load_leaves(state: DeviceState, values: Array, accumulators: Array) -> ShardedTable:
    config, n_shards = TableConfig("leaves", *values.shape), len(state.devices)
    table = ShardedTable(state, config)
    for shard in range(n_shards):
        rows = config.shard_rows(n_shards, shard)
        table.load(values[rows], accumulators[rows], n_shards, shard)
    return table


def load_model(state: DeviceState, trees: Trees, accumulators: Array) -> DeviceState:
    """Return `state` with a replica of `trees`, whose values the devices gather from the sharded
    table.
    """
    table, replica = load_leaves(state, trees.values, accumulators), replica_of(trees)
    values = table.gather(np.arange(len(trees.values)), replica.nodes.shape[1])
    return replace(state, model=state.share(replace(replica, values=values)))
