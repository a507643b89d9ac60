"""The column that orders the rows, their period, and splits that test on later rows."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from gbtrees.data.inputs.matching import column_positions
from gbtrees.data.schema import Schema
from gbtrees.data.table import Table
from gbtrees.features.constraints import Constraints
from gbtrees.features.feature_set import FeatureSet
from gbtrees.ops.arrays import Array
from gbtrees.training.dataset import Dataset
from gbtrees.training.training_set import TrainingSet
from gbtrees.training.tuning import TimeColumnSettings, Tuning

DAY = 86_400  # seconds
YEAR = 365.25 * DAY

# These words in its name tell that a date is an attribute of the rows, where its values cannot.
_ATTRIBUTE = re.compile(
    r"birth(day|date)?|born|dob|bday|hired?|founded|built|join(ed)?|since|signup|"
    r"regist(ered|ration)|expir(y|es|ation)|due|last|first"
)


def choose_time_column(
    data: Dataset, asked: Any, constraints: Constraints, tuning: Tuning
) -> int | None:
    """Return the column that orders the rows, if they can have a forecast under the constraints."""
    if asked is None:
        return None
    is_named = not (isinstance(asked, str) and asked == "auto")
    j = _named_column(data.schema, asked) if is_named else _find_column(data, tuning)
    if j is None:
        return None
    if not (constraints.groups or (constraints.directions and constraints.directions[j])):
        return j
    if is_named:
        raise ValueError(
            "A forecast moves every prediction with the time, so time_column cannot go with "
            "interaction_cst, or with monotonic_cst on that column."
        )
    return None


def main_period(times: Array, settings: TimeColumnSettings) -> tuple[float, float]:
    """Return the first and last of some finite times, without the few that lie far from the rest.

    One row with a mistyped year would otherwise end the training period decades from now.
    """
    shares = [settings.stray_share, 1 - settings.stray_share]
    low, high = np.quantile(times, shares, method="nearest")
    distinct = np.unique(times)
    gaps = np.flatnonzero(np.diff(distinct) > settings.stray_gap * (high - low))
    first = distinct[gaps + 1][distinct[gaps + 1] <= low].max(initial=distinct[0])
    last = distinct[gaps][distinct[gaps] >= high].min(initial=distinct[-1])
    return float(first), float(last)


def keep_strays_apart(features: FeatureSet, rows: TrainingSet, column: int) -> FeatureSet:
    """Give any times far past the main period a bucket of their own.

    They would otherwise share that of the newest rows, which all later rows fall in.
    """
    times = rows.tables.join(Table.column, column, rows.edge_sample)
    times = times[np.isfinite(times)]
    if (feature := features.of_values.get(column)) is None or not len(times):
        return features
    first, last = main_period(times, rows.tuning.dates)
    if last == times.max():
        return features
    edges = features.edges_of(feature)
    edges = edges[edges < last][: rows.max_bins - 2]
    limit = last + rows.tuning.dates.stray_gap * (last - first) / 2
    return features.with_edges({feature: np.append(edges, limit)})


def forward_splits(
    times: Array, origins: Sequence[float], reach: float
) -> list[tuple[Array, Array]]:
    """Return the positions of rows to train on, and of later ones. No time is on both sides.

    Each of the `origins` is the share of the rows that are trained on, and `reach` that of the
    rows that follow. A row with no time is always trained on.
    """
    known = times[np.isfinite(times)]
    splits = {}
    for origin in origins:
        start, stop = np.quantile(known, [origin, min(origin + reach, 1)], method="higher")
        is_last = origin + reach >= 1
        is_later = (times == start) | ((times > start) & (is_last | (times < stop)))
        if start > known.min():
            splits[start] = np.flatnonzero(~(times >= start)), np.flatnonzero(is_later)
    return list(splits.values())


def forward_folds(data: Dataset, column: int, n_folds: int) -> list[tuple[Array, Array]]:
    """Return splits that each test on a stretch of time, and train on all the rows before it."""
    origins = np.arange(1, n_folds + 1) / (n_folds + 1)
    reach = 1 / (n_folds + 1) + 1e-9
    return forward_splits(data.tables.join(Table.column, column), origins.tolist(), reach)


def _find_column(data: Dataset, tuning: Tuning) -> int | None:
    dates = [j for j, column in enumerate(data.schema.columns) if column.kind == "datetime"]
    if not dates or len(data) < tuning.dates.fewest_rows:
        return None
    tables = data.sample(tuning.samples.large, key=0).tables
    strengths = [
        _strength(data.schema.names[j], tables.join(Table.column, j), tuning.dates) for j in dates
    ]
    return dates[int(np.argmax(strengths))] if max(strengths) else None


def _named_column(schema: Schema, asked: Any) -> int:
    (j,) = column_positions([asked], schema.heading, "time_column")
    if schema.columns[j].kind == "category":
        raise ValueError(
            f"time_column is {schema.names[j]!r}, which holds neither dates nor numbers."
        )
    return j


def _strength(name: str, times: Array, settings: TimeColumnSettings) -> float:
    """Return 0 for a date that is an attribute of the rows, such as a birthday, and else more.

    The date of the rows is seldom blank. The rows are sorted by it; or else they run up to its last
    value, and cover either a few years or every step of a calendar equally.
    """
    known = times[np.isfinite(times)]
    if len(known) < (1 - settings.most_blanks) * len(times):
        return 0
    first, last = main_period(known, settings)
    known = known[(first <= known) & (known <= last)]
    distinct, counts = np.unique(known, return_counts=True)
    if len(distinct) < settings.fewest_times:
        return 0
    steps = np.diff(known)
    in_order = max((steps > 0).sum(), (steps < 0).sum()) / np.count_nonzero(steps)
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    is_attribute = any(_ATTRIBUTE.fullmatch(word.lower()) for word in words)
    if in_order >= settings.least_order:
        return 2 + in_order - is_attribute
    gaps = np.diff(distinct)
    is_calendar = np.mean(gaps < 1.2 * gaps.min()) > 0.9 and np.diff(counts).var() < counts.mean()
    is_short = last - first <= settings.most_unordered_years * YEAR
    tapers = np.mean(known > last - (last - first) / 10) < settings.least_final_share
    return float((is_short or is_calendar) and not (is_attribute or tapers))
