import jax
import numpy as np
import pytest
from inside import model_of
from numpy.testing import assert_allclose, assert_array_equal
from sample_tasks import pseudo_huber, task

from gbtrees.backends.jax.losses import to_device_loss
from gbtrees.tasks.losses.base import Link, Loss
from gbtrees.tasks.losses.classification import LogLoss, MultilabelLogLoss, ShareLogLoss
from gbtrees.tasks.losses.distributions.negative_binomial import NegativeBinomial
from gbtrees.tasks.losses.distributions.normal import LogNormal, Normal
from gbtrees.tasks.losses.distributions.parametric import Likelihood
from gbtrees.tasks.losses.distributions.student_t import StudentT
from gbtrees.tasks.losses.distributions.zero_inflated_gamma import ZeroInflatedGamma
from gbtrees.tasks.losses.ordinal import Ordinal
from gbtrees.tasks.losses.regression import (
    AbsoluteError,
    Huber,
    LogError,
    PercentageError,
    Quantile,
    SquaredError,
)
from gbtrees.tasks.losses.survival import AcceleratedFailureTime
from gbtrees.tasks.losses.tweedie import Deviance, Gamma, Poisson, Tweedie

N = 400
RNG = np.random.default_rng(0)
NUMBERS, AMOUNTS = RNG.normal(size=(N, 3)), RNG.gamma(2, size=(N, 3))
COUNTS, CLASSES = RNG.poisson(1, (N, 3)).astype(float), RNG.integers(0, 4, N, np.int32)
LOSSES = {
    "squared error": (SquaredError(), NUMBERS),
    "huber": (Huber(1.0), NUMBERS),
    "absolute error": (AbsoluteError(), NUMBERS),
    "quantile": (Quantile(0.9), NUMBERS[:, 0]),
    "quantiles": (Quantile([0.1, 0.6]), NUMBERS[:, 0]),
    "poisson": (Poisson(), COUNTS),
    "tweedie": (Tweedie(1.4), COUNTS * AMOUNTS),
    "gamma": (Gamma(), AMOUNTS[:, 0]),
    "rmsle": (LogError(), AMOUNTS),
    "mape": (PercentageError(), AMOUNTS),
    "shares": (ShareLogLoss(), AMOUNTS / (1 + AMOUNTS)),
    "aft": (AcceleratedFailureTime(), np.c_[AMOUNTS[:, 0], CLASSES == 0]),
    "binary": (LogLoss(2), CLASSES % 2),
    "multiclass": (LogLoss(4), CLASSES),
    "multilabel": (MultilabelLogLoss(), NUMBERS > 0),
    "ordinal": (Ordinal([2, 0, 3, 1]), CLASSES),
}
# Sums of large terms, which the host takes in float64.
LIKELIHOODS = [
    (Normal(), NUMBERS[:, 0]),
    (StudentT(), NUMBERS[:, 0]),
    (LogNormal(), AMOUNTS[:, 0]),
    (NegativeBinomial(), COUNTS[:, 0]),
    (ZeroInflatedGamma(), (COUNTS * AMOUNTS)[:, 0]),
]
LOSSES |= {loss.name: (loss, y) for loss, y in LIKELIHOODS}
SMALL = {"n_estimators": 3, "max_depth": 2, "max_bins": 15, "learning_rate": 0.5}
BACKENDS = "jax", "numba"


def assert_alike(actual, expected):
    device, host = model_of(actual).trees, model_of(expected).trees
    assert len(host.nodes) > len(host.weights)
    assert_array_equal(device.nodes, host.nodes)
    assert_allclose(device.values, host.values, rtol=1e-4, atol=1e-5)
    for name, curve in expected.history_.items():
        assert_allclose(actual.history_[name], curve, rtol=1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_a_device_loss_gives_the_same_derivatives_far_into_the_tails(name):
    loss, y = LOSSES[name]
    n_logits, spreads = loss.n_logits(y), np.geomspace(0.1, 10, N)[:, None]
    logits = (spreads * np.random.default_rng(1).normal(size=(N, n_logits))).astype(np.float32)
    targets = loss.targets(y, Link(np.zeros(n_logits, np.float32)))
    tolerances = {"rtol": 3e-5, "atol": 2e-6}
    if isinstance(loss, Likelihood | Ordinal):
        tolerances = {"rtol": 1e-3, "atol": 3e-3}
    expected = np.empty_like(logits), np.empty_like(logits), np.empty(N, np.float32)
    loss.derivatives(logits.ravel(), targets, *(array.ravel() for array in expected))
    actual = jax.jit(to_device_loss(loss))(logits.T, targets.reshape(N, -1).T.astype(np.float32))
    for device, host in zip(actual, expected, strict=True):
        assert_allclose(device.T, host, **tolerances)


def test_every_pointwise_loss_runs_on_the_devices():
    def family(cls):
        return {cls}.union(*map(family, cls.__subclasses__()))

    built_in = {cls for cls in family(Loss) if cls.__module__.startswith("gbtrees.")}
    pointwise = {cls for cls in built_in if cls.is_pointwise and not cls.__abstractmethods__}
    assert pointwise - {Deviance} == {type(loss) for loss, _ in LOSSES.values()}
    assert not any(to_device_loss(loss).is_on_host for loss, _ in LOSSES.values())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("poisson", {"monotonic_cst": {"income": -1}}),
        (
            "quantiles",
            {"interaction_cst": [["income", "joined"], ["town"]], "monotonic_cst": {"income": 1}},
        ),
        ("aft", {"early_stopping": True, "validation_fraction": 0.3}),
        ("binary", {"early_stopping": True, "scoring": "roc_auc"}),
    ],
)
def test_other_losses_with_offsets_constraints_and_scorers_grow_numbas_trees(kind, options):
    models = []
    for backend in BACKENDS:
        model, X, y, _ = task(kind, backend=backend, **SMALL, **options)
        models.append(model.fit(X, y, offset=np.linspace(-0.2, 0.2, len(X))))
    assert_alike(*models)


@pytest.mark.parametrize("kind", ["ranking", "cox", "own regression", "own binary"])
def test_a_loss_that_the_host_computes_grows_numbas_trees(kind):
    _, X, y, more = task(kind)
    weights = None if more else np.linspace(0, 2, len(X))
    models = [task(kind, backend=name, **SMALL, early_stopping=True)[0] for name in BACKENDS]
    assert_alike(*(model.fit(X, y, sample_weight=weights, **more) for model in models))


def test_an_own_loss_of_several_targets_goes_on_from_a_warm_start_as_with_numba():
    models = []
    for backend in BACKENDS:
        model, X, y, _ = task("targets", backend=backend, loss=pseudo_huber, **SMALL)
        models.append(model.fit(X, y).set_params(warm_start=True, n_estimators=5).fit(X, y))
    assert_alike(*models)
