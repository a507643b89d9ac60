"""Encoders: what each level of a category, or each combination of levels, says about the target.

A training row must not see its own target. Rows are therefore dealt into random *stages*, and a
row is described by the rows of earlier stages only. Each stage's sums are integers, so they merge
across slices of the rows. Rows that were not trained on are described by all the training rows.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from gbtrees.data.schema import Schema
from gbtrees.data.table import Table
from gbtrees.ops.buckets import Array
from gbtrees.ops.randomness import row_hashes
from gbtrees.ops.statistics import UNIT, ordered_means
from gbtrees.ops.sums import mean

COUNT = 0  # the slot of a level's share of the rows; the mean targets follow
PRIOR_WEIGHT = 3.0  # a level's mean starts as if this many rows had had the overall mean
MAX_KEYS = 2**62

_N_STAGES = 128


@dataclass(frozen=True, eq=False)
class Encoder:
    """A table of statistics by key: the levels of `columns`, as one number."""

    columns: tuple[int, ...]
    keys: Array  # int64, ascending
    statistics: Array  # float32 [slot, key], with one more key for all that are not listed
    counts: Array  # float32 [key]: the weight behind each mean


class Stages(NamedTuple):
    order: Array  # the rows, stage by stage
    ends: Array


class LevelTargets(NamedTuple):
    """What is averaged by level."""

    targets: Array  # float32 [n_statistics, n_rows]
    weights: Array  # float32 [n_rows]
    priors: Array  # each target's overall mean
    stages: Stages


def level_targets(
    targets: Array, weights: Array | None, groups: Array | None, key: int
) -> LevelTargets:
    """Deal the rows into stages. A group stays together, so its rows never see one another."""
    n_rows = targets.shape[1]
    hashes = (
        row_hashes(key, n_rows) if groups is None else row_hashes(key, groups.max() + 1)[groups]
    )
    # Early stages are short, since their rows know least and learn most from each new row.
    stages = (np.cbrt(hashes / 2**32) * _N_STAGES).astype(np.uint8)
    ends = np.cumsum(np.bincount(stages))
    priors = np.array([mean(target, weights) for target in targets])
    weights = np.ones(n_rows, np.float32) if weights is None else weights
    return LevelTargets(targets, weights, priors, Stages(np.argsort(stages, kind="stable"), ends))


def key_factors(schema: Schema, columns: tuple[int, ...]) -> list[int]:
    """What each column's code + 1 is multiplied by in a key, followed by the number of keys."""
    factors = [1]
    for j in columns:
        factors.append(factors[-1] * (len(schema.columns[j].levels) + 1))
    return factors


def find_levels(
    table: Table, columns: tuple[int, ...], keys: Array | None = None
) -> tuple[Array, Array]:
    """The keys of the rows' levels, and each row's place among them (past the end if unseen).

    `keys`, if given, must include those of the rows.
    """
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
        places, found = pd.factorize(row_keys, sort=True)
        keys, places = (found, places) if keys is None else (keys, keys.searchsorted(found)[places])
    places[is_unseen] = len(keys)
    return keys, places.astype(np.int32)


def encode(
    columns: tuple[int, ...], keys: Array, places: Array, targets: LevelTargets
) -> tuple[Encoder, Array]:
    """The encoder of some rows, and those rows' own leak-free means ``[n_statistics, n_rows]``."""
    ordered = np.empty(targets.targets.shape)
    statistics = np.empty((len(ordered) + 1, len(keys) + 1), np.float32)
    for k, prior in enumerate(targets.priors):
        sums = np.zeros((len(keys) + 1, 2), np.int64)
        rows = places, targets.targets[k], targets.weights, *targets.stages
        ordered_means(*rows, prior, PRIOR_WEIGHT, sums, ordered[k])
        sums[-1] = 0
        totals, counts = sums.T * UNIT
        statistics[k + 1] = (totals + prior * PRIOR_WEIGHT) / (counts + PRIOR_WEIGHT)
    statistics[COUNT] = np.bincount(places, minlength=len(keys) + 1) / len(places)
    statistics[COUNT, -1] = 0
    return Encoder(columns, keys, statistics, counts[:-1].astype(np.float32)), ordered


def with_means_of(encoder: Encoder, other: Encoder) -> Encoder:
    """`encoder`'s shares of the rows, with `other`'s mean targets."""
    return replace(other, statistics=np.vstack([encoder.statistics[:1], other.statistics[1:]]))
