"""Predictions beside what happened: calibration and residuals."""

from typing import Any

import numpy as np

from gbtrees.data.accepts import check, integer
from gbtrees.data.inputs.row_order import require_same_order
from gbtrees.data.inputs.targets import read_weights
from gbtrees.data.units import number_text
from gbtrees.explain.curves import bin_means, sample_rows
from gbtrees.explain.plots.canvas import MOST_SERIES, NEUTRAL, Axes, add_legend, axes_for, label
from gbtrees.explain.subject import Subject
from gbtrees.ops.arrays import Array
from gbtrees.tasks.task import PROBABILITY

_MOST_DOTS = 5000
_RESIDUAL_BINS = 20


def plot_calibration(
    subject: Subject, X: Any, y: Any, sample_weight: Any, offset: Any, n_bins: int, ax: Axes | None
) -> Axes:
    n_bins, task = check("n_bins", n_bins, integer(1)), subject.task
    predicted, observed = subject.compare(X, y, offset)
    require_same_order(X=X, sample_weight=sample_weight)
    weights = read_weights(sample_weight, len(observed))
    weights = np.ones(len(observed)) if weights is None else weights / weights.max()
    if task.quantiles:
        is_below = np.where(np.isnan(observed), np.nan, observed <= predicted)
        return _plot_coverage(subject, is_below, weights, ax)
    if subject.chosen is None and task.picks_one_class and len(task.outputs) > MOST_SERIES:
        likeliest = predicted.argmax(axis=1)[:, None]
        predicted, observed = (np.take_along_axis(a, likeliest, 1) for a in (predicted, observed))
        outputs, names = [0], ["likeliest class"]
    else:
        outputs = subject.pick_outputs(MOST_SERIES)
        names = [task.qualified(task.predicted_name, k) for k in outputs]
    ax, handles = axes_for(ax, 5.0, 4.6), []
    is_chance = task.predicted_name == PROBABILITY
    for k in outputs:
        x, means, errors = bin_means(predicted[:, k], observed[:, k], weights, n_bins, is_chance)
        handles.append(ax.errorbar(x, means, 2 * errors, marker="o", markersize=4, elinewidth=0.8))
    middle = float(predicted[:, outputs].mean())
    ideal = ax.axline((middle, middle), slope=1, color=NEUTRAL, linestyle="--", linewidth=1)
    add_legend(ax, [*handles, ideal], [*names, "calibrated"])
    ax.set_xlabel("predicted probability" if is_chance else "mean prediction")
    ax.set_ylabel(f"observed {'frequency' if is_chance else 'mean'}, ± 2 standard errors")
    return ax


def _plot_coverage(subject: Subject, is_below: Array, weights: Array, ax: Axes | None) -> Axes:
    """A quantile is calibrated if that share of the rows is at or below it."""
    outputs = subject.pick_outputs(len(subject.outputs))
    asked = np.broadcast_to(subject.task.quantiles, is_below.shape[1])[outputs]
    _, found, errors = np.hstack([bin_means(weights, is_below[:, k], weights, 1) for k in outputs])
    ax = axes_for(ax, 5.0, 4.6)
    dots = ax.errorbar(asked, found, 2 * errors, fmt="o")
    (ideal,) = ax.plot([0, 1], [0, 1], color=NEUTRAL, linestyle="--", linewidth=1)
    add_legend(ax, [dots, ideal], ["prediction", "calibrated"])
    ax.set(xlabel="quantile", ylabel="share of y at or below it, ± 2 standard errors")
    return ax


def plot_residuals(subject: Subject, X: Any, y: Any, offset: Any, ax: Axes | None) -> Axes:
    (k,), task = subject.pick_outputs(1), subject.task
    predicted, observed = (array[:, k] for array in subject.compare(X, y, offset))
    predicted, observed = predicted[~np.isnan(observed)], observed[~np.isnan(observed)]
    residuals, rows, ax = observed - predicted, sample_rows(len(observed), _MOST_DOTS), axes_for(ax)
    alpha = float(np.clip(300 / len(rows), 0.2, 0.7))
    dots = ax.scatter(predicted[rows], residuals[rows], 9, "C0", linewidths=0, alpha=alpha)
    ax.axhline(0, color=NEUTRAL, linestyle="--", linewidth=1)
    n_bins = int(np.clip(len(residuals) // 25, 1, _RESIDUAL_BINS))
    x, means, _ = bin_means(predicted, residuals, np.ones(len(residuals)), n_bins)
    (line,) = ax.plot(x, means, "C1", marker="o", markersize=3)
    shown = f"{len(rows):,} of " * (len(rows) < len(residuals))
    add_legend(ax, [dots, line], [f"{shown}{len(residuals):,} rows", "mean"])
    ax.set(xlabel=label(task.qualified(task.predicted_name, k), 48), ylabel="observed - predicted")
    error = np.hypot.reduce(residuals) / len(residuals) ** 0.5
    ax.set_title(f"RMSE {number_text(error, 4)}", fontsize="medium")
    return ax
