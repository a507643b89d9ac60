"""One tree, drawn from left to right, so that its conditions have room."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd

from gbtrees.data.accepts import check, integer, one_of
from gbtrees.data.units import number_text
from gbtrees.explain.plots.canvas import DOWN, NEUTRAL, UP, Axes, axes_for, label, matplotlib
from gbtrees.explain.subject import Subject, check_position
from gbtrees.explain.tree_table import trees_frame

_LINE_LENGTH = 24
_COLUMN_INCHES, _ROW_INCHES, _MOST_INCHES = 2.3, 0.55, 100


def plot_tree(subject: Subject, tree: Any, max_depth: Any, ax: Axes | None) -> Axes:
    max_depth = check("max_depth", max_depth, integer(1) | one_of(None))
    tree, task = check_position("tree", tree, len(subject.model.rounds)), subject.task
    frame = trees_frame(subject, tree)
    values = task.sign * _mean_values(frame)
    outputs = np.abs(values).argmax(axis=1)
    if subject.chosen is not None:
        outputs[:] = subject.chosen
    values = values[np.arange(len(values)), outputs]
    heights, tips = _place(frame, max_depth)
    n_columns = int(frame["depth"][tips].max()) + 1
    size = _COLUMN_INCHES * n_columns, _ROW_INCHES * len(tips) + 1
    ax = axes_for(ax, *np.clip(size, (5, 2), _MOST_INCHES))
    largest = np.abs(values[tips]).max() or 1
    for node in frame.loc[list(heights)].itertuples():
        i, color = node.node, (NEUTRAL, 0.12)
        if i in tips:
            color = (DOWN if values[i] < 0 else UP, 0.1 + 0.45 * abs(values[i]) / largest)
            whose = f" for {label(subject.outputs[outputs[i]], 14)}" * (len(subject.outputs) > 1)
            text = _tip_text(node, number_text(values[i], sign="+") + whose)
        else:
            text = _split_text(node)
            for child, answer in ((node.left, "yes"), (node.right, "no")):
                _draw_branch(ax, node.depth, heights[i], heights[child], answer)
        _draw_box(ax, node.depth, heights[i], text, color)
    ax.set(xlim=(-0.5, n_columns - 0.5), ylim=(len(tips) - 0.4, -0.6))
    ax.set_axis_off()
    name = f"tree {tree} of {len(subject.model.rounds):,}"
    unit = task.qualified(task.raw_name, 0) if task.n_logits == 1 else task.raw_name
    ax.set_title(f"{name}: what it adds to the {label(unit, 48)}", fontsize="medium")
    return ax


def _mean_values(frame: pd.DataFrame) -> Any:
    """Return ``[node, output]``: a leaf's value, or the mean over a split's training rows."""
    values = frame.loc[:, frame.columns.str.startswith("value")].to_numpy(copy=True)
    covers = frame["cover"].to_numpy()
    for node, *children in frame.loc[frame["left"] >= 0, ["node", "left", "right"]].values[::-1]:
        weights = covers[children] if covers[children].any() else None
        values[node] = np.average(values[children], axis=0, weights=weights)
    return values


def _place(frame: pd.DataFrame, max_depth: int | None) -> tuple[dict[int, float], list[int]]:
    """Return the height of each node that is shown, and those at which the picture ends."""
    left, right, depth = (frame[name].tolist() for name in ("left", "right", "depth"))
    tips: list[int] = []
    splits, waiting = [], [0]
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
    name, test = label(node.feature, 2 * _LINE_LENGTH), node.condition[len(node.feature) :]
    test = label(test, 2 * _LINE_LENGTH)
    lines = [f"{name} {test}"]
    if len(lines[0]) > _LINE_LENGTH:
        lines = textwrap.wrap(name, _LINE_LENGTH) + textwrap.wrap(test, _LINE_LENGTH)
    if node.threshold is not None and pd.notna(node.missing_left) and node.missing_left:
        lines.append("or missing")
    return "\n".join(lines)


def _tip_text(node: Any, value: str) -> str:
    rows = f"{node.cover:,} row{'s' * (node.cover != 1)}"
    return f"{value}\n{rows}" if node.left < 0 else f"mean {value}\n{rows}, split further"


def _draw_branch(ax: Axes, depth: int, start: float, end: float, answer: str) -> None:
    ax.plot([depth, depth, depth + 1], [start, end, end], color=NEUTRAL, linewidth=1, zorder=1)
    style = {"ha": "right", "va": "bottom" if end < start else "top", "fontsize": 7}
    ax.text(depth + 0.5, end + np.copysign(0.04, end - start), answer, color=NEUTRAL, **style)


def _draw_box(ax: Axes, x: float, y: float, text: str, color: tuple[str, float]) -> None:
    """The tint is mixed with the background, as a clear box would show the branch behind it."""
    to_rgb, (tint, strength) = matplotlib("colors").to_rgb, color
    face = strength * np.array(to_rgb(tint)) + (1 - strength) * np.array(to_rgb(ax.get_facecolor()))
    box = {"boxstyle": "round,pad=0.35", "facecolor": face, "edgecolor": tint, "linewidth": 0.8}
    ax.text(x, y, text, ha="center", va="center", fontsize=8, bbox=box)
