"""A sequence of trees in flat arrays.

A node is a row of five integers, ``(feature, low, high, left, right)``. A table row goes to the
left child when ``low <= bucket <= high``. That one test covers a threshold (`low` is the least
integer), an equality (``low == high``) and either side for missing values (`low` is 0 or 1, since
bucket 0 is missing). Child ids count from the tree's root. A leaf has -1 for feature and children.

In a *wide* ensemble each node has eight more integers: a set of buckets, one bit for each, that go
right although they lie in the range. That is how a split parts the levels of a category. An
ensemble with no such split can stay narrow, and its kernels then skip the set.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2, as_float32, as_int32, check_dimension
from gbtrees.ops.buckets import MAX_BUCKETS
from gbtrees.ops.runtime.intrinsics import flat, load, permute, view_lanes, where
from gbtrees.ops.runtime.kernels import Scalar, inlined
from gbtrees.ops.runtime.modules import public

FEATURE, LOW, HIGH, LEFT, RIGHT, SET = range(6)  # the set's words start at SET
SET_WORDS = MAX_BUCKETS // 32
NARROW, WIDE = SET, SET + SET_WORDS  # the integers in a node
LEAF = (-1, 0, 0, -1, -1)

_BITS = np.tile(1 << np.arange(8), 2).astype(np.uint8)


@inlined
def in_range(bucket: int, low: int, high: int) -> Scalar:
    return np.uintp(bucket - low) <= np.uintp(high - low)


@inlined
def in_set(words: Array, first: int, bucket: int) -> Scalar:
    """Return whether `bucket` is in the set whose words start at ``words[first]``."""
    return words[np.uintp(first + (bucket >> 5 & 7))] >> (bucket & 31) & 1 > 0


@inlined
def goes_left(nodes: Array, node: int, bucket: int) -> Scalar:
    """The test of a split."""
    fields, first = flat(nodes), nodes.shape[1] * np.int64(node)
    is_left = in_range(bucket, fields[np.uintp(first + LOW)], fields[np.uintp(first + HIGH)])
    if nodes.shape[1] > NARROW:
        return is_left & ~in_set(fields, first + SET, bucket)
    return is_left


@inlined
def has_set(nodes: Array, node: int) -> Scalar:
    words = 0
    for word in range(SET, nodes.shape[1]):
        words |= nodes[node, word]
    return words != 0


@inlined
def lanes_in_set(nodes: Array, node: int, buckets: Any) -> Any:
    """Return `in_set` for a vector of uint8 buckets. A byte shuffle reaches half of the set."""
    first = nodes.shape[1] * np.int64(node) + SET
    lower = permute(view_lanes(load(flat(nodes), first, 4), np.uint8), buckets >> 3 & 15)
    upper = permute(view_lanes(load(flat(nodes), first + 4, 4), np.uint8), buckets >> 3 & 15)
    bits = permute(load(_BITS, 0, 16), buckets & 7)
    return where(buckets > 127, upper, lower) & bits > 0


def left_buckets(splits: Array) -> Array:
    """Return `goes_left` for some nodes and every bucket: bool ``[split, MAX_BUCKETS]``."""
    buckets = np.arange(MAX_BUCKETS)
    is_left = (splits[:, [LOW]] <= buckets) & (buckets <= splits[:, [HIGH]])
    words = np.ascontiguousarray(widened(splits, WIDE)[:, SET:], "<i4")
    return is_left & (np.unpackbits(words.view(np.uint8), axis=1, bitorder="little") == 0)


def set_words(is_member: Array) -> Array:
    """Return the words of the sets that are given as bool ``[..., MAX_BUCKETS]``."""
    return np.packbits(is_member, axis=-1, bitorder="little").view("<i4")


def has_sets(nodes: Array) -> Array:
    """Return whether each node has a set that is not empty."""
    return np.asarray(nodes[:, SET:].any(axis=1))


def widened(nodes: Any, width: int) -> Array:
    """Nodes with at least `width` integers each. Any new sets are empty."""
    nodes = np.asarray(nodes, np.int32)
    if (n_more := width - nodes.shape[-1]) <= 0:
        return nodes
    return np.concatenate([nodes, np.zeros((*nodes.shape[:-1], n_more), np.int32)], axis=-1)


def join_nodes(parts: Sequence[Array]) -> Array:
    """Nodes end to end, all as wide as the widest."""
    width = max(part.shape[1] for part in parts)
    return np.concatenate([widened(part, width) for part in parts])


class Trees(NamedTuple):
    """The arrays of an ensemble, as kernels take them."""

    starts: Array1[np.int64]  # [n_trees + 1]: each tree's first node
    weights: Array1[np.float32]  # [n_trees]
    nodes: Array2[np.int32]  # [n_nodes, NARROW or WIDE]
    values: Array2[np.float32]  # [n_nodes, logits_dimension]; a split keeps its value as a leaf


class Pruning(NamedTuple):
    """Post-pruning tables, indexed by the node ids that a tree had before it was pruned."""

    starts: Array1[np.int64]  # [n_trees + 1]; empty when no tree was pruned
    new_ids: Array1[np.int32]  # [n_old_nodes]
    changes: Array2[np.float32]  # [n_old_nodes, logits_dimension]


def no_pruning(trees: Trees) -> Pruning:
    return Pruning(np.empty(0, np.int64), np.empty(0, np.int32), trees.values[:0])


@public
class TreeEnsemble:
    """Weighted trees over bucketized features, for `gbtrees.ops.training_predict`.

    ``TreeEnsemble(logits_dimension)`` is empty, and `from_dict` reads one from plain data.
    ``len(ensemble)`` is the number of trees.
    """

    def __init__(self, logits_dimension: int = 1) -> None:
        check_dimension(logits_dimension)
        values = np.empty((0, logits_dimension), np.float32)
        nodes = np.empty((0, NARROW), np.int32)
        self._trees = self._room = Trees(
            np.zeros(1, np.int64), np.empty(0, np.float32), nodes, values
        )
        self._pruning = no_pruning(self._trees)

    @property
    def logits_dimension(self) -> int:
        """The number of values in each leaf."""
        return self._trees.values.shape[1]

    def __len__(self) -> int:
        return len(self._trees.weights)

    def __getstate__(self) -> dict[str, Any]:
        """Plain arrays, so that a pickle names no class that may move."""
        return {"trees": self._trees._asdict(), "pruning": self._pruning._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._trees = self._room = Trees(**state["trees"])
        self._pruning = Pruning(**state["pruning"])

    def __repr__(self) -> str:
        return f"<TreeEnsemble of {len(self)} trees, logits_dimension={self.logits_dimension}>"

    @classmethod
    def from_dict(cls, ensemble: Mapping[str, Any]) -> "TreeEnsemble":
        """Return the ensemble that plain data describes.

        Raises ValueError unless every tree is well formed.

        Parameters
        ----------
        ensemble : dict
            ``{"trees": [...], "tree_weights": [...]}``, as laid out in docs/ops.md.
        """
        try:
            return _from_dict(ensemble)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"The ensemble lacks a key or has a wrong type: {error}") from error


def trees_of(ensemble: TreeEnsemble) -> Trees:
    return ensemble._trees


def pruning_of(ensemble: TreeEnsemble) -> Pruning:
    return ensemble._pruning


def append_tree(ensemble: TreeEnsemble, nodes: Array, values: Array, weight: float) -> None:
    """Add a tree, unchecked, in amortised constant time. Earlier `Trees` views stay valid."""
    n_trees, start = len(ensemble), len(ensemble._trees.nodes)
    stop = start + len(nodes)
    room = ensemble._room
    if nodes.shape[1] > room.nodes.shape[1]:
        room = ensemble._room = ensemble._trees = ensemble._trees._replace(
            nodes=widened(ensemble._trees.nodes, WIDE)
        )
    if n_trees == len(room.weights) or stop > len(room.nodes):
        arrays: list[Any] = list(ensemble._trees)
        sizes = (2 * n_trees + 2, 2 * n_trees + 1, 2 * stop, 2 * stop)
        room = ensemble._room = Trees(
            *(_with_room(*pair) for pair in zip(arrays, sizes, strict=True))
        )
    room.starts[n_trees + 1], room.weights[n_trees] = stop, weight
    room.nodes[start:stop], room.values[start:stop] = widened(nodes, room.nodes.shape[1]), values
    ensemble._trees = some_trees(room, 0, n_trees + 1)


def _with_room(array: Array, length: int) -> Array:
    larger = np.empty((length, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger


def some_trees(trees: Trees, start: int, stop: int) -> Trees:
    """Return a view of the trees from `start` up to `stop`."""
    starts = trees.starts[start : stop + 1]
    nodes = slice(starts[0], starts[-1])
    starts = starts - starts[0] if start else starts
    return Trees(starts, trees.weights[start:stop], trees.nodes[nodes], trees.values[nodes])


def roots_of(trees: Trees) -> Array:
    """Return for each node, the number of its tree's first."""
    return np.repeat(trees.starts[:-1], np.diff(trees.starts))


def parents_of(trees: Trees) -> Array:
    """Return for each node, the number of its parent among all trees' nodes; -1 for a root."""
    splits, parents = np.flatnonzero(trees.nodes[:, LEFT] >= 0), np.full(len(trees.nodes), -1)
    parents[trees.nodes[splits][:, [LEFT, RIGHT]] + roots_of(trees)[splits, None]] = splits[:, None]
    return parents


def check_trees(trees: Trees) -> None:
    """Raise ValueError unless a walk from any node of any tree must end at a leaf of that tree."""
    starts, weights, nodes, values = trees
    sizes = np.diff(starts)
    if len(starts) != len(weights) + 1 or starts[0] != 0 or starts[-1] != len(nodes):
        raise ValueError("The trees' sizes do not add up to the number of nodes.")
    if (
        (starts < 0).any()
        or (sizes < 1).any()
        or nodes.shape not in ((len(values), NARROW), (len(values), WIDE))
    ):
        raise ValueError("Every tree needs a root, and every node five fields and a value.")
    tree = np.repeat(np.arange(len(sizes)), sizes)
    is_split = nodes[:, LEFT] != -1
    children = nodes[:, [LEFT, RIGHT]]
    sound_split = ((children > 0) & (children < sizes[tree, None])).all(axis=1)
    sound_split &= (nodes[:, FEATURE] >= 0) & (nodes[:, LOW] <= nodes[:, HIGH])
    sound_leaf = (nodes[:, RIGHT] == -1) & (nodes[:, FEATURE] == -1)

    def require(sound: Array, fault: str) -> None:
        if not sound.all():
            node = int(np.argmin(sound))
            raise ValueError(f"Node {node - starts[tree[node]]} of tree {tree[node]} {fault}.")

    require(np.where(is_split, sound_split, sound_leaf), "has a child or feature id out of range")
    children = children + starts[tree, None]
    require(np.bincount(children[is_split].ravel(), minlength=len(nodes)) <= 1, "has two parents")
    ancestor = np.arange(len(nodes))
    ancestor[children[is_split]] = np.flatnonzero(is_split)[:, None]
    for _ in range(int(sizes.max(initial=0)).bit_length()):
        ancestor = ancestor[ancestor]
    require(ancestor == starts[tree], "cannot be reached from the root")


def _from_dict(data: Mapping[str, Any]) -> TreeEnsemble:
    trees = list(data["trees"])
    weights = as_float32(data["tree_weights"], "tree_weights", (len(trees),))
    if not trees:
        return TreeEnsemble()
    first = as_float32(trees[0]["value"], "'value' of tree 0", (None, None))
    ensemble = TreeEnsemble(first.shape[1])
    tables = []
    for i, tree in enumerate(trees):
        nodes = _read_nodes(tree, i)
        values = as_float32(tree["value"], f"'value' of tree {i}", (len(nodes), first.shape[1]))
        append_tree(ensemble, nodes, values, weights[i])
        tables.append(_read_pruning(tree, i, values))
    check_trees(ensemble._trees)
    new_ids, changes = zip(*tables, strict=True)
    starts = np.cumsum([0, *map(len, new_ids)], dtype=np.int64)
    ensemble._pruning = Pruning(starts, np.concatenate(new_ids), np.concatenate(changes))
    return ensemble


def _read_nodes(tree: Mapping[str, Any], i: int) -> Array:
    left = as_int32(tree["left"], f"'left' of tree {i}", (None,))
    right, feature, threshold, is_equality = (
        as_int32(tree[key], f"{key!r} of tree {i}", left.shape)
        for key in ("right", "feature", "threshold", "is_equality")
    )
    low = np.where(is_equality, threshold, np.iinfo(np.int32).min)
    return np.column_stack([feature, low, threshold, left, right])


def _read_pruning(tree: Mapping[str, Any], i: int, values: Array) -> tuple[Array, Array]:
    table = tree.get("post_prune") if tree.get("finalized") else None
    if table is None:
        return np.empty(0, np.int32), values[:0]
    new_ids = as_int32(table["new_node_id"], f"'new_node_id' of tree {i}", (None,))
    if ((new_ids < 0) | (new_ids >= len(values))).any():
        raise ValueError(f"'new_node_id' of tree {i} must lie in [0, {len(values)}).")
    shape = (len(new_ids), values.shape[1])
    return new_ids, as_float32(table["logit_change"], f"'logit_change' of tree {i}", shape)
