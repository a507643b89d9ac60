"""What each input adds through the features that are sums: linear scores and hidden units.

The trees' response to a sum levels off at both ends. So where two inputs nearly cancel, each adds
far less than its term times the response's slope. Its Shapley value is found by letting the inputs
change one after another, from a starting row to the explained one, in a few fixed orders.
"""

from collections.abc import Mapping

import numpy as np

from gbtrees.features.block import BucketBlock
from gbtrees.features.feature_set import FeatureSet
from gbtrees.ops.arrays import Array, Array2, Array3
from gbtrees.ops.buckets import MAX_BUCKETS
from gbtrees.ops.randomness import derive_key, row_hashes
from gbtrees.ops.runtime.kernels import inlined, kernel
from gbtrees.ops.runtime.threads import chunks_of

_MOST_STARTS = 32  # each is followed in one order, and in its reverse
_MOST_WALKS = 512  # starts times sums: the errors of many sums cancel one another
_CHUNK_VALUES = 1 << 20


class ScoreEffects:
    """`effects` are the lone effects of some features of a block, ``[bucket, logit]``."""

    def __init__(
        self, features: FeatureSet, block: BucketBlock, effects: Mapping[int, Array]
    ) -> None:
        self.inputs = block.inputs
        self._block = block
        self._chosen = np.array([features.locate(feature)[1] for feature in effects])
        self._edges = np.full((len(effects), MAX_BUCKETS), np.inf)
        self._effects = np.zeros((len(effects), MAX_BUCKETS, effects[min(effects)].shape[1]))
        for i, (feature, effect) in enumerate(effects.items()):
            self._edges[i, : len(effect) - 2] = features.edges_of(feature)
            self._effects[i, : len(effect) - 1] = effect[1:]  # a sum is never blank
        self._n_starts = min(max(_MOST_WALKS // len(effects), 2), _MOST_STARTS)
        n_inputs = len(self.inputs)
        keys = row_hashes(0, _MOST_WALKS * 4 * n_inputs).reshape(-1, n_inputs)
        self._orders = np.argsort(keys, axis=1)
        drawn = _draw_buckets(features.n_buckets[self.inputs], self._n_starts)
        self._starts = _like_training_rows(block.terms_of(drawn, self._chosen), self._edges)
        self.variances: Array = self.of(drawn).var(axis=0).sum(axis=1)

    def of(self, buckets: Array) -> Array:
        """Return ``[row, input, logit]``, from ``buckets[input, row]``, against typical rows."""
        return self._walk(buckets, self._starts, first_order=0)

    def by_bucket(self, input_: int, n_buckets: int) -> Array:
        """Return ``[bucket, logit]``: the mean effect of one input, in each of its buckets."""
        buckets = np.zeros((len(self.inputs), n_buckets), np.uint8)
        buckets[input_] = np.arange(n_buckets)
        terms = self._block.terms_of(buckets, self._chosen)[:, :, input_, None]
        others = self._starts.sum(axis=2) - self._starts[:, :, input_]
        by_sum = zip(self._effects, self._edges, terms + others[:, None], strict=True)
        table = np.sum(
            [effect[edges.searchsorted(x)].mean(axis=1) for effect, edges, x in by_sum], 0
        )
        return np.asarray(table - table[1:].mean(axis=0))

    def against(self, buckets: Array, references: Array, number: int) -> Array:
        """As `of`, but against one of some rows, whose results will be averaged."""
        n_starts = -(-self._n_starts // references.shape[1])
        start = self._block.terms_of(references[:, [number]], self._chosen)
        first_order = number * n_starts * len(self._chosen)
        return self._walk(buckets, start.repeat(n_starts, axis=1), first_order)

    def _walk(self, buckets: Array, starts: Array, first_order: int) -> Array:
        n_inputs, n_rows = buckets.shape
        values = np.zeros((n_rows, n_inputs, self._effects.shape[2]))
        n_starts = starts.shape[1]
        for sums in chunks_of(len(self._chosen), max(_CHUNK_VALUES // buckets.size, 1)):
            _add_steps(
                self._block.terms_of(buckets, self._chosen[sums]),
                starts[sums],
                self._orders,
                first_order + sums.start * n_starts,
                self._edges[sums],
                self._effects[sums],
                values,
            )
        return values / (2 * n_starts)


def _draw_buckets(n_buckets: Array, n_rows: int) -> Array:
    """Return ``[input, row]``: independent inputs, each spread evenly over its filled buckets."""
    ranks = [np.argsort(row_hashes(derive_key(i, "draws"), n_rows)) for i in range(len(n_buckets))]
    return (1 + (np.array(ranks) + 0.5) / n_rows * (n_buckets[:, None] - 1)).astype(np.uint8)


def _like_training_rows(terms: Array, edges: Array) -> Array:
    """Return drawn terms, ``[sum, row, input]``, moved to go together as the training rows' did.

    There each term had the mean 0, and their sum filled its buckets about equally. Terms that
    cancel would otherwise add up to sums that no row has.
    """
    terms = terms - terms.mean(axis=1, keepdims=True)
    for drawn, bounds in zip(terms, edges, strict=True):
        if len(bounds := bounds[np.isfinite(bounds)]) and (variances := drawn.var(axis=0)).any():
            sums = drawn.sum(axis=1)
            wanted = np.quantile(bounds, (sums.argsort().argsort() + 0.5) / len(sums))
            drawn += np.outer(wanted - wanted.mean() - sums, variances / variances.sum())
    return terms


@inlined
def _place(edges: Array, value: float) -> int:
    """Return the number of `edges` below `value`. They are padded to `MAX_BUCKETS`."""
    place = 0
    for step in (128, 64, 32, 16, 8, 4, 2, 1):
        place += step * (edges[np.uintp(place + step - 1)] < value)
    return place


@kernel
def _add_steps(
    terms: Array3[np.float64],
    starts: Array3[np.float64],
    orders: Array2[np.int64],
    first_order: int,
    edges: Array2[np.float64],
    effects: Array3[np.float64],
    values: Array3[np.float64],
) -> None:
    """Add to ``values[row, input, logit]`` each step from ``starts`` to ``terms[sum, row, input]``.

    The reverse order is the same walk from the row back to the start, whose steps count negated.
    """
    for feature in range(len(terms)):
        bounds = edges[feature]
        effect = effects[feature]
        for number in range(starts.shape[1]):
            start = starts[feature, number]
            order = orders[(first_order + feature * starts.shape[1] + number) % len(orders)]
            for row in range(terms.shape[1]):
                forth = 0.0
                back = 0.0
                for i in range(len(order)):
                    forth += start[i]
                    back += terms[feature, row, i]
                forth_place = _place(bounds, forth)
                back_place = _place(bounds, back)
                for i in order:
                    change = terms[feature, row, i] - start[i]
                    forth += change
                    back -= change
                    next_forth = _place(bounds, forth)
                    next_back = _place(bounds, back)
                    for k in range(values.shape[2]):
                        values[row, i, k] += effect[next_forth, k] - effect[forth_place, k]
                        values[row, i, k] += effect[back_place, k] - effect[next_back, k]
                    forth_place = next_forth
                    back_place = next_back
