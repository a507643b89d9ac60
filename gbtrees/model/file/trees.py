"""The trees of an ensemble as a file stores them: checked, and without what follows from the rest.

Leaves come before splits, so that the zeros of each lie together. A split has no right child's id,
and its left child's is counted from where breadth-first order would put it. Its cover and
accumulators are stored as their difference from the sums of its children's, which is mostly none.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gbtrees.data.stored import prefixed, require_sound, take
from gbtrees.features.feature_set import FeatureSet
from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.runtime.intrinsics import reinterpret
from gbtrees.ops.runtime.kernels import Scalar, inlined, kernel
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
    widened,
)

_FAULTS = (
    "does not have one parent",
    "is a leaf with a child or a feature",
    "has children that are out of range, or apart",
    "tests an unknown feature",
    "tests a bucket out of range",
)


class NodeArrays(NamedTuple):
    """What an ensemble knows of each node, beside its test."""

    values: Array2[np.float32]
    accumulators: Array2[np.float32]
    covers: Array1[np.int64]
    gains: Array1[np.float32]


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
    n_parents = np.empty(np.diff(starts).max(initial=0), np.int32)
    node, fault = _find_fault(starts, nodes, features.n_buckets, n_parents)
    if node >= 0:
        tree = starts.searchsorted(node, "right") - 1
        raise ValueError(f"node {node - starts[tree]} of tree {tree} {_FAULTS[fault]}")
    return trees


def _check_sizes(starts: Array, n_nodes: int) -> None:
    ascend = (starts[1:] > starts[:-1]).all() and (starts[0], starts[-1]) == (0, n_nodes)
    require_sound(ascend, "the trees' sizes do not add up to the number of nodes")


def _tests_sets(nodes: Array, features: FeatureSet) -> Array:
    is_set = np.concatenate([[False], features.are_sets, [False]])
    return is_set.take(nodes[:, FEATURE] + 1, mode="clip")


@kernel
def _find_fault(
    starts: Array1[np.int64],
    nodes: Array2[np.int32],
    n_buckets: Array1[np.int64],
    n_parents: Array1[np.int32],
) -> tuple[int, int]:
    """Return the first unsound node and its place in `_FAULTS`, or else -1.

    If each node but the root has one parent, which comes before it, the nodes form one tree.
    """
    for tree in range(len(starts) - 1):
        root = starts[tree]
        size = starts[tree + 1] - root
        for i in range(size):
            n_parents[i] = i == 0
        for i in range(size):
            node = nodes[np.uintp(root + i)]
            left = np.int64(node[LEFT])
            if n_parents[i] != 1:
                return root + i, 0
            if left == -1:
                if node[RIGHT] != -1 or node[FEATURE] != -1:
                    return root + i, 1
                continue
            if not (i < left < size - 1 and node[RIGHT] == left + 1):
                return root + i, 2
            if not 0 <= node[FEATURE] < len(n_buckets):
                return root + i, 3
            if not (0 <= node[LOW] <= 1 and node[LOW] <= node[HIGH] < n_buckets[node[FEATURE]]):
                return root + i, 4
            n_parents[np.uintp(left)] += 1
            n_parents[np.uintp(left + 1)] += 1
    return -1, 0


def pack_trees(arrays: dict[str, Array]) -> dict[str, Array]:
    """Return `arrays` with every ensemble among them in its packed form."""
    packed = dict(arrays)
    names = NodeArrays._fields
    for prefix in [name.removesuffix("nodes") for name in arrays if name.endswith("trees/nodes")]:
        nodes = packed.pop(prefix + "nodes")
        starts = arrays[prefix + "starts"]
        whole = NodeArrays._make(np.ascontiguousarray(arrays[prefix + name]) for name in names)
        stored = NodeArrays(*map(np.empty_like, whole))
        features = packed[prefix + "features"] = nodes[:, FEATURE] + 1
        tests = packed[prefix + "splits"] = np.empty((3, np.count_nonzero(features)), np.int32)
        _pack(starts, nodes, whole, tests, stored)
        packed |= prefixed(prefix, stored._asdict())
    return packed


def unpack_trees(arrays: dict[str, Array]) -> None:
    """Undo `pack_trees` in place. Raises ValueError if that cannot be done."""
    for prefix in [name.removesuffix("splits") for name in arrays if name.endswith("trees/splits")]:
        starts = take(arrays, prefix + "starts", "int64", (None,))
        features = take(arrays, prefix + "features", "int32", (None,))
        n_nodes = len(features)
        _check_sizes(starts, n_nodes)
        tests = take(arrays, prefix + "splits", "int32", (3, int(np.count_nonzero(features))))
        values = take(arrays, prefix + "values", "float32", (n_nodes, None), allows_nan=True)
        stored = NodeArrays(
            values=values,
            accumulators=take(arrays, prefix + "accumulators", "float32", values.shape, True),
            covers=take(arrays, prefix + "covers", "int64", (n_nodes,)),
            gains=take(arrays, prefix + "gains", "float32", (n_nodes,), allows_nan=True),
        )
        whole = NodeArrays(*map(np.empty_like, stored))
        # The nodes are most of a model's memory, so they are made once, at their final width.
        width = WIDE if prefix + "sets" in arrays else NARROW
        nodes = arrays[prefix + "nodes"] = np.zeros((n_nodes, width), np.int32)
        require_sound(_unpack(starts, features, tests, stored, nodes, whole), "a child is astray")
        arrays |= prefixed(prefix, whole._asdict())
        del arrays[prefix + "features"], arrays[prefix + "splits"]


@inlined
def _copy_node(source: NodeArrays, place: Scalar, target: NodeArrays, new_place: Scalar) -> None:
    for k in range(source.values.shape[1]):
        target.values[new_place, k] = source.values[place, k]
        target.accumulators[new_place, k] = source.accumulators[place, k]
    target.covers[new_place] = source.covers[place]
    target.gains[new_place] = source.gains[place]


@inlined
def _toggle_sums(whole: NodeArrays, left: Scalar, accumulators: Array, place: Scalar) -> None:
    """Flip the bits of a split's accumulators by those of its children's sum. Twice undoes it."""
    for k in range(accumulators.shape[1]):
        total = whole.accumulators[left, k] + whole.accumulators[left + np.uintp(1), k]
        bits = reinterpret(total, np.int32) ^ reinterpret(accumulators[place, k], np.int32)
        accumulators[place, k] = reinterpret(np.int32(bits), np.float32)


@kernel
def _pack(
    starts: Array1[np.int64],
    nodes: Array2[np.int32],
    whole: NodeArrays,
    tests: Array2[np.int32],
    stored: NodeArrays,
) -> None:
    n_leaves = len(nodes) - tests.shape[1]
    split = 0
    for tree in range(len(starts) - 1):
        usual_left = 1
        for node in range(starts[tree], starts[tree + 1]):
            fields = nodes[np.uintp(node)]
            is_split = fields[FEATURE] >= 0
            place = np.uintp(n_leaves + split if is_split else node - split)
            _copy_node(whole, np.uintp(node), stored, place)
            if is_split:
                tests[0, np.uintp(split)] = fields[LOW]
                tests[1, np.uintp(split)] = fields[HIGH]
                tests[2, np.uintp(split)] = fields[LEFT] - usual_left
                left = np.uintp(starts[tree] + fields[LEFT])
                stored.covers[place] -= whole.covers[left] + whole.covers[left + np.uintp(1)]
                _toggle_sums(whole, left, stored.accumulators, place)
                usual_left += 2
                split += 1


@kernel
def _unpack(
    starts: Array1[np.int64],
    features: Array1[np.int32],
    tests: Array2[np.int32],
    stored: NodeArrays,
    nodes: Array2[np.int32],
    whole: NodeArrays,
) -> int:
    """Return 1, or else 0 if some split's children are not later nodes of its tree."""
    n_leaves = len(nodes) - tests.shape[1]
    split = tests.shape[1]
    # Backwards, since a split needs its children's sums.
    for tree in range(len(starts) - 2, -1, -1):
        root = starts[tree]
        usual_left = 1
        for node in range(root, starts[tree + 1]):
            usual_left += 2 * (features[np.uintp(node)] != 0)
        for node in range(starts[tree + 1] - 1, root - 1, -1):
            at = np.uintp(node)
            fields = nodes[at]
            fields[FEATURE] = features[at] - 1
            if features[at] == 0:
                fields[LOW] = fields[HIGH] = 0
                fields[LEFT] = fields[RIGHT] = -1
                _copy_node(stored, np.uintp(node - split), whole, at)
                continue
            split -= 1
            usual_left -= 2
            child = usual_left + tests[2, np.uintp(split)]
            if not node < root + child < starts[tree + 1] - 1:
                return 0
            fields[LOW] = tests[0, np.uintp(split)]
            fields[HIGH] = tests[1, np.uintp(split)]
            fields[LEFT] = child
            fields[RIGHT] = child + 1
            _copy_node(stored, np.uintp(n_leaves + split), whole, at)
            left = np.uintp(root + child)
            whole.covers[at] += whole.covers[left] + whole.covers[left + np.uintp(1)]
            _toggle_sums(whole, left, whole.accumulators, at)
    return 1
