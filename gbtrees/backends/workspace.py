"""Rows whose splits are chosen on this process's CPU, in the kernels' workspace, a `Growth`.

A backend that searches for splits itself needs only `size_trees` from here.
"""

import warnings
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from gbtrees.backends.protocol import (
    GrownTree,
    Quantization,
    RoundDraws,
    RowData,
    TreeRows,
    TreeSettings,
    count_share,
    draw_features,
)
from gbtrees.ops.arrays import Array, aligned_zeros
from gbtrees.ops.buckets import SparseBuckets, cell_starts_of
from gbtrees.ops.grow.gradients import DROPPED_BITS, N_POOLS, SHARD_ROWS, fine_scale
from gbtrees.ops.grow.growth import BUILD, MAX_LEAVES, NODE_STATISTICS, POLICIES, STATE, Growth
from gbtrees.ops.grow.layout import BLOCK_FEATURES, WIDE_BLOCK_FEATURES
from gbtrees.ops.grow.split import N_FIXED, NOISE_SIZE, RULE, SPLIT
from gbtrees.ops.grow.steps import choose_step, plan_step, search_step
from gbtrees.ops.randomness import normal_table
from gbtrees.ops.trees.ensemble import NARROW, WIDE

_HISTOGRAM_BYTES = 256 << 20
_LEVEL_BYTES = 1 << 30  # for an oblivious tree, which holds a whole level's histograms at once
_MAX_SLOTS = 512
_FEWEST_REUSED_SLOTS = 16
COARSE_ONE = fine_scale(1.0) / 2**DROPPED_BITS  # a Hessian of 1, when it is the largest


class WorkspaceRows(TreeRows, ABC):
    """Grows a tree in three calls: quantize the derivatives, split the nodes, sum the leaves.

    `gbtrees.ops.grow.gradients` explains the *coarse* and *fine* integers.
    """

    _growth: Growth  # only rows that grow trees have one

    @abstractmethod
    def start_tree(self, quantization: Quantization) -> tuple[int, int]:
        """Quantize the derivatives and put the sampled rows in the root.

        Returns the sums of all squared coarse gradients and of all coarse Hessians.
        """

    @abstractmethod
    def split_nodes(self) -> None:
        """Take the workspace through its steps until the tree is whole."""

    @abstractmethod
    def leaf_sums(self, nodes: Array, quantization: Quantization, tree_id: int) -> Array:
        """Return the last tree's fine sums, as `GrownTree` has them."""

    def use_features(self, drawn: Array) -> None:
        """Grow the next tree on these features, which are as many as the last tree had."""
        self._growth.drawn[:] = drawn

    def grow(self, settings: TreeSettings, draws: RoundDraws) -> GrownTree:
        growth = self._growth
        quantization = draws.quantization
        if settings.tree_feature_fraction < 1:
            self.use_features(draw_features(settings, draws.feature_key))
        sum_squared_gradients, sum_hessians = self.start_tree(quantization)

        # The search works on coarse integers, whose units change with every round.
        pool_size = 1 if quantization.pools is None else len(quantization.pools.logits)
        gradient_unit = pool_size * 2**DROPPED_BITS / quantization.gradient_scale
        hessian_unit = pool_size * 2**DROPPED_BITS / quantization.hessian_scale
        value_unit = gradient_unit / hessian_unit
        step_deviation = (sum_squared_gradients / sum_hessians) ** 0.5
        noise_decay = 1 + draws.round_ / settings.feature_noise_halved_at
        fixed = growth.rule.item()[:N_FIXED]
        n_searched_logits = fixed[0]
        growth.rule[0] = (  # in one assignment, since one for each field slows a small table's fit
            *fixed,
            settings.min_hessian / hessian_unit * (1 - 1e-9),
            min(settings.min_gain / (gradient_unit * value_unit), 1e30),
            min(settings.l1 / gradient_unit, 1e30),
            min(max(settings.l2 / hessian_unit, 1e-3), 1e30),
            settings.threshold_noise * step_deviation,
            settings.feature_noise * step_deviation / noise_decay,
            settings.level_prior_rows * sum_hessians / self.total_weight / n_searched_logits,
            settings.level_cost * step_deviation**2,
            min(settings.step_bound / value_unit, 1e15),
        )
        state = growth.state[0]
        state["key"] = draws.search_key
        self.split_nodes()

        n_nodes = int(state["n_nodes"])
        nodes = growth.nodes[:n_nodes].copy()
        sums = self.leaf_sums(nodes, quantization, draws.round_)
        gain_unit = gradient_unit**2 / hessian_unit
        return GrownTree(nodes, growth.node_statistics[:n_nodes], sums, gain_unit, value_unit)


class SteppedRows(WorkspaceRows):
    """The simplest base for rows that are elsewhere: each level's histograms come to the host."""

    def __init__(self, data: RowData, settings: TreeSettings | None) -> None:
        if settings is not None:
            is_sparse = isinstance(data.buckets, SparseBuckets)
            self._growth = new_growth(settings, len(data.logits), is_sparse)

    @abstractmethod
    def step(self, tree: Array, splits: Array, nodes: Array) -> tuple[Array, Array]:
        """Partition the rows of `splits`, then sum those of `nodes`; both are ids into `tree`.

        Returns the row counts of the children of `splits`, left then right (of the root, on the
        first step), and a histogram for each of `nodes`, as in `gbtrees.ops.grow.histogram`.
        """

    def split_nodes(self) -> None:
        growth = self._growth
        state = growth.state[0]
        is_first = True
        while is_first or state["n_splits"]:
            plan_step(growth, is_first)
            tree = growth.nodes[: state["n_nodes"]]
            built = growth.builds["node"][: state["n_builds"]]
            counts, histograms = self.step(tree, growth.splits[: state["n_splits"]], built)
            growth.node_statistics["count"][state["first_new"] : state["n_nodes"]] = counts
            growth.histograms[growth.node_statistics["slot"][built]] = histograms
            search_step(growth)
            choose_step(growth)
            is_first = False


class TreeSize(NamedTuple):
    """The limits of `TreeSettings`, as they come out for some rows on any backend."""

    policy: str
    max_depth: int
    max_leaves: int
    widest_level: int  # of those that are searched
    min_rows: int
    n_tree_features: int
    n_sampled_features: int  # for each node


def size_trees(settings: TreeSettings, n_rows: int) -> TreeSize:
    max_depth = min(settings.max_depth or MAX_LEAVES, MAX_LEAVES)
    max_leaves = min(settings.max_leaves or MAX_LEAVES, 2 ** min(max_depth, 17), max(n_rows, 2))
    widest_level = min(max_leaves, 2 ** min(max_depth - 1, 17))
    slot_size, dtype = _slot_format(settings, n_rows)
    n_tree_features = count_share(len(settings.n_buckets), settings.tree_feature_fraction)
    return TreeSize(
        policy=_policy_that_fits(settings.policy, widest_level * slot_size * dtype.itemsize),
        max_depth=max_depth,
        max_leaves=max_leaves,
        widest_level=widest_level,
        min_rows=min(settings.min_rows, n_rows),
        n_tree_features=n_tree_features,
        n_sampled_features=count_share(n_tree_features, settings.feature_fraction),
    )


def new_growth(
    settings: TreeSettings, n_rows: int, is_sparse: bool, are_steps_cheap: bool = False
) -> Growth:
    """Return room to grow any tree that `settings` allows."""
    size = size_trees(settings, n_rows)
    policy = size.policy
    widest_level = size.widest_level
    max_nodes = 2 * size.max_leaves - 1
    slot_size, dtype = _slot_format(settings, n_rows)
    slot_bytes = slot_size * dtype.itemsize
    n_slots = widest_level
    if policy != "oblivious":
        n_slots = min(widest_level, _MAX_SLOTS, max(_HISTOGRAM_BYTES // slot_bytes, 4))
    max_splits = n_slots if n_slots == widest_level else n_slots // 2
    if policy == "leafwise":
        max_splits = 1
    state = np.zeros(1, STATE)
    is_full = policy == "depthwise" and size.max_leaves == 2 * widest_level
    if are_steps_cheap and is_full and _FEWEST_REUSED_SLOTS <= n_slots == widest_level:
        # The last level that is searched needs its histograms only for a moment.
        n_slots = state["n_reused_slots"] = widest_level // 2 + 1
    block_starts = _block_starts(size.n_tree_features, block_width(settings, n_rows), is_sparse)

    state["policy"] = POLICIES[policy]
    state["max_depth"] = size.max_depth
    state["max_nodes"] = max_nodes
    state["min_rows"] = size.min_rows
    state["n_sampled_features"] = size.n_sampled_features
    return Growth(
        state=state,
        rule=_new_rule(settings, size.min_rows),
        nodes=np.empty((max_nodes, WIDE if settings.are_sets.any() else NARROW), np.int32),
        node_statistics=np.zeros(max_nodes, NODE_STATISTICS),
        queue=np.empty(max_nodes, np.int32),
        splits=np.empty(max_splits, np.int32),
        builds=np.empty(2 * max_splits, BUILD),
        candidates=np.empty((2 * max_splits, len(block_starts) - 1), SPLIT),
        histograms=aligned_zeros((n_slots, slot_size), dtype),
        owners=np.empty(n_slots, np.int32),
        cell_starts=cell_starts_of(settings.n_buckets),
        drawn=np.arange(size.n_tree_features),
        block_starts=block_starts,
        set_sizes=np.where(settings.are_sets, settings.n_buckets, 0),
        noise=normal_table(NOISE_SIZE),
        directions=settings.directions,
        groups=settings.groups,
        open_groups=np.empty((max_nodes, settings.groups.shape[1]), np.int64),
    )


def _new_rule(settings: TreeSettings, min_rows: int) -> Array:
    """Return the split rule, with the fields that stay the same from tree to tree."""
    n_logits = N_POOLS if settings.pools_logits else settings.n_logits
    rule = np.zeros(1, RULE)
    rule["n_logits"] = rule["n_words"] = n_logits
    rule["min_count"] = min_rows
    if settings.hessians_count_rows:
        rule["min_count"] *= COARSE_ONE
    elif settings.counts_rows:  # in planes of their own
        rule["n_words"] += 1
        rule["count_plane"] = 2 * n_logits
    return rule


def _slot_format(settings: TreeSettings, n_rows: int) -> tuple[int, np.dtype]:
    """Return the length and the type of one node's histogram."""
    n_words = int(_new_rule(settings, settings.min_rows)[0]["n_words"])
    n_cells = int(cell_starts_of(settings.n_buckets)[-1])
    return 2 * n_words * n_cells, np.dtype(np.int32 if n_rows <= SHARD_ROWS else np.float64)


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


def block_width(settings: TreeSettings, n_rows: int) -> int:
    """Return the most features in a block of dense buckets."""
    has_one_word = settings.n_logits == 1 and (settings.packs_counts or not settings.counts_rows)
    return WIDE_BLOCK_FEATURES if has_one_word and n_rows > SHARD_ROWS else BLOCK_FEATURES


def _block_starts(n_features: int, width: int, is_sparse: bool) -> Array:
    """Histograms take four features at a time, so each block but the last has whole fours."""
    n_fours = -(-n_features // 4)
    n_blocks = 1 if is_sparse else -(-n_features // width)
    return np.minimum(np.arange(n_blocks + 1) * n_fours // n_blocks * 4, n_features)
