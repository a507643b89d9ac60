"""Deviances with a log link: Poisson (power 1), gamma (power 2), and Tweedie between them."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from gbtrees.data.accepts import check, number
from gbtrees.data.libraries import special
from gbtrees.ops.arrays import Array
from gbtrees.ops.elementary import exp
from gbtrees.ops.runtime.kernels import kernel
from gbtrees.ops.sums import mean
from gbtrees.tasks.losses.base import ABOVE_ZERO, NON_NEGATIVE, Elementwise, Floats, Link, LogitLink
from gbtrees.tasks.outputs import Exp

_ONE = np.float32(1)
_TWO = np.float32(2)


@kernel
def _tweedie(
    power: float,
    logits: Floats,
    targets: Floats,
    gradients: Floats,
    hessians: Floats,
    losses: Floats,
) -> None:
    """`targets` holds a pair for each logit: y, and the loss at a perfect prediction."""
    low, high = np.float32(power) - _ONE, _TWO - np.float32(power)
    for i in range(len(logits)):
        logit = logits[i]
        pull, push = targets[np.uintp(2 * i)] * exp(-low * logit), exp(high * logit)
        gradients[i], hessians[i] = push - pull, high * push + low * pull
        loss = (pull / low if low else -pull * logit) + (push / high if high else logit)
        losses[i] = loss - targets[np.uintp(2 * i + 1)]


class Deviance(Elementwise):
    """Half the deviance, trained on the target over its mean, and reported as the deviance."""

    power: float
    domain = NON_NEGATIVE
    output = Exp()
    gap_filler = 1.0
    needs_balanced_totals = True

    @property
    def metric_key(self) -> str:
        return f"{self.name}_deviance"

    def fit_column(self, y: Array, weights: Array | None, offsets: Array | None) -> LogitLink:
        center = mean(y, weights)
        if center == 0:
            raise ValueError(f"loss={self.name!r} needs some target above 0, but y is all zeros.")
        if offsets is None:
            return LogitLink(shift=math.log(center))
        typical = mean(offsets, weights)
        exposures = np.exp(np.clip(offsets - typical, -60, 60))
        pulls = mean(y / center * exposures ** (1 - self.power), weights)
        base = math.log(pulls / mean(exposures ** (2 - self.power), weights))
        return LogitLink(base=base - typical, shift=math.log(center))

    def targets(self, y: Array, link: Link) -> Array:
        y = y / np.exp(link.shift)
        if self.power == 1:
            perfect = y - special.xlogy(y, y)
        elif self.power == 2:
            perfect = 1 + np.log(np.maximum(y, 1e-300))
        else:
            perfect = y ** (2 - self.power) / ((self.power - 1) * (2 - self.power))
        return np.stack([y, perfect], axis=-1, dtype=np.float32)

    def compare(
        self, logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
    ) -> None:
        _tweedie(float(self.power), logits, targets, gradients, hessians, losses)

    def level_targets(self, targets: Array) -> Array:
        return super().level_targets(targets[..., 0])

    def report(self, mean_loss: float, link: Link) -> float:
        return 2 * mean_loss * math.exp((2 - self.power) * float(np.mean(link.shift)))

    def row_losses(self, y: Array, predictions: Array) -> Array:
        if self.power == 1:
            return 2 * special.kl_div(y, predictions)
        if self.power == 2:
            return 2 * (np.log(predictions / y) + y / predictions - 1)
        a = 1 - self.power
        b = 2 - self.power
        return 2 * (y**b / (a * b) - y * predictions**a / a + predictions**b / b)


class Poisson(Deviance):
    """For counts, whose variance is in proportion to their mean."""

    name = "poisson"
    metric_name = "Poisson deviance"
    power = 1


class Gamma(Deviance):
    """For amounts whose spread is in proportion to their mean."""

    name = "gamma"
    domain = ABOVE_ZERO
    metric_name = "gamma deviance"
    power = 2


class Tweedie(Deviance):
    """For amounts that are often 0, with any power from Poisson's to the gamma's."""

    name = "tweedie"
    metric_name = "Tweedie deviance"

    def __init__(self, power: float) -> None:
        self.power = power
        self.settings = {"tweedie_power": power}
        if power == Gamma.power:
            self.domain = Gamma.domain

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        accepts = number(lambda power: 1 <= power <= 2, "from 1 to 2")
        return cls(check("tweedie_power", parameters.get("tweedie_power"), accepts))
