"""The table of metrics, against scikit-learn's."""

from functools import partial

import numpy as np
import pytest
from sklearn import metrics

from gbtrees.tasks.metrics import compare, default_score, metrics_for
from gbtrees.tasks.task import Task, find_loss

RNG = np.random.default_rng(0)
Y = RNG.gamma(2, size=(60, 2))
Y[::4, 1] = np.nan
PREDICTIONS = RNG.gamma(2, size=(60, 2))
WEIGHTS = RNG.random(60)


def scores(task, y, predictions):
    rows = compare(task, y, predictions, WEIGHTS)
    return {key: metric.prepare(rows)(WEIGHTS) for key, metric in metrics_for(rows).items()}


@pytest.mark.parametrize(
    ("loss", "output", "key", "oracle"),
    [
        ("squared_error", "identity", "rmse", metrics.root_mean_squared_error),
        ("squared_error", "identity", "r2", metrics.r2_score),
        ("absolute_error", "identity", "mae", metrics.mean_absolute_error),
        ("poisson", "exp", "poisson_deviance", metrics.mean_poisson_deviance),
        ("gamma", "exp", "gamma_deviance", metrics.mean_gamma_deviance),
        ("tweedie", "exp", "tweedie_deviance", partial(metrics.mean_tweedie_deviance, power=1.3)),
        ("rmsle", "expm1", "rmsle", metrics.root_mean_squared_log_error),
        ("mape", "exp", "mape", metrics.mean_absolute_percentage_error),
        ("quantile", "identity", "pinball_0.8", partial(metrics.mean_pinball_loss, alpha=0.8)),
    ],
)
def test_each_target_is_scored_on_the_rows_that_have_it(loss, output, key, oracle):
    settings = {"tweedie": {"tweedie_power": 1.3}, "quantile": {"quantile": 0.8}}.get(loss, {})
    task = Task(loss, find_loss(loss, output)[1], n_logits=2, settings=settings)
    expected = [
        oracle(Y[known, k], PREDICTIONS[known, k], sample_weight=WEIGHTS[known])
        for k, known in enumerate(~np.isnan(Y.T))
    ]
    assert scores(task, Y, PREDICTIONS)[key] == pytest.approx(np.mean(expected))


@pytest.mark.parametrize("y", [Y[:, 0], np.ones(60)], ids=["varied", "constant"])
@pytest.mark.parametrize("weights", [None, np.arange(60.0)], ids=["even", "weighted"])
def test_a_regressors_score_is_scikit_learns_r2(y, weights):
    for predictions in (PREDICTIONS[:, 0], y):
        expected = metrics.r2_score(y, predictions, sample_weight=weights)
        assert default_score(compare(Task(), y, predictions, weights)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("n_classes", "output", "n_logits"), [(2, "sigmoid", 1), (3, "softmax", 3)]
)
def test_classes_are_scored_as_in_scikit_learn(n_classes, output, n_logits):
    y = np.arange(60) % n_classes
    chances = np.random.default_rng(1).dirichlet(np.ones(n_classes), 60)
    expected = {
        "accuracy": metrics.accuracy_score(y, chances.argmax(axis=1), sample_weight=WEIGHTS),
        "log_loss": metrics.log_loss(y, chances, sample_weight=WEIGHTS),
    }
    if n_classes == 2:
        expected["roc_auc"] = metrics.roc_auc_score(y, chances[:, 1], sample_weight=WEIGHTS)
    task = Task("log_loss", find_loss("log_loss", output)[1], n_logits, np.arange(n_classes))
    assert scores(task, y, chances) == pytest.approx(expected)
