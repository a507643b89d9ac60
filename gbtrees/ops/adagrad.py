"""Adagrad and proximal Adagrad, with the semantics of TensorFlow's ops of the same names.

The state is two arrays of one shape and float type: the parameters `var` and their
accumulators `accum`. Every op changes both in place, or raises ValueError and changes neither.
"""

import threading
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gbtrees.ops.arrays import Array1, Array2
from gbtrees.ops.runtime.kernels import inlined, kernel
from gbtrees.ops.runtime.threads import hold_during_fork

Floats = NDArray[np.floating[Any]]
Indices = NDArray[np.int64]

# One lock for all arrays: two views of the same memory need not have an owner in common.
_LOCK = threading.Lock()
hold_during_fork(_LOCK)  # or a child could inherit half an update


class _Rule(NamedTuple):
    """The settings of one update. The numbers have the float type of `var`."""

    lr: np.float32 | np.float64
    l1: np.float32 | np.float64
    l2: np.float32 | np.float64
    update_slots: bool


@inlined
def descend(var: float, accum: float, lr: float, l1: float, l2: float, grad: float) -> float:
    """Return `var` after a step of rate ``lr / sqrt(accum)`` and both penalties."""
    rate = lr / np.sqrt(accum)
    var = var - rate * grad
    if l1 > 0:
        # Not max(): that could hide the NaN which a zero accumulator gives.
        shrunk = abs(var) - rate * l1
        var = 0.0 if shrunk <= 0 else np.copysign(shrunk, var)
    if l2 > 0:
        var = var / (1 + rate * l2)
    return var


@inlined
def proximal_step(
    var: float, accum: float, lr: float, l1: float, l2: float, grad: float
) -> tuple[float, float]:
    """Return one parameter and its accumulator after one proximal Adagrad step.

    The parameter becomes NaN if `accum` and `grad` are both zero.
    """
    accum = accum + grad * grad
    return descend(var, accum, lr, l1, l2, grad), accum


@kernel
def _update_rows(
    var: Array2[np.float32] | Array2[np.float64],
    accum: Array2[np.float32] | Array2[np.float64],
    grad: Array2[np.float32] | Array2[np.float64],
    indices: Array1[np.int64],
    rule: _Rule,
) -> None:
    """Apply ``grad[i]`` to row ``indices[i]``, in order. The float arrays are two-dimensional."""
    for i in range(len(indices)):
        row = np.uint64(indices[i])
        for j in range(np.uint64(var.shape[1])):
            state = (var[row, j], accum[row, j], rule.lr, rule.l1, rule.l2, grad[i, j])
            if rule.update_slots:
                var[row, j], accum[row, j] = proximal_step(*state)
            else:
                var[row, j] = descend(*state)


def apply_adagrad(
    var: Floats,
    accum: Floats,
    lr: float,
    grad: ArrayLike,
    *,
    use_locking: bool = False,
    update_slots: bool = True,
) -> Floats:
    """Take one Adagrad step in place and return `var`.

    ::

        accum += grad * grad          # if update_slots
        var -= lr * grad / sqrt(accum)

    There is no epsilon: start `accum` above zero, or a zero gradient turns `var` into NaN.
    Updates with `use_locking` never overlap each other within a process.

    Parameters
    ----------
    var, accum : float arrays of one shape
        The values to train, and their sums of squared gradients. Both change in place.
    lr : float
        The learning rate.
    grad : array-like of that shape

    Examples
    --------
    >>> apply_adagrad(np.array([1.0]), np.array([9.0]), 0.5, [4.0])
    array([0.6])
    """
    _check_state(var, accum)
    _apply_dense(var, accum, _adagrad_rule(var, lr, update_slots), grad, use_locking)
    return var


def apply_proximal_adagrad(
    var: Floats,
    accum: Floats,
    lr: float,
    l1: float,
    l2: float,
    grad: ArrayLike,
    *,
    use_locking: bool = False,
) -> Floats:
    """Take one Adagrad step with L1 and L2 penalties in place and return `var`.

    ::

        accum += grad * grad
        rate = lr / sqrt(accum)
        moved = var - rate * grad
        var = sign(moved) * max(abs(moved) - rate * l1, 0) / (1 + rate * l2)

    The penalties act even where the gradient is zero. Otherwise as `apply_adagrad`.

    Parameters
    ----------
    var, accum, lr, grad, use_locking : as for `apply_adagrad`
    l1, l2 : float
        The strengths of the penalties.
    """
    _check_state(var, accum)
    _apply_dense(var, accum, _proximal_rule(var, lr, l1, l2), grad, use_locking)
    return var


def sparse_apply_adagrad(
    var: Floats,
    accum: Floats,
    lr: float,
    grad: ArrayLike,
    indices: ArrayLike,
    *,
    use_locking: bool = False,
    update_slots: bool = True,
) -> Floats:
    """Do `apply_adagrad` on row ``indices[i]`` with ``grad[i]``, in order, and return `var`.

    A repeated index is updated once per occurrence: its gradients are not summed first.

    Parameters
    ----------
    var, accum, lr, update_slots, use_locking : as for `apply_adagrad`
    grad : array-like, with a row for each of `indices`
    indices : array-like of ints
    """
    _check_state(var, accum)
    _apply_sparse(var, accum, _adagrad_rule(var, lr, update_slots), grad, indices, use_locking)
    return var


def sparse_apply_proximal_adagrad(
    var: Floats,
    accum: Floats,
    lr: float,
    l1: float,
    l2: float,
    grad: ArrayLike,
    indices: ArrayLike,
    *,
    use_locking: bool = False,
) -> Floats:
    """Do `apply_proximal_adagrad` on row ``indices[i]`` with ``grad[i]``, in order; return `var`.

    A repeated index is updated, and penalised, once per occurrence.

    Parameters
    ----------
    var, accum, lr, l1, l2, use_locking : as for `apply_proximal_adagrad`
    grad : array-like, with a row for each of `indices`
    indices : array-like of ints
    """
    _check_state(var, accum)
    _apply_sparse(var, accum, _proximal_rule(var, lr, l1, l2), grad, indices, use_locking)
    return var


def _apply_dense(var: Floats, accum: Floats, rule: _Rule, grad: ArrayLike, lock: bool) -> None:
    """A dense update is a sparse one of a table whose only row is the whole array."""
    grad = _gradient(grad, var, accum, var.shape)
    _apply(var[np.newaxis], accum[np.newaxis], rule, grad, np.zeros(1, np.int64), lock)


def _apply_sparse(
    var: Floats, accum: Floats, rule: _Rule, grad: ArrayLike, indices: ArrayLike, lock: bool
) -> None:
    rows = _row_indices(indices, var)
    grad = _gradient(grad, var, accum, (len(rows), *var.shape[1:]))
    _apply(var, accum, rule, grad, rows, lock)


def _apply(
    var: Floats, accum: Floats, rule: _Rule, grad: Floats, indices: Indices, lock: bool
) -> None:
    if grad.size == 0:
        return
    grad = grad.reshape(len(indices), -1)
    with _LOCK if lock else nullcontext():
        if var.flags.carray and accum.flags.carray:
            _update_rows(_table(var), _table(accum), grad, indices, rule)
            return
        # Any other layout goes through copies of the named rows, so the kernel compiles once.
        rows, positions = np.unique(indices, return_inverse=True)
        var_rows, accum_rows = np.ascontiguousarray(var[rows]), np.ascontiguousarray(accum[rows])
        _update_rows(_table(var_rows), _table(accum_rows), grad, positions, rule)
        var[rows], accum[rows] = var_rows, accum_rows


def _table(contiguous: Floats) -> Floats:
    return np.asarray(contiguous).reshape(len(contiguous), -1)


def _check_state(var: Floats, accum: Floats) -> None:
    for name, array in (("var", var), ("accum", accum)):
        if not isinstance(array, np.ndarray):
            raise ValueError(
                f"{name} is changed in place, so it must be a NumPy array, not "
                f"{type(array).__name__}. For a scalar, use numpy.array(value)."
            )
        if array.dtype not in (np.float32, np.float64):
            raise ValueError(f"{name} must be float32 or float64, but is {array.dtype}.")
        if not array.flags.writeable:
            raise ValueError(f"{name} is changed in place, but is read-only. Pass a copy.")
        if _overlaps_itself(array):
            raise ValueError(f"Elements of {name} share memory with each other. Pass a copy.")
    _check_like_var("accum", accum, var.dtype, var.shape)
    if np.shares_memory(var, accum):
        raise ValueError("var and accum share memory. Give each an array of its own.")


def _overlaps_itself(array: Floats) -> bool:
    """Return whether some axis steps by less than the axes with shorter strides cover."""
    if array.flags.forc:
        return False
    covered = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < covered:
            return True
        covered += stride * (length - 1)
    return False


def _check_like_var(name: str, array: Floats, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
    if array.dtype != dtype:
        raise ValueError(f"{name} is {array.dtype}, but var is {dtype}. Convert it with astype.")
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but has shape {array.shape}.")


def _gradient(grad: ArrayLike, var: Floats, accum: Floats, shape: tuple[int, ...]) -> Floats:
    """Return `grad` laid out for the kernel. Lists and scalars take the float type of `var`."""
    array = np.asarray(grad)
    if not isinstance(grad, np.ndarray) and array.dtype.kind in "fiu":
        array = array.astype(var.dtype)
    if array.shape == (0,) and 0 in shape:  # an empty list cannot spell its other axes
        array = array.reshape(shape)
    _check_like_var("grad", array, var.dtype, shape)
    if np.shares_memory(array, var) or np.shares_memory(array, accum):
        raise ValueError("grad shares memory with var or accum. Pass a copy.")
    return array if array.flags.carray else array.copy()


def _row_indices(indices: ArrayLike, var: Floats) -> Indices:
    if var.ndim == 0:
        raise ValueError("var is a scalar, so it has no rows to index. Use the dense op.")
    rows = np.array(indices)  # a copy: nothing can change it between the check and the kernel
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise ValueError(
            f"indices must be a vector of integers, but is {rows.dtype} of shape {rows.shape}."
        )
    outside = np.flatnonzero((rows < 0) | (rows >= len(var)))
    if outside.size:
        raise ValueError(
            f"indices[{outside[0]}] is {rows[outside[0]]}, but var has {len(var)} rows. "
            "An index must be at least 0 and below that."
        )
    return rows.astype(np.int64, copy=False)


def _adagrad_rule(var: Floats, lr: float, update_slots: bool) -> _Rule:
    zero = var.dtype.type(0)
    return _Rule(_scalar("lr", lr, var), zero, zero, bool(update_slots))


def _proximal_rule(var: Floats, lr: float, l1: float, l2: float) -> _Rule:
    rule = _Rule(_scalar("lr", lr, var), _scalar("l1", l1, var), _scalar("l2", l2, var), True)
    if rule.lr == 0:
        raise ValueError(f"lr must be above 0 for a proximal step, but is {lr!r}.")
    return rule


def _scalar(name: str, value: float, var: Floats) -> Any:
    array = np.asarray(value)
    is_number = array.ndim == 0 and array.dtype.kind in "fiu"
    if not (is_number and 0 <= float(array) <= float(np.finfo(var.dtype).max)):
        raise ValueError(f"{name} must be one finite number, at least 0, but is {value!r}.")
    return var.dtype.type(array)
