"""Log loss: one logit for two classes, and a logit for each of more classes, or of many labels."""

import numpy as np

from gbtrees.ops.arrays import Array, Array1
from gbtrees.ops.elementary import exp, log1p_unit
from gbtrees.ops.runtime.kernels import kernel
from gbtrees.ops.sums import mean
from gbtrees.tasks.losses.base import MAX_STATISTICS, Link, Loss
from gbtrees.tasks.losses.elementwise import Elementwise

_ZERO, _ONE = np.float32(0), np.float32(1)
_LEAST_SHARE = 1e-12  # of a class that has no rows, or whose rows all have weight 0
_LEAST_MEAN = 1e-9


@kernel
def _logistic(
    logits: Array1[np.float32],
    targets: Array1[np.float32] | Array1[np.int32],
    gradients: Array1[np.float32],
    hessians: Array1[np.float32],
    losses: Array1[np.float32],
) -> None:
    for row in range(len(targets)):
        # From the smaller probability, so that neither tail is lost to rounding.
        sign = -_ONE if targets[row] else _ONE
        margin = sign * logits[row]
        odds = exp(-abs(margin))
        larger = _ONE / (_ONE + odds)
        smaller = odds * larger
        gradients[row] = sign * (larger if margin > _ZERO else smaller)
        hessians[row] = smaller * larger
        losses[row] = log1p_unit(odds) + (margin if margin > _ZERO else _ZERO)


@kernel
def _softmax(
    logits: Array1[np.float32],
    targets: Array1[np.int32],
    gradients: Array1[np.float32],
    hessians: Array1[np.float32],
    losses: Array1[np.float32],
) -> None:
    n_classes = len(logits) // len(targets)
    for row in range(len(targets)):
        first = np.uintp(row * n_classes)
        top = logits[first]
        for i in range(first, first + np.uintp(n_classes)):
            top = logits[i] if logits[i] > top else top
        for i in range(first, first + np.uintp(n_classes)):
            gradients[i] = logits[i] - top
        losses[row] = top - logits[first + np.uintp(targets[row])]
    for i in range(len(logits)):
        gradients[i] = exp(gradients[i])
    for row in range(len(targets)):
        first, total = np.uintp(row * n_classes), _ZERO
        for i in range(first, first + np.uintp(n_classes)):
            total += gradients[i]
        share = _ONE / total
        for i in range(first, first + np.uintp(n_classes)):
            probability = gradients[i] = gradients[i] * share
            hessians[i] = probability * (_ONE - probability)
        gradients[first + np.uintp(targets[row])] -= _ONE
        losses[row] += np.log(total)


@kernel
def _soft_logistic(
    logits: Array1[np.float32],
    targets: Array1[np.float32],
    gradients: Array1[np.float32],
    hessians: Array1[np.float32],
    losses: Array1[np.float32],
) -> None:
    for i in range(len(targets)):
        logit = logits[i]
        odds = exp(-abs(logit))
        larger = _ONE / (_ONE + odds)
        smaller, rest = odds * larger, _ONE - targets[i]
        gradients[i] = rest - smaller if logit > _ZERO else smaller - targets[i]
        hessians[i] = smaller * larger
        losses[i] = log1p_unit(odds) + abs(logit) * (rest if logit > _ZERO else targets[i])


class LogLoss(Loss):
    name = "log_loss"

    def __init__(self, n_classes: int) -> None:
        self.n_classes = n_classes
        self.output = "sigmoid" if n_classes == 2 else "softmax"

    def n_logits(self, y: Array) -> int:
        return 1 if self.n_classes == 2 else self.n_classes

    def fit_link(self, y: Array, weights: Array | None, offsets: Array | None = None) -> Link:
        if weights is None:
            shares = np.bincount(y, minlength=self.n_classes) / len(y)
        else:
            shares = np.array([mean(y == k, weights) for k in range(self.n_classes)])
        logs = np.log(np.maximum(shares, _LEAST_SHARE))
        base = logs[1:] - logs[0] if self.n_classes == 2 else logs
        if offsets is not None:
            base -= [mean(offsets[:, k], weights) for k in range(offsets.shape[1])]
        return Link(base.astype(np.float32))

    def targets(self, y: Array, link: Link) -> Array:
        return y

    def derivatives(
        self, logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
    ) -> None:
        (_logistic if self.n_classes == 2 else _softmax)(
            logits, targets, gradients, hessians, losses
        )

    def step_bound(self, targets: Array) -> float:
        # Two classes rarely make Newton's step blow up, and a tight bound slows their first rounds.
        return 4.0 if self.n_classes == 2 else 1.0

    def level_targets(self, targets: Array) -> Array:
        """Return each class's share; where they are too many, those of pools of them."""
        shares = np.arange(self.n_classes == 2, min(self.n_classes, MAX_STATISTICS))
        return (targets % MAX_STATISTICS == shares[:, None]).astype(np.float32)


class ShareLogLoss(Elementwise):
    """`y` is a share, or a soft label, from 0 to 1."""

    name = "log_loss"
    output = "share"
    compare = staticmethod(_soft_logistic)

    def check(self, y: Array, name: str) -> None:
        self.require((y >= 0) & (y <= 1), y, name, "a share from 0 to 1")

    def fit_column(
        self, y: Array, weights: Array | None, offsets: Array | None
    ) -> tuple[float, float, float]:
        share = min(max(mean(y, weights), _LEAST_MEAN), 1 - _LEAST_MEAN)
        base = float(np.log(share / (1 - share)))
        return base - (0 if offsets is None else mean(offsets, weights)), 0.0, 1.0

    def targets(self, y: Array, link: Link) -> Array:
        return y.astype(np.float32)

    def step_bound(self, targets: Array) -> float:
        return LogLoss(2).step_bound(targets)


class MultilabelLogLoss(Elementwise):
    """`y` is 0 or 1 for each label."""

    name = "log_loss"
    output = "sigmoid"
    compare = staticmethod(_logistic)

    def check(self, y: Array, name: str) -> None:
        self.require((y == 0) | (y == 1), y, name, "0 or 1 in each column of a 2-D target")

    def fit_column(
        self, y: Array, weights: Array | None, offsets: Array | None
    ) -> tuple[float, float, float]:
        column = None if offsets is None else offsets[:, None]
        return LogLoss(2).fit_link(y.astype(np.int32), weights, column).base[0], 0.0, 1.0

    def targets(self, y: Array, link: Link) -> Array:
        return y.astype(np.float32)

    def step_bound(self, targets: Array) -> float:
        return LogLoss(2).step_bound(targets)
