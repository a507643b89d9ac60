"""Time two workers against one, measure what messages cost, and estimate a tree on 1B rows."""

import argparse
import statistics
import sys
import time
from contextlib import closing
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd

from benchmarks.cluster import sections
from benchmarks.cluster.data import N_COLUMNS, Data
from benchmarks.report import describe_machine, print_machine, print_table
from gbtrees.backends.dask.backend import Session
from gbtrees.backends.dask.relay import FAN_OUT
from gbtrees.backends.dask.roles import assign_roles
from gbtrees.training.booster import Booster

# The cluster of the estimate.
_ROWS, _WORKERS, _THREADS, _SERVERS = 10**9, 64, 4, 4
_NETWORK_ROUND_TRIP, _NETWORK_BYTE = 0.0002, 8 / 10e9  # seconds
_HISTOGRAM_BYTES = 2 ** (sections.DEPTH - 1) * N_COLUMNS * 256 * 2 * 8  # of a tree, as int64

_LARGE_REPLY = 1 << 19


class Timing(NamedTuple):
    """How long a fit took."""

    seconds: float  # of the whole fit
    tree_seconds: float  # the median


class Costs(NamedTuple):
    """In seconds."""

    round_trip: float  # with a small message each way
    message: float  # of the asker's processor, for each process that it asks
    byte: float


def time_fit(data: Data, rounds: int, n_workers: int) -> Timing:
    seconds, add_tree = [], Booster.add_tree

    def timed(booster: Booster, active_logits: Any) -> None:
        start = time.perf_counter()
        add_tree(booster, active_logits)
        seconds.append(time.perf_counter() - start)

    train, model = data.training(n_workers), sections.model_of("gbtrees", data, rounds, n_workers)
    with mock.patch.object(Booster, "add_tree", timed):
        start = time.perf_counter()
        model.fit(train.X, train.y)
    return Timing(time.perf_counter() - start, statistics.median(seconds))


def measure_costs(client: Any) -> Costs:
    with closing(Session(client, assign_roles(client, None, patience=20))) as session:
        worker = session.workers.only([True, False])

        def mean_seconds(n_bytes: int, n_calls: int) -> tuple[float, float]:
            reply = worker.map(lambda _: np.ones(n_bytes, np.uint8))
            start = time.perf_counter(), time.process_time()
            for _ in range(n_calls):
                reply.ask(np.asarray)
            wall, processor = time.perf_counter() - start[0], time.process_time() - start[1]
            return wall / n_calls, processor / n_calls

        (small, processor), (large, _) = mean_seconds(8, 1000), mean_seconds(_LARGE_REPLY, 200)
    return Costs(small, processor, (large - small) / _LARGE_REPLY)


def estimate(row_seconds: float, costs: Costs) -> pd.DataFrame:
    """Return the seconds for a tree, if nothing overlaps. 64 workers are two levels of relays."""

    def asking(n_processes: int) -> float:
        return _NETWORK_ROUND_TRIP + costs.round_trip + (n_processes - 1) * costs.message

    # Three questions go to the heads and those below. So does each level's but the root's, by way
    # of the servers. The root's histograms are then already at the heads.
    n_of_workers, n_of_servers = 3 * 2 + (sections.DEPTH - 1) * 2 + 1, sections.DEPTH
    n_bytes = FAN_OUT * _HISTOGRAM_BYTES * (1 + 1 / _SERVERS)
    rows = {
        "Work on the rows": (
            f"{_ROWS / _WORKERS / 1e6:.1f}M rows on {_THREADS} threads, at {row_seconds * 1e9:.0f} "
            "ns for each row",
            _ROWS / _WORKERS / _THREADS * row_seconds,
        ),
        "Messages": (
            f"{n_of_workers} exchanges with {FAN_OUT} workers and {n_of_servers} with {_SERVERS} "
            "servers, in turn",
            n_of_workers * asking(FAN_OUT) + n_of_servers * asking(_SERVERS),
        ),
        "Histograms": (
            f"{n_bytes / 1e6:.0f} MB, read by a relaying worker and then by a server",
            n_bytes * max(costs.byte, _NETWORK_BYTE),
        ),
    }
    rows["Sum"] = "", sum(seconds for _, seconds in rows.values())
    columns = ["For each tree", "Basis", "Seconds"]
    return pd.DataFrame([(name, *row) for name, row in rows.items()], columns=columns)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cluster.scaling", description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000, help="default: 5,000,000")
    parser.add_argument("--rounds", type=int, default=100, help="trees of depth 6 (default: 100)")
    options = parser.parse_args(arguments)
    print_machine(describe_machine(["gbtrees"], threads=1))
    with sections.two_warm_workers(options.rows) as data:
        costs = measure_costs(data.client)
        alone, paired = (time_fit(data, options.rounds, n_workers) for n_workers in (1, 2))
    times = {
        "One worker": alone,
        "Two workers": paired,
        "Speed-up": np.divide(alone, paired).tolist(),
    }
    print_table(
        f"{options.rows:,} x {N_COLUMNS}, {options.rounds} trees, a thread per worker",
        pd.DataFrame([(n, *t) for n, t in times.items()], columns=["", "Fit, s", "Median tree, s"]),
    )
    figures = {
        "Round trip, ms": costs.round_trip * 1e3,
        "Asker's processor, ms": costs.message * 1e3,
        "Large replies, MB/s": 1e-6 / costs.byte,
    }
    print_table("A message, with TLS on loopback", pd.DataFrame([figures]))
    print_table("An estimate for 1B rows", estimate(alone.tree_seconds / options.rows, costs))


if __name__ == "__main__":
    main(sys.argv[1:])
