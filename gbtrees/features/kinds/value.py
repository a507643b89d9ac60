"""A column of numbers, dates or durations, as it stands."""

from typing import Any

from gbtrees.data.schema import Schema
from gbtrees.data.slices import PerSlice
from gbtrees.data.table import Table
from gbtrees.features.feature_set import Definition, Features
from gbtrees.features.kinds.kind import FeatureKind, threshold_in
from gbtrees.ops.features import VALUE


class Value(FeatureKind, code=VALUE):
    keeps_order = True

    def of_column(self, schema: Schema, tables: PerSlice[Table], j: int) -> list[Definition]:
        return [] if schema.columns[j].kind == "category" else [(VALUE, j, 0)]

    def threshold(self, features: Features, feature: int, edge: float) -> tuple[Any, str]:
        column = features.schema.columns[features.definitions[feature, 1]]
        return threshold_in(column, edge, features.edges_of(feature))
