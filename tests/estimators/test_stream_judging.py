"""A stream judges its own updates on the batches that follow them."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from inside import assert_same_model
from numpy.testing import assert_allclose
from samples import rmse

from gbtrees import GBTreesClassifier, GBTreesRegressor
from gbtrees.training.config import tuned
from gbtrees.training.online import learning

QUICK = {"n_bags": 2, "n_estimators": 80}
rng = np.random.default_rng


def follow(model, X, y, size):
    """Return the predictions of each batch, made before it was learned."""
    predictions = []
    for start in range(0, len(y), size):
        predictions.append(model.predict(X[start : start + size]))
        model.partial_fit(X[start : start + size], y[start : start + size])
    return np.concatenate(predictions)


def linear(n_rows, sign=1, seed=0):
    X = rng(seed).normal(size=(n_rows, 3))
    return X, sign * X[:, 0] + X[:, 1] + rng(seed + 1).normal(size=n_rows)


@pytest.mark.parametrize("time_column", ["auto", None])
def test_the_shock_of_each_day_is_not_learned(time_column):
    r = rng(0)
    X = pd.DataFrame({"at": pd.date_range("2024", periods=4800, freq="h")})
    X["a"] = r.normal(size=4800)
    y = 2 * X["a"].to_numpy() + 2 * r.normal(size=200).repeat(24) + r.normal(size=4800)
    model = GBTreesRegressor(time_column=time_column, **QUICK).fit(X[:2400], y[:2400])
    frozen = rmse(model.predict(X[2400:]), y[2400:])
    assert rmse(follow(model, X[2400:], y[2400:], 168), y[2400:]) < 1.03 * frozen


def test_updates_that_mislead_give_way_to_the_frozen_leaves():
    X, y = linear(6000)
    model = GBTreesRegressor(**QUICK).fit(X[:2000], y[:2000])
    swings = np.tile([3, -3], 10).repeat(200)
    follow(model, X[2000:], y[2000:] + swings, 200)
    recent = model.stream_[-10:]
    assert recent["frozen_weight"].min() > 0.9
    assert recent["loss"].mean() < 1.02 * recent["frozen_loss"].mean()


def test_an_old_stream_follows_a_change():
    model = GBTreesRegressor(**QUICK).fit(*linear(2000))
    follow(model, *linear(40_000, seed=2), 2000)
    follow(model, *linear(8000, sign=-1, seed=4), 500)
    X, y = linear(2000, sign=-1, seed=6)
    assert rmse(model.predict(X), y) < 1.15


def test_the_level_of_each_series_follows_the_stream():
    day, shop = np.indices((300, 3)).reshape(2, -1)
    X = pd.DataFrame({"day": pd.Timestamp("2023") + pd.to_timedelta(day, "D")})
    X["shop"] = np.array([*"abc"])[shop]
    walks = rng(0).normal(size=(300, 3)).cumsum(axis=0).ravel()
    y = 100 + 30 * shop + walks + 40 * ((shop == 1) & (day > 220))
    model = GBTreesRegressor(**QUICK).fit(X[:600], y[:600])
    assert rmse(follow(model, X[600:], y[600:], 21)[-100:], y[-100:]) < 4


def test_the_log_has_each_batch_as_it_was_predicted():
    X, y = linear(2000)
    model = GBTreesRegressor(**QUICK).fit(X[:1000], y[:1000])
    assert model.stream_.empty
    frozen = model.predict(X[1000:])
    targets = y[1000:] + 2
    errors = pd.DataFrame({"loss": follow(model, X[1000:], targets, 250), "frozen_loss": frozen})
    expected = errors.sub(targets, axis=0).pow(2).groupby(np.arange(1000) // 250).mean() ** 0.5
    assert_allclose(model.stream_[["loss", "frozen_loss"]], expected, rtol=1e-3)
    assert list(model.stream_["rows"]) == [250] * 4
    assert model.fit(X, y).stream_.empty


@pytest.mark.parametrize("is_dated", [False, True])
def test_a_stored_stream_goes_on_alike(is_dated):
    X, y = linear(1600)
    X = pd.DataFrame(X, columns=[*"abc"])
    X = X.assign(day=pd.date_range("2020", periods=1600)) if is_dated else X
    labels = y + np.linspace(0, 2, 1600) > 1
    model = GBTreesClassifier(**QUICK).fit(X[:1000], labels[:1000])
    follow(model, X[1000:1300], labels[1000:1300], 100)
    stored = pickle.loads(pickle.dumps(model))
    for one in (model, stored):
        one.partial_fit(X[1300:], labels[1300:], n_new_trees=0)
    assert_same_model(stored, model)
    pd.testing.assert_frame_equal(stored.stream_, model.stream_)


@tuned(stream={"logged_batches": 20, "most_trees": 50})
def test_a_long_stream_stays_bounded():
    X, y = linear(9000)
    model = GBTreesRegressor(**QUICK).fit(X[:1000], y[:1000])
    n_trees = model.n_trees_
    follow(model, X[1000:], y[1000:] + np.sin(np.arange(8000) / 300) * 4 * X[1000:, 2], 100)
    assert len(model.stream_) == 20
    assert model.n_trees_ <= n_trees + 50


def test_the_plot_draws_both_losses():
    X, y = linear(900)
    model = GBTreesRegressor(**QUICK).fit(X[:600], y[:600])
    with pytest.raises(ValueError, match="no stream yet"):
        copy.copy(model).plot_stream()
    follow(model, X[600:], y[600:], 100)
    lines = {line.get_label(): line.get_ydata() for line in model.plot_stream().lines}
    assert_allclose(lines["updated"], model.stream_["loss"])
    assert_allclose(lines["frozen"], model.stream_["frozen_loss"])


def test_a_forecast_falls_back_on_its_frozen_shape_and_level():
    r = rng(0)
    X = pd.DataFrame({"at": pd.date_range("2024", periods=7200, freq="h")})
    X["a"] = r.normal(size=7200)
    y = 2 * X["a"].to_numpy() + r.normal(size=7200)
    model = GBTreesRegressor(**QUICK).fit(X[:2400], y[:2400])
    frozen = copy.deepcopy(model)
    # Each batch teaches a level and a slope that the next one contradicts.
    swings = np.tile([3, -3], 10).repeat(240) * (1 + X["a"][2400:].to_numpy())
    follow(model, X[2400:], y[2400:] + swings, 240)
    assert rmse(model.predict(X[-240:]), frozen.predict(X[-240:])) < 0.5


def test_the_shape_is_judged_at_the_level_that_was_foreseen(monkeypatch):
    X = pd.DataFrame({"at": pd.date_range("2024", periods=2640, freq="h")})
    X["a"] = rng(0).normal(size=2640)
    y = 2 * X["a"].to_numpy() + rng(1).normal(size=2640).cumsum() / 5
    model = GBTreesRegressor(**QUICK).fit(X[:2400], y[:2400])
    judged = []
    judge = learning.judge_candidates
    monkeypatch.setattr(
        learning, "judge_candidates", lambda *given: judged.append(given[1].y) or judge(*given)
    )
    for jump in (0, 10):
        copy.deepcopy(model).partial_fit(X[2400:], y[2400:] + jump)
    # A level in hindsight would have taken up most of the jump, and differently for each row.
    assert np.ptp(judged[1] - judged[0]) < 1e-3 < (judged[1] - judged[0]).min()
