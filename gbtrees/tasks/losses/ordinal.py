"""Log loss for ordered classes, with steps that are smooth along their order.

The model is a softmax, as for any classes. But a leaf mostly tilts the logits toward the higher or
the lower classes, less often bends them toward the middle or the ends, and moves one class alone
only slowly. So neighbours share their evidence, and yet any shape can be learned. A model with one
score and thresholds cannot follow a class that is out of line.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.runtime.kernels import kernel
from gbtrees.tasks.losses.base import Floats, Link, Loss
from gbtrees.tasks.losses.classification import LogLoss
from gbtrees.tasks.outputs import Softmax

# The rows of `Ordinal.shapes`: two directions of the logits, and each class's pace by itself.
TILT, BEND, ALONE = range(3)
# The paces of a bend and of any other change, where that of a tilt is 1.
_BEND_PACE = 0.5
_OTHER_PACE = 0.2
TILT_GAIN = np.float32(1 - _OTHER_PACE)
BEND_GAIN = np.float32(_BEND_PACE - _OTHER_PACE)
_EVEN_SHARE = 0.1  # mixed into the classes' shares, or a rare class would take long steps
_ZERO = np.float32(0)
_ONE = np.float32(1)


@kernel
def _smooth(
    shapes: Array2[np.float32], targets: Array1[np.int32], gradients: Floats, hessians: Floats
) -> None:
    """Turn a softmax's gradients into the ordered ones. The Hessians become that of a tilt."""
    n_classes = shapes.shape[1]
    for row in range(len(targets)):
        first = row * n_classes
        tilt = bend = _ZERO
        for k in range(n_classes):
            gradient = gradients[first + k]
            tilt += gradient * shapes[TILT, k]
            bend += gradient * shapes[BEND, k]
        centre = tilt + shapes[TILT, targets[row]]
        variance = _ZERO
        for k in range(n_classes):
            gradient = gradients[first + k]
            probability = gradient + _ONE if k == targets[row] else gradient
            variance += probability * (shapes[TILT, k] - centre) * (shapes[TILT, k] - centre)
            together = TILT_GAIN * tilt * shapes[TILT, k] + BEND_GAIN * bend * shapes[BEND, k]
            gradients[first + k] = together + gradient * shapes[ALONE, k]
        for k in range(n_classes):
            hessians[first + k] = variance


class Ordinal(LogLoss):
    """`ranks` is the place of each class in their order. With two, this is plain log loss."""

    name = "ordinal"
    metric_key = "log_loss"
    needs_order = True

    def __init__(self, ranks: Sequence[int] = (0, 1), shares: Array | None = None) -> None:
        super().__init__(len(ranks))
        self.settings = {"ranks": list(ranks)}
        even = np.full(len(ranks), 1 / len(ranks))
        shares = even if shares is None else (shares + _EVEN_SHARE * even) / (1 + _EVEN_SHARE)
        self.shapes = _shapes_of(np.array(ranks, np.float64), shares)

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        return cls(parameters.get("ranks", (0, 1)))

    def for_classes(self, n_classes: int) -> Loss:
        return self if n_classes == self.n_classes else Ordinal(range(n_classes))

    def for_multilabel(self) -> Loss:
        return Loss.for_multilabel(self)

    def linked(self, link: Link) -> Loss:
        if self.n_classes == 2:
            return self
        shares = Softmax().inverse_link(link.base[None].astype(np.float64))[0]
        return Ordinal(self.settings["ranks"], shares)

    def derivatives(
        self, logits: Array, targets: Array, gradients: Array, hessians: Array, losses: Array
    ) -> None:
        super().derivatives(logits, targets, gradients, hessians, losses)
        if self.n_classes > 2:
            _smooth(self.shapes, targets, gradients, hessians)


def _shapes_of(ranks: Array, shares: Array) -> Array:
    """Return a line and a parabola over the classes, which are orthonormal under their shares."""
    shapes = [np.ones(len(ranks))]
    for power in (1, 2):
        shape = ranks**power
        for lower in shapes:
            shape = shape - (shares * shape * lower).sum() * lower
        shapes.append(shape / max(np.sqrt((shares * shape**2).sum()), 1e-6))
    return np.array([*shapes[1:], _OTHER_PACE / shares], np.float32)
