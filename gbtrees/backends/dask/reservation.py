"""Showing the scheduler that a fit is under way.

A scheduler counts only tasks as work, and a fit's calls are not tasks. Left at that, an adaptive
cluster would take its workers away, and an idle time-out would close it.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from distributed import get_worker, secede

from gbtrees.backends.dask.wire import SESSIONS

_NO_WORKER_HAS = {"gbtrees-fit-in-progress": 1}
_SECONDS_BETWEEN_LOOKS = 0.1


@contextmanager
def keeping_busy(client: Any) -> Iterator[None]:
    """Keep a task waiting that can never run. It also makes an adaptive cluster start a worker."""
    future = client.submit(_gbtrees_fit, resources=_NO_WORKER_HAS, pure=False)
    try:
        yield
    finally:
        future.release()


def reserve(client: Any, addresses: Sequence[str], session: str) -> list[Any]:
    """Return the futures of tasks that keep these workers from retiring while `session` lasts."""
    return [client.submit(_gbtrees_worker, session, workers=[one], pure=False) for one in addresses]


def _gbtrees_fit() -> None:
    """Do nothing. The name is what Dask's dashboard shows."""


def _gbtrees_worker(session: str) -> None:
    place = session, get_worker().address
    secede()  # which frees its thread for other tasks, and marks the worker as one to keep
    while place in SESSIONS:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
