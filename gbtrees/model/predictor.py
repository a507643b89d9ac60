"""From a table to logits."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Self

import numpy as np

from gbtrees.data.table import ALL, Table
from gbtrees.features.bucketizer import Bucketizer, is_sparse_enough
from gbtrees.features.feature_set import FeatureSet
from gbtrees.model.sparse_rows import SparseBucketizer
from gbtrees.model.terms.term import Term
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import Buckets
from gbtrees.ops.runtime.threads import chunks_of, parallel_map
from gbtrees.ops.trees.batch import list_batch, predict_batch
from gbtrees.ops.trees.ensemble import FEATURE, NARROW, SET, Trees, no_pruning, some_trees
from gbtrees.ops.trees.predict import Steps, compile_steps, find_leaves, predict_rows
from gbtrees.ops.trees.program import BATCH_ROWS, BatchProgram, compile_program
from gbtrees.ops.trees.walk import advance

_FEW_ROWS = 32  # up to here, walking each row is quicker than testing every split
_ROWS_OF_A_PROGRAM = 96  # walking so many takes about as long as compiling one
_SPARSE_CHUNK_ROWS = 1024
_MOST_STAGED_LEAVES = 1 << 24


class LogitPredictor:
    """An ensemble prepared for prediction. Only the features that it tests are computed."""

    def __init__(
        self, features: FeatureSet, trees: Trees, base: Array, terms: tuple[Term, ...] = ()
    ) -> None:
        self._features = features
        self._all_trees = trees
        self._base = base
        self._n_batch_rows = 0  # in all calls so far
        self._base_row = base.astype(np.float32)[None]
        self._terms = terms
        self._layout: BatchProgram | None = None  # a program of the same splits
        is_tested = np.zeros(len(features) + 1, bool)  # the last is for the leaves
        is_tested[trees.nodes[:, FEATURE]] = True
        is_tested[0] = True  # never none at all
        self._bucketizer = Bucketizer(features, np.flatnonzero(is_tested[:-1]))

    @cached_property
    def trees(self) -> Trees:
        """On the wanted features, counted in turn. A few rows do without this copy."""
        nodes = self._all_trees.nodes
        tested = nodes[:, FEATURE]
        nodes = nodes[:, : None if nodes[:, SET:].any() else NARROW].copy()
        nodes[tested >= 0, FEATURE] = np.searchsorted(self._bucketizer.wanted, tested[tested >= 0])
        return self._all_trees._replace(nodes=nodes)

    def logits(self, table: Table, n_threads: int) -> Array:
        """Return float32 ``[n_rows, logits_dimension]``."""
        logits = self.start(table)
        if table.n_rows > _FEW_ROWS and self._is_worth_a_program(table.n_rows):
            self._add_in_batches(table, n_threads, logits)
            return logits
        buckets = np.empty((len(self._bucketizer.wanted), table.n_rows), np.uint8)
        if table.is_sparse and self._is_sparse(table):
            self._sparse_bucketizer.fill(table.sparse_rows, slice(0, table.n_rows), buckets)
        else:
            self._bucketizer.fill(table.block(ALL), buckets, 0)
        predict_rows(self._all_trees, self._steps, buckets, logits)
        return logits

    def _is_worth_a_program(self, n_rows: int) -> bool:
        """Many models predict only once, on a few rows, as in a search or within a fit."""
        self._n_batch_rows += n_rows
        return self._n_batch_rows > _ROWS_OF_A_PROGRAM

    def _add_in_batches(self, table: Table, n_threads: int, logits: Array) -> None:
        by_logit = self._programs_by_logit
        program = None if by_logit else self._program

        def predict(rows: slice, buckets: Array) -> None:
            if by_logit:
                for k, logit_program in by_logit.items():
                    column = logits[rows, k : k + 1].copy()
                    predict_batch(logit_program, buckets, column)
                    logits[rows, k] = column[:, 0]
            elif program is None:
                walk_buckets(self.trees, buckets, logits[rows])
            else:
                predict_batch(program, buckets, logits[rows])

        self.map_chunks(predict, table, n_threads)

    def leaves(self, table: Table, n_threads: int) -> Array:
        """Return int32 ``[n_trees, n_rows]``: each row's leaves, counted from their roots."""
        program = self._program
        leaves = np.empty((len(self.trees.weights), table.n_rows), np.int32)

        def find(rows: slice, buckets: Array) -> None:
            part = np.ascontiguousarray(leaves[:, rows])
            if program is None:
                find_leaves(self.trees, self._steps, buckets, part)
            else:
                list_batch(program, buckets, part)
            if part.shape != leaves.shape:
                leaves[:, rows] = part

        self.map_chunks(find, table, n_threads)
        return leaves

    def updated(self, features: FeatureSet, values: Array, terms: tuple[Term, ...]) -> Self:
        """Return the predictor of the same splits, with other statistics, leaves or terms."""
        other = copy.copy(self)
        other._terms = terms
        if "trees" in vars(self):
            other.trees = self.trees._replace(values=values)
        other._all_trees = self._all_trees._replace(values=values)
        if values is not self._all_trees.values:
            vars(other).pop("_program", None)  # its `_layout` stays
            vars(other)["_programs_by_logit"] = {}
        if features is not self._features:
            vars(other).pop("_sparse_bucketizer", None)
            other._features = features
            other._bucketizer = Bucketizer(features, self._bucketizer.wanted)
        return other

    def staged_logits(self, table: Table, stages: Iterable[int], n_threads: int) -> Iterator[Array]:
        """Yield the logits after each number of trees in `stages`, always in the same array."""
        logits = self.start(table)
        additions = self._additions(table, n_threads)
        n_added = 0
        for n_trees in stages:
            for addition in islice(additions, n_trees - n_added):
                logits += addition
            n_added = n_trees
            yield logits

    def _additions(self, table: Table, n_threads: int) -> Iterator[Array]:
        """Yield what each tree adds to the logits. Leaves are found for many trees at a time."""
        n_trees = len(self._all_trees.weights)
        for group in chunks_of(n_trees, max(_MOST_STAGED_LEAVES // table.n_rows, 8)):
            trees = some_trees(self._all_trees, group.start, group.stop)
            is_whole = len(trees.weights) == n_trees
            predictor = self if is_whole else LogitPredictor(self._features, trees, self._base)
            weighted = trees.values * np.repeat(trees.weights, np.diff(trees.starts))[:, None]
            for root, leaves in zip(trees.starts, predictor.leaves(table, n_threads), strict=False):
                yield weighted[root:].take(leaves, axis=0)

    def map_chunks(
        self, function: Callable[[slice, Array], None], table: Table, n_threads: int
    ) -> None:
        """Call `function` with each chunk of rows and its buckets, padded to whole batches."""
        is_sparse = self._is_sparse(table)
        wanted = self._bucketizer.wanted
        most_rows = _SPARSE_CHUNK_ROWS if is_sparse else self._bucketizer.chunk_rows
        share = -(-table.n_rows // (n_threads * BATCH_ROWS)) * BATCH_ROWS
        chunks = chunks_of(table.n_rows, max(min(most_rows, share), 1))
        sparse = table.sparse_rows if is_sparse else None

        def call(rows: slice) -> None:
            width = -(-(rows.stop - rows.start) // BATCH_ROWS) * BATCH_ROWS
            buckets = np.empty((len(wanted), width), np.uint8)
            if sparse is None:
                buckets[:, rows.stop - rows.start :] = 1  # the padding has no blanks
                self._bucketizer.fill(table.block(rows), buckets, 0)
            else:
                self._sparse_bucketizer.fill(sparse, rows, buckets)
            function(rows, buckets)

        parallel_map(call, chunks, n_threads)

    def start(self, table: Table) -> Array:
        """Return each row's logits before the first tree: the base, and any terms."""
        if not self._terms:
            return self._base_row.repeat(table.n_rows, 0)
        logits = np.empty((table.n_rows, len(self._base)), np.float32)
        logits[:] = sum((term.logits(table) for term in self._terms), start=self._base)
        return logits

    def _is_sparse(self, table: Table) -> bool:
        if not table.is_sparse or len(self._features.imputation.columns):
            return False
        n_entries = len(table.sparse.data)
        is_sparse = is_sparse_enough(n_entries, table.n_rows, table.schema.n_columns)
        return is_sparse and self._features.are_the_columns

    @cached_property
    def _program(self) -> BatchProgram | None:
        if (layout := self._layout) is not None:  # in a stream, only the values change
            return layout.with_values(self.trees)
        self._layout = compile_program(self.trees, len(self._bucketizer.wanted))
        return self._layout

    @cached_property
    def _programs_by_logit(self) -> dict[int, BatchProgram]:
        """One for each logit, if no tree adds to two. Other libraries grow such trees."""
        starts, weights, nodes, values = self.trees
        if values.shape[1] == 1 or (values[: starts[1]].any(axis=0)).sum() > 1:
            return {}
        adds = np.logical_or.reduceat(values != 0, starts[:-1])
        if adds.sum(axis=1).max() != 1:
            return {}
        sizes = np.diff(starts)
        programs = {}
        for k in np.flatnonzero(adds.any(axis=0)).tolist():
            is_chosen = np.repeat(adds[:, k], sizes)
            trees = Trees(
                starts=np.append(0, np.cumsum(sizes[adds[:, k]])),
                weights=weights[adds[:, k]],
                nodes=nodes[is_chosen],
                values=values[is_chosen, k][:, None].copy(),
            )
            if (program := compile_program(trees, len(self._bucketizer.wanted))) is None:
                return {}
            programs[k] = program
        return programs

    @cached_property
    def _steps(self) -> Steps:
        steps = compile_steps(self._all_trees)
        places = self._bucketizer.wanted.searchsorted(np.arange(len(self._features)))
        steps.nodes["feature"] = places.astype(np.uint32)[steps.nodes["feature"]]
        return steps

    @cached_property
    def _sparse_bucketizer(self) -> SparseBucketizer:
        return SparseBucketizer(self._features, self._bucketizer.wanted)


def walk_buckets(trees: Trees, buckets: Buckets, logits: Array) -> Array:
    """Add every tree to `logits`, and return them."""
    return WalkedRows(buckets, logits).advance(trees)


class WalkedRows:
    """Rows that walk on from their cached nodes as an ensemble lengthens."""

    def __init__(self, buckets: Buckets, logits: Array) -> None:
        self._buckets = buckets
        self._logits = logits
        self._tree_ids = np.zeros(len(logits), np.int32)
        self._node_ids = np.full(len(logits), -1, np.int32)

    def advance(self, trees: Trees) -> Array:
        pruning = no_pruning(trees)
        advance(trees, pruning, self._buckets, 0, self._tree_ids, self._node_ids, self._logits)
        return self._logits
