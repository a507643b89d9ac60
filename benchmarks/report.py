"""Markdown tables, and the facts about the machine that belong beside any figure."""

import os
import platform
import re
import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.libraries import ESTIMATORS


def print_table(title: str, frame: pd.DataFrame) -> None:
    """Print `frame` without its index. Numbers get four digits, and blanks stay blank."""
    rows = [list(frame.columns), ["---"] * frame.shape[1]]
    rows += [[_cell(value) for value in row] for row in frame.itertuples(index=False)]
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    print(f"\n## {title}\n", *lines, sep="\n", flush=True)


def _cell(value: Any) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return str(value)


def progress(message: str) -> None:
    """Say how far the run is, apart from the Markdown on standard output."""
    print(message, file=sys.stderr, flush=True)


def geometric_mean(ratios: pd.Series) -> float:
    """Blanks are left out."""
    return float(np.exp(np.log(ratios.astype(float)).mean()))


def describe_machine(libraries: Iterable[str], threads: int) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    packages = [ESTIMATORS[library][0].partition(".")[0] for library in libraries]
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": os.cpu_count(),
        "threads": threads,
        "python": platform.python_version(),
        **{name: getattr(import_module(name), "__version__", "") for name in [*packages, "numba"]},
    }


def print_machine(machine: Mapping[str, Any]) -> None:
    print_table("Machine", pd.DataFrame([machine]))
