"""Quadratic weighted kappa, and the cut points that make the most of it.

A class's *rank* is its place in the order of the classes, from 0.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from gbtrees.data.stored import require_sound
from gbtrees.features.expressions import Expression
from gbtrees.ops.arrays import Array

KAPPA = "kappa"

_STRETCHINGS = 3
_LEAST_KAPPA = 0.05
_CUT_STEPS = 2**16  # a cut is rounded, which hides the last bits that differ between machines


def kappa(observed: Array, predicted: Array, weights: Array | None = None) -> float:
    """Return 1 minus the squared error of some ranks, over that of the same ranks shuffled."""
    means = [np.average(ranks, weights=weights) for ranks in (observed, predicted)]
    by_chance = np.average(
        (observed - means[0]) ** 2 + (predicted - means[1]) ** 2, weights=weights
    )
    by_chance += (means[0] - means[1]) ** 2
    error = np.average((observed - predicted) ** 2, weights=weights)
    return float(1 - error / by_chance) if by_chance else 0.0


class CutPoints(NamedTuple):
    """Predicts the class whose rank is the number of `cuts` below a row's expected rank."""

    ranks: tuple[int, ...]  # of each class
    cuts: tuple[float, ...]  # ascending, and one fewer

    @classmethod
    def fit(cls, ranks: Array, probabilities: Array, y: Array, weights: Array | None) -> Self:
        """Return those with the best kappa, for rows of the class codes `y`.

        For calibrated probabilities, the best rule is known: stretch the expected rank away from
        the mean by 1 / kappa, and round it. That leaves nothing to overfit, as a search would.
        """
        observed = ranks[y]
        expected = probabilities @ ranks
        mean_observed = np.average(observed, weights=weights)
        mean_expected = np.average(expected, weights=weights)
        deviations = expected - mean_expected
        variance = np.average(deviations**2, weights=weights)
        covariance = np.average(deviations * observed, weights=weights)
        slope = covariance / variance if variance > 1e-12 and covariance > 0 else 1.0
        midpoints = np.arange(len(ranks) - 1) + 0.5
        stretch = 1.0
        for _ in range(_STRETCHINGS + 1):
            cuts = mean_expected + (midpoints - mean_observed) / (slope * stretch)
            stretch = 1 / max(kappa(observed, cuts.searchsorted(expected), weights), _LEAST_KAPPA)
        cuts = np.rint(cuts * _CUT_STEPS) / _CUT_STEPS
        return cls(tuple(ranks.tolist()), tuple(cuts.tolist()))

    def choose(self, probabilities: Array) -> Array:
        """Return the code of each row's class."""
        expected = (probabilities * self.ranks).sum(axis=1)
        return np.argsort(self.ranks)[np.searchsorted(self.cuts, expected)]

    def express(self, probabilities: Expression) -> Expression:
        """Return `choose` for an exporter."""
        expected = probabilities.matmul(np.array(self.ranks, np.float64)[:, None])
        is_above = expected.select([0] * len(self.cuts)) > np.array(self.cuts)
        # Each cut that a row passes takes it from one class's code to the next one's.
        codes = np.argsort(self.ranks)
        steps = np.diff(codes).astype(np.float64)[:, None]
        return (is_above.astype(np.float64).matmul(steps) + float(codes[0])).astype(np.int64)

    @classmethod
    def from_data(cls, data: Mapping[str, Any], n_classes: int) -> Self:
        """Undo `_asdict`. Raise ValueError, KeyError or TypeError unless the data is sound."""
        cuts = np.array(data["cuts"], np.float64)
        is_sound: Any = cuts.shape == (n_classes - 1,) and np.isfinite(cuts).all()
        is_sound = is_sound and (np.diff(cuts) >= 0).all() and are_ranks(data["ranks"], n_classes)
        require_sound(is_sound, "its cut points do not fit its classes")
        return cls(tuple(data["ranks"]), tuple(cuts.tolist()))


def are_ranks(ranks: Any, n_classes: int) -> bool:
    return all(type(rank) is int for rank in ranks) and sorted(ranks) == list(range(n_classes))
