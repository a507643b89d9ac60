"""Which rows lie in which node of the tree being grown.

Rows are cut into consecutive shards of at most 65,536. Each shard lists its rows grouped by node,
as 16-bit offsets, so shards are partitioned independently and with little memory traffic.
"""

from typing import NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array3
from gbtrees.ops.buckets import Buckets, bucket_at
from gbtrees.ops.runtime.intrinsics import (
    keep_apart,
    load,
    mask_bits,
    permute,
    stack_array,
    store,
    view_lanes,
)
from gbtrees.ops.runtime.kernels import inlined
from gbtrees.ops.trees.ensemble import (
    FEATURE,
    HIGH,
    LEFT,
    LOW,
    RIGHT,
    goes_left,
    has_set,
    lanes_in_set,
)

LOOKAHEAD = 64  # rows between a prefetch and its use; `order` has this many spare items
_GATHERED_ROWS = 512

# For each 8-bit mask, the byte shuffle that brings its rows to the front, and how many they are.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_PICKS = (
    (2 * np.argsort(1 - _BITS, axis=1, kind="stable")[..., None] + [0, 1]).astype(np.uint8).ravel()
)
_N_PICKED = _BITS.sum(axis=1, dtype=np.uint8)


class Shards(NamedTuple):
    """Each shard's rows, grouped by the node that they lie in."""

    starts: Array1[np.int64]  # [n_shards + 1]: each shard's first row
    order: Array1[np.uint16]  # [n_rows + LOOKAHEAD]: offsets from the shard's first row
    ranges: Array3[np.int64]  # [n_shards, max_nodes, 2]: a node's rows are order[start:stop]


@inlined
def count_in_node(shards: Shards, node: int) -> int:
    count = 0
    for shard in range(len(shards.ranges)):
        count += shards.ranges[shard, node, 1] - shards.ranges[shard, node, 0]
    return count


@inlined
def _gather(buckets: Buckets, feature: int, first_row: int, rows: Array, found: Array) -> None:
    """Write the buckets of the first rows of a longer list, as many as `found` holds."""
    for i in range(0, len(found), 8):
        for lane in range(np.uintp(i), np.uintp(i + 8)):
            found[lane] = bucket_at(buckets, feature, first_row + rows[lane])


@inlined
def partition(
    buckets: Buckets, shards: Shards, shard: int, nodes: Array, node: int, spare: Array
) -> None:
    """Hand one shard's rows of a split node to its two children, keeping their order."""
    keep_apart()
    start, stop = shards.ranges[shard, node, 0], shards.ranges[shard, node, 1]
    rows, first_row = shards.order[start:stop], shards.starts[shard]
    feature, low, high = nodes[node, FEATURE], nodes[node, LOW], nodes[node, HIGH]
    is_set = has_set(nodes, node)
    found = stack_array(_GATHERED_ROWS, np.uint8)
    n_left, n_whole = 0, len(rows) & ~7
    for first in range(0, n_whole, _GATHERED_ROWS):
        # The loads come apart from the stores, whose places they would otherwise wait for.
        n_found = min(_GATHERED_ROWS, n_whole - first)
        _gather(buckets, feature, first_row, rows[first:], found[:n_found])
        for group in range(0, n_found, 32):
            lanes = load(found, group, 32)
            lefts = mask_bits(lanes - low <= high - low)
            if is_set:
                lefts &= ~mask_bits(lanes_in_set(nodes, node, lanes))
            # Both sides are written every time: a branch would be mispredicted on half the rows.
            for i in range(first + group, first + min(group + 32, n_found), 8):
                mask = lefts & 255
                lefts >>= 8
                eight = view_lanes(load(rows, i, 8), np.uint8)
                picked = permute(eight, load(_PICKS, 16 * mask, 16))
                others = permute(eight, load(_PICKS, 16 * (255 - mask), 16))
                store(rows, n_left, view_lanes(picked, np.uint16))
                store(spare, i - n_left, view_lanes(others, np.uint16))
                n_left += _N_PICKED[np.uintp(mask)]
    for i in range(n_whole, len(rows)):
        row = rows[np.uintp(n_left)] = spare[np.uintp(i - n_left)] = rows[np.uintp(i)]
        n_left += goes_left(nodes, node, bucket_at(buckets, feature, first_row + row))
    right_rows = rows[n_left:]
    for i in range(len(right_rows)):
        right_rows[i] = spare[i]
    ranges, left, right = shards.ranges[shard], nodes[node, LEFT], nodes[node, RIGHT]
    ranges[left, 0], ranges[left, 1] = start, start + n_left
    ranges[right, 0], ranges[right, 1] = start + n_left, stop
