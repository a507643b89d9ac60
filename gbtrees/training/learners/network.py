"""Bag members that are small networks, for the smooth and oblique functions that trees fit slowly.

Each has one hidden layer, and is trained by Adam on the rows that a boosted member would have. It
then becomes a feature and a tree for each hidden unit: see `gbtrees.features.kinds.hidden_units`.
"""

from dataclasses import replace
from functools import cached_property
from statistics import NormalDist

import numpy as np

from gbtrees.features.block import NewFeatures
from gbtrees.features.edges import STANDARD_STEPS, standard_scores
from gbtrees.features.kinds.hidden_units import HiddenUnits
from gbtrees.features.kinds.levels import LevelGroups
from gbtrees.features.kinds.statistic import Statistics
from gbtrees.model.ensemble import Tree
from gbtrees.ops import network as ops
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import MAX_BUCKETS
from gbtrees.ops.grow.leaf_values import PRIOR_ROWS
from gbtrees.ops.randomness import row_hashes
from gbtrees.ops.trees.ensemble import LEAF
from gbtrees.training.bag import Member, MemberRows
from gbtrees.training.config import Context
from gbtrees.training.dataset import Dataset, Part
from gbtrees.training.descent import Examples, Network, Schedule, descend
from gbtrees.training.learners.learner import Learner
from gbtrees.training.training_set import TrainingSet

_PIECES = 64  # of the step function that stands for a unit
_SUM_STEPS = ops.INPUT_STEPS * ops.LOADING_STEPS


class Networks(Learner):
    """Networks on the features that gained most in the fit's first bag."""

    name = "network"

    def applies(self) -> bool:
        """A network takes no constraints, needs rows to stop on, and learns from mini-batches."""
        rows = self.bag.rows
        features = self.bag.features
        if rows.constraints.directions or rows.constraints.groups or self.bag.held_out is None:
            return False
        if not rows.loss.is_pointwise or (features.are_the_columns and rows.data.stays_sparse):
            return False
        return bool(self._gains[self._inputs.inputs].any())

    def fit(self, rows: MemberRows, context: Context) -> Member:
        assert rows.held_out is not None
        training = rows.training
        sizes = training.tuning.samples
        inputs = self._inputs.inputs
        chosen = training.data.sample_rows(sizes.huge, rows.key)
        buckets = rows.buckets.join(lambda part, some: part[inputs][:, some], chosen, axis=1)
        part = training.data.take(chosen).gather()
        held_out = rows.held_out.sample(sizes.small, rows.key).gather()
        held_buckets = training.buckets(rows.features, Dataset.of(held_out)).join(np.asarray)
        n_units = -(-self.bag.variant.get("hidden_units", 1) // ops.UNIT_LANES) * ops.UNIT_LANES
        network = _OneLayer(len(inputs), n_units, len(training.link.base), rows.key)
        descend(
            network=network,
            rows=training,
            training=self._examples(buckets, part),
            held_out=self._examples(held_buckets[inputs], held_out),
            schedule=self._schedule(len(part), rows.key),
            clock=context.clock,
        )
        n_rows = min(len(part), sizes.medium)
        return self._as_member(network, buckets[:, :n_rows], part.take(np.arange(n_rows)))

    @cached_property
    def _gains(self) -> Array:
        return self.earlier[0].ensemble().feature_gains()

    @cached_property
    def _inputs(self) -> HiddenUnits:
        """A block with no units yet. A number is halfway between its standard score and rank."""
        rows = self.bag.rows
        features = self.bag.features
        averaged = {block.columns for block, _ in features.of_kind(Statistics)}
        is_readable = features.mask(
            lambda block: isinstance(block, LevelGroups) and (block.column,) not in averaged
        )
        is_readable |= ~features.are_sets
        is_readable &= True if self.bag.allowed is None else self.bag.allowed
        candidates = np.flatnonzero(is_readable[: features.n_direct])
        strongest = np.argsort(-self._gains[candidates], kind="stable")
        inputs = np.sort(candidates[strongest[: rows.tuning.network.most_inputs]])
        sample = rows.sample(rows.tuning.samples.medium, rows.key).data
        buckets = rows.buckets(features, sample).join(np.asarray)
        tables = np.zeros((len(inputs), MAX_BUCKETS), np.float32)
        for table, feature in zip(tables, inputs, strict=True):
            counts = np.bincount(buckets[feature], minlength=features.n_buckets[feature])[1:]
            if features.are_sets[feature]:
                scores = _level_scores(buckets[feature], counts, sample.gather_array("y"), rows)
            else:
                ranks = (np.cumsum(counts) - counts / 2 + 0.5) / (counts.sum() + 1)
                scores = standard_scores(
                    features.edges_of(feature), buckets[feature], np.ones(len(sample))
                )
                scores = scores[1:] / STANDARD_STEPS
                scores += [NormalDist().inv_cdf(rank) for rank in ranks.tolist()]
            scores -= (scores * counts).sum() / max(counts.sum(), 1)
            scores /= max(np.sqrt((scores**2 * counts).sum() / max(counts.sum(), 1)), 0.5)
            table[1 : len(counts) + 1] = np.rint(scores * ops.INPUT_STEPS)
        tables = tables.clip(-ops.LARGEST_INPUT, ops.LARGEST_INPUT)
        return HiddenUnits(inputs, tables, loadings=np.empty((len(inputs), 0), np.float32))

    def _schedule(self, n_rows: int, key: int) -> Schedule:
        settings = self.bag.rows.tuning.network
        n_steps = settings.epochs * max(n_rows // settings.batch_rows, 1)
        n_steps = min(max(n_steps, settings.fewest_steps), settings.most_steps)
        return Schedule(
            batch_rows=settings.batch_rows,
            n_steps=n_steps,
            rate=max(settings.most_rate * n_steps / settings.most_steps, settings.least_rate),
            decay=settings.decay_rows / n_rows,
            key=key,
        )

    def _examples(self, buckets: Array, part: Part) -> Examples:
        """The last input is always 1."""
        standardised = self._inputs.standardised(buckets) / np.float32(ops.INPUT_STEPS)
        return Examples(np.hstack([standardised, np.ones((len(part), 1), np.float32)]), part)

    def _as_member(self, network: "_OneLayer", buckets: Array, part: Part) -> Member:
        """Return a tree for each unit, whose steps suit the rows that have these `buckets`."""
        loadings = np.rint(network.loadings[:-1] * ops.LOADING_STEPS)
        units = replace(
            self._inputs, loadings=loadings.clip(-ops.LARGEST_LOADING, ops.LARGEST_LOADING)
        )
        start = self.bag.rows.link.start(len(part), part.offsets)
        logits = network.add_logits(self._examples(buckets, part).inputs, start)
        gradients = part.derivatives(self.bag.rows.loss, logits)[0]
        squares = np.square(gradients, dtype=np.float64).mean(axis=0)
        all_edges = []
        trees = []
        for unit, sums in enumerate(units.compute(buckets)):
            edges, heights = _steps(sums, constant=float(network.loadings[-1, unit]))
            counts = np.bincount(edges.searchsorted(sums), minlength=len(heights))
            values = np.outer(heights, network.outputs[:, unit])
            all_edges.append(edges)
            trees.append(_step_tree(len(self.bag.features) + unit, values, counts, squares))
        # The bag gains as much in all as the first did, so that importances mix by weight.
        total_gain = sum(tree.gains.sum() for tree in trees) or 1
        share = self._gains.sum() / len(self.bag.members) / total_gain
        trees = [tree._replace(gains=(tree.gains * share).astype(np.float32)) for tree in trees]
        return Member(trees, rates=[1.0] * len(trees), new_features=[NewFeatures(units, all_edges)])


class _OneLayer(Network):
    """Its `weights` have a row for each input, one for the constant, and one for each logit."""

    def __init__(self, n_inputs: int, n_units: int, n_logits: int, key: int) -> None:
        n_rows = n_inputs + 1 + n_logits
        draws = row_hashes(key, n_rows * n_units).reshape(n_rows, n_units) / 2**31 - 1
        draws[:n_inputs] *= np.sqrt(3 / n_inputs)
        draws[n_inputs + 1 :] /= n_units
        self.weights = draws.astype(np.float32)
        self.loadings = self.weights[: n_inputs + 1]
        self.outputs = self.weights[n_inputs + 1 :]

    def forward(self, inputs: Array, logits: Array, is_training: bool) -> None:
        self._inputs = inputs
        self._hidden, self._slopes = np.empty((2, len(inputs), self.weights.shape[1]), np.float32)
        ops.project(inputs, self.loadings, self._hidden)
        ops.activate(self._hidden, self._slopes)
        ops.add_outputs(self._hidden, self.outputs, logits)

    def backward(self, gradients: Array, changes: Array) -> None:
        ops.propagate(self._inputs, self._hidden, self._slopes, self.outputs, gradients, changes)


def _activation(sums: Array, constant: float) -> Array:
    values = (sums / _SUM_STEPS + constant).astype(np.float32)[None]
    ops.activate(values, np.empty_like(values))
    return np.asarray(values[0], np.float64)


def _steps(sums: Array, constant: float) -> tuple[Array, Array]:
    """Return edges that are closest where the unit is steep and has many rows, and its heights."""
    grid = np.linspace(sums.min() - _PIECES, sums.max() + _PIECES, 8 * _PIECES + 1)
    n_below = np.sort(sums).searchsorted(grid)
    density = np.diff(n_below[::16]).repeat(16) / len(sums) + 0.002
    need = np.cbrt(density * (np.diff(_activation(grid, constant)) ** 2 + 1e-12))
    ends = np.interp(np.linspace(0, need.sum(), _PIECES + 1), np.r_[0, np.cumsum(need)], grid)
    ends = np.floor(ends).astype(np.int64)
    ends = np.maximum.accumulate(ends - np.arange(len(ends))) + np.arange(len(ends))  # no two alike
    return ends[1:-1] + 0.5, _activation((ends[:-1] + ends[1:]) / 2, constant)


def _step_tree(feature: int, values: Array, counts: Array, squares: Array) -> Tree:
    """Return the balanced tree whose leaves are the `values` of a feature's buckets."""
    ids = np.arange(_PIECES - 1)  # of the splits
    depths = np.frexp(ids + 1)[1] - 1
    highs = (2 * (ids + 1 - 2**depths) + 1) * (_PIECES >> depths + 1)
    splits = np.column_stack(np.broadcast_arrays(feature, 0, highs, 2 * ids + 1, 2 * ids + 2))
    covers = _sum_upward(counts)
    means = _sum_upward(values * counts[:, None]) / covers.clip(1)[:, None]
    gaps = ((means[1::2] - means[2::2]) ** 2).sum(axis=1)
    accumulators = np.outer(counts + PRIOR_ROWS, squares).clip(1e-30).astype(np.float32)
    return Tree(
        nodes=np.vstack([splits, np.tile(LEAF, (_PIECES, 1))]).astype(np.int32),
        values=np.vstack([np.zeros((len(ids), values.shape[1])), values]).astype(np.float32),
        accumulators=_sum_upward(accumulators),
        covers=covers,
        gains=np.append(gaps * covers[1::2] * covers[2::2] / covers[ids].clip(1), 0 * counts),
    )


def _sum_upward(leaves: Array) -> Array:
    """Return an item for each node of a balanced tree: the sum of those of its leaves."""
    levels = [leaves]
    while len(levels[0]) > 1:
        levels.insert(0, levels[0][::2] + levels[0][1::2])
    return np.concatenate(levels)


def _level_scores(buckets: Array, counts: Array, y: Array, rows: TrainingSet) -> Array:
    """Return each level's standardised mean of the target that the levels tell most about.

    That is for a category with no statistics. A rare level gets 0, as its mean would be a leak.
    """
    targets = rows.loss.level_targets(y)
    targets = targets - targets.mean(axis=1, keepdims=True, dtype=np.float64)
    sums = np.array([np.bincount(buckets, target, len(counts) + 1)[1:] for target in targets])
    means = sums / (counts + rows.settings.most_prior_weight)
    means[:, counts < rows.settings.fewest_group_rows] = 0
    deviations = np.sqrt(means**2 @ counts / max(counts.sum(), 1))
    return np.asarray(means[deviations.argmax()] / (deviations.max() or 1))
