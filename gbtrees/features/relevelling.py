"""Adding levels to the category columns of fitted features. Levels are sorted, so codes move."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np

from gbtrees.data.inputs.column_types import learn_column
from gbtrees.data.inputs.containers import open_container
from gbtrees.data.inputs.matching import match_columns
from gbtrees.data.schema import UNSEEN, Schema
from gbtrees.data.table import Table
from gbtrees.data.vectors import as_category
from gbtrees.features.feature_set import Encoder, Features, key_factors
from gbtrees.features.kinds.statistic import MAX_KEYS
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import BY_LEVEL, INDICATOR


def opened(schema: Schema) -> Schema:
    """Return the schema under which a text that may mean several levels is a new one."""
    complete = (j for j, column in enumerate(schema.columns) if column.vocabulary == "complete")
    return schema.with_columns({j: replace(schema.columns[j], vocabulary="open") for j in complete})


def unseen_levels(X: Any, table: Table, keep: Array | None) -> dict[int, tuple[str, ...]]:
    """Return, by column, the new levels in the rows `keep` (a mask) of `X`, read as `table`."""
    schema, found, opened_once = table.schema, {}, cache(partial(open_container, X))
    for j, column in enumerate(schema.columns):
        if column.kind != "category" or column.text:  # its words speak for a new text
            continue
        is_new = (table.column(j) == UNSEEN) & (True if keep is None else keep)
        if is_new.any():
            container = opened_once(schema.names)
            position = match_columns(container.labels, container.shape[1], schema, "the model")[j]
            vector = as_category(container.vector_at(position))
            found[j] = learn_column(column.name, vector, is_new).levels
    return found


def with_levels(schema: Schema, levels: Mapping[int, Sequence[str]]) -> Schema:
    """Return `schema` with more levels in some columns."""
    columns = schema.columns
    return schema.with_columns(
        {
            j: replace(columns[j], levels=tuple(sorted([*columns[j].levels, *new])))
            for j, new in levels.items()
            if new
        }
    )


def features_with_levels(features: Features, levels: Mapping[int, Sequence[str]]) -> Features:
    """Return `features` with more levels, in the columns where the encoders' keys have room."""
    schema = features.schema
    for j, new in levels.items():
        larger = with_levels(schema, {j: new})
        if all(key_factors(larger, e.columns)[-1] < MAX_KEYS for e in features.encoders):
            schema = larger
    return features if schema is features.schema else _recoded(features, schema)


def with_keys(encoder: Encoder, keys: Array) -> Encoder:
    """Return `encoder`, also listing `keys`, which ascend. New ones start as the unseen do."""
    places = encoder.keys.searchsorted(keys)
    is_new = np.append(encoder.keys, -1)[places] != keys
    if not len(places := places[is_new]):
        return encoder
    return replace(
        encoder,
        keys=np.insert(encoder.keys, places, keys[is_new]),
        statistics=np.insert(encoder.statistics, places, encoder.statistics[:, -1:], axis=1),
        counts=np.insert(encoder.counts, places, 0),
    )


def _recoded(features: Features, schema: Schema) -> Features:
    # By column: from an old code + 1 to the new code + 1. Missing values stay at 0.
    moves = [
        np.arange(len(old.levels) + 1)
        if old is new
        else np.fromiter(chain([-1], map(new.level_codes.__getitem__, old.levels)), np.int64) + 1
        for old, new in zip(features.schema.columns, schema.columns, strict=True)
    ]
    definitions = features.definitions.copy()
    tables = list(features.level_tables)
    for definition in definitions:
        kind, j, second = definition
        if kind == INDICATOR:
            definition[2] = moves[j][second + 1] - 1
        elif kind in BY_LEVEL:  # a new level starts as the unseen do
            table = features.level_tables[second]
            tables[second] = np.full(len(schema.columns[j].levels) + 2, table[0])
            tables[second][moves[j] + 1] = table[1:]
    encoders = []
    for encoder in features.encoders:
        old, new = (key_factors(one, encoder.columns) for one in (features.schema, schema))
        if old == new:
            encoders.append(encoder)
            continue
        digits = (
            moves[j][encoder.keys % old[i + 1] // old[i]] for i, j in enumerate(encoder.columns)
        )
        keys = np.sum([codes * factor for codes, factor in zip(digits, new, strict=False)], axis=0)
        every_key = np.arange(new[-1] if len(encoder.columns) == 1 else 0)
        encoders.append(with_keys(replace(encoder, keys=keys), every_key))
    return replace(
        features,
        schema=schema,
        definitions=definitions,
        encoders=tuple(encoders),
        level_tables=tuple(tables),
    )
