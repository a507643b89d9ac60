"""From the rows as they were read to those that a model trains on."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gbtrees.data.profile import PROFILE_ROWS, counting_schema
from gbtrees.data.schema import Schema
from gbtrees.data.slices import extremes_over, mean_over
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import derive_key
from gbtrees.tasks.losses.base import Loss
from gbtrees.training.dataset import Dataset, Part, PreparedData, TrainingData
from gbtrees.training.duplicates import group_copies
from gbtrees.training.plan import Preparation
from gbtrees.training.preparation.outliers import warn_of_outliers
from gbtrees.training.preparation.pooling import pooled_schema
from gbtrees.training.preparation.text_scores import add_fold_scores, learn_texts
from gbtrees.training.tuning import Tuning

_MOST_SORTED_COLUMNS = 1_000


def prepare_rows(
    data: TrainingData, preparation: Preparation, stored: Schema | None
) -> PreparedData:
    """Return the rows under the model's schema, which is learned unless it is `stored`."""
    tuning = preparation.tuning
    given = data.rows
    if preparation.learns_levels:
        given = _learn_levels(given, data.target.loss, preparation, stored)
    counted = None
    if given.schema.texts and not data.rows.schema.texts:  # afterwards only their scores are left
        sample = data.rows.sample(PROFILE_ROWS, key=0).gather()
        counted = sample.table.recoded(counting_schema(given.schema))
    rows, mean_weight = normalize_weights(given, tuning)
    if preparation.warns_of_outliers:
        warn_of_outliers(rows, tuning.outliers)
    validation = data.validation
    if validation is not None:
        validation = normalize_weights(validation.recoded(given.schema), tuning)[0]
        if preparation.sorts_rows:  # which brings the training rows to this process
            validation = Dataset.of(validation.gather())
    data = replace(
        data, rows=_sort(rows) if preparation.sorts_rows else rows, validation=validation
    )
    return PreparedData(
        **vars(data), mean_weight=mean_weight, given=given, unsorted=rows, counted=counted
    )


def count_rows(data: Dataset, tuning: Tuning) -> int:
    """Return how many rows `normalize_weights` leaves."""
    if data.weights is None:
        return len(data)
    n_copies = sum(data.weights.collect(_count_copies, tuning.tiny_rows))
    return int(
        n_copies if n_copies < tuning.tiny_rows else sum(data.weights.collect(np.count_nonzero))
    )


def normalize_weights(data: Dataset, tuning: Tuning) -> tuple[Dataset, float]:
    """Drop the rows of weight 0 and scale the rest to a mean of 1. Also return the mean before.

    Equal weights become None. A tiny table with whole weights has its rows repeated instead.
    """
    if data.weights is None:
        return data, 1.0
    if sum(data.weights.collect(_count_copies, tuning.tiny_rows)) < tuning.tiny_rows:
        return data.map(_repeat_rows), 1.0
    least, most = extremes_over(data.weights)
    if least == 0:
        return normalize_weights(data.take(data.weights.map(np.flatnonzero)), tuning)
    if least == most:
        return data.map(lambda part: replace(part, weights=None)), float(most)
    mean_weight = mean_over(data.weights)
    return data.map(_scale_weights, mean_weight), mean_weight


def _learn_levels(
    data: Dataset, loss: Loss, preparation: Preparation, stored: Schema | None
) -> Dataset:
    """Return rows with only the levels that a model may store, and its text models' floats."""
    if stored is not None and not stored.texts:
        return data.recoded(stored)
    if stored is None and not any(column.levels for column in data.schema.columns):
        return data
    tuning = preparation.tuning
    key = derive_key(preparation.seed, "texts")
    has_texts = any(column.awaits_text for column in data.schema.columns)
    grouped = group_copies(data, tuning) if has_texts else data
    learned = learn_texts(grouped, loss, key, tuning, stored)
    schema = stored or pooled_schema(data, {j: x.text for j, x in learned.items()}, tuning)
    if not schema.texts:
        return data.recoded(schema)
    # The groups stay, since the floats of a text would not tell later which rows were copies.
    return add_fold_scores(grouped, schema, learned, key)


def _sort(data: Dataset) -> Dataset:
    """Return a tiny table in this process, sorted so that its order cannot change the model."""
    part = data.gather()
    cells = part.cells()
    width = len(part.table.block(slice(0, 1)))
    keys = np.delete(cells, slice(_MOST_SORTED_COLUMNS, width), axis=0)
    return Dataset.of(part.take(np.lexsort(keys)))


def _count_copies(weights: Array, limit: int) -> float:
    """Return the sum of whole weights, or infinity if they are not whole or reach the `limit`."""
    is_small = weights.max() < limit and weights.sum() < limit
    return weights.sum() if is_small and not (weights % 1).any() else math.inf


def _repeat_rows(part: Any) -> Part:
    copies = np.repeat(np.arange(len(part)), part.weights.astype(np.int64))
    return replace(part.take(copies), weights=None, is_repeat=np.diff(copies, prepend=-1) == 0)


def _scale_weights(part: Any, mean_weight: float) -> Part:
    return replace(part, weights=np.maximum(part.weights / mean_weight, 1e-30).astype(np.float32))
