"""The distance between two numeric columns, by which one split tells whether they are equal."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from gbtrees.data.schema import Schema
from gbtrees.data.stored import require_sound
from gbtrees.features.expressions import Expression, Expressions
from gbtrees.features.formulas import FormulaWriter, ListedBlock, definitions_of, take_columns
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import DISTANCE


@dataclass(frozen=True, eq=False)
class Distances(ListedBlock):
    """Each feature is how far one of `columns` lies from one of `others`, or blank if either is."""

    kind = "distance"

    others: Array  # int64

    def sources(self, feature: int) -> tuple[int, ...]:
        return int(self.columns[feature]), int(self.others[feature])

    def write_formulas(self, writer: FormulaWriter) -> Array:
        return definitions_of(DISTANCE, writer.places(self.columns), writer.places(self.others))

    def express(self, ops: Expressions, chosen: Array) -> Expression:
        return abs(ops.columns(self.columns[chosen]) - ops.columns(self.others[chosen]))

    def describe(self, schema: Schema, feature: int) -> str:
        left, right = (schema.columns[j].name for j in self.sources(feature))
        return f"|{left} - {right}|"

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema) -> Self:
        columns = take_columns(arrays, "columns", schema, ["number"])
        others = take_columns(arrays, "others", schema, ["number"])
        require_sound(len(others) == len(columns), "a distance lacks a column")
        return cls(columns, others)
