"""Each loss's derivatives against finite differences of an independent formula for it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn import metrics

from gbtrees.tasks.losses.base import Link
from gbtrees.tasks.losses.classification import MultilabelLogLoss
from gbtrees.tasks.losses.ranking import LambdaMart, ndcg
from gbtrees.tasks.losses.regression import AbsoluteError, Huber, Quantile, SquaredError
from gbtrees.tasks.losses.survival import AcceleratedFailureTime, Cox, concordance
from gbtrees.tasks.losses.tweedie import Gamma, Poisson, Tweedie

N = 200
RNG = np.random.default_rng(0)
NUMBERS, AMOUNTS = RNG.normal(size=N), RNG.gamma(2, size=N)
COUNTS = RNG.poisson(1, N).astype(float)
TIMES = np.stack([RNG.integers(1, 40, N), RNG.random(N) < 0.6], axis=1).astype(float)
WEIGHTS = RNG.uniform(0.5, 2, N).astype(np.float32)


def pinball(quantiles):
    return lambda f, y: np.maximum(quantiles * (y[:, None] - f), (quantiles - 1) * (y[:, None] - f))


def tweedie(power):
    return lambda f, y: np.array(
        [
            metrics.mean_tweedie_deviance([a], np.exp(b), power=power) / 2
            for a, b in zip(y, f, strict=True)
        ]
    )[:, None]


def log_normal(f, y):
    z = np.log(y[:, :1]) - f
    return -np.where(y[:, 1:], stats.norm.logpdf(z), stats.norm.logsf(z))


# The loss, a target, the loss of each logit, and whether the Hessian is the true one.
POINTWISE = {
    "huber": (Huber(1.0), NUMBERS, lambda f, y: special.huber(1, f - y[:, None]), False),
    "absolute": (AbsoluteError(), NUMBERS, pinball(0.5), False),
    "quantile": (Quantile(0.9), NUMBERS, pinball(0.9), False),
    "quantiles": (Quantile([0.1, 0.6]), NUMBERS, pinball(np.array([0.1, 0.6])), False),
    "poisson": (Poisson(), COUNTS, tweedie(1), True),
    "tweedie": (Tweedie(1.4), COUNTS * AMOUNTS, tweedie(1.4), True),
    "gamma": (Gamma(), AMOUNTS, tweedie(2), True),
    "aft": (AcceleratedFailureTime(), TIMES, log_normal, True),
    "multilabel": (
        MultilabelLogLoss(),
        (RNG.random((N, 3)) < 0.3).astype(float),
        lambda f, y: np.logaddexp(0, f) - y * f,
        True,
    ),
}


def derive(loss, logits, y, link=None, weights=None, groups=None):
    targets = loss.targets(y, link or Link(np.zeros(logits.shape[1], np.float32)))
    gradients, hessians = np.empty((2, logits.size), np.float32)
    losses, flat = np.empty(len(y), np.float32), logits.astype(np.float32).ravel()
    if loss.is_pointwise:
        loss.derivatives(flat, targets, gradients, hessians, losses)
    else:
        loss.bind(targets, weights, groups, 1)(flat, gradients, hessians, losses)
    return gradients.reshape(logits.shape), hessians.reshape(logits.shape), losses


def some_logits(n_logits=1):
    return np.random.default_rng(1).normal(size=(N, n_logits)).astype("f4").astype(float)


@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise_derivatives_equal_finite_differences(name):
    loss, y, exact, has_true_hessian = POINTWISE[name]
    logits, step = some_logits(loss.n_logits(y)), 1e-4
    gradients, hessians, losses = derive(loss, logits, y)
    here, above, below = (exact(logits + change, y) for change in (0, step, -step))
    assert_allclose(losses, here.mean(axis=1), rtol=1e-4, atol=1e-5)
    assert_allclose(gradients, (above - below) / (2 * step), rtol=1e-4, atol=1e-5)
    assert (hessians > 0).all()
    if has_true_hessian:
        assert_allclose(hessians, (above - 2 * here + below) / step**2, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", [*POINTWISE, "squared"])
def test_the_base_score_is_the_best_constant(name):
    loss, y = POINTWISE.get(name, (SquaredError(), np.c_[NUMBERS, 100 * AMOUNTS]))[:2]
    has_offsets = name in ("poisson", "tweedie", "gamma", "aft")
    offsets = 7 + some_logits() / 2 if has_offsets else None
    link = loss.fit_link(y, WEIGHTS, offsets)
    gradients = derive(loss, link.start(N, offsets), y, link)[0]
    assert_allclose(np.average(gradients, 0, WEIGHTS), 0, atol=0.01)


def test_cox_derivatives_equal_finite_differences_of_the_partial_likelihood():
    def exact(f):
        at_risk = (TIMES[:, 0] >= TIMES[:, :1]) @ (WEIGHTS * np.exp(f))
        return (WEIGHTS * TIMES[:, 1]) @ (np.log(at_risk) - f)

    logits, step = some_logits(), 1e-3
    gradients, hessians, losses = derive(Cox(), logits, TIMES, weights=WEIGHTS)
    here = exact(logits[:, 0])
    above, below = (np.array([exact(f) for f in logits.T + s * np.eye(N)]) for s in (step, -step))
    assert_allclose(WEIGHTS @ losses, here, rtol=1e-5)
    assert_allclose(WEIGHTS * gradients[:, 0], (above - below) / (2 * step), atol=1e-5)
    assert_allclose(WEIGHTS * hessians[:, 0], (above - 2 * here + below) / step**2, atol=1e-4)


@pytest.mark.parametrize("n_queries", [1, 9, 150])
def test_lambdas_are_the_derivatives_of_pair_losses_weighted_by_their_swaps(n_queries):
    rng, logits = np.random.default_rng(2), some_logits()
    y, groups = rng.integers(0, 4, N).astype(float), rng.integers(0, n_queries, N)
    gradients, hessians, losses = derive(LambdaMart(10), logits, y, groups=groups)
    assert_allclose(1 - losses.mean(), ndcg(y, logits[:, 0], groups, 10), rtol=1e-5)
    for query in np.unique(groups):
        rows = np.flatnonzero(groups == query)
        rows = rows[np.argsort(-logits[rows, 0])]
        f, gains, ranks = logits[rows, 0], 2 ** y[rows] - 1, np.arange(len(rows))
        discounts = 1 / np.log2(ranks + 2)
        swaps = (gains[:, None] - gains).clip(0) * abs(discounts[:, None] - discounts)
        swaps *= (np.minimum(ranks[:, None], ranks) < 30) / (abs(f[:, None] - f) + 0.01)
        swaps /= (np.sort(gains)[::-1] * discounts)[:30].sum() or 1
        total = 2 * (swaps * special.expit(f - f[:, None])).sum()
        swaps *= np.log2(1 + total) / (total or 1)
        above, here, below = (
            np.array([(swaps * np.logaddexp(0, s - s[:, None])).sum() for s in moved])
            for moved in (f + step * np.eye(len(f)) for step in (1e-3, 0, -1e-3))
        )
        assert_allclose(gradients[rows, 0], (above - below) / 2e-3, atol=1e-4)
        assert_allclose(hessians[rows, 0], (above - 2 * here + below) / 1e-6, atol=1e-4)


@pytest.mark.parametrize("cutoff", [3, None])
def test_ndcg_is_scikit_learns_with_ties_averaged(cutoff):
    y, scores = 1 + RNG.integers(0, 3, (20, 10)), RNG.integers(0, 4, (20, 10)).astype(float)
    expected = metrics.ndcg_score(2.0**y - 1, scores, k=cutoff)
    groups = np.tile(np.arange(20), 10)
    assert_allclose(ndcg(y.T.ravel(), scores.T.ravel(), groups, cutoff), expected, rtol=1e-6)


def test_concordance_counts_every_comparable_pair():
    risks, (times, events) = RNG.integers(0, 20, N), TIMES.T
    outlasts = (times > times[:, None]) | ((times == times[:, None]) & (events == 0))
    pairs = events[:, None] * outlasts * np.outer(WEIGHTS, WEIGHTS)
    expected = (pairs * (1 + np.sign(risks[:, None] - risks)) / 2).sum() / pairs.sum()
    assert_allclose(concordance(TIMES, risks, WEIGHTS), expected, rtol=1e-6)
