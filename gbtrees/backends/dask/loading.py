"""From Dask collections to one slice of the rows on each worker. No partition comes to the client.

However each argument is partitioned, all are cut at the same rows, into even slices.
"""

import asyncio
import ctypes
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from functools import partial
from itertools import accumulate, chain, pairwise
from numbers import Real
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from distributed import get_worker
from scipy import sparse
from sklearn.utils import _safe_indexing

from gbtrees.backends.dask.backend import Session
from gbtrees.backends.dask.partitions import (
    Assembly,
    count_rows,
    is_collection,
    partitions_of,
    require_same_columns,
    shape_of,
)
from gbtrees.backends.dask.spec import ClusterError
from gbtrees.backends.dask.wire import SESSIONS, RemoteSlices, wait_for
from gbtrees.data.accepts import check_shape
from gbtrees.data.inputs.arguments import (
    Reader,
    RowArguments,
    compare_digests,
    digest_of,
    merge_digests,
)
from gbtrees.data.slices import PerSlice
from gbtrees.ops.arrays import Array

_LONGEST_PAUSE = 120  # seconds
_CUTS_PER_PARTITION = 1024


class Tasks:
    """Dask's own tasks, by which the user's collections are computed and moved.

    They last until `close`. Otherwise a traceback that is kept, as in a notebook, would keep them.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._client = session.client
        self._futures: list[Any] = []
        self._last_running = time.monotonic()

    def compute(self, delayeds: list[Any]) -> list[Any]:
        preferred = {"workers": self._session.workers.addresses, "allow_other_workers": True}
        return self._track(self._client.compute(delayeds, **preferred))

    def map(self, function: Callable[..., Any], futures: list[Any], **options: Any) -> list[Any]:
        return self._track(self._client.map(function, futures, pure=False, **options))

    def submit(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return self._track([self._client.submit(function, *args, pure=False, **options)])[0]

    def results(self, futures: list[Any]) -> list[Any]:
        """An error in the user's own tasks is raised as it is, even if it is an OSError."""

        async def outcome() -> Any:
            try:
                return await self._client.gather(futures)
            except (Exception, asyncio.CancelledError) as error:
                return error

        self._last_running = time.monotonic()
        results = wait_for(self._client, outcome(), self._check)
        if not isinstance(results, BaseException):
            return results
        self._session.check()
        if isinstance(results, CancelledError | asyncio.CancelledError):
            raise ClusterError(
                "Part of the data is gone, and Dask cannot compute it again. It was scattered to a "
                "worker that has since been lost, or it is held by another cluster."
            ) from results
        raise results

    def keep_only(self, futures: list[Any]) -> None:
        """Release all the others. Dask still holds those that unfinished tasks need."""
        kept = set(map(id, futures))
        for future in self._futures:
            if id(future) not in kept:
                future.release()
        self._futures = list(futures)

    def close(self) -> None:
        self.keep_only([])

    def _track(self, futures: list[Any]) -> list[Any]:
        self._futures += futures
        return futures

    def _check(self) -> None:
        """A worker that Dask has paused runs no tasks, and may never find the memory to go on."""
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


class _Partitions(NamedTuple):
    """The partitions of one argument, computed on the workers."""

    futures: list[Any]
    starts: Array  # each partition's first row, then the number of rows


def load_arguments(
    session: Session, given: RowArguments, reader: Reader
) -> tuple[PerSlice[RowArguments], PerSlice[int]]:
    """Put a part of the arguments on each worker. Also return where each part's rows start.

    Some arguments may be in memory, or None.
    """
    arguments = given.by_name()
    with closing(Tasks(session)) as tasks:
        computed = _compute(tasks, arguments)
        n_rows = _common_length(arguments, computed)
        _require_same_order(tasks, arguments, computed)
        cuts = _query_starts(tasks, given, reader, computed) if reader.needs_groups else None
        workers, spans = share_out(session, n_rows, cuts)
        assemblies = workers.map(_assemblies, list(computed), spans)
        add_piece = partial(_add_piece, session.lines.session, assemblies.kept.key)
        adding = []
        for address, span in zip(workers.addresses, spans.items.values(), strict=True):
            for name, partitions in computed.items():
                # In order, since scattered writes would leave many huge pages half filled.
                adding += [
                    tasks.submit(add_piece, name, row, piece, workers=[address], priority=-row)
                    for row, piece in _pieces(tasks, partitions, span).items()
                ]
        tasks.keep_only(adding)  # so that Dask frees each partition once it has been copied
        tasks.results(adding)
    others = {name: None if name in computed else value for name, value in arguments.items()}
    sliced = spans.map(lambda span: {name: _rows_of(value, span) for name, value in others.items()})
    return assemblies.map(_finish, sliced, given.suffix), spans.map(attrgetter("start"))


def share_out(
    session: Session, n_rows: int, cuts: Array | None = None
) -> tuple[RemoteSlices[Any], PerSlice[range]]:
    """Return the workers that get any rows, and their even shares, which end at `cuts` if given."""
    ends = np.arange(len(session.workers) + 1) * n_rows // len(session.workers)
    if cuts is not None:
        cuts = np.unique([0, *cuts, n_rows])
        ends = np.array([cuts[abs(cuts - end).argmin()] for end in ends])
    spans = [range(*pair) for pair in pairwise(ends.tolist())]
    return session.workers.only(spans), session.workers.each(spans).only(spans)


def run_starts(values: Any) -> Array:
    """Return the rows whose value is not that of the row before."""
    codes = pd.factorize(np.asarray(values).reshape(-1))[0]  # since pandas.NA cannot be compared
    return np.flatnonzero(np.diff(codes)) + 1


def _compute(tasks: Tasks, arguments: dict[str, Any]) -> dict[str, _Partitions]:
    """In one graph, so that what the collections share is computed once, and in one order."""
    lazy = {name: partitions_of(value) for name, value in arguments.items() if is_collection(value)}
    futures = tasks.compute(list(chain.from_iterable(lazy.values())))
    shapes = tasks.results(tasks.map(shape_of, futures))
    bounds = pairwise(accumulate(map(len, lazy.values()), initial=0))
    computed = {}
    for name, (first, stop) in zip(lazy, bounds, strict=True):
        require_same_columns(shapes[first:stop], name)
        starts = np.cumsum([0, *(shape.n_rows for shape in shapes[first:stop])])
        computed[name] = _Partitions(futures[first:stop], starts)
    return computed


def _require_same_order(
    tasks: Tasks, arguments: dict[str, Any], computed: dict[str, _Partitions]
) -> None:
    digests = {name: digest_of(value) for name, value in arguments.items()}
    for name, partitions in computed.items():
        digests[name] = merge_digests(tasks.results(tasks.map(digest_of, partitions.futures)))
    compare_digests(digests)


def _query_starts(
    tasks: Tasks, given: RowArguments, reader: Reader, computed: dict[str, _Partitions]
) -> Array | None:
    """Return rows at which a query starts, since a slice must end between two queries."""
    is_in_X = given.groups is None and reader.group_column is not None

    def read(value: Any) -> Any:
        return reader.with_groups(RowArguments(value, None)).groups if is_in_X else value

    name = ("X" if is_in_X else "groups") + given.suffix
    if name not in computed:
        value = given.by_name()[name]
        return None if value is None else run_starts(read(value))
    futures, first_rows = computed[name]
    outlines = tasks.results(tasks.map(_outline, futures, read=read))
    cuts = []
    previous = None
    for outline, first_row in zip(outlines, first_rows, strict=False):
        if outline is not None:
            first, last, starts = outline
            if len(run_starts(np.fromiter([previous, first], object))):
                cuts.append(first_row)
            cuts.extend(first_row + starts)
            previous = last
    return np.array(cuts, np.int64)


def _common_length(arguments: dict[str, Any], computed: dict[str, _Partitions]) -> int:
    lengths = {
        name: int(computed[name].starts[-1]) if name in computed else count_rows(value)
        for name, value in arguments.items()
        if not _serves_all_rows(value)
    }
    (first, n_rows), *others = lengths.items()
    if not n_rows:
        raise ValueError(f"{first} is empty: found 0 sample(s) while a minimum of 1 is required.")
    check_shape(n_rows, 1)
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


def _pieces(tasks: Tasks, partitions: _Partitions, span: range) -> dict[int, Any]:
    """Return the pieces of a slice, by their first row in it.

    A partition that two workers share is cut where it is, so that less of it travels.
    """
    pieces = {}
    bounds = pairwise(partitions.starts.tolist())
    for future, (start, stop) in zip(partitions.futures, bounds, strict=True):
        if rows := range(max(span.start, start) - start, min(span.stop, stop) - start):
            piece = future if len(rows) == stop - start else tasks.submit(_rows_of, future, rows)
            pieces[start + rows.start - span.start] = piece
    return pieces


def _assemblies(_: Any, names: list[str], span: range) -> dict[str, Assembly]:
    return {name: Assembly(len(span)) for name in names}


def _add_piece(session: str, key: int, name: str, first_row: int, piece: Any) -> None:
    if assemblies := SESSIONS.get((session, get_worker().address), {}).get(key):
        _return_freed_memory()
        assemblies[name].add(first_row, piece)


def _finish(assemblies: dict[str, Assembly], others: dict[str, Any], suffix: str) -> RowArguments:
    """`others` names every argument in order, and has the values of those that were in memory."""
    _return_freed_memory()
    arguments = others | {name: assembly.finish() for name, assembly in assemblies.items()}
    return RowArguments._make([*arguments.values(), suffix])


def _outline(partition: Any, read: Callable[[Any], Any]) -> tuple[Any, Any, Array] | None:
    """Return a partition's first and last value, and a bounded number of the starts of its runs."""
    if not count_rows(partition):
        return None
    values = np.asarray(read(partition)).reshape(-1)
    starts = run_starts(values)
    return values[0], values[-1], starts[:: len(starts) // _CUTS_PER_PARTITION + 1]


def _return_freed_memory() -> None:
    """Make glibc give back the pages of freed pieces, which a large array would never reuse."""
    with suppress(AttributeError, OSError, TypeError):  # other C libraries lack the function
        ctypes.CDLL(None).malloc_trim(0)
