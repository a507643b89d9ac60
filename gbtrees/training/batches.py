"""A stream's latest rows. They are kept in memory only, so no file or pickle holds them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from gbtrees.training.dataset import Dataset

_MOST_ROWS, _MOST_CELLS = 8_192, 1 << 22
_MOST_BATCHES = 64  # more are joined into one


def join_batches(batches: Sequence[Dataset]) -> Dataset:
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
            own = np.arange(len(part)) if part.groups is None else part.groups
            groups = n_groups + np.unique(own, return_inverse=True)[1]
            parts[i], n_groups = replace(part, groups=groups), groups.max() + 1
    return Dataset.joined(parts)


class RecentRows(NamedTuple):
    """Copies of the latest batches, oldest first. The rows of a group are put side by side."""

    batches: tuple[Dataset, ...] = ()

    @property
    def n_rows(self) -> int:
        return sum(map(len, self.batches))

    def adding(self, batch: Dataset) -> "RecentRows":
        schema = batch.table.schema
        width = len(schema.columns) if batch.table.sparse is None else 1
        room = min(_MOST_ROWS, max(_MOST_CELLS // width, 256))
        units = np.arange(len(batch)) if batch.groups is None else pd.factorize(batch.groups)[0]
        order = np.argsort(units, kind="stable")
        rows, batches = batch.take(order[-room:]), self.batches
        if batches and (len(batches) >= _MOST_BATCHES or batches[0].table.schema is not schema):
            batches = (self.latest(room).recoded(schema),)
        batches = (*batches, replace(rows, table=rows.table.copy()))
        later = np.cumsum([len(one) for one in batches[::-1]])
        return RecentRows(batches[-int(later.searchsorted(room)) - 1 :])

    def latest(self, n_rows: int) -> Dataset:
        """Return up to `n_rows` of the latest rows."""
        later = np.cumsum([len(one) for one in self.batches[::-1]])
        rows = join_batches(self.batches[-int(later.searchsorted(n_rows)) - 1 :])
        return rows if len(rows) <= n_rows else rows.take(np.arange(len(rows) - n_rows, len(rows)))
