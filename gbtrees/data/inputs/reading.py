"""From the user's ``X`` to a ``Table``: ``learn_table`` in fit, ``read_table`` after it."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.cells import cell_of
from gbtrees.data.conversion import convert, convert_words, kept
from gbtrees.data.disk.spool import Spool
from gbtrees.data.errors import DataError, DataWarning
from gbtrees.data.inputs import matching, records
from gbtrees.data.inputs.column_types import has_large_integers, interpreted, learn_column
from gbtrees.data.inputs.containers import Container, open_container
from gbtrees.data.inputs.targets import read_weights
from gbtrees.data.libraries import is_pandas, is_sparse
from gbtrees.data.limits import check_cell_count
from gbtrees.data.schema import UNSEEN, Column, Schema
from gbtrees.data.table import ColumnStore, GappedStore, MatrixStore, SparseStore, Store, Table
from gbtrees.data.vectors import Typed, Vector, as_category


class Survey(NamedTuple):
    """What some rows say of their columns, before any other rows or any text have been read."""

    container: Container
    keep: np.ndarray | None  # the mask of the rows that count, which are those with any weight
    schema: Schema
    vectors: dict[int, Vector]  # those that were opened for it

    def table(self, schema: Schema) -> Table:
        """Return these rows under the schema that was settled for all of them."""
        vectors, container = self.vectors, self.container
        store = _store(
            container, schema, lambda j: vectors[j] if j in vectors else container.vector(j)
        )
        return Table(schema, store, container.shape[0])


def survey(X: Any, categorical_features: Any, text_features: Any, sample_weight: Any) -> Survey:
    """Look at the columns of `X`. Rows of weight 0 do not shape the schema."""
    container = open_container(X)
    if not is_sparse(container.matrix):
        check_cell_count(*container.shape)
    weights = read_weights(sample_weight, container.shape[0], is_whole=False)
    keep = None if weights is None or weights.all() else weights > 0
    return Survey(
        container, keep, *learn_columns(container, categorical_features, text_features, keep)
    )


def learn_table(
    X: Any,
    categorical_features: Any = "auto",
    sample_weight: Any = None,
    text_features: Any = "auto",
) -> Table:
    """Return `X` under the schema that it calls for."""
    found = survey(X, categorical_features, text_features, sample_weight)
    return found.table(interpreted(found.schema, text_features, found.container.shape[0]))


def learn_schema(X: Any, categorical_features: Any, text_features: Any) -> Schema:
    """Return the schema that `learn_table` would give."""
    found = survey(X, categorical_features, text_features, None)
    return interpreted(found.schema, text_features, found.container.shape[0])


def learn_columns(
    container: Container, categorical_features: Any, text_features: Any, keep: np.ndarray | None
) -> tuple[Schema, dict[int, Vector]]:
    """Return the schema of the rows in the mask ``keep``, and the vectors that were opened for it.

    Every column of text is still a category.
    """
    heading = matching.heading_of(container.labels, width := container.shape[1])
    names, declared = heading.names, matching.categorical_positions(categorical_features, heading)
    if (texts := matching.text_positions(text_features, heading)) and is_sparse(container.matrix):
        raise ValueError("text_features lists a column, but a sparse X holds no text.")
    columns, declared = [Column(name, "number") for name in names], declared | texts
    vectors = {}
    for j in sorted(declared) if _is_plain_matrix(container.matrix) else range(width):
        vector = prepared(container.vector(j), j in declared)
        columns[j] = learn_column(names[j], vector, keep)
        if not container.is_on_disk:
            vectors[j] = vector
    return Schema(tuple(columns), heading.named, () if heading.named else heading.labels), vectors


def read_table(
    X: Any, schema: Schema, on_unseen: str = "ignore", *, owner: str = "the model"
) -> Table:
    """Read ``X`` as it was read in fit. ``owner`` names the estimator in errors."""
    if on_unseen not in ("ignore", "warn", "raise"):
        raise ValueError(f'on_unseen must be "ignore", "warn" or "raise"; found {on_unseen!r}.')
    if type(X) is np.ndarray and schema.is_plain and _fits_as_it_is(X, schema):
        return Table(schema, MatrixStore(X), len(X))
    if (
        type(X) is not dict
        and is_pandas(X, "Series")
        and schema.named
        and not set(schema.names).isdisjoint(X.index)
    ):
        X = X.to_dict()  # one row of a frame
    if type(X) is dict or (isinstance(X, Mapping) and not is_sparse(X)):
        X = records.as_one_row(X, any(text.style == "tags" for text in schema.texts.values()))
    if not schema.is_plain and any(column.awaits_text for column in schema.columns):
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
    container, changed = open_container(X, schema.names), {}
    positions = matching.match_columns(container.labels, container.shape[1], schema, owner)
    for j, column in enumerate(schema.columns):
        if column.awaits_text:
            own = learn_column(column.name, as_category(container.vector_at(positions[j])), None)
            if any(column.code_of(level) == UNSEEN for level in own.levels):
                changed[j] = replace(column, levels=own.levels)
    return schema.with_columns(changed)


def _fits_as_it_is(X: np.ndarray, schema: Schema) -> bool:
    return X.shape[1:] == (len(schema.columns),) and len(X) > 0 and X.dtype.kind in "fiub"


def _read_rows(rows: Sequence[Sequence[Any]], schema: Schema, on_unseen: str) -> Table:
    table = Table(schema, MatrixStore(records.read_rows(rows, schema)), len(rows))
    if on_unseen != "ignore":
        _report_unseen(table, on_unseen, lambda row, j: rows[row][j])
    return table


def _is_plain_matrix(matrix: Any) -> bool:
    """Return whether only the declared categories need a look. Sparse columns keep the origin 0."""
    return matrix is not None and (is_sparse(matrix) or not has_large_integers(matrix))


def prepared(vector: Vector, declared: bool) -> Vector:
    """Factorize once what both inference and conversion will need coded."""
    if declared:
        return as_category(vector)
    if isinstance(vector, Typed) and vector.values.dtype.kind not in "biufMm":
        return vector.coded()
    return vector


def _store(container: Container, schema: Schema, vector: Callable[[int], Vector]) -> Store:
    columns = enumerate(schema.columns)
    if schema.absent_is_blank and is_sparse(container.matrix) and container.labels is None:
        if not schema.is_plain:
            raise ValueError("This model came from XGBoost with categories, so X cannot be sparse.")
        return GappedStore(container.matrix)
    if is_sparse(container.matrix):
        converted = {j: convert(vector(j), column) for j, column in columns if not column.is_plain}
        return SparseStore(container.matrix, converted)
    if container.matrix is not None and schema.is_plain:
        return MatrixStore(container.matrix)
    spool, floats, words = Spool() if container.is_on_disk else None, [], []
    for j, column in columns:
        floats.append(kept(convert(own := vector(j), column), spool))
        if column.text:
            words += [kept(one, spool) for one in convert_words(own, column.text)]
    if spool is not None:
        sys.modules["pyarrow"].default_memory_pool().release_unused()
    return ColumnStore(floats + words, spool)


def _report_unseen(table: Table, on_unseen: str, value_at: Callable[[int, int], Any]) -> None:
    for j, column in enumerate(table.schema.columns):
        if (
            column.kind != "category"
            or column.text
            or not (unseen := table.column(j) == UNSEEN).any()
        ):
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
