"""Compile every device program for a TPU v5e 2x2, on a machine that has no TPU.

Small fits run on four simulated devices, and each program that they launch is compiled again by the
real TPU compiler with the rows of a large table. It needs the "tpu" extra, and no network:

    unshare -n python -m benchmarks.devices.tpu
"""

import argparse
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import numpy as np
import pandas as pd
from jax.experimental import topologies

from benchmarks.devices.parity import make_untidy
from benchmarks.report import print_table, progress
from datasets import make_dense
from gbtrees import GBTreesClassifier, GBTreesRanker, embedding
from gbtrees.backends.jax.shapes import row_class
from gbtrees.backends.jax.state import SHARED, DeviceProgram, DeviceState
from gbtrees.backends.registry import BACKENDS

_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",  # or the library would ask a cloud metadata server
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}
_N_CHIPS, _CHIP_BYTES = 4, 16e9
_MOST_ROWS = {"find_leaves": 1 << 16}  # an update finds leaves for a part of its rows at a time


class Launch(NamedTuple):
    """One call of a device program, with its arguments."""

    program: DeviceProgram
    state: DeviceState
    arrays: tuple[Any, ...]
    options: dict[str, Any]


def exercise(n_features: int) -> None:
    """Use every program and every part of one: fit, rank, predict, update, and train a table."""
    table = make_dense(4096, n_features, "binary")
    plain: dict[str, Any] = {"preset": "plain", "n_estimators": 2, "backend": "jax"}
    options: dict[str, Any]
    for options in {"early_stopping": True}, {"mixed_precision": True}, {"max_leaf_nodes": 255}:
        GBTreesClassifier(**plain, **options).fit(table.X, table.y)
    default = GBTreesClassifier(n_estimators=2, n_bags=2, derived_features=False, backend="jax")
    default.set_params(monotonic_cst={"x2": 1}, interaction_cst=[["x0", "x1"]])
    default.fit(make_untidy(len(table), n_features).X, table.y)
    GBTreesClassifier(**plain).fit(table.X, np.arange(len(table)) % 10)  # pools of logits
    ranker = GBTreesRanker(**plain)
    ranker.fit(table.X, table.y, groups=np.arange(len(table)) // 16)  # the host's derivatives
    model = GBTreesClassifier(preset="plain").fit(table.X, table.y).set_params(backend="jax")
    model.predict(table.X)
    model.partial_fit(table.X[:32], table.y[:32])
    ones = np.ones((100_000, 1), np.float32)
    config = embedding.TableConfig("table", *ones.shape)
    embedding.load_proximal_adagrad_parameters(ones, ones, 1, 0, table_id=0, config=config)
    embedding.sparse_apply_proximal_adagrad(0.1, 0, 0, ones[:4096], np.arange(4096), table_id=0)
    embedding.reset()


def record_launches(action: Callable[[], Any]) -> list[Launch]:
    """One launch for each program, set of shapes and precision."""
    launches: dict[Any, Launch] = {}
    run = DeviceProgram.__call__

    def record(program: DeviceProgram, state: DeviceState, *arrays: Any, **options: Any) -> Any:
        leaves, structure = jax.tree.flatten((state, arrays))
        key = program, structure, *map(np.shape, leaves), *options.items()
        launches.setdefault(key, Launch(program, state, arrays, options))
        return run(program, state, *arrays, **options)

    with patch.object(DeviceProgram, "__call__", record):
        action()
    return list(launches.values())


def lower_for(chips: tuple[Any, ...], launch: Launch, n_rows: int) -> Any:
    state = replace(launch.state, devices=chips, platform="tpu")
    n_rows = min(n_rows, _MOST_ROWS.get(launch.program.name, n_rows))
    room = row_class(n_rows, len(chips)) * len(chips)

    def describe(arrays: Any, specs: Any, has_rows: bool) -> Any:
        def describe_array(array: Any, spec: Any) -> Any:
            shape = (*array.shape[:-1], room) if has_rows and spec != SHARED else array.shape
            return jax.ShapeDtypeStruct(shape, array.dtype, sharding=state.sharding(spec))

        return jax.tree.map(
            lambda spec, part: jax.tree.map(lambda array: describe_array(array, spec), part),
            specs,
            arrays,
        )

    state_specs, *specs = launch.program.specs(state)
    arguments = describe(state, state_specs, False), *describe(list(launch.arrays), specs, True)
    return launch.program.compiled.lower(*arguments, **launch.options)


def describe_case(launch: Launch) -> str:
    case = []
    if "loss" in launch.options:
        case.append(launch.options["loss"].formula.__name__.strip("_"))
    if launch.program.name == "boost":
        settings = launch.arrays[1]
        case.append(settings.policy)
        if settings.planes.is_narrow:
            case.append("mixed")
        if settings.limits.space.sets is not None:
            case.append("sets")
    if launch.state.model is not None:
        case.append(f"trees: {np.diff(launch.state.model.tree_ids)[0]}")
    return ", ".join(case)


def count_row_scatters(lowered: str, n_rows: int) -> int:
    """Return how many scatters of a program have an item for each of a chip's rows."""
    types = re.findall(r'"stablehlo\.scatter".*?\}\) : ([^\n]*)', lowered, re.DOTALL)
    return sum(f"{n_rows}x" in operands for operands in types)


def estimates(launch: Launch, lowered: Any, n_rows: int) -> dict[str, Any]:
    started_at = time.process_time()
    compiled = lowered.compile()
    seconds = time.process_time() - started_at
    memory = compiled.memory_analysis()
    return {
        "program": launch.program.name,
        "case": describe_case(launch),
        "compiling, CPU s": seconds,
        "arguments MB": memory.argument_size_in_bytes / 1e6,
        "results MB": memory.output_size_in_bytes / 1e6,
        "temporaries MB": memory.temp_size_in_bytes / 1e6,
        # The matrix unit's work is always spelled as a convolution.
        "matrix products": len(re.findall(r" convolution\(", compiled.as_text())),
        "scatters of rows": count_row_scatters(lowered.as_text(), row_class(n_rows, _N_CHIPS)),
    }


def faults(table: pd.DataFrame) -> Iterator[str]:
    import_module(BACKENDS["jax"].module)  # and with it every program
    modules = [m for name, m in sys.modules.items() if name.startswith("gbtrees.backends.jax")]
    programs = {x.name for m in modules for x in vars(m).values() if isinstance(x, DeviceProgram)}
    for name in sorted(programs - set(table["program"])):
        yield f"{name} was never launched, so it was not compiled."
    fits = table[table["program"] == "boost"]
    for case in fits["case"][(fits["matrix products"] == 0) | (fits["scatters of rows"] > 0)]:
        yield f"boost ({case}) does not sum on the matrix unit."
    if memory_bound(table) > _CHIP_BYTES:
        yield "The programs need more memory than a chip has."


def memory_bound(table: pd.DataFrame) -> float:
    """As if every program's arguments and results were apart, and all held at once."""
    held = (table["arguments MB"] + table["results MB"]).groupby(table["program"]).max().sum()
    return 1e6 * float(held + table["temporaries MB"].max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--features", type=int, default=28)
    arguments = parser.parse_args()
    os.environ.update(_ENVIRONMENT)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", _N_CHIPS)
    chips = tuple(topologies.get_topology_desc("v5e:2x2", "tpu").devices)
    rows: dict[str, dict[str, Any]] = {}
    launches = record_launches(lambda: exercise(arguments.features))
    for launch in sorted(launches, key=lambda launch: launch.program.name):
        lowered = lower_for(chips, launch, arguments.rows)
        if (text := lowered.as_text()) not in rows:  # most are the same in both precisions
            progress(f"compiling {launch.program.name}: {describe_case(launch)}")
            rows[text] = estimates(launch, lowered, arguments.rows)
    table = pd.DataFrame(rows.values())
    size = f"{arguments.rows:,} x {arguments.features}"
    print_table(f"{chips[0].device_kind} 2x2, {size}, per chip (jax {jax.__version__})", table)
    print(f"\nAll programs together need at most {memory_bound(table) / 1e9:.2f} GB of a chip.")
    sys.exit("\n".join(faults(table)) or 0)


if __name__ == "__main__":
    main()
