"""Leak-free target statistics of category levels."""

import numpy as np

from gbtrees.ops.arrays import Array1, Array2
from gbtrees.ops.runtime.kernels import kernel

UNIT = 2.0**-20  # of the integer sums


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
