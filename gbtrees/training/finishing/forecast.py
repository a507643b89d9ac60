"""Giving a model its forecast, which forward splits weigh and calibrate."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gbtrees.data.libraries import optimize
from gbtrees.model.calibration.margins import Widening
from gbtrees.model.forecast import Forecast, LaterRows
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import derive_key
from gbtrees.ops.runtime.threads import parallel_map
from gbtrees.training.blending import HeldOut, to_logits
from gbtrees.training.config import warn_user
from gbtrees.training.dataset import Part, sample_of
from gbtrees.training.finishing.forecaster import Forecaster, Trained
from gbtrees.training.finishing.step import Finished, Fit
from gbtrees.training.forecasting.time_order import forward_splits, main_period

_WEIGHTS = np.linspace(0, 1, 21)  # that the ordinary trees may get


class _Trial(NamedTuple):
    """How both candidates predicted the rows after one origin."""

    rows: Part
    forecast: Forecast
    ordinary: Array
    later: LaterRows

    def predict(self, ordinary_weight: float) -> HeldOut:
        forecast = replace(self.forecast, ordinary_weight=ordinary_weight)
        raw = forecast.blend(self.ordinary.copy(), self.later)
        return HeldOut(self.rows, raw if self.rows.offsets is None else raw + self.rows.offsets)


def add_forecast(model: Model, held_out: HeldOut | None, fit: Fit) -> Finished:
    """Give the model a forecast, and record how such forecasts did, if it has enough times."""
    column = fit.plan.preparation.time_column
    if column is None or fit.rows.has_fixed_features:
        return model, held_out
    tuning = fit.plan.tuning
    rows, end = _dated_rows(fit, column)
    if len(np.unique(rows.table.column(column))) < tuning.dates.fewest_forecast_times:
        warn_user(
            f"The time column {model.schema.names[column]!r} has fewer than "
            f"{tuning.dates.fewest_forecast_times} distinct values, so the model has no forecast. "
            "Later rows are predicted as the latest ones are."
        )
        return model, held_out
    forecaster = Forecaster(model, fit, rows, column)
    trained = forecaster.train(np.arange(len(rows)), n_threads=fit.context.n_threads)
    trials = _try_forward(forecaster, trained, fit)
    weight = _choose_weight(trials, fit)
    forecast = replace(trained.forecast, end=end, ordinary_weight=weight)
    if held_out is not None and trials:
        held_out = held_out._replace(future=_join_trials(trials, forecast, trained, forecaster))
    return model.with_same_splits(forecast=forecast), held_out


def _dated_rows(fit: Fit, column: int) -> tuple[Part, float]:
    """Return a sample of the rows of the main period, and the last time of all of them."""
    data = fit.data.rows
    if fit.rows.data.has_residuals:
        data = data.map(
            lambda part, other: replace(part, residuals=other.residuals), fit.rows.data.parts
        )
    tuning = fit.plan.tuning
    rows = data.sample(tuning.forecast.most_rows, derive_key(fit.rows.key, "forecast")).gather()
    times = rows.table.column(column)
    if not np.isfinite(times).any():
        return rows.take(np.arange(0)), 0.0
    first, last = main_period(times[np.isfinite(times)], tuning.dates)
    is_kept = (first <= times) & (times <= last)
    if rows.weights is not None:
        is_kept &= rows.weights > 0
    limit = last + tuning.dates.stray_gap * (last - first) if len(rows) < len(data) else last

    def last_time(part: Part) -> float:
        times = part.table.column(column)
        return float(times[times <= limit].max(initial=last))

    return rows.take(np.flatnonzero(is_kept)), max(data.parts.collect(last_time))


def _try_forward(forecaster: Forecaster, trained: Trained, fit: Fit) -> list[_Trial]:
    tuning = fit.plan.tuning
    times = forecaster.times

    def some_of(rows: Array, size: int) -> Array:
        return np.asarray(rows[sample_of(len(rows), size, fit.rows.key)])

    def attempt(split: tuple[Array, Array]) -> _Trial:
        earlier = some_of(split[0], tuning.samples.large)
        rows = forecaster.rows.take(some_of(split[1], tuning.samples.small))
        forecast = forecaster.train(earlier, trained.length).forecast
        later = forecast.predict_later(rows.table)
        assert later is not None
        return _Trial(rows, forecast, forecaster.train_ordinary(earlier).raw(rows.table), later)

    splits = forward_splits(times, tuning.forecast.origins, tuning.forecast.reach)
    splits = [split for split in splits if len(np.unique(times[split[0]])) > 1]
    runs_at_once = fit.context.backend.for_probes().trains_members_at_once
    return parallel_map(attempt, splits, fit.context.n_threads if runs_at_once else 1)


def _choose_weight(trials: Sequence[_Trial], fit: Fit) -> float:
    """Return the weight of the ordinary trees: the usual one, unless the trials clearly differ."""
    settings = fit.plan.tuning.forecast
    loss = fit.rows.loss
    if not trials or loss.is_path_dependent:
        return settings.ordinary_weight
    losses = np.zeros((len(trials), len(_WEIGHTS)))
    for trial, trial_losses in zip(trials, losses, strict=True):
        targets = trial.rows.with_targets(loss, fit.rows.link)
        for i, weight in enumerate(_WEIGHTS):
            logits = to_logits(trial.predict(weight), fit.rows)
            mean_loss = targets.derivatives(loss, logits)[2].mean(dtype=float)
            trial_losses[i] = loss.comparable(mean_loss, n_figures=1)
    costs = np.log(np.nan_to_num(losses, nan=1e300).clip(1e-30, 1e300)).mean(axis=0)
    costs += settings.weight_penalty * (_WEIGHTS - settings.ordinary_weight) ** 2
    return round(float(_WEIGHTS[costs.argmin()]), 2)


def _join_trials(
    trials: Sequence[_Trial], forecast: Forecast, trained: Trained, forecaster: Forecaster
) -> HeldOut:
    """Return the trials' rows, as they were predicted, and how wide their errors should be."""
    widening = _fit_widening(forecast, trained, forecaster)
    widths = [
        widening._replace(last=trial.forecast.end).widths(trial.forecast, trial.rows.table)
        for trial in trials
    ]
    return HeldOut(
        rows=Part.joined([trial.rows for trial in trials]),
        raw=np.concatenate([trial.predict(forecast.ordinary_weight).raw for trial in trials]),
        trial_ids=np.repeat(np.arange(len(trials)), [len(trial.rows) for trial in trials]),
        widths=np.concatenate(widths),
        widening=widening.inflated(forecaster.settings.unforeseen_factor),
    )


def _fit_widening(forecast: Forecast, trained: Trained, forecaster: Forecaster) -> Widening:
    """Fit a parabola to the variance that the level adds with the horizon, over that of a row."""
    span = float(np.ptp(forecaster.times))
    shares = np.linspace(0, 1, 17)[1:] * 2 * forecaster.settings.reach  # of the span
    growth = forecaster.settings.least_widening * shares
    if trained.fitted_level is not None:
        steps = shares * span / trained.fitted_level.level.step
        variances = sum(part.unforeseen_variances(steps) for part in trained.fitted_level.dynamics)
        growth += variances / forecaster.row_variance(trained)
    linear, quadratic = optimize.nnls(np.c_[shares, shares**2], growth.clip(max=1e12))[0]
    return Widening(forecast.end, span, float(np.float32(linear)), float(np.float32(quadratic)))
