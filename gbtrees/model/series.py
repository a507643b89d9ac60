"""The series of a panel, such as its shops, or its pairs of a shop and a product."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.stored import require_sound
from gbtrees.data.table import Table
from gbtrees.features.expressions import Expression, Expressions
from gbtrees.ops.arrays import Array

Label = str | float  # a level of a category, or a whole number


@dataclass(frozen=True, eq=False)
class Series:
    """The series of a panel: some combinations of the values of a few columns.

    They are numbered in order. Every combination that is not listed has the number after the last.
    """

    columns: tuple[int, ...] = ()
    levels: tuple[tuple[Label, ...], ...] = ()  # of each series

    def __len__(self) -> int:
        return len(self.levels)

    def places(self, table: Table) -> Array:
        """Return each row's series."""
        keys = np.zeros(table.n_rows, np.int64)
        for column, known in zip(self.columns, self._floats(table.schema), strict=True):
            keys = keys * (len(known) + 1) + _find(table.column(column), known)
        return _find(keys, self._keys) if self.columns else keys

    def express(self, ops: Expressions, zeros: Expression) -> Expression:
        """Return `places` for an exporter. `zeros` is an integer for each row."""
        keys = zeros
        for column, known in zip(self.columns, self._floats(ops.schema), strict=True):
            digits = ops.columns([column]).look_up(known, np.arange(len(known)), len(known))
            keys = keys * (len(known) + 1) + digits
        return keys.look_up(self._keys, np.arange(len(self)), len(self)) if self.columns else keys

    def to_data(self) -> dict[str, Any]:
        return {"columns": self.columns, "series": self.levels}

    @classmethod
    def from_data(cls, data: Any, schema: Schema) -> Self:
        series = cls(tuple(data["columns"]), tuple(map(tuple, data["series"])))
        is_sound = (
            all(is_column(column, schema) for column in series.columns)
            and all(len(levels) == len(series.columns) for levels in series.levels)
            and bool(series.levels) == bool(series.columns)
            and all(np.isfinite(floats).all() for floats in series._floats(schema))
        )
        require_sound(is_sound, "its series do not fit its columns")
        return series

    def _floats(self, schema: Schema) -> list[Array]:
        """Return, for each column, the floats that a table has for its distinct levels."""
        floats = []
        for column, levels in zip(self.columns, self._distinct, strict=True):
            if schema.columns[column].kind == "category":
                levels = [schema.columns[column].level_codes[level] for level in levels]
            floats.append(np.array(levels, np.float64))
        return floats

    @cached_property
    def _distinct(self) -> list[list[Any]]:
        return [sorted(set(levels)) for levels in zip(*self.levels, strict=True)]

    @cached_property
    def _keys(self) -> Array:
        """Each series' places among the levels of its columns, as the digits of one number."""
        keys = np.zeros(len(self), np.int64)
        for levels, distinct in zip(zip(*self.levels, strict=True), self._distinct, strict=True):
            digits = {level: digit for digit, level in enumerate(distinct)}
            keys = keys * (len(distinct) + 1) + np.array([digits[level] for level in levels])
        return keys


def is_column(position: Any, schema: Schema) -> bool:
    """Return whether a value from a file is the position of a column."""
    return type(position) is int and 0 <= position < len(schema.columns)


def _find(values: Array, known: Array) -> Array:
    """Return each value's place among the `known` ones, or their number if it is not there."""
    order = known.argsort()
    places = order[known[order].searchsorted(values).clip(max=len(known) - 1)]
    return np.where(known[places] == values, places, len(known))
