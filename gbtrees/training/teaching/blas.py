"""BLAS on one thread. With more, the order of its sums would depend on their number."""

import importlib
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits

from gbtrees.ops.runtime.threads import hold_during_fork

_lock = threading.Lock()
hold_during_fork(_lock)
_limits = ExitStack()
_n_users = 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so it is lifted only when the last fit has left."""
    global _n_users
    importlib.import_module("scipy.linalg")  # only a BLAS that is loaded can be limited
    with _lock:
        if not _n_users:
            _limits.enter_context(threadpool_limits(1, "blas"))
        _n_users += 1
    try:
        yield
    finally:
        with _lock:
            _n_users -= 1
            if not _n_users:
                _limits.close()
