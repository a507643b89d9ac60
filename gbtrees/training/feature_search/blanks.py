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

from gbtrees.data.table import Table
from gbtrees.features.catalog import having
from gbtrees.features.constraints import Constraints
from gbtrees.features.feature_set import (
    DIVISOR,
    DONOR,
    INTERCEPT,
    MEAN,
    N_FILL_FIELDS,
    SLOPE,
    Definition,
    Encoder,
    Features,
    key_factors,
)
from gbtrees.features.relevelling import with_keys
from gbtrees.model.model import Model
from gbtrees.ops import features as kinds
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.threads import chunks_of
from gbtrees.ops.trees.ensemble import FEATURE, LEFT, LOW
from gbtrees.training.featurizer import values_of
from gbtrees.training.sliced_dataset import SlicedDataset

_SAMPLE_ROWS, _FEWEST_DONOR_ROWS = 2_000, 30
_MOST_COLUMNS = 100  # among which donors are looked for
_LEAST_CORRELATION = 0.7
_FEWEST_MARGINAL_ROWS = 20  # with fewer, a key's statistics are not worth its room
# The multiples of these are evenly spread over 0 to 1, and nearly independent of one another.
_STRIDES = np.sqrt([n for n in range(2, 110) if all(n % k**2 for k in range(2, 11))]) % 1


def expect_blanks(
    model: Model, data: SlicedDataset, constraints: Constraints, derives: bool
) -> Model:
    """Return `model`, which was trained on `data`. It gets donors only if it `derives` features."""
    features = model.features
    has_blanks, has_unseen = np.any(data.tables.collect(_find_gaps), axis=0)
    encoders = tuple(_with_marginals(one, features, ~has_blanks) for one in features.encoders)
    fills = _fills(model, data, ~has_blanks, constraints) if derives else features.fills
    nodes = _sides_for_blanks(model, data, ~has_blanks, ~has_unseen)
    features = replace(features, encoders=encoders, fills=fills)
    return replace(model, features=features, trees=model.trees._replace(nodes=nodes))


def spread_blanks(model: Model, data: SlicedDataset) -> Model:
    """Return `model` with only its splits changed."""
    has_blanks, has_unseen = np.any(data.tables.collect(_find_gaps), axis=0)
    nodes = _sides_for_blanks(model, data, ~has_blanks, ~has_unseen)
    return replace(model, trees=model.trees._replace(nodes=nodes))


def _find_gaps(table: Table) -> Array:
    """Return whether each column has a blank, and whether it has a pooled level."""
    columns = table.schema.columns
    gaps = np.zeros((2, len(columns)), bool)
    if table.sparse is not None:
        entries = table.sparse.tocoo()
        gaps[0, entries.col[np.isnan(entries.data)]] = True
        return gaps
    categories = [j for j, column in enumerate(columns) if column.kind == "category"]
    for rows in chunks_of(table.n_rows, max((1 << 18) // len(columns), 1)):
        block = table.block(rows)[: len(columns)]
        gaps[0] |= np.isnan(block.min(axis=1))
        gaps[:, categories] |= [(block[categories] == code).any(axis=1) for code in (-1, -2)]
    return gaps


def _find_blank_features(table: Table, definitions: list[Definition]) -> Array:
    """Return whether each feature is blank in some row."""
    chunks = chunks_of(table.n_rows, 1 << 18)
    found = [
        any(np.isnan(values_of(table, one, rows)).any() for rows in chunks) for one in definitions
    ]
    return np.array(found, bool)


def _sides_for_blanks(
    model: Model, data: SlicedDataset, is_complete: Array, is_known: Array
) -> Array:
    """Return the nodes, with new sides for the blanks of features that had none in training.

    A feature can be blank where its column is not: an indicator for an unseen level, a ratio for
    0 over 0, and the first number in a text that has no number.
    """
    definitions = model.features.definitions
    kind, column, _ = definitions.T
    is_checked, had_blanks = np.isin(kind, (kinds.TEXT, kinds.RATIO)), np.zeros(len(kind), bool)
    if checked := list(map(tuple, definitions[is_checked].tolist())):
        had_blanks[is_checked] = np.any(data.tables.collect(_find_blank_features, checked), axis=0)
    is_direct = having(model.features, lambda one: one.is_blank_with_column)
    is_direct &= ~np.isin(kind, (kinds.INDICATOR, kinds.RANK)) | is_known[column * is_direct]
    is_spread = np.append(is_direct & is_complete[column * is_direct] & ~had_blanks, False)
    nodes, starts = model.trees.nodes.copy(), model.trees.starts
    splits = np.flatnonzero(is_spread[nodes[:, FEATURE]])
    trees = starts.searchsorted(splits, "right") - 1
    share = model.covers[starts[trees] + nodes[splits, LEFT]] / model.covers[splits].clip(1)
    draws = (0.5 + trees * _STRIDES[(splits - starts[trees]) % len(_STRIDES)]) % 1
    nodes[splits, LOW] = draws >= share  # 0 lets the bucket of blanks go left
    ratios = np.flatnonzero((kind == kinds.RATIO) & ~had_blanks)
    nodes[np.isin(nodes[:, FEATURE], ratios), LOW] = 1  # blanks go right, with the largest values
    return nodes


def _with_marginals(encoder: Encoder, features: Features, is_complete: Array) -> Encoder:
    """Give the keys that have one column blank the mean statistics of the keys that they cover."""
    factors, seen = key_factors(features.schema, encoder.columns), encoder.counts > 0
    keys, counts, statistics = encoder.keys[seen], encoder.counts[seen], encoder.statistics[:, :-1]
    statistics = statistics[:, seen] * counts.astype(np.float64)
    for i in np.flatnonzero(is_complete[list(encoder.columns)]):
        digits = keys % factors[i + 1] // factors[i]
        blank_keys, places = np.unique(keys - digits * factors[i], return_inverse=True)
        totals = np.bincount(places, counts, len(blank_keys))
        means = np.array([np.bincount(places, slot, len(blank_keys)) for slot in statistics])
        is_kept = totals >= _FEWEST_MARGINAL_ROWS
        encoder = with_keys(encoder, blank_keys[is_kept])
        places = encoder.keys.searchsorted(blank_keys[is_kept])
        encoder.statistics[:, places] = means[:, is_kept] / totals[is_kept]
    return encoder


def _fills(
    model: Model, data: SlicedDataset, is_complete: Array, constraints: Constraints
) -> Array:
    """Return `Features.fills`."""
    features, gains = model.features, model.feature_gains()
    kind, first, second = features.definitions.T
    columns = features.schema.columns
    is_arithmetic, is_value = np.isin(kind, kinds.ARITHMETIC), kind == kinds.VALUE
    ranked = first[is_value][np.argsort(-gains[is_value], kind="stable")][:_MOST_COLUMNS].tolist()
    numbers = [j for j in ranked if is_complete[j] and columns[j].kind != "datetime"]
    operands = [j for j in {*first[is_arithmetic], *second[is_arithmetic]} if is_complete[j]]
    if not operands and (len(numbers) < 2 or len(data) < _FEWEST_DONOR_ROWS):
        return features.fills[:0]
    sample = data.sample(_SAMPLE_ROWS, key=0).gather()
    table, y = sample.table, sample.y.reshape(len(sample), -1)[:, 0]
    y = np.where(np.isnan(y), y[~np.isnan(y)].sum() / max((~np.isnan(y)).sum(), 1), y)
    fills = np.full((len(columns), N_FILL_FIELDS), np.nan)
    fills[:, DONOR] = np.arange(len(columns))
    with np.errstate(all="ignore"):
        for j in operands:
            fills[j, [MEAN, DIVISOR]] = _typical_operands(table.column(j), y)
        if len(numbers) > 1 and len(data) >= _FEWEST_DONOR_ROWS:
            _choose_donors(fills, table, numbers, constraints)
    return fills


def _typical_operands(values: Array, y: Array) -> tuple[float, float]:
    """Return what a blank counts as in arithmetic, and as a divisor.

    Trees can learn ``a / b`` from ``b / a``. So a column of one sign gets its mean or its harmonic
    mean in every place, by whether the target follows it or its inverse more closely.
    """
    direct, inverse = _tamed(values), _tamed(1 / values)
    if direct.min() * direct.max() <= 0:
        return direct.mean(), 1 / inverse.mean()
    closeness = [abs(((x - x.mean()) * y).sum()) / x.std() for x in (direct, inverse)]
    typical = 1 / inverse.mean() if closeness[1] > closeness[0] else direct.mean()
    return typical, typical


def _choose_donors(
    fills: Array, table: Table, numbers: list[int], constraints: Constraints
) -> None:
    values = _tamed(np.array([table.column(j) for j in numbers]))
    means = values.mean(axis=1)
    values -= means[:, None]
    sizes = np.sqrt((values**2).sum(axis=1))
    # In whole steps, so that the sums are exact whatever order BLAS adds them in.
    steps = np.rint(np.nan_to_num(values / sizes[:, None], posinf=0, neginf=0) * 2**16)
    correlations = (steps @ steps.T) / 2**32 * (1 - np.eye(len(numbers)))
    for a, b in enumerate(abs(correlations).argmax(axis=1)):
        j, donor = numbers[a], numbers[b]
        if abs(correlations[a, b]) >= _LEAST_CORRELATION and constraints.may_combine([j, donor]):
            slope = correlations[a, b] * sizes[a] / sizes[b]
            fills[j, [DONOR, SLOPE, INTERCEPT]] = donor, slope, means[a] - slope * means[b]


def _tamed(values: Array) -> Array:
    """Return the values with the outer hundredths of each row moved in."""
    ordered, n_outer = np.sort(values), values.shape[-1] // 100
    return values.clip(ordered[..., [n_outer]], ordered[..., [-1 - n_outer]])
