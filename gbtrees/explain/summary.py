"""A fitted model in brief: its forecast, the course of its fit, and warnings about its columns."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gbtrees.data.display import decode, value_text
from gbtrees.data.schema import Column
from gbtrees.explain.explained_model import ExplainedModel
from gbtrees.features.kinds.calendar import CalendarParts
from gbtrees.model.model import Model
from gbtrees.model.terms.trend import Trend
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import DAY_OF_MONTH, MONTH_AND_DAY
from gbtrees.ops.trees.ensemble import FEATURE

_DAY = 86_400

_FEWEST_ROWS = 30  # among fewer, any column may have a value for each row
_FEWEST_EDGES = 20
ID_NAME = re.compile(r"(?i:(^|[\W_])id$|^id[\W_])|[a-z](Id|ID)$")


def describe_forecast(model: Model) -> dict[str, Any] | None:
    """Return an estimator's `forecast_`."""
    if (forecast := model.forecast) is None:
        return None
    schema = model.schema
    shape = forecast.shape
    column = schema.columns[forecast.column]
    slopes = np.zeros(len(model.link.base))
    series = None
    if forecast.level is not None:
        slopes += forecast.level.slopes()
        series = forecast.level.series
    for trend in (term for term in shape.terms if isinstance(term, Trend)):
        slopes += trend.slopes[-1] * shape.link.scale
        series = trend.series
    is_tested = np.isin(np.arange(len(shape.features)), shape.trees.nodes[:, FEATURE])
    parts = [
        part
        for block, ids in shape.features.of_kind(CalendarParts)
        for part in block.parts[is_tested[ids] & (block.columns == forecast.column)]
    ]
    return {
        "column": column.name,
        "end": pd.Index(decode(column, np.array([forecast.end])))[0],
        "ordinary_weight": forecast.ordinary_weight,
        "trees": len(shape.rounds),
        "trend": "none" if series is None else "curve",
        "scales": forecast.scales,
        "slope": (slopes * (1 if column.kind == "number" else _DAY)).squeeze().tolist(),
        "series": [] if series is None else [schema.names[j] for j in series.columns],
        "season": "days" if MONTH_AND_DAY in parts else "none",
        "day_of_month": DAY_OF_MONTH in parts,
    }


def forecast_sentence(model: Model) -> str:
    """Return what the model does about time, or "" if nothing."""
    if (facts := describe_forecast(model)) is None:
        return ""
    start = ""
    if facts["trend"] != "none":
        start = ", which goes on from the latest level"
        if facts["series"]:
            start += f" of each {' and '.join(map(repr, facts['series']))}"
    return (
        f"Column {facts['column']!r} orders the rows. Those after {value_text(facts['end'])} get a "
        f"forecast{start}."
    )


class Course(NamedTuple):
    """How a fit went: its learning curves, and where its members stopped."""

    losses: dict[str, Array]  # "train", and "validation" if there is one: by round, from round 1
    kept: Array  # the rounds that each bag member kept
    stopped: bool  # whether early stopping chose them

    @property
    def stop_text(self) -> str:
        first = self.kept.min()
        last = self.kept.max()
        if first == last:
            return f"stopped at round {last:,}"
        return f"members stopped at rounds {first:,} to {last:,}"


def course_of(explained: ExplainedModel) -> Course:
    losses = {name: curve for name, curve in explained.model.history.items() if name != "score"}
    members, kept = np.unique(explained.model.members, return_counts=True)
    kept = kept[members < explained.model.parameters.n_members]  # a forecast's have no curves
    return Course(losses, kept, bool(explained.parameters["early_stopping"]))


def findings_of(model: Model, max_bins: int) -> dict[str, str]:
    """Return what is suspect about a column, by its name."""
    features = model.features
    nodes = model.trees.nodes
    tested = {features.sources[f] for f in np.unique(nodes[nodes[:, FEATURE] >= 0, FEATURE])}
    plain = features.of_values
    n_rows = int(model.covers.max())  # the most that a tree was grown on
    findings = {}
    for j, column in enumerate(features.schema.columns):
        edges = features.edges_of(plain[j]) if j in plain else np.empty(0)
        if column.text or column.n_numbers:
            continue
        if column.is_id:
            findings[column.name] = "looks like an id, and was left out"
        elif column.kind == "number" and j not in plain:
            findings[column.name] = "looks like an id or noise, and was left out: it told nothing"
        elif len(column.levels) <= 1 and not len(edges):
            if (j,) not in tested:  # or else its blanks tell rows apart
                findings[column.name] = (
                    "is constant or blank, or never repeats, so it tells the model nothing"
                    if column.kind == "category"
                    else "is constant or blank, so it tells the model nothing"
                )
        elif len(column.levels) >= max(0.8 * n_rows, _FEWEST_ROWS):
            findings[column.name] = (
                f"looks like an id: it has {len(column.levels):,} levels, about one for each row"
            )
        elif _counts_rows(column, edges, n_rows, max_bins):
            findings[column.name] = (
                "looks like an id: its whole numbers are evenly spread, about one for each row"
            )
        elif len(edges) >= _FEWEST_EDGES and _are_whole(edges) and ID_NAME.search(column.name):
            findings[column.name] = "is named like an id, but is read as a quantity"
    return findings


def _are_whole(edges: Array) -> bool:
    """Return whether the edges lie between whole numbers."""
    return bool(np.isfinite(edges).all() and (edges % 0.5 == 0).all())


def _counts_rows(column: Column, edges: Array, n_rows: int, max_bins: int) -> bool:
    """Buckets are equally full, so those of row numbers are about as wide as they are full."""
    if column.kind != "number" or len(edges) < _FEWEST_EDGES or not _are_whole(edges):
        return False
    if n_rows < _FEWEST_ROWS or not 0.9 <= edges[-1] / n_rows - edges[0] / n_rows <= 2.5:
        return False
    if np.mean(edges % 1 != 0) < 0.25:  # the rounded edges of any numbers can be whole
        return False
    gaps = np.diff(edges)
    is_full = len(edges) >= min(n_rows, max_bins) / 2 - 1
    return bool(is_full and gaps.std() < max(0.1 * gaps.mean(), gaps.mean() ** 0.5))
