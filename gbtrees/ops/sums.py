"""Means over rows that do not depend on the order of the rows, or on how they are sliced."""

import math
from fractions import Fraction

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.runtime.kernels import kernel
from gbtrees.ops.runtime.threads import chunks_of

SUM_BITS = 62
UNIT = 2.0**-20  # of the integer sums of `ordered_means`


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
    exponent = exponent_of(values)
    divisor = len(values) << SUM_BITS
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


@kernel
def ordered_means(
    places: Array1[np.int32],
    targets: Array1[np.float32],
    weights: Array1[np.float32],
    order: Array1[np.int64],
    stage_ends: Array1[np.int64],
    prior: float,
    prior_weight: float,
    sums: Array2[np.int64],
    means: Array1[np.float64],
) -> None:
    """Give each row the smoothed mean target of its level over the rows of all earlier stages.

    Row ``order[i]`` is in the first stage that ends after ``i``. `sums` (int64 ``[level, 2]``,
    zero) ends up with every level's weighted target sum and weight, in `UNIT`.
    """
    start = np.int64(0)
    for stop in stage_ends:
        for i in range(start, stop):
            row = np.uintp(order[i])
            place = np.uintp(places[row])
            total, weight = sums[place, 0] * UNIT, sums[place, 1] * UNIT
            means[row] = (total + prior * prior_weight) / (weight + prior_weight)
        for i in range(start, stop):
            row = np.uintp(order[i])
            place, weight = np.uintp(places[row]), weights[row] / UNIT
            sums[place, 0] += np.int64(np.rint(targets[row] * weight))
            sums[place, 1] += np.int64(np.rint(weight))
        start = stop
