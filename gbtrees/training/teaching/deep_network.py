"""A network of several hidden layers, which also reads each number through waves that it learns.

The waves let it follow sharp bends in a single column, which plain networks are slow to find.
Inside, every array is float32, with the rows along its last axis.
"""

from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array
from gbtrees.ops.network import activate
from gbtrees.training.descent import Network
from gbtrees.training.teaching.coordinates import Coordinates
from gbtrees.training.tuning import DeepSettings

_FEWEST_WAVED_VALUES = 4


class _Weights(NamedTuple):
    """Views of one array: of the weights, or of their gradients."""

    frequencies: Array  # [waved coordinate, wave, 1]
    phases: Array
    mixtures: Array  # [waved coordinate, mixture, wave]
    scales: Array  # [coordinate, 1]
    matrices: list[Array]  # [output, input] for each layer. The last gives the logits
    constants: list[Array]  # [output, 1]


class DeepNetwork(Network):
    """`points` are only used to find the coordinates that have enough values for waves."""

    def __init__(
        self,
        coordinates: Coordinates,
        points: Array,
        n_logits: int,
        settings: DeepSettings,
        key: int,
    ) -> None:
        axis_ids = coordinates.axis_ids
        n_values = 1 + (np.diff(np.sort(points[:2000], axis=0), axis=0) != 0).sum(axis=0)
        self._waved = np.flatnonzero(n_values >= _FEWEST_WAVED_VALUES)[: settings.most_waved]
        # Columns that the trees found useful start out louder.
        importances = coordinates.importances[axis_ids]
        self._loudness = np.asarray((importances / importances.mean()) ** 0.25, np.float32)
        n_waved = len(self._waved)
        widths = [len(axis_ids) + n_waved * settings.n_mixtures]
        widths += [settings.n_units] * settings.n_layers + [n_logits]
        self._shapes: list[tuple[int, ...]] = [
            (n_waved, settings.n_waves, 1),
            (n_waved, settings.n_waves, 1),
            (n_waved, settings.n_mixtures, settings.n_waves),
            (len(axis_ids), 1),
        ]
        self.n_undecayed = sum(map(prod, self._shapes))
        for n_inputs, n_outputs in pairwise(widths):
            self._shapes += [(n_outputs, n_inputs), (n_outputs, 1)]
        self.weights = np.zeros(sum(map(prod, self._shapes)), np.float32)
        self._views = self._views_of(self.weights)
        self._randomize(settings.frequency, key)

    def forward(self, inputs: Array, logits: Array, is_training: bool) -> None:
        weights = self._views
        points = np.ascontiguousarray((inputs * self._loudness).T)
        angles = weights.frequencies * points[self._waved, None] + weights.phases
        waves = np.cos(angles)
        mixed = (weights.mixtures @ waves).reshape(-1, len(inputs))
        layers = [np.vstack([points * weights.scales, mixed])]
        all_slopes = []
        for matrix, constant in zip(weights.matrices[:-1], weights.constants, strict=False):
            hidden = matrix @ layers[-1]
            hidden += constant
            slopes = np.empty_like(hidden)
            activate(hidden, slopes)
            layers.append(hidden)
            all_slopes.append(slopes)
        logits += (weights.matrices[-1] @ layers[-1] + weights.constants[-1]).T
        if is_training:
            self._kept = points, angles, waves, layers, all_slopes

    def backward(self, gradients: Array, changes: Array) -> None:
        weights = self._views
        written = self._views_of(changes)
        points, angles, waves, layers, all_slopes = self._kept
        ones = np.ones((len(gradients), 1), np.float32)  # a product sums faster than `sum`
        errors = gradients.T
        for depth in reversed(range(len(layers))):
            np.matmul(errors, layers[depth].T, out=written.matrices[depth])
            np.matmul(errors, ones, out=written.constants[depth])
            errors = np.dot(weights.matrices[depth].T, errors)
            if depth:
                errors *= all_slopes[depth - 1]
        np.matmul(errors[: len(points)] * points, ones, out=written.scales)
        by_mixture = errors[len(points) :].reshape(*weights.mixtures.shape[:2], len(gradients))
        np.matmul(by_mixture, waves.transpose(0, 2, 1), out=written.mixtures)
        by_angle = -weights.mixtures.transpose(0, 2, 1) @ by_mixture
        by_angle *= np.sin(angles)
        np.matmul(by_angle, ones, out=written.phases)
        np.matmul(by_angle, points[self._waved, :, None], out=written.frequencies)

    def _views_of(self, array: Array) -> _Weights:
        spans = pairwise(accumulate(map(prod, self._shapes), initial=0))
        views = [
            array[start:stop].reshape(shape)
            for (start, stop), shape in zip(spans, self._shapes, strict=True)
        ]
        frequencies, phases, mixtures, scales, *layers = views
        return _Weights(frequencies, phases, mixtures, scales, layers[::2], layers[1::2])

    def _randomize(self, frequency: float, key: int) -> None:
        weights = self._views
        generator = np.random.default_rng(key)
        weights.frequencies[:] = generator.normal(0, frequency, weights.frequencies.shape)
        weights.phases[:] = generator.uniform(-np.pi, np.pi, weights.phases.shape)
        weights.mixtures[:] = generator.normal(0, 0.1, weights.mixtures.shape)
        weights.scales[:] = 1
        for matrix in weights.matrices:
            matrix[:] = generator.normal(0, matrix.shape[1] ** -0.5, matrix.shape)
        weights.matrices[-1] *= 0.1
