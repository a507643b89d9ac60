"""The Rows protocol on a cluster, as the coordinator sees it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from gbtrees.backends.dask import server
from gbtrees.backends.dask.remote import RemoteSlices
from gbtrees.backends.dask.server import SplitServer
from gbtrees.backends.dask.worker import Step, WorkerRows, without_cells
from gbtrees.backends.protocol import Draw, Measure, RowData, Rows
from gbtrees.data.slices import mean_over
from gbtrees.ops.arrays import Array
from gbtrees.ops.grow.growth import Growth
from gbtrees.ops.grow.stepping import choose_step, finish_step, plan_step
from gbtrees.ops.trees.ensemble import TreeEnsemble, trees_of
from gbtrees.tasks.losses.base import Loss


class ClusterRows(Rows):
    """Rows on workers. The coordinator adds their histograms and searches them.

    A tree takes two round trips more than it has levels: the root is summed with `start_tree`, and
    a step that needs no histogram waits for the next call.
    """

    _fetches_histograms = True

    def __init__(self, data: RemoteSlices[RowData], loss: Loss, growth: Growth | None) -> None:
        sizes, are_weighted = zip(*data.collect(_size_and_is_weighted), strict=True)
        mean_weight = mean_over(data.map(lambda rows: rows.weights)) if any(are_weighted) else 1.0
        self.total_weight = sum(sizes) * mean_weight
        first_rows = data.each(accumulate(sizes[:-1], initial=0))
        shapes = None if growth is None else without_cells(growth)
        if loss.is_groupwise:
            n_groups = sum(data.collect(lambda rows: len(np.unique(rows.groups))))
            loss = loss.for_groups(sum(sizes) / n_groups)
        self._workers = data.map(WorkerRows, loss, data.threads(1), shapes, first_rows)
        self._n_trees = 0
        self._waiting: list[Step] = []
        self._notes = None if growth is None else growth.notes

    def advance(self, ensemble: TreeEnsemble) -> Measure:
        starts, weights, nodes, values = trees_of(ensemble)
        spans = {i: slice(starts[i], starts[i + 1]) for i in range(self._n_trees, len(weights))}
        trees = [(nodes[span], values[span], float(weights[i])) for i, span in spans.items()]
        self._n_trees = len(weights)
        measures = self._workers.ask(WorkerRows.add_trees, trees)
        losses, *largest = zip(*measures, strict=True)
        return Measure(sum(losses), *np.max(largest, axis=1).tolist())

    def start_tree(self, draw: Draw) -> tuple[int, int]:
        answers = self._workers.ask(WorkerRows.start_at_root, draw, self._fetches_histograms)
        squares, hessians, self._root = zip(*answers, strict=True)
        return sum(squares), sum(hessians)

    def grow(self, growth: Growth) -> None:
        state = growth.state[0]
        plan_step(growth, True)
        self._take_in(growth, self._root)
        while state["n_splits"]:
            plan_step(growth, False)
            tree, splits = growth.nodes[: state["n_nodes"]], growth.splits[: state["n_splits"]]
            self._waiting.append(Step(tree, splits.copy(), _built(growth)))
            if state["n_builds"]:
                steps, self._waiting = self._waiting, []
                answers = self._workers.ask(WorkerRows.step, steps, self._fetches_histograms)
                self._take_in(growth, answers)
            else:
                choose_step(growth)

    def leaf_sums(self, nodes: Array, draw: Draw, tree_id: int) -> Array:
        steps, self._waiting = self._waiting, []
        answers = self._workers.ask(WorkerRows.finish_tree, steps, nodes, draw, tree_id)
        counts, sums = map(_added, zip(*answers, strict=True))
        assert self._notes is not None
        self._notes["count"][: len(counts)] = counts
        return sums

    def _take_in(self, growth: Growth, answers: Sequence[tuple[Array, Array]]) -> None:
        counts, histograms = zip(*answers, strict=True)
        growth.notes["count"][: growth.state[0]["n_nodes"]] = _added(counts)
        self._prepare(growth, histograms)
        finish_step(growth)

    def _prepare(self, growth: Growth, histograms: Sequence[Array]) -> None:
        """Ready `growth` for `finish_step`."""
        growth.histograms[growth.notes["slot"][_built(growth)]] = _added(histograms)

    def logits(self) -> Array:
        return self._workers.join(WorkerRows.logits)


class ServedRows(ClusterRows):
    """Rows on workers, whose histograms go to parameter servers and never to the coordinator."""

    _fetches_histograms = False

    def __init__(
        self, data: RemoteSlices[RowData], loss: Loss, growth: Growth, hosts: RemoteSlices[Any]
    ) -> None:
        super().__init__(data, loss, growth)
        features = server.even_runs(growth.cell_starts, len(hosts))
        workers = server.Workers(self._workers.addresses, data.lines.session, self._workers.kept)
        hosts = hosts.only(features)
        self._servers = hosts.map(SplitServer, without_cells(growth), hosts.each(features), workers)

    def grow(self, growth: Growth) -> None:
        # With no blocks of its own to search, a step only chooses, among a candidate per server.
        candidates = np.zeros((len(growth.candidates), len(self._servers)), growth.candidates.dtype)
        super().grow(growth._replace(block_starts=np.zeros(1, np.int64), candidates=candidates))

    def _prepare(self, growth: Growth, histograms: Sequence[Array]) -> None:
        answers = self._servers.ask(SplitServer.search, server.decisions_of(growth))
        for number, bests in enumerate(answers):
            growth.candidates[: len(bests.candidates), number] = bests.candidates
            own = bests.candidates[server.candidate_rows(growth, bests.nodes)]
            growth.histograms[server.split_cells(growth, bests.nodes, own)] = bests.cells


def _built(growth: Growth) -> Array:
    return growth.builds["node"][: growth.state[0]["n_builds"]].copy()


def _size_and_is_weighted(rows: RowData) -> tuple[int, bool]:
    return len(rows.logits), rows.weights is not None


def _added(arrays: Any) -> Array:
    total, *rest = arrays
    for array in rest:
        total += array
    return total
