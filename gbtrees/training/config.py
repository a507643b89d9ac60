"""What the user asked of a fit, and where and how long it runs."""

import math
import secrets
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import monotonic
from typing import Any, Self

import numpy as np

from gbtrees.backends.protocol import Backend
from gbtrees.data.accepts import POSITIVE, Accepts, check, integer, one_of
from gbtrees.data.inputs.arguments import Reader
from gbtrees.data.schema import Schema
from gbtrees.model.cores import count_threads
from gbtrees.model.parameters import Parameters, read_parameters
from gbtrees.tasks.targets import Problem
from gbtrees.training.listeners import Listener
from gbtrees.training.tuning import Tuning

Generator = np.random.RandomState | np.random.Generator

_SEEDS = integer(0, 2**32 - 1) | one_of(None)
_SEEDS |= Accepts(lambda x: isinstance(x, Generator), "a NumPy RandomState or Generator")
_PATHS = Accepts(lambda x: isinstance(x, str) or hasattr(x, "__fspath__"), "a path") | one_of(None)

_tuning = Tuning()  # of every new fit


@dataclass(frozen=True)
class Config:
    """An estimator's parameters, checked once. Those that name columns are checked against rows."""

    problem: Problem  # regression, say: it reads `y`, and makes the loss
    reader: Reader
    arguments: Mapping[str, Any]  # all of them as given: a file stores them, and a loss reads some
    parameters: Parameters  # those that shape the trees
    tuning: Tuning
    categorical_features: Any
    text_features: Any
    time_column: Any
    monotonic_cst: Any
    interaction_cst: Any
    random_state: int | Generator | None
    time_limit: float | None
    checkpoint_dir: Path | None
    n_threads: int
    backend: str
    mixed_precision: bool
    cluster: Any
    stored_schema: Schema | None = None  # of a checkpoint whose release read columns otherwise

    @classmethod
    def of(cls, problem: Problem, reader: Reader, arguments: Mapping[str, Any]) -> Self:
        check("on_unseen", arguments["on_unseen"], one_of("ignore", "warn", "raise"))
        folder = check("checkpoint_dir", arguments["checkpoint_dir"], _PATHS)
        return cls(
            problem=problem,
            reader=reader,
            arguments=arguments,
            parameters=read_parameters(arguments),
            tuning=_tuning,
            categorical_features=arguments["categorical_features"],
            text_features=arguments["text_features"],
            time_column=arguments["time_column"],
            monotonic_cst=arguments["monotonic_cst"],
            interaction_cst=arguments["interaction_cst"],
            random_state=check("random_state", arguments["random_state"], _SEEDS),
            time_limit=check("time_limit", arguments["time_limit"], POSITIVE | one_of(None)),
            checkpoint_dir=None if folder is None else Path(folder),
            n_threads=count_threads(arguments["n_jobs"]),
            backend=arguments["backend"],
            mixed_precision=arguments["mixed_precision"],
            cluster=arguments["cluster"],
        )


def draw_seed(random_state: int | Generator | None) -> int:
    """NumPy's global generator is never touched."""
    if isinstance(random_state, Generator):
        return int.from_bytes(random_state.bytes(4), "little")
    return secrets.randbits(32) if random_state is None else random_state


@contextmanager
def tuned(**changes: Mapping[str, Any]) -> Iterator[None]:
    """Give new fits other tuned values, for a benchmark or a test.

    For example, ``with tuned(probes={"top_numbers": 4})``.
    """
    global _tuning
    before = _tuning
    parts = {name: replace(getattr(before, name), **fields) for name, fields in changes.items()}
    _tuning = replace(before, **parts)
    try:
        yield
    finally:
        _tuning = before


class OutOfTimeError(Exception):
    """Ends a stage that the fit can do without."""


class Clock:
    """The time that is left. It starts when it is made, and with no `limit` it never runs out."""

    def __init__(self, limit: float | None = None) -> None:
        self._start = monotonic()
        self._limit = math.inf if limit is None else limit

    @property
    def is_limited(self) -> bool:
        return self._limit < math.inf

    @property
    def elapsed(self) -> float:
        return monotonic() - self._start

    @property
    def left(self) -> float:
        return self._limit - self.elapsed if self.is_limited else math.inf

    def part(self, share: float, reserve: float = 0.0) -> "Clock":
        """Return a clock for a share of the time that is left, apart from a `reserve`."""
        return Clock(max(self.left - reserve, 0) * share if self.is_limited else None)

    def check(self) -> None:
        """Raise `OutOfTimeError` if no time is left."""
        if self.left < 0:
            raise OutOfTimeError


@dataclass(frozen=True)
class Context:
    """Where and how long a fit runs. It never changes the trees, except through a time limit."""

    backend: Backend
    n_threads: int
    clock: Clock = field(default_factory=Clock)
    listeners: Sequence[Listener] = ()
    is_on_cluster: bool = False

    def for_samples(self, clock: Clock | None = None) -> "Context":
        """Return the context of quick fits, on rows that are in this process."""
        return Context(self.backend.for_probes(), self.n_threads, clock or Clock())

    def off_cluster(self) -> "Context":
        """Return the context for rows that have all been brought to this process."""
        if not self.is_on_cluster:
            return self
        return replace(self, backend=self.backend.for_probes(), is_on_cluster=False)


def warn_user(message: str) -> None:
    """Give a warning that points at the user's own call, however deep in a fit it arises."""
    level = 1
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(
        ("gbtrees.", "sklearn.callback")
    ):
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)
