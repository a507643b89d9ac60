"""From raw predictions to those that users see."""

import numpy as np

from gbtrees.ops.arrays import Array, Array2
from gbtrees.ops.runtime.kernels import kernel
from gbtrees.tasks.losses.base import Output


@kernel
def _two_probabilities(raw: Array2[np.float64], both: Array2[np.float64]) -> None:
    for row in range(len(raw)):
        odds, likelier = np.exp(-abs(raw[row, 0])), np.uintp(raw[row, 0] > 0)
        both[row, likelier] = larger = 1 / (1 + odds)
        both[row, likelier ^ np.uintp(1)] = odds * larger


def outputs(raw: Array, output: Output) -> Array:
    """From ``[n_rows, logits_dimension]``. One logit gives a vector, or both classes' chances."""
    if output == "identity":
        return squeezed(raw)
    if output == "sigmoid":
        return _sigmoid(raw) if raw.shape[1] > 1 else _both_classes(raw)
    if output in ("softmax", "exp"):
        with np.errstate(under="ignore"):
            return _softmax(raw) if output == "softmax" else squeezed(np.exp(raw))
    if output == "sorted":  # which never raises the quantiles' summed loss
        return np.sort(raw, axis=1)
    if output == "share":
        return squeezed(_sigmoid(raw))
    return squeezed(np.expm1(raw.clip(0)))


def _softmax(raw: Array) -> Array:
    odds = np.exp(raw - raw.max(axis=1, keepdims=True))
    odds /= odds.sum(axis=1, keepdims=True)
    return odds


def _sigmoid(raw: Array) -> Array:
    return np.ascontiguousarray(_both_classes(raw.reshape(-1, 1))[:, 1]).reshape(raw.shape)


def _both_classes(raw: Array) -> Array:
    both = np.empty((len(raw), 2))
    _two_probabilities(np.ascontiguousarray(raw, np.float64), both)
    return both


def squeezed(raw: Array) -> Array:
    return raw if raw.shape[1] > 1 else raw[:, 0]
