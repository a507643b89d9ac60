from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gbtrees.ops.sums import mean, mean_and_deviation


@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_order_of_rows_changes_no_bit(is_weighted):
    rng = np.random.default_rng(0)
    values, weights = rng.standard_cauchy(150_000), rng.lognormal(size=150_000)
    orders = slice(None), rng.permutation(len(values)), np.argsort(values)
    results = set()
    for order in orders:
        rows = values[order], weights[order] if is_weighted else None
        results.add((mean(*rows), *mean_and_deviation(*rows)))
    assert len(results) == 1


@given(st.lists(st.tuples(st.floats(-1e300, 1e300), st.floats(1e-3, 1e3)), min_size=1))
def test_the_mean_is_that_of_exact_arithmetic(rows):
    values, weights = np.array(rows).T
    exact = sum(Fraction(v) * Fraction(w) for v, w in rows) / sum(map(Fraction, weights))
    assert mean(values, weights) == pytest.approx(float(exact), abs=1e-14 * abs(values).max())


@pytest.mark.parametrize("scale", [1e-300, 1, 1e300])
def test_the_deviation_is_right_at_any_scale(scale):
    values = np.random.default_rng(0).normal(3, 2, 1000)
    expected = values.mean() * scale, values.std() * scale
    assert mean_and_deviation(values * scale) == pytest.approx(expected, rel=1e-12, abs=0)


def test_a_constant_is_its_own_mean():
    assert mean_and_deviation(np.full(7, 0.1), np.arange(1.0, 8)) == (0.1, 0)
