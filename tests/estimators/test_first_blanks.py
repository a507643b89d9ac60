"""A blank in a column that had none in training gets what is expected given the other columns."""

from functools import cache

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from inside import formulas_of, model_of
from numpy.testing import assert_allclose, assert_array_equal
from samples import rmse

import gbtrees
from gbtrees import GBTreesRegressor
from gbtrees.ops.trees.ensemble import FEATURE, left_buckets
from gbtrees.training.finishing import STEPS

RNG = np.random.default_rng(0)
A, B, NOISE = RNG.uniform(1, 10, (3, 2000))
X = pd.DataFrame({"a": A, "b": B, "like_b": B + 0.3 * RNG.normal(size=2000)})
# For each target, the column that is blank and the mean given the others.
CASES = {
    "numerator": (10 * A / B, "a", 55 / B),
    "product": (A * B, "a", 5.5 * B),
    "curve": ((A - 5.5) ** 2 + B, "a", 6.75 + B),
    "step": (10.0 * (A > 7) + B, "a", 10 / 3 + B),
    "twin column": (3 * B + A, "b", 3 * X["like_b"] + A),
}


@cache
def model_for(case):
    return GBTreesRegressor(n_estimators=150).fit(X, CASES[case][0] + NOISE / 10 - 0.55)


@pytest.mark.parametrize("case", CASES)
def test_a_blank_number_gets_the_mean_given_the_rest(case):
    y, column, expected = CASES[case]
    assert rmse(model_for(case).predict(X.assign(**{column: np.nan})), expected) < 0.2 * y.std()


def test_a_blank_divisor_gets_the_mean_of_the_ratio():
    model = GBTreesRegressor(n_estimators=150).fit(X[["a", "b"]], 10 * A / B + NOISE / 10)
    assert rmse(model.predict(X.assign(b=np.nan)), 10 * A * np.mean(1 / B)) < 2.5


def test_a_blank_level_keeps_what_the_other_category_says():
    shop, day = np.random.default_rng(1).integers(12, size=(2, 4000))
    means = np.random.default_rng(2).normal(size=(12, 12)) + np.arange(12) / 3
    frame = pd.DataFrame({"shop": shop, "day": day}).astype(str)
    model = GBTreesRegressor(n_estimators=100).fit(
        frame, means[shop, day] + np.resize(NOISE, 4000) / 10
    )
    assert rmse(model.predict(frame.assign(shop=None)), means.mean(axis=0)[day] + 0.55) < 0.3


@pytest.mark.parametrize("case", ["numerator", "twin column"])
def test_blanks_are_filled_alike_wherever_the_model_goes(case, tmp_path):
    model, rows = model_for(case), X[:200].mask(np.random.default_rng(1).random((200, 3)) < 0.4)
    expected = model.predict(rows)
    model.save(tmp_path / "m.gbt")
    assert_array_equal(gbtrees.load(tmp_path / "m.gbt").predict(rows), expected)
    assert_array_equal(model.predict(rows[:5].to_dict("records")), expected[:5])
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    assert_array_equal(
        session.run(None, {c: rows[[c]].to_numpy() for c in rows})[0][:, 0], expected
    )
    values = model.shap_values(rows)
    assert_allclose(values.base_values + values.values.sum(axis=1), expected, atol=1e-3)


def test_a_donor_does_not_break_a_monotone_constraint():
    model = GBTreesRegressor(monotonic_cst={"like_b": 1}, n_estimators=50).fit(X, A - 3 * B)
    grid = pd.DataFrame({"a": 5.0, "b": np.nan, "like_b": np.linspace(0, 11, 50)})
    assert (np.diff(model.predict(grid)) >= 0).all()


def test_preparing_for_blanks_changes_no_training_row(monkeypatch, tmp_path):
    """No column is blank here, but a text without a number and 0 over 0 make blank features."""
    rng = np.random.default_rng(0)
    top, bottom = rng.integers(0, 30, (2, 2000)) * (rng.random(2000) < 0.9)
    size, is_new = rng.integers(-40, 40, 2000), rng.random(2000) < 0.5
    notes = [
        f"a {'new' if new else 'used'} lamp, mark {'abcdefgh'[i % 8]}{'klmnopq'[i % 7]}"
        + f", size {own}" * int(own > 0)
        for i, (new, own) in enumerate(zip(is_new, size, strict=True))
    ]
    rows = pd.DataFrame({"top": top, "bottom": bottom, "note": notes})
    y = 5 * np.sin(6 * top / (top + bottom + 1e-9)) + 3 * is_new + np.where(size > 0, size / 9, 7)
    GBTreesRegressor(text_features=["note"]).fit(rows, y).save(tmp_path / "model.gbt")
    prepared = gbtrees.load(tmp_path / "model.gbt")
    assert any(" / " in name for name in formulas_of(prepared))

    monkeypatch.setitem(STEPS, "unseen_missing", lambda model, held_out, _: (model, held_out))
    unprepared = GBTreesRegressor(text_features=["note"]).fit(rows, y)
    assert_array_equal(prepared.predict(rows), unprepared.predict(rows))


def test_zero_over_zero_goes_the_way_of_one_over_zero_if_training_never_saw_it():
    rows = np.c_[A, B]
    rows[:50, 1] = 0
    model = GBTreesRegressor().fit(rows, np.sin(5 * np.arctan2(*rows.T)))
    nodes = model_of(model).trees.nodes
    (ratio,) = np.flatnonzero([" / " in name for name in formulas_of(model)])
    blanks_go_left = left_buckets(nodes[nodes[:, FEATURE] == ratio])[:, 0]
    assert len(blanks_go_left) > 100
    assert not blanks_go_left.any()
