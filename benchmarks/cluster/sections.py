"""The measurements: traffic per tree, the client's memory, and speed."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
from distributed import Client

from benchmarks.cluster.data import N_COLUMNS, Data
from benchmarks.libraries import Trees, like_for_like
from benchmarks.measure import measure_fit
from benchmarks.report import print_table, progress
from gbtrees import ClusterSpec, GBTreesClassifier
from gbtrees.backends.dask.backend import Session
from gbtrees.backends.dask.local import local_cluster

DEPTH = 6
_FEW_ROWS = 100_000  # enough for the wide histograms of any large table


def model_of(library: str, data: Data, rounds: int, n_workers: int, n_servers: int = 0) -> Any:
    settings = like_for_like(library, Trees(rounds, DEPTH))
    if library == "xgboost":
        from xgboost import collective, dask

        tracker = collective.Config(tracker_host_ip="127.0.0.1", tracker_port=0)
        return dask.DaskXGBClassifier(coll_cfg=tracker, n_jobs=1, **settings)
    if library == "lightgbm":
        from lightgbm import DaskLGBMClassifier

        return DaskLGBMClassifier(verbose=-1, tree_learner="data", **settings)
    address = data.client.scheduler.address
    cluster = ClusterSpec("CUSTOM", workers=n_workers, parameter_servers=n_servers, address=address)
    return GBTreesClassifier(cluster=cluster, **settings)


@contextmanager
def two_warm_workers(n_rows: int) -> Iterator[Data]:
    """Yield the data of a new cluster on this machine, whose workers have one thread each."""
    spec = ClusterSpec("CUSTOM", workers=2, worker_type="custom-1-8192")
    with (
        tempfile.TemporaryDirectory() as folder,
        local_cluster(spec) as (address, security),
        Client(address, security=security) as client,
    ):
        warm_up(data := Data(client, n_rows, Path(folder)))
        yield data


def warm_up(data: Data) -> None:
    """Compile the kernels on one worker, and then load them on the other."""
    for n_workers in (1, 2):
        train = data.training(n_workers, _FEW_ROWS)
        model_of("gbtrees", data, 2, n_workers).fit(train.X, train.y)


def traffic(data: Data) -> None:
    """The difference between two fits, so that nothing but trees is counted."""
    train, results = data.training(1, _FEW_ROWS), []
    for n_workers, n_servers in ((1, 0), (2, 0), (1, 1)):
        with mock.patch.object(Session, "close", autospec=True, side_effect=Session.close) as close:
            for rounds in (2, 12):
                model_of("gbtrees", data, rounds, n_workers, n_servers).fit(train.X, train.y)
        few, many = (call.args[0].lines for call in close.call_args_list)
        results.append(
            {
                "workers": n_workers,
                "parameter servers": n_servers,
                "round trips": (many.n_round_trips - few.n_round_trips) / 10,
                "kB": (many.n_bytes - few.n_bytes) / 10 / 1e3,
            }
        )
    print_table(f"The coordinator's traffic per tree of depth {DEPTH}", pd.DataFrame(results))


def memory(data: Data) -> None:
    """Under the default preset, which brings the most to the client. The first fit warms it up."""
    results, test = [], data.test()
    for n_rows in (_FEW_ROWS, data.n_rows // 5, data.n_rows):
        progress(f"memory: {n_rows:,} rows")
        model = GBTreesClassifier(n_estimators=3, cluster=model_of("gbtrees", data, 1, 2).cluster)
        fit = measure_fit(model, data.training(2, n_rows), test, threads=1)
        sizes = {"rows": n_rows, "MB of data": n_rows * (N_COLUMNS + 1) * 4 / 1e6}
        results.append(sizes | {"client's peak MB": fit.megabytes})
    print_table("The client's memory, above what it held before", pd.DataFrame(results[1:]))


def speed(data: Data, rounds: int, peers: list[str]) -> None:
    results, test = [], data.test()
    for library, n_workers in [("gbtrees", 1), ("gbtrees", 2), *((peer, 2) for peer in peers)]:
        model = model_of(library, data, rounds, n_workers)
        fit = measure_fit(model, data.training(n_workers), test, threads=1)
        progress(f"speed: {library} on {n_workers} worker(s) took {fit.seconds:.1f} s")
        figures = {"seconds": fit.seconds, "log loss": fit.loss, "client's peak MB": fit.megabytes}
        results.append({"library": library, "workers": n_workers, **figures})
    table = pd.DataFrame(results)
    table["time over gbtrees' on 2"] = table["seconds"] / table["seconds"][1]
    print_table(f"{data.n_rows:,} x {N_COLUMNS}, {rounds} trees, a thread per worker", table)
