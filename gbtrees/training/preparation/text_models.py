"""Learning a column's text model: its vocabulary, and ridge regressions on TF-IDF vectors.

A training row must not be scored by a regression that has seen its target. So the rows are dealt
into folds, and each fold is scored by the regression of the others. New rows get their mean. All
work is done once for each distinct text.

Where texts repeat, as names do, each but the commonest has all its rows in one fold. The score is
then what the words say of a new text, and the column's levels tell the history of a known one.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from gbtrees.data.libraries import sparse
from gbtrees.data.slices import PerSlice, supported
from gbtrees.data.text import (
    LARGEST,
    Style,
    Text,
    alphabet_of,
    chunks_of,
    code_points,
    code_table,
    distinct_pairs,
    first_numbers,
    tokenize,
)
from gbtrees.ops.arrays import Array
from gbtrees.training.tuning import TextSettings

_DIGITS = re.compile(r"[0-9]+")
_FRACTION = re.compile(r"[0-9]\.[0-9]")
_PREFIXED = re.compile(r"[^0-9]+[0-9]+")
_IDF_STEPS = 16  # to which they are rounded
_WEIGHT_STEPS = 1 << 16


class TextRows(NamedTuple):
    """Some training rows that have a text."""

    texts: Sequence[str]  # distinct
    codes: Array  # of each row's text
    targets: Array  # ``[row, statistic]``, standardised
    weights: Array
    support: Array | None  # as `Part.support_weights`
    folds: Array
    settings: TextSettings
    are_names: bool = False  # the texts repeat, and each is in one fold

    def take(self, rows: Array) -> "TextRows":
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        return self._replace(
            texts=[self.texts[i] for i in used.tolist()],
            codes=codes,
            targets=self.targets[rows],
            weights=self.weights[rows],
            support=None if self.support is None else self.support[rows],
            folds=self.folds[rows],
        )

    @property
    def some_texts(self) -> Sequence[str]:
        return self.texts[:: len(self.texts) // 2_000 + 1]


class LearnedText(NamedTuple):
    """A text model, and those that score its own training rows."""

    text: Text
    fold_weights: Array  # ``[fold, score, token]``: like `Text.weights`, but without that fold
    is_kept_whole: Array | None = None  # bool [level]: whether all its rows are in one fold


def tells_of_target(rows: TextRows) -> bool:
    """Return whether the words of some texts say anything about the targets of other texts."""
    settings = rows.settings
    lots = np.random.default_rng(0).permutation(len(rows.texts))
    skips_digits = _are_serial_numbers(rows)
    rows = rows.take(np.flatnonzero(lots[rows.codes] < settings.tested_texts))
    totals = np.bincount(rows.codes, rows.weights)
    means = _sums_by_text(rows, rows.targets * rows.weights[:, None]) / totals[:, None]
    means -= means.mean(axis=0)
    rows = rows._replace(  # one for each text
        codes=np.arange(len(means)),
        targets=means / means.std().clip(1e-12),
        weights=np.ones(len(means)),
        support=None,
        folds=np.arange(len(means)) % settings.n_folds,
    )
    if (vectorized := _vectorize(rows, _style_of(rows), skips_digits)) is None:
        return False
    scores = _fit_folds(vectorized[1], rows, settings.penalties[1:2])[1]
    evidence = max(map(_evidence, scores.T, means.T))
    numbers = first_numbers(rows.texts)
    if (has_number := ~np.isnan(numbers)).any() and vectorized[0].reads_digits:
        ranks = pd.Series(numbers[has_number]).rank().to_numpy(copy=True)
        evidence = max(evidence, *(abs(_evidence(ranks, y)) for y in means[has_number].T))
    is_prose = np.mean([text.count(" ") + 1 for text in rows.texts]) >= settings.prose_words
    least = settings.least_evidence_of_prose if is_prose else settings.least_evidence
    return bool(evidence > least + np.log(means.shape[1]) / 3)


def learn_text(rows: TextRows, are_tags: bool) -> LearnedText | None:
    """Return the text model, or None if no token occurs in two rows."""
    style = "tags" if are_tags else _style_of(rows)
    if (vectorized := _vectorize(rows, style, not are_tags and _are_serial_numbers(rows))) is None:
        return None
    if rows.are_names:  # the rows of one name are hardly more evidence on its words than one is
        repeats = np.bincount(rows.codes)[rows.codes] - 1
        rows = rows._replace(
            weights=rows.weights / (1 + rows.settings.likeness_of_repeats * repeats)
        )
    text, vectors = vectorized
    slopes = _fit_folds(vectors, rows, rows.settings.penalties)[0]
    slopes = np.moveaxis(slopes, 0, 2) * np.sqrt(text.squares) * _WEIGHT_STEPS
    flags = _telling_words(text, vectors, rows)
    weights = _to_whole_steps(slopes.mean(axis=0))
    text = replace(text, weights=weights, flags=flags)
    return LearnedText(text, _to_whole_steps(slopes))


def _are_serial_numbers(rows: TextRows) -> bool:
    """Return whether the texts are a few prefixes with a counter, such as "PT-00017".

    A counter says only when a row was entered, and new rows are beyond all that training has seen.
    """
    settings = rows.settings
    texts = rows.some_texts
    if len({_DIGITS.sub("", text) for text in texts}) > settings.most_prefixes * len(texts):
        return False
    if any(map(_FRACTION.search, texts)):
        return False
    if any(" " in text for text in texts) and not all(map(_PREFIXED.fullmatch, texts)):
        return False
    if len(rows.texts) >= settings.most_distinct_names * len(rows.codes):
        return True
    # Codes that repeat, as postcodes do, are counted only if they have a prefix and few gaps.
    if not all(map(_PREFIXED.fullmatch, texts)):
        return False
    numbers = np.sort(np.abs(first_numbers(rows.texts)))
    gaps = np.diff(numbers)
    are_narrow = (gaps > 0) & (gaps <= settings.widest_serial_gap)
    return bool(are_narrow.mean() > settings.least_narrow_gaps)


def _to_whole_steps(slopes: Array) -> Array:
    return np.rint(slopes).clip(-LARGEST, LARGEST).astype(np.int64)


def _style_of(rows: TextRows) -> Style:
    is_short = sum(map(len, rows.texts)) <= rows.settings.longest_short_text * len(rows.texts)
    return "characters" if is_short else "words"


def _evidence(signs: Array, target: Array) -> float:
    """Return the correlation of two vectors, in standard errors."""
    products = (signs - signs.mean()) * (target - target.mean())
    return float(products.sum() / (np.sqrt((products**2).sum()) or np.inf))


def _vectorize(
    rows: TextRows, style: Style, skips_digits: bool
) -> tuple[Text, sparse.csr_array] | None:
    """Return a model with no weights yet, and each text's TF-IDF vector under its vocabulary."""
    texts = rows.texts
    chunks = list(chunks_of(texts))
    letters = [distinct_pairs(*code_points(texts[chunk])[::-1]) for chunk in chunks]
    points = _supported_items(rows, chunks, letters)[0]
    alphabet = alphabet_of([chr(point) for point in points.tolist()], style)
    if skips_digits:
        alphabet = {letter: code for letter, code in alphabet.items() if not letter.isdigit()}
    table = code_table(alphabet)
    by_chunk = (tokenize(texts[chunk], table, style) for chunk in chunks)
    pairs = [distinct_pairs(chunk.texts, chunk.hashes) for chunk in by_chunk]
    hashes, presence = _supported_items(rows, chunks, pairs)
    if rows.are_names and style != "tags":  # a token of one name would only memorise it
        is_shared = np.bincount(presence.indices, minlength=len(hashes)) > 1
        hashes = hashes[is_shared]
        presence = presence[:, is_shared]
    if not len(hashes):
        return None
    n_texts = np.bincount(presence.indices, minlength=len(hashes))
    size = min(rows.settings.most_tokens, rows.settings.most_weights // rows.targets.shape[1])
    kept = np.lexsort((hashes, -n_texts))[:size]
    kept = kept[np.argsort(hashes[kept])]
    idf = 1 + np.log((1 + len(texts)) / (1 + n_texts[kept]))
    squares = np.rint((idf * _IDF_STEPS) ** 2).astype(np.int64)
    vectors = presence[:, kept]
    norms = np.sqrt((vectors @ squares.astype(np.float64)).clip(1))
    sizes = np.sqrt(squares)[vectors.indices] / np.repeat(norms, np.diff(vectors.indptr))
    vectors.data = sizes.astype(np.float32)
    no_weights = np.empty((0, len(kept)), np.int64)
    return Text(style, alphabet, hashes[kept], squares, weights=no_weights, flags={}), vectors


def _supported_items(
    rows: TextRows, chunks: list[slice], pairs: list[tuple[Array, Array]]
) -> tuple[Array, sparse.csr_array]:
    """Return the items that two rows have, and ``[text, item]``: 1 where a text has one.

    `pairs` holds, for each chunk of the texts, the numbers of some texts and the items in them.
    """
    owners = np.concatenate([c.start + pair[0] for c, pair in zip(chunks, pairs, strict=True)])
    places, items = pd.factorize(np.concatenate([items for _, items in pairs]))
    starts = np.append(0, np.cumsum(np.bincount(owners, minlength=len(rows.texts))))
    shape = (len(rows.texts), len(items))
    ones = np.ones(len(places), np.float32)
    presence = sparse.csr_array((ones, places.astype(np.int32), starts), shape)
    if rows.support is None:
        is_kept = presence.T @ np.bincount(rows.codes).astype(np.float32) > 1
    else:
        by_row = presence[rows.codes]
        weights = np.repeat(rows.support, np.diff(by_row.indptr))
        is_kept = supported(PerSlice.of(by_row.indices), PerSlice.of(weights), len(items))
    return items[is_kept], presence[:, is_kept]


def _sums_by_text(rows: TextRows, values: Array) -> Array:
    return np.column_stack([np.bincount(rows.codes, x, len(rows.texts)) for x in values.T])


def _fit_folds(
    vectors: sparse.csr_array, rows: TextRows, penalties: Sequence[float]
) -> tuple[Array, Array]:
    """Return slopes ``[token, fold, statistic]``, and each row's scores by its own fold's.

    The penalty is lowered for as long as that makes those scores better.
    """
    n_texts, n_tokens = vectors.shape
    n_folds = rows.settings.n_folds
    width = rows.targets.shape[1]
    weights = (rows.folds[:, None] != np.arange(n_folds)) * rows.weights[:, None]
    totals = np.repeat(_sums_by_text(rows, weights), width, axis=1).astype(np.float32)
    sums = np.hstack([_sums_by_text(rows, rows.targets * fold[:, None]) for fold in weights.T])
    right = vectors.T @ sums.astype(np.float32)
    diagonal = vectors.power(2).T @ totals
    slopes = np.zeros_like(right)
    best = None
    least_error = np.inf
    for penalty in penalties:
        slopes = _solve(vectors, totals, penalty, right, slopes, diagonal, rows.settings.n_steps)
        scores = (vectors @ slopes).reshape(n_texts, n_folds, width)[rows.codes, rows.folds]
        error = (((scores - rows.targets) ** 2).sum(axis=1) * rows.weights).sum()
        if best is not None and not error < least_error:
            break
        best = (slopes.reshape(n_tokens, n_folds, width), scores)
        least_error = error
    assert best is not None
    return best


def _solve(
    vectors: sparse.csr_array,
    weights: Array,
    penalty: float,
    right: Array,
    start: Array,
    diagonal: Array,
    n_steps: int,
) -> Array:
    """Take conjugate-gradient steps on a ridge regression for each column of `right` at once."""

    def product(slopes: Array) -> Array:
        return vectors.T @ (weights * (vectors @ slopes)) + penalty * slopes

    def dots(a: Array, b: Array) -> Array:
        return np.einsum("ij,ij->j", a, b).clip(1e-30)

    diagonal = diagonal + penalty  # the preconditioner
    slopes = start.copy()
    residual = right - product(start)
    direction = residual / diagonal
    size = dots(residual, direction)
    for _ in range(n_steps):
        change = product(direction)
        step = size / dots(direction, change)
        slopes += step * direction
        residual -= step * change
        scaled = residual / diagonal
        last_size = size
        size = dots(residual, scaled)
        direction = scaled + size / last_size * direction
    return slopes


def _telling_words(text: Text, vectors: sparse.csr_array, rows: TextRows) -> dict[str, int]:
    """Return the common words that say most about the target, or else the commonest tags."""
    presence = vectors.astype(bool).astype(np.float32)
    counts = presence.T @ np.bincount(rows.codes).astype(np.float32)
    sums = presence.T @ _sums_by_text(rows, rows.targets - rows.targets.mean(axis=0))
    strengths = (sums**2).max(axis=1) / (counts * (1 - counts / len(rows.codes))).clip(1)
    # They are chosen on all rows, so one that chance could have put ahead would be a leak.
    settings = rows.settings
    n_copies = 1.0
    if rows.are_names:
        n_copies = len(rows.codes) / len(rows.texts)
    elif rows.support is not None:
        n_copies = len(rows.codes) / (np.count_nonzero(rows.support) or 1)
    strengths[strengths < n_copies * (2 * np.log(sums.size) + settings.flag_margin)] = 0
    most_flags = settings.most_flags
    if text.style == "tags":
        strengths = np.maximum(strengths, counts / len(rows.codes))
        most_flags = settings.most_tag_flags
    strengths[(counts < settings.fewest_flag_rows) | (counts == len(rows.codes))] = 0
    texts = rows.some_texts
    seen = text.tokenize(texts)
    n_words = seen.spans.shape[1]  # the first tokens are the words
    places, firsts = np.unique(text.places(seen.hashes[:n_words]), return_index=True)
    strengths = np.where(places >= 0, strengths[places], 0)
    flags = {}
    for i in np.argsort(-strengths, kind="stable")[: min(most_flags, np.count_nonzero(strengths))]:
        start, stop = seen.spans[:, firsts[i]]
        flags[texts[seen.texts[firsts[i]]][start:stop].lower()] = int(places[i])
    return flags
