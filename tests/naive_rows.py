"""The Rows protocol in slow, obvious NumPy: the oracle for every backend."""

import numpy as np

from gbtrees.backends.protocol import LossSummary
from gbtrees.backends.workspace import SteppedRows
from gbtrees.ops.grow.gradients import COARSE_BITS, DROPPED_BITS, LOSS_UNIT
from gbtrees.ops.randomness import row_hashes
from gbtrees.ops.trees.ensemble import FEATURE, LEFT, RIGHT, left_buckets, trees_of

OUT_OF_SAMPLE = -1


class NaiveRows(SteppedRows):
    def __init__(self, data, loss, n_threads, settings=None):
        super().__init__(data, settings)
        self.buckets, self.targets, self.sums = data.buckets, data.targets, data.logits
        self.loss, self.n_trees = loss, 0
        ones = np.ones(len(self.sums), np.float32)
        self.weights = ones if data.weights is None else data.weights
        self.total_weight = self.weights.sum(dtype=np.float64)
        self.n_built_twice = 0  # steps that built both children of a split from their rows

    def advance(self, ensemble):
        starts, rates, nodes, values = trees_of(ensemble)
        for tree in range(self.n_trees, len(rates)):
            tree_nodes = nodes[starts[tree] : starts[tree + 1]]
            reached = np.zeros(len(self.sums), int)
            self.partition(reached, tree_nodes, np.flatnonzero(tree_nodes[:, LEFT] >= 0))
            self.sums += rates[tree] * values[starts[tree] + reached]
        self.n_trees = len(rates)

        gradients, hessians = np.empty((2, *self.sums.shape), np.float32)
        losses = np.empty(len(self.sums), np.float32)
        flat = gradients.ravel(), hessians.ravel()
        self.loss.derivatives(self.sums.ravel(), self.targets, *flat, losses)
        self.gradients, self.hessians = np.array([gradients, hessians]) * self.weights[:, None]
        total = ((losses * self.weights).astype(np.float64) / LOSS_UNIT).astype(np.int64).sum()
        return LossSummary(int(total), float(abs(self.gradients).max()), float(self.hessians.max()))

    def start_tree(self, quantization):
        self.fine_gradients = (self.gradients * quantization.gradient_scale).astype(np.int64)
        self.fine_hessians = (self.hessians * quantization.hessian_scale).astype(np.int64)
        gradients, hessians = self.gradients, self.hessians
        if quantization.pools is not None:
            terms = list(zip(*quantization.pools, strict=True))
            gradients = sum(factors * self.gradients[:, logits] for logits, factors in terms)
            hessians = sum(abs(factors) * self.hessians[:, logits] for logits, factors in terms)
        gradients = (gradients * quantization.gradient_scale).astype(np.int64)
        hessians = (hessians * quantization.hessian_scale).astype(np.int64)
        unit, most = 2**DROPPED_BITS, 2**COARSE_BITS - 1
        gradient_dither = hessian_dither = unit // 2
        if quantization.rounding_key >= 0:
            bits = row_hashes(quantization.rounding_key, gradients.size).reshape(gradients.shape)
            gradient_dither, hessian_dither = bits % unit, (bits >> 16) % unit
        gradients = np.clip((gradients + gradient_dither) // unit, -most, most)
        hessians = np.clip((hessians + hessian_dither) // unit, 1, most)

        n_rows = len(self.sums)
        self.planes = [p for pair in zip(hessians.T, gradients.T, strict=True) for p in pair]
        if self._growth.rule[0]["n_words"] > gradients.shape[1]:
            self.planes += [np.ones(n_rows), np.zeros(n_rows)]
        is_sampled = row_hashes(quantization.sampling_key, n_rows) < np.floor(
            quantization.subsample * 2.0**32
        )
        self.reached = np.where(is_sampled, 0, OUT_OF_SAMPLE)
        return int((gradients**2).sum()), int(hessians.sum())

    def step(self, tree, splits, nodes):
        self.partition(self.reached, tree, splits)
        new = tree[splits][:, [LEFT, RIGHT]].ravel() if len(splits) else [0]
        self.n_built_twice += any({*tree[split, [LEFT, RIGHT]]} <= {*nodes} for split in splits)
        histograms = np.zeros((len(nodes), self._growth.histograms.shape[1]))
        for i, node in enumerate(nodes):
            histograms[i] = self.histogram(np.flatnonzero(self.reached == node))
        return np.array([(self.reached == node).sum() for node in new]), histograms

    def leaf_sums(self, nodes, quantization, tree_id):
        squares = self.fine_gradients**2 >> 2 * DROPPED_BITS
        terms = np.stack([self.fine_gradients, self.fine_hessians, squares], axis=1)
        return np.array([terms[self.reached == node].sum(axis=0) for node in range(len(nodes))])

    def logits(self):
        return self.sums

    def partition(self, reached, tree, splits):
        for node in splits:
            rows = np.flatnonzero(reached == node)
            buckets = self.buckets[tree[node, FEATURE], rows]
            is_left = left_buckets(tree[[node]])[0, buckets]
            reached[rows] = np.where(is_left, tree[node, LEFT], tree[node, RIGHT])

    def histogram(self, rows):
        columns = zip(self.buckets[:, rows], np.diff(self._growth.cell_starts), strict=True)
        return np.concatenate(
            [
                np.bincount(column, plane[rows], n_cells).cumsum()
                for column, n_cells in columns
                for plane in self.planes
            ]
        )
