"""Shapley values of one row against another: interventional TreeSHAP.

A player that is present brings the row's own buckets, and one that is absent those of the
*reference* row. A leaf is then reached if certain players are present and certain others absent,
and Shapley's formula for such a game needs only their two numbers. The walk forks only where the
two rows part, so it visits a small part of each tree.
"""

import numpy as np

from gbtrees.data.libraries import special
from gbtrees.ops.arrays import Array, Array1, Array2, Array3
from gbtrees.ops.runtime.kernels import kernel
from gbtrees.ops.trees.ensemble import FEATURE, RIGHT, Trees, goes_left

_NODE, _N_BOUND, _PLAYER = range(3)  # of a fork that waits for its turn


class Contrasts:
    """Feature ``f`` has its buckets at ``places[f]``, and belongs to ``players[f]``."""

    def __init__(
        self, trees: Trees, places: Array, players: Array, n_players: int, most_on_path: int
    ) -> None:
        self._trees = trees
        self._places = places
        self._players = players
        self._n_players = n_players
        # [a, b]: the chance that one of a present players comes after the others, and before b more
        a, b = np.ogrid[: most_on_path + 1, : most_on_path + 1]
        self._weights = special.beta(a.clip(1), b + 1)

    def values(self, buckets: Array, reference: Array) -> Array:
        """Return ``[row, player, logit]``, from ``buckets[row, feature]`` and the reference's
        buckets.
        """
        values = np.zeros((len(buckets), self._n_players, self._trees.values.shape[1]))
        size = len(self._weights)
        _contrast(
            self._trees,
            self._places,
            self._players,
            self._weights,
            buckets,
            reference,
            np.empty((size, 3), np.int64),
            np.empty(size, np.int64),
            np.empty(size, bool),
            values,
        )
        return values


@kernel
def _contrast(
    trees: Trees,
    places: Array1[np.int64],
    players: Array1[np.int64],
    weights: Array2[np.float64],
    buckets: Array2[np.uint8],
    reference: Array1[np.uint8],
    waiting: Array2[np.int64],
    bound: Array1[np.int64],
    is_present: Array1[np.bool_],
    values: Array3[np.float64],
) -> None:
    """`bound` lists the players that the path so far needs present or absent."""
    nodes = trees.nodes
    for tree in range(len(trees.weights)):
        root = trees.starts[tree]
        for row in range(len(buckets)):
            node, n_bound, n_waiting = root, 0, 0
            while True:
                if nodes[node, FEATURE] >= 0:
                    place, player = places[nodes[node, FEATURE]], players[nodes[node, FEATURE]]
                    right = root + nodes[node, RIGHT]
                    row_child = right - goes_left(nodes, node, np.int64(buckets[row, place]))
                    reference_child = right - goes_left(nodes, node, np.int64(reference[place]))
                    node, i = row_child, 0
                    if row_child == reference_child:
                        continue
                    while i < n_bound and bound[i] != player:
                        i += 1
                    if i < n_bound:
                        node = row_child if is_present[i] else reference_child
                        continue
                    waiting[n_waiting, _NODE] = reference_child
                    waiting[n_waiting, _PLAYER] = player
                    waiting[n_waiting, _N_BOUND], bound[i], is_present[i] = i, player, True
                    n_waiting, n_bound = n_waiting + 1, n_bound + 1
                    continue
                n_present = 0
                for i in range(n_bound):
                    n_present += is_present[i]
                n_absent = n_bound - n_present
                for i in range(n_bound):
                    weight = (
                        weights[n_present, n_absent]
                        if is_present[i]
                        else -weights[n_absent, n_present]
                    )
                    for k in range(values.shape[2]):
                        values[row, bound[i], k] += (
                            weight * trees.weights[tree] * trees.values[node, k]
                        )
                if not n_waiting:
                    break
                n_waiting -= 1
                node, i = waiting[n_waiting, _NODE], waiting[n_waiting, _N_BOUND]
                bound[i], is_present[i], n_bound = waiting[n_waiting, _PLAYER], False, i + 1
