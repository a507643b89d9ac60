"""The negative binomial distribution, for counts that scatter more than Poisson's."""

import math
from typing import Any

import numpy as np

from gbtrees.data.libraries import special, stats
from gbtrees.features.expressions import Expression, Expressions
from gbtrees.ops.arrays import Array
from gbtrees.ops.sums import mean
from gbtrees.tasks.distribution import Distribution, SciPyDistribution
from gbtrees.tasks.losses.base import Domain, Link
from gbtrees.tasks.losses.distributions.parametric import (
    HALF_LOG_TWO_PI,
    LOCATION,
    SPREAD,
    Likelihood,
    Parameters,
    Terms,
    bounded_exp,
    held_within,
    stirling_error,
)

_MOST_LOG_DISPERSION = 9.0  # in size. So little is all but Poisson's


class CountParameters(Parameters):
    """The logarithms of the mean, and of ``a`` in the variance ``mean + a * mean**2``."""

    name = "negative_binomial"
    parameter_names = ("log mean", "log dispersion")
    is_logarithmic = True
    takes_exposure = True

    def inverse_link(self, raw: Array) -> Array:
        with np.errstate(under="ignore"):
            return np.exp(raw[:, [LOCATION]])

    def express(self, ops: Expressions, raw: Expression, n_logits: int) -> Expression:
        return raw.select([LOCATION]).exp()

    def distribution(self, raw: Array) -> Distribution:
        size = bounded_exp(np, -raw[:, SPREAD], _MOST_LOG_DISPERSION + 1)
        return SciPyDistribution(stats.nbinom, n=size, p=size / (size + np.exp(raw[:, LOCATION])))


class NegativeBinomial(Likelihood):
    """A row's targets are `y`, `y` over its mean, and the part of its loss that no logit moves."""

    name = "negative_binomial"
    domain = Domain("a count from 0 to 1e12", low=0.0, high=1e12)
    output = CountParameters()
    n_target_values = 3

    @staticmethod
    def terms(xp: Any, logits: Any, targets: Any) -> Terms:
        y = targets[0]
        means = bounded_exp(xp, logits[LOCATION])
        size = bounded_exp(xp, -logits[SPREAD], _MOST_LOG_DISPERSION + 1)
        damping = size / (size + means)
        excess = (y - means) / (size + means)
        ratio = (size + y) / (size + means)
        log_ratio = xp.where(ratio < 0.5, xp.log(ratio), xp.log1p(xp.maximum(excess, -0.5)))
        low_error, low_slope = stirling_error(xp, size)
        high_error, high_slope = stirling_error(xp, size + y)

        size_slope = log_ratio - excess + 0.5 * y / (size * (size + y)) + high_slope - low_slope
        spread_gradients = held_within(
            xp, logits[SPREAD], size * size_slope, -_MOST_LOG_DISPERSION, _MOST_LOG_DISPERSION
        )
        information = (1 - damping) ** 2 * xp.minimum(size, 0.5)  # roughly
        gradients = [-size * excess, spread_gradients]
        hessians = [
            means * damping * (1 + ratio) / 2,
            xp.maximum(information, abs(spread_gradients) / 2),
        ]
        deviance = y * xp.log(xp.where(y > 0, y, 1) / means) - (size + y) * log_ratio
        losses = deviance + 0.5 * xp.log1p(y / size) + low_error - high_error + targets[2]
        return gradients, hessians, losses

    def first_guess(self, y: Array, weights: Array | None, offsets: Array) -> Link:
        return Link(np.array([log_mean_rate(self.name, y, weights, offsets), 0], np.float32))

    def targets(self, y: Array, link: Link) -> Array:
        # Past 1e6 the difference would lose its digits, and Stirling's formula has them all.
        constant = special.gammaln(y + 1) - special.xlogy(y, y) + y
        constant = np.where(y > 1e6, HALF_LOG_TWO_PI + np.log(y.clip(1)) / 2, constant)
        relative = y / math.exp(link.base[LOCATION])
        return np.stack([y, relative, constant], axis=-1, dtype=np.float32)

    def level_targets(self, targets: Array) -> Array:
        return np.ascontiguousarray(targets[:, 1:2].T)


def log_mean_rate(loss_name: str, y: Array, weights: Array | None, offsets: Array) -> float:
    """Return the logarithm of the total of `y` over that of the exposures."""
    if (center := mean(y, weights)) == 0:
        raise ValueError(f"loss={loss_name!r} needs some target above 0, but y is all zeros.")
    return math.log(center) - math.log(mean(np.exp(offsets), weights))
