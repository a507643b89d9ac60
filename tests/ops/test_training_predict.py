import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from gbtrees import TreeEnsemble
from gbtrees.ops import training_predict

REFERENCE = Path(__file__).parents[1] / "reference/training_predict.json"
CASES = json.loads(REFERENCE.read_text())["cases"]


def from_scratch(ensemble, features, dimension):
    n_rows = features.shape[1]
    no_cache = np.zeros(n_rows, int), np.full(n_rows, -1)
    return training_predict(ensemble, *no_cache, list(features), dimension)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_results_equal_tensorflows_exactly(case):
    ensemble, dimension = TreeEnsemble.from_dict(case["ensemble"]), case["logits_dimension"]
    features = np.array(case["features"], np.int32).reshape(-1, case["num_features"]).T
    cache, expected = (case["cached_tree_ids"], case["cached_node_ids"]), case["expected"]

    def logits(name):
        return np.array(expected[name], np.float32).reshape(-1, dimension)

    partial, tree_ids, node_ids = training_predict(ensemble, *cache, list(features), dimension)
    assert_array_equal(partial, logits("partial_logits"), strict=True)
    assert_array_equal(tree_ids, np.array(expected["tree_ids"], np.int32), strict=True)
    assert_array_equal(node_ids, np.array(expected["node_ids"], np.int32), strict=True)
    assert_array_equal(from_scratch(ensemble, features, dimension)[0], logits("full_logits"))


def random_tree(rng, dimension):
    """A tree with shuffled ids, and its splits in the order of growth. Sums of it are exact."""
    n_splits = int(rng.integers(0, 12))
    n_nodes = 2 * n_splits + 1
    ids = [0, *(1 + rng.permutation(n_nodes - 1))]
    tree = {key: np.full(n_nodes, -1) for key in ("left", "right", "feature")}
    tree |= {"threshold": np.zeros(n_nodes, int), "is_equality": np.zeros(n_nodes, bool)}
    tree["value"] = rng.integers(-64, 64, (n_nodes, dimension)) / 8
    leaves, splits = [0], []
    for i in range(n_splits):
        node = leaves.pop(rng.integers(len(leaves)))
        tree["left"][node], tree["right"][node] = children = ids[2 * i + 1 : 2 * i + 3]
        tree["feature"][node], tree["threshold"][node] = rng.integers(3), rng.integers(-3, 4)
        tree["is_equality"][node] = rng.random() < 0.3
        leaves += children
        splits.append(node)
    return tree, splits


def walk(tree, row, splits):
    """The node that `row` reaches while only `splits` exist."""
    node = 0
    while node in splits:
        bucket, threshold = row[tree["feature"][node]], tree["threshold"][node]
        is_left = bucket == threshold if tree["is_equality"][node] else bucket <= threshold
        node = tree["left" if is_left else "right"][node]
    return node


@given(
    seed=st.integers(0, 2**32 - 1),
    n_trees=st.integers(1, 5),
    dimension=st.integers(1, 4),
    n_rows=st.sampled_from([1, 2, 7, 30, 30, 30, 513]),
)
def test_cached_plus_partial_logits_are_the_full_prediction(seed, n_trees, dimension, n_rows):
    rng = np.random.default_rng(seed)
    trees, splits = zip(*(random_tree(rng, dimension) for _ in range(n_trees)), strict=True)
    weights, features = rng.integers(-4, 5, n_trees) / 4, rng.integers(-4, 5, (3, n_rows))
    tree_ids, node_ids = rng.integers(n_trees, size=n_rows), np.full(n_rows, -1)
    cached, full = np.zeros((2, n_rows, dimension))
    last_leaves = []
    for i, (row, t) in enumerate(zip(features.T, tree_ids, strict=True)):
        leaves = [walk(trees[k], row, splits[k]) for k in range(n_trees)]
        terms = [weights[k] * trees[k]["value"][leaves[k]] for k in range(n_trees)]
        cached[i], full[i] = sum(terms[:t]), sum(terms)
        last_leaves.append(leaves[-1])
        if rng.random() < 0.8:
            node_ids[i] = walk(trees[t], row, splits[t][: rng.integers(len(splits[t]) + 1)])
            cached[i] += weights[t] * trees[t]["value"][node_ids[i]]

    ensemble = TreeEnsemble.from_dict({"trees": trees, "tree_weights": weights})
    partial, *cache = training_predict(ensemble, tree_ids, node_ids, list(features), dimension)
    assert_array_equal(cached + partial, full)
    assert_array_equal(from_scratch(ensemble, features, dimension)[0], full)
    assert_array_equal(cache, [[n_trees - 1] * n_rows, last_leaves])
    assert not training_predict(ensemble, *cache, list(features), dimension)[0].any()


TREE = {
    "left": [1, 3, -1, -1, -1],
    "right": [2, 4, -1, -1, -1],
    "feature": [0, 1, -1, -1, -1],
    "threshold": [2, 5, 0, 0, 0],
    "is_equality": [False, True, False, False, False],
    "value": [[0.0], [1.0], [2.0], [3.0], [4.0]],
    "finalized": True,
    "post_prune": None,
}


def ensemble_with(**changes):
    return TreeEnsemble.from_dict({"trees": [TREE, TREE | changes], "tree_weights": [1, 0.5]})


def sound_arguments():
    return {
        "cached_tree_ids": np.array([0, 1], np.int32),
        "cached_node_ids": np.array([-1, 1], np.int32),
        "bucketized_features": [np.array([3, 1], np.int32), np.array([0, 5], np.int32)],
        "logits_dimension": 1,
    }


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_pickled_ensemble_gives_the_same_results(case):
    ensemble = TreeEnsemble.from_dict(case["ensemble"])
    features = np.array(case["features"], np.int32).reshape(-1, case["num_features"]).T
    rest = case["cached_tree_ids"], case["cached_node_ids"], features, case["logits_dimension"]
    actual = training_predict(pickle.loads(pickle.dumps(ensemble)), *rest)
    np.testing.assert_equal(actual, training_predict(ensemble, *rest))


def test_arguments_are_never_changed():
    arguments = sound_arguments()
    assert training_predict(ensemble_with(), **arguments)[0].tolist() == [[3.0], [1.0]]
    np.testing.assert_equal(arguments, sound_arguments())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cached_tree_ids", [0, 2]),
        ("cached_tree_ids", [-1, 0]),
        ("cached_tree_ids", [0, 2**32]),
        ("cached_tree_ids", [0.0, 0.5]),
        ("cached_tree_ids", [[0, 1]]),
        ("cached_tree_ids", 0),
        ("cached_node_ids", [0, 5]),
        ("cached_node_ids", [0, 2**31]),
        ("cached_node_ids", [0]),
        ("cached_node_ids", ["0", "1"]),
        ("bucketized_features", []),
        ("bucketized_features", [[1, 2]]),
        ("bucketized_features", [[1, 2], [1, 2, 3]]),
        ("bucketized_features", [[1, 2], [1.5, 2]]),
        ("bucketized_features", [[1, 2], [[1], [2]]]),
        ("bucketized_features", [[1, 2], [1, [2]]]),
        ("bucketized_features", [[1, 2], [1, 2**40]]),
        ("logits_dimension", 2),
        ("logits_dimension", 0),
        ("logits_dimension", 1.0),
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_by_name_and_changes_nothing(name, value):
    ensemble, arguments = ensemble_with(), sound_arguments() | {name: value}
    before = copy.deepcopy(arguments)
    with pytest.raises(ValueError, match=name):
        training_predict(ensemble, **arguments)
    np.testing.assert_equal(arguments, before)
    assert training_predict(ensemble, **sound_arguments())[0].tolist() == [[3.0], [1.0]]


def test_a_cached_id_must_lie_in_the_pruning_table():
    ensemble = ensemble_with(post_prune={"new_node_id": [0, 1], "logit_change": [[0], [0]]})
    with pytest.raises(ValueError, match="cached_node_ids"):
        training_predict(ensemble, **sound_arguments() | {"cached_node_ids": [0, 2]})


def test_plain_data_is_not_an_ensemble():
    with pytest.raises(TypeError, match="TreeEnsemble"):
        training_predict({"trees": [], "tree_weights": []}, **sound_arguments())


MALFORMED = {
    "child past the end": {"left": [1, 5, -1, -1, -1]},
    "negative child": {"right": [2, -2, -1, -1, -1]},
    "one child": {"right": [2, -1, -1, -1, -1]},
    "leaf with a child": {"right": [2, 4, 3, -1, -1]},
    "root as a child": {"left": [1, 0, -1, -1, -1]},
    "own child": {"left": [1, 1, -1, -1, -1]},
    "shared child": {"left": [1, 2, -1, -1, -1]},
    "cycle apart from the root": {"left": [3, 1, -1, -1, -1]},
    "negative feature": {"feature": [0, -1, -1, -1, -1]},
    "short array": {"threshold": [2, 5]},
    "fractional threshold": {"threshold": [2.5, 5, 0, 0, 0]},
    "threshold past int32": {"threshold": [2**31, 5, 0, 0, 0]},
    "too few values": {"value": [[0.0]]},
    "other dimension": {"value": [[0.0, 0.0]] * 5},
    "ragged values": {"value": [[0.0], [1.0, 2.0], [0.0], [0.0], [0.0]]},
    "text values": {"value": [["a"]] * 5},
    "no nodes": {key: [] for key in TREE if key not in ("finalized", "post_prune")},
    "pruned id past the end": {"post_prune": {"new_node_id": [5], "logit_change": [[0.0]]}},
    "negative pruned id": {"post_prune": {"new_node_id": [-1], "logit_change": [[0.0]]}},
    "short pruning table": {"post_prune": {"new_node_id": [0, 1], "logit_change": [[0.0]]}},
    "half a pruning table": {"post_prune": {"new_node_id": [0]}},
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_tree_is_refused(fault):
    with pytest.raises(ValueError, match=r"tree|key"):
        ensemble_with(**MALFORMED[fault])


@pytest.mark.parametrize(
    "data",
    [
        None,
        {},
        {"trees": [TREE]},
        {"trees": [TREE], "tree_weights": [1, 1]},
        {"trees": [{}], "tree_weights": [1]},
        {"trees": [7], "tree_weights": [1]},
    ],
)
def test_a_malformed_ensemble_is_refused(data):
    with pytest.raises(ValueError, match=r"tree_weights|key"):
        TreeEnsemble.from_dict(data)
