"""The hidden units of small networks, as features.

A unit is a weighted sum of some other features, each standardised by its bucket. What the network
does with that sum is stored as an ordinary tree on it, so such a member predicts, exports and
learns on like any other. `gbtrees.training.learners.network` trains them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.stored import require_sound, take
from gbtrees.features.block import BucketBlock
from gbtrees.features.expressions import Expression, Expressions
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import MAX_BUCKETS
from gbtrees.ops.network import LARGEST_INPUT, LARGEST_LOADING, MOST_INPUTS, UNIT_LANES, project


@dataclass(frozen=True, eq=False)
class HiddenUnits(BucketBlock):
    """The tables and the loadings are whole numbers, so any order of addition gives one sum."""

    kind = "hidden_units"
    is_sum = True

    tables: Array  # float32 [input, MAX_BUCKETS]: the standardised value of each bucket
    loadings: Array  # float32 [input, unit]

    def __len__(self) -> int:
        return self.loadings.shape[1]

    def standardised(self, buckets: Array) -> Array:
        """Return ``[row, input]``, from ``buckets[input, row]``."""
        return np.ascontiguousarray(np.take_along_axis(self.tables, buckets, axis=1).T)

    def compute(self, buckets: Array) -> Array:
        sums = np.empty((buckets.shape[1], len(self)), np.float32)
        project(self.standardised(buckets), self.loadings, sums)
        return sums.T.astype(np.float64, order="C")

    def express(self, ops: Expressions, chosen: Array) -> Expression:
        return ops.by_bucket(self.inputs, list(self.tables)).matmul(self.loadings[:, chosen])

    def terms_of(self, buckets: Array, chosen: Array) -> Array:
        loadings = self.loadings.T[chosen, None].astype(np.float64, order="C")
        return np.ascontiguousarray(self.standardised(buckets) * loadings)

    def input_strengths(self) -> Array:
        return abs(self.loadings.T)

    def describe(self, schema: Schema, feature: int) -> str:
        return f"hidden unit {feature + 1}"

    def joined(self, other: Any) -> Self | None:
        """Networks that read the same inputs share the work of standardising them."""
        if np.array_equal(self.inputs, other.inputs) and np.array_equal(self.tables, other.tables):
            return replace(self, loadings=np.hstack([self.loadings, other.loadings]))
        return None

    def to_arrays(self) -> dict[str, Array]:
        return {name: array.astype(np.int32) for name, array in super().to_arrays().items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema) -> Self:
        inputs = take(arrays, "inputs", "int32", (None,)).astype(np.int64)
        tables = take(arrays, "tables", "int32", (len(inputs), MAX_BUCKETS)).astype(np.float32)
        loadings = take(arrays, "loadings", "int32", (len(inputs), None)).astype(np.float32)
        is_sound = (
            len(inputs) <= MOST_INPUTS
            and loadings.shape[1] % UNIT_LANES == 0
            and abs(tables).max() <= LARGEST_INPUT
            and abs(loadings).max() <= LARGEST_LOADING
        )
        require_sound(is_sound, "its hidden units are bad")
        return cls(inputs, tables, loadings)
