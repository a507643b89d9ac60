"""Numbers, texts and arrays in C's notation."""

import string
from collections.abc import Sequence

import numpy as np

from gbtrees.ops.arrays import Array

# Any other byte is escaped, so that no user's text can end a string, or form a trigraph.
_PLAIN = frozenset((string.ascii_letters + string.digits + " _-.,:;()[]<>=+&|").encode())
_SPECIAL = {"nan": "NAN", "inf": "INFINITY", "-inf": "-INFINITY"}
_ITEMS_IN_A_LINE = 16


def text_literal(text: str) -> str:
    if "\0" in text:
        raise ValueError(f"C cannot hold the text {text!r}, which has a null character.")
    data = text.encode("utf-8", "surrogatepass")
    return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in data) + '"'


def number_literal(number: bool | int | float) -> str:
    if isinstance(number, float):
        return _SPECIAL.get(repr(number), repr(number))
    return "INT64_MIN" if number == -(2**63) else str(int(number))


def literals(values: Array) -> list[str]:
    """Return each value with the digits that give it back exactly."""
    if values.dtype == object:
        return list(map(text_literal, values))
    if values.dtype == np.float32:
        return [_SPECIAL.get(text) or f"{text}f" for text in map(str, values)]
    return list(map(number_literal, values.tolist()))


def item_type(values: Array) -> str:
    """Return the smallest type that holds the values."""
    if values.dtype == object:
        return "char *const"
    if values.dtype.kind == "f":
        return "float" if values.dtype == np.float32 else "double"
    largest = int(abs(values.astype(np.int64)).max())
    return next(f"int{bits}_t" for bits in (8, 16, 32, 64) if largest < 2 ** (bits - 1))


def braced(items: Sequence[str]) -> str:
    starts = range(0, len(items), _ITEMS_IN_A_LINE)
    lines = (",".join(items[start : start + _ITEMS_IN_A_LINE]) for start in starts)
    return "{\n" + ",\n".join(lines) + "\n}"
