import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse

from gbtrees.features.edges import column_edges, edges_of, sparse_edges
from gbtrees.ops.bucketize import bucketize, bucketize_entries, search_table

HUGE = np.finfo(float).max
SPECIAL = [np.nan, -np.inf, np.inf, 0.0, -0.0, 5e-324, -5e-324, HUGE, -HUGE]
COLUMNS = st.lists(st.floats() | st.sampled_from(SPECIAL) | st.integers(-3, 3), max_size=60)


def searched(edges, values):
    return np.where(np.isnan(values), 0, np.searchsorted(edges, values) + 1)


def bucket_sizes(values, max_bins):
    edges = edges_of(values.copy(), max_bins)
    return np.bincount(np.searchsorted(edges, values), minlength=len(edges) + 1)


def test_bucket_search_equals_searchsorted_for_every_number_of_edges():
    pool = np.sort(np.random.default_rng(0).normal(size=254))
    edges = [pool[:n] for n in range(255)] + [np.array([-np.inf, -HUGE, 0.0, HUGE])]
    values = np.concatenate([pool, np.nextafter(pool, 9), np.nextafter(pool, -9), SPECIAL])
    expected = np.array([searched(some, values) for some in edges])
    table, starts = search_table(np.concatenate(edges), np.cumsum([0, *map(len, edges)]))

    buckets = np.empty(expected.shape, np.uint8)
    bucketize(table, starts, values[None], np.zeros(len(edges), np.int64), buckets, 0)
    assert_array_equal(buckets, expected)

    features, buckets = np.repeat(np.arange(len(edges)), len(values)), np.zeros_like(buckets)
    bucketize_entries(table, starts, features, np.tile(values, len(edges)), buckets.ravel())
    assert_array_equal(buckets, expected)


@given(COLUMNS, st.integers(2, 12) | st.just(255))
def test_edges_ascend_within_max_bins_and_leave_no_bucket_empty(column, max_bins):
    values = np.array(column, float)
    edges, distinct = edges_of(values.copy(), max_bins), np.unique(values[~np.isnan(values)])
    assert (edges[1:] > edges[:-1]).all()
    if len(distinct) <= max_bins:
        assert_array_equal(np.searchsorted(edges, distinct), np.arange(len(distinct)))
    else:
        assert 0 < len(edges) < max_bins
        assert set(np.searchsorted(edges, distinct)) == set(range(len(edges) + 1))


@given(COLUMNS, st.integers(2, 40), st.integers(0, 400))
def test_implied_zeros_give_the_edges_of_written_ones(column, max_bins, n_zeros):
    values = np.array(column, float)
    expected = column_edges(np.append(values, np.zeros(n_zeros)), max_bins)
    n_values = len(values)
    entries = values, np.arange(n_values), [0, n_values]
    matrix = sparse.csc_array(entries, shape=(n_values + n_zeros, 1))
    assert_array_equal(sparse_edges(matrix, max_bins)[0], expected)


def test_edges_lie_midway_and_separate_neighbouring_floats():
    assert edges_of(np.array([4.0, 1, 2, 2, np.nan]), 255).tolist() == [1.5, 3]
    assert bucket_sizes(1 + np.arange(9) * np.finfo(float).eps, 255).tolist() == [1] * 9


@pytest.mark.parametrize("max_bins", [2, 3, 16, 255])
def test_distinct_values_are_shared_out_evenly(max_bins):
    values = np.random.default_rng(0).lognormal(size=40 * max_bins)
    assert bucket_sizes(values, max_bins).tolist() == [40] * max_bins


def test_a_heavy_value_stands_alone_and_wastes_no_buckets():
    values = np.append(np.random.default_rng(0).normal(size=2000), np.full(10_000, 0.25))
    sizes = np.sort(bucket_sizes(values, 32))
    assert sizes[-1] == 10_000
    assert len(sizes) >= 31
    assert sizes[-2] <= 2000 / 28
