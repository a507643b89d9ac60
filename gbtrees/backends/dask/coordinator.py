"""The Rows protocol on a cluster, as the coordinator sees it."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from gbtrees.backends.dask import server
from gbtrees.backends.dask.relay import Answer, Question, Relay, added, heads_of
from gbtrees.backends.dask.server import SplitServer
from gbtrees.backends.dask.wire import Peers, RemoteSlices
from gbtrees.backends.dask.worker import TreeStep, WorkerRows, without_cells
from gbtrees.backends.protocol import LossSummary, Quantization, RowData, TreeSettings
from gbtrees.backends.workspace import WorkspaceRows, new_growth
from gbtrees.data.slices import mean_over
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import SparseBuckets
from gbtrees.ops.grow.growth import Growth
from gbtrees.ops.grow.steps import choose_step, plan_step, search_step
from gbtrees.ops.trees.ensemble import TreeEnsemble, some_trees, trees_of
from gbtrees.tasks.losses.base import Loss


class ClusterRows(WorkspaceRows):
    """Rows on workers. The coordinator adds their histograms and searches them.

    A tree takes two round trips more than it has levels: the root is summed with `start_tree`, and
    a step that needs no histogram waits for the next call.
    """

    _cells = slice(None)  # of the histograms, that come here

    def __init__(
        self, data: RemoteSlices[RowData], loss: Loss, settings: TreeSettings | None
    ) -> None:
        sizes, are_weighted, are_sparse = zip(*data.collect(_describe), strict=True)
        mean_weight = mean_over(data.map(lambda rows: rows.weights)) if any(are_weighted) else 1.0
        self.total_weight = sum(sizes) * mean_weight
        first_rows = data.each(accumulate(sizes[:-1], initial=0))
        shapes = None
        if settings is not None:
            self._growth = new_growth(settings, sum(sizes), any(are_sparse))
            shapes = without_cells(self._growth)
        if loss.is_groupwise:
            n_groups = sum(data.collect(lambda rows: len(np.unique(rows.groups))))
            loss = loss.for_groups(sum(sizes) / n_groups)
        n_threads = data.threads(1)
        self._workers = data.map(WorkerRows, loss, n_threads, shapes, settings, first_rows)
        self._heads = heads_of(self._workers)
        self._n_trees = self._turn = 0
        self._waiting: list[TreeStep] = []

    def advance(self, ensemble: TreeEnsemble) -> LossSummary:
        trees = some_trees(trees_of(ensemble), self._n_trees, len(ensemble))
        self._n_trees = len(ensemble)
        return LossSummary(*self._ask(Question(WorkerRows.add_trees, (trees,), _merge_summaries)))

    def start_tree(self, quantization: Quantization) -> tuple[int, int]:
        drawn = self._growth.drawn
        has_all = len(drawn) == len(self._growth.set_sizes)
        self._begin_turn(WorkerRows.start_at_root, quantization, None if has_all else drawn)
        squares, hessians, *self._root = self._turns_answer()
        return squares, hessians

    def split_nodes(self) -> None:
        growth = self._growth
        state = growth.state[0]
        plan_step(growth, True)
        self._search(is_root=True)
        choose_step(growth)
        while state["n_splits"]:
            plan_step(growth, False)
            tree = growth.nodes[: state["n_nodes"]]
            splits = growth.splits[: state["n_splits"]].copy()
            self._waiting.append(TreeStep(tree, splits, _built(growth)))
            if state["n_builds"]:
                self._begin_turn(WorkerRows.step, self._take_waiting())
                self._search(is_root=False)
            choose_step(growth)

    def leaf_sums(self, nodes: Array, quantization: Quantization, tree_id: int) -> Array:
        args = self._take_waiting(), nodes, quantization, tree_id
        counts, sums = self._ask(Question(WorkerRows.finish_tree, args))
        self._growth.node_statistics["count"][: len(counts)] = counts
        return sums

    def logits(self) -> Array:
        return self._workers.join(WorkerRows.logits)

    def _ask(self, question: Question) -> Answer:
        return question.merge(self._heads.ask(Relay.answer, question))

    def _take_waiting(self) -> list[TreeStep]:
        steps = self._waiting
        self._waiting = []
        return steps

    def _begin_turn(self, function: Callable[..., Answer], *args: Any) -> None:
        """Set the next question whose answer ends with counts and histograms."""
        self._turn += 1
        self._question = Question(function, args)

    def _turns_answer(self) -> Answer:
        return added(self._heads.ask(Relay.answer_once, self._turn, self._question, self._cells))

    def _search(self, is_root: bool) -> None:
        """Find the new nodes' best splits, by the answer to this turn's question."""
        growth = self._growth
        counts, histograms = self._root if is_root else self._turns_answer()
        growth.node_statistics["count"][: len(counts)] = counts
        growth.histograms[growth.node_statistics["slot"][_built(growth)]] = histograms
        search_step(growth)


class ServedRows(ClusterRows):
    """Rows on workers, whose histograms go to parameter servers and never to the coordinator.

    A step reaches the workers by way of the servers, so only the root takes a round trip more.
    """

    _cells = slice(0)

    def __init__(
        self,
        data: RemoteSlices[RowData],
        loss: Loss,
        settings: TreeSettings,
        hosts: RemoteSlices[Any],
    ) -> None:
        super().__init__(data, loss, settings)
        growth = self._growth
        features = server.even_runs(growth.cell_starts, len(hosts))
        heads = Peers(self._heads.addresses, data.lines.session, self._heads.kept)
        hosts = hosts.only(features)
        self._servers = hosts.map(SplitServer, without_cells(growth), hosts.each(features), heads)
        # With no blocks of its own to search, a step only chooses, among a candidate per server.
        candidates = np.zeros((len(growth.candidates), len(hosts)), growth.candidates.dtype)
        self._growth = growth._replace(block_starts=np.zeros(1, np.int64), candidates=candidates)

    def _search(self, is_root: bool) -> None:
        growth = self._growth
        decisions = server.decisions_of(growth)
        answers = self._servers.ask(SplitServer.search, self._turn, self._question, decisions)
        growth.node_statistics["count"][: len(answers[0].counts)] = answers[0].counts
        for number, bests in enumerate(answers):
            growth.candidates[: len(bests.candidates), number] = bests.candidates
            splits = bests.candidates[server.candidate_rows(growth, bests.nodes)]
            growth.histograms[server.split_cells(growth, bests.nodes, splits)] = bests.cells
        search_step(growth)  # which queues the nodes of an oblivious level


def _built(growth: Growth) -> Array:
    return growth.builds["node"][: growth.state[0]["n_builds"]].copy()


def _describe(rows: RowData) -> tuple[int, bool, bool]:
    """Return the number of rows, whether they have weights, and whether they are sparse."""
    return len(rows.logits), rows.weights is not None, isinstance(rows.buckets, SparseBuckets)


def _merge_summaries(summaries: Sequence[Answer]) -> Answer:
    losses, *largest = zip(*summaries, strict=True)
    return sum(losses), *np.max(largest, axis=1).tolist()
