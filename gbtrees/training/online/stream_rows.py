"""What a stream keeps in memory only: its latest rows, and those whose new levels wait to enter.

As in `fit`, a level needs a second row before it is stored. Its first row *waits* in memory, where
no file or pickle sees it, and is trained on again beside the second. Only the latest rows wait, so
a column of ids makes nothing grow.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd

from gbtrees.data.schema import UNSEEN
from gbtrees.data.slices import PerSlice, supported
from gbtrees.ops.arrays import Array
from gbtrees.training.dataset import Part

_MOST_ROWS, _MOST_CELLS = 8_192, 1 << 22
_MOST_BATCHES = 64  # more are joined into one

_MOST_WAITING = 1_000  # levels, in each column


def join_batches(batches: Sequence[Part]) -> Part:
    """Join rows of one schema, although not every batch may have weights, groups or offsets.

    No group spans two batches.
    """
    parts = [replace(part, is_repeat=None) for part in batches]
    if any(part.weights is not None for part in parts):
        parts = [replace(p, weights=np.ones(len(p))) if p.weights is None else p for p in parts]
    if width := max(0 if part.offsets is None else part.offsets.shape[1] for part in parts):
        for i, part in enumerate(parts):
            offsets = np.zeros((len(part), width)) + (0 if part.offsets is None else part.offsets)
            parts[i] = replace(part, offsets=offsets)
    if any(part.groups is not None for part in parts):
        n_groups = 0
        for i, part in enumerate(parts):
            ids = np.arange(len(part)) if part.groups is None else part.groups
            groups = n_groups + np.unique(ids, return_inverse=True)[1]
            parts[i], n_groups = replace(part, groups=groups), groups.max() + 1
    return Part.joined(parts)


class RecentRows(NamedTuple):
    """Copies of the latest batches, oldest first. The rows of a group are put side by side."""

    batches: tuple[Part, ...] = ()
    n_since_fit: int = 0  # the rows that have been added, whether or not they are still here

    @property
    def n_rows(self) -> int:
        return sum(map(len, self.batches))

    def adding(self, batch: Part) -> "RecentRows":
        schema = batch.table.schema
        width = len(schema.columns) if batch.table.sparse is None else 1
        room = min(_MOST_ROWS, max(_MOST_CELLS // width, 256))
        units = np.arange(len(batch)) if batch.groups is None else pd.factorize(batch.groups)[0]
        order = np.argsort(units, kind="stable")
        rows = batch.take(order[-room:])
        batches = self.batches
        if batches and (len(batches) >= _MOST_BATCHES or batches[0].table.schema is not schema):
            batches = (self.latest(room).recoded(schema),)
        batches = (*batches, replace(rows, table=rows.table.copy()))
        later = np.cumsum([len(part) for part in batches[::-1]])
        return RecentRows(
            batches[-int(later.searchsorted(room)) - 1 :], self.n_since_fit + len(batch)
        )

    def latest(self, n_rows: int) -> Part:
        """Return up to `n_rows` of the latest rows."""
        later = np.cumsum([len(part) for part in self.batches[::-1]])
        rows = join_batches(self.batches[-int(later.searchsorted(n_rows)) - 1 :])
        return rows if len(rows) <= n_rows else rows.take(np.arange(len(rows) - n_rows, len(rows)))


class WaitingRow(NamedTuple):
    """The first row of a level."""

    rows: Part  # a copy of the rows that wait from one batch
    position: int


Levels = Mapping[int, Sequence[str]]  # by column
Waiting = Mapping[int, Mapping[str, WaitingRow]]  # by column and level, the oldest first


class Admission(NamedTuple):
    """What becomes of a batch's new levels."""

    levels: Levels  # those that enter the model
    data: Part  # the batch, then the rows that waited for those levels
    waiting: Waiting


def admit(batch: Part, new_levels: Levels, waiting: Waiting) -> Admission:
    """Decide on the `new_levels`, which the schema of `batch` has and the model does not."""
    data = join_batches([batch, *_recall(batch, new_levels, waiting)])
    weights = None if data.support_weights is None else PerSlice.of(data.support_weights)
    admitted = {}
    lone_rows = {}
    is_trained = np.arange(len(data)) < len(batch)
    for j, levels in new_levels.items():
        column = batch.table.schema.columns[j]
        places = (data.table.column(j) - UNSEEN).astype(np.intp)
        new_places = np.array([column.level_codes[level] for level in levels]) + 2
        is_admitted = supported(PerSlice.of(places), weights, len(column.levels) + 2)[new_places]
        admitted[j] = list(compress(levels, is_admitted))
        is_trained |= np.isin(places, new_places[is_admitted])
        is_lone = np.isin(places[: len(batch)], new_places[~is_admitted])
        is_lone &= True if batch.weights is None else batch.weights > 0
        rows = np.flatnonzero(is_lone)[-_MOST_WAITING:]
        firsts = np.sort(rows[np.unique(places[rows], return_index=True)[1]])
        lone_rows[j] = {column.levels[places[row] - 2]: row for row in firsts.tolist()}
    trained = batch if is_trained.sum() == len(batch) else data.take(np.flatnonzero(is_trained))
    return Admission(admitted, trained, _updated(waiting, admitted, lone_rows, batch))


def _recall(batch: Part, new_levels: Levels, waiting: Waiting) -> list[Part]:
    """Return the waiting rows of the new levels, except those that the batch merely repeats."""
    schema = batch.table.schema
    sources = {}
    # For each waiting row, the first row of the batch that shares a new level with it.
    partners: dict[int, dict[int, int]] = defaultdict(dict)
    for j, levels in new_levels.items():
        is_counted = True if batch.weights is None else batch.weights > 0
        counted = np.where(is_counted, batch.table.column(j), UNSEEN)
        codes, first_rows = np.unique(counted, return_index=True)
        for level in (level for level in levels if level in waiting.get(j, ())):
            rows, position = waiting[j][level]
            partner = first_rows[codes.searchsorted(schema.columns[j].level_codes[level])]
            sources[id(rows)] = rows
            partners[id(rows)][position] = partner
    recalled = []
    for key, pairs in partners.items():
        earlier = sources[key].take(np.array([*pairs])).recoded(schema)
        is_repeated = _are_equal(earlier, batch.take(np.array([*pairs.values()])))
        if not is_repeated.all():
            recalled.append(earlier.take(np.flatnonzero(~is_repeated)))
    return recalled


def _are_equal(first: Part, second: Part) -> Array:
    """Return whether each pair of rows has the same cells and target, as in a second epoch."""
    a, b = (np.vstack([rows.table.block(slice(None)), rows.y.T]) for rows in (first, second))
    return ((a == b) | (np.isnan(a) & np.isnan(b))).all(axis=0)


def _updated(
    waiting: Waiting, admitted: Levels, lone_rows: dict[int, dict[str, int]], batch: Part
) -> Waiting:
    """Return what waits after `batch`, whose `lone_rows` are given by column and level."""
    chosen = np.unique([row for rows in lone_rows.values() for row in rows.values()])
    copies = _detached(batch.take(chosen)) if len(chosen) else batch
    updated = dict(waiting)
    for j, rows in lone_rows.items():
        leaving = {*admitted[j], *rows}
        kept = [pair for pair in waiting.get(j, {}).items() if pair[0] not in leaving]
        positions = chosen.searchsorted([*rows.values()]).tolist()
        kept += [(level, WaitingRow(copies, i)) for level, i in zip(rows, positions, strict=True)]
        updated[j] = dict(kept[-_MOST_WAITING:])
    return updated


def _detached(rows: Part) -> Part:
    """Return a copy that refers neither to the user's data nor to the model's lists of levels."""
    table = rows.table.copy()
    columns = {}
    for j, column in enumerate(table.schema.columns):
        if column.levels:
            codes = np.unique(table.column(j)).astype(np.intp)
            columns[j] = replace(column, levels=tuple(column.levels[c] for c in codes[codes >= 0]))
    return replace(rows, table=table.recoded(table.schema.with_columns(columns)))


class StreamRows(NamedTuple):
    """The rows of a stream that a model keeps in memory, and never stores."""

    every_row: RecentRows | None = None  # of a stream that began small, while there is room
    waiting: Waiting = {}  # noqa: RUF012
