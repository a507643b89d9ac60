"""The spread: how large a row's error is likely to be, beside the usual error.

Two small models learn it from the columns and the prediction, each on half of the held-out rows.
Each describes the other's half for calibration, and their mean describes new rows. They have
features and levels of their own, so they outlive any change to the main model's.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gbtrees.data.schema import Column, Schema
from gbtrees.data.stored import arrays_under, take
from gbtrees.data.table import MatrixStore, Table, recode
from gbtrees.model.model import Model
from gbtrees.model.plain_data import model_from_data, model_to_data
from gbtrees.ops.arrays import Array

_LEAST_ROOT = 0.15  # of the mean


@dataclass(frozen=True, eq=False)
class Spread:
    """The models predict the error's square root, which an outlier hardly moves, over its mean."""

    columns: Array  # int32: those that the models read, before the predictions
    models: tuple[Model, ...]  # none if the rows were too few

    def of(self, table: Table, predictions: Array, n_threads: int) -> Array:
        if not self.models:
            return np.ones_like(predictions)
        signs = spread_inputs(self.models[0].features.schema, table, self.columns, predictions)
        return spread_of_roots(
            np.mean([predict_roots(model, signs, n_threads) for model in self.models], axis=0)
        )

    def to_arrays(self) -> dict[str, Array]:
        """The models share one schema. It and their headers are JSON, four bytes to an integer."""
        arrays, headers, schema = {"spread/columns": self.columns}, [], None
        for i, model in enumerate(self.models):
            header, own = model_to_data(model)
            schema = header.pop("schema")
            headers.append(header)
            arrays |= {f"spread/{i}/{name}": array for name, array in own.items()}
        text = json.dumps({"schema": schema, "models": headers}).encode()
        words = np.frombuffer(text + b" " * (-len(text) % 4), "<i4")
        return arrays | {"spread/header": words.astype(np.int32)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema, n_outputs: int) -> Self:
        columns = take(arrays, "spread/columns", "int32", (None,))
        if ((columns < 0) | (columns >= len(schema.columns))).any():
            raise ValueError("the spread reads an unknown column")
        header = json.loads(take(arrays, "spread/header", "int32", (None,)).astype("<i4").tobytes())
        shared = {"schema": header["schema"]}
        models = tuple(
            model_from_data(own | shared, arrays_under(arrays, f"spread/{i}/"))
            for i, own in enumerate(header["models"])
        )
        kinds = [column.kind for column in spread_schema(schema, columns, n_outputs).columns]
        for model in models:
            own_kinds = [column.kind for column in model.features.schema.columns]
            if own_kinds != kinds or len(model.link.base) != n_outputs:
                raise ValueError("the spread does not fit the columns or the target")
        return cls(columns, models)


def spread_schema(schema: Schema, columns: Array, n_outputs: int) -> Schema:
    chosen = [schema.columns[j] for j in columns] + [Column("", "number")] * n_outputs
    return Schema(
        tuple(replace(c, name=f"x{j}", text=None) for j, c in enumerate(chosen)), named=False
    )


def spread_inputs(schema: Schema, table: Table, columns: Array, predictions: Array) -> Table:
    """Return what the spread is told from, under its own `schema`: some columns, then the
    predictions.
    """
    values = [
        _recoded(table.column(j), table.schema.columns[j], own)
        for j, own in zip(columns.tolist(), schema.columns, strict=False)
    ]
    return Table(schema, MatrixStore(np.vstack([*values, predictions.T]).T), table.n_rows)


def _recoded(values: Array, column: Column, own: Column) -> Array:
    """`partial_fit` adds levels to a column, which moves the codes of the others."""
    return values if column.levels == own.levels else recode(values, column, own)


def predict_roots(model: Model, signs: Table, n_threads: int) -> Array:
    return model.link.raw(model.predictor.logits(signs, n_threads))


def spread_of_roots(roots: Array) -> Array:
    return roots.clip(_LEAST_ROOT) ** 2
