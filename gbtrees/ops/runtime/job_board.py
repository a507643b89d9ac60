"""A board on which one thread, the leader, posts jobs for any helper threads that turn up.

Handing work to a thread through Python costs about 55 µs, more than many nodes take. Helpers
instead wait inside compiled code and claim a job's items with one atomic addition. The leader
claims items too and waits only for those already claimed, so a helper that is late, or never
runs, delays nothing.
"""

import numpy as np

from gbtrees.ops.arrays import Array, aligned_zeros
from gbtrees.ops.runtime.intrinsics import atomic_add, atomic_read, atomic_swap, give_way
from gbtrees.ops.runtime.kernels import inlined

NO_JOB = 0
MAX_ITEMS = 1 << 19

# Positions on the board, a cache line apart. The ticket holds four 20-bit fields: the job, its
# number of items, and how many were claimed from the back and from the front.
_TICKET, _UNFINISHED, _IS_OPEN = 0, 16, 32
_FIELD = (1 << 20) - 1
_SPINS = 2048  # reads of the board between two offers of the core to other threads


def new_board() -> Array:
    return aligned_zeros((48,), np.int64)


@inlined
def set_open(board: Array, is_open: int) -> None:
    """Say whether more jobs are about to come."""
    atomic_swap(board, _IS_OPEN, is_open)


@inlined
def post(board: Array, job: int, n_items: int) -> None:
    atomic_swap(board, _UNFINISHED, n_items)
    atomic_swap(board, _TICKET, job << 60 | n_items << 40)


@inlined
def _has_items(ticket: int) -> bool:
    return (ticket & _FIELD) + (ticket >> 20 & _FIELD) < ticket >> 40 & _FIELD


@inlined
def claim(board: Array, thread: int) -> tuple[int, int]:
    """Return a job and one of its items, or `NO_JOB`.

    Odd threads claim from the back, so that an item tends to stay with the core that cached it.
    """
    if _has_items(atomic_read(board, _TICKET)):
        ticket = atomic_add(board, _TICKET, 1 << 20 * (thread & 1))
        if _has_items(ticket):
            from_back = (ticket >> 40 & _FIELD) - 1 - (ticket >> 20 & _FIELD)
            return ticket >> 60, from_back if thread & 1 else ticket & _FIELD
    return NO_JOB, 0


@inlined
def finish_item(board: Array) -> None:
    atomic_add(board, _UNFINISHED, -1)


@inlined
def await_finish(board: Array) -> None:
    spins = 1
    while atomic_read(board, _UNFINISHED):
        spins += 1
        if spins % _SPINS == 0:
            give_way()


@inlined
def await_job(board: Array, patience: int) -> bool:
    """Wait for items to claim, or until the board was closed for `patience` turns of about 1 µs."""
    while patience >= 0:
        for _ in range(_SPINS):
            if _has_items(atomic_read(board, _TICKET)):
                return True
        patience -= not atomic_read(board, _IS_OPEN)
        give_way()
    return False


@inlined
def lock(locks: Array, index: int) -> None:
    while atomic_swap(locks, index, 1):
        give_way()


@inlined
def unlock(locks: Array, index: int) -> None:
    atomic_swap(locks, index, 0)
