"""Columns of text and of tags are learned by their words, and go wherever a model goes."""

import pickle
import unicodedata
from functools import cache

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
from inside import blocks_of, model_of, pickled
from numpy.testing import assert_allclose, assert_array_equal

import gbtrees
from gbtrees import GBTreesClassifier, GBTreesRegressor
from gbtrees.features.kinds.statistic import Statistics

QUICK = {"n_bags": 2, "n_estimators": 40}
ODD = ["", " ", "!!!", "LÓVELY  thanks…", "東京 -12.5x", "a" * 900, "broken\nbroken 😀", None]


def reviews(n_rows=900, n_words=9, seed=0):
    rng = np.random.default_rng(seed)
    mood, x = rng.integers(0, 2, n_rows), rng.normal(size=n_rows)
    telling = np.array([["broken", "late", "refund"], ["lovely", "quick", "thanks"]])
    words = [
        rng.permutation([word, *(f"w{k}" for k in rng.integers(0, 300, n_words))])
        for word in telling[mood, rng.integers(0, 3, n_rows)]
    ]
    return pd.DataFrame({"x": x, "note": list(map(" ".join, words))}), 4 * mood + x


def tagged(n_rows=900):
    rng = np.random.default_rng(1)
    tags = [[f"tag {k}" for k in rng.choice(12, rng.integers(0, 6), False)] for _ in range(n_rows)]
    y = np.array([("tag 3" in one) != ("tag 7" in one) for one in tags])
    return pd.DataFrame({"x": rng.normal(size=n_rows), "note": tags}), 4.0 * y


@cache
def fitted(style):
    X, y = tagged() if style == "tags" else reviews(n_words=50 if style == "words" else 9)
    model = GBTreesRegressor(**QUICK).fit(X[:600], y[:600])
    assert texts_of(model)[1].style == style
    return model, X[600:], y[600:]


def texts_of(model):
    return model_of(model).features.schema.texts


every_style = pytest.mark.parametrize("style", ["words", "characters", "tags"])


@every_style
def test_words_are_learned_and_intervals_stay_honest(style):
    model, X, y = fitted(style)
    assert model.score(X, y) > 0.9
    low, high = model.predict_interval(X).T
    assert np.mean((low <= y) & (y <= high)) > 0.84


@every_style
def test_a_row_has_one_prediction_in_any_container_and_after_saving(style, tmp_path):
    model, X, _ = fitted(style)
    expected, rows = model.predict(X), X.to_dict("records")
    assert_array_equal(model.predict(rows), expected)
    assert_array_equal([model.predict(row)[0] for row in rows[:20]], expected[:20])
    assert_array_equal(model.predict(pl.DataFrame(rows)), expected)
    model.save(tmp_path / "m.gbt")
    assert_array_equal(gbtrees.load(tmp_path / "m.gbt").predict(X), expected)


@every_style
def test_onnx_gives_the_same_bits(style):
    model, X, _ = fitted(style)
    notes = [one if isinstance(one, str) else "|".join(sorted(one)) for one in X["note"]] + ODD
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    for own in (notes, [""], [None], ["zzz"]):
        x = np.linspace(-1, 1, len(own))
        (found,) = session.run(None, {"x": x[:, None], "note": np.array(own, object)[:, None]})
        assert_array_equal(found[:, 0], model.predict(pd.DataFrame({"x": x, "note": own})))


@every_style
def test_the_words_of_a_row_share_the_columns_shap_value(style):
    model, X, _ = fitted(style)
    X = pd.concat([X[:50], pd.DataFrame({"x": 0.0, "note": ODD})], ignore_index=True)
    values, words = model.shap_values(X), model.shap_words(X)
    assert_allclose(values.values.sum(axis=1) + values.base_values, model.predict(X), atol=1e-4)
    assert_allclose(words.groupby("row")["value"].sum(), values.values[:, 1], atol=1e-9)
    strongest = words["value"].abs().groupby(words["word"]).sum().idxmax()
    assert strongest in ("tag 3", "tag 7", "broken", "late", "refund", "lovely", "quick", "thanks")


def test_trees_and_plots_name_the_text():
    model, X, _ = fitted("characters")
    assert "text score of note" in set(model.trees_to_dataframe()["feature"])
    labels = {tick.get_text() for tick in model.plot_effect(X, "note").get_yticklabels()}
    assert {"broken", "lovely"} <= labels
    model.plot_shap_summary(X), model.plot_waterfall(X), model.plot_tree()
    assert "1 text" in model._repr_html_()


def test_case_and_accents_make_no_difference():
    model = fitted("characters")[0]
    spellings = [
        "lovely w1",
        " LOVELY,  W1.",
        "lóvely w1",
        unicodedata.normalize("NFD", "lóvely w1"),
    ]
    assert np.ptp(model.predict([{"x": 0, "note": one} for one in spellings])) == 0


@pytest.mark.parametrize("preset", ["auto", "plain"])
def test_a_script_without_spaces_is_learned_for_several_classes(preset):
    rng = np.random.default_rng(2)
    y, filler = rng.integers(0, 3, 900), rng.integers(0x4E00, 0x4F00, (900, 12))
    notes = [
        "".join(map(chr, row[:6])) + ["很好", "太差", "普通"][k] + "".join(map(chr, row[6:]))
        for row, k in zip(filler, y, strict=True)
    ]
    X = pd.DataFrame({"note": notes})
    model = GBTreesClassifier(preset=preset, n_estimators=30).fit(X[:600], y[:600])
    assert model.score(X[600:], y[600:]) > 0.97
    assert model.shap_words(X[:2]).columns.tolist() == ["row", "column", "word", 0, 1, 2]


@pytest.mark.parametrize("n_copies", [1, 3])
def test_scores_are_out_of_fold_so_noise_is_not_memorised(n_copies):
    X, _ = reviews(1200)
    y, rows = np.random.default_rng(3).normal(size=1200), np.tile(np.arange(600), n_copies)
    model = GBTreesRegressor(text_features=["note"], **QUICK).fit(X.iloc[rows], y[rows])
    assert texts_of(model)
    assert model.score(X[600:], y[600:]) > (-0.05 if n_copies == 1 else -0.08)
    low, high = model.predict_interval(X[600:]).T
    assert np.mean((low <= y[600:]) & (y[600:] <= high)) > 0.85


def test_no_stored_token_stands_on_one_row():
    X, y = reviews()
    X.loc[0, "note"] += " zyxxyz Ж"
    model = GBTreesRegressor(text_features=["note"], **QUICK).fit(X, y, np.r_[1e6, np.ones(899)])
    text = texts_of(model)[1]
    assert "Ж" not in text.alphabet
    assert (text.places(text.tokenize(["zyxxyz"]).hashes) < 0).all()
    assert X.loc[1, "note"].encode() not in pickled(model)


def test_text_that_tells_nothing_is_left_out_and_none_finds_none():
    X, y = reviews()
    ids = X.assign(email=[f"user{i * 7919 % 1000}@example.org" for i in range(900)])
    model = GBTreesRegressor(**QUICK).fit(ids, y)
    assert list(texts_of(model)) == [1]
    assert len(model.predict(X)) == 900
    assert not texts_of(GBTreesRegressor(text_features=None, **QUICK).fit(X, y))
    assert not texts_of(GBTreesRegressor(categorical_features=["note"], **QUICK).fit(X, y))


def test_validation_rows_are_scored_by_their_own_words():
    X, y = reviews()
    model = GBTreesRegressor(on_unseen="raise", **QUICK)
    model.fit(X[:600], y[:600], X_val=X[600:], y_val=y[600:])
    assert model.history_["validation"].min() < 0.5


def test_a_warm_start_and_a_resumed_fit_give_the_model_of_one_fit(tmp_path):
    X, y = reviews()
    options = {"preset": "plain", "n_estimators": 12}
    expected = GBTreesRegressor(**options).fit(X, y).predict(X)
    warm = GBTreesRegressor(preset="plain", n_estimators=6, warm_start=True).fit(X, y)
    assert_array_equal(warm.set_params(**options).fit(X, y).predict(X), expected)
    for _ in range(2):
        resumed = GBTreesRegressor(checkpoint_dir=tmp_path, **options).fit(X, y)
        assert_array_equal(resumed.predict(X), expected)


def test_a_stream_follows_a_shift_and_stores_no_text():
    model = pickle.loads(pickle.dumps(fitted("characters")[0]))
    X, y = reviews(1500, seed=4)
    for start in range(0, 1200, 200):
        model.partial_fit(X[start : start + 200], y[start : start + 200] * 1.5)
    assert model.score(X[1200:], y[1200:] * 1.5) > 0.9
    assert not model_of(model).features.schema.columns[1].levels


def test_dask_and_jax_give_the_model_of_one_process():
    dd = pytest.importorskip("dask.dataframe")
    X, y = reviews()
    X["price"] = [f"{one:.2f} kg" for one in abs(y)]
    options = {"preset": "plain", "n_estimators": 5}
    expected = GBTreesRegressor(**options).fit(X[:700], y[:700], X_val=X[700:], y_val=y[700:])
    lazy = [dd.from_pandas(one, 3) for one in (X[:700], pd.Series(y[:700]))]
    model = GBTreesRegressor(cluster=gbtrees.ClusterSpec("CUSTOM", workers=2), **options)
    model.fit(*lazy, X_val=X[700:], y_val=y[700:])
    assert_array_equal(model.predict(X), expected.predict(X))
    assert_allclose(model.history_["validation"], expected.history_["validation"])
    on_devices = GBTreesRegressor(backend="jax", **options).fit(X[:700], y[:700])
    assert_allclose(on_devices.predict(X), expected.predict(X), atol=1e-3)


def test_the_residuals_of_levels_do_not_come_from_their_own_text_score():
    rng = np.random.default_rng(0)
    level, x = rng.integers(0, 300, 3000), rng.normal(size=3000)
    names = [f"{'senior' if i % 2 else 'junior'} clerk of ward {i}" for i in level]
    X = pd.DataFrame({"x": x, "title": names})
    model = GBTreesRegressor(**QUICK).fit(X, 4 * (level % 2) + x + rng.normal(size=3000))
    assert 1 in texts_of(model)
    raw, residual = (one.statistics[-1] for one in blocks_of(model_of(model).features, Statistics))
    assert np.corrcoef(raw, residual)[0, 1] > 0.9
