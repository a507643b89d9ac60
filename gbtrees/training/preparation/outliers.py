"""Naming a target that looks mistyped. It is still trained on as it is, since it may be real."""

from operator import itemgetter

import numpy as np

from gbtrees.data.slices import mean_over
from gbtrees.ops.arrays import Array
from gbtrees.training.config import warn_user
from gbtrees.training.dataset import Dataset, Part
from gbtrees.training.tuning import OutlierSettings

_WARNING = (
    "y holds {value:g} in row {row}, so far out that it makes nearly all of the squared error. It "
    'is trained on as it is. If it is a mistake, correct it, or use loss="huber" or '
    '"absolute_error", which it would not sway.'
)


def warn_of_outliers(data: Dataset, settings: OutlierSettings) -> None:
    """Warn of the farthest value of each target, if it dwarfs all the ordinary ones together."""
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
        limit = reach * (len(data) * mean_over(inner.map(_squares, center))) ** 0.5
        by_part = data.parts.collect(_farthest, k, low[k] + width * center)
        distance, row, value = max(by_part, key=itemgetter(0))
        if distance > width * limit:
            warn_user(_WARNING.format(value=value, row=row))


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


def _farthest(part: Part, k: int, center: float) -> tuple[float, int, float]:
    """Return how far the farthest of the targets `k` is from `center`, its row and its value."""
    distances = np.nan_to_num(abs(_less_offsets(part)[:, k] - center))
    row = int(distances.argmax())
    return distances[row], part.table.origins[row], part.y.reshape(len(part), -1)[row, k]
