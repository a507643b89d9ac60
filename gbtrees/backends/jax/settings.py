"""On the host: from `TreeSettings` and a member's key to the arguments of `boost`."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from gbtrees.backends.jax.cells import lay_out
from gbtrees.backends.jax.feature_choice import group_words, plan_sample
from gbtrees.backends.jax.gradients import Planes
from gbtrees.backends.jax.growth import Room, TreeLimits
from gbtrees.backends.jax.leaf_values import LeafRule
from gbtrees.backends.jax.rounds import LARGEST, DeviceSettings, Draws
from gbtrees.backends.jax.search import SearchSpace
from gbtrees.backends.jax.sets import list_sets
from gbtrees.backends.jax.shapes import RowLayout, feature_class, node_class, padded, size_class
from gbtrees.backends.protocol import (
    LossSummary,
    Pools,
    TreeSettings,
    draw_features,
    draw_round,
)
from gbtrees.backends.workspace import COARSE_ONE, TreeSize, size_trees
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import Buckets, SparseBuckets
from gbtrees.ops.grow.gradients import N_POOLS

_FEWEST_SLOTS = 32
_SLOT_BYTES = 1 << 30  # of all slots, unless the tree is oblivious and so must have them
_FEW_SLOT_BYTES = 1 << 26
_PASS_BYTES = 1 << 26  # of the histograms that one pass fills
_MOST_BUILDS = 64
_LEAFWISE_BUILDS = 16  # more would take fewer passes over the rows, and guess wrong more often


def to_device_settings(
    settings: TreeSettings,
    buckets: Buckets,
    layout: RowLayout,
    total_weight: float,
    is_narrow: bool,
) -> DeviceSettings:
    size = size_trees(settings, layout.n_rows)
    planes = _choose_planes(settings, is_narrow)
    min_count = size.min_rows * (COARSE_ONE if settings.hessians_count_rows else 1)
    leaf_rule = LeafRule(
        l1=_to_float32(settings.l1),
        l2=_to_float32(settings.l2),
        step_bound=_to_float32(settings.step_bound),
        hessians_fade=np.bool_(settings.hessians_fade),
    )
    return DeviceSettings(
        limits=_limit_trees(settings, size, buckets, n_rows=layout.n_rows, n_planes=len(planes)),
        leaf_rule=leaf_rule,
        min_count=np.float32(min_count),
        min_hessian=_to_float32(settings.min_hessian),
        min_gain=_to_float32(settings.min_gain),
        threshold_noise=_to_float32(settings.threshold_noise),
        level_prior=_to_float32(settings.level_prior_rows / total_weight / planes.n_logits),
        level_cost=_to_float32(settings.level_cost),
        rounds_to_nearest=np.bool_(settings.rounds_to_nearest),
        headroom=np.float32(settings.headroom),
        share=np.int32(layout.share),
        policy=size.policy,
        planes=planes,
    )


def draw_run(settings: TreeSettings, keys: Sequence[int], first_round: int, room: int) -> Draws:
    """Return the draws of the rounds that have these `keys`, padded to `room` rounds."""
    draws = [_draw(settings, key, first_round + i) for i, key in enumerate(keys)]
    draws += draws[-1:] * (room - len(draws))
    return jax.tree.map(lambda *rounds: np.stack(rounds), *draws)


def _to_float32(number: float) -> np.float32:
    return np.float32(number if number == math.inf else min(number, LARGEST))


def _choose_planes(settings: TreeSettings, is_narrow: bool) -> Planes:
    needs_counts = settings.min_rows > 1 or settings.has_gaps or is_narrow
    return Planes(
        n_logits=N_POOLS if settings.pools_logits else settings.n_logits,
        is_narrow=is_narrow,
        counts_rows=bool(needs_counts and not settings.hessians_count_rows),
        lifts_hessians=bool(is_narrow and not settings.hessians_count_rows),
    )


def _limit_trees(
    settings: TreeSettings, size: TreeSize, buckets: Buckets, n_rows: int, n_planes: int
) -> TreeLimits:
    feature_room = feature_class(len(settings.n_buckets))
    directions = None
    if len(settings.directions):
        directions = padded(settings.directions.astype(np.int32), feature_room)
    space = SearchSpace(
        cells=lay_out(settings.n_buckets),
        sets=list_sets(settings.n_buckets, settings.are_sets),
        directions=directions,
        has_missing=bool((_have_missing(buckets) & ~settings.are_sets).any()),
        is_noisy=bool(settings.threshold_noise or settings.feature_noise),
    )
    return TreeLimits(
        max_depth=np.int32(size.max_depth),
        max_nodes=np.int32(2 * size.max_leaves - 1),
        space=space,
        sample=plan_sample(size.n_sampled_features, size.n_tree_features, feature_room),
        groups=group_words(settings.groups, feature_room),
        room=_make_room(
            size, histogram_bytes=8 * n_planes * space.cells.size, table_bytes=n_rows * feature_room
        ),
    )


def _have_missing(buckets: Buckets) -> Array:
    """Return whether each feature has a row in bucket 0."""
    if isinstance(buckets, SparseBuckets):
        counts = np.bincount(buckets.cells, minlength=buckets.cell_starts[-1])
        return (counts[buckets.cell_starts[:-1]] > 0) | (buckets.zero_buckets == 0)
    return buckets.min(axis=1) == 0


def _make_room(size: TreeSize, histogram_bytes: int, table_bytes: int) -> Room:
    n_nodes = n_grown_nodes = node_class(2 * size.max_leaves - 1)
    # The nodes of the last level are never searched.
    n_slots = most_new_nodes = size_class(size.widest_level, _FEWEST_SLOTS)
    n_builds = min(most_new_nodes // 2, _MOST_BUILDS)
    if size.policy == "leafwise":
        n_grown_nodes = 2 * n_nodes
        n_slots = n_grown_nodes // 2
        n_builds = _LEAFWISE_BUILDS
        most_new_nodes = 2 * n_builds
    while n_builds > 2 and n_builds * histogram_bytes > _PASS_BYTES:
        n_builds //= 2
    # Slots that dwarf the table take longer to clear than all the rows take to sum.
    most_bytes = min(max(16 * table_bytes, _FEW_SLOT_BYTES), _SLOT_BYTES)
    subtracts = size.policy == "oblivious" or n_slots * histogram_bytes <= most_bytes
    return Room(
        n_nodes=n_nodes,
        n_grown_nodes=n_grown_nodes,
        most_new_nodes=most_new_nodes,
        n_builds=n_builds,
        n_slots=n_slots if subtracts else n_builds,
        subtracts=subtracts,
    )


def _draw(settings: TreeSettings, key: int, round_: int) -> Draws:
    # The devices find the scales themselves, so any summary will do.
    draws = draw_round(settings, LossSummary(0, 1.0, 1.0), key, round_)
    quantization = draws.quantization
    pools = quantization.pools
    pool_size = 1
    if pools is not None:
        pool_size = len(pools.logits)
        room = -(-settings.n_logits // N_POOLS)
        pools = Pools(padded(pools.logits.T, room).T, padded(pools.factors.T, room).T)
    is_active = np.ones(settings.n_logits, bool)
    if settings.active_logits is not None:
        is_active = np.isin(np.arange(settings.n_logits), settings.active_logits)
    drawn = draw_features(settings, draws.feature_key)
    ranks = np.full(len(settings.n_buckets), -1, np.int32)
    ranks[drawn] = np.arange(len(drawn))
    noise_decay = 1 + round_ / settings.feature_noise_halved_at
    return Draws(
        rounding_key=np.uint32(max(quantization.rounding_key, 0)),
        sampling_key=np.uint32(quantization.sampling_key),
        most_sampled=np.uint32(max(int(settings.subsample * 2.0**32) - 1, 0)),
        search_key=np.uint32(draws.search_key),
        feature_noise=np.float32(settings.feature_noise / noise_decay),
        ranks=padded(ranks, feature_class(len(ranks)), fill=-1),
        pools=pools,
        pool_size=np.float32(pool_size),
        is_active=is_active,
    )
