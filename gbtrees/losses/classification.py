"""Log loss: one logit for two classes, and a logit per class for more."""

import numpy as np
from scipy import special

from gbtrees.losses.base import Link, Loss
from gbtrees.ops.buckets import Array
from gbtrees.ops.compiler import kernel
from gbtrees.ops.elementary import exp, log1p_unit
from gbtrees.ops.sums import mean

_ZERO, _ONE = np.float32(0), np.float32(1)
_MAX_STATISTICS = 32  # a level is described by this many class shares; more classes are pooled
_LEAST_SHARE = 1e-12  # of a class whose rows all have weight 0


@kernel
def _logistic(
    logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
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
    logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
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
def _two_probabilities(raw: Array, both: Array) -> None:
    for row in range(len(raw)):
        odds, likelier = np.exp(-abs(raw[row, 0])), np.uintp(raw[row, 0] > 0)
        both[row, likelier] = larger = 1 / (1 + odds)
        both[row, likelier ^ np.uintp(1)] = odds * larger


class LogLoss(Loss):
    def __init__(self, n_classes: int) -> None:
        self.n_classes = n_classes

    def fit_link(self, y: Array, weights: Array | None) -> Link:
        if weights is None:
            shares = np.bincount(y, minlength=self.n_classes) / len(y)
        else:
            shares = np.array([mean(y == k, weights) for k in range(self.n_classes)])
        logs = np.log(np.maximum(shares, _LEAST_SHARE))
        return Link((logs[1:] - logs[0] if self.n_classes == 2 else logs).astype(np.float32))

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
        shares = np.arange(self.n_classes == 2, min(self.n_classes, _MAX_STATISTICS))
        return (targets % _MAX_STATISTICS == shares[:, None]).astype(np.float32)


def probabilities(raw: Array) -> Array:
    """Each class's probability, from raw predictions ``[n_rows, logits_dimension]``."""
    if raw.shape[1] > 1:
        return special.softmax(raw, axis=1)
    both = np.empty((len(raw), 2))
    _two_probabilities(raw, both)
    return both
