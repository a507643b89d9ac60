"""The best split for one node, or for a whole level, as `gbtrees.ops.grow.growth` finds it."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

from gbtrees.backends.jax.cells import Cells, read_buckets, read_cells, read_total
from gbtrees.backends.jax.gains import (
    Bounds,
    Rule,
    bounded_value_and_gain,
    has_two_sides,
    threshold_gains,
)
from gbtrees.backends.jax.gradients import random_bits
from gbtrees.backends.jax.sets import SEGMENTS_PER_SET, Sets, set_gains, to_words
from gbtrees.backends.jax.shapes import for_tiles, some
from gbtrees.backends.jax.state import DeviceArray, static
from gbtrees.backends.jax.wide import carry
from gbtrees.ops.buckets import LANES
from gbtrees.ops.grow.split import NOISE_OFFSETS, NOISE_SIZE
from gbtrees.ops.randomness import normal_table
from gbtrees.ops.trees.ensemble import SET_WORDS

_LANE_IDS = np.arange(LANES, dtype=np.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SearchSpace:
    """What the search knows of the features. A program has no code for what is None or False."""

    cells: Cells
    sets: Sets | None
    directions: DeviceArray | None  # int32 [feature]: monotone constraints
    has_missing: bool = static()  # in a feature that is not split by sets
    is_noisy: bool = static()


class Split(NamedTuple):
    """A test for a node. Its gain is 0 if there is none worth making."""

    feature: DeviceArray
    low: DeviceArray
    high: DeviceArray
    words: DeviceArray  # int32 [SET_WORDS], or [0] if no feature is split by sets
    gain: DeviceArray
    saw_missing: DeviceArray


class Sides(NamedTuple):
    """What a split does to one node."""

    is_sound: DeviceArray  # both sides are large enough, and in any order that they must have
    is_left_smaller: DeviceArray
    middle: DeviceArray  # between the sides' values, under monotone constraints


class Nodes(NamedTuple):
    """Those that are to share one split. Past the first `n_nodes`, histograms are all zeros."""

    histograms: DeviceArray  # running sums [node, part, plane, lane, segment]
    bounds: Bounds | None  # [node]
    n_nodes: DeviceArray | int
    tile: int  # so many are worked on at once


class _Thresholds(NamedTuple):
    """All that a search may choose from."""

    gains: DeviceArray  # float32 [low, lane, segment]
    owners: DeviceArray  # int32 [segment]: its feature, or out of range to leave it out
    first_buckets: DeviceArray  # int32 [segment]: or first ranks


def blank_split(space: SearchSpace) -> Split:
    zero = np.int32(0)
    words = np.zeros(0 if space.sets is None else SET_WORDS, np.int32)
    return Split(zero, zero, zero, words, gain=np.float32(0), saw_missing=np.False_)


def best_split(
    nodes: Nodes, space: SearchSpace, rule: Rule, key: DeviceArray, is_allowed: DeviceArray
) -> Split:
    """Return the split on an allowed feature that gains most, summed over `nodes`."""
    cells = space.cells
    sets = space.sets
    thresholds = _Thresholds(_bucket_gains(nodes, space, rule), cells.owners, cells.first_buckets)
    may_choose = is_allowed[None]
    saw_missing = jnp.zeros_like(is_allowed)
    if space.has_missing:
        missing = jnp.take(nodes.histograms[..., 0, :], cells.starts[:-1], axis=-1, mode="clip")
        saw_missing = (rule.planes.read(jnp.moveaxis(missing, 0, 2)).counts > 0).any(axis=0)
        may_choose = jnp.stack([is_allowed, is_allowed & saw_missing])
    if sets is not None:
        gains, ranks = set_gains(nodes.histograms, nodes.bounds, cells, sets, rule)
        thresholds = _with_sets(thresholds, gains, sets, feature_room=len(is_allowed))

    least_gain = rule.min_gain * nodes.n_nodes
    scores, gains, highs = _best_of_features(
        thresholds, len(is_allowed), space, rule, key, least_gain
    )
    # Ties go to the lower feature, and then to missing values on the left.
    scores = jnp.where(may_choose, scores, -jnp.inf).T
    feature, low = jnp.divmod(lax.argmax(scores.ravel(), 0, jnp.int32), scores.shape[1])
    split = blank_split(space)._replace(
        feature=feature,
        low=low,
        high=highs[low, feature],
        gain=jnp.where(scores[feature, low] > -jnp.inf, gains[low, feature], 0),
        saw_missing=saw_missing[feature],
    )
    if sets is None:
        return split
    is_chosen = (sets.features == feature) & (sets.sizes > 0)
    chosen = is_chosen.argmax()
    is_set = is_chosen.any()
    return split._replace(
        high=jnp.where(is_set, sets.sizes[chosen] - 1, split.high),
        words=jnp.where(is_set, to_words(ranks[chosen], sets.sizes[chosen], split.high), 0),
        saw_missing=is_set | split.saw_missing,
    )


def sides_of(
    split: Split, histogram: DeviceArray, bounds: Bounds | None, space: SearchSpace, rule: Rule
) -> Sides:
    """Return what `split` does to the node of that histogram."""
    cells = space.cells
    left_sums = read_cells(histogram, cells, split.feature, split.high)
    left_sums -= split.low * read_cells(histogram, cells, split.feature, 0)
    if space.sets is not None:
        levels = np.arange(space.sets.n_buckets, dtype=np.int32)
        goes_right = split.words[levels >> 5] >> (levels & 31) & 1
        by_level = read_buckets(histogram, cells, split.feature, len(levels))
        left_sums = carry(left_sums - (by_level * goes_right).sum(axis=-1, dtype=jnp.int32))
    left = rule.planes.read(left_sums)
    right = rule.planes.read(read_total(histogram, cells) - left_sums)
    sides = Sides(has_two_sides(left, right, rule), left.counts <= right.counts, np.float32(0))
    if bounds is None:
        return sides
    left_value, _ = bounded_value_and_gain(left, rule, bounds)
    right_value, _ = bounded_value_and_gain(right, rule, bounds)
    is_in_order = direction_of(split, space) * (right_value - left_value) >= 0
    return sides._replace(
        is_sound=sides.is_sound & is_in_order, middle=(left_value + right_value) / 2
    )


def direction_of(split: Split, space: SearchSpace) -> DeviceArray:
    """Return how a split must order its sides' values: -1, 1, or 0 for either way."""
    assert space.directions is not None
    return space.directions[split.feature] * (split.high > 0)


def _bucket_gains(nodes: Nodes, space: SearchSpace, rule: Rule) -> DeviceArray:
    """Return the gains ``[low, lane, segment]``, as if every feature's buckets had an order."""
    cells = space.cells
    directions = 0
    if space.directions is not None:
        has_values = cells.first_buckets + _LANE_IDS[:, None] > 0
        directions = jnp.take(space.directions, cells.owners, mode="clip") * has_values

    def gains_of_node(histogram: DeviceArray, bounds: Bounds | None) -> DeviceArray:
        missing = None
        if space.has_missing:
            missing = jnp.take(histogram[..., 0, :], cells.first_segments, axis=-1, mode="clip")
        whole = read_total(histogram, cells)
        return threshold_gains(histogram, whole, missing, rule, bounds, directions)

    def add_tile(first: DeviceArray, gains: DeviceArray) -> DeviceArray:
        tile = some((nodes.histograms, nodes.bounds), first, nodes.tile)
        return gains + jax.vmap(gains_of_node)(*tile).sum(axis=0)

    gains = jnp.zeros((1 + space.has_missing, LANES, len(cells.owners)), jnp.float32)
    return for_tiles(add_tile, gains, nodes.n_nodes, room=len(nodes.histograms), tile=nodes.tile)


def _with_sets(
    thresholds: _Thresholds, gains: DeviceArray, sets: Sets, feature_room: int
) -> _Thresholds:
    """Return the thresholds with each set's ranks in the place of its buckets."""
    features = jnp.where(sets.sizes > 0, sets.features, feature_room)
    is_set = (thresholds.owners[:, None] == features).any(axis=1)
    n_lows = len(thresholds.gains)
    gains = jnp.pad(gains[None], ((0, n_lows - 1), (0, 0), (0, 0)))
    owners = jnp.where(is_set, feature_room, thresholds.owners)
    first_ranks = np.tile(LANES * np.arange(SEGMENTS_PER_SET, dtype=np.int32), len(features))
    return _Thresholds(
        gains=jnp.concatenate([thresholds.gains, gains], axis=-1),
        owners=jnp.concatenate([owners, jnp.repeat(features, SEGMENTS_PER_SET)]),
        first_buckets=jnp.concatenate([thresholds.first_buckets, first_ranks]),
    )


def _best_of_features(
    thresholds: _Thresholds,
    feature_room: int,
    space: SearchSpace,
    rule: Rule,
    key: DeviceArray,
    least_gain: DeviceArray,
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """Return the score, gain and bucket of each feature's best threshold: ``[low, feature]``."""
    gains, owners, first_buckets = thresholds
    lows = np.arange(len(gains), dtype=np.int32)[:, None]
    features = np.arange(feature_room, dtype=np.int32)
    noise = normal_table(NOISE_SIZE)
    offsets = random_bits(key, 3 * features + lows + 4) % NOISE_OFFSETS

    def score(gains: DeviceArray, offsets: DeviceArray, first_buckets: DeviceArray) -> DeviceArray:
        scores = gains
        if space.is_noisy:
            starts = offsets + first_buckets.astype(jnp.uint32) + 1
            draws = jnp.take(sliding_window_view(noise, LANES), starts, axis=0, mode="clip")
            noisy = jnp.sqrt(gains) + draws.swapaxes(1, 2) * rule.threshold_noise
            scores = jnp.where(rule.threshold_noise > 0, noisy, gains)
        return jnp.where(gains > least_gain, scores, -jnp.inf)

    # Only the best segment of each feature is searched for its best cell, which is slow work.
    # The barrier keeps the compiler from computing the maxima twice, perhaps rounded differently.
    segment_offsets = jnp.take(offsets, owners, axis=1, mode="clip")
    maxima = lax.optimization_barrier(score(gains, segment_offsets, first_buckets).max(axis=1).T)
    tops = jax.ops.segment_max(maxima, owners, feature_room)
    is_top = maxima == jnp.take(tops, owners, axis=0, mode="clip")
    last = len(owners) - 1
    segments = jnp.where(is_top, np.arange(len(owners), dtype=np.int32)[:, None], last)
    segments = jnp.minimum(jax.ops.segment_min(segments, owners, feature_room), last).T

    gains = jnp.take_along_axis(gains, segments[:, None], axis=2, mode="clip")
    first_buckets = jnp.take(first_buckets, segments, mode="clip")
    lanes = lax.argmax(score(gains, offsets, first_buckets), 1, jnp.int32)
    gains = jnp.take_along_axis(gains, lanes[:, None], axis=1, mode="clip")[:, 0]
    scores = gains
    if space.is_noisy:
        noisy = jnp.sqrt(gains) + jnp.take(noise, offsets, mode="clip") * rule.feature_noise
        scores = jnp.where(rule.feature_noise > 0, noisy, gains)
    return jnp.where(-jnp.inf < tops.T, scores, -jnp.inf), gains, first_buckets + lanes
