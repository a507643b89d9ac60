"""The operations in which blocks, terms and outputs state their formulas for an exporter.

An exporter implements both protocols, and refuses by name an operation that it lacks.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import DTypeLike

from gbtrees.data.schema import Schema
from gbtrees.ops.arrays import Array


class Expression(Protocol):
    """Some values for each row, like an array ``[row, value]``.

    Operations are elementwise. An operand may also be a number, or an array with an item for each
    value. It then takes the dtype of the expression.
    """

    def __add__(self, other: Any) -> Self: ...
    def __sub__(self, other: Any) -> Self: ...
    def __mul__(self, other: Any) -> Self: ...
    def __truediv__(self, other: Any) -> Self: ...
    def __rtruediv__(self, other: Any) -> Self: ...
    def __mod__(self, other: Any) -> Self: ...
    def __lt__(self, other: Any) -> Self: ...
    def __le__(self, other: Any) -> Self: ...
    def __gt__(self, other: Any) -> Self: ...
    def __ge__(self, other: Any) -> Self: ...
    def __and__(self, other: Any) -> Self: ...
    def __invert__(self) -> Self: ...
    def __neg__(self) -> Self: ...
    def __abs__(self) -> Self: ...
    def equals(self, other: Any) -> Self: ...
    def minimum(self, other: Any) -> Self: ...
    def maximum(self, other: Any) -> Self: ...
    def is_nan(self) -> Self: ...
    def floor(self) -> Self: ...
    def exp(self) -> Self: ...
    def log(self) -> Self: ...
    def astype(self, dtype: DTypeLike) -> Self: ...

    def __floordiv__(self, other: Any) -> Self:
        """For integers. A negative one must be an exact multiple, as targets round differently."""

    def put(self, mask: Self, value: Any) -> Self:
        """Return these values, but `value` where `mask` holds."""

    def select(self, positions: Any) -> Self:
        """Return ``self[:, positions]``."""

    def look_up(self, keys: Array, values: Array, default: Any) -> Self:
        """Return the item of `values` for each of the `keys`, and `default` for anything else."""

    def pick_rows(self, table: Array) -> Self:
        """For one integer in each row, return that row of the 2-D `table`."""

    def matmul(self, matrix: Array) -> Self:
        """Return ``self @ matrix``."""

    def softmax(self) -> Self:
        """Return the softmax of each row's values."""

    def rescale(self, scale: Any, shift: Any) -> Self:
        """Return ``self * scale + shift``, exactly even if they are very near 1 and 0."""

    def argmax(self) -> Self:
        """Return the place of each row's first greatest value, as one integer."""

    def sort(self, n_values: int) -> Self:
        """Return each row's values in ascending order."""


class Expressions(Protocol):
    """Where the expressions of one model start from."""

    schema: Schema

    def columns(self, positions: Any) -> Expression:
        """Return some rows of a table's block: see `gbtrees.data.table.Table`."""

    def concatenate(self, parts: Sequence[Any]) -> Expression:
        """Return the values of several expressions side by side."""

    def by_bucket(self, features: Array, tables: Sequence[Array]) -> Expression:
        """Return, for each of the `features`, the item of its table for the row's bucket."""

    def sum_by_bucket(self, features: Array, tables: Sequence[Array]) -> Expression:
        """Add up, in order and in float64, the rows of 2-D `tables` for the features' buckets."""

    def logits(self, ensemble: Any) -> Expression:
        """Return base + terms + trees of an `Ensemble` on this schema, float64 ``[row, logit]``.

        Each ensemble has features and buckets of its own, and its link's scale is not applied.
        """


def express_by_group(
    ops: Expressions, groups: Array, express: Callable[[int, Array], Expression]
) -> Expression:
    """Return a value for each item of `groups`, where each group has a formula of its own.

    `express` is called with a group and the mask of its items.
    """
    parts = [express(int(group), groups == group) for group in np.unique(groups)]
    return ops.concatenate(parts).select(groups.argsort(kind="stable").argsort())
