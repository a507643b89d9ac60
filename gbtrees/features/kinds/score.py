"""Ridge scores: linear summaries of all features, for the oblique trends that trees fit slowly.

A score is stored as a term for each bucket of each input, so it is bounded, takes missing values
in its stride, and is the same for a row in any batch.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations, pairwise
from typing import Any

import numpy as np

from gbtrees.data.libraries import sparse
from gbtrees.data.stored import require_sound, take
from gbtrees.features.feature_set import Features
from gbtrees.features.kinds.kind import FeatureKind
from gbtrees.features.units import UNIT, Units
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import SCORE, compute_scores

SAMPLE_ROWS = 20_000

# Inputs and targets are rounded to whole numbers of these steps, which makes the sums of their
# products exact, whatever order BLAS adds them in.
_STEPS = 64
_TARGET_STEPS = 4096
_MAX_DEVIATIONS = 4
_MAX_CONTRASTED = 6  # up to this many classes get a score for each pair, rather than for each class
_COLUMNS_SHOWN = 3  # in a score's name
_PENALTIES = np.geomspace(0.1, 1e4, 21)


class Score(FeatureKind, code=SCORE):
    """Row `first` of `Features.terms`, or if `second` is `UNIT`, that one of `Features.units`."""

    is_blank_with_column = False

    def sources(self, features: Features, first: int, second: int) -> tuple[int, ...]:
        return ()  # it reads other features

    def store(self, features: Features, header: dict[str, Any], arrays: dict[str, Array]) -> None:
        arrays |= {"features/term_starts": features.term_starts, "features/terms": features.terms}
        arrays |= features.units.to_arrays() if features.units else {}

    def restore(
        self, features: Features, header: Mapping[str, Any], arrays: Mapping[str, Array]
    ) -> Features:
        starts = take(arrays, "features/term_starts", "int64", (None,))
        usual = np.cumsum([0, *features.n_buckets])[: max(len(starts), 1)]
        require_sound(np.array_equal(starts, usual), "the scores' terms do not fit their inputs")
        terms = take(arrays, "features/terms", "float32", (None, int(starts[-1])))
        is_score = features.definitions[:, 0] == SCORE
        require_sound(
            (is_score[1:] >= is_score[:-1]).all(), "a score comes before another kind of feature"
        )
        has_inputs = 0 < len(starts) - 1 <= (~is_score).sum()
        require_sound(has_inputs or not len(terms), "the scores' inputs are bad")
        units = Units.from_arrays(arrays, int((~is_score).sum()))
        expected = [[k, 0] for k in range(len(terms))]
        expected += [[k, UNIT] for k in range(units.loadings.shape[1] if units else 0)]
        are_in_turn = features.definitions[is_score, 1:].tolist() == expected
        require_sound(are_in_turn and np.isfinite(terms).all(), "the scores do not fit their terms")
        return replace(features, term_starts=starts, terms=terms, units=units)

    def is_sound(self, features: Features, first: int, second: int) -> bool:
        return True  # `restore` has matched each to its terms

    def name(self, features: Features, feature: int, shares: "sparse.csr_array") -> str:
        own = shares[[feature]].toarray()[0]
        largest = np.argsort(-own, kind="stable")[: np.count_nonzero(own)]
        names = [features.schema.columns[j].name for j in largest[:_COLUMNS_SHOWN]]
        _, first, second = features.definitions[feature]
        noun = "hidden unit" if second == UNIT else "linear score"
        noun += f" {first + 1}" * bool(second == UNIT or len(features.terms) > 1)
        return f"{noun} of {', '.join(names)}{', …' * (len(largest) > len(names))}"


def fit_terms(features: Features, buckets: Array, targets: Array, weights: Array | None) -> Array:
    """Return `Features.terms` that predict ``targets[k, row]`` from the leading features'
    `buckets`.
    """
    weights = np.ones(buckets.shape[1]) if weights is None else weights / weights.mean(dtype=float)
    edges = np.split(features.edges, features.edge_starts[1:-1])
    tables = [standardised(edges[j], column, weights) for j, column in enumerate(buckets)]
    inputs = np.array([table[column] for table, column in zip(tables, buckets, strict=True)])
    centered = targets - np.average(targets, axis=1, weights=weights)[:, None]
    roots = np.sqrt(weights)
    slopes = _ridge(np.rint(inputs * roots), np.rint(centered * roots * _TARGET_STEPS))
    if 2 < len(slopes) <= _MAX_CONTRASTED:
        slopes = np.array([a - b for a, b in combinations(slopes, 2)])
    # Coarse enough to hide the last bits, in which LAPACK builds differ.
    slopes = np.rint(slopes * 2**16) / 2**16
    terms = np.repeat(slopes, list(map(len, tables)), axis=1) * np.concatenate(tables) / _STEPS
    return np.ascontiguousarray(terms, np.float32)


def scores_of(buckets: Array, term_starts: Array, terms: Array) -> Array:
    values = np.empty((len(terms), buckets.shape[1]))
    compute_scores(
        term_starts, terms, np.arange(len(terms)), np.ascontiguousarray(buckets), 0, values
    )
    return values


def with_terms(features: Features, terms: Array, buckets: Array) -> Features:
    """Return `features` with other terms, and edges that part these rows' scores at the same ranks.

    A bag member trains on scores of its own, but predicts with those of `features`. At the same
    edges, the least shift between the two could move a tight cluster of rows across a split.
    """
    old, new = (scores_of(buckets, features.term_starts, one) for one in (features.terms, terms))
    edges = features.edges.copy()
    for k, starts in enumerate(pairwise(features.edge_starts[-len(terms) - 1 :])):
        own = slice(*starts)
        edges[own] = np.interp(edges[own], np.sort(old[k]), np.sort(new[k]), -np.inf, np.inf)
    return replace(features, terms=terms, edges=edges)


def count_scores(n_targets: int) -> int:
    """Return how many scores `fit_terms` gives."""
    return math.comb(n_targets, 2) if 2 < n_targets <= _MAX_CONTRASTED else n_targets


def standardised(edges: Array, column: Array, weights: Array) -> Array:
    """Return each bucket's standardised middle, in steps. A missing value is at the mean."""
    shares = np.bincount(column, weights, len(edges) + 2)[1:]
    finite = edges[np.isfinite(edges)]
    if np.count_nonzero(shares) < 2:
        return np.zeros(len(edges) + 2)
    if len(finite) < 2:
        middles = np.arange(len(shares), dtype=np.float64)
    else:
        edges = np.clip(edges, finite[0], finite[-1]) / abs(finite).max()
        bounds = np.concatenate([[2 * edges[0] - edges[1]], edges, [2 * edges[-1] - edges[-2]]])
        middles = (bounds[:-1] + bounds[1:]) / 2
    shares = shares / shares.sum()
    middles -= (middles * shares).sum()
    middles /= np.sqrt((middles**2 * shares).sum()) or 1
    return np.concatenate([[0], np.rint(middles.clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS) * _STEPS)])


def _ridge(inputs: Array, targets: Array) -> Array:
    """Slopes ``[target, input]``, at the penalty that generalised cross-validation prefers."""
    spectrum, vectors = np.linalg.eigh(inputs @ inputs.T / _STEPS**2)
    projected = vectors.T @ (inputs @ targets.T) / (_STEPS * _TARGET_STEPS)
    spectrum, penalties = spectrum.clip(0), _PENALTIES[:, None]
    explained = (
        (projected**2).sum(axis=1) * (spectrum + 2 * penalties) / (spectrum + penalties) ** 2
    )
    errors = (targets**2).sum() / _TARGET_STEPS**2 - explained.sum(axis=1)
    freedom = inputs.shape[1] - 1 - (spectrum / (spectrum + penalties)).sum(axis=1)
    penalty = _PENALTIES[np.argmin(np.where(freedom > 1, errors / freedom.clip(1) ** 2, np.inf))]
    return (vectors @ (projected / (spectrum + penalty)[:, None])).T
