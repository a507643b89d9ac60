"""Learning features from the training rows, and bucketizing rows for one bag member."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gbtrees.data import encoders, ridge
from gbtrees.data.bucketizer import Bucketizer
from gbtrees.data.edges import SAMPLE_ROWS, edges_of, sample_of
from gbtrees.data.encoders import COUNT, Encoder, LevelTargets
from gbtrees.data.features import Definition, Features, append_features, formulas_of
from gbtrees.data.schema import Schema
from gbtrees.data.sparse import sparse_buckets, sparse_edges, stays_sparse
from gbtrees.data.table import Table
from gbtrees.losses.base import Loss
from gbtrees.ops.buckets import Array, Buckets
from gbtrees.ops.features import (
    INDICATOR,
    LOOKUP,
    SCORE,
    VALUE,
    compute_features,
    compute_scores,
    has_two_columns,
)
from gbtrees.ops.randomness import derive_key
from gbtrees.ops.threads import parallel_map
from gbtrees.training.constraints import Constraints
from gbtrees.training.dataset import Dataset

Combination = tuple[int, ...]  # of category columns

_MAX_INDICATED_LEVELS = 6
_COARSE_BINS = 63  # for statistics, and for the scores of many classes: more only cost time


@dataclass(frozen=True)
class Featurizer:
    """`data.y` holds the targets as the loss takes them."""

    data: Dataset
    loss: Loss
    max_bins: int
    key: int
    n_threads: int
    constraints: Constraints
    is_frozen: bool = False  # the features were learned from other rows, and stay as they are

    def of_columns(self) -> Features:
        """A column's value, an indicator for each of a few levels, or statistics for many."""
        table = self.data.table
        definitions: list[Definition] = []
        combinations: list[Combination] = []
        for j, column in enumerate(table.schema.columns):
            n_levels = len(column.levels)
            if column.kind != "category":
                definitions.append((VALUE, j, 0))
            elif n_levels <= _MAX_INDICATED_LEVELS:
                has_missing = table.column(j).min() < 0
                codes = range(-int(has_missing), n_levels)
                definitions += [(INDICATOR, j, code) for code in codes[len(codes) == 2 :]]
            else:
                combinations.append((j,))
        return self.extend(_no_features(table.schema), definitions, combinations)

    def extend(
        self,
        features: Features,
        definitions: Sequence[Definition],
        combinations: Sequence[Combination] = (),
    ) -> Features:
        """Add features, and an encoder with its features for each combination of categories."""
        table, all_definitions = self.data.table, list(definitions)
        rows = sample_of(table.n_rows, SAMPLE_ROWS, derive_key(self.key, "edges"))
        are_the_columns = definitions == [(VALUE, j, 0) for j in range(len(table.schema.columns))]
        if are_the_columns and stays_sparse(table):
            edges = sparse_edges(table.sparse, rows, self.max_bins)
        else:
            edges = parallel_map(
                lambda one: edges_of(values_of(table, one, rows), self.max_bins),
                definitions,
                self._threads_for(len(definitions)),
            )
        all_encoders = list(features.encoders)
        for encoder, slot_edges in self._learn_encoders(combinations, rows):
            all_definitions += [
                (LOOKUP, len(all_encoders), slot) for slot in range(len(slot_edges))
            ]
            all_encoders.append(encoder)
            edges += slot_edges
        return append_features(
            replace(features, encoders=tuple(all_encoders)), all_definitions, edges
        )

    def add_scores(self, features: Features) -> Features:
        """Add ridge scores that read all of `features`."""
        data = self.data.take(sample_of(len(self.data), SAMPLE_ROWS, derive_key(self.key, "edges")))
        buckets = self._training_buckets(features, data, self.key)[0]
        starts = np.cumsum([0, *features.n_buckets], dtype=np.int64)
        terms = self._fit_terms(features, data, buckets)
        values = np.empty((len(terms), len(data)))
        compute_scores(starts, terms, np.arange(len(terms)), buckets, 0, values)
        max_bins = self.max_bins if len(terms) == 1 else min(self.max_bins, _COARSE_BINS)
        return append_features(
            replace(features, term_starts=starts, terms=terms),
            [(SCORE, score, 0) for score in range(len(terms))],
            [edges_of(score, max_bins) for score in values],
        )

    def member_buckets(
        self, features: Features, training: Dataset, held_out: Table | None, key: int
    ) -> tuple[Buckets, Buckets | None, Features]:
        """Both tables' buckets, and `features` with statistics and scores from `training` alone."""
        buckets: Buckets
        if not self.is_frozen and (features.encoders or len(features.terms)):
            buckets, features = self._training_buckets(features, training, key)
        else:
            buckets = buckets_of(features, training.table, self.n_threads)
        held = None if held_out is None else buckets_of(features, held_out, self.n_threads)
        return buckets, held, features

    def _training_buckets(
        self, features: Features, data: Dataset, key: int
    ) -> tuple[Array, Features]:
        """Buckets in which no statistic has seen its own row, and the features of these rows."""
        bucketizer = Bucketizer(features)
        buckets = bucketizer.bucketize(data.table, self.n_threads)
        if features.encoders:
            own, targets = [], self._level_targets(data, key)
            for i, encoder in enumerate(features.encoders):
                levels = encoders.find_levels(data.table, encoder.columns, encoder.keys)
                theirs, ordered = encoders.encode(encoder.columns, *levels, targets)
                own.append(encoders.with_means_of(encoder, theirs))
                is_first = (features.definitions == (LOOKUP, i, COUNT + 1)).all(axis=1)
                bucketizer.put(int(is_first.argmax()), ordered, buckets)
            features = replace(features, encoders=tuple(own))
        if len(features.terms):
            terms = self._fit_terms(features, data, buckets[: len(features.term_starts) - 1])
            features = replace(features, terms=terms)
            Bucketizer(features).refresh_scores(buckets)
        return buckets, features

    def _fit_terms(self, features: Features, data: Dataset, buckets: Array) -> Array:
        rows = sample_of(len(data), ridge.SAMPLE_ROWS, derive_key(self.key, "ridge"))
        sample = data.take(rows)
        targets = self.loss.level_targets(sample.y)
        inputs, directions = buckets[:, rows], self.constraints.feature_directions(features)
        if directions.any():  # an input that is always missing gets no terms
            inputs = inputs * (directions[: len(inputs), None] == 0)
        return ridge.fit_terms(features, inputs, targets, sample.weights)

    def _learn_encoders(
        self, combinations: Sequence[Combination], rows: Array | slice
    ) -> list[tuple[Encoder, list[Array]]]:
        """Each combination's encoder, and the edges of its slots.

        Edges lie between the levels' final statistics. Finer ones would only let trees split on
        the noise in training rows' statistics.
        """
        if not combinations:
            return []
        targets = self._level_targets(self.data, self.key)
        max_bins = min(self.max_bins, _COARSE_BINS)

        def learn(columns: Combination) -> tuple[Encoder, list[Array]]:
            keys, places = encoders.find_levels(self.data.table, columns)
            encoder = encoders.encode(columns, keys, places, targets)[0]
            slots = (slot[places[rows]].astype(np.float64) for slot in encoder.statistics)
            return encoder, [edges_of(values, max_bins) for values in slots]

        return parallel_map(learn, combinations, self._threads_for(len(combinations)))

    def _level_targets(self, data: Dataset, key: int) -> LevelTargets:
        targets = self.loss.level_targets(data.y)
        return encoders.level_targets(targets, data.weights, data.groups, derive_key(key, "stages"))

    def _threads_for(self, n_columns: int) -> int:
        return self.n_threads if len(self.data) > 4000 and n_columns > 1 else 1


def buckets_of(features: Features, table: Table, n_threads: int) -> Buckets:
    if features.are_the_columns and stays_sparse(table):
        return sparse_buckets(features, table.sparse, n_threads)
    return Bucketizer(features).bucketize(table, n_threads)


def values_of(table: Table, definition: Definition, rows: Array | slice) -> Array:
    """The values of a feature that needs no encoder or score, reading only its own columns."""
    kind, first, second = definition
    if kind == VALUE:
        return table.column(first, rows)
    columns = (first, second) if has_two_columns(kind) else (first,)
    schema = Schema(tuple(table.schema.columns[j] for j in columns), named=False)
    local = np.array([(kind, 0, 1 if has_two_columns(kind) else second)], np.int32)
    block = np.stack([table.column(j, rows) for j in columns])
    values = np.empty((1, block.shape[1]))
    compute_features(formulas_of(schema, local, ()), np.zeros(1, np.int64), block, values)
    return values[0]


def _no_features(schema: Schema) -> Features:
    none = np.zeros(1, np.int64)
    return Features(
        schema,
        np.empty((0, 3), np.int32),
        (),
        np.empty(0),
        none,
        none,
        np.empty((0, 0), np.float32),
    )
