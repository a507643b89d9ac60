"""Fit on clusters as people run them, and check that each gives the model of one process."""

import argparse
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster, Security

from benchmarks.cluster import network
from benchmarks.report import print_table
from datasets.synthetic import make_dense
from gbtrees import ClusterSpec, GBTreesClassifier
from gbtrees.backends.dask.local import local_cluster
from gbtrees.training.listeners import Journal

_ROWS, _COLUMNS, _ROUNDS = 20_000, 28, 12
_IDLE_SECONDS, _STALL_SECONDS, _DELAY_SECONDS = 5, 60, 0.005
_IN_NAMESPACE = "GBTREES_BENCHMARK_IN_NAMESPACE"
_PROCESSES = "worker-0", "worker-1", "parameter-server-0"

# A cluster, what to do after each round of the fit, and a description.
Condition = tuple[ClusterSpec, Callable[[int], None], str]


@contextmanager
def adaptive() -> Iterator[Condition]:
    """Each round is made to last a second, so that the fit outlasts the idle time-out."""
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    scheduler = {"idle_timeout": f"{_IDLE_SECONDS}s", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, scheduler_kwargs=scheduler, **options) as cluster:
        cluster.adapt(minimum=0, maximum=2)
        spec = ClusterSpec("CUSTOM", address=cluster.scheduler_address)
        yield spec, lambda _: time.sleep(1), f"adaptive from 0 workers, {_IDLE_SECONDS} s time-out"


@contextmanager
def stalled() -> Iterator[Condition]:
    with (
        local_cluster(ClusterSpec("CUSTOM", workers=2)) as (address, security),
        Client(address, security=security, set_as_default=False) as client,
        client.as_current(),
    ):
        pid = dict(client.run(lambda dask_worker: (dask_worker.name, os.getpid())).values())[
            "worker-0"
        ]

        def stall(n_rounds: int) -> None:
            if n_rounds == 2:
                os.kill(pid, signal.SIGSTOP)
                threading.Timer(_STALL_SECONDS, os.kill, (pid, signal.SIGCONT)).start()

        spec = ClusterSpec("CUSTOM", workers=2, address=address)
        yield spec, stall, f"one of two workers stopped for {_STALL_SECONDS} s"


@contextmanager
def separate() -> Iterator[Condition]:
    """The `dask scheduler` and `dask worker` commands, with TLS."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        security, key, cert = Security.temporary(), folder / "key.pem", folder / "cert.pem"
        key.write_text(security.tls_client_key)
        cert.write_text(security.tls_client_cert)
        files = {"ca-file": str(cert), "client.cert": str(cert), "client.key": str(key)}
        settings = {f"distributed.comm.tls.{name}": path for name, path in files.items()}
        stack.enter_context(dask.config.set(settings | {"gbtrees.worker-timeout": "2m"}))
        tls = ["--tls-ca-file", str(cert), "--tls-cert", str(cert), "--tls-key", str(key)]

        n_hosts, is_apart = 2 + len(_PROCESSES), _IN_NAMESPACE in os.environ
        hosts = [network.host_of(i) if is_apart else "127.0.0.1" for i in range(n_hosts)]
        links = network.DelayedNetwork(n_hosts, _DELAY_SECONDS) if is_apart else None
        address = f"tls://{hosts[1]}:{(port := _free_port())}"
        worker = ["worker", address, "--no-nanny", "--nthreads", "1", "--local-directory", folder]
        commands = [["scheduler", "--port", port], *([*worker, "--name", n] for n in _PROCESSES)]
        for i, words in enumerate(commands, 1):
            places = ["--host", hosts[i], "--no-dashboard", "--dashboard-address", f"{hosts[i]}:0"]
            command = [sys.executable, "-m", "dask", *map(str, words), "--protocol", "tls"]
            command += places + tls
            log = stack.enter_context((folder / f"{i}.log").open("w"))
            process = (
                links.start(i, command, stderr=log)
                if links
                else subprocess.Popen(command, stderr=log)
            )
            stack.enter_context(process)
            stack.callback(process.kill)
        where = f"a namespace each, {_DELAY_SECONDS * 2e3:g} ms round trip" if links else "loopback"
        spec = ClusterSpec("CUSTOM", workers=2, parameter_servers=1, address=address)
        yield spec, lambda _: None, f"separate commands with TLS, {where}"


CONDITIONS = {"adaptive": adaptive, "stalled": stalled, "separate": separate}


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _model(cluster: ClusterSpec | None = None) -> GBTreesClassifier:
    return GBTreesClassifier(preset="plain", n_estimators=_ROUNDS, n_jobs=1, cluster=cluster)


def _try(name: str, X: Any, y: Any, expected: GBTreesClassifier) -> dict[str, Any]:
    listen, logger, log = Journal.__call__, logging.getLogger("gbtrees"), BufferingHandler(1000)

    def listen_and_act(journal: Journal, event: Any) -> bool:
        answer = listen(journal, event)
        if event.stage == "round ends":
            act(journal.n_rounds)
        return answer

    logger.addHandler(log)
    with (
        CONDITIONS[name]() as (spec, act, description),
        mock.patch.object(Journal, "__call__", listen_and_act),
    ):
        start = time.perf_counter()
        model = _model(spec).fit(da.from_array(X, (_ROWS // 4, -1)), y)
        seconds = time.perf_counter() - start
    logger.removeHandler(log)
    is_same = model.trees_to_dataframe().equals(expected.trees_to_dataframe())
    return {
        "cluster": description,
        "seconds": seconds,
        "recoveries": sum("recovering" in record.getMessage() for record in log.buffer),
        "same model": is_same and np.array_equal(model.predict_proba(X), expected.predict_proba(X)),
    }


def main(arguments: list[str]) -> None:
    name = "benchmarks.cluster.conditions"
    parser = argparse.ArgumentParser(prog=f"python -m {name}", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONDITIONS, default=list(CONDITIONS))
    options = parser.parse_args(arguments)
    if _IN_NAMESPACE in os.environ:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    elif network.is_allowed():
        command = ["unshare", "-rn", sys.executable, "-m", name, *arguments]
        os.execvpe("unshare", command, os.environ | {_IN_NAMESPACE: "1"})
    table = make_dense(_ROWS, _COLUMNS, "binary")
    expected = _model().fit(table.X, table.y)
    results = pd.DataFrame(
        [_try(condition, table.X, table.y, expected) for condition in options.only]
    )
    print_table(f"{_ROUNDS} trees on {_ROWS:,} x {_COLUMNS}", results)
    if not results["same model"].all():
        sys.exit("A cluster gave another model.")


if __name__ == "__main__":
    main(sys.argv[1:])
