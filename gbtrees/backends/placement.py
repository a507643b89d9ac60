"""Where a model trains and predicts: on threads, on JAX's devices or on a cluster."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from gbtrees.backends.dask.spec import ClusterSpec, layout_of
from gbtrees.backends.protocol import Backend
from gbtrees.backends.threads import ThreadBackend
from gbtrees.data.accepts import BOOLEAN, Accepts, check, one_of
from gbtrees.data.table import Table
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.modules import require

Result = TypeVar("Result")

_FEWEST_DEVICE_ROWS = 4096  # a smaller batch is done before it would reach a device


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
