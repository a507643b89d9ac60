"""Putting a slice together from its pieces, without holding both them and it.

Each piece is copied into place as it arrives, and Dask can then free it. The system gives an array
its pages only when they are first written, so the slice grows as the pieces go.
"""

import ctypes
import threading
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from gbtrees.backends.dask.partitions import count_rows, joined


class Assembly:
    """One argument's `n_rows` rows. Pieces may come in any order, and on any thread."""

    def __init__(self, n_rows: int) -> None:
        self._n_rows, self._lock = n_rows, threading.Lock()
        self._pieces: dict[int, Any] = {}  # by first row; of a frame, only the index
        self._array: Any = None  # for the pieces that have the first one's NumPy type
        self._n_in_array = 0
        self._columns: list[Assembly] = []  # of a frame
        self._labels: Any = None

    def add(self, first_row: int, piece: Any) -> None:
        with self._lock:
            if count_rows(piece) == self._n_rows:
                self._pieces[first_row] = piece
            elif isinstance(piece, pd.DataFrame):
                self._add_frame(first_row, piece)
            else:
                self._pieces[first_row] = self._placed(first_row, piece)

    def finish(self) -> Any:
        """Return what `joined` would make of the pieces, and let go of them."""
        pieces = [self._pieces.pop(row) for row in sorted(self._pieces)]
        array, self._array = self._array, None
        if self._labels is not None:
            columns = {j: column.finish() for j, column in enumerate(self._columns)}
            frame = pd.DataFrame(columns, pd.RangeIndex(self._n_rows), copy=False)
            frame.index, frame.columns = pieces[0].append(pieces[1:]), self._labels
            return frame
        if self._n_in_array < self._n_rows:
            return joined(pieces)
        if isinstance(pieces[0], np.ndarray):
            return array
        index = pieces[0].index.append([piece.index for piece in pieces[1:]])
        return pd.Series(array, index, name=pieces[0].name, copy=False)

    def _add_frame(self, first_row: int, frame: pd.DataFrame) -> None:
        self._columns = self._columns or [Assembly(self._n_rows) for _ in frame.columns]
        self._pieces[first_row], self._labels = frame.index, frame.columns
        positions = pd.RangeIndex(first_row, first_row + len(frame))
        for column, (_, series) in zip(self._columns, frame.items(), strict=True):
            column.add(first_row, pd.Series(series.array, positions, series.dtype, copy=False))

    def _placed(self, first_row: int, piece: Any) -> Any:
        """Return the piece as a view of `_array`, or else as a copy that keeps no frame alive."""
        is_series = isinstance(piece, pd.Series)
        if (is_series or type(piece) is np.ndarray) and _is_plain(piece.dtype):
            if self._array is None:
                self._array = np.empty((self._n_rows, *piece.shape[1:]), piece.dtype)
            if piece.dtype == self._array.dtype:
                view = self._array[first_row : first_row + len(piece)]
                view[:], self._n_in_array = piece, self._n_in_array + len(piece)
                return (
                    pd.Series(view, piece.index, name=piece.name, copy=False) if is_series else view
                )
        return piece.copy() if is_series else piece


def return_freed_memory() -> None:
    """Make glibc give back the pages of freed pieces, which a large array would never reuse."""
    with suppress(AttributeError, OSError, TypeError):  # other C libraries lack the function
        ctypes.CDLL(None).malloc_trim(0)


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biufmM"
