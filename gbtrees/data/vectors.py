"""One column of input, out of its container, and its conversion to the floats that a model sees.

It is ``Typed``, a view of a NumPy array, or ``Coded``: distinct values and a code per row, so that
Python code runs once per distinct value.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from gbtrees.data import cells, times
from gbtrees.data.disk.spool import Spool, SpooledArray
from gbtrees.data.errors import DataError
from gbtrees.data.libraries import pandas_has, pd
from gbtrees.data.numbers import as_vector, numbers_in
from gbtrees.data.schema import MARKERS, MISSING, UNSEEN, Column
from gbtrees.ops.runtime.threads import chunks_of

_CHUNK = 1 << 16
_FLOATS = frozenset({float, np.float64, np.float32})
_DTYPE_KINDS = {"number": "biuf", "datetime": "M", "duration": "m"}


@dataclass(slots=True)
class Coded:
    """``distinct[codes]``, where the code -1 is missing.

    ``distinct`` may have unused, repeated or missing entries. ``declared`` says that the container
    calls the column categorical, and ``ordered`` that it lists ``distinct`` from the least up.
    """

    codes: np.ndarray
    distinct: Any
    declared: bool = False
    ordered: bool = False

    def __len__(self) -> int:
        return len(self.codes)

    def coded(self) -> "Coded":
        return self

    def value(self, row: int) -> Any:
        return None if self.codes[row] < 0 else self.distinct[self.codes[row]]

    def used(self, keep: np.ndarray | None = None) -> tuple[np.ndarray, list[Any]]:
        """Return the codes that occur (in the rows of the mask ``keep``), and their values."""
        occurs = np.zeros(len(self.distinct) + 1, bool)
        for rows in _chunks(len(self)):
            codes = self.codes[rows] if keep is None else self.codes[rows][keep[rows]]
            occurs[codes.astype(np.intp, copy=False)] = True
        used = occurs[:-1].nonzero()[0]
        values = self.distinct[used]
        # NumPy's tolist would turn nanosecond times into bare integers.
        return used, list(values) if values.dtype.kind in "Mm" else values.tolist()

    def recode(self, used: np.ndarray, new: Any, missing: float, dtype: Any) -> np.ndarray:
        """Return a value per row: ``new[i]`` where the code is ``used[i]``, else ``missing``."""
        lookup = np.empty(len(self.distinct) + 1, dtype)
        lookup[-1] = missing
        lookup[used] = new
        if len(self) <= _CHUNK:
            return lookup.take(self.codes)
        result = np.empty(len(self), dtype)
        for rows in _chunks(len(self)):
            result[rows] = lookup.take(self.codes[rows])
        return result

    def first_row(self, codes: Any) -> int:
        """Return the first row that has one of ``codes``."""
        return int(np.isin(self.codes, codes).argmax())


@dataclass(slots=True)
class Typed:
    """An array of any dtype but object. Rows flagged in ``missing`` hold arbitrary values."""

    values: np.ndarray
    missing: np.ndarray | None = None
    zone: str | None = None  # of datetimes that have one. The values are then in UTC

    def __len__(self) -> int:
        return len(self.values)

    def coded(self) -> Coded:
        """Factorize in chunks, so that the only large allocation is the codes."""
        values = self.values
        chunks = _chunks(len(self))
        distinct = np.unique(np.concatenate([np.unique(values[rows]) for rows in chunks]))
        codes = np.empty(len(self), np.int8 if len(distinct) < 128 else np.int32)
        for rows in chunks:
            codes[rows] = np.searchsorted(distinct, values[rows])
        if self.missing is not None:
            codes[self.missing] = -1
        return Coded(codes, distinct)

    def value(self, row: int) -> Any:
        return None if self.missing is not None and self.missing[row] else self.values[row]

    def present(self, keep: np.ndarray | None = None) -> np.ndarray:
        """Return the values that are not flagged missing (in the rows of the mask ``keep``)."""
        if self.missing is not None:
            keep = ~self.missing if keep is None else keep & ~self.missing
        return self.values if keep is None else self.values[keep]


Vector = Typed | Coded


def as_category(vector: Vector) -> Coded:
    return replace(vector.coded(), declared=True)


def blank(n_rows: int) -> Coded:
    """Return a vector whose values are all missing."""
    return Coded(np.full(n_rows, -1, np.int8), np.empty(0, object))


def from_array(array: np.ndarray) -> Vector:
    """Wrap a 1-D array, which may be masked."""
    if type(array) is np.ndarray and array.dtype.kind not in "OTV":
        return Typed(array)
    values = np.asarray(array)
    missing = np.ma.getmaskarray(array) if np.ma.is_masked(array) else None
    if values.dtype.kind not in "OTV":
        return Typed(values, missing)
    objects = values.astype(object, copy=False)
    if missing is not None:
        objects = objects.copy()
        objects[missing] = None
    return _from_object_array(objects)


def from_parsed(values: Any) -> Typed:
    """Wrap the Arrow array that text was parsed to."""
    if values.type == "int64":
        return Typed(values.fill_null(0).to_numpy(), values.is_null().to_numpy(False))
    return Typed(values.to_numpy(zero_copy_only=False))


def from_objects(values: Iterable[Any]) -> Vector:
    return _from_object_array(np.fromiter(values, object))


def _from_object_array(values: np.ndarray) -> Vector:
    if len(values) and not isinstance(values[0], str):
        types = set(map(type, values))
        if types & _FLOATS and types - _FLOATS <= {type(None)}:
            return Typed(values.astype(np.float64))
        if types == {int}:
            with suppress(OverflowError):
                return Typed(values.astype(np.int64))
    try:
        return Coded(*pd.factorize(values)) if pandas_has("factorize") else _factorized(values)
    except (TypeError, ValueError, ArithmeticError):
        # Something cannot be hashed. Whoever reads the values will say which, and where.
        return Coded(np.arange(len(values)), values)


def _factorized(values: np.ndarray) -> Coded:
    """As pandas does it, though more slowly, for a process that has not loaded pandas."""
    places: dict[Any, int] = {}
    codes = [-1 if v is None else places.setdefault(v, len(places)) for v in values.tolist()]
    return Coded(np.array(codes, np.intp), np.fromiter(places, object))


def _chunks(n_rows: int) -> list[slice]:
    return chunks_of(n_rows, _CHUNK)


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
                offsets = 0 if is_same else times.offsets_at(self.vector.zone, seconds)
                seconds = seconds + times.to_clock(self.zone, seconds, offsets)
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
    if spool is None or (isinstance(column, np.ndarray) and column.strides == (0,)):
        return column
    return SpooledArray(spool, column[:])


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


def convert_numbers(vector: Vector, column: Column) -> list[Converted]:
    """Return the numbers that a category gives beside its code."""
    coded = vector.coded()
    used, values = coded.used()
    numbers = numbers_of(values, column, lambda i: coded.first_row(used[i]))
    return [coded.recode(used, line, np.nan, line.dtype) for line in numbers]


def numbers_of(values: Sequence[Any], column: Column, row_of: Callable[[int], int]) -> np.ndarray:
    """Return ``[column.n_numbers, value]``. An error names the row of a value's position."""
    if not column.vector_length:
        texts = ["" if cells.is_missing(value) else cells.level_text(value) for value in values]
        numbers = numbers_in(texts, column.convention)
        if column.convention == ",":  # which a number that was never text does not follow
            is_number = [cells.kind_of(value) == "number" for value in values]
            numbers[is_number] = numbers_in(list(compress(texts, is_number)), ".")
        return numbers[None]
    blanks = np.full(column.vector_length, np.nan, np.float32)
    rows = [blanks]  # which also keeps the result a matrix of floats
    for i, value in enumerate(values):
        items = as_vector(value)
        if items is not None and len(items) == column.vector_length:
            rows.append(items)
        elif _is_blank_vector(value, column):
            rows.append(blanks)
        else:
            raise DataError(
                f"Column {column.name!r} held vectors of {column.vector_length} numbers in fit, "
                "but holds ",
                cells.cell_of(value, row_of(i)),
                "." if items is None else f", which has {len(items)}.",
                column=column.name,
            )
    return np.array(rows)[1:].T


def _is_blank_vector(value: Any, column: Column) -> bool:
    """A column that is also read as tags takes any number of them."""
    if cells.is_tags(value) and not len(value):
        return True
    if column.text or column.awaits_text:
        return cells.is_tags(value) or isinstance(value, str) or cells.is_missing(value)
    return cells.is_missing(value) or (isinstance(value, str) and value.strip() in MARKERS)


def convert_words(vector: Vector, column: Column) -> list[Converted]:
    """Return the floats of a column's text model. Each distinct text is worked on once."""
    coded = vector.coded()
    used, values = coded.used()
    return [coded.recode(used, line, np.nan, np.float64) for line in words_of(values, column)]


def words_of(values: Sequence[Any], column: Column) -> np.ndarray:
    """Return the floats of a column's text model, ``[float, value]``. A blank has none."""
    assert column.text is not None
    texts = [None if cells.is_missing(value) else cells.level_text(value) for value in values]
    is_blank = [
        text is None or (column.is_marker(text) and column.code_of(text) == MISSING)
        for text in texts
    ]
    return np.where(is_blank, np.nan, column.text.values([text or "" for text in texts]))


def _matches(dtype: np.dtype, column: Column) -> bool:
    if dtype.kind == "m" and not times.has_fixed_length(dtype):
        return False
    return dtype.kind in _DTYPE_KINDS.get(column.kind, "")


def _convert_coded(vector: Coded, column: Column) -> np.ndarray:
    used, values = vector.used()
    if column.kind == "category":
        floats = cells.read_cells(column, values)
    else:
        is_text = np.array([isinstance(value, str) for value in values], bool)
        parsed = iter(_parse(vector, column, used[is_text], list(compress(values, is_text))))
        pairs = zip(values, is_text.tolist(), strict=True)
        floats = [next(parsed) if flag else cells.read_cell(column, value) for value, flag in pairs]
    if None in floats:
        row = vector.first_row(used[[number is None for number in floats]])
        raise cells.mismatch(column, vector.value(row), row)
    if column.kind == "category":
        if not cells.are_texts(values[:1]) and UNSEEN in floats and _are_codes(values, column):
            row = vector.first_row(used[[code == UNSEEN for code in floats]])
            raise cells.mismatch(column, vector.value(row), row)
        return vector.recode(used, floats, MISSING, np.int32)
    return vector.recode(used, floats, np.nan, np.float64)


def _parse(vector: Coded, column: Column, codes: np.ndarray, strings: list[str]) -> list[float]:
    """Return the floats of the `strings` that have these `codes` in the vector."""
    if not strings:
        return []
    from gbtrees.data.parsing.known import parse_strings

    values = parse_strings(column, strings, lambda i: vector.first_row(codes[i]))
    return Distances(from_parsed(values), column.origin)[:].tolist()


def _are_codes(values: list[Any], column: Column) -> bool:
    """Return whether several numbers, and nothing else, stand where no level is a number."""
    present = [value for value in values if not cells.is_missing(value)]
    are_numbers = len(present) > 1 and all(cells.kind_of(value) == "number" for value in present)
    return (
        are_numbers
        and bool(column.levels)
        and column.role == "category"
        and not column.levels_by_number
    )


def _subtract_integers(values: np.ndarray, origin: int) -> np.ndarray:
    """Return ``values - origin`` as float64, rounded once.

    Working in 32-bit halves cannot overflow.
    """
    values = values.astype(np.uint64 if values.dtype.kind == "u" else np.int64, copy=False)
    high = (values >> 32).astype(np.float64) - (origin >> 32)
    low = (values & 0xFFFFFFFF).astype(np.float64) - (origin & 0xFFFFFFFF)
    return high * 2.0**32 + low
