"""A graph's inputs, and from them the float64 columns that `gbtrees.data.schema` defines."""

import json
from collections.abc import Mapping

import numpy as np

from gbtrees.data.schema import BLANK_WORDS, MARKERS, MISSING, UNSEEN, Column, Schema
from gbtrees.data.times import changes_of
from gbtrees.interop.export.onnx.graph import Graph, Tensor, concatenate
from gbtrees.interop.export.onnx.text import first_number, text_values
from gbtrees.interop.export.spellings import number_spellings, numbers_of, usual_spellings

MATRIX = "X"

# ONNX has no missing string. These are what blanks become when they are turned into text.
_BLANKS = ("", *BLANK_WORDS)
_LEAST_INT64 = np.iinfo(np.int64).min
_MOST_PADDED_LEVELS = 1_000
_HALF = 2**32
# A double holds today's seconds since 1970 to a quarter of a microsecond.
_TICKS_PER_SECOND = {"datetime": 1e6, "duration": 1e9}
_UNITS = {"datetime": "Seconds since 1970-01-01 UTC", "duration": "Seconds"}


def input_names(schema: Schema) -> tuple[str, ...]:
    if "" in schema.names:
        raise ValueError(
            f"Column {schema.names.index('')} has an empty name, which an ONNX input cannot "
            "have. Rename it, and fit again."
        )
    return (MATRIX,) if _takes_matrix(schema) else schema.names


def read_columns(graph: Graph, schema: Schema) -> Tensor:
    """Declare the inputs, and return the floats of a table, ``[N, width]``."""
    if _takes_matrix(schema):
        return _read_matrix(graph, schema)
    by_name = {}
    numbers = []
    words = []
    for column in (column for column in schema.columns if not column.is_id):
        if column.vector_length:
            name = f"{column.name}[]" if column.text else column.name  # its tags come as text too
            what = f"{column.vector_length} numbers; NaN is missing."
            numbers.append(graph.input(name, np.float64, column.vector_length, what))
        if column.vector_length and not column.text:
            by_name[column.name] = numbers[-1].select([0]).is_nan().astype(np.float64) + UNSEEN
        elif column.kind != "category":
            by_name[column.name] = _read_quantity(graph, column)
        else:
            strings = _strings(graph, column)
            by_name[column.name] = codes = _codes(strings, column)
            numbers += [first_number(strings, column.convention)] if column.has_number else []
            if column.text:
                words.append(text_values(strings, codes.equals(MISSING), column.text))
    filler = next(iter(by_name.values()))  # in the place of ids, which no feature reads
    return concatenate(
        [*(by_name.get(name, filler) for name in schema.names), *numbers, *words], axis=1
    )


def _takes_matrix(schema: Schema) -> bool:
    """Return whether the columns have no names, and doubles can stand for all their values."""
    return not (schema.named or schema.texts or schema.has_lists) and all(
        column.is_plain or (column.kind == "category" and numbers_of(column) is not None)
        for column in schema.columns
    )


def _read_matrix(graph: Graph, schema: Schema) -> Tensor:
    width = len(schema.columns)
    matrix = graph.input(MATRIX, np.float64, width, "A row of numbers; NaN is missing.")
    parts = [matrix]
    places = np.arange(width)
    for j, column in enumerate(schema.columns):
        if column.kind == "category":
            levels = np.append(np.array(column.levels, np.float64), np.nan)
            codes = np.append(np.arange(len(column.levels)), MISSING)
            places[j] = width + len(parts) - 1
            parts.append(matrix.take([j], axis=1).look_up(levels, codes, UNSEEN))
    places = np.append(places, np.array(list(schema.number_places), np.int64))
    return concatenate(parts, axis=1).take(places, axis=1) if len(parts) > 1 else matrix


def _read_quantity(graph: Graph, column: Column) -> Tensor:
    if column.kind != "number":
        return _read_time(graph, column)
    if column.origin:
        return _read_large_integers(graph, column)
    return graph.input(column.name, np.float64, 1, "A number; NaN is missing.")


def _strings(graph: Graph, column: Column) -> Tensor:
    what = "A text" if column.text else "A level"
    blank = json.dumps(_blanks_of(column)[0])
    return graph.input(column.name, object, 1, f"{what}; {blank} is missing.")


def _codes(text: Tensor, column: Column) -> Tensor:
    codes = (
        dict.fromkeys(_blanks_of(column), MISSING) | number_spellings(column) | column.level_codes
    )
    exact = _look_up(text, codes)
    if not (loose := _loose_spellings(column)):
        return exact
    return exact.put(exact.equals(UNSEEN), _look_up(_stripped(text), loose))


def _look_up(text: Tensor, codes: Mapping[str, float]) -> Tensor:
    keys = np.array([key.encode("utf-8", "surrogatepass") for key in codes], object)
    return text.look_up(keys, np.array([*codes.values()], np.float64), UNSEEN)


def _loose_spellings(column: Column) -> dict[str, float]:
    """Return the usual cases and Unicode forms of the levels.

    ONNX cannot convert text to one of each.
    """
    texts = dict.fromkeys(text for level in column.levels for text in usual_spellings(level))
    if len(column.levels) <= _MOST_PADDED_LEVELS:
        texts |= dict.fromkeys(level + end for level in column.levels for end in "\t\n\r\xa0")
    texts |= dict.fromkeys(sorted(MARKERS))
    # With a tab, a text is not itself a level, as is true of those that are looked up here.
    codes = {text: column.code_of(f"\t{text}") for text in texts}
    return {text: code for text, code in codes.items() if code != UNSEEN}


def _stripped(text: Tensor) -> Tensor:
    """Without spaces at its ends. A last row of text keeps the result one column wide."""
    longer = concatenate([text, text.graph.constant([["x"]], object)], axis=0)
    split = text.graph.apply("StringSplit", [longer], object, {"maxsplit": 0}, n_outputs=2)
    starts, ends = (text.graph.constant([end], np.int64) for end in (0, -1))
    return split.take(0, axis=2).apply("Slice", starts, ends, starts)


def _blanks_of(column: Column) -> list[str]:
    """Return the texts that stand for a missing value: at least one, and none of them a level."""
    spare = "<missing>"
    while spare in column.level_codes:
        spare += "_"
    blanks = _BLANKS[1:] if column.text and not column.knows_markers else _BLANKS
    return [text for text in blanks if text not in column.level_codes] or [spare]


def _read_time(graph: Graph, column: Column) -> Tensor:
    seconds = graph.input(column.name, np.float64, 1, f"{_UNITS[column.kind]}; NaN is missing.")
    whole = seconds.apply("Floor")
    ticks = _TICKS_PER_SECOND[column.kind]
    clock = whole + _zone_offsets(whole, column.zone) if column.zone else whole
    return (clock - float(column.origin)) + ((seconds - whole) * ticks).apply("Round") / ticks


def _zone_offsets(seconds: Tensor, zone: str) -> Tensor:
    changes, offsets = changes_of(zone)
    n_passed = (seconds > np.append(changes - 0.5, np.inf)).astype(np.int64).along("ReduceSum", [1])
    return seconds.like(offsets).take(n_passed, axis=0)


def _read_large_integers(graph: Graph, column: Column) -> Tensor:
    """Return the distance from the origin, in 32-bit halves so that it cannot overflow."""
    values = graph.input(column.name, np.int64, 1, f"An integer; {_LEAST_INT64} is missing.")
    low = values % _HALF
    high = ((values - low) // _HALF).astype(np.float64) - column.origin // _HALF
    distances = high * _HALF + (low.astype(np.float64) - column.origin % _HALF)
    return distances.put(values.equals(_LEAST_INT64), np.nan)
