"""The thread pool that kernels run on.

Numba's own threading layers abort on concurrent calls or after ``fork``, so this is an ordinary
pool. The caller always takes part in the work, and so finishes even if no other thread starts.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_pool: ThreadPoolExecutor


def _start_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(1024, "gbtrees")  # threads start only when none is idle


_start_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_pool)


def hold_during_fork(lock: Any) -> None:
    """Make a fork wait for `lock`, so that no child inherits it held by a thread that it lacks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


def submit(function: Callable[..., Result], *args: Any) -> "Future[Result]":
    """Start `function` on another thread, or never if the main thread has ended."""
    try:
        return _pool.submit(function, *args)
    except RuntimeError as error:
        if "shutdown" not in str(error):
            raise
        return Future()


def parallel_map(
    function: Callable[[Item], Result], items: Iterable[Item], n_threads: int
) -> list[Result]:
    """Return ``[function(item) for item in items]``, on up to `n_threads` threads."""
    if n_threads == 1:
        return [function(item) for item in items]
    waiting = deque(enumerate(items))
    results: list[Any] = [None] * len(waiting)

    def drain(take: Callable[[], tuple[int, Item]]) -> None:
        try:
            while True:
                try:
                    position, item = take()
                except IndexError:
                    return
                results[position] = function(item)
        finally:
            waiting.clear()  # after an error or Ctrl-C, the other threads take nothing more

    # From both ends, so that an item tends to stay with the core that has it cached.
    ends = (waiting.popleft, waiting.pop)
    helpers = [submit(drain, ends[i % 2]) for i in range(1, min(n_threads, len(results)))]
    drain(ends[0])
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return results


def chunks_of(length: int, size: int) -> list[slice]:
    """Consecutive slices of at most `size` that cover `length`."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]
