"""Rows held on JAX's devices, which run whole rounds. Only finished trees and losses come back.

The exception is a loss with no JAX formula. For that, each round brings the logits to the host,
and takes their derivatives back.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from gbtrees.backends.jax.gradients import Summary
from gbtrees.backends.jax.leaf_embedding import load_model
from gbtrees.backends.jax.leaf_values import DeviceTree
from gbtrees.backends.jax.losses import to_device_loss
from gbtrees.backends.jax.rounds import PlacedRows, blank_trees, boost, follow
from gbtrees.backends.jax.settings import draw_run, to_device_settings
from gbtrees.backends.jax.shapes import RowLayout, node_class
from gbtrees.backends.jax.state import DeviceArray, DeviceState
from gbtrees.backends.jax.walk import new_cache, replica_of, training_predict
from gbtrees.backends.jax.wide import join_total
from gbtrees.backends.protocol import (
    FinishedRound,
    LossSummary,
    RoundRows,
    RowData,
    Rows,
    TreeSettings,
)
from gbtrees.model.ensemble import Tree
from gbtrees.ops.arrays import Array
from gbtrees.ops.grow.gradients import LOSS_UNIT, weigh
from gbtrees.ops.sums import mean
from gbtrees.ops.trees.ensemble import NARROW, TreeEnsemble, trees_of
from gbtrees.tasks.losses.base import Loss

_MOST_ROUNDS = 16  # in one program
_RUN_BYTES = 96_000  # all of a program's room for trees is fetched, however few it has grown


class DeviceRows(RoundRows):
    """The Rows protocol on devices."""

    def __init__(
        self,
        state: DeviceState,
        data: RowData,
        loss: Loss,
        n_threads: int,
        settings: TreeSettings | None,
    ) -> None:
        n_rows, n_logits = data.logits.shape
        self.total_weight = n_rows * (1.0 if data.weights is None else mean(data.weights))
        self._state = state
        self._loss = to_device_loss(loss)
        self._layout = layout = RowLayout(state, n_rows)
        self._weights = np.ones(n_rows, np.float32) if data.weights is None else data.weights
        self._host_loss = None
        if self._loss.is_on_host:
            self._host_loss = loss.bind(data.targets, data.weights, data.groups, n_threads)
            targets = np.zeros((2 * n_logits + 1, n_rows), np.float32)
        else:
            targets = data.targets.reshape(n_rows, -1).T.astype(np.float32)
        self._rows = PlacedRows(
            buckets=layout.place_buckets(data.buckets),
            targets=layout.place(targets),
            weights=layout.place(self._weights),
            logits=layout.place(data.logits.T),
        )
        self._n_trees = 0  # that the logits hold
        self._run_start = (0, self._rows.logits)  # the same, before the last run
        self._has_derivatives = False  # whether the targets are the host's, for these logits
        if settings is not None:
            on_host = to_device_settings(
                settings, data.buckets, layout, self.total_weight, state.mixed_precision
            )
            self._settings = state.share(on_host)
            tree_bytes = sum(array.nbytes for array in blank_trees(on_host.limits, n_logits, 1))
            self._most_rounds = min(max(_RUN_BYTES // tree_bytes, 1), _MOST_ROUNDS)
            if self._loss.is_on_host:
                self._most_rounds = 1

    def restore(self, ensemble: TreeEnsemble, accumulators: Array) -> None:
        if len(ensemble) > self._n_trees:
            self._walk(load_model(self._state, trees_of(ensemble), accumulators), len(ensemble))

    def advance(self, ensemble: TreeEnsemble) -> LossSummary:
        self._move_to(ensemble)
        if self._host_loss is not None:
            return self._differentiate_on_host()
        n_nodes = node_class(1)
        leaf = np.full((1, NARROW, n_nodes), -1, np.int32)
        zeros = np.zeros((1, len(self._rows.logits), n_nodes), np.float32)
        _, summaries = follow(
            self._state, self._rows, leaf, zeros, np.int32(1), np.float32(0), loss=self._loss
        )
        return _to_loss_summaries(summaries, n_rounds=1)[0]

    def boost(
        self,
        ensemble: TreeEnsemble,
        settings: TreeSettings,
        keys: Sequence[int],
        rate: float,
        held_out: Rows | None,
    ) -> list[FinishedRound]:
        self._move_to(ensemble)
        if self._host_loss is not None and not self._has_derivatives:
            self._differentiate_on_host()
        keys = keys[: self._most_rounds]
        draws = draw_run(settings, keys, first_round=len(ensemble), room=self._most_rounds)
        n_rounds = np.int32(len(keys))
        weight = np.float32(rate)
        logits, trees, summaries = boost(
            self._state, self._rows, self._settings, draws, n_rounds, weight, loss=self._loss
        )
        on_held_out: Sequence[LossSummary | None] = [None] * len(keys)
        if held_out is not None:
            assert isinstance(held_out, DeviceRows)
            on_held_out = held_out._follow(ensemble, trees, n_rounds, weight)
        on_training = self._end_run(logits, summaries, len(keys))
        trees = jax.device_get(trees)
        return [
            FinishedRound(_to_tree(trees, i), on_training[i], on_held_out[i])
            for i in range(len(keys))
        ]

    def logits(self) -> Array:
        return self._layout.collect(self._rows.logits).T.copy()

    def _follow(
        self, ensemble: TreeEnsemble, trees: DeviceTree, n_trees: np.int32, weight: np.float32
    ) -> list[LossSummary]:
        """Add trees that other rows have just grown, and that are still on the devices."""
        self._move_to(ensemble)
        logits, summaries = follow(
            self._state, self._rows, trees.nodes, trees.values, n_trees, weight, loss=self._loss
        )
        return self._end_run(logits, summaries, int(n_trees))

    def _end_run(self, logits: DeviceArray, summaries: Summary, n_rounds: int) -> list[LossSummary]:
        self._run_start = (self._n_trees, self._rows.logits)
        self._set_logits(self._n_trees + n_rounds, logits)
        if self._host_loss is not None:
            return [self._differentiate_on_host()]
        return _to_loss_summaries(summaries, n_rounds)

    def _move_to(self, ensemble: TreeEnsemble) -> None:
        """Make the logits those of `ensemble`, which may lack the last run's later trees."""
        if len(ensemble) < self._n_trees:
            self._set_logits(*self._run_start)
        if len(ensemble) > self._n_trees:
            model = replica_of(trees_of(ensemble), self._n_trees)
            self._walk(replace(self._state, model=model), len(ensemble))

    def _walk(self, state: DeviceState, n_trees: int) -> None:
        cache = new_cache(self._layout, self._rows.logits, n_trees=self._n_trees)
        self._set_logits(n_trees, training_predict(state, self._rows.buckets, cache).logits)

    def _set_logits(self, n_trees: int, logits: DeviceArray) -> None:
        self._n_trees = n_trees
        self._rows = self._rows._replace(logits=logits)
        self._has_derivatives = False

    def _differentiate_on_host(self) -> LossSummary:
        """Give the devices the derivatives at the present logits, in the place of targets."""
        assert self._host_loss is not None
        logits = self.logits()
        gradients, hessians = np.empty((2, *logits.shape), np.float32)
        losses = np.empty(len(logits), np.float32)
        self._host_loss(logits.ravel(), gradients.ravel(), hessians.ravel(), losses)
        targets = self._layout.place(np.vstack([gradients.T, hessians.T, losses]))
        self._rows = self._rows._replace(targets=targets)
        self._has_derivatives = True
        *largest, whole, rest = weigh(self._weights, gradients.ravel(), hessians.ravel(), losses)
        return LossSummary(whole * int(1 / LOSS_UNIT) + rest, *largest)


def _to_loss_summaries(summaries: Summary, n_rounds: int) -> list[LossSummary]:
    losses, largest = jax.device_get(summaries)
    totals = map(join_total, losses[:n_rounds])
    return [
        LossSummary(whole * int(1 / LOSS_UNIT) + rest, *largest[i].tolist())
        for i, (whole, rest) in enumerate(totals)
    ]


def _to_tree(trees: DeviceTree, i: int) -> Tree:
    nodes = slice(trees.n_nodes[i])
    return Tree(
        nodes=trees.nodes[i, :, nodes].T.copy(),
        values=trees.values[i, :, nodes].T.copy(),
        accumulators=trees.accumulators[i, :, nodes].T.copy(),
        covers=trees.covers[i, nodes].astype(np.int64),
        gains=trees.gains[i, nodes].copy(),
    )
