"""The trees of an ensemble as a file stores them: checked, and without what follows from the rest.

Leaves come before splits, so that the zeros of each lie together. A split has no right child's id,
and its left child's is counted from where breadth-first order would put it. Its cover and
accumulators are stored as their difference from the sums of its children's, which is mostly none.
"""

from collections.abc import Mapping

import numpy as np

from gbtrees.data.stored import require_sound, take
from gbtrees.features.feature_set import FeatureSet
from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.runtime.intrinsics import reinterpret
from gbtrees.ops.runtime.kernels import kernel
from gbtrees.ops.runtime.threads import chunks_of
from gbtrees.ops.trees.ensemble import (
    FEATURE,
    HIGH,
    LEFT,
    LOW,
    NARROW,
    RIGHT,
    SET,
    SET_WORDS,
    WIDE,
    Trees,
    check_trees,
    roots_of,
    some_trees,
    widened,
)

_TREES_AT_ONCE = 128
_PER_NODE = {"values": "float32", "accumulators": "float32", "covers": "int64", "gains": "float32"}


def write_trees(trees: Trees, features: FeatureSet) -> dict[str, Array]:
    """Return the arrays of `trees`. Only the splits on features of sets keep their sets."""
    arrays = trees._asdict() | {"nodes": np.ascontiguousarray(trees.nodes[:, :NARROW])}
    if features.are_sets.any():
        arrays["sets"] = widened(trees.nodes[_tests_sets(trees.nodes, features)], WIDE)[:, SET:]
    return arrays


def read_trees(arrays: Mapping[str, Array], features: FeatureSet, n_logits: int) -> Trees:
    """Return the trees, after checking all that kernels rely on."""
    nodes = take(arrays, "trees/nodes", "int32", (None, None))
    has_sets = features.are_sets.any()
    widths = (NARROW, WIDE) if has_sets else (NARROW,)
    require_sound(nodes.shape[1] in widths, f"trees/nodes is int32 of shape {nodes.shape}")
    if has_sets:
        is_set = _tests_sets(nodes, features)
        nodes = widened(nodes, WIDE)
        nodes[:, SET:] = 0
        nodes[is_set, SET:] = take(arrays, "trees/sets", "int32", (int(is_set.sum()), SET_WORDS))
    weights = take(arrays, "trees/weights", "float32", (None,))
    starts = take(arrays, "trees/starts", "int64", (len(weights) + 1,))
    values = take(arrays, "trees/values", "float32", (len(nodes), n_logits))
    trees = Trees(starts, weights, nodes, values)
    _check_sizes(starts, len(nodes))
    # A part at a time, since the checks need several times the memory of what they check.
    for part in chunks_of(len(weights), _TREES_AT_ONCE):
        _check_part(some_trees(trees, part.start, part.stop), features, first_tree=part.start)
    return trees


def _check_sizes(starts: Array, n_nodes: int) -> None:
    ascend = (starts[1:] > starts[:-1]).all() and (starts[0], starts[-1]) == (0, n_nodes)
    require_sound(ascend, "the trees' sizes do not add up to the number of nodes")


def _check_part(trees: Trees, features: FeatureSet, first_tree: int) -> None:
    try:
        check_trees(trees)
    except ValueError as error:
        raise ValueError(f"counting from tree {first_tree}: {error}") from None
    nodes = trees.nodes[:, :NARROW]
    is_split = nodes[:, LEFT] >= 0
    splits = nodes[is_split]
    require_sound((splits[:, FEATURE] < len(features)).all(), "a split tests an unknown feature")
    is_in_range = splits[:, HIGH] < features.n_buckets[splits[:, FEATURE]]
    is_in_range &= np.isin(splits[:, LOW], (0, 1))
    require_sound(is_in_range.all(), "a split tests a bucket out of range")
    ids = np.arange(len(nodes)) - roots_of(trees)
    require_sound((splits[:, LEFT] > ids[is_split]).all(), "a child precedes its parent")
    require_sound((splits[:, RIGHT] == splits[:, LEFT] + 1).all(), "two siblings are apart")


def _tests_sets(nodes: Array, features: FeatureSet) -> Array:
    return np.isin(nodes[:, FEATURE], np.flatnonzero(features.are_sets))


def pack_trees(arrays: dict[str, Array]) -> dict[str, Array]:
    """Return `arrays` with every ensemble among them in its packed form."""
    packed = dict(arrays)
    for prefix in [name.removesuffix("nodes") for name in arrays if name.endswith("trees/nodes")]:
        nodes = packed.pop(prefix + "nodes")
        is_split = nodes[:, LEFT] >= 0
        splits = nodes[is_split]
        roots, usual_lefts = _places(arrays[prefix + "starts"], is_split)
        lefts = roots + splits[:, LEFT]
        per_node = {name: arrays[prefix + name].copy() for name in _PER_NODE}
        covers = per_node["covers"]
        covers[is_split] -= covers[lefts] + covers[lefts + 1]
        sums = per_node["accumulators"]
        with np.errstate(over="ignore"):
            sums.view(np.int32)[is_split] ^= (sums[lefts] + sums[lefts + 1]).view(np.int32)
        for name, array in per_node.items():
            packed[prefix + name] = np.concatenate([array[~is_split], array[is_split]])
        packed[prefix + "features"] = nodes[:, FEATURE] + 1
        tests = [splits[:, LOW], splits[:, HIGH], splits[:, LEFT] - usual_lefts]
        packed[prefix + "splits"] = np.array(tests, np.int32)
    return packed


def unpack_trees(arrays: dict[str, Array]) -> None:
    """Undo `pack_trees` in place. Raises ValueError if that cannot be done."""
    for prefix in [name.removesuffix("splits") for name in arrays if name.endswith("trees/splits")]:
        starts = take(arrays, prefix + "starts", "int64", (None,))
        features = take(arrays, prefix + "features", "int32", (None,))
        _check_sizes(starts, len(features))
        is_split = features != 0
        n_nodes = len(features)
        n_leaves = n_nodes - int(np.count_nonzero(is_split))
        tests = take(arrays, prefix + "splits", "int32", (3, n_nodes - n_leaves))
        for name, dtype in _PER_NODE.items():
            shape = (n_nodes, None) if name in ("values", "accumulators") else (n_nodes,)
            stored = take(arrays, prefix + name, dtype, shape, allows_nan=True)
            unpacked = arrays[prefix + name] = np.empty_like(stored)
            unpacked[~is_split] = stored[:n_leaves]
            unpacked[is_split] = stored[n_leaves:]
        # The nodes are most of a model's memory, so they are made once, at their final width.
        width = WIDE if prefix + "sets" in arrays else NARROW
        nodes = arrays[prefix + "nodes"] = np.zeros((n_nodes, width), np.int32)
        require_sound(_fill_nodes(starts, features, tests, nodes) == 0, "a child is out of range")
        _add_children(starts, nodes, arrays[prefix + "covers"], arrays[prefix + "accumulators"])
        del arrays[prefix + "features"], arrays[prefix + "splits"]


def _places(starts: Array, is_split: Array) -> tuple[Array, Array]:
    """Return for each split its tree's first node, and its left child's breadth-first id."""
    n_before = np.flatnonzero(is_split).searchsorted(starts)
    ranks = np.arange(n_before[-1]) - np.repeat(n_before[:-1], np.diff(n_before))
    return np.repeat(starts[:-1], np.diff(n_before)), 2 * ranks + 1


@kernel
def _fill_nodes(
    starts: Array1[np.int64],
    features: Array1[np.int32],
    tests: Array2[np.int32],
    nodes: Array2[np.int32],
) -> int:
    """Write the nodes of packed trees. Return how many splits have a child out of range."""
    split = 0
    n_faults = 0
    for tree in range(len(starts) - 1):
        usual_left = 1
        for node in range(starts[tree], starts[tree + 1]):
            nodes[node, FEATURE] = features[node] - 1
            nodes[node, LEFT] = nodes[node, RIGHT] = -1
            if features[node] != 0:
                left = usual_left + tests[2, split]
                n_faults += not node < starts[tree] + left < starts[tree + 1] - 1
                nodes[node, LOW] = tests[0, split]
                nodes[node, HIGH] = tests[1, split]
                nodes[node, LEFT] = left
                nodes[node, RIGHT] = left + 1
                usual_left += 2
                split += 1
    return n_faults


@kernel
def _add_children(
    starts: Array1[np.int64],
    nodes: Array2[np.int32],
    covers: Array1[np.int64],
    accumulators: Array2[np.float32],
) -> None:
    for tree in range(len(starts) - 1):
        for node in range(starts[tree + 1] - 1, starts[tree] - 1, -1):
            if nodes[node, LEFT] < 0:
                continue
            left = starts[tree] + nodes[node, LEFT]
            covers[node] += covers[left] + covers[left + 1]
            for k in range(accumulators.shape[1]):
                total = reinterpret(accumulators[left, k] + accumulators[left + 1, k], np.int32)
                bits = np.int32(total ^ reinterpret(accumulators[node, k], np.int32))
                accumulators[node, k] = reinterpret(bits, np.float32)
