"""Which rows may inform which. Every hold-out, fold and stage comes from here.

A row must not be predicted, or described, with the help of its own group, its copies or, where time
matters, later rows. Copies are kept together by becoming the rows' groups, so that any sample of
the rows still knows them.
"""

from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from gbtrees.data.slices import PerSlice, extremes_over, totals_over
from gbtrees.features.block import Selection
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import derive_key, row_hashes
from gbtrees.training.dataset import Dataset, Part, PreparedData
from gbtrees.training.duplicates import group_copies
from gbtrees.training.plan import Preparation
from gbtrees.training.tuning import Tuning


class Folds(NamedTuple):
    """Rows or whole groups, shuffled so that any run of them is a fair sample.

    A *place* is a position in that order, and each member holds out one run of places. Unlike the
    folds of cross-validation, these may overlap, and need not cover the rows.
    """

    places: PerSlice[Array]  # int: the place of each row or its group; -1 if it is never held out
    n_places: int

    def is_held(self, member: int, n_members: int, fraction: float) -> PerSlice[Array]:
        """Return the mask of one member's held-out rows. Members' hold-outs start evenly apart."""
        n_places = self.n_places
        first = member * n_places // n_members
        size = min(max(round(fraction * n_places), 1), n_places - 1)
        return self.places.map(lambda places: ((places - first) % n_places < size) & (places >= 0))

    def split(self, member: int, n_members: int, fraction: float) -> tuple[Selection, Selection]:
        """Return one member's training rows and held-out rows."""
        is_held = self.is_held(member, n_members, fraction)
        return is_held.map(np.logical_not).map(_positions), is_held.map(_positions)


class Splits(NamedTuple):
    """How the rows of one fit are divided."""

    folds: Folds | None  # None unless members are to hold rows out
    groups_copies: bool  # whether the rows' groups were made of copies


def find_splits(data: PreparedData, preparation: Preparation) -> tuple[PreparedData, Splits]:
    """Return the data, in which copies of a row may now be a group, and its splits."""
    rows = data.rows
    if preparation.groups_copies:
        rows = group_copies(rows, preparation.tuning)
    folds = None
    if preparation.holds_out:
        folds = hold_outs(rows, derive_key(preparation.seed, "folds"), preparation.tuning)
    groups_copies = rows.has_groups and not data.rows.has_groups
    return replace(data, rows=rows), Splits(folds, groups_copies)


def hold_outs(data: Dataset, key: int, tuning: Tuning) -> Folds:
    """Return folds that keep groups whole, or else spread each class evenly."""
    if data.has_groups:
        return _folds_of_groups(data, key)
    if len(data) > tuning.samples.huge:
        return _folds_by_hash(data, key, tuning)
    classes = data.gather_array("y") if data.has_classes else None
    places, n_places = _even_places(len(data), classes, key)
    return Folds(data.parts.map(lambda _, places: places, data.share_out(places)), n_places)


def group_hashes(data: Dataset, key: int, by_row: bool = False) -> PerSlice[Array]:
    """Return random bits for each row, which the rows of a group share, unless `by_row`."""

    def hash_part(part: Part, span: range) -> Array:
        if part.groups is None or by_row:
            return row_hashes(key, len(span), span.start)
        return np.asarray(row_hashes(key, part.groups.max() + 1)[part.groups])

    return data.parts.map(hash_part, data.spans)


def _even_places(n_rows: int, classes: Array | None, key: int) -> tuple[Array, int]:
    order = np.argsort(row_hashes(key, n_rows))
    if classes is None:
        return _ranks(order), n_rows
    order = order[np.argsort(classes[order], kind="stable")]
    sizes = np.bincount(classes)
    size = np.repeat(sizes, sizes)
    first = np.repeat(np.cumsum(sizes) - sizes, sizes)
    # A class with a single row would be unknown to the member that held it out.
    position = np.where(size > 1, (np.arange(n_rows) - first + 0.5) / size, -1)
    n_kept = int((size == 1).sum())
    places = _ranks(order[np.argsort(position, kind="stable")]) - n_kept
    return np.maximum(places, -1), n_rows - n_kept


def _folds_by_hash(data: Dataset, key: int, tuning: Tuning) -> Folds:
    n_places = len(data) // tuning.splits.rows_per_hashed_place
    is_rare = None
    if data.has_classes:
        is_rare = totals_over(data.y, None) < tuning.splits.fewest_hashed_rows

    def places_of(y: Array, span: range) -> Array:
        places = (row_hashes(key, len(span), span.start) % n_places).astype(np.int32)
        return places if is_rare is None else np.where(is_rare[y], -1, places)

    return Folds(data.y.map(places_of, data.spans), n_places)


def _folds_of_groups(data: Dataset, key: int) -> Folds:
    """A group that has most of the rows, or the whole of a class, is too dear to hold out."""
    groups = data.parts.map(attrgetter("groups"))
    sizes = totals_over(groups, None)
    is_kept = 3 * sizes > 2 * len(data)
    if data.has_classes:
        n_classes = int(extremes_over(data.y)[1]) + 1
        ranges = np.array(groups.collect(_group_ranges, data.y, n_classes))
        lowest = ranges[:, 0].min(axis=0)
        is_kept[lowest[lowest == ranges[:, 1].max(axis=0)]] = True
    is_kept = is_kept[sizes > 0]
    order = np.lexsort((row_hashes(key, len(is_kept)), ~is_kept))
    places = np.full(len(sizes), -1)
    places[sizes > 0] = np.maximum(_ranks(order) - is_kept.sum(), -1)
    return Folds(groups.map(lambda part_groups: places[part_groups]), int((~is_kept).sum()))


def _group_ranges(groups: Array, classes: Array, n_classes: int) -> Array:
    """Return the lowest and the highest group of each class."""
    ranges = np.repeat([[np.iinfo(np.int64).max], [-1]], n_classes, axis=1)
    np.minimum.at(ranges[0], classes, groups)
    np.maximum.at(ranges[1], classes, groups)
    return ranges


def _positions(mask: Array) -> Array:
    return np.flatnonzero(mask).astype(np.int32)  # they are held for a whole fit


def _ranks(order: Array) -> Array:
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    return ranks
