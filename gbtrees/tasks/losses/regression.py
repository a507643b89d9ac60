"""Losses of an error: squared, Huber's, absolute and a quantile's; logarithmic and relative."""

import math
from collections.abc import Sequence

import numpy as np

from gbtrees.ops.arrays import Array, Array1
from gbtrees.ops.elementary import exp
from gbtrees.ops.runtime.kernels import kernel
from gbtrees.ops.sums import mean, mean_and_deviation
from gbtrees.tasks.losses.base import Link
from gbtrees.tasks.losses.elementwise import Elementwise, join_columns

# In units of the target's spread: see `Quantile`. In the tails, long steps overfit the few rows.
SOFTENING, CENTRAL_SOFTENING = np.float32(0.1), np.float32(0.4)

_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)
_FARTHEST = 2.0**20  # spreads. A robust loss pulls no harder from beyond, and its sum stays exact
_FARTHEST_AVERAGED = 8
MEDIAN_SOFTENING = np.float32(0.3)
LARGEST_POWER = np.float32(7)  # a prediction over 1,000 times too high pulls no harder


@kernel
def _squared_error(
    logits: Array1[np.float32],
    targets: Array1[np.float32],
    gradients: Array1[np.float32],
    hessians: Array1[np.float32],
    losses: Array1[np.float32],
) -> None:
    for i in range(len(targets)):
        error = logits[i] - targets[i]
        gradients[i], hessians[i], losses[i] = error, 1, error * error


@kernel
def _huber(
    logits: Array1[np.float32],
    targets: Array1[np.float32],
    gradients: Array1[np.float32],
    hessians: Array1[np.float32],
    losses: Array1[np.float32],
) -> None:
    for i in range(len(targets)):
        error = logits[i] - targets[i]
        hessian = _ONE / (abs(error) if abs(error) > _ONE else _ONE)
        gradient = error * hessian
        gradients[i], hessians[i] = gradient, hessian
        losses[i] = gradient * (error - _HALF * gradient)


@kernel
def _pinball(
    quantiles: Array1[np.float32],
    logits: Array1[np.float32],
    targets: Array1[np.float32],
    gradients: Array1[np.float32],
    hessians: Array1[np.float32],
    losses: Array1[np.float32],
) -> None:
    for i in range(len(targets)):
        error = logits[i] - targets[i]
        slope = _ONE - quantiles[i] if error > _ZERO else -quantiles[i]
        gradients[i] = slope if error != _ZERO else _ZERO
        softening = SOFTENING + CENTRAL_SOFTENING * (_HALF - abs(quantiles[i] - _HALF))
        hessians[i], losses[i] = abs(slope) / (abs(error) + softening), slope * error


@kernel
def _percentage_error(
    logits: Array1[np.float32],
    targets: Array1[np.float32],
    gradients: Array1[np.float32],
    hessians: Array1[np.float32],
    losses: Array1[np.float32],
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
        if _range(y) == math.inf:
            raise ValueError(f"The range of {name} is too wide for a float64. Scale it down.")

    def targets(self, y: Array, link: Link) -> Array:
        return ((y - link.shift) / link.scale).astype(np.float32)

    def step_bound(self, targets: Array) -> float:
        # The range: a bound of one standard deviation underfits heavy tails badly.
        return _range(targets) or 1.0


class SquaredError(_OfErrors):
    """Reported as the root of its mean."""

    name = "squared_error"
    has_constant_hessian = True
    compare = staticmethod(_squared_error)

    def fit_column(
        self, y: Array, weights: Array | None, offsets: Array | None
    ) -> tuple[float, float, float]:
        center, deviation = mean_and_deviation(y, weights)
        return 0.0, center, deviation or 1.0

    def report(self, mean_loss: float, link: Link) -> float:
        return math.sqrt(mean_loss) * link.unit


class _Robust(_OfErrors):
    """Standardised by the median distance from the median, which outliers cannot move."""

    def targets(self, y: Array, link: Link) -> Array:
        y = np.repeat(y[:, None], len(link.base), 1) if y.ndim == 1 < len(link.base) else y
        with np.errstate(over="ignore"):
            return np.clip((y - link.shift) / link.scale, -_FARTHEST, _FARTHEST).astype(np.float32)

    def level_targets(self, targets: Array) -> Array:
        return super().level_targets(targets).clip(-_FARTHEST_AVERAGED, _FARTHEST_AVERAGED)


class Huber(_Robust):
    """Squared within `delta` and linear beyond. None is the target's spread.

    Beyond `delta`, the Hessian is that of the tightest parabola above the loss.
    """

    name = "huber"
    compare = staticmethod(_huber)

    def __init__(self, delta: float | None = None) -> None:
        self.delta = delta

    def fit_column(
        self, y: Array, weights: Array | None, offsets: Array | None
    ) -> tuple[float, float, float]:
        center, delta = _quantile(y, 0.5, weights), self.delta or _spread(y, weights)
        for _ in range(5):
            pulls = delta / np.maximum(abs(y - center), delta)
            center += mean(y - center, pulls if weights is None else pulls * weights)
        return 0.0, center, delta

    def report(self, mean_loss: float, link: Link) -> float:
        return mean_loss * link.square_unit


class Quantile(_Robust):
    """The pinball loss of one quantile, or a logit for each of several.

    It has no curvature, so a row's Hessian is ``|gradient| / (|error| + softening)``. A leaf whose
    rows all lie to one side then moves by about their typical error, whatever its size. The
    gradient is exact, so leaves settle at the true quantile.
    """

    name = "quantile"

    def __init__(self, quantiles: float | Sequence[float]) -> None:
        self.quantiles = np.atleast_1d(np.array(quantiles, np.float64))
        self.output = "sorted" if np.ndim(quantiles) else "identity"

    def check(self, y: Array, name: str) -> None:
        if y.ndim > 1 and self.output == "sorted":
            raise ValueError(
                f"Several quantiles need a 1-D target, but {name} has shape {y.shape}."
            )
        super().check(y, name)

    def n_logits(self, y: Array) -> int:
        return len(self.quantiles) * super().n_logits(y)

    def fit_column(
        self, y: Array, weights: Array | None, offsets: Array | None
    ) -> tuple[float, float, float]:
        return 0.0, _quantile(y, self.quantiles[0], weights), _spread(y, weights)

    def fit_link(self, y: Array, weights: Array | None, offsets: Array | None = None) -> Link:
        if len(self.quantiles) == 1:
            return super().fit_link(y, weights)
        spread = _spread(y, weights)
        return join_columns([(0.0, _quantile(y, q, weights), spread) for q in self.quantiles])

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


class AbsoluteError(Quantile):
    name = "absolute_error"

    def __init__(self) -> None:
        super().__init__(0.5)

    def report(self, mean_loss: float, link: Link) -> float:
        return 2 * mean_loss * link.unit


class LogError(SquaredError):
    """The squared error of ``log(1 + y)``, whose root is the RMSLE."""

    name = "rmsle"
    output = "expm1"
    is_of_errors = False  # an offset is added to the logarithm

    def check(self, y: Array, name: str) -> None:
        self.require(y >= 0, y, name, "a target of at least 0")

    def fit_column(
        self, y: Array, weights: Array | None, offsets: Array | None
    ) -> tuple[float, float, float]:
        return super().fit_column(np.log1p(y) - (0 if offsets is None else offsets), weights, None)

    def targets(self, y: Array, link: Link) -> Array:
        return super().targets(np.log1p(y), link)


class PercentageError(Elementwise):
    """``|prediction / y - 1|``, under a log link. Its Hessians are made as `Quantile`'s are."""

    name = "mape"
    output = "exp"
    compare = staticmethod(_percentage_error)

    def check(self, y: Array, name: str) -> None:
        self.require(y > 0, y, name, "a target above 0, since it divides by it")

    def fit_column(
        self, y: Array, weights: Array | None, offsets: Array | None
    ) -> tuple[float, float, float]:
        logs = np.log(y) - (0 if offsets is None else offsets)
        pulls = np.exp(logs.min() - logs) * (1 if weights is None else weights)
        return 0.0, _quantile(logs, 0.5, pulls), _spread(logs, weights)

    def targets(self, y: Array, link: Link) -> Array:
        logs = ((np.log(y) - link.shift) / link.scale).clip(-_FARTHEST, _FARTHEST)
        return np.stack(np.broadcast_arrays(logs, link.scale), axis=-1, dtype=np.float32)

    def level_targets(self, targets: Array) -> Array:
        return super().level_targets(targets[..., 0]).clip(-_FARTHEST_AVERAGED, _FARTHEST_AVERAGED)

    def step_bound(self, targets: Array) -> float:
        return _range(targets[..., 0]) or 1.0


def _range(values: Array) -> float:
    least, most = (ufunc.reduce(values, axis=None) for ufunc in (np.fmin, np.fmax))
    return float(most - least) if values.dtype == np.float32 else float(most) - float(least)


def _quantile(values: Array, share: float, weights: Array | None) -> float:
    """Return the least value with at least `share` of the weight at or below it."""
    if weights is None:
        return float(np.quantile(values, share, method="inverted_cdf"))
    order = np.argsort(values, kind="stable")
    totals = np.cumsum(weights[order], dtype=np.float64)
    return float(values[order[totals.searchsorted(share * totals[-1])]])


def _spread(y: Array, weights: Array | None) -> float:
    """Return the median distance from the median, among the rows that are not at it."""
    distances = abs(y - _quantile(y, 0.5, weights))
    is_apart = distances > 0
    if not is_apart.any():
        return 1.0
    return _quantile(distances[is_apart], 0.5, None if weights is None else weights[is_apart])
