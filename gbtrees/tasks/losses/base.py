"""What a loss is, and the base of those that compare each logit with a number of its own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from gbtrees.data.errors import Cell, DataError
from gbtrees.ops.arrays import Array, Array1
from gbtrees.tasks.outputs import Identity, Output

Floats = Array1[np.float32]
# (logits, gradients, hessians, losses): `Loss.derivatives` for one whole set of rows
BoundLoss = Callable[[Array, Array, Array, Array], None]

MAX_STATISTICS = 32  # that describe one level of a category


class Domain(NamedTuple):
    """The targets that a loss allows, and the words in which an error asks for them."""

    description: str
    low: float = -math.inf
    high: float = math.inf


NON_NEGATIVE = Domain("a target of at least 0", low=0.0)
ABOVE_ZERO = Domain("a target above 0", low=math.ulp(0.0))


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
    """All that a loss means: its name and settings, its domain, derivatives, output and metric.

    `y` is the user's target as numbers or class codes, and `offsets` is ``[n_rows, 1 or more]``.
    A pointwise loss defines `derivatives`. Any other defines `bind`, and sees all rows at once.
    """

    name: ClassVar[str]
    problem: ClassVar[Literal["regression", "classification", "ranking", "survival"]] = "regression"
    settings: Mapping[str, Any] = {}  # the parameters that shape it, which a model file stores
    domain: Domain | None = None  # None allows any target that the problem can read
    output: Output = Identity()
    other_outputs: ClassVar[tuple[Output, ...]] = ()  # that its settings or classes may call for
    metric_name: ClassVar[str]  # of what `report` returns, and the history records
    metric_is_root: ClassVar[bool] = False  # of the mean of `row_losses`
    max_step: ClassVar[float] = 1.0

    # What training may assume of it.
    is_pointwise: ClassVar[bool] = True
    is_groupwise: ClassVar[bool] = False  # whole groups suffice, as on a cluster's worker
    is_path_dependent: ClassVar[bool] = False  # its losses are right only if it sees every round
    is_of_errors: ClassVar[bool] = False  # it sees only prediction - y, so offsets come off `y`
    has_own_units: ClassVar[bool] = False  # it takes a numeric target unscaled
    has_constant_hessian: ClassVar[bool] = False
    has_target_as_residual: ClassVar[bool] = False  # from a constant prediction, up to a shift
    is_swayed_by_outliers: ClassVar[bool] = False  # so a default fit warns of an extreme target
    needs_order: ClassVar[bool] = False  # of its classes, which it takes as the setting "ranks"
    needs_balanced_totals: ClassVar[bool] = False  # its predictions should add up to the targets
    # How its raw prediction gives a survival curve. With one, `y` is a time and an event.
    time_model: ClassVar[Literal["proportional hazards", "log-normal"] | None] = None

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        """Return the loss for an estimator's parameters, or a model's `settings`. Check them."""
        return cls()

    @property
    def metric_key(self) -> str:
        """What the command calls its score. A key of `metrics.METRICS` stands for that metric."""
        return self.name

    @property
    def is_of_rows(self) -> bool:
        """Whether a row's derivatives depend on no other row. A user's function is such too."""
        return self.is_pointwise or self.is_path_dependent

    def for_classes(self, n_classes: int) -> "Loss":
        """Return a classifier's loss for so many classes."""
        if n_classes != 2:
            raise ValueError(f"loss={self.name!r} takes two classes, but y has {n_classes}.")
        return self

    def for_multilabel(self) -> "Loss":
        """Return a classifier's loss for several columns of 0 and 1."""
        raise ValueError(f"loss={self.name!r} takes one column of labels, but y has several.")

    def for_groups(self, mean_size: float) -> "Loss":
        """Return a groupwise loss for some of the groups, given the mean size of them all."""
        return self

    def n_logits(self, y: Array) -> int:
        return 1

    def check(self, y: Array, name: str) -> None:
        """Raise ValueError if `y`, which the error calls `name`, is outside the loss's domain."""
        if self.domain is not None:
            is_within = (self.domain.low <= y) & (y <= self.domain.high)
            self.require(is_within, y, name, self.domain.description)

    @abstractmethod
    def fit_link(self, y: Array, weights: Array | None, offsets: Array | None = None) -> Link:
        """Return the best constant prediction, and the units to train in."""

    def linked(self, link: Link) -> "Loss":
        """Return the loss to train with, once `link` is settled."""
        return self

    def check_offsets(self, offsets: Array) -> None:  # noqa: B027
        """Of a linked loss: raise ValueError if its logits cannot carry these."""

    def targets(self, y: Array, link: Link) -> Array:
        """Return `y` in the form that `derivatives` takes."""
        return y

    def derivatives(
        self, logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
    ) -> None:
        """Write each row's unweighted derivatives (float32, flat like `logits`) and its loss."""
        raise NotImplementedError

    def bind(
        self, targets: Array, weights: Array | None, groups: Array | None, n_threads: int
    ) -> BoundLoss:
        """Return `derivatives` for all of these rows."""
        return lambda logits, *results: self.derivatives(logits, targets, *results)

    @abstractmethod
    def level_targets(self, targets: Array) -> Array:
        """Float32 ``[n_statistics, n_rows]``: what is averaged for each level of a category."""

    def step_bound(self, targets: Array) -> float:
        """Return the furthest that an Adagrad leaf may move a logit."""
        return self.max_step

    def report(self, mean_loss: float, link: Link) -> float:
        """Return a mean of `derivatives`' losses as users know it."""
        return mean_loss

    def comparable(self, total: float, n_figures: int) -> float:
        """Return a sum of reported figures on a scale where a relative change means something."""
        return total

    def row_losses(self, y: Array, predictions: Array) -> Array:
        """Return each prediction's loss, in the user's units. All are ``[n_rows, n_outputs]``.

        A loss whose output estimates `y` defines this. Classes come as columns of 0 and 1.
        """
        raise NotImplementedError

    def require(self, is_sound: Array, y: Array, name: str, need: str) -> None:
        """Refuse the first value of `y` that is not sound. A gap always is."""
        if is_sound.all():
            return
        faults = np.argwhere(~is_sound & ~np.isnan(y))
        if len(faults):
            place = tuple(faults[0])
            raise DataError(
                f"loss={self.name!r} needs {need}, but {name} holds ",
                Cell(int(place[0]), f"{y[place]:g}"),
                ".",
                argument=name,
            )


class LogitLink(NamedTuple):
    """The part of a `Link` that belongs to one logit."""

    base: float = 0.0
    shift: float = 0.0
    scale: float = 1.0


def join_links(links: Sequence[LogitLink]) -> Link:
    bases, shifts, scales = np.array(links, np.float64).T.copy()
    if len(links) == 1:
        return Link(bases.astype(np.float32), float(shifts[0]), float(scales[0]))
    return Link(bases.astype(np.float32), shifts, scales)


class Elementwise(Loss):
    """A 2-D `y` gets a logit for each column, in that column's units. Their losses are averaged.

    It may have *gaps*: a target that is NaN has no loss, gradient or Hessian.
    """

    gap_filler: ClassVar[float] = 0.0  # what a gap counts as in the statistics of a level

    @abstractmethod
    def fit_column(self, y: Array, weights: Array | None, offsets: Array | None) -> LogitLink:
        """`fit_link` for one column of `y`, with no gaps."""

    @abstractmethod
    def compare(
        self, logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
    ) -> None:
        """`derivatives` on flat arrays, with a loss for each logit."""

    def n_logits(self, y: Array) -> int:
        return 1 if y.ndim == 1 else y.shape[1]

    def fit_link(self, y: Array, weights: Array | None, offsets: Array | None = None) -> Link:
        links = []
        for k, column in enumerate(y.reshape(len(y), -1).T):
            is_gap = np.isnan(column)
            if is_gap.all():
                raise ValueError(f"Column {k} of y has no value. Drop it.")
            rows = ~is_gap if is_gap.any() else slice(None)
            column_weights = None if weights is None else weights[rows]
            column_offsets = None if offsets is None else offsets[rows, k % offsets.shape[1]]
            links.append(self.fit_column(column[rows], column_weights, column_offsets))
        return join_links(links)

    def targets(self, y: Array, link: Link) -> Array:
        return ((y - link.shift) / link.scale).astype(np.float32)

    def compare_with_gaps(
        self, logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
    ) -> None:
        """As `compare`, with zeros for the targets that are NaN."""
        self.compare(logits, targets, gradients, hessians, losses)
        is_gap = np.isnan(targets[:: len(targets) // len(logits)])
        if is_gap.any():
            gradients[is_gap] = hessians[is_gap] = losses[is_gap] = 0

    def derivatives(
        self, logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
    ) -> None:
        if len(logits) == len(losses):
            self.compare(logits, targets.ravel(), gradients, hessians, losses)
            return
        n_logits = len(logits) // len(losses)
        logit_losses = np.empty(len(logits), np.float32)
        self.compare_with_gaps(logits, targets.ravel(), gradients, hessians, logit_losses)
        losses[:] = logit_losses[::n_logits]
        for k in range(1, n_logits):  # in a fixed order, whatever the number of rows
            losses += logit_losses[k::n_logits]
        losses /= n_logits

    def level_targets(self, targets: Array) -> Array:
        columns = np.ascontiguousarray(targets.reshape(len(targets), -1)[:, :MAX_STATISTICS].T)
        return columns if len(columns) == 1 else np.nan_to_num(columns, nan=self.gap_filler)
