"""Reductions over sliced rows that give the very result that one slice of them all would."""

import math
from fractions import Fraction

import numpy as np

from gbtrees.data.slices import Slices
from gbtrees.ops.buckets import Array
from gbtrees.ops.sums import SUM_BITS, exponent_of, integer_sum


def extremes_over(values: Slices[Array]) -> Array:
    """Two rows: the least of all the values in each column, and the greatest. NaN is none."""
    return _extremes(values.join(_extremes))


def _extremes(values: Array) -> Array:
    return np.array([np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)])


def mean_over(values: Slices[Array], weights: Slices[Array] | None = None) -> float:
    """As `gbtrees.ops.sums.mean`."""
    exponent = exponent_of(extremes_over(values))
    if weights is None:
        divisor = sum(values.collect(len)) << SUM_BITS
    else:
        shift = -exponent_of(extremes_over(weights))
        weights = weights.map(lambda own: np.ldexp(own, shift, dtype=np.float64))
        divisor = sum(weights.collect(integer_sum, None, 0))
    total = sum(values.collect(integer_sum, weights, exponent))
    return math.ldexp(Fraction(total, divisor), exponent)


def totals_over(
    codes: Slices[Array], weights: Slices[Array] | None, n_codes: int | None = None
) -> Array:
    """The weight of each code from 0, in units of about the largest weight of a row."""
    n_codes = n_codes or int(extremes_over(codes)[1]) + 1
    if weights is None:
        return np.array(codes.collect(np.bincount, None, n_codes), np.float64).sum(axis=0)
    shift = -exponent_of(extremes_over(weights))
    limbs = np.sum(codes.collect(_limb_totals, weights, shift, n_codes), axis=0)
    return np.ldexp(limbs, -_LIMB_BITS * np.arange(1, _N_LIMBS + 1)[:, None]).sum(axis=0)


_LIMB_BITS, _N_LIMBS = 21, 3  # 2**32 whole numbers of so many bits sum exactly in a float64


def _limb_totals(codes: Array, weights: Array, shift: int, n_codes: int) -> Array:
    rest, totals = np.ldexp(weights, shift, dtype=np.float64), []
    for _ in range(_N_LIMBS):
        rest, limb = np.modf(rest * 2**_LIMB_BITS)
        totals.append(np.bincount(codes, limb, n_codes))
    return np.array(totals)
