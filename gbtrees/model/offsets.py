"""The columns that gave a model its offsets in training, and that give them again in prediction."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.disk.sources import is_source
from gbtrees.data.errors import Cell, DataError
from gbtrees.data.inputs.arguments import Reader
from gbtrees.data.inputs.containers import open_container
from gbtrees.data.libraries import is_pandas
from gbtrees.data.schema import Column, Schema
from gbtrees.ops.arrays import Array
from gbtrees.tasks.task import Task


class OffsetColumn(NamedTuple):
    """A column of the user's that is added to the raw prediction, or whose logarithm is."""

    name: str
    role: str  # "offset" or "exposure"

    @property
    def is_exposure(self) -> bool:
        return self.role == "exposure"

    @property
    def column(self) -> Column:
        return Column(self.name, "number")


def offset_columns(task: Task) -> list[OffsetColumn]:
    """Return those that the model was trained with. Offsets that came as an array have none."""
    roles = ("offset", "exposure")
    return [OffsetColumn(name, role) for role in roles for name in task.roles.get(role, ())]


def read_offset_columns(X: Any, columns: list[OffsetColumn], owner: str) -> Array:
    """Return the offset of each row of `X`, or raise ValueError. `owner` is the estimator."""
    return np.sum([_read(X, column, owner) for column in columns], axis=0)


def _read(X: Any, source: OffsetColumn, owner: str) -> Array:
    try:
        if not _has_names(X):
            raise ValueError("X has no names for its columns.")
        values = Reader(owner).read(X, Schema((source.column,), named=True)).column(0)
    except DataError:
        raise
    except ValueError as error:
        raise ValueError(
            f"The model was trained with the {source.role} column {source.name!r}, so X needs it. "
            f"Or pass offset, which is 0 for none. {error}"
        ) from None
    is_sound = np.isfinite(values) & ((values > 0) | (not source.is_exposure))
    if not is_sound.all():
        row = int(is_sound.argmin())
        raise DataError(
            f"The {source.role} column {source.name!r} holds ",
            Cell(row, "a blank" if np.isnan(values[row]) else f"{values[row]:g}"),
            ".",
            remedy=f"It must be a finite number{' above 0' if source.is_exposure else ''}.",
            column=source.name,
        )
    return np.log(values) if source.is_exposure else values


def _has_names(X: Any) -> bool:
    is_one_row = isinstance(X, Mapping) or is_pandas(X, "Series")
    if is_one_row or (isinstance(X, list | tuple) and isinstance(X[0], Mapping)):
        return True
    return is_source(X) or any(isinstance(x, str) for x in open_container(X).labels or ())
