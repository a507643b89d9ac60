"""A long list of texts in a third of the memory, for the levels of a table that is on disk.

Until a fit has found that a column holds ids, each of its values is a level.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from operator import eq
from typing import Any

import numpy as np

from gbtrees.ops.arrays import Array

FEWEST_PACKED = 1 << 16

_AT_ONCE = 1 << 14


class PackedTexts(Sequence[str]):
    """Stands for a tuple of texts, and equals it. A `str` is made only when one is asked for."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._joined = "".join(texts)
        self._starts = np.zeros(len(texts) + 1, np.min_scalar_type(len(self._joined)))
        self._starts[1:] = np.fromiter(map(len, texts), np.int64, len(texts)).cumsum()

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return tuple(map(self.__getitem__, range(len(self))[place]))
        place = range(len(self))[place]
        return self._joined[self._starts[place] : self._starts[place + 1]]

    def __iter__(self) -> Iterator[str]:
        for first in range(0, len(self), _AT_ONCE):
            starts = self._starts[first : first + _AT_ONCE + 1].tolist()
            yield from [self._joined[start:stop] for start, stop in pairwise(starts)]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PackedTexts | tuple) or len(self) != len(other):
            return False
        return self is other or all(map(eq, self, other))

    def __hash__(self) -> int:
        return hash(tuple(self))

    def find(self, texts: Sequence[str]) -> Array:
        """Return the place of each text, or -1. A dict would need every `str` at once."""
        hashes = np.fromiter(map(hash, self), np.int64, len(self))
        order = hashes.argsort()
        wanted = np.fromiter(map(hash, texts), np.int64, len(texts))
        places = order[hashes.searchsorted(wanted, sorter=order).clip(max=len(self) - 1)]
        return np.where(hashes[places] == wanted, places, -1)
