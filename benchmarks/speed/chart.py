"""The fit results as a picture: a panel per workload, a bar per library."""

import math
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

_COLUMNS = 2
_OURS, _PEER = "#1b6ca8", "#b4bac1"


def save_chart(results: pd.DataFrame, caption: str, path: Path) -> None:
    workloads = results.groupby("workload", sort=False)
    columns = min(_COLUMNS, len(workloads))
    rows = math.ceil(len(workloads) / columns)
    figure = Figure(figsize=(5.5 * columns, 1.7 * rows + 0.8), layout="constrained")
    for position, (name, fits) in enumerate(workloads, start=1):
        _draw_panel(figure.add_subplot(rows, columns, position), name, fits)
    figure.suptitle("Seconds to fit (shorter is better)", fontweight="bold")
    figure.supxlabel(caption, fontsize=9, color="dimgray")
    figure.savefig(path, dpi=130)


def _draw_panel(axes: Any, name: str, fits: pd.DataFrame) -> None:
    fits = fits.sort_values("seconds")
    seconds = fits["seconds"].fillna(0)
    colours = [_OURS if library == "gbtrees" else _PEER for library in fits["library"]]
    bars = axes.barh(fits["library"], seconds, color=colours)
    labels = [
        fit["note"]
        if pd.isna(fit["seconds"])
        else f"{fit['seconds']:.3g} s, loss {fit['test loss']:.4f}"
        for _, fit in fits.iterrows()
    ]
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.set(xlim=(0, 1.5 * seconds.max() or 1), xticks=[])
    axes.set_title(name, loc="left", fontsize=11, fontweight="bold")
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
