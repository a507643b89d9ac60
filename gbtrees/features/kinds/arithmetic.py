"""Differences, products and ratios of two columns."""

from typing import Any, ClassVar

from gbtrees.data.libraries import sparse
from gbtrees.data.schema import Column, Schema
from gbtrees.features.feature_set import Definition, Features
from gbtrees.features.kinds.kind import FeatureKind, threshold_in
from gbtrees.ops.features import DIFFERENCE, PRODUCT, RATIO


class _OfTwoColumns(FeatureKind):
    is_blank_with_column = False
    sign: ClassVar[str]

    def sources(self, features: Features, first: int, second: int) -> tuple[int, ...]:
        return first, second

    def is_sound(self, features: Features, first: int, second: int) -> bool:
        return {first, second} <= features.plain_columns  # which are checked in their turn

    def name(self, features: Features, feature: int, shares: "sparse.csr_array") -> str:
        return f" {self.sign} ".join(map(self._operand, _operands(features, feature)))

    def _operand(self, column: Column) -> str:
        name = f"seconds of {column.name}" if column.kind == "duration" else column.name
        return f"({name} - {column.origin})" if column.origin else name


class Difference(_OfTwoColumns, code=DIFFERENCE):
    sign = "-"

    def threshold(self, features: Features, feature: int, edge: float) -> tuple[Any, str]:
        left, right = _operands(features, feature)
        unit = Column(
            "", "number" if left.kind == "number" else "duration", left.origin - right.origin
        )
        return threshold_in(unit, edge, features.edges_of(feature))

    def _operand(self, column: Column) -> str:
        return column.name


class Product(_OfTwoColumns, code=PRODUCT):
    sign = "*"


class Ratio(_OfTwoColumns, code=RATIO):
    sign = "/"


def arithmetic_of(schema: Schema, a: int, b: int) -> list[Definition]:
    """Return the features of two columns that mean something. Dates can only be subtracted."""
    kinds = schema.columns[a].kind, schema.columns[b].kind
    codes = [DIFFERENCE] * (kinds[0] == kinds[1]) + [PRODUCT, RATIO] * ("datetime" not in kinds)
    return [(code, a, b) for code in codes]


def _operands(features: Features, feature: int) -> list[Column]:
    return [features.schema.columns[j] for j in features.definitions[feature, 1:]]
