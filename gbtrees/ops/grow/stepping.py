"""The growth decisions as kernels of their own, for rows that are held outside this process."""

import numpy as np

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
from gbtrees.ops.grow.split import left_sum
from gbtrees.ops.runtime.kernels import kernel
from gbtrees.ops.trees.ensemble import LEFT, RIGHT


@kernel
def plan_step(growth: Growth, is_first: bool) -> None:
    """List the histograms that the next step must return, before its rows are partitioned.

    The children's counts are not known yet, so the side with the smaller Hessian sum is built.
    """
    if is_first:
        start_tree(growth)
    for i in range(growth.state[0].n_splits):
        parent = np.int64(growth.splits[i])
        note, is_left_larger = growth.notes[parent], False
        if note.slot >= 0:
            planes = planes_of(growth, parent, np.int64(note.feature), note.feature + 1)
            total = planes[len(planes) // (2 * growth.rule[0].n_words) - 1]
            is_left_larger = 2 * left_sum(planes, note, growth.set_sizes[note.feature] > 0) > total
        growth.notes[growth.nodes[parent, LEFT]].count = note.count + is_left_larger
        growth.notes[growth.nodes[parent, RIGHT]].count = note.count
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
    choose_splits(growth)


def finish_step(growth: Growth) -> None:
    search_step(growth)
    choose_step(growth)
