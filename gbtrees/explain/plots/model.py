"""Plots of a model itself: its learning curve, its stream, its importances and its trees."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd

from gbtrees.data.accepts import check, integer, one_of
from gbtrees.data.display import number_text
from gbtrees.explain.explained_model import ExplainedModel, check_position
from gbtrees.explain.inspection import importances
from gbtrees.explain.plots import canvas
from gbtrees.explain.plots.canvas import NEUTRAL, Axes, label, matplotlib
from gbtrees.explain.stream_table import stream_frame
from gbtrees.explain.summary import course_of
from gbtrees.explain.tree_table import trees_frame
from gbtrees.ops.arrays import Array

_LINE_LENGTH = 24
_COLUMN_INCHES = 2.3
_ROW_INCHES = 0.55
_MOST_INCHES = 100
_MOST_DOTS = 60


def plot_learning_curve(explained: ExplainedModel, ax: Axes | None) -> Axes:
    if not explained.model.history:
        raise ValueError("This model was imported, so it has no learning curve.")
    course = course_of(explained)
    ax = canvas.axes_for(ax)
    for name, losses in course.losses.items():
        ax.plot(np.arange(len(losses)) + 1, losses, "o" if len(losses) == 1 else "-", label=name)
    if course.stopped:
        ax.axvspan(course.kept.min(), course.kept.max(), color=NEUTRAL, alpha=0.15, linewidth=0)
        ax.axvline(course.kept.max(), color=NEUTRAL, linestyle="--", label=course.stop_text)
    metric = label(explained.task.loss_class.metric_name)
    if len(course.kept) > 1:
        metric += f", mean of {len(course.kept)} members"
    ax.set(xlabel="round", ylabel=metric)
    ax.xaxis.set_major_locator(matplotlib("ticker").MaxNLocator("auto", integer=True))
    ax.legend(frameon=False)
    return ax


def plot_stream(explained: ExplainedModel, ax: Axes | None) -> Axes:
    stream = stream_frame(explained.model)
    if stream.empty:
        raise ValueError("This model has no stream yet. Give it a batch with partial_fit.")
    ax = canvas.axes_for(ax)
    marker = "." if len(stream) < _MOST_DOTS else ""
    ax.plot(stream["frozen_loss"], color=NEUTRAL, marker=marker, label="frozen")
    ax.plot(stream["loss"], color=canvas.DOWN, marker=marker, label="updated")
    for name, happened, symbol in (
        ("grew trees", stream["new_trees"] > 0, "^"),
        ("fitted anew", stream["is_refit"], "s"),
    ):
        if happened.any():
            ax.plot(stream["loss"][happened], symbol, color=canvas.UP, label=name)
    metric = label(explained.task.loss_class.metric_name)
    ax.set(xlabel="batch", ylabel=f"{metric} before learning it")
    ax.xaxis.set_major_locator(matplotlib("ticker").MaxNLocator("auto", integer=True))
    ax.legend(frameon=False)
    return ax


def plot_importances(
    explained: ExplainedModel, kind: str, X: Any, top: int, ax: Axes | None
) -> Axes:
    top = check("top", top, integer(1))
    values = importances(explained, kind, X)
    shown = values.iloc[:top]
    ax = canvas.listing_axes(ax, [label(name) for name in shown.index])
    texts = [f"{value:.1%}" if kind == "gain" else number_text(value) for value in shown]
    ax.bar_label(ax.barh(range(len(shown)), shown, 0.7), texts, padding=3, fontsize="small")
    ax.set_xlim(0, 1.15 * (shown.max() or 1))
    if kind == "gain":
        ax.xaxis.set_major_formatter(matplotlib("ticker").PercentFormatter(1))
    units = {"gain": "share of the gain", "split": "splits"}
    unit = units.get(kind, f"mean |SHAP value| ({explained.task.output.raw_name})")
    ax.set_xlabel(f"{unit}, top {top} of {len(values):,} columns" if len(values) > top else unit)
    return ax


def plot_tree(explained: ExplainedModel, tree: Any, max_depth: Any, ax: Axes | None) -> Axes:
    """Draw it from left to right, so that its conditions have room."""
    max_depth = check("max_depth", max_depth, integer(1) | one_of(None))
    tree = check_position("tree", tree, len(explained.model.rounds))
    task = explained.task
    frame = trees_frame(explained, tree)
    values = task.sign * _mean_values(frame)
    outputs = np.abs(values).argmax(axis=1)
    if explained.chosen is not None:
        outputs[:] = explained.chosen
    values = values[np.arange(len(values)), outputs]
    root = _root_beneath_gates(frame)
    frame["depth"] -= frame["depth"][root]
    heights, tips = _place_nodes(frame, root, max_depth)
    n_columns = int(frame["depth"][tips].max()) + 1
    ax = canvas.axes_for(
        ax,
        width=np.clip(_COLUMN_INCHES * n_columns, 5, _MOST_INCHES),
        height=np.clip(_ROW_INCHES * len(tips) + 1, 2, _MOST_INCHES),
    )
    largest = np.abs(values[tips]).max() or 1
    for node in frame.loc[list(heights)].itertuples():
        i = node.node
        if i in tips:
            value = number_text(values[i], sign="+")
            if len(explained.outputs) > 1:
                value += f" for {label(explained.outputs[outputs[i]], 14)}"
            tint = canvas.DOWN if values[i] < 0 else canvas.UP
            strength = 0.1 + 0.45 * abs(values[i]) / largest
            _draw_box(ax, node.depth, heights[i], _tip_text(node, value), tint, strength)
        else:
            _draw_branch(ax, node.depth, heights[i], heights[node.left], "yes")
            _draw_branch(ax, node.depth, heights[i], heights[node.right], "no")
            _draw_box(ax, node.depth, heights[i], _split_text(node), NEUTRAL, strength=0.12)
    ax.set(xlim=(-0.5, n_columns - 0.5), ylim=(len(tips) - 0.4, -0.6))
    ax.set_axis_off()
    name = f"tree {tree} of {len(explained.model.rounds):,}"
    if root:
        name += ", for rows unlike those before it"
    unit = task.qualified(task.output.raw_name, 0) if task.n_logits == 1 else task.output.raw_name
    ax.set_title(f"{name}: what it adds to the {label(unit, 48)}", fontsize="medium")
    return ax


def _mean_values(frame: pd.DataFrame) -> Array:
    """Return ``[node, output]``: a leaf's value, or the mean over a split's training rows."""
    values = frame.loc[:, frame.columns.str.startswith("value")].to_numpy(copy=True)
    covers = frame["cover"].to_numpy()
    for node, *children in frame.loc[frame["left"] >= 0, ["node", "left", "right"]].values[::-1]:
        weights = covers[children] if covers[children].any() else None
        values[node] = np.average(values[children], axis=0, weights=weights)
    return values


def _root_beneath_gates(frame: pd.DataFrame) -> int:
    """A gate is put above a finished tree, so it has no gain. Its other child is a leaf of 0."""
    values = frame.loc[:, frame.columns.str.startswith("value")].to_numpy()
    is_closed = (values == 0).all(axis=1)
    root = 0
    while frame["gain"][root] == 0:
        children = [frame["left"][root], frame["right"][root]]
        if is_closed[children].sum() != 1:
            break
        root = int(children[is_closed[children].argmin()])
    return root


def _place_nodes(
    frame: pd.DataFrame, root: int, max_depth: int | None
) -> tuple[dict[int, float], list[int]]:
    """Return the height of each node that is shown, and those at which the picture ends."""
    left, right, depth = (frame[name].tolist() for name in ("left", "right", "depth"))
    tips: list[int] = []
    splits = []
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if left[node] < 0 or depth[node] == max_depth:
            tips.append(node)
        else:
            splits.append(node)
            waiting += [right[node], left[node]]
    heights = {node: float(height) for height, node in enumerate(tips)}
    for node in reversed(splits):
        heights[node] = (heights[left[node]] + heights[right[node]]) / 2
    return heights, tips


def _split_text(node: Any) -> str:
    name = label(node.feature, 2 * _LINE_LENGTH)
    test = label(node.condition[len(node.feature) :], 2 * _LINE_LENGTH)
    lines = [f"{name} {test}"]
    if len(lines[0]) > _LINE_LENGTH:
        lines = textwrap.wrap(name, _LINE_LENGTH) + textwrap.wrap(test, _LINE_LENGTH)
    if node.threshold is not None and pd.notna(node.missing_left) and node.missing_left:
        lines.append("or missing")
    return "\n".join(lines)


def _tip_text(node: Any, value: str) -> str:
    rows = "1 row" if node.cover == 1 else f"{node.cover:,} rows"
    return f"{value}\n{rows}" if node.left < 0 else f"mean {value}\n{rows}, split further"


def _draw_branch(ax: Axes, depth: int, start: float, end: float, answer: str) -> None:
    ax.plot([depth, depth, depth + 1], [start, end, end], color=NEUTRAL, linewidth=1, zorder=1)
    style = {"ha": "right", "va": "bottom" if end < start else "top", "fontsize": 7}
    ax.text(depth + 0.5, end + np.copysign(0.04, end - start), answer, color=NEUTRAL, **style)


def _draw_box(ax: Axes, x: float, y: float, text: str, tint: str, strength: float) -> None:
    """The tint is mixed with the background, as a clear box would show the branch behind it."""
    to_rgb = matplotlib("colors").to_rgb
    face = strength * np.array(to_rgb(tint)) + (1 - strength) * np.array(to_rgb(ax.get_facecolor()))
    box = {"boxstyle": "round,pad=0.35", "facecolor": face, "edgecolor": tint, "linewidth": 0.8}
    ax.text(x, y, text, ha="center", va="center", fontsize=8, bbox=box)
