"""The default preset gives right answers on ordinary tables that are not large and clean."""

import numpy as np
import pandas as pd
import pytest
from inside import assert_same_model
from numpy.testing import assert_allclose, assert_array_equal
from samples import rmse
from scipy import sparse, special
from sklearn.metrics import f1_score, log_loss, r2_score

import gbtrees
from gbtrees import GBTreesClassifier, GBTreesRegressor, GBTreesSurvival

rng = np.random.default_rng


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("columns", [["town", "x", "n"], ["town", "n"]])
def test_clean_tables_give_no_warning(columns):
    r = rng(0)
    X = pd.DataFrame({"town": r.integers(30, size=1500).astype(str), "x": r.normal(size=1500)})
    X["n"] = r.integers(4, size=1500)
    y, X = X["x"] + X["n"] + r.normal(size=1500), X[columns]
    for model, target in ((GBTreesRegressor(), y), (GBTreesClassifier(), y > 1)):
        assert (
            model.fit(X[:1200], target[:1200]).partial_fit(X[1200:], target[1200:]).score(X, target)
            > 0.3
        )


@pytest.mark.parametrize("n_rows", [30, 80, 120])
def test_a_small_noisy_table_gives_probabilities_no_worse_than_a_coin(n_rows):
    losses = []
    for r in map(rng, range(3)):
        X = r.normal(size=(2000, 8))
        y = r.random(2000) < special.expit(0.8 * X[:, 0])
        losses.append(log_loss(y, GBTreesClassifier().fit(X[:n_rows], y[:n_rows]).predict_proba(X)))
    assert np.mean(losses) < 0.75


def test_a_small_table_has_intervals_and_one_model_in_any_order():
    X = rng(1).normal(size=(2000, 3))
    y = X[:, 0] + rng(2).normal(size=2000)
    model = GBTreesRegressor().fit(X[:60], y[:60])
    low, high = model.predict_interval(X).T
    assert 0.8 < np.mean((low <= y) & (y <= high)) < 0.98
    assert_array_equal(GBTreesRegressor().fit(X[59::-1], y[59::-1]).predict(X), model.predict(X))


def test_a_small_fit_resumes_to_the_same_model(tmp_path):
    X, y = rng(1).normal(size=(150, 3)), rng(2).normal(size=150)
    y, calls = y + X[:, 0], iter(range(10**6))

    def score(model, X, y):
        if next(calls) == 50:
            raise KeyboardInterrupt
        return model.score(X, y)

    model = GBTreesRegressor(scoring=score, checkpoint_dir=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    assert_same_model(model.fit(X, y), GBTreesRegressor(scoring=score).fit(X, y))


@pytest.mark.parametrize("stops", ["auto", False])
@pytest.mark.parametrize(("n_values", "n_repeats"), [(8, 1), (2, 6), (2, 150)])
def test_a_balanced_grid_with_no_main_effect_is_learned(n_values, n_repeats, stops):
    a, b = (
        np.tile(one.ravel(), n_repeats) for one in np.meshgrid(*[np.linspace(-1, 1, n_values)] * 2)
    )
    assert (
        GBTreesRegressor(early_stopping=stops).fit(np.c_[a, b], a * b).score(np.c_[a, b], a * b)
        > 0.9
    )


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_heavy_rows_get_buckets_of_their_own(container):
    X, y, weights = np.arange(20_000.0)[:, None], np.zeros(20_000), np.ones(20_000)
    y[10_010:10_030:2], weights[10_010:10_030] = 1, 2000
    X = container(np.c_[X, np.zeros((20_000, 19))])
    assert GBTreesRegressor(preset="plain").fit(X, y, weights).score(X, y, weights) > 0.85


@pytest.mark.parametrize("code", [-9999, 9999, 0])
def test_twenty_rows_with_a_far_value_are_learned(code):
    r = rng(3)
    X = r.normal(size=(20_000, 3))
    X[:, 0] = (50 + 5 * X[:, 0]) * r.choice([-1, 1], 20_000)
    y = X[:, 1] + 0.1 * r.normal(size=20_000)
    X[:20, 0], y[:20] = code, y[:20] + 20
    model, new = GBTreesRegressor().fit(X, y), r.normal(size=(500, 3))
    far, usual = model.predict([[code, 0, 0], [35, 0, 0]])
    assert abs(usual) <= 2
    if code:  # at the origin, a product of columns is 0 for ordinary rows too
        assert abs(far - 20) <= 2
    for value, rise in (code, 20), (35, 0):
        new[:, 0] = value
        assert np.mean(abs(model.predict(new) - new[:, 1] - rise)) < 2


def test_a_class_of_twelve_that_stands_apart_is_learned():
    r = rng(34)
    X, new = r.normal(size=(3000, 5)), r.normal(size=(200, 5)) + np.array([0, 10, 0, 0, 0])
    y = (r.random(3000) < special.expit(0.5 * X[:, 0])).astype(int)
    X[:12, 1], y[:12] = X[:12, 1] + 10, 2
    assert GBTreesClassifier().fit(X, y).predict_proba(new)[:, 2].mean() > 0.7


@pytest.mark.parametrize("n_noisy", [1, 9])
def test_a_target_is_learned_beside_noise_and_the_noise_is_not(n_noisy):
    r = rng(28)
    X = r.normal(size=(3000, 4))
    y = np.sin(3 * X[:, 0]) * X[:, 1] + 0.05 * r.normal(size=3000)
    Y = np.c_[y, r.normal(size=(3000, n_noisy))]
    found = GBTreesRegressor(n_bags=2, n_estimators=300).fit(X[:1500], Y[:1500]).predict(X[1500:])
    assert r2_score(y[1500:], found[:, 0]) > 0.87 and found[:, 1:].std() < 0.1


def test_outputs_that_stop_apart_resume_to_the_same_model(tmp_path, monkeypatch):
    X = rng(1).normal(size=(600, 3))
    Y = np.c_[np.sin(3 * X[:, 0]) * X[:, 1], rng(2).normal(size=(600, 3))]
    options = {"n_bags": 1, "n_estimators": 60, "n_iter_no_change": 5, "derived_features": False}
    grow_tree = gbtrees.training.booster.grow_tree

    def interrupted(*arguments):
        if arguments[-1] == 30:
            raise KeyboardInterrupt
        return grow_tree(*arguments)

    model = GBTreesRegressor(checkpoint_dir=tmp_path, **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gbtrees.training.booster, "grow_tree", interrupted)
        model.fit(X, Y)
    assert_same_model(model.fit(X, Y), GBTreesRegressor(**options).fit(X, Y))


def test_stopping_on_f1_outlasts_the_rounds_in_which_it_is_zero():
    r = rng(19)
    X = r.normal(size=(9000, 4))
    y = r.random(9000) < special.expit(-7 + 3.5 * X[:, 0] + X[:, 1])
    model = GBTreesClassifier(scoring="f1", learning_rate=0.02, n_bags=2).fit(X[:3000], y[:3000])
    assert f1_score(y[3000:], model.predict(X[3000:])) > 0.3


def test_a_low_rate_gets_more_rounds():
    X = rng(76).uniform(size=(3000, 2))
    y = np.sin(9 * X[:, 0]) * np.cos(7 * X[:, 1]) + 0.05 * rng(1).normal(size=3000)
    models = [GBTreesRegressor(n_bags=1, learning_rate=rate) for rate in ("auto", 0.005)]
    usual, slow = (rmse(m.fit(X[:1500], y[:1500]).predict(X[1500:]), y[1500:]) for m in models)
    assert slow < 1.1 * usual and models[1].n_iter_ > 1000


@pytest.mark.parametrize("scoring", ["neg_log_loss", "roc_auc_ovr"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_scorer_of_probabilities_takes_a_class_of_one_row(scoring, n_classes):
    X = rng(0).normal(size=(500, 2))
    y = np.r_[n_classes - 1, (X[1:, 0] > 0) * (n_classes - 2)]
    model = GBTreesClassifier(scoring=scoring, n_estimators=10, n_bags=2).fit(X, y)
    assert model.score(X, y) > 0.95 and np.isfinite(model.history_["score"]).all()


@pytest.mark.parametrize("loss", ["tweedie", "gamma"])
def test_predicted_amounts_add_up_to_the_total(loss):
    r = rng(20)
    X, offset = r.normal(size=(4000, 8)), np.log(r.uniform(0.1, 1, 4000))
    counts = r.poisson(0.2 * np.exp(0.5 * X[:, 0] + offset)) + (loss == "gamma")
    y = counts * r.lognormal(7, 1.2, 4000)
    model = GBTreesRegressor(loss=loss).fit(X, y, offset=offset)
    assert_allclose(model.predict(X, offset=offset).sum(), y.sum(), rtol=1e-3)
    assert_allclose(
        model.predict(r.normal(size=(4000, 8)), offset=offset).sum(), y.sum(), rtol=0.08
    )


@pytest.mark.parametrize("loss", ["cox", "aft"])
def test_survival_curves_follow_tied_times(loss):
    r = rng(18)
    X = r.normal(size=(3000, 3))
    leaving = np.where(X[:, 0] > 0, 0.6, 0.3)
    years = r.geometric(leaving)
    found = GBTreesSurvival(loss=loss).fit(X, np.c_[years <= 3, np.minimum(years, 3)])
    times = np.array([0.5, 1, 1.5, 2, 3])
    curves, true = found.predict_survival(X, times), (1 - leaving[:, None]) ** np.floor(times)
    for rows in (X[:, 0] > 0, X[:, 0] <= 0):
        assert_allclose(curves[rows].mean(axis=0), true[rows].mean(axis=0), atol=0.06)


OWN_LOSSES = {
    "no Hessian": lambda y, found: (np.sign(found - y), 0.0),
    "a flat Hessian": lambda y, found: (np.sign(found - y), 1.0),
    "pseudo-Huber": lambda y, f: ((f - y) / np.hypot(1, f - y), np.hypot(1, f - y) ** -3),
    "a tiny Hessian": lambda y, found: (1e-9 * (found - y), 1e-9),
}


@pytest.mark.parametrize("unit", [1e-4, 1e5])
@pytest.mark.parametrize("name", OWN_LOSSES)
def test_a_function_with_little_curvature_learns_a_target_of_any_size(name, unit, tmp_path):
    X = rng(7).normal(size=(1500, 3))
    y = unit * (4 + X[:, 0] + 0.4 * X[:, 1] + 0.1 * rng(8).normal(size=1500))
    model = GBTreesRegressor(loss=OWN_LOSSES[name], n_bags=2, n_estimators=150).fit(
        X[:900], y[:900]
    )
    assert model.score(X[1000:], y[1000:]) > 0.97
    model.save(tmp_path / "m.gbt")
    model = gbtrees.load(tmp_path / "m.gbt").set_params(loss=OWN_LOSSES[name])
    assert model.partial_fit(X[900:1000], y[900:1000]).score(X[1000:], y[1000:]) > 0.97
