"""A frame whose Arrow columns lie in a spool, so that only one at a time need be in memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.disk.spool import Spool


class _Written(NamedTuple):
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
        import pyarrow as pa

        self.type, self.null_count = values.type, self.null_count + values.null_count
        self.sizes.append(len(values))
        if not self.spool.has_room_for(values.get_total_buffer_size()):
            sink, table = pa.BufferOutputStream(), pa.table([values], ["values"])
            with pa.ipc.new_stream(sink, table.schema) as stream:
                stream.write_table(table)
            data = sink.getvalue()
            values = _Written(self.spool.write(data), len(data))
        self._batches.append(values)

    def load(self, batches: slice = slice(None)) -> Any:
        """Return the column, or some of its batches, as an Arrow chunked array."""
        import pyarrow as pa

        wanted, chunks = self._batches[batches], []
        # One large allocation goes back to the system when it is freed. Many small ones may not.
        room = np.empty(sum(one.n_bytes for one in wanted if type(one) is _Written), np.uint8)
        for one in wanted:
            if type(one) is _Written:
                data, room = room[: one.n_bytes], room[one.n_bytes :]
                self.spool.read_into(data, one.start)
                one = pa.ipc.open_stream(pa.py_buffer(data)).read_all().column(0)
            chunks += one.chunks
        return pa.chunked_array(chunks, self.type)

    def copy(self) -> "SpooledColumn":
        """Return a column of the same batches, to which others can be appended."""
        return replace(self, sizes=[*self.sizes], _batches=[*self._batches])

    def batch(self, number: int) -> "SpooledColumn":
        """Return one batch as a column of its own, in memory."""
        values = self.load(slice(number, number + 1))
        return SpooledColumn(self.spool, self.type, values.null_count, [len(values)], [values])


def _unchanged(data: Any) -> Any:
    return data


@dataclass(frozen=True)
class SpooledFrame:
    """`as_native` turns an Arrow table or column into the kind of object that the rows came as."""

    names: Sequence[str]
    columns: Sequence[SpooledColumn]
    as_native: Callable[[Any], Any] = _unchanged

    @classmethod
    def of_batches(cls, tables: Iterable[Any]) -> "SpooledFrame":
        """`tables` are one or more Arrow tables of the same columns."""
        spool, frame = Spool(), None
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
        names, columns = [self.names[j] for j in positions], [self.columns[j] for j in positions]
        return replace(self, names=names, columns=columns)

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
