"""A model's features: how each is computed from the columns, and where its buckets end."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.features.edges import join_edges
from gbtrees.features.units import UNIT, Units
from gbtrees.ops.arrays import Array
from gbtrees.ops.edges import search_table
from gbtrees.ops.features import ENCODER, LEVELS, SCORE, VALUE, Formulas

Definition = tuple[int, int, int]

# What stands for a blank in a column that had none in training. First, unless the slope is NaN, it
# is ``donor * slope + intercept``, where the donor is another column. If it is still blank, it
# counts in arithmetic as the mean, or when it divides as the divisor. Those may be NaN too.
MEAN, DIVISOR, DONOR, SLOPE, INTERCEPT = range(N_FILL_FIELDS := 5)
PRIOR_WEIGHT = 3.0  # a level's mean starts as if this many rows had had the overall mean


@dataclass(frozen=True, eq=False)
class Encoder:
    """A table of statistics by key: the levels of `columns`, as one number."""

    columns: tuple[int, ...]
    keys: Array  # int64, ascending
    statistics: Array  # float32 [slot, key], with one more key for all that are not listed
    counts: Array  # float32 [key]: the weight behind each mean
    prior_weight: float = PRIOR_WEIGHT
    of_residuals: bool = False  # it averages what a pilot model leaves, not the targets


def key_factors(schema: Schema, columns: tuple[int, ...]) -> list[int]:
    """Return what each column's code + 1 is multiplied by in a key, followed by the number
    of keys.
    """
    factors = [1]
    for j in columns:
        factors.append(factors[-1] * (len(schema.columns[j].levels) + 1))
    return factors


@dataclass(frozen=True, eq=False)
class Features:
    """See `gbtrees.features.kinds`. Scores come last, and read the leading features."""

    schema: Schema
    definitions: Array  # int32 [n_features, 3]
    encoders: tuple[Encoder, ...]
    edges: Array  # float64: every feature's, one after another
    edge_starts: Array  # int64 [n_features + 1]
    term_starts: Array  # int64 [n_score_inputs + 1]
    terms: Array  # float32 [n_scores, term_starts[-1]]: a score's term for each input's bucket
    fills: Array = field(default_factory=lambda: np.empty((0, N_FILL_FIELDS)))  # by column, or none
    level_tables: tuple[Array, ...] = ()  # float32, by a level's code counted from `UNSEEN`
    blank_ranges: Array | None = None  # float64 [n_columns, 2]: values that stand for a blank
    units: Units | None = None

    def __len__(self) -> int:
        return len(self.definitions)

    @property
    def n_buckets(self) -> Array:
        return np.diff(self.edge_starts) + 2

    @property
    def are_sets(self) -> Array:
        """Whether each feature's buckets have no order, so that trees split them by sets."""
        return np.asarray(self.definitions[:, 0] == LEVELS)

    @property
    def are_units(self) -> Array:
        """Whether each feature is a hidden unit. Those are the last of the scores."""
        return np.asarray((self.definitions[:, 0] == SCORE) & (self.definitions[:, 2] == UNIT))

    def with_their_inputs(self, wanted: Array) -> Array:
        """Return some features, and those that any scores among them read, ascending."""
        is_unit = self.are_units[wanted]
        if ((self.definitions[wanted, 0] == SCORE) & ~is_unit).any():
            wanted = np.union1d(np.arange(len(self.term_starts) - 1), wanted)
        return np.union1d(self.units.inputs, wanted) if self.units and is_unit.any() else wanted

    def edges_of(self, feature: int) -> Array:
        return self.edges[self.edge_starts[feature] : self.edge_starts[feature + 1]]

    def buckets_of(self, feature: int, values: Array) -> Array:
        """Return the buckets that some values of a feature fall in."""
        return np.where(np.isnan(values), 0, np.searchsorted(self.edges_of(feature), values) + 1)

    def codes_of(self, encoder: Encoder) -> Array:
        """Return ``[column of the encoder, key]``: the code of the level, or `MISSING`."""
        factors = np.array(key_factors(self.schema, encoder.columns))[:, None]
        return np.asarray(encoder.keys % factors[1:] // factors[:-1] - 1)

    @cached_property
    def plain_columns(self) -> set[int]:
        """The columns that are features as they stand."""
        return set(self.definitions[self.definitions[:, 0] == VALUE, 1].tolist())

    @cached_property
    def are_the_columns(self) -> bool:
        """Whether feature ``j`` is simply column ``j``."""
        are_values = self.blank_ranges is None and bool((self.definitions[:, 0] == VALUE).all())
        return are_values and np.array_equal(
            self.definitions[:, 1], np.arange(len(self.schema.columns))
        )

    @cached_property
    def search_table(self) -> tuple[Array, Array]:
        return search_table(self.edges, self.edge_starts)

    @cached_property
    def formulas(self) -> Formulas:
        return formulas_of(
            self.schema, self.definitions, self.encoders, self.fills, self.level_tables
        )

    @cached_property
    def imputed_columns(self) -> Array:
        return np.flatnonzero(~np.isnan(self.fills[:, SLOPE]))

    def imputed(self, block: Array) -> Array:
        """Return ``block[column, row]`` with the blanks filled in that have a donor.

        Values in `blank_ranges` first become blanks.
        """
        if (ranges := self.blank_ranges) is not None:
            block = np.where((ranges[:, :1] <= block) & (block <= ranges[:, 1:]), np.nan, block)
        columns = self.imputed_columns
        if not (columns.size and (is_blank := np.isnan(block[columns])).any()):
            return block
        fills, filled = self.fills[columns], block.copy()
        with np.errstate(over="ignore", invalid="ignore"):
            guesses = block[fills[:, DONOR].astype(int)] * fills[:, [SLOPE]] + fills[:, [INTERCEPT]]
        filled[columns] = np.where(is_blank, guesses, block[columns])
        return filled


def no_features(schema: Schema) -> Features:
    none, terms = np.zeros(1, np.int64), np.empty((0, 0), np.float32)
    return Features(schema, np.empty((0, 3), np.int32), (), np.empty(0), none, none, terms)


def formulas_of(
    schema: Schema,
    definitions: Array,
    encoders: tuple[Encoder, ...],
    fills: Array | None = None,
    level_tables: tuple[Array, ...] = (),
) -> Formulas:
    if fills is None or not len(fills):
        fills = np.full((len(schema.columns), N_FILL_FIELDS), np.nan)
    specs = np.zeros(len(encoders), ENCODER)
    first_key = first_value = 0
    for spec, encoder in zip(specs, encoders, strict=True):
        spec["columns"][: len(encoder.columns)] = encoder.columns
        spec["factors"][: len(encoder.columns)] = key_factors(schema, encoder.columns)[:-1]
        spec["first_key"], spec["first_value"] = first_key, first_value
        spec["n_keys"] = len(encoder.keys)
        first_key = first_key + len(encoder.keys)
        first_value = first_value + encoder.statistics.size
    return Formulas(
        definitions,
        np.array([column.origin for column in schema.columns], np.float64),
        specs,
        np.concatenate([np.empty(0, np.int64), *(e.keys for e in encoders)]),
        np.concatenate([np.empty(0, np.float32), *(e.statistics.ravel() for e in encoders)]),
        np.ascontiguousarray(fills[:, [MEAN, DIVISOR]]),
        np.cumsum([0, *map(len, level_tables)], dtype=np.int64),
        np.concatenate([np.empty(0, np.float32), *level_tables]),
    )


def drop_features(features: Features, dropped: Array) -> Features:
    """`features` must have no scores, which read the others by their numbers."""
    is_kept, sizes = ~np.isin(np.arange(len(features)), dropped), np.diff(features.edge_starts)
    return replace(
        features,
        definitions=features.definitions[is_kept],
        edges=features.edges[np.repeat(is_kept, sizes)],
        edge_starts=np.cumsum([0, *sizes[is_kept]], dtype=np.int64),
    )


def append_level_tables(
    features: Features, kind: int, column: int, tables: Sequence[Array], edges: Sequence[Array]
) -> Features:
    """Add a feature of `kind`, LEVELS or RANK, for each table of a category `column`."""
    first = len(features.level_tables)
    all_tables = (*features.level_tables, *(table.astype(np.float32) for table in tables))
    definitions = [(kind, column, first + i) for i in range(len(tables))]
    return append_features(replace(features, level_tables=all_tables), definitions, edges)


def append_features(
    features: Features, definitions: Sequence[Definition], edges: Sequence[Array]
) -> Features:
    new_edges, new_starts = join_edges([features.edges, *edges])
    return replace(
        features,
        definitions=np.vstack([features.definitions, np.reshape(definitions, (-1, 3))]).astype(
            np.int32
        ),
        edges=new_edges,
        edge_starts=np.concatenate([features.edge_starts, new_starts[2:]]),
    )
