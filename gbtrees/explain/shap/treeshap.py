"""Path-dependent TreeSHAP by quadrature, for many rows at once.

Let each player be present with chance ``t``. A row then reaches a leaf with the product, over the
players on the path, of ``z + t (o - z)``: ``o`` is 1 if the row passes that player's tests, and
``z`` is the share of the training rows that did. A player's Shapley value is the integral, over
``t`` from 0 to 1, of the expected prediction's derivative by that player's own chance (Owen's
formula), and an interaction is the same with a second derivative.

That is a polynomial, of a degree below the number of players on a path, so half as many
Gauss-Legendre points integrate it exactly. The chances are products of numbers that are not
negative, so no digits are lost in a deep tree, as they are when TreeSHAP unwinds a path.

Each edge multiplies the chance of the leaves below it by a factor, and credits its player with
their sum times the factor's logarithmic derivative. So a tree takes one visit, down and up.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gbtrees.explain.shap.paths import Paths
from gbtrees.ops.arrays import Array, Array1, Array2, Array3, Array4, Array5, aligned_zeros
from gbtrees.ops.runtime.intrinsics import load, splat, stack_array, store, where
from gbtrees.ops.runtime.kernels import inlined, kernel
from gbtrees.ops.trees.ensemble import Trees, goes_left

LANES = 16  # rows in a batch


class Rules(NamedTuple):
    """Quadrature on (0, 1). Row ``n`` holds the rule of ``n`` points, if some tree needs it."""

    points: Array2[np.float64]
    weights: Array2[np.float64]
    poles: Array2[np.float64]  # 1 / (1 - points)


class _Trail(NamedTuple):
    """The path from the root to the edge at hand. Level 0 is the root."""

    players: Array1[np.int64]  # [level]
    slots: Array1[np.int64]  # [level]
    shares: Array1[np.float64]  # [level]: z
    inverses: Array2[np.float64]  # [level, point]: 1 / (z + t (1 - z))
    passed: Array2[np.float64]  # [level, lane]: o
    chances: Array3[np.float64]  # [level, point, lane], times the point's weight
    slopes: Array3[np.float64]  # [level, point, lane]: the derivative of the factor's logarithm
    sums: Array4[np.float64]  # [slot, logit, point, lane]: chance times value, below an edge


class TreeShap:
    """The Shapley values of an ensemble's logits."""

    def __init__(self, trees: Trees, paths: Paths, n_players: int) -> None:
        self._trees = trees
        self._paths = paths
        self._n_players = n_players
        self._depth = int(paths.edges["level"].max(initial=0)) + 1
        sizes = np.unique((paths.n_players + 1) // 2)
        points, weights = np.zeros((2, sizes[-1] + 1, sizes[-1]))
        for n in sizes[sizes > 0].tolist():
            points[n, :n], weights[n, :n] = _gauss_legendre(n)
        self._rules = Rules(points, weights, 1 / (1 - points))

    def values(self, buckets: Array) -> Array:
        """Return ``[row, player, logit]``, from ``buckets[feature, row]`` padded to whole
        batches.
        """
        return self._run(buckets, with_pairs=False)[0]

    def interactions(self, buckets: Array) -> Array:
        """Return ``[row, player, player, logit]``: symmetric, and its rows add up to `values`."""
        values, pairs = self._run(buckets, with_pairs=True)
        pairs = (pairs + pairs.swapaxes(1, 2)) / 2
        players = np.arange(self._n_players)
        pairs[:, players, players] = values - pairs.sum(axis=2)
        return pairs

    def _run(self, buckets: Array, with_pairs: bool) -> tuple[Array, Array]:
        n_rows = buckets.shape[1]
        n_logits = self._trees.values.shape[1]
        n_batches = n_rows // LANES
        n_paired = self._n_players if with_pairs else 0
        values = aligned_zeros((n_batches, self._n_players, n_logits, LANES), np.float64)
        pairs = aligned_zeros((n_batches, n_paired, n_paired, n_logits, LANES), np.float64)
        _explain(self._trees, self._paths, self._rules, buckets, self._trail(), values, pairs)
        by_row = (np.moveaxis(a, -1, 1).reshape(n_rows, *a.shape[1:-1]) for a in (values, pairs))
        return next(by_row), next(by_row)

    def _trail(self) -> _Trail:
        depth = self._depth
        n_logits = self._trees.values.shape[1]
        n_points = self._rules.points.shape[1]
        return _Trail(
            players=np.zeros(depth, np.int64),
            slots=np.zeros(depth, np.int64),
            shares=np.ones(depth),
            inverses=np.ones((depth, n_points)),
            passed=np.ones((depth, LANES)),
            chances=aligned_zeros((depth, n_points, LANES), np.float64),
            slopes=aligned_zeros((depth, n_points, LANES), np.float64),
            sums=aligned_zeros((depth, n_logits, n_points, LANES), np.float64),
        )


@cache
def _gauss_legendre(n_points: int) -> tuple[Array, Array]:
    points, weights = np.polynomial.legendre.leggauss(n_points)
    return (points + 1) / 2, weights / 2


@inlined
def _descend(edge: Any, tested: Any, rules: Rules, n_points: int, trail: _Trail) -> None:
    """Step down `edge`, whose feature has the buckets `tested`."""
    level, earlier, none = edge.level, edge.earlier, splat(0.0, LANES)
    before, is_left = load(trail.passed, earlier * LANES, LANES), tested - edge.low <= edge.span
    now = where(is_left, before, none) if edge.is_left else where(is_left, none, before)
    old_share = trail.shares[earlier]
    share = old_share * edge.fraction
    store(trail.passed, level * LANES, now)
    trail.players[level], trail.slots[level], trail.shares[level] = edge.player, edge.slot, share
    passes, passed = now > 0.0, before > 0.0
    stride, rule = trail.chances.shape[1] * LANES, np.uintp(n_points)
    for q in range(n_points):
        t, old_inverse = rules.points[rule, q], trail.inverses[earlier, q]
        chance = share + t * (1 - share)
        trail.inverses[level, q] = inverse = 1 / chance
        old_slope, place = (1 - old_share) * old_inverse, level * stride + q * LANES
        factor = where(passed, splat(share * (1 - t) * old_inverse, LANES), edge.fraction)
        factor = where(passes, splat(chance * old_inverse, LANES), factor)
        store(trail.chances, place, load(trail.chances, place - stride, LANES) * factor)
        slope = before * (-rules.poles[rule, q] - old_slope)
        slope = where(passes, splat((1 - share) * inverse - old_slope, LANES), slope)
        store(trail.slopes, place, slope)


@inlined
def _start_sums(edge: Any, value: Array, n_points: int, trail: _Trail) -> None:
    stride = trail.chances.shape[1] * LANES
    for k in range(len(value)):
        first = (edge.slot * len(value) + k) * stride
        for q in range(0, n_points * LANES, LANES):
            chance = load(trail.chances, edge.level * stride + q, LANES)
            store(trail.sums, first + q, chance * value[k])


@inlined
def _ascend(level: int, n_points: int, trail: _Trail, values: Array) -> None:
    """Credit the edge at `level`, and hand its sums up. A left child shares its parent's slot."""
    stride, n_logits = trail.chances.shape[1] * LANES, values.shape[1]
    slot, player = trail.slots[level], trail.players[level]
    is_right = trail.slots[level] != trail.slots[level - 1]
    for k in range(n_logits):
        first, place = (slot * n_logits + k) * stride, (player * n_logits + k) * LANES
        total = load(values, place, LANES)
        for q in range(0, n_points * LANES, LANES):
            below = load(trail.sums, first + q, LANES)
            total = total + below * load(trail.slopes, level * stride + q, LANES)
            if is_right:
                above = first + q - n_logits * stride
                store(trail.sums, above, load(trail.sums, above, LANES) + below)
        store(values, place, total)


@inlined
def _credit_pairs(level: int, n_points: int, trail: _Trail, pairs: Array) -> None:
    """Credit the edge at `level` together with each edge of another player above it."""
    stride, n_logits = trail.chances.shape[1] * LANES, pairs.shape[2]
    slot, player = trail.slots[level], trail.players[level]
    for above in range(1, level):
        other_player = trail.players[above]
        if other_player == player:
            continue
        for k in range(n_logits):
            first = (slot * n_logits + k) * stride
            place = ((player * len(pairs) + other_player) * n_logits + k) * LANES
            total = load(pairs, place, LANES)
            for q in range(0, n_points * LANES, LANES):
                slope = load(trail.slopes, level * stride + q, LANES)
                both = slope * load(trail.slopes, above * stride + q, LANES)
                total = total + both * load(trail.sums, first + q, LANES)
            store(pairs, place, total)


@kernel
def _explain(
    trees: Trees,
    paths: Paths,
    rules: Rules,
    buckets: Array2[np.uint8],
    trail: _Trail,
    values: Array4[np.float64],
    pairs: Array5[np.float64],
) -> None:
    """Add to ``values[batch, player, logit, lane]``, and to `pairs` unless it is empty."""
    sides = stack_array(LANES, np.uint8)
    for tree in range(len(trees.weights)):
        edges = paths.edges[paths.edge_starts[tree] : paths.edge_starts[tree + 1]]
        n_points = (paths.n_players[tree] + 1) // 2
        for q in range(n_points):
            weight = rules.weights[n_points, q] * trees.weights[tree]
            store(trail.chances, q * LANES, splat(weight, LANES))
        for batch in range(len(values)):
            for i in range(len(edges)):
                edge = edges[i]
                tested = load(buckets, edge.feature * buckets.shape[1] + batch * LANES, LANES)
                if edge.has_set:
                    for lane in range(LANES):
                        bucket = np.int64(buckets[edge.feature, batch * LANES + lane])
                        sides[lane] = not goes_left(trees.nodes, edge.parent, bucket)
                    tested = load(sides, 0, LANES)
                _descend(edge, tested, rules, n_points, trail)
                if not edge.is_leaf:
                    continue
                _start_sums(edge, trees.values[edge.node], n_points, trail)
                next_level = np.int64(edges[i + 1].level) if i + 1 < len(edges) else 1
                for level in range(np.int64(edge.level), next_level - 1, -1):
                    if pairs.shape[1]:
                        _credit_pairs(level, n_points, trail, pairs[batch])
                    _ascend(level, n_points, trail, values[batch])
