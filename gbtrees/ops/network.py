"""The arithmetic of a network with one hidden layer.

Every sum is taken in a fixed order, so the result is the same on any machine, as that of BLAS would
not be. The number of hidden units is a multiple of `UNIT_LANES`. All matrices are float32.
"""

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.elementary import exp
from gbtrees.ops.runtime.intrinsics import flat, load, splat, store, total
from gbtrees.ops.runtime.kernels import inlined, kernel

UNIT_LANES = 64
INPUT_STEPS, LOADING_STEPS = 32, 64  # in which a stored network has its inputs and its loadings
LARGEST_INPUT, LARGEST_LOADING, MOST_INPUTS = 128, 1024, 128  # so that float32 sums are exact

_f = np.float32
_FADING, _SQUARES_FADING = _f(0.9), _f(0.99)


@inlined
def _multiply(left: Array, row_step: int, inner_step: int, right: Array, product: Array) -> None:
    """``product = L @ right``, where ``L[i, k]`` is ``left[i * row_step + k * inner_step]``."""
    width = right.shape[1]
    for first in range(0, width, UNIT_LANES):
        for i in range(len(product)):
            sums = splat(_f(0), UNIT_LANES)
            for k in range(len(right)):
                factor = left[np.uintp(i * row_step + k * inner_step)]
                sums = sums + load(right, k * width + first, UNIT_LANES) * factor
            store(product, i * width + first, sums)


@kernel
def project(
    inputs: Array2[np.float32], loadings: Array2[np.float32], sums: Array2[np.float32]
) -> None:
    """``sums = inputs @ loadings``."""
    _multiply(flat(inputs), inputs.shape[1], 1, loadings, sums)


@kernel
def activate(values: Array2[np.float32], slopes: Array2[np.float32]) -> None:
    """Replace each value by itself times its sigmoid, and write the derivative of that."""
    items, derivatives = flat(values), flat(slopes)
    for i in range(len(items)):
        gate = _f(1) / (_f(1) + exp(-items[i]))
        items[i] *= gate
        derivatives[i] = gate + items[i] * (_f(1) - gate)


@kernel
def add_outputs(
    hidden: Array2[np.float32], outputs: Array2[np.float32], logits: Array2[np.float32]
) -> None:
    """``logits += hidden @ outputs.T``."""
    width = hidden.shape[1]
    for row in range(len(logits)):
        for k in range(len(outputs)):
            sums = splat(_f(0), 16)
            for unit in range(0, width, 16):
                sums = sums + load(hidden, row * width + unit, 16) * load(
                    outputs, k * width + unit, 16
                )
            logits[row, k] += total(sums)


@kernel
def propagate(
    inputs: Array2[np.float32],
    hidden: Array2[np.float32],
    slopes: Array2[np.float32],
    outputs: Array2[np.float32],
    gradients: Array2[np.float32],
    changes: Array2[np.float32],
) -> None:
    """Write the gradients of the loadings, and after them those of the outputs, to `changes`.

    `gradients` are those of the rows' logits. `hidden` is overwritten.
    """
    n_inputs, n_logits = inputs.shape[1], gradients.shape[1]
    _multiply(flat(gradients), 1, n_logits, hidden, changes[n_inputs:])
    _multiply(flat(gradients), n_logits, 1, outputs, hidden)
    errors, factors = flat(hidden), flat(slopes)
    for i in range(len(errors)):
        errors[i] *= factors[i]
    _multiply(flat(inputs), 1, n_inputs, hidden, changes[:n_inputs])


@kernel
def adam_step(
    weights: Array1[np.float32],
    changes: Array1[np.float32],
    means: Array1[np.float32],
    squares: Array1[np.float32],
    rate: float,
    decay: float,
) -> None:
    """Take one step of Adam, with decoupled weight decay."""
    for i in range(len(weights)):
        change = changes[i] if abs(changes[i]) > _f(1e-15) else _f(1e-15)  # no square is subnormal
        means[i] = _FADING * means[i] + (_f(1) - _FADING) * change
        squares[i] = _SQUARES_FADING * squares[i] + (_f(1) - _SQUARES_FADING) * change * change
        step = means[i] / (np.sqrt(squares[i]) + _f(1e-8))
        weights[i] -= _f(rate) * (step + _f(decay) * weights[i])
