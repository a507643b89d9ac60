"""Rows that might have been in a table, made from pairs of its rows that are near each other.

This follows MUNGE (Bucila, Caruana and Niculescu-Mizil, "Model compression").
"""

import math

import numpy as np

from gbtrees.data.schema import UNSEEN
from gbtrees.data.table import ColumnStore, Table
from gbtrees.features.kinds.levels import large_categories
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.threads import chunks_of
from gbtrees.training.teaching.coordinates import (
    Coordinates,
    find_centres,
    nearest_centres,
    owners_of_places,
    squared_distances,
)
from gbtrees.training.training_set import TrainingSet

_SEARCHED_ROWS = 2_000  # among which a row's neighbours are looked for


def synthesize(
    rows: TrainingSet,
    block: Array,
    coordinates: Coordinates,
    anchors: Array,
    breadth: float,
    key: int,
) -> Table:
    """Return a row for each of the `anchors`, which number some rows of ``block[place, row]``.

    A number lies on the line through the anchor's and a neighbour's, and a level is one of theirs.
    The first time that an anchor comes, it is left as it is. With a `breadth` under 1, the rows
    stay closer to their anchors.
    """
    settings = rows.tuning.student
    schema = rows.schema
    generator = np.random.default_rng(key)
    size = len(anchors)
    n_neighbours = math.ceil(breadth * settings.n_neighbours)
    neighbours = _find_neighbours(coordinates, block, n_neighbours)
    ranks = np.square(generator.random(size)) * n_neighbours
    partners = neighbours[anchors, ranks.astype(np.intp)]
    is_changed = np.ones(size, bool)
    is_changed[np.unique(anchors, return_index=True)[1]] = False
    # Half of the rows stay on one line in all their columns, as correlated columns would.
    is_on_line = generator.random(size) < 0.5
    reach = (-breadth * settings.overshoot, 1 + breadth * settings.overshoot)
    along_line = generator.uniform(*reach, size)
    new_shares = dict.fromkeys(large_categories(schema, rows.settings), settings.new_share)
    new_shares |= rows.entities.new_shares

    owners = owners_of_places(schema)
    columns = {}
    for j, column in enumerate(schema.columns):
        is_stranger = generator.random(size) < breadth * settings.stranger_share
        others = np.where(is_stranger, generator.integers(block.shape[1], size=size), partners)
        steps = np.where(is_on_line, along_line, generator.uniform(*reach, size)) * is_changed
        for place in np.flatnonzero(owners == j).tolist():
            is_level = place == j and (column.kind == "category" or j in rows.entities.codes)
            columns[place] = _between(block[place], anchors, others, steps, is_level)
        if j in new_shares:
            is_new = is_changed & (generator.random(size) < new_shares[j])
            # Codes are whole numbers, so no known one has a half.
            new = UNSEEN if column.kind == "category" else columns[j] + 0.5
            columns[j] = np.where(is_new, new, columns[j])
    return Table(schema, ColumnStore([columns[place] for place in range(len(block))]), size)


def _between(values: Array, anchors: Array, others: Array, steps: Array, is_level: bool) -> Array:
    """Return values that real rows have, each some step from an anchor's toward another's."""
    starts = values[anchors]
    ends = values[others]
    nearer = np.where(steps > 0.5, ends, starts)
    distinct = np.unique(values[np.isfinite(values)])
    if is_level or len(distinct) <= 2:
        return nearer
    with np.errstate(over="ignore", invalid="ignore"):
        between = starts + steps * (ends - starts)
    places = (distinct[1:] / 2 + distinct[:-1] / 2).searchsorted(between)
    return np.where(np.isfinite(between), distinct[places], nearer)


def _find_neighbours(coordinates: Coordinates, block: Array, n_neighbours: int) -> Array:
    """Return ``[row, rank]``: the nearest other rows within each one's cluster."""
    scales = coordinates.importances[coordinates.axis_ids] ** 0.25
    points = coordinates.of(block) * scales.astype(np.float32)
    cells = nearest_centres(points, find_centres(points, _SEARCHED_ROWS))
    neighbours = np.empty((len(points), n_neighbours), np.intp)
    for cell in np.unique(cells):
        members = np.flatnonzero(cells == cell)
        for chunk in chunks_of(len(members), 2 * _SEARCHED_ROWS):
            rows = members[chunk]
            squares = squared_distances(points[rows], points[rows])
            np.fill_diagonal(squares, np.inf)
            n_found = min(n_neighbours, len(rows))
            nearest = np.argpartition(squares, n_found - 1)[:, :n_found]
            order = np.take_along_axis(squares, nearest, axis=1).argsort(kind="stable")
            nearest = np.take_along_axis(nearest, order, axis=1)
            neighbours[rows] = rows[nearest[:, np.arange(n_neighbours) % n_found]]
    return neighbours
