"""Keeping one mistyped target from spoiling an update.

A target is moved to within a *limit* of its prediction. The limit starts at twice the errors that
the fit made. Rows past it vouch for one another, in one batch or over several, so a lasting shift
raises it quickly, and it then sinks back.
"""

import numpy as np

from gbtrees.model.record import ErrorLimits
from gbtrees.ops.arrays import Array
from gbtrees.tasks.losses.base import Link, Loss
from gbtrees.tasks.losses.survival import EVENT, TIME

_GROWTH = 1.5  # of the limit, for each row that is past it
_HALF_LIFE_ROWS = 500  # of a raised limit
_LARGEST = 2.0**1000


def has_error_limits(loss: Loss) -> bool:
    """Return whether the target is a quantity. One wrong class or rank has a bounded gradient."""
    return loss.is_of_rows and not loss.output.is_probability


def learn_error_limits(y: Array, raw: Array, loss: Loss) -> ErrorLimits | None:
    """Return the limits for a model that gives `raw` for these targets, if they are enough rows.

    They are rounded from the second largest distances, so they tell of no one row.
    """
    if len(y) < 3:
        return None
    observed, predicted = _compared(y, raw, loss)
    errors = abs(observed - predicted)
    spreads = abs(observed - np.median(observed, axis=0))
    # A model that has memorised its rows will still err by some of the targets' spread.
    sizes = np.maximum(2 * np.sort(errors, axis=0)[-2], np.sort(spreads, axis=0)[-2] / 4)
    if not ((sizes > 0) & (sizes < _LARGEST)).all():
        return None
    fractions, exponents = np.frexp(sizes)
    least = tuple(np.ldexp(np.ceil(fractions * 8) / 8, exponents).tolist())
    return ErrorLimits(least, least)


def limit_errors(
    y: Array, raw: Array, loss: Loss, link: Link, limits: ErrorLimits | None
) -> tuple[Array, ErrorLimits]:
    """Return an update's targets, none further than the limit from `raw`, and the next limits."""
    observed, predicted = _compared(y, raw, loss)
    least, present = limits or [_guessed_limits(predicted, loss, link)] * 2
    errors = abs(observed - predicted)
    # The k-th largest error is believed as far as the k - 1 larger ones can raise the limit.
    descending = -np.sort(-errors, axis=0)[:1000]
    with np.errstate(over="ignore"):
        raised = np.asarray(present) * _GROWTH ** np.arange(len(descending))[:, None]
        limit = np.maximum(np.minimum(2 * descending, raised).max(axis=0), present)
        later = np.minimum(2 * descending, _GROWTH * raised).max(axis=0)
    later = np.maximum(later, np.multiply(present, 0.5 ** (len(y) / _HALF_LIFE_ROWS)))
    limits = ErrorLimits(least, tuple(later.clip(least, _LARGEST).tolist()))
    if not (is_outlier := errors > limit).any():
        return y, limits
    moved = observed.clip(predicted - limit, predicted + limit)[is_outlier]
    y = y.copy()
    if loss.time_model is not None:
        y[is_outlier[:, 0], TIME] = np.exp(moved)
    else:
        y[is_outlier.reshape(y.shape)] = moved
    return y, limits


def _compared(y: Array, raw: Array, loss: Loss) -> tuple[Array, Array]:
    """Return what was observed and what was predicted, both ``[row, target]``."""
    if loss.time_model is not None:
        times = np.log(y[:, [TIME]])  # a time that was censored early is no surprise
        return np.where(y[:, [EVENT]] > 0, times, np.maximum(times, raw)), raw
    with np.errstate(over="ignore"):
        predicted = loss.output.centres(raw).clip(-_LARGEST, _LARGEST)
    y = y.reshape(len(y), -1)
    return np.where(np.isnan(y), predicted, y), predicted


def _guessed_limits(predicted: Array, loss: Loss, link: Link) -> tuple[float, ...]:
    """Return limits for a model that recorded none, from the scale of its link."""
    if loss.output.is_logarithmic and loss.time_model is None:
        sizes = 10 * np.maximum(predicted.max(axis=0), 1)
    else:
        sizes = 5 * np.resize(link.scale, predicted.shape[1])
    return tuple(sizes.clip(max=_LARGEST).tolist())
