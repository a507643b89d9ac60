"""`predict_distribution`: from a default regressor's calibration, and from a parametric loss."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_runs import run_onnx
from scipy import special, stats

import gbtrees
from gbtrees import GBTreesRegressor
from gbtrees.cli.main import main
from gbtrees.tasks.losses import LOSSES

N_FIT = 3000
FIT = slice(N_FIT)
NEW = slice(N_FIT, None)
LEVELS = np.array([[0.02], [0.1], [0.3], [0.5], [0.7], [0.9], [0.98]])
X = pd.DataFrame(np.random.default_rng(0).uniform(-1, 1, (3 * N_FIT, 3)), columns=list("abc"))
A, B, C = X.to_numpy().T
# Column "a" sets where the target lies, "b" how widely it scatters, and "c" how often it is zero.
TRUTHS = {
    "normal": stats.norm(100 + 30 * A, 10 * np.exp(B)),
    "student_t": stats.t(3, 100 + 30 * A, 10 * np.exp(B)),
    "lognormal": stats.lognorm(0.4 * np.exp(B / 2), scale=np.exp(5 + A)),
    "negative_binomial": stats.nbinom(np.exp(1 - B), special.expit(-B - A)),
    "zero_inflated_gamma": stats.gamma(np.exp(1 - B), scale=np.exp(4 + A + B)),
}
FAMILIES = list(TRUTHS)
HAS_AMOUNT = np.random.default_rng(1).random(len(X)) < special.expit(2 * C)
# Each kind of target, under its own loss and under the default one.
CASES = [(family, loss) for family in FAMILIES for loss in (family, "squared_error")]


@cache
def target(family):
    y = TRUTHS[family].rvs(random_state=2).astype(float)
    return y * HAS_AMOUNT if family == "zero_inflated_gamma" else y


def true_log_likelihoods(family):
    truth = TRUTHS[family]
    y = target(family)
    if family == "zero_inflated_gamma":
        of_amounts = truth.logpdf(np.where(y > 0, y, 1)) + special.log_expit(2 * C)
        return np.where(y > 0, of_amounts, special.log_expit(-2 * C))
    return truth.logpmf(y) if family == "negative_binomial" else truth.logpdf(y)


def quick(loss="squared_error", **options):
    settings = {"n_bags": 2, "validation_fraction": 0.3, "max_depth": 3, "derived_features": False}
    return GBTreesRegressor(loss=loss, n_jobs=1, random_state=0, **settings | options)


@cache
def fitted(family, loss):
    return quick(loss).fit(X[FIT], target(family)[FIT])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_parametric_loss_comes_near_the_true_likelihood(family):
    distribution = fitted(family, family).predict_distribution(X[NEW])
    found = distribution.logpdf(target(family)[NEW]).mean()
    assert found == pytest.approx(true_log_likelihoods(family)[NEW].mean(), abs=0.05)


@pytest.mark.parametrize(("family", "loss"), CASES)
def test_each_quantile_has_its_share_of_new_targets_below_it(family, loss):
    quantiles = fitted(family, loss).predict_distribution(X[NEW]).ppf(LEVELS)
    y = target(family)[NEW]
    assert ((y < quantiles).mean(axis=1) < LEVELS[:, 0] + 0.03).all()
    assert ((y <= quantiles).mean(axis=1) > LEVELS[:, 0] - 0.03).all()


@pytest.mark.parametrize(("family", "loss"), CASES)
def test_a_quantile_is_where_the_cdf_reaches_its_level(family, loss):
    distribution = fitted(family, loss).predict_distribution(X[:50])
    quantiles = distribution.ppf(LEVELS)
    assert (distribution.cdf(quantiles) >= LEVELS - 1e-9).all()
    assert (distribution.cdf(quantiles - 1e-6) <= LEVELS + 1e-9).all()
    assert_allclose(distribution.sf(quantiles), 1 - distribution.cdf(quantiles), atol=1e-12)


@pytest.mark.parametrize(("family", "loss"), CASES)
def test_draws_have_the_mean_and_the_deviation(family, loss):
    distribution = fitted(family, loss).predict_distribution(X[:4])
    draws = distribution.rvs((40_000, 4), random_state=0)
    assert_allclose(draws.mean(axis=0), distribution.mean(), rtol=0.05)
    assert_allclose(draws.std(axis=0), distribution.std(), rtol=0.15)


@pytest.mark.parametrize(("family", "loss"), CASES)
def test_the_likelihood_is_the_rise_of_the_cdf(family, loss):
    distribution = fitted(family, loss).predict_distribution(X[:200])
    y = target(family)[:200]
    has_mass = (family == "negative_binomial") | (y == 0)
    rises = (distribution.cdf(y) - distribution.cdf(y - 1e-5)) / np.where(has_mass, 1, 1e-5)
    assert_allclose(np.exp(distribution.logpdf(y)), rises, rtol=2e-3, atol=1e-8)


@pytest.mark.parametrize("loss", ["normal", "squared_error"])
def test_an_interval_is_two_quantiles(loss):
    model = fitted("normal", loss)
    quantiles = model.predict_distribution(X[NEW]).ppf([[0.1], [0.9]])
    assert_allclose(model.predict_interval(X[NEW], 0.8), quantiles.T, rtol=1e-12)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_prediction_is_the_mean(family):
    model = fitted(family, family)
    assert_allclose(model.predict(X[:50]), model.predict_distribution(X[:50]).mean(), rtol=1e-9)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_history_is_the_negative_log_likelihood(family):
    y = target(family)[FIT]
    model = GBTreesRegressor(loss=family, preset="plain", n_estimators=10).fit(X[FIT], y)
    expected = -model.predict_distribution(X[FIT]).logpdf(y).mean()
    assert model.history_["train"][-1] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_gradient_has_the_sign_and_size_of_the_likelihoods(family):
    (loss,) = (loss() for loss in LOSSES if loss.name == family)
    y = target(family)[:200]
    link = loss.fit_link(y, None)
    targets = loss.targets(y, link).reshape(len(y), -1).T.astype(float)
    logits = link.base[:, None] + np.random.default_rng(0).normal(size=(len(link.base), len(y)))
    gradients, hessians, _ = loss.terms(np, logits, targets)
    if "mean" in loss.output.parameter_names or family == "lognormal":
        gradients[0] = gradients[0] * np.exp(-logits[1])  # see `Normal`
    for k, step in enumerate(np.eye(len(logits))[:, :, None] * 1e-5):
        above, below = (loss.terms(np, logits + sign * step, targets)[2] for sign in (1, -1))
        assert_allclose(gradients[k], (above - below) / 2e-5, rtol=1e-3, atol=1e-4)
        assert (hessians[k] >= 0).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_an_offset_moves_only_where_the_distribution_lies(family):
    offsets = np.random.default_rng(0).uniform(0, 2, N_FIT)
    is_added = family in ("normal", "student_t")
    y = target(family)[FIT] + 1e5 * offsets if is_added else target(family)[FIT] * np.exp(offsets)
    offsets = 1e5 * offsets if is_added else offsets
    model = quick(family, n_estimators=40).fit(X[FIT], y, offset=offsets)
    rates = model.predict(X[FIT])
    assert rates.mean() == pytest.approx(target(family).mean(), rel=0.1)
    expected = rates + offsets if is_added else rates * np.exp(offsets)
    assert_allclose(model.predict_distribution(X[FIT], offset=offsets).mean(), expected)
    exported = run_onnx(model.to_onnx(offset=True), X[FIT].assign(offset=offsets))[-1]
    assert_allclose(exported[:, 0], expected, rtol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_weight_counts_as_copies(family):
    y = target(family)[:300]
    copies = np.arange(300) % 3
    model = GBTreesRegressor(loss=family, preset="plain", n_estimators=3, max_depth=1)
    weighted = model.fit(X[:300].round(1), y, sample_weight=copies).predict_distribution(X[:20])
    rows = np.arange(300).repeat(copies)
    copied = model.fit(X.iloc[rows].round(1), y[rows]).predict_distribution(X[:20])
    assert_allclose(weighted.ppf(0.9), copied.ppf(0.9), rtol=1e-2)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stream_raises_the_likelihood(family):
    y = target(family)
    model = GBTreesRegressor(loss=family, n_estimators=5).fit(X[:300], y[:300])
    before = model.predict_distribution(X[NEW]).logpdf(y[NEW]).mean()
    for start in range(300, 2100, 600):
        model.partial_fit(X[start:][:600], y[start:][:600])
    assert model.predict_distribution(X[NEW]).logpdf(y[NEW]).mean() > before


@pytest.mark.parametrize("loss", [*FAMILIES, "squared_error"])
def test_a_constant_target_is_predicted(loss):
    distribution = quick(loss).fit(X[:200], np.full(200, 7.0)).predict_distribution(X[:3])
    assert_allclose(distribution.mean(), 7, rtol=1e-2)
    assert np.isfinite(distribution.std()).all()


@pytest.mark.parametrize("loss", ["normal", "student_t", "squared_error"])
@pytest.mark.parametrize("unit", [2.0**-200, 2.0**200])
def test_a_distribution_follows_the_targets_unit(loss, unit):
    y = target("normal")[:500]
    model = quick(loss, n_estimators=10)
    usual = model.fit(X[:500], y).predict_distribution(X[:9])
    scaled = model.fit(X[:500], y * unit).predict_distribution(X[:9])
    assert_allclose(scaled.ppf(LEVELS) / unit, usual.ppf(LEVELS), rtol=1e-4)
    assert_allclose(scaled.std() / unit, usual.std(), rtol=1e-4)


def test_several_targets_each_have_a_distribution():
    y = np.c_[target("normal"), target("negative_binomial")]
    medians = quick(n_estimators=30).fit(X[FIT], y[FIT]).predict_distribution(X[NEW]).ppf(0.5)
    assert (y[NEW, 0] < medians[:, 0]).mean() == pytest.approx(0.5, abs=0.03)
    assert not (medians[:, 1] % 1).any()


@pytest.mark.parametrize("loss", ["negative_binomial", "squared_error"])
def test_every_route_gives_the_same_distribution(loss, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = fitted("negative_binomial", loss)
    model.save("model.gbt")
    rows = X[:20]
    expected = model.predict_distribution(rows)
    for other in (gbtrees.load("model.gbt"), gbtrees.load_predictor("model.gbt")):
        assert_array_equal(other.predict_distribution(rows).sf(3), expected.sf(3))
    assert_array_equal(pickle.loads(pickle.dumps(expected)).sf(3), expected.sf(3))
    rows.to_csv("rows.csv", index=False)
    command = "predict model.gbt rows.csv -o out.csv --quantile 0.9 --exceeds 3"
    assert main(command.split()) == 0
    written = pd.read_csv("out.csv")
    assert_allclose(written["prediction_quantile_0.9"], expected.ppf(0.9))
    assert_allclose(written["prediction_exceeds_3"], expected.sf(3))


def test_shap_values_are_named_for_the_parameters():
    result = fitted("normal", "normal").shap_values(X[:200])
    assert result.output_names == ["mean", "log std"]
    assert abs(result.values).mean(axis=0).argmax(axis=0).tolist() == [0, 1]


def test_a_wrong_argument_is_explained():
    distribution = fitted("normal", "squared_error").predict_distribution(X[:5])
    with pytest.raises(ValueError, match=r"q has shape \(2,\).*give them the shape \(-1, 1\)"):
        distribution.ppf([0.1, 0.9])
    with pytest.raises(ValueError, match="q must be from 0 to 1"):
        distribution.ppf(90)
    with pytest.raises(ValueError, match=r"size must end with \(5,\), as \(100, 5\) does"):
        distribution.rvs(100)
    with pytest.raises(ValueError, match="loss='normal' needs a 1-D target"):
        quick("normal").fit(X, X)
    with pytest.raises(ValueError, match="no calibration"):
        GBTreesRegressor(preset="plain", n_estimators=1).fit(X, A).predict_distribution(X)


def test_a_constrained_quantile_is_not_dragged_along_by_another():
    y = 100 * (A > 0) * (np.random.default_rng(0).random(len(X)) < 0.3) + B
    model = quick("quantile", quantile=[0.1, 0.9], monotonic_cst={"a": 1}, n_estimators=200)
    low, high = model.fit(X[FIT], y[FIT]).predict(X[A > 0.1]).mean(axis=0)
    assert abs(low) < 1 and high > 90


@pytest.mark.parametrize("change", [None, "partial_fit", "compress"])
def test_several_quantiles_obey_a_monotone_constraint(change):
    y = A + np.sin(9 * A) + np.exp(B) * np.random.default_rng(0).normal(size=len(X))
    options = {"quantile": [0.1, 0.5, 0.9], "monotonic_cst": {"a": 1}, "n_estimators": 100}
    model = quick("quantile", **options).fit(X[FIT], y[FIT])
    shares = (y[NEW, None] < model.predict(X[NEW])).mean(axis=0)
    assert_allclose(shares, options["quantile"], atol=0.03)
    if change is not None:
        getattr(model, change)(X[FIT], y[FIT] - 2 * A[FIT])
    curves = np.array([model.predict(X[:50].assign(a=a)) for a in np.linspace(-1, 1, 40)])
    assert (np.diff(curves, axis=0) >= -1e-6).all()
    assert (curves[-1] > curves[0]).any()
