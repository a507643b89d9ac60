"""What an argument accepts, and the error for anything else. docs/limits.md states the limits."""

import sys
from collections.abc import Callable, Collection
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

MAX_ROWS = 2**31 - 1  # rows' places among levels and folds are int32
MAX_COLUMNS = 2**22  # a sparse entry's cell is a uint32, with room left for derived features
MAX_CELLS = 25 * 10**10  # of a dense table; a thread's task, of some rows and features, has 19 bits
MAX_CLASSES = 10_000  # also the most labels, targets or quantiles
MAX_OFFSET = 1e4  # of one that is added to logits in training, whose float32 steps are then 0.001


class Accepts(NamedTuple):
    """A test of an argument, and what passes it in words."""

    test: Callable[[Any], bool]
    words: str

    def __or__(self, other: "Accepts") -> "Accepts":
        return Accepts(lambda x: self.test(x) or other.test(x), f"{self.words}, or {other.words}")


def _is(kind: type, value: Any) -> bool:
    return _is_type(value.__class__, kind)


@lru_cache(maxsize=64)
def _is_type(cls: type, kind: type) -> bool:
    """Abstract classes are slow to answer, and a small fit checks a hundred arguments."""
    return issubclass(cls, kind) and cls is not bool


def one_of(*options: str | None) -> Accepts:
    words = ", ".join(map(repr, options))
    return Accepts(lambda x: (x is None or isinstance(x, str)) and x in options, words)


def integer(low: int, high: int = 2**31 - 1) -> Accepts:
    words = f"of at least {low}" if high == 2**31 - 1 else f"from {low} to {high}"
    return Accepts(lambda x: _is(Integral, x) and low <= x <= high, f"an integer {words}")


def number(test: Callable[[float], bool], words: str) -> Accepts:
    return Accepts(lambda x: _is(Real, x) and test(x), f"a number {words}")


BOOLEAN = Accepts(lambda x: isinstance(x, bool | np.bool_), "True or False")
PENALTY = number(lambda x: 0 <= x <= sys.float_info.max, "of at least 0")
POSITIVE = number(lambda x: 0 < x <= sys.float_info.max, "above 0")
FRACTION = number(lambda x: 0 < x < 1, "between 0 and 1")


def check(name: str, value: Any, accepts: Accepts) -> Any:
    """Return `value` as a plain Python value, or a ValueError that says what `name` accepts."""
    if not accepts.test(value):
        raise ValueError(f"{name} must be {accepts.words}; found {value!r}.")
    if type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Real) and not isinstance(value, Integral):
        return float(value)
    return value.item() if isinstance(value, np.generic) else value


def is_listing(value: Any) -> bool:
    """An iterator is not: it would be empty in a second fit."""
    is_scalar = isinstance(value, str | bytes) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Collection) and not is_scalar


def check_shape(n_rows: int, n_columns: int) -> None:
    for size, limit, what in ((n_rows, MAX_ROWS, "rows"), (n_columns, MAX_COLUMNS, "columns")):
        if size > limit:
            raise ValueError(f"The table has {size:,} {what}, more than the limit of {limit:,}.")


def check_cell_count(n_rows: int, n_columns: int) -> None:
    if n_rows * n_columns > MAX_CELLS:
        raise ValueError(
            f"{n_rows:,} rows of {n_columns:,} features are too many for one process: the limit on "
            f"their product is {MAX_CELLS:,}. Use fewer of either, or a cluster."
        )


def check_class_count(n_classes: int) -> None:
    """`n_classes` may be that of only some of the rows."""
    if n_classes > MAX_CLASSES:
        raise ValueError(
            f"y has at least {n_classes:,} classes, more than the limit of {MAX_CLASSES:,}. If it "
            "is a quantity, use GBTreesRegressor."
        )
