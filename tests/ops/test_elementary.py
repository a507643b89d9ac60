import numba
import numpy as np
from numpy.testing import assert_allclose

from gbtrees.ops.elementary import exp, log1p_unit

ULP = np.finfo(np.float32).eps


@numba.njit
def evaluate(x, exps, logs):
    for i in range(len(x)):
        exps[i], logs[i] = exp(x[i]), log1p_unit(x[i])


def exp_and_log1p(x):
    results = np.empty((2, len(x)), np.float32)
    evaluate(np.asarray(x, np.float32), *results)
    return results


def test_exp_is_within_a_few_units_in_the_last_place():
    x = np.linspace(-60, 60, 200_001, dtype=np.float32)
    assert_allclose(exp_and_log1p(x)[0], np.exp(x.astype(np.float64)), rtol=4 * ULP)


def test_exp_is_one_at_zero_and_clipped_at_both_ends():
    actual = exp_and_log1p([0, -60, -1e30, -np.inf, 60, 1e30, np.inf])[0]
    assert actual.tolist() == [1, *[actual[1]] * 3, *[actual[4]] * 3]


def test_log1p_is_within_a_few_units_in_the_last_place_even_near_zero():
    x = np.concatenate([np.linspace(0, 1, 100_001), np.logspace(-26, 0, 1000)], dtype=np.float32)
    assert_allclose(exp_and_log1p(x)[1], np.log1p(x.astype(np.float64)), rtol=4 * ULP)
