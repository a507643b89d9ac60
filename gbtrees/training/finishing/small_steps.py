"""The finishing steps that take only a few lines each."""

from dataclasses import replace

import numpy as np

from gbtrees.data.libraries import special
from gbtrees.data.profile import (
    PROFILE_ROWS,
    bin_predictions,
    count_levels,
    hashed_sample,
    learn_profile,
)
from gbtrees.data.slices import mean_over
from gbtrees.model.model import Model
from gbtrees.model.stream import Pace
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import derive_key
from gbtrees.training.blending import HeldOut, predict_sample, to_logits
from gbtrees.training.finishing.step import Finished, Fit
from gbtrees.training.online.error_limits import has_error_limits, learn_error_limits
from gbtrees.training.online.new_trees import growth_of
from gbtrees.training.online.stream_rows import RecentRows, StreamRows

_SHIFT_STEPS = 4096  # a shift is rounded, which hides the last bits that differ between machines


def predict_validation(model: Model, held_out: HeldOut | None, fit: Fit) -> Finished:
    """Take the user's rows to validate on, if there are any, as the held-out rows."""
    if fit.data.validation is None:
        return model, held_out
    return model, predict_sample(model, fit.data.validation, fit.rows)


def add_training_profile(model: Model, held_out: HeldOut | None, fit: Fit) -> Finished:
    """Record how the training rows were spread, for `drift`."""
    rows = fit.data.rows
    sample = rows.sample(PROFILE_ROWS, derive_key(fit.rows.key, "held out")).gather()
    by_part = rows.tables.collect(count_levels)
    level_counts = {j: np.sum([counts[j] for counts in by_part], axis=0) for j in by_part[0]}
    predictions = None
    if held_out is not None:  # those of the training rows would be surer than any later ones
        offsets = held_out.rows.offsets
        predictions = model.task.respond(held_out.raw - (0 if offsets is None else offsets))
    profile = learn_profile(
        sample.table, model.column_gains(), fit.data.counted, predictions, level_counts
    )
    if held_out is not None:
        some = sample.table.take(hashed_sample(len(sample), fit.plan.tuning.samples.tiny))
        fitted = model.task.respond(model.raw(some, None, fit.context.n_threads))
        profile = profile._replace(fitted=bin_predictions(fitted))
    return model.with_same_splits(profile=profile), held_out


def start_stream(model: Model, held_out: HeldOut | None, fit: Fit) -> Finished:
    """Record what ordinary errors and gradients are like, for `partial_fit`.

    Otherwise the first rows of a stream would set their own pace, however wrong they were.
    """
    rows = fit.rows
    sample = held_out
    if sample is None and rows.loss.is_of_rows:  # some training rows stand in
        n_rows = max(len(rows) // 10, rows.tuning.samples.tiny)
        sample = predict_sample(model, fit.data.rows.sample(n_rows, rows.key), rows)
    if sample is not None and rows.loss.is_of_rows and len(sample.rows) >= 3:
        targets = sample.rows.with_targets(rows.loss, rows.link)
        gradients, hessians, _ = targets.derivatives(rows.loss, to_logits(sample, rows))
        n_remembered = rows.tuning.finishing.remembered_rows
        pace = Pace._make(x * n_remembered / len(targets) for x in Pace.of(gradients, hessians))
        model = model.with_learning(pace=pace if np.isfinite(pace).all() else Pace())
        if has_error_limits(rows.loss):
            limits = learn_error_limits(sample.rows.y, sample.raw, rows.loss)
            model = model.with_record(error_limits=limits)
    growth = growth_of(model, rows.tuning.stream, n_rows=len(fit.data.given))
    return model.with_learning(growth=growth), held_out


def keep_stream_rows(model: Model, held_out: HeldOut | None, fit: Fit) -> Finished:
    """Keep the rows of a tiny fit in memory, so that a stream can fit anew once it has more."""
    rows = RecentRows().adding(fit.data.given.gather().recoded(model.schema))
    return model.with_record(stream_rows=StreamRows(rows._replace(n_since_fit=0))), held_out


def correct_bias(model: Model, held_out: HeldOut | None, fit: Fit) -> Finished:
    """Move the base logits, so that the predictions of a log link add up to the targets' total.

    A Tweedie or gamma loss does not balance the two, and early stopping and averaging logarithms
    both leave the predictions short. A gap in the targets counts as 0, as its prediction does.
    """
    data = fit.data.rows
    sample = data.sample(fit.plan.tuning.samples.huge, fit.rows.key).gather()
    raw = model.raw(sample.table, sample.offsets, fit.context.n_threads)
    weights = 1 if sample.weights is None else sample.weights[:, None] / sample.weights.mean()
    is_known = ~np.isnan(sample.y.reshape(raw.shape))
    log_predicted = special.logsumexp(raw, axis=0, b=is_known * weights) - np.log(len(raw))
    actual = [mean_over(data.y.map(_target, k), data.weights) for k in range(raw.shape[1])]
    is_sound = np.greater(actual, 0) & np.isfinite(log_predicted)
    shifts = np.where(is_sound, np.log(np.where(is_sound, actual, 1)) - log_predicted, 0)
    shifts = np.rint(shifts * _SHIFT_STEPS) / _SHIFT_STEPS
    link = model.link._replace(base=(model.link.base + shifts).astype(np.float32))
    if held_out is not None:
        held_out = held_out._replace(raw=held_out.raw + shifts)
    return replace(model, link=link).with_record(training_link=model.link), held_out


def _target(y: Array, k: int) -> Array:
    return np.nan_to_num(y.reshape(len(y), -1)[:, k])
