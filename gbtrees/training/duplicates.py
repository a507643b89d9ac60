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
from gbtrees.ops.arrays import Array
from gbtrees.training.dataset import Dataset
from gbtrees.training.tuning import Tuning


def group_copies(data: Dataset, tuning: Tuning) -> Dataset:
    """Return the rows with their copies as groups, if those are many and it has no groups yet."""
    if data.has_groups or (originals := find_originals(data, tuning)) is None:
        return data
    if not are_many(data, originals, tuning):
        return data
    return _with_groups(data, _codes(originals))


def find_originals(data: Dataset, tuning: Tuning) -> Array | None:
    """Return the position of the first of each row's copies, or None if no row has any."""
    settings = tuning.splits
    n_rows = len(data)
    if not 1 < n_rows <= tuning.samples.whole_tables:
        return None
    sample = data.sample(tuning.samples.huge, key=0)
    if sample is not data and not len(_shared_cells(sample)[0]):
        return None
    rows, cells = _shared_cells(data)
    if not len(rows):
        return None
    targets = _codes(data.gather_array("y"))
    outcomes = _codes(np.column_stack([cells, targets[rows]]))
    n_in_cell = np.bincount(cells)[cells]
    n_equal = np.bincount(outcomes)[outcomes]
    is_copy = _expected_equals(data, rows, settings.most_chance) < settings.most_chance * (
        n_in_cell - 1
    )

    # A table of a few coarse columns has few distinct rows, and each repeats many times.
    # Those are not duplicates: new rows will equal them just as often.
    n_distinct_rows = n_rows - len(rows) + len(np.unique(cells))
    if n_rows / n_distinct_rows >= max(n_distinct_rows / 4, 4):
        is_copy[:] = False
    if is_copy.any():
        chance_to_differ = 1 - ((np.bincount(targets) / n_rows) ** 2).sum()
        disagreement = (n_equal < n_in_cell)[is_copy].mean()
        is_copy &= disagreement <= settings.most_disagreement * chance_to_differ
    if not data.has_classes:  # an exact quantity can stand out among the others of its cell
        n_elsewhere = np.bincount(targets)[targets[rows]] - n_equal
        expected = n_in_cell * (n_elsewhere / (n_rows - n_in_cell).clip(1))
        stands_out = (n_equal <= np.minimum(n_in_cell / 8, 8)) & (3 * n_in_cell <= 2 * n_rows)
        is_copy |= stands_out & (expected < settings.most_chance * (n_equal - 1))
    is_copy &= n_equal > 1
    if not is_copy.any():
        return None
    firsts = rows[np.unique(outcomes, return_index=True)[1]]
    originals = np.arange(n_rows)
    originals[rows[is_copy]] = firsts[outcomes[is_copy]]
    return originals


def are_many(data: Dataset, originals: Array, tuning: Tuning) -> bool:
    """Return whether enough of the rows, or of one class's, are copies to mislead a hold-out."""
    is_repeat = originals != np.arange(len(data))
    if is_repeat.mean() >= tuning.splits.least_copies:
        return True
    if not data.has_classes:
        return False
    classes = data.gather_array("y")
    shares = np.bincount(classes, is_repeat) / np.bincount(classes).clip(1)
    return bool(shares.max() >= tuning.splits.least_copies_of_a_class)


def group_aggregated_rows(data: Dataset, tuning: Tuning) -> Dataset:
    """Return the rows grouped by their cells, if each cell has one row for each of its classes.

    That is how counts of successes and failures are written as weighted rows. Such rows must stay
    together, or each would be held out against its opposite, and described by it.
    """
    if data.has_groups or (data.parts.is_remote and len(data) > tuning.samples.whole_tables):
        return data
    groups = np.zeros(len(data), np.int64)
    for column in _columns(data):
        codes, values = pd.factorize(column, use_na_sentinel=False)
        groups, cells = pd.factorize(groups * len(values) + codes)
        if len(cells) > tuning.splits.most_distinct_aggregates * len(data):
            return data
    classes = data.gather_array("y")
    if len(pd.unique(groups * (int(classes.max()) + 1) + classes)) < len(data):
        return data
    return _with_groups(data, groups.astype(np.int64))


def _with_groups(data: Dataset, groups: Array) -> Dataset:
    return data.map(lambda part, share: replace(part, groups=share), data.share_out(groups))


def _shared_cells(data: Dataset) -> tuple[Array, Array]:
    """Return the rows that share their cell with another, and a number for each one's cell."""
    rows = np.arange(len(data))
    cells = np.zeros(len(data), np.int64)
    for column in _columns(data):
        codes, values = pd.factorize(column[rows], use_na_sentinel=False)
        if len(values) == len(rows) and _numbers_rows(column):
            continue
        cells = pd.factorize(cells * len(values) + codes)[0]
        is_shared = np.bincount(cells)[cells] > 1
        rows = rows[is_shared]
        cells = cells[is_shared]
        if not len(rows):
            break
    return rows, cells


def _expected_equals(data: Dataset, rows: Array, negligible: float) -> Array:
    """Return how many rows would equal each of `rows` if the columns were independent."""
    if data.stays_sparse:  # zeros are so common that only the other values count
        counts = data.tables.collect(lambda table: np.ravel((table.sparse != 0).sum(axis=0)))
        logs = np.log(np.maximum(sum(counts) / len(data), 1e-300))
        return len(data) * np.exp(data.tables.join(lambda table: (table.sparse != 0) @ logs)[rows])
    expected = np.full(len(rows), float(len(data)))
    for column in _columns(data):
        codes, values = pd.factorize(column, use_na_sentinel=False)
        if len(values) < len(data):
            expected *= np.bincount(codes)[codes[rows]] / len(data)
        if expected.max() < negligible:
            break
    return expected


def _columns(data: Dataset) -> Iterator[Array]:
    width = len(data.schema.columns)
    if data.stays_sparse:  # too wide to go through, so one sum stands for them all
        factors = np.random.default_rng(0).random(width)
        yield data.tables.join(lambda table: table.sparse @ factors)
    else:
        yield from (data.tables.join(Table.column, j) for j in range(width))


def _numbers_rows(column: Array) -> bool:
    """Return whether a column has a whole number, or a level, of its own for every row."""
    return np.array_equal(column, np.floor(column)) and len(pd.unique(column)) == len(column)


def _codes(values: Array) -> Array:
    """Return a number from 0 for each distinct value or row of values, by first appearance."""
    codes = np.zeros(len(values), np.int64)
    for column in values.reshape(len(values), -1).T:
        column_codes, distinct = pd.factorize(column)
        codes = pd.factorize(codes * len(distinct) + column_codes)[0]
    return codes
