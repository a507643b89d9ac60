"""From Dask collections to one slice of the rows on each worker. No partition comes to the client.

However each argument is partitioned, all are cut at the same rows, into even slices.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from distributed import get_worker
from scipy import sparse
from sklearn.utils import _safe_indexing

from gbtrees.backends.cluster.backend import Session
from gbtrees.backends.cluster.errors import ClusterError
from gbtrees.backends.cluster.partitions import count_rows, is_collection, joined, partitions_of
from gbtrees.backends.cluster.remote import Key, RemoteSlices
from gbtrees.backends.cluster.wire import SESSIONS, wait_for
from gbtrees.data.slices import Slices
from gbtrees.ops.buckets import Array

_CUTS_PER_PARTITION = 1024
_LONGEST_PAUSE = 120  # seconds


class Runs(NamedTuple):
    """Slices must end between two runs of equal values: those that `read` finds in `argument`."""

    argument: str
    read: Callable[[Any], Any]


class _Computed(NamedTuple):
    futures: list[Any]
    starts: Array  # each partition's first row, then the number of rows


def load(
    session: Session, arguments: dict[str, Any], runs: Runs | None = None
) -> tuple[RemoteSlices[dict[str, Any]], Slices[range]]:
    """Each worker's rows of `arguments`, and their positions. Some may be in memory, or None."""
    computed = _compute(session, {n: a for n, a in arguments.items() if is_collection(a)})
    in_memory = {name: value for name, value in arguments.items() if name not in computed}
    n_rows = _common_length(arguments, computed)
    cuts = None
    if runs is not None and runs.argument in computed:
        own = computed[runs.argument]
        outlines = session.client.map(_outline, own.futures, read=runs.read, pure=False)
        cuts = _run_starts(_results(session, outlines), own.starts)
    elif runs is not None and arguments[runs.argument] is not None:
        cuts = run_starts(runs.read(arguments[runs.argument]))
    workers, spans = share_out(session, n_rows, cuts)

    key = Key(session.lines, workers.items.values())
    tasks = []
    for address, span in zip(workers.addresses, spans.items.values(), strict=True):
        pieces = {name: _pieces(session.client, own, span) for name, own in computed.items()}
        place = session.lines.session, key.kept.key
        tasks.append(session.client.submit(_keep, *place, pieces, workers=[address], pure=False))
    _results(session, tasks)
    others = spans.map(lambda span: {n: _rows_of(value, span) for n, value in in_memory.items()})
    return RemoteSlices(session.lines, workers.items, key).map(dict.__or__, others), spans


def share_out(
    session: Session, n_rows: int, cuts: Array | None = None
) -> tuple[RemoteSlices[Any], Slices[range]]:
    """The workers that get any rows, and their even shares, which end at `cuts` if given."""
    ends = np.arange(len(session.workers) + 1) * n_rows // len(session.workers)
    if cuts is not None:
        cuts = np.unique([0, *cuts, n_rows])
        ends = np.array([cuts[abs(cuts - end).argmin()] for end in ends])
    spans = [range(*pair) for pair in pairwise(ends.tolist())]
    return session.workers.only(spans), session.workers.each(spans).only(spans)


def run_starts(values: Any) -> Array:
    """The rows whose value is not that of the row before."""
    values = np.asarray(values).reshape(-1)
    return np.flatnonzero(values[1:] != values[:-1]) + 1


def _compute(session: Session, collections: dict[str, Any]) -> dict[str, _Computed]:
    """In one graph, so that what the collections share is computed once, and in one order."""
    client, lazy = session.client, {name: partitions_of(c) for name, c in collections.items()}
    preferred = {"workers": session.workers.addresses, "allow_other_workers": True}
    futures = client.compute([one for own in lazy.values() for one in own], **preferred)
    lengths = _results(session, client.map(count_rows, futures, pure=False))
    ends = pairwise(np.cumsum([0, *map(len, lazy.values())]).tolist())
    return {
        name: _Computed(futures[start:stop], np.cumsum([0, *lengths[start:stop]]))
        for name, (start, stop) in zip(lazy, ends, strict=True)
    }


def _results(session: Session, futures: list[Any]) -> list[Any]:
    """An error in the user's own tasks is raised as it is, even if it is an OSError."""

    async def outcome() -> Any:
        try:
            return await session.client.gather(futures)
        except (Exception, asyncio.CancelledError) as error:
            return error

    results = wait_for(session.client, outcome(), _Watch(session))
    if not isinstance(results, BaseException):
        return results
    session.check()
    if isinstance(results, CancelledError | asyncio.CancelledError):
        raise ClusterError(
            "Part of the data is gone, and Dask cannot compute it again. It was scattered to a "
            "worker that has since been lost, or it is held by another cluster."
        ) from results
    raise results


class _Watch:
    """A worker that Dask has paused runs no tasks, and may never find the memory to go on."""

    def __init__(self, session: Session) -> None:
        self._session, self._last_running = session, time.monotonic()

    def __call__(self) -> None:
        self._session.check()
        workers = self._session.workers
        paused = workers.only(workers.collect(lambda host: host.status.name == "paused"))
        if not len(paused):
            self._last_running = time.monotonic()
        elif time.monotonic() - self._last_running > _LONGEST_PAUSE:
            raise ClusterError(
                f"Dask has paused the worker at {paused.addresses[0]} for lack of memory. Use more "
                "workers, or larger ones."
            )


def _common_length(arguments: dict[str, Any], computed: dict[str, _Computed]) -> int:
    lengths = {
        name: int(computed[name].starts[-1]) if name in computed else count_rows(value)
        for name, value in arguments.items()
        if not _serves_all_rows(value)
    }
    (first, n_rows), *others = lengths.items()
    if not n_rows:
        raise ValueError(f"{first} is empty: found 0 sample(s) while a minimum of 1 is required.")
    for name, length in others:
        if length != n_rows:
            raise ValueError(
                f"Found inconsistent numbers of samples: {first} has {n_rows} rows but {name} has "
                f"{length}. Give it one value per row."
            )
    return n_rows


def _serves_all_rows(value: Any) -> bool:
    return value is None or isinstance(value, Real)


def _rows_of(value: Any, span: range) -> Any:
    if _serves_all_rows(value):
        return value
    value = value.tocsr() if sparse.issparse(value) else value
    return _safe_indexing(value, slice(span.start, span.stop))


def _pieces(client: Any, collection: _Computed, span: range) -> list[Any]:
    """A partition that two workers share is cut where it is, so that less of it travels."""
    pieces = []
    for future, ends in zip(collection.futures, pairwise(collection.starts.tolist()), strict=True):
        own = range(max(span.start, ends[0]) - ends[0], min(span.stop, ends[1]) - ends[0])
        if own:
            is_whole = len(own) == ends[1] - ends[0]
            pieces.append(future if is_whole else client.submit(_rows_of, future, own, pure=False))
    return pieces


def _keep(session: str, key: int, pieces: dict[str, list[Any]]) -> None:
    kept = SESSIONS.get((session, get_worker().address), {})
    kept[key] = {name: joined(own) for name, own in pieces.items()}


def _outline(partition: Any, read: Callable[[Any], Any]) -> tuple[Any, Any, Array] | None:
    """A partition's first and last value, and a bounded number of the starts of its runs."""
    if not count_rows(partition):
        return None
    values = np.asarray(read(partition)).reshape(-1)
    starts = run_starts(values)
    return values[0], values[-1], starts[:: len(starts) // _CUTS_PER_PARTITION + 1]


def _run_starts(outlines: Sequence[Any], starts: Array) -> Array:
    cuts, previous = [], None
    for outline, start in zip(outlines, starts, strict=False):
        if outline is not None:
            first, last, own = outline
            cuts += [start] * bool(first != previous) + list(start + own)
            previous = last
    return np.array(cuts, np.int64)
