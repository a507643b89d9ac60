"""Test loss against fit time as a picture, with a point for each library."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.report import geometric_mean

REFERENCE = "catboost"
_TITLES = {
    "gbtrees": "gbtrees",
    "best": 'gbtrees, "best"',
    "tuned": "LightGBM, tuned",
    "catboost": "CatBoost",
    "lightgbm": "LightGBM",
    "xgboost": "XGBoost",
    "sklearn_hgb": "scikit-learn",
}
_OWN = "gbtrees", "best"
_OURS, _PEER, _RULE = "#1b6ca8", "#59636e", "#d1d9e0"
# Where a label may go: its offset in points, and its alignment.
_PLACES = [
    ((9, 0), "left", "center"),
    ((-9, 0), "right", "center"),
    ((0, 13), "center", "bottom"),
    ((0, -13), "center", "top"),
]


def relative_figures(runs: pd.DataFrame) -> pd.DataFrame:
    """By library: the geometric means over the tables of its `loss` and `seconds` / CatBoost's."""
    runs = runs[runs["library"].isin(list(_TITLES))]
    means = runs.groupby(["library", "table"])[["loss", "seconds"]].mean()
    return means.div(means.loc[REFERENCE], level="table").groupby("library").agg(geometric_mean)


def save_chart(runs: pd.DataFrame, caption: str, path: Path) -> None:
    save_picture(partial(draw_chart, runs), caption, path)


def save_picture(draw: Callable[[Any], None], caption: str, path: Path) -> None:
    """`draw` is given the axes."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    draw(figure.add_subplot())
    figure.supxlabel(caption, fontsize=8, color=_PEER)
    # On its own white, since no one colour of ink reads well on both a light and a dark page.
    figure.savefig(path, dpi=130, facecolor="white")


def draw_chart(runs: pd.DataFrame, axes: Any) -> None:
    points = relative_figures(runs)
    n_tables = runs["table"].nunique()
    axes.axvline(1, color=_RULE, linewidth=1)
    axes.set_xlabel("Fit time / CatBoost's (left is faster)")
    axes.set_ylabel("Test loss / CatBoost's (lower is better)")
    tables = f"geometric means over {n_tables} tables" if n_tables > 1 else "one table"
    axes.set_title(f"Loss and time, {tables}", loc="left", fontweight="bold")
    points["label"] = [
        f"{_TITLES[library]}\nloss {loss:.3f}, time {seconds:.2g}"
        for library, loss, seconds in points.itertuples()
    ]
    axes.margins(0.42, 0.18)
    draw_points(points, axes)


def draw_points(points: pd.DataFrame, axes: Any) -> None:
    """Each row has a `loss`, `seconds` and a `label`."""
    colours = [_OURS if library in _OWN else _PEER for library in points.index]
    axes.scatter(points["seconds"], points["loss"], s=70, c=colours, zorder=3)
    axes.axhline(1, color=_RULE, linewidth=1)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params(which="minor", labelbottom=False)
    axes.spines[["top", "right"]].set_visible(False)
    _label(axes, points, colours)


def _label(axes: Any, points: pd.DataFrame, colours: list[str]) -> None:
    """Put each label on the side of its point where it covers the fewest points and labels."""
    from matplotlib.transforms import Bbox

    axes.figure.draw_without_rendering()
    spots = points[["seconds", "loss"]].to_numpy()
    taken = [Bbox([at - 5, at + 5]) for at in axes.transData.transform(spots)]
    for library, spot, colour in zip(points.index, spots, colours, strict=True):
        text = points.at[library, "label"]
        weight = "bold" if library in _OWN else "normal"
        style = {"textcoords": "offset points", "color": colour, "size": 9, "weight": weight}
        labels = [axes.annotate(text, spot, by, ha=ha, va=va, **style) for by, ha, va in _PLACES]
        best = min(labels, key=lambda label: label.get_window_extent().count_overlaps(taken))
        taken.append(best.get_window_extent())
        for label in labels:
            if label is not best:
                label.remove()
