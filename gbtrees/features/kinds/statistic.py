"""Encoders: what each level of a category, or each combination of levels, says about the target.

A training row must not see its own target. Rows are therefore dealt into random *stages*, and a
row is described by the rows of earlier stages only. Each stage's sums are integers, so they merge
across slices of the rows. Rows that were not trained on are described by all the training rows.
"""

from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter, getitem
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.libraries import pd, sparse
from gbtrees.data.schema import Schema
from gbtrees.data.slices import PerSlice, mean_over, totals_over
from gbtrees.data.stored import prefixed, require_sound, take
from gbtrees.data.support import supported
from gbtrees.data.table import Table
from gbtrees.features.feature_set import PRIOR_WEIGHT, Encoder, Features, key_factors
from gbtrees.features.kinds.kind import FeatureKind, blank_and_levels
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import LOOKUP, MAX_COMBINED
from gbtrees.ops.runtime.threads import chunks_of
from gbtrees.ops.sums import UNIT, ordered_means

COUNT = 0  # the slot of a level's share of the rows; the mean targets follow
MAX_KEYS = 2**62

_LEAST_PRIOR_WEIGHT, _MOST_PRIOR_WEIGHT = 0.01, 10.0
_N_STAGES = 128
_SUMS_AT_ONCE = 1 << 22  # that all the slices together send for a batch of stages


class Statistic(FeatureKind, code=LOOKUP):
    """Slot `second` of encoder `first`."""

    is_blank_with_column, is_of_levels = False, True

    def sources(self, features: Features, first: int, second: int) -> tuple[int, ...]:
        return features.encoders[first].columns

    def store(self, features: Features, header: dict[str, Any], arrays: dict[str, Array]) -> None:
        header["encoders"] = [list(encoder.columns) for encoder in features.encoders]
        for i, encoder in enumerate(features.encoders):
            settings = np.array([encoder.prior_weight, encoder.of_residuals], np.float64)
            own = {name: getattr(encoder, name) for name in ("keys", "statistics", "counts")}
            arrays |= prefixed(f"encoders/{i}/", own | {"settings": settings})

    def restore(
        self, features: Features, header: Mapping[str, Any], arrays: Mapping[str, Array]
    ) -> Features:
        encoders = tuple(
            _read_encoder(features.schema, tuple(columns), arrays, f"encoders/{i}")
            for i, columns in enumerate(header["encoders"])
        )
        # Training writes the buckets of an encoder's slots as one run.
        definitions = features.definitions
        own = np.flatnonzero(definitions[:, 0] == LOOKUP)
        slots = [[i, k] for i, one in enumerate(encoders) for k in range(len(one.statistics))]
        require_sound(
            definitions[own, 1:].tolist() == slots, "the encoders do not fit their features"
        )
        is_next = (np.diff(own) == 1) | (definitions[own[1:], 2] == 0)
        require_sound(is_next.all(), "an encoder's features are apart")
        return replace(features, encoders=encoders)

    def is_sound(self, features: Features, first: int, second: int) -> bool:
        return True  # `restore` has matched each to a slot

    def name(self, features: Features, feature: int, shares: "sparse.csr_array") -> str:
        encoder = features.encoders[features.definitions[feature, 1]]
        names = [features.schema.columns[j].name for j in encoder.columns]
        return names[0] if len(names) == 1 else f"({', '.join(names)})"

    def level_values(self, features: Features, first: int, second: int) -> tuple[Array, Array]:
        encoder = features.encoders[first]
        parts = [
            blank_and_levels(features.schema.columns[j])[codes + 1]
            for j, codes in zip(encoder.columns, features.codes_of(encoder), strict=True)
        ]
        levels = parts[0] if len(parts) == 1 else np.fromiter(zip(*parts, strict=True), object)
        return levels, encoder.statistics[second]


class Levels(NamedTuple):
    keys: Array  # int64, ascending
    places: PerSlice[Array]  # int32: each row's place among the keys; past the end if it is unseen

    def among(self, keys: Array) -> "Levels":
        """Return the same rows, placed among other keys. A row whose key is not there is unseen."""
        if np.array_equal(keys, self.keys):
            return self
        return Levels(keys, self.places.map(_moved, self.keys, keys))

    def supported(self, weights: PerSlice[Array] | None) -> Array:
        """Return whether each key has enough rows for its statistics to be stored."""
        return supported(self.places, weights, len(self.keys) + 1)[:-1]

    def pooled(self, weights: PerSlice[Array] | None, lists_every_key: bool) -> "Levels":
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

    rows: PerSlice[_Averaged]
    priors: Array  # each target's overall mean
    are_residuals: bool


def level_targets(
    targets: PerSlice[Array], weights: PerSlice[Array] | None, are_residuals: bool = False
) -> LevelTargets:
    n_statistics = targets.collect(len)[0]
    priors = [mean_over(targets.map(getitem, k), weights) for k in range(n_statistics)]
    return LevelTargets(targets.map(_averaged, weights), np.array(priors), are_residuals)


def _averaged(targets: Array, weights: Array | None) -> _Averaged:
    return _Averaged(targets, np.ones(targets.shape[1], np.float32) if weights is None else weights)


def stages_of(hashes: Array) -> Stages:
    """Put rows into stages by their random bits. Rows with equal bits never see one another."""
    # Early stages are short, since their rows know least and learn most from each new row.
    stages = (np.cbrt(hashes / 2**32) * _N_STAGES).astype(np.uint8)
    ends = np.cumsum(np.bincount(stages, minlength=_N_STAGES))
    return Stages(np.argsort(stages, kind="stable"), ends)


def find_levels(tables: PerSlice[Table], columns: tuple[int, ...]) -> Levels:
    found = tables.map(levels_of, columns)
    first, *rest = found.collect(lambda own: own[0])
    keys = np.unique(np.concatenate([first, *rest])) if rest else first
    return Levels(keys, found.map(lambda own: _moved(own[1], own[0], keys)))


def levels_of(table: Table, columns: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the keys of one table's levels, and its rows' places among them."""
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
    """Return the encoder of some rows."""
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
    encoder: Encoder, levels: Levels, targets: LevelTargets, stages: PerSlice[Stages]
) -> tuple[Encoder, PerSlice[Array]]:
    """Return `encoder` with the mean targets of some rows, and those rows' own leak-free means.

    `levels` has the keys of `encoder`.
    """
    priors = targets.priors
    rows = levels.places.map(_StagedRows, targets.rows, stages, priors, encoder.prior_weight)
    sums = np.zeros((len(priors), len(encoder.keys) + 1, 2), np.int64)
    if len(rows) == 1:  # no other slice adds to the sums between two stages
        (sums,) = rows.collect(_StagedRows.describe, slice(0, _N_STAGES), sums)
    else:
        for batch in chunks_of(_N_STAGES, max(_SUMS_AT_ONCE // (sums.size * len(rows)), 1)):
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


def _read_encoder(
    schema: Schema, columns: tuple[int, ...], arrays: Mapping[str, Array], name: str
) -> Encoder:
    is_sound = 0 < len(columns) <= MAX_COMBINED and all(
        type(j) is int and 0 <= j < len(schema.columns) and schema.columns[j].kind == "category"
        for j in columns
    )
    require_sound(
        is_sound and key_factors(schema, columns)[-1] < MAX_KEYS, f"{name} has bad columns"
    )
    keys = take(arrays, f"{name}/keys", "int64", (None,))
    n_possible = key_factors(schema, columns)[-1]
    is_sound = len(keys) > 0 and (len(columns) > 1 or len(keys) == n_possible)
    is_sound = is_sound and keys[0] >= 0 and keys[-1] < n_possible
    require_sound(is_sound and (keys[1:] > keys[:-1]).all(), f"{name} has bad keys")
    statistics = take(arrays, f"{name}/statistics", "float32", (None, len(keys) + 1))
    counts = take(arrays, f"{name}/counts", "float32", keys.shape)
    is_finite = np.isfinite(statistics).all() and np.isfinite(counts).all()
    require_sound(is_finite and counts.min() >= 0, f"{name} has bad statistics")
    prior_weight, of_residuals = take(arrays, f"{name}/settings", "float64", (2,)).tolist()
    require_sound(1e-6 < prior_weight < 1e6 and of_residuals in (0, 1), f"{name} has bad settings")
    return Encoder(columns, keys, statistics, counts, prior_weight, bool(of_residuals))
