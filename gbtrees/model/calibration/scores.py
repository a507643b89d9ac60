"""Conformal prediction: how wrong the model was on held-out rows says how wrong it will be.

Each held-out row gets a *score*, larger the worse it was predicted. A new row's score is at most
the ``k``-th least of ``n`` with probability ``k / (n + 1)``, so a set or an interval that holds all
outcomes up to that score has that coverage. The same holds within any kind of row, for the scores
of that kind. In a stream, new rows are scored before they are learned, and push old scores out.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from gbtrees.data.stored import take
from gbtrees.ops.arrays import Array

_EVEN_RANKS = 400
_HIGH_RANKS = 100  # ever closer together, for coverages near 1
STREAM_SCORES = 2_000  # that a stream keeps of all its rows
STREAM_SCORES_OF_A_KIND = 400


@dataclass(frozen=True, eq=False)
class Scores:
    """Some of the calibration rows' scores, in order. They may be none."""

    ranks: Array  # int64 [n_kept]: ascending from 1 to the number of rows
    values: Array  # float64 [n_kept]

    @classmethod
    def of(cls, scores: Array, thinning: int = 1, is_signed: bool = False) -> Self:
        """Keep a few hundred of `scores`, or `thinning` times fewer. Signed ones have two tails."""
        if not (n_rows := len(scores)):
            return cls(np.empty(0, np.int64), np.empty(0))
        even = np.linspace(1, n_rows, _EVEN_RANKS // thinning)
        high = np.geomspace(1, n_rows, _HIGH_RANKS // thinning)
        low = high if is_signed else high[:0]
        ranks = np.unique(np.rint(np.r_[low, even, n_rows + 1 - high]).astype(np.int64))
        return cls(ranks, np.sort(scores)[ranks - 1])

    @property
    def n_rows(self) -> int:
        return int(self.ranks[-1]) if len(self.ranks) else 0

    def supports(self, coverage: float) -> bool:
        return _rank(self.n_rows, coverage) <= self.n_rows

    def bound(self, coverage: float) -> float:
        """Return the score that a new row stays within with that probability."""
        require_rows(self.n_rows, coverage)
        return float(self.values[self.ranks.searchsorted(_rank(self.n_rows, coverage))])

    def updated(self, scores: Array, size: int) -> Self:
        """Return at most `size` scores: the latest of the new ones, and old ones drawn by chance.

        They stay in the order of their values, so nothing tells which row had which.
        """
        if not len(scores):
            return self
        old = self.values
        scores = scores[-size:]
        if len(old) != self.n_rows or len(old) > size:  # an even sample stands for them all
            n_old = min(self.n_rows, size)
            old = np.interp(
                np.arange(1, n_old + 1) * (self.n_rows + 1) / (n_old + 1), self.ranks, old
            )
        values = np.concatenate([old, scores])
        n_leaving = len(values) - size
        if n_leaving > 0:  # evenly spaced from a random start, so the rest are a fair sample
            start = zlib.crc32(values.tobytes()) / 2**32
            spacing = len(old) / n_leaving
            values[(np.arange(start, start + n_leaving - 0.5) * spacing).astype(int)] = np.inf
        values.sort()
        return type(self)(np.arange(1, min(len(values), size) + 1), values[:size])

    def mirrored(self) -> Self:
        """Return signed scores, of which these are the sizes."""
        n_rows = self.n_rows
        ranks = np.r_[n_rows + 1 - self.ranks[::-1], n_rows + self.ranks]
        return type(self)(ranks, np.r_[-self.values[::-1], self.values])


def _rank(n_rows: int, coverage: float) -> int:
    return math.ceil((n_rows + 1) * coverage - 1e-9)


def require_rows(n_rows: int, coverage: float) -> None:
    """Raise ValueError unless so many calibration rows can support that coverage."""
    if _rank(n_rows, coverage) > n_rows:
        raise ValueError(
            f"coverage={coverage} is more than the {n_rows} rows that this model was calibrated on "
            f"can support. Ask for at most {n_rows} / {n_rows + 1}, or hold more rows out in fit: "
            "raise n_bags or validation_fraction, or pass a larger X_val."
        )


def scores_to_arrays(tables: Sequence[Scores]) -> dict[str, Array]:
    return {
        "starts": np.cumsum([0, *(len(table.ranks) for table in tables)], dtype=np.int64),
        "ranks": np.concatenate([table.ranks for table in tables]),
        "scores": np.concatenate([table.values for table in tables]),
    }


def scores_from_arrays(arrays: Mapping[str, Array]) -> list[Scores]:
    starts, ranks = (take(arrays, name, "int64", (None,)) for name in ("starts", "ranks"))
    values = take(arrays, "scores", "float64", ranks.shape)
    if len(starts) < 2 or (starts[0], starts[-1]) != (0, len(ranks)) or (np.diff(starts) < 0).any():
        raise ValueError("the scores do not fit their tables")
    tables = [Scores(ranks[a:b], values[a:b]) for a, b in pairwise(starts)]
    for table in tables:
        ranks_ascend = (table.ranks[1:] > table.ranks[:-1]).all() and (table.ranks[:1] == 1).all()
        values_ascend = (table.values[1:] >= table.values[:-1]).all()
        if not (ranks_ascend and values_ascend and np.isfinite(table.values).all()):
            raise ValueError("the scores are not finite and in order")
    return tables


@dataclass(frozen=True, eq=False)
class SetScores:
    """A row's score is minus the probability of its class, or of the least likely of its labels."""

    overall: Scores
    by_class: Sequence[Scores]  # minus that class's probability, among its rows; there may be none

    @classmethod
    def of(cls, probabilities: Array, y: Array) -> Self:
        overall, by_class = _set_scores(probabilities, y)
        return cls(Scores.of(overall), [Scores.of(scores, thinning=4) for scores in by_class])

    def updated(self, probabilities: Array, y: Array) -> Self:
        overall, by_class = _set_scores(probabilities, y)
        pairs = zip(self.by_class, by_class, strict=False)
        return replace(
            self,
            overall=self.overall.updated(overall, STREAM_SCORES),
            by_class=[old.updated(new, STREAM_SCORES_OF_A_KIND) for old, new in pairs],
        )

    def sets(self, probabilities: Array, coverage: float, by_class: bool) -> Array:
        """Return whether each row's set holds each class. One with too few rows is always held."""
        if not by_class:
            return -probabilities <= self.overall.bound(coverage)
        if not self.by_class:
            raise ValueError("This model has no calibration for each class. Fit it again.")
        bounds = [
            scores.bound(coverage) if scores.supports(coverage) else 0 for scores in self.by_class
        ]
        return -probabilities <= np.array(bounds)

    def to_arrays(self) -> dict[str, Array]:
        return scores_to_arrays([self.overall, *self.by_class])

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], n_classes: int) -> Self:
        overall, *by_class = scores_from_arrays(arrays)
        if len(by_class) not in (0, n_classes):
            raise ValueError("the scores do not fit the classes")
        return cls(overall, by_class)


def _set_scores(probabilities: Array, y: Array) -> tuple[Array, list[Array]]:
    is_true = y > 0 if y.ndim > 1 else y[:, None] == np.arange(probabilities.shape[1])
    overall = -probabilities.min(axis=1, where=is_true, initial=1)
    return overall, [-column[rows] for column, rows in zip(probabilities.T, is_true.T, strict=True)]
