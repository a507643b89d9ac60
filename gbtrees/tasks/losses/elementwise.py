"""The base of losses that compare each logit with a number of its own."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np

from gbtrees.ops.arrays import Array
from gbtrees.tasks.losses.base import MAX_STATISTICS, Link, Loss


class Elementwise(Loss):
    """A 2-D `y` gets a logit for each column, in that column's units. Their losses are averaged.

    It may have *gaps*: a target that is NaN has no loss, gradient or Hessian.
    """

    gap_filler: ClassVar[float] = 0.0  # what a gap counts as in the statistics of a level

    @abstractmethod
    def fit_column(
        self, y: Array, weights: Array | None, offsets: Array | None
    ) -> tuple[float, float, float]:
        """Return the base, shift and scale of one logit."""

    @abstractmethod
    def compare(
        self, logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
    ) -> None:
        """`derivatives` on flat arrays, with a loss for each logit."""

    def n_logits(self, y: Array) -> int:
        return 1 if y.ndim == 1 else y.shape[1]

    def fit_link(self, y: Array, weights: Array | None, offsets: Array | None = None) -> Link:
        columns = []
        for k, column in enumerate(y.reshape(len(y), -1).T):
            is_gap = np.isnan(column)
            if is_gap.all():
                raise ValueError(f"Column {k} of y has no value. Drop it.")
            rows = ~is_gap if is_gap.any() else slice(None)
            own = None if offsets is None else offsets[rows, k % offsets.shape[1]]
            columns.append(
                self.fit_column(column[rows], None if weights is None else weights[rows], own)
            )
        return join_columns(columns)

    def compare_with_gaps(
        self, logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
    ) -> None:
        """As `compare`, with zeros for the targets that are NaN."""
        self.compare(logits, targets, gradients, hessians, losses)
        if (is_gap := np.isnan(targets[:: len(targets) // len(logits)])).any():
            gradients[is_gap] = hessians[is_gap] = losses[is_gap] = 0

    def derivatives(
        self, logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
    ) -> None:
        if len(logits) == len(losses):
            self.compare(logits, targets.ravel(), gradients, hessians, losses)
            return
        each, width = np.empty(len(logits), np.float32), len(logits) // len(losses)
        self.compare_with_gaps(logits, targets.ravel(), gradients, hessians, each)
        losses[:] = each[::width]
        for k in range(1, width):  # in a fixed order, whatever the number of rows
            losses += each[k::width]
        losses /= width

    def level_targets(self, targets: Array) -> Array:
        own = np.ascontiguousarray(targets.reshape(len(targets), -1)[:, :MAX_STATISTICS].T)
        return own if len(own) == 1 else np.nan_to_num(own, nan=self.gap_filler)


def join_columns(columns: list[tuple[float, float, float]]) -> Link:
    bases, shifts, scales = np.array(columns, np.float64).T.copy()
    if len(columns) == 1:
        return Link(bases.astype(np.float32), float(shifts[0]), float(scales[0]))
    return Link(bases.astype(np.float32), shifts, scales)
