"""Which levels have enough rows to be stored in a model.

A level that occurs in one row names that row, and its mean target is that row's target. So a level
is *supported* only if it has a second row, and that row's weight is not negligible.
"""

import numpy as np

from gbtrees.data.slices import PerSlice
from gbtrees.ops.arrays import Array

_HEAVIEST = 1024  # a level's heaviest row counts this much, and lighter rows are rounded down


def supported(codes: PerSlice[Array], weights: PerSlice[Array] | None, n_codes: int) -> Array:
    """Return, for each code from 0, whether it is supported. Slicing does not change the answer."""
    if weights is None:
        return np.sum(codes.collect(np.bincount, None, n_codes), axis=0) > 1
    heaviest = np.max(codes.collect(_heaviest, weights, n_codes), axis=0)
    return np.sum(codes.collect(_relative_totals, weights, heaviest), axis=0) > _HEAVIEST


def _heaviest(codes: Array, weights: Array, n_codes: int) -> Array:
    heaviest = np.zeros(n_codes)
    np.maximum.at(heaviest, codes, weights.astype(np.float64))
    return heaviest


def _relative_totals(codes: Array, weights: Array, heaviest: Array) -> Array:
    shares = weights / np.where(heaviest > 0, heaviest, 1)[codes]
    return np.bincount(codes, np.floor(shares * _HEAVIEST), len(heaviest))
