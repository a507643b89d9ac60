"""Scores with their uncertainty, and the segments of the rows on which a model does worst."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from gbtrees.data.inputs.targets import read_numbers, read_survival
from gbtrees.data.schema import MISSING
from gbtrees.data.table import Table
from gbtrees.data.units import decode, value_text
from gbtrees.explain.subject import Subject
from gbtrees.ops.arrays import Array
from gbtrees.tasks.losses.ranking import ndcg
from gbtrees.tasks.losses.survival import concordance

N_RESAMPLES = 200
CLEAR_EXCESS = 3.0  # standard errors

_FEWEST_ROWS, _MOST_LEVELS, _N_RANGES = 20, 30, 5
_POWERS = {"poisson": 1.0, "gamma": 2.0}

Metric = Callable[[Array], float]  # of the rows' weights


class ScoredRows(NamedTuple):
    """Those that are scored."""

    table: Table
    predicted: Array  # [row, output]
    observed: Array  # the same, unless the prediction does not estimate it
    weights: Array
    groups: Array | None


class Score(NamedTuple):
    name: str
    value: float
    low: float
    high: float


class Segment(NamedTuple):
    column: str
    values: str
    n_rows: int
    ratio: float  # of its mean loss to that of all rows
    excess: float  # in standard errors


def observe(subject: Subject, y: Any, n_rows: int) -> Array:
    if subject.task.estimates_y:
        return subject.task.observe(y, n_rows)
    return (
        read_numbers(y, n_rows) if subject.task.loss == "lambdamart" else read_survival(y, n_rows)
    )


def scores_of(subject: Subject, rows: ScoredRows) -> list[Score]:
    """Return each with the middle 95% of its values when rows, or groups, are drawn anew."""
    units = (
        np.arange(len(rows.weights))
        if rows.groups is None
        else np.unique(rows.groups, return_inverse=True)[1]
    )
    random, n_units, scores = np.random.default_rng(0), units.max() + 1, []
    for name, metric in _metrics(subject, rows).items():
        found = []
        for draw in range(N_RESAMPLES + 1):
            copies = np.bincount(random.integers(n_units, size=n_units), minlength=n_units)[units]
            with suppress(ValueError), np.errstate(all="ignore"):  # a draw may lack every event
                found.append(metric(rows.weights * (copies if draw else 1)))
        if found and np.isfinite(found[0]):
            scores.append(Score(name, found[0], *np.nanquantile(found, [0.025, 0.975])))
    return scores


def row_losses(subject: Subject, rows: ScoredRows) -> tuple[str, Array]:
    """Return the name of a loss that suits the model, and each row's, averaged over targets."""
    task, p, y = subject.task, rows.predicted, rows.observed
    power = _POWERS.get(task.loss, subject.parameters.get("tweedie_power"))
    if task.picks_one_class:
        return "log loss", -np.log((p * y).sum(axis=1).clip(1e-15))
    if task.output in ("sigmoid", "share"):
        name = "log loss"
        losses = -y * np.log(p.clip(1e-15)) - (1 - y) * np.log((1 - p).clip(1e-15))
    elif task.quantiles:
        name, losses = task.metric, (y - p) * (np.array(task.quantiles) - (y < p))
    elif power is not None:
        name, losses = task.metric, _deviances(y, p, power)
    elif task.loss == "mape":
        name, losses = task.metric, abs(p / y - 1)
    elif task.loss == "rmsle":
        name, losses = "mean squared log error", (np.log1p(p) - np.log1p(y)) ** 2
    elif task.loss in ("absolute_error", "huber"):
        name, losses = "mean absolute error", abs(y - p)
    else:
        name, losses = "mean squared error", (y - p) ** 2
    return name, _over_targets(losses)


def _over_targets(values: Array) -> Array:
    return np.asarray(np.nansum(values, axis=1) / (~np.isnan(values)).sum(axis=1).clip(1))


def _deviances(y: Array, p: Array, power: float) -> Array:
    if power == 1:
        return np.asarray(2 * special.kl_div(y, p))
    if power == 2:
        return np.asarray(2 * (np.log(p / y) + y / p - 1))
    a, b = 1 - power, 2 - power
    return np.asarray(2 * (y**b / (a * b) - y * p**a / a + p**b / b))


def _metrics(subject: Subject, rows: ScoredRows) -> dict[str, Metric]:
    task, p, y = subject.task, rows.predicted, rows.observed
    if task.loss == "lambdamart":
        cutoff = subject.parameters["ndcg_at"]
        gain = subject.parameters.get("gain", "exponential")
        groups = rows.groups
        assert groups is not None
        return {
            "NDCG" + f"@{cutoff}" * bool(cutoff): lambda w: ndcg(
                y, p[:, 0], groups, cutoff, w, gain
            )
        }
    if not task.estimates_y:
        return {
            "concordance": lambda w: concordance(y, p[:, 0] * (-1 if task.loss == "aft" else 1), w)
        }

    def mean_of(values: Array) -> Metric:
        return lambda weights: float(values @ weights / weights.sum())

    name, losses = row_losses(subject, rows)
    metrics = {name: mean_of(losses)}
    if task.picks_one_class:
        metrics["accuracy"] = mean_of(y[np.arange(len(y)), p.argmax(axis=1)])
    elif task.classes is not None:
        metrics["accuracy"] = mean_of((((p > 0.5) == y) | np.isnan(y)).all(axis=1))
        if p.shape[1] == 1:
            ranks = np.unique(p[:, 0], return_inverse=True)[1]
            metrics["ROC AUC"] = lambda weights: _area(ranks, y[:, 0], weights)
    elif not task.quantiles:
        squares = mean_of(_over_targets((y - p) ** 2))
        metrics.pop("mean squared error", None)
        metrics["RMSE"] = lambda weights: squares(weights) ** 0.5
        metrics["mean absolute error"] = mean_of(_over_targets(abs(y - p)))
        if p.shape[1] == 1:
            metrics["R²"] = lambda w: 1 - squares(w) / np.cov(y[:, 0], aweights=w, ddof=0)[()]
    return metrics


def _area(ranks: Array, flags: Array, weights: Array) -> float:
    ones, zeros = np.bincount(ranks, weights * flags), np.bincount(ranks, weights * (1 - flags))
    return float(ones @ (np.cumsum(zeros) - zeros / 2) / (ones.sum() * zeros.sum()))


def weakest_segments(subject: Subject, rows: ScoredRows, columns: list[int]) -> list[Segment]:
    """Return the worst of each column, where its loss is clearly above that of all rows."""
    losses, weights = row_losses(subject, rows)[1], rows.weights
    mean, segments = np.average(losses, weights=weights), []
    spread = np.sqrt(np.average((losses - mean) ** 2, weights=weights))
    for j in columns if spread > 0 else ():
        found = []
        for text, is_in in _segments_of(rows.table, j):
            if (n_rows := len(own := weights[is_in])) >= _FEWEST_ROWS:
                local = np.average(losses[is_in], weights=own)
                excess = (local - mean) / spread * own.sum() / np.sqrt(own @ own)
                found.append(Segment(subject.schema.names[j], text, n_rows, local / mean, excess))
        segments += sorted(found, key=lambda one: -one.excess)[:1]
    return sorted(
        (one for one in segments if one.excess > CLEAR_EXCESS), key=lambda one: -one.excess
    )


def _segments_of(table: Table, j: int) -> Iterator[tuple[str, Array]]:
    column, values = table.schema.columns[j], table.column(j)
    if column.kind == "category":
        codes, counts = np.unique(values, return_counts=True)
        for code in codes[np.argsort(-counts, kind="stable")[:_MOST_LEVELS]].astype(int).tolist():
            special_text = "blank" if code == MISSING else "rare or unseen in fit"
            yield column.levels[code] if code >= 0 else special_text, values == code
        return
    yield "blank", np.isnan(values)
    if len(known := values[~np.isnan(values)]):
        edges = np.unique(np.quantile(known, np.arange(1, _N_RANGES) / _N_RANGES, method="lower"))
        ranges = np.where(np.isnan(values), -1, edges.searchsorted(values))
        for place in np.unique(ranges[ranges >= 0]):
            own = values[ranges == place]
            ends = map(value_text, decode(column, np.unique([own.min(), own.max()])))
            yield " to ".join(ends), ranges == place
