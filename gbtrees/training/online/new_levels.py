"""What a fitted model learns of categories from new rows.

Level statistics take the rows in. The old trees cannot tell a new level from the rest, though, so
it gets an indicator and a *stump* on it instead, whose value follows that level's mean error.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.slices import PerSlice, supported
from gbtrees.features.block import NewFeatures
from gbtrees.features.feature_set import FeatureSet
from gbtrees.features.kinds.levels import Indicators
from gbtrees.features.kinds.statistic import SHARE, Statistics
from gbtrees.features.levels import levels_of
from gbtrees.model.editing import add_features, append_trees
from gbtrees.model.ensemble import Ensemble, Tree
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.ops.trees.ensemble import FEATURE, LEAF
from gbtrees.tasks.losses.base import Loss
from gbtrees.training.dataset import Part
from gbtrees.training.feature_search.pilot import derivatives_for_levels, residuals_of
from gbtrees.training.tuning import PilotSettings

_ENOUGH_ROWS = 8  # with as many, a row barely sees its own target in its level's statistics
_MAX_INDICATORS = 32  # of a column that has statistics
_MAX_LONE_INDICATORS = 256  # of one that has nothing else to learn its levels with
_LONG_TAIL = 0.05  # levels per row; above it, a level needs `_ENOUGH_ROWS` at once to get a stump
_SETTLING_ROWS = 30  # until its stump has seen about this many, a level's errors are its own
_NEWTON_STEPS = 4


class Stump(NamedTuple):
    """A tree of one split, on the indicator of a level that came after the fit."""

    tree: int
    root: int
    column: int
    rows: Array  # those of a batch that have its level


def find_stumps(model: Model, data: Part) -> list[Stump]:
    """Return those whose level is in `data`. No grown split has a gain of 0, as theirs do."""
    trees = model.trees
    stumps = []
    is_stump = (np.diff(trees.starts) == 3) & (model.gains[trees.starts[:-1]] == 0)
    for tree in np.flatnonzero(is_stump):
        root = trees.starts[tree]
        block, feature = model.features.locate(trees.nodes[root, FEATURE])
        if isinstance(block, Indicators):
            column = int(block.columns[feature])
            if len(rows := np.flatnonzero(data.table.column(column) == block.codes[feature])):
                stumps.append(Stump(int(tree), root, column, rows))
    return stumps


def for_leaves(model: Model, stumps: list[Stump], data: Part) -> Part:
    """Return `data` with less weight on young levels, whose errors would spill over to all the
    others.
    """
    assert data.weights is not None
    weights = data.weights.copy()
    for stump in stumps:
        n_seen = model.covers[stump.root + 2]
        weights[stump.rows] *= n_seen / (n_seen + _SETTLING_ROWS)
    return replace(data, weights=weights)


def absorb_statistics(
    model: Model, stumps: list[Stump], data: Part, loss: Loss, n_threads: int
) -> tuple[FeatureSet, FeatureSet]:
    """Return the features to train on `data` with, and those that have taken in all of its rows."""
    features = model.features
    if not (blocks := [block for block, _ in features.of_kind(Statistics)]):
        return features, features
    averaged = {False: np.vstack([loss.level_targets(data.y), np.ones(len(data))])}
    if any(block.of_residuals for block in blocks):
        gradients, hessians = derivatives_for_levels(data, loss, data.logits(model, n_threads))
        averaged[True] = residuals_of(
            gradients, hessians, float(hessians.mean()), PilotSettings()
        ).T
    absorbed = {}
    for block in blocks:
        # Under a user's own regression loss, mean targets are in units of the first fit's rows.
        is_counted = np.full(len(data), block.of_residuals or not loss.has_own_units)
        for stump in stumps:
            is_counted[stump.rows] &= stump.column not in block.columns
        absorbed[block] = (block, block)
        if len(rows := np.flatnonzero(is_counted)):
            absorbed[block] = _absorb(block, data.take(rows), averaged[block.of_residuals][:, rows])
    first = features.with_blocks(lambda block: absorbed[block][0], Statistics)
    return first, features.with_blocks(lambda block: absorbed[block][1], Statistics)


def _absorb(block: Statistics, data: Part, averaged: Array) -> tuple[Statistics, Statistics]:
    """`averaged` has a row for each statistic, and then one of factors on the weights.

    A residual is taken at the whole model, which already has the level's statistic. So it is
    what to add to that.
    """
    keys, places = levels_of(data.table, block.columns)
    used, places = np.unique(places, return_inverse=True)
    keys = keys[used[used < len(keys)]]  # the rows of unseen levels have the place after them
    assert data.weights is not None and data.support_weights is not None
    # A key that has no rows yet must not get its statistics from a single one.
    is_taken = supported(PerSlice.of(places), PerSlice.of(data.support_weights), len(keys) + 1)[:-1]
    nearest = block.keys.searchsorted(keys).clip(max=len(block.keys) - 1)
    is_taken |= (block.keys[nearest] == keys) & (block.counts[nearest] > 0)
    block, weights = block.with_keys(keys[is_taken]), data.weights * averaged[-1]
    key_places = block.keys.searchsorted(keys[is_taken])

    def totals(values: Array | None) -> Array:
        return np.bincount(places, values, len(keys) + 1)[:-1][is_taken]

    added, statistics = totals(weights), block.statistics.copy()
    counts = block.counts.astype(np.float64)
    counts[key_places] += added
    for means, target in zip(statistics[SHARE + 1 :], averaged[:-1], strict=True):
        errors = totals(weights * target) - (not block.of_residuals) * added * means[key_places]
        means[key_places] += errors / (counts[key_places] + block.prior_weight)
    # Trees also tell levels apart by their shares of the rows, so those move only when far off.
    old = statistics[SHARE, :-1]  # they leave out the rows of pooled levels, as the counts do
    shares = counts / (counts.sum() or 1) * min(old.sum(), 1)
    np.copyto(old, shares, where=shares > 2 * old, casting="same_kind")
    later = replace(block, statistics=statistics, counts=counts.astype(np.float32))
    first, safe = block.statistics.copy(), key_places[totals(None) >= _ENOUGH_ROWS]
    first[:, safe] = statistics[:, safe]
    return replace(later, statistics=first), later


def add_level_stumps(model: Model, old_schema: Schema, data: Part) -> Model:
    """Add a stump of value 0 for each level that `old_schema` lacks, unless statistics will do."""
    features, indicators = model.features, []
    for j, (old, column) in enumerate(
        zip(old_schema.columns, features.schema.columns, strict=True)
    ):
        if len(old.levels) == len(column.levels):
            continue
        codes = data.table.column(j).astype(np.int64)
        counts = np.bincount(codes[codes >= 0], minlength=len(column.levels))
        counts[[column.level_codes[level] for level in old.levels]] = 0
        has_statistics = any(block.columns == (j,) for block, _ in features.of_kind(Statistics))
        is_long_tailed = has_statistics and len(old.levels) > _LONG_TAIL * model.covers[0]
        least = _ENOUGH_ROWS if is_long_tailed else 1
        room = _MAX_INDICATORS if has_statistics else _MAX_LONE_INDICATORS
        room -= sum((block.columns == j).sum() for block, _ in features.of_kind(Indicators))
        commonest = np.argsort(-counts, kind="stable")[: max(room, 0)]
        indicators += [(j, code) for code in commonest if counts[code] >= least]
    if not indicators:
        return model
    edges = [np.array([0.5])] * len(indicators)
    model = add_features(model, [NewFeatures(Indicators.of(indicators), edges)])
    values = np.zeros((3, len(model.link.base)), np.float32)
    covers = np.array([model.covers[0], model.covers[0], 0])
    stumps = []
    for feature in range(features.n_direct, model.features.n_direct):
        nodes = np.array([(feature, 0, 1, 1, 2), LEAF, LEAF], np.int32)
        stumps.append(Tree(nodes, values, values + model.accumulators[0], covers, values[:, 0]))
    return append_trees(
        model, Ensemble.of([stumps], [[1.0] * len(stumps)], model.features, model.link)
    )


def train_stumps(
    model: Model, stumps: list[Stump], data: Part, loss: Loss, n_threads: int
) -> Model:
    """Move each stump's value as a running mean would, over all the rows of its level so far."""
    if not stumps:
        return model
    trees, logits = model.trees, data.logits(model, n_threads)
    values, covers = trees.values.copy(), model.covers.copy()
    for tree, root, _, rows in stumps:
        shift = _shift(logits, rows, covers[root + 2] + 1, data, loss)
        values[root + 2] += shift / trees.weights[tree]
        covers[[root, root + 2]] += len(rows)
    return model.with_same_splits(values=values, covers=covers)


def _shift(logits: Array, rows: Array, n_seen: float, data: Part, loss: Loss) -> Array:
    """Move the logits of `rows` together, against the pull of `n_seen` rows to stay."""
    shift = np.zeros(logits.shape[1])
    bound = np.inf if loss.is_of_errors else loss.step_bound(data.y) / 2
    for _ in range(_NEWTON_STEPS):
        derivatives = data.derivatives(loss, logits)[:2]
        gradient, hessian = (part[rows].sum(axis=0, dtype=float) for part in derivatives)
        inertia = np.maximum(hessian, 1e-6) * n_seen / len(rows)
        step = np.clip(-(gradient + inertia * shift) / (hessian + inertia), -bound, bound)
        logits[rows] += step
        shift += step
    return shift
