"""The Rows protocol on a cluster, as the coordinator sees it."""

from itertools import accumulate
from typing import Any

import numpy as np

from gbtrees.backends.cluster import server
from gbtrees.backends.cluster.remote import RemoteSlices
from gbtrees.backends.cluster.server import SplitServer
from gbtrees.backends.cluster.worker import WorkerRows, hollow
from gbtrees.backends.rows import Draw, Measure, RowData, SteppedRows
from gbtrees.data.reductions import mean_over
from gbtrees.losses.base import Loss
from gbtrees.ops.buckets import Array
from gbtrees.ops.ensemble import TreeEnsemble, trees_of
from gbtrees.ops.growth import Growth
from gbtrees.ops.stepping import finish_step, plan_step


class ClusterRows(SteppedRows):
    """Rows on workers. The coordinator adds their histograms and searches them."""

    def __init__(self, data: RemoteSlices[RowData], loss: Loss, growth: Growth | None) -> None:
        sizes, are_weighted = zip(*data.collect(_size_and_is_weighted), strict=True)
        mean_weight = mean_over(data.map(lambda rows: rows.weights)) if any(are_weighted) else 1.0
        self.total_weight = sum(sizes) * mean_weight
        first_rows = data.each(accumulate(sizes[:-1], initial=0))
        shapes = None if growth is None else hollow(growth)
        if loss.is_groupwise:
            n_groups = sum(data.collect(lambda rows: len(np.unique(rows.groups))))
            loss = loss.for_groups(sum(sizes) / n_groups)
        self._workers = data.map(WorkerRows, loss, data.threads(1), shapes, first_rows)
        self._n_trees = 0

    def advance(self, ensemble: TreeEnsemble) -> Measure:
        starts, weights, nodes, values = trees_of(ensemble)
        spans = {i: slice(starts[i], starts[i + 1]) for i in range(self._n_trees, len(weights))}
        trees = [(nodes[span], values[span], float(weights[i])) for i, span in spans.items()]
        self._n_trees = len(weights)
        measures = self._workers.collect(WorkerRows.add_trees, trees)
        losses, *largest = zip(*measures, strict=True)
        return Measure(sum(losses), *np.max(largest, axis=1).tolist())

    def start_tree(self, draw: Draw) -> tuple[int, int]:
        squares, hessians = zip(*self._workers.collect(WorkerRows.start_tree, draw), strict=True)
        return sum(squares), sum(hessians)

    def step(self, tree: Array, splits: Array, nodes: Array) -> tuple[Array, Array]:
        answers = self._workers.collect(WorkerRows.step_with_histograms, tree, splits, nodes)
        counts, histograms = map(_added, zip(*answers, strict=True))
        return counts, histograms

    def leaf_sums(self, nodes: Array, draw: Draw, tree_id: int) -> Array:
        return _added(self._workers.collect(WorkerRows.leaf_sums, nodes, draw, tree_id))

    def logits(self) -> Array:
        return self._workers.join(WorkerRows.logits)


class ServedRows(ClusterRows):
    """Rows on workers, whose histograms go to parameter servers and never to the coordinator."""

    def __init__(
        self, data: RemoteSlices[RowData], loss: Loss, growth: Growth, hosts: RemoteSlices[Any]
    ) -> None:
        super().__init__(data, loss, growth)
        features = server.even_runs(growth.cell_starts, len(hosts))
        workers = server.Workers(self._workers.addresses, data.lines.session, self._workers.kept)
        hosts = hosts.only(features)
        self._servers = hosts.map(SplitServer, hollow(growth), hosts.each(features), workers)

    def grow(self, growth: Growth) -> None:
        # With no blocks of its own to search, a step only chooses, among a candidate per server.
        candidates = np.zeros((len(growth.candidates), len(self._servers)), growth.candidates.dtype)
        growth = growth._replace(block_starts=np.zeros(1, np.int64), candidates=candidates)
        state, is_first = growth.state[0], True
        while is_first or state["n_splits"]:
            plan_step(growth, is_first)
            tree, splits = growth.nodes[: state["n_nodes"]], growth.splits[: state["n_splits"]]
            built = growth.builds["node"][: state["n_builds"]]
            counts = _added(self._workers.collect(WorkerRows.step, tree, splits, built))
            growth.notes["count"][state["first_new"] : state["n_nodes"]] = counts
            if len(built):
                self._search(growth)
            finish_step(growth)
            is_first = False

    def _search(self, growth: Growth) -> None:
        answers = self._servers.collect(SplitServer.search, server.decisions_of(growth))
        for number, bests in enumerate(answers):
            growth.candidates[: len(bests.candidates), number] = bests.candidates
            own = bests.candidates[server.candidate_rows(growth, bests.nodes)]
            growth.histograms[server.split_cells(growth, bests.nodes, own)] = bests.cells


def _size_and_is_weighted(rows: RowData) -> tuple[int, bool]:
    return len(rows.logits), rows.weights is not None


def _added(arrays: Any) -> Array:
    total, *rest = arrays
    for array in rest:
        total += array
    return total
