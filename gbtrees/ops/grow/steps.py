"""The kernels that take a tree through the steps of `gbtrees.ops.grow.growth`.

For rows in this process, `grow_fused` grows a whole tree on any number of threads. It runs the
steps as jobs on a `job_board`. A build's rows are cut into *parts* of whole shards; the item that
flushes the last part of a feature block also subtracts and searches that block, while it is still
in the cache.

For rows that are held elsewhere, each step is `plan_step`, then their histograms, then
`search_step` and `choose_step`.
"""

from typing import Annotated, NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2, Array3
from gbtrees.ops.buckets import Buckets, SparseBuckets
from gbtrees.ops.grow.gradients import SHARD_ROWS
from gbtrees.ops.grow.growth import (
    OBLIVIOUS,
    Growth,
    choose_splits,
    gather_level,
    plan_builds,
    planes_of,
    search_build,
    start_tree,
    subtract_build,
)
from gbtrees.ops.grow.histogram import (
    Run,
    Scratch,
    Words,
    accumulate,
    complete,
    flush,
    rows_per_flush,
)
from gbtrees.ops.grow.shards import Shards, count_in_node, partition
from gbtrees.ops.grow.split import left_sum
from gbtrees.ops.runtime import job_board
from gbtrees.ops.runtime.kernels import inlined, kernel
from gbtrees.ops.trees.ensemble import LEFT, RIGHT

_PARTITION, _BUILD, _SEARCH_LEVEL = range(1, 4)
_MIN_PART_ROWS = 2048  # fewer would not pay for the part's flush

PART = np.dtype(
    [
        ("build", np.int64),
        ("first_shard", np.int64),
        ("n_rows", np.int64),
    ]
)


class SharedWork(NamedTuple):
    """The arrays by which the threads that grow one tree share out its work."""

    board: Array1[np.int64]
    parts: Annotated[Array1[np.void], PART]  # [max_builds * n_shards]
    n_parts: Array1[np.int64]  # [1]
    locks: Array2[np.int64]  # [max_builds, n_blocks]
    n_flushed: Array2[np.int64]  # [max_builds, n_blocks]: of rows; zero between steps
    spare_rows: Array2[np.uint16]  # [n_threads, rows in a shard]


@inlined
def plan_parts(growth: Growth, shards: Shards, space: SharedWork) -> int:
    state, n_threads = growth.state[0], len(space.spare_rows)
    n_rows = 0
    for build in range(state.n_builds):
        n_rows += growth.node_statistics[growth.builds[build].node].count
    share = n_rows * (len(growth.block_starts) - 1) // n_threads
    target = SHARD_ROWS if n_threads == 1 else max(share * 9 // 16, _MIN_PART_ROWS)
    target, n_parts = min(target, SHARD_ROWS), 0
    for build in range(state.n_builds):
        node, size = growth.builds[build].node, 0
        for shard in range(len(shards.ranges)):
            count = shards.ranges[shard, node, 1] - shards.ranges[shard, node, 0]
            if shard == 0 or (size > 0 and count > 0 and size + count > target):
                space.parts[n_parts].build, space.parts[n_parts].first_shard = build, shard
                n_parts, size = n_parts + 1, 0
            size += count
            space.parts[n_parts - 1].n_rows = size
    space.n_parts[0] = n_parts
    return n_parts


@inlined
def item_of(growth: Growth, shards: Shards, space: SharedWork, item: int) -> tuple[int, int]:
    """Return a part and a block. Neighbouring items share what is dearest to bring to a core."""
    if shards.starts[-1] > SHARD_ROWS:
        return divmod(item, len(growth.block_starts) - 1)
    return item % space.n_parts[0], item // space.n_parts[0]


@inlined
def build_part(
    growth: Growth,
    table: Array | SparseBuckets,
    words: Words,
    shards: Shards,
    scratch: Scratch,
    space: SharedWork,
    thread: int,
    index: int,
    block: int,
) -> bool:
    """Add one part's rows to one block of its build. Returns whether that block is now full."""
    part, cells = space.parts[index], scratch.whole[thread]
    node = growth.builds[part.build].node
    layout, first, stop = scratch.layout, growth.block_starts[block], growth.block_starts[block + 1]
    shard, start = part.first_shard, shards.ranges[part.first_shard, node, 0]
    n_left = part.n_rows
    while True:
        n_now = n_wanted = min(n_left, rows_per_flush(words))
        while n_wanted:
            while start == shards.ranges[shard, node, 1]:
                shard += 1
                start = shards.ranges[shard, node, 0]
            n_rows = min(shards.ranges[shard, node, 1] - start, n_wanted)
            run = Run(
                shards.starts[shard], shards.order[start:], n_rows, block, layout.n_bytes[block]
            )
            accumulate(table, run, words, scratch, thread)
            start, n_wanted = start + n_rows, n_wanted - n_rows
        complete(table, layout, growth.drawn, first, stop, words.n_words, cells)

        n_in_node = growth.node_statistics[node].count
        is_shared, n_flushed = n_now < n_in_node, 0
        if is_shared:
            job_board.lock(space.locks[part.build], block)
            n_flushed = space.n_flushed[part.build, block]
        for rank in range(np.uintp(first), np.uintp(stop)):
            planes = planes_of(growth, node, growth.drawn[rank])
            flush(cells, layout.first_cells[rank], words, planes, n_flushed > 0)
        if is_shared:
            space.n_flushed[part.build, block] = (n_flushed + n_now) % n_in_node
            job_board.unlock(space.locks[part.build], block)
        n_left -= n_now
        if not n_left:
            return n_flushed + n_now == n_in_node


@inlined
def _next_job(growth: Growth, shards: Shards, space: SharedWork, finished: int) -> tuple[int, int]:
    """Return the job that follows the one just `finished`, and its number of items."""
    state, n_blocks = growth.state[0], len(growth.block_starts) - 1
    if finished == job_board.NO_JOB:
        start_tree(growth)
    if finished == job_board.NO_JOB or finished == _PARTITION:
        for node in range(state.first_new, state.n_nodes):
            growth.node_statistics[node].count = count_in_node(shards, node)
        plan_builds(growth)
        if state.n_builds:
            return _BUILD, plan_parts(growth, shards, space) * n_blocks
    if finished == _BUILD and state.policy == OBLIVIOUS:
        gather_level(growth)
        return _SEARCH_LEVEL, n_blocks
    choose_splits(growth)
    return _PARTITION if state.n_splits else job_board.NO_JOB, len(shards.ranges)


@kernel
def grow_fused(
    growth: Growth,
    buckets: Buckets,
    table: Array3[np.uint8] | SparseBuckets,
    words: Words,
    shards: Shards,
    scratch: Scratch,
    space: SharedWork,
    thread: int,
    patience: int,
) -> None:
    """Grow a tree from the rows in node 0 of `shards` (thread 0), or help to (any other thread).

    A helper stays for the next tree if that starts within its `patience`.
    """
    state, board, posted = growth.state[0], space.board, job_board.NO_JOB
    if thread == 0:
        job_board.set_open(board, np.int64(1))
    while True:
        job, item = job_board.claim(board, thread)
        if job == job_board.NO_JOB:
            if thread > 0:
                if job_board.await_job(board, patience):
                    continue
                return
            job_board.await_finish(board)
            posted, n_items = _next_job(growth, shards, space, posted)
            if posted == job_board.NO_JOB:
                job_board.set_open(board, np.int64(0))
                return
            job_board.post(board, posted, n_items)
            continue
        build, block, searches = 0, item, job == _SEARCH_LEVEL
        if job == _PARTITION:
            for i in range(state.n_splits):
                node = growth.splits[i]
                partition(buckets, shards, item, growth.nodes, node, space.spare_rows[thread])
        elif job == _BUILD:
            part, block = item_of(growth, shards, space, item)
            if build_part(growth, table, words, shards, scratch, space, thread, part, block):
                build, searches = space.parts[part].build, state.policy != OBLIVIOUS
                subtract_build(growth, build, block)
        if searches:
            search_build(growth, build, block)
        job_board.finish_item(board)


@kernel
def plan_step(growth: Growth, is_first: bool) -> None:
    """List the histograms that the next step must return, before its rows are partitioned.

    The children's counts are not known yet, so the side with the smaller Hessian sum is built.
    """
    if is_first:
        start_tree(growth)
    for i in range(growth.state[0].n_splits):
        parent = np.int64(growth.splits[i])
        stats, is_left_larger = growth.node_statistics[parent], False
        if stats.slot >= 0:
            planes = planes_of(growth, parent, np.int64(stats.feature))
            total = planes[len(planes) // (2 * growth.rule[0].n_words) - 1]
            is_left_larger = (
                2 * left_sum(planes, stats, growth.set_sizes[stats.feature] > 0) > total
            )
        growth.node_statistics[growth.nodes[parent, LEFT]].count = stats.count + is_left_larger
        growth.node_statistics[growth.nodes[parent, RIGHT]].count = stats.count
    plan_builds(growth)


@kernel
def search_step(growth: Growth) -> None:
    """With the planned histograms in their slots, find the new nodes' best splits."""
    state, n_blocks = growth.state[0], len(growth.block_starts) - 1
    n_searches = state.n_builds
    for build in range(state.n_builds):
        for block in range(n_blocks):
            subtract_build(growth, build, block)
    if state.policy == OBLIVIOUS and state.n_builds:
        gather_level(growth)
        n_searches = 1
    for build in range(n_searches):
        for block in range(n_blocks):
            search_build(growth, build, block)


@kernel
def choose_step(growth: Growth) -> None:
    """Apply the best splits, and list them for the next step. None ends the tree."""
    choose_splits(growth)
