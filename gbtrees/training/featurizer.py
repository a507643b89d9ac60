"""Learning features from the training rows, and bucketizing rows for one bag member."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from operator import getitem
from typing import Any

import numpy as np

from gbtrees.data.schema import UNSEEN, Schema
from gbtrees.data.slices import PerSlice, totals_over
from gbtrees.data.table import Table
from gbtrees.features.bucketizer import Bucketizer
from gbtrees.features.catalog import ALL_KINDS
from gbtrees.features.constraints import Constraints
from gbtrees.features.edges import SAMPLE_ROWS, edges_of
from gbtrees.features.feature_set import (
    Definition,
    Encoder,
    Features,
    append_features,
    formulas_of,
    no_features,
)
from gbtrees.features.kinds import score as ridge
from gbtrees.features.kinds import statistic
from gbtrees.features.kinds.indicator import MAX_INDICATED_LEVELS
from gbtrees.features.kinds.kind import KINDS
from gbtrees.features.kinds.levels import with_pages, with_rank
from gbtrees.features.kinds.statistic import COUNT, Levels, LevelTargets
from gbtrees.features.sparse import sparse_buckets, sparse_edges
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import Buckets
from gbtrees.ops.features import ARITHMETIC, LOOKUP, SCORE, TEXT, VALUE, compute_features
from gbtrees.ops.randomness import derive_key
from gbtrees.ops.runtime.threads import parallel_map
from gbtrees.tasks.losses.base import Loss
from gbtrees.tasks.losses.regression import SquaredError
from gbtrees.training.folds import Splitter
from gbtrees.training.sliced_dataset import Selection, SlicedDataset

Combination = tuple[int, ...]  # of category columns
_RARE_ROWS = 4
_MOST_ROWS_PER_SCORE = 10
COARSE_BINS = 63  # for statistics, arithmetic and many classes' scores, which can be numerous


@dataclass(frozen=True)
class Featurizer:
    """`data.y` holds the targets as the loss takes them."""

    data: SlicedDataset
    loss: Loss
    max_bins: int
    key: int
    n_threads: int
    constraints: Constraints
    is_frozen: bool = False  # the features were learned from other rows, and stay as they are

    def of_columns(self) -> Features:
        """Return `of_small_columns`, and the statistics and pages of each large category."""
        large = large_categories(self.data.schema)
        features = self.extend(self.of_small_columns(), [], [(j,) for j in large])
        if self.data.has_residuals and not self._has_residuals_only:
            features = self.extend(features, [], [(j,) for j in large], of_residuals=True)
        for j in large:
            features = with_pages(features, j, self._count_codes(j), self.max_bins)
        return features

    def of_small_columns(self) -> Features:
        """Return a column's value, its rank if it is ordered, or an indicator for each of a few
        levels.
        """
        schema, tables = self.data.schema, self.data.tables
        unordered = (j for j, one in enumerate(schema.columns) if not (one.is_id or one.order))
        definitions = [
            one
            for j in unordered
            for kind in ALL_KINDS
            for one in kind.of_column(schema, tables, j)
        ]
        features = self.extend(no_features(schema), definitions)
        for j, column in enumerate(schema.columns):
            if column.order:
                features = with_rank(features, j, self._count_codes(j), self.max_bins)
        return features

    def _count_codes(self, j: int) -> Array:
        n_codes = len(self.data.schema.columns[j].levels) - int(UNSEEN)
        return totals_over(self.data.tables.map(_places, j), None, n_codes)

    def extend(
        self,
        features: Features,
        definitions: Sequence[Definition],
        combinations: Sequence[Combination] = (),
        of_residuals: bool = False,
    ) -> Features:
        """Add features, and an encoder with its features for each combination of categories."""
        all_definitions, all_encoders = list(definitions), list(features.encoders)
        edges = self._learn_edges(definitions)
        for encoder, slot_edges in self._learn_encoders(
            combinations, of_residuals or self._has_residuals_only
        ):
            all_definitions += [
                (LOOKUP, len(all_encoders), slot) for slot in range(len(slot_edges))
            ]
            all_encoders.append(encoder)
            edges += slot_edges
        return append_features(
            replace(features, encoders=tuple(all_encoders)), all_definitions, edges
        )

    def coarser(self, max_bins: int) -> "Featurizer":
        """Return a featurizer that gives new features no more than so many buckets."""
        return replace(self, max_bins=min(self.max_bins, max_bins))

    def add_scores(self, features: Features) -> Features:
        """Add ridge scores, unless the rows have few distinct ones.

        Trees would then single out a kind of row by its exact score, which differs a little
        between the fit of each member and the final one. Scores stop short of the first arithmetic
        feature: with so many more inputs, they would fit their own rows too well.
        """
        arithmetic = np.flatnonzero(np.isin(features.definitions[:, 0], ARITHMETIC))
        n_inputs = int(arithmetic.min(initial=len(features)))
        data = self.data.take(self._sampled_rows)
        buckets = self._training_buckets(features, data, self._sampled_rows, self.key)[0]
        starts = np.cumsum([0, *features.n_buckets[:n_inputs]], dtype=np.int64)
        terms = self._fit_terms(features, data, buckets, n_inputs)[0]
        values = buckets.join(ridge.scores_of, starts, terms, axis=1)
        if len(np.unique(values[0])) * _MOST_ROWS_PER_SCORE < len(data):
            return features
        max_bins = self.max_bins if len(terms) == 1 else min(self.max_bins, COARSE_BINS)
        return append_features(
            replace(features, term_starts=starts, terms=terms),
            [(SCORE, score, 0) for score in range(len(terms))],
            [edges_of(score, max_bins) for score in values],
        )

    def member_buckets(
        self, features: Features, training: SlicedDataset, rows: Selection, key: int
    ) -> tuple[PerSlice[Buckets], Features]:
        """Return the buckets of `training`, which is `rows` of the data, and the features of those
        rows.

        Their statistics and scores come from `training` alone.
        """
        if not self.is_frozen and (features.encoders or len(features.terms)):
            return self._training_buckets(features, training, rows, key)
        return self.buckets(features, training), features

    def buckets(self, features: Features, data: SlicedDataset) -> PerSlice[Buckets]:
        is_sparse, tables = keeps_sparse(features, data), data.tables
        return tables.map(_buckets_of, features, is_sparse, tables.threads(self.n_threads))

    @cached_property
    def _has_residuals_only(self) -> bool:
        """Whether raw mean targets are left out, as each output would double their cost."""
        return (
            self.data.has_residuals
            and self.data.parts.collect(lambda part: part.residuals.shape[1] > 2)[0]
        )

    @cached_property
    def _sampled_rows(self) -> Selection:
        return self.data.sample_rows(SAMPLE_ROWS, derive_key(self.key, "edges"))

    @cached_property
    def _weighted_sample(self) -> Selection:
        return self.data.sample_by_weight(SAMPLE_ROWS, derive_key(self.key, "edges"))

    def _training_buckets(
        self, features: Features, data: SlicedDataset, rows: Selection, key: int
    ) -> tuple[PerSlice[Array], Features]:
        """Buckets in which no statistic has seen its own row, and the features of these rows."""
        # Sent once, since encoders may be large.
        bucketizers = data.parts.map(lambda _, sent: Bucketizer(sent), features)
        buckets = data.tables.map(_plain_buckets, features, data.tables.threads(self.n_threads))
        if features.encoders:
            own, targets = [], cache(partial(self._level_targets, data))
            stages = Splitter(data).stages(derive_key(key, "stages"))
            for i, encoder in enumerate(features.encoders):
                keys, places = self.data.levels(encoder.columns).among(encoder.keys)
                levels = Levels(keys, data.parts.map(lambda _, at, own: at[own], places, rows))
                theirs, means = statistic.encode_in_stages(
                    encoder, levels, targets(encoder.of_residuals), stages
                )
                shares, unseen = encoder.statistics[COUNT], encoder.statistics[:, -1]
                # Held-out rows must learn no more from a single row than new rows will.
                if features.schema.columns[encoder.columns[0]].vocabulary != "exact":
                    shares = _without_own_row(encoder, len(self.data))
                    if len(data) < len(self.data):  # the shares count the held-out rows too
                        theirs.statistics[COUNT] = shares
                    is_supported = levels.supported(data.support_weights)
                    theirs = statistic.pool_unsupported(theirs, is_supported, unseen)
                own.append(theirs)
                first = int((features.definitions == (LOOKUP, i, COUNT)).all(axis=1).argmax())
                buckets.collect(
                    _put_statistics, bucketizers, first, shares, unseen, levels.places, means
                )
            features = replace(features, encoders=tuple(own))
        if len(features.terms):
            terms, inputs = self._fit_terms(features, data, buckets, len(features.term_starts) - 1)
            features = ridge.with_terms(features, terms, inputs)
            buckets.collect(lambda own, sent: Bucketizer(sent).refresh_scores(own), features)
        return buckets, features

    def _fit_terms(
        self, features: Features, data: SlicedDataset, buckets: PerSlice[Array], n_inputs: int
    ) -> tuple[Array, Array]:
        """Return the terms, and the sample of the buckets that they were fitted on."""
        rows = data.sample_rows(ridge.SAMPLE_ROWS, derive_key(self.key, "ridge"))
        y, weights, _ = data.take(rows).gather_arrays()
        inputs = buckets.join(lambda own, chosen: own[:n_inputs, chosen], rows, axis=1)
        is_read = ~features.are_sets[:n_inputs]  # an input that is always missing gets no terms
        if (directions := self.constraints.feature_directions(features)).any():
            is_read &= directions[:n_inputs] == 0
        inputs = inputs if is_read.all() else inputs * is_read[:, None]
        return ridge.fit_terms(features, inputs, self.loss.level_targets(y), weights), inputs

    def _learn_edges(self, definitions: Sequence[Definition]) -> list[Array]:
        data, rows = self.data, self._weighted_sample
        are_the_columns = definitions == [(VALUE, j, 0) for j in range(len(data.schema.columns))]
        if are_the_columns and data.stays_sparse:
            return sparse_edges(data.take(rows).gather().table.sparse, self.max_bins)
        return parallel_map(
            lambda one: edges_of(data.tables.join(values_of, one, rows), self.max_bins),
            definitions,
            self._threads_for(len(definitions)),
        )

    def _learn_encoders(
        self, combinations: Sequence[Combination], of_residuals: bool
    ) -> list[tuple[Encoder, list[Array]]]:
        """Return each combination's encoder, and the edges of its slots.

        Edges lie between the levels' final statistics. Finer ones would only let trees split on
        the noise in training rows' statistics.
        """
        if not combinations:
            return []
        targets, rows = self._level_targets(self.data, of_residuals), self._weighted_sample
        max_bins, weights = min(self.max_bins, COARSE_BINS), self.data.support_weights

        def learn(columns: Combination) -> tuple[Encoder, list[Array]]:
            levels = self.data.levels(columns).pooled(weights, lists_every_key=len(columns) == 1)
            encoder = statistic.encode(columns, levels, targets)
            places = levels.places.join(getitem, rows)
            slots = (slot[places].astype(np.float64) for slot in encoder.statistics)
            return encoder, [edges_of(values, max_bins) for values in slots]

        return parallel_map(learn, combinations, self._threads_for(len(combinations)))

    def _level_targets(self, data: SlicedDataset, of_residuals: bool) -> LevelTargets:
        if of_residuals:
            residuals = data.parts.map(lambda part: np.ascontiguousarray(part.residuals[:, :-1].T))
            return statistic.level_targets(residuals, data.parts.map(_residual_weights), True)
        loss, y = self.loss, data.y
        if loss.has_own_units:
            # A user's own loss would scale each slice's targets by that slice's mean and spread.
            loss, sample = SquaredError(), data.sample(SAMPLE_ROWS, self.key).gather_arrays()[0]
            y = y.map(loss.targets, loss.fit_link(sample, None))
        return statistic.level_targets(y.map(loss.level_targets), data.weights)

    def _threads_for(self, n_columns: int) -> int:
        return self.n_threads if len(self.data) > 4000 and n_columns > 1 else 1


def large_categories(schema: Schema) -> list[int]:
    """Return the columns that have too many levels for indicators, and no order."""
    columns = enumerate(schema.columns)
    return [j for j, c in columns if len(c.levels) > MAX_INDICATED_LEVELS and not c.order]


def _residual_weights(part: Any) -> Array:
    return np.asarray(
        part.residuals[:, -1] * (1 if part.weights is None else part.weights), np.float32
    )


def keeps_sparse(features: Features, data: SlicedDataset) -> bool:
    return features.are_the_columns and data.stays_sparse


def _buckets_of(table: Table, features: Features, is_sparse: bool, n_threads: int) -> Buckets:
    if is_sparse:
        return sparse_buckets(features, table.sparse, n_threads)
    return Bucketizer(features).bucketize(table, n_threads)


def _plain_buckets(table: Table, features: Features, n_threads: int) -> Array:
    """Room for the buckets of all features. Those of statistics and scores are left to fill."""
    buckets = np.empty((len(features), table.n_rows), np.uint8)
    plain = np.flatnonzero(~np.isin(features.definitions[:, 0], (LOOKUP, SCORE)))
    Bucketizer(features, plain).bucketize_among(table, n_threads, buckets)
    return buckets


def _put_statistics(
    buckets: Array,
    bucketizer: Bucketizer,
    first: int,
    shares: Array,
    unseen: Array,
    places: Array,
    means: Array,
) -> None:
    """Write an encoder's buckets. The rows of pooled levels get the statistics `unseen`."""
    means[:, places == len(shares) - 1] = unseen[COUNT + 1 :, None]
    bucketizer.put(first, shares.astype(np.float64)[None, places], buckets)
    bucketizer.put(first + 1, means, buckets)


def _without_own_row(encoder: Encoder, n_rows: int) -> Array:
    """Return the shares of the keys, in which a rare one counts all its rows but one.

    A new row is not among its level's rows either. Trees tell by the share how far to trust a mean.
    """
    shares = encoder.statistics[COUNT]
    counts = np.rint(shares * n_rows)
    return np.where(counts <= _RARE_ROWS, (counts - 1).clip(0) / n_rows, shares).astype(np.float32)


def _places(table: Table, j: int) -> Array:
    return (table.column(j) - UNSEEN).astype(np.int32)


def values_of(table: Table, definition: Definition, rows: Array | slice) -> Array:
    """Return the values of a feature that needs no encoder or score, reading only its own
    columns.
    """
    kind, first, second = definition
    if kind in (VALUE, TEXT):
        return table.column(first if kind == VALUE else second, rows)
    columns = KINDS[kind].sources(no_features(table.schema), first, second)
    schema = Schema(tuple(table.schema.columns[j] for j in columns), named=False)
    local = np.array([(kind, 0, 1 if len(columns) == 2 else second)], np.int32)
    block = np.stack([table.column(j, rows) for j in columns])
    values = np.empty((1, block.shape[1]))
    compute_features(formulas_of(schema, local, ()), np.zeros(1, np.int64), block, values)
    return values[0]
