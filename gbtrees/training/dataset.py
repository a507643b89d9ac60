"""The rows of a fit, before they are bucketized."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gbtrees.backends.protocol import RowData
from gbtrees.data.schema import Schema
from gbtrees.data.table import Table
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import Buckets
from gbtrees.ops.runtime.threads import chunks_of
from gbtrees.tasks.losses.base import Link, Loss

TINY_ROWS = 100  # below this a weight of k means k copies, and the rows' order changes nothing

_CHUNK_VALUES = 1 << 17
_ODD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Dataset:
    table: Table
    y: Array
    weights: Array | None = None
    groups: Array | None = None
    offsets: Array | None = None  # float64 [n_rows, 1 or logits_dimension], in raw units
    is_repeat: Array | None = None  # bool: whether a row is a copy of an earlier one
    residuals: Array | None = None  # see `gbtrees.training.feature_search.residuals`

    def __len__(self) -> int:
        return self.table.n_rows

    @staticmethod
    def joined(parts: Sequence["Dataset"]) -> "Dataset":
        if len(parts) == 1:
            return parts[0]
        per_row = zip(
            *((*part.per_row, part.is_repeat, part.residuals) for part in parts), strict=True
        )
        arrays: list[Any] = [None if a[0] is None else np.concatenate(a) for a in per_row]
        return Dataset(Table.joined([part.table for part in parts]), *arrays)

    @property
    def per_row(self) -> tuple[Array | None, ...]:
        return self.y, self.weights, self.groups, self.offsets

    def checksum(self, first_row: int = 0) -> int:
        """Return a checksum of every value.

        It is a sum over the rows, so it merges across slices.
        """
        total, width = 0, len(self.table.schema.columns)
        for rows in chunks_of(len(self), max(_CHUNK_VALUES // width, 1)):
            others = (
                a[rows].reshape(rows.stop - rows.start, -1).T for a in self.per_row if a is not None
            )
            values = np.vstack([self.table.block(rows), *others]) + 0.0  # one zero
            values[np.isnan(values)] = np.nan  # and one NaN
            positions = first_row + np.arange(rows.start, rows.stop)
            cells = positions * len(values) + np.arange(len(values))[:, None]
            bits = values.view(np.uint64) ^ cells.astype(np.uint64) * _ODD
            for _ in range(2):
                bits = (bits ^ bits >> np.uint64(32)) * _ODD
            total += int(bits.sum())
        return total % 2**64

    def take(self, rows: Array | slice) -> "Dataset":
        """Return the given rows. A slice stands for all of them."""
        if isinstance(rows, slice):
            return self
        per_row = self.weights, self.groups, self.offsets, self.is_repeat, self.residuals
        optional = (None if array is None else array[rows] for array in per_row)
        return Dataset(self.table.take(rows), self.y[rows], *optional)

    def recoded(self, schema: Schema) -> "Dataset":
        """Return these rows under a schema whose categories have other levels."""
        return replace(self, table=self.table.recoded(schema))

    @property
    def support_weights(self) -> Array | None:
        """The weights by which `gbtrees.data.support` judges a level.

        Those of a classifier's rows may follow their classes. A level would then be pooled for
        holding a rare class, and the trees would learn that unseen levels have that class. The
        copies of a row count once.
        """
        weights = self.weights
        if weights is not None and self.y.dtype.kind == "i":
            weights = np.sign(weights)
        if self.is_repeat is None:
            return weights
        return np.where(self.is_repeat, 0, 1 if weights is None else weights).astype(np.float64)

    def for_loss(self, loss: Loss) -> "Dataset":
        """These rows, with the offsets taken off `y` if the loss wants that."""
        if self.offsets is None or not loss.is_of_errors:
            return self
        y = self.y - (self.offsets if self.y.ndim > 1 else self.offsets[:, 0])
        return replace(self, y=y, offsets=None)

    def with_targets(self, loss: Loss, link: Link) -> "Dataset":
        """These rows, with `y` as the loss takes it."""
        data = self.for_loss(loss)
        if data.offsets is not None:
            loss.check_offsets(data.offsets)
        return replace(data, y=loss.targets(data.y, link))

    def logits(self, model: Model, n_threads: int) -> Array:
        """Return the model's logits for these rows, with their offsets."""
        logits = model.predictor.logits(self.table, n_threads)
        logits += model.link.start(len(self), self.offsets) - model.link.base
        return logits

    def derivatives(self, loss: Loss, logits: Array) -> tuple[Array, Array, Array]:
        """Weighted gradients, Hessians and losses at `logits`, with `y` as the loss takes it."""
        gradients, hessians = np.empty((2, *logits.shape), np.float32)
        flat, losses = logits.astype(np.float32).ravel(), np.empty(len(self), np.float32)
        results = gradients.ravel(), hessians.ravel(), losses
        if loss.is_pointwise:
            loss.derivatives(flat, self.y, *results)
        else:
            loss.bind(self.y, self.weights, self.groups, 1)(flat, *results)
        if (weights := self.weights) is None:
            return gradients, hessians, losses
        return gradients * weights[:, None], hessians * weights[:, None], losses * weights

    def row_data(self, buckets: Buckets, link: Link) -> RowData:
        logits = link.start(len(self), self.offsets)
        return RowData(buckets, self.y, self.weights, logits, self.groups)
