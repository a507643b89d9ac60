"""Rows held in this process, worked on by Numba kernels on a pool of threads."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from gbtrees.backends.leaf_table import LeafTable, LocalLeafTable
from gbtrees.backends.protocol import (
    Backend,
    LossSummary,
    Quantization,
    RowData,
    Rows,
    TreeSettings,
)
from gbtrees.backends.workspace import WorkspaceRows, new_growth
from gbtrees.ops.arrays import CACHE_LINE, Array, aligned_zeros
from gbtrees.ops.buckets import SparseBuckets
from gbtrees.ops.grow.gradients import (
    LOSS_UNIT,
    N_POOLS,
    SHARD_ROWS,
    add_counts,
    pool,
    quantize,
    sample_rows,
    weigh,
)
from gbtrees.ops.grow.growth import Growth
from gbtrees.ops.grow.histogram import (
    SPARE_WORDS,
    Scratch,
    Words,
    cell_width,
)
from gbtrees.ops.grow.layout import (
    Layout,
    count_scratch_cells,
    fill_table,
    new_layout,
    place_features,
)
from gbtrees.ops.grow.leaf_values import sum_leaves
from gbtrees.ops.grow.shards import LOOKAHEAD, Shards
from gbtrees.ops.grow.steps import PART, SharedWork, grow_fused
from gbtrees.ops.runtime import job_board
from gbtrees.ops.runtime.threads import parallel_map, submit
from gbtrees.ops.sums import mean
from gbtrees.ops.trees.ensemble import TreeEnsemble, Trees, pruning_of, trees_of
from gbtrees.ops.trees.walk import advance
from gbtrees.tasks.losses.base import Loss

Result = TypeVar("Result")

_MIN_SHARD_ROWS = 2048
_MIN_SHARED_ROWS = 10_000  # with fewer, threads share a tree's features but not its rows
_MIN_PARALLEL_LOGITS = 30_000  # below this, a pass over the rows takes less than a hand-over
_MIN_PARALLEL_CELLS = 20_000  # rows times features, likewise for a tree
_MIN_BUNDLED_ROWS = 4_000  # with fewer, unbundling each node takes longer than it saves
_ROWS_FOR_COPIES = 256  # of the sums of leaves, for each node
_PATIENCE = 400  # about the microseconds that a helper waits for the next tree of a small table


class _Shard(NamedTuple):
    """One shard's views of the per-row arrays."""

    number: int
    first_row: int
    targets: Array
    weights: Array
    logits: Array
    tree_ids: Array
    node_ids: Array
    gradients: Array
    hessians: Array
    losses: Array


class ThreadBackend(Backend):
    """The default backend: this process's CPU cores."""

    trains_members_at_once = True  # that needs less coordination than sharing one

    def rows(
        self, data: RowData, loss: Loss, n_threads: int, settings: TreeSettings | None = None
    ) -> Rows:
        return ThreadRows(data, loss, n_threads, settings)

    def leaf_table(self, trees: Trees, accumulators: Array, n_threads: int) -> LeafTable:
        return LocalLeafTable(trees, accumulators, n_threads)

    def for_probes(self) -> Backend:
        return ThreadBackend()


class ThreadRows(WorkspaceRows):
    """The Rows protocol on threads, which work on *shards*: runs of consecutive rows.

    The inherited `grow` calls `start_tree`, `split_nodes` and `leaf_sums`. One kernel,
    `grow_fused`, splits all of a tree's nodes.
    """

    _n_rows_before = 0  # those that are held elsewhere, and come before these

    def __init__(
        self, data: RowData, loss: Loss, n_threads: int, settings: TreeSettings | None = None
    ) -> None:
        n_rows = len(data.logits)
        self.total_weight = n_rows * (1.0 if data.weights is None else mean(data.weights))
        self._buckets = data.buckets
        self._loss = loss
        self._n_threads = n_threads if data.logits.size >= _MIN_PARALLEL_LOGITS else 1
        n_shards = max(-(-n_rows // SHARD_ROWS), 1)
        if n_threads > 1 and n_rows >= _MIN_SHARED_ROWS:
            wanted = -(-n_shards // (2 * n_threads)) * 2 * n_threads
            wanted = n_threads if self._n_threads == 1 else wanted
            n_shards = max(n_shards, min(wanted, n_rows // _MIN_SHARD_ROWS))
        self._starts = np.arange(n_shards + 1) * n_rows // n_shards
        self._whole = _whole_shard(data)
        self._shards = [
            _Shard(number, start, *(array[start:stop] for array in self._whole[2:]))
            for number, (start, stop) in enumerate(pairwise(self._starts.tolist()))
        ]
        self._flat_views = list(map(_flat, self._shards))
        self._bound_loss = None
        if not loss.is_pointwise:
            self._bound_loss = loss.bind(data.targets, data.weights, data.groups, n_threads)
        if settings is not None:
            is_sparse = isinstance(data.buckets, SparseBuckets)
            growth = new_growth(settings, n_rows, is_sparse, are_steps_cheap=True)
            self._prepare(growth, n_threads, settings)

    def advance(self, ensemble: TreeEnsemble) -> LossSummary:
        trees = trees_of(ensemble)
        pruning = pruning_of(ensemble)

        def walk(shard: _Shard) -> None:
            advance(
                trees,
                pruning,
                self._buckets,
                shard.first_row,
                shard.tree_ids,
                shard.node_ids,
                shard.logits,
            )

        def summarize(shard: _Shard) -> tuple[float, float, int, int]:
            logits, gradients, hessians, losses = self._flat_views[shard.number]
            if self._bound_loss is None:
                walk(shard)
                self._loss.derivatives(logits, shard.targets, gradients, hessians, losses)
            return weigh(shard.weights, gradients, hessians, losses)

        if self._bound_loss is not None:
            self._map(walk)
            self._bound_loss(*_flat(self._whole))
        gradients, hessians, wholes, remainders = zip(*self._map(summarize), strict=True)
        loss = sum(wholes) * int(1 / LOSS_UNIT) + sum(remainders)
        return LossSummary(loss, max(gradients), max(hessians))

    def use_features(self, drawn: Array) -> None:
        super().use_features(drawn)
        self._fill_table()

    def start_tree(self, quantization: Quantization) -> tuple[int, int]:
        gradient_scale, hessian_scale, rounding_key, subsample, sampling_key, pools = quantization

        def start(shard: _Shard) -> tuple[int, int]:
            gradients = shard.gradients
            hessians = shard.hessians
            if pools is not None:
                gradients, hessians = np.empty((2, len(gradients), N_POOLS), np.float32)
                pool(shard.gradients, pools.logits, pools.factors, gradients)
                pool(shard.hessians, pools.logits, abs(pools.factors), hessians)
            n_rows, n_logits = gradients.shape
            first_row = shard.first_row
            words = self._words.whole[first_row * self._words.n_words :]
            position = self._n_rows_before + first_row
            sums = quantize(
                gradients.ravel(),
                hessians.ravel(),
                gradient_scale,
                hessian_scale,
                rounding_key,
                position * n_logits,
                words,
            )
            if self._words.n_words > n_logits:
                add_counts(words, n_rows, n_logits)
            order = self._order.order[first_row : first_row + n_rows]
            n_kept = sample_rows(subsample, sampling_key, position, order)
            self._order.ranges[shard.number, 0] = first_row, first_row + n_kept
            return sums

        squares, hessians = zip(*self._map(start), strict=True)
        return sum(squares), sum(hessians)

    def split_nodes(self) -> None:
        patience = _PATIENCE if self._n_threads == 1 else 20
        for i, helper in enumerate(self._helpers):
            if helper is None or helper.done():
                self._helpers[i] = submit(self._grow_fused, i + 1, patience)
        self._grow_fused(0, 0)

    def leaf_sums(self, nodes: Array, quantization: Quantization, tree_id: int) -> Array:
        def add(shard: _Shard) -> Array:
            n_copies = 4 if len(shard.logits) > _ROWS_FOR_COPIES * len(nodes) else 1
            sums = np.zeros((1 + len(nodes), n_copies, shard.logits.shape[1], 4), np.int64)
            sum_leaves(
                nodes,
                self._order,
                shard.number,
                shard.gradients,
                shard.hessians,
                quantization.gradient_scale,
                quantization.hessian_scale,
                tree_id,
                shard.tree_ids,
                shard.node_ids,
                sums,
            )
            return sums[1:, 0] if n_copies == 1 else sums[1:].sum(axis=1)

        return np.ascontiguousarray(reduce(np.add, self._map(add))[..., :3].swapaxes(1, 2))

    def logits(self) -> Array:
        return self._whole.logits

    def _map(self, function: Callable[[_Shard], Result]) -> list[Result]:
        return parallel_map(function, self._shards, self._n_threads)

    def _prepare(self, growth: Growth, n_threads: int, settings: TreeSettings) -> None:
        """Make all that is needed to grow trees in `growth`."""
        starts = self._starts
        n_rows = int(starts[-1])
        n_builds, n_blocks = growth.candidates.shape
        if n_rows * (len(growth.drawn) + 1) < _MIN_PARALLEL_CELLS:
            n_threads = 1
        # Two neighbouring parts of a build hold over SHARD_ROWS rows. Each thread may add a few
        # smaller parts, for which the board has room beyond MAX_ITEMS.
        if (n_builds + 2 * n_rows // SHARD_ROWS + 1) * n_blocks >= job_board.MAX_ITEMS:
            raise ValueError(
                f"{n_rows:,} rows of {len(growth.cell_starts) - 1:,} features are too many for one "
                "process. Use fewer of either, or a cluster."
            )
        self._growth = growth
        self._helpers: list[Future[None] | None] = [None] * (n_threads - 1)
        # A flush of sparse rows takes too long to be done more often.
        packs_counts = settings.packs_counts and not isinstance(self._buckets, SparseBuckets)
        n_words = int(growth.rule[0]["n_words"]) - packs_counts
        words = np.zeros(n_rows * n_words + SPARE_WORDS, np.int32)
        self._words = Words(words, words.view(np.int16), n_words, packs_counts)
        ranges = np.empty((len(self._shards), len(growth.nodes), 2), np.int64)
        self._order = Shards(starts, np.zeros(n_rows + LOOKAHEAD, np.uint16), ranges)
        bundles = n_words == 1 and n_rows >= _MIN_BUNDLED_ROWS
        layout = new_layout(settings.n_buckets, len(growth.drawn), growth.block_starts, bundles)
        self._table, n_cells = self._make_table(layout)
        cells = aligned_zeros((n_threads, n_cells * cell_width(n_words)), np.int64)
        self._scratch = Scratch(cells, cells.view(np.int32), layout)
        self._fill_table()
        self._space = SharedWork(
            board=job_board.new_board(),
            parts=np.empty(n_builds * len(self._shards), PART),
            n_parts=np.zeros(1, np.int64),
            locks=np.zeros((n_builds, n_blocks), np.int64),
            n_flushed=np.zeros((n_builds, n_blocks), np.int64),
            spare_rows=np.empty((n_threads, np.diff(starts).max() + 64), np.uint16),
        )
        self._grow_fused = partial(
            grow_fused,
            growth,
            self._buckets,
            self._table,
            self._words,
            self._order,
            self._scratch,
            self._space,
        )

    def _make_table(self, layout: Layout) -> tuple[Array | SparseBuckets, int]:
        """Return room for the table that histograms read, and the number of scratch cells."""
        buckets = self._buckets
        if isinstance(buckets, SparseBuckets):
            return buckets, int(buckets.cell_starts[-1]) + 8
        n_blocks = len(layout.n_bytes)
        width = layout.block_width
        # Rows of a large table come from main memory, where blocks that share a line share a miss.
        n_abreast = 1 if buckets.shape[1] <= SHARD_ROWS else min(n_blocks, CACHE_LINE // width)
        shape = -(-n_blocks // n_abreast), buckets.shape[1], n_abreast * width
        return aligned_zeros(shape, np.uint8), count_scratch_cells(layout)

    def _fill_table(self) -> None:
        """Make ready for the features that were drawn."""
        growth = self._growth
        layout = self._scratch.layout
        if isinstance(self._table, SparseBuckets):
            layout.first_cells[:] = growth.cell_starts[growth.drawn]
            self._scratch.whole.fill(0)  # it has the sums of the features that the last tree lacked
            return
        place_features(growth.drawn, growth.block_starts, layout)
        words = self._table.view(np.uint32)

        def fill(shard: _Shard) -> None:
            start = shard.first_row
            stop = start + len(shard.logits)
            fill_table(self._buckets, growth.drawn, growth.block_starts, layout, start, stop, words)

        self._map(fill)


def _whole_shard(data: RowData) -> _Shard:
    n_rows = len(data.logits)
    return _Shard(
        number=0,
        first_row=0,
        targets=data.targets,
        weights=np.empty(0, np.float32) if data.weights is None else data.weights,
        logits=data.logits,
        tree_ids=np.zeros(n_rows, np.int32),
        node_ids=np.full(n_rows, -1, np.int32),
        gradients=np.empty_like(data.logits),
        hessians=np.empty_like(data.logits),
        losses=np.empty(n_rows, np.float32),
    )


def _flat(shard: _Shard) -> tuple[Array, Array, Array, Array]:
    return shard.logits.ravel(), shard.gradients.ravel(), shard.hessians.ravel(), shard.losses
