"""Means over rows that do not depend on the order of the rows, or on how they are sliced."""

import math
from fractions import Fraction

import numpy as np

from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.threads import chunks_of

SUM_BITS = 62


def exponent_of(values: Array) -> int:
    return math.frexp(max(-float(values.min()), float(values.max())))[1]


def integer_sum(values: Array, weights: Array | None, exponent: int) -> int:
    """Return the sum of the (weighted) values in units of ``2**(exponent - SUM_BITS)``."""
    total = 0
    for rows in chunks_of(len(values), 1 << 16):
        terms = np.ldexp(values[rows], SUM_BITS - exponent, dtype=np.float64)
        whole = (terms if weights is None else terms * weights[rows]).astype(np.int64)
        total += (int((whole >> 31).sum()) << 31) + int((whole & (1 << 31) - 1).sum())
    return total


def mean(values: Array, weights: Array | None = None) -> float:
    """Return the weighted mean of finite values."""
    exponent, divisor = exponent_of(values), len(values) << SUM_BITS
    if weights is not None:
        weights = np.ldexp(weights, -exponent_of(weights), dtype=np.float64)
        divisor = integer_sum(weights, None, 0)
    return math.ldexp(Fraction(integer_sum(values, weights, exponent), divisor), exponent)


def mean_and_deviation(values: Array, weights: Array | None = None) -> tuple[float, float]:
    """Return the weighted mean and standard deviation, free of overflow at any scale."""
    if values.min() == values.max():
        return float(values[0]), 0.0
    exponent = exponent_of(values)
    errors = np.ldexp(values, -exponent, dtype=np.float64)
    center = mean(errors, weights)
    errors -= center
    deviation = math.sqrt(mean(np.square(errors, out=errors), weights))
    return math.ldexp(center, exponent), math.ldexp(deviation, exponent)
