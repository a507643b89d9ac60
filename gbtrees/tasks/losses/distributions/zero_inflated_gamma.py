"""Amounts that are often zero, and otherwise follow a gamma distribution."""

import math
from typing import Any

import numpy as np

from gbtrees.data.libraries import special, stats
from gbtrees.features.expressions import Expression, Expressions
from gbtrees.ops.arrays import Array
from gbtrees.ops.sums import mean
from gbtrees.tasks.distribution import Distribution, SciPyDistribution, WithZeros
from gbtrees.tasks.losses.base import NON_NEGATIVE, Link
from gbtrees.tasks.losses.distributions.negative_binomial import log_mean_rate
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

_ODDS = 2  # its logit's place
_MOST_LOG_DISPERSION = 9.0  # in size
_LEAST_SHARE = 1e-6


class AmountParameters(Parameters):
    """Of amounts above zero: the logarithms of their mean, of 1 / shape, and of their odds."""

    name = "zero_inflated_gamma"
    parameter_names = ("log amount", "log dispersion", "log-odds of an amount")
    is_logarithmic = True
    takes_exposure = True

    def inverse_link(self, raw: Array) -> Array:
        with np.errstate(under="ignore"):
            return np.exp(raw[:, [LOCATION]] - np.logaddexp(0, -raw[:, [_ODDS]]))

    def express(self, ops: Expressions, raw: Expression, n_logits: int) -> Expression:
        return raw.select([LOCATION]).exp() / ((-raw.select([_ODDS])).exp() + 1)

    def distribution(self, raw: Array) -> Distribution:
        shape = bounded_exp(np, -raw[:, SPREAD], _MOST_LOG_DISPERSION + 1)
        amounts = SciPyDistribution(stats.gamma, a=shape, scale=np.exp(raw[:, LOCATION]) / shape)
        return WithZeros(special.expit(-raw[:, _ODDS]), amounts)


class ZeroInflatedGamma(Likelihood):
    """A row's targets are `y` over the typical amount, its logarithm, and ``log(y)``; or zeros."""

    name = "zero_inflated_gamma"
    domain = NON_NEGATIVE
    output = AmountParameters()
    n_target_values = 3

    @staticmethod
    def terms(xp: Any, logits: Any, targets: Any) -> Terms:
        has_amount = xp.sign(targets[0])
        log_ratio = xp.minimum(targets[1] - logits[LOCATION], 30)
        ratio = bounded_exp(xp, log_ratio)
        shape = bounded_exp(xp, -logits[SPREAD], _MOST_LOG_DISPERSION + 1)
        error, slope = stirling_error(xp, shape)
        deviance = shape * (ratio - 1 - log_ratio)
        spread_gradients = held_within(
            xp,
            logits[SPREAD],
            0.5 - shape * slope - deviance,
            -_MOST_LOG_DISPERSION,
            _MOST_LOG_DISPERSION,
        )
        chance = 1 / (1 + bounded_exp(xp, -logits[_ODDS]))
        gradients = [
            has_amount * shape * (1 - ratio),
            has_amount * spread_gradients,
            chance - has_amount,
        ]
        hessians = [
            has_amount * shape * (1 + ratio) / 2,
            has_amount * xp.maximum(0.5 - shape * slope, abs(spread_gradients) / 2),
            chance * (1 - chance),
        ]
        of_amount = deviance + error + HALF_LOG_TWO_PI - 0.5 * xp.log(shape) + targets[2]
        of_chance = xp.logaddexp(0, (1 - 2 * has_amount) * logits[_ODDS])
        return gradients, hessians, has_amount * of_amount + of_chance

    def first_guess(self, y: Array, weights: Array | None, offsets: Array) -> Link:
        share = min(max(mean(y > 0, weights), _LEAST_SHARE), 1 - _LEAST_SHARE)
        log_amount = log_mean_rate(self.name, y, weights, offsets) - math.log(share)
        base = np.array([0, 0, special.logit(share)], np.float32)
        return Link(base, shift=np.array([log_amount, 0, 0]), scale=np.ones(3))

    def targets(self, y: Array, link: Link) -> Array:
        logs = np.log(np.where(y > 0, y, 1))
        relative = logs - np.ravel(link.shift)[LOCATION]
        values = np.stack([bounded_exp(np, relative), relative, logs], axis=-1, dtype=np.float32)
        return values * (y > 0)[:, None]

    def level_targets(self, targets: Array) -> Array:
        return np.ascontiguousarray(targets[:, :1].T)
