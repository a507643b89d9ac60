"""A worker's slice of the rows, which grows its share of a tree one step at a time."""

import numpy as np

from gbtrees.backends.rows import Measure, RowData
from gbtrees.backends.threads import ThreadRows
from gbtrees.losses.base import Loss
from gbtrees.ops import crew
from gbtrees.ops.buckets import Array, Buckets, SparseBuckets
from gbtrees.ops.compiler import kernel
from gbtrees.ops.ensemble import LEFT, RIGHT, TreeEnsemble, append_tree
from gbtrees.ops.fused import Workspace, build_part, plan_parts
from gbtrees.ops.growth import Growth
from gbtrees.ops.histogram import Scratch, Words
from gbtrees.ops.machine import aligned_zeros
from gbtrees.ops.shards import Shards, partition
from gbtrees.ops.threads import parallel_map

NewTree = tuple[Array, Array, float]  # nodes, values and weight


@kernel
def _partition(
    buckets: Buckets, shards: Shards, tree: Array, splits: Array, spare_rows: Array, thread: int
) -> None:
    for shard in range(thread, len(shards.ranges), len(spare_rows)):
        for i in range(len(splits)):
            partition(buckets, shards, shard, tree, splits[i], spare_rows[thread])


@kernel
def _post_builds(growth: Growth, shards: Shards, space: Workspace) -> None:
    n_items = plan_parts(growth, shards, space) * (len(growth.block_starts) - 1)
    crew.post(space.board, np.int64(1), n_items)


@kernel
def _build(
    growth: Growth,
    table: Array | SparseBuckets,
    words: Words,
    shards: Shards,
    scratch: Scratch,
    space: Workspace,
    thread: int,
) -> None:
    while True:
        job, item = crew.claim(space.board, thread)
        if job == crew.NO_JOB:
            return
        block, part = divmod(item, space.n_parts[0])
        build_part(growth, table, words, shards, scratch, space, thread, part, block)


def hollow(growth: Growth) -> Growth:
    """`growth` to be sent: its histograms keep their number and type, but have no cells."""
    return growth._replace(histograms=growth.histograms[:, :0].copy())


def with_histograms(growth: Growth) -> Growth:
    """A `hollow` growth with room for the cells of its `cell_starts`."""
    size = 2 * int(growth.rule[0]["n_words"]) * int(growth.cell_starts[-1])
    slots = growth.histograms
    return growth._replace(histograms=aligned_zeros((len(slots), size), slots.dtype))


class WorkerRows(ThreadRows):
    """The rows from `first_row` on. `growth` is `hollow`, and only lends its shapes."""

    def __init__(
        self, data: RowData, loss: Loss, n_threads: int, growth: Growth | None, first_row: int
    ) -> None:
        super().__init__(data, loss, n_threads, growth, first_row)
        self._ensemble = TreeEnsemble(data.logits.shape[1])
        if growth is not None:
            self._growth = with_histograms(growth)

    def add_trees(self, trees: list[NewTree]) -> Measure:
        for tree in trees:
            append_tree(self._ensemble, *tree)
        return self.advance(self._ensemble)

    def step(self, tree: Array, splits: Array, nodes: Array) -> Array:
        """As `SteppedRows.step`, but the histograms stay here until they are asked for."""
        growth, shards, space = self._growth, self._order, self._space
        threads, new = range(len(space.spare_rows)), np.zeros(1, np.int32)
        if len(splits):
            new = tree[splits, LEFT : RIGHT + 1].ravel()
            to_split = self._buckets, shards, tree, splits, space.spare_rows
            parallel_map(lambda thread: _partition(*to_split, thread), threads, len(threads))
        counts = growth.notes["count"][new] = np.diff(shards.ranges[:, new]).sum(axis=(0, 2))
        growth.state["n_builds"] = len(nodes)
        if len(nodes):
            growth.builds["node"][: len(nodes)] = nodes
            growth.notes["slot"][nodes] = np.arange(len(nodes))
            _post_builds(growth, shards, space)
            to_build = growth, self._table, self._words, shards, self._scratch, space
            parallel_map(lambda thread: _build(*to_build, thread), threads, len(threads))
        return counts

    def histograms(self, cells: slice) -> Array:
        """The given cells of the histograms of the last step's nodes."""
        return self._growth.histograms[: self._growth.state[0]["n_builds"], cells]

    def step_with_histograms(self, tree: Array, splits: Array, nodes: Array) -> tuple[Array, Array]:
        return self.step(tree, splits, nodes), self.histograms(slice(None))
