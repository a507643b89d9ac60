"""Finding the column that orders the rows."""

import re
from typing import Any

import numpy as np

from gbtrees.data.inputs.matching import column_positions
from gbtrees.data.schema import Schema
from gbtrees.data.table import Table
from gbtrees.features.constraints import Constraints
from gbtrees.ops.arrays import Array
from gbtrees.training.dataset import Dataset

YEAR = 365.25 * 86_400
FEWEST_ROWS, FEWEST_TIMES = 48, 8

_SAMPLE_ROWS = 50_000
_MOST_BLANKS = 0.05
_IN_ORDER = 0.9  # of the steps from a row to the next
_LONGEST_UNORDERED = 15 * YEAR
_ATTRIBUTE = re.compile(
    r"(?i)birth|born|dob\b|bday|hire|founded|built|join|since|sign_?up|regist|expir|\bdue|last|first"
)


def choose_time_column(data: Dataset, asked: Any, constraints: Constraints) -> int | None:
    """Return the column that orders the rows, if they can have a forecast under the constraints."""
    j = _find_time_column(data, asked)
    if j is None or not (
        constraints.groups or (constraints.directions and constraints.directions[j])
    ):
        return j
    if isinstance(asked, str) and asked == "auto":
        return None
    raise ValueError(
        "time_column puts the time in every branch of the trees, so it cannot go with "
        "interaction_cst, or with monotonic_cst on that column."
    )


def _find_time_column(data: Dataset, asked: Any) -> int | None:
    """Return the position of the column that `time_column` names, or of the one that it finds."""
    if asked is None:
        return None
    if not (isinstance(asked, str) and asked == "auto"):
        return _named(data.schema, asked)
    dates = [j for j, column in enumerate(data.schema.columns) if column.kind == "datetime"]
    if not dates or len(data) < FEWEST_ROWS:
        return None
    tables = data.sample(_SAMPLE_ROWS, key=0).tables
    strengths = [_strength(data.schema.names[j], tables.join(Table.column, j)) for j in dates]
    return dates[int(np.argmax(strengths))] if max(strengths) else None


def _named(schema: Schema, asked: Any) -> int:
    (j,) = column_positions([asked], schema.heading, "time_column")
    if schema.columns[j].kind == "category":
        raise ValueError(
            f"time_column is {schema.names[j]!r}, which holds neither dates nor numbers."
        )
    return j


def _strength(name: str, times: Array) -> float:
    """Return 0 for a date that is an attribute of the rows, such as a birthday, and else more.

    The date of the rows is seldom blank. The rows are sorted by it; or else they run up to its last
    value, and cover either a few years or every step of a calendar equally.
    """
    known = times[np.isfinite(times)]
    distinct, counts = np.unique(known, return_counts=True)
    if len(known) < (1 - _MOST_BLANKS) * len(times) or len(distinct) < FEWEST_TIMES:
        return 0
    steps, span = np.diff(known), distinct[-1] - distinct[0]
    in_order = max((steps > 0).sum(), (steps < 0).sum()) / np.count_nonzero(steps)
    is_attribute = bool(_ATTRIBUTE.search(name.replace("_", " ")))
    if in_order >= _IN_ORDER and not re.search(r"(?i)birth|born|dob|bday", name):
        return 2 + in_order - is_attribute
    gaps = np.diff(distinct)
    is_calendar = np.mean(gaps < 1.2 * gaps.min()) > 0.9 and np.diff(counts).var() < counts.mean()
    tapers = np.mean(known > distinct[-1] - span / 10) < 0.03
    return float(not (is_attribute or tapers) and (span <= _LONGEST_UNORDERED or is_calendar))
