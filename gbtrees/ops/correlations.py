"""How the correlation of two points of a Gaussian process falls with their squared distance.

Each *profile* is a Matérn function: of infinite order, of order 3/2, or of order 1/2.
"""

import numpy as np

from gbtrees.ops.arrays import Array1
from gbtrees.ops.elementary import exp
from gbtrees.ops.runtime.kernels import Scalar, inlined, kernel

PROFILES = SMOOTH, MIDDLING, ROUGH = range(3)

_f = np.float32
# Rounding can make a square negative. Beyond the most, products of correlations would be subnormal.
_LEAST_SQUARE, _MOST_SQUARE, _MOST_SMOOTH_SQUARE = _f(1e-5), _f(900), _f(60)
_LEAST_SLOPED_DISTANCE = _f(0.02)


@inlined
def _correlation_and_slope(profile: int, square: Scalar) -> tuple[Scalar, Scalar]:
    """The *slope* is minus the derivative by the distance, over the distance."""
    square = _LEAST_SQUARE if square < _LEAST_SQUARE else square
    if profile == SMOOTH:
        decay = exp(_f(-0.5) * (_MOST_SMOOTH_SQUARE if square > _MOST_SMOOTH_SQUARE else square))
        return decay, decay
    distance = np.sqrt(_MOST_SQUARE if square > _MOST_SQUARE else square)
    decay = exp(-distance)
    if profile == MIDDLING:
        return (_f(1) + distance) * decay, decay
    is_close = distance < _LEAST_SLOPED_DISTANCE
    return decay, decay / (_LEAST_SLOPED_DISTANCE if is_close else distance)


@kernel
def add_covariances(
    profile: int, variance: float, squares: Array1[np.float32], covariances: Array1[np.float32]
) -> None:
    """Add `variance` times the correlation at each of the `squares`."""
    for i in range(len(squares)):
        covariances[i] += _f(variance) * _correlation_and_slope(profile, squares[i])[0]


@kernel
def correlate(profile: int, squares: Array1[np.float32], slopes: Array1[np.float32]) -> None:
    """Replace each of the `squares` by its correlation, and write its slope."""
    for i in range(len(squares)):
        squares[i], slopes[i] = _correlation_and_slope(profile, squares[i])
