"""Choosing the levels that a model keeps, so that it carries none of its rows.

A level without support (see `gbtrees.data.support`) is *pooled*: it is not stored, and its rows
train the model as rows of an unseen level. A category whose values hardly ever repeat is a column
of ids, and is left out whole.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress

import numpy as np
import pandas as pd
from scipy import stats

from gbtrees.data.schema import LONGEST_SCALE, MISSING, UNSEEN, Column, Schema
from gbtrees.data.slices import totals_over
from gbtrees.data.support import supported
from gbtrees.data.table import Table
from gbtrees.data.text import Text
from gbtrees.ops.arrays import Array
from gbtrees.training.dataset import Dataset
from gbtrees.training.sliced_dataset import SlicedDataset

_FEWEST_IDS = 20  # among fewer rows, any category may fail to repeat
_MOST_REPEATED_IDS = 0.1  # of the rows
_COMMON_LEVEL_ROWS = 8  # a column with such a level is not one of ids
_FEWEST_ROWS_PER_CODE = 10  # on average, for numbers with fractions to pass as codes
_MOST_TEXT_LEVELS, _LONGEST_TEXT_LEVEL = 5_000, 120
_TESTED_ROWS, _TESTED_RANGES = 20_000, 8
_BLANKS_P_VALUE, _QUANTITY_P_VALUE = 5e-4, 1e-9
_LEAST_QUANTITY_STRENGTH = 0.09  # about the square of a correlation of 0.3


def pooled_schema(data: SlicedDataset, texts: Mapping[int, Text]) -> Schema:
    """Return the schema of `data` without its unsupported levels, and with its ids marked.

    The copies among the rows must be marked. `texts` are the text models of some columns.
    """
    columns = enumerate(data.schema.columns)
    pooled = {j: _pooled_column(data, j, texts.get(j)) for j, c in columns if c.kind == "category"}
    schema = data.schema.with_columns(pooled)
    has_lost_all = all(c.kind == "category" and not (c.levels or c.text) for c in schema.columns)
    are_ids = all(column.is_id for column in schema.columns)
    if are_ids or (has_lost_all and len(data) > 1 and _are_full(data)):
        raise ValueError(
            f"X has nothing but ids: hardly a value of {list(schema.names)!r:.200} occurs in two "
            "rows. A model stores nothing about a single row, whatever its weight. Give it the "
            "rows before they were aggregated, or columns that describe them."
        )
    return schema


def _are_full(data: SlicedDataset) -> bool:
    """Return whether no cell is blank, in a table of categories."""
    return not any(data.tables.collect(lambda table: (table.block(slice(None)) == MISSING).any()))


def _pooled_column(data: SlicedDataset, j: int, text: Text | None) -> Column:
    column = replace(data.schema.columns[j], text=text, source="other", awaits_text="")
    if not column.levels:
        return column
    n_places = len(column.levels) + 2
    places = data.tables.map(_places, j)
    counted = data.parts.map(_counted_places, places)
    counts = totals_over(counted, None, n_places)[2:]
    if (
        data.schema.columns[j].source == "numbers"
        and not (text or column.order)
        and _holds_measurements(data, j, counts)
    ):
        raise ValueError(
            f"Column {column.name!r} is declared a category, but holds measurements: it has "
            f"{len(counts):,} different numbers in {int(counts.sum()):,} rows. Take it out of "
            "categorical_features, or give it a numeric dtype. If they are codes, make them text."
        )
    if _holds_ids(counts):
        return replace(
            column, levels=(), order=(), is_id=text is None and not _blanks_matter(data, j)
        )
    if 0 < len(column.order) <= LONGEST_SCALE:
        return replace(column, vocabulary="complete")
    is_kept = supported(places, data.support_weights, n_places)[2:]
    if text is not None:  # which speaks for the others, and keeps the model's size bounded
        is_kept &= np.fromiter(map(len, column.levels), int) <= _LONGEST_TEXT_LEVEL
        is_kept[np.argsort(-counts * is_kept, kind="stable")[_MOST_TEXT_LEVELS:]] = False
        return replace(column, levels=tuple(compress(column.levels, is_kept)))
    levels = tuple(compress(column.levels, is_kept))
    order = tuple(filter(set(levels).__contains__, column.order))
    return replace(
        column, levels=levels, order=order, vocabulary="complete" if is_kept.all() else "open"
    )


def _places(table: Table, j: int) -> Array:
    """Return each row's code counted from `UNSEEN`, so that the levels start at 2."""
    return (table.column(j) - UNSEEN).astype(np.int32)


def _counted_places(part: Dataset, places: Array) -> Array:
    return places if (weights := part.support_weights) is None else places[weights > 0]


def _holds_ids(counts: Array) -> bool:
    n_rows, n_repeated = counts.sum(), counts[counts > 1].sum()
    hardly_repeats = n_repeated <= _MOST_REPEATED_IDS * n_rows and counts.max() < _COMMON_LEVEL_ROWS
    return bool(n_rows >= _FEWEST_IDS and hardly_repeats)


def _holds_measurements(data: SlicedDataset, j: int, counts: Array) -> bool:
    """Return whether numbers repeat too little to be codes, and are not ids either."""
    if len(counts) <= _FEWEST_IDS or counts.sum() >= _FEWEST_ROWS_PER_CODE * len(counts):
        return False
    numbers = np.array(data.schema.columns[j].levels, np.float64)
    if not np.array_equal(numbers, np.floor(numbers)):
        return True
    are_consecutive = np.ptp(numbers) < 2 * len(numbers)
    if are_consecutive or 2 * (counts == 1).sum() < counts.sum():
        return False
    # Scattered whole numbers may be ids too, but the size of an id says little about the target.
    codes, y = _sample(data, j)
    values = numbers[codes[codes >= 0].astype(np.intp)]
    p_value, strength = _association(_ranges(values), y[codes >= 0])
    return p_value < _QUANTITY_P_VALUE and strength >= _LEAST_QUANTITY_STRENGTH


def _blanks_matter(data: SlicedDataset, j: int) -> bool:
    """Return whether having an id at all, such as a cabin's number, tells of the target."""
    codes, y = _sample(data, j)
    return _association(codes == MISSING, y)[0] < _BLANKS_P_VALUE


def _sample(data: SlicedDataset, j: int) -> tuple[Array, Array]:
    """Return column `j` and the target in a bounded sample of the rows that have any weight."""
    if data.weights is not None:
        data = data.take(data.weights.map(np.flatnonzero))
    sample = data.sample(_TESTED_ROWS, key=0)
    return sample.tables.join(Table.column, j), sample.y.join(np.asarray)


def _ranges(values: Array) -> Array:
    """Return the number of each value's range, among a few that are about equally full."""
    return (stats.rankdata(values) * _TESTED_RANGES // (len(values) + 1)).astype(np.int64)


def _association(kinds: Array, y: Array) -> tuple[float, float]:
    """Test whether the target depends on the kind of row, by Pearson's chi-squared.

    Returns the p-value and the statistic over the number of rows, for the likeliest target.
    """
    if not len(y):
        return 1.0, 0.0
    targets = [y] if y.dtype.kind == "i" else map(_ranges, y.reshape(len(y), -1).T)
    tests = (stats.chi2_contingency(pd.crosstab(kinds, target)) for target in targets)
    return min((float(test.pvalue), float(test.statistic) / len(y)) for test in tests)
