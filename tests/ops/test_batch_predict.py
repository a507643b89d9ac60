import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gbtrees import TreeEnsemble
from gbtrees.ops import training_predict
from gbtrees.ops.trees.batch import list_batch, predict_batch
from gbtrees.ops.trees.ensemble import (
    FEATURE,
    HIGH,
    LEFT,
    LOW,
    RIGHT,
    SET,
    WIDE,
    append_tree,
    set_words,
    trees_of,
    widened,
)
from gbtrees.ops.trees.predict import compile_steps, find_leaves, predict_rows
from gbtrees.ops.trees.program import BATCH_ROWS, ENTRIES, LEAVES, compile_program

N_FEATURES, N_ROWS = 12, 2 * BATCH_ROWS + 77
NO_CACHE = [0] * N_ROWS, [-1] * N_ROWS


def random_ensemble(rng, buckets, leaf_counts, dimension, share_of_sets):
    """Each split divides rows of `buckets`, so that every leaf is reached."""
    ensemble = TreeEnsemble(dimension)
    for n_leaves in leaf_counts:
        nodes = np.tile(np.array([-1, 0, 0, -1, -1], np.int32), (2 * n_leaves - 1, 1))
        nodes = widened(nodes, WIDE * bool(share_of_sets and len(ensemble)))
        leaves, n_nodes = {0: np.arange(buckets.shape[1])}, 1
        while n_nodes < len(nodes):
            node, feature = list(leaves)[rng.integers(len(leaves))], rng.integers(N_FEATURES)
            column, low = buckets[feature, leaves[node]], rng.integers(2)
            high = max(rng.choice(column), low)
            is_left = (low <= column) & (column <= high)
            members = rng.random(256) < 0.3 * (
                nodes.shape[1] == WIDE and rng.random() < share_of_sets
            )
            is_left &= ~members[column]
            if is_left.any() and not is_left.all():
                fields = feature, low, high, n_nodes, n_nodes + 1
                nodes[node, [FEATURE, LOW, HIGH, LEFT, RIGHT]], rows = fields, leaves.pop(node)
                nodes[node, SET:] = set_words(members)[: nodes.shape[1] - SET]
                leaves |= {n_nodes: rows[is_left], n_nodes + 1: rows[~is_left]}
                n_nodes += 2
        append_tree(ensemble, nodes, rng.normal(size=(len(nodes), dimension)), rng.random())
        reached = training_predict(ensemble, *NO_CACHE, list(buckets), dimension)[2]
        assert all((reached[rows] == leaf).all() for leaf, rows in leaves.items())
    return ensemble


@pytest.mark.parametrize(
    ("dimension", "share_of_sets"), [(1, 0), (2, 0), (5, 0), (1, 0.5), (3, 1), (11, 0)]
)
@pytest.mark.parametrize(
    "leaf_counts",
    [[1], [2, 1, 8, 9, 17, 33, 63, 64, 65], [127, 128, 129, 255, 256, 3], [257, 4], [3] * 300],
    ids=["no split", "small", "up to 256 leaves", "257 leaves", "300 trees"],
)
def test_batches_and_single_rows_equal_training_predict_bit_for_bit(
    leaf_counts, dimension, share_of_sets, monkeypatch
):
    rng, n_rows = np.random.default_rng(0), N_ROWS
    padded = rng.integers(0, 256, (N_FEATURES, 3 * BATCH_ROWS), np.uint8)
    padded[::3] = rng.choice([0, 1, 127, 128, 254, 255], padded[::3].shape)
    buckets = padded[:, :n_rows].copy()
    ensemble = random_ensemble(rng, buckets, leaf_counts, dimension, share_of_sets)
    expected = training_predict(ensemble, *NO_CACHE, list(buckets), dimension)[0]

    by_row, by_batch = np.zeros((2, n_rows, dimension), np.float32)
    predict_rows(trees_of(ensemble), compile_steps(trees_of(ensemble)), buckets, by_row)
    assert_array_equal(by_row, expected)
    program = compile_program(trees_of(ensemble), N_FEATURES)
    assert (program is None) == (max(leaf_counts) > 256)
    if program is None:
        return
    for is_wide in (False, True):  # both run on any processor
        monkeypatch.setattr("gbtrees.ops.trees.batch.has_avx512", lambda wide=is_wide: wide)
        by_batch[:] = 0
        predict_batch(program, padded, by_batch)
        assert_array_equal(by_batch, expected)


@pytest.mark.parametrize("has_sets", [False, True])
def test_oblivious_trees_are_tables_that_give_way_to_blanks(has_sets):
    rng, ensemble = np.random.default_rng(0), TreeEnsemble(1)
    for depth in (1, 3, 6, 8) * 5:
        nodes = widened(np.tile([-1, 0, 0, -1, -1], (2 ** (depth + 1) - 1, 1)), WIDE)
        for level in range(depth):
            ids = np.arange(2**level - 1, 2 ** (level + 1) - 1)
            nodes[ids, FEATURE], nodes[ids, HIGH] = rng.integers(N_FEATURES), rng.integers(1, 256)
            nodes[ids, LOW] = rng.integers(2, size=len(ids))
            nodes[ids, LEFT], nodes[ids, RIGHT] = 2 * ids + 1, 2 * ids + 2
            nodes[ids, SET:] = set_words(rng.random(256) < 0.3 * has_sets * (level % 2))
        append_tree(ensemble, nodes, rng.normal(size=(len(nodes), 1)), 0.5)
    trees, padded = trees_of(ensemble), rng.integers(1, 256, (N_FEATURES, 3 * BATCH_ROWS), np.uint8)
    padded[:4, BATCH_ROWS : 2 * BATCH_ROWS : 3] = 0
    buckets, program = padded[:, :N_ROWS].copy(), compile_program(trees, N_FEATURES)
    assert (program.starts[1:, LEAVES] > program.starts[:-1, ENTRIES]).all()

    logits, actual = np.zeros((N_ROWS, 1), np.float32), np.zeros((2, 20, N_ROWS), np.int32)
    predict_batch(program, padded, logits)
    assert_array_equal(logits, training_predict(ensemble, *NO_CACHE, list(buckets), 1)[0])
    list_batch(program, padded, actual[0])
    find_leaves(trees, compile_steps(trees), buckets, actual[1])
    assert_array_equal(*actual)
