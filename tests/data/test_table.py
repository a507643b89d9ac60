"""Blocks, columns and selections agree with NumPy indexing, and leave the input alone."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from gbtrees.data.inputs.reading import learn_table, read_table

DENSE = np.array([[0, 1, 5], [2, 0, 0], [0, 0, 7], [3, 4, 0], [0, 0, 0]], float)
FORMS = {
    "float64": DENSE,
    "fortran": np.asfortranarray(DENSE),
    "swapped": DENSE.astype(">f4"),
    "backwards": DENSE[::-1].astype(np.int8)[::-1],
    "object": DENSE.astype(object),
    "lists": DENSE.tolist(),
    "frame": pd.DataFrame(DENSE).astype({0: "int8", 1: "Float32"}),
    "csr": sparse.csr_array(DENSE),
    "csc": sparse.csc_matrix(DENSE.astype(np.int16)),
    "lil": sparse.lil_array(DENSE),
}
ROWS = [slice(None), slice(1, 2), slice(3, 99), slice(2, 2), np.array([4, 0, 0], np.uint32)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("selection", [None, np.array([3, 3, 1, 0, 2, 4])])
def test_blocks_and_columns_equal_numpy_indexing(form, selection):
    learned = learn_table(FORMS[form])
    for table in (learned, read_table(FORMS[form], learned.schema)):
        expected = DENSE
        if selection is not None:
            table, expected = table.take(selection).take(selection), DENSE[selection][selection]
        assert table.n_rows == len(expected)
        for rows in ROWS:
            block = table.block(rows)
            assert block.dtype == np.float64 and block.flags.c_contiguous and block.flags.writeable
            assert_array_equal(block, expected[rows].T)
            assert_array_equal(table.column(2, rows), expected[rows, 2], strict=True)
        assert_array_equal(pickle.loads(pickle.dumps(table)).column(0), expected[:, 0])


def test_results_never_alias_the_input():
    X = np.asfortranarray(DENSE)
    for table in (learn_table(X), learn_table(pd.DataFrame(X, copy=False))):
        assert not np.shares_memory(table.block(slice(None)), X)
        assert not np.shares_memory(table.column(0), X)


@pytest.mark.parametrize("wrap", [np.asarray, pd.DataFrame])
def test_the_input_is_not_copied(wrap):
    X = wrap(np.ones((100_000, 20), np.int8))
    tracemalloc.start()
    read_table(X, learn_table(X).schema).block(slice(100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_a_canonical_sparse_matrix_is_kept_as_it_is(form):
    table = learn_table(FORMS[form])
    assert table.sparse is FORMS[form]
    taken = table.take(np.array([3, 0, 3])).sparse
    assert taken.format == form and taken.has_canonical_format
    assert_array_equal(taken.toarray(), DENSE[[3, 0, 3]])
    assert learn_table(DENSE).sparse is None


def test_sparse_duplicates_are_summed_in_a_copy():
    X = sparse.csr_array(([1.0, 2.0, 4.0], [1, 0, 1], [0, 3]), shape=(1, 2))
    assert_array_equal(learn_table(X).sparse.data, [2, 5])
    assert_array_equal(X.indices, [1, 0, 1])


def test_sparse_indices_out_of_range_are_refused():
    with pytest.raises(ValueError, match="malformed"):
        learn_table(sparse.csr_array(([1.0], [9], [0, 1]), shape=(1, 2)))


def test_sparse_categories_read_as_dense_ones():
    table, dense = learn_table(FORMS["csr"], [2]), learn_table(DENSE, [2])
    assert table.schema == dense.schema and table.sparse is None
    assert_array_equal(table.column(2), [1, 0, 2, 0, 0])
    assert_array_equal(table.block(slice(1, 4)), dense.block(slice(1, 4)))
