"""The bases of a family of distributions: its output, and its negative log likelihood as a loss.

The first logit says where the target lies, and takes any offset. The second says how widely it
scatters. The parameters are chosen to be orthogonal, so that each can take its own Newton step.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from gbtrees.ops.arrays import Array
from gbtrees.ops.sums import mean
from gbtrees.tasks.losses.base import Link, Loss
from gbtrees.tasks.outputs import Output

LOCATION = 0
SPREAD = 1
HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)

# Each parameter's gradients, each one's Hessians, and the rows' losses.
Terms = tuple[list[Any], list[Any], Any]

_MOST_STEPS = 25
_SHIFT_UNIT = 2.0**-10  # rounding hides the last bits, which differ between machines
_STIRLING_SHIFT = 3  # from here up, three terms of the series give six digits


class Parameters(Output):
    """A raw prediction for each parameter of a distribution. Its prediction is their mean."""

    raw_name = "raw prediction"

    def n_targets(self, n_logits: int) -> int:
        return 1

    def main_logit(self, n_logits: int) -> int:
        return LOCATION

    def offset_shares(self) -> Array | None:
        return np.eye(len(self.parameter_names))[LOCATION]

    def fits(self, n_logits: int, n_classes: int, settings: Mapping[str, Any]) -> bool:
        return n_classes == 0 and n_logits == len(self.parameter_names)


class Likelihood(Loss):
    """The negative log likelihood of a family. Its means are scored by their squared error."""

    metric_name = "negative log likelihood"
    metric_key = "rmse"
    metric_is_root = True
    n_target_values: ClassVar[int] = 1  # that `targets` gives for a row

    @staticmethod
    @abstractmethod
    def terms(xp: Any, logits: Any, targets: Any) -> Terms:
        """From ``logits[logit, row]`` and ``targets[value, row]``. `xp` is NumPy, or JAX's.

        A Hessian is about the Fisher information, but grows with a gradient that is far above its
        usual size. No row then asks for a step of much over 1.
        """

    @abstractmethod
    def first_guess(self, y: Array, weights: Array | None, offsets: Array) -> Link:
        """Return the units to train in, and base logits that are near the best."""

    def n_logits(self, y: Array) -> int:
        return len(self.output.parameter_names)

    def check(self, y: Array, name: str) -> None:
        if y.ndim > 1:
            raise ValueError(
                f"loss={self.name!r} needs a 1-D target, but {name} has shape {y.shape}. Fit a "
                "model for each column."
            )
        super().check(y, name)

    def fit_link(self, y: Array, weights: Array | None, offsets: Array | None = None) -> Link:
        link = self.first_guess(y, weights, np.zeros(len(y)) if offsets is None else offsets[:, 0])
        logits = link.start(len(y), offsets)
        shifts = self.best_shifts(logits, self.targets(y, link), weights, range(len(link.base)))
        return link._replace(base=(link.base + shifts).astype(np.float32))

    def best_shifts(
        self, logits: Array, targets: Array, weights: Array | None, movable: Sequence[int]
    ) -> Array:
        """Return what to add to all rows' logits for the least loss. Only some of them may move."""
        by_value = self._by_value(targets)
        by_logit = logits.T.astype(np.float64, order="C")
        shifts = np.zeros(len(by_logit))
        for _ in range(_MOST_STEPS):
            gradients, hessians, _ = self.terms(np, by_logit + shifts[:, None], by_value)
            steps = np.zeros(len(shifts))
            for k in movable:
                steps[k] = -mean(gradients[k], weights) / max(mean(hessians[k], weights), 1e-9)
            shifts += steps.clip(-1, 1)
            if abs(steps).max() < _SHIFT_UNIT:
                break
        return np.rint(shifts / _SHIFT_UNIT) * _SHIFT_UNIT

    def derivatives(
        self, logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
    ) -> None:
        n_logits = len(logits) // len(losses)
        by_logit = logits.reshape(-1, n_logits).T.astype(np.float64, order="C")
        row_gradients, row_hessians, losses[:] = self.terms(np, by_logit, self._by_value(targets))
        for k in range(n_logits):
            gradients[k::n_logits] = row_gradients[k]
            hessians[k::n_logits] = row_hessians[k]

    def comparable(self, total: float, n_figures: int) -> float:
        # A log likelihood's zero depends on the units. Its exponential is like a typical error.
        return math.exp(min(total / n_figures, 700))

    def row_losses(self, y: Array, predictions: Array) -> Array:
        return (predictions - y) ** 2

    def _by_value(self, targets: Array) -> Array:
        return targets.reshape(-1, self.n_target_values).T.astype(np.float64, order="C")


def bounded_exp(xp: Any, x: Any, most: float = 30) -> Any:
    return xp.exp(xp.clip(x, -most, most))


def held_within(xp: Any, logits: Any, gradients: Any, low: float, high: float) -> Any:
    """Return the gradients, without those that would take the logits further out of a range."""
    is_held = ((logits < low) & (gradients > 0)) | ((logits > high) & (gradients < 0))
    return xp.where(is_held, 0, gradients)


def stirling_error(xp: Any, x: Any) -> tuple[Any, Any]:
    """Return ``lgamma(x) - (x - 1/2) log(x) + x - log(2 pi) / 2``, and its derivative.

    Likelihoods are written in this, as differences of `lgamma` itself would cancel in float32.
    """
    far = x + _STIRLING_SHIFT
    inverse = 1 / far
    square = inverse * inverse
    series = inverse * (1 / 12 - square * (1 / 360 - square / 1260))
    series_slope = -square * (1 / 12 - square * (1 / 120 - square / 252))
    stretch = xp.log1p(_STIRLING_SHIFT / x)
    product = xp.log((1 + 1 / x) * (1 + 2 / x))
    error = series + (far - 0.5) * stretch - _STIRLING_SHIFT - product
    slope = series_slope + stretch - 0.5 * (inverse + 1 / x) - 1 / (x + 1) - 1 / (x + 2)
    return error, slope
