"""The spread: how large a row's error is likely to be, beside the usual error.

Two small models learn it from the columns and the prediction, each on half of the held-out rows.
Each describes the other's half for calibration, and their mean describes new rows. They have
features and levels of their own, so they outlive any change to the main model's.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gbtrees.data.schema import Column, Schema
from gbtrees.data.stored import arrays_under, prefixed, require_sound, take
from gbtrees.data.table import ALL, MatrixStore, Table, recode
from gbtrees.model.ensemble import Ensemble
from gbtrees.model.file.container import json_from_array, json_to_array
from gbtrees.ops.arrays import Array

_FEW_ROWS = 16
_LEAST_ROOT = 0.15  # of the mean


@dataclass(frozen=True, eq=False)
class Spread:
    """The models predict the error's square root, which an outlier hardly moves, over its mean."""

    columns: Array  # int32: those that the models read, before the predictions
    models: tuple[Ensemble, ...]  # none if the rows were too few

    def of(self, table: Table, predictions: Array, n_threads: int) -> Array:
        if not self.models:
            return np.ones_like(predictions)
        inputs = spread_inputs(self.models[0].schema, table, self.columns, predictions)
        first, *others = (model.raw(inputs, n_threads=n_threads) for model in self.models)
        return spread_of_roots(sum(others, first) / len(self.models))

    def to_arrays(self) -> dict[str, Array]:
        """The models share one schema."""
        arrays = {"spread/columns": self.columns}
        header: dict[str, Any] = {"schema": None, "models": []}
        for i, model in enumerate(self.models):
            model_header, model_arrays = model.to_data()
            header["schema"] = model_header.pop("schema")
            header["models"].append(model_header)
            arrays |= prefixed(f"spread/{i}/", model_arrays)
        return arrays | {"spread/header": json_to_array(header)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema, n_outputs: int) -> Self:
        columns = take(arrays, "spread/columns", "int32", (None,))
        are_known = ((columns >= 0) & (columns < len(schema.columns))).all()
        require_sound(are_known, "the spread reads an unknown column")
        kinds = [column.kind for column in spread_schema(schema, columns, n_outputs).columns]
        header = json_from_array(take(arrays, "spread/header", "int32", (None,)))
        models = []
        for i, model_header in enumerate(header["models"]):
            model_header["schema"] = header["schema"]
            model = Ensemble.from_data(model_header, arrays_under(arrays, f"spread/{i}/"))
            # A column that was all blank may since have become a category.
            has_kinds = len(model.schema.columns) == len(kinds) and all(
                column.kind == kind or column.was_all_blank
                for column, kind in zip(model.schema.columns, kinds, strict=True)
            )
            fits = has_kinds and len(model.link.base) == n_outputs
            require_sound(fits, "the spread does not fit the columns or the target")
            models.append(model)
        return cls(columns, tuple(models))


def spread_schema(schema: Schema, columns: Array, n_outputs: int) -> Schema:
    chosen = [schema.by_number(j)[0] for j in columns] + [Column("", "number")] * n_outputs
    return Schema(
        tuple(replace(c, name=f"x{j}", text=None) for j, c in enumerate(chosen)), named=False
    )


def spread_inputs(schema: Schema, table: Table, columns: Array, predictions: Array) -> Table:
    """Return some columns and then the predictions, under the spread's own `schema`."""
    values = np.empty((len(columns) + predictions.shape[1], table.n_rows))
    values[len(columns) :] = predictions.T
    # A few rows are read at once. Of many, the columns that are not needed would fill the memory.
    read = table.block(ALL).__getitem__ if table.n_rows <= _FEW_ROWS else table.column
    for i, (j, known) in enumerate(zip(columns.tolist(), schema.columns, strict=False)):
        column, place = table.schema.by_number(j)
        # `partial_fit` adds levels to a column, which moves the codes of the others.
        is_same = column.levels is known.levels or column.levels == known.levels
        values[i] = read(place) if is_same else recode(read(j), column, known)
    return Table(schema, MatrixStore(values.T), table.n_rows)


def spread_of_roots(roots: Array) -> Array:
    return roots.clip(_LEAST_ROOT) ** 2
