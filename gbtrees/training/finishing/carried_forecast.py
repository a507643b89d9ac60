"""The forecast of a warm start on other rows, which may be too few to learn one from.

So the earlier forecast is kept, and learns the new later rows as it would in `partial_fit`.
"""

from dataclasses import replace

import numpy as np

from gbtrees.model.calibration.conformal import Conformal
from gbtrees.model.forecast import Forecast
from gbtrees.model.model import Model
from gbtrees.ops.randomness import derive_key
from gbtrees.training.blending import HeldOut
from gbtrees.training.config import warn_user
from gbtrees.training.dataset import Part
from gbtrees.training.finishing.step import Fit
from gbtrees.training.online.batches import limit_influence, move_stray_times
from gbtrees.training.online.calibration_updates import recalibrate
from gbtrees.training.online.forecast_updates import learn_later_rows
from gbtrees.training.online.leaf_updates import Update
from gbtrees.training.online.learning import Lesson


def carry_forecast(earlier: Model, model: Model, fit: Fit) -> Model:
    """Return `model` with the forecast of the `earlier` one, and its calibration of later rows."""
    assert earlier.forecast is not None
    column = earlier.forecast.column
    if fit.plan.preparation.time_column not in (None, column):
        warn_user(
            f"warm_start on other rows keeps {model.schema.names[column]!r} as the time column. "
            "Fit anew to change it."
        )
    rows = _unlearned_rows(earlier.forecast, fit)
    if rows is not None:
        earlier = _learn(earlier, rows, fit)
    calibration = model.calibration
    if isinstance(calibration, Conformal) and isinstance(earlier.calibration, Conformal):
        periods = (calibration.periods[0], *earlier.calibration.periods[1:])
        calibration = replace(earlier.calibration, periods=periods)
    return model.with_same_splits(forecast=earlier.forecast, calibration=calibration)


def _unlearned_rows(forecast: Forecast, fit: Fit) -> Part | None:
    """Return a sample of the rows that are later than any that the forecast has learned."""
    last = forecast.end if forecast.level is None else max(forecast.end, forecast.level.last)

    def find_later(part: Part) -> np.ndarray:
        times = part.table.column(forecast.column)
        has_weight = True if part.weights is None else part.weights > 0
        return np.flatnonzero((times > last) & np.isfinite(times) & has_weight)

    later = fit.data.given.take(fit.data.given.parts.map(find_later))
    if not len(later):
        return None
    key = derive_key(fit.rows.key, "forecast")
    return later.sample(fit.plan.tuning.forecast.most_rows, key).gather()


def _learn(model: Model, rows: Part, fit: Fit) -> Model:
    tuning = fit.plan.tuning
    n_threads = fit.context.n_threads
    rows = move_stray_times(rows, model.forecast, tuning.dates)
    batch = HeldOut(rows, model.raw(rows.table, rows.offsets, n_threads))
    calibration = recalibrate(model, batch, n_threads)
    model, rows = limit_influence(model, batch, fit.data.target.loss)
    backend = fit.context.backend.for_probes()
    update = Update(
        loss=fit.data.target.loss,
        settings=tuning.stream,
        pace=1.0,
        backend=backend,
        local=backend,
        n_threads=n_threads,
    )
    lesson = Lesson(update, old_schema=model.schema, grows=False, n_new_trees=0)
    model = learn_later_rows(model, rows, lesson, tuning.forecast)[0]
    return model.with_same_splits(calibration=calibration)
