"""Rows in time order: later rows get a forecast, and earlier ones lose nothing by it."""

import copy
import pickle
from functools import cache

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss, root_mean_squared_error

import gbtrees
from gbtrees import GBTreesClassifier, GBTreesRanker, GBTreesRegressor, GBTreesSurvival
from gbtrees.cli.main import main

QUICK = {"n_bags": 2, "n_estimators": 60}
rng = np.random.default_rng


def shops(n_days=480, seed=0):
    """Six shops, of which some grow and some shrink. The last quarter of the days is the future."""
    day, shop = np.repeat(np.arange(n_days), 6), np.tile(np.arange(6), n_days)
    X = pd.DataFrame({"day": pd.Timestamp("2022") + pd.to_timedelta(day, "D")})
    X = X.assign(shop=np.array([*"bcdefg"])[shop], x=rng(seed).normal(size=len(day)))
    y = 100 + 20 * shop + (shop - 1) * 0.05 * day + 5 * X["x"] + 8 * (day % 7 > 4)
    return X, (y + rng(seed + 1).normal(size=len(day))).to_numpy(), day < 360


@cache
def fitted():
    X, y, is_past = shops()
    return GBTreesRegressor(**QUICK).fit(X[is_past], y[is_past]), X, y, is_past


def test_each_series_goes_on_at_its_own_slope():
    model, X, y, is_past = fitted()
    assert root_mean_squared_error(y[~is_past], model.predict(X[~is_past])) < 2
    facts = model.forecast_
    assert (model.time_column_, facts["series"], facts["end"]) == (
        "day",
        ["shop"],
        X["day"][is_past].max(),
    )
    assert facts["slope"] == pytest.approx(0.075, rel=0.05)
    assert "orders the rows" in model._repr_html_()


def test_rows_within_the_period_get_what_they_would_without_a_forecast():
    model, X, y, is_past = fitted()
    X, y = X[is_past], y[is_past]
    unordered = GBTreesRegressor(time_column=None, **QUICK).fit(X, y)
    assert unordered.time_column_ is unordered.forecast_ is None
    blanks = X[:50].assign(day=pd.NaT)
    for rows in (X, blanks):
        assert_array_equal(model.predict(rows), unordered.predict(rows))
    assert_array_equal(model.predict_interval(X), unordered.predict_interval(X))
    assert_allclose(model.feature_importances_, unordered.feature_importances_)
    assert_allclose(
        model.shap_values(X[:50]).values, unordered.shap_values(X[:50]).values, atol=1e-4
    )


def test_intervals_cover_the_future_and_widen_with_the_distance():
    model, X, y, is_past = fitted()
    low, high = model.predict_interval(X[~is_past]).T
    assert np.mean((low <= y[~is_past]) & (y[~is_past] <= high)) > 0.85
    assert (high - low)[-60:].mean() > 1.1 * (high - low)[:60].mean()


def test_the_forecast_is_saved_explained_staged_and_exported(tmp_path):
    model, X, _, _ = fitted()
    X = X[::7].assign(shop=lambda X: X["shop"].replace("c", "new"))
    expected = model.predict(X)
    model.save(tmp_path / "m.gbt")
    loaded = gbtrees.load(tmp_path / "m.gbt")
    assert_array_equal(loaded.predict_interval(X), model.predict_interval(X))
    assert_array_equal([loaded.predict(row)[0] for row in X[-9:].to_dict("records")], expected[-9:])
    assert_array_equal([*model.staged_predict(X)][-1], expected)
    for result in (model.shap_values(X), model.shap_interaction_values(X)):
        totals = result.values.reshape(len(X), -1).sum(axis=1) + result.base_values
        assert_allclose(totals, expected, atol=1e-3)
    assert_allclose(
        model.importances("shap", X)[X.columns], abs(model.shap_values(X).values).mean(0)
    )
    inputs = {
        "day": (X["day"] - pd.Timestamp(0)).dt.total_seconds(),
        "x": X["x"],
        "shop": X["shop"].astype(object),
    }
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    (found,) = session.run(None, {name: one.to_numpy()[:, None] for name, one in inputs.items()})
    assert_allclose(found[:, 0], expected, atol=1e-3)
    model.plot_learning_curve(), model.plot_tree(), model.plot_effect(X, "day")
    many = pd.concat([X] * 12)
    assert_allclose(loaded.set_params(backend="jax").predict(many), model.predict(many), atol=1e-3)


def test_a_stream_keeps_the_model_current_and_learns_a_new_series():
    model, X, y, is_past = fitted()
    model, later = copy.copy(model), np.flatnonzero(~is_past)
    X, y = X.assign(shop=X["shop"].replace("b", "a")), y + 15
    for rows in np.array_split(later[:-60], 20):
        model.partial_fit(X.iloc[rows], y[rows])
    is_known = X["shop"][-60:] != "a"
    assert root_mean_squared_error(y[-60:][is_known], model.predict(X[-60:][is_known])) < 6
    assert model.compress(X, y).score(X[-60:], y[-60:]) > 0.9


def test_a_warm_start_or_a_checkpoint_gives_the_model_of_one_fit(tmp_path):
    X, y, is_past = shops()
    options = {"preset": "plain", "time_column": "day", "n_estimators": 20}
    rows = X[is_past], y[is_past]
    expected = GBTreesRegressor(**options).fit(*rows).predict(X)
    warm = GBTreesRegressor(**options | {"n_estimators": 9}, warm_start=True).fit(*rows)
    assert_array_equal(warm.set_params(**options).fit(*rows).predict(X), expected)
    for _ in range(2):
        resumed = GBTreesRegressor(checkpoint_dir=tmp_path, **options).fit(*rows)
        assert_array_equal(resumed.predict(X), expected)
    with pytest.warns(UserWarning, match="what partial_fit has learned of later rows is lost"):
        warm.partial_fit(X[~is_past], y[~is_past]).fit(*rows)


@pytest.mark.filterwarnings("ignore:warm_start got other rows")
@pytest.mark.parametrize(("first", "last"), [(360, 362), (360, 420), (0, 420), (100, 200)])
def test_a_warm_start_on_other_rows_keeps_the_forecast(first, last):
    model, X, y, _ = fitted()
    rows = slice(6 * first, 6 * last)
    warm = copy.deepcopy(model).set_params(warm_start=True, n_estimators=70).fit(X[rows], y[rows])
    warm = pickle.loads(pickle.dumps(warm))
    future = slice(6 * 420, None)
    before = root_mean_squared_error(y[future], model.predict(X[future]))
    assert root_mean_squared_error(y[future], warm.predict(X[future])) < 1.2 * before
    lower, upper = warm.predict_interval(X[future]).T
    assert np.mean((lower <= y[future]) & (y[future] <= upper)) > 0.8
    warm.set_params(time_column=None, n_estimators=80).fit(X[rows], y[rows])
    assert warm.forecast_ is None


@pytest.mark.parametrize("n_days", [1, 5])
def test_an_update_of_a_few_days_does_not_spoil_the_far_forecast(n_days):
    model, X, y, _ = fitted()
    days = slice(6 * 360, 6 * (360 + n_days))
    updated = copy.deepcopy(model).partial_fit(X[days], y[days])
    assert root_mean_squared_error(y[-360:], updated.predict(X[-360:])) < 2.5


@pytest.mark.filterwarnings("ignore:warm_start got other rows")
@pytest.mark.parametrize("method", ["partial_fit", "fit"])
def test_a_mistyped_year_in_new_rows_does_not_move_the_forecast(method):
    model, X, y, _ = fitted()
    typed = X[2160:2400].copy()
    typed.loc[2200, "day"] = pd.Timestamp("2032-01-01")
    updated = copy.deepcopy(model).set_params(warm_start=True, n_estimators=70)
    getattr(updated, method)(typed, y[2160:2400])
    assert root_mean_squared_error(y[2400:], updated.predict(X[2400:])) < 3


@pytest.mark.filterwarnings("ignore:warm_start got other rows")
def test_a_warm_start_on_other_rows_says_that_it_keeps_the_time_column():
    model, X, y, _ = fitted()
    warm = copy.deepcopy(model).set_params(warm_start=True, n_estimators=70, time_column="x")
    with pytest.warns(UserWarning, match="keeps 'day' as the time column"):
        assert warm.fit(X[2160:], y[2160:]).time_column_ == "day"


def test_a_warm_start_follows_the_level_of_its_later_rows():
    model, X, y, _ = fitted()
    warm = copy.deepcopy(model).set_params(warm_start=True, n_estimators=70)
    with pytest.warns(UserWarning, match="other rows"):
        warm.fit(X[2160:2520], y[2160:2520] + 30)
    assert np.mean(warm.predict(X[2520:2640]) - y[2520:2640]) > 15


def test_a_named_column_of_a_few_years_gives_a_forecast():
    year = np.repeat(np.arange(2020, 2026), 50)
    X = pd.DataFrame({"year": year, "x": rng(0).normal(size=len(year))})
    y = 10.0 * (year - 2020) + X["x"]
    model = GBTreesRegressor(time_column="year", **QUICK).fit(X[:250], y[:250])
    assert model.time_column_ == "year"
    assert model.predict(X[250:]).mean() > 44  # the last year had 40
    with pytest.warns(UserWarning, match="'year' has fewer than 3 distinct values"):
        assert model.fit(X[:100], y[:100]).time_column_ is None


def test_intervals_leave_room_for_a_rise_after_trials_that_all_fell():
    day = np.arange(1000)
    X = pd.DataFrame({"day": pd.Timestamp("2020") + pd.to_timedelta(day, "D")})
    y = rng(0).normal(size=1000) - 30 * np.digitize(day, [480, 600, 720])
    model = GBTreesRegressor(**QUICK).fit(X[:800], y[:800])
    lower, upper = model.predict_interval(X[900:]).T
    centres = model.predict(X[900:])
    assert 0.6 < np.mean(upper - centres) / np.mean(centres - lower) < 1.6


def test_a_cluster_gives_the_model_of_one_process():
    dd = pytest.importorskip("dask.dataframe")
    X, y, is_past = shops()
    X["day"] = X["day"].dt.tz_localize("Asia/Tokyo")
    options = {"preset": "plain", "time_column": "day", "n_estimators": 5}
    lazy = [dd.from_pandas(one, 3) for one in (X[is_past], pd.Series(y[is_past]))]
    model = GBTreesRegressor(cluster=gbtrees.ClusterSpec("CUSTOM", workers=2), **options).fit(*lazy)
    assert_array_equal(
        model.predict(X), GBTreesRegressor(**options).fit(X[is_past], y[is_past]).predict(X)
    )


@pytest.mark.parametrize("loss", ["poisson", "absolute_error"])
def test_a_trend_is_carried_under_other_losses_and_by_a_number(loss):
    step = np.arange(1200)
    X = pd.DataFrame({"step": step})
    mean = np.exp(3 + step / 400) if loss == "poisson" else 50 + step
    model = GBTreesRegressor(loss=loss, time_column="step", **QUICK)
    model.fit(X[:1000], rng(0).poisson(mean)[:1000])
    # The last level alone is 15% short or more. These rows end on a dip, which costs 7.6%.
    assert_allclose(model.predict(X[-20:]), mean[-20:], rtol=0.08)


def test_every_task_takes_dated_rows():
    X, y, _ = shops(120)
    outcome = np.rec.fromarrays([y > 110, y], names="event,time")
    for model, target, more in [
        (GBTreesClassifier(**QUICK), np.digitize(y, [130, 170]), {}),
        (GBTreesRegressor(**QUICK), np.c_[y, -y], {}),
        (GBTreesRegressor(loss="quantile", quantile=[0.1, 0.9], **QUICK), y, {}),
        (GBTreesRegressor(loss=lambda y, raw: (raw - y, np.ones_like(raw)), **QUICK), y, {}),
        (GBTreesRanker(**QUICK), np.digitize(y, [130, 170]), {"groups": np.arange(720) // 6}),
        (GBTreesSurvival(**QUICK), outcome, {}),
    ]:
        model.fit(X[:600], target[:600], **{name: own[:600] for name, own in more.items()})
        assert model.time_column_ == "day"
        later, earlier = (
            np.reshape(model.predict(X[rows]), (120, -1))[:, 0]
            for rows in (slice(600, None), slice(480, 600))
        )
        assert np.corrcoef(later, earlier)[0, 1] > 0.7


def test_a_combination_that_had_no_rows_is_told_from_its_levels():
    month, a, b = np.indices((60, 4, 4)).reshape(3, -1)
    X = pd.DataFrame({"month": pd.date_range("2015", periods=60, freq="MS")[month]})
    X, y = X.assign(a=pd.Categorical(a), b=pd.Categorical(b)), 10 * a + 7 * b + 0.5 * month
    is_new = (a == 3) & (b == 3)
    model = GBTreesRegressor(**QUICK).fit(X[~is_new & (month < 48)], y[~is_new & (month < 48)])
    is_next = is_new & (month >= 48) & (month < 54)
    assert_allclose(model.predict(X[is_next]), y[is_next], atol=2)  # a level adds 7 or 10


def test_a_year_of_growth_does_not_wrap_around():
    day = pd.date_range("2023", "2024-01-31").repeat(3)
    y = 0.3 * (day - day[0]).days.to_numpy() + 3 * rng(0).normal(size=len(day))
    X, is_past = pd.DataFrame({"day": day}), day.year == 2023
    model = GBTreesRegressor(**QUICK).fit(X[is_past], y[is_past])
    assert model.predict(X[~is_past]).mean() == pytest.approx(y[~is_past].mean(), abs=3)


def test_labels_that_overlap_give_honest_probabilities_and_sets():
    moves, signal = pd.Series(rng(2).normal(size=2200)), rng(3).normal(size=2200)
    X = pd.DataFrame({"slow": moves.rolling(50).mean(), "signal": signal})
    X = X.assign(day=pd.date_range("2012", periods=2200))[100:2100]
    y = (moves.rolling(20).sum().shift(-20) + 2.5 * signal > 0)[100:2100].to_numpy(int)
    model = GBTreesClassifier(n_bags=2).fit(X[:1400], y[:1400])
    assert log_loss(y[1400:], model.predict_proba(X[1400:])) < 0.68
    assert model.predict_set(X[1400:])[np.arange(600), y[1400:]].mean() > 0.78


def test_the_date_of_the_row_is_told_from_an_attribute():
    r = rng(4)
    when = pd.Timestamp("2023") + pd.to_timedelta(r.integers(0, 700, 600), "D")
    long_ago = pd.Timestamp("1950") + pd.to_timedelta(r.integers(0, 20_000, 600), "D")
    X, y = pd.DataFrame({"a": long_ago, "last_login": when[::-1], "b": when}), r.normal(size=600)
    assert GBTreesRegressor(n_estimators=2).fit(X, y).time_column_ == "b"
    assert GBTreesRegressor(n_estimators=2).fit(X.drop(columns="b"), y).time_column_ is None
    assert GBTreesRegressor(preset="plain").fit(X, y).time_column_ is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"time_column": "when"}, "time_column names 'when'"),
        ({"time_column": "shop"}, "neither dates nor numbers"),
        ({"time_column": "day", "interaction_cst": "pairwise"}, "cannot go with interaction_cst"),
    ],
)
def test_a_time_column_that_cannot_serve_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        GBTreesRegressor(**options).fit(*shops(30)[:2])


@cache
def forward_folds():
    X, y, _ = shops(120)
    model = GBTreesRegressor(n_bags=1, n_estimators=10)
    return X, gbtrees.cross_fit(model, X[::-1], y[::-1], cv="forward")


def test_a_number_of_folds_predicts_every_dated_row():
    X, y, _ = shops(60)
    folds = gbtrees.cross_fit(GBTreesRegressor(n_bags=1, n_estimators=10), X, y, cv=3)
    assert np.isfinite(folds.oof_predictions).all()
    assert folds.by_horizon is None


def test_forward_folds_test_on_later_rows():
    X, folds = forward_folds()
    assert [model.forecast_["end"] for model in folds.models] == [*X["day"][119:600:120]]
    assert_array_equal(np.isnan(folds.oof_predictions[::-1]), np.arange(720) < 120)


def test_forward_folds_report_their_errors_by_horizon():
    _, folds = forward_folds()
    errors = (folds.oof_predictions[::-1] - shops(120)[1])[120:].reshape(5, 4, 30)
    assert folds.by_horizon.index.days.tolist() == [5, 10, 15, 20]
    assert_allclose(folds.by_horizon["rmse"], np.sqrt((errors**2).mean(axis=(0, 2))))


def test_the_errors_by_horizon_are_saved(tmp_path):
    _, folds = forward_folds()
    folds.save(tmp_path / "folds.gbt")
    pd.testing.assert_frame_equal(gbtrees.load(tmp_path / "folds.gbt").by_horizon, folds.by_horizon)


def test_forward_folds_need_a_time_column():
    with pytest.raises(ValueError, match="needs a column of X that orders the rows"):
        gbtrees.cross_fit(GBTreesRegressor(), np.eye(9), np.arange(9), cv="forward")


def test_the_command_says_which_column_orders_the_rows(tmp_path, capsys):
    X, y, _ = shops(60)
    X.assign(y=y).to_csv(tmp_path / "d.csv", index=False)
    path = str(tmp_path / "m.gbt")
    main(
        [
            "train",
            str(tmp_path / "d.csv"),
            "--target",
            "y",
            "--model",
            path,
            "--set",
            "n_estimators=5",
        ]
    )
    main(["info", path])
    assert all("Column 'day' orders the rows" in text for text in capsys.readouterr())


HOURS = pd.date_range("2024-01-01", "2024-04-28", freq="h", tz="America/New_York")
IS_OPEN = 1.0 * ((HOURS.hour >= 9) & (HOURS.hour < 17))


@pytest.mark.parametrize("as_text", [False, True])
def test_office_hours_hold_after_the_clocks_change(as_text):
    X = pd.DataFrame({"at": HOURS.astype(str) if as_text else HOURS})
    model = GBTreesRegressor(**QUICK).fit(X[:1400], IS_OPEN[:1400])
    expected = model.predict(X)
    assert_allclose(expected, IS_OPEN, atol=0.1)
    forms = [HOURS, HOURS.tz_localize(None), HOURS.astype(str), HOURS.to_pydatetime()]
    for form in forms + [HOURS.tz_convert("UTC"), HOURS.tz_convert("Asia/Tokyo").astype(str)] * (
        not as_text
    ):
        assert_array_equal(model.predict(pd.DataFrame({"at": form})), expected)
        assert_array_equal(model.predict([{"at": one} for one in form[-30:]]), expected[-30:])
    assert_array_equal(model.predict(pl.from_pandas(pd.DataFrame({"at": HOURS}))), expected)
    if not as_text:
        session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
        (found,) = session.run(None, {"at": HOURS.as_unit("s").asi8.astype(float)[:, None]})
        assert_allclose(found[:, 0], expected, atol=1e-6)
