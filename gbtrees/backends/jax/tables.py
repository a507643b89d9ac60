"""Embedding tables with their Adagrad accumulators, a shard on each device.

The shards that are loaded and retrieved need not be the devices' own: rows go where they belong.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from gbtrees.backends.jax.adagrad import Rule, gather_parameters, sparse_apply
from gbtrees.backends.jax.config import Config, TableConfig, locate, read_config
from gbtrees.backends.jax.shapes import padded, size_class
from gbtrees.backends.jax.state import (
    SPLIT,
    DeviceArray,
    DeviceState,
    Slots,
    new_state,
    read_devices,
)
from gbtrees.data.accepts import check, integer
from gbtrees.ops.arrays import Array, as_float32, as_int32

_FEWEST_ROWS = 256
_MOST_NAMED = 8


class ShardedTable:
    def __init__(self, state: DeviceState, config: TableConfig) -> None:
        self.config, self._state = config, state
        self.places = locate(config, len(state.devices))
        self._is_loaded = np.zeros(config.vocabulary_size, bool)
        self._n_shards = len(state.devices)  # as last loaded, to name those that are missing
        shape = size_class(self.places[1].max() + 1, _FEWEST_ROWS), config.dimension
        empty = Slots(np.zeros(shape, np.float32), np.ones(shape, np.float32))
        self._shards: list[Slots] = [empty] * len(state.devices)

    def load(self, parameters: Array, accumulators: Array, num_shards: int, shard_id: int) -> None:
        slots, ids = Slots(parameters, accumulators), self.config.shard_rows(num_shards, shard_id)
        for name, array in slots._asdict().items():
            self._check_shard(name, array, len(ids), f"Shard {shard_id} of {num_shards}")
        devices, rows = self.places[:, ids]
        for d in np.unique(devices):
            shard = Slots(*map(np.array, self._shards[d]))
            for old, new in zip(shard, slots, strict=True):
                old[rows[devices == d]] = np.asarray(new)[devices == d]
            self._shards[d] = jax.device_put(shard, self._state.devices[d])
        self._is_loaded[ids], self._n_shards = True, num_shards

    def retrieve(self, num_shards: int, shard_id: int) -> tuple[Array, Array]:
        ids = self.config.shard_rows(num_shards, shard_id)
        if not self._is_loaded[ids].all():
            raise self._missing(f"retrieve shard {shard_id} of {num_shards}")
        devices, rows = self.places[:, ids]
        slots = Slots(*np.empty((2, len(ids), self.config.dimension), np.float32))
        for d in np.unique(devices):
            for found, held in zip(slots, jax.device_get(self._shards[d]), strict=True):
                found[devices == d] = held[rows[devices == d]]
        return slots.parameters, slots.accumulators

    def whole(self, purpose: str) -> DeviceState:
        """Return the state whose optimizer is this table, all of which must be there."""
        if not self._is_loaded.all():
            raise self._missing(purpose)
        joined = (self._state.join(blocks, SPLIT) for blocks in zip(*self._shards, strict=True))
        return replace(self._state, optimizer=Slots(*joined))

    def keep(self, optimizer: Slots) -> None:
        """Take the result of a program that trained the table."""
        held = [{s.device: s.data for s in array.addressable_shards} for array in optimizer]
        self._shards = [Slots(*(each[device] for each in held)) for device in self._state.devices]

    def gather(self, ids: Array, room: int) -> DeviceArray:
        """Return the parameters of `ids` on every device, ``[dimension, room]``."""
        return gather_parameters(self.whole("look rows up"), padded(self.places[:, ids], room, -1))

    def look_up(self, ids: ArrayLike) -> Array:
        rows = self._read_ids(ids, "ids")
        found = self.gather(rows, size_class(len(rows), _FEWEST_ROWS))
        return jax.device_get(found)[:, : len(rows)].T.copy()

    def sparse_apply(self, rule: Rule, grad: ArrayLike, indices: ArrayLike) -> None:
        state, ids = self.whole("train"), self._read_ids(indices, "indices")
        if not len(ids) and not np.size(grad):
            return
        gradients = as_float32(grad, "grad", (len(ids), self.config.dimension))
        order, turns = np.argsort(ids, kind="stable"), np.empty_like(ids)
        turns[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
        room = size_class(len(ids), _FEWEST_ROWS)
        lists = padded(self.places[:, ids], room, -1), padded(turns, room)
        self.keep(sparse_apply(state, *lists, padded(gradients.T, room).T, rule))

    def _read_ids(self, ids: ArrayLike, name: str) -> Array:
        rows, size = as_int32(ids, name, (None,)), self.config.vocabulary_size
        if np.asarray(ids).dtype == bool:
            raise ValueError(f"{name} must hold integers, but is a mask. Use numpy.flatnonzero.")
        for i in np.flatnonzero((rows < 0) | (rows >= size))[:1]:
            raise ValueError(
                f"{name}[{i}] is {rows[i]}, but table {self.config.name!r} has {size} rows."
            )
        return rows

    def _check_shard(self, name: str, array: Any, n_rows: int, shard: str) -> None:
        if (found := getattr(array, "dtype", type(array).__name__)) != np.dtype(np.float32).name:
            raise ValueError(f"{name} must be a float32 array, but is {found}.")
        if array.ndim != 2:
            raise ValueError(f"{name} must have rank 2, but has shape {array.shape}.")
        if array.shape != (shape := (n_rows, self.config.dimension)):
            raise ValueError(
                f"{shard} of table {self.config.name!r}, which has {self.config.vocabulary_size} "
                f"rows, must have shape {shape}; but {name} has shape {array.shape}."
            )

    def _missing(self, purpose: str) -> ValueError:
        shards = np.unique(locate(self.config, self._n_shards)[0, ~self._is_loaded]).tolist()
        named = ", ".join(map(str, shards[:_MOST_NAMED])) + ", ..." * (len(shards) > _MOST_NAMED)
        return ValueError(
            f"Cannot {purpose}: table {self.config.name!r} is missing shard {named} of "
            f"{self._n_shards}. Load every shard with load_proximal_adagrad_parameters first."
        )


class Tables:
    """The tables that `gbtrees.embedding` has configured."""

    def __init__(self, config: Config, devices: Sequence[Any] | None) -> None:
        self._config, state = read_config(config), new_state(devices=devices)
        self._devices = state.devices
        self._tables = [ShardedTable(state, table) for table in self._config]

    def find(self, table_id: int = -1, table_name: str = "") -> ShardedTable:
        names = [table.name for table in self._config]
        if (check("table_id", table_id, integer(-1)) == -1) == (table_name == ""):
            raise ValueError(
                f"Give exactly one of table_id and table_name; found table_id={table_id} and "
                f"table_name={table_name!r}."
            )
        if table_id >= len(names) or (table_id < 0 and table_name not in names):
            known = ", ".join(f"{i}: {name!r}" for i, name in enumerate(names))
            asked = table_name if table_id < 0 else table_id
            raise ValueError(f"There is no table {asked!r}. The configured tables are {known}.")
        return self._tables[names.index(table_name) if table_id < 0 else table_id]

    def require_same(self, config: Config | None, devices: Sequence[Any] | None) -> None:
        """None stands for what is configured."""
        for name, given, own in (
            ("config", self._config if config is None else read_config(config), self._config),
            ("devices", self._devices if devices is None else read_devices(devices), self._devices),
        ):
            if given != own:
                raise ValueError(
                    f"{name}={list(given)} conflicts with what is configured, {list(own)}. To "
                    "drop those tables, call gbtrees.embedding.reset()."
                )


def read_rule(lr: float, l1: float, l2: float) -> Rule:
    rule = Rule(
        *(as_float32(x, name, ()) for name, x in zip(Rule._fields, (lr, l1, l2), strict=True))
    )
    if not (np.isfinite(rule).all() and rule.lr > 0 and min(rule.l1, rule.l2) >= 0):
        raise ValueError(
            f"lr must be above 0, l1 and l2 at least 0, and all finite; found {lr}, {l1} and {l2}."
        )
    return rule
