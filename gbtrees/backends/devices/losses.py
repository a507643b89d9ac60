"""The pointwise losses' twins in JAX.

A twin takes ``logits[logit, row]`` and ``targets[target, row]``. It gives unweighted gradients and
Hessians like the logits, and a loss per row.
"""

from collections.abc import Callable

import jax.numpy as jnp

from gbtrees.backends.devices.state import DeviceArray
from gbtrees.losses.base import Loss
from gbtrees.losses.classification import LogLoss
from gbtrees.losses.regression import SquaredError

Result = tuple[DeviceArray, DeviceArray, DeviceArray]
Twin = Callable[[DeviceArray, DeviceArray], Result]


def _squared_error(logits: DeviceArray, targets: DeviceArray) -> Result:
    errors = logits - targets
    return errors, jnp.ones_like(errors), (errors * errors).mean(axis=0)


def _exp(x: DeviceArray) -> DeviceArray:
    return jnp.exp(jnp.clip(x, -60, 60))


def _logistic(logits: DeviceArray, targets: DeviceArray) -> Result:
    signs = 1 - 2 * targets
    margins = signs * logits
    odds = _exp(-abs(margins))
    larger = 1 / (1 + odds)
    smaller = odds * larger
    losses = jnp.log1p(odds) + jnp.maximum(margins, 0)
    return signs * jnp.where(margins > 0, larger, smaller), smaller * larger, losses.mean(axis=0)


def _softmax(logits: DeviceArray, targets: DeviceArray) -> Result:
    is_target = targets == jnp.arange(len(logits), dtype=jnp.float32)[:, None]
    shifted = logits - logits.max(axis=0)
    odds = _exp(shifted)
    totals = odds.sum(axis=0)
    probabilities = odds * (1 / totals)
    losses = jnp.log(totals) - jnp.where(is_target, shifted, 0).sum(axis=0)
    return probabilities - is_target, probabilities * (1 - probabilities), losses


def twin_of(loss: Loss) -> Twin:
    if type(loss) is SquaredError:
        return _squared_error
    if type(loss) is LogLoss:
        return _logistic if loss.n_classes == 2 else _softmax
    raise ValueError(f'backend="jax" cannot train {type(loss).__name__}. Use backend="numba".')
