"""Ordered classes: ``loss="ordinal"`` and ``scoring="kappa"``."""

from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from export_runs import run_c, run_sql
from numpy.testing import assert_array_equal
from onnx_runs import run_onnx
from sklearn.metrics import cohen_kappa_score, log_loss

import gbtrees
from gbtrees import GBTreesClassifier, GBTreesRegressor
from gbtrees.cli.main import main
from gbtrees.tasks.kappa import kappa

ORDER = ["poor", "fair", "good", "very good", "excellent"]
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(5000, 4)), columns=list("abcd"))
RANKS = np.digitize(X["a"] + X["b"].abs() + RNG.logistic(size=5000), [-2, 0, 2, 4])
GRADES = pd.Series(pd.Categorical.from_codes(RANKS, ORDER, ordered=True))
FIT = slice(1000)
NEW = slice(1000, None)


def quick(**options):
    settings = {"loss": "ordinal", "n_bags": 3, "derived_features": False, "random_state": 0}
    return GBTreesClassifier(n_jobs=1, **settings | options)


@cache
def fitted(**options):
    return quick(**options).fit(X[FIT], GRADES[FIT])


def new_kappa(model):
    labels = model.predict(X[NEW])
    return cohen_kappa_score(GRADES[NEW], labels, labels=ORDER, weights="quadratic")


def test_the_classes_stay_sorted():
    assert fitted().classes_.tolist() == sorted(ORDER)


def test_the_order_lowers_the_log_loss():
    ordinal, unordered = (
        log_loss(GRADES[NEW].astype(str), model.predict_proba(X[NEW]))
        for model in (fitted(), fitted(loss="log_loss"))
    )
    assert ordinal < 0.995 * unordered


@pytest.mark.parametrize("loss", ["ordinal", "log_loss"])
def test_stopping_on_kappa_raises_it(loss):
    assert new_kappa(fitted(loss=loss, scoring="kappa")) > new_kappa(fitted(loss=loss)) + 0.05


@pytest.mark.parametrize(
    "y",
    [
        GRADES[FIT].array,
        GRADES[FIT].cat.set_categories(["none", *ORDER]),
        pl.Series(GRADES[FIT].tolist(), dtype=pl.Enum(ORDER)),
        pa.array(GRADES[FIT]),
    ],
    ids=["Categorical", "unused level", "polars", "arrow"],
)
def test_each_kind_of_ordered_category_gives_the_order(y):
    found = quick().fit(X[FIT], y).predict_proba(X[:20])
    assert_array_equal(found, fitted().predict_proba(X[:20]))


def test_numbers_give_the_order():
    model = quick(scoring="kappa").fit(X[FIT], 10 * RANKS[FIT] - 20)
    found = kappa(RANKS[NEW], model.predict(X[NEW]) / 10 + 2)
    assert found == pytest.approx(new_kappa(fitted(scoring="kappa")), abs=0.03)


def test_kappa_is_scikit_learns():
    weights = RNG.random(len(RANKS))
    other = (RANKS + RNG.integers(0, 3, len(RANKS))).clip(max=4)
    expected = cohen_kappa_score(RANKS, other, weights="quadratic", sample_weight=weights)
    assert kappa(RANKS, other, weights) == pytest.approx(expected)


def test_two_classes_are_plain_log_loss():
    ordinal, plain = (
        quick(loss=loss).fit(X[FIT], RANKS[FIT] > 2) for loss in ("ordinal", "log_loss")
    )
    assert_array_equal(ordinal.predict_proba(X[:20]), plain.predict_proba(X[:20]))


def test_every_route_uses_the_cut_points(tmp_path):
    model = fitted(scoring="kappa")
    rows = X[:100]
    expected = model.predict(rows)
    assert (expected != model.classes_[model.predict_proba(rows).argmax(axis=1)]).any()
    model.save(tmp_path / "model.gbt")
    assert_array_equal(gbtrees.load_predictor(tmp_path / "model.gbt").predict(rows), expected)
    assert_array_equal(run_onnx(model.to_onnx(), rows)[0], expected)
    assert_array_equal(run_sql(model, rows, "duckdb")["prediction"], expected)
    assert_array_equal(model.classes_[np.ravel(run_c(model, rows)[0]).astype(int)], expected)


def test_a_stream_keeps_the_order_and_the_cut_points():
    def streamed(**options):
        model = quick(**options).fit(X[:500], GRADES[:500])
        return model.partial_fit(X[500:1000], GRADES[500:1000].astype(str))

    assert new_kappa(streamed(scoring="kappa")) > new_kappa(streamed()) + 0.015


def test_cross_fit_keeps_the_order_and_the_cut_points():
    folds = gbtrees.cross_fit(quick(scoring="kappa"), X[FIT], GRADES[FIT], cv=2, scoring="kappa")
    assert new_kappa(folds) > new_kappa(fitted()) + 0.03
    assert folds.scores.mean() == pytest.approx(new_kappa(folds), abs=0.08)


def test_the_command_takes_the_order_of_text_labels(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    X[FIT].assign(grade=GRADES).to_csv("rows.csv", index=False)
    train = "train rows.csv --target grade --model m.gbt --set loss=ordinal --set scoring=kappa"
    assert main([*train.split(), "--class-order", ",".join(ORDER[1:])]) != 0
    assert "--class-order lacks 'poor'" in capsys.readouterr().err
    assert main([*train.split(), "--class-order", ", ".join(ORDER)]) == 0
    assert new_kappa(gbtrees.load("m.gbt")) > new_kappa(fitted()) + 0.03
    assert main(["evaluate", "m.gbt", "rows.csv"]) == 0
    assert "kappa" in capsys.readouterr().out


def test_a_target_with_no_order_is_refused():
    for y in (GRADES.astype(str), GRADES.cat.as_unordered()):
        with pytest.raises(ValueError, match="need the order of the classes, but y holds text"):
            quick().fit(X, y)
    with pytest.raises(ValueError, match="loss='ordinal' takes one column of labels"):
        quick().fit(X, X > 0)
    with pytest.raises(ValueError, match='scoring="kappa" is for a GBTreesClassifier'):
        GBTreesRegressor(scoring="kappa").fit(X, RANKS)
