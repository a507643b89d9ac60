"""What every explanation starts from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, Self

import numpy as np

from gbtrees.backends.dask.partitions import in_memory
from gbtrees.data.inputs.arguments import Reader, RowArguments
from gbtrees.data.schema import Schema
from gbtrees.data.table import Table
from gbtrees.model.cores import count_threads
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.tasks.task import Task


@dataclass(frozen=True)
class ExplainedModel:
    """A model, and the settings by which its estimator reads rows."""

    model: Model
    task: Task  # the model's, but perhaps turned to the first of two classes
    reader: Reader
    n_jobs: Any
    more_parameters: dict[str, Any]  # that do not shape the model, but its scores
    chosen: int | None = None  # the place among `outputs` of the one that the user named
    is_of_predictions: bool = False  # `outputs` label those, and not the logits

    @property
    def name(self) -> str:
        return self.reader.owner

    @property
    def parameters(self) -> dict[str, Any]:
        """The parameters, with every "auto" resolved."""
        return {**self.task.settings, **vars(self.model.record.parameters), **self.more_parameters}

    @property
    def group_position(self) -> int | None:
        """The position of a column of groups that `X` may have besides the model's."""
        column = self.reader.group_column
        return int(column) if isinstance(column, int | np.integer) else None

    def count_threads(self) -> int:
        return count_threads(self.n_jobs)

    def read(self, X: Any) -> Table:
        return self.reader.read(in_memory(X), self.schema)

    def check_scored(self, X: Any, y: Any, offset: Any) -> None:
        """Check rows whose targets will be compared with their predictions."""
        RowArguments(X, y, offset=offset).require_same_order()
        self.model.require_offset(offset)

    @property
    def schema(self) -> Schema:
        return self.model.features.schema

    @property
    def outputs(self) -> list[Any]:
        return self.task.outputs if not self._shows_mean else ["mean"]

    @property
    def _shows_mean(self) -> bool:
        return self.is_of_predictions and bool(self.task.output.parameter_names)

    def predict(self, table: Table, offset: Any = None) -> Array:
        """Return ``[row, output]``."""
        offsets = self.task.read_offsets(offset, table.n_rows)
        raw = self.model.raw(table, offsets, self.count_threads())
        return self.task.respond(self.task.sign * raw)

    def compare(self, X: Any, y: Any, offset: Any) -> tuple[Array, Array]:
        """Return what is predicted and what was observed, both ``[row, output]``."""
        self.check_scored(X, y, offset)
        table = self.read(X)
        return self.predict(table, offset), self.task.observe(y, table.n_rows)

    def showing(self, output: Any) -> Self:
        """With the label `output` chosen, unless that is None."""
        if output is None:
            return self
        if output not in (labels := self.outputs if self._shows_mean else self.task.labels):
            raise ValueError(f"output must be one of {_listed(labels)}; found {output!r}.")
        task = self.task if output in self.outputs else self.task._replace(sign=-1)
        turned = replace(self, task=task)
        return replace(turned, chosen=turned.outputs.index(output))

    def showing_prediction(self, output: Any = None) -> Self:
        """As `showing`, for a picture of predictions. A distribution's parameters give one."""
        return replace(self, is_of_predictions=True).showing(output)

    def pick_outputs(self, most: int) -> list[int]:
        """Return the chosen one, or else all, if a picture has room for them."""
        if self.chosen is not None:
            return [self.chosen]
        if len(self.outputs) > most:
            raise ValueError(
                f"This plot has no room for all {len(self.outputs)} outputs. Pass one as output=: "
                f"{_listed(self.outputs)}."
            )
        return list(range(len(self.outputs)))

    def find_column(self, column: Any) -> int:
        names = self.schema.names
        if not isinstance(column, str):
            return check_position("column", column, len(names))
        if column not in names:
            close = get_close_matches(column, names, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It has {_listed(names)}."
            raise ValueError(f"{self.name} has no column {column!r}. {hint}")
        return names.index(column)


def check_position(name: str, value: Any, length: int) -> int:
    """Return `value` as an index from the start. A negative one counts from the end."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a position from 0 to {length - 1}; found {value!r}.")
    if not -length <= value < length:
        raise ValueError(f"{name} must be a position from 0 to {length - 1}; found {value}.")
    return int(value) % length


def _listed(labels: Sequence[Any], most: int = 20) -> str:
    return ", ".join(map(repr, labels[:most])) + (", ..." if len(labels) > most else "")
