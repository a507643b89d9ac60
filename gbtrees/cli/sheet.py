"""A data file's columns, each of which is typed only when it is asked for.

In `train`, what a column holds decides its kind. After that the model does, so a column of codes
stays one in a file where they happen to look like numbers.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbtrees.cli.dates import read_dates, read_durations
from gbtrees.cli.delimited import trimmed
from gbtrees.cli.levels import (
    composed,
    folded,
    map_texts,
    match_levels,
    number_levels,
    without_markers,
)
from gbtrees.cli.messages import brief, listed, nearest
from gbtrees.cli.numbers import ANY, Readings, all_match, are_codes, read_numbers
from gbtrees.data.schema import Column

_SAMPLE = 200  # values that decide whether a column is worth reading as a kind
_INTEGER = r"^[+-]?(0|[1-9]\d{0,17})([.,]00?)?$"
_ROW = re.compile(r"(?<= in )row (\d+)(?=[.,]( |$))")
_OF_VALIDATION = re.compile(r"\b(X|y|sample_weight|groups|offset)_val\b")
_MEASURE = re.compile(r"[+-]?\d[\d.,]* ?([^\d\s.,]{1,8})")


class _Kind(NamedTuple):
    read: Callable[..., Readings]  # of texts, by every convention or by the one given
    plural: str
    sign: str  # a pattern that some value must have, for the column to be worth reading
    option: str = ""  # it names the convention


_KINDS = {
    "number": _Kind(read_numbers, "numbers", r"\d", "--decimal"),
    "datetime": _Kind(read_dates, "dates", r"\W.*\W\d", "--date-order"),
    "duration": _Kind(read_durations, "durations", r"\d:\d|\d day"),
}


@dataclass
class Sheet:
    path: str
    names: list[str]
    columns: list[pa.ChunkedArray]
    lines: np.ndarray | None = None  # of each row of a text file; None for Parquet
    written: list[pa.ChunkedArray] | None = None  # a text file's columns, with their padding
    chosen: dict[str, str | None] = field(default_factory=dict)  # the user's convention by kind
    favours_points: bool = True  # whether 1.234 is below 2 if neither the user nor the file says
    notes: list[str] = field(default_factory=list)  # what the user should hear of
    has_decimal_commas: bool = False  # whether a column has been read so
    _votes: dict[str, set[str]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.columns[0])

    def place(self, row: int) -> str:
        where = f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"
        return f"{where} of {self.path!r}"

    @contextmanager
    def naming_lines(self) -> Iterator[None]:
        """The estimators' errors count rows from 0, which is no help in finding one in a file."""
        try:
            yield
        except ValueError as error:
            if _OF_VALIDATION.search(str(error)):
                raise
            raise ValueError(_ROW.sub(lambda row: self.place(int(row[1])), str(error))) from error

    def has(self, name: str) -> bool:
        return folded(name) in self._positions

    def find(self, name: str) -> str:
        """The file's spelling of `name`, which may differ in case and in stray spaces."""
        return self.names[self._position(name)]

    def verbatim(self, name: str) -> pa.ChunkedArray:
        return self.columns[self._position(name)]

    def as_written(self, name: str) -> pa.ChunkedArray:
        """Return the column with any padding that its cells have, to be copied to the output."""
        return (self.written or self.columns)[self._position(name)]

    def text(self, name: str) -> pa.ChunkedArray:
        """The column as categories, whatever they look like."""
        values = self.verbatim(name)
        if self.lines is None or pc.all(pc.string_is_ascii(values)).as_py():
            return values
        return map_texts(values, composed)

    def categories(self, name: str) -> pa.ChunkedArray:
        """As `text`, but 3.0 and True are the levels that those values are in Python."""
        if self.lines is not None and not are_codes(texts := without_markers(self.verbatim(name))):
            return number_levels(texts) or self.text(name)
        return self.text(name)

    def infer(self, name: str, advice: str) -> pa.ChunkedArray:
        """The column as what it seems to hold. `advice` ends the error for a mixture."""
        if self.lines is None:
            return self.verbatim(name)
        texts = without_markers(self.verbatim(name))
        sample = _sample(texts)
        for kind in () if are_codes(texts) else _KINDS:
            readings = _best_readings(texts, kind) if _resembles(sample, kind) else None
            if readings and _is_meant(texts, next(iter(readings.values()))):
                return self._settle(name, kind, texts, readings, advice)
            if readings and kind == "number":
                stray = self._first_unread(texts, next(iter(readings.values())))
                self.notes.append(f"Column {name!r} is read as categories, since it has {stray}.")
        self._note_units(name, sample.to_pylist())
        return self.text(name)

    def infer_labels(self, name: str) -> pa.ChunkedArray:
        """The column as classes or groups: integers, booleans, or else as it is spelled."""
        if self.lines is None:
            return self.verbatim(name)
        texts = without_markers(self.verbatim(name))
        if texts.null_count < len(texts) and all_match(texts, _INTEGER):
            return pc.replace_substring_regex(texts, r"^\+|[.,]0*$", "").cast(pa.int64())
        if texts.null_count < len(texts) and all_match(texts, r"^(True|False)$"):
            return texts.cast(pa.bool_())  # written out again, they are spelled the same
        return self.text(name)

    def read(self, name: str, kind: str) -> pa.ChunkedArray:
        """The column as numbers, datetimes or durations."""
        values = self.verbatim(name)
        if not is_text(values):
            return values
        texts = without_markers(trimmed(values.cast(pa.string())))
        if texts.null_count == len(texts):
            return pa.chunked_array([pa.nulls(len(texts), pa.float64())])
        return self._settle(name, kind, texts, _best_readings(texts, kind), "")

    def levels(self, name: str, known: Sequence[str]) -> pa.ChunkedArray:
        values = self.verbatim(name)
        return values if self.lines is None else match_levels(values, known)

    def conform(self, name: str, column: Column) -> pa.ChunkedArray:
        """The column `name` as a model's `column` was in training."""
        if column.is_id:
            return pa.chunked_array([pa.nulls(len(self), pa.float64())])
        if column.kind == "category":
            return self.levels(name, column.levels)
        return self.read(name, column.kind)

    def complete(self, name: str, values: pa.ChunkedArray) -> pa.ChunkedArray:
        """`values`, if none is missing."""
        is_missing = pc.is_null(values, nan_is_null=True).to_numpy()
        if is_missing.any():
            raise ValueError(
                f"Column {name!r} has no value in {self.place(int(is_missing.argmax()))} "
                f"({is_missing.sum():,} in all). Fill or delete such rows."
            )
        return values

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions = defaultdict(list)
        for position, name in enumerate(self.names):
            positions[folded(name)].append(position)
        return dict(positions)

    def _position(self, name: str) -> int:
        alike = self._positions.get(folded(name), [])
        found = [j for j in alike if self.names[j] == name] or alike
        if not found:
            hint = f"The nearest is {brief(nearest(name, self.names))}, among {listed(self.names)}"
            if len(self.names) == 1 and self.lines is not None:
                hint = f"Its only one is {listed(self.names)}, so it may need --separator"
            raise ValueError(f"{self.path!r} has no column {brief(name)}. {hint}.")
        if len(found) > 1:
            raise ValueError(
                f"{self.path!r} has the name {name!r} twice, in columns {found[0] + 1} and "
                f"{found[1] + 1}. Rename or delete one."
            )
        return found[0]

    def _settle(
        self, name: str, kind: str, texts: pa.ChunkedArray, readings: Readings, advice: str
    ) -> pa.ChunkedArray:
        """The one reading that is meant, or an error that shows a value in doubt."""
        given = ""
        if (chosen := self.chosen.get(kind)) and ANY not in readings:
            kept = {key: values for key, values in readings.items() if key == chosen}
            readings = kept or _KINDS[kind].read(texts, chosen)
            given = f" as in {_KINDS[kind].option} {chosen!r}"
        (convention, first), *others = readings.items()
        if first.null_count > texts.null_count:
            raise ValueError(
                f"Column {name!r} should hold {_KINDS[kind].plural}{given}, but has "
                f"{self._first_unread(texts, first)}. Correct or empty that cell{advice}."
            )
        if others:
            convention = self._disambiguate(name, kind, texts, readings)
        self.has_decimal_commas |= convention == ","
        return readings[convention]

    def _first_unread(self, texts: pa.ChunkedArray, values: pa.ChunkedArray) -> str:
        row = pc.index(pc.and_(texts.is_valid(), values.is_null()), True).as_py()
        return f"{brief(texts[row].as_py())} in {self.place(row)}"

    def _disambiguate(self, name: str, kind: str, texts: pa.ChunkedArray, both: Readings) -> str:
        first, second = both.values()
        row = pc.index(pc.not_equal(first, second), True).as_py()
        is_usual = kind == "number" and self.favours_points and "." in texts[row].as_py()
        if convention := self._evident(kind, "." if is_usual else None):
            return convention
        options = " or ".join(f"{_KINDS[kind].option} {convention}" for convention in both)
        raise ValueError(
            f"Column {name!r} is ambiguous: {brief(texts[row].as_py())} in {self.place(row)} "
            f"may be {first[row]} or {second[row]}. Give {options}"
        )

    def _evident(self, kind: str, default: str | None) -> str | None:
        """The convention that the file's other columns can only be read by."""
        if kind not in self._votes:
            self._votes[kind] = {_vote(c, kind) for c in self.columns if is_text(c)} - {ANY}
        votes = self._votes[kind]
        if not votes:
            return default
        return next(iter(votes)) if len(votes) == 1 else None

    def _note_units(self, name: str, sample: list[str]) -> None:
        units = {match and match[1] for match in map(_MEASURE.fullmatch, sample)}
        if len(sample) > 2 and len(units) == 1 and None not in units:
            self.notes.append(
                f"Column {name!r} is read as categories, because it has units, as in "
                f"{sample[0]!r}. Remove them to have it read as numbers."
            )


def is_text(values: pa.ChunkedArray) -> bool:
    kind = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
    return kind in (pa.string(), pa.large_string())


def _sample(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Distinct values from all along the column."""
    present = texts.drop_null()
    rows = np.arange(0, len(present), len(present) // _SAMPLE + 1)
    return pa.chunked_array([present.take(rows).unique()])


def _resembles(sample: pa.ChunkedArray, kind: str) -> bool:
    if all_match(sample, r"(?i)^(true|false)$"):
        return kind == "number" and len(sample) > 0
    if not pc.any(pc.match_substring_regex(sample, _KINDS[kind].sign)).as_py():
        return False
    return 2 * min(r.null_count for r in _KINDS[kind].read(sample).values()) <= len(sample)


def _best_readings(texts: pa.ChunkedArray, kind: str) -> Readings:
    """The readings that leave the fewest values unread, and only one if they agree."""
    readings = _KINDS[kind].read(texts)
    fewest = min(values.null_count for values in readings.values())
    best = {key: values for key, values in readings.items() if values.null_count == fewest}
    first, *others = best.values()
    return {ANY: first} if others and first.equals(others[0]) else best


def _is_meant(texts: pa.ChunkedArray, values: pa.ChunkedArray) -> bool:
    """Whether what is unread are slips. Among whole numbers it may be codes: 1, 2, "3+"."""
    if values.null_count == texts.null_count:
        return True
    share = pc.count_distinct(values).as_py() / pc.count_distinct(texts).as_py()
    are_whole = pa.types.is_floating(values.type) and values.equals(pc.floor(values))
    return bool(share >= (0.9 if are_whole else 0.5))


def _vote(column: pa.ChunkedArray, kind: str) -> str:
    texts = without_markers(column.cast(pa.string()))
    if not _resembles(_sample(texts), kind):
        return ANY
    (convention, values), *others = _best_readings(texts, kind).items()
    return ANY if others or values.null_count > texts.null_count else convention
