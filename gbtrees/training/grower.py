"""Growing one tree: from the rows' derivatives to its splits and leaf values."""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gbtrees.backends.protocol import Draw, Measure, Pools, Rows
from gbtrees.ops.arrays import Array, aligned_zeros
from gbtrees.ops.buckets import cell_starts_of
from gbtrees.ops.grow import growth as steps
from gbtrees.ops.grow.gradients import DROPPED_BITS, N_POOLS, SHARD_ROWS, fine_scale
from gbtrees.ops.grow.growth import MAX_LEAVES, POLICIES, Growth
from gbtrees.ops.grow.histogram import BLOCK_FEATURES
from gbtrees.ops.grow.leaf_values import finish_tree
from gbtrees.ops.grow.split import N_FIXED, NOISE_SIZE, RULE, SPLIT
from gbtrees.ops.randomness import derive_key, normal_table, row_hashes
from gbtrees.ops.trees.ensemble import NARROW, WIDE

_HISTOGRAM_BYTES = 256 << 20
_LEVEL_BYTES = 1 << 30  # for an oblivious tree, which holds a whole level's histograms at once
_MAX_SLOTS = 512
_NOISE_HALVED_AT = 50  # rounds; lasting noise on the choice of feature underfits
_LEVEL_PRIOR_ROWS = 10  # a level is ordered as if it had so many more rows of its node's mean
_COARSE_ONE = fine_scale(1.0) / 2**DROPPED_BITS  # a Hessian of 1, when it is the largest


@dataclass(frozen=True)
class TreeRule:
    """How trees are grown. The penalties are in the units of the rows' gradients and Hessians."""

    n_logits: int
    pools_logits: bool  # search splits on a few random signed sums of the logits' derivatives
    policy: str
    max_depth: int | None
    max_leaves: int | None
    min_rows: int
    l1: float
    l2: float
    step_bound: float  # infinite for Newton leaves
    subsample: float
    feature_fraction: float
    threshold_noise: float  # on a gain's square root, in standard deviations of one row's step
    feature_noise: float
    rounds_to_nearest: bool
    hessians_count_rows: bool  # every row's Hessian is 1
    hessians_fade: bool  # as the error grows
    directions: Array  # these two are the constraints, as `Growth` holds them
    groups: Array
    active_logits: Array | None = None  # the others stay zero, and do not count in any pool
    min_hessian: float = 0.0
    min_gain: float = 0.0
    tree_feature_fraction: float = 1.0
    level_cost: float = 0.0  # see `gbtrees.ops.grow.sets`
    has_gaps: bool = False  # a row may have no Hessian for some logit


class Tree(NamedTuple):
    """A finished tree; every array has one item per node."""

    nodes: Array
    values: Array
    accumulators: Array
    covers: Array
    gains: Array


def new_growth(
    rule: TreeRule, n_rows: int, n_buckets: Array, is_set: Array, is_sparse: bool
) -> Growth:
    """Room to grow any tree that `rule` allows. `is_set` marks the features with no order."""
    max_depth = min(rule.max_depth or MAX_LEAVES, MAX_LEAVES)
    max_leaves = min(rule.max_leaves or MAX_LEAVES, 2 ** min(max_depth, 17), max(n_rows, 2))
    n_logits = N_POOLS if rule.pools_logits else rule.n_logits
    is_counted = (rule.min_rows > 1 or rule.has_gaps) and not rule.hessians_count_rows
    n_words, cell_starts = n_logits + is_counted, cell_starts_of(n_buckets)
    dtype = np.dtype(np.int32 if n_rows <= SHARD_ROWS else np.float64)
    size = 2 * n_words * int(cell_starts[-1])

    n_needed = min(max_leaves, 2 ** min(max_depth - 1, 17))
    n_slots = min(n_needed, _MAX_SLOTS, max(_HISTOGRAM_BYTES // (size * dtype.itemsize), 4))
    policy = _policy_that_fits(rule.policy, n_needed * size * dtype.itemsize)
    n_slots = n_needed if policy == "oblivious" else n_slots
    max_splits = 1 if policy == "leafwise" else n_slots if n_slots == n_needed else n_slots // 2
    block_starts = _block_starts(len(n_buckets), is_sparse)

    state, split_rule = np.zeros(1, steps.STATE), np.zeros(1, RULE)
    state["policy"], state["max_depth"] = POLICIES[policy], max_depth
    state["max_nodes"], state["min_rows"] = 2 * max_leaves - 1, min(rule.min_rows, n_rows)
    n_drawn = state["n_tree_features"] = _share_of(len(n_buckets), rule.tree_feature_fraction)
    state["n_sampled_features"] = _share_of(n_drawn, rule.feature_fraction)
    split_rule["n_logits"], split_rule["n_words"] = n_logits, n_words
    split_rule["count_plane"] = 2 * n_logits * is_counted
    split_rule["min_count"] = state["min_rows"] * (_COARSE_ONE if rule.hessians_count_rows else 1)
    return Growth(
        state=state,
        rule=split_rule,
        nodes=np.empty((2 * max_leaves - 1, WIDE if is_set.any() else NARROW), np.int32),
        node_statistics=np.zeros(2 * max_leaves - 1, steps.NODE_STATISTICS),
        queue=np.empty(2 * max_leaves - 1, np.int32),
        splits=np.empty(max_splits, np.int32),
        builds=np.empty(2 * max_splits, steps.BUILD),
        candidates=np.empty((2 * max_splits, len(block_starts) - 1), SPLIT),
        histograms=aligned_zeros((n_slots, size), dtype),
        owners=np.empty(n_slots, np.int32),
        cell_starts=cell_starts,
        block_starts=block_starts,
        ranks=np.arange(len(n_buckets)),
        set_sizes=n_buckets * is_set,
        noise=normal_table(NOISE_SIZE),
        directions=rule.directions,
        groups=rule.groups,
        open_groups=np.empty((2 * max_leaves - 1, rule.groups.shape[1]), np.int64),
    )


def _block_starts(n_features: int, is_sparse: bool) -> Array:
    """Histograms take four features at a time, so each block but the last has whole fours."""
    n_fours, n_blocks = -(-n_features // 4), 1 if is_sparse else -(-n_features // BLOCK_FEATURES)
    return np.minimum(np.arange(n_blocks + 1) * n_fours // n_blocks * 4, n_features)


def _share_of(n_features: int, fraction: float) -> int:
    return max(int(np.ceil(fraction * n_features - 1e-9)), 1)


def _draw_features(growth: Growth, key: int) -> None:
    ranks, n_drawn = growth.ranks, growth.state[0]["n_tree_features"]
    if n_drawn < len(ranks):
        drawn = np.argsort(row_hashes(key, len(ranks)), kind="stable")[:n_drawn]
        ranks[:] = -1
        ranks[np.sort(drawn)] = np.arange(n_drawn)


def _policy_that_fits(policy: str, level_bytes: int) -> str:
    if policy != "oblivious" or level_bytes <= _LEVEL_BYTES:
        return policy
    warnings.warn(
        f"With so many features, an oblivious tree needs {level_bytes / 2**30:.1f} GiB of "
        f"histograms, over the limit of {_LEVEL_BYTES / 2**30:g}. Depthwise trees are grown "
        'instead. Lower max_depth or max_bins, or set grow_policy="depthwise".',
        stacklevel=2,
    )
    return "depthwise"


def _draw_pools(active: Array, key: int) -> Pools:
    """Deal the logits into pools with random signs, scaled so that no sum outgrows its terms."""
    n_logits = len(active)
    size, hashes = -(-n_logits // N_POOLS), row_hashes(key, n_logits)
    logits, factors = np.zeros(size * N_POOLS, np.uint32), np.zeros(size * N_POOLS, np.float32)
    logits[:n_logits] = active[np.argsort(hashes)]
    factors[:n_logits] = np.where(hashes & 1, 1, -1) / size
    return Pools(logits.reshape(size, N_POOLS), factors.reshape(size, N_POOLS))


def grow_tree(
    rows: Rows, growth: Growth, rule: TreeRule, measure: Measure, key: int, tree_id: int
) -> Tree:
    """Grow the tree that follows the derivatives behind `measure`."""
    scales = fine_scale(measure.largest_gradient), fine_scale(measure.largest_hessian)
    rounding_key = -1 if rule.rounds_to_nearest else derive_key(key, 0)
    active = np.arange(rule.n_logits) if rule.active_logits is None else rule.active_logits
    pools = _draw_pools(active, derive_key(key, 3)) if rule.pools_logits else None
    draw = Draw(*scales, rounding_key, rule.subsample, derive_key(key, 1), pools)
    squares, hessians = rows.start_tree(draw)

    state, fixed = growth.state[0], growth.rule[0].item()[:N_FIXED]
    pool_size = 1 if pools is None else len(pools.logits)
    gradient_unit, hessian_unit = (pool_size * 2**DROPPED_BITS / scale for scale in scales)
    value_unit, deviation = gradient_unit / hessian_unit, (squares / hessians) ** 0.5
    state["key"] = derive_key(key, 2)
    growth.rule[0] = (  # all at once, which matters to a small table
        *fixed,
        rule.min_hessian / hessian_unit * (1 - 1e-9),
        min(rule.min_gain / (gradient_unit * value_unit), 1e30),
        min(rule.l1 / gradient_unit, 1e30),
        min(max(rule.l2 / hessian_unit, 1e-3), 1e30),
        rule.threshold_noise * deviation,
        rule.feature_noise * deviation / (1 + tree_id / _NOISE_HALVED_AT),
        _LEVEL_PRIOR_ROWS * hessians / rows.total_weight / fixed[0],
        rule.level_cost * deviation**2,
        min(rule.step_bound / value_unit, 1e15),
    )
    if rule.tree_feature_fraction < 1:
        _draw_features(growth, derive_key(key, 4))
    rows.grow(growth)

    n_nodes = int(state["n_nodes"])
    nodes, node_statistics = growth.nodes[:n_nodes].copy(), growth.node_statistics[:n_nodes]
    sums = rows.leaf_sums(nodes, draw, tree_id)
    values, accumulators = np.empty((2, len(nodes), sums.shape[2]), np.float32)
    gains, units = np.empty(len(nodes), np.float32), (gradient_unit**2 / hessian_unit, value_unit)
    leaf_rule = rule.l1, rule.l2, rule.step_bound, rule.hessians_fade
    finish_tree(
        nodes, node_statistics, sums, *scales, *leaf_rule, *units, values, accumulators, gains
    )
    if rule.active_logits is not None:
        values[:, np.setdiff1d(np.arange(rule.n_logits), active)] = 0
    return Tree(nodes, values, accumulators, node_statistics["count"].copy(), gains)
