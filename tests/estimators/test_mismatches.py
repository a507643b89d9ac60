"""Rows and values meet their own: the one right reading is taken, and two are refused."""

import unicodedata

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from inside import model_of
from numpy.testing import assert_allclose, assert_array_equal
from samples import estimator_for, numbers
from sklearn.metrics import r2_score

import gbtrees
from gbtrees import GBTreesClassifier, GBTreesRanker, GBTreesRegressor, GBTreesSurvival

TOWNS = ["Oslo", "São Paulo", "Gießen", "Diyarbakır", "Київ", "new york", "RIGA", "Lima"]  # noqa: RUF001
SPELLINGS = {
    "upper": str.upper,
    "lower": str.lower,
    "title": str.title,
    "padded": lambda text: f"  {text} ",
    "decomposed": lambda text: unicodedata.normalize("NFD", text).upper() + " ",
}
ODD_SPELLINGS = {
    "no-break space": lambda text: text.replace(" ", "\xa0") + "\t",
    "byte-order mark": lambda text: "\ufeff" + text.swapcase(),
}


def towns(names=TOWNS, n_rows=400):
    codes = np.arange(n_rows) % len(names)
    return pd.DataFrame({"town": np.array(names, object)[codes]}), codes.astype(float)


@pytest.mark.parametrize("n_towns", [4, 8])
@pytest.mark.parametrize("spelling", SPELLINGS | ODD_SPELLINGS)
def test_a_level_in_another_spelling_is_that_level(n_towns, spelling):
    X, y = towns(TOWNS[:n_towns])
    other = X.map((SPELLINGS | ODD_SPELLINGS)[spelling])
    model = estimator_for(on_unseen="raise").fit(X, y)
    expected = model.predict(X)
    for rows in (other, other.astype("category"), other.to_dict("records"), pl.from_pandas(other)):
        assert_array_equal(model.predict(rows), expected)
    if spelling in SPELLINGS:
        session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
        assert_array_equal(session.run(None, {"town": other.to_numpy()})[0][:, 0], expected)
        blank = session.run(None, {"town": np.array([[""]], object)})[0][0]
        assert_array_equal(blank, model.predict({"town": None}))
    clean = estimator_for().fit(X, y).partial_fit(X, y)
    assert_array_equal(model.partial_fit(other, y).predict(X), clean.predict(X))


def test_levels_that_differed_by_case_stay_apart_and_a_third_spelling_is_new():
    X, y = towns(["AA", "Aa", "Bb"])
    model = estimator_for(n_estimators=60).fit(X, y)
    assert_allclose(model.predict([["AA"], [" Aa"], ["Bb"]]), [0, 1, 2], atol=0.01)
    assert len(set(model.predict([["aa"], ["BB"], ["unseen"]]))) == 1
    model.partial_fit([["aa"]] * 30, [2.5] * 30)
    assert_allclose(model.predict([["aa"]]), 2.5, atol=0.2)


def test_a_training_row_is_never_refused_for_its_spelling():
    X, y = towns(["AA", "Aa", "Bb"])
    X.loc[0, "town"] = "aa"
    model = estimator_for().fit(X, y)
    assert model.predict(X)[0] == model.predict([["unseen"]])[0]


@pytest.mark.parametrize("decimals", [0, 2, 9])
@pytest.mark.parametrize("how", ["parameter", "dtype"])
def test_measurements_that_are_declared_a_category_are_still_learned(decimals, how):
    X, y = numbers()
    X = pd.DataFrame(X).rename(columns=str)
    X["0"] = (X["0"] * (1e5 if decimals == 0 else 1)).round(decimals)
    declared = ["0"] if how == "parameter" else "auto"
    X = X if how == "parameter" else X.astype({"0": "category"})
    model = estimator_for(categorical_features=declared, n_estimators=60).fit(X[:450], y[:450])
    as_numbers = estimator_for(n_estimators=60).fit(X[:450].astype(float), y[:450])
    assert model.score(X[450:], y[450:]) > as_numbers.score(X[450:].astype(float), y[450:]) - 0.05


def test_codes_and_ids_that_are_numbers_may_be_declared_a_category():
    X, y = numbers()
    X[:, 3], X[:, 4] = np.arange(600) % 30 / 10, np.random.default_rng(1).permutation(600)
    columns = model_of(estimator_for(categorical_features=[3, 4]).fit(X, y)).features.schema.columns
    assert (len(columns[3].levels), columns[4].is_id) == (30, True)


def indexed_rows():
    X, y = numbers(200)
    index = pd.Index([f"row{i}" for i in range(200)])
    ones = pd.Series(1.0, index)
    rest = {"sample_weight": ones, "groups": ones.cumsum() // 4, "offset": ones}
    return {"X": pd.DataFrame(X, index), "y": pd.Series(y, index), **rest}


@pytest.mark.parametrize("name", ["X", "y", "sample_weight", "groups", "offset"])
def test_an_index_in_another_order_is_refused_wherever_rows_are_given(name):
    rows = indexed_rows()
    mixed, model = rows | {name: rows[name][::-1]}, estimator_for().fit(**rows)
    calls = [
        lambda: estimator_for().fit(**mixed),
        lambda: estimator_for().fit(**rows, **{f"{key}_val": a for key, a in mixed.items()}),
        lambda: model.partial_fit(**mixed),
        lambda: model.compress(**mixed),
        lambda: gbtrees.cross_fit(model, **mixed),
    ]
    if name != "groups":
        calls.append(lambda: model.score(**{k: a for k, a in mixed.items() if k != "groups"}))
    if name in ("X", "offset"):
        for method in (model.predict, model.shap_values):
            calls.append(lambda call=method: call(mixed["X"], offset=mixed["offset"]))
    for call in calls:
        with pytest.raises(ValueError, match=f"{name}.* index labels in different orders"):
            call()


def test_other_labels_are_matched_by_position():
    X, y, *_ = indexed_rows().values()
    expected = estimator_for().fit(X, y).predict(X)
    assert_array_equal(estimator_for().fit(X.reset_index(drop=True), y).predict(X), expected)


@pytest.mark.parametrize(
    "kind", [GBTreesRegressor, GBTreesClassifier, GBTreesRanker, GBTreesSurvival]
)
def test_a_model_with_an_offset_is_not_scored_or_trained_without_one(kind, tmp_path):
    X, y = numbers(200)
    y = np.c_[np.ones(200), np.exp(y)] if kind is GBTreesSurvival else (y > 0).astype(int)
    rest = {"groups": np.arange(200) // 10} if kind is GBTreesRanker else {}
    kind(n_estimators=3, scoring=None).fit(X, y, offset=X[:, 4], **rest).save(tmp_path / "m.gbt")
    model = gbtrees.load(tmp_path / "m.gbt").set_params(warm_start=True, n_estimators=4)
    for method in (model.score, model.partial_fit, model.compress, model.fit):
        with pytest.raises(ValueError, match="fitted with an offset"):
            method(X, y, **rest)
    assert np.isfinite(model.partial_fit(X, y, offset=0, **rest).score(X, y, offset=0, **rest))
    assert len(model.predict(X)) == 200


def test_residuals_are_not_drawn_without_the_offset():
    X, y = numbers(200)
    with pytest.raises(ValueError, match="fitted with an offset"):
        estimator_for().fit(X, y, offset=X[:, 4]).plot_residuals(X, y)


@pytest.mark.parametrize("convert", [lambda t: t, pl.from_arrow, lambda t: t.to_batches()[0]])
def test_arrows_copy_of_a_pandas_index_is_not_a_column(convert):
    X, y = numbers(200)
    X = pd.DataFrame(X, np.argsort(np.argsort(y))).rename(columns=str)
    table = pa.Table.from_pandas(X)
    assert "__index_level_0__" in table.column_names
    model = estimator_for().fit(convert(table), y)
    assert list(model.feature_names_in_) == list(X)
    assert_array_equal(model.predict(convert(table)), estimator_for().fit(X, y).predict(X))
    assert model.shap_values(convert(table)).shape == X.shape
    targets = pa.Table.from_pandas(X[["0", "1"]])
    assert estimator_for().fit(X, targets).predict(X).shape == (200, 2)


def test_the_models_own_score_weighs_the_held_out_rows():
    X, y = numbers()
    weights = np.where(X[:, 0] > 1, 50.0, 1.0)
    model = estimator_for(scoring=None).fit(X, y, X_val=X, y_val=y, sample_weight_val=weights)
    expected = r2_score(y, model.predict(X), sample_weight=weights)
    assert_allclose(model.history_["score"][-1], expected, rtol=1e-5)
