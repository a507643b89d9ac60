"""Fine sums over each leaf's rows, and the leaf rule of `gbtrees.ops.grow.leaf_values`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from gbtrees.backends.jax.gradients import Derivatives
from gbtrees.backends.jax.growth import Growth
from gbtrees.backends.jax.histograms import sums_by_node
from gbtrees.backends.jax.state import DeviceArray, DeviceState
from gbtrees.backends.jax.wide import cut, limbs_to_float, to_count
from gbtrees.ops.grow.gradients import DROPPED_BITS
from gbtrees.ops.grow.leaf_values import FADED_HESSIAN, FEWEST_IN_GROUP, PRIOR_ROWS

_LEAST_ACCUMULATOR = 1e-30


class LeafRule(NamedTuple):
    """The fields of `TreeSettings` that give a leaf its value, as float32."""

    l1: DeviceArray
    l2: DeviceArray
    step_bound: DeviceArray
    hessians_fade: DeviceArray  # bool


class Units(NamedTuple):
    """What one round's integers are worth."""

    scales: DeviceArray  # float32 [2]: from gradients and Hessians to fine integers
    gradient: DeviceArray  # of a coarse integer in the search
    hessian: DeviceArray

    @property
    def value(self) -> DeviceArray:
        return self.gradient / self.hessian


class DeviceTree(NamedTuple):
    """A finished `gbtrees.model.ensemble.Tree`, padded with leaves, with its nodes last."""

    n_nodes: DeviceArray
    nodes: DeviceArray  # int32 [field, node]
    values: DeviceArray  # float32 [logit, node]
    accumulators: DeviceArray
    covers: DeviceArray  # int32 [node]
    gains: DeviceArray


def finish_tree(
    state: DeviceState, growth: Growth, fine: Derivatives, units: Units, rule: LeafRule
) -> DeviceTree:
    """Give a grown tree its values, and send unseen missing values to the larger sides."""
    counts, gradients, hessians, squares = _sum_leaves(state, growth, fine)
    gradient_scale, hessian_scale = units.scales
    values = _leaf_values(
        gradients / gradient_scale, jnp.maximum(hessians, 1) / hessian_scale, counts, rule
    )
    if growth.paths.bounds is not None:
        lower, upper = growth.paths.bounds
        values = jnp.clip(values, lower * units.value, upper * units.value)

    prior = PRIOR_ROWS * squares.sum(axis=1, keepdims=True) / jnp.maximum(counts.sum(), 1)
    unit = 2.0**DROPPED_BITS / gradient_scale
    accumulators = jnp.maximum((squares + prior) * unit * unit, _LEAST_ACCUMULATOR)
    covers, accumulators = _sum_upward(growth, counts, accumulators)

    splits = growth.splits
    is_right_larger = covers[growth.lefts] < covers[growth.lefts + 1]
    splits = splits._replace(low=jnp.where(splits.saw_missing, splits.low, is_right_larger))
    is_split = growth.lefts >= 0
    return DeviceTree(
        n_nodes=growth.n_nodes,
        nodes=growth._replace(splits=splits).table(),
        values=jnp.where(is_split, 0, values),
        accumulators=accumulators,
        covers=covers,
        gains=jnp.where(is_split, splits.gain * units.value * units.gradient, 0),
    )


def _sum_leaves(state: DeviceState, growth: Growth, fine: Derivatives) -> tuple[DeviceArray, ...]:
    """Return each leaf's count, and its gradients, Hessians and squares as ``[logit, node]``."""
    limbs = cut(jnp.stack([*fine, _squares(fine.gradients)]))
    planes = limbs.reshape(-1, len(growth.reached))
    planes = jnp.concatenate([planes, jnp.ones_like(planes[:1])])
    sums = sums_by_node(state, planes, growth.reached, len(growth.lefts))
    terms = sums[:, :-1].reshape(len(sums), *limbs.shape[:-1], -1)
    return to_count(sums[:, -1]), *limbs_to_float(terms)


def _squares(fine: DeviceArray) -> DeviceArray:
    """Return ``fine**2 >> 2 * DROPPED_BITS``, whose first step would need 60 bits."""
    high = abs(fine) >> DROPPED_BITS
    low = abs(fine) & (1 << DROPPED_BITS) - 1
    return high * high + (2 * high * low + (low * low >> DROPPED_BITS) >> DROPPED_BITS)


def _leaf_values(
    gradients: DeviceArray, hessians: DeviceArray, counts: DeviceArray, rule: LeafRule
) -> DeviceArray:
    """Return one proximal Adagrad step from zero, which is Newton's under an infinite bound."""
    is_group = rule.hessians_fade & (counts >= FEWEST_IN_GROUP)
    share_of_l2 = jnp.where(is_group, jnp.minimum(hessians / (counts * FADED_HESSIAN), 1), 1)
    curvatures = jnp.hypot(hessians + rule.l2 * share_of_l2, gradients / rule.step_bound)
    return -jnp.sign(gradients) * jnp.maximum(abs(gradients) - rule.l1, 0) / curvatures


def _sum_upward(growth: Growth, *of_leaves: DeviceArray) -> tuple[DeviceArray, ...]:
    """Return arrays ``[..., node]`` in which each split has the sum of its children."""
    lefts = growth.lefts

    def add_children(_: DeviceArray, arrays: tuple[DeviceArray, ...]) -> tuple[DeviceArray, ...]:
        return tuple(
            jnp.where(lefts >= 0, array[..., lefts] + array[..., lefts + 1], array)
            for array in arrays
        )

    return lax.fori_loop(0, growth.paths.depths.max(), add_children, of_leaves)
