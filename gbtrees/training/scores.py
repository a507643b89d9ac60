"""Ridge scores: linear summaries of all features, for the oblique trends that trees fit slowly."""

from dataclasses import replace
from itertools import combinations

import numpy as np
from scipy import linalg

from gbtrees.data.edges import edges_of
from gbtrees.data.features import Features, append_features
from gbtrees.ops.buckets import Array
from gbtrees.ops.features import SCORE, compute_scores
from gbtrees.training.knobs import K

_STEPS = 64  # per standard deviation. Whole numbers make the sums of products exact, in any order


def with_scores(
    features: Features, buckets: Array, targets: Array, weights: Array | None, max_bins: int
) -> Features:
    """Add scores that predict ``targets[k, row]`` from ``buckets[feature, row]``."""
    terms = fit_terms(features, buckets, targets)[0]
    term_starts = np.cumsum([0, *features.n_buckets[: len(buckets)]], dtype=np.int64)
    scores, values = np.arange(len(terms)), np.empty((len(terms), buckets.shape[1]))
    compute_scores(term_starts, terms, scores, buckets, 0, values)
    return append_features(
        replace(features, term_starts=term_starts, terms=terms),
        [(SCORE, int(score), 0) for score in scores],
        [edges_of(score, min(max_bins, K.score_bins if len(terms) > 1 else 255)) for score in values],
    )


def fit_terms(features, buckets, targets):
    edges = np.split(features.edges, features.edge_starts[1:-1])
    tables = [_standardised(*pair) for pair in zip(edges, buckets, strict=False)]
    inputs = np.array([table[column] for table, column in zip(tables, buckets, strict=False)])
    def fit(inputs, targets):
        coefficients = _ridge(inputs, targets, None)
        if 2 < len(coefficients) <= K.pair_classes:
            coefficients = np.array([a - b for a, b in combinations(coefficients, 2)] + list(coefficients) * K.pair_both)
        return coefficients
    coefficients = fit(inputs, targets)
    loo = None
    if K.loo:
        loo = np.empty((len(coefficients), inputs.shape[1]))
        fold = np.arange(inputs.shape[1]) % K.loo
        for f in range(K.loo):
            loo[:, fold == f] = fit(inputs[:, fold != f], targets[:, fold != f]) @ inputs[:, fold == f]
    terms = np.repeat(coefficients, list(map(len, tables)), axis=1) * np.concatenate(tables)
    return np.ascontiguousarray(terms, np.float32), loo


def _standardised(edges: Array, column: Array) -> Array:
    """A whole number for each bucket: its place between the edges, standardised; 0 for missing."""
    counts = np.bincount(column, minlength=len(edges) + 2)[1:]
    finite = edges[np.isfinite(edges)]
    if np.count_nonzero(counts) < 2:
        return np.zeros(len(edges) + 2)
    if len(finite) < 2:
        centers = np.arange(len(counts), dtype=np.float64)
    else:
        edges = np.clip(edges, finite[0], finite[-1]) / abs(finite).max()
        bounds = np.concatenate([[2 * edges[0] - edges[1]], edges, [2 * edges[-1] - edges[-2]]])
        centers = (bounds[:-1] + bounds[1:]) / 2
    centers = centers - np.average(centers, weights=counts)
    deviation = np.sqrt(np.average(centers**2, weights=counts)) or 1
    return np.concatenate([[0], np.rint(np.clip(centers / deviation, -K.clip, K.clip) * _STEPS)])


def _ridge(inputs: Array, targets: Array, weights: Array | None) -> Array:
    n_rows = inputs.shape[1]
    inputs = inputs - np.rint(inputs.mean(axis=1, keepdims=True))
    targets = np.rint((targets - targets.mean(axis=1, keepdims=True, dtype=np.float64)) * 2**12)
    gram, moments = inputs @ inputs.T / _STEPS**2, inputs @ targets.T / _STEPS / 2**12
    if K.lda and len(targets) > 2:
        counts = (targets > 0).sum(axis=1).clip(1)
        gram = gram - (moments / counts) @ moments.T
        moments = moments / counts * n_rows
    values, vectors = linalg.eigh(gram)
    values = values.clip(0)
    projected = vectors.T @ moments
    if K.lda and len(targets) > 2:
        alpha = K.lda
    else:  # generalised cross-validation
        alphas = np.geomspace(0.1, 1e4, 21)[:, None]
        squares, total = (projected**2).sum(axis=1), (targets**2).sum() / 2**24
        errors = total - (squares * (values + 2 * alphas) / (values + alphas) ** 2).sum(axis=1)
        freedom = n_rows - 1 - (values / (values + alphas)).sum(axis=1)
        alpha = alphas[np.argmin(errors / freedom.clip(1e-9) ** 2), 0] * K.alpha
    return (vectors @ (projected / (values + alpha)[:, None])).T / _STEPS
