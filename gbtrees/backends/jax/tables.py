"""Embedding tables, a shard on each device, trained as `gbtrees.ops.adagrad` trains arrays.

The shards that are loaded and retrieved need not be the devices' own: rows go where they belong. A
row is named by its *place*, ``(device, row in that device's shard)``; device -1 pads a list.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike

from gbtrees.backends.jax.config import Config, TableConfig, locate, read_config
from gbtrees.backends.jax.shapes import padded, size_class
from gbtrees.backends.jax.state import (
    AXIS,
    SHARED,
    SPLIT,
    DeviceArray,
    DeviceState,
    Slots,
    new_state,
    program,
    read_devices,
)
from gbtrees.data.accepts import check, integer
from gbtrees.ops.arrays import Array, as_float32, as_int32

_FEWEST_ROWS = 256
_MOST_NAMED = 8


class DeviceRule(NamedTuple):
    """The learning rate and the penalties of a step, as float32 scalars."""

    lr: DeviceArray
    l1: DeviceArray
    l2: DeviceArray


def descend(slots: Slots, rule: DeviceRule, gradients: DeviceArray) -> Slots:
    """Step at the rate that the accumulators give, and apply both penalties."""
    rates = rule.lr / jnp.sqrt(slots.accumulators)
    moved = slots.parameters - rates * gradients
    # Not maximum(): that could hide the NaN which a zero accumulator gives.
    sizes = abs(moved) - rates * rule.l1
    moved = jnp.where(rule.l1 > 0, jnp.where(sizes <= 0, 0, jnp.copysign(sizes, moved)), moved)
    return slots._replace(parameters=jnp.where(rule.l2 > 0, moved / (1 + rates * rule.l2), moved))


def proximal_step(slots: Slots, rule: DeviceRule, gradients: DeviceArray) -> Slots:
    return descend(slots._replace(accumulators=slots.accumulators + gradients**2), rule, gradients)


def update_rows(
    slots: Any, rows: DeviceArray, is_due: DeviceArray, update: Callable[[Slots], Slots]
) -> Slots:
    """In a program: change those of `rows` that are due. A repeated row must get the same."""
    rows = jnp.where(is_due, rows, len(slots.parameters))
    new = update(Slots(*(jnp.take(array, rows, axis=0, mode="clip") for array in slots)))
    return Slots(*(a.at[rows].set(b, mode="drop") for a, b in zip(slots, new, strict=True)))


def read_parameters(state: DeviceState, places: DeviceArray) -> DeviceArray:
    """In a program: ``[len(places[0]), dimension]`` on every device, from those that hold them."""
    assert state.optimizer is not None
    rows = jnp.take(state.optimizer.parameters, places[1], axis=0, mode="clip")
    return lax.psum(jnp.where((places[0] == state.id)[:, None], rows, 0), AXIS)


@program(SHARED, gives=SHARED)
def gather_parameters(state: DeviceState, places: DeviceArray) -> DeviceArray:
    """Return ``[dimension, len(places[0])]``."""
    return read_parameters(state, places).T


@program(SHARED, SHARED, SHARED, SHARED, gives=SPLIT)
def sparse_apply(
    state: DeviceState,
    places: DeviceArray,
    turns: DeviceArray,
    gradients: DeviceArray,
    rule: DeviceRule,
) -> Slots:
    """Update the rows at `places`. A row's n-th update has turn n, so a turn names no row twice."""

    def take_turn(turn: DeviceArray, slots: Slots) -> Slots:
        is_due = (places[0] == state.id) & (turns == turn)
        return update_rows(
            slots, places[1], is_due, lambda old: proximal_step(old, rule, gradients)
        )

    return lax.fori_loop(0, turns.max() + 1, take_turn, state.optimizer)


class ShardedTable:
    """One table's parameters and accumulators, and which of its rows have been loaded."""

    def __init__(self, state: DeviceState, config: TableConfig) -> None:
        self.config = config
        self._state = state
        self.places = locate(config, len(state.devices))
        self._is_loaded = np.zeros(config.vocabulary_size, bool)
        self._n_shards = len(state.devices)  # as last loaded, to name those that are missing
        shape = size_class(self.places[1].max() + 1, _FEWEST_ROWS), config.dimension
        empty = Slots(np.zeros(shape, np.float32), np.ones(shape, np.float32))
        self._shards: list[Slots] = [empty] * len(state.devices)

    def load(self, parameters: Array, accumulators: Array, num_shards: int, shard_id: int) -> None:
        slots = Slots(parameters, accumulators)
        ids = self.config.shard_rows(num_shards, shard_id)
        for name, array in slots._asdict().items():
            self._check_shard(name, array, len(ids), f"Shard {shard_id} of {num_shards}")
        devices, rows = self.places[:, ids]
        for d in np.unique(devices):
            shard = Slots(*map(np.array, self._shards[d]))
            for old, new in zip(shard, slots, strict=True):
                old[rows[devices == d]] = np.asarray(new)[devices == d]
            self._shards[d] = jax.device_put(shard, self._state.devices[d])
        self._is_loaded[ids] = True
        self._n_shards = num_shards

    def retrieve(self, num_shards: int, shard_id: int) -> tuple[Array, Array]:
        ids = self.config.shard_rows(num_shards, shard_id)
        if not self._is_loaded[ids].all():
            raise self._missing(f"retrieve shard {shard_id} of {num_shards}")
        devices, rows = self.places[:, ids]
        slots = Slots(*np.empty((2, len(ids), self.config.dimension), np.float32))
        for d in np.unique(devices):
            for wanted, held in zip(slots, jax.device_get(self._shards[d]), strict=True):
                wanted[devices == d] = held[rows[devices == d]]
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
        parameters = self.gather(rows, size_class(len(rows), _FEWEST_ROWS))
        return jax.device_get(parameters)[:, : len(rows)].T.copy()

    def sparse_apply(self, rule: DeviceRule, grad: ArrayLike, indices: ArrayLike) -> None:
        state = self.whole("train")
        ids = self._read_ids(indices, "indices")
        if not len(ids) and not np.size(grad):
            return
        gradients = as_float32(grad, "grad", (len(ids), self.config.dimension))
        order = np.argsort(ids, kind="stable")
        turns = np.empty_like(ids)
        turns[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
        room = size_class(len(ids), _FEWEST_ROWS)
        places = padded(self.places[:, ids], room, -1)
        self.keep(
            sparse_apply(state, places, padded(turns, room), padded(gradients.T, room).T, rule)
        )

    def _read_ids(self, ids: ArrayLike, name: str) -> Array:
        rows = as_int32(ids, name, (None,))
        size = self.config.vocabulary_size
        if np.asarray(ids).dtype == bool:
            raise ValueError(f"{name} must hold integers, but is a mask. Use numpy.flatnonzero.")
        if (is_outside := (rows < 0) | (rows >= size)).any():
            i = is_outside.argmax()
            raise ValueError(
                f"{name}[{i}] is {rows[i]}, but table {self.config.name!r} has {size} rows."
            )
        return rows

    def _check_shard(self, name: str, array: Any, n_rows: int, shard: str) -> None:
        if (kind := getattr(array, "dtype", type(array).__name__)) != np.dtype(np.float32).name:
            raise ValueError(f"{name} must be a float32 array, but is {kind}.")
        if array.ndim != 2:
            raise ValueError(f"{name} must have rank 2, but has shape {array.shape}.")
        if array.shape != (shape := (n_rows, self.config.dimension)):
            raise ValueError(
                f"{shard} of table {self.config.name!r}, which has {self.config.vocabulary_size} "
                f"rows, must have shape {shape}; but {name} has shape {array.shape}."
            )

    def _missing(self, purpose: str) -> ValueError:
        shards = np.unique(locate(self.config, self._n_shards)[0, ~self._is_loaded]).tolist()
        named = ", ".join(map(str, shards[:_MOST_NAMED]))
        if len(shards) > _MOST_NAMED:
            named += ", ..."
        return ValueError(
            f"Cannot {purpose}: table {self.config.name!r} is missing shard {named} of "
            f"{self._n_shards}. Load every shard with load_proximal_adagrad_parameters first."
        )


class Tables:
    """The tables that `gbtrees.embedding` has configured."""

    def __init__(self, config: Config, devices: Sequence[Any] | None) -> None:
        self._config = read_config(config)
        state = new_state(devices=devices)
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
        if config is not None:
            _require_equal("config", read_config(config), self._config)
        if devices is not None:
            _require_equal("devices", read_devices(devices), self._devices)


def _require_equal(name: str, given: tuple[Any, ...], configured: tuple[Any, ...]) -> None:
    if given != configured:
        raise ValueError(
            f"{name}={list(given)} conflicts with what is configured, {list(configured)}. To "
            "drop those tables, call gbtrees.embedding.reset()."
        )


def read_rule(lr: float, l1: float, l2: float) -> DeviceRule:
    rule = DeviceRule(as_float32(lr, "lr", ()), as_float32(l1, "l1", ()), as_float32(l2, "l2", ()))
    if not (np.isfinite(rule).all() and rule.lr > 0 and min(rule.l1, rule.l2) >= 0):
        raise ValueError(
            f"lr must be above 0, l1 and l2 at least 0, and all finite; found {lr}, {l1} and {l2}."
        )
    return rule
