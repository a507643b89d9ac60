"""The filter against the dense formulas of a Gaussian process."""

import numpy as np
from numpy.testing import assert_allclose

from gbtrees.ops.kalman import filter_levels

N_STEPS = 12
RNG = np.random.default_rng(0)
DECAY = np.array([1, 0.6, 0.95])
PRIOR, PROCESS = (root @ root.T for root in RNG.normal(size=(2, 3, 3)))
OBSERVED = RNG.normal(size=(2, N_STEPS, 2))
PRECISIONS = RNG.uniform(0.5, 3, (2, N_STEPS)) * (RNG.random((2, N_STEPS)) > 0.3)
RESULT = filter_levels(OBSERVED, PRECISIONS, DECAY, PROCESS, np.zeros(1), PRIOR)


def joint_covariance():
    """Of all the states at all the steps, ``[step, state, step, state]``."""
    transition = np.diag(DECAY)
    transition[0, 1:] = 1 - DECAY[1:]
    loadings = np.zeros((N_STEPS, 3, N_STEPS, 3))
    for step, source in zip(*np.tril_indices(N_STEPS), strict=True):
        root = np.linalg.cholesky(PROCESS if source else PRIOR)
        loadings[step, :, source] = np.linalg.matrix_power(transition, step - source) @ root
    return np.einsum("aibj,ckbj->aick", loadings, loadings)


def solved(series):
    """The observed steps, and the inverse of their covariance."""
    seen = np.flatnonzero(PRECISIONS[series])
    levels = joint_covariance()[:, 0, :, 0]
    return seen, np.linalg.inv(levels[np.ix_(seen, seen)] + np.diag(1 / PRECISIONS[series, seen]))


def test_smoothed_levels_are_the_posterior_means():
    for series in range(2):
        seen, inverse = solved(series)
        expected = joint_covariance()[:, 0, seen, 0] @ inverse @ OBSERVED[series, seen, 0]
        assert_allclose(RESULT.smoothed[series], expected)


def test_the_last_state_is_the_posterior_one():
    seen, inverse = solved(1)
    last = joint_covariance()[-1]
    links = last[:, seen, 0]
    assert_allclose(RESULT.states[1], links @ inverse @ OBSERVED[1, seen])
    assert_allclose(RESULT.covariances[1], last[:, -1] - links @ inverse @ links.T)


def test_innovations_whiten_the_observations():
    seen, inverse = solved(0)
    errors = RESULT.innovations[0]
    assert_allclose(errors.T @ errors, OBSERVED[0, seen].T @ inverse @ OBSERVED[0, seen])
