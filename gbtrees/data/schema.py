"""What a model remembers about its input columns. This is a stored format: never change a meaning.

A column turns each value into one float64:

==========  ===========================================================================
number      ``value - origin``. The origin is 0 unless the integers pass 2**53.
datetime    Seconds after ``origin``, which is whole seconds since 1970-01-01 UTC.
duration    Seconds, less ``origin`` seconds.
category    The index in ``levels`` of the value's text, else ``MISSING`` or ``UNSEEN``.
==========  ===========================================================================

``gbtrees.data.cells.level_text`` defines the text of a level. Levels are sorted by code point.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from typing import Any, Literal, NamedTuple, get_args

Kind = Literal["number", "category", "datetime", "duration"]

MISSING = -1.0
UNSEEN = -2.0


@dataclass(frozen=True)
class Column:
    """One input column, and how its values become floats."""

    name: str
    kind: Kind
    origin: int = 0
    levels: tuple[str, ...] = ()

    @cached_property
    def level_codes(self) -> dict[str, int]:
        return {level: code for code, level in enumerate(self.levels)}

    @cached_property
    def levels_by_number(self) -> dict[float, str]:
        """The levels that a parser would have taken for numbers."""
        numbers = {}
        for level in self.levels:
            with suppress(ValueError):
                numbers[float(level)] = level
        return numbers

    @cached_property
    def is_plain(self) -> bool:
        """Whether numbers pass through unchanged."""
        return self.kind == "number" and self.origin == 0


class Heading(NamedTuple):
    """How a table's columns are known."""

    names: tuple[str, ...]
    labels: tuple[str, ...]  # the user's own, of any type, as text; none for an array

    @property
    def named(self) -> bool:
        return self.names == self.labels


@dataclass(frozen=True)
class Schema:
    """The columns seen in fit. Unless ``named``, their names are "x0", "x1", ..."""

    columns: tuple[Column, ...]
    named: bool
    labels: tuple[str, ...] = ()  # as text, if a frame's were not all text already

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @property
    def heading(self) -> Heading:
        return Heading(self.names, self.names if self.named else self.labels)

    @cached_property
    def is_plain(self) -> bool:
        """Whether a matrix of numbers passes through unchanged."""
        return all(column.is_plain for column in self.columns)

    @cached_property
    def pick(self) -> Callable[[Mapping[Any, Any]], Any]:
        """Take the columns' values from a dict: a tuple, or the bare value of a lone column."""
        return itemgetter(*self.names)

    def to_dict(self) -> dict[str, Any]:
        columns = [
            {"name": c.name, "kind": c.kind, "origin": c.origin, "levels": list(c.levels)}
            for c in self.columns
        ]
        labels = {"labels": list(self.labels)} if self.labels else {}
        return {"named": self.named, "columns": columns, **labels}

    @classmethod
    def from_dict(cls, data: Any) -> "Schema":
        """Rebuild a schema from ``to_dict``'s data; raise ValueError on anything else."""
        _require_fields(data, {"named": bool, "columns": list})
        columns, labels = tuple(map(_column_from_dict, data["columns"])), data.get("labels", [])
        _require(bool(columns), "it has no columns")
        _require(
            type(labels) is list and all(type(x) is str for x in labels), "a label is not text"
        )
        _require(len(set(labels)) == len(labels) in (0, len(columns)), "its labels do not fit")
        schema = cls(columns, data["named"], tuple(labels))
        _require(len(set(schema.names)) == len(schema.names), "column names repeat")
        return schema


def _column_from_dict(data: Any) -> Column:
    _require_fields(data, {"name": str, "kind": str, "origin": int, "levels": list})
    name, kind, origin, levels = data["name"], data["kind"], data["origin"], data["levels"]
    where = f"column {name!r} has"
    _require(kind in get_args(Kind), f"{where} the unknown kind {kind!r}")
    _require(-(2**63) <= origin < 2**63, f"{where} an origin outside int64")
    _require(all(type(level) is str for level in levels), f"{where} a level that is not text")
    _require(all(a < b for a, b in pairwise(levels)), f"{where} unsorted or repeated levels")
    _require(kind == "category" or not levels, f"{where} levels but is not a category")
    _require(kind != "category" or not origin, f"{where} an origin but is a category")
    return Column(name, kind, origin, tuple(levels))


def _require_fields(data: Any, fields: dict[str, type]) -> None:
    _require(isinstance(data, dict), f"expected an object, found {type(data).__name__}")
    for key, expected in fields.items():
        _require(type(data.get(key)) is expected, f"{key!r} must be of type {expected.__name__}")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(f"Invalid schema: {problem}.")
