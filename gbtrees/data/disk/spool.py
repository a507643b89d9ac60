"""A temporary file, and arrays, Arrow columns and frames that are kept in it and read in parts."""

import mmap
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import IO, Any, NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array

IN_MEMORY_BYTES = 1 << 26  # of a table, before any of it is written


class Spool:
    """The file has no name, so it is gone when this is, or when the process ends in any way."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_held = 0
        self._size = 0
        self._holders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @property
    def is_used(self) -> bool:
        return self._size > 0

    def hold(self, column: "SpooledColumn", n_bytes: int) -> None:
        """Count a column's new bytes. Once there are too many, none at all stay in memory."""
        self._n_held += n_bytes
        self._holders[id(column)] = column
        if self._n_held > IN_MEMORY_BYTES:
            for holder in list(self._holders.values()):
                holder.write_out()
            self._holders.clear()

    def write(self, data: Any, alignment: int = 64) -> int:
        """Append a buffer, and return where it starts."""
        with self._lock:
            start = -(-self._size // alignment) * alignment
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
        self._spool = spool
        self._dtype = values.dtype
        self._size = len(values)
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


class _Written(NamedTuple):
    """Where in a spool a batch is."""

    start: int
    n_bytes: int


@dataclass
class SpooledColumn:
    """One column, as the batches in which it was read."""

    spool: Spool
    type: Any = None
    null_count: int = 0
    sizes: list[int] = field(default_factory=list)  # the rows of each batch
    _batches: list[Any] = field(default_factory=list)  # each an Arrow array, or `_Written`

    @classmethod
    def of(cls, values: Any, spool: Spool) -> "SpooledColumn":
        column = cls(spool)
        column.append(values)
        return column

    def __len__(self) -> int:
        return sum(self.sizes)

    def append(self, values: Any) -> None:
        """Add an Arrow chunked array as the next batch."""
        self.type = values.type
        self.null_count += values.null_count
        self.sizes.append(len(values))
        self._batches.append(values)
        self.spool.hold(self, values.get_total_buffer_size())

    def write_out(self) -> None:
        """Move the batches that are in memory, which are the latest, to the spool."""
        import pyarrow as pa

        for i in reversed(range(len(self._batches))):
            if type(self._batches[i]) is _Written:
                break
            sink = pa.BufferOutputStream()
            table = pa.table([self._batches[i]], ["values"])
            with pa.ipc.new_stream(sink, table.schema) as stream:
                stream.write_table(table)
            data = sink.getvalue()
            self._batches[i] = _Written(self.spool.write(data), len(data))

    def load(self, batches: slice = slice(None)) -> Any:
        """Return the column, or some of its batches, as an Arrow chunked array."""
        import pyarrow as pa

        wanted = self._batches[batches]
        # One large allocation goes back to the system when it is freed. Many small ones may not.
        room = np.empty(sum(batch.n_bytes for batch in wanted if type(batch) is _Written), np.uint8)
        chunks = []
        for batch in wanted:
            if type(batch) is _Written:
                data, room = np.split(room, [batch.n_bytes])
                self.spool.read_into(data, batch.start)
                batch = pa.ipc.open_stream(pa.py_buffer(data)).read_all().column(0)
            chunks += batch.chunks
        return pa.chunked_array(chunks, self.type)

    def last_value(self) -> Any:
        last = np.flatnonzero(self.sizes)[-1]
        return self.load(slice(last, last + 1))[-1].as_py()

    def drop_last_row(self) -> None:
        last = np.flatnonzero(self.sizes)[-1]
        values = self.load(slice(last, last + 1))
        self.null_count -= values.null_count
        del self.sizes[last:], self._batches[last:]
        self.append(values[:-1])

    def batch(self, number: int) -> "SpooledColumn":
        """Return one batch as a column of its own, in memory."""
        values = self.load(slice(number, number + 1))
        return SpooledColumn(self.spool, self.type, values.null_count, [len(values)], [values])


@dataclass(frozen=True)
class SpooledFrame:
    """A frame of which only one column at a time need be in memory."""

    names: Sequence[str]
    columns: Sequence[SpooledColumn]
    as_native: Callable[[Any], Any] = lambda data: data  # from Arrow to what the rows came as

    @classmethod
    def of_batches(cls, tables: Iterable[Any]) -> "SpooledFrame":
        """`tables` are one or more Arrow tables of the same columns."""
        spool = Spool()
        frame = None
        for table in tables:
            frame = frame or cls(table.column_names, [SpooledColumn(spool) for _ in table.schema])
            for column, values in zip(frame.columns, table.columns, strict=True):
                column.append(values)
        assert frame is not None
        return frame

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.columns[0]) if self.columns else 0, len(self.columns)

    def column(self, j: int) -> Any:
        return self.as_native(self.columns[j].load())

    def select(self, positions: Sequence[int]) -> "SpooledFrame":
        names = [self.names[j] for j in positions]
        return replace(self, names=names, columns=[self.columns[j] for j in positions])

    def load(self, rows: np.ndarray | None = None) -> Any:
        """Return all the rows, or those at some positions, as a frame in memory."""
        import pyarrow as pa

        columns = (column.load() for column in self.columns)
        chosen = [column if rows is None else column.take(rows) for column in columns]
        return self.as_native(pa.table(chosen, list(self.names)))

    def as_argument(self) -> Any:
        """Return the only column, or else a frame of them all, in memory."""
        return self.load() if self.columns[1:] else self.column(0)

    def loaded_if_small(self) -> Any:
        return self if any(column.spool.is_used for column in self.columns) else self.load()
