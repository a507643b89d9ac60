"""How many threads `n_jobs` stands for."""

import os

import joblib

from gbtrees.data.accepts import Accepts, check, integer, one_of
from gbtrees.training.parameters import AUTO

MAX_THREADS = 256

_ROWS_OF_ONE_THREAD = 256  # no chunk of a table is smaller
_NOT_ZERO = Accepts(lambda x: integer(-(2**31)).test(x) and x != 0, "an integer other than 0")


def count_threads(n_jobs: int | str | None) -> int:
    """A negative number counts back from the available cores, as in joblib."""
    n_jobs = check("n_jobs", n_jobs, _NOT_ZERO | one_of(None, AUTO))
    if not isinstance(n_jobs, int):
        n_jobs = -1
    return min(n_jobs if n_jobs > 0 else max(_available_cores() + 1 + n_jobs, 1), MAX_THREADS)


def threads_for(n_rows: int, n_jobs: int | str | None) -> int:
    """To predict with. Counting the cores would take longer than a few rows do."""
    return count_threads(n_jobs) if n_rows > _ROWS_OF_ONE_THREAD else 1


def _available_cores() -> int:
    """Within the affinity mask, the cgroup quota, and the share that joblib gives its workers."""
    limits = (os.environ.get(name, "") for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"))
    return min([joblib.cpu_count(), *(int(n) for n in limits if n.isdecimal() and int(n))])
