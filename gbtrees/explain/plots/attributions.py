"""Plots of SHAP values: a summary of many rows, and the waterfall of one."""

from typing import Any

import numpy as np
import pandas as pd

from gbtrees.data.accepts import check, integer
from gbtrees.data.display import as_numbers, number_text, value_text
from gbtrees.explain.explained_model import ExplainedModel, check_position
from gbtrees.explain.inspection import sample_rows
from gbtrees.explain.plots import canvas
from gbtrees.explain.plots.canvas import DOWN, MOST_SERIES, NEUTRAL, UP, Axes, label, matplotlib
from gbtrees.explain.shap.attribution import Pick, shap_values
from gbtrees.explain.shap.values import ShapValues
from gbtrees.ops.arrays import Array

_MOST_DOTS = 1000
_SWARM_BINS = 80


def plot_shap_summary(explained: ExplainedModel, X: Any, top: int, ax: Axes | None) -> Axes:
    top = check("top", top, integer(1))
    task = explained.task
    k = explained.chosen
    values, _, data = _explained(explained, X, lambda n: sample_rows(n, _MOST_DOTS), None)
    if k is None and values.shape[2] > 1:
        return _stack_outputs(explained, np.abs(values).mean(axis=0), data, top, ax)
    values = values[:, :, k or 0]
    order = np.argsort(-np.abs(values).mean(axis=0), kind="stable")[:top]
    ax = canvas.listing_axes(ax, [label(data.columns[j]) for j in order])
    colors = matplotlib("colors").LinearSegmentedColormap.from_list("", [DOWN, "#9b6bc0", UP])
    colors = colors.with_extremes(bad=NEUTRAL)
    bins = np.linspace(values[:, order].min(), values[:, order].max(), _SWARM_BINS)
    ax.axvline(0, color=NEUTRAL, linewidth=0.8, zorder=0)
    for height, j in enumerate(order):
        heights = height + _swarm(np.searchsorted(bins, values[:, j]))
        shades = colors(np.ma.masked_invalid(_ranks(data.iloc[:, j])))
        ax.scatter(values[:, j], heights, 9, shades, linewidths=0, alpha=0.8)
        if isinstance(data.dtypes.iloc[j], pd.CategoricalDtype):
            _name_ends(ax, data.iloc[:, j], values[:, j], height)
    _add_color_bar(ax, colors)
    ax.set_xlabel(f"SHAP value ({label(task.qualified(task.output.raw_name, k or 0), 48)})")
    return ax


def plot_waterfall(
    explained: ExplainedModel, X: Any, row: int, offset: Any, top: int, ax: Axes | None
) -> Axes:
    top = check("top", top, integer(1))
    task = explained.task
    k = explained.chosen
    values, bases, data = _explained(
        explained, X, lambda n: [check_position("row", row, n)], offset
    )
    raw = bases + values.sum(axis=1)
    if k is None:
        main_logit = task.output.main_logit(task.n_logits)
        k = int(raw[0].argmax()) if task.output.picks_one_class else main_logit
    steps, names = _largest_steps(values[0, :, k], data, top)
    ax = canvas.listing_axes(ax, names)
    # From the bottom up, so that the largest step is the last, and ends on the prediction.
    base = bases[0, k]
    ends = base + np.cumsum(steps[::-1])[::-1]
    heights = np.arange(len(steps))
    ax.use_sticky_edges = False
    bars = ax.barh(heights, steps, 0.65, ends - steps, color=np.where(steps < 0, DOWN, UP))
    ax.bar_label(bars, [number_text(step, sign="+") for step in steps], padding=3, fontsize="small")
    ax.vlines(ends[1:], heights[:-1] - 0.325, heights[1:] + 0.325, NEUTRAL, linewidth=0.8)
    ax.axvline(base, color=NEUTRAL, linewidth=0.8, linestyle="--", zorder=0)
    ax.margins(x=0.18)
    ax.set_xlabel(label(task.qualified(task.output.raw_name, k), 48))
    title = f"from a base of {number_text(base, 4)} to {number_text(raw[0, k], 4)}"
    if task.output.has_link:
        prediction = task.respond(raw)[0, min(k, task.n_predictions - 1)]
        title += f" ({task.output.predicted_name} {number_text(prediction)})"
    ax.set_title(title, fontsize="medium")
    return ax


def _explained(
    explained: ExplainedModel, X: Any, pick: Pick, offset: Any
) -> tuple[Array, Array, Any]:
    """Return ``[row, column, output]``, the bases and the data of the rows that `pick` takes."""
    names = set(explained.schema.names)
    if isinstance(X, ShapValues):
        is_ours = X.base_values[:1].size == len(explained.outputs) and names <= set(X.feature_names)
        if not is_ours or X.values.ndim != X.base_values.ndim + 1:
            raise ValueError(f"X must be rows, or this model's shap_values of them; found {X!r}.")
        if offset is not None:
            raise ValueError("SHAP values hold their own offset. Pass it to shap_values instead.")
        result = X[pick(len(X))]
    else:
        result = shap_values(explained, X, offset, pick=pick)
    is_read = result.data.columns.isin(names)
    values = explained.task.sign * np.atleast_3d(result.values)[:, is_read]
    bases = explained.task.sign * result.base_values.reshape(len(values), -1)
    return values, bases, result.data.loc[:, is_read]


def _stack_outputs(
    explained: ExplainedModel, sizes: Array, data: Any, top: int, ax: Axes | None
) -> Axes:
    """Bars of each column's mean absolute value, with a part for each output."""
    order = np.argsort(-sizes.sum(axis=1), kind="stable")[:top]
    ax = canvas.listing_axes(ax, [label(data.columns[j]) for j in order])
    parts = sizes[order].T
    names = explained.outputs
    if len(parts) > MOST_SERIES:
        ranked = np.argsort(-parts.sum(axis=1), kind="stable")
        shown, rest = np.split(ranked, [MOST_SERIES - 1])
        parts = np.vstack([parts[shown], parts[rest].sum(axis=0)])
        names = [*(names[k] for k in shown), f"{len(rest)} others"]
    lefts = parts.cumsum(axis=0) - parts
    bars = [ax.barh(range(len(order)), p, 0.7, left) for p, left in zip(parts, lefts, strict=True)]
    canvas.add_legend(ax, bars, names, is_outside=True)
    ax.set_xlabel(f"mean |SHAP value| ({explained.task.output.raw_name})")
    return ax


def _name_ends(ax: Axes, levels: pd.Series, values: Array, height: int) -> None:
    """Levels have no order to colour by, so name those of the outermost dots."""
    if values.min() == values.max():
        return
    for row, side, anchor in ((values.argmin(), -1, "right"), (values.argmax(), 1, "left")):
        text = label(value_text(levels.iloc[row]), 12)
        style = {"ha": anchor, "va": "center", "fontsize": "x-small", "color": NEUTRAL}
        ax.annotate(text, (values[row], height), (4 * side, 0), textcoords="offset points", **style)
    ax.margins(x=0.18)


def _add_color_bar(ax: Axes, colors: Any) -> None:
    scale = matplotlib("cm").ScalarMappable(cmap=colors)
    bar = ax.figure.colorbar(scale, ax=ax, aspect=40, pad=0.02)
    bar.set_ticks([0, 1], labels=["low", "high"])
    bar.set_label("value (grey: level or missing)", labelpad=-12, fontsize="small")
    bar.outline.set_visible(False)


def _swarm(bins: Array) -> Array:
    """Heights that fan the dots of each bin out, to either side in turn."""
    ranks = pd.Series(bins).groupby(bins).cumcount().to_numpy()
    heights = (ranks + 1) // 2 * (-1) ** ranks
    return 0.4 * heights / max(heights.max(), 4)


def _ranks(column: pd.Series) -> Array:
    """From 0 to 1, and NaN where there is no order."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return np.full(len(column), np.nan)
    ranks = pd.Series(as_numbers(column)).rank()
    return ((ranks - ranks.min()) / (ranks.max() - ranks.min() or 1)).to_numpy()


def _largest_steps(values: Array, data: pd.DataFrame, top: int) -> tuple[Array, list[str]]:
    order = np.argsort(-np.abs(values), kind="stable")
    n_shown = len(order) if len(order) <= top + 1 else top
    shown, rest = np.split(order, [n_shown])
    names = [f"{label(data.columns[j])} = {label(value_text(data.iat[0, j]), 26)}" for j in shown]
    if not len(rest):
        return values[shown], names
    return np.append(values[shown], values[rest].sum()), [*names, f"{len(rest):,} other columns"]
