"""One column of input, out of its container but not yet interpreted.

It is ``Typed``, a view of a NumPy array, or ``Coded``: distinct values and a code per row, so that
Python code runs once per distinct value.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gbtrees.data.libraries import pandas_has, pd

_CHUNK = 1 << 16
_FLOATS = frozenset({float, np.float64, np.float32})


@dataclass(frozen=True)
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
        used = np.flatnonzero(occurs[:-1])
        values = self.distinct[used]
        # NumPy's tolist would turn nanosecond times into bare integers.
        return used, list(values) if values.dtype.kind in "Mm" else values.tolist()

    def recode(self, used: np.ndarray, new: Any, missing: float, dtype: Any) -> np.ndarray:
        """Return a value per row: ``new[i]`` where the code is ``used[i]``, else ``missing``."""
        lookup = np.full(len(self.distinct) + 1, missing, dtype)
        lookup[used] = new
        result = np.empty(len(self), dtype)
        for rows in _chunks(len(self)):
            result[rows] = lookup.take(self.codes[rows])
        return result

    def first_row(self, codes: Any) -> int:
        """Return the first row that has one of ``codes``."""
        return int(np.isin(self.codes, codes).argmax())


@dataclass(frozen=True)
class Typed:
    """An array of any dtype but object. Rows flagged in ``missing`` hold arbitrary values."""

    values: np.ndarray
    missing: np.ndarray | None = None
    zone: str | None = None  # of datetimes that have one. The values are then in UTC

    def __len__(self) -> int:
        return len(self.values)

    def coded(self) -> Coded:
        """Factorize in chunks, so that the only large allocation is the codes."""
        values, chunks = self.values, list(_chunks(len(self)))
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
    values = np.asarray(array)
    missing = np.ma.getmaskarray(array) if np.ma.is_masked(array) else None
    if values.dtype.kind not in "OTV":
        return Typed(values, missing)
    objects = values.astype(object, copy=False)
    if missing is not None:
        objects = objects.copy()
        objects[missing] = None
    return _from_object_array(objects)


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


def _chunks(n_rows: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK) for start in range(0, n_rows, _CHUNK))
