"""The types of arrays, and the public ops' arguments as arrays that kernels can trust."""

import math
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Item = TypeVar("Item", bound=np.generic)

Array = NDArray[Any]
# By the number of axes. In a kernel's signature they are C-contiguous too.
Array1 = np.ndarray[tuple[int], np.dtype[Item]]
Array2 = np.ndarray[tuple[int, int], np.dtype[Item]]
Array3 = np.ndarray[tuple[int, int, int], np.dtype[Item]]
Array4 = np.ndarray[tuple[int, int, int, int], np.dtype[Item]]
Array5 = np.ndarray[tuple[int, int, int, int, int], np.dtype[Item]]

Shape = tuple[int | None, ...]  # None stands for any length


CACHE_LINE = 64


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return `numpy.zeros`, starting on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def check_dimension(logits_dimension: int) -> None:
    if not isinstance(logits_dimension, Integral) or logits_dimension < 1:
        raise ValueError(f"logits_dimension must be a positive integer, not {logits_dimension!r}.")


def _as_array(values: ArrayLike, name: str, shape: Shape, kinds: str, wanted: str) -> Array:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array.") from error
    if array.size and array.dtype.kind not in kinds:
        raise ValueError(f"{name} must hold {wanted}, but holds {array.dtype}.")
    sizes = zip(array.shape, shape, strict=False)
    if array.ndim != len(shape) or any(size not in (None, length) for length, size in sizes):
        expected = str(shape).replace("None", "any")
        raise ValueError(f"{name} has shape {array.shape}, but must have shape {expected}.")
    return array


def as_int32(values: ArrayLike, name: str, shape: Shape) -> Array:
    """Return a C-contiguous int32 copy."""
    array = _as_array(values, name, shape, "biu", "integers")
    narrow = array.astype(np.int32, order="C")
    if (narrow != array).any():
        raise ValueError(f"{name} holds {array[narrow != array][0]}, which is not an int32.")
    return narrow


def as_float32(values: ArrayLike, name: str, shape: Shape) -> Array:
    """Return a C-contiguous float32 copy."""
    return _as_array(values, name, shape, "iuf", "numbers").astype(np.float32, order="C")
