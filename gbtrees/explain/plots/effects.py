"""A column's effect: the mean prediction as that column alone is set to one value after another."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from gbtrees.data.schema import Column
from gbtrees.data.units import decode, value_text
from gbtrees.explain.curves import grid_of, predict_over, sample_rows
from gbtrees.explain.plots.canvas import (
    MOST_SERIES,
    NEUTRAL,
    Axes,
    add_legend,
    axes_for,
    label,
    listing_axes,
    matplotlib,
)
from gbtrees.explain.shap.words import word_values
from gbtrees.explain.subject import Subject
from gbtrees.ops.arrays import Array

_MOST_ROWS, _MOST_WORD_ROWS = 500, 2_000
_MOST_POINTS = 50
_MOST_CELLS, _MOST_PAIR_ROWS = 15, 200
_MOST_LEVELS = 20
_SPREAD = (0.1, 0.9)
_SPREAD_TEXT = "shape for 80% of rows"
_DURATION_UNITS = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}


def plot_effect(subject: Subject, X: Any, column: Any, ax: Axes | None) -> Axes:
    if isinstance(column, list | tuple):
        return _plot_pair(subject, X, column, ax)
    j, table, task = subject.find_column(column), subject.read(X), subject.task
    outputs = subject.pick_outputs(MOST_SERIES)
    found, values = subject.schema.columns[j], table.column(j)
    if found.is_id:
        raise ValueError(f"Column {found.name!r} holds ids and was left out, so it has no effect.")
    if found.text:
        return _plot_word_effects(subject, X, found, outputs, ax)
    is_category = found.kind == "category"
    grid = grid_of(found, values, _MOST_POINTS, _MOST_LEVELS)
    curves = predict_over(subject, table, [j], grid[:, None], _MOST_ROWS)[
        :, :, outputs
    ]  # [point, row, output]
    means = curves.mean(axis=1)
    spread = _spread(curves[..., 0]) if len(outputs) == 1 and not task.has_link else None
    name = (
        task.qualified(task.predicted_name, outputs[0])
        if len(outputs) == 1
        else task.predicted_name
    )
    names = ["mean"] if len(outputs) == 1 else [subject.outputs[k] for k in outputs]
    draw = _draw_levels if is_category else _draw_numbers
    ax, handles, notes = draw(ax, found, values, grid, means, spread)
    (ax.set_xlabel if is_category else ax.set_ylabel)(label(name, 48))
    if len(handles) > 1:
        add_legend(ax, handles, [*names, *notes], is_outside=len(names) > 1)
    return ax


def _plot_word_effects(
    subject: Subject, X: Any, column: Column, outputs: list[int], ax: Axes | None
) -> Axes:
    """A text cannot be swept through its values, so draw the words that move its rows the most."""
    words, values = word_values(subject, X, partial(sample_rows, most=_MOST_WORD_ROWS))
    is_own = ((words["column"] == column.name) & (words["word"] != "")).to_numpy()
    by_word = pd.DataFrame(values[is_own][:, outputs] * subject.task.sign).groupby(
        words["word"][is_own].str.lower().to_numpy()
    )
    if not is_own.any():
        raise ValueError(f"Column {column.name!r} of X has no word that the model knows to plot.")
    top = by_word.sum().abs().sum(axis=1).nlargest(_MOST_LEVELS).index
    means = by_word.mean().loc[top].sort_values(0, ascending=False)
    ax = listing_axes(ax, [label(word) for word in means.index])
    handles = [ax.plot(mean, range(len(means)), "o")[0] for mean in means.to_numpy().T]
    ax.axvline(0, color=NEUTRAL, linewidth=1)
    ax.grid(axis="y", alpha=0.25)
    ax.set_title(f"{label(column.name)} ({len(means)} most telling words)", fontsize="medium")
    ax.set_xlabel("mean SHAP value of the word")
    if len(handles) > 1:
        add_legend(ax, handles, [subject.outputs[k] for k in outputs], is_outside=True)
    return ax


def _spread(curves: Array) -> Array:
    """Return the spread of the rows' curves, each moved to the mean level, which is interaction."""
    return np.quantile(curves - curves.mean(axis=0), _SPREAD, axis=1) + curves.mean()


def _plot_pair(subject: Subject, X: Any, pair: Sequence[Any], ax: Axes | None) -> Axes:
    """Draw the mean prediction as a colour, over a grid of both columns' values."""
    columns = [*map(subject.find_column, pair)]
    table = subject.read(X)
    (k,) = subject.pick_outputs(1)
    if len(columns) != 2 or columns[0] == columns[1]:
        raise ValueError(f"column must be one column, or two different ones; found {pair!r}.")
    found = [subject.schema.columns[j] for j in columns]
    for column in (column for column in found if column.is_id or column.text):
        raise ValueError(
            f"Column {column.name!r} holds {column.role}s, which have no grid of values."
        )
    grids = [
        grid_of(column, table.column(j), _MOST_CELLS, _MOST_CELLS)
        for j, column in zip(columns, found, strict=True)
    ]
    points = np.stack(np.meshgrid(*grids), axis=-1)
    means = predict_over(subject, table, columns, points.reshape(-1, 2), _MOST_PAIR_ROWS)[
        :, :, k
    ].mean(axis=1)
    ax = axes_for(ax, 6.8, 5.2)
    image = ax.imshow(means.reshape(points.shape[:2]), origin="lower", aspect="auto")
    for axis, column, grid in zip((ax.xaxis, ax.yaxis), found, grids, strict=True):
        axis.set_ticks(
            range(len(grid)),
            [label(value_text(x), 16) for x in decode(column, grid)],
            fontsize="small",
        )
        axis.set_label_text(label(column.name, 48))
    matplotlib("artist").setp(ax.get_xticklabels(), rotation=45, ha="right", rotation_mode="anchor")
    name = subject.task.qualified(subject.task.predicted_name, k)
    ax.figure.colorbar(image, ax=ax, label=label(name, 48))
    return ax


def _draw_levels(
    ax: Axes | None, column: Column, values: Array, grid: Array, means: Array, spread: Array | None
) -> tuple[Axes, list[Any], list[str]]:
    order = np.argsort(decode(column, grid).codes if column.order else -means[:, 0], kind="stable")
    heights = range(len(grid))
    ax = listing_axes(ax, [label(value_text(level)) for level in decode(column, grid[order])])
    handles = [ax.plot(mean[order], heights, "o")[0] for mean in means.T]
    n_levels = len(np.unique(values))
    cut = f" ({len(grid)} commonest of {n_levels:,})" * (n_levels > _MOST_LEVELS)
    ax.set_title(label(column.name) + cut, fontsize="medium")
    ax.grid(axis="y", alpha=0.25)
    if spread is None:
        return ax, handles, []
    color = handles[0].get_color()
    bands = ax.hlines(heights, *spread[:, order], color, linewidth=6, alpha=0.25)
    return ax, [*handles, bands], [_SPREAD_TEXT]


def _draw_numbers(
    ax: Axes | None, column: Column, values: Array, grid: Array, means: Array, spread: Array | None
) -> tuple[Axes, list[Any], list[str]]:
    ax, is_known, notes = axes_for(ax), ~np.isnan(grid), []
    places, unit = _positions(column, grid[is_known])
    marker = "o" if len(places) <= 12 else None
    lines = [ax.plot(places, mean[is_known], marker=marker)[0] for mean in means.T]
    handles = list(lines)
    if spread is not None:
        style = {"color": lines[0].get_color(), "alpha": 0.2, "linewidth": 0}
        handles.append(ax.fill_between(places, *spread[:, is_known], **style))
        notes.append(_SPREAD_TEXT)
    if not is_known[-1]:
        pairs = zip(means[-1], lines, strict=True)
        handles += [ax.axhline(y, color=line.get_color(), linestyle=":") for y, line in pairs][:1]
        notes.append("when missing")
    deciles = np.quantile(values[np.isfinite(values)], np.arange(1, 10) / 10, method="nearest")
    ticks = places[np.searchsorted(grid[is_known], deciles).clip(max=len(places) - 1)]
    ax.vlines(ticks, 0, 0.03, NEUTRAL, transform=ax.get_xaxis_transform())
    if column.kind == "datetime":
        ax.margins(x=0)  # matplotlib has no dates past 9999-12-31, which often stands for "never"
        ax.xaxis.set_major_formatter(
            matplotlib("dates").ConciseDateFormatter(ax.xaxis.get_major_locator())
        )
    ax.set_xlabel(label(column.name, 48) + unit)
    return ax, handles, notes


def _positions(column: Column, values: Array) -> tuple[Array, str]:
    """Return what matplotlib can put on an axis, and a note on its unit."""
    if column.kind == "datetime":
        return decode(column, values), ""
    if column.kind == "number":
        return values, f" - {column.origin}" * bool(column.origin)
    seconds = values + column.origin
    fits = (name for name, size in _DURATION_UNITS.items() if np.abs(seconds).max() >= 3 * size)
    unit = next(fits, "seconds")
    return seconds / _DURATION_UNITS[unit], f" ({unit})"
