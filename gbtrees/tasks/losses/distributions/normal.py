"""The normal distribution, and the log-normal."""

import math
from typing import Any, ClassVar

import numpy as np

from gbtrees.data.libraries import stats
from gbtrees.features.expressions import Expression, Expressions
from gbtrees.ops.arrays import Array
from gbtrees.ops.sums import mean_and_deviation
from gbtrees.tasks.distribution import Distribution, SciPyDistribution
from gbtrees.tasks.losses.base import ABOVE_ZERO, Link
from gbtrees.tasks.losses.distributions.parametric import (
    HALF_LOG_TWO_PI,
    LOCATION,
    SPREAD,
    Likelihood,
    Parameters,
    Terms,
    bounded_exp,
    held_within,
)
from gbtrees.tasks.outputs import Output

# Of the logarithm of a row's scale over the target's own. A likelihood has no bound where some rows
# are predicted exactly, and their Hessians would leave the other rows' no digits.
LEAST_LOG_SCALE = -6.0


class NormalParameters(Parameters):
    """The mean, and the logarithm of the standard deviation."""

    name = "normal"
    parameter_names: ClassVar[tuple[str, ...]] = ("mean", "log std")

    def inverse_link(self, raw: Array) -> Array:
        return raw[:, :1].copy()

    def express(self, ops: Expressions, raw: Expression, n_logits: int) -> Expression:
        return raw.select([LOCATION])

    def distribution(self, raw: Array) -> Distribution:
        return SciPyDistribution(stats.norm, loc=raw[:, LOCATION], scale=np.exp(raw[:, SPREAD]))


class Normal(Likelihood):
    """Trained on the standardised target.

    The mean's derivatives are multiplied by the row's scale. That leaves each row's step as it is,
    but keeps the rows that already fit well from taking all the splits.
    """

    name = "normal"
    output: Output = NormalParameters()
    is_of_errors = True
    is_swayed_by_outliers = True

    @staticmethod
    def terms(xp: Any, logits: Any, targets: Any) -> Terms:
        precision = bounded_exp(xp, -logits[SPREAD], most=1 - LEAST_LOG_SCALE)
        z = (logits[LOCATION] - targets[0]) * precision
        squares = z * z
        spread_gradients = held_within(xp, logits[SPREAD], 1 - squares, LEAST_LOG_SCALE, np.inf)
        gradients = [z, spread_gradients]
        hessians = [precision, xp.maximum(2, 1 + squares / 2)]
        return gradients, hessians, 0.5 * squares - xp.log(precision) + HALF_LOG_TWO_PI

    def first_guess(self, y: Array, weights: Array | None, offsets: Array) -> Link:
        center, deviation = mean_and_deviation(y - offsets, weights)
        return location_scale_link(center, deviation or 1.0, n_logits=2)

    def targets(self, y: Array, link: Link) -> Array:
        shift = np.ravel(link.shift)[LOCATION]
        return ((y - shift) / np.ravel(link.scale)[LOCATION]).astype(np.float32)

    def level_targets(self, targets: Array) -> Array:
        return np.ascontiguousarray(targets.reshape(len(targets), -1)[:, :1].T)

    def step_bound(self, targets: Array) -> float:
        return max(float(np.ptp(self.level_targets(targets))), 1.0)

    def report(self, mean_loss: float, link: Link) -> float:
        return mean_loss + float(np.ravel(link.shift)[SPREAD])


class LogNormalParameters(Parameters):
    """The mean of ``log(y)``, and the logarithm of its standard deviation."""

    name = "lognormal"
    parameter_names = ("log median", "log sigma")
    is_logarithmic = True
    takes_exposure = True

    def inverse_link(self, raw: Array) -> Array:
        with np.errstate(under="ignore"):
            return np.exp(raw[:, [LOCATION]] + np.exp(2 * raw[:, [SPREAD]]) / 2)

    def express(self, ops: Expressions, raw: Expression, n_logits: int) -> Expression:
        return (raw.select([LOCATION]) + (raw.select([SPREAD]) * 2).exp() / 2).exp()

    def distribution(self, raw: Array) -> Distribution:
        sigmas = np.exp(raw[:, SPREAD])
        return SciPyDistribution(stats.lognorm, s=sigmas, scale=np.exp(raw[:, LOCATION]))


class LogNormal(Normal):
    """A row's targets are its standardised ``log(y)``, and ``log(y)`` itself for the density."""

    name = "lognormal"
    domain = ABOVE_ZERO
    output = LogNormalParameters()
    is_of_errors = False  # an offset is added to the logarithm
    is_swayed_by_outliers = False
    n_target_values = 2

    @staticmethod
    def terms(xp: Any, logits: Any, targets: Any) -> Terms:
        gradients, hessians, losses = Normal.terms(xp, logits, targets)
        return gradients, hessians, losses + targets[1]

    def first_guess(self, y: Array, weights: Array | None, offsets: Array) -> Link:
        return super().first_guess(np.log(y), weights, offsets)

    def targets(self, y: Array, link: Link) -> Array:
        logs = np.log(y)
        return np.stack([super().targets(logs, link), logs], axis=-1, dtype=np.float32)


def location_scale_link(center: float, unit: float, n_logits: int) -> Link:
    """Return the link under which logits of 0 are that location, and that scale."""
    shift = np.zeros(n_logits)
    shift[LOCATION] = center
    shift[SPREAD] = math.log(unit)
    scale = np.ones(n_logits)
    scale[LOCATION] = unit
    return Link(np.zeros(n_logits, np.float32), shift, scale)
