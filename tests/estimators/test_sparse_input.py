import tracemalloc

import numpy as np
import pytest
from inside import assert_same_model
from numpy.testing import assert_array_equal
from samples import PRESETS, TASKS, fitted, raw, weights_for
from scipy import sparse


def thin_table(n_rows=1500, n_columns=40, density=0.05):
    """Mostly zeros, with both signs, blanks, an empty column and a full one."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_columns)) * (rng.random((n_rows, n_columns)) < density)
    X[:, 3], X[:, 4], X[:, -1] = 0, rng.normal(size=n_rows), abs(X[:, -1])
    y = X @ rng.normal(size=n_columns) + 0.1 * rng.normal(size=n_rows)
    X[rng.random(n_rows) < 0.03, 1] = np.nan
    X[:5] = 0
    return X, y


@pytest.mark.parametrize("form", [sparse.csr_array, sparse.csc_matrix])
@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("task", TASKS)
def test_a_sparse_fit_is_the_dense_fit(form, preset, task):
    X, y = thin_table()
    options = {"preset": preset, "derived_features": False, "min_samples_leaf": 3, "n_jobs": 2}
    weights = None if task == "regression" else weights_for(y) * (np.arange(len(y)) % 9 > 0)
    expected = fitted(task, X, y, weights, **options)
    assert_same_model(fitted(task, form(X), y, weights, **options), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"grow_policy": "oblivious"},
        {"max_leaf_nodes": 20, "subsample": 0.5, "max_features": 0.5},
        {"max_bins": 4},
        {"categorical_features": [2]},
    ],
    ids=str,
)
def test_a_sparse_fit_is_the_dense_fit_under_other_settings(options):
    X, y = thin_table()
    X[:, 2] = np.round(2 * X[:, 2])
    expected = fitted("binary", X, y, **options)
    model = fitted("binary", sparse.csr_array(X), y, **options)
    assert_same_model(model, expected)
    assert_array_equal(raw(model, sparse.csc_array(X)), raw(expected, X))


def test_a_sparse_fit_of_more_than_65536_rows_is_the_dense_fit():
    X, y = thin_table(70_000, 30, 0.03)
    expected = fitted("binary", X, y, n_estimators=2)
    assert_same_model(fitted("binary", sparse.csr_array(X), y, n_estimators=2, n_jobs=3), expected)


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_array, sparse.dok_array])
@pytest.mark.parametrize("density", [0.05, 0.5])
@pytest.mark.parametrize("options", [{"preset": "auto"}, {"max_leaf_nodes": 300}], ids=str)
def test_sparse_rows_predict_as_dense_ones(form, density, options):
    X, y = thin_table(density=density)
    model = fitted("regression", X, y, n_estimators=3, **options)
    expected = model.predict(X)
    for rows in (slice(None), slice(5), slice(7, 8), slice(40)):
        assert_array_equal(model.predict(form(X[rows])), expected[rows])
    assert_array_equal(list(model.staged_predict(form(X))), list(model.staged_predict(X)))


def test_unsorted_repeated_and_explicit_zero_entries_mean_their_sum():
    rng, n_rows = np.random.default_rng(0), 600
    parts = rng.integers(-2, 3, 3 * n_rows), rng.integers(0, 40, 3 * n_rows)
    matrix = sparse.csr_array((*parts, 3 * np.arange(n_rows + 1)), shape=(n_rows, 40))
    X, indices = matrix.toarray(), matrix.indices.copy()
    y = X @ rng.normal(size=40)
    model = fitted("regression", matrix, y)
    assert_same_model(model, fitted("regression", X, y))
    assert_array_equal(model.predict(matrix), model.predict(X))
    assert_array_equal(matrix.indices, indices)


def test_a_matrix_without_entries_predicts_the_mean():
    X = sparse.csr_array((200, 3))
    assert set(fitted("regression", X, np.arange(200.0) % 2).predict(X)) == {0.5}


@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.parametrize("preset", PRESETS)
def test_a_sparse_matrix_is_never_made_dense(form, preset):
    rng, shape = np.random.default_rng(0), (50_000, 1000)
    places = rng.integers(0, shape[0], 30_000), rng.integers(0, shape[1], 30_000)
    X = sparse.coo_array((np.ones(30_000), places), shape).asformat(form)
    y = X @ rng.normal(size=shape[1])

    def work():
        model = fitted("regression", X, y, preset=preset, n_estimators=2, max_depth=3)
        return model.predict(X), list(model.staged_predict(X))

    work()  # compiling takes memory too
    tracemalloc.start()
    try:
        work()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < shape[0] * shape[1] / 2  # half of one byte for each value


def test_a_few_very_wide_rows_are_not_made_dense():
    X = sparse.csr_array(np.random.default_rng(0).normal(size=(100, 2)))
    y = X.toarray()[:, 0]
    X.resize(100, 70_000)
    model = fitted("regression", X, y, preset="plain", n_estimators=3)
    expected = model.predict(X)[:32]
    tracemalloc.start()
    try:
        assert_array_equal(model.predict(X[:32]), expected)
        assert tracemalloc.get_traced_memory()[1] < 32 * 70_000 * 8 / 2
    finally:
        tracemalloc.stop()
