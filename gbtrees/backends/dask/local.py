"""A cluster of processes on this machine, for the length of a `with` block."""

import base64
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import dask
from dask.system import CPU_COUNT
from distributed import Security
from distributed.system import MEMORY_LIMIT

from gbtrees.backends.dask.spec import ClusterError, ClusterSpec, Machine, layout_of
from gbtrees.ops.runtime.modules import require

SERVER_PREFIX = "parameter-server"  # of the name of a Dask worker that is meant to be one

_SECONDS_TO_CLOSE = 20


@contextmanager
def local_cluster(spec: ClusterSpec) -> Iterator[tuple[str, Security]]:
    """Start the processes of `spec`. Give their scheduler's address, and the only key to them."""
    require("cryptography", "dask")
    security = Security.temporary()
    layout = layout_of(spec)
    processes = [
        *_processes("worker", layout.n_workers, layout.worker),
        *_processes(SERVER_PREFIX, layout.n_servers, layout.server),
    ]
    script = Path(__file__).with_stem("supervisor")  # a package may have only .pyc files
    inherited = {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "DASK_INTERNAL_INHERIT_CONFIG": _settings(),
    }
    supervisor = subprocess.Popen(
        [sys.executable, "-P", script, json.dumps(processes)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        env=os.environ | inherited,
        start_new_session=True,  # Ctrl-C is for this process, which then closes the cluster
    )
    assert supervisor.stdin is not None and supervisor.stdout is not None
    with supervisor:
        try:
            with suppress(OSError):  # by the pipe, since other users can read a command line
                supervisor.stdin.write(base64.b64encode(pickle.dumps(security)) + b"\n")
            address = supervisor.stdout.readline().decode().strip()
            if not address:
                raise ClusterError("The local cluster did not start. Its error is printed above.")
            yield address, security
        finally:
            with suppress(OSError):
                supervisor.stdin.write(b"\n")
            try:
                supervisor.wait(_SECONDS_TO_CLOSE)
            except subprocess.TimeoutExpired:
                supervisor.kill()  # its children notice, and end


def _processes(role: str, count: int, machine: Machine) -> list[tuple[str, int, int]]:
    size = min(machine.n_threads, CPU_COUNT), min(machine.mebibytes << 20, MEMORY_LIMIT)
    return [(f"{role}-{number}", *size) for number in range(count)]


def _settings() -> str:
    """Dask's settings for connections, including those made in this process."""
    return dask.config.serialize({"distributed": {"comm": dask.config.get("distributed.comm")}})
