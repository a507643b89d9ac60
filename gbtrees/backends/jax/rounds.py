"""The two programs of a fit: one runs whole rounds, and one takes held-out rows through them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gbtrees.backends.jax import gradients
from gbtrees.backends.jax.gains import Rule
from gbtrees.backends.jax.gradients import Planes, Quantized, Summary, random_bits
from gbtrees.backends.jax.growth import Grower, TreeLimits
from gbtrees.backends.jax.leaf_values import DeviceTree, LeafRule, Units, finish_tree
from gbtrees.backends.jax.losses import DeviceLoss
from gbtrees.backends.jax.policies import POLICIES
from gbtrees.backends.jax.shapes import row_numbers, rows_at
from gbtrees.backends.jax.state import (
    BY_ROW,
    SHARED,
    SPLIT,
    DeviceArray,
    DeviceState,
    program,
    static,
)
from gbtrees.backends.jax.walk import NOWHERE, add_values, to_leaves
from gbtrees.backends.jax.wide import count_parts
from gbtrees.backends.protocol import Pools
from gbtrees.ops.grow.gradients import DROPPED_BITS
from gbtrees.ops.trees.ensemble import NARROW, WIDE

LARGEST = 1e30  # of a penalty or a limit, which float32 must hold


class PlacedRows(NamedTuple):
    """Rows on the devices. Padding has weight 0."""

    buckets: DeviceArray  # uint8 [feature, row]
    targets: DeviceArray  # float32 [target, row]
    weights: DeviceArray  # float32 [row]
    logits: DeviceArray  # float32 [logit, row]


_ROWS = PlacedRows(BY_ROW, BY_ROW, SPLIT, BY_ROW)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DeviceSettings:
    """`TreeSettings` as a program takes them. Numbers are float32, in the loss's own units."""

    limits: TreeLimits
    leaf_rule: LeafRule
    min_count: DeviceArray
    min_hessian: DeviceArray
    min_gain: DeviceArray
    threshold_noise: DeviceArray
    level_prior: DeviceArray  # as a share of the sum of all Hessians
    level_cost: DeviceArray
    rounds_to_nearest: DeviceArray  # bool
    headroom: DeviceArray
    share: DeviceArray  # int32: the number of rows that each device was dealt
    policy: str = static()
    planes: Planes = static()


class Draws(NamedTuple):
    """What the host draws for a round. A run has each field for each of its rounds."""

    rounding_key: DeviceArray  # uint32
    sampling_key: DeviceArray
    most_sampled: DeviceArray  # the largest hash of a row that is in the sample
    search_key: DeviceArray
    feature_noise: DeviceArray  # float32
    ranks: DeviceArray  # int32 [feature]: its place among those drawn for the tree, or -1
    pools: Pools | None  # padded with factors of 0
    pool_size: DeviceArray  # float32, without that padding
    is_active: DeviceArray  # bool [logit]


@program(_ROWS, SHARED, SHARED, SHARED, SHARED, gives=(BY_ROW, SHARED, SHARED))
def boost(
    state: DeviceState,
    rows: PlacedRows,
    settings: DeviceSettings,
    draws: Draws,
    n_rounds: DeviceArray,
    rate: DeviceArray,
    *,
    loss: DeviceLoss,
) -> tuple[DeviceArray, DeviceTree, Summary]:
    """Return the logits after the first `n_rounds` of `draws`, and each one's tree and summary."""

    def run_round(i: DeviceArray, so_far: tuple[Any, ...]) -> tuple[Any, ...]:
        logits, *results = so_far
        tree, leaves = _grow(state, rows._replace(logits=logits), settings, rows_at(draws, i), loss)
        logits = add_values(state, logits, tree.values, leaves, rate)
        _, summary = gradients.differentiate(state, loss, logits, rows.targets, rows.weights)
        return logits, *_record(tuple(results), i, (tree, summary))

    room = len(draws.search_key)
    trees = blank_trees(settings.limits, n_logits=len(rows.logits), n_trees=room)
    return lax.fori_loop(0, n_rounds, run_round, (rows.logits, trees, _blanks(state, rows, room)))


@program(_ROWS, SHARED, SHARED, SHARED, SHARED, gives=(BY_ROW, SHARED))
def follow(
    state: DeviceState,
    rows: PlacedRows,
    nodes: DeviceArray,
    values: DeviceArray,
    n_trees: DeviceArray,
    rate: DeviceArray,
    *,
    loss: DeviceLoss,
) -> tuple[DeviceArray, Summary]:
    """Return the logits after the first `n_trees` that `boost` gave, and a summary after each."""
    roots = jnp.where(rows.weights > 0, np.int32(0), np.int32(NOWHERE))

    def add_tree(i: DeviceArray, so_far: tuple[DeviceArray, Summary]) -> tuple[Any, ...]:
        logits, summaries = so_far
        leaves = to_leaves(state, nodes[i], rows.buckets, roots)
        logits = add_values(state, logits, values[i], leaves, rate)
        _, summary = gradients.differentiate(state, loss, logits, rows.targets, rows.weights)
        return logits, _record(summaries, i, summary)

    return lax.fori_loop(0, n_trees, add_tree, (rows.logits, _blanks(state, rows, len(nodes))))


def blank_trees(limits: TreeLimits, n_logits: int, n_trees: int) -> DeviceTree:
    """Return trees that are one leaf of value 0, in the host's memory."""
    n_nodes = limits.room.n_nodes
    n_fields = NARROW if limits.space.sets is None else WIDE
    return DeviceTree(
        n_nodes=np.ones(n_trees, np.int32),
        nodes=np.full((n_trees, n_fields, n_nodes), -1, np.int32),
        values=np.zeros((n_trees, n_logits, n_nodes), np.float32),
        accumulators=np.zeros((n_trees, n_logits, n_nodes), np.float32),
        covers=np.zeros((n_trees, n_nodes), np.int32),
        gains=np.zeros((n_trees, n_nodes), np.float32),
    )


def _blanks(state: DeviceState, rows: PlacedRows, n_rounds: int) -> Summary:
    n_parts = count_parts(state, len(rows.weights))
    loss = jnp.zeros((n_rounds, n_parts, 2, 2), jnp.int32)
    return Summary(loss, largest=jnp.zeros((n_rounds, 2), jnp.float32))


def _record(results: Any, i: DeviceArray, result: Any) -> Any:
    return jax.tree.map(
        lambda so_far, new: lax.dynamic_update_index_in_dim(so_far, new, i, 0), results, result
    )


def _grow(
    state: DeviceState, rows: PlacedRows, settings: DeviceSettings, draws: Draws, loss: DeviceLoss
) -> tuple[DeviceTree, DeviceArray]:
    """Return the tree that follows the rows' logits, and the leaf of each row."""
    derivatives, summary = gradients.differentiate(
        state, loss, rows.logits, rows.targets, rows.weights
    )
    scales = gradients.fine_scales(summary.largest) / settings.headroom
    units = Units(scales, *(draws.pool_size * 2.0**DROPPED_BITS / scales))
    fine = searched = gradients.to_fine(derivatives, scales)
    if draws.pools is not None:
        searched = gradients.to_fine(gradients.pool(derivatives, draws.pools), scales)

    is_row = rows.weights > 0
    numbers = row_numbers(state, settings.share, len(is_row))
    n_logits = settings.planes.n_logits
    positions = numbers * n_logits + np.arange(n_logits, dtype=np.uint32)[:, None]
    bits = random_bits(draws.rounding_key, positions)
    bits = jnp.where(settings.rounds_to_nearest, gradients.TO_NEAREST, bits)
    quantized = gradients.quantize(state, settings.planes, searched, bits, is_row)
    is_sampled = is_row & (random_bits(draws.sampling_key, numbers) <= draws.most_sampled)

    grower = Grower(
        state=state,
        limits=settings.limits,
        rule=_split_rule(settings, draws, quantized, units),
        buckets=rows.buckets,
        planes=quantized.planes,
        ranks=draws.ranks,
    )
    growth = POLICIES[settings.policy](grower, grower.start(draws.search_key, is_sampled))
    tree = finish_tree(state, growth, fine, units, settings.leaf_rule)
    tree = tree._replace(values=jnp.where(draws.is_active[:, None], tree.values, 0))
    # Rows out of the sample walk only now, when it is known where unseen missing values go.
    origins = jnp.where(is_row & ~is_sampled, 0, growth.reached)
    return tree, to_leaves(state, tree.nodes, rows.buckets, origins)


def _split_rule(settings: DeviceSettings, draws: Draws, quantized: Quantized, units: Units) -> Rule:
    """Return the rule in a round's coarse units, as `gbtrees.backends.workspace` does."""
    variance = quantized.sum_squared_gradients / quantized.sum_hessians
    step_deviation = jnp.sqrt(variance)
    leaf_rule = settings.leaf_rule
    return Rule(
        min_count=settings.min_count,
        min_hessian=settings.min_hessian / units.hessian,
        min_gain=jnp.minimum(settings.min_gain / units.gradient / units.value, LARGEST),
        l1=jnp.minimum(leaf_rule.l1 / units.gradient, LARGEST),
        l2=jnp.clip(leaf_rule.l2 / units.hessian, 1e-3, LARGEST),
        threshold_noise=settings.threshold_noise * step_deviation,
        feature_noise=draws.feature_noise * step_deviation,
        level_prior=settings.level_prior * quantized.sum_hessians,
        level_cost=settings.level_cost * variance,
        step_bound=jnp.minimum(leaf_rule.step_bound / units.value, 1e15),
        planes=settings.planes,
    )
