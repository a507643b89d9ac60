"""A long list of texts in a temporary file, for the levels of a table that is on disk.

Until a fit has found that a column holds ids, each of its values is a level.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from operator import eq
from typing import Any

import numpy as np

from gbtrees.data.disk.spool import Spool
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.threads import chunks_of

FEWEST_PACKED = 1 << 16

_AT_ONCE = 1 << 14
_CODEC = ("utf-32-le", "surrogatepass")  # in which every character has the same size


class PackedTexts(Sequence[str]):
    """Stands for a tuple of texts, and equals it. A `str` is made only when one is asked for."""

    def __init__(self, texts: Sequence[str]) -> None:
        spool = Spool()
        for part in chunks_of(len(texts), _AT_ONCE):
            spool.write("".join(texts[part]).encode(*_CODEC), alignment=1)
        starts = np.fromiter(accumulate(map(len, texts), initial=0), np.int64, len(texts) + 1)
        self._starts = spool.mapped(spool.write(starts), starts.dtype, len(starts))
        self._characters = spool.mapped(0, np.dtype("<u4"), int(starts[-1]))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return tuple(map(self.__getitem__, range(len(self))[place]))
        place = range(len(self))[place]
        return self._text(self._starts[place], self._starts[place + 1])

    def __iter__(self) -> Iterator[str]:
        for first in range(0, len(self), _AT_ONCE):
            starts = self._starts[first : first + _AT_ONCE + 1]
            joined = self._text(starts[0], starts[-1])
            yield from [joined[a:b] for a, b in pairwise((starts - starts[0]).tolist())]

    def _text(self, start: int, stop: int) -> str:
        return self._characters[start:stop].tobytes().decode(*_CODEC)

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
