"""The rows of a fit, before they are bucketized."""

import zlib
from dataclasses import dataclass, replace

import numpy as np

from gbtrees.data.table import Table
from gbtrees.ops.buckets import Array
from gbtrees.ops.sums import mean

TINY_ROWS = 100  # below this there is no hold-out or sampling, and a weight of k means k copies


@dataclass(frozen=True)
class Dataset:
    table: Table
    y: Array
    weights: Array | None = None
    groups: Array | None = None

    def __len__(self) -> int:
        return self.table.n_rows

    def fingerprint(self) -> int:
        """A checksum of the per-row arrays and of a sample of the table."""
        rows = np.linspace(0, len(self) - 1, min(len(self), 16)).astype(np.int64)
        sample = np.nan_to_num(self.table.block(rows), nan=-1.0) + 0.0  # one NaN, and one zero
        checksum = 0
        for array in (sample, self.y, self.weights, self.groups):
            checksum = checksum if array is None else zlib.crc32(array.data, checksum)
        return checksum

    def take(self, rows: Array | slice) -> "Dataset":
        """The given rows. A slice stands for all of them."""
        if isinstance(rows, slice):
            return self
        weights, groups = (None if a is None else a[rows] for a in (self.weights, self.groups))
        return Dataset(self.table.take(rows), self.y[rows], weights, groups)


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
