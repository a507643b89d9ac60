"""Splits on sets of levels, by the rule of `gbtrees.ops.grow.sets`.

Here a *set* is a feature whose buckets have no order. Its `N_RANKS` ranks take the place of its
buckets in the search, in segments of their own that follow those of the histogram.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from gbtrees.backends.jax.cells import Cells, bucket_class, read_buckets
from gbtrees.backends.jax.gains import Bounds, Rule, threshold_gains
from gbtrees.backends.jax.shapes import padded, size_class
from gbtrees.backends.jax.state import DeviceArray, static
from gbtrees.backends.jax.wide import carry
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import LANES, MAX_BUCKETS
from gbtrees.ops.grow.sets import ENTROPIES, N_RANKS
from gbtrees.ops.trees.ensemble import SET_WORDS

SEGMENTS_PER_SET = N_RANKS // LANES

_FEWEST_SETS = 2
_TINY = 1e-30


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sets:
    """The features that are split by sets."""

    features: DeviceArray  # int32 [set]; padding repeats feature 0
    sizes: DeviceArray  # int32 [set]: its buckets; 0 for padding
    n_buckets: int = static()  # no set has more


def list_sets(n_buckets: Array, are_sets: Array) -> Sets | None:
    features = np.flatnonzero(are_sets).astype(np.int32)
    if not len(features):
        return None
    room = size_class(len(features), _FEWEST_SETS)
    sizes = n_buckets[features].astype(np.int32)
    return Sets(padded(features, room), padded(sizes, room), bucket_class(sizes.max()))


def set_gains(
    histograms: DeviceArray, bounds: Bounds | None, cells: Cells, sets: Sets, rule: Rule
) -> tuple[DeviceArray, DeviceArray]:
    """Return the gains ``[lane, segment]`` summed over some nodes, and the ranks ``[set, level]``.

    `histograms` has those of the nodes, and may have more that are all zeros.
    """
    levels = read_buckets(jnp.moveaxis(histograms, 0, 2), cells, sets.features, sets.n_buckets)
    whole = carry(levels[..., :1, :].sum(axis=-1, keepdims=True, dtype=jnp.int32))
    ranks, is_present = _rank_levels(levels, whole, rule)
    running = carry(_accumulate_ranks(levels, ranks))
    gains = jax.vmap(
        lambda running, whole, bounds: threshold_gains(running, whole, None, rule, bounds),
        in_axes=(2, 2, 0),
    )(running, whole[..., 0, 0], bounds)
    gains = jnp.maximum(gains.sum(axis=(0, 1)) - _cost_of_choice(ranks, is_present, rule), 0)
    return gains.reshape(-1, LANES).T, ranks


def to_words(ranks: DeviceArray, size: DeviceArray, last_rank: DeviceArray) -> DeviceArray:
    """Turn a threshold on one set's ranks into a node's words. Bucket 0 always goes left."""
    is_above = ranks > last_rank
    goes_right = (is_above != is_above[0]) & (jnp.arange(len(ranks)) < size)
    goes_right = jnp.pad(goes_right, (0, MAX_BUCKETS - len(ranks))).reshape(SET_WORDS, -1)
    bits = np.int32(1) << np.arange(goes_right.shape[1], dtype=np.int32)
    return jnp.where(goes_right, bits, 0).sum(axis=1, dtype=jnp.int32)


def _rank_levels(
    levels: DeviceArray, whole: DeviceArray, rule: Rule
) -> tuple[DeviceArray, DeviceArray]:
    """Return each level's rank in the one order that suits the nodes best, and if it has rows."""

    def by_view(sums: list[DeviceArray]) -> DeviceArray:
        """Return ``[view, set, level]``, where a view is one logit of one node."""
        return jnp.stack(sums, axis=1).reshape(-1, *sums[0].shape[1:])

    of_levels = rule.planes.read(levels)
    of_nodes = rule.planes.read(whole)
    hessians = by_view(of_levels.hessians)
    node_means = by_view(of_nodes.gradients) / jnp.maximum(by_view(of_nodes.hessians), 1)
    gradients = by_view(of_levels.gradients) - hessians * node_means
    masses = jnp.maximum(hessians + rule.level_prior, _TINY)
    means = gradients / masses
    keys = means[0]
    if len(means) > 1:
        widest = (means * gradients).sum(axis=-1, keepdims=True).argmax(axis=0, keepdims=True)
        keys = jnp.take_along_axis(means, widest, axis=0)[0]
        products = (keys * gradients).sum(axis=-1, keepdims=True)
        slopes = products / jnp.maximum((keys * keys * masses).sum(axis=-1, keepdims=True), _TINY)
        evidence = (hessians * (slopes * slopes)).sum(axis=0) + rule.level_prior
        refitted = (gradients * slopes).sum(axis=0) / jnp.maximum(evidence, _TINY)
        n_views = (by_view(of_nodes.hessians) > 0).sum()
        keys = jnp.where(n_views > 1, refitted, keys)
    middle = np.float32(N_RANKS / 2)
    largest = jnp.maximum(abs(keys).max(axis=-1, keepdims=True), _TINY)
    sizes = jnp.sqrt(abs(keys)) * ((middle - np.float32(0.01)) / jnp.sqrt(largest))
    ranks = jnp.where(keys < 0, middle - sizes, middle + sizes).astype(jnp.int32) & N_RANKS - 1
    return ranks, (hessians > 0).any(axis=0)


def _accumulate_ranks(levels: DeviceArray, ranks: DeviceArray) -> DeviceArray:
    """From ``[..., set, level]``, return the running sums ``[..., set, rank]``."""
    pooled = jnp.zeros((*levels.shape[:-1], N_RANKS), jnp.int32)
    pooled = pooled.at[..., np.arange(len(ranks))[:, None], ranks].add(levels)
    return jnp.cumsum(pooled, axis=-1, dtype=jnp.int32)


def _cost_of_choice(ranks: DeviceArray, is_present: DeviceArray, rule: Rule) -> DeviceArray:
    """Return ``[set, rank]``: what chance alone would gain by so free a choice of levels."""
    n_left = _accumulate_ranks(is_present.astype(jnp.int32), ranks).astype(jnp.float32)
    n_levels = n_left[:, -1:]
    steps = n_left * ((len(ENTROPIES) - 1) / jnp.maximum(n_levels, 1)) + 0.5
    return rule.level_cost * n_levels * jnp.take(ENTROPIES, steps.astype(jnp.int32), mode="clip")
