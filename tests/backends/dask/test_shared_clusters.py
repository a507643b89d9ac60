"""Clusters that scale, close when idle, start late or have a slow worker."""

import asyncio
import time
from collections import deque
from types import SimpleNamespace

import dask
from distributed import LocalCluster
from partitioning import assert_same_fit
from samples import estimator_for, numbers

from gbtrees import ClusterSpec
from gbtrees.backends.dask import backend, wire
from gbtrees.training.listeners import Journal

LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}


def test_an_adaptive_cluster_that_closes_when_idle_outlasts_a_fit(monkeypatch, caplog):
    X, y = numbers()
    expected, listen = estimator_for(n_estimators=3).fit(X, y), Journal.__call__
    monkeypatch.setattr(Journal, "__call__", lambda *args: time.sleep(0.5) or listen(*args))
    options = {"n_workers": 0, "processes": False, "scheduler_kwargs": {"idle_timeout": "1.5s"}}
    with LocalCluster(**LOOPBACK, **options) as cluster:
        cluster.adapt(minimum=0, maximum=2, interval="100ms", wait_count=4)
        spec = ClusterSpec(address=cluster.scheduler_address)
        assert_same_fit(estimator_for(n_estimators=3, cluster=spec).fit(X, y), expected)
    assert "recovering" not in caplog.text


def test_no_task_is_left_after_a_fit(client, on):
    estimator_for(n_estimators=1, cluster=on(2, 1)).fit(*numbers())
    deadline = time.monotonic() + 30
    while names := client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks)):
        assert time.monotonic() < deadline, names
        time.sleep(0.05)


def test_a_reply_is_read_while_an_earlier_worker_is_still_busy():
    async def exchange():
        is_read = asyncio.Event()

        async def write(message):
            pass

        async def slow():
            await is_read.wait()
            return "slow"

        async def quick():
            is_read.set()
            return "quick"

        lines = object.__new__(wire.Lines)
        lines._unwanted = [deque(), deque()]
        lines._comms = [
            SimpleNamespace(peer_address="", write=write, read=r) for r in (slow, quick)
        ]
        return await asyncio.wait_for(lines._exchange({0: [b""], 1: [b""]}), 30)

    assert asyncio.run(exchange()) == ["slow", "quick"]


def test_a_job_waits_as_long_for_its_scheduler_as_for_its_workers():
    with dask.config.set({"gbtrees.worker-timeout": "10m"}):
        assert backend._patience_for_scheduler() == 600
