"""How far new rows have moved from those of `fit`, column by column."""

from typing import Any

import numpy as np
import pandas as pd

from gbtrees.data.display import decode, shortened, value_text
from gbtrees.data.profile import (
    N_MARKS,
    Profile,
    binned_values,
    checksum,
    count_bins,
    has_levels,
    learn_profile,
)
from gbtrees.data.schema import UNSEEN, Column
from gbtrees.data.table import Table
from gbtrees.explain.explained_model import ExplainedModel
from gbtrees.ops.arrays import Array

_MOST_ROWS = 100_000
_FIELDS = ("drift", "blank_in_fit", "blank_now", "unseen_now", "largest_change")


def drift(explained: ExplainedModel, X: Any, reference: Any) -> pd.DataFrame:
    profile = explained.model.profile
    if reference is not None:
        profile = learn_profile(explained.read(reference), explained.model.column_gains())
    if profile is None:
        raise ValueError(
            "This model does not know what its training rows were like, as it was imported or "
            "comes from an earlier release. Pass some of them as reference."
        )
    return drift_of(explained, explained.read(X), profile)


def drift_of(explained: ExplainedModel, table: Table, profile: Profile) -> pd.DataFrame:
    table = table.take(np.arange(0, table.n_rows, -(-table.n_rows // _MOST_ROWS))).copy()
    columns = explained.schema.columns
    gains = explained.model.column_gains()
    rows = {}
    for j, marks, before in zip(profile.columns.tolist(), *profile[1:], strict=True):
        values = binned_values(table, j)
        now = count_bins(values, columns[j], marks)
        old = before / max(before.sum(), 1)
        new = now / now.sum()
        unseen = float(np.mean(values == UNSEEN)) if has_levels(columns[j]) else np.nan
        moved = int(abs(new - old).argmax())
        change = f"{_bin_text(columns[j], marks, moved)}: {old[moved]:.0%} to {new[moved]:.0%}"
        rows[j] = _stability_index(before, now), old[0], new[0], unseen, change
    frame = pd.DataFrame(list(rows.values()), list(rows), _FIELDS).reindex(range(len(columns)))
    frame.insert(0, "kind", [column.role for column in columns])
    frame.insert(2, "importance", gains / (gains.sum() or 1))
    frame.insert(3, "weighted_drift", frame["drift"].astype(float) * frame["importance"])
    frame.index = pd.Index(explained.schema.names, name="column")
    return frame.sort_values(["weighted_drift", "drift"], ascending=False, kind="stable")


def _stability_index(before: Array, now: Array) -> float:
    """Return the population stability index, less what two samples of one source would show."""
    is_used = before + now > 0
    n_before = max(before.sum(), 1)
    n_now = now.sum()
    # Two more rows, in the common proportions, keep an empty bin finite.
    prior = 2 * (before + now)[is_used] / (n_before + n_now)
    old = (before[is_used] + prior) / (n_before + 2)
    new = (now[is_used] + prior) / (n_now + 2)
    chance = (is_used.sum() - 1) * (1 / n_before + 1 / n_now)
    return max(float(((new - old) * np.log(new / old)).sum() - chance), 0.0)


def _bin_text(column: Column, marks: Array, place: int) -> str:
    if place == 0:
        return "blank"
    if has_levels(column):
        named = (x for x in column.levels if place <= N_MARKS and checksum(x) == marks[place - 1])
        return shortened(next(named, "other levels"))
    unit = Column("", "number") if column.kind == "category" else column
    ends = [None, *map(value_text, decode(unit, marks[~np.isnan(marks)])), None]
    low = ends[place - 1]
    high = ends[min(place, len(ends) - 1)]
    if low:
        text = f"{low} to {high}" if high else f"above {low}"
    else:
        text = f"up to {high}" if high else "filled"
    return f"length {text}" if column.text else text
