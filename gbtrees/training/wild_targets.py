"""Keeping one mistyped target from spoiling a model of a quantity.

In `fit`, a target that dwarfs all the others together is moved to the edge of their range.

In an update, a target is moved to within a *limit* of its prediction. The limit starts at twice the
errors that the fit made. Rows past it vouch for one another, in one batch or over several, so a
lasting shift raises it quickly, and it then sinks back.
"""

import warnings
from dataclasses import replace
from itertools import chain
from operator import itemgetter

import numpy as np

from gbtrees.data.slices import mean_over
from gbtrees.model.record import ErrorLimits
from gbtrees.ops.arrays import Array
from gbtrees.tasks.losses.base import Link, Loss
from gbtrees.tasks.losses.survival import EVENT, TIME
from gbtrees.training.dataset import Dataset
from gbtrees.training.sliced_dataset import SlicedDataset

_MOST_WILD = 3  # targets of a fit, at each end. More are taken to be real
_WILD_SHARE = 0.95  # of the squared error
_HEAVY_ROW = 10.0  # times the mean weight: such a row stands for many, so it is not a slip
_WARNING = (
    "y holds {value:g} in row {row}, so far out that it would make nearly all of the squared error "
    "and spoil the fit of the others. It was trained on as {moved:g}. If it is a mistake, drop it. "
    'If it is real, use loss="poisson", or early_stopping=False to take it as it is.'
)

_GROWTH = 1.5  # of the limit, for each row that is past it
_HALF_LIFE_ROWS = 500  # of a raised limit
_LARGEST = 2.0**1000


def tame_wild_targets(data: SlicedDataset) -> SlicedDataset:
    """Return rows for squared error, whose weights have a mean of 1, without wild targets."""
    errors = data.parts.map(_less_offsets)
    ends = np.sort(_ends(errors.join(_ends)), axis=0)
    low, high = ends[_MOST_WILD], ends[-_MOST_WILD - 1]
    reach = (_WILD_SHARE / (1 - _WILD_SHARE)) ** 0.5
    for k in np.flatnonzero((high > low) & (ends[-1] - ends[0] > reach / 2 * (high - low))):
        # In units of the others' range, so that no square overflows.
        width = high[k] - low[k]
        inner = errors.map(_within, k, low[k], width)
        center = mean_over(inner)
        distance = reach * (len(data) * mean_over(inner.map(_squares, center))) ** 0.5
        sane = low[k] + width * (center - distance), low[k] + width * (center + distance)
        tamed = data.parts.map(_tamed, k, sane, (low[k], high[k]))
        for row, value, moved in chain.from_iterable(tamed.collect(itemgetter(1))):
            warnings.warn(_WARNING.format(value=value, row=row, moved=moved), stacklevel=9)
        data = SlicedDataset(tamed.map(itemgetter(0)), data.schema)
    return data


def _less_offsets(part: Dataset) -> Array:
    y = part.y.reshape(len(part), -1)
    return y if part.offsets is None else y - part.offsets


def _ends(values: Array) -> Array:
    """Return the few least and the few greatest values of each column."""
    n = _MOST_WILD + 1
    if np.isnan(values).any():
        known = (_ends(column[~np.isnan(column)]) for column in values.T)
        return np.column_stack([np.append(own, [np.nan] * (2 * n - len(own))) for own in known])
    if len(values) <= 2 * n:
        return values
    ordered = np.partition(values, (n - 1, -n), axis=0)
    return np.concatenate([ordered[:n], ordered[-n:]])


def _within(values: Array, k: int, low: float, width: float) -> Array:
    return np.nan_to_num((values[:, k] - low).clip(0, width) / width, nan=0.5)


def _squares(values: Array, center: float) -> Array:
    return (values - center) ** 2


def _tamed(
    part: Dataset, k: int, sane: tuple[float, float], inner: tuple[float, float]
) -> tuple[Dataset, list[tuple[int, float, float]]]:
    """Return the rows with targets `k` outside `sane` moved into `inner`, and those changes."""
    values = _less_offsets(part)[:, k]
    is_wild = (values < sane[0]) | (values > sane[1])
    rows = np.flatnonzero(is_wild & (True if part.weights is None else part.weights < _HEAVY_ROW))
    old = part.y.reshape(len(part), -1)
    new, offsets = old.copy(), old[rows, k] - values[rows]
    new[rows, k] = values[rows].clip(*inner) + offsets
    changes = zip(part.table.origins[rows].tolist(), old[rows, k], new[rows, k], strict=True)
    return replace(part, y=new.reshape(part.y.shape)), list(changes)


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
    errors, spreads = abs(observed - predicted), abs(observed - np.median(observed, axis=0))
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
    if not (is_wild := errors > limit).any():
        return y, limits
    moved, y = observed.clip(predicted - limit, predicted + limit)[is_wild], y.copy()
    if loss.time_model is not None:
        y[is_wild[:, 0], TIME] = np.exp(moved)
    else:
        y[is_wild.reshape(y.shape)] = moved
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
