"""Keeping one mistyped target from spoiling a model of a quantity.

A target that dwarfs all the others together is moved to the edge of their range.
"""

from dataclasses import replace
from itertools import chain
from operator import itemgetter

import numpy as np

from gbtrees.data.slices import mean_over
from gbtrees.ops.arrays import Array
from gbtrees.training.config import warn_user
from gbtrees.training.dataset import Dataset, Part
from gbtrees.training.tuning import OutlierSettings

_WARNING = (
    "y holds {value:g} in row {row}, so far out that it would make nearly all of the squared error "
    "and spoil the fit of the others. It was trained on as {moved:g}. If it is a mistake, drop it. "
    'If it is real, use loss="poisson", or early_stopping=False to take it as it is.'
)


def clip_outliers(data: Dataset, settings: OutlierSettings) -> Dataset:
    """Return rows for squared error, whose weights have a mean of 1, without outliers."""
    n_outer = settings.most_outliers + 1
    errors = data.parts.map(_less_offsets)
    ends = np.sort(_ends(errors.join(_ends, n_outer), n_outer), axis=0)
    low = ends[n_outer - 1]
    high = ends[-n_outer]
    reach = (settings.share_of_error / (1 - settings.share_of_error)) ** 0.5
    for k in np.flatnonzero((high > low) & (ends[-1] - ends[0] > reach / 2 * (high - low))):
        # In units of the others' range, so that no square overflows.
        width = high[k] - low[k]
        inner = errors.map(_within, k, low[k], width)
        center = mean_over(inner)
        distance = reach * (len(data) * mean_over(inner.map(_squares, center))) ** 0.5
        sane = low[k] + width * (center - distance), low[k] + width * (center + distance)
        clipped = data.parts.map(_clip_part, k, sane, (low[k], high[k]), settings.heavy_row)
        for row, value, moved in chain.from_iterable(clipped.collect(itemgetter(1))):
            warn_user(_WARNING.format(value=value, row=row, moved=moved))
        data = Dataset(clipped.map(itemgetter(0)), data.schema)
    return data


def _less_offsets(part: Part) -> Array:
    y = part.y.reshape(len(part), -1)
    return y if part.offsets is None else y - part.offsets


def _ends(values: Array, n: int) -> Array:
    """Return the `n` least and the `n` greatest values of each column."""
    if np.isnan(values).any():
        known = (_ends(column[~np.isnan(column)], n) for column in values.T)
        return np.column_stack([np.append(x, [np.nan] * (2 * n - len(x))) for x in known])
    if len(values) <= 2 * n:
        return values
    ordered = np.partition(values, (n - 1, -n), axis=0)
    return np.concatenate([ordered[:n], ordered[-n:]])


def _within(values: Array, k: int, low: float, width: float) -> Array:
    return np.nan_to_num((values[:, k] - low).clip(0, width) / width, nan=0.5)


def _squares(values: Array, center: float) -> Array:
    return (values - center) ** 2


def _clip_part(
    part: Part, k: int, sane: tuple[float, float], inner: tuple[float, float], heavy_row: float
) -> tuple[Part, list[tuple[int, float, float]]]:
    """Return the rows with targets `k` outside `sane` moved into `inner`, and those changes."""
    values = _less_offsets(part)[:, k]
    is_outlier = (values < sane[0]) | (values > sane[1])
    rows = np.flatnonzero(is_outlier & (True if part.weights is None else part.weights < heavy_row))
    old = part.y.reshape(len(part), -1)
    new = old.copy()
    offsets = old[rows, k] - values[rows]
    new[rows, k] = values[rows].clip(*inner) + offsets
    changes = zip(part.table.origins[rows].tolist(), old[rows, k], new[rows, k], strict=True)
    return replace(part, y=new.reshape(part.y.shape)), list(changes)
