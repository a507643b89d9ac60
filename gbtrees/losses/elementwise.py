"""The base of losses that compare each logit with a number of its own."""

from abc import abstractmethod

import numpy as np

from gbtrees.losses.base import MAX_STATISTICS, Link, Loss
from gbtrees.ops.buckets import Array


class Elementwise(Loss):
    """A 2-D `y` gets a logit for each column, in that column's units. Their losses are averaged."""

    @abstractmethod
    def fit_column(
        self, y: Array, weights: Array | None, offsets: Array | None
    ) -> tuple[float, float, float]:
        """The base, shift and scale of one logit."""

    @abstractmethod
    def compare(
        self, logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
    ) -> None:
        """`derivatives` on flat arrays, with a loss for each logit."""

    def n_logits(self, y: Array) -> int:
        return 1 if y.ndim == 1 else y.shape[1]

    def fit_link(self, y: Array, weights: Array | None, offsets: Array | None = None) -> Link:
        columns = [y] if y.ndim == 1 else [y[:, k] for k in range(y.shape[1])]
        return join_columns(
            [
                self.fit_column(
                    column, weights, None if offsets is None else offsets[:, k % offsets.shape[1]]
                )
                for k, column in enumerate(columns)
            ]
        )

    def derivatives(
        self, logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
    ) -> None:
        if len(logits) == len(losses):
            self.compare(logits, targets.ravel(), gradients, hessians, losses)
            return
        each, width = np.empty(len(logits), np.float32), len(logits) // len(losses)
        self.compare(logits, targets.ravel(), gradients, hessians, each)
        losses[:] = each[::width]
        for k in range(1, width):  # in a fixed order, whatever the number of rows
            losses += each[k::width]
        losses /= width

    def level_targets(self, targets: Array) -> Array:
        return np.ascontiguousarray(targets.reshape(len(targets), -1)[:, :MAX_STATISTICS].T)


def join_columns(columns: list[tuple[float, float, float]]) -> Link:
    bases, shifts, scales = np.array(columns, np.float64).T.copy()
    if len(columns) == 1:
        return Link(bases.astype(np.float32), float(shifts[0]), float(scales[0]))
    return Link(bases.astype(np.float32), shifts, scales)
