"""The split rule: the gain of every threshold of a feature, and the best of them.

The gain is ``G_left**2 / (H_left + l2) + G_right**2 / (H_right + l2) - G**2 / (H + l2)``, summed
over the logits, with each ``G`` shrunk by `l1`. Ties go to the lower feature, then bucket.

Under monotone constraints, each node has a lower and an upper bound on the values beneath it, and a
side's gain is that of its value clipped to them. A split on a constrained feature must order its
sides' values, and their middle then parts the children's bounds. A split that sets only missing
values apart is free.
"""

from typing import Any, NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import LANES, MAX_BUCKETS, WIDE_LANES
from gbtrees.ops.runtime.intrinsics import convert, largest, load, splat, square_root, store, where
from gbtrees.ops.runtime.kernels import expanded, inlined
from gbtrees.ops.trees.ensemble import SET_WORDS, in_set

Record = Any  # one item of a structured array

RULE = np.dtype(
    [
        ("n_logits", np.int64),
        ("n_words", np.int64),
        ("count_plane", np.int64),  # the plane that `min_count` applies to
        ("min_count", np.float64),
        ("min_hessian", np.float64),  # of a side, summed over the logits
        ("min_gain", np.float32),
        ("l1", np.float32),  # the penalties and the noise are in coarse integer units
        ("l2", np.float32),
        ("threshold_noise", np.float32),  # standard deviations added to a gain's square root
        ("feature_noise", np.float32),
        ("level_prior", np.float32),  # these two are explained in `gbtrees.ops.grow.sets`
        ("level_cost", np.float32),
        ("step_bound", np.float32),  # the root's bounds under monotone constraints
    ],
    align=True,
)
N_FIXED = 4  # the fields that stay the same from tree to tree

SPLIT = np.dtype(
    [
        ("score", np.float32),  # the gain, or its noisy square root
        ("gain", np.float32),  # 0 when there is no split
        ("feature", np.int32),
        ("low", np.int32),
        ("high", np.int32),
        ("saw_missing", np.int32),
        ("middle", np.float32),  # between its sides' values, on a monotone feature
        ("set", np.int32, SET_WORDS),  # as a wide node has it
    ]
)

NOISE_OFFSETS = 4096
NOISE_SIZE = NOISE_OFFSETS + MAX_BUCKETS
CELL_NUMBERS = np.arange(WIDE_LANES, dtype=np.int32)


class _Sides(NamedTuple):
    """What the thresholds of one feature and logit share. Its planes are given by their starts."""

    hessians: int
    gradients: int
    counts: int
    h_skipped: Any  # of the missing rows, if those go right
    g_skipped: Any
    h_total: Any
    g_total: Any
    fewest: Any  # the limits of the running count
    most: Any
    l1: float
    l2: float
    parent: float  # the node's own term of the gain


@inlined
def shrunk(gradients: Any, l1: float) -> Any:
    size = where(gradients > 0, gradients, gradients * -1) - l1
    return where(size > 0, size, 0)


@inlined
def _hessian_up_to(planes: Array, rule: Record, low: int, high: int, n_cells: int) -> float:
    total = 0.0
    for first in range(0, 2 * rule.n_logits * n_cells, 2 * n_cells):
        total += planes[first + high] - low * planes[first]
    return total


@inlined
def _heavy_sides(planes: Array, rule: Record, low: int, n_cells: int) -> tuple[int, int]:
    """Return the first and last threshold at which both sides of a split have enough Hessian."""
    most = _hessian_up_to(planes, rule, 0 * low, n_cells - 1, n_cells) - rule.min_hessian
    first, last = 0, n_cells - 1
    while first < n_cells and _hessian_up_to(planes, rule, low, first, n_cells) < rule.min_hessian:
        first += 1
    while last >= first and _hessian_up_to(planes, rule, low, last, n_cells) > most:
        last -= 1
    return first, last


@inlined
def count_limits(planes: Array, rule: Record, low: int, n_cells: int) -> tuple[Any, Any]:
    """Return the least and greatest running count that leave enough rows on both sides."""
    counts, least = rule.count_plane * n_cells, planes.dtype.type(rule.min_count)
    skipped = planes[counts] if low else planes.dtype.type(0)  # missing rows, which go right
    most = planes[counts + n_cells - 1] - max(least - skipped, 1)
    fewest = skipped + least
    if rule.min_hessian > 0:
        first, last = _heavy_sides(planes, rule, low, n_cells)
        fewest = max(fewest, planes[counts + min(first, n_cells - 1)])
        most = min(most, planes[counts + last]) if first <= last else -1
    return planes.dtype.type(fewest), planes.dtype.type(most)


@expanded
def _add_lanes(planes: Array, sides: _Sides, gains: Array, cell: int, lanes: int) -> None:
    h_sum = load(planes, sides.hessians + cell, lanes) - sides.h_skipped
    g_sum = load(planes, sides.gradients + cell, lanes) - sides.g_skipped
    h_left, h_right = convert(h_sum, np.float32), convert(h_sum - sides.h_total, np.float32)
    g_left, g_right = convert(g_sum, np.float32), convert(g_sum - sides.g_total, np.float32)
    if sides.l1 > 0:
        g_left, g_right = shrunk(g_left, sides.l1), shrunk(g_right, sides.l1)
    # The right side's sums are negated, which saves an instruction.
    gain = g_left * g_left / (h_left + sides.l2) - g_right * g_right / (h_right - sides.l2)
    count = load(planes, sides.counts + cell, lanes)
    gain = where((count >= sides.fewest) & (count <= sides.most), gain - sides.parent, 0)
    store(gains, cell, load(gains, cell, lanes) + gain)


@inlined
def add_gains(planes: Array, rule: Record, low: int, gains: Array) -> None:
    """Add to ``gains[b]`` one node's gain when buckets `low` (0 or 1) to ``b`` go left.

    `planes` is one feature of the node's histogram. Too small a side gains nothing.
    """
    n_cells, zero = len(gains), planes.dtype.type(0)
    fewest, most = count_limits(planes, rule, low, n_cells)
    for logit in range(rule.n_logits):
        h, g = 2 * logit * n_cells, (2 * logit + 1) * n_cells
        h_total, g_total = planes[np.uintp(g - 1)], planes[np.uintp(g + n_cells - 1)]
        size = max(abs(np.float32(g_total)) - rule.l1, np.float32(0))
        sides = _Sides(
            hessians=h,
            gradients=g,
            counts=rule.count_plane * n_cells,
            h_skipped=planes[np.uintp(h)] if low else zero,
            g_skipped=planes[np.uintp(g)] if low else zero,
            h_total=h_total,
            g_total=g_total,
            fewest=fewest,
            most=most,
            l1=rule.l1,
            l2=rule.l2,
            parent=size * size / (np.float32(h_total) + rule.l2),
        )
        for cell in range(0, n_cells - LANES, WIDE_LANES):
            _add_lanes(planes, sides, gains, cell, WIDE_LANES)
        if n_cells & LANES:
            _add_lanes(planes, sides, gains, n_cells - LANES, LANES)


@inlined
def _feature_score(gain: Any, rule: Record, noise: Array) -> Any:
    return np.sqrt(gain) + noise[0] * rule.feature_noise if rule.feature_noise > 0 else gain


@inlined
def keep_best(gains: Array, least: float, rule: Record, noise: Array, best: Record) -> bool:
    """Put a feature's score, gain and bucket in `best` if its score beats what is there.

    Only gains above `least` count. They are padded with zeros to whole wide vectors.
    The threshold and the feature get separate noise. One draw for both would favour the features
    that have the most buckets.
    """
    most = splat(np.float32(0), WIDE_LANES)
    for cell in range(0, len(gains), WIDE_LANES):
        gain = load(gains, cell, WIDE_LANES)
        most = where(gain > most, gain, most)
    if _feature_score(largest(most), rule, noise) <= best.score:  # as it is for most features
        return False
    top, top_cells = splat(np.float32(-np.inf), WIDE_LANES), splat(np.int32(0), WIDE_LANES)
    for cell in range(0, len(gains), WIDE_LANES):
        gain = score = load(gains, cell, WIDE_LANES)
        if rule.threshold_noise > 0:
            score = square_root(gain) + load(noise, cell + 1, WIDE_LANES) * rule.threshold_noise
        better = (gain > least) & (score > top)
        top = where(better, score, top)
        top_cells = where(better, splat(np.int32(cell), WIDE_LANES), top_cells)
    top_score = largest(top)
    if top_score == -np.inf:
        return False
    top_cells = (top_cells + load(CELL_NUMBERS, 0, WIDE_LANES)) * -1
    high = -largest(where(top == top_score, top_cells, -MAX_BUCKETS))
    feature_score = _feature_score(gains[high], rule, noise)
    if feature_score <= best.score:
        return False
    best.score, best.gain, best.high = feature_score, gains[high], high
    return True


@inlined
def left_sum(plane: Array, split: Record, is_set: bool) -> float:
    """Return the sum over the left side of `split`, from one plane of its feature's histogram."""
    total = np.float64(plane[split.high]) - split.low * plane[0]
    for bucket in range(1, split.high + 1 if is_set else 0):
        total -= (plane[bucket] - plane[bucket - 1]) * in_set(split.set, 0, bucket)
    return total


@inlined
def has_two_sides(planes: Array, rule: Record, split: Record, is_set: bool) -> bool:
    """Return whether a level's split leaves enough rows on both sides of one of its nodes."""
    n_cells = len(planes) // (2 * rule.n_words)
    left = whole = 0.0
    for first in range(0, 2 * rule.n_logits * n_cells if rule.min_hessian > 0 else 0, 2 * n_cells):
        left += left_sum(planes[first:], split, is_set)
        whole += planes[first + n_cells - 1]
    counts = planes[rule.count_plane * n_cells :]
    n_left = left_sum(counts, split, is_set)
    has_rows = rule.min_count <= n_left <= counts[n_cells - 1] - rule.min_count
    return has_rows and rule.min_hessian <= left <= whole - rule.min_hessian


@inlined
def _values_and_gains(
    gradients: Any, hessians: Any, rule: Record, stats: Record
) -> tuple[Any, Any]:
    gradients, curvatures = convert(gradients, np.float32), convert(hessians, np.float32) + rule.l2
    sizes = shrunk(gradients, rule.l1)
    pulls = where(gradients > 0, sizes * -1, sizes)
    values = pulls / curvatures
    values = where(values <= stats.upper, values, stats.upper)
    values = where(values >= stats.lower, values, stats.lower)
    return values, values * (pulls * 2 - curvatures * values)


@inlined
def add_bounded_gains(
    planes: Array, rule: Record, low: int, direction: int, stats: Record, gains: Array
) -> None:
    """As `add_gains`, for one logit and within the bounds of a node. `direction` is -1, 0 or 1."""
    n_cells, zero = len(gains), planes.dtype.type(0)
    fewest, most = count_limits(planes, rule, low, n_cells)
    h_skipped, g_skipped = (planes[0], planes[n_cells]) if low else (zero, zero)
    h_total, g_total = splat(planes[n_cells - 1], LANES), splat(planes[2 * n_cells - 1], LANES)
    parent = _values_and_gains(g_total, h_total, rule, stats)[1]
    for cell in range(0, n_cells, LANES):
        h_sum = load(planes, cell, LANES) - h_skipped
        g_sum = load(planes, n_cells + cell, LANES) - g_skipped
        left, left_gain = _values_and_gains(g_sum, h_sum, rule, stats)
        right, right_gain = _values_and_gains(g_total - g_sum, h_total - h_sum, rule, stats)
        has_values = load(CELL_NUMBERS, 0, LANES) + cell > 0
        rise, signs = right - left, where(has_values, splat(np.float32(direction), LANES), 0)
        count = load(planes, rule.count_plane * n_cells + cell, LANES)
        is_valid = (count >= fewest) & (count <= most) & (rise * signs >= 0) & (rise * rise > 0)
        gain = where(is_valid, left_gain + right_gain - parent, 0)
        store(gains, cell, load(gains, cell, LANES) + gain)


@inlined
def _value(gradient: float, hessian: float, rule: Record, stats: Record) -> float:
    size = max(abs(gradient) - rule.l1, 0.0) / (hessian + rule.l2)
    return min(max(-size if gradient > 0 else size, stats.lower), stats.upper)


@inlined
def side_values(
    planes: Array, rule: Record, low: int, high: int, stats: Record
) -> tuple[float, float]:
    """Return the bounded values of a split's two sides, from its feature's histogram."""
    n_cells = len(planes) // (2 * rule.n_words)
    hessian = np.float64(planes[high] - low * planes[0])
    gradient = np.float64(planes[n_cells + high] - low * planes[n_cells])
    rest = planes[2 * n_cells - 1] - gradient, planes[n_cells - 1] - hessian
    return _value(gradient, hessian, rule, stats), _value(*rest, rule, stats)
