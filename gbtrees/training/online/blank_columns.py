"""A column that was all blank in `fit` is taken for numbers, until a stream brings words in it."""

from dataclasses import replace
from typing import Any

import numpy as np

from gbtrees.data.inputs.column_types import learn_column
from gbtrees.data.inputs.containers import open_container
from gbtrees.data.inputs.matching import match_columns
from gbtrees.data.schema import MARKERS, MISSING, Column, Schema
from gbtrees.data.table import Table
from gbtrees.data.vectors import Coded
from gbtrees.features.feature_set import FeatureSet
from gbtrees.features.kinds.levels import Indicators
from gbtrees.model.model import Model


def columns_with_first_words(model: Model, X: Any, table: Table) -> dict[int, Column]:
    """Return as categories the columns that have never had a number, and have words in `X`.

    `table` is `X` as the model reads it.
    """
    schema = model.schema
    blank = [
        j
        for j, column in schema.described.items()
        if column.tolerance == "anything" and np.isnan(table.column(j)).all()
    ]
    blank = [j for j in blank if _is_unused(model, j)]
    if not blank:
        return {}
    container = open_container(X, schema.names)
    positions = match_columns(container.labels, container.shape[1], schema, "the model")
    categories = {}
    for j in blank:
        vector = container.vector_at(positions[j])
        if not (isinstance(vector, Coded) or vector.values.dtype.kind in "SU"):
            continue
        levels = learn_column(schema.names[j], vector.coded(), keep=None).levels
        if any(level.strip() not in MARKERS for level in levels):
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
