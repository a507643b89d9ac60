"""Shapley values from their definition: a walk of every tree for every set of columns."""

from itertools import combinations
from math import comb

import numpy as np
from inside import model_of, tree_slices

from gbtrees.data.inputs.reading import read_table
from gbtrees.features.bucketizer import Bucketizer
from gbtrees.ops.trees.ensemble import left_buckets


def worths(estimator, X):
    """The expected raw predictions ``[row, logit]`` for each set of known columns."""
    model = model_of(estimator)
    schema = model.features.schema
    buckets = Bucketizer(model.features).bucketize(read_table(X, schema), 1)
    columns = model.features.source_shares().toarray().argmax(axis=1)
    goes_left = left_buckets(model.trees.nodes)

    def expected(root, node, known):
        feature, _, _, left, right = model.trees.nodes[root + node, :5]
        if left < 0:
            return np.tile(model.trees.values[root + node].astype(float), (buckets.shape[1], 1))
        covers = model.covers[[root + left, root + right]]
        if columns[feature] in known:
            chance = goes_left[root + node, buckets[feature]][:, None]
        else:
            chance = covers[0] / covers.sum() if covers.any() else 0.5
        return chance * expected(root, left, known) + (1 - chance) * expected(root, right, known)

    def worth(known):
        trees = zip(model.trees.weights.tolist(), tree_slices(estimator), strict=True)
        logits = sum(weight * expected(nodes.start, 0, known) for weight, nodes in trees)
        return model.link.raw(model.link.base + logits)

    n = len(schema.columns)
    sets = [frozenset(s) for size in range(n + 1) for s in combinations(range(n), size)]
    return {known: worth(known) for known in sets}


def shapley(worths):
    """``[row, column, logit]``."""
    n = max(map(len, worths))

    def value(i):
        others = [s for s in worths if i not in s]
        return sum((worths[s | {i}] - worths[s]) / n / comb(n - 1, len(s)) for s in others)

    return np.stack([value(i) for i in range(n)], axis=1)


def interactions(worths):
    """``[row, column, column, logit]``, as Lundberg, Erion and Lee define them."""
    values = shapley(worths)
    n = values.shape[1]
    pairs = np.zeros((len(values), n, *values.shape[1:]))
    for i, j in combinations(range(n), 2):
        for s in (s for s in worths if not s & {i, j}):
            gain = worths[s | {i, j}] - worths[s | {i}] - worths[s | {j}] + worths[s]
            pairs[:, i, j] += gain / 2 / (n - 1) / comb(n - 2, len(s))
        pairs[:, j, i] = pairs[:, i, j]
    pairs[:, range(n), range(n)] = values - pairs.sum(axis=2)
    return pairs
