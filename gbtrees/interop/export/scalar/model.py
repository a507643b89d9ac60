"""A whole model as scalars."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.cells import level_text
from gbtrees.data.schema import Column
from gbtrees.interop.export.ensembles import FeatureValues, TableExpressions
from gbtrees.interop.export.outputs import express_offset, express_outputs
from gbtrees.interop.export.scalar.forest import Forest
from gbtrees.interop.export.scalar.inputs import read_table, reader_of
from gbtrees.interop.export.scalar.program import Program, Scalar, Values, concatenate
from gbtrees.model.model import Model
from gbtrees.model.offsets import OffsetColumn, offset_columns
from gbtrees.ops.arrays import Array
from gbtrees.ops.trees.ensemble import FEATURE, Trees
from gbtrees.tasks.task import Task

NO_CLASS = -1  # the decision for a row whose offset is missing


class ScalarModel(NamedTuple):
    """What a row gives and gets."""

    columns: list[Column]  # by `Input.position`: the model's, and then those of offsets
    predictions: dict[str, Scalar]  # these two are as in `Outputs`, by the names to show
    decisions: dict[str, Scalar]


class ScalarExpressions(TableExpressions):
    """The `Expressions` of a `Program`."""

    def concatenate(self, parts: Sequence[Any]) -> Any:
        return concatenate(parts)

    def by_bucket(self, features: Array, tables: Sequence[Array]) -> Any:
        return concatenate(self._by_bucket(features, [table[:, None] for table in tables]))

    def sum_by_bucket(self, features: Array, tables: Sequence[Array]) -> Any:
        first, *others = self._by_bucket(features, tables)
        return first.map(lambda *terms: first.program.total(terms), *others)

    def add_trees(self, inputs: FeatureValues, trees: Trees, base: Array) -> Any:
        program = inputs.values.program
        tested = np.unique(trees.nodes[:, FEATURE].clip(0))
        forest = Forest.of(trees, base, tested, inputs.features.n_buckets)
        logits = program.make("trees", "floats", *_buckets(inputs, tested).scalars, setting=forest)
        items = (program.make("item", "float", logits, setting=k) for k in range(len(base)))
        return Values(program, tuple(items))

    def _by_bucket(self, features: Array, tables: Sequence[Array]) -> list[Values]:
        n_buckets = self.feature_values.features.n_buckets[features]
        buckets = _buckets(self.feature_values, features)
        return [buckets.select([i]).pick_rows(x[: n_buckets[i]]) for i, x in enumerate(tables)]


def _buckets(inputs: FeatureValues, features: Array) -> Values:
    values: Values = inputs.values.select(inputs.places[features])
    edges = map(inputs.features.edges_of, features)
    return Values(values.program, tuple(map(values.program.bucket, values.scalars, edges)))


def express_model(model: Model, offset_names: Sequence[str] = ()) -> ScalarModel:
    """Any `offset_names` are columns that take the place of the model's own offsets."""
    task = model.task
    program = Program()
    ops = ScalarExpressions(model.schema, read_table(program, model.schema))
    sources = [OffsetColumn(name, "offset") for name in offset_names] or offset_columns(task)
    columns = [*model.schema.columns, *(source.column for source in sources)]
    readers = [reader_of(program, position, column) for position, column in enumerate(columns)]
    numbers = [read("number") for read in readers[len(model.schema.columns) :]]
    offset = concatenate(numbers) if offset_names else express_offset(sources, numbers)
    outputs: Any = express_outputs(ops, model, offset)
    if task.classes is None:
        return ScalarModel(columns, _named("prediction", task, outputs.predictions), decisions={})
    decisions = outputs.decisions
    if offset is not None:
        decisions = decisions.put(outputs.predictions.select([0]).is_nan(), NO_CLASS)
    return ScalarModel(
        columns=columns,
        predictions=_named("probability", task, outputs.predictions),
        decisions=_named("prediction", task, decisions),
    )


def _named(noun: str, task: Task, values: Values) -> dict[str, Scalar]:
    if len(values.scalars) == 1:
        return {noun: values.scalars[0]}
    labels = task.labels
    if len(task.target_names) == len(labels):
        labels = task.target_names
    return {f"{noun}_{_label(x)}": scalar for x, scalar in zip(labels, values.scalars, strict=True)}


def _label(label: Any) -> str:
    return str(label) if isinstance(label, bool) else level_text(label)
