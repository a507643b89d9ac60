"""Universal Binary JSON, as far as XGBoost writes it.

XGBoost's own reader would refuse the files of releases that are newer than itself.
"""

import struct
from typing import Any

import numpy as np

_NUMBERS = {b"i": "b", b"U": "B", b"I": "h", b"l": "i", b"L": "q", b"d": "f", b"D": "d"}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


def loads(content: bytes) -> Any:
    """Return what `json.loads` would for the same data. Raise LookupError if it is damaged."""
    return _Parser(content).value()


class _Parser:
    """Reads values in turn. Each starts with a byte that marks its type."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._position = 0

    def value(self) -> Any:
        marker = self._take(1)
        if marker == b"{":
            members = {}
            while not self._skips(b"}"):
                key = self._text()
                members[key] = self.value()
            return members
        if marker == b"[":
            return self._array()
        if marker == b"S":
            return self._text()
        return _CONSTANTS[marker] if marker in _CONSTANTS else self._number(marker)

    def _array(self) -> list[Any]:
        dtype = np.dtype(">" + _NUMBERS[self._take(1)]) if self._skips(b"$") else None
        if not self._skips(b"#"):
            items = []
            while not self._skips(b"]"):
                items.append(self.value())
            return items
        length = self._number(self._take(1))
        if dtype is None:
            return [self.value() for _ in range(length)]
        return list(np.frombuffer(self._take(length * dtype.itemsize), dtype).tolist())

    def _text(self) -> str:
        return self._take(self._number(self._take(1))).decode()

    def _number(self, marker: bytes) -> Any:
        layout = ">" + _NUMBERS[marker]
        return struct.unpack(layout, self._take(struct.calcsize(layout)))[0]

    def _skips(self, marker: bytes) -> bool:
        is_next = self._content.startswith(marker, self._position)
        self._position += is_next
        return is_next

    def _take(self, size: int) -> bytes:
        if not 0 <= size <= len(self._content) - self._position:
            raise IndexError("the data ends too soon")
        self._position += size
        return self._content[self._position - size : self._position]
