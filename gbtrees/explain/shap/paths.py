"""An ensemble as the game that TreeSHAP plays.

Every split belongs to a *player*. A row follows the splits of the players that are present. At any
other split it goes both ways, in the proportions in which the training rows did.
"""

from typing import Annotated, NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2, Array3
from gbtrees.ops.runtime.kernels import inlined, kernel
from gbtrees.ops.trees.ensemble import FEATURE, HIGH, LEFT, LOW, SET, Trees, parents_of

EDGE = np.dtype(
    [
        ("fraction", np.float64),  # of the parent's training rows
        ("node", np.uint64),  # the child, counted over all trees
        ("parent", np.uint64),
        ("feature", np.uint32),  # its place among the buckets
        ("player", np.uint32),
        ("level", np.uint32),  # the child's depth
        ("earlier", np.uint32),  # the level of the player's last edge on the way here, or 0
        ("slot", np.uint32),  # the right turns on the way here, this one included
        ("low", np.uint8),
        ("span", np.uint8),
        ("has_set", np.bool_),  # its range is then 0 to 0, for a test that gives 0 or 1
        ("is_left", np.bool_),
        ("is_leaf", np.bool_),
    ],
    align=True,
)

_N_BUCKETS = 256


class Flow(NamedTuple):
    """Where the training rows went."""

    parents: Array1[np.int64]  # [n_nodes], counted over all trees; -1 for a root
    fractions: Array1[np.float64]  # [n_nodes]: the node's share of its parent's rows


class Paths(NamedTuple):
    """Every tree's edges, depth first and left first."""

    edge_starts: Array1[np.int64]  # [n_trees + 1]
    edges: Annotated[Array1[np.void], EDGE]
    n_players: Array1[np.int64]  # [n_trees]: the most on any one path


def flow_of(trees: Trees, covers: Array) -> Flow:
    """A split that no training row reached sends half each way."""
    flow = Flow(parents_of(trees), np.ones(len(covers)))
    is_child = flow.parents >= 0
    parents = flow.parents[is_child]
    counts = covers[is_child].astype(np.float64)
    totals = np.bincount(parents, counts, len(covers))[parents]
    flow.fractions[is_child] = np.divide(
        counts, totals, np.full(len(counts), 0.5), where=totals > 0
    )
    return flow


def paths_of(trees: Trees, flow: Flow, places: Array, players: Array) -> Paths:
    """Feature ``f`` has its buckets at ``places[f]``, and belongs to ``players[f]``."""
    n_trees = len(trees.weights)
    starts = trees.starts - np.arange(n_trees + 1)
    paths = Paths(starts, np.zeros(starts[-1], EDGE), np.zeros(n_trees, np.int64))
    depth = int(np.diff(trees.starts).max(initial=1))
    _fill_paths(trees, flow, places, players, np.empty((3, depth), np.int64), paths)
    return paths


@kernel
def _fill_paths(
    trees: Trees,
    flow: Flow,
    places: Array1[np.int64],
    players: Array1[np.int64],
    scratch: Array2[np.int64],
    paths: Paths,
) -> None:
    waiting, trail, n_met = scratch[0], scratch[1], scratch[2]  # the last two by level
    for tree in range(len(trees.weights)):
        root, position = trees.starts[tree], paths.edge_starts[tree]
        node, level, n_waiting, n_met[0] = root, 0, 0, 0
        while position < paths.edge_starts[tree + 1]:
            if trees.nodes[node, LEFT] >= 0:
                waiting[n_waiting] = level
                node, level, n_waiting = root + trees.nodes[node, LEFT], level + 1, n_waiting + 1
            else:
                n_waiting -= 1
                level = waiting[n_waiting] + 1
                node = np.int64(paths.edges[trail[level]].node) + 1
            edge, split = paths.edges[position], trees.nodes[flow.parents[node]]
            edge.node, edge.fraction, edge.level = node, flow.fractions[node], level
            edge.feature, edge.player = places[split[FEATURE]], players[split[FEATURE]]
            edge.low, edge.span = split[LOW], split[HIGH] - split[LOW]
            edge.parent = flow.parents[node]
            for word in range(SET, len(split)):
                if split[word]:
                    edge.has_set, edge.low, edge.span = True, 0, 0
            edge.is_left, edge.is_leaf = node == root + split[LEFT], trees.nodes[node, LEFT] < 0
            edge.slot = level - n_waiting
            for above in range(1, level):
                if paths.edges[trail[above]].player == edge.player:
                    edge.earlier = above
            trail[level], n_met[level] = position, n_met[level - 1] + (edge.earlier == 0)
            paths.n_players[tree] = max(paths.n_players[tree], n_met[level])
            position += 1


def lone_effects(trees: Trees, flow: Flow, features: Array) -> tuple[Array, Array]:
    """Return the mean logits of the trees, and how far each of `features` moves them on its own.

    The second is ``[len(features), bucket, logit]``. `features` ascend, and no set tests them.
    """
    n_logits = trees.values.shape[1]
    tested = trees.nodes[:, FEATURE]
    slots = np.where(np.isin(tested, features), np.searchsorted(features, tested), -1)
    means = np.empty((int(np.diff(trees.starts).max(initial=1)), n_logits))
    expected = np.zeros(n_logits)
    steps = np.zeros((len(features), _N_BUCKETS + 1, n_logits))
    _average_trees(trees, flow, slots, means, expected, steps)
    return expected, steps.cumsum(axis=1)


@kernel
def _average_trees(
    trees: Trees,
    flow: Flow,
    slots: Array1[np.int64],
    means: Array2[np.float64],
    expected: Array1[np.float64],
    steps: Array3[np.float64],
) -> None:
    for tree in range(len(trees.weights)):
        root = trees.starts[tree]
        for node in range(trees.starts[tree + 1] - root - 1, -1, -1):
            left, slot = trees.nodes[root + node, LEFT], slots[root + node]
            for k in range(len(expected)):
                if left < 0:
                    means[node, k] = np.float64(trees.weights[tree]) * trees.values[root + node, k]
                else:
                    gap = means[left, k] - means[left + 1, k]
                    means[node, k] = means[left + 1, k] + flow.fractions[root + left] * gap
            if slot < 0:
                continue
            for child in range(left, left + 2):
                _add_step(trees, flow, root, root + child, means[node], means[child], steps[slot])
        for k in range(len(expected)):
            expected[k] += means[0, k]


@inlined
def _add_step(
    trees: Trees, flow: Flow, root: int, node: int, before: Array, after: Array, steps: Array
) -> None:
    """Add the move from a split to its child `node`, for the buckets that make it."""
    feature = trees.nodes[flow.parents[node], FEATURE]
    first, last, takes_missing, reach = 1, _N_BUCKETS - 1, True, 1.0
    while node != root:
        split = trees.nodes[flow.parents[node]]
        if split[FEATURE] != feature:
            reach *= flow.fractions[node]
        elif node == root + split[LEFT]:
            last, takes_missing = min(last, split[HIGH]), takes_missing and split[LOW] == 0
        else:
            first, takes_missing = max(first, split[HIGH] + 1), takes_missing and split[LOW] > 0
        node = flow.parents[node]
    for k in range(len(after)):
        move = reach * (after[k] - before[k])
        steps[0, k] += move * takes_missing
        steps[1, k] -= move * takes_missing
        steps[first, k] += move * (first <= last)
        steps[last + 1, k] -= move * (first <= last)
