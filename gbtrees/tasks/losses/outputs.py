"""From raw predictions to those that users see."""

import numpy as np
from scipy import special

from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.compiler import kernel
from gbtrees.tasks.losses.base import Output


@kernel
def _two_probabilities(raw: Array, both: Array) -> None:
    for row in range(len(raw)):
        odds, likelier = np.exp(-abs(raw[row, 0])), np.uintp(raw[row, 0] > 0)
        both[row, likelier] = larger = 1 / (1 + odds)
        both[row, likelier ^ np.uintp(1)] = odds * larger


def outputs(raw: Array, output: Output) -> Array:
    """From ``[n_rows, logits_dimension]``. One logit gives a vector, or both classes' chances."""
    if output in ("softmax", "exp"):
        with np.errstate(under="ignore"):
            return special.softmax(raw, axis=1) if output == "softmax" else squeezed(np.exp(raw))
    if output == "sorted":  # which never raises the quantiles' summed loss
        return np.sort(raw, axis=1)
    if output == "share":
        return squeezed(special.expit(raw))
    if output == "expm1":
        return squeezed(np.expm1(raw.clip(0)))
    if output == "identity":
        return squeezed(raw)
    if raw.shape[1] > 1:
        return special.expit(raw)
    both = np.empty((len(raw), 2))
    _two_probabilities(raw, both)
    return both


def squeezed(raw: Array) -> Array:
    return raw if raw.shape[1] > 1 else raw[:, 0]
