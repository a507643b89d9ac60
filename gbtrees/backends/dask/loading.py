"""From Dask collections to one slice of the rows on each worker. No partition comes to the client.

However each argument is partitioned, all are cut at the same rows, into even slices.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import pairwise
from numbers import Real
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from distributed import get_worker
from scipy import sparse
from sklearn.utils import _safe_indexing

from gbtrees.backends.dask.assembly import Assembly, return_freed_memory
from gbtrees.backends.dask.backend import Session
from gbtrees.backends.dask.futures import Tasks
from gbtrees.backends.dask.partitions import (
    count_rows,
    heading_of,
    is_collection,
    partitions_of,
    require_same_columns,
)
from gbtrees.backends.dask.remote import RemoteSlices
from gbtrees.backends.dask.wire import SESSIONS
from gbtrees.data.inputs.arguments import Reader, RowArguments
from gbtrees.data.inputs.row_order import compare_digests, digest_of, merge_digests
from gbtrees.data.limits import check_shape
from gbtrees.data.slices import PerSlice
from gbtrees.ops.arrays import Array

_CUTS_PER_PARTITION = 1024


class Runs(NamedTuple):
    """Slices must end between two runs of equal values: those that `read` finds in `argument`."""

    argument: str
    read: Callable[[Any], Any]


class _Computed(NamedTuple):
    futures: list[Any]
    starts: Array  # each partition's first row, then the number of rows


def load(
    session: Session, arguments: dict[str, Any], runs: Runs | None = None
) -> tuple[RemoteSlices[dict[str, Any]], PerSlice[range]]:
    """Return each worker's rows of `arguments`, and their positions.

    Some may be in memory, or None.
    """
    with closing(Tasks(session)) as tasks:
        computed = _compute(tasks, {n: a for n, a in arguments.items() if is_collection(a)})
        n_rows = _common_length(arguments, computed)
        _require_same_order(tasks, arguments, computed)
        cuts = None if runs is None else _cuts(tasks, runs, arguments, computed)
        workers, spans = share_out(session, n_rows, cuts)
        assemblies = workers.map(_assemblies, list(computed), spans)
        place, adding = (session.lines.session, assemblies.kept.key), []
        for address, span in zip(workers.addresses, spans.items.values(), strict=True):
            for name, own in computed.items():
                for row, piece in _pieces(tasks, own, span).items():
                    # In order, since scattered writes would leave many huge pages half filled.
                    where = {"workers": [address], "priority": -row}
                    adding.append(tasks.submit(_add_piece, *place, name, row, piece, **where))
        tasks.keep_only(adding)  # so that Dask frees each partition once it has been copied
        tasks.results(adding)
    in_memory = {name: value for name, value in arguments.items() if name not in computed}
    others = spans.map(lambda span: {n: _rows_of(value, span) for n, value in in_memory.items()})
    return assemblies.map(_finished, others), spans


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


def _compute(tasks: Tasks, collections: dict[str, Any]) -> dict[str, _Computed]:
    """In one graph, so that what the collections share is computed once, and in one order."""
    lazy = {name: partitions_of(collection) for name, collection in collections.items()}
    futures = tasks.compute([one for own in lazy.values() for one in own])
    headings, computed = tasks.results(tasks.map(heading_of, futures)), {}
    for name, ends in zip(lazy, pairwise(np.cumsum([0, *map(len, lazy.values())])), strict=True):
        own = slice(*ends)
        require_same_columns(headings[own], name)
        computed[name] = _Computed(futures[own], np.cumsum([0, *(n for n, _ in headings[own])]))
    return computed


def _require_same_order(
    tasks: Tasks, arguments: dict[str, Any], computed: dict[str, _Computed]
) -> None:
    digests = {name: digest_of(value) for name, value in arguments.items()}
    for name, own in computed.items():
        digests[name] = merge_digests(tasks.results(tasks.map(digest_of, own.futures)))
    compare_digests(digests)


def _cuts(
    tasks: Tasks, runs: Runs, arguments: dict[str, Any], computed: dict[str, _Computed]
) -> Array | None:
    if (own := computed.get(runs.argument)) is not None:
        outlines = tasks.results(tasks.map(_outline, own.futures, read=runs.read))
        return _run_starts(outlines, own.starts)
    given = arguments[runs.argument]
    return None if given is None else run_starts(runs.read(given))


def _common_length(arguments: dict[str, Any], computed: dict[str, _Computed]) -> int:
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


def _pieces(tasks: Tasks, collection: _Computed, span: range) -> dict[int, Any]:
    """Return the pieces of a slice, by their first row in it.

    A partition that two workers share is cut where it is, so that less of it travels.
    """
    pieces = {}
    for future, ends in zip(collection.futures, pairwise(collection.starts.tolist()), strict=True):
        own = range(max(span.start, ends[0]) - ends[0], min(span.stop, ends[1]) - ends[0])
        if own:
            is_whole = len(own) == ends[1] - ends[0]
            piece = future if is_whole else tasks.submit(_rows_of, future, own)
            pieces[ends[0] + own.start - span.start] = piece
    return pieces


def _assemblies(_: Any, names: list[str], span: range) -> dict[str, Assembly]:
    return {name: Assembly(len(span)) for name in names}


def _add_piece(session: str, key: int, name: str, first_row: int, piece: Any) -> None:
    if assemblies := SESSIONS.get((session, get_worker().address), {}).get(key):
        return_freed_memory()
        assemblies[name].add(first_row, piece)


def _finished(assemblies: dict[str, Assembly], others: dict[str, Any]) -> dict[str, Any]:
    return_freed_memory()
    return {name: assembly.finish() for name, assembly in assemblies.items()} | others


def _outline(partition: Any, read: Callable[[Any], Any]) -> tuple[Any, Any, Array] | None:
    """Return a partition's first and last value, and a bounded number of the starts of its runs."""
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
            cuts += [start] * len(run_starts(np.fromiter([previous, first], object))) + list(
                start + own
            )
            previous = last
    return np.array(cuts, np.int64)


def load_arguments(
    session: Session, given: RowArguments, reader: Reader
) -> tuple[PerSlice[RowArguments], PerSlice[int]]:
    """Put a part of the arguments on each worker. Also return where each part's rows start."""
    queries = None
    if reader.needs_groups and (given.groups is not None or reader.group_column is None):
        queries = Runs(f"groups{given.suffix}", np.asarray)
    elif reader.needs_groups:
        queries = Runs(
            f"X{given.suffix}", lambda X: reader.with_groups(RowArguments(X, None)).groups
        )
    loaded, spans = load(session, given.by_name(), queries)
    names, suffix = list(given.by_name()), given.suffix
    parts = loaded.map(lambda own: RowArguments._make([*map(own.get, names), suffix]))
    return parts, spans.map(attrgetter("start"))
