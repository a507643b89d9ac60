"""What the booster needs to know of a loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from gbtrees.data.errors import Cell, DataError
from gbtrees.ops.arrays import Array

# What turns raw predictions into predictions: see `gbtrees.tasks.losses.outputs`.
Output = Literal["identity", "exp", "sorted", "sigmoid", "softmax", "share", "expm1"]

# (logits, gradients, hessians, losses): `Loss.derivatives` for one whole set of rows
BoundLoss = Callable[[Array, Array, Array, Array], None]

MAX_STATISTICS = 32  # that describe one level of a category


class Link(NamedTuple):
    """How logits, which are float32 and near 1 in size, stand to the user's units."""

    base: Array  # float32 [logits_dimension]: every row's logits before the first tree
    shift: float | Array = 0.0  # the raw prediction is shift + scale * logits
    scale: float | Array = 1.0  # each is one number, or float64 [logits_dimension]
    # For a user's loss: what its derivatives are divided by, and whether its Hessians are replaced.
    curvature: float | Array = 1.0
    replaces_hessians: bool = False

    @property
    def unit(self) -> float:
        """One scale for all the logits."""
        return float(self.scale.mean() if isinstance(self.scale, np.ndarray) else self.scale)

    @property
    def square_unit(self) -> float:
        """Kept within a float's range, since early stopping compares the figures that it gives."""
        return min(max(self.unit, 1e-140), 1e140) ** 2

    def start(self, n_rows: int, offsets: Array | None = None) -> Array:
        """Return the logits of some rows before the first tree. `offsets` is 2-D, in raw units."""
        logits = np.empty((n_rows, len(self.base)), np.float32)
        logits[:] = self.base if offsets is None else self.base + offsets / self.scale
        return logits

    def raw(self, logits: Array, offsets: Array | None = None) -> Array:
        raw = logits.astype(np.float64)
        if isinstance(self.scale, np.ndarray) or self.scale != 1 or self.shift != 0:
            raw *= self.scale
            raw += self.shift
        if offsets is not None:
            raw += offsets
        return raw


class Loss(ABC):
    """`y` is the user's target as numbers or class codes, and `offsets` is ``[n_rows, 1 or more]``.

    A pointwise loss defines `derivatives`. Any other defines `bind`, and sees all rows at once.
    """

    name: str
    output: Output = "identity"
    has_constant_hessian: ClassVar[bool] = False
    is_pointwise: ClassVar[bool] = True
    is_groupwise: ClassVar[bool] = False  # whole groups suffice, as on a cluster's worker
    is_path_dependent: ClassVar[bool] = False  # its losses are right only if it sees every round
    is_of_errors: ClassVar[bool] = False  # it sees only prediction - y, so offsets come off `y`

    @property
    def is_of_rows(self) -> bool:
        """Whether a row's derivatives depend on no other row. A user's function is such too."""
        return self.is_pointwise or self.is_path_dependent

    def n_logits(self, y: Array) -> int:
        return 1

    def check(self, y: Array, name: str) -> None:  # noqa: B027
        """Raise ValueError if `y`, which the error calls `name`, is outside the loss's domain."""

    @abstractmethod
    def fit_link(self, y: Array, weights: Array | None, offsets: Array | None = None) -> Link:
        """Return the best constant prediction, and the units to train in."""

    def linked(self, link: Link) -> "Loss":
        """Return the loss to train with, once `link` is settled."""
        return self

    def check_offsets(self, offsets: Array) -> None:  # noqa: B027
        """Of a linked loss: raise ValueError if its logits cannot carry these."""

    def for_groups(self, mean_size: float) -> "Loss":
        """Return a groupwise loss for some of the groups, given the mean size of them all."""
        return self

    @abstractmethod
    def targets(self, y: Array, link: Link) -> Array:
        """Return `y` in the form that `derivatives` takes."""

    def derivatives(
        self, logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
    ) -> None:
        """Write each row's unweighted derivatives (float32, flat like `logits`) and its loss."""
        raise NotImplementedError

    def bind(
        self, targets: Array, weights: Array | None, groups: Array | None, n_threads: int
    ) -> BoundLoss:
        raise NotImplementedError

    @abstractmethod
    def level_targets(self, targets: Array) -> Array:
        """Float32 ``[n_statistics, n_rows]``: what is averaged for each level of a category."""

    @abstractmethod
    def step_bound(self, targets: Array) -> float:
        """Return the furthest that an Adagrad leaf may move a logit."""

    @property
    def has_own_units(self) -> bool:
        """Whether this is a user's regression loss, which takes its targets unscaled."""
        return self.is_path_dependent and self.output == "identity"

    def report(self, mean_loss: float, link: Link) -> float:
        """Return a mean of `derivatives`' losses as users know it."""
        return mean_loss

    def require(self, is_sound: Array, y: Array, name: str, need: str) -> None:
        """Refuse the first value of `y` that is not sound. A gap always is."""
        if not is_sound.all() and not (is_sound := is_sound | np.isnan(y)).all():
            place = np.unravel_index(is_sound.argmin(), is_sound.shape)
            raise DataError(
                f"loss={self.name!r} needs {need}, but {name} holds ",
                Cell(int(place[0]), f"{y[place]:g}"),
                ".",
                argument=name,
            )
