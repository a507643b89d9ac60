"""`training_predict`: walk each row on from where it last stopped, and add what is new.

A row's cache ``(tree id, node id)`` says that its logits hold every earlier tree, and that node's
value from that tree. A negative node id says that they hold nothing of that tree yet.
"""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from gbtrees.ops.buckets import Array, Buckets, bucket_at
from gbtrees.ops.checks import as_int32
from gbtrees.ops.compiler import kernel, piece
from gbtrees.ops.ensemble import (
    FEATURE,
    HIGH,
    LEFT,
    LOW,
    RIGHT,
    Pruning,
    TreeEnsemble,
    Trees,
    goes_left,
    pruning_of,
    trees_of,
)
from gbtrees.ops.machine import stack_array

_BLOCK = 512


@piece
def child_of(nodes: Array, node: int, bucket: int) -> int:
    """Where a split sends a row. An index, since a branch would be mispredicted on half of them."""
    left = goes_left(bucket, nodes[node, LOW], nodes[node, HIGH])
    return np.uint32(nodes[node, np.uintp(RIGHT - left)])  # type: ignore[return-value]


@piece
def _walk(nodes: Array, buckets: Buckets, first_row: int, rows: Array, reached: Array) -> None:
    """Move ``reached[row]`` from a split down to a leaf, for each of `rows`, which is overwritten.

    All rows take a step before any takes the next, so that their loads overlap.
    """
    n_walking = np.uintp(len(rows))
    while n_walking:
        n_left = np.uintp(0)
        for i in range(n_walking):
            row = rows[i]
            node = reached[row]
            node = child_of(nodes, node, bucket_at(buckets, nodes[node, FEATURE], first_row + row))
            reached[row] = node
            rows[n_left] = row
            n_left += np.uintp(nodes[node, LEFT] >= 0)
        n_walking = n_left


@piece
def _advance_in_tree(
    trees: Trees,
    pruning: Pruning,
    tree: int,
    buckets: Buckets,
    first_row: int,
    tree_ids: Array,
    node_ids: Array,
    logits: Array,
) -> None:
    start, stop = trees.starts[tree], trees.starts[tree + 1]
    nodes, values, weight = trees.nodes[start:stop], trees.values[start:stop], trees.weights[tree]
    table = pruning.starts[tree] if len(pruning.starts) else 0
    is_pruned = len(pruning.starts) > 0 and pruning.starts[tree + 1] > table
    origins, reached = stack_array(_BLOCK, np.uint32), stack_array(_BLOCK, np.uint32)
    walking = stack_array(_BLOCK, np.uint16)

    n_walking = np.uintp(0)
    for row in range(len(tree_ids)):
        node = np.uint32(max(node_ids[row], 0) * (tree_ids[row] == tree))
        if is_pruned and tree_ids[row] == tree and node_ids[row] >= 0:
            node = np.uint32(pruning.new_ids[table + node])
        origins[row] = reached[row] = node
        walking[n_walking] = row
        n_walking += np.uintp((tree_ids[row] <= tree) & (nodes[node, LEFT] >= 0))
    _walk(nodes, buckets, first_row, walking[:n_walking], reached)

    for row in range(len(tree_ids)):
        leaf, origin = reached[row], origins[row]
        if tree_ids[row] > tree:
            continue
        if tree_ids[row] < tree or node_ids[row] < 0:
            for k in range(logits.shape[1]):
                logits[row, k] += weight * values[leaf, k]
        elif is_pruned:
            for k in range(logits.shape[1]):
                offset = pruning.changes[table + node_ids[row], k] - values[origin, k]
                logits[row, k] += weight * (offset + values[leaf, k])
        elif leaf != origin:
            for k in range(logits.shape[1]):
                logits[row, k] += weight * (values[leaf, k] - values[origin, k])
        tree_ids[row], node_ids[row] = tree, leaf


@kernel
def advance(
    trees: Trees,
    pruning: Pruning,
    buckets: Buckets,
    first_row: int,
    tree_ids: Array,
    node_ids: Array,
    logits: Array,
) -> None:
    """Add the partial logits to `logits` in tree order and update the cache, all in place.

    `tree_ids` and `node_ids` (int32 ``[n]``) and `logits` (float32 ``[n, logits_dimension]``)
    belong to the rows of `buckets` from `first_row` on. Nothing is checked.
    """
    for start in range(0, len(tree_ids), _BLOCK):
        rows = slice(start, start + _BLOCK)
        cached = tree_ids[rows]
        first_tree = cached[0]
        for row in range(len(cached)):
            first_tree = min(first_tree, cached[row])
        for tree in range(first_tree, len(trees.weights)):
            _advance_in_tree(
                trees,
                pruning,
                tree,
                buckets,
                first_row + start,
                cached,
                node_ids[rows],
                logits[rows],
            )


def training_predict(
    ensemble: TreeEnsemble,
    cached_tree_ids: ArrayLike,
    cached_node_ids: ArrayLike,
    bucketized_features: Sequence[ArrayLike],
    logits_dimension: int,
) -> tuple[Array, Array, Array]:
    """The logits that `ensemble` adds to each row beyond those counted up to its cached ids.

    This is TensorFlow's BoostedTreesTrainingPredict. "No cache" is tree 0, node -1.

    Parameters
    ----------
    ensemble : TreeEnsemble
    cached_tree_ids, cached_node_ids : int arrays of shape (n_rows,)
        Where each row stopped on the previous call.
    bucketized_features : a 1-D int array of shape (n_rows,) per feature
    logits_dimension : int

    Returns
    -------
    partial_logits : float32 array of shape (n_rows, logits_dimension)
    tree_ids, node_ids : int32 arrays of shape (n_rows,)
        The cache for the next call. The arguments are never changed.

    Raises
    ------
    ValueError
        For an id, shape or dimension that does not fit the ensemble.
    """
    if not isinstance(ensemble, TreeEnsemble):
        raise TypeError(f"ensemble must be a TreeEnsemble, not {type(ensemble).__name__}.")
    if not isinstance(logits_dimension, Integral) or logits_dimension < 1:
        raise ValueError(f"logits_dimension must be a positive integer, not {logits_dimension!r}.")
    tree_ids = as_int32(cached_tree_ids, "cached_tree_ids", (None,))
    node_ids = as_int32(cached_node_ids, "cached_node_ids", tree_ids.shape)
    buckets = np.empty((len(bucketized_features), len(tree_ids)), np.int32)
    for j, feature in enumerate(bucketized_features):
        buckets[j] = as_int32(feature, f"bucketized_features[{j}]", tree_ids.shape)
    if len(ensemble):
        _check_fit(ensemble, len(buckets), logits_dimension)
        _check_cache(ensemble, tree_ids, node_ids)
    logits = np.zeros((len(tree_ids), logits_dimension), np.float32)
    if not len(ensemble):
        return logits, tree_ids, np.zeros_like(node_ids)
    advance(trees_of(ensemble), pruning_of(ensemble), buckets, 0, tree_ids, node_ids, logits)
    return logits, tree_ids, node_ids


def _check_fit(ensemble: TreeEnsemble, n_features: int, logits_dimension: int) -> None:
    found = trees_of(ensemble).values.shape[1]
    if logits_dimension != found:
        raise ValueError(f"logits_dimension is {logits_dimension}, but the ensemble's is {found}.")
    feature = trees_of(ensemble).nodes[:, FEATURE].max()
    if feature >= n_features:
        raise ValueError(
            f"The ensemble tests feature {feature}, but bucketized_features has {n_features} arrays."
        )


def _check_cache(ensemble: TreeEnsemble, tree_ids: Array, node_ids: Array) -> None:
    for row in np.flatnonzero((tree_ids < 0) | (tree_ids >= len(ensemble)))[:1]:
        raise ValueError(
            f"cached_tree_ids[{row}] is {tree_ids[row]}, but the ensemble has {len(ensemble)} trees."
        )
    n_nodes = np.diff(trees_of(ensemble).starts)
    n_old_nodes = np.diff(pruning_of(ensemble).starts)
    if len(n_old_nodes):
        n_nodes = np.where(n_old_nodes > 0, n_old_nodes, n_nodes)
    for row in np.flatnonzero(node_ids >= n_nodes[tree_ids])[:1]:
        raise ValueError(
            f"cached_node_ids[{row}] is {node_ids[row]}, but tree {tree_ids[row]} has "
            f"{n_nodes[tree_ids[row]]} nodes."
        )
