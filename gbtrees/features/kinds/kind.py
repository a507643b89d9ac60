"""What the rest of the package asks of a kind of feature."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from gbtrees.data.libraries import pd, sparse
from gbtrees.data.schema import Column, Schema
from gbtrees.data.slices import PerSlice
from gbtrees.data.table import Table
from gbtrees.data.units import decode, number_text, value_text
from gbtrees.features.feature_set import Definition, Features
from gbtrees.ops.arrays import Array

KINDS: dict[int, "FeatureKind"] = {}  # by code; `gbtrees.features.catalog` has them all


class FeatureKind:
    """A subclass is declared with its `code` from `gbtrees.ops.features`, which computes it.

    A feature is ``(code, first, second)``. The defaults are those of a number that is computed from
    column `first` alone, and has nothing more to store.
    """

    code: ClassVar[int]
    keeps_order: ClassVar[bool] = False  # it rises with its column, so it can be held monotone
    is_blank_with_column: ClassVar[bool] = True  # it is missing wherever its one column is
    is_of_levels: ClassVar[bool] = False  # a split on it is told as a set of levels

    def __init_subclass__(cls, code: int | None = None) -> None:
        if code is not None:
            cls.code, KINDS[code] = code, cls()

    def sources(self, features: Features, first: int, second: int) -> tuple[int, ...]:
        """Return the columns that a feature is computed from."""
        return (first,)

    def of_column(self, schema: Schema, tables: PerSlice[Table], j: int) -> list[Definition]:
        """Return the features of this kind that every model gets for column `j`."""
        return []

    def derived(self, schema: Schema, j: int) -> list[Definition]:
        """Return those that `derived_features` adds for column `j`, without a probe."""
        return []

    def store(self, features: Features, header: dict[str, Any], arrays: dict[str, Array]) -> None:
        """Add what this kind has learned to the contents of a model file."""

    def restore(
        self, features: Features, header: Mapping[str, Any], arrays: Mapping[str, Array]
    ) -> Features:
        """Return `features` with what `store` wrote. Raise ValueError if that is not sound."""
        return features

    def is_sound(self, features: Features, first: int, second: int) -> bool:
        """Return whether a feature from a file can be computed. Kernels check no bounds."""
        return column_kind(features, first) not in (None, "category")

    def name(self, features: Features, feature: int, shares: "sparse.csr_array") -> str:
        """Return a feature's name in the user's terms. `shares` are the `source_shares`."""
        return features.schema.columns[features.definitions[feature, 1]].name

    def threshold(self, features: Features, feature: int, edge: float) -> tuple[Any, str]:
        """Return the greatest value that goes left at `edge`, and that value as text."""
        return threshold_in(Column("", "number"), edge, features.edges_of(feature))

    def condition(self, features: Features, feature: int, name: str, threshold: str) -> str:
        """Return the words for the rows that go left at a threshold."""
        return f"{name} ≤ {threshold}"

    def level_values(self, features: Features, first: int, second: int) -> tuple[Array, Array]:
        """If `is_of_levels`, return the levels and their values, followed by an unseen one's."""
        raise NotImplementedError


def column_kind(features: Features, j: int) -> str | None:
    """Return the kind of column `j`, or None if there is no such column."""
    columns = features.schema.columns
    return columns[j].kind if 0 <= j < len(columns) else None


def blank_and_levels(column: Column) -> Array:
    """Return None, which stands for a blank, followed by the column's levels."""
    return np.array([None, *column.levels], object)


def threshold_in(unit: Column, edge: float, edges: Array) -> tuple[Any, str]:
    """Return one of a feature's `edges` as a value of the column `unit`, and as text."""
    if unit.kind != "number":
        time = pd.Index(decode(unit, np.array([edge])))[0]
        return time, value_text(time)
    if unit.origin and np.isfinite(edge):  # too large for a float
        whole = unit.origin + int(np.floor(edge))
        return whole, str(whole)
    return edge, _edge_text(edge, edges)


def _edge_text(edge: float, edges: Array) -> str:
    """With enough digits to tell it from its neighbours."""
    others = edges[np.isfinite(edges) & (edges != edge)]
    gap = np.abs(others / 2 - edge / 2).min(initial=abs(edge))
    digits = np.log10(abs(edge)) - np.log10(gap) + 2 if np.isfinite(edge) and edge and gap else 0
    return number_text(edge, min(max(int(digits), 4), 17))
