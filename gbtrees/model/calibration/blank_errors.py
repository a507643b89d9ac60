"""How much larger a row's error is if it has a blank where no held-out row had one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.stored import require_sound, take
from gbtrees.data.table import Table
from gbtrees.ops.arrays import Array

MOST_VARIANCE = 1e12  # an exact fit has no usual error to compare with

_PRIOR_ROWS = 50  # that the present variance counts as, against a batch's rows with a blank
_LARGEST_SCORE = 5


@dataclass(frozen=True, eq=False)
class BlankErrors:
    """The variance that a blank in each of some columns adds, over that of the usual error."""

    columns: Array  # int32
    variances: Array  # float64 [column, output]

    @classmethod
    def none(cls, n_outputs: int) -> Self:
        return cls(np.empty(0, np.int32), np.empty((0, n_outputs)))

    def widths(self, table: Table) -> Array:
        """Return ``[row, output]``: a factor on the spread, which is 1 without such a blank."""
        total = np.ones((table.n_rows, self.variances.shape[1]))
        for j, variances in zip(self.columns.tolist(), self.variances, strict=True):
            total[table.is_blank(j)] += variances
        return np.sqrt(total)

    def updated(self, table: Table, scores: Array) -> Self:
        """Return the variances after a stream's rows, from which the model learns their blanks.

        ``scores[row, output]`` are errors over the widened spread, whose mean size should be 1.
        """
        variances = self.variances.copy()
        for j, of_column in zip(self.columns.tolist(), variances, strict=True):
            sizes = abs(scores[table.is_blank(j)]).clip(max=_LARGEST_SCORE)
            n_rows = np.count_nonzero(~np.isnan(sizes), axis=0)
            excess = (np.nansum(sizes, axis=0) + _PRIOR_ROWS) / (n_rows + _PRIOR_ROWS)
            of_column += (1 + of_column) * (excess**2 - 1)
        return replace(self, variances=variances.clip(0, MOST_VARIANCE))

    def to_arrays(self) -> dict[str, Array]:
        return {"blanks/columns": self.columns, "blanks/variances": self.variances}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema, n_outputs: int) -> Self:
        if "blanks/columns" not in arrays:
            return cls.none(n_outputs)
        columns = take(arrays, "blanks/columns", "int32", (None,))
        variances = take(arrays, "blanks/variances", "float64", (len(columns), n_outputs))
        are_known = ((columns >= 0) & (columns < len(schema.columns))).all()
        require_sound(are_known, "an interval is widened for an unknown column")
        are_in_range = ((variances >= 0) & (variances <= MOST_VARIANCE)).all()
        require_sound(are_in_range, "the variance of a blank is out of range")
        return cls(columns, variances)
