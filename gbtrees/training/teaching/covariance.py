"""The covariance of a Gaussian process, and tuning it by the marginal likelihood of some rows.

It is the sum of a constant and three *components*, from smooth to rough. Each falls with a distance
of its own, in which every axis has a scale. All matrices are float32, for speed.
"""

from typing import NamedTuple

import numpy as np

from gbtrees.data.libraries import lapack
from gbtrees.ops.arrays import Array
from gbtrees.ops.correlations import PROFILES, add_covariances, correlate
from gbtrees.ops.runtime.threads import chunks_of
from gbtrees.training.config import Clock
from gbtrees.training.teaching.coordinates import Coordinates, distance_factors, squared_distances
from gbtrees.training.tuning import ProcessSettings

_CONSTANT = np.float32(0.3)
_JITTER = 2e-4  # of the variance, against rounding
_CACHED_ITEMS = 1 << 16
_FADING, _SQUARES_FADING = 0.7, 0.85


class Covariance(NamedTuple):
    """Each array has an item for each component."""

    maps: Array  # [component, coordinate, coordinate]: from a point to where distances are taken
    variances: Array
    noise: float  # the variance of a target of weight 1

    def mapped(self, points: Array) -> Array:
        """Return ``[component, row, coordinate]``."""
        return np.asarray(points @ self.maps)

    def between(self, left: Array, right: Array) -> Array:
        """Return the covariances of two sets of `mapped` points."""
        matrix = np.full((left.shape[1], right.shape[1]), _CONSTANT)
        chunks = chunks_of(len(matrix), max(_CACHED_ITEMS // matrix.shape[1], 1))
        for profile in PROFILES:
            variance = float(self.variances[profile])
            some, others = distance_factors(left[profile], right[profile])
            for rows in chunks:
                squares = some[rows] @ others
                add_covariances(profile, variance, squares.ravel(), matrix[rows].ravel())
        return matrix

    def inverse_factor(self, matrix: Array, weights: Array) -> Array:
        """Return the inverse of the lower Cholesky factor of `matrix` with the noise added."""
        jitter = _JITTER * float(self.variances.sum())
        while True:
            noisy = matrix.copy()
            noisy.flat[:: len(noisy) + 1] += self.noise / weights + jitter
            factor, fault = lapack.spotrf(noisy.T, lower=True, overwrite_a=True)
            if not fault or not np.isfinite(jitter):
                return np.asarray(lapack.strtri(factor, lower=True, overwrite_c=True)[0])
            jitter *= 8


class CovarianceTuner:
    """Takes steps of Adam on batches of the rows. `targets` is ``[row, output]``, standardised.

    The parameters are the logarithms of the scales, of the variances and of the noise. A prior
    keeps each scale near the root of its axis's importance to the trees. Many rows also get a
    *mixing* of the coordinates, which finds the directions that matter among correlated columns.
    """

    def __init__(
        self,
        coordinates: Coordinates,
        points: Array,
        targets: Array,
        weights: Array,
        settings: ProcessSettings,
    ) -> None:
        self._axis_ids = coordinates.axis_ids
        self._points = points
        self._targets = targets
        self._weights = weights
        self._settings = settings
        roots = np.sqrt(coordinates.importances)
        scales = np.log(np.outer(settings.first_scales, np.sqrt(roots / roots.sum())))
        width = points.shape[1]
        self._mixes = len(points) >= settings.rows_per_mixed_pair * width**2
        self._start = [
            scales,
            np.log(settings.first_variances),
            np.zeros(1),
            np.zeros((len(scales), width, width)),
        ]

    def tune(self, noise: float, key: int, clock: Clock) -> Covariance:
        """`noise` is a first guess."""
        settings = self._settings
        generator = np.random.default_rng(key)
        self._start[2][:] = np.log(noise)
        parameters = [start.copy() for start in self._start]
        means = [np.zeros_like(start) for start in self._start]
        squares = [np.zeros_like(start) for start in self._start]
        rates = [settings.rate] * 3 + [settings.mixing_rate] * self._mixes
        n_steps = settings.n_steps
        for step in range(1, n_steps + 1):
            clock.check()
            covariance = self._covariance(*parameters)
            rows = self._batch(covariance, generator)
            gradients = self._gradients(covariance, parameters[0], rows)
            pulls = self._pulls_of_prior(parameters)
            pace = min(1, 2 * (1 - (step - 1) / n_steps))
            for i, rate in enumerate(rates):
                gradient = gradients[i] + pulls[i] * len(rows) / len(self._points)
                means[i] += (1 - _FADING) * (gradient - means[i])
                squares[i] += (1 - _SQUARES_FADING) * (np.square(gradient) - squares[i])
                size = np.sqrt(squares[i] / (1 - _SQUARES_FADING**step)) + 0.01
                parameters[i] += rate * pace * means[i] / (1 - _FADING**step) / size
        return self._covariance(*parameters)

    def _covariance(
        self, scales: Array, variances: Array, noise: Array, mixing: Array
    ) -> Covariance:
        maps = (np.eye(mixing.shape[1]) + mixing) * self._lesser_scales(scales)
        return Covariance(
            maps=maps.astype(np.float32),
            variances=np.exp(variances).astype(np.float32),
            noise=float(np.exp(noise[0])),
        )

    def _lesser_scales(self, log_scales: Array) -> Array:
        """Two coordinates mix at the lesser of their scales, or a weak one would blur the other."""
        scales = np.exp(log_scales)[:, self._axis_ids]
        return np.minimum(scales[:, None], scales[:, :, None])

    def _batch(self, covariance: Covariance, generator: np.random.Generator) -> Array:
        """Half of a large table's batch are neighbours, which tell of the shortest distances."""
        n_rows = len(self._points)
        size = self._settings.batch_rows
        if n_rows <= 2 * size:
            return np.sort(generator.permutation(n_rows)[:size])
        gaps = self._points - self._points[generator.integers(n_rows)]
        squares = np.square(gaps) @ np.square(covariance.maps[0]).sum(axis=1)
        near = np.argpartition(squares, size // 2)[: size // 2]
        return np.union1d(near, generator.choice(n_rows, size // 2, replace=False))

    def _gradients(self, covariance: Covariance, scales: Array, rows: Array) -> list[Array]:
        """Return those of the rows' log likelihood, by each kind of parameter."""
        points = self._points[rows]
        weights = self._weights[rows]
        mapped = covariance.mapped(points)
        matrix = np.full((len(rows), len(rows)), _CONSTANT)
        shapes = []
        for profile in PROFILES:
            correlations = squared_distances(mapped[profile], mapped[profile])
            slopes = np.empty_like(correlations)
            correlate(profile, correlations.ravel(), slopes.ravel())
            matrix += covariance.variances[profile] * correlations
            shapes.append((correlations, slopes))
        factor = covariance.inverse_factor(matrix, weights)
        inverse = factor.T @ factor
        duals = inverse @ self._targets[rows]
        by_entry = np.dot(duals, duals.T) - duals.shape[1] * inverse  # twice the derivative
        gradients = [np.zeros_like(start) for start in self._start]
        gradients[2][0] = (by_entry.diagonal() / weights).sum() * covariance.noise / 2
        for c, (correlations, slopes) in enumerate(shapes):
            variance = covariance.variances[c]
            gradients[1][c] = variance * np.vdot(by_entry, correlations) / 2
            forces = np.multiply(by_entry, slopes, out=slopes)
            np.fill_diagonal(forces, 0)
            by_point = variance * (forces @ mapped[c] - forces.sum(axis=1)[:, None] * mapped[c])
            gradients[0][c] = np.bincount(self._axis_ids, (by_point * mapped[c]).sum(axis=0))
            if self._mixes:
                gradients[3][c] = points.T @ by_point * self._lesser_scales(scales)[c]
        return gradients

    def _pulls_of_prior(self, parameters: list[Array]) -> list[Array]:
        """All of a component's scales may change together much more freely than one alone."""
        settings = self._settings
        scales, variances, noise, mixing = map(np.subtract, self._start, parameters)
        common = scales.mean(axis=1, keepdims=True)
        return [
            settings.scale_prior * (scales - common) + settings.prior * common / scales.shape[1],
            settings.prior * variances,
            settings.prior * noise,
            settings.mixing_prior * mixing.shape[1] * mixing,
        ]
