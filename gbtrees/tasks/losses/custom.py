"""A user's own loss: a function from ``(y, raw predictions)`` to gradients and Hessians."""

import copy
import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np

from gbtrees.data.libraries import optimize
from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.runtime.kernels import kernel
from gbtrees.ops.sums import mean
from gbtrees.tasks.losses.base import BoundLoss, Floats, Link, LogitLink, Loss, join_links
from gbtrees.tasks.losses.classification import LogLoss
from gbtrees.tasks.losses.regression import SquaredError
from gbtrees.tasks.outputs import squeezed

CUSTOM = "custom"

_LARGEST_LOSS = 2.0**30
_LARGEST_OFFSET = 1e5  # typical errors; float32 logits then move in steps of 1% of one
_MISLEADING = 8  # a factor between the Hessians and the change of the gradients
_LEAST_CURVATURE = 0.01  # a penalty would swamp smaller Hessians, so they are scaled up
_EXPONENTS = -128, 128  # of 2, between which a typical error is looked for
_SOFTENING = 0.2  # typical errors
# The target may be tiny, or vary by little beside its size.
_TO_THE_LAST_BITS = {"xtol": 1e-300, "rtol": 1e-14, "maxiter": 300, "disp": False}


@kernel
def _integrate(
    logits: Floats,
    gradients: Floats,
    half: float,
    last: Array2[np.float32],
    totals: Array1[np.float64],
    losses: Floats,
) -> None:
    """Add to `totals` a trapezoid from the `last` logits and gradients, and sum them by row."""
    for i in range(len(logits)):
        totals[i] += half * (logits[i] - last[0, i]) * (gradients[i] + last[1, i])
        last[0, i], last[1, i] = logits[i], gradients[i]
    width = len(logits) // len(losses)
    for row in range(len(losses)):
        total = totals[np.uintp(row * width)]
        for k in range(1, width):
            total += totals[np.uintp(row * width + k)]
        losses[row] = min(max(total, -_LARGEST_LOSS), _LARGEST_LOSS)


class Custom(Loss):
    """`like` is the built-in loss for the same kind of target, and lends its output and scores.

    The function gives no loss, so that is the gradient's integral along each row's path since the
    first round, by the trapezoid rule. It starts at 0 and falls.
    """

    name = CUSTOM
    metric_name = "custom loss"
    is_pointwise = False
    is_path_dependent = True
    built_in: ClassVar[Loss]

    def __init__(self, function: Any, like: Loss) -> None:
        self.output = like.output
        self._function = function
        self._like = like
        self._link = Link(np.zeros(1, np.float32))

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        return cls(parameters.get("loss"), cls.built_in)

    @property
    def metric_key(self) -> str:
        return self._like.metric_key

    def n_logits(self, y: Array) -> int:
        return self._like.n_logits(y)

    def check(self, y: Array, name: str) -> None:
        self._like.check(y, name)
        if np.isnan(y).any():
            raise ValueError(f"{name} has NaN (a gap), which only the built-in losses take.")

    def linked(self, link: Link) -> Self:
        linked = copy.copy(self)
        linked._link = link
        return linked

    def check_offsets(self, offsets: Array) -> None:
        if (abs(offsets) > _LARGEST_OFFSET * self._link.scale).any():
            raise ValueError(
                f"An offset reaches {abs(offsets).max():g}, which would drown errors of about "
                f"{self._link.unit:g} in a function's loss. Subtract it from y instead."
            )

    def bind(
        self, targets: Array, weights: Array | None, groups: Array | None, n_threads: int
    ) -> BoundLoss:
        link = self._link
        y = targets.view()
        y.flags.writeable = False
        scales = np.resize(np.asarray(link.scale, np.float64), len(y) * len(link.base))
        curvatures = np.resize(np.asarray(link.curvature, np.float64), len(scales))
        last = np.zeros((2, len(scales)), np.float32)
        totals = np.zeros(len(scales))
        half = 0.0  # the first call starts the path

        def derivatives(logits: Array, gradients: Array, hessians: Array, losses: Array) -> None:
            nonlocal half
            raw = link.raw(logits.reshape(len(y), -1))
            raw_gradients, raw_hessians = map(np.ravel, self._call(y, raw))
            np.divide(raw_gradients, scales * curvatures, out=gradients, casting="same_kind")
            if link.replaces_hessians:
                hessians[:] = _secants(gradients, (raw.ravel() - y.ravel()) / scales)
            else:
                np.divide(raw_hessians, curvatures, out=hessians, casting="same_kind")
            _integrate(logits, gradients, half, last, totals, losses)
            half = 0.5

        return derivatives

    def level_targets(self, targets: Array) -> Array:
        like = self._like
        return like.level_targets(like.targets(targets, like.fit_link(targets, None)))

    def report(self, mean_loss: float, link: Link) -> float:
        return mean_loss * link.square_unit * float(np.mean(link.curvature))

    def row_losses(self, y: Array, predictions: Array) -> Array:
        return self._like.row_losses(y, predictions)

    def _call(self, y: Array, raw: Array) -> tuple[Array, Array]:
        """A negative Hessian counts by its size, so that a step still goes downhill."""
        predictions = squeezed(raw)
        result = self._function(y, predictions)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise ValueError(
                "The loss function must return (gradients, hessians), but returned a "
                f"{type(result).__name__}."
            )
        gradients = _checked(result[0], "gradients", predictions.shape)
        hessians = _checked(result[1], "Hessians", predictions.shape)
        return gradients.reshape(raw.shape), abs(hessians).reshape(raw.shape)


class CustomClassification(Custom):
    """A classifier's function, which starts from the log-odds of the classes as log loss does."""

    problem = "classification"
    built_in = LogLoss()
    output = LogLoss.output
    other_outputs = LogLoss.other_outputs

    def for_classes(self, n_classes: int) -> Loss:
        return CustomClassification(self._function, self._like.for_classes(n_classes))

    def for_multilabel(self) -> Loss:
        return CustomClassification(self._function, self._like.for_multilabel())

    def fit_link(self, y: Array, weights: Array | None, offsets: Array | None = None) -> Link:
        return self._like.fit_link(y, weights, offsets)

    def step_bound(self, targets: Array) -> float:
        return self._like.step_bound(targets)


class CustomRegression(Custom):
    """A regressor's function, whose start and units are found by calling it."""

    built_in = SquaredError()
    max_step = math.inf
    has_own_units = True

    def fit_link(self, y: Array, weights: Array | None, offsets: Array | None = None) -> Link:
        raw = np.zeros((len(y), self.n_logits(y))) + (0 if offsets is None else offsets)
        columns = [self._fit_column(y, weights, raw, k) for k in range(raw.shape[1])]
        links, curvatures, are_misleading = zip(*columns, strict=True)
        curvature = np.array(curvatures) if len(columns) > 1 else curvatures[0]
        link = join_links(links)
        return link._replace(curvature=curvature, replaces_hessians=any(are_misleading))

    def _fit_column(
        self, y: Array, weights: Array | None, raw: Array, k: int
    ) -> tuple[LogitLink, float, bool]:
        """Return the constant at which the gradients cancel, and the size of a step from there.

        Also return `Link.curvature`, and whether the Hessians say little of how the gradients
        change. That is so of the absolute error, whether they are given as 0 or as 1.
        """
        step = np.arange(raw.shape[1]) == k

        @cache
        def slope(constant: float) -> float:
            return mean(self._call(y, raw + constant * step)[0][:, k], weights)

        near = 0.0
        far = -float(np.sign(slope(0.0)))
        while far and slope(far) * far < 0 and abs(far) < 1e100:
            near = far
            far *= 2
        has_root = far and slope(far) * far >= 0
        shift = optimize.brentq(slope, near, far, **_TO_THE_LAST_BITS) if has_root else 0.0
        gradients, hessians = self._call(y, raw + shift * step)
        pull = mean(abs(gradients[:, k]), weights)
        hessian = mean(hessians[:, k], weights)
        by_newton = LogitLink(shift=shift, scale=pull / (hessian or math.inf) or 1.0)
        if not (has_root or slope(0.0) == 0) or not pull:
            return by_newton, 1.0, False
        reach = _reach(lambda distance: (slope(shift + distance) - slope(shift - distance)) / pull)
        if reach is None or 1 / _MISLEADING < hessian * reach / pull < _MISLEADING:
            return by_newton, hessian if 0 < hessian < _LEAST_CURVATURE else 1.0, False
        return LogitLink(shift=shift, scale=reach), pull / reach, True


def _reach(rise: Callable[[float], float]) -> float | None:
    """Return about the typical error: twice the distance at which `rise` first comes to 1.

    `rise` is the change of the mean gradient over so far on each side, in mean sizes of a gradient.
    """
    low, high = _EXPONENTS
    with np.errstate(all="ignore"):
        while high - low > 1:
            middle = (low + high) // 2
            try:
                is_far_enough = rise(2.0**middle) >= 1
            except ValueError:  # the function overflows that far out
                is_far_enough = True
            if is_far_enough:
                high = middle
            else:
                low = middle
    return None if low == _EXPONENTS[0] or high == _EXPONENTS[1] else 2.0**high * 2**0.5


def _secants(gradients: Array, errors: Array) -> Array:
    """Return Hessians by which a leaf moves about as far as its rows' errors, as in `Quantile`."""
    return np.where(gradients * errors > 0, abs(gradients) / (abs(errors) + _SOFTENING), 1)


def _checked(values: Any, name: str, shape: tuple[int, ...]) -> Array:
    array = np.asarray(values, np.float64)
    if array.shape not in (shape, ()):
        raise ValueError(
            f"The loss function returned {name} of shape {array.shape}, but its predictions have "
            f"shape {shape}."
        )
    array = np.broadcast_to(array, shape)
    if not (is_finite := np.isfinite(array)).all():
        row = np.unravel_index(is_finite.argmin(), shape)
        raise ValueError(f"The loss function returned {array[row]} among its {name}.")
    return array
