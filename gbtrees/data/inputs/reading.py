"""From the user's ``X`` to a ``Table``: ``learn_table`` in fit, ``read_table`` after it.

On a cluster each slice of the rows is surveyed where it is, and the surveys are merged.
"""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data import cells
from gbtrees.data.accepts import check_cell_count
from gbtrees.data.cells import cell_of
from gbtrees.data.disk import packed_texts
from gbtrees.data.disk.packed_texts import PackedTexts
from gbtrees.data.disk.spool import Spool
from gbtrees.data.errors import DataError, DataWarning
from gbtrees.data.inputs import matching, records
from gbtrees.data.inputs.column_types import (
    EXACT_IN_FLOAT64,
    has_large_integers,
    interpreted,
    learn_column,
    telling_times,
    thinned,
)
from gbtrees.data.inputs.containers import Container, open_container
from gbtrees.data.inputs.targets import read_groups, read_weights
from gbtrees.data.libraries import is_pandas, is_sparse
from gbtrees.data.schema import UNSEEN, Column, Columns, Schema
from gbtrees.data.slices import PerSlice
from gbtrees.data.table import ColumnStore, GappedStore, MatrixStore, SparseStore, Store, Table
from gbtrees.data.times import common_zone
from gbtrees.data.vectors import (
    Typed,
    Vector,
    as_category,
    convert,
    convert_numbers,
    convert_words,
    from_array,
    kept,
)
from gbtrees.ops.arrays import Array

_SOURCES = ("tags", "other", "text", "numbers")  # a column has the first that any slice has


class Survey(NamedTuple):
    """What some rows say of their columns, before any other rows or any text have been read."""

    container: Container
    keep: np.ndarray | None  # the mask of the rows that count, which are those with any weight
    schema: Schema
    vectors: dict[int, Vector]  # those that were opened for it

    def table(self, schema: Schema) -> Table:
        """Return these rows under the schema that was settled for all of them."""
        store = _store(self.container, schema, self._vector)
        return Table(schema, store, self.container.shape[0])

    def _vector(self, j: int) -> Vector:
        return self.vectors[j] if j in self.vectors else self.container.vector(j)


def survey(X: Any, categorical_features: Any, text_features: Any, sample_weight: Any) -> Survey:
    """Look at the columns of `X`, apart from rows of weight 0. Any text is still a category."""
    container = open_container(X)
    if not is_sparse(container.matrix):
        check_cell_count(*container.shape)
    weights = read_weights(sample_weight, container.shape[0], is_whole=False)
    keep = None if weights is None or weights.all() else weights > 0
    heading = matching.heading_of(container.labels, container.shape[1])
    declared = matching.categorical_positions(categorical_features, heading)
    if (texts := matching.text_positions(text_features, heading)) and is_sparse(container.matrix):
        raise ValueError("text_features lists a column, but a sparse X holds no text.")
    declared |= texts
    positions = sorted(declared | _doubtful_columns(container))
    described = {}
    vectors = {}
    for j in positions:
        vector = _prepared(container.vector(j), j in declared)
        described[j] = learn_column(heading.names[j], vector, keep)
        if not container.is_on_disk:
            vectors[j] = vector
        elif len(levels := described[j].levels) >= packed_texts.FEWEST_PACKED:
            described[j] = replace(described[j], levels=PackedTexts(levels))
    columns = Columns(heading.names, described)
    schema = Schema(columns, heading.named, labels=() if heading.named else heading.labels)
    return Survey(container, keep, schema, vectors)


def learn_table(
    X: Any,
    categorical_features: Any = "auto",
    sample_weight: Any = None,
    text_features: Any = "auto",
) -> Table:
    """Return `X` under the schema that it calls for."""
    surveyed = survey(X, categorical_features, text_features, sample_weight)
    return surveyed.table(interpreted(surveyed.schema, text_features, surveyed.container.shape[0]))


def learn_schema(X: Any, categorical_features: Any, text_features: Any) -> Schema:
    """Return the schema that `learn_table` would give."""
    surveyed = survey(X, categorical_features, text_features, sample_weight=None)
    return interpreted(surveyed.schema, text_features, surveyed.container.shape[0])


def read_table(
    X: Any, schema: Schema, on_unseen: str = "ignore", *, owner: str = "the model"
) -> Table:
    """Read ``X`` as it was read in fit. ``owner`` names the estimator in errors."""
    if on_unseen not in ("ignore", "warn", "raise"):
        raise ValueError(f'on_unseen must be "ignore", "warn" or "raise"; found {on_unseen!r}.')
    if type(X) is np.ndarray and schema.is_plain and _fits_as_it_is(X, schema):
        return Table(schema, MatrixStore(X), len(X))
    is_series = type(X) is not dict and is_pandas(X, "Series")
    if is_series and schema.named and not set(schema.names).isdisjoint(X.index):
        X = X.to_dict()  # one row of a frame
    if type(X) is dict or (isinstance(X, Mapping) and not is_sparse(X)):
        X = records.as_one_row(X, schema.has_lists)
    if schema.awaits_texts:
        schema = _with_own_texts(X, schema, owner)
    if schema.named and type(X) in (list, tuple) and X and isinstance(X[0], (dict, Mapping)):
        return _read_rows(records.pick_from_dicts(X, schema), schema, on_unseen)
    container = open_container(X, schema.names)
    positions = matching.match_columns(container.labels, container.shape[1], schema, owner)
    if container.rows is not None:
        return _read_rows(records.in_order(container.rows, positions), schema, on_unseen)
    store = _store(
        container.in_order(positions), schema, lambda j: container.vector_at(positions[j])
    )
    table = Table(schema, store, container.shape[0])
    if on_unseen != "ignore":
        _report_unseen(table, on_unseen, lambda i, j: container.vector_at(positions[j]).value(i))
    return table


def _with_own_texts(X: Any, schema: Schema, owner: str) -> Schema:
    """Return the schema in which the columns that await a text model lose no text of `X`."""
    container = open_container(X, schema.names)
    changed = {}
    positions = matching.match_columns(container.labels, container.shape[1], schema, owner)
    for j, column in enumerate(schema.columns):
        if column.awaits_text:
            vector = as_category(container.vector_at(positions[j]))
            levels = learn_column(column.name, vector, keep=None).levels
            if any(column.code_of(level) == UNSEEN for level in levels):
                changed[j] = replace(column, levels=levels)
    return schema.with_columns(changed)


def _fits_as_it_is(X: np.ndarray, schema: Schema) -> bool:
    return X.shape[1:] == (schema.n_columns,) and len(X) > 0 and X.dtype.kind in "fiub"


def _read_rows(rows: Sequence[Sequence[Any]], schema: Schema, on_unseen: str) -> Table:
    table = Table(schema, MatrixStore(records.read_rows(rows, schema)), len(rows))
    if on_unseen != "ignore":
        _report_unseen(table, on_unseen, lambda row, j: rows[row][j])
    return table


def _doubtful_columns(container: Container) -> set[int]:
    """Return the columns that may be more than plain numbers. Sparse ones keep the origin 0."""
    matrix = container.matrix
    if matrix is None or (not is_sparse(matrix) and has_large_integers(matrix)):
        return set(range(container.shape[1]))
    if is_sparse(matrix) or container.labels is None or matrix.dtype.kind != "f":
        return set()
    return set(np.flatnonzero(np.isnan(matrix[:9]).all(axis=0)).tolist())  # they may be all blank


def _prepared(vector: Vector, declared: bool) -> Vector:
    """Factorize once what both inference and conversion will need coded."""
    if declared:
        return as_category(vector)
    if isinstance(vector, Typed) and vector.values.dtype.kind not in "biufMm":
        return vector.coded()
    return vector


def _store(container: Container, schema: Schema, vector: Callable[[int], Vector]) -> Store:
    if schema.absent_is_blank and is_sparse(container.matrix) and container.labels is None:
        if not schema.is_plain:
            raise ValueError("This model came from XGBoost with categories, so X cannot be sparse.")
        return GappedStore(container.matrix)
    if is_sparse(container.matrix):
        described = () if schema.is_plain else schema.described.items()
        converted = {j: convert(vector(j), c) for j, c in described if not c.is_plain}
        for j, places in schema.number_places.items():
            converted |= zip(places, convert_numbers(vector(j), schema.columns[j]), strict=True)
        return SparseStore(container.matrix, converted)
    if container.matrix is not None and schema.is_plain:
        return MatrixStore(container.matrix)
    spool = Spool() if container.is_on_disk else None
    floats = []
    numbers = []
    words = []
    for j, column in enumerate(schema.columns):
        values = vector(j)
        floats.append(kept(convert(values, column), spool))
        if column.n_numbers:
            numbers += [kept(feature, spool) for feature in convert_numbers(values, column)]
        if column.text:
            words += [kept(feature, spool) for feature in convert_words(values, column)]
    if spool is not None:
        sys.modules["pyarrow"].default_memory_pool().release_unused()
    return ColumnStore(floats + numbers + words, spool)


def _report_unseen(table: Table, on_unseen: str, value_at: Callable[[int, int], Any]) -> None:
    for j, column in table.schema.described.items():
        if column.role != "category" or not (unseen := table.column(j) == UNSEEN).any():
            continue
        row = int(unseen.argmax())
        problem = (DataError if on_unseen == "raise" else DataWarning)(
            f"Column {column.name!r} holds categories unseen in fit in {unseen.sum()} row(s), such "
            "as ",
            cell_of(value_at(row, j), row),
            ". A level that fit saw in only one row counts as unseen.",
            remedy='Set on_unseen="ignore" to accept them.',
            column=column.name,
        )
        if not isinstance(problem, DataWarning):
            raise problem
        warnings.warn(problem, stacklevel=4)


def merge_schemas(surveys: PerSlice[Survey]) -> Schema:
    """Return the schema that a survey of all the rows would give."""
    schemas = surveys.collect(attrgetter("schema"))
    if len(schemas) == 1:
        return schemas[0]
    large = set().union(*surveys.collect(_columns_of_large_integers))
    if len({(schema.names, schema.labels) for schema in schemas}) > 1:
        raise ValueError("The partitions of X do not all have the same columns.")
    columns = []
    for j, first in enumerate(schemas[0].columns):
        parts = [schema.columns[j] for schema in schemas]
        levels = tuple(sorted(set().union(*(part.levels for part in parts))))
        is_one_kind = all(part.kind == first.kind for part in parts)
        if is_one_kind and first.kind != "datetime" and j not in large:
            column = _merge_alike(parts, levels)
        else:
            deciding = surveys.collect(_deciding_values, j, bool(levels))
            column = _learn_from(first.name, end_to_end(deciding))
            zones = {part.zone for part in parts if part.kind == column.kind == "datetime"}
            column = replace(column, zone=column.zone or common_zone(zones))
        columns.append(replace(column, has_blanks=any(part.has_blanks for part in parts)))
    return replace(schemas[0], columns=tuple(columns))


def _merge_alike(parts: Sequence[Column], levels: tuple[str, ...]) -> Column:
    """Return one column for those of several slices, which are of one kind."""
    filled = [part for part in parts if part.levels or part.vector_length]
    orders = {part.order for part in filled}  # they count only if they agree, as lengths do
    lengths = {part.vector_length for part in filled}
    if len(lengths) > 1 and not all(part.levels for part in filled):
        raise ValueError(f"Column {parts[0].name!r} holds vectors of different lengths.")
    return replace(
        parts[0],
        levels=levels,
        source=min((part.source for part in parts), key=_SOURCES.index),
        order=orders.pop() if len(orders) == 1 else (),
        vector_length=lengths.pop() if len(lengths) == 1 else 0,
        tolerance=min(part.tolerance for part in parts),
    )


def _columns_of_large_integers(survey: Survey) -> set[int]:
    numbers = (j for j in survey.vectors if survey.schema.columns[j].kind == "number")
    return {j for j in numbers if _has_large_integers(survey.vectors[j])}


def _has_large_integers(vector: Vector) -> bool:
    if isinstance(vector, Typed):
        return has_large_integers(vector.values)
    return any(not cells.is_missing(x) and abs(x) > EXACT_IN_FLOAT64 for x in vector.used()[1])


def _deciding_values(survey: Survey, j: int, are_levels: bool) -> Array:
    """Return the values of a slice's column that bear on its kind, origin and levels."""
    column = survey.schema.columns[j]
    keep = survey.keep
    vector = _prepared(survey.container.vector(j), declared=False)
    if isinstance(vector, Typed):
        values = vector.present(keep)
        if column.kind == "datetime":
            return (
                np.array([np.fmin.reduce(values), np.fmax.reduce(values)])
                if len(values)
                else values
            )
        values = np.unique(values)
        return thinned(values) if values.dtype.kind in "iu" and not are_levels else values
    objects = [value for value in vector.used(keep)[1] if not cells.is_missing(value)]
    if column.kind == "datetime":
        objects = telling_times(objects)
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
    """Return the rank among all groups of those of each slice. `ranks` are those within it."""
    distinct = groups.collect(_one_of_each, ranks)
    joined = end_to_end(distinct)
    merged: Any = read_groups(joined, len(joined))
    return groups.each(np.split(merged, np.cumsum(list(map(len, distinct)))[:-1]))


def _one_of_each(groups: Any, ranks: Array) -> Array:
    from sklearn.utils import _safe_indexing

    chosen = _safe_indexing(groups, np.unique(ranks, return_index=True)[1])
    return np.asarray(chosen, object if isinstance(chosen, list) else None).reshape(-1)
