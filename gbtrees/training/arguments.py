"""The one reader of the rows that a model trains on, whether they are in memory or on workers.

The user's arguments are first cut into consecutive parts, and in memory there is only one. Each
part is read where it is, and what all of them must agree on is merged in between.
"""

import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from operator import attrgetter, getitem
from typing import Any

import numpy as np

from gbtrees.data.accepts import MAX_CLASSES, MAX_OFFSET
from gbtrees.data.errors import DataProblem, naming_argument
from gbtrees.data.inputs.arguments import Reader, RowArguments
from gbtrees.data.inputs.column_types import as_stored, interpreted
from gbtrees.data.inputs.matching import categorical_positions
from gbtrees.data.inputs.reading import Survey, merge_groups, merge_schemas, survey
from gbtrees.data.inputs.targets import read_groups, read_weights
from gbtrees.data.schema import Schema
from gbtrees.data.slices import PerSlice
from gbtrees.data.table import Table
from gbtrees.features.constraints import Constraints, monotone_columns, read_constraints
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.tasks.losses.base import Loss
from gbtrees.tasks.targets import Labels, RawTarget, Target
from gbtrees.tasks.task import Task
from gbtrees.training.config import Config
from gbtrees.training.dataset import Dataset, Part, TrainingData

# From the arguments to their parts, and the position of each part's first row.
Loader = Callable[[RowArguments, Reader], tuple[PerSlice[RowArguments], PerSlice[int]]]

# Two `catch_warnings` that overlap leave the process swallowing all warnings for good.
_CATCHING = threading.Lock()


def in_one_part(
    given: RowArguments, reader: Reader
) -> tuple[PerSlice[RowArguments], PerSlice[int]]:
    """The `Loader` of arguments that are in memory."""
    given.require_same_order()
    return PerSlice.of(given), PerSlice.of(0)


def read_arguments(
    config: Config,
    given: RowArguments,
    validation: RowArguments | None = None,
    *,
    previous: Model | None = None,
    schema: Schema | None = None,
    classes: Any = None,
    load: Loader = in_one_part,
) -> TrainingData:
    """Read the training rows, and any rows to validate on.

    With `previous`, they and the config must fit that model. They are then read under its schema,
    unless another is given.
    """
    if previous is not None:
        previous.require_offset(given.offset)
    source = _Source(given, config.reader, load)
    if previous is None:
        tables = source.learn_tables(config)
    else:
        tables = source.read_tables(schema or previous.schema)
    weights = source.read_weights(tables)
    old_task = None if previous is None else previous.task
    target, y = config.problem.read_target(
        config.arguments, source.raw_target(tables), old_task, classes
    )
    if isinstance(target, Labels):
        kept = None if old_task is None else old_task.settings.get("class_weight")
        target = target.with_class_weights(config.arguments["class_weight"], y, weights, kept)
    task = target.task(y.collect(target.loss.n_logits)[0])
    if old_task is not None:
        task = task._replace(
            roles={**old_task.roles, **task.roles}, conventions=old_task.conventions
        )
    data = source.dataset(tables, y, weights, target, task)
    n_outputs = 1 if task.output.sorts_logits else task.n_logits
    constraints = read_constraints(
        config.monotonic_cst, config.interaction_cst, data.schema, n_outputs
    )
    if previous is not None:
        _check_continuity(previous, task, constraints)
        _check_categories(config.categorical_features, data.schema)
    validation_rows = None
    if validation is not None and _has_validation(validation, data.has_offsets):
        validation_rows = _Source(validation, config.reader, load).read_like(data, target, task)
    return TrainingData(data, validation_rows, target, task, constraints)


class _Source:
    """The parts of one set of arguments."""

    def __init__(self, given: RowArguments, reader: Reader, load: Loader) -> None:
        self._reader = reader
        self._suffix = given.suffix
        self._has_weights = given.sample_weight is not None
        parts, self._starts = load(given, reader)
        self._parts = self._map(parts, reader.with_groups)

    def learn_tables(self, config: Config) -> PerSlice[Table]:
        """Return `X` under the schema that all its rows call for."""
        surveys = self._map(self._parts, _survey, config.categorical_features, config.text_features)
        if not any(surveys.collect(lambda part: part.keep is None or part.keep.any())):
            self._refuse_weights()
        n_rows = sum(surveys.collect(lambda part: part.container.shape[0]))
        schema = merge_schemas(surveys)
        if config.stored_schema is not None and config.stored_schema.heading == schema.heading:
            schema = as_stored(schema, config.stored_schema, config.text_features)
        else:
            quantities = monotone_columns(config.monotonic_cst, schema)
            schema = interpreted(schema, config.text_features, n_rows, quantities)
        return self._map(surveys, Survey.table, schema).map(Table.starting_at, self._starts)

    def read_tables(self, schema: Schema) -> PerSlice[Table]:
        tables = self._map(self._parts.map(attrgetter("X")), self._reader.read, schema)
        if len(tables) > 1 and any(column.awaits_text for column in schema.columns):
            tables = tables.map(Table.recoded, _with_all_texts(tables, schema))
        return tables.map(Table.starting_at, self._starts)

    def read_weights(self, tables: PerSlice[Table]) -> PerSlice[Array] | None:
        if not self._has_weights:
            return None
        weights = self._map(self._parts, _weights_of, tables)
        if not any(weights.collect(np.any)):
            self._refuse_weights()
        return weights

    def raw_target(self, tables: PerSlice[Table]) -> RawTarget:
        return RawTarget(
            self._parts.map(attrgetter("y")), tables.map(attrgetter("n_rows")), self._map
        )

    def dataset(
        self,
        tables: PerSlice[Table],
        y: PerSlice[Array],
        weights: PerSlice[Array] | None,
        target: Target,
        task: Task,
    ) -> Dataset:
        """Return the rows, with their groups and offsets, and any weights of their classes."""
        if task.n_logits > MAX_CLASSES:
            raise ValueError(f"y needs {task.n_logits} outputs, over the limit of {MAX_CLASSES}.")
        parts = self._map(self._parts, _read_part, tables, y, weights, target.loss, task)
        (schema,) = tables.only(i == 0 for i in range(len(tables))).collect(attrgetter("schema"))
        data = Dataset(parts, schema)
        if data.has_groups and len(parts) > 1:
            ranks = merge_groups(
                self._parts.map(attrgetter("groups")), parts.map(attrgetter("groups"))
            )
            data = data.map(lambda part, rank: replace(part, groups=rank[part.groups]), ranks)
        if isinstance(target, Labels) and target.class_weights is not None:
            data = data.map(
                lambda part: replace(part, weights=target.weighted(part.y, part.weights))
            )
            if not any(data.parts.collect(lambda part: np.any(part.weights))):
                raise ValueError("class_weight leaves every row with a weight of zero.")
        return data

    def read_like(self, data: Dataset, target: Target, task: Task) -> Dataset:
        """Return rows to validate on, which must have the columns and the target of `data`."""
        with naming_argument(f"X{self._suffix}"):
            tables = self.read_tables(data.schema)
        y = self.raw_target(tables).read(target, f"y{self._suffix}")
        row_shape = y.collect(np.shape)[0][1:]
        if row_shape != (expected := data.y.collect(np.shape)[0][1:]):
            shape = (sum(y.collect(len)), *row_shape)
            raise ValueError(
                f"y_val has shape {shape}, which does not fit y's {(len(data), *expected)}."
            )
        return self.dataset(tables, y, self.read_weights(tables), target, task)

    def _refuse_weights(self) -> None:
        read_weights(0.0, 1, f"sample_weight{self._suffix}")  # which raises the usual error

    def _map(self, parts: PerSlice[Any], function: Callable[..., Any], *args: Any) -> PerSlice[Any]:
        """`PerSlice.map`, with warnings given here, and rows counted from the first of all."""
        if not parts.is_remote:
            return parts.map(function, *args)
        outcomes = parts.map(_reporting, self._starts, function, *args)
        caught = chain.from_iterable(outcomes.collect(getitem, 1))
        for warning in {str(warning): warning for warning in caught}.values():
            warnings.warn(warning, stacklevel=2)
        return outcomes.map(getitem, 0)


def _reporting(part: Any, first_row: int, function: Callable[..., Any], *args: Any) -> Any:
    """Return the function's result on a worker, and the warnings that it gave."""
    with _CATCHING, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            result = function(part, *args)
        except DataProblem as error:
            error.count_from(first_row)
            raise
    for warning in caught:
        if isinstance(warning.message, DataProblem):
            warning.message.count_from(first_row)
    return result, [warning.message for warning in caught]


def _survey(given: RowArguments, categorical_features: Any, text_features: Any) -> Survey:
    return survey(given.X, categorical_features, text_features, given.sample_weight)


def _with_all_texts(tables: PerSlice[Table], schema: Schema) -> Schema:
    """Return one schema for parts that have each listed their own texts as levels."""
    awaiting = [j for j, column in enumerate(schema.columns) if column.awaits_text]
    by_part = tables.collect(lambda table: [table.schema.columns[j].levels for j in awaiting])
    return schema.with_columns(
        {
            j: replace(schema.columns[j], levels=tuple(sorted(set().union(*levels))))
            for j, *levels in zip(awaiting, *by_part, strict=True)
        }
    )


def _weights_of(given: RowArguments, table: Table) -> Array | None:
    return read_weights(
        given.sample_weight, table.n_rows, f"sample_weight{given.suffix}", is_whole=False
    )


def _read_part(
    given: RowArguments, table: Table, y: Array, weights: Array | None, loss: Loss, task: Task
) -> Part:
    """Return one part, after checking its targets and offsets against the loss."""
    loss.check(y, f"y{given.suffix}")
    groups = read_groups(given.groups, table.n_rows, f"groups{given.suffix}")
    offsets = task.read_offsets(given.offset, table.n_rows, given.suffix)
    # A loss with its own units judges its offsets by the size of its steps.
    if offsets is not None and not (loss.is_of_errors or loss.has_own_units):
        is_sound = abs(offsets) <= MAX_OFFSET
        loss.require(is_sound, offsets, f"offset{given.suffix}", f"offsets within ±{MAX_OFFSET:g}")
    return Part(table, y, weights=weights, groups=groups, offsets=offsets)


def _check_continuity(previous: Model, task: Task, constraints: Constraints) -> None:
    old = previous.task
    old_constraints = previous.record.constraints
    pairs = {
        "loss": (old.loss, task.loss),
        **{name: (old.settings.get(name), new) for name, new in task.settings.items()},
        "gain": (old.settings.get("gain"), task.settings.get("gain")),
        "the number of targets": (old.n_logits, task.n_logits),
        "monotonic_cst": (old_constraints.directions, constraints.directions),
        "interaction_cst": (old_constraints.groups, constraints.groups),
    }
    for name, (before, now) in pairs.items():
        if before != now:
            raise ValueError(
                f"A fitted model cannot go on training after {name} changed, from {before!r:.80} "
                f"to {now!r:.80}. Change it back, or fit a clone."
            )


def _has_validation(validation: RowArguments, has_offsets: bool) -> bool:
    if all(argument is None for argument in validation[:-1]):
        return False
    if validation.X is None or validation.y is None:
        raise ValueError("Validation needs both X_val and y_val, but one of them is None.")
    if (validation.offset is not None) != has_offsets:
        raise ValueError("With X_val, give both offset and offset_val, or neither.")
    return True


def _check_categories(asked: Any, schema: Schema) -> None:
    for j in sorted(categorical_positions(asked, schema.heading)):
        if schema.columns[j].kind != "category":
            raise ValueError(
                "A fitted model cannot go on training after categorical_features changed: "
                f"{schema.names[j]!r} was not a category. Change it back, or fit a clone."
            )
