"""The blocks that one kernel computes together, which keeps the prediction of one row quick."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.stored import require_sound, take
from gbtrees.features.block import ColumnBlock
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import ENCODER, Formulas, compute_features


class FormulaWriter:
    """Collects the tables of `Formulas`, for a block that holds all `columns` or only some."""

    def __init__(self, schema: Schema, columns: Sequence[int] | None = None) -> None:
        self.schema = schema
        self._columns = columns
        width = len(schema.columns if columns is None else columns)
        self.origins = np.zeros(width)
        self.fills = np.full((width, 2), np.nan)
        self._encoders: list[tuple[Any, ...]] = []
        self._keys = [np.empty(0, np.int64)]
        self._statistics = [np.empty(0, np.float32)]
        self._tables = [np.empty(0, np.float32)]

    def places(self, columns: Any) -> Array:
        """Return where some columns are in the block."""
        if self._columns is None:
            return np.asarray(columns)
        return np.equal.outer(columns, self._columns).argmax(axis=-1)

    def add_encoder(self, columns: Array, factors: Array, keys: Array, statistics: Array) -> int:
        """Add a table of statistics by key, and return its number."""
        first_key = sum(map(len, self._keys))
        first_value = sum(map(len, self._statistics))
        self._encoders.append((columns, factors, first_key, len(keys), first_value))
        self._keys.append(keys)
        self._statistics.append(statistics.ravel())
        return len(self._encoders) - 1

    def add_table(self, table: Array) -> int:
        """Add a table of values by level, and return its number."""
        self._tables.append(table)
        return len(self._tables) - 2

    def finish(self, definitions: Array) -> Formulas:
        return Formulas(
            definitions=definitions,
            origins=self.origins,
            encoders=np.array(self._encoders, ENCODER),
            keys=np.concatenate(self._keys),
            statistics=np.concatenate(self._statistics),
            fills=self.fills,
            table_starts=np.cumsum([len(table) for table in self._tables], dtype=np.int64),
            tables=np.concatenate(self._tables),
        )


def definitions_of(code: Any, first: Any, second: Any = 0) -> Array:
    """Return the rows of `Formulas.definitions`. Each argument is a number, or one for each."""
    return np.column_stack(np.broadcast_arrays(code, first, second)).astype(np.int32)


class KernelBlock(ColumnBlock):
    """A block whose formula is in `gbtrees.ops.features`."""

    @abstractmethod
    def write_formulas(self, writer: FormulaWriter) -> Array:
        """Add this block's tables to `writer`, and return its features' definitions."""

    def compute(self, schema: Schema, feature: int, columns: Array) -> Array:
        writer = FormulaWriter(schema, self.reads(feature))
        formulas = writer.finish(self.write_formulas(writer))
        values = np.empty((1, columns.shape[1]))
        compute_features(formulas, np.array([feature], np.int64), columns, values)
        return values[0]


@dataclass(frozen=True, eq=False)
class ListedBlock(KernelBlock):
    """A block in which every field is an array with an item for each feature."""

    columns: Array  # int64: the column that each is computed from, or the first of them

    def __len__(self) -> int:
        return len(self.columns)

    def sources(self, feature: int) -> tuple[int, ...]:
        return (int(self.columns[feature]),)

    def describe(self, schema: Schema, feature: int) -> str:
        return schema.columns[self.columns[feature]].name

    def compute(self, schema: Schema, feature: int, columns: Array) -> Array:
        return KernelBlock.compute(self.select(np.array([feature])), schema, 0, columns)

    def select(self, chosen: Array) -> Self:
        return replace(self, **{name: array[chosen] for name, array in self.to_arrays().items()})

    def joined(self, other: Any) -> Self | None:
        pairs = zip(self.to_arrays().values(), other.to_arrays().values(), strict=True)
        return type(self)(*map(np.concatenate, pairs))

    @classmethod
    def of(cls, features: Sequence[tuple[int, ...]]) -> Self:
        """Return the block of some features, each given as its whole-number fields."""
        return cls(*np.array(features, np.int64).reshape(-1, len(fields(cls))).T.copy())


def take_columns(
    arrays: Mapping[str, Array], name: str, schema: Schema, kinds: Sequence[str]
) -> Array:
    """Return a stored array of columns' positions, if each column is of one of the `kinds`."""
    columns = take(arrays, name, "int64", (None,))
    is_allowed = np.full(schema.n_columns, "number" in kinds)
    is_allowed[list(schema.described)] = [c.kind in kinds for c in schema.described.values()]
    is_sound = len(columns) and 0 <= columns.min() <= columns.max() < len(is_allowed)
    is_sound = is_sound and is_allowed[columns].all()
    require_sound(is_sound, "a feature has a source out of range")
    return columns
