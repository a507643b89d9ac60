"""Rows of Python values, as dicts or lists, read without building a frame."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from gbtrees.data.cells import mismatch, read_cell
from gbtrees.data.schema import Schema

# NumPy converts these to float64 as read_cell would. It would also parse text, hence the list.
_PLAIN_TYPES = frozenset({float, int, bool, type(None), np.float64, np.float32, np.int64, np.int32})


def is_row(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return True
    sized = isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0
    return sized and not isinstance(value, str | bytes)


def checked_rows(rows: Sequence[Any]) -> list[Any]:
    """The rows, each indexable by position, after checking that they are equally long."""
    for index, row in enumerate(rows):
        if not is_row(row) or len(row) != len(rows[0]):
            found = f"has {len(row)}" if is_row(row) else f"is a {type(row).__name__}"
            raise ValueError(
                f"Row 0 of X has {len(rows[0])} values but row {index} {found}. "
                "Give every row the same length, with None for a missing value."
            )
    return [row if isinstance(row, list | tuple | np.ndarray) else list(row) for row in rows]


def split_dicts(dicts: Sequence[Any]) -> tuple[list[Any], list[Sequence[Any]]]:
    """The keys in order of appearance, and each dict's values in that order."""
    keys = list(dict.fromkeys(chain.from_iterable(d for d in dicts if isinstance(d, Mapping))))
    _require_keys(dicts, keys)
    return keys, [[record[key] for key in keys] for record in dicts]


def pick_from_dicts(dicts: Sequence[Any], schema: Schema) -> list[Sequence[Any]]:
    """Each dict's values for the schema's columns; other keys are ignored."""
    try:
        rows = list(map(schema.pick, dicts))
    except (LookupError, TypeError):
        _require_keys(dicts, schema.names)
        raise
    return rows if len(schema.columns) > 1 else [(value,) for value in rows]


def _require_keys(dicts: Sequence[Any], keys: Sequence[Any]) -> None:
    for index, record in enumerate(dicts):
        if not isinstance(record, Mapping):
            raise TypeError(f"Row 0 of X is a dict but row {index} is a {type(record).__name__}.")
        if absent := [key for key in keys if key not in record]:
            raise ValueError(
                f"Row {index} of X lacks the columns {absent}. "
                "Give every row every column, with None for a missing value."
            ) from None


def read_rows(rows: Sequence[Sequence[Any]], schema: Schema) -> np.ndarray:
    """The float64 matrix ``[n_rows, n_columns]`` of rows in the schema's column order."""
    if schema.is_plain and _PLAIN_TYPES.issuperset(map(type, chain.from_iterable(rows))):
        try:
            return np.array(rows, np.float64)
        except OverflowError:
            pass
    matrix = np.empty((len(rows), len(schema.columns)))
    for index, row in enumerate(rows):
        cells = list(map(read_cell, schema.columns, row))
        if None in cells:
            j = cells.index(None)
            raise mismatch(schema.columns[j], row[j], index)
        matrix[index] = cells
    return matrix
