"""What is learned from each slice of the user's data, merged into what all of it would give."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np

from gbtrees.data import cells, times
from gbtrees.data.errors import DataError
from gbtrees.data.inputs.column_types import (
    EXACT_IN_FLOAT64,
    has_large_integers,
    learn_column,
    thinned,
)
from gbtrees.data.inputs.reading import Survey, prepared
from gbtrees.data.inputs.targets import read_groups
from gbtrees.data.schema import Column, Schema
from gbtrees.data.slices import PerSlice
from gbtrees.data.vectors import Typed, Vector, from_array
from gbtrees.data.zones import common_zone
from gbtrees.ops.arrays import Array

_SOURCES = ("tags", "other", "text", "numbers")  # a column has the first that any slice has


def merge_schemas(surveys: PerSlice[Survey]) -> Schema:
    """Return the schema that a survey of all the rows would give."""
    schemas = surveys.collect(attrgetter("schema"))
    if len(schemas) == 1:
        return schemas[0]
    large = surveys.collect(_columns_of_large_integers)
    if len({(schema.names, schema.labels) for schema in schemas}) > 1:
        raise ValueError("The partitions of X do not all have the same columns.")
    columns = []
    for j, found in enumerate(zip(*(schema.columns for schema in schemas), strict=True)):
        kinds, levels = {one.kind for one in found}, set().union(*(one.levels for one in found))
        if len(kinds) == 1 and kinds != {"datetime"} and not any(j in own for own in large):
            source = min((one.source for one in found), key=_SOURCES.index)
            orders = {one.order for one in found if one.levels}  # they count only if they agree
            order = orders.pop() if len(orders) == 1 else ()
            columns.append(
                replace(found[0], levels=tuple(sorted(levels)), source=source, order=order)
            )
        else:
            deciding = surveys.collect(_deciding_values, j, bool(levels))
            column = _learn_from(found[0].name, end_to_end(deciding))
            zones = {one.zone for one in found if one.kind == column.kind == "datetime"}
            columns.append(replace(column, zone=common_zone(zones)))
    return replace(schemas[0], columns=tuple(columns))


def _columns_of_large_integers(survey: Survey) -> set[int]:
    numbers = (j for j in survey.vectors if survey.schema.columns[j].kind == "number")
    return {j for j in numbers if _has_large_integers(survey.vectors[j])}


def _has_large_integers(vector: Vector) -> bool:
    if isinstance(vector, Typed):
        return has_large_integers(vector.values)
    return any(not cells.is_missing(x) and abs(x) > EXACT_IN_FLOAT64 for x in vector.used()[1])


def _deciding_values(survey: Survey, j: int, are_levels: bool) -> Array:
    """Return the values of a slice's column that bear on its kind, origin and levels."""
    column, keep = survey.schema.columns[j], survey.keep
    vector = prepared(survey.container.vector(j), declared=False)
    if isinstance(vector, Typed):
        values = vector.present(keep)
        if column.kind == "datetime":
            return np.fmin.reduce(values, keepdims=True) if len(values) else values
        values = np.unique(values)
        return thinned(values) if values.dtype.kind in "iu" and not are_levels else values
    objects = [value for value in vector.used(keep)[1] if not cells.is_missing(value)]
    if column.kind == "datetime":
        objects = [min(objects, key=times.split_value)]
    return np.fromiter(objects, object)


def _learn_from(name: str, deciding: Array) -> Column:
    try:
        return learn_column(name, from_array(deciding), None)
    except DataError as error:  # the places of these values are not those of rows
        raise ValueError(error.worded(None)) from None


def end_to_end(arrays: Sequence[Array]) -> Array:
    """Return the arrays as one, in which no value is converted to another's kind."""
    if len({array.dtype.kind for array in arrays}) == 1:
        return np.concatenate(arrays)
    return np.fromiter((value for array in arrays for value in array), object)


def merge_groups(groups: PerSlice[Any], ranks: PerSlice[Array]) -> PerSlice[Array]:
    """Return for each slice, the rank among all groups of each of its own.

    `ranks` is `groups`, read.
    """
    distinct = groups.collect(_one_of_each, ranks)
    joined = end_to_end(distinct)
    merged: Any = read_groups(joined, len(joined))
    return groups.each(np.split(merged, np.cumsum([len(own) for own in distinct])[:-1]))


def _one_of_each(groups: Any, ranks: Array) -> Array:
    from sklearn.utils import _safe_indexing

    chosen = _safe_indexing(groups, np.unique(ranks, return_index=True)[1])
    return np.asarray(chosen, object if isinstance(chosen, list) else None).reshape(-1)
