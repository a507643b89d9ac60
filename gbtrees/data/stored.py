"""Checks on the arrays that come from a model file. Kernels check no bounds, so reading must."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gbtrees.ops.arrays import Array, Shape


def take(
    arrays: Mapping[str, Array], name: str, dtype: str, shape: Shape, allows_nan: bool = False
) -> Array:
    """Return the array of that name, if it has that dtype and shape."""
    array = arrays[name]
    fits = array.ndim == len(shape) and all(
        s in (None, n) for n, s in zip(array.shape, shape, strict=True)
    )
    require_sound(array.dtype == dtype and fits, f"{name} is {array.dtype} of shape {array.shape}")
    require_sound(allows_nan or not np.isnan(array).any(), f"{name} holds NaN")
    return array


def require_sound(condition: Any, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def arrays_under(arrays: Mapping[str, Array], prefix: str) -> dict[str, Array]:
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def prefixed(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return the arrays under longer names, which `arrays_under` undoes."""
    return {prefix + name: array for name, array in arrays.items()}
