"""A synthetic table that only the workers ever hold."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
from distributed import wait

from datasets import Table
from datasets.synthetic import make_dense

N_COLUMNS = 28

_TEST_ROWS = 100_000
_PARTITIONS = 8


class Data:
    """A synthetic table that is written once, and read onto the workers for each fit."""

    def __init__(self, client: Any, n_rows: int, folder: Path) -> None:
        self.client, self.n_rows, self._folder = client, n_rows, folder
        client.submit(_write, folder, n_rows + _TEST_ROWS).result()

    def training(self, n_workers: int, n_rows: int | None = None) -> Table:
        """The first rows, shared evenly among the first workers and already in their memory."""
        return self._persisted(0, min(n_rows or self.n_rows, self.n_rows), n_workers)

    def test(self) -> Table:
        lazy = self._persisted(self.n_rows, self.n_rows + _TEST_ROWS, 1)
        return Table(lazy.name, lazy.task, lazy.X, np.asarray(lazy.y))

    def _persisted(self, first: int, stop: int, n_workers: int) -> Table:
        ends = list(pairwise(np.linspace(first, stop, _PARTITIONS + 1).astype(int).tolist()))
        arrays = []
        for name, row, dtype in (("X", (N_COLUMNS,), np.float32), ("y", (), np.int32)):
            blocks = []
            for i, (start, end) in enumerate(ends):
                where = {"workers": [f"worker-{i * n_workers // _PARTITIONS}"], "pure": False}
                future = self.client.submit(
                    _read, self._folder / f"{name}.npy", start, end, **where
                )
                wait(future)
                blocks.append(da.from_delayed(future, (end - start, *row), dtype))
            arrays.append(da.concatenate(blocks))
        return Table("dense", "binary", *arrays)


def _write(folder: Path, n_rows: int) -> None:
    table = make_dense(n_rows, N_COLUMNS, "binary")
    np.save(folder / "X.npy", table.X)
    np.save(folder / "y.npy", table.y)


def _read(path: Path, start: int, stop: int) -> Any:
    return np.array(np.load(path, mmap_mode="r")[start:stop])
