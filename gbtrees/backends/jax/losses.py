"""The losses as the devices see them.

A pointwise loss is a JAX formula, which follows its own in `gbtrees.tasks.losses`. The host
computes any loss that has no formula here, and the devices pass it on.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from gbtrees.backends.jax.state import DeviceArray
from gbtrees.tasks.losses.base import Loss
from gbtrees.tasks.losses.classification import LogLoss, MultilabelLogLoss, ShareLogLoss
from gbtrees.tasks.losses.distributions.parametric import Likelihood, Terms
from gbtrees.tasks.losses.ordinal import BEND_GAIN, TILT_GAIN, Ordinal
from gbtrees.tasks.losses.regression import (
    CENTRAL_SOFTENING,
    LARGEST_POWER,
    MEDIAN_SOFTENING,
    NEAR,
    SOFTENING,
    AbsoluteError,
    Huber,
    LogError,
    PercentageError,
    Quantile,
    SquaredError,
)
from gbtrees.tasks.losses.survival import EVENT, TIME, AcceleratedFailureTime
from gbtrees.tasks.losses.tweedie import Gamma, Poisson, Tweedie

Result = tuple[DeviceArray, DeviceArray, DeviceArray]

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_FAR_TAIL = 3.0  # standard deviations, past which a hazard comes from its continued fraction
_FRACTION_TERMS = 16


@dataclass(frozen=True)
class DeviceLoss:
    """A loss as the devices compute it. Equal ones share a compiled program."""

    formula: Callable[..., Result]
    constants: tuple[Any, ...] = ()

    @property
    def is_on_host(self) -> bool:
        """Whether it has no formula, and so takes the host's derivatives as its targets."""
        return self.formula is _pass_through

    def __call__(self, logits: DeviceArray, targets: DeviceArray) -> Result:
        """From ``logits[logit, row]`` and ``targets[target, row]``, as `Loss.derivatives`."""
        gradients, hessians, losses = self.formula(logits, targets, *self.constants)
        may_have_gaps = not (self.is_on_host or self.formula is _likelihood)
        if may_have_gaps and 1 < len(logits) <= len(targets):
            is_gap = jnp.isnan(targets[:: len(targets) // len(logits)])
            gradients, hessians, losses = (
                jnp.where(is_gap, 0, part) for part in (gradients, hessians, losses)
            )
        return gradients, hessians, losses.mean(axis=0)


def to_device_loss(loss: Loss) -> DeviceLoss:
    if type(loss) is Ordinal and loss.n_classes > 2:
        return DeviceLoss(_ordinal, tuple(map(tuple, loss.shapes.tolist())))
    if type(loss) is LogLoss or type(loss) is Ordinal:
        return DeviceLoss(_logistic if loss.n_classes == 2 else _softmax)
    if type(loss) is Quantile or type(loss) is AbsoluteError:
        return DeviceLoss(_pinball, tuple(loss.quantiles.tolist()))
    if type(loss) is Poisson or type(loss) is Gamma or type(loss) is Tweedie:
        return DeviceLoss(_tweedie, (float(loss.power),))
    if isinstance(loss, Likelihood):
        return DeviceLoss(_likelihood, (loss.terms,))
    return DeviceLoss(_FORMULAS.get(type(loss), _pass_through))


def _pass_through(logits: DeviceArray, planes: DeviceArray) -> Result:
    """The planes are each logit's gradient, each logit's Hessian, and then the loss."""
    return planes[: len(logits)], planes[len(logits) : -1], planes[-1:]


def _exp(x: DeviceArray) -> DeviceArray:
    return jnp.exp(jnp.clip(x, -60, 60))


def _squared_error(logits: DeviceArray, targets: DeviceArray) -> Result:
    errors = logits - targets
    return errors, jnp.ones_like(errors), errors * errors


def _huber(logits: DeviceArray, targets: DeviceArray) -> Result:
    errors = logits - targets
    hessians = 1 / jnp.maximum(abs(errors), 1)
    gradients = errors * hessians
    return gradients, hessians, gradients * (errors - 0.5 * gradients)


def _pinball(logits: DeviceArray, targets: DeviceArray, *quantiles: float) -> Result:
    errors = logits - targets
    shares = np.array(quantiles, np.float32)[:, None]
    slopes = jnp.where(errors > 0, 1 - shares, -shares)
    softening = SOFTENING + CENTRAL_SOFTENING * (0.5 - abs(shares - 0.5))
    central_pulls = np.sqrt(shares * (1 - shares))
    pulls = abs(slopes) + (central_pulls - abs(slopes)) * NEAR / (abs(errors) + NEAR)
    hessians = jnp.maximum(pulls, 0.5 * abs(slopes)) / (abs(errors) + softening)
    return jnp.where(errors != 0, slopes, 0), hessians, slopes * errors


def _tweedie(logits: DeviceArray, targets: DeviceArray, power: float) -> Result:
    low = np.float32(power) - np.float32(1)
    high = np.float32(2) - np.float32(power)
    pull = targets[::2] * _exp(-low * logits)
    push = _exp(high * logits)
    losses = (pull / low if low else -pull * logits) + (push / high if high else logits)
    return push - pull, high * push + low * pull, losses - targets[1::2]


def _logistic(logits: DeviceArray, targets: DeviceArray) -> Result:
    signs = 1 - 2 * targets
    margins = signs * logits
    odds = _exp(-abs(margins))
    larger = 1 / (1 + odds)
    smaller = odds * larger
    losses = jnp.log1p(odds) + jnp.maximum(margins, 0)
    return signs * jnp.where(margins > 0, larger, smaller), smaller * larger, losses


def _soft_logistic(logits: DeviceArray, targets: DeviceArray) -> Result:
    odds = _exp(-abs(logits))
    larger = 1 / (1 + odds)
    smaller = odds * larger
    rest = 1 - targets
    losses = jnp.log1p(odds) + abs(logits) * jnp.where(logits > 0, rest, targets)
    return jnp.where(logits > 0, rest - smaller, smaller - targets), smaller * larger, losses


def _percentage_error(logits: DeviceArray, targets: DeviceArray) -> Result:
    errors = logits - targets[::2]
    ratios = _exp(jnp.minimum(errors * targets[1::2], LARGEST_POWER))
    return jnp.sign(errors) * ratios, ratios / (abs(errors) + MEDIAN_SOFTENING), abs(ratios - 1)


def _softmax(logits: DeviceArray, targets: DeviceArray) -> Result:
    is_target = targets == jnp.arange(len(logits), dtype=jnp.float32)[:, None]
    shifted = logits - logits.max(axis=0)
    odds = _exp(shifted)
    totals = odds.sum(axis=0, keepdims=True)
    probabilities = odds * (1 / totals)
    losses = jnp.log(totals) - jnp.where(is_target, shifted, 0).sum(axis=0)
    return probabilities - is_target, probabilities * (1 - probabilities), losses


def _ordinal(logits: DeviceArray, targets: DeviceArray, *shapes: tuple[float, ...]) -> Result:
    line, parabola, paces = np.array(shapes, np.float32)[:, :, None]
    gradients, _, losses = _softmax(logits, targets)
    probabilities = gradients + (targets == jnp.arange(len(logits), dtype=jnp.float32)[:, None])
    variance = (probabilities * (line - (probabilities * line).sum(axis=0)) ** 2).sum(axis=0)
    tilt = TILT_GAIN * (gradients * line).sum(axis=0) * line
    bend = BEND_GAIN * (gradients * parabola).sum(axis=0) * parabola
    return tilt + bend + gradients * paces, jnp.broadcast_to(variance, logits.shape), losses


def _likelihood(logits: DeviceArray, targets: DeviceArray, terms: Callable[..., Terms]) -> Result:
    gradients, hessians, losses = terms(jnp, logits, targets)
    return jnp.stack(gradients), jnp.stack(hessians), losses[None]


def _log_normal(logits: DeviceArray, targets: DeviceArray) -> Result:
    z = targets[TIME] - logits
    is_seen = targets[EVENT] > 0
    surprise = 0.5 * z * z + _LOG_ROOT_TWO_PI
    # In float32 the chance to survive underflows early, and `hazard - z` cancels before that.
    far = jnp.zeros_like(z)
    for k in range(_FRACTION_TERMS, 0, -1):
        far = k / (jnp.maximum(z, _FAR_TAIL) + far)
    survival = 0.5 * lax.erfc(z / math.sqrt(2))
    is_far = z > _FAR_TAIL
    hazards = jnp.where(is_far, z + far, jnp.exp(-surprise) / survival)
    hessians = hazards * jnp.where(is_far, far, hazards - z)
    losses = jnp.where(is_far, surprise + jnp.log(hazards), -jnp.log(survival))
    return (
        -jnp.where(is_seen, z, hazards),
        jnp.where(is_seen, 1, hessians),
        jnp.where(is_seen, surprise, losses),
    )


_FORMULAS: dict[type[Loss], Callable[..., Result]] = {
    SquaredError: _squared_error,
    LogError: _squared_error,
    PercentageError: _percentage_error,
    ShareLogLoss: _soft_logistic,
    Huber: _huber,
    MultilabelLogLoss: _logistic,
    AcceleratedFailureTime: _log_normal,
}
