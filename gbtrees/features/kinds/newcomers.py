"""Whether a row's entity is new to the model, such as a customer whom training never saw.

Training's own rare levels are no fair sample of new ones: a customer may have one row because the
first loan went bad. So some rows, drawn at random, are trained on as if their entity were new. They
alone have this flag, and by it the trees learn to go by the other columns.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from gbtrees.data.schema import UNSEEN, Schema
from gbtrees.data.stored import require_sound, take
from gbtrees.features.block import ColumnBlock, FeatureRows, NewFeatures
from gbtrees.features.expressions import Expression, Expressions
from gbtrees.features.formulas import take_columns
from gbtrees.features.kinds.codes import code_levels, code_places, express_places, take_codes
from gbtrees.ops.arrays import Array

KNOWN_BUCKET = 1
NEW_BUCKET = 2


@dataclass(frozen=True, eq=False)
class Newcomers(ColumnBlock):
    """One flag, for a category or a column of codes."""

    kind = "newcomers"

    column: int
    codes: Array  # float64, ascending: those that are known; none for a category
    share: float  # of the rows, which each member trains on as new
    names_groups: bool  # each entity is one group, so a hold-out has none that training has

    @classmethod
    def learn(cls, rows: FeatureRows) -> list[NewFeatures]:
        entities = rows.entities
        learned = []
        for j, share in entities.new_shares.items():
            codes = code_levels(rows, j).keys if j in entities.codes else np.empty(0)
            block = cls(j, codes.astype(np.float64), share, names_groups=j in entities.of_groups)
            learned.append(NewFeatures(block, [np.array([0.5])]))
        return learned

    def __len__(self) -> int:
        return 1

    def sources(self, feature: int) -> tuple[int, ...]:
        return (self.column,)

    def compute(self, schema: Schema, feature: int, columns: Array) -> Array:
        if not len(self.codes):
            return (columns[0] == UNSEEN).astype(np.float64)
        return (code_places(self.codes, columns[0]) == len(self.codes)).astype(np.float64)

    def express(self, ops: Expressions, chosen: Array) -> Expression:
        values = ops.columns([self.column])
        if not len(self.codes):
            return values.equals(UNSEEN).astype(np.float64)
        return express_places(self.codes, values).equals(len(self.codes)).astype(np.float64)

    def describe(self, schema: Schema, feature: int) -> str:
        return schema.names[self.column]

    def condition(self, schema: Schema, feature: int, name: str, threshold: str) -> str:
        return f"{name} is not new"

    def to_arrays(self) -> dict[str, Array]:
        return {
            "columns": np.array([self.column], np.int64),
            "codes": self.codes,
            "settings": np.array([self.share, self.names_groups], np.float64),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema) -> Self:
        codes = take_codes(arrays)
        kinds = ["number" if len(codes) else "category"]
        (column,) = take_columns(arrays, "columns", schema, kinds).tolist()
        share, names_groups = take(arrays, "settings", "float64", (2,)).tolist()
        require_sound(0 <= share <= 1, "a share of new rows is out of range")
        return cls(column, codes, share, bool(names_groups))
