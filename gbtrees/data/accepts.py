"""What an argument accepts, and the error for anything else."""

import sys
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np


class Accepts(NamedTuple):
    test: Callable[[Any], bool]
    words: str

    def __or__(self, other: "Accepts") -> "Accepts":
        return Accepts(lambda x: self.test(x) or other.test(x), f"{self.words}, or {other.words}")


def _is(kind: type, value: Any) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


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
    if isinstance(value, Real) and not isinstance(value, Integral):
        return float(value)
    return value.item() if isinstance(value, np.generic) else value


def is_listing(value: Any) -> bool:
    """An iterator is not: it would be empty in a second fit."""
    is_scalar = isinstance(value, str | bytes) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Collection) and not is_scalar
