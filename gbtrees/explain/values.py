"""SHAP values, laid out as the user's ``X`` is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from gbtrees.data.cells import level_text
from gbtrees.data.containers import open_container
from gbtrees.data.matching import match_columns
from gbtrees.data.schema import UNSEEN, Schema
from gbtrees.data.table import Table
from gbtrees.explain.explainer import explainer_of
from gbtrees.explain.subject import Subject
from gbtrees.explain.units import MISSING_TEXT, as_numbers, decode
from gbtrees.ops.buckets import Array
from gbtrees.ops.extras import require

Pick = Callable[[int], Any]  # from the number of rows to the positions of some, ascending


class _Rows(NamedTuple):
    """A copy of some rows. Making a frame of them takes longer than explaining one of them."""

    schema: Schema
    places: Array
    block: Array
    unseen: dict[int, list[str]]  # by column, the level of each row that has an unseen one
    labels: Any  # a pandas index, if X had one

    def to_frame(self, names: list[str]) -> pd.DataFrame:
        columns: list[Any] = [np.full(self.block.shape[1], np.nan)] * len(names)
        for j, column in enumerate(self.schema.columns):
            decoded = decode(column, self.block[j])
            if j in self.unseen:
                decoded = decoded.add_categories(sorted(set(self.unseen[j])))
                decoded[self.block[j] == UNSEEN] = self.unseen[j]
            columns[self.places[j]] = decoded
        return pd.DataFrame(dict(enumerate(columns)), self.labels).set_axis(names, axis=1)


@dataclass(frozen=True, eq=False, repr=False)
class ShapValues:
    """How much each column moved each row's raw prediction away from `base_values`.

    A model with several outputs adds a last axis to `values` and `base_values`.

    Attributes
    ----------
    values : array of shape (n_rows, n_columns), or (n_rows, n_columns, n_columns) for interactions
    base_values : array of shape (n_rows,)
        The mean raw prediction of the training rows, plus the row's offset.
    feature_names : list of str
        The columns of ``X``, in its order.
    output_names : list or None
        The classes, quantiles or targets of the last axis, if there is one.
    """

    values: Array
    base_values: Array
    feature_names: list[str]
    output_names: list[Any] | None
    _rows: _Rows

    @cached_property
    def data(self) -> pd.DataFrame:
        """The rows, as the model read them. A column that it does not read is blank."""
        return self._rows.to_frame(self.feature_names)

    def __len__(self) -> int:
        return len(self.values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        values = np.asarray(self.values, dtype)
        return values.copy() if copy else values

    def __repr__(self) -> str:
        return f"<ShapValues of shape {self.values.shape}>"

    def to_explanation(self) -> Any:
        """A ``shap.Explanation``, for the plots of the shap package.

        Its ``data`` is all numbers, as those plots need, and its ``display_data`` is `data`.
        """
        shap, columns = require("shap", "shap"), [column for _, column in self.data.items()]
        is_plain = all(column.dtype.kind == "f" for column in columns)
        return shap.Explanation(
            self.values,
            self.base_values,
            data=np.column_stack(list(map(as_numbers, columns))),
            display_data=None if is_plain else np.column_stack(list(map(_shown, columns))),
            feature_names=self.feature_names,
            output_names=self.output_names and list(map(str, self.output_names)),
        )


def _shown(column: pd.Series) -> Array:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.astype(object).fillna(MISSING_TEXT).to_numpy()
    return column.to_numpy(object)


class _Layout(NamedTuple):
    names: list[str]  # of X's columns, which may be more than the model's and in another order
    places: Array  # where each of the model's columns is among them
    cells: Callable[[int], Callable[[int], Any]]  # column of the model -> row -> what X holds


def shap_values(
    subject: Subject, X: Any, offset: Any, with_interactions: bool = False, pick: Pick = np.arange
) -> ShapValues:
    """Of the rows of `X` that `pick` takes."""
    table, layout = subject.read(X), _layout_of(subject, X)
    rows, offsets = np.asarray(pick(table.n_rows)), subject.read_offsets(offset, table.n_rows)
    table = table if len(rows) == table.n_rows else table.take(rows)
    explainer, n_outputs = explainer_of(subject.model), len(subject.outputs)
    base = np.tile(explainer.base_values, (len(rows), 1))
    base += 0 if offsets is None else offsets[rows]
    values = np.zeros((len(rows), *[len(layout.names)] * (1 + with_interactions), n_outputs))
    explain = explainer.interactions if with_interactions else explainer.values
    explain(table, layout.places, values, subject.count_threads)
    if subject.task.output == "sorted":
        _uncross(values, base)
    kept = _keep_rows(table, layout, rows, X.index[rows] if isinstance(X, pd.DataFrame) else None)
    if n_outputs == 1:
        return ShapValues(values[..., 0], base[:, 0], layout.names, None, kept)
    return ShapValues(values, base, layout.names, list(subject.outputs), kept)


def _uncross(values: Array, base: Array) -> None:
    """`predict` sorts a row's quantiles if they cross, so their values change places with them."""
    totals = base + values.reshape(len(base), -1, base.shape[1]).sum(axis=1)
    for row in np.flatnonzero((np.diff(totals) < 0).any(axis=1)):
        order = np.argsort(totals[row], kind="stable")
        values[row], base[row] = values[row][..., order], base[row, order]


def _layout_of(subject: Subject, X: Any) -> _Layout:
    schema, rows = subject.schema, [X] if isinstance(X, Mapping) and not sparse.issparse(X) else X
    if schema.named and isinstance(rows, list | tuple) and isinstance(rows[0], Mapping):
        labels: Sequence[Any] | None = list(dict.fromkeys([*rows[0], *schema.names]))
        width, container = len(labels or ()), None
    else:
        container = open_container(X.to_dict() if isinstance(X, pd.Series) else X)
        labels, width = container.labels, container.shape[1]
    is_named = schema.named and any(isinstance(label, str) for label in labels or ())
    if subject.group_position is not None and not is_named and width > len(schema.columns):
        places = np.delete(np.arange(width), subject.group_position)
    else:
        places = np.array(match_columns(labels, width, schema, subject.name))
    names = [str(label) for label in labels or ()] if is_named else ["group"] * width
    for place, name in zip(places, schema.names, strict=True):
        names[place] = name

    def cells(j: int) -> Callable[[int], Any]:
        if container is None:
            return lambda row: rows[row][schema.names[j]]
        return container.vector(places[j]).value

    return _Layout(names, places, cells)


def _keep_rows(table: Table, layout: _Layout, rows: Array, index: Any) -> _Rows:
    """`table` holds the `rows` of X."""
    block, unseen = table.block(slice(None)), {}
    for j, column in enumerate(table.schema.columns):
        if column.kind == "category" and len(new := rows[block[j] == UNSEEN]):
            unseen[j] = list(map(level_text, map(layout.cells(j), new)))
    return _Rows(table.schema, layout.places, block, unseen, index)
