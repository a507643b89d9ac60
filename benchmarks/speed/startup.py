"""The start-up section: a new process imports, fits 100 trees on a small table and predicts."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.libraries import ESTIMATORS, Trees, like_for_like
from benchmarks.report import print_table, progress
from benchmarks.speed.session import Session
from datasets import make_dense

_PROGRAM = """
import numpy
from {module} import {prefix}Classifier

data = numpy.load({data!r})
{prefix}Classifier(**{settings!r}).fit(data["X"], data["y"]).predict_proba(data["X"])
"""
# In order: the first gbtrees run fills the cache that the second one finds.
_CASES = {
    "lightgbm": "lightgbm",
    "gbtrees, empty Numba cache": "gbtrees",
    "gbtrees, warm Numba cache": "gbtrees",
}


def run(session: Session) -> pd.DataFrame:
    table, data = make_dense(1000, 10, "binary"), session.scratch / "startup.npz"
    np.savez(data, X=table.X, y=table.y)
    timings = []
    for repeat in range(session.repeats):
        cache = session.scratch / f"numba-cache-{repeat}"
        for case, library in _CASES.items():
            if library in session.libraries:
                progress(f"start-up, {case}")
                timings.append((case, _time_program(library, data, cache, session.threads)))
    frame = pd.DataFrame(timings, columns=["case", "seconds"])
    results = frame.groupby("case", sort=False).median()
    results["time over lightgbm's"] = results["seconds"] / results["seconds"].get(
        "lightgbm", np.nan
    )
    results = results.reset_index()
    print_table("Start-up", results)
    return results


def _time_program(library: str, data: Path, cache: Path, threads: int) -> float:
    module, prefix = ESTIMATORS[library]
    settings = like_for_like(library, Trees(100, depth=6)) | {"n_jobs": threads}
    if library == "lightgbm":
        settings["verbose"] = -1
    program = _PROGRAM.format(module=module, prefix=prefix, data=str(data), settings=settings)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", program], env=environment, stdout=sys.stderr, check=True)
    return time.perf_counter() - start
