"""Ridge scores: linear summaries of other features, for the oblique trends that trees fit slowly.

A score is stored as a term for each bucket of each input, so it is bounded, takes missing values
in its stride, and is the same for a row in any batch.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Self

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.stored import require_sound, take
from gbtrees.features.block import (
    BucketBlock,
    BucketInputs,
    FeatureRows,
    FeatureSettings,
    NewFeatures,
)
from gbtrees.features.edges import STANDARD_STEPS, edges_of, standard_scores
from gbtrees.features.expressions import Expression, Expressions
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import compute_scores

# Targets are rounded to whole steps, as the inputs are. The sums of their products are then exact,
# whatever order BLAS adds them in.
_TARGET_STEPS = 4096
# Up to this many classes get a score for each pair, rather than for each class. Stored models are
# checked against this.
_MAX_CONTRASTED = 6


@dataclass(frozen=True, eq=False)
class RidgeScores(BucketBlock):
    """A ridge regression on the inputs for each target, class or pair of classes."""

    kind = "ridge"
    reads_targets = True
    is_sum = True

    term_starts: Array  # int64 [n_inputs + 1]
    terms: Array  # float32 [score, term_starts[-1]]: the term for each bucket of each input
    # float64 [score]: between its outermost edges, past which trees see no difference.
    spans: Array

    @classmethod
    def learn_from(cls, rows: FeatureRows, inputs: BucketInputs) -> list[NewFeatures]:
        """Return scores of the leading features, unless the rows have few distinct ones.

        Trees would then single out a kind of row by its exact score, which differs a little
        between the fit of each member and the final one.
        """
        block = cls._regress(rows, inputs)[0]
        values = inputs.buckets.join(lambda buckets: block.compute(buckets), axis=1)
        if len(np.unique(values[0])) * rows.settings.most_rows_per_score < len(rows):
            return []
        max_bins = rows.max_bins
        if len(block) > 1:
            max_bins = min(max_bins, rows.settings.coarse_bins)
        edges = [edges_of(score, max_bins) for score in values]
        spans = np.array([x[-1] - x[0] if len(x) > 1 else np.inf for x in edges])
        return [NewFeatures(replace(block, spans=spans), edges)]

    def for_training(
        self, rows: FeatureRows, inputs: BucketInputs, edges: list[Array]
    ) -> NewFeatures:
        """The new edges part the rows at the same ranks as the old did.

        A bag member trains on scores of its own, but predicts with the shared ones. At the same
        edges, the least shift between the two could move a tight cluster of rows across a split.
        """
        block, sample = self._regress(rows, inputs)
        old_scores = np.sort(self.compute(sample))
        new_scores = np.sort(block.compute(sample))
        moved = [
            np.interp(score_edges, old, new, left=-np.inf, right=np.inf)
            for score_edges, old, new in zip(edges, old_scores, new_scores, strict=True)
        ]
        return NewFeatures(block, moved)

    @classmethod
    def _regress(cls, rows: FeatureRows, inputs: BucketInputs) -> tuple[Self, Array]:
        """Return the block, and the sample of the inputs' buckets that it was fitted on."""
        n_inputs = len(inputs.edges)
        chosen, targets, weights = rows.regression_sample()
        sample = inputs.buckets.join(lambda buckets, some: buckets[:n_inputs, some], chosen, axis=1)
        # An input that is always missing gets no terms.
        sample = np.ascontiguousarray(sample * inputs.is_free[:, None])
        terms = _fit_terms(sample, inputs.edges, targets, weights, rows.settings)
        term_starts = np.cumsum([0, *(len(edges) + 2 for edges in inputs.edges)], dtype=np.int64)
        spans = np.full(len(terms), np.inf)
        return cls(np.arange(n_inputs), term_starts, terms, spans), sample

    def __len__(self) -> int:
        return len(self.terms)

    def compute(self, buckets: Array) -> Array:
        values = np.empty((len(self.terms), buckets.shape[1]))
        compute_scores(self.term_starts, self.terms, buckets, values)
        return values

    def express(self, ops: Expressions, chosen: Array) -> Expression:
        return ops.sum_by_bucket(
            self.inputs, np.split(self.terms[chosen].T, self.term_starts[1:-1])
        )

    def terms_of(self, buckets: Array, chosen: Array) -> Array:
        return np.ascontiguousarray(
            self.terms[chosen][:, self.term_starts[:-1] + buckets.T], np.float64
        )

    def input_strengths(self) -> Array:
        starts = self.term_starts[:-1]
        highs = np.maximum.reduceat(self.terms, starts, 1)
        lows = np.minimum.reduceat(self.terms, starts, 1)
        # Inputs that cancel each have terms far beyond the range of their sum.
        return np.asarray(np.minimum(highs - lows, self.spans[:, None]), np.float32)

    def describe(self, schema: Schema, feature: int) -> str:
        return f"linear score {feature + 1}" if len(self) > 1 else "linear score"

    def fits_targets(self, n_statistics: int) -> bool:
        is_contrasted = 2 < n_statistics <= _MAX_CONTRASTED
        return len(self) == (math.comb(n_statistics, 2) if is_contrasted else n_statistics)

    def fits_inputs(self, n_buckets: Array) -> bool:
        are_leading = self.inputs[-1] == len(self.inputs) - 1
        return are_leading and np.array_equal(self.term_starts, np.cumsum([0, *n_buckets]))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema) -> Self:
        inputs = take(arrays, "inputs", "int64", (None,))
        term_starts = take(arrays, "term_starts", "int64", (len(inputs) + 1,))
        terms = take(arrays, "terms", "float32", (None, int(term_starts[-1])))
        require_sound(np.isfinite(terms).all(), "a score's term is infinite")
        spans = np.full(len(terms), np.inf)
        if "spans" in arrays:  # earlier files have none
            spans = take(arrays, "spans", "float64", (len(terms),))
        require_sound((spans > 0).all(), "a score's span is not positive")
        return cls(inputs, term_starts, terms, spans)


def _fit_terms(
    buckets: Array,
    edges: list[Array],
    targets: Array,
    weights: Array | None,
    settings: FeatureSettings,
) -> Array:
    """Return the terms that predict ``targets[k, row]`` from ``buckets[input, row]``."""
    weights = np.ones(buckets.shape[1]) if weights is None else weights / weights.mean(dtype=float)
    tables = [standard_scores(edges[i], buckets[i], weights) for i in range(len(edges))]
    inputs = np.array([table[column] for table, column in zip(tables, buckets, strict=True)])
    centered = targets - np.average(targets, axis=1, weights=weights)[:, None]
    roots = np.sqrt(weights)
    slopes = _solve_ridge(
        inputs=np.rint(inputs * roots),
        targets=np.rint(centered * roots * _TARGET_STEPS),
        penalties=np.geomspace(settings.least_ridge_penalty, settings.most_ridge_penalty, 21),
    )
    if 2 < len(slopes) <= _MAX_CONTRASTED:
        slopes = np.array([first - second for first, second in combinations(slopes, 2)])
    # Coarse enough to hide the last bits, in which LAPACK builds differ.
    slopes = np.rint(slopes * 2**16) / 2**16
    terms = np.repeat(slopes, list(map(len, tables)), axis=1) * np.concatenate(tables)
    return np.ascontiguousarray(terms / STANDARD_STEPS, np.float32)


def _solve_ridge(inputs: Array, targets: Array, penalties: Array) -> Array:
    """Return slopes ``[target, input]``, at the penalty that generalised cross-validation picks."""
    spectrum, vectors = np.linalg.eigh(inputs @ inputs.T / STANDARD_STEPS**2)
    spectrum = spectrum.clip(0)
    projected = vectors.T @ (inputs @ targets.T) / (STANDARD_STEPS * _TARGET_STEPS)
    shifted = spectrum + penalties[:, None]
    explained = (projected**2).sum(axis=1) * (spectrum + 2 * penalties[:, None]) / shifted**2
    errors = (targets**2).sum() / _TARGET_STEPS**2 - explained.sum(axis=1)
    freedom = inputs.shape[1] - 1 - (spectrum / shifted).sum(axis=1)
    best = np.argmin(np.where(freedom > 1, errors / freedom.clip(1) ** 2, np.inf))
    return (vectors @ (projected / shifted[best, :, None])).T
