"""Write parameters.md from the docstrings: ``python docs/write_parameters.py``."""

import inspect
import re
from pathlib import Path
from typing import Any

import gbtrees
from gbtrees.estimators.parameters import DESCRIPTION

PAGE = Path(__file__).with_name("parameters.md")
ESTIMATORS = [getattr(gbtrees, name) for name in gbtrees.__all__ if name.startswith("GBTrees")]
INTRODUCTION = """\
<!-- Made from the docstrings by `python docs/write_parameters.py`. Edit those, not this page. -->
# Parameters

The estimators take keyword arguments only. [switching.md](switching.md) gives other libraries'
names for them."""

Entries = dict[str, tuple[str, str]]  # by name: what it takes, and what it means


def read_entries(listing: str) -> Entries:
    """Read lines of ``name : values``, each with its meaning indented below."""
    entries = {}
    for entry in re.split(r"\n(?=\S)", inspect.cleandoc("\n" + listing)):
        head, _, meaning = entry.partition("\n")
        name, _, values = head.partition(" : ")
        entries[name] = values, " ".join(meaning.split())
    return entries


def table(entries: Entries) -> str:
    lines = ["| Name | Takes | Default | Meaning |", "|---|---|---|---|"]
    for names, (values, meaning) in entries.items():
        values, _, default = values.partition(", default=")
        code = ", ".join(f"`{name}`" for name in names.split(", "))
        cells = code, values, default and f"`{default}`", meaning
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines)


def section(documented: Any, leaving_out: Entries) -> str:
    summary, _, listing = inspect.getdoc(documented).partition("\n\nParameters\n----------\n")
    entries = read_entries(listing.partition("\n\n")[0])
    own = {name: entry for name, entry in entries.items() if name not in leaving_out}
    return f"## `{documented.__name__}`\n\n{summary}\n\n{table(own)}"


def page() -> str:
    shared, model = read_entries(DESCRIPTION), gbtrees.GBTreesRegressor
    others = model.fit, model.partial_fit, model.compress, gbtrees.cross_fit, gbtrees.ClusterSpec
    sections = [
        INTRODUCTION,
        f"## Every estimator\n\n{table(shared)}",
        *(section(estimator, shared) for estimator in ESTIMATORS),
        *(section(other, {}) for other in others),
    ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
