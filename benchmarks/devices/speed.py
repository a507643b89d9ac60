"""Time the JAX backend on whatever devices JAX sees, beside Numba and XGBoost's `hist`.

XGBoost runs on the GPU if JAX sees one and XGBoost was built for it, or else on the processor.
Every time starts from a NumPy array in the host's memory, so it includes bucketizing.
"""

import argparse
import os
import time
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import jax
import pandas as pd

from benchmarks.libraries import Trees, like_for_like, make_model
from benchmarks.measure import loss_on, measure_fit
from benchmarks.report import describe_machine, print_machine, print_table, progress
from datasets import Table, make_dense
from gbtrees.model.cores import count_threads

Contenders = dict[str, tuple[str, dict[str, Any]]]


def contenders() -> Contenders:
    """Each one's library and settings. Times are compared with the first's."""
    contenders: Contenders = {}
    if find_spec("xgboost"):
        has_cuda = import_module("xgboost").build_info()["USE_CUDA"]
        device = "cuda" if has_cuda and jax.default_backend() == "gpu" else "cpu"
        contenders[f"xgboost hist, {device}"] = "xgboost", {"device": device}
    return contenders | {
        "gbtrees numba": ("gbtrees", {}),
        "gbtrees jax": ("gbtrees", {"backend": "jax"}),
        "gbtrees jax, mixed": ("gbtrees", {"backend": "jax", "mixed_precision": True}),
    }


def run(train: Table, test: Table, trees: Trees, threads: int) -> pd.DataFrame:
    rows = []
    for name, (library, settings) in contenders().items():
        progress(name)
        model = make_model(library, train, threads, **like_for_like(library, trees) | settings)
        first, again = (measure_fit(model, train, test, threads) for _ in range(2))
        start = time.perf_counter()
        loss_on(model, test)
        rows.append((name, first.seconds, again.seconds, time.perf_counter() - start, again.loss))
    columns = ["library", "first fit, s", "fit, s", "predict and score, s", "test loss"]
    table = pd.DataFrame(rows, columns=columns)
    return table.assign(**{"fit time ratio": table["fit, s"] / table["fit, s"][0]})


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"rows": 10_000_000, "features": 28, "rounds": 100, "depth": 6}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--threads", type=int, default=count_threads(None), help="default: all")
    options = parser.parse_args(arguments)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave XGBoost some memory
    libraries = dict.fromkeys(library for library, _ in contenders().values())
    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    machine = describe_machine(libraries, options.threads)
    print_machine(machine | {"jax": jax.__version__, "devices": devices})
    table = make_dense(options.rows + options.rows // 10, options.features, "binary")
    trees = Trees(options.rounds, options.depth)
    print_table(
        f"{options.rows:,} x {options.features}, {trees.rounds} trees of depth {trees.depth}",
        run(table[: options.rows], table[options.rows :], trees, options.threads),
    )


if __name__ == "__main__":
    main()
