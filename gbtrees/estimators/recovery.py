"""A fit's progress, kept in memory so that the fit can go on after a cluster loses a process."""

from collections.abc import Callable, Sequence

from gbtrees.estimators.state import Fitted
from gbtrees.training.record import Fit, Listener, Round


class Journal:
    """A listener that passes each event on once, though a resumed fit begins some things again."""

    def __init__(self) -> None:
        self.listeners: Sequence[Listener] = ()
        self.state_of: Callable[[Fit], Fitted] | None = None  # once the target has been read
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
        answers = [listener(event) for listener in self.listeners]
        return any(answers)

    def snapshot(self) -> Fit | None:
        return None if self._latest is None else self._latest.snapshot()
