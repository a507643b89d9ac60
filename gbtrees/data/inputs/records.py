"""Rows of Python values, as dicts or lists, read without building a frame."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from gbtrees.data.cells import are_plain_numbers, cell_of, read_cell, read_cells
from gbtrees.data.errors import DataError
from gbtrees.data.schema import MARKERS, Column, Schema
from gbtrees.data.vectors import convert, from_objects, numbers_of, words_of

_FEW_ROWS = 4  # more are read a column at a time
_WORD = re.compile(r"(?!.*(inf|nan|true|false))[a-z]+( [a-z]+)*", re.ASCII | re.IGNORECASE)


def is_row(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return True
    sized = isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0
    return sized and not isinstance(value, str | bytes)


def as_one_row(record: Mapping[Any, Any], has_lists: bool = False) -> list[Any]:
    if record and not has_lists and all(map(is_row, record.values())):
        raise ValueError(
            "X is a dict of columns, but a dict stands for one row. Pass pandas.DataFrame(X)."
        )
    return [record]


def split_rows(rows: Sequence[Any]) -> tuple[list[Any] | None, list[Sequence[Any]]]:
    """Return the labels that dicts, series or named tuples carry, if any, and each row's values."""
    if len(rows) and (isinstance(rows[0], Mapping) or _are_labelled(rows)):
        return _split_dicts(list(map(_as_dict, rows)))
    return None, _checked_rows(rows)


def _labels_of(row: Any) -> list[Any]:
    if isinstance(row, tuple):
        return list(getattr(row, "_fields", ()))
    return list(row.keys()) if hasattr(row, "keys") else []


def _are_labelled(rows: Sequence[Any]) -> bool:
    """Windows of one series are not: their labels are rows' numbers, or dates."""
    labels = _labels_of(rows[0])
    if not 0 < len(labels) == len(set(labels)):
        return False
    are_names = all(isinstance(label, str) for label in labels)
    return are_names or all(set(_labels_of(row)) == set(labels) for row in rows)


def _as_dict(row: Any) -> Any:
    labels = [] if isinstance(row, Mapping) else _labels_of(row)
    return dict(zip(labels, row, strict=True)) if labels else row


def in_order(
    rows: Sequence[Sequence[Any]], positions: Sequence[int | None]
) -> Sequence[Sequence[Any]]:
    if isinstance(positions, range):
        return rows
    return [[None if j is None else row[j] for j in positions] for row in rows]


def _checked_rows(rows: Sequence[Any]) -> list[Any]:
    """Return the rows, each indexable by position, after checking that they are equally long."""
    for index, row in enumerate(rows):
        if not is_row(row) or len(row) != len(rows[0]):
            fault = f"has {len(row)}" if is_row(row) else f"is a {type(row).__name__}"
            raise ValueError(
                f"Row 0 of X has {len(rows[0])} values but row {index} {fault}. "
                "Give every row the same length, with None for a missing value."
            )
    return [row if isinstance(row, list | tuple | np.ndarray) else list(row) for row in rows]


def _split_dicts(dicts: Sequence[Any]) -> tuple[list[Any], list[Sequence[Any]]]:
    """Return the keys in order of appearance, and each dict's values in that order."""
    keys = list(dict.fromkeys(chain.from_iterable(d for d in dicts if isinstance(d, Mapping))))
    _require_keys(dicts, keys)
    return keys, [[record[key] for key in keys] for record in dicts]


def pick_from_dicts(dicts: Sequence[Any], schema: Schema) -> list[Sequence[Any]]:
    """Return each dict's values for the schema's columns; other keys are ignored."""
    if schema.id_names:
        blanks = dict.fromkeys(schema.id_names)
        dicts = [{**blanks, **row} if isinstance(row, Mapping) else row for row in dicts]
    if set(map(type, dicts)) != {dict}:  # a defaultdict would make a value up
        _require_keys(dicts, schema.names)
    try:
        rows = list(map(schema.pick, dicts))
    except (LookupError, TypeError):
        _require_keys(dicts, schema.names)
        raise
    return rows if schema.n_columns > 1 else [(value,) for value in rows]


def _require_keys(dicts: Sequence[Any], keys: Sequence[Any]) -> None:
    for index, record in enumerate(dicts):
        if not isinstance(record, Mapping):
            raise TypeError(f"Row 0 of X has labels but row {index} is a {type(record).__name__}.")
        if absent := [key for key in keys if key not in record]:
            raise ValueError(
                f"Row {index} of X lacks the columns {absent}. "
                "Give every row every column, with None for a missing value."
            ) from None


def read_rows(rows: Sequence[Sequence[Any]], schema: Schema) -> np.ndarray:
    """Return the float64 matrix of a table, from rows in the schema's column order."""
    if schema.is_plain and are_plain_numbers(chain.from_iterable(rows)):
        try:
            return np.array(rows, np.float64)
        except OverflowError:
            pass
    columns = schema.columns
    if len(rows) <= _FEW_ROWS:
        cells = [list(map(read_cell, columns, row)) for row in rows]
        unread = {j for row in cells if None in row for j, cell in enumerate(row) if cell is None}
        matrix = np.array(cells, np.float64)
    else:
        matrix = np.empty((len(columns), len(rows))).T
        unread = set()
        for j, column in enumerate(columns):
            matrix[:, j] = floats = read_cells(column, list(map(itemgetter(j), rows)))
            if None in floats:
                unread.add(j)
    for j in sorted(unread):  # it is text to parse, or else an error
        matrix[:, j] = _parse([row[j] for row in rows], columns[j])
    if schema.width == schema.n_columns:
        return matrix
    further = [
        *(
            numbers_of([row[j] for row in rows], schema.columns[j], int)
            for j in schema.number_places
        ),
        *(words_of([row[j] for row in rows], schema.columns[j]) for j in schema.texts),
    ]
    return np.vstack([matrix.T, *further]).T


def _parse(values: Sequence[Any], column: Column) -> np.ndarray:
    """A service may have nothing but NumPy. A text that needs more is then the row's fault."""
    if column.kind == "number" and not (column.unit or column.tolerance):
        # The parser would take a tenth of a second to refuse a word.
        for row, value in enumerate(values):
            if type(value) is str and _WORD.fullmatch(value) and value not in MARKERS:
                raise DataError(
                    f"Column {column.name!r} held numbers in fit, but holds ",
                    cell_of(value, row),
                    ".",
                    remedy="Convert it, as with pandas.to_numeric.",
                    column=column.name,
                )
    try:
        return np.asarray(convert(from_objects(values), column)[:])
    except ModuleNotFoundError as error:
        row = next(i for i, value in enumerate(values) if read_cell(column, value) is None)
        raise DataError(
            f"Column {column.name!r} holds ",
            cell_of(values[row], row),
            f", which is not plain, and {error.name} is not installed to parse it.",
            remedy="Send a number, or a date in ISO form.",
            column=column.name,
        ) from error
