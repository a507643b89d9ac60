"""Regression by a Gaussian process, with exact predictions for rows that are left out.

The work is cubic in the rows. So a large table is cut into *cells* of nearby points, and each has
an *expert*: a process of its own rows and the nearest others.
"""

from typing import NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.threads import chunks_of, parallel_map
from gbtrees.training.config import Context
from gbtrees.training.teaching.coordinates import find_centres, nearest_centres, squared_distances
from gbtrees.training.teaching.covariance import Covariance
from gbtrees.training.tuning import ProcessSettings

_CHUNK_ROWS = 1024


class _Expert(NamedTuple):
    """A prediction is the sum of its rows' duals, each times its covariance with the point."""

    mapped: Array  # [component, row, coordinate]
    duals: Array  # [row, output]


class GaussianProcess:
    """`held_out` has each row's prediction by the rows outside its group."""

    def __init__(
        self,
        covariance: Covariance,
        points: Array,
        targets: Array,
        weights: Array,
        groups: Array | None,
        settings: ProcessSettings,
        context: Context,
    ) -> None:
        self._covariance = covariance
        self._context = context
        mapped = covariance.mapped(points)
        locations = self._locate(mapped)
        is_exact = len(points) <= settings.exact_rows
        self._centres = find_centres(locations, len(points) if is_exact else settings.cell_rows)
        self.held_out = np.empty_like(targets)
        cells = nearest_centres(locations, self._centres)

        def fit_expert(cell: int) -> _Expert:
            context.clock.check()
            n_own = int((cells == cell).sum())
            size = min(max(settings.expert_rows, n_own + settings.cell_rows), settings.exact_rows)
            rows = np.argsort(self._margins(locations, cells, cell), kind="stable")[:size]
            matrix = covariance.between(mapped[:, rows], mapped[:, rows])
            factor = covariance.inverse_factor(matrix, weights[rows])
            expert = _Expert(mapped[:, rows], duals=factor.T @ (factor @ targets[rows]))
            own = np.flatnonzero(cells == cell)
            if n_own > size:  # too many of the points coincide
                self.held_out[own] = self._ask(expert, mapped[:, own])
            errors = _errors_left_out(
                factor, expert.duals, None if groups is None else groups[rows]
            )
            is_own = cells[rows] == cell
            self.held_out[rows[is_own]] = (targets[rows] - errors)[is_own]
            return expert

        self._experts = parallel_map(fit_expert, range(len(self._centres)), context.n_threads)

    def predict(self, points: Array) -> Array:
        mapped = self._covariance.mapped(points)
        cells = nearest_centres(self._locate(mapped), self._centres)
        predictions = np.empty((len(points), self.held_out.shape[1]), np.float32)
        for cell in np.unique(cells):
            rows = np.flatnonzero(cells == cell)
            predictions[rows] = self._ask(self._experts[cell], mapped[:, rows])
        return predictions

    def _ask(self, expert: _Expert, mapped: Array) -> Array:
        def ask(rows: slice) -> Array:
            return np.asarray(
                self._covariance.between(mapped[:, rows], expert.mapped) @ expert.duals
            )

        chunks = chunks_of(mapped.shape[1], _CHUNK_ROWS)
        return np.vstack(parallel_map(ask, chunks, self._context.n_threads))

    def _locate(self, mapped: Array) -> Array:
        """Return points that are near each other where all components' are."""
        return np.hstack(list(mapped * np.sqrt(self._covariance.variances)[:, None, None]))

    def _margins(self, locations: Array, cells: Array, cell: int) -> Array:
        """Return about how far each point lies outside a cell."""
        centre = self._centres[cell : cell + 1]
        gaps = np.sqrt(squared_distances(self._centres, centre)[:, 0].clip(1e-12))
        directions = (self._centres - centre)[cells]
        middles = (self._centres + centre)[cells] / 2
        margins = ((locations - middles) * directions).sum(axis=1) / gaps[cells]
        return np.where(cells == cell, -1, margins.clip(0))


def _errors_left_out(factor: Array, duals: Array, groups: Array | None) -> Array:
    """Return each target less its prediction from the other groups, without fitting again.

    The errors of a group are its duals, divided by its block of the inverse covariance.
    """
    errors = duals / np.einsum("ij,ij->j", factor, factor)[:, None]
    if groups is None:
        return np.asarray(errors)
    order = np.argsort(groups, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        if len(rows) > 1:
            columns = factor[:, rows].astype(np.float64)
            errors[rows] = np.linalg.solve(columns.T @ columns, duals[rows])
    return np.asarray(errors)
