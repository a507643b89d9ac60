"""Where an estimator trains and predicts: on threads, on JAX's devices or on a cluster."""

from collections.abc import Callable
from typing import Any, TypeVar

from gbtrees.backends.cluster.spec import ClusterSpec, layout_of
from gbtrees.backends.rows import Backend
from gbtrees.backends.threads import ThreadBackend
from gbtrees.data.accepts import BOOLEAN, Accepts, check, one_of
from gbtrees.data.table import Table
from gbtrees.estimators.cores import threads_for
from gbtrees.estimators.parameters import Parameterized
from gbtrees.model.model import Model
from gbtrees.ops.buckets import Array
from gbtrees.ops.extras import require

Result = TypeVar("Result")

_FEWEST_DEVICE_ROWS = 4096  # a smaller batch is done before it would reach a device


def local_backend(estimator: Parameterized) -> Backend:
    return _devices(estimator) if _is_jax(estimator) else ThreadBackend()


def run_update(estimator: Parameterized, update: Callable[[Backend], Result]) -> Result:
    """Call `update` with the place of the leaf table. It is called again if a server is lost."""
    if estimator.cluster is not None:
        open_cluster = cluster_support(estimator).open_cluster
        if layout_of(estimator.cluster).n_servers:
            with open_cluster(estimator.cluster) as cluster:
                return cluster.persevere(update)
    return update(local_backend(estimator))


def cluster_support(estimator: Parameterized) -> Any:
    """`gbtrees.estimators.spreading`, which needs Dask."""
    is_spec = Accepts(lambda value: isinstance(value, ClusterSpec), "a gbtrees.ClusterSpec")
    check("cluster", estimator.cluster, is_spec | one_of(None))
    if _is_jax(estimator):
        raise ValueError(
            'backend="jax" cannot train on a cluster, or on Dask collections. Leave backend unset.'
        )
    return require("gbtrees.estimators.spreading", "dask")


def _is_jax(estimator: Parameterized) -> bool:
    is_jax = check("backend", estimator.backend, one_of("numba", "jax")) == "jax"
    if check("mixed_precision", estimator.mixed_precision, BOOLEAN) and not is_jax:
        raise ValueError('mixed_precision=True needs backend="jax".')
    return is_jax


def predict_logits(estimator: Parameterized, model: Model, table: Table) -> Array:
    """A model that was trained with JAX still predicts where that is not installed."""
    n_threads = threads_for(table.n_rows, estimator.n_jobs)
    if estimator.backend == "jax" and table.n_rows >= _FEWEST_DEVICE_ROWS and _has_jax():
        return _devices(estimator).predict(model, table, n_threads)
    return model.predictor.logits(table, n_threads)


def _has_jax() -> bool:
    try:
        return bool(require("jax", "jax"))
    except ImportError:
        return False


def _devices(estimator: Parameterized) -> Any:
    module = require("gbtrees.backends.devices.backend", "jax")
    return module.DeviceBackend(bool(estimator.mixed_precision))
