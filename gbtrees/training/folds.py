"""Which rows may inform which.

A row must not be predicted, or described, with the help of its own group, its copies or, where time
matters, later rows. `Splitter` knows those, and every division of the rows comes from it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.slices import PerSlice, extremes_over, totals_over
from gbtrees.data.table import Table
from gbtrees.features.edges import SAMPLE_ROWS
from gbtrees.features.kinds.statistic import Stages, stages_of
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import row_hashes
from gbtrees.training.copies import are_many, find_originals, with_copies_marked, with_twins_grouped
from gbtrees.training.dataset import Dataset
from gbtrees.training.sliced_dataset import Selection, SlicedDataset

_ROWS_PER_HASHED_PLACE = 32  # so that no place is empty
_FEWEST_HASHED_ROWS = 8  # a smaller class could be held out whole
# Each split's training rows end at the first of these shares, and its held-out rows at the second.
_FORWARD_SPLITS = ((0.6, 0.85), (0.8, 1.0))
_GAP = 0.01  # of the rows, between the two: a label may look ahead into the next stretch


class Folds(NamedTuple):
    """Rows or whole groups, shuffled so that any run of them is a fair sample."""

    places: PerSlice[Array]  # int: the place of each row or its group; -1 if it is never held out
    n_places: int

    def is_held(self, member: int, n_members: int, fraction: float) -> PerSlice[Array]:
        """Return the mask of one member's held-out rows. Members' hold-outs start evenly apart."""
        n_places, first = self.n_places, member * self.n_places // n_members
        size = min(max(round(fraction * n_places), 1), n_places - 1)
        return self.places.map(lambda places: ((places - first) % n_places < size) & (places >= 0))

    def split(self, member: int, n_members: int, fraction: float) -> tuple[Selection, Selection]:
        """Return one member's training rows and held-out rows."""
        is_held = self.is_held(member, n_members, fraction)
        return is_held.map(np.logical_not).map(_positions), is_held.map(_positions)


@dataclass(frozen=True)
class Splitter:
    """Divides some rows. Groups, copies and twins are kept together by being the rows' groups."""

    data: SlicedDataset
    groups_copies: bool = False  # whether the groups were made of copies

    def with_copies_found(self, may_group: bool = True) -> "Splitter":
        """Return a splitter whose rows know their copies. If those are many, they form groups."""
        data = self.data
        if (originals := find_originals(data)) is None:
            return self
        makes_groups = may_group and not data.has_groups and are_many(data, originals)
        return Splitter(with_copies_marked(data, originals, makes_groups), makes_groups)

    def with_twins_grouped(self) -> "Splitter":
        """Return a splitter that keeps together the weighted rows that count one row's classes."""
        return self if self.data.has_groups else Splitter(with_twins_grouped(self.data))

    def hold_outs(self, key: int) -> Folds:
        """Return folds that keep groups whole, or else spread each class evenly."""
        data = self.data
        if data.has_groups:
            return _folds_of_groups(data, key)
        if len(data) > SAMPLE_ROWS:
            return _folds_by_hash(data, key)
        classes = data.y.join(np.asarray) if data.has_classes else None
        places, n_places = _even_places(len(data), classes, key)
        own = data.spans.map(lambda span: places[span.start : span.stop])
        return Folds(data.parts.map(lambda _, places: places, own), n_places)

    def stages(self, key: int) -> PerSlice[Stages]:
        """Return the order in which rows enter the statistics of categories."""
        return self._hashes(key).map(stages_of)

    def folds(self, n_folds: int, key: int) -> PerSlice[Array]:
        """Return each row's fold, for scores that are learned from the other folds."""
        return self._hashes(key).map(np.remainder, n_folds)

    def forward_splits(self, column: int) -> list[tuple[Array, Array]]:
        """Return positions of rows to train on, and of later ones. No time is on both sides."""
        times, splits = self.data.tables.join(Table.column, column), []
        for first, last in _FORWARD_SPLITS:
            before, start, stop = np.quantile(times, [first - _GAP, first, last], method="lower")
            earlier = np.flatnonzero(times < start if before == start else times <= before)
            later = np.flatnonzero((times >= start) & (times <= stop))
            if len(earlier) and len(later):
                splits.append((earlier, later))
        return splits

    def forward_folds(self, column: int, n_folds: int) -> list[tuple[Array, Array]]:
        """Return folds that each test on a stretch of time, and train on all the rows before it."""
        times = self.data.tables.join(Table.column, column)
        shares = np.arange(1, n_folds + 1) / (n_folds + 1)
        starts = np.unique(np.quantile(times[np.isfinite(times)], shares, method="higher"))
        stretches = np.where(np.isfinite(times), starts.searchsorted(times, "right"), 0)
        folds = ((stretches < k, stretches == k) for k in range(1, len(starts) + 1))
        return [
            (np.flatnonzero(train), np.flatnonzero(test)) for train, test in folds if train.any()
        ]

    def copies_for_folds(self, n_folds: int) -> Array | None:
        """Return a number for each row that its copies share, if many rows have copies."""
        originals = find_originals(self.data)
        if originals is None or not are_many(self.data, originals) or len(set(originals)) < n_folds:
            return None
        return originals

    def _hashes(self, key: int) -> PerSlice[Array]:
        return self.data.parts.map(_hash_units, self.data.spans, key)


def _hash_units(part: Dataset, span: range, key: int) -> Array:
    """Return random bits for each row, which the rows of a group share."""
    if part.groups is None:
        return row_hashes(key, len(span), span.start)
    return np.asarray(row_hashes(key, part.groups.max() + 1)[part.groups])


def _even_places(n_rows: int, classes: Array | None, key: int) -> tuple[Array, int]:
    order = np.argsort(row_hashes(key, n_rows))
    if classes is None:
        return _ranks(order), n_rows
    order = order[np.argsort(classes[order], kind="stable")]
    sizes = np.bincount(classes)
    size, first = np.repeat(sizes, sizes), np.repeat(np.cumsum(sizes) - sizes, sizes)
    # A class with a single row would be unknown to the member that held it out.
    position = np.where(size > 1, (np.arange(n_rows) - first + 0.5) / size, -1)
    n_kept = int((size == 1).sum())
    places = _ranks(order[np.argsort(position, kind="stable")]) - n_kept
    return np.maximum(places, -1), n_rows - n_kept


def _folds_by_hash(data: SlicedDataset, key: int) -> Folds:
    n_places = len(data) // _ROWS_PER_HASHED_PLACE
    is_rare = totals_over(data.y, None) < _FEWEST_HASHED_ROWS if data.has_classes else None

    def places_of(y: Array, span: range) -> Array:
        places = (row_hashes(key, len(span), span.start) % n_places).astype(np.int32)
        return places if is_rare is None else np.where(is_rare[y], -1, places)

    return Folds(data.y.map(places_of, data.spans), n_places)


def _folds_of_groups(data: SlicedDataset, key: int) -> Folds:
    """A group that has most of the rows, or the whole of a class, is too dear to hold out."""
    groups = data.parts.map(lambda part: part.groups)
    sizes = totals_over(groups, None)
    is_kept = 3 * sizes > 2 * len(data)
    if data.has_classes:
        n_classes = int(extremes_over(data.y)[1]) + 1
        lowest, highest = np.stack(data.parts.collect(_group_ranges, n_classes), axis=1)
        lowest, highest = lowest.min(axis=0), highest.max(axis=0)
        is_kept[lowest[lowest == highest]] = True
    is_kept, places = is_kept[sizes > 0], np.full(len(sizes), -1)
    order = np.lexsort((row_hashes(key, len(is_kept)), ~is_kept))
    places[sizes > 0] = np.maximum(_ranks(order) - is_kept.sum(), -1)
    return Folds(groups.map(lambda own: places[own]), int((~is_kept).sum()))


def _group_ranges(part: Any, n_classes: int) -> Array:
    """Return the lowest and the highest group of each class."""
    lowest, highest = ranges = np.repeat([[np.iinfo(np.int64).max], [-1]], n_classes, axis=1)
    np.minimum.at(lowest, part.y, part.groups)
    np.maximum.at(highest, part.y, part.groups)
    return ranges


def _positions(mask: Array) -> Array:
    return np.flatnonzero(mask).astype(np.int32)  # they are held for a whole fit


def _ranks(order: Array) -> Array:
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    return ranks
