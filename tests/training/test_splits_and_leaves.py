"""A first tree against brute force in float64, which shares no code with the library."""

from dataclasses import dataclass

import numpy as np
import pytest
from inside import depths_of, model_of, nodes_by_tree
from numpy.testing import assert_allclose, assert_array_equal
from samples import TASKS, estimator_for, raw, target_for, weights_for

from gbtrees.ops.trees.ensemble import FEATURE, LEFT

N_VALUES = 9


@dataclass
class Problem:
    task: str
    is_weighted: bool = False
    l1: float = 0.0
    l2: float = 1.0
    min_rows: int = 1

    def __post_init__(self):
        rng = np.random.default_rng(0)
        X = self.X = rng.integers(0, N_VALUES, (500, 4)).astype(float)
        X[:, :2][rng.random((500, 2)) < 0.15] = np.nan
        signal = np.nan_to_num(X[:, 0], nan=8) + 2 * np.sin(X[:, 2]) - 3 * np.isnan(X[:, 1])
        y = self.y = target_for(self.task, 10 * (signal + rng.normal(0, 2, 500)))
        self.weights = weights_for(y) if self.is_weighted else np.ones(500)
        if self.task == "regression":
            targets, self.bound = y[:, None], np.ptp(y)
        else:
            targets = np.eye(y.max() + 1)[y][:, int(self.task == "binary") :]
            self.bound = 4 if self.task == "binary" else 1
        mean = np.average(targets, axis=0, weights=self.weights)
        if self.task == "regression":
            self.base, curvature = mean, np.ones(1)
        else:
            self.base = np.log(mean / (1 - mean) if self.task == "binary" else mean)
            curvature = mean * (1 - mean)
        self.gradients = (mean - targets) * self.weights[:, None]
        self.hessians = curvature * self.weights[:, None]

    def fit(self, **options):
        options |= {"l1_regularization": self.l1, "l2_regularization": self.l2}
        model = estimator_for(self.task, n_estimators=1, min_samples_leaf=self.min_rows, **options)
        return model.fit(self.X, self.y, self.weights)

    def sums(self, rows):
        gradient = self.gradients[rows].sum(axis=0)
        shrunk = np.sign(gradient) * np.maximum(abs(gradient) - self.l1, 0)
        return gradient, shrunk, self.hessians[rows].sum(axis=0) + self.l2

    def gain(self, rows, is_left):
        sides = rows & is_left, rows & ~is_left
        if min(side.sum() for side in sides) < self.min_rows:
            return 0.0
        left, right, parent = ((g**2 / h).sum() for _, g, h in map(self.sums, (*sides, rows)))
        return left + right - parent

    def best_gain(self, *nodes):
        return max(
            sum(self.gain(rows, (column <= value) | np.isnan(column) & side) for rows in nodes)
            for column in self.X.T
            for value in range(-1, N_VALUES)
            for side in (False, True)
        )

    def rows_by_node(self, nodes):
        buckets, rows = np.nan_to_num(self.X + 1), np.ones((len(nodes), len(self.X)), bool)
        for node, (feature, low, high, left, right) in enumerate(nodes):
            if left >= 0:
                is_left = (low <= buckets[:, feature]) & (buckets[:, feature] <= high)
                rows[left], rows[right] = rows[node] & is_left, rows[node] & ~is_left
        return rows


@pytest.fixture(
    params=[
        pytest.param((task, options), id="-".join([task, *options]))
        for task in TASKS
        for options in (
            {},
            {"l2": 30.0},
            {"l1": 200.0 if task == "regression" else 3.0},
            {"min_rows": 45},
            {"is_weighted": True, "l1": 1.0, "l2": 5.0, "min_rows": 30},
        )
    ]
)
def problem(request):
    task, options = request.param
    return Problem(task, **options)


def test_every_node_takes_its_best_split(problem):
    model = problem.fit(max_depth=3)
    (nodes,), stored = nodes_by_tree(model), model_of(model)
    rows, tolerance = problem.rows_by_node(nodes), 1e-4 * problem.best_gain(np.ones(500, bool))
    gains = stored.gains * stored.link.scale**2 * problem.weights.mean()
    assert_array_equal(stored.covers, rows.sum(axis=1))
    for node in np.flatnonzero(depths_of(nodes) < 3):
        left = nodes[node, LEFT]
        gain = problem.gain(rows[node], rows[left]) if left >= 0 else 0
        assert gain == pytest.approx(max(problem.best_gain(rows[node]), 0), abs=tolerance)
        assert gains[node] == pytest.approx(gain, abs=10 * tolerance)


def test_leafwise_growth_splits_the_best_leaf_first(problem):
    (nodes,) = nodes_by_tree(problem.fit(max_leaf_nodes=6))
    rows, leaves = problem.rows_by_node(nodes), {0}
    gains = [problem.best_gain(some) for some in rows]
    for left in range(1, len(nodes), 2):
        (parent,) = np.flatnonzero(nodes[:, LEFT] == left)
        assert gains[parent] >= max(gains[leaf] for leaf in leaves) - 1e-4 * gains[0]
        leaves ^= {parent, left, left + 1}


def test_an_oblivious_level_takes_the_split_that_is_best_in_sum(problem):
    (nodes,) = nodes_by_tree(problem.fit(grow_policy="oblivious", max_depth=2))
    rows, splits = problem.rows_by_node(nodes), [n for n in (1, 2) if nodes[n, LEFT] >= 0]
    assert len(set(nodes[splits, FEATURE])) == 1
    gain = sum(problem.gain(rows[node], rows[nodes[node, LEFT]]) for node in splits)
    assert gain == pytest.approx(problem.best_gain(rows[1], rows[2]), rel=1e-3)


@pytest.mark.parametrize("leaf_update", ["newton", "adagrad"])
def test_leaf_values_follow_their_formula(problem, leaf_update):
    model = problem.fit(max_depth=3, leaf_update=leaf_update, learning_rate=0.7)
    (nodes,), found = nodes_by_tree(model), raw(model, problem.X).reshape(500, -1)
    expected = np.empty_like(found)
    for rows in problem.rows_by_node(nodes)[nodes[:, LEFT] < 0]:
        gradient, shrunk, curvature = problem.sums(rows)
        if leaf_update == "adagrad":
            curvature = np.hypot(curvature, gradient / problem.bound)
        expected[rows] = problem.base - 0.7 * shrunk / curvature
    assert_allclose(found, expected, atol=2e-6 * problem.bound)


def test_adagrad_bounds_the_step_where_newtons_blows_up():
    y = np.arange(2000) < 3
    X, steps = y[:, None].astype(float), {}
    for rule in ("adagrad", "newton"):
        options = {"leaf_update": rule, "learning_rate": 1, "l2_regularization": 0}
        model = estimator_for("binary", n_estimators=1, **options).fit(X, y)
        steps[rule] = model.decision_function(X)[0] - np.log(3 / 1997)
    assert steps == pytest.approx({"adagrad": 4, "newton": 2000 / 3}, rel=1e-4)


def test_a_tie_goes_to_the_lower_feature():
    x = np.random.default_rng(0).normal(size=300)
    model = estimator_for().fit(np.tile(x[:, None], 70), np.sin(3 * x))
    assert set(model_of(model).trees.nodes[:, FEATURE]) == {-1, 0}
