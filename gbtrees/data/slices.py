"""One value for each consecutive slice of the rows, wherever the slices are kept.

Code that reduces over rows sends a function to the slices and merges the answers, so it is the same
for data in memory, which is one slice, and for data on a cluster's workers. The reductions here
give the very result that one slice of all the rows would. Training calls its slices *parts*.
"""

import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from itertools import compress
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from gbtrees.ops.arrays import Array
from gbtrees.ops.sums import SUM_BITS, exponent_of, integer_sum

Item = TypeVar("Item", covariant=True)
Result = TypeVar("Result")

_LIMB_BITS = 21  # 2**32 whole numbers of so many bits sum exactly in a float64
_N_LIMBS = 3
_HEAVIEST = 1024  # a level's heaviest row counts this much, and lighter rows are rounded down


class PerSlice(Generic[Item]):
    """Numbered slices in this process, in the order of their rows.

    A function is called with a slice's item and `args`. An argument that is itself `PerSlice` gives
    each call its item of the same number. Whatever else a function refers to may be sent to another
    machine, so it should refer to little.
    """

    is_remote: ClassVar[bool] = False

    def __init__(self, items: dict[int, Item]) -> None:
        self.items: dict[int, Any] = items

    @staticmethod
    def of(*items: Result) -> "PerSlice[Result]":
        return PerSlice(dict(enumerate(items)))

    def __len__(self) -> int:
        return len(self.items)

    def collect(self, function: Callable[..., Result], *args: Any) -> list[Result]:
        """Return each slice's result, brought here."""
        return [
            function(item, *(arg.items[i] if isinstance(arg, PerSlice) else arg for arg in args))
            for i, item in self.items.items()
        ]

    def map(self, function: Callable[..., Result], *args: Any) -> "PerSlice[Result]":
        """Return each slice's result, left where the slice is."""
        return self.each(self.collect(function, *args))

    def only(self, chosen: Iterable[Any]) -> "PerSlice[Item]":
        """Return the slices for which `chosen` is true."""
        return PerSlice(dict(compress(self.items.items(), chosen)))

    def threads(self, n_threads: int) -> "PerSlice[int]":
        """Return the threads that each slice may use, given those that this process may."""
        return self.each([n_threads] * len(self))

    def each(self, values: Iterable[Result]) -> "PerSlice[Result]":
        """Return an argument that gives each of these slices its own value."""
        return PerSlice(dict(zip(self.items, values, strict=True)))

    def join(self, function: Callable[..., Array], *args: Any, axis: int = 0) -> Array:
        """Return the slices' arrays end to end. They should be of bounded size."""
        arrays = self.collect(function, *args)
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)

    def fold(self, function: Callable[..., Result], value: Result, *args: Any) -> Result:
        """Pass `value` through ``function(item, value, *args)`` for each slice in turn."""
        for turn in range(len(self)):
            current = self.only(i == turn for i in range(len(self)))
            (value,) = current.collect(function, value, *args)
        return value


def extremes_over(values: PerSlice[Array]) -> Array:
    """Two rows: the least of all the values in each column, and the greatest. NaN is none."""
    return _extremes(values.join(_extremes))


def _extremes(values: Array) -> Array:
    return np.array([np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)])


def mean_over(values: PerSlice[Array], weights: PerSlice[Array] | None = None) -> float:
    """As `gbtrees.ops.sums.mean`."""
    exponent = exponent_of(extremes_over(values))
    if weights is None:
        divisor = sum(values.collect(len)) << SUM_BITS
    else:
        shift = -exponent_of(extremes_over(weights))
        weights = weights.map(lambda part: np.ldexp(part, shift, dtype=np.float64))
        divisor = sum(weights.collect(integer_sum, None, 0))
    total = sum(values.collect(integer_sum, weights, exponent))
    return math.ldexp(Fraction(total, divisor), exponent)


def totals_over(
    codes: PerSlice[Array], weights: PerSlice[Array] | None, n_codes: int | None = None
) -> Array:
    """Return the weight of each code from 0, in units of about the largest weight of a row."""
    n_codes = n_codes or int(extremes_over(codes)[1]) + 1
    if weights is None:
        return np.array(codes.collect(np.bincount, None, n_codes), np.float64).sum(axis=0)
    shift = -exponent_of(extremes_over(weights))
    limbs = np.sum(codes.collect(_limb_totals, weights, shift, n_codes), axis=0)
    return np.ldexp(limbs, -_LIMB_BITS * np.arange(1, _N_LIMBS + 1)[:, None]).sum(axis=0)


def _limb_totals(codes: Array, weights: Array, shift: int, n_codes: int) -> Array:
    rest = np.ldexp(weights, shift, dtype=np.float64)
    totals = []
    for _ in range(_N_LIMBS):
        rest, limb = np.modf(rest * 2**_LIMB_BITS)
        totals.append(np.bincount(codes, limb, n_codes))
    return np.array(totals)


def supported(codes: PerSlice[Array], weights: PerSlice[Array] | None, n_codes: int) -> Array:
    """Return, for each code from 0, whether it has enough rows to be stored in a model.

    A level that occurs in one row names that row, and its mean target is that row's target. So it
    needs a second row, whose weight is not negligible.
    """
    if weights is None:
        return np.sum(codes.collect(np.bincount, None, n_codes), axis=0) > 1
    heaviest = np.max(codes.collect(_heaviest, weights, n_codes), axis=0)
    return np.sum(codes.collect(_relative_totals, weights, heaviest), axis=0) > _HEAVIEST


def _heaviest(codes: Array, weights: Array, n_codes: int) -> Array:
    heaviest = np.zeros(n_codes)
    np.maximum.at(heaviest, codes, weights.astype(np.float64))
    return heaviest


def _relative_totals(codes: Array, weights: Array, heaviest: Array) -> Array:
    shares = weights / np.where(heaviest > 0, heaviest, 1)[codes]
    return np.bincount(codes, np.floor(shares * _HEAVIEST), len(heaviest))
