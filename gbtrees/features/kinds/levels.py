"""Features of a category's level alone: indicators, ranks in an order, and groups of levels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from gbtrees.data.schema import MISSING, UNSEEN, Column, Schema
from gbtrees.data.slices import totals_over
from gbtrees.data.stored import require_sound, take
from gbtrees.data.table import Table
from gbtrees.features.block import FeatureRows, FeatureSettings, NewFeatures
from gbtrees.features.edges import edges_of
from gbtrees.features.expressions import Expression, Expressions
from gbtrees.features.formulas import (
    FormulaWriter,
    KernelBlock,
    ListedBlock,
    definitions_of,
    take_columns,
)
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import INDICATOR, LEVELS, RANK

_FIRST_LEVEL = -int(UNSEEN)  # in a table by level, the unseen and the blank come first


def large_categories(schema: Schema, settings: FeatureSettings) -> list[int]:
    """Return the columns that have too many levels for indicators, and no order."""
    return [
        j
        for j, column in enumerate(schema.columns)
        if len(column.levels) > settings.most_indicators and not column.order
    ]


def group_levels(counts: Array, column: int, rows: FeatureRows) -> tuple[Array, list[Array]]:
    """Return tables ``[feature, level]`` that give common levels their groups, and their edges."""
    commonest = np.argsort(-counts, kind="stable")
    commonest = commonest[: rows.settings.most_group_features * rows.max_bins]
    fewest_rows = 2 if column in rows.entities.by_sets_alone else rows.settings.fewest_group_rows
    commonest = commonest[counts[commonest] >= fewest_rows]
    n_features = -(-len(commonest) // rows.max_bins) if len(commonest) > 1 else 0
    level_chunks = np.array_split(commonest, n_features) if n_features else []
    tables = np.full((n_features, len(counts)), np.nan, np.float32)
    for table, chunk in zip(tables, level_chunks, strict=True):
        table[chunk] = 1 + np.arange(len(chunk))
    return tables, [group_edges(len(chunk)) for chunk in level_chunks]


def blank_and_levels(column: Column) -> Array:
    """Return None, which stands for a blank, followed by the column's levels."""
    return np.array([None, *column.levels], object)


def level_places(table: Table, column: int) -> Array:
    """Return each row's place in a table by level: its code, counted from `UNSEEN`."""
    return (table.column(column) - UNSEEN).astype(np.int32)


def group_edges(n_groups: int) -> Array:
    """Return the edges with which each group, counted from 1, is its own bucket."""
    return np.arange(1, n_groups) + 0.5


def _count_levels(rows: FeatureRows, column: int) -> Array:
    n_places = _FIRST_LEVEL + len(rows.schema.columns[column].levels)
    return totals_over(rows.tables.map(level_places, column), None, n_places)


@dataclass(frozen=True, eq=False)
class Indicators(ListedBlock):
    """Whether a category of few levels has one of them."""

    kind = "indicators"
    is_of_levels = True
    is_blank_with_column = True

    codes: Array  # int64: of the level, or `MISSING` for an indicator of blanks

    @classmethod
    def learn(cls, rows: FeatureRows) -> list[NewFeatures]:
        indicators = []
        for j, column in enumerate(rows.schema.columns):
            if column.kind != "category" or column.is_id or column.order:
                continue
            if len(column.levels) > rows.settings.most_indicators:
                continue
            n_unseen, n_missing = _count_levels(rows, j)[:_FIRST_LEVEL]
            codes = range(int(MISSING) if n_missing or not column.levels else 0, len(column.levels))
            if len(codes) == 2 and not n_unseen:  # one indicator tells the two apart
                codes = codes[1:]
            indicators += [(j, code) for code in codes]
        return [cls.of(indicators).with_edges(rows)]

    def write_formulas(self, writer: FormulaWriter) -> Array:
        return definitions_of(INDICATOR, writer.places(self.columns), self.codes)

    def express(self, ops: Expressions, chosen: Array) -> Expression:
        codes = ops.columns(self.columns[chosen])
        is_unknown = codes < np.minimum(self.codes[chosen], 0)
        return codes.equals(self.codes[chosen]).astype(np.float64).put(is_unknown, np.nan)

    def level_values(self, schema: Schema, feature: int) -> tuple[Array, Array]:
        levels = blank_and_levels(schema.columns[self.columns[feature]])
        codes = np.append(np.arange(MISSING, len(levels) - 1), UNSEEN)
        return levels, self.compute(schema, feature, codes[None])

    def relevelled(self, old: Schema, new: Schema, moves: Mapping[int, Array]) -> Self:
        codes = self.codes.copy()
        for column, move in moves.items():
            codes[self.columns == column] = move[codes[self.columns == column] + 1] - 1
        return replace(self, codes=codes)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema) -> Self:
        columns = take_columns(arrays, "columns", schema, ["category"])
        codes = take(arrays, "codes", "int64", columns.shape)
        n_levels = [len(schema.columns[column].levels) for column in columns]
        is_sound = ((codes >= MISSING) & (codes < n_levels)).all()
        require_sound(is_sound, "an indicator has a level out of range")
        return cls(columns, codes)


@dataclass(frozen=True, eq=False)
class LevelTables(KernelBlock):
    """Features that look one column's level up in a table."""

    code: ClassVar[int]  # of the kernel
    is_of_levels = True

    column: int
    tables: Array  # float32 [feature, place]: see `level_places`

    def __len__(self) -> int:
        return len(self.tables)

    def sources(self, feature: int) -> tuple[int, ...]:
        return (self.column,)

    def write_formulas(self, writer: FormulaWriter) -> Array:
        numbers = [writer.add_table(table) for table in self.tables]
        return definitions_of(self.code, writer.places(self.column), numbers)

    def express(self, ops: Expressions, chosen: Array) -> Expression:
        places = ops.columns([self.column]).astype(np.int64) + _FIRST_LEVEL
        return places.pick_rows(self.tables[chosen].T).astype(np.float64)

    def describe(self, schema: Schema, feature: int) -> str:
        return schema.names[self.column]

    def level_values(self, schema: Schema, feature: int) -> tuple[Array, Array]:
        return blank_and_levels(schema.columns[self.column]), np.roll(self.tables[feature], -1)

    def relevelled(self, old: Schema, new: Schema, moves: Mapping[int, Array]) -> Self:
        if self.column not in moves:
            return self
        # A new level starts as the unseen do.
        n_places = _FIRST_LEVEL + len(new.columns[self.column].levels)
        tables = self.tables[:, :1].repeat(n_places, axis=1)
        tables[:, moves[self.column] + 1] = self.tables[:, 1:]
        return replace(self, tables=tables)

    def to_arrays(self) -> dict[str, Array]:
        return {"columns": np.array([self.column], np.int64), "tables": self.tables}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema) -> Self:
        (column,) = take_columns(arrays, "columns", schema, ["category"]).tolist()
        n_places = _FIRST_LEVEL + len(schema.columns[column].levels)
        return cls(column, take(arrays, "tables", "float32", (None, n_places), allows_nan=True))


class Ranks(LevelTables):
    """The place of a level in its column's declared order."""

    kind = "ranks"
    code = RANK
    keeps_order = True
    is_blank_with_column = True

    @classmethod
    def learn(cls, rows: FeatureRows) -> list[NewFeatures]:
        return [cls._of(rows, j) for j, column in enumerate(rows.schema.columns) if column.order]

    @classmethod
    def _of(cls, rows: FeatureRows, j: int) -> NewFeatures:
        """A level with no rows gets a bucket too, which goes with either neighbour at a split."""
        column = rows.schema.columns[j]
        ranks = {level: rank for rank, level in enumerate(column.order, 1)}
        table = np.full(_FIRST_LEVEL + len(column.levels), np.nan)
        table[_FIRST_LEVEL:] = [ranks.get(level, np.nan) for level in column.levels]
        edges = group_edges(len(ranks))
        if len(ranks) > rows.max_bins:
            counts = _count_levels(rows, j)
            repeats = np.ceil(counts * min(1e5 / counts.sum(), 1)).astype(np.int64)
            edges = edges_of(table.repeat(repeats), rows.max_bins)
        return NewFeatures(cls(j, table[None].astype(np.float32)), [edges])


class LevelGroups(LevelTables):
    """Levels in buckets that have no order, which trees split by sets.

    A bucket is one byte, so a column of many levels needs several features, the commonest levels
    first. In each of them a level has a bucket of its own, or counts as missing.
    """

    kind = "groups"
    code = LEVELS
    is_set = True

    @classmethod
    def learn(cls, rows: FeatureRows) -> list[NewFeatures]:
        learned = []
        for column in large_categories(rows.schema, rows.settings):
            if column in rows.entities.of_groups:  # no held-out row would be in any set
                continue
            counts = _count_levels(rows, column)
            counts[0] = 0  # a blank counts as a level, and the unseen do not
            tables, edges = group_levels(counts, column, rows)
            learned.append(NewFeatures(cls(column, tables), edges))
        return learned
