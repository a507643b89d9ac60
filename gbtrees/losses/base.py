"""What the booster needs to know of a loss."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from gbtrees.ops.buckets import Array


class Link(NamedTuple):
    """How logits, which are float32 and near 1 in size, stand to the user's units."""

    base: Array  # float32 [logits_dimension]: every row's logits before the first tree
    shift: float = 0.0  # the raw prediction is shift + scale * logits
    scale: float = 1.0

    def raw(self, logits: Array) -> Array:
        raw = logits.astype(np.float64)
        if self.scale != 1 or self.shift != 0:
            raw *= self.scale
            raw += self.shift
        return raw


class Loss(ABC):
    """A pointwise loss. `y` is the user's target as numbers or class codes."""

    has_constant_hessian: ClassVar[bool] = False

    @abstractmethod
    def fit_link(self, y: Array, weights: Array | None) -> Link:
        """The best constant prediction, and the units to train in."""

    @abstractmethod
    def targets(self, y: Array, link: Link) -> Array:
        """`y` in the form that `derivatives` takes."""

    @abstractmethod
    def derivatives(
        self, logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
    ) -> None:
        """Write each row's unweighted derivatives (float32, flat like `logits`) and its loss."""

    @abstractmethod
    def level_targets(self, targets: Array) -> Array:
        """Float32 ``[n_statistics, n_rows]``: what is averaged for each level of a category."""

    @abstractmethod
    def step_bound(self, targets: Array) -> float:
        """The furthest that an Adagrad leaf may move a logit."""

    def report(self, mean_loss: float, link: Link) -> float:
        """A mean of `derivatives`' losses as users know it."""
        return mean_loss
