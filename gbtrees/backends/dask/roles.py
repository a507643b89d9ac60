"""Which of a scheduler's Dask workers hold rows, which are parameter servers, and keeping them.

A scheduler counts only tasks as work, and a fit's calls are not tasks. Left at that, an adaptive
cluster would take its workers away, and an idle time-out would close it. So a fit keeps tasks open.
"""

import asyncio
import sys
import time
import warnings
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from distributed import get_worker, secede

from gbtrees.backends.dask.local import SERVER_PREFIX
from gbtrees.backends.dask.spec import CUSTOM, ClusterError, ClusterSpec, LostError, layout_of
from gbtrees.backends.dask.wire import SESSIONS, Place, listen, wait_for

Result = TypeVar("Result")

_SCHEDULER_SECONDS = 60  # for an answer, after which the scheduler counts as gone
_NO_WORKER_HAS = {"gbtrees-fit-in-progress": 1}
_SECONDS_BETWEEN_LOOKS = 0.1


class Roles(NamedTuple):
    """The processes that one attempt uses."""

    addresses: list[str]  # by line
    workers: list[Place]
    servers: list[Place]


class _Process(NamedTuple):
    """A Dask worker, as it introduces itself. The order of the fields sorts servers last."""

    is_server: bool
    name: str
    n_threads: int
    version: str
    address: str


def assign_roles(client: Any, spec: ClusterSpec | None, patience: float) -> Roles:
    """Wait up to `patience` seconds for the processes of `spec`, then make do with fewer.

    With no `spec`, every Dask worker holds rows, on all of its threads.
    """
    n_workers, n_servers = (1, 0) if spec is None else layout_of(spec)[:2]
    addresses = _await_processes(client, n_workers + n_servers, patience)
    processes = _enlist(client, addresses)
    if spec is None or (spec.scale_tier == CUSTOM and spec.workers is None):
        n_workers = max(len(processes) - n_servers, 1)
    # A process that is short of others takes both roles.
    workers = processes[:n_workers]
    servers = processes[::-1][:n_servers]
    used = list(dict.fromkeys(workers + servers))
    most_threads = sys.maxsize if spec is None else layout_of(spec).worker.n_threads
    return Roles(
        [process.address for process in used],
        [Place(used.index(worker), min(worker.n_threads, most_threads)) for worker in workers],
        [Place(used.index(server), 1) for server in servers],
    )


def require_alive(client: Any, addresses: Collection[str]) -> None:
    if gone := set(addresses) - set(_addresses(client)):
        raise LostError(f"the process at {min(gone)} has gone")


def _await_processes(client: Any, n_wanted: int, patience: float) -> list[str]:
    deadline = time.monotonic() + patience
    while len(addresses := _addresses(client)) < n_wanted and time.monotonic() < deadline:
        time.sleep(0.05)
    situation = f"The Dask scheduler has {len(addresses)} worker(s) after {patience:g} seconds"
    if not addresses:
        raise ClusterError(
            f"{situation}. Start some, or raise Dask's setting gbtrees.worker-timeout."
        )
    if len(addresses) < n_wanted:
        warnings.warn(f"{situation}, not {n_wanted}. The fit goes on with those.", stacklevel=2)
    return addresses


def _addresses(client: Any) -> list[str]:
    def ask() -> Awaitable[dict[str, int]]:
        if client.status != "running":
            raise OSError(f"the client is {client.status}")
        return asyncio.wait_for(client.nthreads(), _SCHEDULER_SECONDS)

    try:
        return list(_on_loop(client, ask, lambda: None))
    except LostError as error:
        raise ClusterError("The connection to the Dask scheduler is lost.") from error


def _enlist(client: Any, addresses: list[str]) -> list[_Process]:
    """Make the processes listen. Those named as parameter servers come last."""
    try:
        answers = _on_loop(
            client,
            lambda: client.run(_introduce, workers=addresses),
            lambda: require_alive(client, addresses),
        )
    except ImportError as error:
        raise ImportError(f"Every Dask worker needs gbtrees, but on one: {error}") from error
    processes = sorted(_Process._make((*answer, address)) for address, answer in answers.items())
    for process in processes:
        if process.version != _version():
            raise ClusterError(
                f"The Dask worker at {process.address} has gbtrees {process.version}, but this "
                f"process has {_version()}. Install one version on all."
            )
    return processes


def _introduce(dask_worker: Any) -> tuple[Any, ...]:
    listen(dask_worker)
    name = str(dask_worker.name)
    return name.startswith(SERVER_PREFIX), name, dask_worker.state.nthreads, _version()


def _version() -> str:
    return sys.modules["gbtrees"].__version__


def _on_loop(
    client: Any, ask: Callable[[], Awaitable[Result]], check: Callable[[], None]
) -> Result:
    """On its own event loop, a client's methods do not block, so that `check` can end a wait."""

    async def answer() -> Result:
        return await ask()

    return wait_for(client, answer(), check)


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
    return [
        client.submit(_gbtrees_worker, session, workers=[address], pure=False)
        for address in addresses
    ]


def _gbtrees_fit() -> None:
    """Do nothing. The name is what Dask's dashboard shows."""


def _gbtrees_worker(session: str) -> None:
    place = session, get_worker().address
    secede()  # which frees its thread for other tasks, and marks the worker as one to keep
    while place in SESSIONS:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
