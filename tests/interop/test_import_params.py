"""Translated parameters are checked against the libraries themselves, as is docs/switching.md."""

import catboost
import lightgbm
import numpy as np
import pytest
import xgboost
from numpy.testing import assert_allclose
from sklearn.ensemble import HistGradientBoostingRegressor

from gbtrees import GBTreesClassifier, GBTreesRegressor, import_params
from gbtrees.interop.parameter_names import LIGHTGBM

RNG = np.random.default_rng(0)
X = RNG.integers(0, 30, (2000, 4)).astype(float)
Y = np.sin(X[:, 0] / 4) * X[:, 1] + X[:, 2] + RNG.normal(size=2000)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("library", "theirs"),
    [
        ("lightgbm", lightgbm.LGBMRegressor(n_estimators=8, verbose=-1)),
        (
            "lightgbm",
            lightgbm.LGBMRegressor(n_estimators=8, min_child_weight=150, verbose=-1),
        ),
        ("xgboost", xgboost.XGBRegressor(n_estimators=8, max_depth=3)),
        (
            "xgboost",
            xgboost.XGBRegressor(
                n_estimators=3, gamma=900, reg_alpha=90, reg_lambda=40, min_child_weight=60
            ),
        ),
        ("sklearn", HistGradientBoostingRegressor(max_iter=8, early_stopping=False)),
    ],
)
def test_the_translation_grows_the_same_trees(library, theirs):
    ours = GBTreesRegressor(**import_params(theirs.get_params(), library)).fit(X, Y)
    assert np.median(abs(ours.predict(X) - theirs.fit(X, Y).predict(X))) < 0.01


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_the_newton_step_of_many_classes_has_the_same_length(library):
    flag, y = np.arange(900)[:, None] % 2, RNG.integers(0, 3, 900)
    y[:300:2] = 0
    if library == "lightgbm":
        given = {
            "objective": "multiclass",
            "num_class": 3,
            "n_estimators": 1,
            "reg_lambda": 30,
            "verbose": -1,
        }
        theirs = lightgbm.LGBMClassifier(**given)
    else:
        given = {"objective": "multi:softprob", "n_estimators": 1, "reg_lambda": 30}
        theirs = xgboost.XGBClassifier(**given)
    ours = GBTreesClassifier(**import_params(given, library)).fit(flag, y)
    assert_allclose(ours.predict_proba(flag), theirs.fit(flag, y).predict_proba(flag), atol=1e-3)


def test_a_teams_whole_dict_gives_one_warning_and_a_model():
    theirs = {
        "objective": "binary",
        "metric": ["auc", "binary_logloss"],
        "boosting_type": "dart",
        "nrounds": 20,
        "eta": 0.05,
        "num_leaves": 15,
        "max_depth": -1,
        "sub_feature": 0.8,
        "bagging_fraction": 0.7,
        "bagging_freq": 5,
        "min_data": 9,
        "lambda_l1": 0.1,
        "max_bin": 511,
        "path_smooth": 1,
        "cat_smooth": 4,
        "scale_pos_weight": 3,
        "monotone_constraints": "0,0,1,0",
        "early_stopping_rounds": 5,
        "seed": 1,
        "verbose": -1,
        "num_threads": 0,
    }
    with pytest.warns(UserWarning) as caught:
        ours = import_params(theirs, "LightGBM")
    (message,) = (str(one.message) for one in caught)
    assert [line.split()[1] for line in message.splitlines()[1:]] == [
        "path_smooth:",
        "cat_smooth:",
        "boosting_type:",
        "max_bin:",
    ]
    expected = {
        "n_estimators": 20,
        "max_depth": None,
        "colsample_bytree": 0.8,
        "subsample": 0.7,
        "scoring": "roc_auc",
    }
    assert ours.items() >= expected.items() and ours["class_weight"] == [1, 3]
    assert GBTreesClassifier(**ours).fit(X, Y > 15).score(X, Y > 15) > 0.7


def test_every_alias_of_lightgbms_is_known():
    for names, _ in LIGHTGBM.names.values():
        main = names.split()[0]
        assert lightgbm.basic._ConfigAliases.get(main) <= set(names.split())


def test_catboosts_loss_carries_its_options_and_its_noise_is_named():
    theirs = catboost.CatBoostRegressor(
        loss_function="Quantile:alpha=0.9", depth=4, random_strength=2, iterations=9
    )
    with pytest.warns(UserWarning, match="random_strength"):
        ours = import_params(theirs.get_params(), "catboost")
    model = GBTreesRegressor(**ours).fit(X, Y)
    assert (model.quantile, model.params_["grow_policy"], model.n_trees_) == (0.9, "oblivious", 9)


def test_xgboosts_ranker_takes_a_weight_for_each_query():
    ranker, queries = xgboost.XGBRanker(n_estimators=1), np.arange(2000) // 20
    ranker.fit(X, Y > 15, qid=queries, sample_weight=np.ones(100))
    with pytest.raises(xgboost.core.XGBoostError):
        ranker.fit(X, Y > 15, qid=queries, sample_weight=np.ones(2000))


def test_an_unknown_library_is_refused():
    with pytest.raises(ValueError, match="library must be"):
        import_params({}, "h2o")
