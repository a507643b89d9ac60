"""Randomness as a hash of a key and a position, so that it does not depend on who asks, or when."""

import zlib
from functools import cache
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gbtrees.ops.runtime.kernels import inlined


def _scramble(key: Any, position: Any) -> Any:
    """32 random bits. Works on compiled scalars, and on uint32 arrays, alike."""
    bits = np.uint32(np.uint32(position * np.uint32(0x9E3779B1)) ^ np.uint32(key))
    bits = np.uint32((bits ^ (bits >> np.uint32(16))) * np.uint32(0x21F0AAAD))
    bits = np.uint32((bits ^ (bits >> np.uint32(15))) * np.uint32(0x735A2D97))
    return np.uint32(bits ^ (bits >> np.uint32(15)))


random_bits = inlined(_scramble)


def derive_key(key: int, purpose: str | int) -> int:
    """Return an unrelated 32-bit key for each purpose, such as a round's number or "folds"."""
    number = zlib.crc32(purpose.encode()) if isinstance(purpose, str) else purpose
    bits = ((key << 32 | number) + 1) * 0x9E3779B97F4A7C15 % 2**64
    return (bits ^ bits >> 31) * 0xBF58476D1CE4E5B9 % 2**64 >> 32


def row_hashes(key: int, n_rows: int, first_row: int = 0) -> NDArray[np.uint32]:
    """Random bits for each row. No two rows get the same, so sorting by them is a shuffle."""
    return _scramble(key, np.arange(first_row, first_row + n_rows, dtype=np.uint32))


@cache
def normal_table(size: int) -> NDArray[np.float32]:
    """Evenly spaced quantiles of the standard normal distribution, in a fixed random order."""
    quantiles = np.array([NormalDist().inv_cdf((i + 0.5) / size) for i in range(size)], np.float32)
    return quantiles[np.argsort(row_hashes(size, size))]
