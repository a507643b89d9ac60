import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gbtrees
from gbtrees import GBTreesClassifier, GBTreesRegressor, cross_fit

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(500, 3)), columns=list("abc"))
Y = np.exp(X.b + X.c / 3).to_numpy()
QUICK = {"preset": "plain", "n_estimators": 30}


def logged(model):
    return TransformedTargetRegressor(model, func=np.log1p, inverse_func=np.expm1)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (logged(GBTreesRegressor(**QUICK)), Y),
        (GBTreesClassifier(**QUICK), np.where(Y > 1, "up", "down")),
    ],
)
def test_the_result_saves_and_explains(model, y, tmp_path):
    result = cross_fit(model, X, y, cv=3, sample_weight=RNG.random(500))
    result.save(tmp_path / "folds.gbt")
    loaded = gbtrees.load(tmp_path / "folds.gbt")
    assert result.scores.min() > 0.7
    for name in ("oof_predictions", "scores", "n_trees", "classes", "feature_importances_"):
        assert_array_equal(getattr(loaded, name), getattr(result, name))
    assert_array_equal(loaded.predict(X), result.predict(X))
    assert (
        list(loaded.importances().index) == list(loaded.importances("shap", X).index) == list("bca")
    )


def test_shap_values_add_up_to_the_mean_prediction_through_a_pipeline(tmp_path):
    model = make_pipeline(
        StandardScaler().set_output(transform="pandas"), GBTreesClassifier(**QUICK)
    )
    result = cross_fit(model, X, Y > 1, cv=3)
    found = result.shap_values(X[:9], output="probability")
    assert_allclose(
        found.base_values + found.values.sum(axis=1), result.predict_proba(X[:9])[:, 1], atol=1e-5
    )
    with pytest.raises(TypeError, match=r"Pipeline.*pickle"):
        result.save(tmp_path / "folds.gbt")


def test_a_target_is_checked_after_its_transformation():
    model = TransformedTargetRegressor(
        GBTreesRegressor(loss="gamma", **QUICK), func=np.exp, inverse_func=np.log
    )
    assert cross_fit(model, X, np.log(Y), cv=2).scores.min() > 0.7


def test_a_poor_trial_ends_within_the_first_fold():
    import optuna

    class Hopeless:
        n_reports = 0

        def report(self, value, step):
            self.n_reports += 1

        def should_prune(self):
            return True

    with pytest.raises(optuna.TrialPruned):
        cross_fit(logged(GBTreesRegressor()), X, Y, trial=(trial := Hopeless()))
    assert trial.n_reports == 1


def test_several_quantiles_of_a_transformed_target_get_their_own_score():
    x = np.linspace(0, 3, 300)[:, None]
    inner = GBTreesRegressor(preset="plain", loss="quantile", quantile=[0.1, 0.9])
    model = TransformedTargetRegressor(inner, func=np.log, inverse_func=np.exp)
    result = cross_fit(model, x, np.exp(x[:, 0]), cv=2)
    assert result.oof_predictions.shape == (300, 2) and result.scores.min() > 0.7
