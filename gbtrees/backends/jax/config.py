"""The description of an embedding table, and which of its rows each shard has. No JAX is needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gbtrees.data.accepts import check, integer
from gbtrees.ops.arrays import Array


@dataclass(frozen=True)
class TableConfig:
    """One embedding table.

    Parameters
    ----------
    name : str
        What `table_name` calls it.
    vocabulary_size : int
        The number of rows, V.
    dimension : int
        The number of columns.
    sharding : {"contiguous", "mod"}, default="contiguous"
        Shard ``s`` of ``n`` has ``V // n + (s < V % n)`` rows either way: the next so many after
        the earlier shards', or those whose ``id % n`` is ``s``.
    """

    name: str
    vocabulary_size: int
    dimension: int
    sharding: Literal["contiguous", "mod"] = "contiguous"

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"A table's name must be text that is not empty; found {self.name!r}.")
        for name in ("vocabulary_size", "dimension"):
            object.__setattr__(self, name, check(name, getattr(self, name), integer(1)))
        if self.sharding not in ("contiguous", "mod"):
            raise ValueError(f"sharding must be 'contiguous' or 'mod'; found {self.sharding!r}.")

    def shard_rows(self, num_shards: int, shard_id: int) -> Array:
        """Return the ids of the rows of shard `shard_id` of `num_shards`, in the shard's order."""
        n = check("num_shards", num_shards, integer(1))
        s = check(f"With num_shards={n}, shard_id", shard_id, integer(0, n - 1))
        if self.sharding == "mod":
            return np.arange(s, self.vocabulary_size, n)
        size, n_larger = divmod(self.vocabulary_size, n)
        return s * size + min(s, n_larger) + np.arange(size + (s < n_larger))


Config = TableConfig | Sequence[TableConfig]


def read_config(config: Config) -> tuple[TableConfig, ...]:
    tables: tuple[Any, ...] = tuple(config) if isinstance(config, Sequence) else (config,)
    if not tables or not all(isinstance(table, TableConfig) for table in tables):
        raise ValueError(f"A config is a TableConfig or a list of them; found {config!r}.")
    names = [table.name for table in tables]
    if len(set(names)) < len(names):
        raise ValueError(f"Every table needs a name of its own; found {names}.")
    return tables


def locate(table: TableConfig, num_shards: int) -> Array:
    """Return int32 ``[2, vocabulary_size]``: each row's shard, and its place in that shard."""
    places = np.empty((2, table.vocabulary_size), np.int32)
    for shard in range(num_shards):
        rows = table.shard_rows(num_shards, shard)
        places[0, rows] = shard
        places[1, rows] = np.arange(len(rows))
    return places
