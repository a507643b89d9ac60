"""Where each feature's buckets lie in a histogram.

As on the CPU, a feature has a cell for each of its buckets, in whole *segments* of `LANES` cells.
A histogram is ``[part, plane, lane, segment]``: with the segments last, a sum or a maximum over
a segment's cells is one operation on whole vectors.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gbtrees.backends.jax.shapes import close_class, feature_class, padded, size_class
from gbtrees.backends.jax.state import DeviceArray, DeviceState, static
from gbtrees.backends.jax.wide import carry
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import LANES, MAX_BUCKETS, cell_starts_of

_FEWEST_SEGMENTS = 64
_FEWEST_BUCKETS = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cells:
    """The layout of a histogram. A padding feature has no segment, and a padding segment no row."""

    n_features: DeviceArray  # int32, without the padding
    starts: DeviceArray  # int32 [feature + 1]: each feature's first segment
    owners: DeviceArray  # int32 [segment]: its feature; for padding, one past the last
    first_buckets: DeviceArray  # int32 [segment]: the bucket of its first lane
    n_buckets: int = static()  # no feature has more

    @property
    def size(self) -> int:
        return LANES * len(self.owners)

    @property
    def first_segments(self) -> DeviceArray:
        """For each segment, the one at which its feature starts."""
        return jnp.arange(len(self.owners), dtype=jnp.int32) - self.first_buckets // LANES

    def place_of(self, features: DeviceArray, buckets: DeviceArray) -> DeviceArray:
        """Return where some buckets lie in a flat ``[lane, segment]``, as uint32."""
        buckets = buckets.astype(jnp.uint32)
        segments = self.starts[features].astype(jnp.uint32) + buckets // LANES
        return buckets % LANES * len(self.owners) + segments


def lay_out(n_buckets: Array) -> Cells:
    """Return the layout for features with so many buckets, still in the host's memory."""
    starts = (cell_starts_of(n_buckets) // LANES).astype(np.int32)
    owners = np.repeat(np.arange(len(n_buckets), dtype=np.int32), np.diff(starts))
    first_buckets = LANES * (np.arange(len(owners), dtype=np.int32) - starts[owners])
    n_segments = close_class(len(owners), _FEWEST_SEGMENTS, _FEWEST_SEGMENTS)
    feature_room = feature_class(len(n_buckets))
    return Cells(
        n_features=np.int32(len(n_buckets)),
        starts=padded(starts, feature_room + 1, fill=starts[-1]),
        owners=padded(owners, n_segments, fill=feature_room),
        first_buckets=padded(first_buckets, n_segments),
        n_buckets=bucket_class(n_buckets.max()),
    )


def bucket_class(n_buckets: int) -> int:
    return size_class(n_buckets, _FEWEST_BUCKETS, factor=4)


def accumulate(state: DeviceState, histograms: DeviceArray, cells: Cells) -> DeviceArray:
    """Return histograms in which each cell also has the rows of its feature's earlier cells."""

    def add_lane(so_far: DeviceArray, lane: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        return so_far + lane, so_far + lane

    lanes = jnp.moveaxis(carry(histograms), -2, 0)
    totals, running = lax.scan(add_lane, jnp.zeros_like(lanes[0]), lanes, unroll=state.unrolls)
    # This sum over all features may wrap around, which the difference below undoes.
    before = jnp.cumsum(totals, axis=-1, dtype=jnp.int32) - totals
    before -= jnp.take(before, cells.first_segments, axis=-1, mode="clip")
    return carry(jnp.moveaxis(running + before, 0, -2))


def read_cells(
    running: DeviceArray, cells: Cells, features: DeviceArray, buckets: DeviceArray
) -> DeviceArray:
    """Return running sums at some buckets. Past a feature's last cell, they are its total."""
    n_cells = LANES * (cells.starts[features + 1] - cells.starts[features])
    places = cells.place_of(features, jnp.minimum(buckets, n_cells - 1))
    return jnp.take(running.reshape(*running.shape[:-2], -1), places, axis=-1, mode="clip")


def read_total(running: DeviceArray, cells: Cells) -> DeviceArray:
    """Return the sums over all of a node's rows: ``[part, plane]``."""
    # That is the first feature's last cell. A CPU would take a slice again for every other cell.
    segments = np.arange(MAX_BUCKETS // LANES, dtype=np.int32)
    last_cells = running[..., -1, : len(segments)]
    return jnp.where(segments == cells.starts[1] - 1, last_cells, 0).sum(axis=-1, dtype=jnp.int32)


def read_buckets(
    running: DeviceArray, cells: Cells, features: DeviceArray, n_buckets: int
) -> DeviceArray:
    """Return the sums of each bucket alone: ``[part, plane, *features.shape, bucket]``."""
    buckets = np.arange(n_buckets, dtype=np.int32)
    sums = read_cells(running, cells, features[..., None], buckets)
    return jnp.diff(sums, axis=-1, prepend=0)
