"""The types that a kernel is compiled for ahead of time, as its annotations give them.

A parameter is an `int`, `float`, `bool` or NumPy float; an array such as ``Array2[np.int32]``;
records, as ``Annotated[Array1[np.void], dtype]``; or a named tuple of such fields. A union gives a
signature for each of its members. Unions with the same members, whatever their numbers of axes,
vary together.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import product
from types import UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

import numpy as np

_SCALARS = {int: int, bool: bool, float: float, np.float64: float, np.float32: np.float32}


class Fields(list[Any]):
    """The types of the fields of a named tuple."""

    def __init__(self, owner: type, types: Iterable[Any]) -> None:
        super().__init__(types)
        self.owner = owner


class Signature(NamedTuple):
    arguments: list[Any]  # each is a scalar type, ``(dtype, n_axes)`` or `Fields`
    results: str  # "i" for each int and "f" for each float; several make a tuple


def signatures_of(function: Callable[..., Any]) -> list[Signature]:
    """Raises TypeError if an annotation leaves a type open."""
    hints = dict(function.__annotations__)
    returned = hints.pop("return")
    results = "".join(one.__name__[0] for one in get_args(returned) or [returned] if one)
    unions = list(dict.fromkeys(_unions_in(hints.values())))
    choices = (dict(zip(unions, c, strict=True)) for c in product(*(range(len(u)) for u in unions)))
    return [Signature([_type_of(hint, c) for hint in hints.values()], results) for c in choices]


def _is_union(hint: Any) -> bool:
    return get_origin(hint) in (Union, UnionType)


def _is_named_tuple(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, tuple)


def _members(union: Any) -> tuple[Any, ...]:
    """Return what tells the members apart: an array's scalar type, or else a class."""
    return tuple(
        get_args(get_args(one)[1])[0] if get_origin(one) is np.ndarray else one
        for one in get_args(union)
    )


def _unions_in(hints: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    for hint in hints:
        if _is_union(hint):
            yield _members(hint)
        elif _is_named_tuple(hint):
            yield from _unions_in(hint.__annotations__.values())


def _type_of(hint: Any, choices: dict[tuple[Any, ...], int]) -> Any:
    if _is_union(hint):
        return _type_of(get_args(hint)[choices[_members(hint)]], choices)
    if _is_named_tuple(hint):
        return Fields(hint, (_type_of(one, choices) for one in hint.__annotations__.values()))
    if get_origin(hint) is Annotated:
        array, record = get_args(hint)
        return record, _type_of(array, choices)[1]
    if get_origin(hint) is np.ndarray and ... not in get_args(get_args(hint)[0]):
        shape, dtype = get_args(hint)
        return np.dtype(get_args(dtype)[0]), len(get_args(shape))
    if hint in _SCALARS:
        return _SCALARS[hint]
    raise TypeError(f"A kernel's parameter needs an exact type, not {hint}.")
