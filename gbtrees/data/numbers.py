"""The numbers that a category's cell holds beside its level: one in its text, or a vector.

This is a stored format, and exports repeat it: never change a meaning.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gbtrees.ops.arrays import Array

# It is looked for once the thousands marks are gone, and the decimal mark is a point.
NUMBER = r"-?(?:[0-9]{1,30}(?:\.[0-9]{1,30})?|\.[0-9]{1,30})(?:[eE][+-]?[0-9]{1,2})?"

_NUMBER = re.compile(NUMBER)
_MARKS = {".": str.maketrans("", "", ","), ",": str.maketrans(",", ".", ".")}
_WRITTEN_VECTOR = re.compile(r"\s*\[([^\[\]]*)\]\s*")  # as JSON, Python and NumPy write one


def numbers_in(texts: Sequence[str], decimal_mark: str) -> Array:
    """Return the first number in each text, or NaN. That of "<1,200.5 mg" is 1200.5."""
    marks = _MARKS[decimal_mark or "."]
    matches = (_NUMBER.search(text.translate(marks)) for text in texts)
    return np.fromiter((float(m[0]) if m else np.nan for m in matches), np.float64, len(texts))


def as_vector(cell: Any) -> Array | None:
    """Return a list of numbers as an array, or None for any other cell. An item may be None."""
    with suppress(TypeError, ValueError):
        if isinstance(cell, str) and (match := _WRITTEN_VECTOR.fullmatch(cell)):
            return np.array(match[1].replace(",", " ").replace("null", "nan").split(), np.float64)
        if isinstance(cell, list | tuple | np.ndarray) and (items := np.asarray(cell)).ndim == 1:
            if items.dtype.kind == "O" and not any(isinstance(item, str) for item in cell):
                return items.astype(np.float64)
            return items if items.dtype.kind in "biuf" else None
    return None


def common_length(cells: Iterable[Any]) -> int:
    """Return the length of the cells if all are vectors of one length, and else 0."""
    lengths = set()
    for cell in cells:
        if (vector := as_vector(cell)) is None:
            return 0
        lengths.add(len(vector))
    return lengths.pop() if len(lengths) == 1 else 0
