"""Sums of trees as graph nodes, equal to the kernels' bit for bit.

ONNX's TreeEnsemble adds its trees in any order, and the float32 rounding of a few thousand of them
reaches 1e-5 of the target's deviation. So here it only finds each tree's leaf, and CumSum adds the
leaves' values in order. That also allows a leaf several values, which the operator does not.

onnxruntime unrolls the operator's own test of membership into a copy of the subtree for each
member. So each set of levels is tested beforehand, into a further input that holds 0 or 1.
"""

from collections.abc import Iterator, Mapping
from functools import cache

import numpy as np

from gbtrees.features.feature_set import FeatureSet
from gbtrees.interop.export.ensembles import FeatureValues
from gbtrees.interop.export.onnx.graph import Integers, Tensor, concatenate
from gbtrees.ops.arrays import Array
from gbtrees.ops.trees.ensemble import (
    FEATURE,
    HIGH,
    LEFT,
    LOW,
    RIGHT,
    Trees,
    has_sets,
    left_buckets,
    set_words,
    some_trees,
)

_VALUES_AT_ONCE = 128  # per row: this bounds the memory that a batch needs
_MIN_TREES_AT_ONCE = 8
_SETS_AT_ONCE = 512


def add_trees(inputs: FeatureValues, trees: Trees, base: Array) -> Tensor:
    """Return `base` plus each tree in turn, ``[N, len(base)]``, with the dtype of `base`."""
    size = max(_VALUES_AT_ONCE // len(base), _MIN_TREES_AT_ONCE)
    # Every search is written before any sum. onnxruntime works back from the node written last,
    # so it then searches and adds block by block, instead of holding all the leaves at once.
    blocks = [
        leaf_values(inputs, some_trees(trees, block.start, block.stop), base.dtype)
        for block in _blocks(trees, size)
    ]
    graph = inputs.values.graph
    n_rows = inputs.values.apply("Shape", dtype=np.int64, end=1)
    total = graph.constant(base[None, None]).apply(
        "Expand", concatenate([n_rows, n_rows.like([1])], axis=0)
    )
    for values in blocks:
        total = concatenate([total, values], axis=0).along("CumSum", 0).take([-1], axis=0)
    return total.along("Squeeze", [0])


def _blocks(trees: Trees, most_trees: int) -> Iterator[slice]:
    n_sets = np.flatnonzero(has_sets(trees.nodes)).searchsorted(trees.starts)
    start = 0
    while start < len(trees.weights):
        stop = n_sets.searchsorted(n_sets[start] + _SETS_AT_ONCE, "right") - 1
        stop = min(max(int(stop), start + 1), start + most_trees)
        yield slice(start, stop)
        start = stop


def search_trees(tables: Mapping[int, Array]) -> Trees:
    """Return a balanced tree for each feature, whose leaves are the rows of its table by bucket."""
    nodes = []
    values = []
    for feature, table in tables.items():
        tree, buckets = _search_tree(len(table))
        nodes.append(tree.copy())
        nodes[-1][tree[:, LEFT] >= 0, FEATURE] = feature
        values.append(table[buckets])
    starts = np.cumsum([0, *map(len, nodes)])
    return Trees(starts, np.ones(len(nodes), np.float32), np.vstack(nodes), np.vstack(values))


@cache
def _search_tree(n_buckets: int) -> tuple[Array, Array]:
    """Return the nodes of a binary search on feature 0, and the first bucket that reaches each."""
    nodes = []
    spans = [(0, n_buckets - 1)]
    for first, last in spans:
        if first == last:
            nodes.append((-1, 0, 0, -1, -1))
        else:
            middle = (first + last) // 2
            nodes.append((0, 0, middle, len(spans), len(spans) + 1))
            spans += [(first, middle), (middle + 1, last)]
    return np.array(nodes), np.array(spans)[:, 0]


def leaf_values(inputs: FeatureValues, trees: Trees, dtype: np.dtype) -> Tensor:
    """Return the weighted value of the leaf that each row reaches: ``[n_trees, N, n_values]``."""
    is_leaf = trees.nodes[:, LEFT] < 0
    values = (np.repeat(trees.weights, np.diff(trees.starts))[:, None] * trees.values)[is_leaf]
    if values.shape[1] == 1:
        reached = _find_leaves(inputs, trees, values[:, 0]).astype(dtype)
        return reached.apply("Transpose").along("Unsqueeze", [2])
    leaves = _find_leaves(inputs, trees, np.arange(len(values))).astype(np.int32)
    table = inputs.values.graph.constant(values)
    return table.take(leaves.apply("Transpose"), axis=0).astype(dtype)


def _find_leaves(inputs: FeatureValues, trees: Trees, labels: Array) -> Tensor:
    """Return the label of the leaf that each row reaches, float64 ``[N, n_trees]``."""
    nodes = trees.nodes
    sizes = np.diff(trees.starts)
    tree_ids = np.repeat(np.arange(len(sizes)), sizes)
    is_leaf = nodes[:, LEFT] < 0
    # Splits and leaves are numbered apart. A lone leaf needs a split whose two sides lead to it.
    is_split = ~is_leaf | (sizes == 1)[tree_ids]
    split_ids = np.cumsum(is_split) - 1
    ids = np.where(is_leaf, np.cumsum(is_leaf) - 1, split_ids)
    splits = nodes[is_split].clip(0)
    children = splits[:, [LEFT, RIGHT]] + trees.starts[tree_ids[is_split], None]
    thresholds, takes_missing, is_swapped = _tests(inputs.features, splits)
    sides = np.where(is_swapped[:, None], children[:, ::-1], children)
    roots = split_ids[trees.starts[:-1]]
    side_ids = ids[sides]
    are_leaves = is_leaf[sides]
    leaves = _part_roots(roots, side_ids, are_leaves, len(labels))
    values = inputs.values
    places = inputs.places[splits[:, FEATURE]]
    if (is_set := has_sets(nodes[is_split])).any():
        results, order = _test_sets(inputs, nodes[is_split][is_set])
        values = concatenate([values, results], axis=1)
        thresholds[is_set] = 0.5
        places[is_set] = inputs.width + order
    return values.apply(
        "TreeEnsemble",
        n_targets=len(sizes),
        tree_roots=Integers(roots),
        nodes_featureids=Integers(places),
        nodes_modes=np.zeros(len(splits), np.uint8),  # true if value <= threshold
        nodes_splits=thresholds,
        nodes_missing_value_tracks_true=Integers(takes_missing),
        nodes_truenodeids=Integers(side_ids[:, 0]),
        nodes_trueleafs=Integers(are_leaves[:, 0]),
        nodes_falsenodeids=Integers(side_ids[:, 1]),
        nodes_falseleafs=Integers(are_leaves[:, 1]),
        leaf_targetids=Integers(tree_ids[is_leaf][leaves]),
        leaf_weights=labels[leaves].astype(np.float64),
    )


def _test_sets(inputs: FeatureValues, splits: Array) -> tuple[Tensor, Array]:
    """Values that are positive for the rows that go right, and the place of each split's."""
    graph = inputs.values.graph
    tested = splits[:, FEATURE]
    parts = []
    for feature in np.unique(tested):
        groups = inputs.values.take(inputs.places[feature], axis=1)  # a group is its own bucket
        buckets = groups.put(groups.apply("IsNaN", dtype=bool), 0).astype(np.int64)
        table = set_words(~left_buckets(splits[tested == feature])).view(np.uint8).T
        bits = graph.constant(1 << np.arange(8)[:, None], np.uint8).take(buckets % 8, axis=0)
        parts.append(graph.constant(table).take(buckets // 8, axis=0).apply("BitwiseAnd", bits))
    return concatenate(parts, axis=1).astype(np.float64), tested.argsort(kind="stable").argsort()


def _part_roots(roots: Array, side_ids: Array, are_leaves: Array, n_leaves: int) -> Array:
    """Where a root's two sides have one number, send one to a copy of its leaf. List all leaves.

    onnxruntime 1.23 takes such a root for a leaf, even if one side is a split and one a leaf.
    """
    alike = roots[side_ids[roots, 0] == side_ids[roots, 1]]
    places = alike, are_leaves[alike].argmax(axis=1)
    leaves = np.append(np.arange(n_leaves), side_ids[places])
    side_ids[places] = np.arange(n_leaves, len(leaves))
    return leaves


def _tests(features: FeatureSet, splits: Array) -> tuple[Array, Array, Array]:
    """Return each split's threshold, whether missing values pass it, and whether passing leads
    right.
    """
    feature = splits[:, FEATURE]
    high = splits[:, HIGH]
    has_edge = (high > 0) & (high < features.n_buckets[feature] - 1)
    thresholds = np.full(len(splits), np.inf)
    thresholds[has_edge] = features.edges[(features.edge_starts[feature] + high - 1)[has_edge]]
    only_missing_go_left = high == 0
    return thresholds, (splits[:, LOW] == 0) & ~only_missing_go_left, only_missing_go_left
