"""What is learned from each slice of the user's data, merged into what all of it would give."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing

from gbtrees.data import cells, times
from gbtrees.data.containers import open_container
from gbtrees.data.inference import EXACT_IN_FLOAT64, has_large_integers, learn_column, thinned
from gbtrees.data.reading import learn_columns, prepared
from gbtrees.data.schema import Column, Schema
from gbtrees.data.slices import Slices
from gbtrees.data.targets import read_groups
from gbtrees.data.vectors import Typed, Vector, from_array
from gbtrees.data.zones import common_zone
from gbtrees.ops.buckets import Array

ROW_IN_ERROR = re.compile(r" in row (\d+)")
_SOURCES = ("tags", "other", "text", "numbers")  # a column has the first that any slice has


def survey(
    X: Any, categorical_features: Any, text_features: Any, keep: Array | None
) -> tuple[Schema, set[int]]:
    """One slice's schema, and its columns whose integers may need an origin."""
    schema, vectors = learn_columns(open_container(X), categorical_features, text_features, keep)
    numbers = (j for j in vectors if schema.columns[j].kind == "number")
    return schema, {j for j in numbers if _has_large_integers(vectors[j])}


def merge_schemas(
    surveys: Sequence[tuple[Schema, set[int]]], X: Slices[Any], keep: Slices[Array | None]
) -> Schema:
    """`keep` masks the rows that shape the schema."""
    schemas, large = zip(*surveys, strict=True)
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
            witnesses = X.collect(_witnesses, j, keep, X.each(found), bool(levels))
            column = _learn_from(found[0].name, end_to_end(witnesses))
            zones = {one.zone for one in found if one.kind == column.kind == "datetime"}
            columns.append(replace(column, zone=common_zone(zones)))
    return replace(schemas[0], columns=tuple(columns))


def _has_large_integers(vector: Vector) -> bool:
    if isinstance(vector, Typed):
        return has_large_integers(vector.values)
    return any(not cells.is_missing(x) and abs(x) > EXACT_IN_FLOAT64 for x in vector.used()[1])


def _witnesses(X: Any, j: int, keep: Array | None, column: Column, are_levels: bool) -> Array:
    """The values of a slice's column that bear on its kind, origin and levels."""
    vector = prepared(open_container(X).vector(j), declared=False)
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


def _learn_from(name: str, witnesses: Array) -> Column:
    try:
        return learn_column(name, from_array(witnesses), None)
    except ValueError as error:  # the places of witnesses are not those of rows
        raise ValueError(ROW_IN_ERROR.sub("", str(error))) from None


def end_to_end(arrays: Sequence[Array]) -> Array:
    """The arrays as one, in which no value is converted to another's kind."""
    if len({array.dtype.kind for array in arrays}) == 1:
        return np.concatenate(arrays)
    return np.fromiter((value for array in arrays for value in array), object)


def merge_groups(groups: Slices[Any], ranks: Slices[Array]) -> Slices[Array]:
    """For each slice, the rank among all groups of each of its own. `ranks` is `groups`, read."""
    distinct = groups.collect(_one_of_each, ranks)
    joined = end_to_end(distinct)
    merged: Any = read_groups(joined, len(joined))
    return groups.each(np.split(merged, np.cumsum([len(own) for own in distinct])[:-1]))


def _one_of_each(groups: Any, ranks: Array) -> Array:
    chosen = _safe_indexing(groups, np.unique(ranks, return_index=True)[1])
    return np.asarray(chosen, object if isinstance(chosen, list) else None).reshape(-1)
