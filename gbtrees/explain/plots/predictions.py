"""Plots of predictions: the effects of columns on them, and how they compare with what happened.

A column's *effect* is the mean prediction as that column alone is set to one value after another.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from gbtrees.data.accepts import check, integer
from gbtrees.data.display import decode, number_text, value_text
from gbtrees.data.inputs.arguments import require_same_order
from gbtrees.data.inputs.targets import read_weights
from gbtrees.data.schema import Column
from gbtrees.explain.explained_model import ExplainedModel
from gbtrees.explain.inspection import (
    as_plotted,
    bin_means,
    coverages,
    grid_of,
    predict_over,
    quantile_coverages,
    sample_rows,
)
from gbtrees.explain.plots import canvas
from gbtrees.explain.plots.canvas import MOST_SERIES, NEUTRAL, Axes, add_legend, label, matplotlib
from gbtrees.explain.shap.words import word_values
from gbtrees.ops.arrays import Array

_MOST_ROWS = 500
_MOST_WORD_ROWS = 2_000
_MOST_PAIR_ROWS = 200
_MOST_POINTS = 50
_MOST_CELLS = 15
_MOST_LEVELS = 20
_MOST_DOTS = 5000
_RESIDUAL_BINS = 20
_SPREAD = (0.1, 0.9)
_DURATION_UNITS = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}
_GUIDE_LINE = {"color": NEUTRAL, "linestyle": "--", "linewidth": 1}


def plot_effect(explained: ExplainedModel, X: Any, asked: Any, ax: Axes | None) -> Axes:
    if isinstance(asked, list | tuple):
        return _plot_pair(explained, X, asked, ax)
    j = explained.find_column(asked)
    column = explained.schema.columns[j]
    table = explained.read(X)
    outputs = explained.pick_outputs(MOST_SERIES)
    if column.is_id:
        raise ValueError(f"Column {column.name!r} holds ids and was left out, so it has no effect.")
    if column.text:
        return _plot_word_effects(explained, X, column, outputs, ax)
    column, j = as_plotted(table, j)
    values = table.column(j)
    grid = grid_of(column, values, _MOST_POINTS, _MOST_LEVELS)
    curves = predict_over(explained, table, [j], grid[:, None], _MOST_ROWS)[:, :, outputs]
    axis_name = explained.task.output.predicted_name
    names = [explained.outputs[k] for k in outputs]
    spread = None
    if len(outputs) == 1:
        axis_name = explained.task.qualified(axis_name, outputs[0])
        names = ["mean"]
        if not explained.task.output.has_link:
            # With each row's curve moved to the mean level, what spread is left is interaction.
            shapes = curves[..., 0] - curves[..., 0].mean(axis=0)
            spread = np.quantile(shapes, _SPREAD, axis=1) + curves.mean()
            names.append("shape for 80% of rows")
    if column.kind == "category":
        ax, handles = _draw_levels(ax, column, values, grid, curves.mean(axis=1), spread)
        ax.set_xlabel(label(axis_name, 48))
    else:
        ax, handles = _draw_numbers(ax, column, values, grid, curves.mean(axis=1), spread)
        ax.set_ylabel(label(axis_name, 48))
        if np.isnan(grid[-1]):
            names.append("when missing")
    if len(handles) > 1:
        add_legend(ax, handles, names, is_outside=len(outputs) > 1)
    return ax


def _draw_levels(
    ax: Axes | None, column: Column, values: Array, grid: Array, means: Array, spread: Array | None
) -> tuple[Axes, list[Any]]:
    order = np.argsort(decode(column, grid).codes if column.order else -means[:, 0], kind="stable")
    heights = range(len(grid))
    names = [label(value_text(level)) for level in decode(column, grid[order])]
    ax = canvas.listing_axes(ax, names)
    handles = [ax.plot(mean[order], heights, "o")[0] for mean in means.T]
    if spread is not None:
        lows, highs = spread[:, order]
        color = handles[0].get_color()
        handles.append(ax.hlines(heights, lows, highs, color, linewidth=6, alpha=0.25))
    title = label(column.name)
    n_levels = len(np.unique(values))
    if n_levels > _MOST_LEVELS:
        title += f" ({len(grid)} commonest of {n_levels:,})"
    ax.set_title(title, fontsize="medium")
    ax.grid(axis="y", alpha=0.25)
    return ax, handles


def _draw_numbers(
    ax: Axes | None, column: Column, values: Array, grid: Array, means: Array, spread: Array | None
) -> tuple[Axes, list[Any]]:
    ax = canvas.axes_for(ax)
    is_known = ~np.isnan(grid)
    places, unit = _positions(column, grid[is_known])
    marker = "o" if len(places) <= 12 else None
    handles = [ax.plot(places, mean[is_known], marker=marker)[0] for mean in means.T]
    colors = [line.get_color() for line in handles]
    if spread is not None:
        lows, highs = spread[:, is_known]
        band = ax.fill_between(places, lows, highs, color=colors[0], alpha=0.2, linewidth=0)
        handles.append(band)
    if not is_known[-1]:
        blanks = [ax.axhline(y, color=colors[k], linestyle=":") for k, y in enumerate(means[-1])]
        handles.append(blanks[0])
    deciles = np.quantile(values[np.isfinite(values)], np.arange(1, 10) / 10, method="nearest")
    ticks = places[np.searchsorted(grid[is_known], deciles).clip(max=len(places) - 1)]
    ax.vlines(ticks, 0, 0.03, NEUTRAL, transform=ax.get_xaxis_transform())
    if column.kind == "datetime":
        ax.margins(x=0)  # matplotlib has no dates past 9999-12-31, which often stands for "never"
        formatter = matplotlib("dates").ConciseDateFormatter(ax.xaxis.get_major_locator())
        ax.xaxis.set_major_formatter(formatter)
    ax.set_xlabel(label(column.name, 48) + unit)
    return ax, handles


def _positions(column: Column, values: Array) -> tuple[Array, str]:
    """Return what matplotlib can put on an axis, and a note on its unit."""
    if column.kind == "datetime":
        return decode(column, values), ""
    if column.kind == "number":
        return values, f" - {column.origin}" if column.origin else ""
    seconds = values + column.origin
    fits = (name for name, size in _DURATION_UNITS.items() if np.abs(seconds).max() >= 3 * size)
    unit = next(fits, "seconds")
    return seconds / _DURATION_UNITS[unit], f" ({unit})"


def _plot_word_effects(
    explained: ExplainedModel, X: Any, column: Column, outputs: list[int], ax: Axes | None
) -> Axes:
    """A text cannot be swept through its values, so draw the words that move its rows the most."""
    words, values = word_values(explained, X, partial(sample_rows, most=_MOST_WORD_ROWS))
    is_in_column = ((words["column"] == column.name) & (words["word"] != "")).to_numpy()
    if not is_in_column.any():
        raise ValueError(f"Column {column.name!r} of X has no word that the model knows to plot.")
    frame = pd.DataFrame(values[is_in_column][:, outputs] * explained.task.sign)
    by_word = frame.groupby(words["word"][is_in_column].str.lower().to_numpy())
    top = by_word.sum().abs().sum(axis=1).nlargest(_MOST_LEVELS).index
    means = by_word.mean().loc[top].sort_values(0, ascending=False)
    ax = canvas.listing_axes(ax, [label(word) for word in means.index])
    handles = [ax.plot(mean, range(len(means)), "o")[0] for mean in means.to_numpy().T]
    ax.axvline(0, color=NEUTRAL, linewidth=1)
    ax.grid(axis="y", alpha=0.25)
    ax.set_title(f"{label(column.name)} ({len(means)} most telling words)", fontsize="medium")
    ax.set_xlabel("mean SHAP value of the word")
    if len(handles) > 1:
        add_legend(ax, handles, [explained.outputs[k] for k in outputs], is_outside=True)
    return ax


def _plot_pair(explained: ExplainedModel, X: Any, pair: Sequence[Any], ax: Axes | None) -> Axes:
    """Draw the mean prediction as a colour, over a grid of both columns' values."""
    positions = [*map(explained.find_column, pair)]
    table = explained.read(X)
    (k,) = explained.pick_outputs(1)
    if len(positions) != 2 or positions[0] == positions[1]:
        raise ValueError(f"column must be one column, or two different ones; found {pair!r}.")
    columns, places = zip(*(as_plotted(table, j) for j in positions), strict=True)
    grids = [
        grid_of(column, table.column(place), _MOST_CELLS, _MOST_CELLS)
        for column, place in zip(columns, places, strict=True)
    ]
    points = np.stack(np.meshgrid(*grids), axis=-1)
    predictions = predict_over(explained, table, [*places], points.reshape(-1, 2), _MOST_PAIR_ROWS)
    means = predictions[:, :, k].mean(axis=1).reshape(points.shape[:2])
    ax = canvas.axes_for(ax, width=6.8, height=5.2)
    image = ax.imshow(means, origin="lower", aspect="auto")
    for axis, column, grid in zip((ax.xaxis, ax.yaxis), columns, grids, strict=True):
        names = [label(value_text(value), 16) for value in decode(column, grid)]
        axis.set_ticks(range(len(grid)), names, fontsize="small")
        axis.set_label_text(label(column.name, 48))
    matplotlib("artist").setp(ax.get_xticklabels(), rotation=45, ha="right", rotation_mode="anchor")
    name = explained.task.qualified(explained.task.output.predicted_name, k)
    ax.figure.colorbar(image, ax=ax, label=label(name, 48))
    return ax


def plot_calibration(
    explained: ExplainedModel,
    X: Any,
    y: Any,
    sample_weight: Any,
    offset: Any,
    n_bins: int,
    ax: Axes | None,
) -> Axes:
    n_bins = check("n_bins", n_bins, integer(1))
    task = explained.task
    predicted, observed = explained.compare(X, y, offset)
    weights = _read_weights(X, sample_weight, len(observed))
    if task.quantiles:
        results = coverages(task.quantiles, observed, predicted, weights)
        return _plot_coverage(results[explained.pick_outputs(len(results))], ax)
    if explained.chosen is None and task.output.picks_one_class and len(task.outputs) > MOST_SERIES:
        likeliest = predicted.argmax(axis=1, keepdims=True)
        predicted = np.take_along_axis(predicted, likeliest, axis=1)
        observed = np.take_along_axis(observed, likeliest, axis=1)
        names = {0: "likeliest class"}
    else:
        outputs = explained.pick_outputs(MOST_SERIES)
        names = {k: task.qualified(task.output.predicted_name, k) for k in outputs}
    ax = canvas.axes_for(ax, width=5.0, height=4.6)
    is_chance = task.output.has_classes
    handles = []
    for k in names:
        x, means, errors = bin_means(predicted[:, k], observed[:, k], weights, n_bins, is_chance)
        handles.append(ax.errorbar(x, means, 2 * errors, marker="o", markersize=4, elinewidth=0.8))
    middle = float(predicted[:, list(names)].mean())
    ideal = ax.axline((middle, middle), slope=1, **_GUIDE_LINE)
    add_legend(ax, [*handles, ideal], [*names.values(), "calibrated"])
    ax.set_xlabel("predicted probability" if is_chance else "mean prediction")
    ax.set_ylabel(f"observed {'frequency' if is_chance else 'mean'}, ± 2 standard errors")
    return ax


def plot_quantile_calibration(
    explained: ExplainedModel, X: Any, y: Any, sample_weight: Any, offset: Any, ax: Axes | None
) -> Axes:
    task = explained.task
    if task.classes is not None or not task.output.estimates_y:
        raise ValueError('kind="distribution" is for a GBTreesRegressor.')
    (k,) = explained.pick_outputs(1) if task.n_targets > 1 else [0]
    explained.check_scored(X, y, offset)
    table = explained.read(X)
    n_threads = explained.count_threads()
    raw = explained.model.raw(table, task.read_offsets(offset, table.n_rows), n_threads)
    distribution = explained.model.distribution(table, raw, n_threads)
    observed = task.observe(y, table.n_rows)[:, : task.n_targets]
    weights = _read_weights(X, sample_weight, table.n_rows)
    return _plot_coverage(quantile_coverages(distribution, observed, weights, k), ax)


def _read_weights(X: Any, sample_weight: Any, n_rows: int) -> Array:
    require_same_order(X=X, sample_weight=sample_weight)
    weights = read_weights(sample_weight, n_rows)
    return np.ones(n_rows) if weights is None else weights / weights.max()


def _plot_coverage(results: Array, ax: Axes | None) -> Axes:
    """A quantile is calibrated if that share of the rows is at or below it."""
    quantiles, shares, errors = results.T
    ax = canvas.axes_for(ax, width=5.0, height=4.6)
    dots = ax.errorbar(quantiles, shares, 2 * errors, fmt="o")
    (ideal,) = ax.plot([0, 1], [0, 1], **_GUIDE_LINE)
    add_legend(ax, [dots, ideal], ["prediction", "calibrated"])
    ax.set(xlabel="quantile", ylabel="share of y at or below it, ± 2 standard errors")
    return ax


def plot_residuals(explained: ExplainedModel, X: Any, y: Any, offset: Any, ax: Axes | None) -> Axes:
    (k,) = explained.pick_outputs(1)
    predicted, observed = explained.compare(X, y, offset)
    is_known = ~np.isnan(observed[:, k])
    predicted = predicted[is_known, k]
    residuals = observed[is_known, k] - predicted
    n_rows = len(residuals)
    rows = sample_rows(n_rows, _MOST_DOTS)
    ax = canvas.axes_for(ax)
    alpha = float(np.clip(300 / len(rows), 0.2, 0.7))
    dots = ax.scatter(predicted[rows], residuals[rows], 9, "C0", linewidths=0, alpha=alpha)
    ax.axhline(0, **_GUIDE_LINE)
    n_bins = int(np.clip(n_rows // 25, 1, _RESIDUAL_BINS))
    bins = bin_means(predicted, residuals, np.ones(n_rows), n_bins)
    (line,) = ax.plot(bins.x, bins.y, "C1", marker="o", markersize=3)
    count = f"{len(rows):,} of {n_rows:,}" if len(rows) < n_rows else f"{n_rows:,}"
    add_legend(ax, [dots, line], [f"{count} rows", "mean"])
    name = explained.task.qualified(explained.task.output.predicted_name, k)
    ax.set(xlabel=label(name, 48), ylabel="observed - predicted")
    error = np.hypot.reduce(residuals) / n_rows**0.5
    ax.set_title(f"RMSE {number_text(error, 4)}", fontsize="medium")
    return ax
