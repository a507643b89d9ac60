import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from simulated import state_on

from gbtrees import TreeEnsemble
from gbtrees.backends.jax import histograms, shapes
from gbtrees.backends.jax.cells import accumulate, lay_out, read_cells
from gbtrees.backends.jax.shapes import RowLayout, feature_class, row_class
from gbtrees.backends.jax.state import BY_ROW, SHARED, SPLIT, program
from gbtrees.backends.jax.walk import new_cache, replica_of, training_predict
from gbtrees.backends.jax.wide import count_spans, join_parts, widen
from gbtrees.ops.trees.ensemble import trees_of

REFERENCE = Path(__file__).parents[2] / "reference/training_predict.json"
# Only `gbtrees.ops.training_predict` takes post-pruned trees, and it never uses the devices.
CASES = json.loads(REFERENCE.read_text())["cases"]
CASES = [case for case in CASES if not case["name"].startswith("post_pruned")]


def walk_on_devices(state, case, tree_ids, node_ids):
    ensemble, dimension = TreeEnsemble.from_dict(case["ensemble"]), case["logits_dimension"]
    ensemble = ensemble if len(ensemble) else TreeEnsemble(dimension)
    features = np.array(case["features"], np.int32).reshape(-1, case["num_features"]).T
    layout = RowLayout(state, features.shape[1])
    cache = new_cache(layout, layout.place(np.zeros((dimension, layout.n_rows), np.float32)))
    if tree_ids is not None:
        ids = (layout.place(np.array(each, np.int32)) for each in (tree_ids, node_ids))
        cache = type(cache)(*ids, cache.logits)
    state = replace(state, model=replica_of(trees_of(ensemble)))
    cache = training_predict(state, layout.place_buckets(features), cache)
    return [layout.collect(array).T for array in cache]


def assert_like_tensorflow(state, case):
    expected, cache = case["expected"], (case["cached_tree_ids"], case["cached_node_ids"])
    tree_ids, node_ids, partial = walk_on_devices(state, case, *cache)
    assert_array_equal(tree_ids, expected["tree_ids"])
    assert_array_equal(node_ids, expected["node_ids"])
    full = walk_on_devices(state, case, None, None)[2]
    for actual, name in (partial, "partial_logits"), (full, "full_logits"):
        assert_allclose(actual.ravel(), np.ravel(expected[name]), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_training_predict_on_devices_matches_tensorflow(case):
    assert_like_tensorflow(state_on(), case)


@pytest.mark.parametrize("word", ["cached_leaf_since_split", "equality"])
def test_training_predict_without_gathers_matches_tensorflow(word):
    case = next(case for case in CASES if word in case["name"])
    assert_like_tensorflow(state_on(platform="tpu"), case)


@program(BY_ROW, BY_ROW, SPLIT, SHARED, gives=SHARED)
def running_sums(state, buckets, planes, groups, cells):
    """[part, group, plane, feature, bucket], for two groups and four buckets."""
    sums = histograms.histograms(state, histograms.Terms(planes, groups, 2), buckets, cells)
    running = accumulate(state, sums.transpose(0, 1, 4, 2, 3), cells)
    return read_cells(running, cells, np.arange(len(buckets))[:, None], np.arange(4))


def assert_exact_sums(state, buckets, planes, groups):
    layout = RowLayout(state, len(groups))
    per_row = layout.place_buckets(buckets), layout.place(planes), layout.place(groups, fill=-1)
    wide = running_sums(state, *per_row, lay_out(np.full(len(buckets), 4)))
    expected = [
        [[np.bincount(row, plane * (groups == group), 4) for row in buckets] for plane in planes]
        for group in range(2)
    ]
    assert_array_equal(join_parts(np.asarray(wide))[:, :, : len(buckets)], np.cumsum(expected, -1))


@pytest.mark.parametrize(
    ("n_devices", "platform", "dtype"),
    [
        (4, "cpu", np.int8),
        (2, "cpu", np.int16),
        (1, "gpu", np.int16),
        (2, "tpu", np.int8),
        (2, "tpu", np.int16),
    ],
)
def test_histograms_are_exact_past_32_bits(n_devices, platform, dtype, monkeypatch):
    monkeypatch.setattr(histograms, "_MAX_SCATTERED", 1 << 23)  # so that a GPU takes several turns
    rng, n_rows, limits = np.random.default_rng(0), 140_001, np.iinfo(dtype)
    buckets = rng.choice(3, (2, n_rows), p=[0.98, 0.01, 0.01]).astype(np.uint8)
    groups = rng.choice([-1, 0, 1], n_rows, p=[0.01, 0.01, 0.98]).astype(np.int32)
    extremes = np.repeat([[limits.min], [limits.max]], n_rows, axis=1)
    planes = np.vstack([extremes, rng.integers(limits.min, limits.max, n_rows)]).astype(dtype)
    assert_exact_sums(state_on(n_devices, platform), buckets, planes, groups)


@pytest.mark.parametrize("n_devices", [1, 3, 256])
@pytest.mark.parametrize("span_sum", [-(2**31), -1, 2**31 - 1])
def test_wide_sums_hold_the_most_rows_that_are_taken(n_devices, span_sum):
    n_spans = n_devices * count_spans(row_class(shapes._MAX_ROWS, n_devices))
    wide = widen(np.full(n_spans, span_sum, np.int32), n_parts=2)
    assert join_parts(np.asarray(wide)) == n_spans * span_sum


def test_every_feature_block_is_summed_on_the_matrix_unit():
    buckets = np.random.default_rng(0).integers(0, 4, (40, 700), np.uint8)
    ones = np.ones((1, 700), np.int8)
    assert_exact_sums(state_on(1, "tpu"), buckets, ones, groups=np.zeros(700, np.int32))


def test_large_shapes_fall_in_few_classes_with_little_padding():
    sizes = np.arange(1_000_000, 2_000_000, 997)
    for rooms in [row_class(n, 1) for n in sizes], [feature_class(n) for n in sizes]:
        assert len(set(rooms)) <= 5
        assert ((sizes <= rooms) & (rooms <= 1.25 * sizes)).all()
