"""Choosing the columns that get a text model, and scoring the training rows without a leak."""

from collections.abc import Mapping
from dataclasses import replace
from operator import getitem
from typing import Any

import numpy as np
import pandas as pd

from gbtrees.data.schema import Schema
from gbtrees.data.slices import totals_over
from gbtrees.data.table import Table
from gbtrees.data.text import Text
from gbtrees.features.kinds.levels import level_places
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import row_hashes
from gbtrees.tasks.losses.base import Loss
from gbtrees.training.dataset import Dataset, Part
from gbtrees.training.preparation.text_models import (
    LearnedText,
    TextRows,
    learn_text,
    tells_of_target,
)
from gbtrees.training.splits import group_hashes
from gbtrees.training.tuning import TextSettings, Tuning


def awaiting_texts(schema: Schema) -> Schema:
    """Return the schema under which a fitted model's columns of text are read as in its `fit`."""
    columns = schema.columns
    return schema.with_columns(
        {j: replace(columns[j], text=None, awaits_text="surely") for j in schema.texts}
    )


def learn_texts(
    data: Dataset, loss: Loss, key: int, tuning: Tuning, stored: Schema | None
) -> dict[int, LearnedText]:
    """Return the text models, by column.

    With a `stored` schema, return only those that are its own again. The model has then seen these
    rows, which need their folds' scores.
    """
    settings = tuning.text
    awaiting = [j for j, column in enumerate(data.schema.columns) if column.awaits_text]
    if not (columns := awaiting if stored is None else list(stored.texts)):
        return {}
    chosen = data.sample_rows(tuning.samples.huge, key)
    hashes = group_hashes(data, key)
    n_groups = len(np.unique(hashes.join(getitem, chosen)))
    sample = data.take(chosen)
    y, weights, offsets = map(sample.gather_array, ("y", "weights", "offsets"))
    weights = np.ones(len(y)) if weights is None else weights / weights.max()
    counted = np.flatnonzero(weights)
    weights = weights[counted]
    offsets = None if offsets is None else offsets[counted]
    targets = _standardise(y[counted], weights, offsets, loss, settings)
    support = None
    if sample.support_weights is not None:
        support = sample.support_weights.join(np.asarray)[counted]
    learned = {}
    for j in columns:
        column = data.schema.columns[j]
        codes, texts = pd.factorize(sample.tables.join(_texts_of, j))
        n_blanks = int((codes < 0).sum())
        are_names = len(texts) < settings.most_distinct_names * (n_groups - n_blanks)
        is_kept_whole = _find_usual_levels(data, j, settings) if are_names else None
        folds = data.tables.map(_folds_of, j, hashes, is_kept_whole, settings.n_folds)
        rows = TextRows(
            texts=texts.tolist(),
            codes=codes[counted],
            targets=targets,
            weights=weights / weights.mean(),
            support=support,
            folds=folds.join(getitem, chosen)[counted],
            settings=settings,
            are_names=are_names,
        )
        rows = rows.take(np.flatnonzero(rows.codes >= 0))
        is_sure = stored is not None or column.awaits_text == "surely"
        if not (rows.texts and (is_sure or tells_of_target(rows))):
            continue
        are_tags = column.source == "tags" if stored is None else stored.texts[j].style == "tags"
        model = learn_text(rows, are_tags)
        if model and (stored is None or _are_alike(model.text, stored.texts[j], rows)):
            learned[j] = model._replace(is_kept_whole=is_kept_whole)
    return learned


def add_fold_scores(
    data: Dataset, schema: Schema, learned: Mapping[int, LearnedText], key: int
) -> Dataset:
    """Return the rows under `schema`, each scored by the regression that did not see its fold."""
    return Dataset(data.parts.map(_score_part, group_hashes(data, key), schema, learned), schema)


def _find_usual_levels(data: Dataset, j: int, settings: TextSettings) -> Array:
    """Return whether each level is one of the many, and not clearly commoner than they are.

    New names are like the many. Without one of the few, a regression would be unlike the others.
    """
    n_places = len(data.schema.columns[j].levels) + 2
    counts = totals_over(data.tables.map(level_places, j), None, n_places)[2:]
    return counts <= max(settings.commonest_name * counts.mean(), settings.fewest_flag_rows)


def _folds_of(
    table: Table, j: int, hashes: Array, is_kept_whole: Array | None, n_folds: int
) -> Array:
    """Return each row's fold: by its level if that `is_kept_whole`, and else by its `hashes`."""
    if is_kept_whole is not None:
        codes = table.column(j).astype(np.intp).clip(0)
        hashes = np.where(is_kept_whole[codes], row_hashes(0, len(is_kept_whole))[codes], hashes)
    return hashes % n_folds


def _texts_of(table: Table, j: int) -> Array:
    levels = table.schema.columns[j].levels
    used, places = np.unique(table.column(j).astype(np.intp), return_inverse=True)
    return np.array([levels[code] if code >= 0 else None for code in used.tolist()], object)[places]


def _standardise(
    y: Array, weights: Array, offsets: Array | None, loss: Loss, settings: TextSettings
) -> Array:
    """Return ``[row, statistic]``: what a level of a category would average, at unit variance."""
    if offsets is not None and loss.is_of_errors:
        y = y - (offsets if y.ndim > 1 else offsets[:, 0])
        offsets = None
    link = loss.fit_link(y, weights, offsets)
    loss = loss.linked(link)
    targets = loss.level_targets(loss.targets(y, link)).T.astype(np.float64)
    targets -= np.average(targets, axis=0, weights=weights)
    targets /= np.sqrt(np.average(targets**2, axis=0, weights=weights)).clip(1e-30)
    if y.dtype.kind == "i":
        return targets
    targets = targets.clip(-settings.farthest_target, settings.farthest_target)
    return targets - np.average(targets, axis=0, weights=weights)


def _are_alike(new: Text, old: Text, rows: TextRows) -> bool:
    new_scores = new.values(rows.some_texts)[: len(new.weights)]
    old_scores = old.values(rows.some_texts)[: len(new.weights)]
    norms = np.sqrt((new_scores**2).sum() * (old_scores**2).sum())
    return bool((new_scores * old_scores).sum() >= rows.settings.least_likeness * norms)


def _score_part(
    part: Part, hashes: Array, schema: Schema, learned: Mapping[int, LearnedText]
) -> Part:
    changed: dict[int, Any] = {}
    for j, (text, fold_weights, is_kept_whole) in learned.items():
        folds = _folds_of(part.table, j, hashes, is_kept_whole, len(fold_weights))
        codes = part.table.column(j).astype(np.intp)
        levels = part.table.schema.columns[j].levels
        scores = np.full((len(text.weights), len(part)), np.nan)
        for fold, weights in enumerate(fold_weights):
            rows = np.flatnonzero((folds == fold) & (codes >= 0))
            used, places = np.unique(codes[rows], return_inverse=True)
            values = replace(text, weights=weights).values([levels[i] for i in used.tolist()])
            scores[:, rows] = values[: len(weights), places]
        changed |= zip(schema.text_places[j], scores, strict=False)
    table = part.table.recoded(schema)
    return replace(part, table=table.with_columns(changed) if changed else table)
