"""The record of a model's training: what a warm start, a checkpoint or an update goes on from."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gbtrees.features.constraints import Constraints
from gbtrees.model.parameters import BoostingOptions, Parameters
from gbtrees.ops.arrays import Array
from gbtrees.tasks.losses.base import Link

TRAIN, VALIDATION, SCORE = CURVES = ("train", "validation", "score")


class Progress(NamedTuple):
    """Where a member stands in early stopping."""

    n_fixed: int  # trees of an earlier fit, which are kept in any case
    best: int  # the trees so far that did best on the held-out rows
    least: float  # their loss there, or their score negated
    is_done: bool = False


class Pace(NamedTuple):
    """Fading sums over the latest rows of online updates, which set the size of the next step."""

    rows: float = 0.0
    squares: float = 0.0  # of their gradients
    hessians: float = 0.0

    @staticmethod
    def of(gradients: Array, hessians: Array) -> "Pace":
        """Return the sums over some rows, whose derivatives are ``[row, logit]``."""
        squares, width = np.square(gradients, dtype=np.float64).sum(), gradients.shape[1]
        return Pace(
            len(gradients), float(squares) / width, float(hessians.sum(dtype=float)) / width
        )


class Stream(NamedTuple):
    """What decides when a model tries to grow in a stream. The first three count rows."""

    n_seen: int  # in the fit and since
    n_tried: int  # that had been seen at the last attempt
    n_to_wait: int  # after that, before any reason but a doubling of the rows counts
    n_grown: int  # trees
    usual_square: float  # of a row's gradient; 0 if it is unknown


class ErrorLimits(NamedTuple):
    """For each target, in its own units. A survival time counts by its logarithm."""

    least: tuple[float, ...]
    present: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    parameters: Parameters  # resolved
    constraints: Constraints
    seed: int
    fingerprint: int  # of the rows that the features were learned from
    has_unseen_folds: bool  # each member holds out some of those rows, and never trained on them
    mean_weight: float  # the user's weight of a row that counts as 1 in the model's sums
    curves: dict[str, Array]  # each [member, round]; one that was not taken has no rounds
    # These two are in an unfinished model only. With `parameters`, they let any release resume it.
    progress: tuple[Progress | None, ...] = ()  # by member
    style: BoostingOptions | None = None
    recent: Pace = Pace()  # noqa: RUF009
    has_offset: bool = False  # the training rows had offsets, which other rows then need too
    error_limits: ErrorLimits | None = None
    stream: Stream | None = None
    groups_copies: bool = False  # copies of a row were kept together, as a warm start must too
    training_link: Link | None = None  # that a warm start goes on under, if totals were balanced
    stream_rows: Any = None  # the latest rows of a stream, which no file or pickle gets
