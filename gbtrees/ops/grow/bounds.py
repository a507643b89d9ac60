"""The split rule under monotone constraints, for one logit.

Each node has a lower and an upper bound on the values beneath it, and a side's gain is that of its
value clipped to them. A split on a constrained feature must order its sides' values, and their
middle then parts the children's bounds. A split that sets only missing values apart is free.
"""

from typing import Any

import numpy as np

from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import LANES
from gbtrees.ops.grow.split import CELL_NUMBERS, Record, count_limits, shrunk
from gbtrees.ops.runtime.intrinsics import convert, load, splat, store, where
from gbtrees.ops.runtime.kernels import inlined


@inlined
def _values_and_gains(gradients: Any, hessians: Any, rule: Record, note: Record) -> tuple[Any, Any]:
    gradients, curvatures = convert(gradients, np.float32), convert(hessians, np.float32) + rule.l2
    sizes = shrunk(gradients, rule.l1)
    pulls = where(gradients > 0, sizes * -1, sizes)
    values = pulls / curvatures
    values = where(values <= note.upper, values, note.upper)
    values = where(values >= note.lower, values, note.lower)
    return values, values * (pulls * 2 - curvatures * values)


@inlined
def add_bounded_gains(
    planes: Array, rule: Record, low: int, direction: int, note: Record, gains: Array
) -> None:
    """As `gbtrees.ops.grow.split.add_gains`, for the node of `note`; `direction` is -1, 0 or 1."""
    n_cells, zero = len(gains), planes.dtype.type(0)
    fewest, most = count_limits(planes, rule, low, n_cells)
    h_skipped, g_skipped = (planes[0], planes[n_cells]) if low else (zero, zero)
    h_total, g_total = splat(planes[n_cells - 1], LANES), splat(planes[2 * n_cells - 1], LANES)
    parent = _values_and_gains(g_total, h_total, rule, note)[1]
    for cell in range(0, n_cells, LANES):
        h_sum = load(planes, cell, LANES) - h_skipped
        g_sum = load(planes, n_cells + cell, LANES) - g_skipped
        left, left_gain = _values_and_gains(g_sum, h_sum, rule, note)
        right, right_gain = _values_and_gains(g_total - g_sum, h_total - h_sum, rule, note)
        has_values = load(CELL_NUMBERS, 0, LANES) + cell > 0
        rise, signs = right - left, where(has_values, splat(np.float32(direction), LANES), 0)
        count = load(planes, rule.count_plane * n_cells + cell, LANES)
        is_valid = (count >= fewest) & (count <= most) & (rise * signs >= 0) & (rise * rise > 0)
        gain = where(is_valid, left_gain + right_gain - parent, 0)
        store(gains, cell, load(gains, cell, LANES) + gain)


@inlined
def _value(gradient: float, hessian: float, rule: Record, note: Record) -> float:
    size = max(abs(gradient) - rule.l1, 0.0) / (hessian + rule.l2)
    return min(max(-size if gradient > 0 else size, note.lower), note.upper)


@inlined
def side_values(
    planes: Array, rule: Record, low: int, high: int, note: Record
) -> tuple[float, float]:
    """Return the bounded values of the two sides of a split, from one feature of its node's
    histogram.
    """
    n_cells = len(planes) // (2 * rule.n_words)
    hessian = np.float64(planes[high] - low * planes[0])
    gradient = np.float64(planes[n_cells + high] - low * planes[n_cells])
    rest = planes[2 * n_cells - 1] - gradient, planes[n_cells - 1] - hessian
    return _value(gradient, hessian, rule, note), _value(*rest, rule, note)
