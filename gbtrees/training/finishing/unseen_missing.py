"""Preparing a model for blanks in the columns that had none in training.

Nothing was learned about such a blank, so its row should get what is expected given its other
columns. None of this changes the prediction of a row without one.

- If another column nearly determines the value, the blank is computed from that *donor*.
- In arithmetic, it counts as the column's mean, so the other operand still has its say.
- A combination of categories with a blank gets the statistics of its other levels.
- The splits on the column send it left about as often as they sent training rows there. Each tree
  goes one way, but their sum is near the mean over the column's values.

A ratio is also blank for 0 over 0. If no training row showed that, it goes the way of 1 over 0.
"""

from dataclasses import replace

import numpy as np

from gbtrees.data.schema import MISSING, UNSEEN, Schema
from gbtrees.data.table import Table
from gbtrees.features.block import ColumnBlock
from gbtrees.features.imputation import Imputation
from gbtrees.features.kinds.arithmetic import Arithmetic
from gbtrees.features.kinds.statistic import Statistics
from gbtrees.features.levels import key_factors
from gbtrees.model.editing import Edited
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.threads import chunks_of
from gbtrees.ops.trees.ensemble import FEATURE, LEFT, LOW
from gbtrees.training.blending import HeldOut
from gbtrees.training.dataset import Dataset, Part
from gbtrees.training.finishing.step import Finished, Fit

_CHUNK_VALUES = 1 << 18
# The multiples of these are evenly spread over 0 to 1, and nearly independent of one another.
_STRIDES = np.sqrt([n for n in range(2, 110) if all(n % k**2 for k in range(2, 11))]) % 1


def expect_blanks(model: Model, held_out: HeldOut | None, fit: Fit) -> Finished:
    """Prepare the model for blanks. Donors and fills are learned only with `derived_features`."""
    if fit.rows.has_fixed_features:
        return model, held_out
    data = fit.data.rows
    gaps = find_gaps(data)
    is_complete = ~gaps[0]
    model = choose_sides_for_blanks(model, data, gaps)
    fewest_rows = fit.plan.tuning.finishing.fewest_marginal_rows
    features = model.features.with_blocks(
        lambda block: _add_marginals(block, model.schema, is_complete, fewest_rows), Statistics
    )
    if fit.plan.parameters.derived_features and not data.stays_sparse:
        sample = data.sample(fit.plan.tuning.samples.tiny, key=0).gather()
        features = features.with_blocks(lambda b: _add_fills(b, sample, is_complete), Arithmetic)
        features = replace(features, imputation=_choose_donors(model, sample, is_complete, fit))
    return replace(model, features=features), held_out


def find_gaps(data: Dataset) -> Array:
    """Return whether each column has a blank, and whether it has a level that was not kept."""
    return np.any(data.tables.collect(_find_gaps), axis=0)


def choose_sides_for_blanks(model: Edited, data: Dataset, gaps: Array) -> Edited:
    """Give new sides to the blanks of the features that had none in training."""
    has_blanks, has_unseen = gaps
    # Each has a last item for the leaves, whose feature is -1.
    is_spread, goes_right = np.zeros((2, len(model.features) + 1), bool)
    for block, ids in model.features.of_kind(ColumnBlock):
        is_alone = block.can_be_blank_alone()
        had_blanks = is_alone.copy()
        if is_alone.any():
            blanks_by_part = data.tables.collect(
                _find_blank_features, block, np.flatnonzero(is_alone)
            )
            had_blanks[is_alone] = np.any(blanks_by_part, axis=0)
        if block.is_blank_with_column:
            columns = [model.features.sources[feature][0] for feature in ids]
            had_blanks |= has_blanks[columns] | (block.is_of_levels & has_unseen[columns])
            is_spread[ids] = ~had_blanks
        else:
            goes_right[ids] = is_alone & ~had_blanks  # with the largest values
    nodes = model.trees.nodes.copy()
    starts = model.trees.starts
    splits = np.flatnonzero(is_spread[nodes[:, FEATURE]])
    trees = starts.searchsorted(splits, "right") - 1
    left_share = model.covers[starts[trees] + nodes[splits, LEFT]] / model.covers[splits].clip(1)
    draws = (0.5 + trees * _STRIDES[(splits - starts[trees]) % len(_STRIDES)]) % 1
    nodes[splits, LOW] = draws >= left_share  # 0 lets the bucket of blanks go left
    nodes[goes_right[nodes[:, FEATURE]], LOW] = 1
    return replace(model, trees=model.trees._replace(nodes=nodes))


def _find_gaps(table: Table) -> Array:
    columns = table.schema.columns
    gaps = np.zeros((2, len(columns)), bool)
    if table.sparse is not None:
        entries = table.sparse.tocoo()
        gaps[0, entries.col[np.isnan(entries.data)]] = True
        return gaps
    categories = [j for j, column in enumerate(columns) if column.kind == "category"]
    for rows in chunks_of(table.n_rows, max(_CHUNK_VALUES // len(columns), 1)):
        block = table.block(rows)[: len(columns)]
        gaps[0] |= np.isnan(block.min(axis=1))
        gaps[0, categories] |= (block[categories] == MISSING).any(axis=1)
        gaps[1, categories] |= (block[categories] == UNSEEN).any(axis=1)
    return gaps


def _find_blank_features(table: Table, block: ColumnBlock, features: Array) -> list[bool]:
    chunks = chunks_of(table.n_rows, _CHUNK_VALUES)
    return [
        any(np.isnan(block.values_of(table, feature, rows)).any() for rows in chunks)
        for feature in features.tolist()
    ]


def _add_marginals(
    block: Statistics, schema: Schema, is_complete: Array, fewest_rows: int
) -> Statistics:
    """Give the keys that have one column blank the mean statistics of the keys that they cover."""
    factors = key_factors(schema, block.columns)
    is_seen = block.counts > 0
    keys = block.keys[is_seen]
    counts = block.counts[is_seen]
    sums = block.statistics[:, :-1][:, is_seen] * counts.astype(np.float64)
    for i in np.flatnonzero(is_complete[list(block.columns)]):
        digits = keys % factors[i + 1] // factors[i]
        blank_keys, places = np.unique(keys - digits * factors[i], return_inverse=True)
        totals = np.bincount(places, counts, len(blank_keys))
        marginals = np.array([np.bincount(places, line, len(blank_keys)) for line in sums])
        is_kept = totals >= fewest_rows
        block = block.with_keys(blank_keys[is_kept])
        statistics = block.statistics.copy()
        places = block.keys.searchsorted(blank_keys[is_kept])
        statistics[:, places] = marginals[:, is_kept] / totals[is_kept]
        block = replace(block, statistics=statistics)
    return block


def _add_fills(block: Arithmetic, sample: Part, is_complete: Array) -> Arithmetic:
    """Choose what a blank counts as in arithmetic, and as a divisor.

    Trees can learn ``a / b`` from ``b / a``. So a column of one sign gets its mean or its harmonic
    mean in every place, by whether the target follows it or its inverse more closely.
    """
    y = sample.y.reshape(len(sample), -1)[:, 0]
    is_known = ~np.isnan(y)
    y = np.where(is_known, y, y[is_known].sum() / max(is_known.sum(), 1))
    means, divisors = np.full((2, len(is_complete)), np.nan)
    for j in np.intersect1d([block.columns, block.others], np.flatnonzero(is_complete)):
        with np.errstate(all="ignore"):
            direct = _winsorize(sample.table.column(j))
            inverse = _winsorize(1 / sample.table.column(j))
            means[j] = direct.mean()
            divisors[j] = 1 / inverse.mean()
            if not direct.min() * direct.max() <= 0:
                closeness = [abs(((x - x.mean()) * y).sum()) / x.std() for x in (direct, inverse)]
                means[j] = divisors[j] = divisors[j] if closeness[1] > closeness[0] else means[j]
    return block.with_fills(means, divisors)


def _choose_donors(model: Model, sample: Part, is_complete: Array, fit: Fit) -> Imputation:
    settings = fit.plan.tuning.finishing
    gains = model.feature_gains()
    features = model.features.of_values
    ranked = sorted(features, key=lambda j: (-gains[features[j]], features[j]))
    columns = [
        j
        for j in ranked[: settings.most_donor_columns]
        if is_complete[j] and model.schema.columns[j].kind != "datetime"
    ]
    if len(columns) < 2 or len(fit.rows) < settings.fewest_donor_rows:
        return Imputation()
    pairs = []
    lines = []
    with np.errstate(all="ignore"):
        values = _winsorize(np.array([sample.table.column(j) for j in columns]))
        means = values.mean(axis=1)
        values -= means[:, None]
        norms = np.sqrt((values**2).sum(axis=1))
        # In whole steps, so that the sums are exact whatever order BLAS adds them in.
        steps = np.rint(np.nan_to_num(values / norms[:, None], posinf=0, neginf=0) * 2**16)
        correlations = (steps @ steps.T) / 2**32 * (1 - np.eye(len(columns)))
        for taker, donor in enumerate(abs(correlations).argmax(axis=1)):
            pair = (columns[taker], columns[donor])
            is_close = abs(correlations[taker, donor]) >= settings.least_donor_correlation
            if is_close and fit.rows.constraints.may_combine(pair):
                slope = correlations[taker, donor] * norms[taker] / norms[donor]
                pairs.append(pair)
                lines.append((slope, means[taker] - slope * means[donor]))
    takers, donors = np.array(pairs, np.int64).reshape(-1, 2).T.copy()
    return Imputation(takers, donors, np.array(lines).reshape(-1, 2))


def _winsorize(values: Array) -> Array:
    """Return the values with the outer hundredths of each row moved in."""
    ordered = np.sort(values)
    n_outer = values.shape[-1] // 100
    return values.clip(ordered[..., [n_outer]], ordered[..., [-1 - n_outer]])
