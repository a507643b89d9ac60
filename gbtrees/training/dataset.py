"""The rows of a fit, before they are bucketized."""

import zlib
from dataclasses import dataclass, replace

import numpy as np

from gbtrees.backends.rows import RowData
from gbtrees.data.table import Table
from gbtrees.losses.base import Link, Loss
from gbtrees.ops.buckets import Array, Buckets
from gbtrees.ops.sums import mean
from gbtrees.ops.threads import slices

TINY_ROWS = 100  # below this there is no hold-out or sampling, and a weight of k means k copies

_CHUNK_VALUES = 1 << 17
_ODD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Dataset:
    table: Table
    y: Array
    weights: Array | None = None
    groups: Array | None = None
    offsets: Array | None = None  # float64 [n_rows, 1 or logits_dimension], in raw units

    def __len__(self) -> int:
        return self.table.n_rows

    def fingerprint(self) -> int:
        """A checksum of the per-row arrays and of a sample of the table."""
        rows = np.linspace(0, len(self) - 1, min(len(self), 16)).astype(np.int64)
        sample = np.nan_to_num(self.table.block(rows), nan=-1.0) + 0.0  # one NaN, and one zero
        checksum = 0
        for array in (sample, self.y, self.weights, self.groups, self.offsets):
            checksum = checksum if array is None else zlib.crc32(array.data, checksum)
        return checksum

    def checksum(self) -> int:
        """Of every value. It is a sum over the rows, so it merges across slices of them."""
        total, width = 0, len(self.table.schema.columns)
        for rows in slices(len(self), max(_CHUNK_VALUES // width, 1)):
            per_row = self.y, self.weights, self.groups, self.offsets
            others = (
                a[rows].reshape(rows.stop - rows.start, -1).T for a in per_row if a is not None
            )
            values = np.vstack([self.table.block(rows), *others]) + 0.0  # one zero
            values[np.isnan(values)] = np.nan  # and one NaN
            cells = np.arange(rows.start, rows.stop) * len(values) + np.arange(len(values))[:, None]
            bits = values.view(np.uint64) ^ cells.astype(np.uint64) * _ODD
            for _ in range(2):
                bits = (bits ^ bits >> np.uint64(32)) * _ODD
            total += int(bits.sum())
        return total % 2**64

    def take(self, rows: Array | slice) -> "Dataset":
        """The given rows. A slice stands for all of them."""
        if isinstance(rows, slice):
            return self
        per_row = self.weights, self.groups, self.offsets
        optional = (None if array is None else array[rows] for array in per_row)
        return Dataset(self.table.take(rows), self.y[rows], *optional)

    def for_loss(self, loss: Loss) -> "Dataset":
        """These rows, with the offsets taken off `y` if the loss wants that."""
        if self.offsets is None or not loss.subtracts_offsets:
            return self
        y = self.y - (self.offsets if self.y.ndim > 1 else self.offsets[:, 0])
        return replace(self, y=y, offsets=None)

    def with_targets(self, loss: Loss, link: Link) -> "Dataset":
        """These rows, with `y` as the loss takes it."""
        data = self.for_loss(loss)
        return replace(data, y=loss.targets(data.y, link))

    def derivatives(self, loss: Loss, logits: Array) -> tuple[Array, Array]:
        """The weighted gradients and Hessians at `logits`; `y` must be as the loss takes it."""
        gradients, hessians = np.empty((2, *logits.shape), np.float32)
        flat, losses = logits.astype(np.float32).ravel(), np.empty(len(self), np.float32)
        results = gradients.ravel(), hessians.ravel(), losses
        if loss.is_pointwise:
            loss.derivatives(flat, self.y, *results)
        else:
            loss.bind(self.y, self.weights, self.groups, 1)(flat, *results)
        weights = np.float32(1) if self.weights is None else self.weights[:, None]
        return gradients * weights, hessians * weights

    def row_data(self, buckets: Buckets, link: Link) -> RowData:
        logits = link.start(len(self), self.offsets)
        return RowData(buckets, self.y, self.weights, logits, self.groups)


def normalize_weights(data: Dataset) -> tuple[Dataset, float]:
    """Drop the rows of weight 0 and scale the rest to a mean of 1; also return the mean before.

    Equal weights become None. A tiny table with whole weights has its rows repeated instead.
    """
    weights = data.weights
    if weights is None:
        return data, 1.0
    if weights.max() < TINY_ROWS and weights.sum() < TINY_ROWS and not (weights % 1).any():
        copies = np.repeat(np.arange(len(data)), weights.astype(np.int64))
        return replace(data, weights=None).take(copies), 1.0
    if not weights.all():
        data, weights = data.take(np.flatnonzero(weights)), weights[weights > 0]
    if weights.min() == weights.max():
        return replace(data, weights=None), float(weights[0])
    scale = mean(weights)
    return replace(data, weights=np.maximum(weights / scale, 1e-30).astype(np.float32)), scale
