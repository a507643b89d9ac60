"""The leaf table, sharded by whole trees over the parameter servers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gbtrees.backends.dask.server import even_runs
from gbtrees.backends.dask.wire import RemoteSlices
from gbtrees.backends.leaf_table import LeafStep, LocalLeafTable
from gbtrees.ops.arrays import Array
from gbtrees.ops.trees.ensemble import Trees, some_trees

Descent = tuple[Array, Array, Array, LeafStep]  # the arguments of `descend`


class ServedLeafTable:
    """Each server applies the Adagrad steps to its own trees' leaves.

    A step travels with the next question, so that a mini-batch takes one round trip.
    """

    def __init__(self, hosts: RemoteSlices[Any], trees: Trees, accumulators: Array) -> None:
        runs = even_runs(trees.starts, len(hosts))
        hosts = hosts.only(runs)
        self._runs = hosts.each(slice(run.start, run.stop) for run in runs)
        shards = self._runs.map(_shard, trees, accumulators)
        self._shards = hosts.map(lambda _, shard: LocalLeafTable(*shard), shards)
        self._waiting: list[Descent] = []

    def partial_logits(self, leaves: Array) -> Array:
        sums = self._ask(LocalLeafTable.partial_logits, self._runs.map(leaves.__getitem__))
        return np.sum(sums, axis=0)

    def descend(self, leaves: Array, gradients: Array, hessians: Array, step: LeafStep) -> None:
        self._waiting.append((leaves, gradients, hessians, step))

    def retrieve(self) -> tuple[Array, Array]:
        values, accumulators = zip(*self._ask(LocalLeafTable.retrieve), strict=True)
        return np.concatenate(values), np.concatenate(accumulators)

    def _ask(self, method: Callable[..., Any], *args: Any) -> list[Any]:
        """Call a method of every shard, once it has taken the steps that wait."""
        waiting = self._waiting
        self._waiting = []
        descents = self._runs.map(lambda run: [(leaves[run], *rest) for leaves, *rest in waiting])
        return self._shards.ask(_call_after, descents, method, *args)


def _shard(run: slice, trees: Trees, accumulators: Array) -> tuple[Trees, Array]:
    nodes = slice(trees.starts[run.start], trees.starts[run.stop])
    return some_trees(trees, run.start, run.stop), accumulators[nodes]


def _call_after(
    shard: LocalLeafTable, descents: list[Descent], method: Callable[..., Any], *args: Any
) -> Any:
    for descent in descents:
        shard.descend(*descent)
    return method(shard, *args)
