"""Whether a category of few levels has one of them."""

import numpy as np

from gbtrees.data.schema import MISSING, UNSEEN, Schema
from gbtrees.data.slices import PerSlice
from gbtrees.data.table import Table
from gbtrees.features.feature_set import Definition, Features
from gbtrees.features.kinds.kind import FeatureKind, blank_and_levels, column_kind
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import INDICATOR

MAX_INDICATED_LEVELS = 6


class Indicator(FeatureKind, code=INDICATOR):
    """`second` is the level's code."""

    is_of_levels = True

    def of_column(self, schema: Schema, tables: PerSlice[Table], j: int) -> list[Definition]:
        """Where all rows have one of two levels, one indicator will do."""
        n_levels = len(schema.columns[j].levels)
        if schema.columns[j].kind != "category" or n_levels > MAX_INDICATED_LEVELS:
            return []
        has_missing, has_unseen = np.any(tables.collect(_has_missing_and_unseen, j), 0)
        codes = range(int(MISSING) if has_missing or not n_levels else 0, n_levels)
        codes = codes[1:] if len(codes) == 2 and not has_unseen else codes
        return [(INDICATOR, j, code) for code in codes]

    def is_sound(self, features: Features, first: int, second: int) -> bool:
        is_category = column_kind(features, first) == "category"
        return is_category and -1 <= second < len(features.schema.columns[first].levels)

    def level_values(self, features: Features, first: int, second: int) -> tuple[Array, Array]:
        levels = blank_and_levels(features.schema.columns[first])
        values = np.append(np.arange(-1, len(levels) - 1) == second, np.nan)
        values[0] = 1.0 if second < 0 else np.nan
        return levels, values


def _has_missing_and_unseen(table: Table, j: int) -> tuple[bool, bool]:
    codes = table.column(j)
    return bool((codes == MISSING).any()), bool((codes == UNSEEN).any())
