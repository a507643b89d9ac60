"""How far new rows have moved from those of `fit`, column by column and in their predictions."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtri

from gbtrees.backends.dask.partitions import in_memory
from gbtrees.data.display import decode, shortened, value_text
from gbtrees.data.profile import (
    N_MARKS,
    PROFILE_ROWS,
    Profile,
    binned_values,
    checksum,
    count_bins,
    count_ranges,
    counting_schema,
    familiarity,
    has_levels,
    hashed_sample,
    learn_profile,
)
from gbtrees.data.schema import MISSING, UNSEEN, Column
from gbtrees.data.table import Table
from gbtrees.explain.explained_model import ExplainedModel
from gbtrees.ops.arrays import Array

_MOST_ROWS = 100_000
_FIELDS = ("drift", "blank_in_fit", "blank_now", "unseen_now", "largest_change")
_FALSE_ALARMS = 0.05  # the chance that rows from the same source show any drift at all


def drift(explained: ExplainedModel, X: Any, reference: Any) -> pd.DataFrame:
    profile = explained.model.profile
    if reference is not None:
        table = explained.read(reference)
        profile = learn_profile(
            table=table,
            gains=explained.model.column_gains(),
            counted=_count_tokens(explained, reference),
            predictions=_predict(explained, table),
        )
    if profile is None:
        raise ValueError(
            "This model does not know what its training rows were like, as it was imported or "
            "comes from an earlier release. Pass some of them as reference."
        )
    return drift_of(explained, X, explained.read(X), profile)


def drift_of(explained: ExplainedModel, X: Any, table: Table, profile: Profile) -> pd.DataFrame:
    """Return the drift of the rows `X`, of which `table` is all or a sample."""
    counted = _count_tokens(explained, X) if len(profile.familiarity.marks) else None
    table = table.take(hashed_sample(table.n_rows, _MOST_ROWS)).copy()
    columns = explained.schema.columns
    gains = explained.model.column_gains()
    risk = _FALSE_ALARMS / (len(profile.columns) + len(profile.predictions.marks) + 1)
    rows = {
        j: _compare_column(explained, table, counted, profile, i, risk)
        for i, j in enumerate(profile.columns.tolist())
    }
    frame = pd.DataFrame(list(rows.values()), list(rows), _FIELDS).reindex(range(len(columns)))
    frame.insert(0, "kind", [column.role for column in columns])
    frame.insert(2, "importance", gains / (gains.sum() or 1))
    frame.insert(3, "weighted_drift", frame["drift"].astype(float) * frame["importance"])
    frame["prediction_drift"] = _compare_predictions(explained, table, profile, risk)
    frame.index = pd.Index(explained.schema.names, name="column")
    return frame.sort_values(["weighted_drift", "drift"], ascending=False, kind="stable")


def _compare_column(
    explained: ExplainedModel,
    table: Table,
    counted: Table | None,
    profile: Profile,
    i: int,
    risk: float,
) -> tuple[float, float, float, float, str]:
    """Return the `_FIELDS` of the profile's column `i`. Its drift is the largest of a few tests."""
    j = int(profile.columns[i])
    column = table.schema.columns[j]
    marks = profile.bins.marks[i]
    before = profile.bins.counts[i]
    now = count_bins(binned_values(table, j), column, marks)
    if _is_time_passing(explained, j, marks, now):  # which is no news, unless it goes blank
        marks = np.empty(0)
        before = np.array([before[0], before[1:].sum()])
        now = np.array([now[0], now[1:].sum()])
    old = before / max(before.sum(), 1)
    new = now / now.sum()
    moved = int(abs(new - old).argmax())
    change = f"{_bin_text(column, marks, moved)}: {old[moved]:.0%} to {new[moved]:.0%}"
    tests = [(_stability_index(before, now, risk), change)]

    unseen = np.nan
    if column.levels or has_levels(column):
        codes = table.column(j)
        unseen = float(np.mean(codes == UNSEEN))
        is_unseen = codes[codes != MISSING] == UNSEEN
        usual = profile.usual_unseen[i]
        if is_unseen.sum() > usual * len(is_unseen):
            expected = np.array([1 - usual, usual]) * before[1:].sum()
            index = _stability_index(expected, np.bincount(is_unseen), risk) * (1 - new[0])
            tests.append((index, f"unseen levels: {usual:.0%} to {is_unseen.mean():.0%}"))

    place = np.isin(profile.columns[:i], list(table.schema.texts)).sum()
    if column.text and counted is not None and place < len(profile.familiarity.marks):
        counts = count_ranges(familiarity(counted, j), profile.familiarity.marks[place])
        index = _stability_index(profile.familiarity.counts[place], counts, risk)
        tests.append((index, "how many of its words are common in fit"))
    index, change = max(tests, key=lambda test: test[0])
    return index, old[0], new[0], unseen, change


def _count_tokens(explained: ExplainedModel, X: Any) -> Table | None:
    if not explained.schema.texts:
        return None
    reader = explained.reader._replace(on_unseen="ignore")
    return reader.read(in_memory(X), counting_schema(explained.schema))


def _is_time_passing(explained: ExplainedModel, j: int, marks: Array, now: Array) -> bool:
    """Return whether a column orders the rows, or has dates that are mostly in its last range."""
    forecast = explained.model.forecast
    if forecast is not None and forecast.column == j:
        return True
    n_latest = now[1 + np.isfinite(marks).sum()]
    return explained.schema.columns[j].kind == "datetime" and n_latest > now[1:].sum() / 2


def _compare_predictions(
    explained: ExplainedModel, table: Table, profile: Profile, risk: float
) -> float:
    """Return the drift of the output that has moved most, or NaN if the profile has none."""
    if not len(profile.predictions.marks):
        return np.nan
    outputs = zip(_predict(explained, table).T, *profile.predictions, strict=False)
    return max(
        _stability_index(before, count_ranges(values, marks), risk)
        for values, marks, before in outputs
    )


def _predict(explained: ExplainedModel, table: Table) -> Array:
    """Return ``[row, output]`` for a sample of the rows, without offsets."""
    model = explained.model
    sample = table.take(hashed_sample(table.n_rows, 5 * PROFILE_ROWS))
    return model.task.respond(model.raw(sample, None, explained.count_threads()))


def _stability_index(before: Array, now: Array, risk: float) -> float:
    """Return the population stability index, less what chance gives two samples of these sizes.

    Chance gives more than that with the probability `risk`.
    """
    is_used = before + now > 0
    n_before = max(before.sum(), 1)
    n_now = now.sum()
    old = before[is_used] / n_before
    new = now[is_used] / n_now
    half_row = 0.5 / min(n_before, n_now)  # keeps a bin that is empty by chance from counting much
    index = ((new - old) * np.log((new + half_row) / (old + half_row))).sum()
    chance = chdtri(max(is_used.sum() - 1, 1), risk) * (1 / n_before + 1 / n_now)
    return max(float(index - chance), 0.0)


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
