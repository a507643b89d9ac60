"""Early stopping for each output of a model that has several.

With one stop for all, the targets or labels that are noise would end the training of those that
are not. Common classes would likewise end that of a rare one, which has further to go.
"""

import numpy as np
from scipy import special

from gbtrees.model.predictor import WalkedRows
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import Buckets
from gbtrees.ops.trees.ensemble import Trees, some_trees
from gbtrees.tasks.losses.base import Elementwise, Link, Loss
from gbtrees.training.dataset import Dataset

MOST_VALUES = 200_000  # held-out rows times outputs
_RARE = 0.2  # of an even share of the rows
_FEWEST_RARE_ROWS = 4.5
_LEAST_GAIN = 0.03  # of a rare class's summed loss, which may go on falling toward 0 for ever


def stops_apart(loss: Loss, link: Link, n_rows: int) -> bool:
    """Return whether the outputs need stops of their own. Quantiles belong together."""
    if loss.output.picks_one_class:
        has_rows = special.softmax(link.base) * n_rows > _FEWEST_RARE_ROWS
        return loss.is_pointwise and bool((_are_rare(link) & has_rows).any())
    return isinstance(loss, Elementwise) and loss.output.n_targets(len(link.base)) > 1


def _are_rare(link: Link) -> Array:
    return special.softmax(link.base) < _RARE / len(link.base)


class OutputStopping:
    """Follows each output's loss on some held-out rows, whose `y` is as the loss takes it.

    Every class trains while the whole loss falls. A rare one goes on while its own loss does.
    """

    def __init__(
        self, rows: Dataset, buckets: Buckets, link: Link, loss: Loss, patience: int
    ) -> None:
        self._rows, self._loss, self._patience = rows, loss, patience
        self._walked = WalkedRows(buckets, link.start(len(rows), rows.offsets))
        self._weights = np.ones(len(rows)) if rows.weights is None else rows.weights
        # ``[figure, output]``: whether an output trains on while that figure improves.
        self._follows = np.eye(len(link.base), dtype=bool)
        if loss.output.picks_one_class:
            self._rare = np.intersect1d(np.flatnonzero(_are_rare(link)), rows.y)
            self._follows = np.vstack([self._follows[self._rare], self._follows.any(axis=0)])
        self._least_gains = np.zeros(len(self._follows))
        self._least_gains[:-1] = _LEAST_GAIN * loss.output.picks_one_class
        self._least = np.full(len(self._follows), np.inf)
        self._best = np.zeros(len(self._follows), np.int64)
        self._is_open = np.ones(len(self._follows), bool)

    @property
    def best(self) -> Array:
        """The number of trees with which each output did best."""
        return (self._best[:, None] * self._follows).max(axis=0)

    @property
    def is_active(self) -> Array:
        return self._is_open @ self._follows

    def catch_up(self, trees: Trees, n_fixed: int) -> None:
        """Take in the trees so far. The first `n_fixed` are from an earlier fit, and all stay."""
        for n_trees in range(n_fixed, len(trees.weights) + 1):
            self.observe(some_trees(trees, 0, n_trees))

    def observe(self, trees: Trees) -> None:
        """Take in one more tree. A figure that has not improved for long is closed for good."""
        losses = (self._losses(self._walked.advance(trees)) * self._weights[:, None]).sum(axis=0)
        is_better = self._is_open & (losses < self._least - self._least_gains)
        n_trees = len(trees.weights)
        self._least[is_better], self._best[is_better] = losses[is_better], n_trees
        self._is_open &= n_trees - self._best < self._patience

    def _losses(self, logits: Array) -> Array:
        """Return ``[row, figure]``."""
        y, (gradients, hessians, losses) = self._rows.y, np.empty((3, logits.size), np.float32)
        if isinstance(self._loss, Elementwise):
            self._loss.compare_with_gaps(logits.ravel(), y.ravel(), gradients, hessians, losses)
            return losses.reshape(logits.shape).astype(np.float64)
        self._loss.derivatives(logits.ravel(), y, gradients, hessians, losses[: len(y)])
        # A gradient's size is how far the class's probability is from the truth.
        misses = abs(gradients.reshape(logits.shape)[:, self._rare]).astype(np.float64)
        return np.column_stack([-np.log1p(-misses.clip(max=1 - 1e-7)), losses[: len(y)]])
