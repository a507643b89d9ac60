"""Bind a vector to its column: the result, indexed by rows, gives the values that a model sees."""

from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from gbtrees.data import cells, times, zones
from gbtrees.data.disk.spool import Spool, SpooledArray
from gbtrees.data.schema import MISSING, UNSEEN, Column
from gbtrees.data.text import Text
from gbtrees.data.vectors import Coded, Typed, Vector

_DTYPE_KINDS = {"number": "biuf", "datetime": "M", "duration": "m"}


@dataclass(frozen=True)
class Distances:
    """Numbers or times measured from an origin, converted only when rows are asked for."""

    vector: Typed
    origin: int
    zone: str = ""

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        values = self.vector.values[rows]
        if values.dtype.kind in "Mm":
            seconds, nanoseconds = times.split_array(values)
            if self.zone and self.vector.zone is not None:
                is_same = self.vector.zone == self.zone
                own = 0 if is_same else zones.offsets_at(self.vector.zone, seconds)
                seconds = seconds + zones.to_clock(self.zone, seconds, own)
            result = _subtract_integers(seconds, self.origin) + nanoseconds / times.BILLION
            result[np.isnat(values)] = np.nan
        elif values.dtype.kind in "iu" and self.origin:
            result = _subtract_integers(values, self.origin)
        else:
            result = values.astype(np.float64) - float(self.origin)
        if self.vector.missing is not None:
            result[self.vector.missing[rows]] = np.nan
        return result


Converted = np.ndarray | Distances | SpooledArray


def kept(column: Converted, spool: Spool | None) -> Converted:
    """Return the column as a table keeps it: in the spool, if it has one."""
    is_constant = isinstance(column, np.ndarray) and column.strides == (0,)
    return column if spool is None or is_constant else SpooledArray(spool, column[:])


def convert(vector: Vector, column: Column) -> Converted:
    """Check that the vector belongs in the column, and wrap it. Typed data is not copied."""
    if column.is_id and column.kind == "category":
        return np.broadcast_to(np.int32(MISSING), len(vector))
    if not (isinstance(vector, Typed) and _matches(vector.values.dtype, column)):
        return _convert_coded(vector.coded(), column)
    if column.is_plain and vector.missing is None:
        return vector.values
    distances = Distances(vector, column.origin, column.zone)
    return distances[:] if column.zone else distances  # a change of clock is too slow to repeat


def convert_words(vector: Vector, text: Text) -> list[Converted]:
    """Return the floats of a column's text model. Each distinct text is worked on once."""
    coded = vector.coded()
    used, values = coded.used()
    is_present = np.array([not cells.is_missing(value) for value in values], bool)
    floats = text.values([cells.level_text(value) for value in compress(values, is_present)])
    return [coded.recode(used[is_present], own, np.nan, np.float64) for own in floats]


def _matches(dtype: np.dtype, column: Column) -> bool:
    if dtype.kind == "m" and not times.has_fixed_length(dtype):
        return False
    return dtype.kind in _DTYPE_KINDS.get(column.kind, "")


def _convert_coded(vector: Coded, column: Column) -> np.ndarray:
    used, values = vector.used()
    is_text = np.array([column.kind != "category" and isinstance(v, str) for v in values], bool)
    parsed = iter(_parse(vector, column, used[is_text], list(compress(values, is_text))))
    pairs = zip(values, is_text.tolist(), strict=True)
    floats = [next(parsed) if flag else cells.read_cell(column, value) for value, flag in pairs]
    if None in floats:
        row = vector.first_row(used[[number is None for number in floats]])
        raise cells.mismatch(column, vector.value(row), row)
    if column.kind == "category":
        if UNSEEN in floats and _are_codes(values, column):
            row = vector.first_row(used[[code == UNSEEN for code in floats]])
            raise cells.mismatch(column, vector.value(row), row)
        return vector.recode(used, floats, MISSING, np.int32)
    return vector.recode(used, floats, np.nan, np.float64)


def _parse(vector: Coded, column: Column, codes: np.ndarray, strings: list[str]) -> list[float]:
    """Return the floats of the `strings` that have these `codes` in the vector."""
    if not strings:
        return []
    from gbtrees.data.parsing.strings import read_values

    values = read_values(column, strings, lambda i: vector.first_row(codes[i]))
    return Distances(values, column.origin)[:].tolist()


def _are_codes(values: list[Any], column: Column) -> bool:
    """Return whether several numbers, and nothing else, stand where no level is a number."""
    present = [value for value in values if not cells.is_missing(value)]
    are_numbers = len(present) > 1 and all(cells.kind_of(value) == "number" for value in present)
    return are_numbers and bool(column.levels) and not (column.levels_by_number or column.text)


def _subtract_integers(values: np.ndarray, origin: int) -> np.ndarray:
    """Return ``values - origin`` as float64, rounded once.

    Working in 32-bit halves cannot overflow.
    """
    values = values.astype(np.uint64 if values.dtype.kind == "u" else np.int64, copy=False)
    high = (values >> 32).astype(np.float64) - (origin >> 32)
    low = (values & 0xFFFFFFFF).astype(np.float64) - (origin & 0xFFFFFFFF)
    return high * 2.0**32 + low
