"""A temporary file for arrays, which are read back a range at a time."""

import mmap
import tempfile
import threading
import weakref
from functools import cached_property
from typing import IO, Any

import numpy as np

from gbtrees.ops.arrays import Array

IN_MEMORY_BYTES = 1 << 26  # of a table, before any of it is written


class Spool:
    """The file has no name, so it is gone when this is, or when the process ends in any way."""

    def __init__(self) -> None:
        self._lock, self._n_held, self._size = threading.Lock(), 0, 0

    @property
    def is_used(self) -> bool:
        return self._size > 0

    def has_room_for(self, n_bytes: int) -> bool:
        """Return whether so many more bytes may stay in memory, and count them."""
        self._n_held += n_bytes
        return self._n_held <= IN_MEMORY_BYTES

    def write(self, data: Any) -> int:
        """Append a buffer, and return where it starts."""
        with self._lock:
            start = -(-self._size // 64) * 64
            try:
                self._file.seek(start)
                self._size = start + self._file.write(data)
                self._file.flush()
            except OSError as error:
                raise OSError(
                    f"Cannot keep the table in {tempfile.gettempdir()!r}: {error.strerror}. Set "
                    "TMPDIR to a folder with more room."
                ) from error
        return start

    def read_into(self, buffer: Array, start: int) -> None:
        with self._lock:
            self._file.seek(start)
            self._file.readinto(buffer)  # type: ignore[attr-defined]

    def mapped(self, start: int, dtype: np.dtype, size: int) -> Array:
        """Return a view of the file, whose pages are read as they are touched."""
        skipped = start % mmap.ALLOCATIONGRANULARITY
        n_bytes = skipped + size * dtype.itemsize
        pages = mmap.mmap(
            self._file.fileno(), n_bytes, access=mmap.ACCESS_READ, offset=start - skipped
        )
        return np.frombuffer(pages, dtype, size, skipped)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(prefix="gbtrees-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


class SpooledArray:
    """A column of numbers in a spool. Indexing it reads the rows that are asked for."""

    _DENSE = 16  # rows are read as a range if they are at least one in so many of it

    def __init__(self, spool: Spool, values: Array) -> None:
        self._spool, self._dtype, self._size = spool, values.dtype, len(values)
        self._start = spool.write(np.ascontiguousarray(values).view(np.uint8))

    def __getitem__(self, rows: slice | Array) -> Array:
        if isinstance(rows, slice):
            wanted = range(self._size)[rows]
            if wanted.step == 1:
                return self._read(wanted.start, len(wanted))
            rows = np.arange(wanted.start, wanted.stop, wanted.step)
        if not len(rows):
            return np.empty(0, self._dtype)
        first = int(rows.min())
        size = int(rows.max()) + 1 - first
        if size <= self._DENSE * len(rows):
            return self._read(first, size)[rows - first]
        return self._spool.mapped(self._place(first), self._dtype, size)[rows - first]

    def _place(self, row: int) -> int:
        return self._start + row * self._dtype.itemsize

    def _read(self, first: int, size: int) -> Array:
        values = np.empty(size, self._dtype)
        self._spool.read_into(values.view(np.uint8), self._place(first))
        return values
