"""Whole numbers that may be codes, such as those of items, get the features of a category too.

The column stays a number. A *code* is a value that two training rows had, and a blank may be one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.slices import PerSlice, totals_over
from gbtrees.data.stored import require_sound, take
from gbtrees.features.block import ColumnBlock, FeatureBlock, FeatureRows, NewFeatures
from gbtrees.features.expressions import Expression, Expressions
from gbtrees.features.formulas import take_columns
from gbtrees.features.kinds.levels import group_levels
from gbtrees.features.kinds.statistic import SHARE, Statistics
from gbtrees.features.levels import BLANK_CODE, Levels
from gbtrees.ops.arrays import Array, Array1
from gbtrees.ops.runtime.kernels import kernel


def code_levels(rows: FeatureRows, column: int) -> Levels:
    """Return the rows' places among a column's codes."""
    return rows.levels((column,)).pooled(rows.support_weights, lists_every_key=False)


def code_places(codes: Array, values: Array) -> Array:
    """Return each value's place among the ascending `codes`, or the place after them."""
    values = np.where(np.isnan(values), BLANK_CODE, values)
    places = np.empty(len(values), np.int64)
    _find_places(codes, values, places)
    return places


@kernel
def _find_places(
    codes: Array1[np.float64], values: Array1[np.float64], places: Array1[np.int64]
) -> None:
    """All values take a step of a binary search before any takes the next, to be vectorised."""
    for i in range(len(values)):
        places[i] = 0
    length = len(codes)
    while length > 1:
        half = length >> 1
        for i in range(len(values)):
            places[i] += half * (codes[np.uintp(places[i] + half)] <= values[i])
        length -= half
    for i in range(len(values)):
        places[i] = places[i] if codes[np.uintp(places[i])] == values[i] else len(codes)


def express_places(codes: Array, values: Expression) -> Expression:
    """As `code_places`, for an exporter."""
    values = values.put(values.is_nan(), BLANK_CODE)
    return values.look_up(codes, np.arange(len(codes), dtype=np.int64), len(codes))


def take_codes(arrays: Mapping[str, Array]) -> Array:
    codes = take(arrays, "codes", "float64", (None,))
    require_sound((np.diff(codes) > 0).all(), "a column's codes do not ascend")
    return codes


@dataclass(frozen=True, eq=False)
class CodeTables(ColumnBlock):
    """Features that look one column's code up in a table."""

    is_of_levels = True

    column: int
    codes: Array  # float64, ascending
    tables: Array  # float32 [feature, code], with one more item for any other value

    def __len__(self) -> int:
        return len(self.tables)

    def sources(self, feature: int) -> tuple[int, ...]:
        return (self.column,)

    def compute(self, schema: Schema, feature: int, columns: Array) -> Array:
        return self.tables[feature, code_places(self.codes, columns[0])].astype(np.float64)

    def express(self, ops: Expressions, chosen: Array) -> Expression:
        places = express_places(self.codes, ops.columns([self.column]))
        return places.pick_rows(self.tables[chosen].T).astype(np.float64)

    def describe(self, schema: Schema, feature: int) -> str:
        return schema.names[self.column]

    def level_values(self, schema: Schema, feature: int) -> tuple[Array, Array]:
        origin = schema.columns[self.column].origin
        codes = self.codes.tolist()
        levels = [None if code == BLANK_CODE else str(origin + int(code)) for code in codes]
        return np.array(levels, object), self.tables[feature]

    def to_arrays(self) -> dict[str, Array]:
        columns = np.array([self.column], np.int64)
        return {"columns": columns, "codes": self.codes, "tables": self.tables}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema) -> Self:
        (column,) = take_columns(arrays, "columns", schema, ["number"]).tolist()
        codes = take_codes(arrays)
        require_sound(len(codes) and (abs(codes) <= -BLANK_CODE).all(), "a column has bad codes")
        tables = take(arrays, "tables", "float32", (None, len(codes) + 1), allows_nan=True)
        return cls(column, codes, tables)


class CodeGroups(CodeTables):
    """As `LevelGroups`."""

    kind = "code groups"
    is_set = True

    @classmethod
    def learn(cls, rows: FeatureRows) -> list[NewFeatures]:
        learned = []
        for column in sorted({*rows.entities.codes} - rows.entities.of_groups):
            keys, places = code_levels(rows, column)
            counts = totals_over(places, None, len(keys) + 1)
            counts[-1] = 0
            tables, edges = group_levels(counts, column, rows)
            learned.append(NewFeatures(cls(column, keys.astype(np.float64), tables), edges))
        return learned


@dataclass(frozen=True, eq=False)
class CodeStatistics(CodeTables):
    """The means of `Statistics`."""

    kind = "code statistics"
    reads_targets = True

    prior_weight: float = 1.0
    of_residuals: bool = False

    @classmethod
    def learn(cls, rows: FeatureRows) -> list[NewFeatures]:
        columns = [(j,) for j in rows.entities.codes if j not in rows.entities.by_sets_alone]
        return [
            NewFeatures(cls._of(block), edges[SHARE + 1 :])
            for of_residuals in rows.averages_residuals
            for block, edges in Statistics.learn_each(rows, columns, of_residuals)
        ]

    @classmethod
    def _of(cls, block: FeatureBlock) -> Self:
        assert isinstance(block, Statistics)
        return cls(
            column=block.columns[0],
            codes=block.keys.astype(np.float64),
            tables=block.statistics[SHARE + 1 :],
            prior_weight=block.prior_weight,
            of_residuals=block.of_residuals,
        )

    def for_training(self, rows: FeatureRows) -> tuple[Self, PerSlice[Array]]:
        block, values = Statistics(
            columns=(self.column,),
            keys=self.codes.astype(np.int64),
            statistics=np.vstack([0 * self.tables[0], self.tables]),
            counts=np.zeros(len(self.codes), np.float32),
            prior_weight=self.prior_weight,
            of_residuals=self.of_residuals,
        ).for_training(rows)
        return self._of(block), values.map(lambda part: part[SHARE + 1 :])

    def fits_targets(self, n_statistics: int) -> bool:
        return len(self) == n_statistics

    def to_arrays(self) -> dict[str, Array]:
        settings = np.array([self.prior_weight, self.of_residuals], np.float64)
        return super().to_arrays() | {"settings": settings}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema) -> Self:
        prior_weight, of_residuals = take(arrays, "settings", "float64", (2,)).tolist()
        require_sound(1e-6 < prior_weight < 1e6, "statistics have bad settings")
        block = super().from_arrays(arrays, schema)
        return replace(block, prior_weight=prior_weight, of_residuals=bool(of_residuals))
