"""Bag members that are small networks, for the smooth and oblique functions that trees fit slowly.

Each has one hidden layer, and is trained by Adam on the rows that a boosted member would have. It
then becomes a feature and a tree for each hidden unit: see `gbtrees.features.units`.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from gbtrees.features.feature_set import Features, append_features
from gbtrees.features.kinds.score import standardised
from gbtrees.features.units import UNIT, Units
from gbtrees.ops import network as ops
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import MAX_BUCKETS
from gbtrees.ops.features import SCORE
from gbtrees.ops.grow.leaf_values import PRIOR_ROWS
from gbtrees.ops.randomness import derive_key, row_hashes
from gbtrees.ops.runtime.threads import chunks_of, parallel_map
from gbtrees.ops.trees.ensemble import FEATURE, LEAF
from gbtrees.training.bag import Trainer
from gbtrees.training.booster import Member
from gbtrees.training.clock import Clock, OutOfTimeError
from gbtrees.training.dataset import Dataset
from gbtrees.training.grower import Tree
from gbtrees.training.sliced_dataset import SlicedDataset

_MOST_ROWS, _MOST_HELD_ROWS, _MOST_INPUTS = 200_000, 4_000, 96
_BATCH_ROWS, _EPOCHS, _FEWEST_STEPS, _MOST_STEPS, _N_CHECKS = 128, 100, 400, 6_000, 25
_LEAST_RATE, _MOST_RATE, _WARM_UP = 0.01, 0.03, 0.05
_DECAY_ROWS = 40  # over the number of rows, it is the weight decay
_PIECES = 64  # of the step function that stands for a unit
_SUM_STEPS = ops.INPUT_STEPS * ops.LOADING_STEPS


class _Trained(NamedTuple):
    loadings: Array  # as `Units` has them
    edges: list[Array]
    trees: list[Tree]  # on the units, counted from 0
    own_features: Features


def may_train_networks(trainer: Trainer, features: Features) -> bool:
    """A network takes no constraints, needs rows to stop on, and learns from mini-batches."""
    featurizer, constraints = trainer.featurizer, trainer.featurizer.constraints
    is_free = not (any(constraints.directions or ()) or constraints.groups)
    has_held_rows = trainer.folds is not None or trainer.validation is not None
    is_dense = not (features.are_the_columns and featurizer.data.stays_sparse)
    return is_free and has_held_rows and is_dense and featurizer.loss.is_pointwise


def train_networks(
    trainer: Trainer, features: Features, gains: Array, n_units: int, clock: Clock
) -> tuple[Features, list[Member], list[Features]]:
    """Return `features` with the new units, the members, and the features of each one's own rows.

    `gains` tell which features are the best to read.
    """
    units = features.units or _without_loadings(trainer, features, gains)
    n_units = -(-n_units // ops.UNIT_LANES) * ops.UNIT_LANES
    n_threads = trainer.featurizer.n_threads
    plain = _without_units(features)
    trained = parallel_map(
        lambda number: _train(trainer, number, plain, units, n_units, clock),
        range(trainer.parameters.n_bags),
        n_threads if trainer.backend.trains_members_at_once else 1,
    )
    members, first = [], units.loadings.shape[1]
    for i, one in enumerate(trained):
        for tree in one.trees:
            tree.nodes[tree.nodes[:, FEATURE] >= 0, FEATURE] += len(features) + i * n_units
        share = gains.sum() / len(trained) / (sum(tree.gains.sum() for tree in one.trees) or 1)
        trees = [tree._replace(gains=(tree.gains * share).astype(np.float32)) for tree in one.trees]
        members.append(Member(trees, [1.0] * len(trees)))
    units = units._replace(loadings=np.hstack([units.loadings, *(one.loadings for one in trained)]))
    definitions = [(SCORE, k, UNIT) for k in range(first, units.loadings.shape[1])]
    edges = [own for one in trained for own in one.edges]
    larger = append_features(replace(features, units=units), definitions, edges)
    return larger, members, [replace(larger, encoders=one.own_features.encoders) for one in trained]


def _without_units(features: Features) -> Features:
    n_kept = len(features) - int(features.are_units.sum())
    starts = features.edge_starts[: n_kept + 1]
    return replace(
        features,
        definitions=features.definitions[:n_kept],
        edges=features.edges[: starts[-1]],
        edge_starts=starts,
        units=None,
    )


def _without_loadings(trainer: Trainer, features: Features, gains: Array) -> Units:
    """Choose the inputs. Each is halfway between its standard score and that of its rank."""
    is_number = (features.definitions[:, 0] != SCORE) & ~features.are_sets
    candidates = np.flatnonzero(is_number & trainer.shows(len(features)))
    inputs = np.sort(candidates[np.argsort(-gains[candidates], kind="stable")[:_MOST_INPUTS]])
    featurizer, tables = trainer.featurizer, np.zeros((len(inputs), MAX_BUCKETS), np.float32)
    sample = SlicedDataset.of(featurizer.data.sample(5 * _MOST_HELD_ROWS, featurizer.key).gather())
    (buckets,) = featurizer.buckets(features, sample).items.values()
    for table, f in zip(tables, inputs, strict=True):
        counts = np.bincount(buckets[f], minlength=features.n_buckets[f])[1:]
        ranks = (np.cumsum(counts) - counts / 2 + 0.5) / (counts.sum() + 1)
        scores = standardised(features.edges_of(f), buckets[f], np.ones(len(sample)))[1:] / 64
        scores += [NormalDist().inv_cdf(rank) for rank in ranks.tolist()]
        scores -= (scores * counts).sum() / max(counts.sum(), 1)
        scores /= max(np.sqrt((scores**2 * counts).sum() / max(counts.sum(), 1)), 0.5)
        table[1 : len(counts) + 1] = np.rint(scores * ops.INPUT_STEPS)
    tables = tables.clip(-ops.LARGEST_INPUT, ops.LARGEST_INPUT)
    return Units(inputs, tables, np.empty((len(inputs), 0), np.float32))


def _train(
    trainer: Trainer, number: int, features: Features, units: Units, n_units: int, clock: Clock
) -> _Trained:
    key, (chosen, held_out) = trainer.key_of(number), trainer.spread_rows(number)
    assert held_out is not None
    featurizer = replace(trainer.featurizer, n_threads=1)
    training = trainer.featurizer.data.take(chosen)
    buckets, own = featurizer.member_buckets(features, training, chosen, key)
    rows = training.sample_rows(_MOST_ROWS, key)
    read = buckets.join(lambda all_, some, fs: all_[fs][:, some], rows, units.inputs, axis=1)
    held = held_out.sample(_MOST_HELD_ROWS, key).gather()
    (held_buckets,) = featurizer.buckets(own, SlicedDataset.of(held)).items.values()
    data = training.take(rows).gather()
    network = _Network(trainer, len(units.inputs), n_units, key)
    network.fit(
        (_inputs(units, read), data), (_inputs(units, held_buckets[units.inputs]), held), clock
    )
    return _Trained(*network.as_trees(units, read[:, : 5 * _MOST_HELD_ROWS], data), own)


def _inputs(units: Units, buckets: Array) -> Array:
    """Return ``[row, input]``, with a last one that is always 1."""
    ones = np.ones((buckets.shape[1], 1), np.float32)
    return np.hstack([units.standardised(buckets) / np.float32(ops.INPUT_STEPS), ones])


class _Network:
    """Its `weights` have a row for each input, one for the constant, and one for each logit."""

    def __init__(self, trainer: Trainer, n_inputs: int, n_units: int, key: int) -> None:
        self._loss, self._link, self._key = trainer.featurizer.loss, trainer.link, key
        self._n_inputs, shape = n_inputs + 1, (n_inputs + 1 + len(trainer.link.base), n_units)
        draws = row_hashes(key, shape[0] * n_units).reshape(shape) / 2**31 - 1
        draws[:n_inputs] *= np.sqrt(3 / n_inputs)
        draws[self._n_inputs :] /= n_units
        self.weights = draws.astype(np.float32)

    def fit(self, train: tuple[Array, Dataset], held: tuple[Array, Dataset], clock: Clock) -> None:
        """Keep the weights that did best on the `held` rows."""
        (inputs, data), weights = train, self.weights
        size = min(_BATCH_ROWS, len(data))
        per_epoch, start = len(data) // size, self._link.start(len(data), data.offsets)
        n_steps = min(max(_EPOCHS * per_epoch, _FEWEST_STEPS), _MOST_STEPS)
        rate = min(max(_MOST_RATE * n_steps / _MOST_STEPS, _LEAST_RATE), _MOST_RATE)
        changes, means, squares = np.zeros((3, *weights.shape), np.float32)
        state = [one.reshape(-1) for one in (weights, changes, means, squares)]
        hidden, slopes = np.empty((2, size, weights.shape[1]), np.float32)
        gradients, hessians = np.empty((2, size, start.shape[1]), np.float32)
        least, best, losses = np.inf, weights.copy(), np.empty(size, np.float32)
        for step in range(n_steps):
            if step % per_epoch == 0:
                order = np.argsort(row_hashes(derive_key(self._key, step), len(data)))
            rows = order[step % per_epoch * size :][:size]
            batch, logits = inputs.take(rows, axis=0), start.take(rows, axis=0)
            self._forward(batch, hidden, slopes, logits)
            derivatives = gradients.reshape(-1), hessians.reshape(-1), losses
            self._loss.derivatives(logits.reshape(-1), data.y.take(rows, axis=0), *derivatives)
            if data.weights is not None:
                gradients *= data.weights[rows, None]
            ops.propagate(batch, hidden, slopes, weights[self._n_inputs :], gradients, changes)
            done = (step + 1) / n_steps
            ops.adam_step(*state, rate * min(done / _WARM_UP, 1.01 - done), _DECAY_ROWS / len(data))
            if (n_steps - 1 - step) % (n_steps // _N_CHECKS) == 0:
                if clock.left < 0:
                    raise OutOfTimeError
                if (loss := self._mean_loss(*held)) < least:
                    least, best = loss, weights.copy()
        self.weights = best

    def as_trees(
        self, units: Units, buckets: Array, data: Dataset
    ) -> tuple[Array, list[Array], list[Tree]]:
        """Return the loadings, and each unit's edges and tree. `buckets` are of the first rows."""
        n_inputs, data = self._n_inputs - 1, data.take(np.arange(buckets.shape[1]))
        loadings = np.rint(self.weights[:n_inputs] * ops.LOADING_STEPS)
        loadings = loadings.clip(-ops.LARGEST_LOADING, ops.LARGEST_LOADING)
        logits = self._logits(_inputs(units, buckets), data)
        squares = np.square(data.derivatives(self._loss, logits)[0], dtype=np.float64).mean(axis=0)
        edges, trees = [], []
        for unit, sums in enumerate(units._replace(loadings=loadings).sums(buckets).T):
            own, heights = _steps(sums, float(self.weights[n_inputs, unit]))
            counts = np.bincount(own.searchsorted(sums), minlength=len(heights))
            values = np.outer(heights, self.weights[self._n_inputs :, unit])
            edges.append(own)
            trees.append(_step_tree(unit, values, counts, squares))
        return loadings, edges, trees

    def _forward(self, inputs: Array, hidden: Array, slopes: Array, logits: Array) -> None:
        ops.project(inputs, self.weights[: self._n_inputs], hidden)
        ops.activate(hidden, slopes)
        ops.add_outputs(hidden, self.weights[self._n_inputs :], logits)

    def _logits(self, inputs: Array, data: Dataset) -> Array:
        logits = self._link.start(len(data), data.offsets)
        for rows in chunks_of(len(data), 4 * _BATCH_ROWS):
            hidden = np.empty((rows.stop - rows.start, self.weights.shape[1]), np.float32)
            self._forward(inputs[rows], hidden, np.empty_like(hidden), logits[rows])
        return logits

    def _mean_loss(self, inputs: Array, data: Dataset) -> float:
        return float(data.derivatives(self._loss, self._logits(inputs, data))[2].mean(dtype=float))


def _activation(sums: Array, constant: float) -> Array:
    values = (sums / _SUM_STEPS + constant).astype(np.float32)[None]
    ops.activate(values, np.empty_like(values))
    return np.asarray(values[0], np.float64)


def _steps(sums: Array, constant: float) -> tuple[Array, Array]:
    """Return edges that are closest where the unit is steep and has many rows, and its heights."""
    least, most = float(sums.min()) - _PIECES, float(sums.max()) + _PIECES
    grid = np.linspace(least, most, 8 * _PIECES + 1)
    below = np.sort(sums).searchsorted(grid)
    width = np.diff(below[np.r_[0 : len(grid) : 16]]).repeat(16) / len(sums) + 0.002
    need = np.cbrt(width * (np.diff(_activation(grid, constant)) ** 2 + 1e-12))
    ends = np.interp(np.linspace(0, need.sum(), _PIECES + 1), np.r_[0, np.cumsum(need)], grid)
    ends = np.floor(ends).astype(np.int64)
    ends = np.maximum.accumulate(ends - np.arange(len(ends))) + np.arange(len(ends))
    return ends[1:-1] + 0.5, _activation((ends[:-1] + ends[1:]) / 2, constant)


def _step_tree(unit: int, values: Array, counts: Array, squares: Array) -> Tree:
    """Return the balanced tree whose leaves are the `values` of a feature's buckets."""
    n_splits, ids = _PIECES - 1, np.arange(_PIECES - 1)
    levels = np.frexp(ids + 1)[1] - 1
    highs = (2 * (ids + 1 - 2**levels) + 1) * (_PIECES >> levels + 1)
    splits = np.column_stack([0 * ids + unit, 0 * ids, highs, 2 * ids + 1, 2 * ids + 2])
    nodes = np.vstack([splits, np.tile(LEAF, (_PIECES, 1))]).astype(np.int32)
    covers = _summed_upward(counts)
    means = _summed_upward(values * counts[:, None]) / covers.clip(1)[:, None]
    gaps = ((means[1::2] - means[2::2]) ** 2).sum(axis=1)
    gains = np.append(gaps * covers[1::2] * covers[2::2] / covers[:n_splits].clip(1), 0 * counts)
    values = np.vstack([np.zeros((n_splits, values.shape[1])), values]).astype(np.float32)
    accumulators = np.outer(counts + PRIOR_ROWS, squares).clip(1e-30).astype(np.float32)
    return Tree(nodes, values, _summed_upward(accumulators), covers, gains)


def _summed_upward(leaves: Array) -> Array:
    """Return an item for each node of a balanced tree: the sum of those of its leaves."""
    levels: Sequence[Array] = [leaves]
    while len(levels[0]) > 1:
        levels = [levels[0][::2] + levels[0][1::2], *levels]
    return np.concatenate(levels)
