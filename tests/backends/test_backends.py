import numpy as np
import pytest
from inside import assert_same_model, leaf_counts
from naive_rows import NaiveRows
from numpy.testing import assert_array_equal
from samples import TASKS, fitted, mixed_frame, numbers, raw, weights_for

from gbtrees.backends import threads, workspace
from gbtrees.backends.threads import ThreadRows

POLICIES = ("depthwise", "leafwise", "oblivious")


@pytest.fixture
def compare(monkeypatch):
    """Fit on threads and on the naive backend, require one model, and return the naive rows."""

    def fit_both(*data, **options):
        options = {"n_estimators": 3, "max_depth": 4, "learning_rate": 0.5, "n_jobs": 2} | options
        fused, made = fitted(*data, **options), []

        def naive_rows(*arguments):
            made.append(NaiveRows(*arguments))
            return made[-1]

        with monkeypatch.context() as patch:
            patch.setattr(threads, "ThreadRows", naive_rows)
            naive = fitted(*data, **options)
        assert made
        assert max(leaf_counts(fused)) > 2
        assert_same_model(fused, naive, history_tolerance=1e-12)
        return made[0]

    return fit_both


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_samples_leaf": 25},
        {"subsample": 0.6, "max_features": 0.5},
        {"max_leaf_nodes": 11, "max_depth": 6, "max_bins": 9},
        {"l1_regularization": 2.0, "l2_regularization": 0.0, "leaf_update": "newton"},
    ],
    ids=lambda options: "+".join(options) or "plain",
)
def test_the_fused_kernel_grows_the_naive_trees(compare, task, policy, options):
    compare(task, *numbers(missing=0.1), grow_policy=policy, **options)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("n_rows", [60, 9000])
def test_weighted_rows_grow_the_naive_trees(compare, task, n_rows):
    X, y = numbers(n_rows, missing=0.1)
    compare(task, X, y, weights_for(y), min_samples_leaf=3)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("n_columns", [3, 33, 70])
def test_any_number_of_feature_blocks_grows_the_naive_trees(compare, policy, n_columns):
    X, y = numbers(800, n_columns, missing=0.05)
    compare("binary", X[:, ::-1], y, grow_policy=policy, max_features=0.7)


@pytest.mark.parametrize("n_classes", [4, 5, 9])
def test_any_number_of_logits_grows_the_naive_trees(compare, n_classes):
    X, y = numbers()
    labels = np.argsort(np.argsort(y)) * n_classes // len(y)
    compare("labels", X, labels, min_samples_leaf=4)


def test_the_default_recipe_grows_the_naive_trees(compare):
    compare("binary", *mixed_frame(), preset="auto")


@pytest.mark.parametrize(
    ("task", "policy", "n_jobs"),
    [("regression", "depthwise", 1), ("binary", "leafwise", 3), ("multiclass", "oblivious", 2)],
)
def test_more_than_65536_rows_grow_the_naive_trees(compare, task, policy, n_jobs):
    X, y = numbers(140_000, 3, missing=0.1)
    options = {"n_estimators": 2, "max_depth": 3, "min_samples_leaf": 5000, "subsample": 0.9}
    compare(task, X, y, grow_policy=policy, n_jobs=n_jobs, **options)


@pytest.mark.parametrize("n_rows", [65_536, 65_537])
def test_the_largest_gradients_in_one_bucket_do_not_overflow(compare, n_rows):
    X = np.minimum(np.arange(n_rows)[::-1, None], 3.0)
    labels = np.isin(X[:, 0], (0, 2)).astype(int)
    compare("labels", X, labels, np.where(labels, 0.99, 1), l2_regularization=0, n_jobs=1)


@pytest.mark.parametrize("policy", ["depthwise", "leafwise"])
@pytest.mark.parametrize("max_leaf_nodes", [None, 27])
def test_scarce_histogram_slots_change_no_prediction(compare, monkeypatch, policy, max_leaf_nodes):
    X, y = numbers(1500, missing=0.1)
    options = {"grow_policy": policy, "max_depth": 6, "max_leaf_nodes": max_leaf_nodes}
    options |= {"max_features": 0.7, "n_estimators": 3}
    expected = raw(fitted("multiclass", X, y, **options), X)
    monkeypatch.setattr(workspace, "_MAX_SLOTS", 4)
    assert compare("multiclass", X, y, **options).n_built_twice > 0
    assert_array_equal(raw(fitted("multiclass", X, y, **options), X), expected)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("subsample", [1.0, 0.3])
def test_training_logits_are_the_models_predictions(monkeypatch, task, policy, subsample):
    logits = []

    def watched_rows(data, *arguments):
        logits.append(data.logits)
        return ThreadRows(data, *arguments)

    monkeypatch.setattr(threads, "ThreadRows", watched_rows)
    X, y = numbers(missing=0.03)
    model = fitted(task, X, y, grow_policy=policy, subsample=subsample, n_estimators=20)
    assert_array_equal(raw(model, X).reshape(len(X), -1), logits[0])
