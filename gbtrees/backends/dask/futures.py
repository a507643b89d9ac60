"""Dask's own tasks, by which the user's collections are computed and moved."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from gbtrees.backends.dask.backend import Session
from gbtrees.backends.dask.errors import ClusterError
from gbtrees.backends.dask.wire import wait_for

_LONGEST_PAUSE = 120  # seconds


class Tasks:
    """`close` releases them. A traceback that is kept, as in a notebook, would keep them going."""

    def __init__(self, session: Session) -> None:
        self._session, self._client = session, session.client
        self._futures: list[Any] = []
        self._last_running = time.monotonic()

    def compute(self, delayeds: list[Any]) -> list[Any]:
        preferred = {"workers": self._session.workers.addresses, "allow_other_workers": True}
        return self._own(self._client.compute(delayeds, **preferred))

    def map(self, function: Callable[..., Any], futures: list[Any], **options: Any) -> list[Any]:
        return self._own(self._client.map(function, futures, pure=False, **options))

    def submit(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return self._own([self._client.submit(function, *args, pure=False, **options)])[0]

    def results(self, futures: list[Any]) -> list[Any]:
        """An error in the user's own tasks is raised as it is, even if it is an OSError."""

        async def outcome() -> Any:
            try:
                return await self._client.gather(futures)
            except (Exception, asyncio.CancelledError) as error:
                return error

        self._last_running = time.monotonic()
        results = wait_for(self._client, outcome(), self._check)
        if not isinstance(results, BaseException):
            return results
        self._session.check()
        if isinstance(results, CancelledError | asyncio.CancelledError):
            raise ClusterError(
                "Part of the data is gone, and Dask cannot compute it again. It was scattered to a "
                "worker that has since been lost, or it is held by another cluster."
            ) from results
        raise results

    def keep_only(self, futures: list[Any]) -> None:
        """Release all the others. Dask still holds those that unfinished tasks need."""
        kept = set(map(id, futures))
        for future in self._futures:
            if id(future) not in kept:
                future.release()
        self._futures = list(futures)

    def close(self) -> None:
        self.keep_only([])

    def _own(self, futures: list[Any]) -> list[Any]:
        self._futures += futures
        return futures

    def _check(self) -> None:
        """A worker that Dask has paused runs no tasks, and may never find the memory to go on."""
        self._session.check()
        workers = self._session.workers
        paused = workers.only(workers.collect(lambda host: host.status.name == "paused"))
        if not len(paused):
            self._last_running = time.monotonic()
        elif time.monotonic() - self._last_running > _LONGEST_PAUSE:
            raise ClusterError(
                f"Dask has paused the worker at {paused.addresses[0]} for lack of memory. Use more "
                "workers, or larger ones."
            )
