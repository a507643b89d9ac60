"""The split rule of `gbtrees.ops.grow.split`: what each threshold of one node would gain."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gbtrees.backends.jax.gradients import Planes, Sums
from gbtrees.backends.jax.state import DeviceArray, static


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rule:
    """The fields of `gbtrees.ops.grow.split.RULE`, as float32 in one round's coarse units."""

    min_count: DeviceArray
    min_hessian: DeviceArray
    min_gain: DeviceArray
    l1: DeviceArray
    l2: DeviceArray
    threshold_noise: DeviceArray
    feature_noise: DeviceArray
    level_prior: DeviceArray
    level_cost: DeviceArray
    step_bound: DeviceArray
    planes: Planes = static()


class Bounds(NamedTuple):
    """On the values beneath a node, under monotone constraints."""

    lower: DeviceArray
    upper: DeviceArray


def threshold_gains(
    running: DeviceArray,
    whole: DeviceArray,
    missing: DeviceArray | None,
    rule: Rule,
    bounds: Bounds | None,
    directions: DeviceArray | int = 0,
) -> DeviceArray:
    """Return float32 ``[low, lane, segment]``: the gain when buckets `low` to a cell's go left.

    `running` is the node's histogram, and `whole` its total. `missing` has the sums of each
    segment's bucket 0, if that may go right. `directions` is -1, 0 or 1 for each cell.
    """
    running = running[:, :, None]
    whole = whole[:, :, None, None, None]
    left_sums = running
    if missing is not None:
        left_sums = (
            running - missing[:, :, None, None] * np.arange(2, dtype=np.int32)[:, None, None]
        )
    left = rule.planes.read(left_sums)
    right = rule.planes.read(whole - left_sums)
    parent = rule.planes.read(whole)
    is_valid = has_two_sides(left, right, rule)
    if missing is not None:
        # With missing values alone on the right, it is the split of bucket 0 over again.
        is_valid &= rule.planes.read(whole - running).counts > 0
    if bounds is None:
        sides = zip(_gains(left, rule), _gains(right, rule), _gains(parent, rule), strict=True)
        gains = sum(on_left + on_right - before for on_left, on_right, before in sides)
        return jnp.where(is_valid, gains, 0)
    left_value, left_gain = bounded_value_and_gain(left, rule, bounds)
    right_value, right_gain = bounded_value_and_gain(right, rule, bounds)
    _, parent_gain = bounded_value_and_gain(parent, rule, bounds)
    rise = right_value - left_value
    is_valid &= (rise * directions >= 0) & (rise * rise > 0)
    return jnp.where(is_valid, left_gain + right_gain - parent_gain, 0)


def has_two_sides(left: Sums, right: Sums, rule: Rule) -> DeviceArray:
    """Return whether both sides of a split have enough rows, and enough Hessian."""
    has_rows = jnp.minimum(left.counts, right.counts) >= rule.min_count
    return has_rows & (jnp.minimum(sum(left.hessians), sum(right.hessians)) >= rule.min_hessian)


def bounded_value_and_gain(
    sums: Sums, rule: Rule, bounds: Bounds
) -> tuple[DeviceArray, DeviceArray]:
    """Return the value of a node of one logit, clipped to `bounds`, and what that value gains."""
    curvature = sums.hessians[0] + rule.l2
    pull = -jnp.sign(sums.gradients[0]) * _shrunk(sums.gradients[0], rule)
    value = jnp.clip(pull / curvature, bounds.lower, bounds.upper)
    return value, value * (pull * 2 - curvature * value)


def _shrunk(gradients: DeviceArray, rule: Rule) -> DeviceArray:
    return jnp.maximum(abs(gradients) - rule.l1, 0)


def _gains(sums: Sums, rule: Rule) -> list[DeviceArray]:
    return [
        _shrunk(gradient, rule) ** 2 / (hessian + rule.l2)
        for gradient, hessian in zip(sums.gradients, sums.hessians, strict=True)
    ]
