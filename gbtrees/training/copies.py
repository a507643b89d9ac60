"""Finding rows that are copies of one another, as a join or oversampling makes them.

Copies must stay on one side of every hold-out, or the model is rewarded for memorising them. Rows
that are equal by chance, because the columns are few and coarse, must stay separate: new rows will
coincide with them just as often. So equal rows are copies only where chance seldom explains it.

Rows with equal values in every column form a *cell*. A column that numbers the rows is ignored.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from gbtrees.data.table import Table
from gbtrees.features.edges import SAMPLE_ROWS
from gbtrees.ops.arrays import Array
from gbtrees.training.dataset import Dataset
from gbtrees.training.sliced_dataset import SlicedDataset

_MOST_DISTINCT_TWINS = 0.9  # of the rows


_MOST_ROWS = 2_000_000  # a few numbers for each row are held in one process
_MOST_CHANCE = 0.05  # the expected number of a row's equals, for each that it has
# Columns that go together make rows coincide more often than their values' frequencies suggest.
# That shows in equal rows with different targets, beyond this share of what chance would give.
_MOST_DISAGREEMENT = 0.1
_LEAST_SHARE, _LEAST_SHARE_OF_A_CLASS = 0.01, 0.1  # of the rows, for copies to shape hold-outs


def find_originals(data: SlicedDataset) -> Array | None:
    """Return the position of the first of each row's copies, or None if no row has any."""
    if not 1 < len(data) <= _MOST_ROWS:
        return None
    if len(data) > SAMPLE_ROWS and not len(_shared_cells(data.sample(SAMPLE_ROWS, key=0))[0]):
        return None
    rows, cells = _shared_cells(data)
    if not len(rows):
        return None
    targets = _codes(data.y.join(np.asarray))
    kinds = _codes(np.column_stack([cells, targets[rows]]))
    in_cell, n_equal = np.bincount(cells)[cells], np.bincount(kinds)[kinds]
    frequencies = np.bincount(targets) / len(data)
    n_cells = len(data) - len(rows) + len(np.unique(cells))
    is_copy = _expected_equals(data, rows) < _MOST_CHANCE * (in_cell - 1)
    is_copy &= len(data) / n_cells < max(n_cells / 4, 4)  # else a few kinds of row are all there is
    if is_copy.any():
        is_mixed = (n_equal < in_cell)[is_copy]
        is_copy &= is_mixed.mean() <= _MOST_DISAGREEMENT * (1 - (frequencies**2).sum())
    if not data.has_classes:  # an exact quantity can stand out among the others of its cell
        elsewhere = (np.bincount(targets)[targets[rows]] - n_equal) / (len(data) - in_cell).clip(1)
        stands_out = (n_equal <= np.minimum(in_cell / 8, 8)) & (3 * in_cell <= 2 * len(data))
        is_copy |= stands_out & (in_cell * elsewhere < _MOST_CHANCE * (n_equal - 1))
    is_copy &= n_equal > 1
    if not is_copy.any():
        return None
    originals, firsts = np.arange(len(data)), rows[np.unique(kinds, return_index=True)[1]]
    originals[rows[is_copy]] = firsts[kinds[is_copy]]
    return originals


def are_many(data: SlicedDataset, originals: Array) -> bool:
    """Return whether enough of the rows, or of one class's, are copies to mislead a hold-out."""
    is_repeat = originals != np.arange(len(data))
    if is_repeat.mean() >= _LEAST_SHARE or not data.has_classes:
        return bool(is_repeat.mean() >= _LEAST_SHARE)
    classes = data.y.join(np.asarray)
    shares = np.bincount(classes, is_repeat) / np.bincount(classes).clip(1)
    return bool(shares.max() >= _LEAST_SHARE_OF_A_CLASS)


def with_copies_marked(
    data: SlicedDataset, originals: Array, makes_groups: bool = False
) -> SlicedDataset:
    """Return rows that know which of them repeat an earlier one, and may group the copies."""
    is_repeat, groups = originals != np.arange(len(data)), _codes(originals)
    own = data.spans.map(lambda span: slice(span.start, span.stop))
    marks = own.map(lambda rows: (is_repeat[rows], groups[rows] if makes_groups else None))
    return data.map(_marked, marks)


def with_twins_grouped(data: SlicedDataset) -> SlicedDataset:
    """Return the rows grouped by their cells, if each cell has one row for each of its classes.

    That is how counts of successes and failures are written as weighted rows. Such *twins* must
    stay together, or each would be held out against its opposite, and described by it.
    """
    if data.parts.is_remote and len(data) > _MOST_ROWS:
        return data
    groups = np.zeros(len(data), np.int64)
    for column in _columns(data):
        own, distinct = pd.factorize(column, use_na_sentinel=False)
        groups, found = pd.factorize(groups * len(distinct) + own)
        if len(found) > _MOST_DISTINCT_TWINS * len(data):
            return data
    codes = data.y.join(np.asarray)
    if len(pd.unique(groups * (int(codes.max()) + 1) + codes)) < len(data):
        return data
    own_groups = data.spans.map(lambda span: groups[span.start : span.stop].astype(np.int64))
    return data.map(lambda part, own: replace(part, groups=own), own_groups)


def _marked(part: Dataset, marks: tuple[Array, Array | None]) -> Dataset:
    is_repeat, groups = marks
    is_repeat = is_repeat if part.is_repeat is None else is_repeat | part.is_repeat
    return replace(part, is_repeat=is_repeat, groups=part.groups if groups is None else groups)


def _shared_cells(data: SlicedDataset) -> tuple[Array, Array]:
    """Return the rows that share their cell with another, and a number for each one's cell."""
    rows, cells = np.arange(len(data)), np.zeros(len(data), np.int64)
    for column in _columns(data):
        codes, values = pd.factorize(column[rows], use_na_sentinel=False)
        if len(values) == len(rows) and _numbers_rows(column):
            continue
        cells = pd.factorize(cells * len(values) + codes)[0]
        is_shared = np.bincount(cells)[cells] > 1
        rows, cells = rows[is_shared], cells[is_shared]
        if not len(rows):
            break
    return rows, cells


def _expected_equals(data: SlicedDataset, rows: Array) -> Array:
    """Return how many rows would equal each of `rows` if the columns were independent."""
    if data.stays_sparse:  # zeros are so common that only the other values count
        shares = sum(data.tables.collect(_count_entries)) / len(data)
        logs = data.tables.join(_weighted_entries, np.log(np.maximum(shares, 1e-300)))
        return len(data) * np.exp(logs[rows])
    expected = np.full(len(rows), float(len(data)))
    for column in _columns(data):
        codes, values = pd.factorize(column, use_na_sentinel=False)
        if len(values) < len(data):
            expected *= np.bincount(codes)[codes[rows]] / len(data)
        if expected.max() < _MOST_CHANCE:
            break
    return expected


def _columns(data: SlicedDataset) -> Iterator[Array]:
    width = len(data.schema.columns)
    if data.stays_sparse:  # too wide to go through, so one sum stands for them all
        yield data.tables.join(_mixture, np.random.default_rng(0).random(width))
    else:
        yield from (data.tables.join(Table.column, j) for j in range(width))


def _mixture(table: Table, factors: Array) -> Array:
    return table.sparse @ factors


def _count_entries(table: Table) -> Array:
    return np.asarray((table.sparse != 0).sum(axis=0)).ravel()


def _weighted_entries(table: Table, weights: Array) -> Array:
    return (table.sparse != 0) @ weights


def _numbers_rows(column: Array) -> bool:
    """Return whether a column has a whole number, or a level, of its own for every row."""
    return np.array_equal(column, np.floor(column)) and len(pd.unique(column)) == len(column)


def _codes(values: Array) -> Array:
    """Return a number from 0 for each distinct value or row of values, by first appearance."""
    codes = np.zeros(len(values), np.int64)
    for column in values.reshape(len(values), -1).T:
        own, distinct = pd.factorize(column)
        codes = pd.factorize(codes * len(distinct) + own)[0]
    return codes
