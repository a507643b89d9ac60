"""What the sections of one run share: the options, a scratch folder, and fresh processes."""

import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")


@dataclass(frozen=True)
class Session:
    libraries: list[str]
    threads: int
    repeats: int
    scale: float
    slow_peers: bool
    suite: Path | None
    scratch: Path

    def rows(self, full_size: int) -> int:
        return max(round(full_size * self.scale), 1000)

    def rounds(self, full_size: int) -> int:
        return max(round(full_size * min(self.scale, 1)), 5)


def in_fresh_process(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` where no other library has left threads or freed memory behind."""
    # The server has fitted nothing. It only saves each process the seconds of the common imports.
    multiprocessing.set_forkserver_preload(["benchmarks.measure"])
    method = "forkserver" if sys.platform == "linux" else "spawn"
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(function, *arguments).result()
