"""Embedding tables that are sharded over JAX's devices and trained by proximal Adagrad.

This follows TensorFlow's LoadTPUEmbeddingProximalAdagradParameters: `configure` the tables, load
every shard, train, and retrieve the shards. A model's leaf table reaches the devices through the
same code, in tables of its own, so estimators neither see nor disturb those configured here.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from numpy.typing import ArrayLike

from gbtrees.backends.devices.config import TableConfig
from gbtrees.ops.buckets import Array
from gbtrees.ops.extras import require

__all__ = [
    "TableConfig",
    "configure",
    "load_proximal_adagrad_parameters",
    "lookup",
    "reset",
    "retrieve_proximal_adagrad_parameters",
    "sparse_apply_proximal_adagrad",
]

_Config = TableConfig | Sequence[TableConfig]

_lock = threading.RLock()
_tables: Any = None


def configure(config: _Config, *, devices: Sequence[Any] | None = None) -> None:
    """Declare the tables, numbered from 0, on `devices` or on all that JAX sees.

    Declaring the same again changes nothing. Anything else is a ValueError until `reset`.
    """
    global _tables
    module = _module("tables")
    with _lock:
        if _tables is None:
            _tables = module.Tables(_module("state").new_state(devices=devices), config)
        _tables.check_config(config)
        if devices is not None and tuple(devices) != _tables.devices:
            raise ValueError(
                f"The devices {list(devices)} conflict with those that are configured, "
                f"{list(_tables.devices)}. To drop their tables, call gbtrees.embedding.reset()."
            )


def reset() -> None:
    """Forget the configuration, and free the tables' memory."""
    global _tables
    with _lock:
        _tables = None


def load_proximal_adagrad_parameters(
    parameters: Array,
    accumulators: Array,
    num_shards: int,
    shard_id: int,
    *,
    table_id: int = -1,
    table_name: str = "",
    config: _Config | None = None,
) -> None:
    """Place a copy of one shard of a table in device memory.

    Parameters
    ----------
    parameters, accumulators : float32 arrays of shape (rows of the shard, dimension)
        The rows are those of `TableConfig.shard_rows`.
    num_shards, shard_id : int
        `num_shards` need not be the number of devices.
    table_id, table_name
        Give exactly one.
    config : TableConfig or list of them, optional
        As if passed to `configure` first.

    Raises
    ------
    ValueError
        Before `configure`; for an unknown table, or a shard id, type or shape that does not fit;
        and for a `config` that conflicts. The tables are then as they were.
    """
    with _configured(config) as tables:
        tables.load_proximal_adagrad_parameters(
            parameters, accumulators, num_shards, shard_id, table_id=table_id, table_name=table_name
        )


def retrieve_proximal_adagrad_parameters(
    num_shards: int,
    shard_id: int,
    *,
    table_id: int = -1,
    table_name: str = "",
    config: _Config | None = None,
) -> tuple[Array, Array]:
    """A shard's ``(parameters, accumulators)``, for any `num_shards`."""
    with _configured(config) as tables:
        return tables.retrieve_proximal_adagrad_parameters(
            num_shards, shard_id, table_id=table_id, table_name=table_name
        )


def lookup(ids: ArrayLike, *, table_id: int = -1, table_name: str = "") -> Array:
    """The parameters of the rows `ids`, float32 ``[len(ids), dimension]``."""
    with _configured() as tables:
        return tables.find(table_id, table_name).look_up(ids)


def sparse_apply_proximal_adagrad(
    lr: float,
    l1: float,
    l2: float,
    grad: ArrayLike,
    indices: ArrayLike,
    *,
    table_id: int = -1,
    table_name: str = "",
) -> None:
    """`gbtrees.ops.sparse_apply_proximal_adagrad`, on the devices. Every shard must be loaded."""
    with _configured() as tables:
        rule = _module("tables").read_rule(lr, l1, l2)
        tables.find(table_id, table_name).sparse_apply(rule, grad, indices)


def _module(name: str) -> Any:
    return require(f"gbtrees.backends.devices.{name}", "jax")


@contextmanager
def _configured(config: _Config | None = None) -> Iterator[Any]:
    _module("tables")
    with _lock:
        if config is not None:
            configure(config)
        if _tables is None:
            raise ValueError("No tables are configured. Call gbtrees.embedding.configure first.")
        yield _tables
