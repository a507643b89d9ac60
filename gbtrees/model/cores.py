"""How many threads to use."""

import os
import sys

from gbtrees.data.accepts import Accepts, check, integer, one_of

MAX_THREADS = 256

ROWS_OF_ONE_THREAD = 256  # no chunk of a table is smaller
_NOT_ZERO = Accepts(lambda x: integer(-(2**31)).test(x) and x != 0, "an integer other than 0")


def check_n_jobs(n_jobs: int | str | None) -> int:
    n_jobs = check("n_jobs", n_jobs, _NOT_ZERO | one_of(None, "auto"))
    return n_jobs if isinstance(n_jobs, int) else -1


def count_threads(n_jobs: int | str | None) -> int:
    """A negative number counts back from the available cores, as in joblib."""
    n_jobs = check_n_jobs(n_jobs)
    return min(n_jobs if n_jobs > 0 else max(_available_cores() + 1 + n_jobs, 1), MAX_THREADS)


def threads_for(n_rows: int, n_jobs: int | str | None) -> int:
    """To predict with. Counting the cores would take longer than a few rows do."""
    return count_threads(n_jobs) if n_rows > ROWS_OF_ONE_THREAD else 1


def _available_cores() -> int:
    """Within the affinity mask, the cgroup quota, and the share that joblib gives its workers."""
    import joblib  # which a process that answers a few rows at a time does without

    limits = os.environ.get("NUMBA_NUM_THREADS", ""), _openmp_limit()
    return min([joblib.cpu_count(), *(int(n) for n in limits if n.isdecimal() and int(n))])


def _openmp_limit() -> str:
    """Return OMP_NUM_THREADS, unless Dask has set it here for the sake of its workers.

    To start a worker, Dask changes the environment of its own process, and never changes it back.
    """
    limit = os.environ.get("OMP_NUM_THREADS", "")
    dask = sys.modules.get("dask")
    if not limit or dask is None or sys.modules["multiprocessing"].parent_process() is not None:
        return limit
    for_workers = dask.config.get("distributed.nanny.pre-spawn-environ", {})
    is_dasks = all(os.environ.get(name) == str(value) for name, value in for_workers.items())
    return "" if is_dasks and "OMP_NUM_THREADS" in for_workers else limit
