"""Trees as flat tables, in which every kind of split is the same step."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import MAX_BUCKETS
from gbtrees.ops.trees.ensemble import FEATURE, LEFT, RIGHT, Trees, has_sets, left_buckets, roots_of
from gbtrees.ops.trees.predict import compile_steps


@dataclass(frozen=True, eq=False)
class Forest:
    """A row goes from a node to ``lefts[node] + goes_right[tests[node] + bucket]``.

    A leaf leads to itself, so any number of further steps does no harm. Adding the leaves to `base`
    in order, in float32, gives the very logits of `predict`.
    """

    base: Array  # float32 [logit]
    roots: Array  # [tree]
    depths: Array  # [tree]
    lefts: Array  # [node]
    inputs: Array  # [node]: the place, among the tested features, of the one whose bucket it reads
    tests: Array  # [node]
    goes_right: Array  # bool: each distinct test's answer for each bucket, end to end
    values: Array  # float32 [leaf, logit], weighted
    n_buckets: Array  # [input]

    @classmethod
    def of(cls, trees: Trees, base: Array, tested: Array, n_buckets: Array) -> Self:
        """`tested` lists the features of the splits, ascending, and `n_buckets` is by feature."""
        nodes = trees.nodes
        is_leaf = nodes[:, LEFT] < 0
        splits = nodes[~is_leaf]
        splits[:, [LEFT, RIGHT]] = 0
        # The size of the test takes the feature's place. Thresholds are shared by all features.
        splits[:, FEATURE] = np.where(has_sets(splits), n_buckets[splits[:, FEATURE]], MAX_BUCKETS)
        distinct, kinds = np.unique(splits, axis=0, return_inverse=True)
        sizes = distinct[:, FEATURE]
        answers = ~left_buckets(distinct)[np.arange(MAX_BUCKETS) < sizes[:, None]]
        tests = np.zeros(len(nodes), np.int64)  # a leaf's comes first, and never goes right
        tests[~is_leaf] = MAX_BUCKETS + (np.cumsum(sizes) - sizes)[kinds.ravel()]
        weights = np.repeat(trees.weights, np.diff(trees.starts))
        return cls(
            base=base,
            roots=trees.starts[:-1],
            depths=compile_steps(trees).depths,
            lefts=np.where(is_leaf, np.arange(len(nodes)), roots_of(trees) + nodes[:, LEFT]),
            inputs=tested.searchsorted(nodes[:, FEATURE]),
            tests=tests,
            goes_right=np.append(np.zeros(MAX_BUCKETS, bool), answers),
            values=weights[is_leaf, None] * trees.values[is_leaf],
            n_buckets=n_buckets[tested],
        )

    @cached_property
    def is_leaf(self) -> Array:
        return np.asarray(self.lefts == np.arange(len(self.lefts)))

    @cached_property
    def leaves(self) -> Array:
        """For each leaf among the nodes, its row of `values`."""
        return np.where(self.is_leaf, np.cumsum(self.is_leaf) - 1, 0)
