"""Encoders: what each level of a category, or each combination of levels, says about the target.

A training row must not see its own target. Rows are therefore dealt into random *stages*, and a
row is described by the rows of earlier stages only. Each stage's sums are integers, so they merge
across slices of the rows. Rows that were not trained on are described by all the training rows.
"""

from dataclasses import dataclass, replace
from operator import attrgetter, getitem
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gbtrees.data.reductions import mean_over, totals_over
from gbtrees.data.schema import Schema
from gbtrees.data.slices import Slices
from gbtrees.data.support import supported
from gbtrees.data.table import Table
from gbtrees.ops.buckets import Array
from gbtrees.ops.randomness import row_hashes
from gbtrees.ops.statistics import UNIT, ordered_means
from gbtrees.ops.threads import slices

COUNT = 0  # the slot of a level's share of the rows; the mean targets follow
PRIOR_WEIGHT = 3.0  # a level's mean starts as if this many rows had had the overall mean
MAX_KEYS = 2**62

_LEAST_PRIOR_WEIGHT, _MOST_PRIOR_WEIGHT = 0.01, 10.0
_N_STAGES = 128
_SUMS_AT_ONCE = 1 << 22  # that all the slices together send for a batch of stages


@dataclass(frozen=True, eq=False)
class Encoder:
    """A table of statistics by key: the levels of `columns`, as one number."""

    columns: tuple[int, ...]
    keys: Array  # int64, ascending
    statistics: Array  # float32 [slot, key], with one more key for all that are not listed
    counts: Array  # float32 [key]: the weight behind each mean
    prior_weight: float = PRIOR_WEIGHT
    of_residuals: bool = False  # it averages those of `gbtrees.training.residuals`, not targets


class Levels(NamedTuple):
    keys: Array  # int64, ascending
    places: Slices[Array]  # int32: each row's place among the keys; past the end if it is unseen

    def among(self, keys: Array) -> "Levels":
        """The same rows, placed among other keys. A row whose key is not there is unseen."""
        if np.array_equal(keys, self.keys):
            return self
        return Levels(keys, self.places.map(_moved, self.keys, keys))

    def supported(self, weights: Slices[Array] | None) -> Array:
        """Return whether each key has enough rows for its statistics to be stored."""
        return supported(self.places, weights, len(self.keys) + 1)[:-1]

    def pooled(self, weights: Slices[Array] | None, lists_every_key: bool) -> "Levels":
        """Return the same rows, with those of every unsupported key made unseen."""
        kept = self.among(self.keys[self.supported(weights)])
        if lists_every_key:
            return kept.among(self.keys)
        return kept if len(kept.keys) else kept.among(np.zeros(1, np.int64))  # never none at all


class Stages(NamedTuple):
    """Of one slice's rows."""

    order: Array  # the rows, stage by stage
    ends: Array


class _Averaged(NamedTuple):
    targets: Array  # float32 [n_statistics, n_rows]
    weights: Array  # float32 [n_rows]


class LevelTargets(NamedTuple):
    """What is averaged by level."""

    rows: Slices[_Averaged]
    priors: Array  # each target's overall mean
    are_residuals: bool


def level_targets(
    targets: Slices[Array], weights: Slices[Array] | None, are_residuals: bool = False
) -> LevelTargets:
    n_statistics = targets.collect(len)[0]
    priors = [mean_over(targets.map(getitem, k), weights) for k in range(n_statistics)]
    return LevelTargets(targets.map(_averaged, weights), np.array(priors), are_residuals)


def _averaged(targets: Array, weights: Array | None) -> _Averaged:
    return _Averaged(targets, np.ones(targets.shape[1], np.float32) if weights is None else weights)


def deal_stages(span: range, groups: Array | None, key: int) -> Stages:
    """Deal the rows in `span`. A group stays together, so its rows never see one another."""
    if groups is None:
        hashes = row_hashes(key, len(span), span.start)
    else:
        hashes = row_hashes(key, groups.max() + 1)[groups]
    # Early stages are short, since their rows know least and learn most from each new row.
    stages = (np.cbrt(hashes / 2**32) * _N_STAGES).astype(np.uint8)
    ends = np.cumsum(np.bincount(stages, minlength=_N_STAGES))
    return Stages(np.argsort(stages, kind="stable"), ends)


def key_factors(schema: Schema, columns: tuple[int, ...]) -> list[int]:
    """What each column's code + 1 is multiplied by in a key, followed by the number of keys."""
    factors = [1]
    for j in columns:
        factors.append(factors[-1] * (len(schema.columns[j].levels) + 1))
    return factors


def find_levels(tables: Slices[Table], columns: tuple[int, ...]) -> Levels:
    found = tables.map(levels_of, columns)
    first, *rest = found.collect(lambda own: own[0])
    keys = np.unique(np.concatenate([first, *rest])) if rest else first
    return Levels(keys, found.map(lambda own: _moved(own[1], own[0], keys)))


def levels_of(table: Table, columns: tuple[int, ...]) -> tuple[Array, Array]:
    """The keys of one table's levels, and its rows' places among them."""
    *factors, n_possible = key_factors(table.schema, columns)
    row_keys, is_unseen = np.zeros(table.n_rows, np.int64), np.zeros(table.n_rows, bool)
    for j, factor in zip(columns, factors, strict=True):
        codes = table.column(j).astype(np.int64) + 1
        row_keys += codes * factor
        is_unseen |= codes < 0
    row_keys[is_unseen] = 0
    if len(columns) == 1:
        keys, places = np.arange(n_possible), row_keys
    else:
        places, keys = pd.factorize(row_keys, sort=True)
    places[is_unseen] = len(keys)
    return keys, places.astype(np.int32)


def _moved(places: Array, keys: Array, new_keys: Array) -> Array:
    if np.array_equal(keys, new_keys):
        return places
    moves = new_keys.searchsorted(keys)
    moves[np.append(new_keys, -1)[moves] != keys] = len(new_keys)
    return np.append(moves, len(new_keys)).astype(np.int32)[places]


def encode(columns: tuple[int, ...], levels: Levels, targets: LevelTargets) -> Encoder:
    """The encoder of some rows."""
    keys, places = levels
    sums = sum(places.collect(_level_sums, targets.rows, len(keys) + 1))
    shares = totals_over(places, None, len(keys) + 1)
    shares = np.append(shares[:-1] / shares.sum(), 0)
    empty = Encoder(
        columns, keys, shares[None], shares[:0], _prior_weight(sums, targets), targets.are_residuals
    )
    return _with_means(empty, sums, targets.priors)


def _prior_weight(sums: Any, targets: LevelTargets) -> float:
    """Return the variance of rows within a level over that of the levels' true means."""
    totals, weights = np.moveaxis(sums * UNIT, 2, 0)
    is_seen, n_rows = weights[0] > 0, sum(targets.rows.collect(lambda rows: len(rows.weights)))
    totals, weights, n_levels = totals[:, is_seen], weights[0, is_seen], int(is_seen.sum())
    if not 1 < n_levels < n_rows:
        return PRIOR_WEIGHT
    between = ((totals - targets.priors[:, None] * weights) ** 2 / weights).sum()
    whole = n_rows * mean_over(targets.rows.map(_squares, targets.priors))
    within = max(whole - between, 0) / (n_rows - n_levels)
    spread = (between - (n_levels - 1) * within) / (
        weights.sum() - (weights**2).sum() / weights.sum()
    )
    ratio = within / spread if spread > 0 else np.inf
    return float(np.float32(np.clip(ratio, _LEAST_PRIOR_WEIGHT, _MOST_PRIOR_WEIGHT)))


def _squares(rows: _Averaged, priors: Array) -> Array:
    return np.asarray(
        sum((own - prior) ** 2 for own, prior in zip(rows.targets, priors, strict=True))
        * rows.weights
    )


def encode_in_stages(
    encoder: Encoder, levels: Levels, targets: LevelTargets, stages: Slices[Stages]
) -> tuple[Encoder, Slices[Array]]:
    """`encoder` with the mean targets of some rows, and those rows' own leak-free means.

    `levels` has the keys of `encoder`.
    """
    priors = targets.priors
    rows = levels.places.map(_StagedRows, targets.rows, stages, priors, encoder.prior_weight)
    sums = np.zeros((len(priors), len(encoder.keys) + 1, 2), np.int64)
    if len(rows) == 1:  # no other slice adds to the sums between two stages
        (sums,) = rows.collect(_StagedRows.describe, slice(0, _N_STAGES), sums)
    else:
        for batch in slices(_N_STAGES, max(_SUMS_AT_ONCE // (sums.size * len(rows)), 1)):
            added = np.sum(rows.collect(_StagedRows.sum_stages, batch, sums.shape), axis=0)
            running = np.cumsum([sums, *added], axis=0)
            rows.collect(_StagedRows.describe_stages, batch, running[:-1])
            sums = running[-1]
    return _with_means(encoder, sums, priors), rows.map(attrgetter("means"))


def pool_unsupported(encoder: Encoder, is_supported: Array, unseen: Array) -> Encoder:
    """Return `encoder` with the statistics `unseen` for all but the supported keys."""
    statistics = np.where(np.append(is_supported, False), encoder.statistics, unseen[:, None])
    return replace(encoder, statistics=statistics, counts=encoder.counts * is_supported)


class _StagedRows:
    """One slice's rows. Sums are int64 ``[statistic, level, 2]``, as `ordered_means` takes them."""

    def __init__(
        self,
        places: Array,
        rows: _Averaged,
        stages: Stages,
        priors: Array,
        prior_weight: float = 1.0,
    ) -> None:
        self._prior_weight = prior_weight
        self._places, self._rows, self._stages, self._priors = places, rows, stages, priors
        self.means = np.empty(rows.targets.shape)

    def describe(self, stages: slice, sums: Array) -> Array:
        """Give the rows of `stages` their means, from the `sums` before them, and add them in."""
        order, ends = self._stages
        start = ends[stages.start - 1] if stages.start else 0
        chosen = self._rows.weights, order[start:], ends[stages] - start
        for k, (targets, prior) in enumerate(zip(self._rows.targets, self._priors, strict=True)):
            ordered_means(
                self._places, targets, *chosen, prior, self._prior_weight, sums[k], self.means[k]
            )
        return sums

    def describe_stages(self, stages: slice, sums: Array) -> None:
        """As `describe`, with the sums before each stage."""
        for stage, before in enumerate(sums.copy(), stages.start):
            self.describe(slice(stage, stage + 1), before)

    def sum_stages(self, stages: slice, shape: tuple[int, ...]) -> Array:
        each = (slice(stage, stage + 1) for stage in range(stages.start, stages.stop))
        return np.array([self.describe(stage, np.zeros(shape, np.int64)) for stage in each])


def _level_sums(places: Array, rows: _Averaged, n_levels: int) -> Any:
    one_stage = Stages(np.arange(len(places)), np.array([len(places)]))
    staged = _StagedRows(places, rows, one_stage, np.zeros(len(rows.targets)))
    return staged.describe(slice(0, 1), np.zeros((len(rows.targets), n_levels, 2), np.int64))


def _with_means(encoder: Encoder, sums: Any, priors: Array) -> Encoder:
    totals, counts = np.moveaxis(sums * UNIT, 2, 0)
    totals[:, -1] = counts[:, -1] = 0
    means = (totals + priors[:, None] * encoder.prior_weight) / (counts + encoder.prior_weight)
    statistics = np.vstack([encoder.statistics[COUNT], means], dtype=np.float32)
    return replace(encoder, statistics=statistics, counts=counts[0, :-1].astype(np.float32))
