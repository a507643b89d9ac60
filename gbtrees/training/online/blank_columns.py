"""A column that was all blank in `fit` is taken for numbers, until a stream brings words in it."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from gbtrees.data.inputs.containers import open_container
from gbtrees.data.inputs.matching import match_columns
from gbtrees.data.schema import MARKERS, MISSING, Column, Schema
from gbtrees.data.table import Table
from gbtrees.data.vectors import Typed, Vector
from gbtrees.features.feature_set import FeatureSet
from gbtrees.features.kinds.levels import Indicators
from gbtrees.model.model import Model

_MOST_ROWS = 10_000  # of a batch, in which words are looked for


def columns_with_first_words(model: Model, X: Any, table: Table) -> dict[int, Column]:
    """Return as categories the blank columns that have no number in `X`, and a word twice.

    `table` is `X` as the model reads it. One word may be a stray, with numbers yet to come.
    """
    schema = model.schema
    directions = model.record.constraints.directions
    blank = [
        j
        for j, column in schema.described.items()
        if column.was_all_blank and np.isnan(table.column(j)).all()
    ]
    blank = [j for j in blank if not (directions and directions[j])]
    if not blank:
        return {}
    container = open_container(X, schema.names)
    positions = match_columns(container.labels, container.shape[1], schema, "the model")
    categories = {}
    for j in blank:
        if _repeats_a_word(container.vector_at(positions[j])) and _is_unused(model, j):
            categories[j] = Column(schema.names[j], "category", vocabulary="cased")
    return categories


def with_categories(model: Model, categories: dict[int, Column]) -> Model:
    """Return the model in which some blank columns are categories, with no levels so far."""
    schema = model.schema.with_columns(categories)
    forecast = model.forecast
    if forecast is not None:
        shape = replace(forecast.shape, features=_under(schema, forecast.shape.features))
        forecast = replace(forecast, shape=shape)
    return replace(model, features=_under(schema, model.features), forecast=forecast)


def _repeats_a_word(vector: Vector) -> bool:
    if isinstance(vector, Typed) and vector.values.dtype.kind == "f":  # as while it stays blank
        return False
    cells = (vector.value(row) for row in range(min(len(vector), _MOST_ROWS)))
    counts = Counter(cell.strip() for cell in cells if isinstance(cell, str))
    return any(count > 1 and word not in MARKERS for word, count in counts.items())


def _is_unused(model: Model, j: int) -> bool:
    """Return whether no feature of a column has an edge or a split."""
    ensembles = [model] if model.forecast is None else [model, model.forecast.shape]
    for ensemble in ensembles:
        features = ensemble.features
        is_of_column = np.array([j in columns for columns in features.sources])
        is_used = (features.n_buckets > 2) | (ensemble.feature_gains() > 0)
        if (is_of_column & is_used).any():
            return False
    return True


def _under(schema: Schema, features: FeatureSet) -> FeatureSet:
    """A new category's old feature may be an input of scores, so another takes over its number."""
    for j, feature in features.of_values.items():
        if schema.columns[j].kind == "category":
            features = features.with_substitute(feature, Indicators.of([(j, int(MISSING))]))
    return replace(features, schema=schema)
