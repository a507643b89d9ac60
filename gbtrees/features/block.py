"""A *block* is some features of one kind, with all that they have learned.

A new kind subclasses `ColumnBlock`, or `BucketBlock` if it reads other features, and is listed in
`gbtrees.features.kinds`. Methods count a block's features from 0.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from gbtrees.data.display import decode, number_text, value_text
from gbtrees.data.libraries import pd
from gbtrees.data.schema import Column, Schema
from gbtrees.data.slices import PerSlice
from gbtrees.data.table import Table
from gbtrees.features.edges import edges_of_each
from gbtrees.features.expressions import Expression, Expressions
from gbtrees.features.levels import Levels, LevelTargets, Stages
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.threads import chunks_of, parallel_map

Selection = PerSlice[Array | slice]  # some of each slice's rows; a slice object stands for all

_FEATURES_AT_ONCE = 8  # the columns of a matrix are quicker to read together, but take more memory


@dataclass(frozen=True)
class FeatureSettings:
    """The tuned values of the kinds of feature."""

    most_indicators: int = 6  # a category with more levels is split by sets instead
    rounds_edges: bool = True  # so that they give back no row's value
    coarse_bins: int = 63  # for statistics, arithmetic and scores, which can be numerous
    most_group_features: int = 8  # of one column: more tell more levels apart, but take longer
    fewest_group_rows: int = 12  # statistics speak for the rarer levels, which splits would overfit
    n_stages: int = 128  # more tell a training row of more of its level's other rows
    # Bounds on the rows of the overall mean that a level's mean starts with.
    least_prior_weight: float = 0.01
    most_prior_weight: float = 10.0
    default_prior_weight: float = 3.0  # where the levels are too few or too many to estimate it
    rare_level_rows: int = 4  # up to here, a level's share leaves out the row that it describes
    most_rows_per_score: int = 10  # on average; trees would single out a kind of row by its score
    least_ridge_penalty: float = 0.1
    most_ridge_penalty: float = 1e4


@dataclass(frozen=True)
class Entities:
    """The columns that name customers, products and the like: see `gbtrees.training.entities`."""

    codes: list[int] = field(default_factory=list)  # the numbers that are also read as categories
    by_sets_alone: set[int] = field(default_factory=set)  # these get no statistics
    new_shares: dict[int, float] = field(default_factory=dict)  # of the rows to train on as new
    of_groups: set[int] = field(default_factory=set)  # each of their levels is within one group


class FeatureRows(Protocol):
    """The training rows that blocks learn from. They may be in slices on several machines."""

    @property
    def schema(self) -> Schema: ...
    @property
    def tables(self) -> PerSlice[Table]: ...
    @property
    def settings(self) -> FeatureSettings: ...
    @property
    def entities(self) -> Entities: ...
    @property
    def max_bins(self) -> int: ...
    @property
    def n_threads(self) -> int: ...
    def __len__(self) -> int: ...

    @property
    def n_all_rows(self) -> int:
        """The rows of the whole fit, of which a bag member has only some."""

    @property
    def edge_sample(self) -> Selection:
        """The rows that bucket edges are chosen on."""

    @property
    def sparse_sample(self) -> Any:
        """Those rows as a SciPy matrix, if they stay sparse, or else None."""

    @property
    def support_weights(self) -> PerSlice[Array] | None:
        """The weights by which `gbtrees.data.slices` judges a level."""

    @property
    def stages(self) -> PerSlice[Stages]:
        """The order in which rows may learn of one another's targets."""

    @property
    def averages_residuals(self) -> Sequence[bool]:
        """For each table of statistics that a large category gets, whether it is of residuals."""

    def levels(self, columns: tuple[int, ...]) -> Levels:
        """Return the rows' levels in some categories together, or in a column of codes."""

    def level_targets(self, of_residuals: bool) -> LevelTargets:
        """Return what is averaged by level: the targets, or what a pilot model leaves of them."""

    def regression_sample(self) -> tuple[Selection, Array, Array | None]:
        """Return a bounded sample of the rows, its targets ``[statistic, row]`` and its weights."""


class NewFeatures(NamedTuple):
    """A block, and the bucket edges of each of its features."""

    block: "FeatureBlock"
    edges: Sequence[Array]


@dataclass(frozen=True, eq=False)
class FeatureBlock(ABC):
    """What the two families of blocks share. By default a file stores the fields, as arrays."""

    kind: ClassVar[str]  # its name in a model file
    reads_targets: ClassVar[bool] = False  # then each bag member learns it again: `for_training`
    keeps_order: ClassVar[bool] = False  # a feature rises with its column, so it can be monotone
    is_set: ClassVar[bool] = False  # its buckets have no order, so trees split them by sets
    is_of_levels: ClassVar[bool] = False  # a split on it is told as a set of levels

    @classmethod
    def learn(cls, rows: FeatureRows) -> list[NewFeatures]:
        """Return the features of this kind that every model of these rows gets."""
        return []

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def sources(self, feature: int) -> tuple[int, ...]:
        """Return the columns that a feature is computed from."""

    @abstractmethod
    def express(self, ops: Expressions, chosen: Array) -> Expression:
        """Return the `chosen` features for an exporter, with the very values of `compute`."""

    @abstractmethod
    def describe(self, schema: Schema, feature: int) -> str:
        """Return a feature's name in the user's terms."""

    def threshold(self, schema: Schema, feature: int, edge: float, edges: Array) -> tuple[Any, str]:
        """Return the greatest value that goes left at one of the `edges`, and that as text."""
        return threshold_in(Column("", "number"), edge, edges)

    def condition(self, schema: Schema, feature: int, name: str, threshold: str) -> str:
        """Return the words for the rows that go left at a threshold."""
        return f"{name} ≤ {threshold}"

    def level_values(self, schema: Schema, feature: int) -> tuple[Array, Array]:
        """If `is_of_levels`, return the levels and their values, followed by an unseen one's."""
        raise NotImplementedError

    def select(self, chosen: Array) -> Self:
        """Return the block of some of these features."""
        raise NotImplementedError(f"The features of a {self.kind} block stay together.")

    def joined(self, other: Any) -> Self | None:
        """Return one block with these features and then those of `other`, if there can be one."""
        return None

    def relevelled(self, old: Schema, new: Schema, moves: Mapping[int, Array]) -> Self:
        """Return this block after some columns have gained levels, which moves their codes.

        ``moves[column][code + 1]`` is the new code + 1, for the columns that have changed.
        """
        return self

    def fits_targets(self, n_statistics: int) -> bool:
        """Return whether a block from a file suits a loss that averages so many targets."""
        return True

    def to_arrays(self) -> dict[str, Array]:
        """Return the arrays that a model file stores, by name."""
        return {part.name: getattr(self, part.name) for part in fields(self)}

    @classmethod
    @abstractmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema) -> Self:
        """Undo `to_arrays`. Raise ValueError unless they are sound: kernels check no bounds."""


class ColumnBlock(FeatureBlock):
    """Features that are computed from a table's columns."""

    is_blank_with_column: ClassVar[bool] = False  # each is missing wherever its one column is

    @abstractmethod
    def compute(self, schema: Schema, feature: int, columns: Array) -> Array:
        """Return a feature's float64 values, from ``columns[i, row]`` of the rows it `reads`."""

    def reads(self, feature: int) -> tuple[int, ...]:
        """Return the rows of a table's block that a feature is computed from."""
        return self.sources(feature)

    def can_be_blank_alone(self) -> Array:
        """Return whether each feature can be missing in a row that has all its columns."""
        return np.zeros(len(self), bool)

    def for_training(self, rows: FeatureRows) -> tuple[Self, PerSlice[Array]]:
        """If `reads_targets`, return the block as these rows alone give it.

        Also return their values ``[feature, row]``, none of which has seen its own row's target.
        """
        raise NotImplementedError

    def values_of(self, table: Table, feature: int, rows: Array | slice = slice(None)) -> Array:
        """Return one feature of a table, reading no other columns than it needs."""
        columns = [table.column(column, rows) for column in self.reads(feature)]
        stacked = columns[0][None] if len(columns) == 1 else np.stack(columns)
        return self.compute(table.schema, feature, stacked)

    def values_of_some(self, table: Table, features: slice, rows: Array | slice) -> Array:
        """Return `values_of` for a run of features, as a new array ``[feature, row]``."""
        return np.array([self.values_of(table, f, rows) for f in range(len(self))[features]], float)

    def with_edges(self, rows: FeatureRows, max_bins: int | None = None) -> NewFeatures:
        """Return this block with edges that give its buckets even shares of the `rows`."""
        most_bins = min(rows.max_bins, max_bins or rows.max_bins)

        def learn_edges(features: slice) -> list[Array]:
            by_part = rows.tables.collect(self.values_of_some, features, rows.edge_sample)
            samples = by_part[0] if len(by_part) == 1 else np.hstack(by_part)
            return edges_of_each(samples, most_bins, rows.settings.rounds_edges)

        n_at_once = min(-(-len(self) // rows.n_threads), _FEATURES_AT_ONCE)
        groups = parallel_map(learn_edges, chunks_of(len(self), max(n_at_once, 1)), rows.n_threads)
        return NewFeatures(self, [edges for group in groups for edges in group])


class BucketInputs(NamedTuple):
    """The features that a `BucketBlock` reads, on some training rows."""

    buckets: PerSlice[Array]  # of all features, ``[feature, row]``
    edges: list[Array]  # of each input
    is_free: Array  # whether an input has an order, and no monotone constraint


@dataclass(frozen=True, eq=False)
class BucketBlock(FeatureBlock):
    """Features that are computed from the buckets of some features of column blocks."""

    is_sum: ClassVar[bool] = False  # of a term for each input, whose mean in training was 0

    inputs: Array  # int64, ascending: those features' numbers

    @abstractmethod
    def compute(self, buckets: Array) -> Array:
        """Return float64 ``[feature, row]``, from contiguous ``buckets[input, row]``."""

    @abstractmethod
    def input_strengths(self) -> Array:
        """Return ``[feature, input]``: how far each input can move each feature."""

    def terms_of(self, buckets: Array, chosen: Array) -> Array:
        """If `is_sum`, return float64 ``[feature, row, input]``, which add up to some features."""
        raise NotImplementedError

    def sources(self, feature: int) -> tuple[int, ...]:
        return ()

    def fits_inputs(self, n_buckets: Array) -> bool:
        """Return whether a block from a file suits inputs with so many buckets."""
        return True

    def for_training(
        self, rows: FeatureRows, inputs: BucketInputs, edges: list[Array]
    ) -> NewFeatures:
        """If `reads_targets`, return the block and its `edges` as these rows alone give them."""
        raise NotImplementedError


def threshold_in(unit: Column, edge: float, edges: Array) -> tuple[Any, str]:
    """Return one of a feature's `edges` as a value of the column `unit`, and as text."""
    if unit.kind != "number":
        time = pd.Index(decode(unit, np.array([edge])))[0]
        return time, value_text(time)
    if unit.origin and np.isfinite(edge):  # too large for a float
        whole = unit.origin + int(np.floor(edge))
        return whole, str(whole)
    # The text needs enough digits to tell the edge from its neighbours.
    others = edges[np.isfinite(edges) & (edges != edge)]
    gap = np.abs(others / 2 - edge / 2).min(initial=abs(edge))
    digits = np.log10(abs(edge)) - np.log10(gap) + 2 if np.isfinite(edge) and edge and gap else 0
    return edge, number_text(edge, min(max(int(digits), 4), 17))
