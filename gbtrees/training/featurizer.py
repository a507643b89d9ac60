"""Learning features from the training rows, and bucketizing rows for one bag member."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gbtrees.data import encoders
from gbtrees.data.bucketizer import Bucketizer
from gbtrees.data.edges import SAMPLE_ROWS, edges_of, join_edges, sample_of
from gbtrees.data.encoders import COUNT, Encoder, LevelTargets
from gbtrees.data.features import Definition, Features, append_features, formulas_of
from gbtrees.data.schema import Schema
from gbtrees.data.sparse import sparse_buckets, sparse_edges, stays_sparse
from gbtrees.data.table import Table
from gbtrees.losses.base import Loss
from gbtrees.ops.buckets import Array, Buckets
from gbtrees.ops.features import INDICATOR, LOOKUP, SUM, VALUE, compute_features
from gbtrees.ops.randomness import derive_key
from gbtrees.ops.threads import parallel_map
from gbtrees.training.dataset import Dataset
from gbtrees.training.knobs import K
from gbtrees.training.scores import fit_terms

Combination = tuple[int, ...]  # of category columns


@dataclass(frozen=True)
class Featurizer:
    """`data.y` holds the targets as the loss takes them."""

    data: Dataset
    loss: Loss
    max_bins: int
    key: int
    n_threads: int

    def of_columns(self) -> Features:
        """A feature per number or date, an indicator per level of a small category, else statistics."""
        table = self.data.table
        definitions: list[Definition] = []
        combinations: list[Combination] = []
        for j, column in enumerate(table.schema.columns):
            n_levels = len(column.levels)
            if column.kind != "category":
                definitions.append((VALUE, j, 0))
            elif n_levels <= K.one_hot:
                has_missing = table.column(j).min() < 0
                codes = range(-has_missing.item(), n_levels)
                definitions += [(INDICATOR, j, code) for code in codes[len(codes) == 2 :]]
                if K.both and n_levels > 2:
                    combinations.append((j,))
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
        if stays_sparse(table) and definitions == [
            (VALUE, j, 0) for j in range(table.sparse.shape[1])
        ]:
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

    def relearn(self, features: Features) -> Features:
        """The same features with these rows' statistics, keeping those of levels that they lack."""
        fresh = self._learn_encoders(
            [encoder.columns for encoder in features.encoders], slice(None)
        )
        pairs = zip(features.encoders, fresh, strict=True)
        return replace(
            features, encoders=tuple(encoders.merge(old, new) for old, (new, _) in pairs)
        )

    def member_buckets(
        self, features: Features, training: Dataset, held_out: Table | None, key: int
    ) -> tuple[Buckets, Buckets | None]:
        """Both tables' buckets, with target statistics from the `training` rows alone."""
        buckets = buckets_of(features, training.table, self.n_threads)
        if features.encoders:
            assert isinstance(buckets, np.ndarray)
            bucketizer, own, targets = Bucketizer(features), [], self._level_targets(training, key)
            for i, encoder in enumerate(features.encoders):
                levels = encoders.find_levels(training.table, encoder.columns, encoder.keys)
                theirs, ordered = encoders.encode(encoder.columns, *levels, targets)
                own.append(encoders.with_means_of(encoder, theirs))
                first = np.flatnonzero((features.definitions == (LOOKUP, i, COUNT + 1)).all(axis=1))
                bucketizer.put(int(first[0]), ordered, buckets)
            features = replace(features, encoders=tuple(own))
        if len(features.terms):
            n_inputs = len(features.term_starts) - 1
            terms, loo = fit_terms(features, buckets[:n_inputs], self.loss.level_targets(training.y))
            features = replace(features, terms=terms)
            Bucketizer(features).refresh_scores(buckets)
            if K.loo:
                Bucketizer(features).put(len(features) - len(terms), loo, buckets)
        return buckets, None if held_out is None else buckets_of(features, held_out, self.n_threads)

    def _learn_encoders(
        self, combinations: Sequence[Combination], rows: Array | slice
    ) -> list[tuple[Encoder, list[Array]]]:
        """Each combination's encoder, and the edges of its slots as training rows will see them."""
        if not combinations:
            return []
        targets = self._level_targets(self.data, self.key)
        max_bins = min(self.max_bins, K.stat_bins)

        def learn(columns: Combination) -> tuple[Encoder, list[Array]]:
            keys, places = encoders.find_levels(self.data.table, columns)
            encoder, ordered = encoders.encode(columns, keys, places, targets)
            if K.final_edges:
                ordered = encoder.statistics[1:, places].astype(np.float64)
            shares = encoder.statistics[COUNT, places[rows]].astype(np.float64)
            return encoder, [edges_of(values, max_bins) for values in (shares, *ordered[:, rows])]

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
    columns = (first, second) if kind >= SUM else (first,)
    schema = Schema(tuple(table.schema.columns[j] for j in columns), named=False)
    local = np.array([(kind, 0, 1 if kind >= SUM else second)], np.int32)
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
