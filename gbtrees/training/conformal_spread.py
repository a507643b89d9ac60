"""The spread: how large a row's error is likely to be, beside the usual error.

Two small models learn it from the columns and the prediction, each on half of the held-out rows.
Each describes the other's half for calibration, and their mean describes new rows. They have
features and levels of their own, so they outlive any change to the main model's.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from itertools import islice
from typing import Self

import numpy as np

from gbtrees.backends.threads import ThreadBackend
from gbtrees.data.schema import Column, Schema
from gbtrees.data.table import MatrixStore, Table, recode
from gbtrees.losses.regression import SquaredError
from gbtrees.model.model import Model
from gbtrees.model.storage import model_from_data, model_to_data, take
from gbtrees.ops.buckets import Array
from gbtrees.ops.randomness import derive_key
from gbtrees.ops.threads import parallel_map
from gbtrees.training.constraints import Constraints
from gbtrees.training.dataset import TINY_ROWS, Dataset
from gbtrees.training.fit import Job, fit
from gbtrees.training.folds import deal
from gbtrees.training.parameters import AUTO, Parameters
from gbtrees.training.sliced import Sliced

_MAX_COLUMNS = 16
_MAX_LEVELS = 1000  # a level's statistics would be stored, but rest on a row or two
_LEAST_ROOT = 0.15  # of the mean
_PARAMETERS = replace(
    Parameters(**{field.name: AUTO for field in fields(Parameters)}),
    preset="plain",
    n_estimators=12,
    learning_rate=0.35,
    max_depth=4,
    min_samples_leaf=40,
    l2_regularization=60.0,
    max_bins=32,
    early_stopping=True,
    n_iter_no_change=3,
)


@dataclass(frozen=True, eq=False)
class Spread:
    """The models predict the error's square root, which an outlier hardly moves, over its mean."""

    columns: Array  # int32: those that the models read, before the predictions
    models: tuple[Model, ...]  # none if the rows were too few

    def of(self, table: Table, predictions: Array, n_threads: int) -> Array:
        if not self.models:
            return np.ones_like(predictions)
        signs = _signs(self.models[0].features.schema, table, self.columns, predictions)
        return _squared(np.mean([_roots(model, signs, n_threads) for model in self.models], axis=0))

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
        kinds = [column.kind for column in _schema_of_signs(schema, columns, n_outputs).columns]
        for model in models:
            own_kinds = [column.kind for column in model.features.schema.columns]
            if own_kinds != kinds or len(model.link.base) != n_outputs:
                raise ValueError("the spread does not fit the columns or the target")
        return cls(columns, models)


def arrays_under(arrays: Mapping[str, Array], prefix: str) -> dict[str, Array]:
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def fit_spread(
    data: Dataset, predictions: Array, errors: Array, merits: Array, key: int, n_threads: int
) -> tuple[Spread, Array]:
    """The spread, and that of each of these rows by the model that did not learn from it."""
    roots, columns = np.sqrt(errors), _choose_columns(data.table.schema, merits)
    roots /= roots.mean(axis=0).clip(1e-300)
    targets = roots[:, 0] if roots.shape[1] == 1 else roots
    schema = _schema_of_signs(data.table.schema, columns, predictions.shape[1])
    rows = Dataset(_signs(schema, data.table, columns, predictions), targets, groups=data.groups)
    places = deal(Sliced.of(rows), derive_key(key, "spread"))
    if len(rows) < TINY_ROWS or places.n_places < 2:
        return Spread(columns[:0], ()), np.ones_like(errors)
    halves = [half.join(np.asarray) for half in places.split(0, 2, 0.5)]
    job = Job(SquaredError(), _PARAMETERS, Constraints(), key, n_threads=1, backend=ThreadBackend())
    held_out = np.empty_like(roots)

    def train(half: int) -> Model:
        other = rows.take(halves[1 - half])
        model = fit(rows.take(halves[half]), other, job)[0].model
        held_out[halves[1 - half]] = _roots(model, other.table, 1)
        return model

    return Spread(columns, tuple(parallel_map(train, range(2), n_threads))), _squared(held_out)


def _choose_columns(schema: Schema, merits: Array) -> Array:
    order = np.argsort(-merits, kind="stable")[: np.count_nonzero(merits >= 0)]
    columns = schema.columns
    usable = (j for j in order if len(columns[j].levels) <= _MAX_LEVELS and not columns[j].is_id)
    return np.sort(np.fromiter(islice(usable, _MAX_COLUMNS), np.int32))


def _schema_of_signs(schema: Schema, columns: Array, n_outputs: int) -> Schema:
    chosen = [schema.columns[j] for j in columns] + [Column("", "number")] * n_outputs
    return Schema(
        tuple(replace(c, name=f"x{j}", text=None) for j, c in enumerate(chosen)), named=False
    )


def _signs(schema: Schema, table: Table, columns: Array, predictions: Array) -> Table:
    """What the spread is told from, under its own `schema`: some columns, then the predictions."""
    values = [
        _recoded(table.column(j), table.schema.columns[j], own)
        for j, own in zip(columns.tolist(), schema.columns, strict=False)
    ]
    return Table(schema, MatrixStore(np.vstack([*values, predictions.T]).T), table.n_rows)


def _recoded(values: Array, column: Column, own: Column) -> Array:
    """`partial_fit` adds levels to a column, which moves the codes of the others."""
    return values if column.levels == own.levels else recode(values, column, own)


def _roots(model: Model, signs: Table, n_threads: int) -> Array:
    return model.link.raw(model.predictor.logits(signs, n_threads))


def _squared(roots: Array) -> Array:
    return roots.clip(_LEAST_ROOT) ** 2
