"""Deviances with a log link: Poisson (power 1), gamma (power 2), and Tweedie between them."""

import math

import numpy as np

from gbtrees.data.libraries import special
from gbtrees.ops.arrays import Array, Array1
from gbtrees.ops.elementary import exp
from gbtrees.ops.runtime.kernels import kernel
from gbtrees.ops.sums import mean
from gbtrees.tasks.losses.base import Link
from gbtrees.tasks.losses.elementwise import Elementwise

_ONE, _TWO = np.float32(1), np.float32(2)


@kernel
def _tweedie(
    power: float,
    logits: Array1[np.float32],
    targets: Array1[np.float32],
    gradients: Array1[np.float32],
    hessians: Array1[np.float32],
    losses: Array1[np.float32],
) -> None:
    """`targets` holds a pair for each logit: y, and the loss at a perfect prediction."""
    low, high = np.float32(power) - _ONE, _TWO - np.float32(power)
    for i in range(len(logits)):
        logit = logits[i]
        pull, push = targets[np.uintp(2 * i)] * exp(-low * logit), exp(high * logit)
        gradients[i], hessians[i] = push - pull, high * push + low * pull
        loss = (pull / low if low else -pull * logit) + (push / high if high else logit)
        losses[i] = loss - targets[np.uintp(2 * i + 1)]


class Tweedie(Elementwise):
    """Half the deviance, trained on the target over its mean, and reported as the deviance."""

    output = "exp"
    gap_filler = 1.0

    def __init__(self, name: str, power: float) -> None:
        self.name, self.power = name, power

    def check(self, y: Array, name: str) -> None:
        if self.power == 2:
            self.require(y > 0, y, name, "a target above 0")
        self.require(y >= 0, y, name, "a target of at least 0")

    def fit_column(
        self, y: Array, weights: Array | None, offsets: Array | None
    ) -> tuple[float, float, float]:
        center = mean(y, weights)
        if center == 0:
            raise ValueError(f"loss={self.name!r} needs some target above 0, but y is all zeros.")
        if offsets is None:
            return 0.0, math.log(center), 1.0
        typical = mean(offsets, weights)
        exposures = np.exp(np.clip(offsets - typical, -60, 60))
        pulls = mean(y / center * exposures ** (1 - self.power), weights)
        base = math.log(pulls / mean(exposures ** (2 - self.power), weights))
        return base - typical, math.log(center), 1.0

    def targets(self, y: Array, link: Link) -> Array:
        y, power = y / np.exp(link.shift), self.power
        if power == 1:
            perfect = y - special.xlogy(y, y)
        elif power == 2:
            perfect = 1 + np.log(np.maximum(y, 1e-300))
        else:
            perfect = y ** (2 - power) / ((power - 1) * (2 - power))
        return np.stack([y, perfect], axis=-1, dtype=np.float32)

    def compare(
        self, logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
    ) -> None:
        _tweedie(float(self.power), logits, targets, gradients, hessians, losses)

    def level_targets(self, targets: Array) -> Array:
        return super().level_targets(targets[..., 0])

    def step_bound(self, targets: Array) -> float:
        return 1.0

    def report(self, mean_loss: float, link: Link) -> float:
        return 2 * mean_loss * math.exp((2 - self.power) * float(np.mean(link.shift)))
