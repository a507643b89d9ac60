"""A loss that is written wholly here, and added to one list, works wherever a model goes."""

import json
import re

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from sklearn.utils import get_tags

import gbtrees
from gbtrees import GBTreesClassifier, GBTreesRegressor
from gbtrees.cli.main import main
from gbtrees.tasks.losses import LOSSES
from gbtrees.tasks.losses.base import NON_NEGATIVE, Elementwise, LogitLink
from gbtrees.tasks.outputs import Exp, Output, Sigmoid

RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 3))
Y = np.exp(X[:, 0] / 2 + RNG.normal(0, 0.1, 400))
QUICK = {"preset": "plain", "n_estimators": 20, "learning_rate": 0.3, "max_depth": 3}


class RootError(Elementwise):
    """The squared error of square roots, under a log link."""

    name = "root_error"
    domain = NON_NEGATIVE
    output = Exp()
    metric_name = "squared root error"

    def fit_column(self, y, weights, offsets):
        return LogitLink(base=2 * np.log(np.average(np.sqrt(y), weights=weights)))

    def compare(self, logits, targets, gradients, hessians, losses):
        roots = np.exp(logits / 2)
        gradients[:] = (roots - np.sqrt(targets)) * roots
        hessians[:] = roots**2 / 2
        losses[:] = (roots - np.sqrt(targets)) ** 2

    def row_losses(self, y, predictions):
        return (np.sqrt(predictions) - np.sqrt(y)) ** 2


class Square(Output):
    """An output that no built-in loss has."""

    name = "square"
    raw_name = "root of the prediction"

    def inverse_link(self, raw):
        return raw**2


class SquaredLinkError(RootError):
    """The same error, with the root itself as the raw prediction."""

    name = "squared_link"
    output = Square()

    def fit_column(self, y, weights, offsets):
        return LogitLink(base=np.average(np.sqrt(y), weights=weights))

    def compare(self, logits, targets, gradients, hessians, losses):
        gradients[:] = logits - np.sqrt(targets)
        hessians[:] = 1
        losses[:] = gradients**2


class Brier(Elementwise):
    """The squared error of the probability of the second of two classes."""

    name = "brier"
    problem = "classification"
    output = Sigmoid()
    metric_name = "Brier score"

    def fit_column(self, y, weights, offsets):
        return LogitLink(base=special.logit(np.average(y, weights=weights)))

    def compare(self, logits, targets, gradients, hessians, losses):
        chances = special.expit(logits)
        slopes = chances * (1 - chances)
        gradients[:] = 2 * (chances - targets) * slopes
        hessians[:] = 2 * slopes**2
        losses[:] = (chances - targets) ** 2

    def row_losses(self, y, predictions):
        return (predictions - y) ** 2


TOYS = [RootError, SquaredLinkError, Brier]


@pytest.fixture(autouse=True)
def registered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    built_in = LOSSES.copy()
    LOSSES.extend(TOYS)
    yield
    LOSSES[:] = built_in


def target_for(toy):
    return (Y > 1).astype(int) if toy is Brier else Y


def fitted(toy, **options):
    estimator = GBTreesClassifier if toy is Brier else GBTreesRegressor
    return estimator(loss=toy.name, **options or QUICK).fit(X, target_for(toy))


def estimates(model):
    return model.predict_proba(X)[:, 1] if hasattr(model, "classes_") else model.predict(X)


def mean_loss(toy, model):
    return toy().row_losses(target_for(toy), estimates(model)).mean()


@pytest.mark.parametrize("toy", TOYS)
def test_a_default_fit_learns_the_target(toy):
    assert fitted(toy, n_estimators=30).score(X, target_for(toy)) > 0.9


@pytest.mark.parametrize("toy", TOYS)
def test_the_history_is_of_the_new_loss(toy):
    model = fitted(toy)
    assert model.history_["train"][-1] == pytest.approx(mean_loss(toy, model), rel=1e-3)


@pytest.mark.parametrize("toy", TOYS)
@pytest.mark.parametrize("load", [gbtrees.load, gbtrees.load_predictor])
def test_a_saved_model_predicts_the_same(toy, load):
    model = fitted(toy)
    model.save("toy.gbt")
    assert_array_equal(estimates(load("toy.gbt")), estimates(model))


@pytest.mark.parametrize("load", [gbtrees.load, gbtrees.load_predictor])
def test_without_the_loss_its_file_asks_for_a_newer_release(load):
    fitted(RootError).save("toy.gbt")
    LOSSES.remove(RootError)
    with pytest.raises(ValueError, match=r"'root_error'.*may need a newer gbtrees"):
        load("toy.gbt")


@pytest.mark.parametrize("toy", TOYS)
def test_a_stream_goes_on_lowering_the_loss(toy):
    model = fitted(toy, preset="plain", n_estimators=3)
    before = mean_loss(toy, model)
    assert mean_loss(toy, model.partial_fit(X, target_for(toy))) < before


@pytest.mark.parametrize("toy", TOYS)
def test_shap_values_add_up_to_the_raw_prediction(toy):
    model = fitted(toy)
    result = model.shap_values(X)
    raw = result.base_values + result.values.sum(axis=1)
    assert_allclose(toy.output.inverse_link(raw[:, None])[:, -1], estimates(model), rtol=1e-4)


@pytest.mark.parametrize("toy", TOYS)
def test_the_report_scores_the_new_loss(toy):
    model = fitted(toy)
    page = model.report(X, target_for(toy)).html
    shown = re.search(f"<td>{toy.metric_name}</td><td>(.*?)</td>", page)[1]
    assert float(shown) == pytest.approx(mean_loss(toy, model), rel=1e-3)


def test_onnx_gives_the_same_prediction():
    model = fitted(RootError)
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    assert_allclose(session.run(None, {"X": X})[0][:, 0], model.predict(X), rtol=1e-5)


def test_onnx_refuses_a_new_output_by_name():
    with pytest.raises(ValueError, match="output 'square' has no formula"):
        fitted(SquaredLinkError).to_onnx()


def test_jax_trains_with_a_loss_that_it_has_no_formula_for():
    options = QUICK | {"n_estimators": 3, "max_depth": 2, "max_bins": 15}
    on_jax = fitted(RootError, **options, backend="jax")
    assert_allclose(on_jax.predict(X), fitted(RootError, **options).predict(X), rtol=1e-4)


@pytest.mark.parametrize("toy", TOYS)
def test_the_command_evaluates_a_model_that_it_trained(toy, capsys):
    pd.DataFrame(X, columns=list("abc")).assign(y=target_for(toy)).to_csv("data.csv", index=False)
    settings = [f"--set={name}={value}" for name, value in (QUICK | {"loss": toy.name}).items()]
    assert main(["train", "data.csv", "--target=y", "--model=toy.gbt", "-q", *settings]) == 0
    assert main(["evaluate", "toy.gbt", "data.csv", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores[toy.name] == pytest.approx(mean_loss(toy, fitted(toy)))


def test_a_target_outside_the_domain_is_refused():
    with pytest.raises(ValueError, match="loss='root_error' needs a target of at least 0"):
        GBTreesRegressor(loss="root_error").fit(X, Y - 1)


def test_scikit_learns_tags_follow_the_domain():
    assert get_tags(GBTreesRegressor(loss="root_error")).target_tags.positive_only
    assert not get_tags(GBTreesRegressor()).target_tags.positive_only


@pytest.mark.parametrize("y", [np.digitize(Y, [0.8, 1.2]), np.c_[Y > 1, Y > 2]])
def test_a_loss_for_two_classes_refuses_more(y):
    with pytest.raises(ValueError, match="loss='brier' takes"):
        GBTreesClassifier(loss="brier").fit(X, y)
