"""How listeners, such as a progress bar or a checkpoint, follow a fit."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from gbtrees.model.model import Model

Stage = Literal["member begins", "round begins", "round ends", "member ends"]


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
    snapshot: Callable[[], Model | None]  # all members as they stood; None before the first tree


Listener = Callable[[Round], bool | None]  # True stops a member: see `gbtrees.training.bag.Hook`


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
        if event.stage == "round ends":
            self.n_rounds += 1
        if event.stage.endswith("begins"):
            task = (event.member, event.n_rounds if event.stage == "round begins" else None)
            if task in self._begun:
                return False
            self._begun.add(task)
        answers = [listener(event) for listener in self.listeners or ()]
        return any(answers)

    def snapshot(self) -> Model | None:
        return None if self._latest is None else self._latest.snapshot()
