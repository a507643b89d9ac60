"""How far new rows have moved from those of `fit`, column by column and in their predictions."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtri

from gbtrees.backends.dask.partitions import in_memory
from gbtrees.data.display import decode, shortened, value_text
from gbtrees.data.profile import (
    N_MARKS,
    PROFILE_ROWS,
    Bins,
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
    if table.n_rows > _MOST_ROWS:
        table = table.take(hashed_sample(table.n_rows, _MOST_ROWS)).copy()
    schema = explained.schema
    risk = _FALSE_ALARMS / (len(profile.columns) + len(profile.predictions.marks) + 1)
    changes = _compare_columns(explained, table, counted, profile, risk)

    def by_column(values: Any) -> Array:
        """A column that the profile lacks has NaN."""
        spread = np.full(schema.n_columns, np.nan, np.asarray(values).dtype)
        spread[profile.columns] = values
        return spread

    gains = explained.model.column_gains()
    importances = gains / (gains.sum() or 1)
    drifts = by_column(changes.drifts)
    prediction_drift = _compare_predictions(explained, table, profile, risk)
    fields = {
        "kind": np.array([column.role for column in schema.columns], object),
        "drift": drifts,
        "importance": importances,
        "weighted_drift": drifts * importances,
        "blank_in_fit": by_column(changes.blank_in_fit),
        "blank_now": by_column(changes.blank_now),
        "unseen_now": by_column(changes.unseen_now),
        "largest_change": by_column(changes.texts),
        "prediction_drift": np.full_like(drifts, prediction_drift),
    }
    order = np.lexsort([-drifts, -fields["weighted_drift"]])
    index = pd.Index([schema.names[j] for j in order.tolist()], name="column")
    return pd.DataFrame({name: values[order] for name, values in fields.items()}, index, copy=False)


class _Changes(NamedTuple):
    """What has happened to each of a profile's columns."""

    drifts: Array  # the largest of a few tests
    texts: Array  # what that test found
    blank_in_fit: Array
    blank_now: Array
    unseen_now: Array


def _compare_columns(
    explained: ExplainedModel, table: Table, counted: Table | None, profile: Profile, risk: float
) -> _Changes:
    positions = profile.columns.tolist()
    columns = [table.schema.columns[j] for j in positions]
    marks = profile.bins.marks.copy()
    before = profile.bins.counts.astype(np.int64)
    now = np.empty_like(before)
    for i, j in enumerate(positions):
        now[i] = count_bins(binned_values(table, j), columns[i], marks[i])
        if _is_time_passing(explained, j, marks[i], now[i]):  # no news, unless it goes blank
            marks[i] = np.nan
            for counts in (before[i], now[i]):
                counts[1] = counts[1:].sum()
                counts[2:] = 0
    old = before / before.sum(axis=1, keepdims=True).clip(1)
    new = now / now.sum(axis=1, keepdims=True)
    texts = [
        f"{_bin_text(columns[i], marks[i], moved)}: {old[i, moved]:.0%} to {new[i, moved]:.0%}"
        for i, moved in enumerate(abs(new - old).argmax(axis=1).tolist())
    ]
    changes = _Changes(
        drifts=_stability_index(before, now, risk),
        texts=np.array(texts, object),
        blank_in_fit=old[:, 0],
        blank_now=new[:, 0],
        unseen_now=np.full(len(positions), np.nan),
    )

    def offer(i: int, index: Array, text: str) -> None:
        if index > changes.drifts[i]:
            changes.drifts[i] = index
            changes.texts[i] = text

    for i in [i for i, column in enumerate(columns) if column.levels or has_levels(column)]:
        codes = table.column(positions[i])
        changes.unseen_now[i] = np.mean(codes == UNSEEN)
        is_unseen = codes[codes != MISSING] == UNSEEN
        usual = profile.usual_unseen[i]
        if is_unseen.sum() > usual * len(is_unseen):
            expected = np.array([1 - usual, usual]) * before[i, 1:].sum()
            index = _stability_index(expected, np.bincount(is_unseen), risk) * (1 - new[i, 0])
            offer(i, index, f"unseen levels: {usual:.0%} to {is_unseen.mean():.0%}")
    if counted is not None:
        of_texts = (i for i, column in enumerate(columns) if column.text)
        for i, text_marks, text_counts in zip(of_texts, *profile.familiarity, strict=False):
            counts = count_ranges(familiarity(counted, positions[i]), text_marks)
            index = _stability_index(text_counts, counts, risk)
            offer(i, index, "how many of its words are common in fit")
    return changes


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
    if explained.schema.columns[j].kind != "datetime":
        return False
    return bool(now[1 + np.isfinite(marks).sum()] > now[1:].sum() / 2)


def _compare_predictions(
    explained: ExplainedModel, table: Table, profile: Profile, risk: float
) -> float:
    """Return the drift of the output that has moved most, or NaN if the profile has none.

    Held-out rows were each predicted by one member, which scatters more than the whole bag does.
    The training rows are predicted by the bag, but too surely. New rows lie between the two, so
    they must differ from both.
    """
    if not len(profile.predictions.marks):
        return np.nan
    outputs = _predict(explained, table).T

    def drift_from(bins: Bins) -> float:
        return max(
            float(_stability_index(before, count_ranges(values, marks), risk))
            for values, marks, before in zip(outputs, *bins, strict=False)
        )

    return min(
        drift_from(bins) for bins in (profile.predictions, profile.fitted) if len(bins.marks)
    )


def _predict(explained: ExplainedModel, table: Table) -> Array:
    """Return ``[row, output]`` for a sample of the rows, without offsets."""
    model = explained.model
    sample = table.take(hashed_sample(table.n_rows, 5 * PROFILE_ROWS))
    return model.task.respond(model.raw(sample, None, explained.count_threads()))


def _stability_index(before: Array, now: Array, risk: float) -> Array:
    """Return the population stability index, less what chance gives two samples of these sizes.

    Chance gives more than that with the probability `risk`. The last axis is of the bins.
    """
    n_before = np.maximum(before.sum(axis=-1, keepdims=True), 1)
    n_now = now.sum(axis=-1, keepdims=True)
    old = before / n_before
    new = now / n_now
    # This keeps a bin that is empty by chance from counting much.
    half_row = 0.5 / np.minimum(n_before, n_now)
    index = ((new - old) * np.log((new + half_row) / (old + half_row))).sum(axis=-1)
    n_used = (before + now > 0).sum(axis=-1)
    chance = chdtri(np.maximum(n_used - 1, 1), risk) * (1 / n_before + 1 / n_now)[..., 0]
    return np.maximum(index - chance, 0.0)


def _bin_text(column: Column, marks: Array, place: int) -> str:
    if place == 0:
        return "blank"
    if has_levels(column):
        named = (x for x in column.levels if place <= N_MARKS and checksum(x) == marks[place - 1])
        return shortened(next(named, "other levels"))
    unit = Column("", "number") if column.kind == "category" else column
    edges = marks[marks == marks]
    ends = list(map(value_text, decode(unit, edges[max(place - 2, 0) : place])))
    low = ends[0] if place > 1 and ends else None
    high = ends[-1] if place <= len(edges) else None
    if low:
        text = f"{low} to {high}" if high else f"above {low}"
    else:
        text = f"up to {high}" if high else "filled"
    return f"length {text}" if column.text else text
