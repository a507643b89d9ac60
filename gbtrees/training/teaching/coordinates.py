"""Rows as points, between which a distance means something.

An *axis* is one or more coordinates that are scaled together: a standardised number, its rank,
whether it is blank, or the level of a category.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from gbtrees.data.libraries import vq
from gbtrees.data.schema import UNSEEN, Column, Schema
from gbtrees.features.levels import BLANK_CODE
from gbtrees.ops.arrays import Array

_MOST_AXES = 128
_LEVEL_COORDINATES = 32  # more levels than this get random directions, which are nearly orthogonal
_FARTHEST = 4.0  # standard deviations, toward which outlying numbers are squeezed
_ALIKE = 0.98  # a correlation of values and ranks, from which they share one axis
_LEAST_IMPORTANCE = 0.1  # of an even share


class _Axis(NamedTuple):
    place: int  # in a table's block
    encode: Callable[[Array], Array]  # from that place's values to ``[row, coordinate]``
    gain: float


class Coordinates:
    """The axes of some training rows, ``block[place, row]``, for the columns that have `gains`.

    `codes` are the columns of numbers that are also categories.
    """

    def __init__(self, schema: Schema, block: Array, gains: Array, codes: Collection[int]) -> None:
        owners = owners_of_places(schema)
        self._axes: list[_Axis] = []
        for place in np.argsort(-gains[owners], kind="stable").tolist():
            j = owners[place]
            if gains[j] <= 0 or len(self._axes) >= _MOST_AXES:
                break
            column = schema.columns[j] if place == j else Column("", "number")
            for encode in _encoders(block[place], column, is_code=j in codes, key=place):
                self._axes.append(_Axis(place, encode, gains[j]))
        widths = [axis.encode(block[axis.place, :1]).shape[1] for axis in self._axes]
        self.axis_ids = np.repeat(np.arange(len(widths)), widths)  # of each coordinate

    def __len__(self) -> int:
        return len(self._axes)

    @property
    def importances(self) -> Array:
        """Each axis's share of the gains, of which none has next to nothing."""
        gains = np.array([axis.gain for axis in self._axes])
        shares = gains / gains.sum() + _LEAST_IMPORTANCE / len(gains)
        return np.asarray(shares / shares.sum())

    def of(self, block: Array) -> Array:
        """Return float32 ``[row, coordinate]``."""
        return np.hstack([axis.encode(block[axis.place]) for axis in self._axes], dtype=np.float32)


def owners_of_places(schema: Schema) -> Array:
    """Return the column that each row of a table's block comes from."""
    owners = np.arange(schema.width)
    for places_by_column in (schema.number_places, schema.text_places):
        for j, places in places_by_column.items():
            owners[places] = j
    return owners


def find_centres(points: Array, rows_per_centre: int) -> Array:
    """Return the centres of clusters of the points, by a few steps of k-means."""
    centres = points[:: rows_per_centre if len(points) > rows_per_centre else len(points)].copy()
    for _ in range(8):
        cells = nearest_centres(points, centres)
        centres = np.array([points[cells == cell].mean(axis=0) for cell in np.unique(cells)])
    return centres


def nearest_centres(points: Array, centres: Array) -> Array:
    return np.asarray(vq.vq(points, centres, check_finite=False)[0])


def squared_distances(left: Array, right: Array) -> Array:
    """Return ``[row of left, row of right]``. Rounding can make some negative."""
    return np.asarray(np.matmul(*distance_factors(left, right)))


def distance_factors(left: Array, right: Array) -> tuple[Array, Array]:
    """Return two matrices whose product is the `squared_distances`."""
    left = np.column_stack([left, np.square(left).sum(axis=1), np.ones(len(left), left.dtype)])
    ones = np.ones(len(right), right.dtype)
    return left, np.vstack([-2 * right.T, ones, np.square(right).sum(axis=1)])


def _encoders(
    values: Array, column: Column, is_code: bool, key: int
) -> Iterator[Callable[[Array], Array]]:
    if column.order:
        ranks = {level: rank for rank, level in enumerate(column.order)}
        by_code = np.array([np.nan, np.nan, *(ranks.get(x, np.nan) for x in column.levels)])

        def ranks_of(codes: Array) -> Array:
            return by_code[(codes - UNSEEN).astype(np.intp)]

        for encode in _number_encoders(ranks_of(values)):
            yield partial(lambda encode, codes: encode(ranks_of(codes)), encode)
        return
    if column.kind == "category" or is_code:
        yield from _level_encoders(values, key)
    if column.kind != "category":
        yield from _number_encoders(values)


def _level_encoders(codes: Array, key: int) -> Iterator[Callable[[Array], Array]]:
    levels = np.unique(np.nan_to_num(codes, nan=BLANK_CODE))
    if len(levels) < 2:
        return
    if len(levels) == 2:
        directions = np.array([[-1.0], [1.0]]) / np.sqrt(2)
    elif len(levels) <= _LEVEL_COORDINATES:
        directions = np.eye(len(levels))
    else:
        signs = np.random.default_rng(key).choice([-1, 1], (len(levels), _LEVEL_COORDINATES))
        directions = signs / np.sqrt(_LEVEL_COORDINATES)
    directions = directions.astype(np.float32)

    def encode(codes: Array) -> Array:
        codes = np.nan_to_num(codes, nan=BLANK_CODE)
        places = levels.searchsorted(codes).clip(max=len(levels) - 1)
        return np.asarray(directions[places] * (levels[places] == codes)[:, None])

    yield encode


def _number_encoders(values: Array) -> Iterator[Callable[[Array], Array]]:
    """A skewed number gets an axis for its size and one for its rank. A blank is at the mean."""
    is_blank = np.isnan(values)
    if is_blank.any() and not is_blank.all():
        yield lambda values: np.isnan(values)[:, None] * np.sqrt(2)
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if len(distinct) < 2:
        return
    shares = counts / counts.sum()
    unit = abs(distinct).max()  # so that no square overflows
    sizes = _standardise(distinct / unit, shares)
    sizes = _standardise(sizes / np.sqrt(1 + np.square(sizes / _FARTHEST)), shares)
    ranks = _standardise(np.cumsum(shares) - shares / 2, shares)

    def encode(scores: Array, values: Array) -> Array:
        within = values.clip(distinct[0], distinct[-1]) / unit
        return np.nan_to_num(np.interp(within, distinct / unit, scores))[:, None]

    if (sizes * ranks * shares).sum() > _ALIKE:
        yield partial(encode, (sizes + ranks) / 2)
    else:
        yield partial(encode, sizes / np.sqrt(2))
        yield partial(encode, ranks / np.sqrt(2))


def _standardise(values: Array, shares: Array) -> Array:
    centred = values - (values * shares).sum()
    return np.asarray(centred / (np.sqrt((np.square(centred) * shares).sum()) or 1))
