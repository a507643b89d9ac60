"""Rows held on JAX's devices. Only splits go to them, and only sums over all rows come back.

The exception is a loss with no JAX formula. For that, each round brings the logits to the host,
and takes their derivatives back.
"""

from dataclasses import replace

import jax
import numpy as np

from gbtrees.backends.jax import growing
from gbtrees.backends.jax.histograms import join_limbs, join_parts, join_total
from gbtrees.backends.jax.leaf_embedding import load_model
from gbtrees.backends.jax.losses import host_derivatives, to_device_loss
from gbtrees.backends.jax.shapes import RowLayout, node_class, padded, size_class
from gbtrees.backends.jax.state import DeviceArray, DeviceState
from gbtrees.backends.jax.walk import new_cache, node_table, replica_of, training_predict
from gbtrees.backends.protocol import LossSummary, Quantization, RowData, TreeSettings
from gbtrees.backends.workspace import SteppedRows
from gbtrees.ops.arrays import Array
from gbtrees.ops.grow.gradients import COARSE_BITS, LOSS_UNIT
from gbtrees.ops.grow.growth import Growth
from gbtrees.ops.sums import mean
from gbtrees.ops.trees.ensemble import LEFT, RIGHT, TreeEnsemble, trees_of
from gbtrees.tasks.losses.base import Loss

_WIDTHS = (2, 16, 128)  # the nodes whose histograms one pass over the rows fills
_MAX_CELLS = 1 << 24  # of one pass, unless it is the narrowest


class DeviceRows(SteppedRows):
    """The Rows protocol on devices."""

    def __init__(
        self,
        state: DeviceState,
        data: RowData,
        loss: Loss,
        n_threads: int,
        settings: TreeSettings | None,
    ) -> None:
        super().__init__(data, settings)
        n_rows = len(data.logits)
        self._state = state
        self._loss = to_device_loss(loss)
        self.total_weight = n_rows * (1.0 if data.weights is None else mean(data.weights))
        self._layout = layout = RowLayout(state, n_rows)
        self._buckets = layout.place_buckets(data.buckets)
        self._host_loss = None
        if not self._loss.is_on_host:
            self._targets = layout.place(data.targets.reshape(n_rows, -1).T.astype(np.float32))
        else:
            self._host_loss = loss.bind(data.targets, data.weights, data.groups, n_threads)
        weights = np.ones(n_rows, np.float32) if data.weights is None else data.weights
        self._weights = layout.place(weights)
        self._cache = new_cache(layout, data.logits)
        self._n_trees = 0
        if settings is not None:
            has_even_hessians = loss.has_constant_hessian and data.weights is None
            has_even_hessians &= not np.isnan(data.targets).any()
            self._format = _HistogramFormat(self._growth, state.mixed_precision, has_even_hessians)

    def restore(self, ensemble: TreeEnsemble, accumulators: Array) -> None:
        loaded = load_model(self._state, trees_of(ensemble), accumulators)
        self._walk(loaded, len(ensemble))

    def advance(self, ensemble: TreeEnsemble) -> LossSummary:
        if len(ensemble) > self._n_trees:
            model = replica_of(trees_of(ensemble), self._n_trees)
            self._walk(replace(self._state, model=model), len(ensemble))
        if self._host_loss is not None:
            self._targets = self._layout.place(host_derivatives(self._host_loss, self.logits()))
        self._derivatives, largest, totals = growing.differentiate(
            self._state, self._cache.logits, self._targets, self._weights, loss=self._loss
        )
        whole, remainder = join_total(totals)
        return LossSummary(
            whole * int(1 / LOSS_UNIT) + remainder, *jax.device_get(largest).tolist()
        )

    def logits(self) -> Array:
        return self._layout.collect(self._cache.logits).T.copy()

    def start_tree(self, quantization: Quantization) -> tuple[int, int]:
        self._planes, self._reached, wide = growing.quantize(
            self._state,
            self._derivatives,
            self._weights,
            growing.to_device_quantization(quantization, self._layout.share),
            counts_rows=self._format.counts_rows,
        )
        totals = join_total(wide)
        return sum(totals[: len(totals) // 2]), sum(totals[len(totals) // 2 :])

    def step(self, tree: Array, splits: Array, nodes: Array) -> tuple[Array, Array]:
        table = node_table(tree, node_class(len(tree)))
        self._reached, counts = growing.partition(self._state, self._buckets, self._reached, table)
        histograms = np.empty((len(nodes), self._format.size), np.int64)
        widest = self._format.widths[-1]
        for first in range(0, len(nodes), widest):
            some = nodes[first : first + widest]
            histograms[first : first + widest] = self._format.read(self._sum(some), len(some))
        children = tree[splits][:, [LEFT, RIGHT]].ravel() if len(splits) else [0]
        return join_parts(jax.device_get(counts))[children], histograms

    def leaf_sums(self, nodes: Array, quantization: Quantization, tree_id: int) -> Array:
        parents = np.full(node_class(len(nodes)), -1, np.int32)
        splits = nodes[:, LEFT] >= 0
        parents[nodes[splits][:, [LEFT, RIGHT]]] = np.flatnonzero(splits)[:, None]
        (tree_ids, node_ids), wide = growing.sum_leaves(
            self._state,
            self._derivatives,
            self._reached,
            self._cache[:2],
            growing.scales_of(quantization),
            parents,
            np.int32(tree_id),
        )
        self._cache = self._cache._replace(tree_ids=tree_ids, node_ids=node_ids)
        sums = join_limbs(join_parts(jax.device_get(wide)[..., : len(nodes)]))
        return np.ascontiguousarray(sums.transpose(2, 0, 1))

    def _walk(self, state: DeviceState, n_trees: int) -> None:
        self._cache = training_predict(state, self._buckets, self._cache)
        self._n_trees = n_trees

    def _sum(self, nodes: Array) -> DeviceArray:
        width = next(width for width in self._format.widths if width >= len(nodes))
        return growing.node_histograms(
            self._state,
            self._buckets,
            self._planes,
            self._reached,
            padded(nodes.astype(np.int32), width, growing.NO_NODE),
            np.int32(self._format.n_features),
            n_buckets=self._format.n_buckets,
        )


class _HistogramFormat:
    """Lays the devices' padded sums out as the histograms of `gbtrees.ops.grow.histogram`."""

    def __init__(self, growth: Growth, is_narrow: bool, has_even_hessians: bool) -> None:
        rule = growth.rule[0]
        n_cells = np.diff(growth.cell_starts)
        self._n_logits = int(rule["n_logits"])
        self._n_planes = 2 * int(rule["n_words"])
        self._is_narrow = is_narrow
        self._keeps_counts = rule["n_words"] > rule["n_logits"]
        # A narrow Hessian can be 0, yet the split search takes a sum of 0 to mean no rows.
        self._lifts_hessians = is_narrow and not has_even_hessians
        self.counts_rows = bool(self._keeps_counts or self._lifts_hessians)
        self.n_features = len(n_cells)
        self.n_buckets = size_class(n_cells.max(), 16, factor=4)
        is_cell = np.arange(self.n_buckets) < n_cells[:, None, None]
        self._cells = np.flatnonzero(is_cell.repeat(self._n_planes, axis=1))
        self.size = len(self._cells)
        most = _MAX_CELLS // (is_cell.size * self._n_planes)
        self.widths = [width for width in _WIDTHS if width <= max(most, _WIDTHS[0])]

    def read(self, wide: DeviceArray, n_nodes: int) -> Array:
        sums = join_parts(jax.device_get(wide)[:, : self.n_features, :n_nodes]).swapaxes(0, 1)
        planes = np.zeros((n_nodes, self.n_features, self._n_planes, self.n_buckets), np.int64)
        n = 2 * self._n_logits
        planes[:, :, :n] = sums[:, :, :n] << (COARSE_BITS - growing.NARROW_BITS) * self._is_narrow
        if self._lifts_hessians:
            planes[:, :, :n:2] += sums[:, :, n:]
        if self._keeps_counts:
            planes[:, :, n] = sums[:, :, n]
        return planes.cumsum(axis=-1, out=planes).reshape(n_nodes, -1).take(self._cells, axis=1)
