"""A device's copy of the trees that its rows have yet to walk."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from gbtrees.backends.jax.shapes import node_class, padded, size_class
from gbtrees.backends.jax.state import DeviceArray, static
from gbtrees.ops.arrays import Array
from gbtrees.ops.trees.ensemble import Pruning, Trees


class Renumbering(NamedTuple):
    """Post-pruning tables, as in `gbtrees.ops.trees.ensemble.Pruning`."""

    starts: DeviceArray  # int32 [tree + 1]
    new_ids: DeviceArray  # int32 [old node]
    changes: DeviceArray  # float32 [logit, old node]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Replica:
    """Consecutive trees of an ensemble. All arrays are padded."""

    tree_ids: DeviceArray  # int32 [2]: the first tree's id, and the id after the last
    starts: DeviceArray  # int32 [tree]
    weights: DeviceArray  # float32 [tree]
    nodes: DeviceArray  # int32 [field, node]
    values: DeviceArray  # float32 [logit, node]
    pruning: Renumbering | None
    tree_room: int = static()  # no tree has more nodes, and as many can be read from any root


def replica_of(trees: Trees, first: int = 0, pruning: Pruning | None = None) -> Replica:
    """Return the trees from `first` on, still in the host's memory."""
    starts, own = trees.starts[first:] - trees.starts[first], slice(trees.starts[first], None)
    tree_room, n_trees = node_class(np.diff(starts).max(initial=0)), len(starts) - 1
    n_slots = size_class(n_trees, 1, factor=16)
    n_nodes = size_class(starts[:-1].max(initial=0) + tree_room, tree_room, factor=4)
    return Replica(
        tree_ids=np.array([first, first + n_trees], np.int32),
        starts=padded(starts[:-1].astype(np.int32), n_slots),
        weights=padded(trees.weights[first:], n_slots),
        nodes=node_table(trees.nodes[own], n_nodes),
        values=padded(trees.values[own].T, n_nodes),
        pruning=_renumbering(pruning, first, n_slots),
        tree_room=tree_room,
    )


def node_table(nodes: Array, room: int) -> Array:
    """Return ``[field, room]``, padded with leaves."""
    return padded(nodes.T, room, fill=-1)


def _renumbering(pruning: Pruning | None, first: int, n_slots: int) -> Renumbering | None:
    if pruning is None or not len(pruning.new_ids):
        return None
    starts, room = pruning.starts[first:].astype(np.int32), node_class(len(pruning.new_ids))
    tables = padded(pruning.new_ids, room), padded(pruning.changes.T, room)
    return Renumbering(padded(starts, n_slots + 1), *tables)
