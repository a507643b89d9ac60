"""The SHAP values that users are handed."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from gbtrees.data.display import MISSING_TEXT, as_numbers, decode, shortened, value_text
from gbtrees.data.schema import UNSEEN, Schema
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.modules import public, require

ABSENT = -1  # the place in X of a column of ids that it does not have
_LONGEST_LABEL = 48


class KeptRows(NamedTuple):
    """A copy of some rows. Making a frame of them takes longer than explaining one of them."""

    schema: Schema
    places: Array
    block: Array
    unseen: dict[int, Array]  # by column: each row's level if it is an unseen one, else None
    labels: Any  # a pandas index, if X had one

    def take(self, rows: Array) -> Self:
        return self._replace(
            block=self.block[:, rows],
            unseen={j: levels[rows] for j, levels in self.unseen.items()},
            labels=None if self.labels is None else self.labels[rows],
        )

    def among(self, columns: Array) -> Self:
        """Return these rows with only some of the columns of X, in that order."""
        moves = dict(zip(columns.tolist(), range(len(columns)), strict=True))
        return self._replace(places=np.array([moves.get(j, ABSENT) for j in self.places.tolist()]))

    def to_frame(self, names: list[str]) -> pd.DataFrame:
        columns: list[Any] = [np.full(self.block.shape[1], np.nan)] * len(names)
        for j, column in enumerate(self.schema.columns):
            if self.places[j] == ABSENT:
                continue
            decoded = decode(column, self.block[j])
            if j in self.unseen:
                is_new = self.block[j] == UNSEEN
                decoded = decoded.add_categories(sorted(set(self.unseen[j][is_new])))
                decoded[is_new] = self.unseen[j][is_new]
            columns[self.places[j]] = decoded
        return pd.DataFrame(dict(enumerate(columns)), self.labels).set_axis(names, axis=1)


@public
@dataclass(frozen=True, eq=False, repr=False)
class ShapValues:
    """How much each column moved each row's raw prediction away from `base_values`.

    Only an estimator's `shap_values` and `shap_interaction_values` make one. A model with several
    outputs adds a last axis to `values` and `base_values`. ``result[rows, columns, outputs]`` is a
    part of it, each given by position, slice, list or mask, and the last two also by name.
    ``result["age"]`` is one column. Only a single output drops its axis.

    Attributes
    ----------
    values : array of shape (n_rows, n_columns), or (n_rows, n_columns, n_columns) for interactions
    base_values : array of shape (n_rows,)
        The mean raw prediction of the rows that the trees grew on, plus the row's offset.
    feature_names : list of str
        The columns of ``X``, in its order.
    output_names : list or None
        The classes, quantiles or targets of the last axis, if there is one.
    output : {"raw", "probability"}
        The units of the values.
    """

    values: Array
    base_values: Array
    feature_names: list[str]
    output_names: list[Any] | None
    _rows: KeptRows
    output: str = "raw"

    @cached_property
    def data(self) -> pd.DataFrame:
        """The rows, as the model read them. A column that it does not read is blank."""
        return self._rows.to_frame(self.feature_names)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `values`."""
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, key: Any) -> Self:
        n_axes = 2 if self.output_names is None else 3
        if isinstance(key, tuple):
            keys = list(key)
        else:
            keys = [slice(None), key] if _has_names(key) else [key]
        if any(index is ... for index in keys):
            place = [index is ... for index in keys].index(True)
            keys[place : place + 1] = [slice(None)] * (n_axes + 1 - len(keys))
        if len(keys) > n_axes or any(np.ndim(index) > 1 for index in keys):
            axes = "rows and columns" if n_axes == 2 else "rows, columns and outputs"
            raise IndexError(f"These ShapValues are indexed by {axes}; found {key!r:.80}.")
        rows, columns, outputs = keys + [slice(None)] * (3 - len(keys))
        rows = np.arange(len(self))[rows].reshape(-1)
        columns = _places(columns, self.feature_names)
        values = self.values[rows]
        bases = self.base_values[rows]
        names = self.output_names
        for axis in range(1, values.ndim - (names is not None)):
            values = values.take(columns, axis)
        if names is not None:
            chosen = _places(outputs, names)
            is_single = np.isscalar(outputs)
            values, bases = (a[..., chosen[0] if is_single else chosen] for a in (values, bases))
            names = None if is_single else [names[k] for k in chosen]
        kept = self._rows.take(rows).among(columns)
        return type(self)(
            values, bases, [self.feature_names[j] for j in columns], names, kept, self.output
        )

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, so that a pickle names no class that may move."""
        rows = self._rows._asdict() | {"schema": self._rows.schema.to_dict()}
        return {field.name: getattr(self, field.name) for field in fields(self)} | {"_rows": rows}

    def __setstate__(self, state: dict[str, Any]) -> None:
        rows = state["_rows"] | {"schema": Schema.from_dict(state["_rows"]["schema"])}
        vars(self).update(state, _rows=KeptRows(**rows))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        values = np.asarray(self.values, dtype)
        return values.copy() if copy else values

    def __repr__(self) -> str:
        return f"<ShapValues of shape {self.shape}>"

    def to_explanation(self) -> Any:
        """Return a ``shap.Explanation``, for the plots of the shap package.

        Its ``data`` is all numbers, as those plots need, and its ``display_data`` is `data`.
        """
        shap = require("shap", "shap")
        columns = [column for _, column in self.data.items()]
        is_plain = all(column.dtype.kind == "f" for column in columns)
        return shap.Explanation(
            self.values,
            self.base_values,
            data=np.column_stack(list(map(as_numbers, columns))),
            display_data=None if is_plain else np.column_stack(list(map(_shown, columns))),
            feature_names=self.feature_names,
            output_names=self.output_names and list(map(str, self.output_names)),
        )


def joined_values(parts: Sequence[ShapValues]) -> ShapValues:
    """Return one model's values for consecutive runs of rows, end to end."""
    first, *rest = rows = [part._rows for part in parts]
    unseen = {
        j: np.concatenate([run.unseen.get(j, np.full(run.block.shape[1], None)) for run in rows])
        for j in set().union(*(run.unseen for run in rows))
    }
    labels = None if first.labels is None else first.labels.append([run.labels for run in rest])
    block = np.hstack([run.block for run in rows])
    return replace(
        parts[0],
        values=np.concatenate([part.values for part in parts]),
        base_values=np.concatenate([part.base_values for part in parts]),
        _rows=first._replace(block=block, unseen=unseen, labels=labels),
    )


def _label(text: str) -> str:
    """A plot has room for one short line, and matplotlib reads a pair of dollar signs as TeX."""
    return shortened(text, _LONGEST_LABEL).replace("$", r"\$")


def _has_names(key: Any) -> bool:
    return isinstance(key, str) or (isinstance(key, list) and any(isinstance(x, str) for x in key))


def _places(key: Any, names: list[Any]) -> Array:
    if _has_names(key):
        key = [key] if isinstance(key, str) else key
        if unknown := [name for name in key if isinstance(name, str) and name not in names]:
            raise KeyError(f"{unknown[0]!r} is none of {names!r:.200}.")
        key = [names.index(name) if isinstance(name, str) else name for name in key]
    return np.arange(len(names))[key].reshape(-1)


def _shown(column: pd.Series) -> Array:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.astype(object).fillna(MISSING_TEXT).map(_label).to_numpy(object)
    return (column if column.dtype.kind == "f" else column.map(value_text)).to_numpy(object)
