"""Measure an accelerator, and this machine's cores, in under five minutes.

It checks that JAX gives Numba's loss, times it beside Numba and every peer that can use a GPU, and
times Numba on 1 to 16 threads. Every time starts from a NumPy array in the host's memory, so it
includes bucketizing. A fit that would overrun its share of the time gets fewer trees.

It runs from the source tree, without an install: see docs/jax.md.
"""

import argparse
import os
import sys
import time
from typing import Any, NamedTuple

import jax
import pandas as pd

from benchmarks.devices import parity
from benchmarks.devices.gpu_peers import GPU_PEERS, reason_for_absence
from benchmarks.libraries import Trees, like_for_like, make_model
from benchmarks.measure import loss_on
from benchmarks.report import describe_machine, print_machine, print_table, progress
from datasets import Table, make_dense
from gbtrees.model.cores import count_threads

TOLERANCE = 0.005  # of Numba's loss

_ACCELERATOR_ROWS = 10_000_000
_CPU_ROWS = 200_000  # where JAX has only the processor
_MOST_THREAD_ROWS = 2_000_000  # one thread must finish too
_TEST_ROWS = 100_000
_THREAD_COUNTS = (1, 2, 4, 8, 16)
_FEWEST_ROUNDS = 2
_TRIAL_ROUNDS = 10
_LEAFWISE_LEAVES = 255
_PARITY_ROWS = 8000
_PARITY_SETTINGS = {"preset": "auto", "n_bags": 2}  # one depthwise member, and one oblivious


class Contender(NamedTuple):
    """One fit to time."""

    name: str
    library: str
    threads: int
    settings: dict[str, Any]


class Budget:
    """Deals out the time that is left to the fits that are left."""

    def __init__(self, seconds: float) -> None:
        self._end = time.perf_counter() + seconds
        self.n_fits = 0

    def next_deadline(self) -> float:
        now = time.perf_counter()
        self.n_fits -= 1
        return now + (self._end - now) / (self.n_fits + 1)

    @property
    def is_spent(self) -> bool:
        return time.perf_counter() > self._end


def time_fit(
    contender: Contender, train: Table, test: Table, trees: Trees, deadline: float
) -> dict[str, Any]:
    """Short fits first give the time to compile, the time before any tree, and the pace."""

    def fit(rounds: int) -> tuple[Any, float]:
        size = Trees(rounds, trees.depth, trees.leaves)
        settings = like_for_like(contender.library, size) | contender.settings
        model = make_model(contender.library, train, contender.threads, **settings)
        start = time.perf_counter()
        model.fit(train.X, train.y)
        return model, time.perf_counter() - start

    progress(contender.name)
    _, first = fit(_FEWEST_ROUNDS)
    _, shortest = fit(_FEWEST_ROUNDS)
    rounds = _TRIAL_ROUNDS
    model, seconds = fit(rounds)
    pace = max(seconds - shortest, 1e-6) / (rounds - _FEWEST_ROUNDS)
    affordable = min(int((deadline - time.perf_counter() - shortest) / pace), trees.rounds)
    if affordable > rounds:
        rounds = affordable
        model, seconds = fit(rounds)
    if contender.library == "gbtrees":
        model.set_params(backend="numba", mixed_precision=False)  # to compile nothing more
    return {
        "trees": rounds,
        "fit, s": seconds,
        "ms a tree": 1000 * (seconds - shortest) / (rounds - _FEWEST_ROUNDS),
        "more in a first fit, s": first - shortest,
        "test loss": loss_on(model, test),
    }


def time_all(
    contenders: list[Contender], train: Table, test: Table, trees: Trees, budget: Budget
) -> None:
    """Print a table in which each time is compared with the first contender's."""
    rows = []
    for contender in contenders:
        deadline = budget.next_deadline()
        if budget.is_spent:
            print(f"\nThere was no time left for {contender.name}. Raise --seconds.")
            continue
        rows.append({"": contender.name, **time_fit(contender, train, test, trees, deadline)})
    if not rows:
        return
    table = pd.DataFrame(rows)
    is_comparable = table["trees"] == table["trees"][0]
    table["fit time ratio"] = (table["fit, s"] / table["fit, s"][0]).where(is_comparable)
    table["tree time ratio"] = table["ms a tree"] / table["ms a tree"][0]
    shape = f"{trees.leaves} leaves" if trees.leaves else f"depth {trees.depth}"
    print_table(f"{len(train):,} x {train.X.shape[1]}, trees of {shape}", table)


def check_parity(n_rows: int, settings: dict[str, Any]) -> bool:
    """Print JAX's loss over Numba's on a table with blanks and a category. Return if they agree."""
    split = parity.make_untidy(n_rows, n_features=12).split(seed=0)
    row = parity.compare([split], settings, ["jax"])
    difference = row.pop("jax / numba") - 1
    row["JAX's differs by"] = f"{difference:+.1e}"
    print_table(f"Parity: {n_rows:,} rows, {settings}", pd.DataFrame([row]))
    return abs(difference) <= TOLERANCE


def find_peers(threads: int) -> list[Contender]:
    """Return the peers that can use a GPU, and print why the others cannot."""
    reasons = {library: reason_for_absence(library) for library in GPU_PEERS}
    absent = {library: reason for library, reason in reasons.items() if reason is not None}
    if absent:
        print_table("GPU peers that are absent", pd.DataFrame(absent.items(), columns=["", "why"]))
    if len(absent) == len(GPU_PEERS):
        print("\nNo peer is present, so gbtrees is compared with itself only.")
    return [
        Contender(f"{library}, GPU", library, threads, settings)
        for library, settings in GPU_PEERS.items()
        if library not in absent
    ]


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rows", type=int, help=f"default: {_ACCELERATOR_ROWS}; on a CPU alone, {_CPU_ROWS}")
    for name, default in {"features": 28, "rounds": 100, "depth": 6, "seconds": 240}.items():
        add(f"--{name}", type=int, default=default, help=f"default: {default}")
    add("--threads", type=int, nargs="+", help="default: 1 to 16, as far as there are cores")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    budget = Budget(options.seconds)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave the peers some memory
    cores = count_threads(None)
    has_accelerator = jax.default_backend() != "cpu"
    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    print_machine(describe_machine([], cores) | {"jax": jax.__version__, "devices": devices})
    if not has_accelerator:
        print("\nJAX sees no accelerator. Its times below are those of the processor.")
    thread_counts = options.threads or [n for n in _THREAD_COUNTS if n <= cores]
    if not options.threads and cores < _THREAD_COUNTS[-1]:
        print(f"\nThere are {cores} cores, so no more threads than that are timed.")
    peers = find_peers(cores)

    n_rows = options.rows or (_ACCELERATOR_ROWS if has_accelerator else _CPU_ROWS)
    is_alike = check_parity(min(n_rows, _PARITY_ROWS), _PARITY_SETTINGS)

    table = make_dense(n_rows + min(n_rows, _TEST_ROWS), options.features, "binary")
    train = table[:n_rows]
    test = table[n_rows:]
    numba = Contender(f"gbtrees numba, {cores} threads", "gbtrees", cores, {})
    on_devices = Contender("gbtrees jax", "gbtrees", cores, {"backend": "jax"})
    mixed = on_devices.settings | {"mixed_precision": True}
    leafwise = [numba, on_devices, *peers]
    depthwise = [*leafwise, Contender("gbtrees jax, mixed precision", "gbtrees", cores, mixed)]
    by_threads = [Contender(f"gbtrees numba, n_jobs={n}", "gbtrees", n, {}) for n in thread_counts]
    budget.n_fits = len(depthwise) + len(by_threads) + len(leafwise)
    trees = Trees(options.rounds, options.depth)
    time_all(depthwise, train, test, trees, budget)
    time_all(by_threads, train[:_MOST_THREAD_ROWS], test, trees, budget)
    time_all(leafwise, train, test, Trees(options.rounds // 4, leaves=_LEAFWISE_LEAVES), budget)
    if not is_alike:
        sys.exit(f"JAX's loss is more than {TOLERANCE:.1%} from Numba's.")


if __name__ == "__main__":
    main()
