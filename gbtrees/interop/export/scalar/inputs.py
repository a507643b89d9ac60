"""From a row's own values to the floats of a table, which `gbtrees.data.schema` defines."""

import string
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from gbtrees.data.cells import read_cell
from gbtrees.data.schema import BLANK_WORDS, MARKERS, MISSING, UNSEEN, Column, Schema
from gbtrees.data.times import changes_of
from gbtrees.interop.export.scalar.program import Program, Type, Values, concatenate
from gbtrees.interop.export.spellings import number_spellings, usual_spellings

Reading = Literal["number", "seconds", "is_instant", "integer", "text", "is_blank"]

SPACES = " \t\n\r"  # that `trim` removes

_TYPES: dict[Reading, Type] = {
    "number": "float",
    "seconds": "float",  # of a duration; or since 1970, in UTC if the time `is_instant`
    "is_instant": "truth",  # the time says what zone it is in
    "integer": "integer",  # any, if it `is_blank`
    "text": "text",  # the same
    "is_blank": "truth",
}
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_HALF = 2**32
# A double holds today's seconds since 1970 to a quarter of a microsecond.
_TICKS_PER_SECOND = {"datetime": 1e6, "duration": 1e9}


@dataclass(frozen=True)
class Input:
    """One way to read one of a row's values."""

    position: int
    reading: Reading
    column: Column = field(compare=False)


Read = Callable[[Reading], Values]


def reader_of(program: Program, position: int, column: Column) -> Read:
    def read(reading: Reading) -> Values:
        setting = Input(position, reading, column)
        return Values(program, (program.make("input", _TYPES[reading], setting=setting),))

    return read


def read_table(program: Program, schema: Schema) -> Values:
    """Return the floats of a row of a table."""
    floats = []
    numbers = []
    words = []
    for position, column in enumerate(schema.columns):
        read = reader_of(program, position, column)
        floats.append(_read_column(program, read, column))
        if column.n_numbers:
            numbers.append(_read_numbers(program, read, column).put(read("is_blank"), np.nan))
        if text := column.text:
            model = program.make("words", "floats", *read("text").scalars, setting=text)
            items = (program.make("item", "float", model, setting=k) for k in range(text.width))
            words.append(Values(program, tuple(items)).put(floats[-1].equals(MISSING), np.nan))
    return concatenate(floats + numbers + words)


def _read_numbers(program: Program, read: Read, column: Column) -> Values:
    (text,) = read("text").scalars
    if column.has_number:
        mark = column.convention or "."
        return Values(program, (program.make("number_in", "float", text, setting=mark),))
    if column.text:
        raise ValueError(
            f"Column {column.name!r} is read both as tags and as a vector, which one text cannot "
            "stand for. Export to ONNX, or fit with text_features=None."
        )
    places = range(column.vector_length)
    return Values(program, tuple(program.make("element", "float", text, setting=k) for k in places))


def _read_column(program: Program, read: Read, column: Column) -> Values:
    if column.is_id:
        return Values(program, (program.constant(MISSING, "float"),))
    if column.kind == "category":
        return _read_level(program, read, column)
    if column.kind != "number":
        return _read_time(program, read, column)
    if not column.origin:
        return read("number")
    # The distance from the origin is taken in 32-bit halves, so that it cannot overflow.
    low = read("integer") % _HALF
    high = ((read("integer") - low) // _HALF).astype(np.float64) - column.origin // _HALF
    distance = high * _HALF + (low.astype(np.float64) - column.origin % _HALF)
    return distance.put(read("is_blank"), np.nan)


def _read_time(program: Program, read: Read, column: Column) -> Values:
    seconds = read("seconds")
    clock = whole = seconds.floor()
    if column.zone:
        changes, offsets = changes_of(column.zone)
        periods = whole.map(lambda second: program.bucket(second, changes - 0.5))
        by_zone = whole + periods.pick_rows(np.append(0.0, offsets)[:, None])
        clock = whole.put(read("is_instant"), by_zone)
    ticks = _TICKS_PER_SECOND[column.kind]
    return (clock - float(column.origin)) + ((seconds - whole) * ticks + 0.5).floor() / ticks


def _read_level(program: Program, read: Read, column: Column) -> Values:
    """Most levels are found by one look-up of the text in its loosest form.

    Spellings that share that form but not their meaning are left to a stricter one.
    """
    text = read("text")
    forms: list[tuple[Values, Callable[[str], str]]] = [
        (text.apply("trim").apply("lower"), lambda word: word.strip(SPACES).translate(_LOWER)),
        (text.apply("trim"), lambda word: word.strip(SPACES)),
        (text, str),
    ]
    unsettled = _codes_by_spelling(column)
    codes = Values(program, (program.constant(UNSEEN, "integer"),))
    for in_form, to_form in forms:
        meanings = defaultdict(set)
        for spelling, code in unsettled.items():
            meanings[to_form(spelling)].add(code)
        unsettled = {s: code for s, code in unsettled.items() if len(meanings[to_form(s)]) > 1}
        table = {key: min(same) for key, same in meanings.items() if len(same) == 1}
        table = {key: code for key, code in table.items() if code != UNSEEN}
        if table:
            matched = in_form.look_up(
                np.array([*table], object), np.array([*table.values()]), UNSEEN
            )
            codes = matched.put(matched.equals(UNSEEN), codes)
    return codes.put(read("is_blank"), MISSING).astype(np.float64)


def _codes_by_spelling(column: Column) -> dict[str, int]:
    """Return what `predict` makes of the levels, the words for a blank, and their variants."""
    words = [*column.levels, "", *BLANK_WORDS, *sorted(MARKERS)]
    spellings = [text for word in words for text in (word, f" {word}", *usual_spellings(word))]
    codes = {text: read_cell(column, text) for text in dict.fromkeys(spellings)}
    known = {text: int(UNSEEN if code is None else code) for text, code in codes.items()}
    return known | number_spellings(column)
