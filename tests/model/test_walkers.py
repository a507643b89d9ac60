"""Everything that sends a row down a tree agrees with one slow, obvious walk."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from inside import model_of, nodes_by_tree, table_of
from numpy.testing import assert_allclose, assert_array_equal

from gbtrees import GBTreesRegressor
from gbtrees.backends.jax.backend import DeviceBackend
from gbtrees.features.bucketizer import Bucketizer
from gbtrees.ops.trees.ensemble import FEATURE, HIGH, LEFT, LOW, RIGHT, SET, has_sets

SHAPES = {
    "depthwise": {"max_depth": 6},
    "oblivious": {"grow_policy": "oblivious", "max_depth": 7},
    "leafwise": {"max_leaf_nodes": 200},
    "too large for a batch": {"max_leaf_nodes": 300},
}


def table(n_rows, seed, blank_columns):
    rng = np.random.default_rng(seed)
    a, b, shop = *rng.normal(size=(2, n_rows)), rng.integers(0, 200, n_rows)
    X = pd.DataFrame({"a": a, "b": b, "shop": [f"s{i}" for i in shop]})
    y = np.sin(3 * a) + b * np.where(shop % 3, 1, -1) + shop % 2
    return X.assign(**{name: X[name].mask(rng.random(n_rows) < 0.1) for name in blank_columns}), y


def walk(nodes, buckets):
    node = 0
    while nodes[node, LEFT] >= 0:
        bucket, words = int(buckets[nodes[node, FEATURE]]), nodes[node, SET:]
        is_in_set = len(words) and int(words[bucket // 32]) >> bucket % 32 & 1
        is_left = nodes[node, LOW] <= bucket <= nodes[node, HIGH] and not is_in_set
        node = nodes[node, LEFT if is_left else RIGHT]
    return node


@pytest.mark.parametrize("shape", SHAPES)
def test_every_walker_reaches_the_same_leaves(shape):
    estimator = GBTreesRegressor(
        preset="plain", n_estimators=6, min_samples_leaf=1, **SHAPES[shape]
    )
    model = model_of(estimator.fit(*table(6000, 0, ["a"])))
    assert has_sets(model.trees.nodes).any()
    X = pd.concat([table(550, 1, [])[0], table(150, 2, ["a", "b", "shop"])[0]], ignore_index=True)
    X.loc[690:, "shop"] = "unseen"
    rows = table_of(estimator, X)
    buckets = Bucketizer(model.features).bucketize(rows, 1)
    leaves = np.array(
        [[walk(nodes, row) for row in buckets.T] for nodes in nodes_by_tree(estimator)]
    )
    assert_array_equal(model.predictor.leaves(rows, 2), leaves)
    assert_array_equal(DeviceBackend().leaves(model, rows, 1), leaves)

    logits = model.predictor.start(rows)
    for start, weight, own in zip(model.trees.starts, model.trees.weights, leaves, strict=False):
        logits += weight * model.trees.values[start + own]
    expected = model.link.raw(logits)[:, 0]
    assert_array_equal(estimator.predict(X), expected)
    assert_array_equal(estimator.predict(X[-20:]), expected[-20:])
    assert_array_equal([*estimator.staged_predict(X)][-1], expected)

    session = onnxruntime.InferenceSession(estimator.to_onnx().SerializeToString())
    inputs = {name: X[[name]].to_numpy() for name in "ab"}
    inputs["shop"] = X[["shop"]].fillna("").to_numpy(object)
    assert_allclose(session.run(None, inputs)[0][:, 0], expected, atol=1e-6)
    for background in (None, X[:5]):
        found = estimator.shap_values(X[-20:], background=background)
        assert_allclose(found.base_values + found.values.sum(axis=1), expected[-20:], atol=1e-4)
