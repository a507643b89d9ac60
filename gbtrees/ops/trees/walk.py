"""`training_predict`: walk each row on from where it last stopped, and add what is new.

A row's cache ``(tree id, node id)`` says that its logits hold every earlier tree, and that node's
value from that tree. A negative node id says that they hold nothing of that tree yet. Whoever has
just grown the tree knows each row's leaf, and may pass that on as the id ``LOCATED - leaf``.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from gbtrees.ops.arrays import Array, Array1, Array2, as_int32, check_dimension
from gbtrees.ops.buckets import MAX_BUCKETS, Buckets, SparseBuckets, bucket_at
from gbtrees.ops.runtime.intrinsics import (
    flat,
    keep_apart,
    load,
    splat,
    stack_array,
    store,
    where,
)
from gbtrees.ops.runtime.kernels import Scalar, by_storage, inlined, kernel
from gbtrees.ops.trees.ensemble import (
    FEATURE,
    HIGH,
    LEFT,
    LOW,
    RIGHT,
    Pruning,
    TreeEnsemble,
    Trees,
    goes_left,
    has_set,
    lanes_in_set,
    pruning_of,
    trees_of,
)

LOCATED = -2

_BLOCK = 512
_SWEPT_LANES = 32
_MOST_SWEPT_NODES = 256  # a row's node must fit a byte


@inlined
def _field_of(nodes: Array, node: int, field: int) -> int:
    return flat(nodes)[np.uintp(nodes.shape[1] * np.int64(node) + field)]


@inlined
def _child_of(nodes: Array, node: int, feature: int, buckets: Buckets, row: int) -> int:
    """Return where a split sends a row.

    An index, since a branch would be mispredicted on half of them.
    """
    left = goes_left(nodes, node, bucket_at(buckets, feature, row))
    return _field_of(nodes, node, RIGHT - left)


@inlined
def _step_down(nodes: Array, node: Scalar, buckets: Buckets, row: int) -> Scalar:
    """Return the next node on a row's path, without a branch; a leaf stays where it is."""
    feature = np.int64(_field_of(nodes, node, FEATURE))
    at_leaf = feature >> 63
    child = _child_of(nodes, node, feature - at_leaf, buckets, row)
    return np.uintp(child ^ (child ^ np.int64(node)) & at_leaf)


@inlined
def _to_leaf(nodes: Array, node: Scalar, buckets: Buckets, row: int) -> Scalar:
    while _field_of(nodes, node, FEATURE) >= 0:
        node = np.uint32(_child_of(nodes, node, _field_of(nodes, node, FEATURE), buckets, row))
    return node


@inlined
def _resume_tree(
    trees: Trees,
    pruning: Pruning,
    tree: int,
    buckets: Buckets,
    first_row: int,
    rows: Array,
    node_ids: Array,
    logits: Array,
) -> None:
    """Walk `rows` of a block on from their cached nodes of `tree`, and add the difference."""
    start, stop = trees.starts[tree], trees.starts[tree + 1]
    nodes, values, weight = trees.nodes[start:stop], trees.values[start:stop], trees.weights[tree]
    is_pruned = len(pruning.starts) > 0 and pruning.starts[tree + 1] > pruning.starts[tree]
    if logits.shape[1] == 1 and not is_pruned:  # entering a vectorised loop costs more than a row
        for i in range(len(rows)):
            row = rows[i]
            origin = np.uint32(node_ids[row])
            if _field_of(nodes, origin, FEATURE) >= 0:
                leaf = node_ids[row] = _to_leaf(nodes, origin, buckets, first_row + row)
                flat(logits)[row] += weight * (flat(values)[leaf] - flat(values)[origin])
        return
    for i in range(len(rows)):
        row = rows[i]
        old = pruning.starts[tree] + node_ids[row] if is_pruned else 0
        origin = np.uint32(pruning.new_ids[old] if is_pruned else node_ids[row])
        leaf = node_ids[row] = _to_leaf(nodes, origin, buckets, first_row + row)
        for k in range(logits.shape[1] if is_pruned or leaf != origin else 0):
            offset = (
                pruning.changes[old, k] - values[origin, k] if is_pruned else -values[origin, k]
            )
            logits[row, k] += weight * (offset + values[leaf, k])


@inlined
def _walk_to_leaves(
    nodes: Array, buckets: Buckets, first_row: int, rows: Array, node_ids: Array
) -> None:
    """Walk `rows` of a block from the root, and write their leaves to `node_ids`.

    All rows take a step before any takes the next, so that their loads overlap. Those that have
    arrived are set aside only now and then: doing so at each step would stall the later loads.
    """
    walking, reached = stack_array(_BLOCK, np.uint16), stack_array(_BLOCK, np.uint64)
    for i in range(len(rows)):
        walking[i], reached[i], node_ids[rows[i]] = rows[i], 0, 0
    n_walking = len(rows) if len(nodes) > 1 else 0
    while n_walking:
        n_left = 0
        for i in range(n_walking):
            node = reached[i] = _step_down(nodes, reached[i], buckets, first_row + walking[i])
            n_left += _field_of(nodes, node, LEFT) >= 0
        if 2 * n_left > n_walking:
            continue
        for i in range(n_walking):
            node_ids[walking[i]] = reached[i]
        n_kept = 0
        for i in range(n_walking if n_left else 0):
            row, node = walking[i], reached[i]
            walking[np.uintp(n_kept)], reached[np.uintp(n_kept)] = row, node
            n_kept += _field_of(nodes, node, LEFT) >= 0
        n_walking = n_left


def _sweep_bytes(
    buckets: Array, nodes: Array, first_row: int, rows: Array, node_ids: Array
) -> bool:
    """Do as `_walk_to_leaves` if that is quicker, by testing each split on the whole block."""
    keep_apart()
    n_rows = len(node_ids)
    if n_rows < _SWEPT_LANES or len(nodes) > min(_MOST_SWEPT_NODES, 4 * len(rows)):
        return False
    reached = stack_array(_BLOCK, np.uint8)
    for i in range(0, _BLOCK, _SWEPT_LANES):
        store(reached, i, splat(np.uint8(0), _SWEPT_LANES))
    for node in range(len(nodes)):
        left, right = nodes[node, LEFT], nodes[node, RIGHT]
        if left < 0:
            continue
        low, high = nodes[node, LOW], nodes[node, HIGH]
        if min(left, right) < node or low < 0 or high >= MAX_BUCKETS:
            return False
        column = buckets[nodes[node, FEATURE], first_row:]
        lefts, rights = splat(np.uint8(left), _SWEPT_LANES), splat(np.uint8(right), _SWEPT_LANES)
        is_set = has_set(nodes, node)
        for i in range(0, n_rows, _SWEPT_LANES):
            # The last vector overlaps the one before it, so as not to read past the column.
            values = load(column, min(i, n_rows - _SWEPT_LANES), _SWEPT_LANES)
            children = where(values - low <= high - low, lefts, rights)
            if is_set:
                children = where(lanes_in_set(nodes, node, values), rights, children)
            places = load(reached, i, _SWEPT_LANES)
            store(reached, i, where(places == node, children, places))
    n_whole = n_rows - n_rows % _SWEPT_LANES
    for row in range(n_whole, n_rows):
        reached[row] = reached[row + -n_rows % _SWEPT_LANES]
    if len(rows) == n_rows:
        for row in range(n_rows):
            node_ids[row] = reached[row]
    else:
        for i in range(len(rows)):
            node_ids[rows[i]] = reached[rows[i]]
    return True


def _sweep_others(
    buckets: Buckets, nodes: Array, first_row: int, rows: Array, node_ids: Array
) -> bool:
    return False


_sweep_to_leaves = by_storage(_sweep_bytes, _sweep_others, dtype=np.uint8)


@inlined
def _add_leaves(values: Array, weight: float, leaves: Array, logits: Array) -> None:
    keep_apart()
    if logits.shape[1] == 1:  # entering a vectorised loop costs more than a row
        for row in range(len(leaves)):
            flat(logits)[row] += weight * flat(values)[np.uint32(leaves[row])]
        return
    for row in range(len(leaves)):
        for k in range(logits.shape[1]):
            logits[row, k] += weight * values[np.uint32(leaves[row]), k]


@inlined
def _add_tree(
    trees: Trees,
    tree: int,
    buckets: Buckets,
    first_row: int,
    rows: Array,
    node_ids: Array,
    logits: Array,
) -> None:
    """Take `rows` of a block from the root of `tree`, and add its weighted leaf values."""
    start, stop = trees.starts[tree], trees.starts[tree + 1]
    nodes, values, weight = trees.nodes[start:stop], trees.values[start:stop], trees.weights[tree]
    if not _sweep_to_leaves(buckets, nodes, first_row, rows, node_ids):
        _walk_to_leaves(nodes, buckets, first_row, rows, node_ids)
    if len(rows) == len(node_ids):
        _add_leaves(values, weight, node_ids, logits)
        return
    for i in range(len(rows)):
        for k in range(logits.shape[1]):
            logits[rows[i], k] += weight * values[np.uint32(node_ids[rows[i]]), k]


@inlined
def _is_chosen(cached_tree: int, cached_node: int, tree: int, is_resumed: bool) -> bool:
    resumes = (cached_tree == tree) & (cached_node >= 0)
    return (cached_tree <= tree) & (resumes == is_resumed)


@inlined
def _select(tree_ids: Array, node_ids: Array, tree: int, is_resumed: bool, rows: Array) -> int:
    """List the rows that go on from a cached node of `tree`, or those that start at its root."""
    n_rows = 0
    for row in range(len(tree_ids)):  # vectorised, and it mostly finds all of the rows or none
        rows[row] = row
        n_rows += _is_chosen(tree_ids[row], node_ids[row], np.int32(tree), is_resumed)
    if 0 < n_rows < len(tree_ids):
        n_rows = 0
        for row in range(len(tree_ids)):
            rows[np.uintp(n_rows)] = row
            n_rows += _is_chosen(tree_ids[row], node_ids[row], np.int32(tree), is_resumed)
    return n_rows


@inlined
def _are_located(tree_ids: Array, node_ids: Array, tree: int) -> bool:
    others = np.int32(0)
    for row in range(len(tree_ids)):
        is_unknown = np.int32(LOCATED - node_ids[row]) >> 31
        others = np.int32(others | tree_ids[row] ^ np.int32(tree) | is_unknown)
    return others == 0


@kernel
def advance(
    trees: Trees,
    pruning: Pruning,
    buckets: Array2[np.int32] | Array2[np.uint8] | SparseBuckets,
    first_row: int,
    tree_ids: Array1[np.int32],
    node_ids: Array1[np.int32],
    logits: Array2[np.float32],
) -> None:
    """Add the partial logits to `logits` in tree order and update the cache, all in place.

    `tree_ids` and `node_ids` (int32 ``[n]``) and `logits` (float32 ``[n, logits_dimension]``)
    belong to the rows of `buckets` from `first_row` on. Nothing is checked.
    """
    n_trees = len(trees.weights)
    chosen, is_resumed = stack_array(_BLOCK, np.uint16), np.bool_(True)
    for start in range(0, len(tree_ids) if n_trees else 0, _BLOCK):
        block = slice(start, start + _BLOCK)
        cached, nodes, sums = tree_ids[block], node_ids[block], logits[block]
        first_tree, first = cached[0], first_row + start
        if _are_located(cached, nodes, n_trees - 1):  # as in each round of training
            for row in range(len(nodes)):
                nodes[row] = LOCATED - nodes[row]
            _add_leaves(trees.values[trees.starts[-2] :], trees.weights[-1], nodes, sums)
            continue
        for row in range(len(cached)):
            first_tree = min(first_tree, cached[row])
        for tree in range(first_tree, n_trees):
            n_rows = _select(cached, nodes, tree, is_resumed, chosen)
            _resume_tree(trees, pruning, tree, buckets, first, chosen[:n_rows], nodes, sums)
            n_rows = _select(cached, nodes, tree, not is_resumed, chosen)
            _add_tree(trees, tree, buckets, first, chosen[:n_rows], nodes, sums)
        for row in range(len(cached)):
            cached[row] = n_trees - 1


def training_predict(
    ensemble: TreeEnsemble,
    cached_tree_ids: ArrayLike,
    cached_node_ids: ArrayLike,
    bucketized_features: Sequence[ArrayLike],
    logits_dimension: int,
) -> tuple[Array, Array, Array]:
    """Return the logits that `ensemble` adds to each row beyond those counted up to its cached ids.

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
    check_dimension(logits_dimension)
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
    node_ids = node_ids.clip(min=-1)
    advance(trees_of(ensemble), pruning_of(ensemble), buckets, 0, tree_ids, node_ids, logits)
    return logits, tree_ids, node_ids


def _check_fit(ensemble: TreeEnsemble, n_features: int, logits_dimension: int) -> None:
    if logits_dimension != (width := ensemble.logits_dimension):
        raise ValueError(f"logits_dimension is {logits_dimension}, but the ensemble's is {width}.")
    feature = trees_of(ensemble).nodes[:, FEATURE].max()
    if feature >= n_features:
        raise ValueError(
            f"The ensemble tests feature {feature}, but bucketized_features has {n_features}."
        )


def _check_cache(ensemble: TreeEnsemble, tree_ids: Array, node_ids: Array) -> None:
    for row in np.flatnonzero((tree_ids < 0) | (tree_ids >= len(ensemble)))[:1]:
        raise ValueError(
            f"cached_tree_ids[{row}] is {tree_ids[row]}, but there are {len(ensemble)} trees."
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
