"""Learning a model's calibration from held-out rows, and keeping it up to date in a stream."""

from dataclasses import fields, replace
from itertools import islice
from typing import Any

import numpy as np

from gbtrees.backends.threads import ThreadBackend
from gbtrees.data.schema import Schema
from gbtrees.features.constraints import Constraints
from gbtrees.model.calibration.conformal import Conformal
from gbtrees.model.calibration.margins import Band, Margins, Widening, domain_of
from gbtrees.model.calibration.scores import Scores, SetScores
from gbtrees.model.calibration.spread import (
    Spread,
    predict_roots,
    spread_inputs,
    spread_of_roots,
    spread_schema,
)
from gbtrees.model.calibration.survival import SURVIVAL_CURVES, Baseline
from gbtrees.model.model import Calibration, Model
from gbtrees.model.parameters import AUTO, Parameters
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import derive_key
from gbtrees.ops.runtime.threads import parallel_map
from gbtrees.tasks.losses.regression import SquaredError
from gbtrees.tasks.losses.survival import EVENT
from gbtrees.tasks.task import Task
from gbtrees.training.dataset import TINY_ROWS, Dataset
from gbtrees.training.fit import fit
from gbtrees.training.folds import Splitter
from gbtrees.training.held_out import HeldOut
from gbtrees.training.job import Job
from gbtrees.training.sliced_dataset import SlicedDataset

_BAND_COUNTS = {4_000: 10, 500: 5, 300: 3}  # from so many rows


_MAX_COLUMNS = 16
_MAX_LEVELS = 1000  # a level's statistics would be stored, but rest on a row or two
_PARAMETERS = replace(
    Parameters(**{field.name: AUTO for field in fields(Parameters)}),
    preset="plain",
    n_estimators=12,
    learning_rate=0.35,
    max_depth=4,
    min_samples_leaf=40,
    l2_regularization=60.0,
    max_bins=32,
    early_stopping=True,
    n_iter_no_change=3,
)


_BASELINE_ROWS = 50_000
_FEWEST_HELD_EVENTS = 100


def calibrate(model: Model, rows: SlicedDataset, held_out: HeldOut | None, n_threads: int) -> Model:
    """Return `model`, which was trained on `rows`, with the calibration that its task has."""
    if (time_model := model.task.loss_class.time_model) is not None:
        curves = SURVIVAL_CURVES[time_model]
        return model.annotated(
            calibration=_survival_curves(curves, model, rows, held_out, n_threads)
        )
    if not model.task.output.estimates_y:
        return model
    periods: list[Any] = []
    widening = None
    for own in (held_out, held_out and held_out.future):
        if own is None or (predictions := _finite_predictions(own, model.task)) is None:
            break
        data = own.data.recoded(model.schema)  # which marks every id
        if model.task.classes is not None:
            periods.append(SetScores.of(predictions, data.y))
            continue
        strengths, widths = model.column_gains(), np.ones((1, 1))
        if own.horizons is not None and model.forecast is not None:
            errors = np.nan_to_num(data.y.reshape(predictions.shape) / 2 - predictions / 2)
            widening = Widening.of(model.forecast.end, own.horizons, errors)
            widths = widening.widths(own.horizons)
            strengths[model.forecast.column] = -1  # which keeps the spread from reading the time
        periods.append(
            calibrate_margins(data, predictions, strengths, model.record.seed, n_threads, widths)
        )
    return model.annotated(calibration=Conformal(tuple(periods), widening) if periods else None)


def recalibrated(model: Model, batch: HeldOut, n_threads: int) -> Calibration | None:
    """Return the calibration of `model` after a stream's `batch`, as `model` predicted it."""
    calibration, data = model.calibration, batch.data
    if isinstance(calibration, Baseline):
        weights = np.ones(len(data)) if data.weights is None else data.weights
        return Baseline(
            calibration.curves.updated(data.y, batch.raw[:, 0], weights / model.record.mean_weight)
        )
    if (
        not isinstance(calibration, Conformal)
        or (predictions := _finite_predictions(batch, model.task)) is None
    ):
        return calibration
    return calibration.updated(model, data.table, data.y, predictions, n_threads)


def _survival_curves(
    curves: Any, model: Model, rows: SlicedDataset, held_out: HeldOut | None, n_threads: int
) -> Baseline:
    """Return the baseline: from held-out rows if they have enough events."""
    if held_out is None or held_out.data.y[:, EVENT].sum() < _FEWEST_HELD_EVENTS:
        data = rows.sample(_BASELINE_ROWS, model.record.seed).gather()
        data = data if data.weights is None else data.take(np.flatnonzero(data.weights))
        held_out = HeldOut(data, model.raw(data.table, data.offsets, n_threads))
    data, raw = held_out[:2]
    weights = np.ones(len(data)) if data.weights is None else data.weights.astype(np.float64)
    return Baseline(curves.of(data.y, raw[:, 0], weights / weights.mean()))


def _finite_predictions(rows: HeldOut, task: Task) -> Array | None:
    if not len(rows.data):
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        predictions = task.output.centres(rows.raw)
    return predictions if np.isfinite(predictions).all() else None


def calibrate_margins(
    data: Dataset, predictions: Array, strengths: Array, key: int, n_threads: int, widths: Any = 1.0
) -> Margins:
    """`strengths` says which columns to prefer as signs of the spread, if they are many."""
    y = data.y.reshape(predictions.shape)
    halves = (y / 2 - predictions / 2) / widths  # which cannot overflow
    is_gap = np.isnan(y)
    halves[is_gap] = 0
    units = np.array([_large_error(column) for column in halves.T])
    with np.errstate(over="ignore"):
        errors = (np.stack([-halves, halves]) / units).clip(0, 1e100)  # [side, row, output]
    usual = errors.clip(max=1)  # an outlier counts in the ranks, but shapes no interval
    sizes = usual.max(axis=0)
    sizes = np.where(is_gap, sizes.sum(axis=0) / (~is_gap).sum(axis=0).clip(1), sizes)
    spread, spreads = fit_spread(data, predictions, sizes, strengths, key, n_threads)
    sides = (usual / spreads).sum(axis=1) / np.count_nonzero(usual, axis=1).clip(1)
    sides = np.where(sides > 0, sides, sides[::-1])
    sides = np.where(sides > 0, sides, 1).clip(1e-100)
    scores = errors / spreads / sides[:, None]
    n_ranges = next((count for least, count in _BAND_COUNTS.items() if len(y) >= least), 1)
    edges = np.sort(predictions, axis=0)[np.arange(1, n_ranges) * len(y) // n_ranges].T.copy()
    bands = []
    for k, own in enumerate(np.moveaxis(scores, 2, 0)):
        known = ~is_gap[:, k]
        places, is_zero = edges[k].searchsorted(predictions[known, k]), y[known, k] == 0
        own = own[:, known]
        ranges = (_band(own[:, places == i], is_zero[places == i], 2) for i in range(n_ranges))
        bands.append([_band(own, is_zero, 1), *ranges])
    limits = np.finfo(np.float64)
    with np.errstate(over="ignore"):
        sides = (2 * sides * units).clip(limits.smallest_subnormal, limits.max)
    return Margins(bands, edges, spread, sides, domain_of(y))


def _band(scores: Array, is_zero: Array, thinning: int) -> Band:
    above = Scores.of(scores[1] if is_zero.any() else scores[1, :0], thinning)
    return Band(
        Scores.of(scores.max(axis=0), thinning), above, is_zero.sum() / max(len(is_zero), 1)
    )


def _large_error(errors: Array) -> float:
    sizes = np.abs(errors[errors != 0])
    return float(np.quantile(sizes, 0.99, method="lower")) if len(sizes) else 1.0


def fit_spread(
    data: Dataset, predictions: Array, errors: Array, strengths: Array, key: int, n_threads: int
) -> tuple[Spread, Array]:
    """Return the spread, and that of each of these rows by the model that did not learn from it."""
    roots, columns = np.sqrt(errors), _choose_columns(data.table.schema, strengths)
    roots /= roots.mean(axis=0).clip(1e-300)
    targets = roots[:, 0] if roots.shape[1] == 1 else roots
    schema = spread_schema(data.table.schema, columns, predictions.shape[1])
    rows = Dataset(
        spread_inputs(schema, data.table, columns, predictions), targets, groups=data.groups
    )
    places = Splitter(SlicedDataset.of(rows)).hold_outs(derive_key(key, "spread"))
    if len(rows) < TINY_ROWS or places.n_places < 2:
        return Spread(columns[:0], ()), np.ones_like(errors)
    halves = [half.join(np.asarray) for half in places.split(0, 2, 0.5)]
    job = Job(SquaredError(), _PARAMETERS, Constraints(), key, n_threads=1, backend=ThreadBackend())
    held_out = np.empty_like(roots)

    def train(half: int) -> Model:
        other = rows.take(halves[1 - half])
        model = fit(rows.take(halves[half]), other, job)[0]
        held_out[halves[1 - half]] = predict_roots(model, other.table, 1)
        return model

    return Spread(columns, tuple(parallel_map(train, range(2), n_threads))), spread_of_roots(
        held_out
    )


def _choose_columns(schema: Schema, strengths: Array) -> Array:
    order = np.argsort(-strengths, kind="stable")[: np.count_nonzero(strengths >= 0)]
    columns = schema.columns
    usable = (j for j in order if len(columns[j].levels) <= _MAX_LEVELS and not columns[j].is_id)
    return np.sort(np.fromiter(islice(usable, _MAX_COLUMNS), np.int32))
