"""Where a model trains and predicts: on how many threads, on JAX's devices or on a cluster."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import joblib

from gbtrees.backends.dask.spec import ClusterSpec, layout_of
from gbtrees.backends.protocol import Backend
from gbtrees.backends.threads import ThreadBackend
from gbtrees.data.accepts import BOOLEAN, Accepts, check, integer, one_of
from gbtrees.data.table import Table
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.extras import require

Result = TypeVar("Result")

_FEWEST_DEVICE_ROWS = 4096  # a smaller batch is done before it would reach a device

MAX_THREADS = 256

_ROWS_OF_ONE_THREAD = 256  # no chunk of a table is smaller
_NOT_ZERO = Accepts(lambda x: integer(-(2**31)).test(x) and x != 0, "an integer other than 0")


class Placement(NamedTuple):
    """The parameters of these names, as the user gave them."""

    backend: Any
    mixed_precision: Any
    cluster: Any

    def local_backend(self) -> Backend:
        """Return the backend that keeps rows on this machine."""
        return self._devices() if self._is_jax() else ThreadBackend()

    def check_cluster(self) -> None:
        """Raise an error unless training can go to Dask workers."""
        is_spec = Accepts(lambda value: isinstance(value, ClusterSpec), "a gbtrees.ClusterSpec")
        check("cluster", self.cluster, is_spec | one_of(None))
        if self._is_jax():
            raise ValueError(
                'backend="jax" cannot train on a cluster, or on Dask collections. Leave backend '
                "unset."
            )
        dask_module("backend")

    def open_cluster(self) -> Any:
        """Return a context manager that gives the cluster."""
        self.check_cluster()
        return dask_module("backend").open_cluster(self.cluster)

    def run_update(self, update: Callable[[Backend], Result]) -> Result:
        """Call `update` with the place of the leaf table, and again if a server is lost."""
        if self.cluster is not None:
            self.check_cluster()
            if layout_of(self.cluster).n_servers:
                with self.open_cluster() as cluster:
                    return cast(Result, cluster.run_with_retries(update))
        return update(self.local_backend())

    def has_devices_for(self, n_rows: int) -> bool:
        """A model that was trained with JAX still predicts where that is not installed."""
        if self.backend != "jax" or n_rows < _FEWEST_DEVICE_ROWS:
            return False
        try:
            return bool(require("jax", "jax"))
        except ImportError:
            return False

    def logits(self, model: Model, table: Table, n_threads: int) -> Array:
        """Return the model's logits for some rows, from the devices if that is worth it."""
        if self.has_devices_for(table.n_rows):
            return cast(Array, self._devices().predict(model, table, n_threads))
        return model.predictor.logits(table, n_threads)

    def _is_jax(self) -> bool:
        is_jax = bool(check("backend", self.backend, one_of("numba", "jax")) == "jax")
        if check("mixed_precision", self.mixed_precision, BOOLEAN) and not is_jax:
            raise ValueError('mixed_precision=True needs backend="jax".')
        return is_jax

    def _devices(self) -> Any:
        module = require("gbtrees.backends.jax.backend", "jax")
        return module.DeviceBackend(bool(self.mixed_precision))


def dask_module(name: str) -> Any:
    """Return a module of the Dask backend, or say which extra it needs."""
    return require(f"gbtrees.backends.dask.{name}", "dask")


def count_threads(n_jobs: int | str | None) -> int:
    """A negative number counts back from the available cores, as in joblib."""
    n_jobs = check("n_jobs", n_jobs, _NOT_ZERO | one_of(None, "auto"))
    if not isinstance(n_jobs, int):
        n_jobs = -1
    return min(n_jobs if n_jobs > 0 else max(_available_cores() + 1 + n_jobs, 1), MAX_THREADS)


def threads_for(n_rows: int, n_jobs: int | str | None) -> int:
    """To predict with. Counting the cores would take longer than a few rows do."""
    return count_threads(n_jobs) if n_rows > _ROWS_OF_ONE_THREAD else 1


def _available_cores() -> int:
    """Within the affinity mask, the cgroup quota, and the share that joblib gives its workers."""
    limits = os.environ.get("NUMBA_NUM_THREADS", ""), _openmp_limit()
    return min([joblib.cpu_count(), *(int(n) for n in limits if n.isdecimal() and int(n))])


def _openmp_limit() -> str:
    """Return OMP_NUM_THREADS, unless Dask has set it here for the sake of its workers.

    To start a worker, Dask changes the environment of its own process, and never changes it back.
    """
    limit, dask = os.environ.get("OMP_NUM_THREADS", ""), sys.modules.get("dask")
    if not limit or dask is None or multiprocessing.parent_process() is not None:
        return limit
    for_workers = dask.config.get("distributed.nanny.pre-spawn-environ", {})
    is_dasks = all(os.environ.get(name) == str(value) for name, value in for_workers.items())
    return "" if is_dasks and "OMP_NUM_THREADS" in for_workers else limit
