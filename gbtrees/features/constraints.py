"""Monotone and interaction constraints: from the user's columns to the features made of them."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from numbers import Real
from typing import Any

import numpy as np

from gbtrees.data.accepts import is_listing
from gbtrees.data.inputs.matching import column_positions
from gbtrees.data.schema import Schema
from gbtrees.features.feature_set import FeatureSet
from gbtrees.ops.arrays import Array

_GROUP_SIZES = {"no_interactions": 1, "pairwise": 2}
_MAX_GROUP_BITS = 1 << 29  # groups times columns


@dataclass(frozen=True)
class Constraints:
    """What the user's `monotonic_cst` and `interaction_cst` ask of the columns."""

    directions: tuple[int, ...] = ()  # by column; empty for none
    groups: tuple[tuple[int, ...], ...] = ()  # of columns, covering them all; empty for none

    def may_combine(self, columns: Sequence[int]) -> bool:
        """Return whether a feature may be derived from these columns."""
        if self.directions and any(self.directions[j] for j in columns):
            return False
        return not self.groups or np.bitwise_and.reduce(self._bits[list(columns)]).any()

    def feature_directions(self, features: FeatureSet) -> Array:
        """Return each feature's direction. A constrained column feeds none but its own value."""
        if not self.directions:
            return np.empty(0, np.int8)
        directions = np.zeros(len(features), np.int8)
        for feature in np.flatnonzero(features.mask(lambda block: block.keeps_order)):
            directions[feature] = self.directions[features.sources[feature][0]]
        return directions

    def feature_groups(self, features: FeatureSet) -> Array:
        """Return the bits of each feature's groups: those that hold all of its source columns."""
        if not self.groups:
            return np.empty((0, 0), np.int64)
        sources = features.source_shares()
        return np.bitwise_and.reduceat(self._bits[sources.indices], sources.indptr[:-1])

    @cached_property
    def _bits(self) -> Array:
        n_columns = max(map(max, self.groups)) + 1
        bits = np.zeros((n_columns, -(-len(self.groups) // 64)), np.uint64)
        for i, group in enumerate(self.groups):
            bits[list(group), i // 64] |= np.uint64(1 << i % 64)
        return bits.view(np.int64)


def read_constraints(
    monotonic: Any, interactions: Any, schema: Schema, n_outputs: int
) -> Constraints:
    """From `monotonic_cst` and `interaction_cst`, which mean what they do in scikit-learn.

    The quantiles of one target count as one of the `n_outputs`.
    """
    directions = [] if monotonic is None else _read_directions(monotonic, schema)
    for direction, column in zip(directions, schema.columns if directions else (), strict=False):
        if direction and column.kind == "category" and not column.order:
            raise ValueError(
                f"monotonic_cst constrains {column.name!r}, but that is a category, whose levels "
                "have no order. Make it an ordered pandas Categorical, or convert it to numbers."
            )
    if any(directions) and n_outputs > 1:
        raise ValueError(
            f"monotonic_cst needs a single output, but this model has {n_outputs}: several "
            "classes, targets or parameters of a distribution. Fit a model for each."
        )
    groups = () if interactions is None else _read_groups(interactions, schema)
    return Constraints(tuple(directions) if any(directions) else (), groups)


def monotone_columns(monotonic: Any, schema: Schema) -> list[int]:
    """Return the columns to which `monotonic_cst` gives a direction."""
    return [] if monotonic is None else np.flatnonzero(_read_directions(monotonic, schema)).tolist()


def _read_directions(given: Any, schema: Schema) -> list[int]:
    if isinstance(given, Mapping):
        positions = column_positions(given, schema.heading, "monotonic_cst")
        by_position = dict(zip(positions, given.values(), strict=True))
        given = [by_position.get(j, 0) for j in range(len(schema.columns))]
    is_by_name = any(isinstance(key, str) for key in getattr(given, "keys", tuple)())  # a Series
    is_by_position = is_listing(given) and not (is_by_name or isinstance(given, Set))
    values = list(given) if is_by_position else []
    if len(values) != len(schema.columns):
        raise ValueError(
            "monotonic_cst must be a dict by column, or a list with a value for each of the "
            f"{len(schema.columns)} columns; found {given!r}."
        )
    for column, value in zip(schema.columns, values, strict=True):
        if not (isinstance(value, Real) and value in (-1, 0, 1)):
            raise ValueError(
                f"monotonic_cst must be -1, 0 or 1, but is {value!r} for {column.name!r}."
            )
    return [int(value) for value in values]


def _read_groups(given: Any, schema: Schema) -> tuple[tuple[int, ...], ...]:
    """Columns that no group lists form one more."""
    n_columns = len(schema.columns)
    if isinstance(given, str) and given in _GROUP_SIZES:
        size = min(_GROUP_SIZES[given], n_columns)
        if n_columns ** (size + 1) // size > _MAX_GROUP_BITS:
            raise ValueError(f"{n_columns} columns are too many for interaction_cst={given!r}.")
        return tuple(combinations(range(n_columns), size))
    if isinstance(given, Mapping) or not (is_listing(given) and all(map(is_listing, given))):
        raise ValueError(
            'interaction_cst must be "pairwise", "no_interactions", or a list of lists of columns; '
            f"found {given!r}."
        )
    groups = [set(column_positions(group, schema.heading, "interaction_cst")) for group in given]
    if len(groups) * n_columns > _MAX_GROUP_BITS:
        raise ValueError(f"interaction_cst has too many groups for {n_columns} columns.")
    groups.append(set(range(n_columns)).difference(*groups))
    return tuple(sorted({tuple(sorted(group)) for group in groups if group}))
