"""A *term* is a part of the prediction that is not trees: logits = base + terms + trees."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from gbtrees.data.schema import Schema
from gbtrees.data.table import Table
from gbtrees.features.expressions import Expression, Expressions
from gbtrees.ops.arrays import Array


class Term(ABC):
    """A new kind subclasses this, and is listed in `gbtrees.model.terms`."""

    kind: ClassVar[str]  # its name in a model file

    @abstractmethod
    def logits(self, table: Table) -> Array:
        """Return float64 ``[row, logit]``. A row's own must not depend on the other rows."""

    @abstractmethod
    def express(self, ops: Expressions) -> Expression:
        """Return `logits` for an exporter."""

    @abstractmethod
    def attribute(self, table: Table) -> dict[int, Array]:
        """Share `logits` out among the columns, for SHAP. Every table must give the same keys."""

    @abstractmethod
    def to_data(self) -> dict[str, Any]:
        """Return what a model file stores, as JSON data."""

    @classmethod
    @abstractmethod
    def from_data(cls, data: Any, schema: Schema, n_logits: int) -> Self:
        """Undo `to_data`. Raise ValueError unless the data is sound."""
