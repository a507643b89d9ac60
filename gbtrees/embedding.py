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

from gbtrees.backends.jax.config import Config, TableConfig, read_config
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.modules import require

__all__ = [
    "TableConfig",
    "configure",
    "load_proximal_adagrad_parameters",
    "lookup",
    "reset",
    "retrieve_proximal_adagrad_parameters",
    "sparse_apply_proximal_adagrad",
]

TableConfig.__module__ = __name__  # pickles must name a module that never moves

_lock = threading.Lock()
_tables: Any = None


def __dir__() -> list[str]:
    return __all__


def configure(config: Config, *, devices: Sequence[Any] | None = None) -> None:
    """Declare the tables, numbered from 0, on `devices` or on all that JAX sees.

    Declaring the same again changes nothing. Anything else is a ValueError until `reset`.

    Parameters
    ----------
    config : TableConfig, or a list of them
    devices : list of JAX devices, optional
    """
    with _configured(read_config(config), devices):
        pass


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
    config: Config | None = None,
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
        tables.find(table_id, table_name).load(parameters, accumulators, num_shards, shard_id)


def retrieve_proximal_adagrad_parameters(
    num_shards: int,
    shard_id: int,
    *,
    table_id: int = -1,
    table_name: str = "",
    config: Config | None = None,
) -> tuple[Array, Array]:
    """Return a copy of one shard's ``(parameters, accumulators)``.

    Parameters
    ----------
    num_shards, shard_id : int
        `num_shards` need not be the number that the table was loaded with.
    table_id, table_name, config : as for `load_proximal_adagrad_parameters`
    """
    with _configured(config) as tables:
        return tables.find(table_id, table_name).retrieve(num_shards, shard_id)


def lookup(ids: ArrayLike, *, table_id: int = -1, table_name: str = "") -> Array:
    """Return the parameters of some rows, as float32 of shape (len(ids), dimension).

    Parameters
    ----------
    ids : array-like of ints
    table_id, table_name : as for `load_proximal_adagrad_parameters`
    """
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
    """Take proximal Adagrad steps on rows of a table. Every shard must be loaded.

    Parameters
    ----------
    lr, l1, l2, grad, indices : as for `gbtrees.ops.sparse_apply_proximal_adagrad`
    table_id, table_name : as for `load_proximal_adagrad_parameters`
    """
    with _configured() as tables:
        rule = _on_jax().read_rule(lr, l1, l2)
        tables.find(table_id, table_name).sparse_apply(rule, grad, indices)


def _on_jax() -> Any:
    return require("gbtrees.backends.jax.tables", "jax")


@contextmanager
def _configured(
    config: Config | None = None, devices: Sequence[Any] | None = None
) -> Iterator[Any]:
    """The process's tables. A first `config` is kept only if the call succeeds."""
    global _tables
    module = _on_jax()
    with _lock:
        if _tables is None and config is None:
            raise ValueError("No tables are configured. Call gbtrees.embedding.configure first.")
        tables = _tables or module.Tables(config, devices)
        tables.require_same(config, devices)
        yield tables
        _tables = tables
