"""Learning a model's intervals, sets or survival curves from its held-out rows."""

from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from gbtrees.backends.threads import ThreadBackend
from gbtrees.data.schema import Schema
from gbtrees.features.constraints import Constraints
from gbtrees.features.edges import edges_of
from gbtrees.features.feature_set import FeatureSet
from gbtrees.model.calibration.conformal import Conformal, finite_centres
from gbtrees.model.calibration.margins import Band, Margins, counted_zeros, domain_of
from gbtrees.model.calibration.scores import SetScores
from gbtrees.model.calibration.spread import Spread, spread_inputs, spread_of_roots, spread_schema
from gbtrees.model.calibration.survival import SURVIVAL_CURVES, Baseline
from gbtrees.model.ensemble import Ensemble
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import derive_key
from gbtrees.ops.runtime.threads import parallel_map
from gbtrees.tasks.losses.regression import SquaredError
from gbtrees.tasks.losses.survival import EVENT
from gbtrees.training.blending import HeldOut
from gbtrees.training.config import Context
from gbtrees.training.dataset import Dataset, Part
from gbtrees.training.duplicates import group_copies
from gbtrees.training.feature_search.pilot import add_residuals
from gbtrees.training.finishing.blank_errors import measure_blanks
from gbtrees.training.finishing.shared_errors import median_error, redraw_shared_errors
from gbtrees.training.finishing.step import Finished, Fit
from gbtrees.training.learners.trees import quick_fit
from gbtrees.training.plan import BagSettings
from gbtrees.training.splits import hold_outs
from gbtrees.training.training_set import TrainingSet, fit_link
from gbtrees.training.tuning import CalibrationSettings


def calibrate(model: Model, held_out: HeldOut | None, fit: Fit) -> Finished:
    """Give the model the calibration that its task has."""
    if (time_model := model.task.loss_class.time_model) is not None:
        baseline = _fit_baseline(SURVIVAL_CURVES[time_model], model, held_out, fit)
        return model.with_same_splits(calibration=baseline), held_out
    if held_out is None or not model.task.output.estimates_y or model.task.output.parameter_names:
        return model, held_out
    periods: list[Any] = []
    widening = None
    for period in (held_out, held_out.future):
        if period is None or (centres := finite_centres(period.raw, model.task)) is None:
            break
        part = period.rows.recoded(model.schema)  # which marks every id
        if model.task.classes is not None:
            periods.append(SetScores.of(centres, part.y))
            continue
        strengths = model.column_gains()
        half_errors = _half_errors(part, centres)
        widths = np.ones((1, 1))
        if period.widths is not None and model.forecast is not None:
            widths = period.widths
            widening = period.widening
            strengths[model.forecast.column] = -1  # which keeps the spread from reading the time
            past_errors = _half_errors(held_out.rows, model.task.output.centres(held_out.raw))
            assert period.trial_ids is not None
            half_errors = redraw_shared_errors(
                errors=half_errors / widths,
                trial_ids=period.trial_ids,
                usual=median_error(past_errors) / np.median(widths, axis=0),
                key=fit.rows.key,
            )
        periods.append(_fit_margins(model, part, centres, half_errors, widths, strengths, fit))
    calibration = Conformal(tuple(periods), widening) if periods else None
    return model.with_same_splits(calibration=calibration), held_out


def _half_errors(part: Part, centres: Array) -> Array:
    """Halves cannot overflow."""
    return np.asarray(part.y.reshape(centres.shape) / 2 - centres / 2)


def _fit_baseline(curves: Any, model: Model, held_out: HeldOut | None, fit: Fit) -> Baseline:
    """Return the baseline: from the held-out rows if they have enough events."""
    tuning = fit.plan.tuning
    n_events = 0 if held_out is None else held_out.rows.y[:, EVENT].sum()
    if held_out is None or n_events < tuning.calibration.fewest_held_events:
        part = fit.data.given.sample(tuning.samples.large, fit.rows.key).gather()
        part = part if part.weights is None else part.take(np.flatnonzero(part.weights))
        held_out = HeldOut(part, model.raw(part.table, part.offsets, fit.context.n_threads))
    part = held_out.rows
    weights = np.ones(len(part)) if part.weights is None else part.weights.astype(np.float64)
    return Baseline(curves.of(part.y, held_out.raw[:, 0], weights / weights.mean()))


def _fit_margins(
    model: Model,
    part: Part,
    centres: Array,
    half_errors: Array,
    widths: Array,
    strengths: Array,
    fit: Fit,
) -> Margins:
    """`half_errors` are over the `widths`.

    `strengths` says which columns to prefer as signs of the spread, if they are many.
    """
    y = part.y.reshape(centres.shape)
    is_gap = np.isnan(y)
    half_errors = np.where(is_gap, 0, half_errors)
    units = np.array([_large_error(errors) for errors in half_errors.T])
    with np.errstate(over="ignore"):
        errors = (np.stack([-half_errors, half_errors]) / units).clip(0, 1e100)  # [side, row, k]
    usual = errors.clip(max=1)  # an outlier counts in the ranks, but shapes no interval
    sizes = usual.max(axis=0)
    sizes = np.where(is_gap, sizes.sum(axis=0) / (~is_gap).sum(axis=0).clip(1), sizes)
    spread, spreads = _fit_spread(part, centres, sizes, strengths, fit)
    sides = (usual / spreads).sum(axis=1) / np.count_nonzero(usual, axis=1).clip(1)
    sides = np.where(sides > 0, sides, sides[::-1])
    sides = np.where(sides > 0, sides, 1).clip(1e-100)
    below, above = errors / spreads / sides[:, None]
    scores = above - below
    domain = domain_of(y)

    settings = fit.plan.tuning.calibration
    n_ranges = settings.band_counts[np.searchsorted(settings.band_rows[1:], len(y), "right")]
    edges = np.sort(centres, axis=0)[np.arange(1, n_ranges) * len(y) // n_ranges].T.copy()
    bands = []
    for k, is_known in enumerate(~is_gap.T):
        known_scores = scores[is_known, k]
        is_zero = counted_zeros(y, domain)[is_known, k]
        ranges = edges[k].searchsorted(centres[is_known, k])
        bands.append([Band.of(known_scores, is_zero, thinning=1)])
        for i in range(n_ranges):
            bands[k].append(Band.of(known_scores[ranges == i], is_zero[ranges == i], thinning=2))
    limits = np.finfo(np.float64)
    with np.errstate(over="ignore"):
        sides = (2 * sides * units).clip(limits.smallest_subnormal, limits.max)
        blanks = measure_blanks(model, part, y - centres, spreads * widths, fit)
    return Margins(bands, edges, spread, blanks, sides, domain)


def _large_error(errors: Array) -> float:
    sizes = np.abs(errors[errors != 0])
    return float(np.quantile(sizes, 0.99, method="lower")) if len(sizes) else 1.0


def _fit_spread(
    part: Part, centres: Array, errors: Array, strengths: Array, fit: Fit
) -> tuple[Spread, Array]:
    """Return the spread, and that of each of these rows by the model that did not learn from it."""
    tuning = fit.plan.tuning
    roots = np.sqrt(errors)
    roots /= roots.mean(axis=0).clip(1e-300)
    columns = _choose_columns(part.table.schema, strengths, tuning.calibration)
    schema = spread_schema(part.table.schema, columns, centres.shape[1])
    table = spread_inputs(schema, part.table, columns, centres)
    rows = Part(table, y=roots[:, 0] if roots.shape[1] == 1 else roots, groups=part.groups)
    folds = hold_outs(Dataset.of(rows), derive_key(fit.rows.key, "spread"), tuning)
    if len(rows) < tuning.calibration.fewest_spread_rows or folds.n_places < 2:
        return Spread(columns[:0], ()), np.ones_like(errors)
    halves = [half.join(np.asarray) for half in folds.split(0, n_members=2, fraction=0.5)]
    held_out_roots = np.empty_like(roots)

    def fit_half(half: int) -> Ensemble:
        other = rows.take(halves[1 - half])
        model = _fit_small_model(rows.take(halves[half]), other, fit)
        held_out_roots[halves[1 - half]] = model.raw(other.table)
        return model

    models = parallel_map(fit_half, range(2), fit.context.n_threads)
    return Spread(columns, tuple(models)), spread_of_roots(held_out_roots)


def _fit_small_model(training: Part, held_out: Part, fit: Fit) -> Ensemble:
    tuning = fit.plan.tuning
    parameters = replace(fit.plan.parameters, **tuning.calibration.parameters)
    settings = BagSettings(parameters, tuning.plain_options)
    context = Context(ThreadBackend(), n_threads=1)
    data = group_copies(Dataset.of(training), tuning)
    link = fit_link(data, SquaredError(), fit.rows.key, tuning)
    loss = SquaredError().linked(link)
    rows = TrainingSet(
        data=data.map(Part.with_targets, loss, link),
        loss=loss,
        link=link,
        constraints=Constraints(),
        tuning=tuning,
        key=fit.rows.key,
        max_bins=parameters.max_bins,
        most_threads=1,
    )
    rows = add_residuals(rows, settings, context)
    validation = Dataset.of(held_out.with_targets(loss, link))
    features = FeatureSet.learn(rows)
    # Predictions are no row's own values, and round edges would depend on the target's unit.
    of_predictions = sorted(features.of_values.items())[-len(link.base) :]
    features = features.with_edges(
        {f: edges_of(training.table.column(j).copy(), rows.max_bins) for j, f in of_predictions}
    )
    return quick_fit(rows, features, settings, context, validation).ensemble()


def _choose_columns(schema: Schema, strengths: Array, settings: CalibrationSettings) -> Array:
    ranked = np.argsort(-strengths, kind="stable")[: np.count_nonzero(strengths >= 0)]
    usable = (
        j
        for j in ranked
        if len(schema.columns[j].levels) <= settings.most_levels and not schema.columns[j].is_id
    )
    return np.sort(np.fromiter(islice(usable, settings.most_columns), np.int32))
