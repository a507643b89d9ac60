import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from inside import model_of, nodes_by_tree
from sample_tasks import SINGLE_OUTPUT, task
from samples import PRESETS, estimator_for, numbers, raw, rmse

from gbtrees.ops.trees.ensemble import FEATURE, LEFT, RIGHT

OPTIONS = st.fixed_dictionaries(
    {
        "grow_policy": st.sampled_from(["depthwise", "leafwise", "oblivious"]),
        "max_depth": st.integers(1, 7),
        "learning_rate": st.sampled_from([0.1, 1.0]),
        "leaf_update": st.sampled_from(["adagrad", "newton"]),
        "l1_regularization": st.sampled_from([0.0, 0.5]),
        "min_samples_leaf": st.sampled_from([1, 7]),
        "subsample": st.sampled_from([1.0, 0.6]),
        "random_state": st.integers(0, 99),
    }
)


def assert_monotone(model, X, directions):
    for name, direction in directions.items():
        values = X[name].dropna().sort_values().iloc[:: len(X) // 40]
        grid = X.iloc[np.repeat(np.arange(25), len(values))].assign(**{name: np.tile(values, 25)})
        assert (direction * np.diff(raw(model, grid).reshape(25, -1)) >= 0).all(), name


def branches(model):
    """The set of columns behind the splits on each path from a root to a leaf."""
    features = model_of(model).features
    sources, names = features.source_shares().toarray() > 0, np.array(features.schema.names)
    for nodes in nodes_by_tree(model):
        paths = {0: set()}
        for node in np.flatnonzero(nodes[:, LEFT] >= 0):
            columns = paths[node] | set(names[sources[nodes[node, FEATURE]]])
            paths[nodes[node, LEFT]] = paths[nodes[node, RIGHT]] = columns
        yield from paths.values()


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("kind", SINGLE_OUTPUT)
@settings(max_examples=3, phases=[Phase.generate])
@given(options=OPTIONS, signs=st.tuples(*[st.sampled_from([-1, 1])] * 3))
def test_constraints_hold_after_fitting_updating_and_compressing(kind, preset, options, signs):
    directions = dict(zip(("income", "joined", "noise"), signs, strict=True))
    groups = [{"income", "town", "noise"}, {"town", "shop"}]
    constraints = {"monotonic_cst": directions, "interaction_cst": groups}
    model, X, y, extra = task(kind, preset=preset, n_bags=2, **constraints, **options)

    def check():
        assert_monotone(model, X, directions)
        assert all(any(b <= g for g in [*groups, {"plan", "joined"}]) for b in branches(model))

    model.fit(X, y, **extra)
    check()
    model.partial_fit(X.assign(income=-X["income"]), y, n_new_trees=2, pace=5, **extra)
    check()
    model.compress(X, y, **extra)
    check()


@pytest.mark.parametrize("policy", ["depthwise", "leafwise", "oblivious"])
def test_a_true_constraint_costs_little_accuracy(policy):
    (X, y), (X_new, y_new) = numbers(2000, missing=0.05), numbers(2000, seed=1)
    free, bound = (
        rmse(
            estimator_for(n_estimators=80, grow_policy=policy, **one).fit(X, y).predict(X_new),
            y_new,
        )
        for one in ({}, {"monotonic_cst": [1, 0, 0, 0, 0]})
    )
    assert bound < 1.1 * free


def test_missing_values_are_free_of_the_order():
    x = np.r_[np.linspace(0, 1, 300), [np.nan] * 100][:, None]
    y = np.nan_to_num(x[:, 0], nan=0.5)
    model = estimator_for(monotonic_cst=[1], n_estimators=100).fit(x, y)
    assert rmse(model.predict(x), y) < 0.01


def test_a_constrained_column_feeds_no_derived_feature():
    X = pd.DataFrame(numbers(3000, 8)[0]).add_prefix("c")
    y = X.sum(axis=1) + 0.3 * X["c0"] * X["c1"]
    model = estimator_for(preset="auto", monotonic_cst={"c0": 1}).fit(X, y)
    shares = model_of(model).features.source_shares().toarray()
    assert len(shares) > 8 and np.count_nonzero(shares[:, 0]) == 1
    assert_monotone(model, X, {"c0": 1})


@pytest.mark.parametrize(("name", "most"), [("no_interactions", 1), ("pairwise", 2)])
def test_named_interaction_limits_bound_every_branch(name, most):
    X, y = numbers(1000, 70)
    model = estimator_for(interaction_cst=name).fit(X[:, ::-1], y)
    assert max(map(len, branches(model))) == most


@pytest.mark.parametrize(
    ("kind", "column", "message"),
    [
        ("multiclass", "income", "single output"),
        ("targets", "income", "single output"),
        ("binary", "town", "category"),
    ],
)
def test_a_constraint_that_cannot_hold_is_refused(kind, column, message):
    model, X, y, _ = task(kind, monotonic_cst={column: 1})
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)
