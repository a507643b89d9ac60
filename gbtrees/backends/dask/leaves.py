"""The leaf table, sharded by whole trees over the parameter servers."""

from typing import Any

import numpy as np

from gbtrees.backends.dask.remote import RemoteSlices
from gbtrees.backends.dask.server import even_runs
from gbtrees.backends.leaf_table import LeafStep, LocalLeafTable
from gbtrees.data.slices import PerSlice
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
        own = self._runs.map(leaves.__getitem__)
        return np.sum(self._shards.ask(_partial_logits, self._take_waiting(), own), axis=0)

    def descend(self, leaves: Array, gradients: Array, hessians: Array, step: LeafStep) -> None:
        self._waiting.append((leaves, gradients, hessians, step))

    def retrieve(self) -> tuple[Array, Array]:
        shards = self._shards.collect(_retrieve, self._take_waiting())
        values, accumulators = map(np.concatenate, zip(*shards, strict=True))
        return values, accumulators

    def _take_waiting(self) -> PerSlice[list[Any]]:
        waiting, self._waiting = self._waiting, []
        return self._runs.map(lambda run: [(leaves[run], *rest) for leaves, *rest in waiting])


def _shard(run: slice, trees: Trees, accumulators: Array) -> tuple[Trees, Array]:
    nodes = slice(trees.starts[run.start], trees.starts[run.stop])
    return some_trees(trees, run.start, run.stop), accumulators[nodes]


def _partial_logits(shard: LocalLeafTable, descents: list[Descent], leaves: Array) -> Array:
    return _caught_up(shard, descents).partial_logits(leaves)


def _retrieve(shard: LocalLeafTable, descents: list[Descent]) -> tuple[Array, Array]:
    return _caught_up(shard, descents).retrieve()


def _caught_up(shard: LocalLeafTable, descents: list[Descent]) -> LocalLeafTable:
    for descent in descents:
        shard.descend(*descent)
    return shard
