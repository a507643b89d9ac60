"""Which rows each bag member holds out to stop on."""

from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.edges import SAMPLE_ROWS
from gbtrees.data.reductions import extremes_over, totals_over
from gbtrees.data.slices import Slices
from gbtrees.ops.buckets import Array
from gbtrees.ops.randomness import row_hashes
from gbtrees.training.sliced import Selection, Sliced

_ROWS_PER_HASHED_PLACE = 32  # so that no place is empty
_FEWEST_HASHED_ROWS = 8  # a smaller class could be held out whole


class Deal(NamedTuple):
    """Rows or whole groups, shuffled so that any run of them is a fair sample."""

    places: Slices[Array]  # int: the place of each row or its group; -1 if it is never held out
    n_places: int

    def is_held(self, member: int, n_members: int, fraction: float) -> Slices[Array]:
        """The mask of one member's held-out rows. Members' hold-outs start evenly apart."""
        n_places, first = self.n_places, member * self.n_places // n_members
        size = min(max(round(fraction * n_places), 1), n_places - 1)
        return self.places.map(lambda places: ((places - first) % n_places < size) & (places >= 0))

    def split(self, member: int, n_members: int, fraction: float) -> tuple[Selection, Selection]:
        """One member's training rows and held-out rows."""
        is_held = self.is_held(member, n_members, fraction)
        return is_held.map(lambda mask: np.flatnonzero(~mask)), is_held.map(np.flatnonzero)


def deal(data: Sliced, key: int) -> Deal:
    """Keep groups whole, or else spread each class evenly. Among many rows, chance does that."""
    if data.has_groups:
        return _deal_groups(data, key)
    if len(data) > SAMPLE_ROWS:
        return _deal_by_hash(data, key)
    classes = data.y.join(np.asarray) if data.has_classes else None
    places, n_places = _deal_evenly(len(data), classes, key)
    own = data.spans.map(lambda span: places[span.start : span.stop])
    return Deal(data.parts.map(lambda _, places: places, own), n_places)


def _deal_evenly(n_rows: int, classes: Array | None, key: int) -> tuple[Array, int]:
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


def _deal_by_hash(data: Sliced, key: int) -> Deal:
    n_places = len(data) // _ROWS_PER_HASHED_PLACE
    is_rare = totals_over(data.y, None) < _FEWEST_HASHED_ROWS if data.has_classes else None

    def places_of(y: Array, span: range) -> Array:
        places = (row_hashes(key, len(span), span.start) % n_places).astype(np.int32)
        return places if is_rare is None else np.where(is_rare[y], -1, places)

    return Deal(data.y.map(places_of, data.spans), n_places)


def _deal_groups(data: Sliced, key: int) -> Deal:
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
    return Deal(groups.map(lambda own: places[own]), int((~is_kept).sum()))


def _group_ranges(part: Any, n_classes: int) -> Array:
    """The lowest and the highest group of each class."""
    lowest, highest = ranges = np.repeat([[np.iinfo(np.int64).max], [-1]], n_classes, axis=1)
    np.minimum.at(lowest, part.y, part.groups)
    np.maximum.at(highest, part.y, part.groups)
    return ranges


def _ranks(order: Array) -> Array:
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    return ranks
