"""Situations in which a forecast must do what anyone would expect of it."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_runs import run_onnx
from samples import rmse

from gbtrees import GBTreesRegressor

DAYS = np.arange(600)
END = 500
rng = np.random.default_rng


def dated(n_series=1, **columns):
    return pd.DataFrame({"date": pd.date_range("2020", periods=600).repeat(n_series), **columns})


def fit_past(X, y, **options):
    n_past = len(X) * END // len(DAYS)
    return GBTreesRegressor(n_bags=2, **options).fit(X[:n_past], y[:n_past])


def forecast_of(X, y, **options):
    return fit_past(X, y, **options).predict(X[len(X) * END // len(DAYS) :])


def noise(size, seed=0):
    return rng(seed).normal(0, size, len(DAYS))


@pytest.mark.parametrize("start", [100, -20])
def test_a_recent_step_is_kept(start):
    y = start + 50 * (DAYS >= 450) + noise(4)
    assert forecast_of(dated(), y).mean() == pytest.approx(start + 50, abs=12)


def test_noise_gets_no_trend():
    assert_allclose(forecast_of(dated(), 100 + noise(4)), 100, atol=2)


def test_a_season_is_not_taken_for_growth():
    season = 100 + 40 * np.sin(2 * np.pi * DAYS / 365.25)
    assert rmse(forecast_of(dated(), season + noise(4)), season[END:]) < 10


def test_a_yearly_holiday_is_forecast():
    dates = pd.date_range("2020", "2023-12-31")
    is_holiday = (dates.month == 8) & (dates.day <= 14)
    y = 100 - 40 * is_holiday + rng(0).normal(0, 2, len(dates))
    X = pd.DataFrame({"date": dates})
    is_past = dates.year < 2023
    forecast = GBTreesRegressor(n_bags=2).fit(X[is_past], y[is_past]).predict(X)
    assert forecast[is_holiday & ~is_past].mean() == pytest.approx(60, abs=6)


@pytest.mark.parametrize("seed", range(3))
def test_an_effect_that_steps_of_the_level_cannot_tell_does_not_run_away(seed):
    """A step holds several days, whose mean snow says little of what one hour's snow does."""
    hours = np.arange(20_000)
    random = rng(seed)
    is_bleak = random.random(400).repeat(50) < 0.1
    snow = is_bleak * (random.random(len(hours)) < 0.05) * random.uniform(1, 13, len(hours))
    y = np.where(is_bleak, 30, 100) * np.exp(-snow / 13) * random.gamma(8, 1 / 8, len(hours))
    X = pd.DataFrame({"date": pd.date_range("2020", periods=len(hours), freq="h"), "snow": snow})
    effects = GBTreesRegressor(n_bags=2).fit(X, y)._model.forecast.level.effects
    heights = np.interp([1, 13], effects.knots[0], effects.heights[0, :, 0])
    assert -5 < heights[1] - heights[0] < 0  # it is -1, but snow also marks the bleak days


def test_dwindling_sales_do_not_go_negative():
    y = rng(0).poisson(np.maximum(200 * (1 - DAYS / 520), 1))
    forecast = forecast_of(dated(), y)
    assert forecast.min() >= 0
    assert forecast.max() < 20


def test_closed_days_stay_at_zero_while_open_ones_grow():
    is_open = DAYS % 7 < 6
    y = is_open * (500 + DAYS + noise(20))
    forecast = forecast_of(dated(open=is_open), y)
    assert_allclose(forecast, is_open[END:] * (500 + DAYS[END:]), rtol=0.06, atol=25)


def test_a_price_that_has_stopped_moving_stays():
    y = 100 + np.cumsum((0.2 + noise(1)) * (DAYS < 380))
    assert_allclose(forecast_of(dated(), y), y[-1], rtol=0.04)


@cache
def lagged(shift):
    walk = shift + np.cumsum(0.3 + rng(0).normal(size=601))
    X = dated(yesterday=walk[:-1])
    return fit_past(X, walk[1:]), X[END:], walk[1 + END :]


@pytest.mark.parametrize("shift", [100, -100])
def test_a_lag_is_followed_beyond_its_training_range(shift):
    model, X, y = lagged(shift)
    assert rmse(model.predict(X), y) < 2


@pytest.mark.parametrize("shift", [100, -100])
def test_the_curve_of_a_lag_is_exported(shift):
    model, X, _ = lagged(shift)
    X = X[:4].assign(yesterday=[np.nan, -1e9, 1e9, shift + 30])
    assert_allclose(run_onnx(model.to_onnx(), X)[0][:, 0], model.predict(X), rtol=1e-6)


def test_the_curve_of_a_lag_is_credited_to_it():
    model, X, _ = lagged(100)
    sizes = abs(model.shap_values(X).values).mean(axis=0)
    assert sizes[1] > 5 * sizes[0]


def test_a_mistyped_year_does_not_end_the_training_period():
    X = dated()
    X.loc[200, "date"] = pd.Timestamp("2099-05-15")
    assert fit_past(X, DAYS + noise(4)).forecast_["end"] == X["date"][END - 1]


def test_a_mistyped_target_does_not_throw_the_level():
    y = 100 + 0.1 * DAYS + noise(4) + 1e5 * (DAYS == 480)
    assert_allclose(forecast_of(dated(), y, loss="absolute_error"), 100 + 0.1 * DAYS[END:], atol=10)


@pytest.mark.parametrize("name", ["airborne_date", "last_day", "birth_date"])
def test_a_name_never_overrules_the_order_of_the_rows(name):
    X = dated().rename(columns={"date": name})
    assert fit_past(X, DAYS, n_estimators=2).time_column_ == name


def test_a_monotone_constraint_holds_on_later_rows():
    grade = np.tile(np.arange(4), 600)
    y = np.array([0, 20, 14, 40])[grade] + 0.1 * DAYS.repeat(4) + rng(0).normal(size=2400)
    forecast = forecast_of(dated(4, grade=grade), y, monotonic_cst={"grade": 1}, n_estimators=60)
    assert np.diff(forecast.reshape(-1, 4)).min() > -1e-4


@cache
def shops():
    """Their sizes lie 300-fold apart. The last opens ten days before the end."""
    shop = np.tile(np.arange(6), 600)
    day = DAYS.repeat(6)
    means = np.geomspace(900, 3, 6)[shop] * (1 + day / 1000) * (1 + 0.5 * (day % 7 > 4))
    means[shop == 5] *= 100
    X = dated(6, shop=np.array([*"abcdef"])[shop])
    is_trained = (day < END) & ((shop < 5) | (day >= END - 10))
    model = GBTreesRegressor(n_bags=2).fit(X[is_trained], rng(0).poisson(means)[is_trained])
    return model, X[day >= END], means[day >= END]


def test_series_of_any_size_or_age_share_a_shape():
    model, X, means = shops()
    assert_allclose(model.predict(X), means, rtol=0.2)


def test_a_new_series_gets_a_typical_level():
    model, X, means = shops()
    forecast = model.predict(X.assign(shop="new"))
    assert means.min() < forecast.min() < forecast.max() < means.max()


def test_the_intervals_of_a_series_are_in_proportion_to_it():
    model, X, _ = shops()
    widths = np.diff(model.predict_interval(X))[:, 0]
    assert widths[X["shop"] == "a"].mean() > 5 * widths[X["shop"] == "e"].mean()


def test_a_rows_forecast_does_not_depend_on_its_batch():
    model, X, _ = shops()
    assert_array_equal([model.predict(X[i : i + 1])[0] for i in range(20)], model.predict(X)[:20])


@pytest.mark.parametrize("background_shift", [0, -300])
def test_shap_values_against_a_background_add_up(background_shift):
    model, X, _ = shops()
    background = X[:7].assign(date=X["date"][:7] + pd.Timedelta(days=background_shift))
    result = model.shap_values(X[-9:], background=background)
    assert_allclose(result.base_values, model.predict(background).mean())
    assert_allclose(result.base_values + result.values.sum(axis=1), model.predict(X[-9:]))


def test_the_intervals_of_a_random_walk_widen_as_its_errors_do():
    model = fit_past(dated(), np.cumsum(noise(1)))
    widths = np.diff(model.predict_interval(dated()[END:]))[:, 0]
    assert 2.5 < widths[-1] / widths[3] < 9  # the root of 100 / 4, and a possible slope


def test_a_blank_column_counts_as_what_is_usual_in_its_own_series():
    sizes = np.tile([1, 2, 4, 8, 200], len(DAYS))
    visitors = sizes * rng(0).lognormal(5, 0.3, len(sizes))
    X = dated(5, shop=sizes.astype(str), visitors=visitors)
    y = visitors * rng(1).lognormal(0, 0.05, len(sizes))
    model = fit_past(X, y)
    later = X[END * 5 :].assign(visitors=np.nan)
    forecast = model._model.forecast.predict_later(model._reader().read(later, model._model.schema))
    assert_allclose(forecast.raw.reshape(-1, 5).mean(axis=0), y.reshape(-1, 5).mean(axis=0), 0.25)
    assert_allclose(run_onnx(model.to_onnx(), later)[0].ravel(), model.predict(later), rtol=1e-5)
