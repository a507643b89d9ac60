"""Refusing a fit that cannot fit in memory, before the system kills the process for it."""

import math
import os
from contextlib import suppress
from pathlib import Path

from gbtrees.training.sliced import Sliced

_BYTES_PER_LOGIT = 12  # it, its gradient and its Hessian
_NEGLIGIBLE = 1 << 28
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_memory(data: Sliced, n_logits: int) -> None:
    """Only the least that a fit needs is counted, so one that would succeed is not refused."""
    n_rows, n_numbers = len(data), sum(column.kind != "category" for column in data.schema.columns)
    needed = n_rows * n_numbers  # a byte for each bucket
    if needed > _NEGLIGIBLE and not data.stays_sparse and needed > (limit := _memory_limit()):
        raise ValueError(
            f"{n_rows:,} rows of {n_numbers:,} features need at least {needed / 1e9:,.1f} GB to "
            f"train on, but this process may use {limit / 1e9:,.1f} GB. Use fewer of either, a "
            "sparse matrix with no declared category, or a cluster."
        )
    needed = _BYTES_PER_LOGIT * n_rows * n_logits
    if needed > _NEGLIGIBLE and needed > (limit := _memory_limit()):
        raise ValueError(
            f"{n_rows:,} rows with {n_logits:,} classes or outputs need at least "
            f"{needed / 1e9:,.1f} GB to train on, but this process may use {limit / 1e9:,.1f} GB. "
            "If y is a quantity, use GBTreesRegressor. Otherwise use fewer rows, or a cluster."
        )


def _memory_limit() -> float:
    """The least of the machine's memory, the container's limit and the process's own."""
    limits = [math.inf]
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    with suppress(ImportError):
        import resource

        limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)
