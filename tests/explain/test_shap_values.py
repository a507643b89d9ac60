"""SHAP values: exact, adding up, and laid out as X is."""

import gc
import weakref
from dataclasses import replace
from functools import partial

import brute_force
import numpy as np
import pandas as pd
import polars as pl
import pytest
from inside import adopt, depths_of, model_of, nodes_by_tree
from numpy.testing import assert_allclose, assert_array_equal
from sample_tasks import KINDS
from sample_tasks import task as make_task
from samples import TASKS, estimator_for, fitted, mixed_frame, numbers, raw
from scipy import sparse
from sklearn.exceptions import NotFittedError

import gbtrees

X, Y = mixed_frame()


def assert_exact(model, rows):
    worths, found = brute_force.worths(model, rows), model.shap_values(rows)
    pairs = model.shap_interaction_values(rows).values
    for ours, expected in [
        (found.values, brute_force.shapley(worths)),
        (found.base_values, worths[frozenset()]),
        (pairs, brute_force.interactions(worths)),
    ]:
        assert_allclose(ours, expected.reshape(ours.shape), rtol=0, atol=1e-12)


def assert_adds_up(model, rows):
    found, expected = model.shap_values(rows), raw(model, rows)
    total = found.base_values + found.values.sum(axis=1)
    assert (total.shape, total.dtype) == (expected.shape, expected.dtype)
    assert_allclose(total, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    return found


@pytest.mark.parametrize("policy", ["depthwise", "oblivious", "leafwise"])
@pytest.mark.parametrize("task", TASKS)
def test_plain_models_are_exact_against_brute_force_over_columns(task, policy):
    leaves = {"max_leaf_nodes": 40} if policy == "leafwise" else {}
    model = fitted(task, X, Y, n_estimators=2, grow_policy=policy, **leaves)
    assert_exact(model, X[:35].assign(shop=["new", *X["shop"][1:35]]))


def test_calendar_parts_play_as_their_column():
    days = pd.DataFrame({"day": pd.date_range("2021-01-01", periods=500), "town": X["town"][:500]})
    y = (days["day"].dt.day_of_week > 4) * (days["town"] == "oslo") + days.index / 500
    model = estimator_for(derived_features=True, n_estimators=3).fit(days, y)
    assert "weekday of day" in set(model.trees_to_dataframe()["feature"])
    assert_exact(model, days[:20])


def test_nodes_that_no_training_row_reached_are_exact():
    model = fitted("regression", X, Y, n_estimators=2)
    covers = model_of(model).covers * (np.arange(len(model_of(model).covers)) % 5 > 2)
    adopt(model, replace(model_of(model), covers=covers))
    assert_exact(model, X[:20])


def test_a_path_of_many_columns_loses_no_digits():
    """Each column peels a few rows off, so the tree is a chain, with a closed form."""
    n = 120
    rows = np.repeat(np.vstack([np.eye(n), np.zeros((1, n))]), [2] * n + [2000], axis=0)
    model = estimator_for(n_estimators=1, max_leaf_nodes=n + 1, learning_rate=1)
    model.fit(rows, rows @ np.linspace(1, 2, n))
    assert depths_of(nodes_by_tree(model)[0]).max() == n
    probes = np.random.default_rng(0).random((20, n)) < np.linspace(0, 1, 20)[:, None]
    found, frame = model.shap_values(probes), model.trees_to_dataframe()
    exact = frame.attrs["base"] + frame["value"].to_numpy()[model.apply(probes)[:, 0]]
    assert_allclose(found.base_values + found.values.sum(axis=1), exact, rtol=0, atol=1e-12)


@pytest.mark.parametrize("task", TASKS)
def test_default_models_add_up_and_their_interactions_add_up_to_their_values(task):
    model = fitted(task, X, 1e6 * Y, preset="auto", n_estimators=30)
    assert model.trees_to_dataframe()["feature"].str.contains("linear score").any()
    rows = X[:50].assign(town=["new", *X["town"][1:50]], income=[np.inf, *X["income"][1:50]])
    values = assert_adds_up(model, rows).values
    pairs, tolerance = model.shap_interaction_values(rows).values, 1e-12 * np.abs(values).max()
    assert_allclose(pairs.sum(axis=2), values, rtol=0, atol=tolerance)
    assert_allclose(pairs, pairs.swapaxes(1, 2), rtol=0, atol=tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_model_adds_up_to_its_raw_prediction_with_an_offset(kind):
    model, rows, y, more = make_task(kind)
    model.fit(rows, y, **more)
    offset = np.random.default_rng(0).normal(size=(400, 3) if kind == "multiclass" else 400)
    expected = getattr(model, "decision_function", model.predict)(rows, offset=offset)
    expected = np.log(expected) if kind in ("poisson", "gamma", "tweedie", "aft") else expected
    found = model.shap_values(rows, offset=offset)
    gaps = found.base_values + found.values.sum(axis=1) - expected
    assert (np.abs(gaps) < 1e-5 * expected.std(axis=0)).all()


def test_crossed_quantiles_are_explained_in_the_order_of_predict():
    quantiles = [0.49, 0.5, 0.51]
    model = fitted("regression", X, Y, loss="quantile", quantile=quantiles, n_estimators=30)
    found = assert_adds_up(model, X)
    assert found.output_names == quantiles
    assert len(np.unique(found.base_values, axis=0)) > 1  # some rows did cross
    assert_allclose(model.shap_interaction_values(X).values.sum(axis=2), found.values, atol=1e-12)


def test_a_list_of_one_quantile_keeps_its_axis_as_in_predict():
    model = fitted("regression", X, Y, loss="quantile", quantile=[0.3])
    assert assert_adds_up(model, X[:5]).output_names == [0.3]


@pytest.mark.parametrize("by_name", [True, False])
def test_a_rankers_group_column_gets_zeros(by_name):
    rows, y = numbers(n_columns=4)
    rows = pd.DataFrame(np.insert(rows, 1, np.arange(600) // 10, axis=1), columns=list("aqbcd"))
    rows = rows if by_name else rows.to_numpy()
    model = gbtrees.GBTreesRanker(
        preset="plain", n_estimators=5, group_column="q" if by_name else 1
    )
    values = assert_adds_up(model.fit(rows, y > 1), rows).values
    assert values.any(axis=0).tolist() == [True, False, True, True, True]


def test_values_follow_columns_whose_labels_are_not_text():
    rows, y = numbers(n_columns=3)
    model, moved = fitted("regression", pd.DataFrame(rows), y), pd.DataFrame(rows)[[2, 0, 1]]
    expected = model.shap_values(rows).values
    assert_array_equal(model.shap_values(moved).values, expected[:, [2, 0, 1]])


@pytest.mark.parametrize("preset", ["plain", "auto"])
def test_updated_and_compressed_models_are_explained_as_they_now_are(preset):
    model = fitted("regression", X, Y, preset=preset, n_estimators=3 if preset == "plain" else 20)
    before = model.shap_values(X[:20]).values
    later = X.assign(town=X["town"].replace("oslo", "aden"), shop=X["shop"].astype(str) + "b")
    for change in (partial(model.partial_fit, n_new_trees=1), model.compress):
        change(later, Y + 3 * (later["town"] == "aden"))
        assert not np.allclose(assert_adds_up(model, later[:20]).values, before)
        assert "town is not aden" in set(model.trees_to_dataframe()["condition"])
        assert "Learning curve" in model._repr_html_()
    if preset == "plain":
        assert_exact(model, later[:20])


def test_trees_of_one_leaf_explain_nothing():
    model = estimator_for().fit(np.ones((30, 2)), np.arange(30.0))
    assert not assert_adds_up(model, np.eye(2)).values.any()
    assert_array_equal(model.shap_interaction_values(np.eye(2)).values, np.zeros((2, 2, 2)))
    assert not model.importances("shap", np.eye(2)).any()


@pytest.mark.parametrize("form", [sparse.csr_array, sparse.csc_matrix, sparse.dok_array])
def test_sparse_input_gives_the_values_of_its_dense_form(form):
    dense = numbers(n_columns=30)[0]
    dense *= dense > 1.6
    model = estimator_for().fit(form(dense), dense[:, :3].sum(axis=1))
    assert_array_equal(assert_adds_up(model, form(dense)).values, model.shap_values(dense).values)


@pytest.fixture(scope="module")
def model():
    return fitted("multiclass", X, Y, preset="auto", n_estimators=10, n_bags=2)


def test_values_do_not_depend_on_threads_batch_or_saving(model, tmp_path):
    values = model.shap_values(X).values
    model.save(tmp_path / "model.gbt")
    loaded = gbtrees.load(tmp_path / "model.gbt").set_params(n_jobs=3)
    assert_array_equal(loaded.shap_values(X).values, values)
    assert_allclose(model.shap_values(X[7:8]).values, values[7:8], rtol=0, atol=1e-14)


def test_columns_follow_x_whatever_its_order_and_container(model):
    expected = model.shap_values(X[:4])
    assert (expected.feature_names, expected.output_names) == (list(X), [0, 1, 2])
    other = X[:4].assign(extra="unused").iloc[:, ::-1]
    for rows in (other, pl.from_pandas(other), other.to_dict("records")):
        found = model.shap_values(rows)
        assert found.feature_names == list(other)
        assert_array_equal(found.values[:, :0:-1], expected.values)
        assert not found.values[:, 0].any()
    pairs = model.shap_interaction_values(other).values
    assert_array_equal(pairs[:, :0:-1, :0:-1], model.shap_interaction_values(X[:4]).values)


def test_data_holds_the_users_values(model):
    rows = X[100:160].assign(town=["new", *X["town"][101:160]])
    data = model.shap_values(rows).data
    pd.testing.assert_frame_equal(data.astype(rows.dtypes), rows, check_categorical=False)
    assert model.shap_values(rows.iloc[0].to_dict()).data["town"].tolist() == ["new"]


@pytest.mark.parametrize("rows", [-2, slice(1, 4), [3, 0], np.arange(5) > 2])
def test_some_rows_of_a_result_are_the_result_for_those_rows(model, rows):
    frame = X[100:105].assign(town=["new", "oslo", None, "newer", "lima"])
    found = model.shap_values(frame, offset=np.arange(15).reshape(5, 3))[rows]
    rows = np.atleast_1d(np.arange(5)[rows])
    expected = model.shap_values(frame.iloc[rows], offset=np.arange(15).reshape(5, 3)[rows])
    assert found.shape == (len(rows), 6, 3)
    assert_allclose(found.values, expected.values, rtol=0, atol=1e-14)
    assert_array_equal(found.base_values, expected.base_values)
    pd.testing.assert_frame_equal(found.data, expected.data)


def test_a_refit_is_explained_anew_and_frees_the_old_model():
    model = fitted("regression", X, Y)
    assert_adds_up(model, X[:5])
    old = weakref.ref(model_of(model))
    assert_adds_up(model.fit(X, -Y), X[:5])
    gc.collect()
    assert old() is None


def test_bad_input_is_refused_as_predict_refuses_it(model):
    with pytest.raises(ValueError, match=r"lacks columns .*'town'"):
        model.shap_values(X.drop(columns="town"))
    with pytest.raises(NotFittedError):
        estimator_for().shap_values(X)


def test_dask_collections_are_refused_and_not_gathered(model):
    import dask.array as da
    import dask.dataframe as dd

    for rows in (dd.from_pandas(X, 2), da.zeros((4, 6))):
        for method in (model.apply, model.drift):
            with pytest.raises(TypeError, match=r"X is a Dask collection.*X\.compute\(\)"):
                method(rows)
