"""Sums of the targets by level, for one category or a combination of several.

A training row must not see its own target. Rows are therefore dealt into random *stages*, and a
row is described by the rows of earlier stages only. Each stage's sums are integers, so they merge
across slices of the rows.
"""

from operator import attrgetter, getitem
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.libraries import pd
from gbtrees.data.schema import Schema
from gbtrees.data.slices import PerSlice, mean_over, supported
from gbtrees.data.table import Table
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.threads import chunks_of
from gbtrees.ops.sums import ordered_means

MAX_KEYS = 2**62
BLANK_CODE = -(2.0**63)  # the key of a blank among whole numbers, each of which is its own key

_SUMS_AT_ONCE = 1 << 22  # that all the slices together send for a batch of stages


def key_factors(schema: Schema, columns: tuple[int, ...]) -> list[int]:
    """Return what each column's code + 1 is multiplied by in a key, and then the number of keys."""
    factors = [1]
    for column in columns:
        factors.append(factors[-1] * (len(schema.columns[column].levels) + 1))
    return factors


class Levels(NamedTuple):
    """The level of each row. A *key* is the codes of a row's columns, as one number."""

    keys: Array  # int64, ascending
    places: PerSlice[Array]  # int32: each row's place among the keys; past the end if it is unseen

    def among(self, keys: Array) -> "Levels":
        """Return the same rows, placed among other keys. A row whose key is not there is unseen."""
        if np.array_equal(keys, self.keys):
            return self
        return Levels(keys, self.places.map(_move_places, self.keys, keys))

    def supported(self, weights: PerSlice[Array] | None) -> Array:
        """Return whether each key has enough rows for its statistics to be stored."""
        return supported(self.places, weights, len(self.keys) + 1)[:-1]

    def pooled(self, weights: PerSlice[Array] | None, lists_every_key: bool) -> "Levels":
        """Return the same rows, with those of every unsupported key made unseen."""
        kept = self.among(self.keys[self.supported(weights)])
        if lists_every_key:
            return kept.among(self.keys)
        if not len(kept.keys):  # the kernel's search needs at least one
            return kept.among(np.zeros(1, np.int64))
        return kept


def find_levels(tables: PerSlice[Table], columns: tuple[int, ...]) -> Levels:
    """Return the levels that some `columns` have together."""
    by_slice = tables.map(levels_of, columns)
    keys_by_slice: list[Any] = by_slice.collect(getitem, 0)
    keys = np.unique(np.concatenate(keys_by_slice)) if len(tables) > 1 else keys_by_slice[0]
    return Levels(keys, by_slice.map(lambda levels: _move_places(levels[1], levels[0], keys)))


def levels_of(table: Table, columns: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the keys of one table's levels, and its rows' places among them."""
    if table.schema.columns[columns[0]].kind == "number":
        values = np.nan_to_num(table.column(columns[0]), nan=BLANK_CODE).clip(BLANK_CODE, MAX_KEYS)
        places, keys = pd.factorize(values.astype(np.int64), sort=True)
        return keys, places.astype(np.int32)
    *factors, n_possible = key_factors(table.schema, columns)
    row_keys = np.zeros(table.n_rows, np.int64)
    is_unseen = np.zeros(table.n_rows, bool)
    for column, factor in zip(columns, factors, strict=True):
        digits = table.column(column).astype(np.int64) + 1
        row_keys += digits * factor
        is_unseen |= digits < 0
    row_keys[is_unseen] = 0
    if len(columns) == 1:
        keys = np.arange(n_possible)
        places = row_keys
    else:
        places, keys = pd.factorize(row_keys, sort=True)
    places[is_unseen] = len(keys)
    return keys, places.astype(np.int32)


def _move_places(places: Array, keys: Array, new_keys: Array) -> Array:
    if np.array_equal(keys, new_keys):
        return places
    moves = new_keys.searchsorted(keys)
    moves[np.append(new_keys, -1)[moves] != keys] = len(new_keys)
    return np.append(moves, len(new_keys)).astype(np.int32)[places]


class Stages(NamedTuple):
    """The order in which one slice's rows enter the sums."""

    order: Array  # the rows, stage by stage
    ends: Array  # of each stage in `order`


def stages_of(hashes: Array, n_stages: int) -> Stages:
    """Put rows into stages by their random bits. Rows with equal bits never see one another."""
    # Early stages are short, since their rows know least and learn most from each new row.
    stages = (np.cbrt(hashes / 2**32) * n_stages).astype(np.uint8)
    ends = np.cumsum(np.bincount(stages, minlength=n_stages))
    return Stages(np.argsort(stages, kind="stable"), ends)


class LevelTargets:
    """What is averaged by level: float32 `values` ``[statistic, row]``, under float32 `weights`."""

    def __init__(self, values: PerSlice[Array], weights: PerSlice[Array] | None) -> None:
        n_statistics = values.collect(len)[0]
        self.means = np.array(
            [mean_over(values.map(getitem, k), weights) for k in range(n_statistics)]
        )
        self.values = values
        self.weights = weights or values.map(lambda targets: np.ones(targets.shape[1], np.float32))

    def sum_by_level(self, levels: Levels) -> Array:
        """Return int64 ``[statistic, level, 2]``: the sums of weighted targets and of weights."""
        stages = levels.places.map(
            lambda places: Stages(np.arange(len(places)), np.array([len(places)]))
        )
        rows = levels.places.map(
            _StagedRows, self.values, self.weights, stages, 0 * self.means, 1.0
        )
        return np.sum(rows.collect(_StagedRows.add, slice(0, 1), len(levels.keys)), axis=0)[0]

    def average_in_stages(
        self, levels: Levels, stages: PerSlice[Stages], prior_weight: float
    ) -> tuple[Array, PerSlice[Array]]:
        """Return the sums by level, and each row's means over the rows of earlier stages.

        The means are ``[1 + statistic, row]``. The first line is left for the caller to fill.
        """
        rows = levels.places.map(
            _StagedRows, self.values, self.weights, stages, self.means, prior_weight
        )
        n_stages = stages.collect(lambda slice_stages: len(slice_stages.ends))[0]
        sums = np.zeros((len(self.means), len(levels.keys) + 1, 2), np.int64)
        if len(rows) == 1:  # no other slice adds to the sums between two stages
            (sums,) = rows.collect(_StagedRows.describe, slice(0, n_stages), sums)
        else:
            for batch in chunks_of(n_stages, max(_SUMS_AT_ONCE // (sums.size * len(rows)), 1)):
                added = np.sum(rows.collect(_StagedRows.add, batch, len(levels.keys)), axis=0)
                running = np.cumsum([sums, *added], axis=0)
                rows.collect(_StagedRows.describe_each, batch, running[:-1])
                sums = running[-1]
        return sums, rows.map(attrgetter("means"))


class _StagedRows:
    """One slice's rows, which stay on their worker between the batches of stages."""

    def __init__(
        self,
        places: Array,
        targets: Array,
        weights: Array,
        stages: Stages,
        priors: Array,
        prior_weight: float,
    ) -> None:
        self._places = places
        self._targets = targets
        self._weights = weights
        self._stages = stages
        self._priors = priors
        self._prior_weight = prior_weight
        self.means = np.empty((1 + len(targets), len(places)))

    def describe(self, stages: slice, sums: Array) -> Array:
        """Give the rows of `stages` their means, from the `sums` before them, and add them in."""
        start = self._stages.ends[stages.start - 1] if stages.start else 0
        for k, targets in enumerate(self._targets):
            ordered_means(
                self._places,
                targets,
                self._weights,
                self._stages.order[start:],
                self._stages.ends[stages] - start,
                self._priors[k],
                self._prior_weight,
                sums[k],
                self.means[1 + k],
            )
        return sums

    def describe_each(self, stages: slice, sums: Array) -> None:
        """As `describe`, given the sums before each stage."""
        for stage, before in enumerate(sums.copy(), stages.start):
            self.describe(slice(stage, stage + 1), before)

    def add(self, stages: slice, n_keys: int) -> Array:
        """Return the sums of each of the `stages` alone."""
        sums = np.zeros((stages.stop - stages.start, len(self._targets), n_keys + 1, 2), np.int64)
        for stage, empty in enumerate(sums, stages.start):
            self.describe(slice(stage, stage + 1), empty)
        return sums
