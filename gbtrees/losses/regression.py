"""Losses for a numeric target."""

import math

import numpy as np

from gbtrees.losses.base import Link, Loss
from gbtrees.ops.buckets import Array
from gbtrees.ops.compiler import kernel
from gbtrees.ops.sums import mean_and_deviation


@kernel
def _squared_error(
    logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
) -> None:
    for row in range(len(targets)):
        error = logits[row] - targets[row]
        gradients[row], hessians[row], losses[row] = error, 1, error * error


class SquaredError(Loss):
    """Trained on the standardised target, and reported as the root of its mean."""

    has_constant_hessian = True
    derivatives = staticmethod(_squared_error)

    def fit_link(self, y: Array, weights: Array | None) -> Link:
        if float(y.max()) - float(y.min()) == math.inf:
            raise ValueError("The range of y is too wide for a float64. Scale y down.")
        mean, deviation = mean_and_deviation(y, weights)
        return Link(np.zeros(1, np.float32), mean, deviation or 1.0)

    def targets(self, y: Array, link: Link) -> Array:
        return ((y - link.shift) / link.scale).astype(np.float32)

    def level_targets(self, targets: Array) -> Array:
        return targets[None]

    def step_bound(self, targets: Array) -> float:
        # The range: a bound of one standard deviation underfits heavy tails badly.
        return float(np.ptp(targets)) or 1.0

    def report(self, mean_loss: float, link: Link) -> float:
        return math.sqrt(mean_loss) * link.scale
