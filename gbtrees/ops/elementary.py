"""`exp` and `log1p` in plain float32 arithmetic.

LLVM vectorises loops that call these, which it cannot do with the C library's, and they give the
same bits on every machine. Both are within a few units in the last place.
"""

import numpy as np

from gbtrees.ops.runtime.intrinsics import reinterpret
from gbtrees.ops.runtime.kernels import Scalar, inlined

_f = np.float32
_LOG2_E = _f(1.4426950408889634)
_LN2_HIGH, _LN2_LOW = _f(0.693359375), _f(-2.1219444005469057e-4)
_ROUNDER = _f(1.5 * 2**23)  # adding it rounds to a whole number, left in the low bits


@inlined
def exp(x: Scalar) -> Scalar:
    """Return ``e**x``, with `x` clipped to [-60, 60] so that later products stay normal numbers."""
    x = _f(-60) if x < _f(-60) else x
    x = _f(60) if x > _f(60) else x
    shifted = x * _LOG2_E + _ROUNDER
    power = shifted - _ROUNDER
    r = x - power * _LN2_HIGH - power * _LN2_LOW
    tail = _f(1 / 24) + r * (_f(1 / 120) + r * _f(1 / 720))
    series = _f(1) + r * (_f(1) + r * (_f(1 / 2) + r * (_f(1 / 6) + r * tail)))
    return series * reinterpret(np.int32(reinterpret(shifted, np.int32) + 127 << 23), np.float32)


@inlined
def log1p_unit(x: Scalar) -> Scalar:
    """Return ``log(1 + x)`` for `x` in [0, 1]."""
    s = x / (_f(2) + x)
    t = s * s
    tail = _f(1 / 7) + t * (_f(1 / 9) + t * (_f(1 / 11) + t * _f(1 / 13)))
    return _f(2) * s * (_f(1) + t * (_f(1 / 3) + t * (_f(1 / 5) + t * tail)))
