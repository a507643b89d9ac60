"""`drift` sees real changes, and raises no alarm for rows that are like those of the fit."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import gbtrees

QUICK = {"n_bags": 2, "n_estimators": 40}
rng = np.random.default_rng


def words(seed, letters):
    return ["".join(word) for word in rng(seed).choice([*letters], (300, 6))]


def orders(n_rows, seed, vocabulary=None):
    r = rng(seed)
    product = r.integers(0, 1500, n_rows)
    chosen = r.integers(0, 300, (n_rows, 6))
    notes = np.array(vocabulary or words(0, "abcdefghijklm"))[chosen]
    X = pd.DataFrame(r.normal(size=(n_rows, 6))).add_prefix("x")
    X = X.assign(product=[f"k{code}" for code in product], note=list(map(" ".join, notes)))
    return X, X["x0"] + product % 3 + (chosen < 50).sum(axis=1) + r.normal(size=n_rows)


@cache
def fitted():
    return gbtrees.GBTreesRegressor(**QUICK).fit(*orders(4000, seed=0))


@pytest.mark.parametrize("n_rows", [30, 200, 5000])
def test_rows_from_the_same_source_raise_no_alarm(n_rows):
    for seed in range(1, 6):
        found = fitted().drift(orders(n_rows, seed)[0])
        assert found[["drift", "prediction_drift"]].to_numpy().max() < 0.1


def test_the_training_rows_have_not_drifted():
    X = orders(4000, seed=0)[0]
    assert fitted().drift(X)["drift"].max() < 0.02
    assert fitted().drift(orders(1000, seed=1)[0], reference=X)["drift"].max() < 0.02


def test_a_panel_has_not_drifted_from_itself():
    X = pd.DataFrame({"shop": np.tile([f"s{i}" for i in range(50)], 2500)})
    model = gbtrees.GBTreesRegressor(preset="plain", n_estimators=2).fit(X[:5000], range(5000))
    assert model.drift(X, reference=X[:36_500])["drift"].max() < 0.01


def test_new_codes_are_a_large_drift():
    X = orders(500, seed=1)[0]
    found = fitted().drift(X.assign(product="new " + X["product"])).loc["product"]
    assert found["drift"] > 1
    assert found["largest_change"].startswith("unseen levels")


@pytest.mark.parametrize("letters", ["abcdefghijklm", "nopqrstuvwxyz"])
def test_a_new_vocabulary_is_a_large_drift(letters):
    found = fitted().drift(orders(500, seed=1, vocabulary=words(1, letters))[0])
    assert found["drift"]["note"] > 1
    assert found["drift"].drop("note").max() < 0.1


def test_predictions_drift_with_the_columns_that_matter():
    X = orders(1000, seed=1)[0]
    assert fitted().drift(X.assign(x0=X["x0"] + 2))["prediction_drift"].iloc[0] > 0.5
    assert fitted().drift(X.assign(x5=X["x5"] + 2))["prediction_drift"].iloc[0] < 0.1


@pytest.mark.parametrize("time_column", ["auto", None])
def test_the_passing_of_time_is_no_drift_but_its_absence_is(time_column):
    X = pd.DataFrame({"day": pd.date_range("2020", periods=900), "a": rng(0).normal(size=900)})
    model = gbtrees.GBTreesRegressor(time_column=time_column, **QUICK)
    model.fit(X[:600], X["a"][:600] + np.arange(600) / 100)
    found = model.drift(X[600:].assign(a=X["a"] + 1))
    assert list(found.index) == ["a", "day"]
    assert found["drift"]["day"] == 0
    assert model.drift(X[600:].assign(day=pd.NaT))["drift"]["day"] > 1


def test_a_predictor_gives_the_same(tmp_path):
    fitted().save(tmp_path / "m.gbt")
    X = orders(300, seed=1)[0].assign(x0=3.0)
    found = gbtrees.load_predictor(tmp_path / "m.gbt").drift(X.to_dict("records"))
    pd.testing.assert_frame_equal(found, fitted().drift(X))


def test_the_scatter_of_single_members_is_no_drift():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 8))
    y = 0.1 * X[:, 0] + rng.normal(size=6000)  # so faint that members differ as much as rows do
    model = gbtrees.GBTreesRegressor(early_stopping=True, random_state=0).fit(X[:3000], y[:3000])
    assert model.drift(X[3000:])["prediction_drift"].iloc[0] < 0.05
