import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from gbtrees.tasks.losses.classification import LogLoss
from gbtrees.tasks.losses.regression import SquaredError


def half_squared_error(logits, y):
    return (logits[:, 0] - y) ** 2 / 2


def log_loss(logits, y):
    if logits.shape[1] == 1:
        return np.logaddexp(0, np.where(y, -1, 1) * logits[:, 0])
    return special.logsumexp(logits, axis=1) - logits[np.arange(len(y)), y]


def derivatives(loss, logits, targets):
    gradients, hessians = np.empty((2, *logits.shape), np.float32)
    losses, flat = np.empty(len(logits), np.float32), logits.astype(np.float32).ravel()
    loss.derivatives(flat, targets, gradients.ravel(), hessians.ravel(), losses)
    return gradients, hessians, losses


@pytest.mark.parametrize("n_classes", [None, 2, 3, 11])
def test_derivatives_equal_finite_differences(n_classes):
    rng, n_logits = np.random.default_rng(0), 1 if n_classes in (None, 2) else n_classes
    logits = rng.normal(0, 3, (300, n_logits)).astype(np.float32).astype(np.float64)
    if n_classes is None:
        loss, exact, y = SquaredError(), half_squared_error, rng.normal(size=300).astype("f4")
    else:
        loss, exact, y = LogLoss(n_classes), log_loss, rng.integers(0, n_classes, 300, np.int32)
    gradients, hessians, losses = derivatives(loss, logits, y)

    here, step = exact(logits, y), 1e-3
    assert_allclose(losses, here * (2 if n_classes is None else 1), rtol=1e-5, atol=1e-6)
    for k, direction in enumerate(np.eye(n_logits) * step):
        above, below = exact(logits + direction, y), exact(logits - direction, y)
        assert_allclose(gradients[:, k], (above - below) / (2 * step), atol=2e-6)
        assert_allclose(hessians[:, k], (above - 2 * here + below) / step**2, atol=2e-6)


@pytest.mark.parametrize("label", [0, 1])
def test_the_logistic_loss_keeps_both_tails(label):
    logits, y = np.array([[-50.0], [-20], [20], [50]]), np.full(4, label, np.int32)
    gradients, hessians, losses = derivatives(LogLoss(2), logits, y)
    sign = 1 - 2 * label
    assert_allclose(gradients, sign * special.expit(sign * logits), rtol=1e-5)
    assert_allclose(hessians, special.expit(logits) * special.expit(-logits), rtol=1e-5)
    assert_allclose(losses, log_loss(logits, y), rtol=1e-5)


def test_softmax_survives_huge_logits():
    logits, y = np.array([[1e4, 0, -1e4]] * 2), np.array([0, 2], np.int32)
    gradients, hessians, losses = derivatives(LogLoss(3), logits, y)
    assert_allclose(gradients, [[0, 0, 0], [1, 0, -1]], atol=1e-20)
    assert_allclose(hessians, 0, atol=1e-20)
    assert_allclose(losses, [0, 2e4])


@pytest.mark.parametrize("n_classes", [2, 4])
def test_the_base_logits_give_the_weighted_class_shares(n_classes):
    rng = np.random.default_rng(0)
    y, weights = rng.integers(0, n_classes, 200, np.int32), rng.lognormal(size=200)
    base = LogLoss(n_classes).fit_link(y, weights).base.astype(np.float64)
    shares = np.bincount(y, weights) / weights.sum()
    assert_allclose(LogLoss(n_classes).output.inverse_link(base[None])[0], shares, rtol=1e-6)
