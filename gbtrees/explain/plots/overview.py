"""Plots of a model as a whole: its learning curve and its importances."""

from typing import Any

import numpy as np

from gbtrees.data.units import number_text
from gbtrees.explain.importances import importances
from gbtrees.explain.plots.canvas import (
    NEUTRAL,
    Axes,
    axes_for,
    check_top,
    label,
    listing_axes,
    matplotlib,
)
from gbtrees.explain.subject import Subject
from gbtrees.explain.summary import course_of


def plot_learning_curve(subject: Subject, ax: Axes | None) -> Axes:
    if not subject.model.history:
        raise ValueError("This model was imported, so it has no learning curve.")
    course, ax = course_of(subject), axes_for(ax)
    for name, losses in course.losses.items():
        ax.plot(np.arange(len(losses)) + 1, losses, "o" if len(losses) == 1 else "-", label=name)
    if course.stopped:
        first, last = course.kept.min(), course.kept.max()
        ax.axvspan(first, last, color=NEUTRAL, alpha=0.15, linewidth=0)
        ax.axvline(last, color=NEUTRAL, linestyle="--", label=course.stop_text)
    n_members = len(course.kept)
    ax.set_xlabel("round")
    ax.set_ylabel(label(subject.task.metric) + f", mean of {n_members} members" * (n_members > 1))
    ax.xaxis.set_major_locator(matplotlib("ticker").MaxNLocator("auto", integer=True))
    ax.legend(frameon=False)
    return ax


def plot_importances(subject: Subject, kind: str, X: Any, top: int, ax: Axes | None) -> Axes:
    top, values = check_top(top), importances(subject, kind, X)
    shown = values.iloc[:top]
    ax = listing_axes(ax, [label(name) for name in shown.index])
    texts = [f"{value:.1%}" if kind == "gain" else number_text(value) for value in shown]
    ax.bar_label(ax.barh(range(len(shown)), shown, 0.7), texts, padding=3, fontsize="small")
    ax.set_xlim(0, 1.15 * (shown.max() or 1))
    if kind == "gain":
        ax.xaxis.set_major_formatter(matplotlib("ticker").PercentFormatter(1))
    units = {"gain": "share of the gain", "split": "splits"}
    text = units.get(kind, f"mean |SHAP value| ({label(subject.task.raw_name, 48)})")
    ax.set_xlabel(text + f", top {top} of {len(values):,} columns" * (len(values) > top))
    return ax
