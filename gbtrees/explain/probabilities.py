"""SHAP values in probabilities: those of the logits, rescaled so that they still add up."""

import numpy as np
from scipy import special

from gbtrees.ops.buckets import Array


def probabilities(raw: Array, is_softmax: bool) -> Array:
    return np.asarray(special.softmax(raw, axis=-1) if is_softmax else special.expit(raw))


def rescaled(values: Array, start: Array, is_softmax: bool) -> Array:
    """Return ``values[row, column, logit]``, which lead on from ``start[row, logit]``.

    Each is multiplied by the mean slope of the link along the way. With several classes, a column
    moves a class by how much more it adds to that logit than to the weighted mean of them all.
    """
    if not is_softmax:  # as two classes, of which the first has the logit 0
        both = (np.stack([0 * one, one], axis=-1) for one in (values.swapaxes(1, 2), start))
        return _of_classes(*both)[..., 1].swapaxes(1, 2)
    return _of_classes(values, start)


def _of_classes(values: Array, start: Array) -> Array:
    before, after = (special.log_softmax(x, axis=-1) for x in (start, start + values.sum(axis=-2)))
    # The change of each probability, over that of its logarithm.
    slopes = (np.exp(np.maximum(before, after)) * special.exprel(-abs(after - before)))[
        ..., None, :
    ]
    means = (slopes * values).sum(axis=-1, keepdims=True) / slopes.sum(axis=-1, keepdims=True)
    return np.asarray(slopes * (values - means))
