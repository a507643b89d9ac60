"""Features that a table already holds: its numbers and dates, and what else categories give."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.stored import require_sound, take
from gbtrees.data.table import Table
from gbtrees.features.block import FeatureRows, NewFeatures, threshold_in
from gbtrees.features.edges import sparse_edges
from gbtrees.features.expressions import Expression, Expressions
from gbtrees.features.formulas import FormulaWriter, ListedBlock, definitions_of, take_columns
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import TEXT, VALUE

QUANTITIES = ("number", "datetime", "duration")  # the kinds of column that have an order


class Values(ListedBlock):
    """Columns of numbers, dates or durations, as they stand."""

    kind = "values"
    keeps_order = True
    is_blank_with_column = True

    @classmethod
    def learn(cls, rows: FeatureRows) -> list[NewFeatures]:
        is_used = [column.kind in QUANTITIES and not column.is_id for column in rows.schema.columns]
        block = cls(np.flatnonzero(is_used))
        if all(is_used) and (matrix := rows.sparse_sample) is not None:
            return [NewFeatures(block, sparse_edges(matrix, rows.max_bins))]
        return [block.with_edges(rows)]

    def write_formulas(self, writer: FormulaWriter) -> Array:
        return definitions_of(VALUE, writer.places(self.columns))

    def compute(self, schema: Schema, feature: int, columns: Array) -> Array:
        return columns[0]

    def values_of_some(self, table: Table, features: slice, rows: Array | slice) -> Array:
        return table.columns(self.columns[features].tolist(), rows)

    def express(self, ops: Expressions, chosen: Array) -> Expression:
        return ops.columns(self.columns[chosen])

    def threshold(self, schema: Schema, feature: int, edge: float, edges: Array) -> tuple[Any, str]:
        return threshold_in(schema.columns[self.columns[feature]], edge, edges)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema) -> Self:
        return cls(take_columns(arrays, "columns", schema, QUANTITIES))


@dataclass(frozen=True, eq=False)
class FurtherFloats(ListedBlock):
    """Floats that a table holds for a category, beside its code."""

    is_blank_with_column = True

    places: Array  # int64: the row of a table's block

    @staticmethod
    @abstractmethod
    def places_in(schema: Schema) -> dict[int, range]:
        """Return where in a table the floats of this kind are, by column."""

    @classmethod
    def learn(cls, rows: FeatureRows) -> list[NewFeatures]:
        by_column = cls.places_in(rows.schema).items()
        block = cls.of([(column, place) for column, places in by_column for place in places])
        return [block.with_edges(rows)]

    def reads(self, feature: int) -> tuple[int, ...]:
        return (int(self.places[feature]),)

    def can_be_blank_alone(self) -> Array:
        return np.ones(len(self), bool)  # such as the first number in a text that has none

    def write_formulas(self, writer: FormulaWriter) -> Array:
        return definitions_of(TEXT, self.columns, writer.places(self.places))

    def express(self, ops: Expressions, chosen: Array) -> Expression:
        return ops.columns(self.places[chosen])

    def output(self, schema: Schema, feature: int) -> int:
        """Return which of its column's floats of this kind a feature is."""
        return int(self.places[feature]) - self.places_in(schema)[self.columns[feature]].start

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema) -> Self:
        columns = take_columns(arrays, "columns", schema, ["category"])
        places = take(arrays, "places", "int64", columns.shape)
        for column, place in zip(columns.tolist(), places.tolist(), strict=True):
            is_sound = place in cls.places_in(schema).get(column, ())
            require_sound(is_sound, f"a feature of {cls.kind} has a source out of range")
        return cls(columns, places)


class CellNumbers(FurtherFloats):
    """The number in a category's text, or the items of a vector."""

    kind = "numbers"

    @staticmethod
    def places_in(schema: Schema) -> dict[int, range]:
        return schema.number_places

    def describe(self, schema: Schema, feature: int) -> str:
        column = schema.columns[self.columns[feature]]
        if column.vector_length:
            return f"{column.name}[{self.output(schema, feature)}]"
        return f"number in {column.name}"


class TextOutputs(FurtherFloats):
    """The numbers that a column's text model gives: its scores, its flags and its sizes."""

    kind = "text"

    @staticmethod
    def places_in(schema: Schema) -> dict[int, range]:
        return schema.text_places

    @classmethod
    def learn(cls, rows: FeatureRows) -> list[NewFeatures]:
        schema = rows.schema
        used = [
            (j, place)
            for j, places in schema.text_places.items()
            for place in (places if schema.texts[j].reads_digits else places[:-1])
        ]
        return [cls.of(used).with_edges(rows)]

    def describe(self, schema: Schema, feature: int) -> str:
        (column,) = self.sources(feature)
        return schema.texts[column].names(schema.names[column])[self.output(schema, feature)]

    def condition(self, schema: Schema, feature: int, name: str, threshold: str) -> str:
        text = schema.texts[self.columns[feature]]
        is_flag = 0 <= self.output(schema, feature) - len(text.weights) < len(text.flags)
        return f"not {name}" if is_flag else super().condition(schema, feature, name, threshold)
