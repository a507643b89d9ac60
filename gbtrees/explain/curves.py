"""The numbers behind the pictures of effects and calibration, for plots and the report alike."""

from collections.abc import Sequence

import numpy as np

from gbtrees.data.schema import MISSING, Column
from gbtrees.data.table import MatrixStore, Table
from gbtrees.explain.subject import Subject
from gbtrees.ops.arrays import Array


def sample_rows(n_rows: int, most: int) -> Array:
    """All rows, or a random `most` of them: the same ones every time."""
    if n_rows <= most:
        return np.arange(n_rows)
    return np.sort(np.random.default_rng(0).choice(n_rows, most, replace=False))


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
        grid = np.append(grid, [np.nan] * bool(len(grid) and np.isnan(values).any()))
    if not len(grid):
        raise ValueError(f"Column {column.name!r} of X has no value that the model knows to plot.")
    return grid


def predict_over(
    subject: Subject, table: Table, columns: Sequence[int], points: Array, most_rows: int
) -> Array:
    """Return ``[point, row, output]``, with `columns` set to each of the `points` in turn."""
    rows = table.block(sample_rows(table.n_rows, most_rows))

    def predict(point: Array) -> Array:
        rows[columns] = point[:, None]
        return subject.predict(Table(table.schema, MatrixStore(rows.T), rows.shape[1]))

    return np.array([predict(point) for point in points])


def bin_means(
    x: Array, y: Array, weights: Array, n_bins: int, is_chance: bool = False
) -> tuple[Array, ...]:
    """In equally heavy bins of `x`: the means of both, and the standard error of that of `y`.

    Rows with no weight or no `y` are left out.
    """
    is_used = (weights > 0) & ~np.isnan(y)
    x, y, weights = x[is_used], y[is_used], weights[is_used]
    order = np.argsort(x)
    places = np.append(0, np.cumsum(weights[order]))[np.searchsorted(x[order], x)] / weights.sum()
    if is_chance:  # a good classifier's crowd at 0 and 1, so go halfway to equally wide bins
        places = (places + x / (x.max(initial=0) or 1)) / 2
    bins = np.unique(np.floor(places * n_bins + 1e-9), return_inverse=True)[1]
    totals = np.bincount(bins, weights)
    x_means, y_means = (np.bincount(bins, weights * one) / totals for one in (x, y))
    lengths = np.zeros(len(totals))
    np.hypot.at(lengths, bins, weights * (y - y_means[bins]))  # squares could overflow
    return x_means, y_means, lengths / totals
