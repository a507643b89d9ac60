"""Which kind of value a column of text holds, and by which convention it is written.

This module loads Arrow, so the estimators import it only when some text may hold a value.
"""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbtrees.data.cells import PLURALS
from gbtrees.data.numbers import numbers_in
from gbtrees.data.parsing.dates import (
    by_clock,
    find_zone,
    regular_order,
    sort_alike,
)
from gbtrees.data.parsing.known import (
    READERS,
    TextError,
    read_known,
    without_lone_units,
    without_strays,
)
from gbtrees.data.parsing.numbers import (
    find_unit,
    look_like_labels,
    look_like_phone_numbers,
    look_like_versions,
    read_plain_numbers,
)
from gbtrees.data.parsing.texts import (
    ANY,
    PANDAS_MARKERS,
    Readings,
    Texts,
    any_match,
    are_codes,
    as_levels,
    as_texts,
    as_words,
    cleaned,
    is_text,
    match_levels,
    matching,
    narrowed,
    without,
    without_markers,
)
from gbtrees.data.schema import Column, Kind, Schema

_SIGNS = {  # what many texts must have for a kind to be worth trying
    "datetime": r"^.{0,20}(\d[-/]\d|\d\.\d+\.\d|[\pL]{3}\W*\d|\d{4}\W?[\pL]|[Qq]\d\W?\d{4})",
    "duration": r"\d:\d|\d day|^P[\dT]",
    "number": r"\d|(?i)^(true|false)$",
}
_SAMPLE = 64  # texts that decide whether a column is worth reading as a kind
_FIRST_ROWS = 2_000  # of a file, which decide whether the rest is worth a look
_LONGEST = 48  # characters of a number or date
_MOST_STRAYS = 0.1  # of the distinct texts, for a column to be values and blanks alone


class Parsed(NamedTuple):
    """The values of some texts, and a column that says how they were written."""

    column: Column  # with no origin yet
    values: Any  # an Arrow array, which a category that also has numbers does not need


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

    def infer(
        self, name: str, texts: Texts, n_rows: int, has_blanks: bool, is_quantity: bool = False
    ) -> Parsed | None:
        """Return the values of a column's texts, or None if they are words or codes.

        Numbers stay a category too if they may be labels, or if blanks would not do for the texts
        beside them, unless the column `is_quantity`. Raises TextError if they have two readings.
        """
        if are_codes(texts) or look_like_phone_numbers(texts):
            return None
        for kind in READERS:
            if (unit := _unit_if_it_resembles(texts, kind)) is None:
                continue
            present = without_lone_units(texts, unit)
            column = Column(name, kind, unit=unit, tolerance="" if kind == "duration" else "text")
            if (parsed := self._read_most(column, present)) is None:
                continue
            is_stray = pc.and_(present.is_valid(), parsed.values.is_null())
            strays = present.filter(is_stray)
            # One word loses nothing as a blank, if nothing else is one.
            is_one_word = len(strays) == 1 and not any_match(strays, r"\d")
            is_lossless = is_one_word and not (has_blanks or present.null_count)
            if len(strays):
                self._note_strays(parsed.column, strays)
            if kind == "number" and not is_quantity:
                are_labels = look_like_labels(without(present, is_stray), unit, n_rows)
                needs_levels = are_labels or (len(strays) and not is_lossless)
                if needs_levels and _are_first_numbers(parsed, present):
                    mark = parsed.column.convention
                    return Parsed(Column(name, "category", has_number=True, convention=mark), None)
            if not len(strays):
                return parsed
            if is_lossless or len(strays) <= _MOST_STRAYS * len(texts):
                with suppress(TextError):
                    values = read_known(parsed.column, present)
                    if not is_lossless:
                        self._note_merged_words(parsed.column, strays)
                    return parsed._replace(values=values)
        return None

    def _note_strays(self, column: Column, strays: Texts) -> None:
        """Warn of a text that is probably a mistyped value, such as 30 February."""
        if (slip := _first_slip(column, strays)) is not None:
            warnings.warn(
                f"Column {column.name!r} looks like {PLURALS[column.kind]}, but {slip[:60]!r} is "
                "not written as the others are. Correct it, or it may be misread or be blank.",
                stacklevel=2,
            )

    def _note_merged_words(self, column: Column, strays: Texts) -> None:
        """Warn that words such as "ongoing" cannot be told from one another, or from a blank."""
        if _first_slip(column, strays) is None:
            warnings.warn(
                f"Column {column.name!r} holds {PLURALS[column.kind]}, so words such as "
                f"{strays[0].as_py()[:60]!r} all count as blanks. If they mean different things, "
                "give them a column of their own.",
                stacklevel=2,
            )

    def _read_most(self, column: Column, texts: Texts) -> Parsed | None:
        """Return the values of the texts that are some. Beside others, they must be unambiguous."""
        readings = _best_readings(READERS[column.kind](texts, None, column.unit))
        values = next(iter(readings.values()))
        readable = pc.if_else(values.is_valid(), texts, None)
        if column.kind == "datetime":
            column = replace(column, zone=find_zone(values, texts))
        try:
            return self._settle(column, readable, readings, may_choose=True)
        except TextError:
            if values.null_count > texts.null_count:
                return None
            raise

    def _settle(
        self, column: Column, texts: Texts, readings: Readings, may_choose: bool = False
    ) -> Parsed:
        """Return the one of the `readings` that is meant, or raise TextError.

        For a new feature it `may_choose` among readings that trees would make the same of.
        """
        required = self.chosen.get(column.kind) or self._settled.get(column.name, ANY)
        if required and required in readings:
            readings = {required: readings[required]}
        elif required and (column.kind == "datetime" or ANY not in readings):
            readings = READERS[column.kind](texts, required, column.unit)
        (convention, values), *others = readings.items()
        if values.null_count > texts.null_count:
            unread = texts.filter(pc.and_(texts.is_valid(), values.is_null()))
            raise TextError(replace(column, convention=required), unread[0].as_py(), {})
        if others:
            rival = next(other for _, other in others if not other.equals(values))
            row = pc.index(pc.not_equal(values, rival), True).as_py()
            convention = self._break_tie(column, texts[row].as_py(), readings)
            if may_choose and not convention:
                convention = self._choose(column, readings)
            if not convention:
                meanings = {key: reading[row].as_py() for key, reading in readings.items()}
                raise TextError(column, texts[row].as_py(), meanings)
        if convention:
            self._settled[column.name] = convention
        values = readings[convention]
        if column.kind == "datetime":
            values = by_clock(values, texts, column.zone)
        return Parsed(replace(column, convention=convention), values)

    def _choose(self, column: Column, readings: Readings) -> str:
        if column.kind == "datetime":
            return regular_order(readings)
        if not sort_alike(list(readings.values())):
            return ANY
        return "." if self.favours_points else ","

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
    strays: dict[str, str] = field(default_factory=dict)  # by column: a word among its values
    _markers: set[str] = field(default_factory=set)  # that stood for missing values

    def infer_column(self, name: str, cells: Any) -> Any:
        """Return the values that the cells seem to hold, or else the cells."""
        if not is_text(cells) or pa.types.is_dictionary(cells.type):
            return cells
        plain, readings = self._plain_numbers(cells)
        if readings and not (are_codes(plain) or _may_be_versions(plain)):
            column, values = self._settle(Column(name, "number"), plain, readings)
        elif _may_hold_values(cleaned(cells[:_FIRST_ROWS].unique())):
            distinct = cells.drop_null().unique()
            texts = cleaned(distinct)
            parsed = self.infer(name, texts, len(cells), has_blanks=cells.null_count > 0)
            if parsed is None or parsed.column.has_number:  # which the fit then finds for itself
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
                changed[j] = replace(text, origin=column.origin, is_id=column.is_id)
        return schema.with_columns(changed)

    def read_column(self, column: Column, cells: Any) -> Any:
        """Return the cells as the values that a model's `column` had in training."""
        if not is_text(cells) or (column.kind == "category" and not self.is_delimited):
            return cells
        if column.knows_markers or column.vector_length:
            return as_words(cells)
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
        return pc.take(self._read(column, texts), pc.index_in(cells, distinct))

    def read_quantity(self, name: str, cells: Any) -> Any:
        """Return the cells as numbers, in whatever one unit they have."""
        unit = find_unit(cleaned(cells.unique())) if is_text(cells) else None
        return self.read_column(Column(name, "number", unit=unit or ""), cells)

    def _note_strays(self, column: Column, strays: Texts) -> None:
        """A mistyped value is refused, since an error can name its line."""
        if (slip := _first_slip(column, strays)) is not None:
            raise TextError(replace(column, convention=ANY), slip, {})
        self.strays[column.name] = strays[0].as_py()

    def _note_merged_words(self, column: Column, strays: Texts) -> None:
        """The command tells of them from `strays`, with their lines."""

    def _read(self, column: Column, texts: Texts) -> Any:
        """Return the texts as values of `column`, or raise TextError.

        A file has its own decimal mark, as it has its own separator. It also settles the order of
        dates, but only for a model that has none.
        """
        if column.kind == "datetime" and column.convention and not self.chosen.get(column.kind):
            return read_known(column, texts)
        texts = without_strays(column, without_lone_units(texts, column.unit))
        readings = READERS[column.kind](texts, None, column.unit)
        return self._settle(column, texts, _best_readings(readings)).values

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


def parse_levels(
    columns: Mapping[int, Column], n_rows: int, quantities: Collection[int]
) -> dict[int, Parsed]:
    """Return the values of those categories of a frame whose levels are values."""
    texts = {j: cleaned(as_texts(column.levels)) for j, column in columns.items()}
    parser = Parser(texts.values)
    parsed_columns = {}
    for j, column in columns.items():
        try:
            parsed = parser.infer(column.name, texts[j], n_rows, column.has_blanks, j in quantities)
        except TextError as error:
            raise error.worded(None, ", or list it in categorical_features") from None
        if parsed is not None:
            parsed_columns[j] = parsed
    return parsed_columns


def _first_slip(column: Column, strays: Texts) -> str | None:
    """Return a text that is meant as a value. Among numbers, "<5" and "V57" are not."""
    pattern = r"^[+-]?\d*[.,][\d.,]*\d$" if column.kind == "number" else r"\d"
    return next(iter(matching(strays, pattern).drop_null().to_pylist()), None)


def _are_first_numbers(parsed: Parsed, texts: Texts) -> bool:
    """Return whether the values are what a category would give as its texts' numbers."""
    is_read = parsed.values.is_valid()
    numbers = numbers_in(texts.filter(is_read).to_pylist(), parsed.column.convention)
    return np.allclose(numbers, parsed.values.filter(is_read).to_numpy(), rtol=1e-12, atol=0)


def _may_be_versions(cells: Texts) -> bool:
    first = cells[:_FIRST_ROWS]
    distinct = first.unique()
    return 4 * len(distinct) <= len(first) and look_like_versions(distinct)


def _count_signs(texts: Texts, kind: Kind) -> int:
    """Return how many of the texts may be of this kind, going by their length and their signs."""
    is_short = pc.less_equal(pc.utf8_length(texts), _LONGEST)
    has_signs = pc.match_substring_regex(texts, narrowed(_SIGNS[kind], texts))
    return len(texts.filter(pc.and_(is_short, has_signs)))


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
    n_unread = min(values.null_count for values in READERS[kind](short, None, unit).values())
    if 2 * n_unread > len(sample):
        return None
    return find_unit(texts) if kind == "number" and len(present) > len(sample) else unit


def _best_readings(readings: Readings) -> Readings:
    """Return the readings that leave the fewest texts unread, and only one if they agree."""
    fewest = min(values.null_count for values in readings.values())
    best = {key: values for key, values in readings.items() if values.null_count == fewest}
    first, *others = best.values()
    return {ANY: first} if others and all(map(first.equals, others)) else best


def _vote(texts: Texts, kind: Kind) -> str:
    """Return the only convention by which a column can be read, if there is just one."""
    if (unit := _unit_if_it_resembles(texts, kind)) is None:
        return ANY
    (convention, values), *others = _best_readings(READERS[kind](texts, None, unit)).items()
    return ANY if others or values.null_count > texts.null_count else convention
