"""Learning a column's text model: its vocabulary, and ridge regressions on TF-IDF vectors.

A training row must not be scored by a regression that has seen its target. So the rows are dealt
into folds, and each fold is scored by the regression of the others. New rows get their mean. All
work is done once for each distinct text.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, stats

from gbtrees.data import tokens
from gbtrees.data.slices import PerSlice
from gbtrees.data.support import supported
from gbtrees.data.text import LARGEST, Text, first_numbers
from gbtrees.ops.arrays import Array

N_FOLDS = 5

_MOST_TOKENS, _MOST_WEIGHTS = 60_000, 300_000
_LONGEST_SHORT_TEXT = 150  # characters on average, for runs of them to be tokens too
_PENALTIES, _N_STEPS = (16.0, 4.0, 1.0, 0.25), 10
_IDF_STEPS, _WEIGHT_STEPS = 16, 1 << 16  # to which they are rounded
_MOST_FLAGS, _FEWEST_FLAG_ROWS = {"words": 8, "characters": 8, "tags": 32}, 20
_FLAG_MARGIN = 6.0  # squared standard errors, beyond the most that chance gives
_TESTED_TEXTS = 10_000
# Standard errors, by which a column must tell of the target. Most short texts that never repeat are
# ids, and prose seldom is.
_LEAST_EVIDENCE, _LEAST_EVIDENCE_OF_PROSE, _PROSE_WORDS = 4.0, 2.0, 5


class TextRows(NamedTuple):
    """Some training rows that have a text."""

    texts: Sequence[str]  # distinct
    codes: Array  # of each row's text
    targets: Array  # ``[row, statistic]``, standardised
    weights: Array
    support: Array | None  # as `Dataset.support_weights`
    folds: Array

    def take(self, rows: Array) -> "TextRows":
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        support = None if self.support is None else self.support[rows]
        texts = [self.texts[i] for i in used.tolist()]
        return TextRows(
            texts, codes, self.targets[rows], self.weights[rows], support, self.folds[rows]
        )


class LearnedText(NamedTuple):
    text: Text
    fold_weights: Array  # ``[fold, score, token]``: like `Text.weights`, but without that fold


def tells_of_target(rows: TextRows) -> bool:
    """Return whether the words of some texts say anything about the targets of other texts."""
    lots = np.random.default_rng(0).permutation(len(rows.texts))
    rows = rows._replace(folds=lots[rows.codes] % N_FOLDS)
    rows = rows.take(np.flatnonzero(lots[rows.codes] < _TESTED_TEXTS))
    totals = np.bincount(rows.codes, rows.weights)
    means = _sums_by_text(rows, rows.targets * rows.weights[:, None]) / totals[:, None]
    means -= means.mean(axis=0)
    each = np.arange(len(means))
    rows = TextRows(
        rows.texts, each, means / means.std().clip(1e-12), np.ones(len(each)), None, each % N_FOLDS
    )
    if (found := _vectors(rows, _style_of(rows.texts))) is None:
        return False
    scores = _fit_folds(found[1], rows, _PENALTIES[1:2])[1]
    evidence = max(_evidence(own, target) for own, target in zip(scores.T, means.T, strict=True))
    numbers = first_numbers(rows.texts)
    if (has_number := ~np.isnan(numbers)).any():
        ranks = stats.rankdata(numbers[has_number])
        evidence = max(evidence, *(abs(_evidence(ranks, one)) for one in means[has_number].T))
    is_prose = np.mean([text.count(" ") + 1 for text in rows.texts]) >= _PROSE_WORDS
    least = _LEAST_EVIDENCE_OF_PROSE if is_prose else _LEAST_EVIDENCE
    return bool(evidence > least + np.log(means.shape[1]) / 3)


def learn_text(rows: TextRows, are_tags: bool) -> LearnedText | None:
    """Return the text model, or None if no token occurs in two rows."""
    if (found := _vectors(rows, "tags" if are_tags else _style_of(rows.texts))) is None:
        return None
    text, vectors = found
    slopes = _fit_folds(vectors, rows, _PENALTIES)[0]
    slopes = np.moveaxis(slopes, 0, 2) * np.sqrt(text.squares) * _WEIGHT_STEPS
    by_fold, mean = (
        np.rint(one).clip(-LARGEST, LARGEST).astype(np.int64)
        for one in (slopes, slopes.mean(axis=0))
    )
    flags = _telling_words(text, vectors, rows)
    return LearnedText(
        Text(text.style, text.alphabet, text.hashes, text.squares, mean, flags), by_fold
    )


def _style_of(texts: Sequence[str]) -> tokens.Style:
    return "characters" if sum(map(len, texts)) <= _LONGEST_SHORT_TEXT * len(texts) else "words"


def _evidence(signs: Array, target: Array) -> float:
    """Return the correlation of two vectors, in standard errors."""
    products = (signs - signs.mean()) * (target - target.mean())
    return float(products.sum() / (np.sqrt((products**2).sum()) or np.inf))


def _vectors(rows: TextRows, style: tokens.Style) -> tuple[Text, sparse.csr_array] | None:
    """Return a model with no weights yet, and each text's TF-IDF vector under its vocabulary."""
    texts, chunks = rows.texts, list(tokens.chunks_of(rows.texts))
    letters = [tokens.distinct_pairs(*tokens.code_points(texts[chunk])[::-1]) for chunk in chunks]
    points = _supported_items(rows, chunks, letters)[0]
    alphabet = tokens.alphabet_of([chr(point) for point in points.tolist()], style)
    table = tokens.code_table(alphabet)
    found = (tokens.tokenize(texts[chunk], table, style) for chunk in chunks)
    pairs = [tokens.distinct_pairs(one.texts, one.hashes) for one in found]
    hashes, presence = _supported_items(rows, chunks, pairs)
    if not len(hashes):
        return None
    n_texts = np.bincount(presence.indices, minlength=len(hashes))
    size = min(_MOST_TOKENS, _MOST_WEIGHTS // rows.targets.shape[1])
    kept = np.lexsort((hashes, -n_texts))[:size]
    kept = kept[np.argsort(hashes[kept])]
    idf = 1 + np.log((1 + len(texts)) / (1 + n_texts[kept]))
    squares = np.rint((idf * _IDF_STEPS) ** 2).astype(np.int64)
    vectors = presence[:, kept]
    norms = np.sqrt((vectors @ squares.astype(np.float64)).clip(1))
    sizes = np.sqrt(squares)[vectors.indices] / np.repeat(norms, np.diff(vectors.indptr))
    vectors.data = sizes.astype(np.float32)
    return Text(
        style, alphabet, hashes[kept], squares, np.empty((0, len(kept)), np.int64), {}
    ), vectors


def _supported_items(
    rows: TextRows, chunks: list[slice], pairs: list[tuple[Array, Array]]
) -> tuple[Array, sparse.csr_array]:
    """Return the items that two rows have, and ``[text, item]``: 1 where a text has one.

    `pairs` holds, for each chunk of the texts, the numbers of some texts and the items in them.
    """
    owners = np.concatenate([c.start + own for c, (own, _) in zip(chunks, pairs, strict=True)])
    places, items = pd.factorize(np.concatenate([items for _, items in pairs]))
    starts = np.append(0, np.cumsum(np.bincount(owners, minlength=len(rows.texts))))
    shape, ones = (len(rows.texts), len(items)), np.ones(len(places), np.float32)
    presence = sparse.csr_array((ones, places.astype(np.int32), starts), shape)
    if rows.support is None:
        is_kept = presence.T @ np.bincount(rows.codes).astype(np.float32) > 1
    else:
        by_row = presence[rows.codes]
        weights = np.repeat(rows.support, np.diff(by_row.indptr))
        is_kept = supported(PerSlice.of(by_row.indices), PerSlice.of(weights), len(items))
    return items[is_kept], presence[:, is_kept]


def _sums_by_text(rows: TextRows, values: Array) -> Array:
    return np.column_stack([np.bincount(rows.codes, own, len(rows.texts)) for own in values.T])


def _fit_folds(
    vectors: sparse.csr_array, rows: TextRows, penalties: Sequence[float]
) -> tuple[Array, Array]:
    """Return slopes ``[token, fold, statistic]``, and each row's scores by its own fold's.

    The penalty is lowered for as long as that makes those scores better.
    """
    (n_texts, n_tokens), width = vectors.shape, rows.targets.shape[1]
    weights = (rows.folds[:, None] != np.arange(N_FOLDS)) * rows.weights[:, None]
    totals = np.repeat(_sums_by_text(rows, weights), width, axis=1).astype(np.float32)
    sums = np.hstack([_sums_by_text(rows, rows.targets * own[:, None]) for own in weights.T])
    right = vectors.T @ sums.astype(np.float32)
    diagonal = vectors.power(2).T @ totals
    slopes, best, least = np.zeros_like(right), None, np.inf
    for penalty in penalties:
        slopes = _solve(vectors, totals, penalty, right, slopes, diagonal + penalty)
        scores = (vectors @ slopes).reshape(n_texts, N_FOLDS, width)[rows.codes, rows.folds]
        error = (((scores - rows.targets) ** 2).sum(axis=1) * rows.weights).sum()
        if best is not None and not error < least:
            break
        best, least = (slopes.reshape(n_tokens, N_FOLDS, width), scores), error
    assert best is not None
    return best


def _solve(
    vectors: sparse.csr_array,
    weights: Array,
    penalty: float,
    right: Array,
    start: Array,
    diagonal: Array,
) -> Array:
    """Take conjugate-gradient steps on a ridge regression for each column of `right` at once."""

    def product(slopes: Array) -> Array:
        return vectors.T @ (weights * (vectors @ slopes)) + penalty * slopes

    def dots(a: Array, b: Array) -> Array:
        return np.einsum("ij,ij->j", a, b).clip(1e-30)

    slopes, residual = start.copy(), right - product(start)
    direction = residual / diagonal
    size = dots(residual, direction)
    for _ in range(_N_STEPS):
        change = product(direction)
        step = size / dots(direction, change)
        slopes += step * direction
        residual -= step * change
        scaled = residual / diagonal
        size, last = dots(residual, scaled), size
        direction = scaled + size / last * direction
    return slopes


def _telling_words(text: Text, vectors: sparse.csr_array, rows: TextRows) -> dict[str, int]:
    """Return the common words that say most about the target, or else the commonest tags."""
    presence = vectors.astype(bool).astype(np.float32)
    counts = presence.T @ np.bincount(rows.codes).astype(np.float32)
    sums = presence.T @ _sums_by_text(rows, rows.targets - rows.targets.mean(axis=0))
    strengths = (sums**2).max(axis=1) / (counts * (1 - counts / len(rows.codes))).clip(1)
    # They are chosen on all rows, so one that chance could have put ahead would be a leak.
    n_copies = (
        1 if rows.support is None else len(rows.codes) / (np.count_nonzero(rows.support) or 1)
    )
    strengths[strengths < n_copies * (2 * np.log(sums.size) + _FLAG_MARGIN)] = 0
    strengths = (
        np.maximum(strengths, counts / len(rows.codes)) if text.style == "tags" else strengths
    )
    strengths[(counts < _FEWEST_FLAG_ROWS) | (counts == len(rows.codes))] = 0
    some = rows.texts[:: len(rows.texts) // 2_000 + 1]
    found = text.tokenize(some)
    n_words = found.spans.shape[1]  # the first tokens are the words
    places, firsts = np.unique(text.places(found.hashes[:n_words]), return_index=True)
    strengths = np.where(places >= 0, strengths[places], 0)
    chosen = [
        i for i in np.argsort(-strengths, kind="stable")[: _MOST_FLAGS[text.style]] if strengths[i]
    ]
    words = (some[found.texts[firsts[i]]][slice(*found.spans[:, firsts[i]])] for i in chosen)
    return {word.lower(): int(places[i]) for word, i in zip(words, chosen, strict=True)}
