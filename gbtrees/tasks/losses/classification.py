"""Log loss: one logit for two classes, and a logit for each of more classes, or of many labels."""

import numpy as np

from gbtrees.ops.arrays import Array, Array1
from gbtrees.ops.elementary import exp, log1p_unit
from gbtrees.ops.runtime.kernels import kernel
from gbtrees.ops.sums import mean
from gbtrees.tasks.losses.base import (
    MAX_STATISTICS,
    Domain,
    Elementwise,
    Floats,
    Link,
    LogitLink,
    Loss,
)
from gbtrees.tasks.outputs import Output, Share, Sigmoid, Softmax

_ZERO = np.float32(0)
_ONE = np.float32(1)
_LEAST_SHARE = 1e-12  # of a class that has no rows, or whose rows all have weight 0
_LEAST_MEAN = 1e-9
_LEAST_PROBABILITY = np.finfo(np.float64).eps  # as in scikit-learn's log_loss
# Two classes rarely make Newton's step blow up, and a tight bound slows their first rounds.
_MAX_BINARY_STEP = 4.0


@kernel
def _logistic(
    logits: Floats,
    targets: Floats | Array1[np.int32],
    gradients: Floats,
    hessians: Floats,
    losses: Floats,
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
    logits: Floats, targets: Array1[np.int32], gradients: Floats, hessians: Floats, losses: Floats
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
    logits: Floats, targets: Floats, gradients: Floats, hessians: Floats, losses: Floats
) -> None:
    for i in range(len(targets)):
        logit = logits[i]
        odds = exp(-abs(logit))
        larger = _ONE / (_ONE + odds)
        smaller, rest = odds * larger, _ONE - targets[i]
        gradients[i] = rest - smaller if logit > _ZERO else smaller - targets[i]
        hessians[i] = smaller * larger
        losses[i] = log1p_unit(odds) + abs(logit) * (rest if logit > _ZERO else targets[i])


def _cross_entropies(y: Array, probabilities: Array) -> Array:
    surprise_if_true = -np.log(probabilities.clip(_LEAST_PROBABILITY))
    surprise_if_false = -np.log((1 - probabilities).clip(_LEAST_PROBABILITY))
    return y * surprise_if_true + (1 - y) * surprise_if_false


class LogLoss(Loss):
    """`y` is the code of each row's class."""

    name = "log_loss"
    problem = "classification"
    output: Output = Sigmoid()
    other_outputs = (Softmax(),)
    metric_name = "log loss"
    has_target_as_residual = True

    def __init__(self, n_classes: int = 2) -> None:
        self.n_classes = n_classes
        self.output = Sigmoid() if n_classes == 2 else Softmax()

    def for_classes(self, n_classes: int) -> Loss:
        return LogLoss(n_classes)

    def for_multilabel(self) -> Loss:
        return MultilabelLogLoss()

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

    def derivatives(
        self, logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
    ) -> None:
        formula = _logistic if self.n_classes == 2 else _softmax
        formula(logits, targets, gradients, hessians, losses)

    def step_bound(self, targets: Array) -> float:
        return _MAX_BINARY_STEP if self.n_classes == 2 else self.max_step

    def level_targets(self, targets: Array) -> Array:
        """Return each class's share; where they are too many, those of pools of them."""
        pools = np.arange(self.n_classes == 2, min(self.n_classes, MAX_STATISTICS))
        return (targets % MAX_STATISTICS == pools[:, None]).astype(np.float32)

    def row_losses(self, y: Array, predictions: Array) -> Array:
        """The classes of a softmax share one loss."""
        if self.n_classes == 2:
            return _cross_entropies(y, predictions)
        of_true_class = (y * predictions).sum(axis=1, keepdims=True)
        return -np.log(of_true_class.clip(_LEAST_PROBABILITY))


class ShareLogLoss(Elementwise):
    """`y` is a share, or a soft label, from 0 to 1."""

    name = "log_loss"
    domain = Domain("a share from 0 to 1", low=0.0, high=1.0)
    output: Output = Share()
    metric_name = "log loss"
    max_step = _MAX_BINARY_STEP
    has_target_as_residual = True
    compare = staticmethod(_soft_logistic)

    def fit_column(self, y: Array, weights: Array | None, offsets: Array | None) -> LogitLink:
        share = min(max(mean(y, weights), _LEAST_MEAN), 1 - _LEAST_MEAN)
        log_odds = float(np.log(share / (1 - share)))
        return LogitLink(base=log_odds - (0 if offsets is None else mean(offsets, weights)))

    def targets(self, y: Array, link: Link) -> Array:
        return y.astype(np.float32)

    def row_losses(self, y: Array, predictions: Array) -> Array:
        return _cross_entropies(y, predictions)


class MultilabelLogLoss(ShareLogLoss):
    """What `LogLoss` becomes where `y` is 0 or 1 for each of several labels."""

    problem = "classification"
    output = Sigmoid()
    compare = staticmethod(_logistic)

    def check(self, y: Array, name: str) -> None:
        self.require((y == 0) | (y == 1), y, name, "0 or 1 in each column of a 2-D target")

    def fit_column(self, y: Array, weights: Array | None, offsets: Array | None) -> LogitLink:
        column = None if offsets is None else offsets[:, None]
        return LogitLink(base=LogLoss().fit_link(y.astype(np.int32), weights, column).base[0])
