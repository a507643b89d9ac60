"""Choosing the levels that a model keeps, so that it carries none of its rows.

A level without support (see `supported`) is *pooled*: it is not stored, and its rows
train the model as rows of an unseen level. A category whose values hardly ever repeat is a column
of ids, and is left out whole.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress

import numpy as np
import pandas as pd

from gbtrees.data.libraries import stats
from gbtrees.data.schema import LONGEST_SCALE, MISSING, Column, Schema
from gbtrees.data.slices import supported, totals_over
from gbtrees.data.table import Table
from gbtrees.data.text import Text
from gbtrees.features.kinds.levels import level_places
from gbtrees.ops.arrays import Array
from gbtrees.training.dataset import Dataset, Part
from gbtrees.training.tuning import Tuning

_TESTED_RANGES = 8


def pooled_schema(data: Dataset, texts: Mapping[int, Text], tuning: Tuning) -> Schema:
    """Return the schema of `data` without its unsupported levels, and with its ids marked.

    `texts` are the text models of some columns.
    """
    categories = [j for j, column in enumerate(data.schema.columns) if column.kind == "category"]
    pooled = {j: _pooled_column(data, j, texts.get(j), tuning) for j in categories}
    schema = data.schema.with_columns(pooled)
    has_lost_all = all(c.role in ("category", "id") and not c.levels for c in schema.columns)
    are_ids = all(column.is_id for column in schema.columns)
    if are_ids or (has_lost_all and len(data) > 1 and _are_full(data)):
        raise ValueError(
            f"X has nothing but ids: hardly a value of {list(schema.names)!r:.200} occurs in two "
            "rows. A model stores nothing about a single row, whatever its weight. Give it the "
            "rows before they were aggregated, or columns that describe them."
        )
    return schema


def _are_full(data: Dataset) -> bool:
    """Return whether no cell is blank, in a table of categories."""
    return not any(data.tables.collect(lambda table: (table.block(slice(None)) == MISSING).any()))


def _pooled_column(data: Dataset, j: int, text: Text | None, tuning: Tuning) -> Column:
    column = replace(data.schema.columns[j], text=text, source="other", awaits_text="")
    if not column.levels:
        return column
    n_places = len(column.levels) + 2
    places = data.tables.map(level_places, j)
    counted = data.parts.map(_counted_places, places)
    counts = totals_over(counted, None, n_places)[2:]
    if _holds_ids(counts, tuning):
        is_id = not (text or column.n_numbers or _blanks_matter(data, j, tuning))
        return replace(column, levels=(), order=(), is_id=is_id)
    if 0 < len(column.order) <= LONGEST_SCALE:
        return replace(column, levels=tuple(column.levels))
    is_kept = supported(places, data.support_weights, n_places)[2:]
    if text is not None:  # which speaks for the others, and keeps the model's size bounded
        is_kept &= np.fromiter(map(len, column.levels), int) <= tuning.levels.longest_text_level
        is_kept[np.argsort(-counts * is_kept, kind="stable")[tuning.levels.most_text_levels :]] = (
            False
        )
        return replace(column, levels=tuple(compress(column.levels, is_kept)))
    levels = tuple(compress(column.levels, is_kept))
    order = tuple(filter(set(levels).__contains__, column.order))
    return replace(column, levels=levels, order=order)


def _counted_places(part: Part, places: Array) -> Array:
    return places if (weights := part.support_weights) is None else places[weights > 0]


def _holds_ids(counts: Array, tuning: Tuning) -> bool:
    settings = tuning.levels
    hardly_repeats = counts[counts > 1].sum() <= settings.most_repeated_ids * counts.sum()
    has_common_level = counts.max() >= settings.common_level_rows
    return bool(counts.sum() >= settings.fewest_ids and hardly_repeats and not has_common_level)


def _blanks_matter(data: Dataset, j: int, tuning: Tuning) -> bool:
    """Return whether having an id at all, such as a cabin's number, tells of the target."""
    codes, y = _sample(data, j, tuning)
    return _p_value(codes == MISSING, y) < tuning.levels.blanks_p_value


def _sample(data: Dataset, j: int, tuning: Tuning) -> tuple[Array, Array]:
    """Return column `j` and the target in a bounded sample of the rows that have any weight."""
    if data.weights is not None:
        data = data.take(data.weights.map(np.flatnonzero))
    sample = data.sample(tuning.samples.medium, key=0)
    return sample.tables.join(Table.column, j), sample.y.join(np.asarray)


def _ranges(values: Array) -> Array:
    """Return the number of each value's range, among a few that are about equally full."""
    return (stats.rankdata(values) * _TESTED_RANGES // (len(values) + 1)).astype(np.int64)


def _p_value(kinds: Array, y: Array) -> float:
    """Test whether any target depends on the kind of row, by Pearson's chi-squared."""
    if len(np.unique(kinds)) < 2:
        return 1.0
    targets = [y] if y.dtype.kind == "i" else map(_ranges, y.reshape(len(y), -1).T)
    return min(float(stats.chi2_contingency(pd.crosstab(kinds, x)).pvalue) for x in targets)
