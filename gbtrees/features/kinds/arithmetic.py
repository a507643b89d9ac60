"""Differences, products and ratios of two columns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gbtrees.data.schema import Column, Schema
from gbtrees.data.stored import require_sound, take
from gbtrees.features.block import threshold_in
from gbtrees.features.expressions import Expression, Expressions, express_by_group
from gbtrees.features.formulas import FormulaWriter, ListedBlock, definitions_of, take_columns
from gbtrees.features.kinds.columns import QUANTITIES
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import DIFFERENCE, PRODUCT, RATIO

_SIGNS = {DIFFERENCE: "-", PRODUCT: "*", RATIO: "/"}


@dataclass(frozen=True, eq=False)
class Arithmetic(ListedBlock):
    """Each feature is one of `columns` less, times or over one of `others`."""

    kind = "arithmetic"

    others: Array  # int64
    operators: Array  # int64
    fills: Array  # float64 [feature, 2]: what each operand counts as where it is blank, or NaN

    @classmethod
    def of_pairs(cls, schema: Schema, pairs: Iterable[tuple[int, int]]) -> Self:
        """Return those features of the pairs that mean something. Dates are only subtracted."""
        features = []
        for left, right in pairs:
            kinds = {schema.columns[left].kind, schema.columns[right].kind}
            if len(kinds) == 1:
                features.append((left, right, DIFFERENCE))
            if "datetime" not in kinds:
                features += [(left, right, PRODUCT), (left, right, RATIO)]
        columns, others, operators = np.array(features, np.int64).reshape(-1, 3).T.copy()
        return cls(columns, others, operators, fills=np.full((len(features), 2), np.nan))

    def with_fills(self, means: Array, divisors: Array) -> Self:
        """Return this block, given what a blank in each column counts as, and as a divisor."""
        rights = np.where(self.operators == RATIO, divisors[self.others], means[self.others])
        return replace(self, fills=np.column_stack([means[self.columns], rights]))

    def sources(self, feature: int) -> tuple[int, ...]:
        return int(self.columns[feature]), int(self.others[feature])

    def can_be_blank_alone(self) -> Array:
        return self.operators == RATIO  # 0 over 0

    def write_formulas(self, writer: FormulaWriter) -> Array:
        lefts = writer.places(self.columns)
        rights = writer.places(self.others)
        writer.fills[lefts, 0] = self.fills[:, 0]
        writer.fills[rights, np.where(self.operators == RATIO, 1, 0)] = self.fills[:, 1]
        return definitions_of(self.operators, lefts, rights)

    def express(self, ops: Expressions, chosen: Array) -> Expression:
        def express_operator(operator: int, has_operator: Array) -> Expression:
            block = self.select(chosen[has_operator])
            left = ops.columns(block.columns)
            left = left.put(left.is_nan(), block.fills[:, 0])
            right = ops.columns(block.others)
            right = right.put(right.is_nan(), block.fills[:, 1])
            if operator == RATIO:  # -0.0 is zero too, and an optimiser would drop a `+ 0.0`
                return left / right.put(right.equals(0), 0)
            return left - right if operator == DIFFERENCE else left * right

        return express_by_group(ops, self.operators[chosen], express_operator)

    def describe(self, schema: Schema, feature: int) -> str:
        operator = self.operators[feature]
        names = [_operand_name(schema.columns[j], operator) for j in self.sources(feature)]
        return f" {_SIGNS[operator]} ".join(names)

    def threshold(self, schema: Schema, feature: int, edge: float, edges: Array) -> tuple[Any, str]:
        if self.operators[feature] != DIFFERENCE:
            return super().threshold(schema, feature, edge, edges)
        left, right = (schema.columns[j] for j in self.sources(feature))
        origin = left.origin - right.origin
        unit = Column("", "number" if left.kind == "number" else "duration", origin=origin)
        return threshold_in(unit, edge, edges)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema) -> Self:
        columns = take_columns(arrays, "columns", schema, QUANTITIES)
        others = take_columns(arrays, "others", schema, QUANTITIES)
        operators = take(arrays, "operators", "int64", columns.shape)
        is_sound = len(others) == len(columns) and np.isin(operators, list(_SIGNS)).all()
        require_sound(is_sound, "an operator is out of range")
        fills = take(arrays, "fills", "float64", (len(columns), 2), allows_nan=True)
        return cls(columns, others, operators, fills)


def _operand_name(column: Column, operator: int) -> str:
    if operator == DIFFERENCE:
        return column.name
    name = f"seconds of {column.name}" if column.kind == "duration" else column.name
    return f"({name} - {column.origin})" if column.origin else name
