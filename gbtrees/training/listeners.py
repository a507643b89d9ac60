"""How listeners, such as a progress bar or a checkpoint, follow a fit."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from gbtrees.model.model import Model
from gbtrees.model.record import TRAIN, VALIDATION
from gbtrees.training.bag import Hook
from gbtrees.training.booster import Member, Stage
from gbtrees.training.clock import Clock


class Round(NamedTuple):
    """What a listener is told, on the thread that trains the member."""

    stage: Stage
    member: int
    n_members: int
    n_rounds: int  # done by this member so far
    max_rounds: int
    training_loss: float | None
    held_out_loss: float | None
    seconds_left: float  # infinite if the fit has no time limit
    snapshot: Callable[[], Model | None]  # the whole bag as it stood; None before the first tree


Listener = Callable[[Round], bool | None]  # its answer counts as a `Hook`'s


def hook_for(
    listeners: Sequence[Listener],
    members: Sequence[Member],
    max_rounds: int,
    join: Callable[[Sequence[Member]], Model],
    clock: Clock,
) -> Hook | None:
    """Return a hook that calls the listeners, never two at once."""
    lock, latest = threading.Lock(), [member.copy() for member in members]

    def snapshot(copies: list[Member]) -> Model | None:
        if not any(member.trees for member in copies):
            return None
        return join(copies).with_record(progress=tuple(member.progress for member in copies))

    def hook(number: int, stage: Stage) -> bool:
        with lock:
            if stage in ("round ends", "member ends"):
                latest[number] = members[number].copy()
            own = latest[number]
            train, held = (own.curves[name] for name in (TRAIN, VALIDATION))
            losses = train[-1] if train else None, held[-1] if held else None
            counts = number, len(members), len(own.trees), max_rounds
            event = Round(stage, *counts, *losses, clock.left, partial(snapshot, latest.copy()))
            answers = [listener(event) for listener in listeners]
        return any(answers)

    return hook if listeners else None


class Journal:
    """A fit's progress, kept in memory so that it can go on after a cluster loses a process.

    It is a listener that passes each event on once, though a resumed fit begins some things again.
    """

    def __init__(self) -> None:
        self.listeners: Sequence[Listener] | None = None  # until the rows have been read
        self.n_rounds = 0
        self._latest: Round | None = None
        self._begun: set[tuple[int, int | None]] = set()

    def __call__(self, event: Round) -> bool:
        self._latest = event
        self.n_rounds += event.stage == "round ends"
        if event.stage.endswith("begins"):
            task = event.member, event.n_rounds if event.stage == "round begins" else None
            if task in self._begun:
                return False
            self._begun.add(task)
        answers = [listener(event) for listener in self.listeners or ()]
        return any(answers)

    def snapshot(self) -> Model | None:
        return None if self._latest is None else self._latest.snapshot()
