"""The backend that trains and predicts on every device that JAX sees."""

from weakref import WeakKeyDictionary

import numpy as np

from gbtrees.backends.jax.device_rows import DeviceRows
from gbtrees.backends.jax.leaves import load_model
from gbtrees.backends.jax.online import DeviceLeafTable
from gbtrees.backends.jax.shapes import RowLayout, feature_class
from gbtrees.backends.jax.state import DeviceState, new_state
from gbtrees.backends.jax.walk import new_cache, training_predict
from gbtrees.backends.protocol import RowData, Rows
from gbtrees.data.table import Table
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.ops.grow.growth import Growth
from gbtrees.ops.runtime.threads import chunks_of
from gbtrees.ops.trees.ensemble import Trees
from gbtrees.tasks.losses.base import Loss

_BATCH_BYTES = 1 << 28  # of buckets and logits, on each device

_loaded: "WeakKeyDictionary[Model, DeviceState]" = WeakKeyDictionary()


class DeviceBackend:
    trains_members_at_once = False

    def __init__(self, mixed_precision: bool = False) -> None:
        self._state = new_state(mixed_precision)

    def rows(self, data: RowData, loss: Loss, n_threads: int, growth: Growth | None = None) -> Rows:
        return DeviceRows(self._state, data, loss, growth)

    def leaf_table(self, trees: Trees, accumulators: Array, n_threads: int) -> DeviceLeafTable:
        return DeviceLeafTable(self._state, trees, accumulators)

    def for_probes(self) -> "DeviceBackend":
        # Probes are small, and a close call on a derived feature should not turn on rounding.
        return DeviceBackend(mixed_precision=False)

    def predict(self, model: Model, table: Table, n_threads: int) -> Array:
        """Return float32 ``[n_rows, logits_dimension]``.

        The host bucketizes, and the devices walk.
        """
        state, logits = self._load(model), model.predictor.start(table)
        row_bytes = feature_class(len(model.features)) + 4 * logits.shape[1]
        for rows in chunks_of(table.n_rows, len(state.devices) * max(_BATCH_BYTES // row_bytes, 1)):
            part = table if rows == slice(0, table.n_rows) else table.take(np.r_[rows])
            layout = RowLayout(state, part.n_rows)
            buckets = layout.place_buckets(_bucketize(model, part, n_threads))
            cache = training_predict(state, buckets, new_cache(layout, logits[rows]))
            logits[rows] = layout.collect(cache.logits).T
        return logits

    def _load(self, model: Model) -> DeviceState:
        """A model stays on the devices for as long as it lives."""
        state = _loaded.get(model)
        if state is None or state.devices != self._state.devices:
            trees = model.predictor.trees
            state = _loaded[model] = load_model(self._state, trees, model.accumulators)
        return state


def _bucketize(model: Model, table: Table, n_threads: int) -> Array:
    """Return ``[feature, row]``, for the features that the predictor's trees test."""
    chunks = {}

    def keep(rows: slice, buckets: Array) -> None:
        chunks[rows.start] = buckets[:, : rows.stop - rows.start]

    model.predictor.map_chunks(keep, table, n_threads)
    return np.hstack([chunks[start] for start in sorted(chunks)])
