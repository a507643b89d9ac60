"""Importances, partial dependence and calibration: the numbers behind plots and the report."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gbtrees.data.accepts import check, one_of
from gbtrees.data.numbers import numbers_in
from gbtrees.data.schema import MISSING, UNSEEN, Column
from gbtrees.data.table import MatrixStore, Table
from gbtrees.explain.explained_model import ExplainedModel
from gbtrees.explain.shap.prepared import explainer_of
from gbtrees.ops.arrays import Array
from gbtrees.ops.trees.ensemble import FEATURE
from gbtrees.tasks.distribution import Distribution

_MOST_UNSEEN = 0.05  # of the rows
_LEVELS = np.arange(1, 20) / 20


def importances(explained: ExplainedModel, kind: str, X: Any = None) -> pd.Series:
    """Return how much each column matters, by its name, the largest first."""
    model = explained.model
    check("kind", kind, one_of("gain", "split", "shap"))
    if (kind == "shap") != (X is not None):
        raise ValueError('kind="shap" needs the rows X to average over, and no other kind takes X.')
    if kind == "shap":
        values = explainer_of(model).mean_sizes(explained.read(X), explained.count_threads)
    elif kind == "gain":
        values = model.column_gains()
        values = values / (values.sum() or 1)
    else:
        tested = model.trees.nodes[:, FEATURE]
        counts = np.bincount(tested[tested >= 0], minlength=len(model.features))
        values = counts @ model.features.source_shares(model.column_gains())
    series = pd.Series(values, pd.Index(explained.schema.names, name="column"), float, name=kind)
    return series.sort_values(ascending=False, kind="stable")


def sample_rows(n_rows: int, most: int) -> Array:
    """All rows, or a random `most` of them: the same ones every time."""
    if n_rows <= most:
        return np.arange(n_rows)
    return np.sort(np.random.default_rng(0).choice(n_rows, most, replace=False))


def as_plotted(table: Table, j: int) -> tuple[Column, int]:
    """Return a column and its place. One with numbers goes by those, unless its levels will do."""
    column = table.schema.columns[j]
    if column.is_id or column.text or column.vector_length:
        raise ValueError(
            f"Column {column.name!r} holds {column.role}s, which have no grid of values."
        )
    if column.has_number and np.mean(table.column(j) == UNSEEN) > _MOST_UNSEEN:
        return table.schema.by_number(j)
    return column, j


def grid_of(column: Column, values: Array, most_points: int, most_levels: int) -> Array:
    """Return the commonest levels, or numbers from the 1st to the 99th percentile and any NaN."""
    if column.kind == "category":
        codes, counts = np.unique(values[values >= MISSING], return_counts=True)
        grid = codes[np.argsort(-counts, kind="stable")[:most_levels]]
        if column.order:
            ranks = {column.level_codes[level]: rank for rank, level in enumerate(column.order)}
            grid = np.array(sorted(grid, key=lambda code: ranks.get(code, len(ranks))))
    else:
        finite = values[np.isfinite(values)]
        grid = np.unique(finite)
        if len(grid) > most_points:
            inner = np.quantile(finite, np.linspace(0.01, 0.99, most_points), method="nearest")
            grid = np.unique(inner if inner[0] < inner[-1] else grid[:: len(grid) // most_points])
        if len(grid) and np.isnan(values).any():
            grid = np.append(grid, np.nan)
    if not len(grid):
        raise ValueError(f"Column {column.name!r} of X has no value that the model knows to plot.")
    return grid


def predict_over(
    explained: ExplainedModel, table: Table, columns: Sequence[int], points: Array, most_rows: int
) -> Array:
    """Return ``[point, row, output]``, with the places `columns` set to each of the `points`."""
    rows = table.block(sample_rows(table.n_rows, most_rows))

    def predict(point: Array) -> Array:
        rows[columns] = point[:, None]
        for j, (place, *_) in table.schema.number_places.items():  # the two readings must agree
            column = table.schema.columns[j]
            if place in columns:
                rows[j] = UNSEEN
            elif j in columns:
                level = column.levels[int(rows[j, 0])] if rows[j, 0] >= 0 else ""
                rows[place] = numbers_in([level], column.convention)
        return explained.predict(Table(table.schema, MatrixStore(rows.T), rows.shape[1]))

    return np.array([predict(point) for point in points])


class Bins(NamedTuple):
    """In each bin of `x`: the means of `x` and `y`, and the standard error of that of `y`."""

    x: Array
    y: Array
    errors: Array


def bin_means(x: Array, y: Array, weights: Array, n_bins: int, is_chance: bool = False) -> Bins:
    """The bins are equally heavy. Rows with no weight or no `y` are left out."""
    is_used = (weights > 0) & ~np.isnan(y)
    x, y, weights = (values[is_used] for values in (x, y, weights))
    order = np.argsort(x)
    places = np.append(0, np.cumsum(weights[order]))[np.searchsorted(x[order], x)] / weights.sum()
    if is_chance:  # a good classifier's crowd at 0 and 1, so go halfway to equally wide bins
        places = (places + x / (x.max(initial=0) or 1)) / 2
    bins = np.unique(np.floor(places * n_bins + 1e-9), return_inverse=True)[1]
    totals = np.bincount(bins, weights)
    y_means = np.bincount(bins, weights * y) / totals
    lengths = np.zeros(len(totals))
    np.hypot.at(lengths, bins, weights * (y - y_means[bins]))  # squares could overflow
    return Bins(np.bincount(bins, weights * x) / totals, y_means, lengths / totals)


def quantile_coverages(distribution: Distribution, y: Array, weights: Array, k: int) -> Array:
    """As `coverages`, for 19 quantiles of the distribution of target `k`.

    A target that ties with a quantile counts in part, by the chance that the distribution gives it.
    """
    targets = y.reshape(distribution.shape)
    above = distribution.cdf(targets).reshape(y.shape)[:, k]
    below = distribution.cdf(np.nextafter(targets, -np.inf)).reshape(y.shape)[:, k]
    results = np.full((len(_LEVELS), 3), np.nan)
    for result, level in zip(results, _LEVELS, strict=True):
        parts = ((level - below) / (above - below).clip(1e-12)).clip(0, 1)
        bins = bin_means(weights, np.where(np.isnan(y[:, k]), np.nan, parts), weights, n_bins=1)
        if len(bins.y):
            result[:] = level, bins.y[0], bins.errors[0]
    return results


def coverages(quantiles: list[float], y: Array, predictions: Array, weights: Array) -> Array:
    """For each output: its quantile, the share of `y` at or below it, and that share's error."""
    results = np.full((y.shape[1], 3), np.nan)
    results[:, 0] = quantiles
    is_below = np.where(np.isnan(y), np.nan, y <= predictions)
    for k, flags in enumerate(is_below.T):
        bins = bin_means(weights, flags, weights, n_bins=1)
        if len(bins.y):
            results[k, 1:] = bins.y[0], bins.errors[0]
    return results
