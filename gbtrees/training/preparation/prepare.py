"""From the rows as they were read to those that a model trains on: with the levels that it may
store, and with the floats of its text models.
"""

from collections.abc import Mapping
from dataclasses import replace
from operator import getitem
from typing import Any

import numpy as np
import pandas as pd

from gbtrees.data.schema import Schema
from gbtrees.data.table import Table
from gbtrees.data.text import Text
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import derive_key
from gbtrees.tasks.losses.base import Loss
from gbtrees.training.dataset import Dataset
from gbtrees.training.folds import Splitter
from gbtrees.training.preparation.pooling import pooled_schema
from gbtrees.training.preparation.text_models import (
    N_FOLDS,
    LearnedText,
    TextRows,
    learn_text,
    tells_of_target,
)
from gbtrees.training.sliced_dataset import SlicedDataset

_TEXT_ROWS = 200_000  # that text models are learned from
_FARTHEST_TARGET = 6  # standard deviations
_LEAST_LIKENESS = 0.98  # of the scores of two text models that were learned from the same rows


def awaiting_texts(schema: Schema) -> Schema:
    """Return the schema under which a fitted model's columns of text are read as in its `fit`."""
    columns = schema.columns
    return schema.with_columns(
        {j: replace(columns[j], text=None, awaits_text="surely") for j in schema.texts}
    )


def prepare(
    data: SlicedDataset,
    validation: SlicedDataset | None,
    loss: Loss,
    seed: int,
    stored: Schema | None,
) -> tuple[SlicedDataset, SlicedDataset | None]:
    """Return the rows under the model's schema, which is learned unless it is `stored`."""
    columns = data.schema.columns
    may_pool = stored is None and any(column.levels for column in columns)
    if not (may_pool or (stored and stored.texts)):
        return _recoded(data, stored), validation and _recoded(validation, stored)
    marked = Splitter(data).with_copies_found().data
    key = derive_key(seed, "texts")
    awaiting = [j for j, column in enumerate(columns) if column.awaits_text]
    learned = _learn_texts(
        marked, awaiting if stored is None else [*stored.texts], loss, key, stored
    )
    schema = stored or pooled_schema(marked, {j: one.text for j, one in learned.items()})
    # The floats of a text do not tell later which rows were copies.
    data = marked if schema.texts else data
    folds = Splitter(data).folds(N_FOLDS, key) if learned else None
    parts = data.parts.map(_with_fold_scores, folds, schema, learned)
    return SlicedDataset(parts, schema), validation and validation.recoded(schema)


def _recoded(data: SlicedDataset, schema: Schema | None) -> SlicedDataset:
    return data if schema is None else data.recoded(schema)


def _learn_texts(
    data: SlicedDataset, columns: list[int], loss: Loss, key: int, stored: Schema | None
) -> dict[int, LearnedText]:
    """Return the text models of those of the `columns` that should have one."""
    if not columns:
        return {}
    chosen = data.sample_rows(_TEXT_ROWS, key)
    folds = Splitter(data).folds(N_FOLDS, key).join(getitem, chosen)
    sample = data.take(chosen)
    y, weights, offsets = sample.gather_arrays()
    weights = np.ones(len(y)) if weights is None else weights / weights.max()
    support = None if sample.support_weights is None else sample.support_weights.join(np.asarray)
    counted = np.flatnonzero(weights)
    targets = _standardised(
        y[counted], weights[counted], None if offsets is None else offsets[counted], loss
    )
    weights = weights[counted] / weights[counted].mean()
    learned = {}
    for j in columns:
        column = data.schema.columns[j]
        levels, codes = _texts_of(sample, j)
        rows = TextRows(
            levels,
            codes[counted],
            targets,
            weights,
            None if support is None else support[counted],
            folds[counted],
        )
        rows = rows.take(np.flatnonzero(rows.codes >= 0))
        is_sure = stored is not None or column.awaits_text == "surely"
        if not (rows.texts and (is_sure or tells_of_target(rows))):
            continue
        are_tags = column.source == "tags" if stored is None else stored.texts[j].style == "tags"
        if (one := learn_text(rows, are_tags)) and (
            stored is None or _are_alike(one.text, stored.texts[j], rows)
        ):
            learned[j] = one
    return learned


def _texts_of(data: SlicedDataset, j: int) -> tuple[list[str], Array]:
    """Return a column's distinct texts, and each row's place among them, or -1."""

    def own_texts(table: Table) -> Array:
        levels = np.array([*table.schema.columns[j].levels, None, None], object)
        return levels[table.column(j).astype(np.intp)]

    codes, texts = pd.factorize(data.tables.join(own_texts))
    return texts.tolist(), codes


def _standardised(y: Array, weights: Array, offsets: Array | None, loss: Loss) -> Array:
    """Return ``[row, statistic]``: what a level of a category would average, at unit variance."""
    if offsets is not None and loss.is_of_errors:
        y, offsets = y - (offsets if y.ndim > 1 else offsets[:, 0]), None
    link = loss.fit_link(y, weights, offsets)
    loss = loss.linked(link)
    targets = loss.level_targets(loss.targets(y, link)).T.astype(np.float64)
    targets -= np.average(targets, axis=0, weights=weights)
    sizes = np.sqrt(np.average(targets**2, axis=0, weights=weights)).clip(1e-30)
    if y.dtype.kind == "i":
        return targets / sizes
    targets = (targets / sizes).clip(-_FARTHEST_TARGET, _FARTHEST_TARGET)
    return targets - np.average(targets, axis=0, weights=weights)


def _are_alike(new: Text, old: Text, rows: TextRows) -> bool:
    """Return whether a fitted model has seen these rows, which then need their folds' scores."""
    some = rows.texts[:: len(rows.texts) // 2_000 + 1]
    a, b = (text.values(some)[: len(new.weights)].ravel() for text in (new, old))
    return bool((a * b).sum() >= _LEAST_LIKENESS * np.sqrt((a * a).sum() * (b * b).sum()))


def _with_fold_scores(
    part: Dataset, folds: Array | None, schema: Schema, learned: Mapping[int, LearnedText]
) -> Dataset:
    table, changed = part.table.recoded(schema), dict[int, Any]()
    for j, (text, fold_weights) in learned.items():
        codes, levels = part.table.column(j).astype(np.intp), part.table.schema.columns[j].levels
        scores = np.full((len(text.weights), len(part)), np.nan)
        for fold, weights in enumerate(fold_weights):
            rows = np.flatnonzero((folds == fold) & (codes >= 0))
            used, places = np.unique(codes[rows], return_inverse=True)
            own = replace(text, weights=weights).values([levels[i] for i in used.tolist()])
            scores[:, rows] = own[: len(weights), places]
        changed |= dict(zip(schema.text_places[j], scores, strict=False))
    return replace(part, table=table.with_columns(changed) if changed else table)
