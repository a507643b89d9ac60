"""The check of the counts that describe a cluster or an embedding table."""

from numbers import Integral
from typing import Any


def check_integer(name: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not (is_integer and least <= value <= most):
        raise ValueError(
            f"{name} must be an integer of at least {least} and at most {most}; found {value!r}."
        )
    return int(value)
