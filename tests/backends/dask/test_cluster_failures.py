"""Losing processes, and closing what was started."""

import asyncio
import copy
import os
import signal
import socket
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import distributed.system
import numpy as np
import psutil
import pytest
from distributed import Client, Security
from distributed.comm import connect
from distributed.core import Status
from numpy.testing import assert_array_equal
from partitioning import assert_same_fit, cut
from samples import estimator_for, mixed_frame, numbers
from sklearn.base import clone

import gbtrees
from gbtrees import ClusterSpec
from gbtrees.backends.dask import loading, relay, sharded_leaves, wire
from gbtrees.backends.dask.local import local_cluster
from gbtrees.training import arguments, listeners

N_PROCESSES = 5


def pid_of(client, name):
    pairs = client.run(lambda dask_worker: (dask_worker.name, os.getpid()))
    return dict(pairs.values())[name]


def kill(client, name):
    os.kill(pid_of(client, name), signal.SIGKILL)


@pytest.fixture
def after_rounds(monkeypatch, client):
    """Call ``actions[n]`` once, when the nth round of a fit on a cluster has ended."""
    actions, listen = {}, listeners.Journal.__call__

    def listen_and_act(journal, event):
        answer = listen(journal, event)
        actions.pop(journal.n_rounds, lambda: None)()
        return answer

    monkeypatch.setattr(listeners.Journal, "__call__", listen_and_act)
    yield actions
    assert not actions
    client.wait_for_workers(N_PROCESSES, timeout=120)


def test_a_local_worker_that_loses_the_scheduler_is_replaced(client):
    def cut_off(dask_scheduler):
        address = dask_scheduler.aliases["worker-2"]
        dask_scheduler.stream_comms[address].comm.abort()
        return address

    lost, deadline = client.run_on_scheduler(cut_off), time.monotonic() + 60
    while lost in (actual := client.nthreads()) or len(actual) < N_PROCESSES:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert pid_of(client, "worker-2")


@pytest.mark.parametrize(
    ("victim", "n_rounds", "is_lazy"), [("worker-1", 6, True), ("parameter-server-0", 2, False)]
)
def test_killing_a_worker_or_a_server_changes_nothing(
    client, on, after_rounds, caplog, victim, n_rounds, is_lazy
):
    X, y = mixed_frame()
    X, options = X[["income", "shop"]], {"max_depth": 3, "n_bags": 2, "derived_features": False}
    model = estimator_for(preset="auto", n_estimators=4, **options)
    expected = clone(model).fit(X, y)
    after_rounds[n_rounds] = lambda: kill(client, victim)
    model.set_params(cluster=on(3, 2)).fit(cut(X, 100, 500) if is_lazy else X, y)
    assert_same_fit(model, expected)
    assert "gbtrees is recovering" in caplog.text


def test_a_worker_that_falls_silent_is_replaced(client, on, after_rounds, monkeypatch):
    monkeypatch.setattr(relay, "FAN_OUT", 1)  # so that other workers are left waiting for it
    X, y = numbers()
    frozen = psutil.Process(pid_of(client, "worker-2"))

    def freeze():
        (address,) = (a for a, pid in client.run(os.getpid).items() if pid == frozen.pid)
        frozen.suspend()
        # As the scheduler would after its worker-ttl, which is five minutes.
        client.sync(client.scheduler.unregister, address=address, stimulus_id="silent")

    after_rounds[2] = freeze
    model = estimator_for(n_estimators=4, cluster=on(3, 2))
    try:
        with dask.config.set({"gbtrees.worker-timeout": 0}), pytest.warns(match="has 4 worker"):
            model.fit(X, y)
        assert eventually(lambda: not any(client.run(lambda: len(wire.SESSIONS)).values()))
    finally:
        frozen.kill()
    assert_same_fit(model, estimator_for(n_estimators=4).fit(X, y))


def test_killing_a_server_in_an_update_changes_nothing(client, on, after_rounds, monkeypatch):
    X, y = numbers()
    actual, expected = (estimator_for().fit(X[:400], y[:400]) for _ in range(2))
    victims, descend = ["parameter-server-1"], sharded_leaves.ServedLeafTable.descend

    def descend_and_kill(table, *arguments):
        descend(table, *arguments)
        while victims:
            kill(client, victims.pop())

    monkeypatch.setattr(sharded_leaves.ServedLeafTable, "descend", descend_and_kill)
    actual.set_params(cluster=on(1, 2)).partial_fit(X[400:], y[400:])
    assert_same_fit(actual, expected.partial_fit(X[400:], y[400:]))
    assert not victims


@pytest.mark.parametrize("has_folder", [True, False])
def test_lost_data_leaves_a_checkpoint(client, on, after_rounds, tmp_path, monkeypatch, has_folder):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    X, y = numbers()
    lazy = da.from_delayed(client.scatter(X, workers="worker-0", hash=False), X.shape, float)
    after_rounds[3] = lambda: kill(client, "worker-0")
    model = estimator_for(
        n_estimators=6, cluster=on(2), checkpoint_dir=tmp_path if has_folder else None
    )
    with pytest.raises(RuntimeError, match=r"data is gone.* The 3 trees so far are in") as raised:
        model.fit(lazy, y)
    (path,) = tmp_path.rglob("checkpoint.gbt")
    assert str(path) in str(raised.value)
    assert_array_equal(
        gbtrees.load(path).predict(X), estimator_for(n_estimators=3).fit(X, y).predict(X)
    )
    if has_folder:
        model.set_params(cluster=None).fit(X, y)
        assert_same_fit(model, estimator_for(n_estimators=6).fit(X, y))


def test_data_that_comes_back_changed_is_refused(client, on, after_rounds, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    X, y = numbers()
    np.save(tmp_path / "y.npy", y)
    lazy = da.from_delayed(dask.delayed(np.load)(tmp_path / "y.npy"), y.shape, float)
    after_rounds[2] = lambda: (np.save(tmp_path / "y.npy", y[::-1]), kill(client, "worker-0"))
    with pytest.raises(RuntimeError, match=r"other rows, or another order.* The 2 trees"):
        estimator_for(cluster=on(1)).fit(X, lazy)


def test_a_worker_that_stays_paused_is_an_error_and_no_hang(client, on, monkeypatch):
    def set_status(name, dask_worker=None):
        if dask_worker.name == "worker-1":
            dask_worker.status = Status[name]

    monkeypatch.setattr(loading, "_LONGEST_PAUSE", 0)
    X, y = numbers()
    client.run(set_status, "paused")
    try:
        with pytest.raises(RuntimeError, match=r"paused the worker at .* for lack of memory"):
            estimator_for(cluster=on(2)).fit(cut(X, 300), y)
    finally:
        client.run(set_status, "running")


def test_an_interrupted_fit_leaves_nothing_on_the_workers(client, on, after_rounds):
    after_rounds[1] = lambda: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        estimator_for(cluster=on(3, 2)).fit(*numbers())
    assert eventually(lambda: not any(client.run(lambda: len(wire.SESSIONS)).values()))


def test_a_kept_error_keeps_no_partition_on_the_workers(client):
    def keys():
        return set(
            client.run_on_scheduler(lambda dask_scheduler: [*map(str, dask_scheduler.tasks)])
        )

    before, X = keys(), da.ones((9, 2))
    with client.as_current(), pytest.raises(ValueError, match="inconsistent") as raised:
        estimator_for().fit(X, np.arange(8))
    assert eventually(lambda: keys() <= before), raised


def test_an_address_with_no_scheduler_leaves_no_thread():
    before = set(threading.enumerate())
    with socket.socket() as deaf, dask.config.set({"distributed.comm.timeouts.connect": "100ms"}):
        deaf.bind(("127.0.0.1", 0))
        spec = ClusterSpec(address=f"tcp://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(OSError, match="Timed out trying to connect"):
            estimator_for(cluster=spec).fit(*numbers())
    assert eventually(lambda: set(threading.enumerate()) <= before)


def test_tasks_may_print_more_than_a_pipe_holds(client):
    assert client.submit(os.write, 1, b" " * 100_000).result(timeout=60) == 100_000


def test_an_asynchronous_client_is_an_error_and_no_hang(address):
    async def fit():
        async with Client(address, asynchronous=True):
            X, y = numbers()
            with pytest.raises(ValueError, match="asynchronous"):
                estimator_for().fit(cut(X, 100), y)

    asyncio.run(fit())


def test_fits_on_several_threads_do_not_disturb_each_other(on):
    X, y = numbers()

    def fit(factor, X=X, cluster=None):
        return estimator_for(n_estimators=2, cluster=cluster).fit(X, factor * y)

    settings = copy.deepcopy(dask.config.config)
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(lambda factor: fit(factor, cut(X, 100), on(2, 1)), [1, -3]))
    for model, factor in zip(models, [1, -3], strict=True):
        assert_same_fit(model, fit(factor))
    assert dask.config.config == settings
    with pytest.raises(ValueError, match="No clients"):
        Client.current()


def test_slices_that_are_read_at_once_leave_the_warning_filters_alone():
    first_began, second_began, filters = threading.Event(), threading.Event(), warnings.filters

    def read(function):
        return pool.submit(arguments._reporting, None, 0, function)

    with ThreadPoolExecutor(2) as pool:
        first = read(lambda _: (first_began.set(), second_began.wait(0.1)))
        first_began.wait()
        read(lambda _: (second_began.set(), first.result())).result()
    assert warnings.filters is filters


def test_a_cluster_listens_on_loopback_only(client):
    supervisor = psutil.Process(client.run_on_scheduler(os.getpid))
    processes = supervisor, *supervisor.children(recursive=True)
    sockets = [sock for process in processes for sock in process.net_connections()]
    assert sum(sock.status == psutil.CONN_LISTEN for sock in sockets) > N_PROCESSES
    assert {end.ip for sock in sockets for end in (sock.laddr, sock.raddr) if end} == {"127.0.0.1"}


def test_a_machine_type_sets_threads_and_memory_within_the_hosts(client):
    sizes = client.run(lambda dask_worker: (dask_worker.state.nthreads, dask_worker.name))
    limits = client.run(lambda dask_worker: dask_worker.memory_manager.memory_limit)
    for address, (n_threads, name) in sizes.items():
        cores = 2 if name.startswith("worker") else 4
        assert n_threads == min(cores, dask.system.CPU_COUNT)
        assert limits[address] == min(cores * 3840 << 20, distributed.system.MEMORY_LIMIT)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return eventually(lambda: all(map(has_ended, processes)))


def test_a_local_cluster_admits_only_its_owner():
    with local_cluster(ClusterSpec()) as (address, security):
        with Client(address, security=security, set_as_default=False) as client:
            addresses = [address, *client.nthreads()]
        assert len(addresses) == 2 and all(
            place.startswith("tls://127.0.0.1:") for place in addresses
        )
        strangers = Security.temporary()
        strangers.tls_ca_file = security.tls_ca_file  # they trust it, but it does not trust them

        async def greet(place):
            comm = await connect(place, timeout=1, **strangers.get_connection_args("client"))
            comm.abort()

        for place in addresses:
            with pytest.raises(OSError):
                asyncio.run(greet(place))


def test_a_local_cluster_is_closed(after_rounds):
    before, started = set(psutil.Process().children()), []

    def note_processes():
        (supervisor,) = set(psutil.Process().children()) - before
        started.extend([supervisor, *supervisor.children(recursive=True)])

    after_rounds[1] = note_processes
    X, y = numbers()
    with dask.config.set({"distributed.comm.require-encryption": True}):
        model = estimator_for(n_estimators=2, cluster=ClusterSpec("STANDARD_1")).fit(X, y)
    assert_same_fit(model, estimator_for(n_estimators=2).fit(X, y))
    assert len(started) >= 3
    assert have_ended(started)


def test_losing_the_scheduler_ends_the_fit_with_a_checkpoint(after_rounds, tmp_path):
    before, started = set(psutil.Process().children()), []

    def kill_scheduler():
        (supervisor,) = set(psutil.Process().children()) - before
        started.extend(supervisor.children(recursive=True))
        supervisor.kill()
        assert have_ended(started)

    after_rounds[2] = kill_scheduler
    model = estimator_for(cluster=ClusterSpec(), checkpoint_dir=tmp_path)
    with pytest.raises(RuntimeError, match=r"scheduler is lost\. The 2 trees so far"):
        model.fit(*numbers())
