"""A worker's slice of the rows, which grows its share of a tree one step at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gbtrees.backends.protocol import LossSummary, Quantization, RowData, TreeSettings
from gbtrees.backends.threads import ThreadRows
from gbtrees.ops.arrays import Array, Array1, Array2, Array3, aligned_zeros
from gbtrees.ops.buckets import Buckets, SparseBuckets
from gbtrees.ops.grow.growth import Growth
from gbtrees.ops.grow.histogram import Scratch, Words
from gbtrees.ops.grow.shards import Shards, partition
from gbtrees.ops.grow.steps import SharedWork, build_part, item_of, plan_parts
from gbtrees.ops.runtime import job_board
from gbtrees.ops.runtime.kernels import kernel
from gbtrees.ops.runtime.threads import parallel_map
from gbtrees.ops.trees.ensemble import TreeEnsemble, Trees, append_tree, some_trees
from gbtrees.tasks.losses.base import Loss


class TreeStep(NamedTuple):
    """The arguments of `gbtrees.backends.workspace.SteppedRows.step`."""

    tree: Array
    splits: Array
    nodes: Array


@kernel
def _partition(
    buckets: Buckets,
    shards: Shards,
    tree: Array2[np.int32],
    splits: Array1[np.int32],
    spare_rows: Array2[np.uint16],
    thread: int,
) -> None:
    for shard in range(thread, len(shards.ranges), len(spare_rows)):
        for i in range(len(splits)):
            partition(buckets, shards, shard, tree, splits[i], spare_rows[thread])


@kernel
def _post_builds(growth: Growth, shards: Shards, space: SharedWork) -> None:
    n_items = plan_parts(growth, shards, space) * (len(growth.block_starts) - 1)
    job_board.post(space.board, np.int64(1), n_items)


@kernel
def _build(
    growth: Growth,
    table: Array3[np.uint8] | SparseBuckets,
    words: Words,
    shards: Shards,
    scratch: Scratch,
    space: SharedWork,
    thread: int,
) -> None:
    while True:
        job, item = job_board.claim(space.board, thread)
        if job == job_board.NO_JOB:
            return
        part, block = item_of(growth, shards, space, item)
        build_part(growth, table, words, shards, scratch, space, thread, part, block)


def without_cells(growth: Growth) -> Growth:
    """Return `growth` to be sent: its histograms keep their number and type, but have no cells."""
    return growth._replace(histograms=growth.histograms[:, :0].copy())


def with_histograms(growth: Growth) -> Growth:
    """Return a growth that came `without_cells`, with room for the cells of its `cell_starts`."""
    size = 2 * int(growth.rule[0]["n_words"]) * int(growth.cell_starts[-1])
    slots = growth.histograms
    return growth._replace(histograms=aligned_zeros((len(slots), size), slots.dtype))


class WorkerRows(ThreadRows):
    """The rows from `first_row` on. `growth` is `without_cells`, and only lends its shapes."""

    def __init__(
        self,
        data: RowData,
        loss: Loss,
        n_threads: int,
        growth: Growth | None,
        settings: TreeSettings | None,
        first_row: int,
    ) -> None:
        super().__init__(data, loss, n_threads)
        self._n_rows_before = first_row
        self._ensemble = TreeEnsemble(data.logits.shape[1])
        if growth is not None and settings is not None:
            self._prepare(with_histograms(growth), n_threads, settings)

    def add_trees(self, trees: Trees) -> LossSummary:
        """Append the coordinator's latest trees, and `advance`."""
        for i, weight in enumerate(trees.weights.tolist()):
            tree = some_trees(trees, i, i + 1)
            append_tree(self._ensemble, tree.nodes, tree.values, weight)
        return self.advance(self._ensemble)

    def start_at_root(
        self, quantization: Quantization, drawn: Array | None
    ) -> tuple[int, int, Array, Array]:
        """Do `use_features` if some were `drawn`, `start_tree`, and then the first `step`."""
        if drawn is not None:
            self.use_features(drawn)
        root = TreeStep(self._growth.nodes[:1], np.empty(0, np.int32), np.zeros(1, np.int64))
        return *self.start_tree(quantization), *self.step([root])

    def step(self, steps: list[TreeStep]) -> tuple[Array, Array]:
        """Return every node's count of rows after `steps`, and the last one's histograms."""
        growth = self._growth
        tree, _, nodes = steps[-1]
        counts = self._partition(steps, len(tree))
        growth.node_statistics["count"][: len(tree)] = counts
        growth.node_statistics["slot"][nodes] = np.arange(len(nodes))
        growth.state["n_builds"] = len(nodes)
        growth.builds["node"][: len(nodes)] = nodes
        _post_builds(growth, self._order, self._space)
        self._on_threads(
            _build, growth, self._table, self._words, self._order, self._scratch, self._space
        )
        return counts, growth.histograms[: len(nodes)]

    def finish_tree(
        self, steps: list[TreeStep], nodes: Array, quantization: Quantization, tree_id: int
    ) -> tuple[Array, Array]:
        """Return every node's count of rows after `steps`, and `leaf_sums`."""
        return self._partition(steps, len(nodes)), self.leaf_sums(nodes, quantization, tree_id)

    def _partition(self, steps: list[TreeStep], n_nodes: int) -> Array:
        for tree, splits, _ in steps:
            self._on_threads(
                _partition, self._buckets, self._order, tree, splits, self._space.spare_rows
            )
        starts, stops = self._order.ranges[:, :n_nodes].sum(axis=0).T
        return stops - starts

    def _on_threads(self, function: Callable[..., None], *args: Any) -> None:
        n_threads = len(self._space.spare_rows)
        parallel_map(partial(function, *args), range(n_threads), n_threads)
