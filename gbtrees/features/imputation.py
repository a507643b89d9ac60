"""What is done about blanks in a table's columns, before any feature is computed from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.stored import require_sound, take
from gbtrees.features.expressions import Expression
from gbtrees.features.formulas import take_columns
from gbtrees.features.kinds.columns import QUANTITIES
from gbtrees.ops.arrays import Array


@dataclass(frozen=True, eq=False)
class Imputation:
    """A blank in one of `columns` becomes ``donor * slope + intercept``.

    Its *donor* is another column that nearly determined it in training, where it had no blanks.
    """

    columns: Array = field(default_factory=lambda: np.empty(0, np.int64))
    donors: Array = field(default_factory=lambda: np.empty(0, np.int64))
    lines: Array = field(default_factory=lambda: np.empty((0, 2)))  # slope and intercept
    # In an imported model, float64 [n_columns, 2]: the range of values that stand for a blank.
    blank_ranges: Array | None = None

    def apply(self, block: Array) -> Array:
        """Return ``block[column, row]``, or a copy of it with other blanks."""
        if (ranges := self.blank_ranges) is not None:
            block = np.where((ranges[:, :1] <= block) & (block <= ranges[:, 1:]), np.nan, block)
        if not (self.columns.size and (is_blank := np.isnan(block[self.columns])).any()):
            return block
        with np.errstate(over="ignore", invalid="ignore"):
            guesses = block[self.donors] * self.lines[:, :1] + self.lines[:, 1:]
        filled = block.copy()
        filled[self.columns] = np.where(is_blank, guesses, block[self.columns])
        return filled

    def express(self, block: Expression, width: int) -> Expression:
        """As `apply`, for an exporter. The block has `width` values for each row."""
        if (ranges := self.blank_ranges) is not None:
            block = block.put((block >= ranges[:, 0]) & (block <= ranges[:, 1]), np.nan)
        if not self.columns.size:
            return block
        donors = np.zeros(width, np.int64)
        donors[self.columns] = self.donors
        lines = np.full((width, 2), np.nan)
        lines[self.columns] = self.lines
        return block.put(block.is_nan(), block.select(donors) * lines[:, 0] + lines[:, 1])

    def to_arrays(self) -> dict[str, Array]:
        return {name: array for name, array in vars(self).items() if np.ndim(array) and len(array)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema) -> Self:
        """A category's values are codes that kernels look up, so none may be changed."""
        ranges = None
        if "blank_ranges" in arrays:
            shape = (len(schema.columns), 2)
            ranges = take(arrays, "blank_ranges", "float64", shape, allows_nan=True)
            is_category = [column.kind == "category" for column in schema.columns]
            is_sound = np.isnan(ranges[is_category]).all() and schema.width == len(ranges)
            require_sound(is_sound, "a category has blank values")
        if "columns" not in arrays:
            return cls(blank_ranges=ranges)
        columns = take_columns(arrays, "columns", schema, QUANTITIES)
        donors = take_columns(arrays, "donors", schema, QUANTITIES)
        require_sound(len(donors) == len(columns), "the donors do not fit their columns")
        lines = take(arrays, "lines", "float64", (len(columns), 2), allows_nan=True)
        return cls(columns, donors, lines, ranges)
