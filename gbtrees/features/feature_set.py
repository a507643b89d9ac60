"""A model's features: the blocks that compute them, and where their buckets end."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np

from gbtrees.data.libraries import sparse
from gbtrees.data.schema import Schema
from gbtrees.data.stored import arrays_under, prefixed, require_sound, take
from gbtrees.features.block import BucketBlock, FeatureBlock, FeatureRows, NewFeatures
from gbtrees.features.formulas import FormulaWriter, KernelBlock
from gbtrees.features.imputation import Imputation
from gbtrees.features.kinds import KINDS
from gbtrees.features.kinds.columns import FurtherFloats, Values
from gbtrees.features.kinds.levels import Indicators
from gbtrees.features.kinds.statistic import Statistics
from gbtrees.features.levels import MAX_KEYS, key_factors
from gbtrees.ops.arrays import Array
from gbtrees.ops.bucketize import search_table
from gbtrees.ops.buckets import MAX_BUCKETS
from gbtrees.ops.features import Formulas

Block = TypeVar("Block", bound=FeatureBlock)
Sources = tuple[int, ...]  # a feature's columns, ascending; none if it reads other features


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """Trees know a feature by its number here. Those of bucket blocks come after all others.

    A block's features need not be side by side, but they keep their order. A value falls in bucket
    0 if it is missing, and otherwise in bucket 1 + the number of edges below it.
    """

    schema: Schema
    blocks: tuple[FeatureBlock, ...] = ()
    owners: Array = field(default_factory=lambda: np.empty(0, np.int32))  # each feature's block
    edges: Array = field(default_factory=lambda: np.empty(0))  # every feature's, end to end
    edge_starts: Array = field(default_factory=lambda: np.zeros(1, np.int64))
    imputation: Imputation = field(default_factory=Imputation)

    @classmethod
    def learn(cls, rows: FeatureRows, kinds: Iterable[type[FeatureBlock]] = KINDS) -> Self:
        """Return the features that every model of these rows gets."""
        features = cls(rows.schema).extended(new for kind in kinds for new in kind.learn(rows))
        # The plain features come first, in the order of their columns.
        columns = np.full(len(features), len(rows.schema.columns))
        for block, ids in features.of_kind(FeatureBlock):
            if isinstance(block, Values | Indicators | FurtherFloats):
                columns[ids] = block.columns
        return features._take(np.argsort(columns, kind="stable"))

    def __len__(self) -> int:
        return len(self.owners)

    @cached_property
    def ids(self) -> list[Array]:
        """The numbers of each block's features."""
        return [np.flatnonzero(self.owners == number) for number in range(len(self.blocks))]

    def locate(self, feature: int) -> tuple[Any, int]:
        """Return a feature's block, and its place in that block."""
        owner = self.owners[feature]
        return self.blocks[owner], int(self.ids[owner].searchsorted(feature))

    def of_kind(self, kind: type[Block]) -> Iterator[tuple[Block, Array]]:
        """Yield each block of a kind, with the numbers of its features."""
        for block, ids in zip(self.blocks, self.ids, strict=True):
            if isinstance(block, kind):
                yield block, ids

    def mask(self, test: Callable[[Any], Any]) -> Array:
        """Return whether each feature passes a test, which answers for a block or its features."""
        mask = np.zeros(len(self), bool)
        for block, ids in zip(self.blocks, self.ids, strict=True):
            mask[ids] = test(block)
        return mask

    @cached_property
    def n_direct(self) -> int:
        """How many features are computed from the columns themselves."""
        return sum(len(block) for block in self.blocks if not isinstance(block, BucketBlock))

    @property
    def n_buckets(self) -> Array:
        return np.diff(self.edge_starts) + 2

    @cached_property
    def are_sets(self) -> Array:
        """Whether each feature's buckets have no order, so that trees split them by sets."""
        return self.mask(lambda block: block.is_set)

    @cached_property
    def of_values(self) -> dict[int, int]:
        """For each column that is a feature as it stands, the first such feature."""
        features: dict[int, int] = {}
        for block, ids in self.of_kind(Values):
            features |= zip(block.columns[::-1].tolist(), ids[::-1].tolist(), strict=True)
        return features

    @cached_property
    def are_the_columns(self) -> bool:
        """Whether feature ``j`` is simply column ``j``."""
        if len(self.blocks) != 1 or self.imputation.blank_ranges is not None:
            return False
        every_column = np.arange(len(self.schema.columns))
        block = self.blocks[0]
        return isinstance(block, Values) and np.array_equal(block.columns, every_column)

    def edges_of(self, feature: int) -> Array:
        return self.edges[self.edge_starts[feature] : self.edge_starts[feature + 1]]

    def buckets_of(self, feature: int, values: Array) -> Array:
        """Return the buckets that some values of a feature fall in."""
        return np.where(np.isnan(values), 0, np.searchsorted(self.edges_of(feature), values) + 1)

    def with_their_inputs(self, wanted: Array) -> Array:
        """Return some features, and those that they read, ascending."""
        for block, ids in self.of_kind(BucketBlock):
            if np.isin(ids, wanted).any():
                wanted = np.union1d(block.inputs, wanted)
        return wanted

    @cached_property
    def sources(self) -> list[Sources]:
        """The columns that each feature is computed from."""
        sources: list[Sources] = [()] * len(self)
        for block, ids in zip(self.blocks, self.ids, strict=True):
            for place, feature in enumerate(ids.tolist()):
                sources[feature] = tuple(sorted(set(block.sources(place))))
        return sources

    def source_shares(self, strengths: Array | None = None) -> "sparse.csr_array":
        """Return ``[feature, column]``: the share of each feature that is credited to each column.

        A feature's columns share it by their `strengths`, or else equally. The inputs of a bucket
        block share its features by how far they can move them.
        """
        sources = self.sources[: self.n_direct]
        sizes = [len(columns) for columns in sources]
        features = np.repeat(np.arange(len(sources)), sizes)
        columns = np.array([column for columns in sources for column in columns], np.int64)
        weights = np.zeros(len(columns)) if strengths is None else strengths[columns]
        weights = np.where(np.bincount(features, weights)[features] != 0, weights, 1.0)
        shares = weights / np.bincount(features, weights)[features]
        shape = (self.n_direct, len(self.schema.columns))
        direct = sparse.csr_array((shares, (features, columns)), shape=shape)
        if self.n_direct == len(self):
            return direct
        reach = np.zeros((len(self) - self.n_direct, self.n_direct))
        for block, ids in self.of_kind(BucketBlock):
            reach[np.ix_(ids - self.n_direct, block.inputs)] = block.input_strengths()
        by_input = sparse.csr_array(reach / reach.sum(1, keepdims=True).clip(1e-300))
        return sparse.vstack([direct, by_input @ direct], format="csr")

    @cached_property
    def search_table(self) -> tuple[Array, Array]:
        return search_table(self.edges, self.edge_starts)

    @cached_property
    def formulas(self) -> Formulas:
        """The kernel's formulas. A feature that has none gets the first column."""
        writer = FormulaWriter(self.schema)
        definitions = np.zeros((self.n_direct, 3), np.int32)
        for block, ids in self.of_kind(KernelBlock):
            definitions[ids] = block.write_formulas(writer)
        return writer.finish(definitions)

    def extended(self, additions: Iterable[NewFeatures]) -> Self:
        """Return more features. Those of column blocks go before all that read buckets."""
        blocks = list(self.blocks)
        owners = self.owners.tolist()
        edges = [self.edges_of(feature) for feature in range(len(self))]
        n_direct = self.n_direct
        for block, new_edges in additions:
            if not len(block):
                continue
            place = len(owners) if isinstance(block, BucketBlock) else n_direct
            n_direct += 0 if isinstance(block, BucketBlock) else len(block)
            owners[place:place] = [_add_block(blocks, block)] * len(block)
            edges[place:place] = new_edges
        return replace(self, blocks=tuple(blocks), owners=np.array(owners, np.int32))._with(edges)

    def without(self, dropped: Any) -> Self:
        """Return the other features, in their order. None of those may read a dropped one."""
        kept = np.setdiff1d(np.arange(len(self)), dropped)
        blocks: list[FeatureBlock] = []
        new_owners = np.zeros(len(self.blocks), np.int32)
        for owner, (block, ids) in enumerate(zip(self.blocks, self.ids, strict=True)):
            chosen = np.flatnonzero(np.isin(ids, kept))
            if not len(chosen):
                continue
            if isinstance(block, BucketBlock):
                block = replace(block, inputs=kept.searchsorted(block.inputs))
            new_owners[owner] = len(blocks)
            blocks.append(block if len(chosen) == len(block) else block.select(chosen))
        return replace(self, blocks=tuple(blocks), owners=new_owners[self.owners])._take(kept)

    def with_substitute(self, feature: int, substitute: FeatureBlock) -> Self:
        """Return these features with a block of one in the place of `feature`, on its edges."""
        block, place = self.locate(feature)
        blocks = list(self.blocks)
        owners = self.owners.copy()
        if len(block) == 1:
            blocks[owners[feature]] = substitute
        else:
            blocks[owners[feature]] = block.select(np.delete(np.arange(len(block)), place))
            owners[feature] = len(blocks)
            blocks.append(substitute)
        return replace(self, blocks=tuple(blocks), owners=owners)

    def with_blocks(self, change: Callable[[Any], FeatureBlock], kind: type = FeatureBlock) -> Self:
        """Return the same features and buckets, with `change` made to each block of a kind."""
        blocks = [change(block) if isinstance(block, kind) else block for block in self.blocks]
        return replace(self, blocks=tuple(blocks))

    def with_edges(self, changed: Mapping[int, Array]) -> Self:
        """Return these features with other edges for some."""
        return self._with([changed.get(f, self.edges_of(f)) for f in range(len(self))])

    def with_levels(self, levels: Mapping[int, Sequence[str]]) -> Self:
        """Return these features with more levels, in the columns whose keys have room for them."""
        schema = self.schema
        moves = {}
        for j, new_levels in levels.items():
            larger = with_levels(schema, {j: new_levels})
            n_keys = [key_factors(larger, b.columns)[-1] for b, _ in self.of_kind(Statistics)]
            if new_levels and max(n_keys, default=0) < MAX_KEYS:
                codes = larger.columns[j].level_codes
                moves[j] = np.array([-1, *(codes[x] for x in schema.columns[j].levels)]) + 1
                schema = larger
        if not moves:
            return self
        moved = self.with_blocks(lambda block: block.relevelled(self.schema, schema, moves))
        return replace(moved, schema=schema)

    def to_data(self) -> tuple[list[str], dict[str, Array]]:
        """Return the kind of each block, and the arrays that a model file stores."""
        arrays = {"owners": self.owners, "edges": self.edges, "edge_starts": self.edge_starts}
        arrays |= prefixed("imputation/", self.imputation.to_arrays())
        for number, block in enumerate(self.blocks):
            arrays |= prefixed(f"{number}/", block.to_arrays())
        return [block.kind for block in self.blocks], arrays

    @classmethod
    def from_data(cls, schema: Schema, kinds: Sequence[str], arrays: Mapping[str, Array]) -> Self:
        """Undo `to_data`. Raise ValueError unless the data is sound."""
        classes = {kind.kind: kind for kind in KINDS}
        blocks = []
        for number, kind in enumerate(kinds):
            require_sound(kind in classes, f"it has features of the unknown kind {kind!r}")
            blocks.append(classes[kind].from_arrays(arrays_under(arrays, f"{number}/"), schema))
        owners = take(arrays, "owners", "int32", (None,))
        features = cls(
            schema=schema,
            blocks=tuple(blocks),
            owners=owners,
            edges=take(arrays, "edges", "float64", (None,)),
            edge_starts=take(arrays, "edge_starts", "int64", (len(owners) + 1,)),
            imputation=Imputation.from_arrays(arrays_under(arrays, "imputation/"), schema),
        )
        features._check()
        return features

    def _check(self) -> None:
        starts = self.edge_starts
        n_buckets = self.n_buckets
        is_bounded = (starts >= 0).all() and ((n_buckets >= 2) & (n_buckets <= MAX_BUCKETS)).all()
        is_whole = len(self) and starts[0] == 0 and starts[-1] == len(self.edges)
        require_sound(is_bounded and is_whole, "bad edge counts")
        ascend = np.concatenate([[True], self.edges[1:] > self.edges[:-1], [True]])
        ascend[starts] = True
        require_sound(ascend.all(), "a feature's edges do not ascend")
        sizes = [len(block) for block in self.blocks]
        do_fit = [len(ids) for ids in self.ids] == sizes and sum(sizes) == len(self) and all(sizes)
        require_sound(do_fit, "the blocks do not fit their features")
        for block, ids in self.of_kind(BucketBlock):
            require_sound(ids[0] >= self.n_direct, "a score comes before another kind of feature")
            ascend = np.diff(np.r_[-1, block.inputs, self.n_direct]) > 0
            is_sound = len(block.inputs) and ascend.all() and block.inputs.max() < self.n_direct
            is_sound = is_sound and block.fits_inputs(n_buckets[block.inputs])
            require_sound(is_sound, f"the inputs of its {block.kind} features are bad")

    def _take(self, features: Array) -> Self:
        """Return the owners and edges of some features. The blocks must suit those."""
        edges = [self.edges_of(feature) for feature in features.tolist()]
        return replace(self, owners=self.owners[features])._with(edges)

    def _with(self, edges: Sequence[Array]) -> Self:
        starts = np.cumsum([0, *map(len, edges)], dtype=np.int64)
        return replace(self, edges=np.concatenate([np.empty(0), *edges]), edge_starts=starts)


def _add_block(blocks: list[FeatureBlock], block: FeatureBlock) -> int:
    """Join `block` to one of its kind, or else append it. Return its place in the list."""
    for place, old in enumerate(blocks):
        if type(old) is type(block) and (joined := old.joined(block)) is not None:
            blocks[place] = joined
            return place
    blocks.append(block)
    return len(blocks) - 1


def with_levels(schema: Schema, levels: Mapping[int, Sequence[str]]) -> Schema:
    """Return `schema` with more levels in some columns. Levels are sorted, so codes move."""
    columns = schema.columns
    return schema.with_columns(
        {
            j: replace(columns[j], levels=tuple(sorted([*columns[j].levels, *new_levels])))
            for j, new_levels in levels.items()
        }
    )
