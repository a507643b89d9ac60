"""Conformal prediction: how wrong the model was on held-out rows says how wrong it will be.

Each held-out row gets a *score*, larger the worse it was predicted. A new row's score is at most
the ``k``-th least of ``n`` with probability ``k / (n + 1)``, so a set or an interval that holds all
outcomes up to that score has that coverage.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.table import Table
from gbtrees.model.storage import take
from gbtrees.ops.buckets import Array
from gbtrees.training.conformal_spread import Spread, fit_spread
from gbtrees.training.dataset import Dataset

_EVEN_RANKS = 400
_HIGH_RANKS = 100  # ever closer together, for coverages near 1
_SLACK = 1 + 4e-15  # or rounding could shut out all the targets that tie with a bound


@dataclass(frozen=True, eq=False)
class Scores:
    """Some of the held-out rows' scores, in order."""

    ranks: Array  # int64 [n_kept]: ascending from 1 to the number of rows
    values: Array  # float64 [n_kept, n_outputs]

    @classmethod
    def of(cls, scores: Array) -> Self:
        n_rows = len(scores)
        even, high = np.linspace(1, n_rows, _EVEN_RANKS), np.geomspace(1, n_rows, _HIGH_RANKS)
        ranks = np.unique(np.rint(np.r_[even, n_rows + 1 - high]).astype(np.int64))
        return cls(ranks, np.sort(scores, axis=0)[ranks - 1])

    def bound(self, coverage: float) -> Array:
        """The score, for each output, that a new row stays within with that probability."""
        n_rows = int(self.ranks[-1])
        rank = math.ceil((n_rows + 1) * coverage - 1e-9)
        if rank > n_rows:
            raise ValueError(
                f"coverage={coverage} is more than the {n_rows} rows that this model was "
                f"calibrated on can support. Ask for at most {n_rows} / {n_rows + 1}, or hold "
                "more rows out in fit: raise n_bags or validation_fraction, or pass a larger X_val."
            )
        return self.values[self.ranks.searchsorted(rank)]

    def to_arrays(self) -> dict[str, Array]:
        return {"ranks": self.ranks, "scores": self.values}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], n_outputs: int) -> Self:
        ranks = take(arrays, "ranks", "int64", (None,))
        values = take(arrays, "scores", "float64", (len(ranks), n_outputs))
        ascends = (ranks[1:] > ranks[:-1]).all() and (values[1:] >= values[:-1]).all()
        if not (len(ranks) and ranks[0] == 1 and ascends and np.isfinite(values).all()):
            raise ValueError("the scores are not finite and in order")
        return cls(ranks, values)


def calibrate_sets(probabilities: Array, y: Array) -> Scores:
    """A row's score is minus the probability of its class, or of the least likely of its labels."""
    if y.ndim == 1:
        return Scores.of(-probabilities[np.arange(len(y)), y][:, None])
    return Scores.of(-probabilities.min(axis=1, where=y > 0, initial=1, keepdims=True))


def sets_of(probabilities: Array, scores: Scores, coverage: float) -> Array:
    return -probabilities <= scores.bound(coverage)


@dataclass(frozen=True, eq=False)
class Margins:
    """A row's score is its error, in units of its spread and of the usual error on that side.

    Predictions and targets are float64 ``[n_rows, n_outputs]``.
    """

    scores: Scores
    spread: Spread
    sides: Array  # float64 [2, n_outputs]: the usual error below and above, at a spread of 1
    domain: Array  # int32 [2, n_outputs]: whether all targets were 0 or more, and whether whole

    def intervals(self, table: Table, predictions: Array, coverage: float, n_threads: int) -> Array:
        """``[n_rows, n_outputs, 2]``. Each holds its prediction."""
        below, above = self.sides * self.scores.bound(coverage) * _SLACK
        spreads = self.spread.of(table, predictions, n_threads)
        lower, upper = predictions - below * spreads, predictions + above * spreads
        is_unsigned, is_whole = self.domain
        lower = np.where(is_unsigned, lower.clip(0), lower)
        lower = np.minimum(np.where(is_whole, np.ceil(lower), lower), predictions)
        upper = np.maximum(np.where(is_whole, np.floor(upper), upper), predictions)
        return np.stack([lower, upper], axis=-1)

    def to_arrays(self) -> dict[str, Array]:
        own = {"sides": self.sides, "domain": self.domain}
        return own | self.scores.to_arrays() | self.spread.to_arrays()

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema, n_outputs: int) -> Self:
        scores = Scores.from_arrays(arrays, n_outputs)
        sides = take(arrays, "sides", "float64", (2, n_outputs))
        if not (np.isfinite(sides).all() and (sides > 0).all() and (scores.values >= 0).all()):
            raise ValueError("a margin is negative or infinite")
        spread = Spread.from_arrays(arrays, schema, n_outputs)
        return cls(scores, spread, sides, take(arrays, "domain", "int32", (2, n_outputs)))


def calibrate_margins(
    data: Dataset, predictions: Array, merits: Array, key: int, n_threads: int
) -> Margins:
    """`merits` says which columns to prefer as signs of the spread, if they are many."""
    y = data.y.reshape(predictions.shape)
    halves = y / 2 - predictions / 2  # which cannot overflow
    units = np.array([_large_error(column) for column in halves.T])
    with np.errstate(over="ignore"):
        errors = (np.stack([-halves, halves]) / units).clip(0, 1e100)  # [side, row, output]
    usual = errors.clip(max=1)  # an outlier counts in the ranks, but shapes no interval
    spread, spreads = fit_spread(data, predictions, usual.max(axis=0), merits, key, n_threads)
    sides = (usual / spreads).sum(axis=1) / np.count_nonzero(usual, axis=1).clip(1)
    sides = np.where(sides > 0, sides, sides[::-1]).clip(1e-100)
    scores = Scores.of((errors / spreads / sides[:, None]).max(axis=0))
    domain = np.array([(y >= 0).all(axis=0), (y % 1 == 0).all(axis=0)], np.int32)
    limits = np.finfo(np.float64)
    with np.errstate(over="ignore"):
        sides = (2 * sides * units).clip(limits.smallest_subnormal, limits.max)
    return Margins(scores, spread, sides, domain)


def _large_error(errors: Array) -> float:
    sizes = np.abs(errors[errors != 0])
    return float(np.quantile(sizes, 0.99, method="lower")) if len(sizes) else 1.0
