"""Finding the series of a panel: the columns whose combinations each have a level of their own."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd

from gbtrees.data.table import Table
from gbtrees.model.series import Label, Series
from gbtrees.ops.arrays import Array
from gbtrees.training.dataset import Part
from gbtrees.training.tuning import ForecastSettings


def find_series(
    rows: Part, times: Array, targets: Array, columns: Sequence[int], settings: ForecastSettings
) -> Series:
    """Add, in turn, that of the `columns` with which a line for each series fits the rows best."""
    moments = pd.factorize(times)[0]
    candidates = {j: _codes(rows.table, j, moments) for j in columns}
    room = min(settings.most_series, len(rows) / settings.usual_series_rows)
    chosen: list[int] = []
    keys = np.zeros(len(rows), np.int64)
    least_error = _unexplained(keys, times, targets)
    while len(chosen) < settings.most_series_columns:
        joined = {
            j: pd.factorize(keys * (len(rows) + 1) + codes + 1)[0]
            for j, codes in candidates.items()
            if codes is not None and j not in chosen
        }
        errors = {j: _unexplained(x, times, targets) for j, x in joined.items() if x.max() < room}
        if not errors or min(errors.values()) >= (1 - settings.least_series_gain) * least_error:
            break
        best = min(errors, key=errors.__getitem__)
        chosen.append(best)
        keys = joined[best]
        least_error = errors[best]
        if len(pd.unique(keys * len(rows) + moments)) == len(rows):
            break  # each series has one row at a time, so any other column only describes it

    counts = np.bincount(keys, None if rows.is_repeat is None else ~rows.is_repeat)
    first_rows = np.unique(keys, return_index=True)[1][counts >= settings.fewest_series_rows]
    combinations = zip(*(labels_of(rows.table, j, first_rows) for j in chosen), strict=True)
    known = tuple(labels for labels in combinations if None not in labels)
    if not known:
        return Series()
    by_column = [list(dict.fromkeys(labels)) for labels in zip(*known, strict=True)]
    if math.prod(map(len, by_column)) <= min(settings.most_series, 10 * len(known)):
        known = tuple(product(*by_column))  # the other combinations may yet come
    return Series(tuple(chosen), known)


def labels_of(table: Table, j: int, rows: Array) -> list[Label]:
    """Return what some rows have in a column, or None for a blank or a pooled level."""
    column = table.schema.columns[j]
    values = table.column(j, rows).tolist()
    if column.kind != "category":
        return [value if math.isfinite(value) else None for value in values]  # type: ignore[misc]
    return [column.levels[int(code)] if code >= 0 else None for code in values]  # type: ignore[misc]


def guess_absent_series(states: Array, series: Series, has_rows: Array, are_logs: bool) -> Array:
    """Give a combination that has no rows the sum of what each of its labels adds to the others.

    Levels that `are_logs` may add up as they are or as quantities. The better fit is taken.
    """
    if has_rows.all() or len(series.columns) < 2:
        return states
    guesses = _fit_sums(states, series, has_rows)
    if are_logs:
        sizes = np.exp(states[:, :1].clip(max=100))
        sums = _fit_sums(np.hstack([sizes, sizes * states[:, 1:]]), series, has_rows)
        if (sums[:, 0] > 0).all():
            other = np.hstack([np.log(sums[:, :1]), sums[:, 1:] / sums[:, :1]])
            guesses = min(guesses, other, key=lambda x: abs(x - states)[has_rows, 0].sum())
    return np.where(has_rows[:, None], states, guesses)


def _fit_sums(values: Array, series: Series, has_rows: Array) -> Array:
    """Return the fit of ``values[series, i]`` by an effect for each label of each column."""
    by_column = [pd.factorize(np.array(x, object))[0] for x in zip(*series.levels, strict=True)]
    fitted = np.zeros_like(values)
    for codes in by_column * 6:
        errors = np.zeros((codes.max() + 1, values.shape[1]))
        np.add.at(errors, codes[has_rows], (values - fitted)[has_rows])
        fitted += (errors / np.bincount(codes, has_rows).clip(1)[:, None])[codes]
    return fitted


def _codes(table: Table, j: int, moments: Array) -> Array | None:
    """Return a column's codes if it may name a series. Numbers must each occur at most times."""
    column = table.schema.columns[j]
    values = table.column(j)
    is_whole = column.kind == "number" and (np.modf(values)[0] == 0).all()
    if column.is_id or not (column.levels or is_whole):
        return None
    codes, distinct = pd.factorize(values)
    n_pairs = len(pd.unique(moments * len(distinct) + codes))
    is_panel = n_pairs > max(1.5, 0.5 * len(distinct)) * moments.max()
    return codes if column.levels or is_panel else None


def _unexplained(keys: Array, times: Array, targets: Array) -> float:
    """Return the variance of ``targets[k, row]`` about a line for each key, allowing for chance."""
    counts = np.bincount(keys)

    def centre(values: Array) -> Array:
        return np.asarray(values - (np.bincount(keys, values) / counts)[keys])

    x = centre(times / np.ptp(times))
    total = 0.0
    for y in map(centre, targets):
        slopes = np.bincount(keys, x * y) / np.bincount(keys, x * x).clip(1e-12)
        total += ((y - slopes[keys] * x) ** 2).sum()
    return total / max(len(keys) - 2 * len(counts), 1)
