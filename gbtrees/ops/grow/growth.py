"""The state of a tree while it grows, and the decisions that grow it. No rows are seen here.

A tree grows in *steps*. Each step, whoever holds the rows partitions the nodes in `splits`, counts
their children's rows, and fills the histograms named by `plan_builds`. Then `search_build` (or
`search_level`) scores the children, and `choose_splits` picks the next step's `splits`.

Histograms live in a bounded number of *slots*. The smaller child of a split is built from its
rows; the larger takes over the parent's slot and is found by subtraction. When slots run out, a
waiting node gives its slot up, and both of its children are built from their rows.
"""

from typing import Annotated, NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.buckets import LANES, MAX_BUCKETS, WIDE_LANES
from gbtrees.ops.grow import sets
from gbtrees.ops.grow.histogram import subtract
from gbtrees.ops.grow.sets import N_RANKS, RANKED_SIZE, SUMS_SIZE
from gbtrees.ops.grow.split import (
    NOISE_OFFSETS,
    RULE,
    SPLIT,
    Record,
    add_bounded_gains,
    add_gains,
    has_two_sides,
    keep_best,
    side_values,
)
from gbtrees.ops.randomness import random_bits
from gbtrees.ops.runtime.intrinsics import part_of, splat, stack_array, store
from gbtrees.ops.runtime.kernels import Scalar, expanded, inlined
from gbtrees.ops.trees.ensemble import FEATURE, HIGH, LEFT, LOW, RIGHT, SET, SET_WORDS

DEPTHWISE, LEAFWISE, OBLIVIOUS = range(3)
POLICIES = {"depthwise": DEPTHWISE, "leafwise": LEAFWISE, "oblivious": OBLIVIOUS}
MAX_LEAVES = 1 << 17

STATE = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("policy", "max_depth", "max_nodes", "min_rows", "n_sampled_features", "key"),
            "n_reused_slots",  # all, if a level goes in several steps to need fewer; else 0
            "n_nodes",
            "first_new",  # this step's children are the nodes from here on
            "head",  # the nodes that wait to be split are queue[head:tail]
            "tail",
            "n_splits",
            "n_builds",
        )
    ]
)
NODE_STATISTICS = np.dtype(
    [
        ("count", np.int64),
        ("depth", np.int32),
        ("slot", np.int32),  # -1 for none
        ("key", np.uint32),  # a hash of the path from the root
        ("gain", np.float32),
        ("feature", np.int32),
        ("low", np.int32),
        ("high", np.int32),
        ("saw_missing", np.int32),
        ("middle", np.float32),
        ("lower", np.float32),  # bounds on the values beneath, under monotone constraints
        ("upper", np.float32),
        ("set", np.int32, SET_WORDS),
    ]
)
BUILD = np.dtype([("node", np.int64), ("sibling", np.int64)])  # sibling -1: none to subtract for


class Growth(NamedTuple):
    """The workspace in which these kernels grow one tree after another."""

    state: Annotated[Array1[np.void], STATE]  # [1]
    rule: Annotated[Array1[np.void], RULE]  # [1]
    nodes: Array2[np.int32]  # [max_nodes, NARROW or WIDE], as in an ensemble
    node_statistics: Annotated[Array1[np.void], NODE_STATISTICS]  # [max_nodes]
    queue: Array1[np.int32]  # [max_nodes]
    splits: Array1[np.int32]  # [max_splits]
    builds: Annotated[Array1[np.void], BUILD]  # [2 * max_splits]
    candidates: Annotated[Array2[np.void], SPLIT]  # [2 * max_splits, n_blocks], by node - first_new
    histograms: Array2[np.float64] | Array2[np.int32]  # [n_slots, 2 * n_words * n_cells]
    owners: Array1[np.int32]  # [n_slots]: the node in each slot, or -1
    cell_starts: Array1[np.int64]  # [n_features + 1]
    drawn: Array1[np.int64]  # the features of this tree, ascending; their places are *ranks*
    block_starts: Array1[np.int64]  # [n_blocks + 1]: each block's first rank
    set_sizes: Array1[np.int64]  # [n_features]: its buckets if they are split by sets, or else 0
    noise: Array1[np.float32]  # [NOISE_SIZE], standard normal
    directions: Array1[np.int8]  # [n_features]: monotone constraints; empty for none
    groups: Array2[np.int64]  # [n_features, n_words]: a bit for each of its interaction groups
    open_groups: Array2[np.int64]  # [max_nodes, n_words]: those that hold a node's whole path


@expanded
def planes_of(growth: Growth, node: int, feature: int) -> Array:
    """Return one feature's part of a node's histogram."""
    n_planes, starts = 2 * growth.rule[0].n_words, growth.cell_starts
    first, stop = starts[np.uintp(feature)], starts[np.uintp(feature + 1)]
    stats: Record = growth.node_statistics[np.uintp(node)]
    start = stats.slot * growth.histograms.shape[1] + n_planes * first
    return part_of(growth.histograms, start, n_planes * (stop - first))


@inlined
def _add_node(growth: Growth, depth: int, key: int) -> int:
    node = growth.state[0].n_nodes
    growth.state[0].n_nodes += 1
    nodes, stats = growth.nodes, growth.node_statistics[node]
    nodes[node, FEATURE] = nodes[node, LEFT] = nodes[node, RIGHT] = -1
    nodes[node, LOW] = nodes[node, HIGH] = 0
    for word in range(SET, nodes.shape[1]):
        nodes[node, word] = 0
    stats.depth, stats.key, stats.slot, stats.gain = depth, key, -1, 0
    return node


@inlined
def start_tree(growth: Growth) -> None:
    state = growth.state[0]
    state.n_nodes = state.first_new = state.head = state.tail = state.n_splits = 0
    for slot in range(len(growth.owners)):
        growth.owners[slot] = -1
    root: Record = growth.node_statistics[_add_node(growth, np.int64(0), state.key)]
    root.upper = growth.rule[0].step_bound if len(growth.directions) else np.inf
    root.lower = -root.upper
    for word in range(growth.groups.shape[1]):
        growth.open_groups[0, word] = -1


@inlined
def _release_slot(growth: Growth, node: int) -> None:
    if growth.node_statistics[node].slot >= 0:
        growth.owners[growth.node_statistics[node].slot] = -1
        growth.node_statistics[node].slot = -1


@inlined
def _add_build(growth: Growth, node: int, sibling: int) -> None:
    """Give `node` a free slot, or else that of the waiting node with the least gain."""
    state, chosen, least = growth.state[0], -1, np.inf
    for slot in range(len(growth.owners)):
        owner = np.int64(growth.owners[slot])
        if owner < 0:
            chosen = slot
            break
        is_waiting = owner < state.first_new and growth.nodes[owner, LEFT] < 0
        if is_waiting and (chosen < 0 or growth.node_statistics[owner].gain < least):
            chosen, least = slot, growth.node_statistics[owner].gain
    if growth.owners[chosen] >= 0:
        growth.node_statistics[growth.owners[chosen]].slot = -1
    growth.owners[chosen], growth.node_statistics[node].slot = node, chosen
    build = growth.builds[state.n_builds]
    build.node, build.sibling = node, sibling
    state.n_builds += 1


@inlined
def plan_builds(growth: Growth) -> None:
    """List in `builds` the histograms to fill from rows. The new nodes' counts must be set."""
    state, stats = growth.state[0], growth.node_statistics
    state.n_builds, none = 0, np.int64(-1)
    if state.first_new == 0:
        _add_build(growth, np.int64(0), none)
    for i in range(state.n_splits):
        parent = np.int64(growth.splits[i])
        small, large = np.int64(growth.nodes[parent, LEFT]), np.int64(growth.nodes[parent, RIGHT])
        if stats[small].count > stats[large].count:
            small, large = large, small
        is_final = stats[large].depth >= state.max_depth or state.n_nodes >= state.max_nodes
        if is_final or (stats[large].count < 2 * state.min_rows and state.policy != OBLIVIOUS):
            _release_slot(growth, parent)
        elif stats[parent].slot >= 0:
            stats[large].slot, stats[parent].slot = stats[parent].slot, -1
            growth.owners[stats[large].slot] = large
            _add_build(growth, small, large)
        else:
            _add_build(growth, small, none)
            _add_build(growth, large, none)


@inlined
def _may_interact(growth: Growth, nodes: Array, feature: int) -> bool:
    for i in range(len(nodes) if growth.groups.shape[1] else 0):
        shared = 0
        for word in range(growth.groups.shape[1]):
            shared |= growth.open_groups[nodes[i], word] & growth.groups[feature, word]
        if not shared:
            return False
    return True


@inlined
def _direction(growth: Growth, feature: int, high: int) -> int:
    """Return how a split must order its sides' values: -1, 1, or 0 for either way."""
    return growth.directions[feature] * (high > 0) if len(growth.directions) else 0


@inlined
def _settle_middle(growth: Growth, node: int, split: Record) -> bool:
    """Set a split's `middle`, and return whether its sides are in the order that they must be."""
    direction = _direction(growth, split.feature, split.high)
    if not direction:
        return True
    planes = planes_of(growth, node, split.feature)
    stats = growth.node_statistics[node]
    left, right = side_values(planes, growth.rule[0], split.low, split.high, stats)
    split.middle = (left + right) / 2
    return direction * (right - left) >= 0


@inlined
def _rank_levels(growth: Growth, nodes: Array, feature: int, sums: Array, ranks: Array) -> None:
    """Put the levels of a feature in the one order that suits `nodes` best."""
    rule, n_cells = growth.rule[0], growth.cell_starts[feature + 1] - growth.cell_starts[feature]
    sets.clear_sums(sums, n_cells)
    spread = 0.0
    for i in range(len(nodes)):
        planes = planes_of(growth, nodes[i], feature)
        spread = sets.offer_keys(planes, rule, n_cells, sums, spread)
    if len(nodes) * rule.n_logits > 1:
        for i in range(len(nodes)):
            planes = planes_of(growth, nodes[i], feature)
            sets.add_evidence(planes, rule, n_cells, sums)
        sets.refit_keys(rule, n_cells, sums)
    sets.rank_levels(n_cells, sums, ranks)


@inlined
def _search(growth: Growth, nodes: Array, key: int, block: int, best: Record) -> None:
    """Find in `best` the split on a block's features that gains most, summed over `nodes`."""
    rule, n_features = growth.rule[0], len(growth.drawn)
    n_sampled = growth.state[0].n_sampled_features
    best.score, best.gain = -np.inf, 0
    buffer = stack_array(MAX_BUCKETS, np.float32)
    sums, ranks = stack_array(SUMS_SIZE, np.float32), stack_array(MAX_BUCKETS, np.int32)
    ranked = stack_array(RANKED_SIZE, growth.histograms.dtype)[: 2 * rule.n_words * N_RANKS]
    group, sampled, least_gain = -1, -1, np.float32(rule.min_gain * len(nodes))
    for rank in range(growth.block_starts[block], growth.block_starts[block + 1]):
        feature = growth.drawn[np.uintp(rank)]
        if n_sampled < n_features and rank & ~31 != group:
            group = rank & ~31
            sampled = _sample_group(key, group, n_sampled, n_features)
        if not (sampled >> (rank & 31) & 1 and _may_interact(growth, nodes, feature)):
            continue
        n_cells = growth.cell_starts[feature + 1] - growth.cell_starts[feature]
        is_set, saw_missing = growth.set_sizes[feature] > 0, False
        gains = buffer[: N_RANKS if is_set else n_cells]
        if is_set:
            _rank_levels(growth, nodes, feature, sums, ranks)
        for i in range(0 if is_set else len(nodes)):
            saw_missing |= planes_of(growth, nodes[i], feature)[0] > 0
        for low in range(1 + saw_missing):
            for cell in range(0, len(gains), WIDE_LANES):
                store(buffer, cell, splat(np.float32(0), WIDE_LANES))
            for i in range(len(nodes)):
                planes = planes_of(growth, nodes[i], feature)
                stats = growth.node_statistics[nodes[i]]
                if is_set:
                    sets.pool_ranks(planes, rule, ranks, ranked)
                    planes = ranked
                if len(growth.directions):
                    add_bounded_gains(planes, rule, low, growth.directions[feature], stats, gains)
                else:
                    add_gains(planes, rule, low, gains)
            if is_set:
                sets.charge_for_choice(rule, n_cells, sums, ranks, gains)
            noise = growth.noise[random_bits(key, 3 * feature + low + 4) % NOISE_OFFSETS :]
            padded = buffer[: len(gains) + LANES & -WIDE_LANES]
            if keep_best(padded, least_gain, rule, noise, best):
                best.feature, best.low, best.saw_missing = feature, low, saw_missing
                if is_set:
                    sets.write_set(ranks, growth.set_sizes[feature], best)
    if best.gain > 0:
        _settle_middle(growth, nodes[0], best)


@inlined
def _sample_group(key: int, first: int, n_sampled: int, n_features: int) -> int:
    """Return a bit for each of the 32 features from `first`, set for the group's share of the
    sample.
    """
    stop, shift = min(first + 32, n_features), np.int64(random_bits(key, np.int64(2))) % n_features
    wanted = (stop * n_sampled + shift) // n_features - (first * n_sampled + shift) // n_features
    sampled: Scalar = 0
    for feature in range(first, stop):
        is_taken = np.int64(random_bits(key, 3 * feature + 3)) * (stop - feature) >> 32 < wanted
        sampled |= is_taken << (feature - first)
        wanted -= is_taken
    return sampled


@inlined
def subtract_build(growth: Growth, build: int, block: int) -> None:
    """Once a block of a build is filled, derive the same block of the sibling's histogram."""
    node, sibling = growth.builds[build].node, growth.builds[build].sibling
    if sibling < 0:
        return
    for rank in range(growth.block_starts[block], growth.block_starts[block + 1]):
        feature = growth.drawn[np.uintp(rank)]
        subtract(planes_of(growth, sibling, feature), planes_of(growth, node, feature))


@inlined
def search_build(growth: Growth, build: int, block: int) -> None:
    """Find the best splits on one block's features, for a build's node and for its sibling.

    For an oblivious tree, `build` is ignored and one split is found for the whole level.
    """
    state, single = growth.state[0], stack_array(1, np.int32)
    is_level = state.policy == OBLIVIOUS
    for node in (growth.builds[build].node, growth.builds[build].sibling):
        if node < 0:
            break
        single[0] = node
        nodes = growth.queue[: state.tail] if is_level else single
        best = growth.candidates[0 if is_level else node - state.first_new, block]
        _search(growth, nodes, np.int64(growth.node_statistics[nodes[0]].key), block, best)
        if is_level:
            break


@inlined
def gather_level(growth: Growth) -> None:
    """Queue every node of an oblivious tree's next level, before they are searched together."""
    state = growth.state[0]
    for node in range(state.first_new, state.n_nodes):
        if growth.node_statistics[node].slot >= 0:
            growth.queue[state.tail] = node
            state.tail += 1


@inlined
def _adopt_best(candidates: Array, stats: Record) -> None:
    best = candidates[0]
    for block in range(1, len(candidates)):
        if candidates[block].score > best.score:
            best = candidates[block]
    stats.gain, stats.feature, stats.low, stats.high = best.gain, best.feature, best.low, best.high
    stats.saw_missing, stats.middle = best.saw_missing, best.middle
    for word in range(SET_WORDS):
        stats.set[word] = best.set[word]


@inlined
def _split(growth: Growth, node: int) -> None:
    state, nodes, stats = growth.state[0], growth.nodes, growth.node_statistics[node]
    nodes[node, FEATURE], nodes[node, LOW], nodes[node, HIGH] = stats.feature, stats.low, stats.high
    for word in range(SET_WORDS if growth.set_sizes[stats.feature] else 0):
        nodes[node, SET + word] = stats.set[word]
    for side in range(2):
        key = np.int64(random_bits(np.int64(stats.key), side))
        child = nodes[node, LEFT + side] = _add_node(growth, np.int64(stats.depth + 1), key)
        rise = _direction(growth, stats.feature, stats.high) * (2 * side - 1)
        child_stats: Record = growth.node_statistics[child]
        child_stats.lower = stats.middle if rise > 0 else stats.lower
        child_stats.upper = stats.middle if rise < 0 else stats.upper
        for word in range(growth.groups.shape[1]):
            shared = growth.open_groups[node, word] & growth.groups[stats.feature, word]
            growth.open_groups[child, word] = shared
    growth.splits[state.n_splits] = node
    state.n_splits += 1


@inlined
def _split_level(growth: Growth) -> None:
    """Give all queued nodes the level's split. One that it cannot divide waits for the next."""
    state, n_queued = growth.state[0], growth.state[0].tail
    state.tail = 0
    for i in range(n_queued):
        node = np.int64(growth.queue[i])
        stats = growth.node_statistics[node]
        _adopt_best(growth.candidates[0], stats)
        if stats.gain <= 0:
            return
        planes = planes_of(growth, node, stats.feature)
        is_sound = has_two_sides(planes, growth.rule[0], stats, growth.set_sizes[stats.feature] > 0)
        if state.n_nodes < state.max_nodes and is_sound and _settle_middle(growth, node, stats):
            _split(growth, node)
        else:
            stats.depth += 1
            stats.key = random_bits(np.int64(stats.key), np.int64(0))
            growth.queue[state.tail] = node
            state.tail += 1
    for i in range(state.n_splits):
        growth.node_statistics[growth.splits[i]].gain /= state.n_splits


@inlined
def _take_next(growth: Growth) -> Scalar:
    """Pop the node to split next: the oldest, unless leaves are scarce or gain comes first."""
    state, node_statistics, queue = growth.state[0], growth.node_statistics, growth.queue
    chosen, is_leafwise = state.head, state.policy == LEAFWISE
    if is_leafwise or state.n_nodes + 2 * (state.tail - state.head) > state.max_nodes:
        for i in range(state.head + 1, state.tail):
            stats, best = node_statistics[queue[i]], node_statistics[queue[chosen]]
            if is_leafwise or stats.depth == best.depth:
                chosen = i if stats.gain > best.gain else chosen
            elif stats.depth < best.depth:
                chosen = i
    node, queue[chosen] = queue[chosen], queue[state.head]
    state.head += 1
    return np.int64(node)


@inlined
def choose_splits(growth: Growth) -> None:
    """Take in this step's searches and list the next step's `splits`; none ends the tree."""
    state, first = growth.state[0], growth.state[0].first_new
    state.first_new, state.n_splits = state.n_nodes, 0
    if state.policy == OBLIVIOUS:
        if state.n_builds:
            _split_level(growth)
        return
    for node in range(first, state.n_nodes):
        stats: Record = growth.node_statistics[node]
        if stats.slot >= 0:
            _adopt_best(growth.candidates[node - first], stats)
        if stats.gain > 0:
            growth.queue[state.tail] = node
            state.tail += 1
        if stats.gain <= 0 or stats.depth + 1 >= state.max_depth:
            _release_slot(growth, node)
    n_free = state.n_reused_slots
    for slot in range(state.n_reused_slots):
        n_free -= growth.owners[slot] >= 0
    while state.head < state.tail and state.n_nodes < state.max_nodes:
        node = _take_next(growth)
        _split(growth, node)
        stats = growth.node_statistics[node]
        n_free -= stats.slot >= 0
        if state.n_splits == len(growth.splits) or (state.n_reused_slots and n_free <= 0):
            break
