"""Trees that are given as each node's children, as other libraries store them."""

import numpy as np

from gbtrees.ops.arrays import Array1, Array2
from gbtrees.ops.runtime.kernels import kernel


@kernel
def order_breadth_first(
    sizes: Array1[np.int64],
    lefts: Array1[np.int64],
    rights: Array1[np.int64],
    starts: Array1[np.int64],
    order: Array1[np.int64],
    new_lefts: Array1[np.int64],
) -> int:
    """List the nodes that can be reached, and the new id of each one's left child.

    Return 1, or else 0 if some nodes form no tree.
    """
    root = 0
    for tree in range(len(sizes)):
        size = sizes[tree]
        if not 0 < size <= min(len(lefts), len(rights)) - root:
            return 0
        queue = order[starts[tree] :]
        queue[0] = root
        n_listed = 1
        place = 0
        while place < n_listed:
            left = lefts[queue[place]]
            right = rights[queue[place]]
            new_lefts[starts[tree] + place] = n_listed if left >= 0 else -1
            if left >= 0:
                if not (left < size and 0 <= right < size and n_listed + 2 <= size):
                    return 0
                queue[n_listed] = root + left
                queue[n_listed + 1] = root + right
                n_listed += 2
            place += 1
        starts[tree + 1] = starts[tree] + n_listed
        root += size
    return 1


@kernel
def summarize_splits(
    starts: Array1[np.int64],
    lefts: Array1[np.int64],
    covers: Array1[np.float64],
    means: Array2[np.float64],
    gains: Array1[np.float64],
) -> None:
    """Give each split the cover and the mean of its leaves, and a gain.

    That is how much it adds to the variance of the tree's values, times its cover.
    """
    for tree in range(len(starts) - 1):
        for node in range(starts[tree + 1] - 1, starts[tree] - 1, -1):
            if lefts[node] < 0:
                continue
            left = starts[tree] + lefts[node]
            covers[node] = covers[left] + covers[left + 1]
            share = covers[left + 1] / covers[node] if covers[node] else 0.0
            for k in range(means.shape[1]):
                gap = means[left + 1, k] - means[left, k]
                means[node, k] = means[left, k] + share * gap
                gains[node] += covers[left] * share * gap * gap
