"""The hidden units of small networks, as features.

A unit is a weighted sum of some other features, each standardised by its bucket. It is stored as a
score whose `second` is `UNIT`. What the network does with that sum is stored as an ordinary tree
on it, so such a member predicts, exports and learns on like any other.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gbtrees.data.stored import require_sound, take
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import MAX_BUCKETS
from gbtrees.ops.network import LARGEST_INPUT, LARGEST_LOADING, MOST_INPUTS, UNIT_LANES, project

UNIT = 1


class Units(NamedTuple):
    """The tables and the loadings are whole numbers, so any order of addition gives one sum."""

    inputs: Array  # int64, ascending: the features that they read
    tables: Array  # float32 [input, MAX_BUCKETS]
    loadings: Array  # float32 [input, unit]

    def standardised(self, buckets: Array) -> Array:
        """Return ``[row, input]``, from ``buckets[input, row]``."""
        return np.ascontiguousarray(np.take_along_axis(self.tables, buckets, axis=1).T)

    def sums(self, buckets: Array) -> Array:
        """Return ``[row, unit]``, from ``buckets[input, row]``."""
        sums = np.empty((buckets.shape[1], self.loadings.shape[1]), np.float32)
        project(self.standardised(buckets), self.loadings, sums)
        return sums

    def to_arrays(self) -> dict[str, Array]:
        return {f"features/units/{n}": a.astype(np.int32) for n, a in self._asdict().items()}

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array], n_readable: int) -> "Units | None":
        """Return what `to_arrays` stored, if anything. Raise ValueError if that is not sound."""
        if "features/units/inputs" not in arrays:
            return None
        inputs = take(arrays, "features/units/inputs", "int32", (None,)).astype(np.int64)
        tables = take(arrays, "features/units/tables", "int32", (len(inputs), MAX_BUCKETS))
        loadings = take(arrays, "features/units/loadings", "int32", (len(inputs), None))
        units = Units(inputs, tables.astype(np.float32), loadings.astype(np.float32))
        is_sound = (
            0 < len(inputs) <= MOST_INPUTS and (np.diff(np.r_[-1, inputs, n_readable]) > 0).all()
        )
        is_sound = is_sound and abs(units.tables).max() <= LARGEST_INPUT
        is_sound = is_sound and abs(units.loadings).max() <= LARGEST_LOADING
        require_sound(is_sound and loadings.shape[1] % UNIT_LANES == 0, "its hidden units are bad")
        return units
