import numpy as np
import pandas as pd
import pytest
from inside import assert_same_model, depths_of, leaf_counts, model_of, nodes_by_tree
from numpy.testing import assert_allclose, assert_array_equal
from samples import PRESETS, TASKS, estimator_for, fitted, mixed_frame, numbers, rmse, weights_for

from gbtrees import GBTreesClassifier, GBTreesRegressor
from gbtrees.ops.trees.ensemble import FEATURE, HIGH, LEFT

X, Y = numbers()
VOTES = np.sign(X).sum(axis=1)  # needs every column, so that each level divides every node

BAD_VALUES = {
    "preset": ["fast", None],
    "loss": ["hinge", "squared_error", None],
    "class_weight": ["even", [1, 2, 3, 4, 5], {0: -1}, {0: np.nan}, {"cat": 2}, {0: 0, 1: 0}],
    "n_estimators": [0, 2.5, True, "many", None],
    "learning_rate": [0, -1, np.nan, np.inf, "0.1"],
    "max_depth": [0, -1, 2.0],
    "max_leaf_nodes": [1, 2**17 + 1],
    "grow_policy": ["lossguide", ["depthwise"]],
    "min_samples_leaf": [0, 0.1],
    "min_child_weight": [-1, np.nan],
    "min_split_gain": [-1, "much"],
    "colsample_bytree": [0, 1.5],
    "l1_regularization": [-1, np.inf],
    "l2_regularization": [-1e-9, np.nan],
    "leaf_update": ["adam"],
    "subsample": [0, 1.01],
    "max_features": [0.0, 2, "sqrt"],
    "max_bins": [1, 256],
    "categorical_features": [[99], ["absent"], [True], iter([0])],
    "text_features": [[99], ["absent"], "x0", 1],
    "time_column": [99, "absent", True, [0]],
    "group_column": [99, "absent", True, [0]],
    "derived_features": ["yes", 1],
    "on_unseen": ["error"],
    "n_bags": [0, 10**6],
    "early_stopping": [10, "on"],
    "validation_fraction": [0, 1, np.array([0.1, 0.2])],
    "n_iter_no_change": [0],
    "warm_start": ["auto"],
    "time_limit": [0, -1, "1"],
    "variants": [[], {}, [3]],
    "random_state": [-1, 2**32, 0.5, "seed"],
    "n_jobs": [0, 1.5],
    "verbose": ["loud"],
    "monotonic_cst": [1, [1], [2] * 5, {"absent": 1}, {0: "up"}, "11111", iter([0] * 5)],
    "interaction_cst": ["all", [0, 1], [[99]], [["absent"]], {0: [1]}, iter([[0]]), [iter([0])]],
    "scoring": ["best", ["roc_auc"], 3],
    "backend": ["cuda", None],
    "mixed_precision": [True, "yes"],
    "cluster": ["BASIC"],
    "checkpoint_dir": [3],
}


def test_every_parameter_has_bad_values_listed():
    assert BAD_VALUES.keys() == GBTreesClassifier().get_params().keys()


@pytest.mark.parametrize(
    ("name", "value"),
    [(n, v) for n, values in BAD_VALUES.items() for v in values],
    ids=lambda value: str(value).split(" at 0x")[0],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        fitted("binary", X, Y, **{name: value})


@pytest.mark.parametrize("max_depth", [None, 30])
def test_an_oblivious_tree_needs_a_modest_depth(max_depth):
    with pytest.raises(ValueError, match="max_depth"):
        fitted("regression", X, Y, grow_policy="oblivious", max_depth=max_depth)


CHOSEN = {
    "n_estimators": 7,
    "learning_rate": 0.37,
    "max_depth": 2,
    "max_leaf_nodes": 5,
    "grow_policy": "oblivious",
    "min_samples_leaf": 33,
    "l1_regularization": 4.5,
    "l2_regularization": 77.0,
    "leaf_update": "newton",
    "subsample": 0.55,
    "max_features": 0.15,
    "colsample_bytree": 0.3,
    "min_child_weight": 21.0,
    "min_split_gain": 3.0,
    "max_bins": 6,
    "n_bags": 3,
    "validation_fraction": 0.41,
}


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("name", CHOSEN)
def test_a_chosen_value_wins_and_changes_the_model(preset, name):
    options = {"preset": preset, "early_stopping": True}
    default = fitted("regression", X, Y, **options)
    model = fitted("regression", X, Y, **options, **{name: CHOSEN[name]})
    assert model.params_[name] == CHOSEN[name]
    assert default.params_[name] == CHOSEN[name] or (model.predict(X) != default.predict(X)).any()


@pytest.mark.parametrize("preset", PRESETS)
def test_params_are_resolved_and_reproduce_the_model(preset):
    model = fitted("regression", X, Y, preset=preset)
    assert all(value != "auto" for name, value in model.params_.items() if name != "preset")
    assert model.get_params()["learning_rate"] == "auto"
    assert_same_model(GBTreesRegressor(**model.params_).fit(X, Y), model)


def test_numpy_scalars_mean_what_pythons_do():
    python = {"max_depth": 3, "learning_rate": 0.25, "early_stopping": True, "random_state": 5}
    scalars = {name: np.array(value)[()] for name, value in python.items()}
    assert_same_model(fitted("binary", X, Y, **scalars), fitted("binary", X, Y, **python))


def test_plain_is_one_model_on_all_rows_for_exactly_n_estimators_rounds():
    model = GBTreesRegressor(preset="plain").fit(X, Y)
    assert (model.n_iter_, model.n_trees_, list(model.history_)) == (100, 100, ["train"])
    stored = model_of(model)
    assert set(stored.covers[stored.trees.starts[:-1]]) == {len(X)}
    assert len(stored.features) == X.shape[1]


def test_the_learning_rate_scales_the_step():
    slow, fast = (fitted("regression", X, Y, n_estimators=1, learning_rate=r) for r in (0.1, 0.4))
    assert_allclose(4 * (slow.predict(X) - Y.mean()), fast.predict(X) - Y.mean(), atol=1e-5)


@pytest.mark.parametrize("policy", ["depthwise", "leafwise", "oblivious"])
@pytest.mark.parametrize("depth", [1, 2, 5])
def test_trees_reach_max_depth_and_no_further(policy, depth):
    model = fitted("regression", X, VOTES, grow_policy=policy, max_depth=depth)
    assert {depths_of(nodes).max() for nodes in nodes_by_tree(model)} == {depth}


def test_without_a_depth_limit_one_tree_can_isolate_every_row():
    x, y = np.arange(200.0)[:, None], np.random.default_rng(0).permutation(200)
    options = {"learning_rate": 1, "l2_regularization": 0, "leaf_update": "newton"}
    model = fitted("regression", x, y, n_estimators=1, max_depth=None, **options)
    assert_allclose(model.predict(x), y, atol=1e-3)


@pytest.mark.parametrize("policy", ["auto", "depthwise", "leafwise", "oblivious"])
@pytest.mark.parametrize("n_leaves", [2, 3, 13])
def test_trees_have_max_leaf_nodes(policy, n_leaves):
    model = fitted("regression", X, VOTES, grow_policy=policy, max_leaf_nodes=n_leaves)
    assert set(leaf_counts(model)) == {n_leaves}


def test_a_mixed_bag_has_members_of_both_kinds():
    model = fitted("regression", X, Y, grow_policy="mixed", n_bags=2, n_estimators=1, max_depth=4)
    tests = [nodes[nodes[:, LEFT] >= 0][:, [FEATURE, HIGH]] for nodes in nodes_by_tree(model)]
    depthwise, oblivious = (len(np.unique(some, axis=0)) for some in tests)
    assert oblivious <= 4 < depthwise


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("policy", ["depthwise", "leafwise", "oblivious"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_no_leaf_has_fewer_than_min_samples_leaf(task, policy, is_weighted):
    holed, weights = numbers(missing=0.2)[0], weights_for(Y) if is_weighted else None
    model = fitted(task, holed, Y, weights, grow_policy=policy, min_samples_leaf=17)
    assert 17 <= model_of(model).covers.min() <= 20


@pytest.mark.parametrize(
    "options",
    [{"min_samples_leaf": 301}, {"min_samples_leaf": 2**31 - 1}, {"l1_regularization": 1e300}],
    ids=str,
)
def test_a_limit_that_allows_no_split_predicts_the_mean(options):
    model = fitted("regression", X, Y, **options)
    assert_allclose(model.predict(X), Y.mean(), atol=1e-6)
    assert not model.feature_importances_.any()


def test_subsample_draws_that_share_of_rows_anew_each_round():
    stored = model_of(fitted("regression", X, Y, subsample=0.3, n_estimators=40))
    counts = stored.covers[stored.trees.starts[:-1]]
    assert counts.mean() == pytest.approx(0.3 * len(X), rel=0.05)
    assert len(set(counts)) > 10


def test_a_round_that_samples_no_rows_changes_nothing():
    model = fitted("regression", X, Y, subsample=1e-9, l2_regularization=0)
    assert_allclose(model.predict(X), Y.mean(), atol=1e-6)


@pytest.mark.parametrize(("n_columns", "best"), [(4, 0), (4, 3), (40, 39)])
def test_max_features_offers_each_column_to_that_share_of_nodes(n_columns, best):
    table = numbers(200, n_columns)[0]
    options = {"max_features": 0.25, "max_depth": 1, "learning_rate": 1e-6, "n_estimators": 400}
    model = fitted("regression", table, table[:, best], **options)
    roots = np.array([nodes[0, FEATURE] for nodes in nodes_by_tree(model)])
    assert np.mean(roots == best) == pytest.approx(0.25, abs=0.07)


@pytest.mark.parametrize("max_bins", [2, 7])
def test_max_bins_limits_the_distinct_predictions(max_bins):
    model = fitted("regression", X[:, :1], Y, max_bins=max_bins)
    assert len(set(model.predict(X[:, :1]))) == max_bins


def test_a_bag_is_the_mean_of_its_members():
    one, three = (fitted("regression", X, Y, n_bags=n, max_depth=1) for n in (1, 3))
    assert (three.n_iter_, three.n_trees_) == (10, 30)
    assert rmse(three.predict(X), one.predict(X)) < 0.02


def test_categorical_features_makes_numbers_unordered():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 50, (2000, 1))
    y = rng.choice([-1.0, 1.0], 50)[codes[:, 0]]
    options = {"max_depth": 1, "learning_rate": 0.5}
    declared = fitted("regression", codes, y, categorical_features=[0], **options)
    assert rmse(declared.predict(codes), y) < 0.2
    assert rmse(fitted("regression", codes, y, **options).predict(codes), y) > 0.6


def test_derived_features_carry_a_weekly_pattern_into_the_future():
    days = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=1500)})
    y = 5.0 * (days["day"].dt.day_of_week >= 5).to_numpy()
    errors = {}
    for derived in (False, True):
        model = estimator_for(preset="auto", n_estimators=60, derived_features=derived)
        errors[derived] = rmse(model.fit(days[:1200], y[:1200]).predict(days[1200:]), y[1200:])
    assert errors[True] < 1 < errors[False]


def test_on_unseen_ignores_warns_or_raises():
    frame, y = mixed_frame()
    model, new = fitted("regression", frame, y), frame[:3].assign(town="paris")
    expected = model.predict(new)
    with pytest.warns(UserWarning, match="'town'.*paris"):
        assert_array_equal(model.set_params(on_unseen="warn").predict(new), expected)
    with pytest.raises(ValueError, match=r"'town'.*paris"):
        model.set_params(on_unseen="raise").predict(new)


@pytest.mark.parametrize("make", [int, np.random.RandomState, np.random.default_rng])
def test_the_random_state_decides_the_model(make):
    first, again, other = (
        fitted("regression", X, Y, subsample=0.5, random_state=make(seed)) for seed in (1, 1, 2)
    )
    assert_same_model(again, first)
    assert (other.predict(X) != first.predict(X)).any()


def test_no_random_state_draws_a_seed_without_touching_numpys():
    before = np.random.get_state()  # noqa: NPY002
    first, second = (fitted("regression", X, Y, subsample=0.5, random_state=None) for _ in "ab")
    assert (first.predict(X) != second.predict(X)).any()
    np.testing.assert_equal(np.random.get_state(), before)  # noqa: NPY002
