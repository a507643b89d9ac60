"""Which kind of value a column of text holds, and by which convention it is written.

This module loads Arrow, so the estimators import it only when some text may hold a value.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbtrees.data.cells import CONVERTERS, PLURALS
from gbtrees.data.errors import Cell, DataError
from gbtrees.data.parsing.dates import by_clock, find_zone, read_dates, read_durations
from gbtrees.data.parsing.numbers import (
    find_unit,
    look_like_codes,
    read_numbers,
    read_plain_numbers,
)
from gbtrees.data.parsing.texts import (
    ANY,
    MARKERS,
    PANDAS_MARKERS,
    Readings,
    Texts,
    are_codes,
    as_levels,
    as_texts,
    as_words,
    cleaned,
    is_text,
    match_levels,
    without,
    without_markers,
)
from gbtrees.data.schema import Column, Kind, Schema

_READERS: dict[Kind, Callable[[Texts, str | None, str], Readings]] = {
    "datetime": read_dates,
    "duration": read_durations,
    "number": read_numbers,
}
_SIGNS = {  # what many texts must have for a kind to be worth trying
    "datetime": r"^.{0,20}(\d[-/]\d|\d\.\d+\.\d|\pL{3}\W+\d)",
    "duration": r"\d:\d|\d day|^P[\dT]",
    "number": r"\d|(?i)^(true|false)$",
}
_SAMPLE = 64  # texts that decide whether a column is worth reading as a kind
_FIRST_ROWS = 2_000  # of a file, which decide whether the rest is worth a look
_LONGEST = 48  # characters of a number or date
_FEWEST_FOR_A_WARNING = 20  # so few numbers serve as well as categories


class Parsed(NamedTuple):
    """The values of some texts, and a column that says how they were written."""

    column: Column  # with no origin yet
    values: Any  # an Arrow array


class TextError(ValueError):
    """A text that does not fit its column, or that has several `meanings`, by convention.

    The estimators and the command each word it for their users.
    """

    def __init__(self, column: Column, text: str, meanings: Mapping[str, Any]) -> None:
        super().__init__(column, text, meanings)
        self.column = column
        self.text = text
        self.meanings = meanings
        self.alternatives = " or ".join(dict.fromkeys(map(str, meanings.values())))
        self.expected = PLURALS[column.kind] + (f" in {column.unit!r}" if column.unit else "")


@dataclass
class Parser:
    """Reads the text columns of one table, whose conventions settle one another's.

    Texts come `cleaned`, and each only once. A column that is read in batches is held to the
    convention of the first batch that needs one.
    """

    all_texts: Callable[[], Iterable[Texts]] = tuple  # called only if a column is ambiguous
    chosen: Mapping[str, str | None] = field(default_factory=dict)  # the user's convention by kind
    favours_points: bool = True  # whether 1.234 is below 2 if nothing else says
    _votes: dict[str, set[str]] = field(default_factory=dict)  # by kind
    _settled: dict[str, str] = field(default_factory=dict)  # conventions by column

    def infer(self, name: str, texts: Texts, n_rows: int) -> Parsed | None:
        """Return the values of a column's texts, or None if they are words or codes.

        Raises TextError if all but a few are values, or if they have two readings.
        """
        if are_codes(texts) or look_like_codes(name, texts, n_rows):
            return None
        for kind, read in _READERS.items():
            if (unit := _unit_if_it_resembles(texts, kind)) is None:
                continue
            present = _without_lone_units(texts, unit)
            readings = _best_readings(read(present, None, unit))
            if _is_meant(present, next(iter(readings.values()))):
                zone = find_zone(present) if kind == "datetime" else ""
                return self._settle(Column(name, kind, unit=unit, zone=zone), present, readings)
        return None

    def read(self, column: Column, texts: Texts) -> Parsed:
        """Return the texts as values of `column`, or raise TextError."""
        texts = _without_lone_units(texts, column.unit)
        readings = _READERS[column.kind](texts, None, column.unit)
        return self._settle(column, texts, _best_readings(readings))

    def _settle(self, column: Column, texts: Texts, readings: Readings) -> Parsed:
        """Return the one of the `readings` that is meant, or raise TextError."""
        required = self.chosen.get(column.kind) or self._settled.get(column.name, ANY)
        if required and required in readings:
            readings = {required: readings[required]}
        elif required and (column.kind == "datetime" or ANY not in readings):
            readings = _READERS[column.kind](texts, required, column.unit)
        (convention, values), *others = readings.items()
        if values.null_count > texts.null_count:
            unread = texts.filter(pc.and_(texts.is_valid(), values.is_null()))
            raise TextError(replace(column, convention=required), unread[0].as_py(), {})
        if others:
            rival = next(other for _, other in others if not other.equals(values))
            row = pc.index(pc.not_equal(values, rival), True).as_py()
            convention = self._break_tie(column, texts[row].as_py(), readings)
            if not convention:
                meanings = {key: reading[row].as_py() for key, reading in readings.items()}
                raise TextError(column, texts[row].as_py(), meanings)
        if convention:
            self._settled[column.name] = convention
        values = by_clock(readings[convention], texts, column.zone)
        return Parsed(replace(column, convention=convention), values)

    def _break_tie(self, column: Column, text: str, readings: Readings) -> str:
        """Return the convention that the other columns need, or else that of `fit`, or none."""
        if column.kind not in self._votes:
            self._votes[column.kind] = {_vote(texts, column.kind) for texts in self.all_texts()}
        votes = self._votes[column.kind] & readings.keys()
        if column.convention in votes:
            return column.convention
        if votes:
            return votes.pop() if len(votes) == 1 else ANY
        if column.convention in readings and (column.convention != "." or self.favours_points):
            return column.convention
        has_point = "." in text and self.favours_points
        return "." if column.kind == "number" and (has_point or column.unit in ("$", "£")) else ANY


@dataclass
class FileParser(Parser):
    """Reads whole Arrow columns of a data file, and leaves alone those that are not text.

    In a frame or in Parquet, someone chose to store a column as strings. Delimited text has no
    choice, so there plain digits are numbers and "NA" may be missing, as in `pandas.read_csv`.
    """

    is_delimited: bool = True
    inferred: dict[str, Column] = field(default_factory=dict)  # the columns that held values
    stray_words: dict[str, str] = field(default_factory=dict)  # that keep digits from being numbers
    _markers: set[str] = field(default_factory=set)  # that stood for missing values

    def infer_column(self, name: str, cells: Any) -> Any:
        """Return the values that the cells seem to hold, or else the cells."""
        if not is_text(cells) or pa.types.is_dictionary(cells.type):
            return cells
        plain, readings = self._plain_numbers(cells)
        if readings and not are_codes(plain):
            column, values = self._settle(Column(name, "number"), plain, readings)
        elif _may_hold_values(cleaned(cells[:_FIRST_ROWS].unique())):
            distinct = cells.drop_null().unique()
            texts = cleaned(distinct)
            if (parsed := self.infer(name, texts, len(cells))) is None:
                words = texts.filter(pc.invert(pc.utf8_is_digit(texts)))
                if 0 < 2 * len(words) <= len(texts) - texts.null_count:
                    self.stray_words[name] = words[0].as_py()
                return cells
            column = parsed.column
            values = pc.take(parsed.values, pc.index_in(cells, distinct))
        else:
            return cells
        self.inferred[name] = column
        return self._noting_markers(cells, values)

    def declare_column(self, cells: Any) -> Any:
        """Return the cells as categories, whatever they look like."""
        return self._noting_markers(cells, as_levels(cells)) if self.is_delimited else cells

    def with_markers_missing(self, words: Texts) -> Texts:
        """Return a column of words, with null for what was missing among the inferred values."""
        # A column with empty cells has another way to say "missing". There "NA" may be Namibia.
        return words if words.null_count else without_markers(words, self._markers)

    def with_conventions(self, schema: Schema) -> Schema:
        """Return the schema of the inferred values, knowing how the file had written them."""
        changed = {}
        for j, column in enumerate(schema.columns):
            text = self.inferred.get(column.name)
            if text and text.kind == column.kind:
                changed[j] = replace(
                    column, convention=text.convention, unit=text.unit, zone=text.zone
                )
        return schema.with_columns(changed)

    def read_column(self, column: Column, cells: Any) -> Any:
        """Return the cells as the values that a model's `column` had in training."""
        if not is_text(cells) or (column.kind == "category" and not self.is_delimited):
            return cells
        if column.text:
            return without_markers(as_words(cells), PANDAS_MARKERS - column.level_codes.keys())
        if column.kind == "category":
            return match_levels(cells, column.levels)
        if column.kind == "number" and not column.unit:
            plain, readings = self._plain_numbers(cells)
            if readings:
                return self._settle(column, plain, readings).values
        cells = cells.cast(pa.large_string())
        distinct = cells.drop_null().unique()
        texts = cleaned(distinct)
        if texts.null_count == len(texts):
            return pa.chunked_array([pa.nulls(len(cells), pa.float64())])
        return pc.take(self.read(column, texts).values, pc.index_in(cells, distinct))

    def read_quantity(self, name: str, cells: Any) -> Any:
        """Return the cells as numbers, in whatever one unit they have."""
        unit = find_unit(cleaned(cells.unique())) if is_text(cells) else None
        return self.read_column(Column(name, "number", unit=unit or ""), cells)

    def _plain_numbers(self, cells: Texts) -> tuple[Texts, Readings]:
        """Return the cells without markers, and readings if `pandas.read_csv` would see numbers."""
        if not self.is_delimited:
            return cells, {}
        readings = read_plain_numbers(cells)
        if not readings and read_plain_numbers(
            without_markers(cells[:_FIRST_ROWS], PANDAS_MARKERS)
        ):
            cells = without_markers(cells, PANDAS_MARKERS)
            readings = read_plain_numbers(cells)
        if not readings or cells.null_count == len(cells):
            return cells, {}
        return cells, _best_readings(readings)

    def _noting_markers(self, cells: Texts, values: Any) -> Any:
        if self.is_delimited and values.null_count > cells.null_count:
            missing = cells.filter(values.is_null()).unique().to_pylist()
            self._markers |= PANDAS_MARKERS.intersection(missing)
        return values


def parse_levels(columns: Mapping[int, Column], n_rows: int) -> dict[int, Parsed]:
    """Return the values of those categories of a frame whose levels are values."""
    texts = {j: cleaned(as_texts(column.levels)) for j, column in columns.items()}
    parser = Parser(texts.values)
    parsed_columns = {}
    for j, column in columns.items():
        try:
            if parsed := parser.infer(column.name, texts[j], n_rows):
                parsed_columns[j] = parsed
        except TextError as error:
            if error.meanings:
                raise _worded(error, None, ", or list it in categorical_features") from None
            if len(column.levels) > _FEWEST_FOR_A_WARNING:
                warnings.warn(
                    f"Column {column.name!r} is read as text. It looks like {error.expected}, but "
                    f"also holds {error.text[:60]!r}. Correct that, or list it in "
                    "categorical_features.",
                    stacklevel=2,
                )
    return parsed_columns


def parse_strings(column: Column, strings: Sequence[str], row_of: Callable[[int], int]) -> Any:
    """Return the strings as values of `column`. An error names the row of a string's position."""
    texts = cleaned(as_texts(strings))
    try:
        return Parser().read(column, texts).values
    except TextError as error:
        raise _worded(error, row_of(texts.to_pylist().index(error.text)), "") from None


def _worded(error: TextError, row: int | None, remedy: str) -> DataError:
    shown = repr(error.text[:60])
    fault = "is ambiguous:" if error.meanings else f"held {error.expected} in fit, but holds"
    return DataError(
        f"Column {error.column.name!r} {fault} ",
        shown if row is None else Cell(row, shown),
        f" may be {error.alternatives}." if error.meanings else ".",
        remedy=f"Convert it, as with pandas.{CONVERTERS[error.column.kind]}{remedy}.",
        column=error.column.name,
    )


def _count_signs(texts: Texts, kind: Kind) -> int:
    """Return how many of the texts may be of this kind, going by their length and their signs."""
    is_short = pc.less_equal(pc.utf8_length(texts), _LONGEST)
    return len(texts.filter(pc.and_(is_short, pc.match_substring_regex(texts, _SIGNS[kind]))))


def _may_hold_values(texts: Texts) -> bool:
    return 4 * _count_signs(texts, "number") >= len(texts) - texts.null_count


def _unit_if_it_resembles(texts: Texts, kind: Kind) -> str | None:
    """Return the unit, which may be "", if many of the texts are of this kind."""
    present = texts.drop_null()
    sample = present.take(np.arange(0, len(present), len(present) // _SAMPLE + 1))
    if 2 * _count_signs(sample, kind) < max(len(sample), 1):
        return None
    short = without(sample, pc.greater(pc.utf8_length(sample), _LONGEST))
    unit = find_unit(short) if kind == "number" else ""
    if unit is None:
        return None
    n_unread = min(values.null_count for values in _READERS[kind](short, None, unit).values())
    if 2 * n_unread > len(sample):
        return None
    return find_unit(texts) if kind == "number" and len(present) > len(sample) else unit


def _without_lone_units(texts: Texts, unit: str) -> Texts:
    """A missing number may still have its unit, as in "null bhp"."""
    if not unit:
        return texts
    rest = pc.utf8_trim_whitespace(pc.replace_substring(pc.utf8_lower(texts), unit, ""))
    return without(texts, pc.is_in(rest, pa.array(["", *MARKERS], rest.type)))


def _best_readings(readings: Readings) -> Readings:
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
    """Return the only convention by which a column can be read, if there is just one."""
    if (unit := _unit_if_it_resembles(texts, kind)) is None:
        return ANY
    (convention, values), *others = _best_readings(_READERS[kind](texts, None, unit)).items()
    return ANY if others or values.null_count > texts.null_count else convention
