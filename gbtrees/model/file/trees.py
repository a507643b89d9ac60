"""The arrays of an ensemble as a file stores them: without what follows from the rest.

Leaves come before splits, so that the zeros of each lie together. A split has no right child's id,
and its left child's is counted from where breadth-first order would put it. Its cover and
accumulators are stored as their difference from the sums of its children's, which is mostly none.
"""

import numpy as np

from gbtrees.data.stored import require_sound, take
from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.runtime.intrinsics import reinterpret
from gbtrees.ops.runtime.kernels import kernel
from gbtrees.ops.trees.ensemble import FEATURE, HIGH, LEAF, LEFT, LOW, NARROW, RIGHT

_NODES, _FEATURES = "trees/nodes", "trees/features"
_PER_NODE = {"values": "float32", "accumulators": "float32", "covers": "int64", "gains": "float32"}


def pack_trees(arrays: dict[str, Array]) -> dict[str, Array]:
    """Return `arrays` with every ensemble among them in its stored form."""
    packed = dict(arrays)
    for prefix in [name.removesuffix("nodes") for name in arrays if name.endswith(_NODES)]:
        nodes, starts = packed.pop(prefix + "nodes"), arrays[prefix + "starts"]
        is_split = nodes[:, LEFT] >= 0
        splits, (roots, usual_lefts) = nodes[is_split], _places(starts, is_split)
        own = {name: arrays[prefix + name].copy() for name in _PER_NODE}
        lefts, covers, sums = roots + splits[:, LEFT], own["covers"], own["accumulators"]
        covers[is_split] -= covers[lefts] + covers[lefts + 1]
        with np.errstate(over="ignore"):
            sums.view(np.int32)[is_split] ^= (sums[lefts] + sums[lefts + 1]).view(np.int32)
        own = {name: np.concatenate([a[~is_split], a[is_split]]) for name, a in own.items()}
        tests = splits[:, LOW], splits[:, HIGH], splits[:, LEFT] - usual_lefts
        own |= {"features": nodes[:, FEATURE] + 1, "splits": np.array(tests, np.int32)}
        packed |= {prefix + name: array for name, array in own.items()}
    return packed


def unpack_trees(arrays: dict[str, Array]) -> None:
    """Undo `pack_trees` in place. Raises ValueError if that cannot be done."""
    for prefix in [name.removesuffix("features") for name in arrays if name.endswith(_FEATURES)]:
        starts = take(arrays, prefix + "starts", "int64", (None,))
        features = take(arrays, prefix + "features", "int32", (None,))
        is_split, n_nodes = features != 0, len(features)
        ascend = (starts[1:] > starts[:-1]).all() and (starts[0], starts[-1]) == (0, n_nodes)
        require_sound(ascend, "the trees' sizes do not add up to the number of nodes")
        roots, usual_lefts = _places(starts, is_split)
        lows, highs, lefts = take(arrays, prefix + "splits", "int32", (3, len(roots)))
        lefts = lefts + usual_lefts
        nodes = arrays[prefix + "nodes"] = np.empty((n_nodes, NARROW), np.int32)
        nodes[:] = LEAF
        nodes[:, FEATURE] = features - 1
        for field, values in (LOW, lows), (HIGH, highs), (LEFT, lefts), (RIGHT, lefts + 1):
            nodes[:, field][is_split] = values
        splits, lefts = np.flatnonzero(is_split), roots + lefts
        require_sound(((splits < lefts) & (lefts < n_nodes - 1)).all(), "a child is out of range")
        order = np.concatenate([np.flatnonzero(~is_split), splits])
        for name, dtype in _PER_NODE.items():
            shape = (n_nodes, None) if name in ("values", "accumulators") else (n_nodes,)
            stored = take(arrays, prefix + name, dtype, shape, allows_nan=True)
            arrays[prefix + name] = np.empty_like(stored)
            arrays[prefix + name][order] = stored
        _add_children(splits, lefts, arrays[prefix + "covers"], arrays[prefix + "accumulators"])
        del arrays[prefix + "features"], arrays[prefix + "splits"]


def _places(starts: Array, is_split: Array) -> tuple[Array, Array]:
    """Return for each split its tree's first node, and its left child's breadth-first id."""
    n_before = np.flatnonzero(is_split).searchsorted(starts)
    ranks = np.arange(n_before[-1]) - np.repeat(n_before[:-1], np.diff(n_before))
    return np.repeat(starts[:-1], np.diff(n_before)), 2 * ranks + 1


@kernel
def _add_children(
    splits: Array1[np.int64],
    lefts: Array1[np.int64],
    covers: Array1[np.int64],
    accumulators: Array2[np.float32],
) -> None:
    for i in range(len(splits) - 1, -1, -1):
        node, left = splits[i], lefts[i]
        covers[node] += covers[left] + covers[left + 1]
        for k in range(accumulators.shape[1]):
            total = reinterpret(accumulators[left, k] + accumulators[left + 1, k], np.int32)
            bits = np.int32(total ^ reinterpret(accumulators[node, k], np.int32))
            accumulators[node, k] = reinterpret(bits, np.float32)
