"""The teachers, the synthetic rows, the blend's weights and the student."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.metrics import log_loss
from threadpoolctl import threadpool_limits

from gbtrees import GBTreesClassifier, GBTreesRegressor
from gbtrees.backends.threads import ThreadBackend
from gbtrees.data.schema import Column, Schema
from gbtrees.training.config import Clock, Context, tuned
from gbtrees.training.teaching.coordinates import Coordinates
from gbtrees.training.teaching.covariance import CovarianceTuner
from gbtrees.training.teaching.deep_network import DeepNetwork
from gbtrees.training.teaching.gaussian_process import GaussianProcess
from gbtrees.training.tuning import BlendSettings, DeepSettings, ProcessSettings
from gbtrees.training.weighing import fit_weights, pick_greedily

TAUGHT = [{}, {"learner": "gaussian_process"}, {"learner": "student"}]
QUICK = {"n_estimators": 150, "n_bags": 2, "derived_features": False}


def wave(n_rows, seed=0):
    """A wave along the diagonal of two columns, and a useless third."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (n_rows, 3))
    return X, np.sin(2 * (X[:, 0] + X[:, 1])) + 0.05 * rng.normal(size=n_rows)


def coordinates_of(X):
    schema = Schema(tuple(Column(name, "number") for name in "abc"), named=True)
    return Coordinates(schema, X.T, gains=np.ones(3), codes=[])


def tuner_of(X, y, settings=None):
    coordinates = coordinates_of(X)
    points = coordinates.of(X.T)
    targets = y[:, None].astype(np.float32)
    settings = settings or ProcessSettings()
    return CovarianceTuner(coordinates, points, targets, np.ones(len(y)), settings), points


def process_of(covariance, points, y, groups=None, **settings):
    return GaussianProcess(
        covariance=covariance,
        points=points,
        targets=y[:, None].astype(np.float32),
        weights=np.ones(len(y)),
        groups=groups,
        settings=ProcessSettings(**settings),
        context=Context(ThreadBackend(), n_threads=2),
    )


def rmse(predictions, y):
    return np.sqrt(np.mean(np.square(predictions.ravel() - y)))


def test_the_gradients_are_those_of_the_marginal_likelihood():
    X, y = wave(60)
    tuner, points = tuner_of(X, y, ProcessSettings(rows_per_mixed_pair=1))

    def log_likelihood(parameters):
        covariance = tuner._covariance(*parameters)
        matrix = covariance.between(covariance.mapped(points), covariance.mapped(points))
        return stats.multivariate_normal.logpdf(y, cov=matrix + covariance.noise * np.eye(60))

    start = tuner._start
    gradients = tuner._gradients(tuner._covariance(*start), start[0], np.arange(60))
    for kind, place in [(0, (0, 0)), (0, (1, 2)), (1, 0), (1, 1), (2, 0), (3, (0, 0, 1))]:
        ends = []
        for change in (0.02, -0.02):
            parameters = [array.copy() for array in start]
            parameters[kind][place] += change
            ends.append(log_likelihood(parameters))
        assert gradients[kind][place] == pytest.approx((ends[0] - ends[1]) / 0.04, 0.02, 0.01)


def test_a_step_along_a_useless_column_hardly_lowers_the_covariance():
    covariance = tuner_of(*wave(200))[0].tune(noise=0.1, key=0, clock=Clock())
    mapped = covariance.mapped(np.eye(4, 3, dtype=np.float32) / 2)  # the last point is the origin
    *stepped, unmoved = covariance.between(mapped[:, -1:], mapped)[0]
    falls = unmoved - np.array(stepped)
    assert falls[2] < falls[:2].min() / 25


@pytest.mark.parametrize("groups", [None, np.arange(90) % 30])
def test_held_out_predictions_equal_those_of_a_fit_without_the_group(groups):
    X, y = wave(90)
    tuner, points = tuner_of(X, y)
    covariance = tuner.tune(noise=0.1, key=0, clock=Clock())
    is_held = (np.arange(90) if groups is None else groups) == 7
    without = process_of(covariance, points[~is_held], y[~is_held])
    held_out = process_of(covariance, points, y, groups).held_out
    assert_allclose(held_out[is_held], without.predict(points[is_held]), atol=2e-3)


def test_local_experts_are_nearly_as_good_as_one_process():
    X, y = wave(900)
    tuner, points = tuner_of(X, y, ProcessSettings(batch_rows=150))
    covariance = tuner.tune(noise=0.1, key=0, clock=Clock())
    exact = process_of(covariance, points[:600], y[:600])
    local = process_of(
        covariance, points[:600], y[:600], exact_rows=300, cell_rows=80, expert_rows=250
    )
    assert rmse(local.held_out, y[:600]) < 1.15 * rmse(exact.held_out, y[:600])
    assert rmse(local.predict(points[600:]), y[600:]) < 1.15 * rmse(
        exact.predict(points[600:]), y[600:]
    )


def test_a_deep_network_has_the_gradients_of_its_logits():
    X, _ = wave(40)
    coordinates = coordinates_of(X)
    points = coordinates.of(X.T)
    settings = DeepSettings(n_units=4, n_waves=2, n_mixtures=2)
    network = DeepNetwork(coordinates, points, n_logits=2, settings=settings, key=0)
    rng = np.random.default_rng(0)
    network.weights += rng.normal(0, 0.3, len(network.weights))
    slopes = rng.normal(size=(40, 2)).astype(np.float32)
    network.forward(points, np.zeros_like(slopes), is_training=True)
    gradients = np.zeros_like(network.weights)
    network.backward(slopes, gradients)

    def total_after(place, change):
        weight = network.weights[place]
        network.weights[place] += change
        logits = network.add_logits(points, np.zeros_like(slopes))
        network.weights[place] = weight
        return (logits * slopes).sum(dtype=float)

    places = range(len(gradients))
    expected = [(total_after(at, 0.005) - total_after(at, -0.005)) / 0.01 for at in places]
    assert_allclose(gradients, expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(("n_rows", "expected"), [(20_000, [0.75, 0.25, 0]), (2, [1 / 3] * 3)])
def test_weights_leave_equal_ones_only_as_the_evidence_grows(n_rows, expected):
    rng = np.random.default_rng(0)
    errors, others, y = rng.normal(size=(3, n_rows, 1))
    weights = fit_weights(
        steps=np.array([errors, -3 * errors, 2 * others]),
        differentiate=lambda total: (total - y, np.ones_like(y)),
        may_temper=False,
        settings=BlendSettings(),
    )
    assert_allclose(weights, expected, atol=0.08)
    assert weights.sum() == pytest.approx(1)


def test_greedy_weights_find_the_mix_whose_errors_cancel():
    logits = [np.array([1.0]), np.array([-3.0]), np.array([50.0])]
    weights = pick_greedily(logits, lambda mean: abs(mean[0]), BlendSettings())
    assert weights.tolist() == [0.75, 0.25, 0]


@pytest.mark.parametrize("teacher", ["gaussian_process", "deep_network"])
def test_a_student_keeps_the_gain_of_its_teacher(teacher):
    X, y = wave(300)
    new, new_y = wave(500, seed=1)
    variants = [{}, {"learner": teacher}, {"learner": "student"}]
    taught = GBTreesRegressor(variants=variants, **QUICK).fit(X, y)
    usual = GBTreesRegressor(**QUICK).fit(X, y)
    assert rmse(taught.predict(new), new_y) < 0.5 * rmse(usual.predict(new), new_y)


@pytest.mark.parametrize("cuts", [[0], [-0.5, 0.5]])
def test_a_student_learns_classes(cuts):
    X, y = wave(300)
    new, new_y = wave(500, seed=1)
    losses = []
    for variants in (TAUGHT, None):
        model = GBTreesClassifier(variants=variants, **QUICK).fit(X, np.digitize(y, cuts))
        losses.append(log_loss(np.digitize(new_y, cuts), model.predict_proba(new)))
    assert losses[0] < 0.8 * losses[1]


def test_the_model_is_the_same_for_any_threads_of_its_own_or_of_blas():
    X, y = wave(700)
    predictions = []
    for n_threads in (1, 3):
        model = GBTreesRegressor(variants=TAUGHT, n_jobs=n_threads, **QUICK | {"n_estimators": 20})
        experts = {"exact_rows": 500, "cell_rows": 200, "expert_rows": 400, "n_steps": 5}
        with threadpool_limits(n_threads), tuned(process=experts):
            predictions.append(model.fit(X, y).predict(X))
    assert_array_equal(*predictions)


def test_every_tree_of_a_student_covers_the_real_rows():
    X, y = wave(300)
    table = GBTreesRegressor(variants=TAUGHT, **QUICK).fit(X, y).trees_to_dataframe()
    of_student = table[table.member == table.member.max()]
    assert (of_student.groupby("tree").cover.max() == 300).all()


def test_a_teacher_without_a_student_is_refused():
    with pytest.raises(ValueError, match="student"):
        GBTreesRegressor(variants=TAUGHT[:2], **QUICK).fit(*wave(120))


def test_odd_columns_and_weights_are_taught():
    rng = np.random.default_rng(0)
    X, y = wave(300)
    frame = pd.DataFrame(X, columns=[*"abc"])
    frame["huge"] = X[:, 0] * 1e307
    frame["endless"] = np.where(y > 0.9, np.inf, X[:, 1])
    frame["gappy"] = np.where(y < 0, np.nan, 1.0)
    frame["size"] = pd.Categorical.from_codes(np.digitize(y, [-0.5, 0.5]), [*"SML"], ordered=True)
    frame["shop"] = rng.integers(60, size=300).astype(str).astype(object) + "x"
    frame["flat"] = 1.0
    weights = rng.choice([0, 1, 50], 300)
    model = GBTreesRegressor(variants=TAUGHT, **QUICK).fit(frame, y, sample_weight=weights)
    assert model.trees_to_dataframe().member.nunique() == 3
    assert rmse(model.predict(frame.assign(shop="new")), y) < 0.25
