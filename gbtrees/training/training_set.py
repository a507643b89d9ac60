"""Rows in the loss's units, as features are learned from them and trees are grown on them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.schema import UNSEEN, Schema
from gbtrees.data.slices import PerSlice, extremes_over, totals_over
from gbtrees.data.table import Table
from gbtrees.features.block import (
    BucketBlock,
    BucketInputs,
    ColumnBlock,
    Entities,
    FeatureSettings,
    Selection,
)
from gbtrees.features.bucketizer import Bucketizer, sparse_buckets
from gbtrees.features.constraints import Constraints
from gbtrees.features.feature_set import FeatureSet
from gbtrees.features.kinds.columns import Values
from gbtrees.features.kinds.newcomers import KNOWN_BUCKET, NEW_BUCKET, Newcomers
from gbtrees.features.levels import Levels, LevelTargets, Stages, stages_of
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import Buckets
from gbtrees.ops.randomness import derive_key
from gbtrees.tasks.losses.base import Link, Loss
from gbtrees.tasks.losses.regression import SquaredError
from gbtrees.training.dataset import Dataset, Part, PreparedData
from gbtrees.training.plan import Plan
from gbtrees.training.splits import group_hashes
from gbtrees.training.tuning import Tuning

_ROWS_OF_ONE_THREAD = 4000  # with no more, a feature is learned before another thread would start


class _Origin(NamedTuple):
    """Where a subset of the training rows comes from."""

    whole: Dataset
    rows: Selection
    key: int  # of its stages


@dataclass(frozen=True)
class TrainingSet:
    """Training rows, with all that gives their numbers a meaning. It is the `FeatureRows`."""

    data: Dataset  # with `y` as the loss takes it
    loss: Loss  # linked
    link: Link
    constraints: Constraints
    tuning: Tuning
    key: int
    max_bins: int
    most_threads: int
    weight_unit: float = 1.0  # the user's weight of a row whose weight is 1 here
    has_fixed_features: bool = False  # they were learned from other rows, and stay as they are
    entities: Entities = field(default_factory=Entities)  # for learning features
    origin: _Origin | None = None
    sees_own_group: bool = False  # whether statistics may tell a row of its group's earlier rows

    def __len__(self) -> int:
        return len(self.data)

    def of_part(self, part: Part) -> "TrainingSet":
        """Return other rows, in the same units."""
        return replace(self, data=Dataset.of(part), origin=None)

    def sample(self, size: int, key: int) -> "TrainingSet":
        """Return a sample of the rows, in this process."""
        return self.of_part(self.data.sample(size, key).gather())

    def subset(self, rows: Selection, key: int) -> "TrainingSet":
        """Return some of the rows where they are, such as those of one bag member."""
        return replace(self, data=self.data.take(rows), origin=_Origin(self.data, rows, key))

    def buckets(self, features: FeatureSet, data: Dataset) -> PerSlice[Buckets]:
        """Return the buckets of any rows, as a model of `features` would predict them."""
        threads = data.tables.threads(self.most_threads)
        if features.are_the_columns and data.stays_sparse:
            return data.tables.map(lambda t, n: sparse_buckets(features, t.sparse, n), threads)
        return data.tables.map(lambda table, n: Bucketizer(features).bucketize(table, n), threads)

    def training_buckets(self, features: FeatureSet) -> tuple[PerSlice[Any], FeatureSet]:
        """Return the buckets to train on, and the features as these rows alone give them."""
        blocks = features.blocks
        has_other_values = any(b.reads_targets or isinstance(b, Newcomers) for b in blocks)
        if self.has_fixed_features or not has_other_values:
            return self.buckets(features, self.data), features
        return self.leak_free_buckets(features)

    def held_out_buckets(self, features: FeatureSet, data: Dataset) -> PerSlice[Buckets]:
        """Return the buckets of rows that a fold holds out.

        Groups that are held out whole would all be new. So they get their history from their own
        earlier rows, as training rows do, and both new and known entities are validated.
        """
        buckets = self.buckets(features, data)
        of_groups = [block for block, _ in features.of_kind(Newcomers) if block.names_groups]
        if self.has_fixed_features or not of_groups:
            return buckets
        rows = replace(self, data=data, origin=None, sees_own_group=True)
        for block, ids in features.of_kind(ColumnBlock):
            if block.reads_targets and _names_groups(features, block):
                values = block.for_training(rows)[1]
                buckets.collect(lambda b, v, i: Bucketizer(features).put(i, v, b), values, ids)
        rows._show_as_new(of_groups, features, buckets)
        buckets.collect(lambda part: Bucketizer(features).refresh(part))
        return buckets

    def leak_free_buckets(self, features: FeatureSet) -> tuple[PerSlice[Array], FeatureSet]:
        """As `training_buckets`, and always dense. No statistic has seen its own row's target."""
        is_fixed = features.mask(lambda b: isinstance(b, ColumnBlock) and not b.reads_targets)
        bucketizers = self.tables.map(lambda _: Bucketizer(features))
        buckets = self.tables.map(
            lambda table, n: Bucketizer(features, np.flatnonzero(is_fixed)).bucketize_among_all(
                table, n
            ),
            self.tables.threads(self.most_threads),
        )
        blocks = list(features.blocks)
        by_row = replace(self, sees_own_group=True)
        for number, block in enumerate(blocks):
            if isinstance(block, ColumnBlock) and block.reads_targets:
                rows = by_row if _names_groups(features, block) else self
                blocks[number], values = block.for_training(rows)
                bucketizers.collect(Bucketizer.put, features.ids[number], values, buckets)
        self._show_as_new([block for block, _ in features.of_kind(Newcomers)], features, buckets)
        new_edges: dict[int, Array] = {}
        for number, block in enumerate(blocks):
            if isinstance(block, BucketBlock) and block.reads_targets:
                ids = features.ids[number].tolist()
                inputs = self.bucket_inputs(features, buckets, block.inputs)
                relearned = block.for_training(self, inputs, [features.edges_of(f) for f in ids])
                blocks[number] = relearned.block
                new_edges |= zip(ids, relearned.edges, strict=True)
        relearned_features = replace(features, blocks=tuple(blocks)).with_edges(new_edges)
        if features.n_direct < len(features):
            buckets.collect(lambda part: Bucketizer(relearned_features).refresh(part))
        return buckets, relearned_features

    def _show_as_new(
        self, flags: list[Newcomers], features: FeatureSet, buckets: PerSlice[Any]
    ) -> None:
        """Give some rows, drawn anew for each member, the buckets that a new entity would have."""
        key = derive_key(self.key if self.origin is None else self.origin.key, "newcomers")
        for flag in flags:
            hashes = group_hashes(self.data, derive_key(key, flag.column))
            buckets.collect(_put_new_buckets, hashes, flag, features)

    def bucket_inputs(
        self, features: FeatureSet, buckets: PerSlice[Array], inputs: Array
    ) -> BucketInputs:
        is_free = ~features.are_sets
        if (directions := self.constraints.feature_directions(features)).any():
            is_free &= directions == 0
        return BucketInputs(buckets, [features.edges_of(f) for f in inputs], is_free[inputs])

    # The rest is what `gbtrees.features.block.FeatureRows` describes.

    @property
    def schema(self) -> Schema:
        return self.data.schema

    @property
    def tables(self) -> PerSlice[Table]:
        return self.data.tables

    @property
    def settings(self) -> FeatureSettings:
        return self.tuning.features

    @property
    def n_threads(self) -> int:
        return self.most_threads if len(self) > _ROWS_OF_ONE_THREAD else 1

    @property
    def n_all_rows(self) -> int:
        return len(self if self.origin is None else self.origin.whole)

    @property
    def support_weights(self) -> PerSlice[Array] | None:
        return self.data.support_weights

    @cached_property
    def edge_sample(self) -> Selection:
        return self.data.sample_by_weight(self.tuning.samples.huge, derive_key(self.key, "edges"))

    @property
    def sparse_sample(self) -> Any:
        if not self.data.stays_sparse:
            return None
        return self.data.take(self.edge_sample).gather().table.sparse

    @cached_property
    def stages(self) -> PerSlice[Stages]:
        key = derive_key(self.key if self.origin is None else self.origin.key, "stages")
        hashes = group_hashes(self.data, key, by_row=self.sees_own_group)
        return hashes.map(stages_of, self.settings.n_stages)

    @cached_property
    def averages_residuals(self) -> Sequence[bool]:
        if not self.data.has_residuals:
            return [False]
        # With several outputs, both kinds of statistics would cost too much.
        has_several = self.data.parts.collect(lambda part: part.residuals.shape[1] > 2)[0]
        return [True] if has_several else [False, True]

    def levels(self, columns: tuple[int, ...]) -> Levels:
        if self.origin is None:
            return self.data.levels(columns)
        keys, places = self.origin.whole.levels(columns)  # which all members share
        return Levels(keys, self.tables.map(lambda _, at, rows: at[rows], places, self.origin.rows))

    def level_targets(self, of_residuals: bool) -> LevelTargets:
        if self.origin is None:  # these rows live for the whole fit, so nothing is kept for them
            return self._find_level_targets(of_residuals)
        if of_residuals not in self._level_targets:
            self._level_targets[of_residuals] = self._find_level_targets(of_residuals)
        return self._level_targets[of_residuals]

    def regression_sample(self) -> tuple[Selection, Array, Array | None]:
        rows = self.data.sample_rows(self.tuning.samples.medium, derive_key(self.key, "ridge"))
        sample = self.data.take(rows)
        targets = self.loss.level_targets(sample.gather_array("y"))
        return rows, targets, sample.gather_array("weights")

    @cached_property
    def _level_targets(self) -> dict[bool, LevelTargets]:
        return {}

    def _find_level_targets(self, of_residuals: bool) -> LevelTargets:
        data = self.data
        if of_residuals:
            residuals = data.parts.map(lambda part: np.ascontiguousarray(part.residuals[:, :-1].T))
            return LevelTargets(residuals, data.parts.map(_residual_weights))
        if not self.loss.has_own_units:
            return LevelTargets(data.y.map(self.loss.level_targets), data.weights)
        # A user's own loss would scale each part's targets by that part's mean and spread.
        loss = SquaredError()
        sample = data.sample(self.tuning.samples.huge, self.key).gather_array("y")
        y = data.y.map(loss.targets, loss.fit_link(sample, None))
        return LevelTargets(y.map(loss.level_targets), data.weights)


def _names_groups(features: FeatureSet, block: ColumnBlock) -> bool:
    flags = features.of_kind(Newcomers)
    return any(flag.names_groups and flag.column in block.sources(0) for flag, _ in flags)


def _put_new_buckets(buckets: Array, hashes: Array, flag: Newcomers, features: FeatureSet) -> None:
    """In ``buckets[feature, row]``, hide the entities of the rows with the lowest `hashes`."""
    rows = np.flatnonzero(hashes < flag.share * 2**32)
    is_category = features.schema.columns[flag.column].kind == "category"
    for feature, columns in enumerate(features.sources):
        if flag.column not in columns:
            continue
        block, place = features.locate(feature)
        if isinstance(block, Newcomers):
            buckets[feature] = KNOWN_BUCKET  # also for a level that was too rare to be stored
            buckets[feature, rows] = NEW_BUCKET
        elif block.is_of_levels:
            unseen = np.full((len(columns), 1), UNSEEN if is_category else np.inf)
            buckets[feature, rows] = features.buckets_of(
                feature, block.compute(features.schema, place, unseen)
            )
        elif isinstance(block, Values):  # a new code may lie between any two others
            buckets[feature, rows] = 1 + hashes[rows] % (features.n_buckets[feature] - 1)


def _residual_weights(part: Any) -> Array:
    weights = 1 if part.weights is None else part.weights
    return np.asarray(part.residuals[:, -1] * weights, np.float32)


def to_training_set(
    data: PreparedData, plan: Plan, n_threads: int, link: Link | None = None
) -> TrainingSet:
    """Return the rows in the loss's units: those of an earlier fit's `link`, or else their own."""
    seed = plan.preparation.seed
    link = link or fit_link(data.rows, data.target.loss, seed, plan.tuning)
    loss = data.target.loss.linked(link)
    return TrainingSet(
        data=data.rows.map(Part.with_targets, loss, link),
        loss=loss,
        link=link,
        constraints=data.constraints,
        tuning=plan.tuning,
        key=seed,
        max_bins=plan.parameters.max_bins,
        most_threads=n_threads,
        weight_unit=max(data.mean_weight, 1),
    )


def fit_link(data: Dataset, loss: Loss, key: int, tuning: Tuning) -> Link:
    """Return the link of rows that have the user's `y`.

    Many rows are sampled. Classes are then weighted up to their true totals. Numbers gain the two
    extremes, so that a rare event is not missed altogether.
    """
    data = data.map(Part.for_loss, loss)
    is_sampled = len(data) > tuning.samples.huge
    totals = totals_over(data.y, data.weights) if data.has_classes and is_sampled else None
    if totals is not None and not data.has_offsets:
        return loss.fit_link(np.arange(len(totals), dtype=np.int32), totals)
    sample = data.sample(tuning.samples.huge, derive_key(key, "link"))
    y, weights, offsets = map(sample.gather_array, ("y", "weights", "offsets"))
    if not is_sampled:
        return loss.fit_link(y, weights, offsets)
    extra = extremes_over(data.y) if totals is None else np.arange(len(totals), dtype=y.dtype)
    weights = np.ones(len(y)) if weights is None else weights
    weights = np.append(weights, np.full(len(extra), len(y) / len(data)))
    y = np.concatenate([y, extra])
    if offsets is not None:
        offsets = np.vstack([offsets, np.tile(np.median(offsets, axis=0), (len(extra), 1))])
    if totals is not None:
        weights *= (totals / np.bincount(y, weights))[y]
    return loss.fit_link(y, weights, offsets)
