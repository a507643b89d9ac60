"""From each row's float gradients and Hessians to the integers that are summed over rows.

Integer sums do not depend on the order of addition, so any split of the rows between threads or
machines gives the same model, and sibling subtraction is exact. Each round, a power of two scales
the largest weighted gradient (and Hessian) to just under ``2**FINE_BITS``. Leaves sum those fine
integers. Histograms sum their top `COARSE_BITS`, stochastically rounded.
"""

import math

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.randomness import random_bits
from gbtrees.ops.runtime.intrinsics import reinterpret
from gbtrees.ops.runtime.kernels import Scalar, inlined, kernel

FINE_BITS = 30
COARSE_BITS = 15
DROPPED_BITS = FINE_BITS - COARSE_BITS
BITS_FOR_COUNTS = 3  # left unused at the top, where histograms pack counts beside the sums
SHARD_ROWS = 1 << 16  # this many coarse integers always sum within an int32
N_POOLS = 4  # one vector of a histogram cell
LOSS_UNIT = 2.0**-30  # of the integer sum of losses

_COARSE_MAX = (1 << COARSE_BITS) - 1
_DROPPED_MASK = (1 << DROPPED_BITS) - 1


def fine_scale(largest: float) -> float:
    """Return the power of two that takes `largest` to just under ``2**FINE_BITS``."""
    return math.ldexp(1.0, FINE_BITS - max(math.frexp(largest)[1], -90))


@inlined
def _largest_magnitude(values: Array) -> float:
    # Compared as bits: LLVM vectorises an integer maximum, but not a float one.
    bits = np.int32(0)
    for i in range(len(values)):
        bits = max(bits, np.int32(reinterpret(values[i], np.int32) & 0x7FFFFFFF))
    return reinterpret(bits, np.float32)


@kernel
def weigh(
    weights: Array1[np.float32],
    gradients: Array1[np.float32],
    hessians: Array1[np.float32],
    losses: Array1[np.float32],
) -> tuple[float, float, int, int]:
    """Multiply a shard's flat gradients and Hessians by its row weights (empty for none).

    Returns their largest magnitudes, and the weighted sum of `losses` as its whole part and a
    remainder in `LOSS_UNIT`.
    """
    width = len(gradients) // len(losses)
    for row in range(len(weights)):
        losses[row] *= weights[row]
        for i in range(row * width, (row + 1) * width):
            gradients[np.uintp(i)] *= weights[row]
            hessians[np.uintp(i)] *= weights[row]
    whole: Scalar = 0
    remainder: Scalar = 0
    for row in range(len(losses)):
        loss = min(losses[row], np.float32(2**30))
        whole += np.int32(loss)
        remainder += np.int32((loss - np.float32(np.int32(loss))) * np.float32(1 / LOSS_UNIT))
    return _largest_magnitude(gradients), _largest_magnitude(hessians), whole, remainder


@kernel
def quantize(
    gradients: Array1[np.float32],
    hessians: Array1[np.float32],
    gradient_scale: float,
    hessian_scale: float,
    key: int,
    first: int,
    words: Array1[np.int32],
) -> tuple[int, int]:
    """Write each coarse gradient and Hessian as one int32 word, the Hessian in its low half.

    All arrays are flat, and `first` is the global position of their first item. A negative `key`
    rounds to nearest. A Hessian is at least 1, so a sum of them is 0 only where there is no row.
    Returns the sums of the squared gradients and of the Hessians.
    """
    keep = np.uint32(0 if key < 0 else 0xFFFFFFFF)
    nearest = np.uint32(~keep & 0x40004000)
    squares: Scalar = 0
    total: Scalar = 0
    for i in range(len(gradients)):
        bits = np.uint32(random_bits(key, first + i) & keep | nearest)
        fine_gradient = np.int32(gradients[i] * np.float32(gradient_scale))
        fine_hessian = np.int32(hessians[i] * np.float32(hessian_scale))
        gradient = np.int32(
            np.int32(fine_gradient + np.int32(bits & _DROPPED_MASK)) >> DROPPED_BITS
        )
        hessian = np.int32(
            np.int32(fine_hessian + np.int32(bits >> 16 & _DROPPED_MASK)) >> DROPPED_BITS
        )
        gradient = min(max(gradient, np.int32(-_COARSE_MAX)), np.int32(_COARSE_MAX))
        hessian = min(max(hessian, np.int32(1)), np.int32(_COARSE_MAX))
        words[i] = gradient << 16 | hessian
        squares += np.uint32(gradient * gradient)
        total += hessian
    return squares, total


@kernel
def pool(
    values: Array2[np.float32],
    logits: Array2[np.uint32],
    factors: Array2[np.float32],
    pooled: Array2[np.float32],
) -> None:
    """``pooled[row, p] = sum(factors[:, p] * values[row, logits[:, p]])``, for `N_POOLS` pools."""
    for row in range(len(values)):
        a = b = c = d = np.float32(0)
        for i in range(len(logits)):
            a += factors[i, 0] * values[row, logits[i, 0]]
            b += factors[i, 1] * values[row, logits[i, 1]]
            c += factors[i, 2] * values[row, logits[i, 2]]
            d += factors[i, 3] * values[row, logits[i, 3]]
        pooled[row, 0], pooled[row, 1], pooled[row, 2], pooled[row, 3] = a, b, c, d


@kernel
def add_counts(words: Array1[np.int32], n_rows: int, n_logits: int) -> None:
    """Spread rows of `n_logits` words out, in place, to put a word that counts 1 after each."""
    for row in range(n_rows - 1, -1, -1):
        words[row * (n_logits + 1) + n_logits] = 1
        for k in range(n_logits - 1, -1, -1):
            words[np.uintp(row * (n_logits + 1) + k)] = words[np.uintp(row * n_logits + k)]


@kernel
def sample_rows(fraction: float, key: int, first_row: int, order: Array1[np.uint16]) -> int:
    """List in `order` the rows of a shard that take part in this round, and return how many."""
    if fraction >= 1:
        for row in range(len(order)):
            order[row] = row
        return len(order)
    limit = np.uint32(fraction * 2.0**32)
    n_kept = 0
    for row in range(len(order)):
        order[np.uintp(n_kept)] = row
        n_kept += random_bits(key, first_row + row) < limit
    return n_kept
