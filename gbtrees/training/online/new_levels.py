"""What a fitted model learns of categories from new rows.

Level statistics take the rows in. The old trees cannot tell a new level from the rest, though, so
it gets an indicator and a *stump* on it instead, whose value follows that level's mean error.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.slices import PerSlice
from gbtrees.data.support import supported
from gbtrees.features.feature_set import Encoder, Features
from gbtrees.features.kinds.statistic import COUNT, levels_of
from gbtrees.features.relevelling import with_keys
from gbtrees.model.editing import append_trees, insert_features
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import INDICATOR
from gbtrees.ops.trees.ensemble import FEATURE, LEAF
from gbtrees.tasks.losses.base import Loss
from gbtrees.training.dataset import Dataset
from gbtrees.training.feature_search.residuals import derivatives_for_levels, residuals_of

_ENOUGH_ROWS = 8  # with as many, a row barely sees its own target in its level's statistics
_MAX_INDICATORS = 32  # of a column that has statistics
_MAX_LONE_INDICATORS = 256  # of one that has nothing else to learn its levels with
_LONG_TAIL = 0.05  # levels per row; above it, a level needs `_ENOUGH_ROWS` at once to get a stump
_SETTLING_ROWS = 30  # until its stump has seen about this many, a level's errors are its own
_NEWTON_STEPS = 4


class Stump(NamedTuple):
    tree: int
    root: int
    column: int
    rows: Array  # those of a batch that have its level


def find_stumps(model: Model, data: Dataset) -> list[Stump]:
    """Return those whose level is in `data`. No grown split has a gain of 0, as theirs do."""
    trees, stumps = model.trees, []
    is_stump = (np.diff(trees.starts) == 3) & (model.gains[trees.starts[:-1]] == 0)
    for tree in np.flatnonzero(is_stump):
        root = trees.starts[tree]
        kind, column, code = model.features.definitions[trees.nodes[root, FEATURE]]
        if kind == INDICATOR and len(rows := np.flatnonzero(data.table.column(column) == code)):
            stumps.append(Stump(int(tree), root, column, rows))
    return stumps


def for_leaves(model: Model, stumps: list[Stump], data: Dataset) -> Dataset:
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
    model: Model, stumps: list[Stump], data: Dataset, loss: Loss, n_threads: int
) -> tuple[Features, Features]:
    """Return the features to train on `data` with, and those that have taken in all of its rows."""
    if not (features := model.features).encoders:
        return features, features
    averaged, pairs = {False: np.vstack([loss.level_targets(data.y), np.ones(len(data))])}, []
    if any(encoder.of_residuals for encoder in features.encoders):
        derivatives = replace(data, weights=None).derivatives(loss, data.logits(model, n_threads))
        gradients, hessians = derivatives_for_levels(*derivatives[:2], loss)
        averaged[True] = residuals_of(gradients, hessians, float(hessians.mean())).T
    # Under a user's own regression loss, mean targets are in units of the rows of the first fit.
    for encoder in features.encoders:
        is_counted = np.full(len(data), encoder.of_residuals or not loss.has_own_units)
        for stump in stumps:
            is_counted[stump.rows] &= stump.column not in encoder.columns
        rows = np.flatnonzero(is_counted)
        pairs.append(
            _absorb(encoder, data.take(rows), averaged[encoder.of_residuals][:, rows])
            if len(rows)
            else (encoder,) * 2
        )
    first, later = (replace(features, encoders=encoders) for encoders in zip(*pairs, strict=True))
    return first, later


def _absorb(encoder: Encoder, data: Dataset, averaged: Array) -> tuple[Encoder, Encoder]:
    """`averaged` has a row for each statistic, and then one of factors on the weights.

    A residual is taken at the whole model, which already has the level's statistic. So it is
    what to add to that.
    """
    keys, places = levels_of(data.table, encoder.columns)
    used, places = np.unique(places, return_inverse=True)
    keys = keys[used[used < len(keys)]]  # the rows of unseen levels have the place after them
    assert data.weights is not None and data.support_weights is not None
    # A key that has no rows yet must not get its statistics from a single one.
    is_taken = supported(PerSlice.of(places), PerSlice.of(data.support_weights), len(keys) + 1)[:-1]
    found = encoder.keys.searchsorted(keys).clip(max=len(encoder.keys) - 1)
    is_taken |= (encoder.keys[found] == keys) & (encoder.counts[found] > 0)
    encoder, weights = with_keys(encoder, keys[is_taken]), data.weights * averaged[-1]
    own = encoder.keys.searchsorted(keys[is_taken])

    def totals(values: Array | None) -> Array:
        return np.bincount(places, values, len(keys) + 1)[:-1][is_taken]

    added, statistics = totals(weights), encoder.statistics.copy()
    counts = encoder.counts.astype(np.float64)
    counts[own] += added
    for means, target in zip(statistics[COUNT + 1 :], averaged[:-1], strict=True):
        errors = totals(weights * target) - (not encoder.of_residuals) * added * means[own]
        means[own] += errors / (counts[own] + encoder.prior_weight)
    # Trees also tell levels apart by their shares of the rows, so those move only when far off.
    old = statistics[COUNT, :-1]  # they leave out the rows of pooled levels, as the counts do
    shares = counts / (counts.sum() or 1) * min(old.sum(), 1)
    np.copyto(old, shares, where=shares > 2 * old, casting="same_kind")
    later = replace(encoder, statistics=statistics, counts=counts.astype(np.float32))
    first, safe = encoder.statistics.copy(), own[totals(None) >= _ENOUGH_ROWS]
    first[:, safe] = statistics[:, safe]
    return replace(later, statistics=first), later


def add_level_stumps(model: Model, old_schema: Schema, data: Dataset) -> Model:
    """Add a stump of value 0 for each level that `old_schema` lacks, unless statistics will do."""
    features, indicators = model.features, []
    definitions = features.definitions
    for j, (old, column) in enumerate(
        zip(old_schema.columns, features.schema.columns, strict=True)
    ):
        if len(old.levels) == len(column.levels):
            continue
        codes = data.table.column(j).astype(np.int64)
        counts = np.bincount(codes[codes >= 0], minlength=len(column.levels))
        counts[[column.level_codes[level] for level in old.levels]] = 0
        has_statistics = any(encoder.columns == (j,) for encoder in features.encoders)
        is_long_tailed = has_statistics and len(old.levels) > _LONG_TAIL * model.covers[0]
        least = _ENOUGH_ROWS if is_long_tailed else 1
        room = _MAX_INDICATORS if has_statistics else _MAX_LONE_INDICATORS
        room -= (definitions[:, :2] == (INDICATOR, j)).all(axis=1).sum()
        commonest = np.argsort(-counts, kind="stable")[: max(room, 0)]
        indicators += [(INDICATOR, j, code) for code in commonest if counts[code] >= least]
    if not indicators:
        return model
    model, first = insert_features(model, indicators, [np.array([0.5])] * len(indicators))
    values, n_rows = np.zeros((3, len(model.link.base))), model.covers[0]
    rest = values, values + model.accumulators[0], np.array([n_rows, n_rows, 0]), np.zeros(3)
    roots = ((first + i, 0, 1, 1, 2) for i in range(len(indicators)))
    return append_trees(model, [(np.array([root, LEAF, LEAF]), *rest) for root in roots], 1.0)


def train_stumps(
    model: Model, stumps: list[Stump], data: Dataset, loss: Loss, n_threads: int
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
    return model.with_leaves(values, model.accumulators, covers)


def _shift(logits: Array, rows: Array, n_seen: float, data: Dataset, loss: Loss) -> Array:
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
