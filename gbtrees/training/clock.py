"""The time that a fit has left."""

import math
from time import monotonic


class OutOfTimeError(Exception):
    """Ends a stage that the fit can do without."""


class Clock:
    """It starts when it is made. With no `limit`, it never runs out."""

    def __init__(self, limit: float | None = None) -> None:
        self._start, self._limit = monotonic(), math.inf if limit is None else limit

    @property
    def is_limited(self) -> bool:
        return self._limit < math.inf

    @property
    def elapsed(self) -> float:
        return monotonic() - self._start

    @property
    def left(self) -> float:
        return self._limit - self.elapsed

    def part(self, share: float, reserve: float = 0.0) -> "Clock":
        """Return a clock for a share of the time that is left, apart from a `reserve`."""
        return Clock(max(self.left - reserve, 0) * share if self.is_limited else None)
