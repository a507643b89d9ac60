"""A model stores nothing that stands on a single row."""

import json
import re

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from inside import blocks_of, model_of, pickled, table_of, uncompressed
from numpy.testing import assert_allclose, assert_array_equal
from samples import KEEPING_EVERY_FAMILY, PRESETS, estimator_for, rmse

import gbtrees
from gbtrees import GBTreesClassifier, GBTreesRegressor
from gbtrees.features.kinds.statistic import Statistics
from gbtrees.training.config import tuned


def people(n_rows=600, seed=0):
    """Each has an address of their own. A tenth live in a town of their own."""
    rng = np.random.default_rng(seed)
    town = np.where(np.arange(n_rows) % 10, rng.integers(0, 12, n_rows), -1)
    names = [f"town{t}" if t >= 0 else f"secret-town-{seed}-{i}" for i, t in enumerate(town)]
    X = pd.DataFrame({"email": [f"secret{seed}-{i}@example.com" for i in range(n_rows)]})
    X = X.assign(town=names, age=rng.uniform(20, 65, n_rows))
    return X, X["age"] / 10 + town % 3 + 0.1 * rng.normal(size=n_rows)


def stored_bytes(model, folder):
    model.save(folder / "model.gbt")
    graph = model.to_onnx().SerializeToString()
    return uncompressed((folder / "model.gbt").read_bytes()) + pickled(model) + graph


def schema_of(model):
    return model_of(model).features.schema


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("n_rows", [15, 600])
@pytest.mark.parametrize("weight", [None, 3, 500.5])
def test_no_stored_form_names_a_single_row(preset, n_rows, weight, tmp_path):
    model = estimator_for(preset=preset, checkpoint_dir=tmp_path).fit(*people(n_rows), weight)
    for _ in range(2):  # a second epoch repeats the rows, which are still single
        model.partial_fit(*people(40, seed=1), sample_weight=weight)
    checkpoint = uncompressed((tmp_path / "checkpoint.gbt").read_bytes())
    assert b"secret" not in stored_bytes(model, tmp_path) + checkpoint
    assert n_rows < 20 or b"town7" in checkpoint


@pytest.mark.parametrize("second_weight", [0, 1e-6])
def test_a_weightless_second_row_does_not_support_a_level(second_weight):
    X, y = people()
    X.loc[[0, 10], "town"], X.loc[[20, 30], "town"] = "secret", "shared"
    weights = np.where(X.index == 10, second_weight, 1)
    levels = schema_of(estimator_for().fit(X, y, weights)).columns[1].levels
    assert "shared" in levels and "secret" not in levels


def test_a_heavy_class_does_not_get_its_levels_pooled():
    X = pd.DataFrame({"shop": [f"s{i // 2}" for i in range(200)]})
    model = estimator_for("binary", class_weight={1: 1e5}).fit(X, np.arange(200) == 7)
    assert len(schema_of(model).columns[0].levels) == 100


def test_every_stored_statistic_has_two_rows_also_after_updates():
    rng = np.random.default_rng(0)
    codes = rng.geometric(0.25, (2, 3300))
    X = pd.DataFrame({"a": codes[0], "b": codes[1]}).astype(str)
    X.loc[5, "a"] = None
    y = np.random.default_rng(1).normal(size=(99, 99))[codes[0], codes[1]]
    with tuned(probes=KEEPING_EVERY_FAMILY):
        model = GBTreesRegressor(n_estimators=20).fit(X[:3000], y[:3000])
    for start in range(3000, 3300, 30):
        model.partial_fit(X[start : start + 30], y[start : start + 30])
    features = model_of(model).features
    assert (0, 1) in [tuple(sorted(encoder.columns)) for encoder in blocks_of(features, Statistics)]
    table = table_of(model, X).block(slice(None))
    for encoder in blocks_of(features, Statistics):
        keys = encoder.codes(features.schema).T
        rows = table[list(encoder.columns)].T
        # The key of a blank that was never seen stands for all of that column's levels.
        covers = (keys == -1) & ~(rows == -1).any(axis=0)
        n_rows = np.array(
            [((rows == k) | c).all(1).sum() for k, c in zip(keys, covers, strict=True)]
        )
        differs = (encoder.statistics[:, :-1] != encoder.statistics[:, -1:]).any(axis=0)
        assert n_rows[differs | (encoder.counts > 0)].min() >= 2


@pytest.mark.parametrize("preset", PRESETS)
def test_a_column_of_ids_changes_nothing(preset):
    X, y = people()
    without = estimator_for(preset=preset).fit(X[["town", "age"]], y)
    assert_array_equal(estimator_for(preset=preset).fit(X, y).predict(X), without.predict(X))


def test_ids_are_needed_by_no_method(tmp_path):
    X, y = people()
    GBTreesRegressor(n_estimators=20).fit(X, y).save(tmp_path / "m.gbt")
    model, rest = gbtrees.load(tmp_path / "m.gbt"), X[["age", "town"]]
    expected = model.predict(X)
    for rows in (rest, rest.to_dict("records"), list(rest.itertuples(index=False))):
        assert_array_equal(model.predict(rows), expected)
    assert_array_equal(model.predict_interval(rest), model.predict_interval(X))
    values = model.shap_values(rest)
    assert values.feature_names == list(values.data) == ["age", "town"]
    assert_array_equal(values.values, model.shap_values(X).values[:, [2, 1]])
    assert model.shap_values(rest.iloc[0].to_dict()).shape == (1, 2)
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    inputs = {name: rest[[name]].to_numpy() for name in rest}
    assert_array_equal(session.run(None, inputs)[0][:, 0], expected)
    model.partial_fit(rest, y)
    with pytest.raises(ValueError, match=r"lacks columns .* \['age'\]"):
        model.predict(rest[["town"]])


def test_ids_are_not_reported_as_unseen_but_pooled_levels_are():
    X, y = people()
    model = estimator_for(on_unseen="raise").fit(X, y)
    assert len(model.predict(people(seed=1)[0][1:10])) == 9
    with pytest.raises(ValueError, match=r"'town'.*only one row"):
        model.predict(X)


def test_whether_a_row_has_an_id_at_all_is_still_learned():
    X, y = people()
    has_cabin = np.arange(len(X)) % 3 == 0
    X["email"] = X["email"].where(has_cabin)
    model = estimator_for(n_estimators=100).fit(X, y + 5 * has_cabin)
    assert rmse(model.predict(X), y + 5 * has_cabin) < 0.3
    assert not schema_of(model).columns[0].levels


def test_pooled_levels_teach_what_a_new_level_is_like():
    model = estimator_for(n_estimators=100).fit(*people())
    X, y = people(seed=1)
    assert rmse(model.predict(X[::10]), y[::10]) < 0.3


@pytest.mark.parametrize("n_rows", [5, 40])
def test_a_table_of_nothing_but_ids_is_refused(n_rows):
    X, y = people(n_rows)
    with pytest.raises(ValueError, match="nothing but ids"):
        GBTreesRegressor().fit(X[["email"]], y, sample_weight=500)


def test_a_stream_of_ids_does_not_grow_the_model():
    model = estimator_for().fit(*people())
    n_trees = model.n_trees_
    sizes = [len(pickled(model.partial_fit(*people(2000, seed)))) for seed in range(1, 9)]
    assert model.n_trees_ == n_trees and sizes[-1] - sizes[1] < 400  # the log's lines
    assert sum(map(len, model_of(model).record.stream_rows.waiting.values())) == 2 * 1000


@pytest.mark.parametrize("extra", [{}, {"groups": [7], "sample_weight": [2.0], "offset": 0}])
def test_a_level_that_arrives_one_row_at_a_time_is_learned_from_its_second(extra):
    model = estimator_for(n_estimators=60).fit(*people())
    rows = [{"town": "new", "age": age} for age in np.linspace(30, 50, 12)]
    model.partial_fit(rows[0], [rows[0]["age"] / 10 + 4], **extra)
    assert "new" not in schema_of(model).columns[1].levels
    for row in rows[1:]:
        model.partial_fit(row, [row["age"] / 10 + 4])
        assert "new" in schema_of(model).columns[1].levels
    assert_allclose(model.predict({"town": "new", "age": 40}), 8, atol=0.4)


def test_held_out_rows_learn_no_more_from_a_single_row_than_new_rows_do():
    rng = np.random.default_rng(0)
    users, effects = rng.integers(0, 3000, 8000), 3 * rng.normal(size=3000)
    X = pd.DataFrame({"user": users.astype(str)})
    y = effects[users] + 0.3 * rng.normal(size=8000)
    low, high = GBTreesRegressor().fit(X[:4000], y[:4000]).predict_interval(X[4000:]).T
    assert np.mean((low <= y[4000:]) & (y[4000:] <= high)) > 0.85  # or else 0.77


def test_a_classifier_leaves_ids_out_too(tmp_path):
    X, y = people()
    model = GBTreesClassifier(n_estimators=20).fit(X, y > 5)
    assert b"secret" not in stored_bytes(model, tmp_path)
    assert model.score(X[["town", "age"]], y > 5) > 0.9


def salaries():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"salary": np.sort(rng.uniform(20_000, 200_000, 201)).round(2)})
    return X, X["salary"] / 7 + rng.normal(0, 100, 201)


def stored_numbers(model):
    header, arrays = model_of(model).to_data()
    in_header = re.findall(r"\d+\.\d+", json.dumps(header))
    floats = [array.ravel() for array in arrays.values() if array.dtype.kind == "f"]
    return np.concatenate([np.array(in_header, float), *floats])


@pytest.mark.parametrize("preset", PRESETS)
def test_edges_do_not_give_back_the_values_between_them(preset):
    X, y = salaries()
    edges = model_of(estimator_for(preset=preset).fit(X, y)).features.edges_of(0)
    values = X["salary"].to_numpy()
    assert len(np.unique(edges.searchsorted(values))) > 180
    # From midpoints, whoever knew one salary could work out the next.
    assert np.mean(abs(2 * edges - values[:-1] - values[1:]) < 0.5) < 0.05


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "quantile", "cox"])
def test_no_stored_number_is_the_value_of_a_single_row(loss):
    X, y = salaries()
    if loss == "cox":
        events = np.rec.fromarrays([np.ones(len(y), bool), y], names=["event", "time"])
        model = gbtrees.GBTreesSurvival(n_estimators=5).fit(X, events)
    else:
        model = GBTreesRegressor(loss=loss, n_estimators=5).fit(X, y)
    assert not np.isclose(stored_numbers(model)[:, None], np.r_[X["salary"], y], rtol=1e-7).any()


@pytest.mark.parametrize("shift", [1e5, -1e5])
def test_the_edge_before_a_new_range_does_not_give_back_its_nearest_value(shift):
    pay = np.random.default_rng(0).uniform(2e4, 5e4, size=(600, 1))
    pay[300:] += shift
    model = estimator_for().fit(pay[:300], pay[:300, 0])
    features = model_of(model.partial_fit(pay[300:], pay[300:, 0], n_new_trees=5)).features
    old, new = features.edges_of(0), features.edges_of(1)
    mirrored = 2 * new[[0, -1]] - old[[-1, 0]]
    assert abs(mirrored[:, None] - pay[300:, 0]).min() > 1e-3


def test_a_report_does_not_show_the_extremes_of_single_rows():
    X, y = salaries()
    X["born"] = pd.Timestamp("1951-03-17") + pd.to_timedelta(np.arange(201) * 53 % 201 * 90, "D")
    page = estimator_for().fit(X, y).report(X).html
    assert "1951-03-17" not in page
    assert f"{X['salary'].max() // 10:.0f}" not in page.replace(",", "")


def test_a_stored_stream_does_not_give_away_the_error_of_a_single_row(tmp_path):
    X, y = people()
    model = GBTreesRegressor(preset="plain", n_estimators=5).fit(X[:500], y[:500])
    model.partial_fit(X[500:599], y[500:599]).partial_fit(X[599:], y[599:])
    model.save(tmp_path / "model.gbt")

    losses = ["loss", "frozen_loss"]
    stored = gbtrees.load(tmp_path / "model.gbt").stream_[losses]
    assert stored.iloc[1].isna().all()
    assert_array_equal(stored.iloc[0], model.stream_[losses].iloc[0])
    assert model.stream_[losses].notna().all(axis=None)
