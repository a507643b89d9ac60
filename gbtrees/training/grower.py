"""Growing trees: one from the rows' derivatives, or several ahead where the rows are."""

import time
from collections import deque

import numpy as np

from gbtrees.backends.protocol import (
    FinishedRound,
    LossSummary,
    RoundRows,
    Rows,
    TreeRows,
    TreeSettings,
    draw_round,
)
from gbtrees.model.ensemble import Tree
from gbtrees.ops.grow.leaf_values import finish_tree
from gbtrees.ops.randomness import derive_key
from gbtrees.ops.trees.ensemble import TreeEnsemble

_RUN_SECONDS = 0.1  # a time limit, a callback or Ctrl-C waits for the end of a run


def grow_tree(
    rows: TreeRows, settings: TreeSettings, summary: LossSummary, key: int, round_: int
) -> Tree:
    """Grow the tree that follows the derivatives behind `summary`, and give it leaf values."""
    draws = draw_round(settings, summary, key, round_)
    grown = rows.grow(settings, draws)
    n_nodes = len(grown.nodes)
    values = np.empty((n_nodes, settings.n_logits), np.float32)
    accumulators = np.empty((n_nodes, settings.n_logits), np.float32)
    gains = np.empty(n_nodes, np.float32)
    finish_tree(  # a kernel, which takes no keywords
        grown.nodes,
        grown.node_statistics,
        grown.sums,
        draws.quantization.gradient_scale,
        draws.quantization.hessian_scale,
        settings.l1,
        settings.l2,
        settings.step_bound,
        settings.hessians_fade,
        grown.gain_unit,
        grown.value_unit,
        values,
        accumulators,
        gains,
    )
    if settings.active_logits is not None:
        values[:, np.setdiff1d(np.arange(settings.n_logits), settings.active_logits)] = 0
    return Tree(grown.nodes, values, accumulators, grown.node_statistics["count"].copy(), gains)


class LookAhead:
    """Hands out one at a time the rounds that `RoundRows` make in *runs*.

    A run assumes that the settings stay as they are, and is dropped if they change. So its length
    never shows in the model. It doubles for as long as runs are quick, and are used to their end.
    """

    def __init__(self, rows: RoundRows, held_out: Rows | None, key: int, rate: float) -> None:
        self._rows = rows
        self._held_out = held_out
        self._key = key
        self._rate = rate
        self._ahead: deque[FinishedRound] = deque()
        self._assumed: object = None
        self._length = 1

    def next_round(
        self, ensemble: TreeEnsemble, settings: TreeSettings, most_ahead: int
    ) -> FinishedRound:
        """Return the round that follows `ensemble`. A new run has at most `most_ahead` rounds."""
        if (assumed := _changeable_part(settings)) != self._assumed:
            self._ahead.clear()
            self._assumed = assumed
            self._length = 1
        if not self._ahead:
            rounds = range(len(ensemble), len(ensemble) + min(self._length, most_ahead))
            keys = [derive_key(self._key, round_) for round_ in rounds]
            started_at = time.perf_counter()
            self._ahead += self._rows.boost(ensemble, settings, keys, self._rate, self._held_out)
            is_quick = time.perf_counter() - started_at < _RUN_SECONDS / 2
            self._length = len(self._ahead) * (2 if is_quick else 1)
        return self._ahead.popleft()


def _changeable_part(settings: TreeSettings) -> tuple[float, list[int] | None]:
    active = settings.active_logits
    return settings.subsample, None if active is None else active.tolist()
