"""Student's t distribution, for errors with heavy tails."""

from typing import Any

import numpy as np

from gbtrees.data.libraries import stats
from gbtrees.ops.arrays import Array
from gbtrees.tasks.distribution import Distribution, SciPyDistribution
from gbtrees.tasks.losses.base import Link
from gbtrees.tasks.losses.distributions.normal import (
    LEAST_LOG_SCALE,
    Normal,
    NormalParameters,
    location_scale_link,
)
from gbtrees.tasks.losses.distributions.parametric import (
    HALF_LOG_TWO_PI,
    LOCATION,
    SPREAD,
    Terms,
    bounded_exp,
    held_within,
    stirling_error,
)
from gbtrees.tasks.losses.regression import AbsoluteError

_FREEDOM = 2  # its logit's place
_LEAST_FREEDOM = 2  # with no more, there is no variance
_MOST_LOG_FREEDOM = 4.0  # beyond, the distribution is all but normal
_FREEDOM_HESSIAN = 0.1  # the information is a fifth of this at most, and would give wild steps
_FARTHEST = 2.0**20  # spreads
_FARTHEST_AVERAGED = 8


class StudentParameters(NormalParameters):
    """The mean, the logarithm of the scale, and that of the degrees of freedom above 2."""

    name = "student_t"
    parameter_names = ("mean", "log scale", "log(df - 2)")

    def distribution(self, raw: Array) -> Distribution:
        freedom = _LEAST_FREEDOM + bounded_exp(np, raw[:, _FREEDOM], _MOST_LOG_FREEDOM + 1)
        scale = np.exp(raw[:, SPREAD])
        return SciPyDistribution(stats.t, df=freedom, loc=raw[:, LOCATION], scale=scale)


class StudentT(Normal):
    """The mean takes the steps of reweighted least squares, in which a far row weighs little."""

    name = "student_t"
    output = StudentParameters()
    is_swayed_by_outliers = False

    @staticmethod
    def terms(xp: Any, logits: Any, targets: Any) -> Terms:
        precision = bounded_exp(xp, -logits[SPREAD], most=1 - LEAST_LOG_SCALE)
        excess = bounded_exp(xp, logits[_FREEDOM], _MOST_LOG_FREEDOM + 1)
        freedom = _LEAST_FREEDOM + excess
        z = (logits[LOCATION] - targets[0]) * precision
        weights = (freedom + 1) / (freedom + z * z)
        squares = weights * z * z
        surprise = xp.log1p(z * z / freedom)

        # The logarithm of the constant that makes the density's area 1, and its derivative.
        low_error, low_slope = stirling_error(xp, freedom / 2)
        high_error, high_slope = stirling_error(xp, (freedom + 1) / 2)
        step = xp.log1p(1 / freedom)
        log_area = HALF_LOG_TWO_PI + 0.5 - 0.5 * freedom * step + low_error - high_error
        area_slope = 0.5 * (1 / (freedom + 1) - step + low_slope - high_slope)

        freedom_gradients = excess * (area_slope + 0.5 * (surprise - squares / freedom))
        gradients = [
            weights * z,
            held_within(xp, logits[SPREAD], 1 - squares, LEAST_LOG_SCALE, np.inf),
            held_within(
                xp, logits[_FREEDOM], freedom_gradients, -_MOST_LOG_FREEDOM, _MOST_LOG_FREEDOM
            ),
        ]
        hessians = [
            weights * precision,
            xp.maximum(2 * freedom / (freedom + 3), squares / 2),
            xp.maximum(_FREEDOM_HESSIAN, abs(freedom_gradients) / 2),
        ]
        losses = log_area - xp.log(precision) + 0.5 * (freedom + 1) * surprise
        return gradients, hessians, losses

    def first_guess(self, y: Array, weights: Array | None, offsets: Array) -> Link:
        robust = AbsoluteError().fit_column(y - offsets, weights, None)
        return location_scale_link(robust.shift, robust.scale, n_logits=3)

    def targets(self, y: Array, link: Link) -> Array:
        with np.errstate(over="ignore"):
            return super().targets(y, link).clip(-_FARTHEST, _FARTHEST)

    def level_targets(self, targets: Array) -> Array:
        return super().level_targets(targets).clip(-_FARTHEST_AVERAGED, _FARTHEST_AVERAGED)
