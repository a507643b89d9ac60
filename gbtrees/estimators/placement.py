"""Where an estimator trains and predicts: on threads, on JAX's devices or on a cluster."""

from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any

from gbtrees.backends.rows import Backend
from gbtrees.backends.threads import ThreadBackend
from gbtrees.data.table import Table
from gbtrees.estimators.cores import count_threads
from gbtrees.estimators.parameters import Parameterized
from gbtrees.model.model import Model
from gbtrees.ops.buckets import Array
from gbtrees.ops.extras import require
from gbtrees.training.parameters import BOOLEAN, check, one_of

_FEWEST_DEVICE_ROWS = 4096  # a smaller batch is done before it would reach a device


def open_backend(estimator: Parameterized) -> AbstractContextManager[Backend]:
    is_jax = check("backend", estimator.backend, one_of("numba", "jax")) == "jax"
    if check("mixed_precision", estimator.mixed_precision, BOOLEAN) and not is_jax:
        raise ValueError('mixed_precision=True needs backend="jax".')
    if estimator.cluster is None:
        return nullcontext(_devices(estimator) if is_jax else ThreadBackend())
    if is_jax:
        raise ValueError('backend="jax" cannot train on a cluster. Unset one of the two.')
    return require("gbtrees.backends.cluster.backend", "dask").open_cluster(estimator.cluster)


def predict_logits(estimator: Parameterized, model: Model, table: Table) -> Array:
    """A model that was trained with JAX still predicts where that is not installed."""
    if estimator.backend == "jax" and table.n_rows >= _FEWEST_DEVICE_ROWS and find_spec("jax"):
        return _devices(estimator).predict(model, table, count_threads(estimator.n_jobs))
    return model.predictor.logits(table, lambda: count_threads(estimator.n_jobs))


def _devices(estimator: Parameterized) -> Any:
    module = require("gbtrees.backends.devices.backend", "jax")
    return module.DeviceBackend(bool(estimator.mixed_precision))
