"""The backends by name, and the choice among them and a cluster. Each is imported when it is used.

`backend`, `mixed_precision` and `cluster` are the estimators' parameters, as the user gave them.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from gbtrees.backends.dask.spec import ClusterSpec, layout_of
from gbtrees.backends.protocol import Backend
from gbtrees.backends.threads import ThreadBackend
from gbtrees.data.accepts import BOOLEAN, Accepts, check, one_of
from gbtrees.ops.runtime.modules import require

Result = TypeVar("Result")


class BackendEntry(NamedTuple):
    """Where a backend's class is. What it needs is installed by the extra of the backend's name."""

    module: str
    class_name: str
    has_mixed_precision: bool = False  # the class then takes `mixed_precision=True`


BACKENDS = {
    "numba": BackendEntry("gbtrees.backends.threads", "ThreadBackend"),
    "jax": BackendEntry("gbtrees.backends.jax.backend", "DeviceBackend", has_mixed_precision=True),
}

_CPU = ThreadBackend()
_FEWEST_DEVICE_ROWS = 4096  # a smaller batch is done before it would reach a device


def local_backend(backend: Any, mixed_precision: Any = False) -> Backend:
    """Return the backend of that name, which keeps rows on this machine."""
    entry = _checked_entry(backend, mixed_precision)
    backend_class = getattr(require(entry.module, backend), entry.class_name)
    return backend_class(mixed_precision=True) if mixed_precision else backend_class()


def predicting_backend(backend: Any, n_rows: int) -> Backend:
    """Return where to predict so many rows: on the CPU, unless the named backend is worth it."""
    if n_rows >= _FEWEST_DEVICE_ROWS and one_of(*BACKENDS).test(backend):
        # A model that was trained with JAX, say, must still predict where that is not installed.
        with suppress(ImportError):
            return local_backend(backend)
    return _CPU


def check_cluster(cluster: Any, *, backend: Any, mixed_precision: Any) -> None:
    """Raise an error unless training can go to Dask workers."""
    is_spec = Accepts(lambda value: isinstance(value, ClusterSpec), "a gbtrees.ClusterSpec")
    check("cluster", cluster, is_spec | one_of(None))
    _checked_entry(backend, mixed_precision)
    if backend != "numba":
        raise ValueError(
            f'backend="{backend}" cannot train on a cluster, or on Dask collections. Leave backend '
            "unset."
        )
    dask_module("backend")


def open_cluster(cluster: ClusterSpec | None) -> Any:
    """Return a context manager that gives a `Cluster`. Call `check_cluster` first."""
    return dask_module("backend").open_cluster(cluster)


def run_update(
    update: Callable[[Backend], Result], *, backend: Any, mixed_precision: Any, cluster: Any
) -> Result:
    """Call `update` with the place of the leaf table, and again if a parameter server is lost."""
    if cluster is not None:
        check_cluster(cluster, backend=backend, mixed_precision=mixed_precision)
        if layout_of(cluster).n_servers:
            with open_cluster(cluster) as opened:
                return opened.run_with_retries(update)
    return update(local_backend(backend, mixed_precision))


def dask_module(name: str) -> Any:
    """Return a module of the Dask backend, or say which extra it needs."""
    return require(f"gbtrees.backends.dask.{name}", "dask")


def _checked_entry(backend: Any, mixed_precision: Any) -> BackendEntry:
    entry = BACKENDS[check("backend", backend, one_of(*BACKENDS))]
    if check("mixed_precision", mixed_precision, BOOLEAN) and not entry.has_mixed_precision:
        able = [f'"{name}"' for name, other in BACKENDS.items() if other.has_mixed_precision]
        raise ValueError(f"mixed_precision=True needs backend={' or '.join(able)}.")
    return entry
