"""Which kind of value a column of text holds, and by which convention it is written.

Texts come trimmed, with null for a blank or a marker such as "NA".
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbtrees.data.parsing import numbers
from gbtrees.data.parsing.dates import by_clock, find_zone, read_dates, read_durations
from gbtrees.data.parsing.texts import ANY, MARKERS, Readings, Texts, without
from gbtrees.data.schema import Column, Kind

PLURALS = {"number": "numbers", "datetime": "dates", "duration": "durations"}

# For each kind, its reader, and a pattern that some text must have for it to be worth trying.
_KINDS: dict[Kind, tuple[Callable[..., Readings], str]] = {
    "datetime": (read_dates, r"^.{0,20}(\d[-/]\d|\d\.\d+\.\d|\pL{3}\W+\d)"),
    "duration": (read_durations, r"\d:\d|\d day|^P[\dT]"),
    "number": (numbers.read_numbers, r"\d|(?i)^(true|false)$"),
}
_SAMPLE = 64  # texts that decide whether a column is worth reading as a kind
_LONGEST = 48  # characters of a number or date


class Parsed(NamedTuple):
    column: Column  # with its kind, convention and unit, but no origin yet
    values: Any  # an Arrow array


class TextError(ValueError):
    """A text that does not fit its column, or that has several `meanings`, by convention.

    The estimators and the command line each word it for their users.
    """

    def __init__(self, column: Column, text: str, meanings: Mapping[str, Any]) -> None:
        super().__init__(column, text, meanings)
        self.column, self.text, self.meanings = column, text, meanings

    @property
    def expected(self) -> str:
        return PLURALS[self.column.kind] + (self.column.unit and f" in {self.column.unit!r}")


@dataclass
class Parser:
    """Reads the text columns of one table, whose conventions settle one another's."""

    all_texts: Callable[[], Iterable[Texts]] = tuple  # called only if a column is ambiguous
    chosen: Mapping[str, str | None] = field(default_factory=dict)  # the user's convention by kind
    favours_points: bool = True  # whether 1.234 is below 2 if nothing else says
    _votes: dict[str, set[str]] = field(default_factory=dict)

    def infer(self, name: str, texts: Texts, n_rows: int) -> Parsed | None:
        """Return the values of a column's distinct texts, or None if they are words or codes.

        Raises TextError if all but a few are values, or if they have two readings.
        """
        if numbers.are_codes(texts) or numbers.look_like_codes(name, texts, n_rows):
            return None
        for kind in _KINDS:
            if (unit := _unit_if_it_resembles(texts, kind)) is not None:
                column, own = Column(name, kind, unit=unit), _without_lone_units(texts, unit)
                readings = best_readings(_KINDS[kind][0](own, None, unit))
                if _is_meant(own, next(iter(readings.values()))):
                    zone = find_zone(own) if kind == "datetime" else ""
                    return self.settle(replace(column, zone=zone), own, readings)
        return None

    def read(self, column: Column, texts: Texts) -> Parsed:
        """Return the texts as values of `column`, or raise TextError."""
        texts = _without_lone_units(texts, column.unit)
        return self.settle(
            column, texts, best_readings(_KINDS[column.kind][0](texts, None, column.unit))
        )

    def settle(self, column: Column, texts: Texts, readings: Readings) -> Parsed:
        """Return the one of the `readings` that is meant, or raise TextError."""
        chosen, read = self.chosen.get(column.kind), _KINDS[column.kind][0]
        if chosen and (column.kind == "datetime" or ANY not in readings):
            readings = (
                {chosen: readings[chosen]}
                if chosen in readings
                else read(texts, chosen, column.unit)
            )
        (convention, first), *others = readings.items()
        if first.null_count > texts.null_count:
            raise TextError(column, _first_unread(texts, first), {})
        if others:
            differs = pc.not_equal(first, next(v for _, v in others if not v.equals(first)))
            row = pc.index(differs, True).as_py()
            if (found := self._convention(column, texts[row].as_py(), readings)) is None:
                meanings = {key: values[row].as_py() for key, values in readings.items()}
                raise TextError(column, texts[row].as_py(), meanings)
            convention = found
        values = by_clock(readings[convention], texts, column.zone)
        return Parsed(replace(column, convention=convention), values)

    def _convention(self, column: Column, text: str, readings: Readings) -> str | None:
        """Return the convention that the other columns can only be read by, or that of `fit`."""
        if column.kind not in self._votes:
            self._votes[column.kind] = {_vote(one, column.kind) for one in self.all_texts()} - {ANY}
        if votes := self._votes[column.kind] & readings.keys():
            return (
                column.convention
                if column.convention in votes
                else None
                if len(votes) > 1
                else votes.pop()
            )
        if column.convention in readings and (column.convention != "." or self.favours_points):
            return column.convention
        has_point = "." in text and self.favours_points
        return "." if column.kind == "number" and (has_point or column.unit in ("$", "£")) else None


def may_hold_values(texts: Texts) -> bool:
    """Return whether these texts leave it open that their column holds values."""
    is_short = pc.less_equal(pc.utf8_length(texts.drop_null()), _LONGEST)
    has_sign = pc.match_substring_regex(texts.drop_null(), _KINDS["number"][1])
    return 4 * (pc.sum(pc.and_(is_short, has_sign)).as_py() or 0) >= len(is_short)


def _first_unread(texts: Texts, values: Any) -> str:
    return texts[pc.index(pc.and_(texts.is_valid(), values.is_null()), True).as_py()].as_py()


def _unit_if_it_resembles(texts: Texts, kind: Kind) -> str | None:
    """Return the unit, which may be "", if many of the texts are of this kind."""
    present, (read, sign) = texts.drop_null(), _KINDS[kind]
    sample = present.take(np.arange(0, len(present), len(present) // _SAMPLE + 1))
    short = without(sample, pc.greater(pc.utf8_length(sample), _LONGEST))
    if 2 * (pc.sum(pc.match_substring_regex(short, sign)).as_py() or 0) < max(len(sample), 1):
        return None
    unit = numbers.find_unit(short) if kind == "number" else ""
    if unit is None or 2 * min(r.null_count for r in read(short, None, unit).values()) > len(
        sample
    ):
        return None
    return numbers.find_unit(texts) if kind == "number" and len(present) > len(sample) else unit


def _without_lone_units(texts: Texts, unit: str) -> Texts:
    """A missing number may still have its unit, as in "null bhp"."""
    if not unit:
        return texts
    rest = pc.utf8_trim_whitespace(pc.replace_substring(pc.utf8_lower(texts), unit, ""))
    return without(texts, pc.is_in(rest, pa.array(["", *MARKERS], rest.type)))


def best_readings(readings: Readings) -> Readings:
    """Return the readings that leave the fewest texts unread, and only one if they agree."""
    fewest = min(values.null_count for values in readings.values())
    best = {key: values for key, values in readings.items() if values.null_count == fewest}
    first, *others = best.values()
    return {ANY: first} if others and all(map(first.equals, others)) else best


def _is_meant(texts: Texts, values: Any) -> bool:
    """Return whether what is unread are slips. Among whole numbers it may be codes: 1, 2, "3+"."""
    if values.null_count == texts.null_count:
        return True
    share = pc.count_distinct(values).as_py() / pc.count_distinct(texts).as_py()
    are_whole = pa.types.is_floating(values.type) and values.equals(pc.floor(values))
    return bool(share >= (0.9 if are_whole else 0.5))


def _vote(texts: Texts, kind: Kind) -> str:
    if (unit := _unit_if_it_resembles(texts, kind)) is None:
        return ANY
    (convention, values), *others = best_readings(_KINDS[kind][0](texts, None, unit)).items()
    return ANY if others or values.null_count > texts.null_count else convention
