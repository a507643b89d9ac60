"""All the rows of a fit, as consecutive slices. In memory they are one slice."""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, compress, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.slices import PerSlice, extremes_over, mean_over, totals_over
from gbtrees.data.table import Table
from gbtrees.features.edges import SAMPLE_ROWS, sample_of
from gbtrees.features.kinds.statistic import Levels, find_levels
from gbtrees.features.sparse import are_few
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import row_hashes
from gbtrees.training.dataset import TINY_ROWS, Dataset

Selection = PerSlice[Array | slice]  # some of each slice's rows; a slice object stands for all

_MOST_ROWS_FOR_KEPT_LEVELS = 400_000  # with more, the default recipe has only one member


class _Shape(NamedTuple):
    n_rows: int
    has_classes: bool
    present: tuple[bool, ...]  # which of weights, groups, offsets, marks of repeats and residuals


def _shape_of(part: Dataset) -> _Shape:
    present = tuple(
        array is not None for array in (*part.per_row[1:], part.is_repeat, part.residuals)
    )
    return _Shape(len(part), part.y.dtype.kind == "i", present)


class SlicedDataset:
    """Whatever is asked of these rows has the same answer however they are sliced.

    Slices with no rows are left out.
    """

    def __init__(self, parts: PerSlice[Dataset], schema: Schema) -> None:
        shapes = parts.collect(_shape_of)
        sizes = [shape.n_rows for shape in shapes]
        self.parts, self.schema, self._n_rows = parts.only(sizes), schema, sum(sizes)
        starts = accumulate(compress(sizes, sizes), initial=0)
        self.spans = self.parts.each(range(*ends) for ends in pairwise(starts))
        self.has_classes = shapes[0].has_classes
        self.has_weights, self.has_groups, self.has_offsets, self._has_repeats = shapes[0].present[
            :4
        ]
        self.has_residuals = shapes[0].present[4]
        self._levels: dict[tuple[int, ...], Levels] = {}

    @staticmethod
    def of(data: "Dataset | SlicedDataset") -> "SlicedDataset":
        return (
            data
            if isinstance(data, SlicedDataset)
            else SlicedDataset(PerSlice.of(data), data.table.schema)
        )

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
        """As `Dataset.support_weights`."""
        is_needed = self.has_weights or self._has_repeats
        return self.parts.map(attrgetter("support_weights")) if is_needed else None

    @cached_property
    def stays_sparse(self) -> bool:
        entries = self.tables.collect(lambda table: getattr(table.sparse, "nnz", math.inf))
        return are_few(sum(entries), len(self), len(self.schema.columns))

    @cached_property
    def has_gaps(self) -> bool:
        """Whether some row lacks one of several targets."""
        return any(self.y.collect(lambda y: y.ndim > 1 and bool(np.isnan(y).any())))

    def map(self, function: Callable[..., Dataset], *args: Any) -> "SlicedDataset":
        return SlicedDataset(self.parts.map(function, *args), self.schema)

    def recoded(self, schema: Schema) -> "SlicedDataset":
        return SlicedDataset(self.parts.map(Dataset.recoded, schema), schema)

    def take(self, rows: Selection) -> "SlicedDataset":
        return self.map(Dataset.take, rows)

    def all_rows(self) -> Selection:
        return self.parts.each([slice(None)] * len(self.parts))

    def sample_rows(self, size: int, key: int) -> Selection:
        """About `size` of the rows, or all of them."""
        n_rows = len(self)
        return self.parts.map(lambda _, span: sample_of(n_rows, size, key, span), self.spans)

    def sample_by_weight(self, size: int, key: int) -> Selection:
        """As `sample_rows`, but a row of several times the mean weight comes that many times."""
        if not self.has_weights:
            return self.sample_rows(size, key)
        return self.parts.map(_repeated_by_weight, self.spans, min(size / len(self), 1), key)

    def sample(self, size: int, key: int) -> "SlicedDataset":
        return self if len(self) <= size else self.take(self.sample_rows(size, key))

    def gather(self) -> Dataset:
        """These rows in this process. They should be a bounded sample."""
        return Dataset.joined(self.parts.collect(lambda part: part))

    def gather_arrays(self) -> list[Any]:
        """As `gather`, but only `y`, the weights and the offsets."""
        own = self.parts.collect(attrgetter("y", "weights", "offsets"))
        return [None if a[0] is None else np.concatenate(a) for a in zip(*own, strict=True)]

    def levels(self, columns: tuple[int, ...]) -> Levels:
        """Found once, unless the rows are so many that memory matters more."""
        levels = self._levels.get(columns) or find_levels(self.tables, columns)
        if len(self) <= _MOST_ROWS_FOR_KEPT_LEVELS:
            self._levels[columns] = levels
        return levels

    def fingerprint(self) -> int:
        """Return a checksum of the per-row arrays and of a sample of the table."""
        rows = np.linspace(0, len(self) - 1, min(len(self), 16)).astype(np.int64)
        sample = self.tables.join(_block_within, self.spans, rows, axis=1)
        sample = np.nan_to_num(sample, nan=-1.0) + 0.0  # one NaN, and one zero
        checksum = zlib.crc32(np.ascontiguousarray(sample).data)
        for i in compress(range(4), (True, self.has_weights, self.has_groups, self.has_offsets)):
            checksum = self.parts.fold(_add_to_checksum, checksum, i)
        return checksum

    def checksum(self) -> int:
        """Return a checksum of every value."""
        sums = self.parts.collect(lambda part, span: part.checksum(span.start), self.spans)
        return sum(sums) % 2**64


def _repeated_by_weight(part: Any, span: range, share: float, key: int) -> Array:
    chances = row_hashes(key, len(span), span.start) / 2**32
    counts = np.ceil(np.rint(part.weights).clip(1) * share - chances).astype(np.int64)
    return np.repeat(np.arange(len(span)), counts)


def _block_within(table: Table, span: range, rows: Array) -> Array:
    return table.block(rows[(span.start <= rows) & (rows < span.stop)] - span.start)[
        : len(table.schema.columns)
    ]


def _add_to_checksum(part: Dataset, checksum: int, i: int) -> int:
    return zlib.crc32(np.ascontiguousarray(part.per_row[i]).data, checksum)


def normalize_weights(data: SlicedDataset) -> tuple[SlicedDataset, float]:
    """Drop the rows of weight 0 and scale the rest to a mean of 1; also return the mean before.

    Equal weights become None. A tiny table with whole weights has its rows repeated instead.
    """
    if data.weights is None:
        return data, 1.0
    least, most = extremes_over(data.weights)
    if most < TINY_ROWS and sum(data.weights.collect(_count_copies)) < TINY_ROWS:
        return data.map(_with_copies), 1.0
    if least == 0:
        return normalize_weights(data.take(data.weights.map(np.flatnonzero)))
    if least == most:
        return data.map(lambda part: replace(part, weights=None)), float(most)
    scale = mean_over(data.weights)
    return data.map(_with_scaled_weights, scale), scale


def _count_copies(weights: Array) -> float:
    total = weights.sum()
    return total if total < TINY_ROWS and not (weights % 1).any() else math.inf


def _with_copies(part: Any) -> Dataset:
    copies = np.repeat(np.arange(len(part)), part.weights.astype(np.int64))
    is_repeat = np.diff(copies, prepend=-1) == 0
    return replace(part.take(copies), weights=None, is_repeat=is_repeat)


def _with_scaled_weights(part: Any, scale: float) -> Dataset:
    return replace(part, weights=np.maximum(part.weights / scale, 1e-30).astype(np.float32))


def summarize_target(data: SlicedDataset, key: int) -> list[Any]:
    """Return `y`, weights and offsets of bounded size, from which to fit a link.

    For many rows, that is a sample. Classes are weighted up to their true totals. Numbers gain the
    two extremes, so that a rare event is not missed altogether.
    """
    is_whole = len(data) <= SAMPLE_ROWS
    totals = totals_over(data.y, data.weights) if data.has_classes and not is_whole else None
    if totals is not None and not data.has_offsets:
        return [np.arange(len(totals), dtype=np.int32), totals, None]
    y, weights, offsets = data.sample(SAMPLE_ROWS, key).gather_arrays()
    if is_whole:
        return [y, weights, offsets]
    extra = extremes_over(data.y) if totals is None else np.arange(len(totals), dtype=y.dtype)
    weights = np.ones(len(y)) if weights is None else weights
    weights = np.append(weights, np.full(len(extra), len(y) / len(data)))
    y = np.concatenate([y, extra])
    if offsets is not None:
        offsets = np.vstack([offsets, np.tile(np.median(offsets, axis=0), (len(extra), 1))])
    if totals is not None:
        weights *= (totals / np.bincount(y, weights))[y]
    return [y, weights, offsets]
