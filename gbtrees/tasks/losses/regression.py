"""Losses of an error: squared, Huber's, absolute and a quantile's; logarithmic and relative."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from gbtrees.data.accepts import FRACTION, POSITIVE, check, is_listing, one_of
from gbtrees.ops.arrays import Array
from gbtrees.ops.elementary import exp
from gbtrees.ops.runtime.kernels import kernel
from gbtrees.ops.sums import mean, mean_and_deviation
from gbtrees.tasks.losses.base import (
    ABOVE_ZERO,
    NON_NEGATIVE,
    Elementwise,
    Floats,
    Link,
    LogitLink,
    join_links,
)
from gbtrees.tasks.outputs import Exp, Expm1, Output, SortedQuantiles

# In units of the target's spread: see `Quantile`. In the tails, long steps overfit the few rows.
SOFTENING = np.float32(0.1)
CENTRAL_SOFTENING = np.float32(0.4)
NEAR = np.float32(3)  # an error within which a row's side hardly counts in its Hessian

_ZERO = np.float32(0)
_HALF = np.float32(0.5)
_ONE = np.float32(1)
_FARTHEST = 2.0**20  # spreads. A robust loss pulls no harder from beyond, and its sum stays exact
_FARTHEST_AVERAGED = 8
MEDIAN_SOFTENING = np.float32(0.3)
LARGEST_POWER = np.float32(7)  # a prediction over 1,000 times too high pulls no harder


@kernel
def _squared_error(
    logits: Floats, targets: Floats, gradients: Floats, hessians: Floats, losses: Floats
) -> None:
    for i in range(len(targets)):
        error = logits[i] - targets[i]
        gradients[i], hessians[i], losses[i] = error, 1, error * error


@kernel
def _huber(
    logits: Floats, targets: Floats, gradients: Floats, hessians: Floats, losses: Floats
) -> None:
    for i in range(len(targets)):
        error = logits[i] - targets[i]
        hessian = _ONE / (abs(error) if abs(error) > _ONE else _ONE)
        gradient = error * hessian
        gradients[i], hessians[i] = gradient, hessian
        losses[i] = gradient * (error - _HALF * gradient)


@kernel
def _pinball(
    quantiles: Floats,
    logits: Floats,
    targets: Floats,
    gradients: Floats,
    hessians: Floats,
    losses: Floats,
) -> None:
    for i in range(len(targets)):
        error = logits[i] - targets[i]
        slope = _ONE - quantiles[i] if error > _ZERO else -quantiles[i]
        gradients[i] = slope if error != _ZERO else _ZERO
        softening = SOFTENING + CENTRAL_SOFTENING * (_HALF - abs(quantiles[i] - _HALF))
        central_pull = np.sqrt(quantiles[i] * (_ONE - quantiles[i]))
        pull = abs(slope) + (central_pull - abs(slope)) * NEAR / (abs(error) + NEAR)
        hessians[i] = max(pull, _HALF * abs(slope)) / (abs(error) + softening)
        losses[i] = slope * error


@kernel
def _percentage_error(
    logits: Floats, targets: Floats, gradients: Floats, hessians: Floats, losses: Floats
) -> None:
    """`targets` holds a pair for each logit: the standardised logarithm of y, and its scale."""
    for i in range(len(logits)):
        error = logits[i] - targets[np.uintp(2 * i)]
        power = error * targets[np.uintp(2 * i + 1)]
        ratio = exp(power if power < LARGEST_POWER else LARGEST_POWER)
        gradients[i] = ratio if error > _ZERO else -ratio if error < _ZERO else _ZERO
        hessians[i], losses[i] = ratio / (abs(error) + MEDIAN_SOFTENING), abs(ratio - _ONE)


class _OfErrors(Elementwise):
    """Trained on the standardised target."""

    is_of_errors = True

    def check(self, y: Array, name: str) -> None:
        super().check(y, name)
        if _range(y) == math.inf:
            raise ValueError(f"The range of {name} is too wide for a float64. Scale it down.")

    def step_bound(self, targets: Array) -> float:
        # The range: a bound of one standard deviation underfits heavy tails badly.
        return _range(targets) or 1.0


class SquaredError(_OfErrors):
    """Reported as the root of its mean."""

    name = "squared_error"
    metric_name = "RMSE"
    metric_key = "rmse"
    metric_is_root = True
    has_constant_hessian = True
    has_target_as_residual = True
    is_swayed_by_outliers = True
    compare = staticmethod(_squared_error)

    def fit_column(self, y: Array, weights: Array | None, offsets: Array | None) -> LogitLink:
        center, deviation = mean_and_deviation(y, weights)
        return LogitLink(shift=center, scale=deviation or 1.0)

    def report(self, mean_loss: float, link: Link) -> float:
        return math.sqrt(mean_loss) * link.unit

    def row_losses(self, y: Array, predictions: Array) -> Array:
        return (predictions - y) ** 2


class _Robust(_OfErrors):
    """Standardised by the median distance from the median, which outliers cannot move."""

    def targets(self, y: Array, link: Link) -> Array:
        if y.ndim == 1 and len(link.base) > 1:  # several quantiles of one target
            y = np.repeat(y[:, None], len(link.base), axis=1)
        with np.errstate(over="ignore"):
            return np.clip((y - link.shift) / link.scale, -_FARTHEST, _FARTHEST).astype(np.float32)

    def level_targets(self, targets: Array) -> Array:
        return super().level_targets(targets).clip(-_FARTHEST_AVERAGED, _FARTHEST_AVERAGED)


class Huber(_Robust):
    """Squared within `delta` and linear beyond. None is the target's spread.

    Beyond `delta`, the Hessian is that of the tightest parabola above the loss. Its predictions
    are scored by their absolute error, which needs no `delta`.
    """

    name = "huber"
    metric_name = "Huber loss"
    metric_key = "mae"
    compare = staticmethod(_huber)

    def __init__(self, delta: float | None = None) -> None:
        self.delta = delta
        self.settings = {"huber_delta": delta or "auto"}

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        delta = check("huber_delta", parameters.get("huber_delta"), POSITIVE | one_of("auto"))
        return cls(None if delta == "auto" else delta)

    def fit_column(self, y: Array, weights: Array | None, offsets: Array | None) -> LogitLink:
        center = _quantile(y, 0.5, weights)
        delta = self.delta or _spread(y, weights)
        for _ in range(5):
            pulls = delta / np.maximum(abs(y - center), delta)
            center += mean(y - center, pulls if weights is None else pulls * weights)
        return LogitLink(shift=center, scale=delta)

    def report(self, mean_loss: float, link: Link) -> float:
        return mean_loss * link.square_unit

    def row_losses(self, y: Array, predictions: Array) -> Array:
        return abs(predictions - y)


class Quantile(_Robust):
    """The pinball loss of one quantile, or a logit for each of a list of them.

    It has no curvature, so a row's Hessian is ``|gradient| / (|error| + softening)``. A leaf whose
    rows all lie to one side then moves by about their typical error, whatever its size. The
    gradient is exact, so leaves settle at the true quantile.

    Near its prediction, a row counts the same on either side. In a tail one side's gradients are
    far smaller, so otherwise any small group on that side would seem worth a split and a long step.
    """

    name = "quantile"
    other_outputs: ClassVar[tuple[Output, ...]] = (SortedQuantiles(),)
    metric_name = "pinball loss"

    def __init__(self, quantiles: float | Sequence[float]) -> None:
        self.quantiles = np.atleast_1d(np.array(quantiles, np.float64))
        self.settings = {"quantile": quantiles}
        if is_listing(quantiles):
            self.output = SortedQuantiles()

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        given: Any = parameters.get("quantile")
        if not is_listing(given):
            return cls(check("quantile", given, FRACTION))
        quantiles = [check("Each quantile", value, FRACTION) for value in given]
        if not quantiles or quantiles != sorted(set(quantiles)):
            raise ValueError(
                f"quantile must list one or more, each above the last; found {given!r}."
            )
        return cls(quantiles)

    @property
    def metric_key(self) -> str:
        return "pinball" if len(self.quantiles) > 1 else f"pinball_{self.quantiles[0]:g}"

    def check(self, y: Array, name: str) -> None:
        if y.ndim > 1 and self.output.sorts_logits:
            raise ValueError(
                f"Several quantiles need a 1-D target, but {name} has shape {y.shape}."
            )
        super().check(y, name)

    def n_logits(self, y: Array) -> int:
        return len(self.quantiles) * super().n_logits(y)

    def fit_column(self, y: Array, weights: Array | None, offsets: Array | None) -> LogitLink:
        return LogitLink(shift=_quantile(y, self.quantiles[0], weights), scale=_spread(y, weights))

    def fit_link(self, y: Array, weights: Array | None, offsets: Array | None = None) -> Link:
        if len(self.quantiles) == 1:
            return super().fit_link(y, weights)
        spread = _spread(y, weights)
        shifts = [_quantile(y, quantile, weights) for quantile in self.quantiles]
        return join_links([LogitLink(shift=shift, scale=spread) for shift in shifts])

    def compare(
        self, logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
    ) -> None:
        quantiles = np.tile(self.quantiles.astype(np.float32), len(logits) // len(self.quantiles))
        _pinball(quantiles, logits, targets, gradients, hessians, losses)

    def level_targets(self, targets: Array) -> Array:
        middle = len(self.quantiles) // 2
        return super().level_targets(targets[:, middle] if middle else targets)

    def report(self, mean_loss: float, link: Link) -> float:
        return mean_loss * link.unit

    def row_losses(self, y: Array, predictions: Array) -> Array:
        return (y - predictions) * (self.quantiles - (y < predictions))


class AbsoluteError(Quantile):
    """Twice the pinball loss of the median."""

    name = "absolute_error"
    other_outputs = ()
    metric_name = "mean absolute error"
    metric_key = "mae"

    def __init__(self) -> None:
        super().__init__(0.5)
        self.settings = {}

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        return cls()

    def report(self, mean_loss: float, link: Link) -> float:
        return 2 * mean_loss * link.unit

    def row_losses(self, y: Array, predictions: Array) -> Array:
        return abs(predictions - y)


class LogError(SquaredError):
    """The squared error of ``log(1 + y)``, whose root is the RMSLE."""

    name = metric_key = "rmsle"
    domain = NON_NEGATIVE
    output = Expm1()
    metric_name = "RMSLE"
    is_of_errors = False  # an offset is added to the logarithm
    has_target_as_residual = False
    is_swayed_by_outliers = False

    def fit_column(self, y: Array, weights: Array | None, offsets: Array | None) -> LogitLink:
        return super().fit_column(np.log1p(y) - (0 if offsets is None else offsets), weights, None)

    def targets(self, y: Array, link: Link) -> Array:
        return super().targets(np.log1p(y), link)

    def row_losses(self, y: Array, predictions: Array) -> Array:
        return super().row_losses(np.log1p(y), np.log1p(predictions))


class PercentageError(Elementwise):
    """``|prediction / y - 1|``, under a log link. Its Hessians are made as `Quantile`'s are."""

    name = "mape"
    domain = ABOVE_ZERO._replace(description="a target above 0, since it divides by it")
    output = Exp()
    metric_name = "mean absolute relative error"
    compare = staticmethod(_percentage_error)

    def fit_column(self, y: Array, weights: Array | None, offsets: Array | None) -> LogitLink:
        logs = np.log(y) - (0 if offsets is None else offsets)
        pulls = np.exp(logs.min() - logs) * (1 if weights is None else weights)
        return LogitLink(shift=_quantile(logs, 0.5, pulls), scale=_spread(logs, weights))

    def targets(self, y: Array, link: Link) -> Array:
        logs = ((np.log(y) - link.shift) / link.scale).clip(-_FARTHEST, _FARTHEST)
        return np.stack(np.broadcast_arrays(logs, link.scale), axis=-1, dtype=np.float32)

    def level_targets(self, targets: Array) -> Array:
        return super().level_targets(targets[..., 0]).clip(-_FARTHEST_AVERAGED, _FARTHEST_AVERAGED)

    def step_bound(self, targets: Array) -> float:
        return _range(targets[..., 0]) or 1.0

    def row_losses(self, y: Array, predictions: Array) -> Array:
        return abs(predictions / y - 1)


def _range(values: Array) -> float:
    least = np.fmin.reduce(values, axis=None)
    most = np.fmax.reduce(values, axis=None)
    return float(most - least) if values.dtype == np.float32 else float(most) - float(least)


def _quantile(values: Array, share: float, weights: Array | None) -> float:
    """Return the least value with at least `share` of the weight at or below it.

    A model stores this. So one that a single row has is moved halfway to the next one inwards.
    """
    if weights is None:
        value = np.quantile(values, share, method="inverted_cdf")
    else:
        order = np.argsort(values, kind="stable")
        totals = np.cumsum(weights[order], dtype=np.float64)
        value = values[order[totals.searchsorted(share * totals[-1])]]
    inner = values[values > value if share <= 0.5 else values < value]
    if not len(inner) or np.count_nonzero(values == value) > 1:
        return float(value)
    return float(value / 2 + (inner.min() if share <= 0.5 else inner.max()) / 2)


def _spread(y: Array, weights: Array | None) -> float:
    """Return the median distance from the median, among the rows that are not at it."""
    distances = abs(y - _quantile(y, 0.5, weights))
    is_apart = distances > 0
    if not is_apart.any():
        return 1.0
    return _quantile(distances[is_apart], 0.5, None if weights is None else weights[is_apart])
