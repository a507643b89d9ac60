"""Which rows each bag member holds out to stop on."""

from typing import NamedTuple

import numpy as np

from gbtrees.ops.buckets import Array
from gbtrees.ops.randomness import row_hashes
from gbtrees.training.dataset import Dataset


class Deal(NamedTuple):
    """Rows or whole groups, shuffled so that any run of them is a fair sample."""

    places: Array  # int [n_rows]: the place of the row or its group; -1 if it is never held out
    n_places: int

    def is_held(self, member: int, n_members: int, fraction: float) -> Array:
        """The mask of one member's held-out rows. Members' hold-outs start evenly apart."""
        size = min(max(round(fraction * self.n_places), 1), self.n_places - 1)
        offsets = (self.places - member * self.n_places // n_members) % self.n_places
        return (offsets < size) & (self.places >= 0)

    def split(self, member: int, n_members: int, fraction: float) -> tuple[Array, Array]:
        """One member's training rows and held-out rows."""
        is_held = self.is_held(member, n_members, fraction)
        return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def deal(data: Dataset, key: int) -> Deal:
    """Keep groups whole, or else spread each class evenly."""
    n_rows, groups, classes = len(data), data.groups, data.y if data.y.dtype.kind == "i" else None
    if groups is not None:
        return _deal_groups(np.unique(groups, return_inverse=True)[1], classes, key)
    order = np.argsort(row_hashes(key, n_rows))
    if classes is None:
        return Deal(_ranks(order), n_rows)
    order = order[np.argsort(classes[order], kind="stable")]
    sizes = np.bincount(classes)
    size, first = np.repeat(sizes, sizes), np.repeat(np.cumsum(sizes) - sizes, sizes)
    # A class with a single row would be unknown to the member that held it out.
    position = np.where(size > 1, (np.arange(n_rows) - first + 0.5) / size, -1)
    n_kept = int((size == 1).sum())
    places = _ranks(order[np.argsort(position, kind="stable")]) - n_kept
    return Deal(np.maximum(places, -1), n_rows - n_kept)


def _deal_groups(groups: Array, classes: Array | None, key: int) -> Deal:
    """A group that has most of the rows, or the whole of a class, is too dear to hold out."""
    sizes = np.bincount(groups)
    is_kept = 3 * sizes > 2 * len(groups)
    if classes is not None:
        some_group = np.zeros(classes.max() + 1, np.int64)
        some_group[classes] = groups
        is_spread = np.bincount(classes, groups != some_group[classes]) > 0
        is_kept[some_group[~is_spread & (np.bincount(classes) > 0)]] = True
    places = _ranks(np.lexsort((row_hashes(key, len(sizes)), ~is_kept))) - is_kept.sum()
    return Deal(np.maximum(places, -1)[groups], int((~is_kept).sum()))


def _ranks(order: Array) -> Array:
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    return ranks
