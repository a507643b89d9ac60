"""Sparse input as a matrix that kernels can trust."""

import copy
from typing import Any

import numpy as np

from gbtrees.data.inputs.series import pandas_array
from gbtrees.data.libraries import is_pandas, pd, sparse
from gbtrees.ops.arrays import Array1
from gbtrees.ops.runtime.kernels import kernel

Indices = Array1[np.int32] | Array1[np.int64]


def canonical_matrix(X: Any) -> Any:
    """Return a CSR or CSC matrix whose indices are in range, and ascend within each line."""
    if X.dtype.kind == "c":
        raise ValueError("Complex data not supported. Split X into its real and imaginary parts.")
    matrix = X if X.format in ("csr", "csc") else X.tocsr()
    if _is_canonical(matrix):
        return matrix
    try:
        # The check rebinds attributes, so it gets a shallow copy.
        copy.copy(matrix).check_format(full_check=True)
    except ValueError as error:
        raise ValueError(f"X is a malformed sparse matrix: {error}.") from None
    matrix = matrix.copy()
    matrix.has_sorted_indices = False  # whatever it claims
    matrix.has_canonical_format = False
    matrix.sum_duplicates()
    return matrix


def _is_canonical(matrix: Any) -> bool:
    starts = matrix.indptr
    indices = matrix.indices
    n_lines, length = matrix.shape if matrix.format == "csr" else matrix.shape[::-1]
    is_sound = (
        starts.dtype == indices.dtype
        and starts.dtype in (np.int32, np.int64)
        and starts.shape == (n_lines + 1,)
        and indices.shape == matrix.data.shape == (starts[-1],)
        and starts.flags.c_contiguous
        and indices.flags.c_contiguous
    )
    return bool(is_sound) and not _count_faults(starts, indices, length)


@kernel
def _count_faults(starts: Indices, indices: Indices, length: int) -> int:
    n_faults = int(starts[0] != 0)
    for line in range(len(starts) - 1):
        if not 0 <= starts[line] <= starts[line + 1] <= len(indices):
            return 1
        previous = -1
        for entry in range(starts[line], starts[line + 1]):
            index = indices[np.uintp(entry)]
            n_faults += index <= previous
            previous = index
        n_faults += previous >= length
    return n_faults


def as_sparse_matrix(frame: "pd.DataFrame") -> Any:
    """Return a frame of numbers as a CSC matrix, if most of its columns are sparse around zero."""
    # Listing the dtypes is slow, and any majority has a member among every other column.
    width = frame.shape[1]
    some = (pandas_array(frame, j).dtype for j in range(width - 1, -1, -2))
    if not any(is_pandas(dtype, "SparseDtype") for dtype in some):
        return None
    dtypes = frame.dtypes.tolist()
    are_sparse = [is_pandas(dtype, "SparseDtype") and dtype.fill_value == 0 for dtype in dtypes]
    if 2 * sum(are_sparse) <= len(dtypes) or not len(frame):
        return None
    rows = []
    values = []
    for (_, series), stays in zip(frame.items(), are_sparse, strict=True):
        dtype = series.dtype.subtype if isinstance(series.dtype, pd.SparseDtype) else series.dtype
        if not (isinstance(dtype, np.dtype) and dtype.kind in "biuf"):
            return None
        array = series.array if stays else pd.arrays.SparseArray(series.to_numpy(), fill_value=0)
        if dtype.kind in "iu" and (abs(array.sp_values) > 2**53).any():
            return None
        rows.append(array.sp_index.to_int_index().indices)
        values.append(array.sp_values.astype(np.float64))
    starts = np.cumsum([0, *map(len, rows)])
    return sparse.csc_array((np.concatenate(values), np.concatenate(rows), starts), frame.shape)
