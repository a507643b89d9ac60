"""The rows of a fit, before they are bucketized."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import accumulate, compress, pairwise
from operator import attrgetter
from typing import Any

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.slices import PerSlice
from gbtrees.data.table import Table
from gbtrees.features.block import Selection
from gbtrees.features.bucketizer import is_sparse_enough
from gbtrees.features.constraints import Constraints
from gbtrees.features.levels import Levels, find_levels
from gbtrees.model.ensemble import Ensemble
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import row_hashes
from gbtrees.ops.runtime.threads import chunks_of
from gbtrees.tasks.losses.base import Link, Loss
from gbtrees.tasks.targets import Target
from gbtrees.tasks.task import Task

_CHUNK_VALUES = 1 << 17
_ODD = np.uint64(0x9E3779B97F4A7C15)
_MOST_ROWS_FOR_KEPT_LEVELS = 400_000  # with more, memory matters more than finding them again


@dataclass(frozen=True)
class Part:
    """Consecutive training rows that one process holds.

    `y` holds the user's numbers or class codes until `with_targets` puts it in the loss's units.
    """

    table: Table
    y: Array
    weights: Array | None = None
    groups: Array | None = None
    offsets: Array | None = None  # float64 [n_rows, 1 or n_logits], in raw units
    is_repeat: Array | None = None  # bool: whether a row only repeats the last, for its weight
    residuals: Array | None = None  # see `gbtrees.training.feature_search.pilot`

    def __len__(self) -> int:
        return self.table.n_rows

    @property
    def arrays(self) -> dict[str, Array]:
        """Those of the fields that have an item for each row, by name."""
        names = (field.name for field in fields(self) if field.name != "table")
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    @property
    def given_arrays(self) -> list[Array]:
        """Those that come from the user's arguments."""
        arrays = (self.y, self.weights, self.groups, self.offsets)
        return [array for array in arrays if array is not None]

    @staticmethod
    def joined(parts: Sequence["Part"]) -> "Part":
        if len(parts) == 1:
            return parts[0]
        names = parts[0].arrays
        arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        return Part(Table.joined([part.table for part in parts]), **arrays)

    def take(self, rows: Array | slice) -> "Part":
        """Return the given rows. A slice stands for all of them."""
        if isinstance(rows, slice):
            return self
        arrays = {name: array[rows] for name, array in self.arrays.items()}
        return Part(self.table.take(rows), **arrays)

    def recoded(self, schema: Schema) -> "Part":
        """Return these rows under a schema whose categories have other levels."""
        return replace(self, table=self.table.recoded(schema))

    @property
    def support_weights(self) -> Array | None:
        """The weights by which a level is judged to have enough rows to be stored.

        Those of a classifier's rows may follow their classes. A level would then be pooled for
        holding a rare class, and the trees would learn that unseen levels have that class. A
        row that was repeated for its weight counts once.
        """
        weights = self.weights
        if weights is not None and self.y.dtype.kind == "i":
            weights = np.sign(weights)
        if self.is_repeat is None:
            return weights
        return np.where(self.is_repeat, 0, 1 if weights is None else weights).astype(np.float64)

    def for_loss(self, loss: Loss) -> "Part":
        """Return these rows, with the offsets taken off `y` if the loss wants that."""
        if self.offsets is None or not loss.is_of_errors:
            return self
        y = self.y - (self.offsets if self.y.ndim > 1 else self.offsets[:, 0])
        return replace(self, y=y, offsets=None)

    def with_targets(self, loss: Loss, link: Link) -> "Part":
        """Return these rows, with `y` as the loss takes it."""
        part = self.for_loss(loss)
        if part.offsets is not None:
            loss.check_offsets(part.offsets)
        return replace(part, y=loss.targets(part.y, link))

    def logits(self, model: Ensemble, n_threads: int) -> Array:
        """Return the model's logits for these rows, with their offsets."""
        logits = model.predictor.logits(self.table, n_threads)
        logits += model.link.start(len(self), self.offsets) - model.link.base
        return logits

    def derivatives(self, loss: Loss, logits: Array) -> tuple[Array, Array, Array]:
        """Return weighted gradients, Hessians and losses at `logits`, after `with_targets`."""
        gradients, hessians = np.empty((2, *logits.shape), np.float32)
        losses = np.empty(len(self), np.float32)
        flat_logits = logits.astype(np.float32).ravel()
        if loss.is_pointwise:
            loss.derivatives(flat_logits, self.y, gradients.ravel(), hessians.ravel(), losses)
        else:
            differentiate = loss.bind(self.y, self.weights, self.groups, n_threads=1)
            differentiate(flat_logits, gradients.ravel(), hessians.ravel(), losses)
        if (weights := self.weights) is None:
            return gradients, hessians, losses
        return gradients * weights[:, None], hessians * weights[:, None], losses * weights

    def cells(self, rows: slice = slice(None)) -> Array:
        """Return every number of some rows, ``[cell, row]``: the table's, then the arrays'."""
        block = self.table.block(rows)
        return np.vstack(
            [block, *(a[rows].reshape(block.shape[1], -1).T for a in self.given_arrays)]
        )

    def checksum(self, first_row: int = 0) -> int:
        """Return a checksum of every value. It is a sum over the rows, so parts' sums merge."""
        total = 0
        for rows in chunks_of(len(self), max(_CHUNK_VALUES // len(self.table.schema.columns), 1)):
            values = self.cells(rows) + 0.0  # one zero
            values[np.isnan(values)] = np.nan  # and one NaN
            positions = first_row + np.arange(rows.start, rows.stop)
            cells = positions * len(values) + np.arange(len(values))[:, None]
            bits = values.view(np.uint64) ^ cells.astype(np.uint64) * _ODD
            for _ in range(2):
                bits = (bits ^ bits >> np.uint64(32)) * _ODD
            total += int(bits.sum())
        return total % 2**64


class Dataset:
    """All the rows of a fit, in parts: one in memory, or one on each worker of a cluster.

    Whatever is asked of the rows has the same answer however they are parted.
    """

    def __init__(self, parts: PerSlice[Part], schema: Schema) -> None:
        shapes = parts.collect(lambda part: (len(part), part.y.dtype.kind, set(part.arrays)))
        sizes = [size for size, _, _ in shapes]
        _, y_kind, self._names = shapes[0]
        self.parts = parts.only(sizes)  # without the empty ones
        self.schema = schema
        starts = accumulate(compress(sizes, sizes), initial=0)
        self.spans = self.parts.each(range(*ends) for ends in pairwise(starts))
        self.has_classes = y_kind == "i"
        self.has_weights = "weights" in self._names
        self.has_groups = "groups" in self._names
        self.has_offsets = "offsets" in self._names
        self.has_residuals = "residuals" in self._names
        self._n_rows = sum(sizes)
        self._levels: dict[tuple[int, ...], Levels] = {}

    @staticmethod
    def of(part: Part) -> "Dataset":
        return Dataset(PerSlice.of(part), part.table.schema)

    def __len__(self) -> int:
        return self._n_rows

    @cached_property
    def tables(self) -> PerSlice[Table]:
        return self.parts.map(attrgetter("table"))

    @cached_property
    def y(self) -> PerSlice[Array]:
        return self.parts.map(attrgetter("y"))

    @cached_property
    def weights(self) -> PerSlice[Array] | None:
        return self.parts.map(attrgetter("weights")) if self.has_weights else None

    @cached_property
    def support_weights(self) -> PerSlice[Array] | None:
        """As `Part.support_weights`."""
        is_needed = self.has_weights or "is_repeat" in self._names
        return self.parts.map(attrgetter("support_weights")) if is_needed else None

    @cached_property
    def stays_sparse(self) -> bool:
        entries = self.tables.collect(lambda table: getattr(table.sparse, "nnz", math.inf))
        return is_sparse_enough(sum(entries), len(self), len(self.schema.columns))

    @cached_property
    def has_gaps(self) -> bool:
        """Whether some row lacks one of several targets."""
        return any(self.y.collect(lambda y: y.ndim > 1 and bool(np.isnan(y).any())))

    def map(self, function: Callable[..., Part], *args: Any) -> "Dataset":
        return Dataset(self.parts.map(function, *args), self.schema)

    def recoded(self, schema: Schema) -> "Dataset":
        return Dataset(self.parts.map(Part.recoded, schema), schema)

    def take(self, rows: Selection) -> "Dataset":
        return self.map(Part.take, rows)

    def share_out(self, values: Array) -> PerSlice[Array]:
        """Return an argument that gives each part its own items of an array of all the rows."""
        return self.spans.map(lambda span: values[span.start : span.stop])

    def sample_rows(self, size: int, key: int) -> Selection:
        """Return about `size` of the rows, or all of them."""
        n_rows = len(self)
        return self.parts.map(lambda _, span: sample_of(n_rows, size, key, span), self.spans)

    def sample_by_weight(self, size: int, key: int) -> Selection:
        """As `sample_rows`, but a row of several times the mean weight comes that many times."""
        if self.weights is None:
            return self.sample_rows(size, key)
        return self.weights.map(_repeat_by_weight, self.spans, min(size / len(self), 1), key)

    def sample(self, size: int, key: int) -> "Dataset":
        return self if len(self) <= size else self.take(self.sample_rows(size, key))

    def gather(self) -> Part:
        """Return these rows in this process. They should be a bounded sample."""
        return Part.joined(self.parts.collect(lambda part: part))

    def gather_array(self, name: str) -> Any:
        """As `gather`, but only one of a part's arrays, or None if the rows lack it."""
        return self.parts.join(attrgetter(name)) if name in self._names else None

    def levels(self, columns: tuple[int, ...]) -> Levels:
        levels = self._levels.get(columns) or find_levels(self.tables, columns)
        if len(self) <= _MOST_ROWS_FOR_KEPT_LEVELS:
            self._levels[columns] = levels
        return levels

    def fingerprint(self) -> int:
        """Return a checksum of the per-row arrays and of a sample of the table. Files store it."""
        rows = np.linspace(0, len(self) - 1, min(len(self), 16)).astype(np.int64)
        sample = self.tables.join(_block_within, self.spans, rows, axis=1)
        sample = np.nan_to_num(sample, nan=-1.0) + 0.0  # one NaN, and one zero
        checksum = zlib.crc32(np.ascontiguousarray(sample).data)
        for name in ("y", "weights", "groups", "offsets"):
            if name in self._names:
                checksum = self.parts.fold(_add_to_checksum, checksum, name)
        return checksum

    def checksum(self) -> int:
        """Return a checksum of every value."""
        sums = self.parts.collect(lambda part, span: part.checksum(span.start), self.spans)
        return sum(sums) % 2**64


# From some held-out rows, the function that scores their logits. Higher is better.
Scorer = Callable[[Part, Link], Callable[[Array], float]]


@dataclass(frozen=True)
class TrainingData:
    """The arguments of `fit`, read. No later stage sees the user's own objects."""

    rows: Dataset
    validation: Dataset | None
    target: Target
    task: Task
    constraints: Constraints
    scorer: Scorer | None = None


@dataclass(frozen=True)
class PreparedData(TrainingData):
    """The same, as they are trained on: under the model's schema, with a mean weight of 1."""

    mean_weight: float = field(kw_only=True)  # of the rows as given
    given: Dataset = field(kw_only=True)  # the user's own rows and weights, under that schema
    unsorted: Dataset = field(kw_only=True)  # `rows`, before they were sorted or grouped
    counted: Table | None = field(kw_only=True)  # a sample, for the profile of new text models


def sample_of(n_rows: int, size: int, key: int, span: range | None = None) -> Array | slice:
    """Return about `size` of the rows, in order, or all of them.

    With a `span`, only those of them that lie in it, counted from its start.
    """
    if n_rows <= size:
        return slice(None)
    span = range(n_rows) if span is None else span
    return np.flatnonzero(row_hashes(key, len(span), span.start) < size * 2**32 // n_rows)


def _repeat_by_weight(weights: Array, span: range, share: float, key: int) -> Array:
    chances = row_hashes(key, len(span), span.start) / 2**32
    counts = np.ceil(np.rint(weights).clip(1) * share - chances).astype(np.int64)
    return np.repeat(np.arange(len(span)), counts)


def _block_within(table: Table, span: range, rows: Array) -> Array:
    rows = rows[(span.start <= rows) & (rows < span.stop)] - span.start
    return table.block(rows)[: len(table.schema.columns)]


def _add_to_checksum(part: Part, checksum: int, name: str) -> int:
    return zlib.crc32(np.ascontiguousarray(getattr(part, name)).data, checksum)
