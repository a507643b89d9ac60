"""A parameter server's slice of the features: it adds the workers' histograms, and searches them.

The coordinator keeps the decisions about a tree, and a server keeps only histograms. With each
best split go the cells of its feature that the decisions read: three for a range, or all for a set.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gbtrees.backends.dask.relay import Question, Relay, added
from gbtrees.backends.dask.wire import Call, Peers
from gbtrees.backends.dask.worker import with_histograms
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import MAX_BUCKETS
from gbtrees.ops.grow.growth import OBLIVIOUS, Growth
from gbtrees.ops.grow.steps import search_step

_BY_NODE = ("nodes", "node_statistics", "queue", "open_groups")


class Bests(NamedTuple):
    """A server's answer to one step."""

    counts: Array  # of every node's rows
    candidates: Array  # SPLIT, in the order of `Growth.candidates`
    nodes: Array  # those that one of them would split
    cells: Array  # the values at `split_cells`


def decisions_of(growth: Growth) -> dict[str, Array]:
    """Return the part of `growth` that changes from step to step, except for the histograms."""
    state = growth.state[0]
    decisions = {name: getattr(growth, name)[: state["n_nodes"]] for name in _BY_NODE}
    decisions.update(state=growth.state, rule=growth.rule, drawn=growth.drawn)
    decisions["builds"] = growth.builds[: state["n_builds"]]
    return decisions


def even_runs(starts: Array, n_servers: int) -> list[range]:
    """Share out the items that begin at `starts` by their size, leaving no server without one."""
    n_items = len(starts) - 1
    numbers = np.arange(min(n_servers, n_items) + 1)
    even = np.searchsorted(starts, numbers * starts[-1] / numbers[-1])
    firsts = numbers + np.maximum.accumulate(even - numbers).clip(0, n_items - numbers[-1])
    return [range(*ends) for ends in pairwise(firsts.tolist())]


def split_cells(growth: Growth, nodes: Array, splits: Array) -> tuple[Array, Array]:
    """Return where the histograms have each split's missing rows, left side and whole node."""
    n_planes = 2 * int(growth.rule[0]["n_words"])
    features = splits["feature"]
    starts = growth.cell_starts[features]
    sizes = growth.cell_starts[features + 1] - starts
    cells = np.arange(MAX_BUCKETS)
    is_read = (cells == 0) | (cells == splits["high"][:, None]) | (cells == sizes[:, None] - 1)
    owners, read = np.nonzero(is_read | (cells < growth.set_sizes[features, None]))
    planes = n_planes * starts[owners, None] + sizes[owners, None] * np.arange(n_planes)
    return growth.node_statistics["slot"][nodes[owners], None], planes + read[:, None]


def candidate_rows(growth: Growth, nodes: Array) -> Array:
    """Return the row of `Growth.candidates` for each of a step's new nodes."""
    state = growth.state[0]
    return np.zeros_like(nodes) if state["policy"] == OBLIVIOUS else nodes - state["first_new"]


class SplitServer:
    """Searches `features`. `growth` has no cells. `host` is the Dask worker that runs this."""

    def __init__(self, host: Any, growth: Growth, features: range, heads: Peers) -> None:
        first, stop = growth.cell_starts[[features.start, features.stop]].tolist()
        n_planes = 2 * int(growth.rule[0]["n_words"])
        # Other servers' features keep their numbers, on which sampling depends, but have no cells.
        self._growth = with_histograms(
            growth._replace(
                cell_starts=growth.cell_starts.clip(first, stop) - first,
                block_starts=np.zeros(2, np.int64),
                candidates=np.zeros((len(growth.candidates), 1), growth.candidates.dtype),
            )
        )
        self._features = features
        self._cells = slice(n_planes * first, n_planes * stop)
        self._lines = heads.lines_from(host, owner=self)
        self._heads = heads

    def search(self, turn: int, question: Question, decisions: dict[str, Array]) -> Bests:
        """Ask the workers the `question` of this turn, and search the histograms in its answer."""
        growth = self._growth
        builds = decisions["builds"]
        for name, array in decisions.items():
            getattr(growth, name)[: len(array)] = array
        growth.block_starts[:] = growth.drawn.searchsorted(
            [self._features.start, self._features.stop]
        )
        args = self._heads.kept, turn, question, self._cells
        call = Call(Relay.answer_once, args, is_plain=True)
        answers = self._lines.call(dict.fromkeys(range(len(self._heads.addresses)), call))
        *_, counts, histograms = added(answers)
        growth.node_statistics["count"][: len(counts)] = counts
        growth.histograms[growth.node_statistics["slot"][builds["node"]]] = histograms

        search_step(growth)
        state = growth.state[0]
        if state["policy"] == OBLIVIOUS:
            nodes = growth.queue[: state["tail"]]
            n_new = 1
        else:
            nodes = np.concatenate([builds["node"], builds["sibling"][builds["sibling"] >= 0]])
            n_new = state["n_nodes"] - state["first_new"]
        splits = growth.candidates[candidate_rows(growth, nodes), 0]
        nodes = nodes[splits["gain"] > 0]
        splits = splits[splits["gain"] > 0]
        cells = growth.histograms[split_cells(growth, nodes, splits)]
        return Bests(counts, growth.candidates[:n_new, 0], nodes, cells)
