"""A script that runs a scheduler and its workers on loopback, until its standard input ends.

In a process of its own, a local cluster ends with the fit however that ends, leaves the user's Dask
settings alone, and does not import the user's main module again. Its one argument is JSON:
``[[name, threads, bytes of memory], ...]``. The first line of its input is the TLS credentials that
every connection must have. It prints the scheduler's address, and all else goes to standard error.
"""

import asyncio
import base64
import json
import logging
import multiprocessing
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import dask
from distributed import Nanny, Scheduler, Security
from distributed.utils import get_mp_context

# Left to itself, Dask listens on every interface, and opens a socket to find its own address.
_HOST = "127.0.0.1"
_START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"  # one import serves all
_SETTINGS = {
    "distributed.worker.multiprocessing-method": _START_METHOD,
    # Its HTTP servers cannot be turned off, and ask for no credentials.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # Dask's watchfulness would take a few percent of every core.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.worker.memory.monitor-interval": "500ms",
    "distributed.scheduler.work-stealing-interval": "1s",
    "distributed.worker.memory.pause": False,  # rows cannot be spilled, so a pause would not end
    # Without Dask's MALLOC_TRIM_THRESHOLD_, which makes every scratch array fault its pages in.
    "distributed.nanny.pre-spawn-environ": {"OMP_NUM_THREADS": 1, "OPENBLAS_NUM_THREADS": 1},
}


async def _keep_running(nannies: list[Nanny], i: int, make: Callable[[], Nanny]) -> None:
    """Replace nanny `i` whenever it ends.

    A nanny restarts a worker that dies, but ends with one that loses the scheduler.
    """
    while True:
        await nannies[i].finished()
        nannies[i] = make()
        await nannies[i]


async def _supervise(
    processes: list[tuple[str, int, int]], security: Security, folder: str, pipe: int
) -> None:
    shared: dict[str, Any] = {
        "host": _HOST,
        "protocol": "tls",
        "security": security,
        "dashboard": False,
        "dashboard_address": f"{_HOST}:0",
    }
    async with Scheduler(port=0, **shared) as scheduler, AsyncExitStack() as stack:
        shared |= {"local_directory": folder, "silence_logs": logging.CRITICAL}
        makers = [
            partial(Nanny, scheduler.address, name=name, nthreads=n, memory_limit=memory, **shared)
            for name, n, memory in processes
        ]
        nannies = [make() for make in makers]
        stack.push_async_callback(lambda: asyncio.gather(*(nanny.close(1) for nanny in nannies)))
        await asyncio.gather(*nannies)
        for i, make in enumerate(makers):
            stack.callback(asyncio.create_task(_keep_running(nannies, i, make)).cancel)
        os.write(pipe, f"{scheduler.address}\n".encode())
        await asyncio.to_thread(os.read, sys.stdin.fileno(), 1)


def main() -> None:
    # Nobody reads the pipe after the address, so tasks that printed to it would block for good.
    pipe = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    # Unbuffered, so that the byte which asks it to end is not swallowed.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as parent:
        security = pickle.loads(base64.b64decode(parent.readline()))
    dask.config.set(_SETTINGS)
    if get_mp_context().get_start_method() == "forkserver":
        multiprocessing.set_forkserver_preload(["gbtrees.backends.dask.loading"])
    with tempfile.TemporaryDirectory(prefix="gbtrees-") as folder:
        dask.config.set({"temporary-directory": folder})
        asyncio.run(_supervise(json.loads(sys.argv[1]), security, folder, pipe))


if __name__ == "__main__":
    main()
