"""What every plot shares. Colours come from matplotlib's style, so a dark one works too."""

from typing import Any

from gbtrees.data.display import shortened
from gbtrees.ops.runtime.modules import require

Axes = Any  # matplotlib's

UP = "#d6455d"
DOWN = "#2f7ed8"
NEUTRAL = "#8c8c8c"
MOST_SERIES = 10  # the colours of matplotlib's cycle


def matplotlib(module: str) -> Any:
    return require(f"matplotlib.{module}", "plot")


def axes_for(ax: Axes | None, width: float = 6.4, height: float = 4.0) -> Axes:
    """Return `ax`, or else those of a new figure."""
    if ax is None:
        ax = matplotlib("pyplot").subplots(figsize=(width, height), layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    elif not isinstance(ax, matplotlib("axes").Axes):
        raise TypeError(f"ax must be one matplotlib Axes; found {type(ax).__name__}.")
    return ax


def listing_axes(ax: Axes | None, names: list[str]) -> Axes:
    """Axes that list `names` from the top down, at heights 0, 1, 2 and so on."""
    ax = axes_for(ax, 7.0, 1.3 + 0.32 * len(names))
    ax.set_yticks(range(len(names)), names)
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    return ax


def label(text: Any, most: int = 32) -> str:
    """Return the user's text, as matplotlib must get it: it reads a pair of dollar signs as TeX."""
    return shortened(str(text), most).replace("$", r"\$")


def add_legend(ax: Axes, handles: list[Any], names: list[Any], is_outside: bool = False) -> None:
    """Labels are set afterwards, or those that start with "_" could be dropped."""
    place = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if is_outside else {}
    legend = ax.legend(handles, ["."] * len(handles), frameon=False, fontsize="small", **place)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(label(name))
