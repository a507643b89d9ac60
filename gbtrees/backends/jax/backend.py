"""The backend that trains and predicts on every device that JAX sees."""

from collections.abc import Iterator
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from gbtrees.backends.jax.device_rows import DeviceRows
from gbtrees.backends.jax.leaf_embedding import DeviceLeafTable, load_model
from gbtrees.backends.jax.shapes import RowLayout, feature_class, padded, size_class
from gbtrees.backends.jax.state import DeviceState, new_state
from gbtrees.backends.jax.walk import (
    TREES_AT_ONCE,
    find_leaves,
    new_cache,
    replica_of,
    training_predict,
)
from gbtrees.backends.protocol import Backend, RowData, Rows, TreeSettings
from gbtrees.backends.threads import ThreadBackend
from gbtrees.data.table import Table
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.threads import chunks_of
from gbtrees.ops.trees.ensemble import Trees
from gbtrees.tasks.losses.base import Loss

_BATCH_BYTES = 1 << 28  # of buckets and results, on each device
_FEWEST_LEAF_ROWS = 128  # on each device; a row of padding takes a leaf for every tree

_loaded: "WeakKeyDictionary[Model, DeviceState]" = WeakKeyDictionary()


class DeviceBackend(Backend):
    """Keeps rows and leaves on JAX's devices. The host reads and bucketizes every table."""

    trains_members_at_once = False

    def __init__(self, mixed_precision: bool = False) -> None:
        self._state = new_state(mixed_precision)

    def rows(
        self, data: RowData, loss: Loss, n_threads: int, settings: TreeSettings | None = None
    ) -> Rows:
        return DeviceRows(self._state, data, loss, n_threads, settings)

    def leaf_table(self, trees: Trees, accumulators: Array, n_threads: int) -> DeviceLeafTable:
        return DeviceLeafTable(self._state, trees, accumulators)

    def leaves(self, model: Model, table: Table, n_threads: int) -> Array:
        trees = model.predictor.trees
        state = replace(self._state, model=self._state.share(replica_of(trees)))
        leaves = np.empty((len(trees.weights), table.n_rows), np.int32)
        roots = padded(trees.starts[:-1].astype(np.int32), size_class(len(leaves), TREES_AT_ONCE))
        for rows, buckets in self._batches(model, table, len(roots), n_threads):
            layout = RowLayout(state, buckets.shape[1], _FEWEST_LEAF_ROWS)
            reached = find_leaves(state, layout.place_buckets(buckets), roots)
            leaves[:, rows] = layout.collect(reached)[: len(leaves)]
        return leaves

    def for_probes(self) -> Backend:
        # The host finishes a fit on a small sample before a program for it would be compiled.
        return ThreadBackend()

    def predict(self, model: Model, table: Table, n_threads: int) -> Array:
        state = self._load(model)
        logits = model.predictor.start(table)
        for rows, buckets in self._batches(model, table, logits.shape[1], n_threads):
            layout = RowLayout(state, buckets.shape[1])
            cache = new_cache(layout, layout.place(logits[rows].T))
            cache = training_predict(state, layout.place_buckets(buckets), cache)
            logits[rows] = layout.collect(cache.logits).T
        return logits

    def _batches(
        self, model: Model, table: Table, n_results: int, n_threads: int
    ) -> Iterator[tuple[slice, Array]]:
        """Yield runs of rows that fit the devices with `n_results` each, and their buckets."""
        share = max(_BATCH_BYTES // (feature_class(len(model.features)) + 4 * n_results), 1)
        for rows in chunks_of(table.n_rows, len(self._state.devices) * share):
            part = table if rows == slice(0, table.n_rows) else table.take(np.r_[rows])
            yield rows, _bucketize(model, part, n_threads)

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
