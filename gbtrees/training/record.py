"""The record of a fit, finished or under way, and how listeners follow one."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gbtrees.data.profile import Profile
from gbtrees.losses.base import Link
from gbtrees.model.model import Model
from gbtrees.ops.buckets import Array
from gbtrees.training.booster import TRAIN, VALIDATION, Member, Progress, Stage
from gbtrees.training.constraints import Constraints
from gbtrees.training.parameters import Parameters
from gbtrees.training.trainer import Hook
from gbtrees.training.wild_targets import ErrorLimits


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


@dataclass(frozen=True, eq=False)
class Fit:
    model: Model
    parameters: Parameters  # resolved
    constraints: Constraints
    seed: int
    fingerprint: int  # of the rows that the features were learned from
    has_unseen_folds: bool  # each member holds out some of those rows, and never trained on them
    mean_weight: float  # the user's weight of a row that counts as 1 in the model's sums
    curves: dict[str, Array]  # each [member, round]; one that was not taken has no rounds
    progress: tuple[Progress | None, ...] = ()  # by member, in a snapshot
    recent: Pace = Pace()  # noqa: RUF009
    has_offset: bool = False  # the training rows had offsets, which other rows then need too
    error_limits: ErrorLimits | None = None
    stream: Stream | None = None
    groups_copies: bool = False  # copies of a row were kept together, as a warm start must too
    training_link: Link | None = None  # that a warm start goes on under, if totals were balanced
    profile: Profile | None = None  # of the training rows


class Round(NamedTuple):
    """What a listener is told, on the thread that trains the member."""

    stage: Stage
    member: int
    n_members: int
    n_rounds: int  # done by this member so far
    max_rounds: int
    training_loss: float | None
    held_out_loss: float | None
    snapshot: Callable[[], Fit | None]  # the whole bag as it stood; None before the first tree


Listener = Callable[[Round], bool | None]  # its answer counts as a `Hook`'s


def hook_for(
    listeners: Sequence[Listener],
    members: Sequence[Member],
    max_rounds: int,
    join: Callable[[Sequence[Member]], Fit],
) -> Hook | None:
    """A hook that calls the listeners, never two at once."""
    lock, latest = threading.Lock(), [member.copy() for member in members]

    def snapshot(copies: list[Member]) -> Fit | None:
        if not any(member.trees for member in copies):
            return None
        return replace(join(copies), progress=tuple(member.progress for member in copies))

    def hook(number: int, stage: Stage) -> bool:
        with lock:
            if stage in ("round ends", "member ends"):
                latest[number] = members[number].copy()
            own = latest[number]
            train, held = (own.curves[name] for name in (TRAIN, VALIDATION))
            losses = train[-1] if train else None, held[-1] if held else None
            counts = number, len(members), len(own.trees), max_rounds
            event = Round(stage, *counts, *losses, partial(snapshot, latest.copy()))
            answers = [listener(event) for listener in listeners]
        return any(answers)

    return hook if listeners else None
