"""Every row of the tables of docs/switching.md, against the libraries that it is about."""

import inspect
import json
import re
import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import catboost
import lightgbm
import numpy as np
import pytest
import xgboost
from absent_peers import ABSENT, skip_for
from inside import model_of
from numpy.testing import assert_array_equal
from packaging.version import Version
from scipy import special, stats
from sklearn.ensemble import RandomForestRegressor

import gbtrees
from gbtrees.interop.parameter_names import DIALECTS

LIBRARIES = ("XGBoost", "LightGBM", "CatBoost")
RNG = np.random.default_rng(0)
X = RNG.integers(0, 12, (1500, 4)).astype(float)
SIGNAL = np.sin(X[:, 0] / 2) * X[:, 1] / 8 + X[:, 2] / 8 + (X[:, 3] % 3 == 0) / 2 - 1
Y = SIGNAL + RNG.normal(size=len(X)) / 3
FLAGS = 1 * (Y > 0)
RARE = 1 * (Y > 0.4)
CLASSES = np.digitize(Y, [-0.5, 0.5])
AMOUNTS = 20 * np.exp(Y)
COUNTS = RNG.poisson(np.exp(SIGNAL))
QUERIES = np.arange(len(X)) // 15
# What makes each library grow as plain gbtrees does, in a few rounds.
BASES = {
    "XGBoost": {"n_estimators": 4, "max_depth": 3, "learning_rate": 0.3, "n_jobs": 1},
    "LightGBM": {
        "n_estimators": 4,
        "num_leaves": 8,
        "learning_rate": 0.3,
        "verbose": -1,
        "n_jobs": 1,
    },
    "CatBoost": {
        "iterations": 4,
        "depth": 3,
        "learning_rate": 0.3,
        "random_strength": 0,
        "bootstrap_type": "No",
        "score_function": "L2",
        "verbose": 0,
        "thread_count": 1,
        "allow_writing_files": False,
    },
}


def rows_of(heading):
    """For each row of a table, the code in each of its cells."""
    text = (Path(__file__).parents[2] / "docs" / "switching.md").read_text(encoding="utf-8")
    section = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    lines = re.findall(r"^\|(.*)\|$", section, re.M)[2:]
    return [[re.findall(r"`([^`]+)`", cell) for cell in line.split("|")] for line in lines]


def their_estimator(library, kind, params):
    module = {"XGBoost": xgboost, "LightGBM": lightgbm, "CatBoost": catboost}[library]
    prefix = {"XGBoost": "XGB", "LightGBM": "LGBM", "CatBoost": "CatBoost"}[library]
    return getattr(module, prefix + kind)(**params)


def our_estimator(library, kind, params):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return getattr(gbtrees, f"GBTrees{kind}")(**gbtrees.import_params(params, library))


def answers(model):
    return getattr(model, "predict_proba", model.predict)(X)


def distance(first, second):
    return np.sqrt(np.mean((first - second) ** 2))


def cells_of(heading, first):
    """Each library's names in a table, after the code in the cells that are about gbtrees."""
    return [
        (*(cell[0].strip('"') for cell in row[:first]), library, name)
        for row in rows_of(heading)
        for library, names in zip(LIBRARIES, row[first : first + 3], strict=True)
        for name in names
    ]


def trained_natively(library, params, y):
    """Predictions by the interface that takes aliases, which the estimators override."""
    params = dict(params)
    if library == "XGBoost":
        n_rounds = params.pop("n_estimators", None) or params.pop("num_boost_round")
        return xgboost.train(params, xgboost.DMatrix(X, y), n_rounds).inplace_predict(X)
    if library == "LightGBM" and "class_weight" not in params:
        return lightgbm.train(params, lightgbm.Dataset(X, y)).predict(X)
    kind = "Classifier" if y is RARE else "Regressor"
    return answers(their_estimator(library, kind, params).fit(X, y)).T.reshape(-1, len(X))[-1]


def translated(library, params, y):
    model = our_estimator(library, "Classifier" if y is RARE else "Regressor", params)
    return answers(model.fit(X, y)).T.reshape(-1, len(X))[-1]


class Effect(NamedTuple):
    """A value that changes a model, and what it needs. Each may differ by library or by name."""

    value: Any
    needs: Mapping[str, dict] = {}
    y: Any = Y
    # The least correlation between what it changes here and there. Random draws have none.
    likeness: float = 0.98


def objectives(*names):
    keys = ("objective", "objective", "loss_function")
    return {x: {key: name} for x, key, name in zip(LIBRARIES, keys, names, strict=False)}


LOSSGUIDE = {"XGBoost": {"grow_policy": "lossguide"}, "CatBoost": {"grow_policy": "Lossguide"}}
QUANTILES = objectives("reg:quantileerror", "quantile")
QUANTILES["XGBoost"]["quantile_alpha"] = 0.9
# Run until they converge, since the libraries' Hessians differ, and XGBoost 3.5 changed its own.
TWEEDIE_STUMPS = {
    library: objective | {"n_estimators": 100, "max_depth": 1}
    for library, objective in objectives("reg:tweedie", "tweedie").items()
}
DRAWN = {"LightGBM": {"bagging_freq": 1}, "CatBoost": {"bootstrap_type": "Bernoulli"}}
EFFECTS = {
    "n_estimators": Effect(9),
    "learning_rate": Effect(0.6),
    "max_depth": Effect(1),
    "max_leaf_nodes": Effect(3, LOSSGUIDE),
    "grow_policy": Effect(
        {"XGBoost": "lossguide", "CatBoost": "Depthwise"},
        {"XGBoost": {"max_leaves": 4, "max_depth": 0}},
        likeness=0.5,
    ),
    "min_samples_leaf": Effect(400, {"CatBoost": {"grow_policy": "Depthwise"}}, likeness=0.7),
    "min_child_weight": Effect(400),
    "min_split_gain": Effect(25, likeness=0.7),
    "l1_regularization": Effect(40, likeness=0.7),
    "l2_regularization": Effect(300),
    "subsample": Effect(0.3, DRAWN, likeness=-1),
    "max_features": Effect(0.5, likeness=-1),
    "colsample_bytree": Effect(0.5, likeness=-1),
    "random_state": Effect(
        5, {x: DRAWN.get(x, {}) | {"subsample": 0.3} for x in LIBRARIES}, likeness=-1
    ),
    "max_bins": Effect(4, likeness=0.1),
    "monotonic_cst": Effect({"XGBoost": "(1,-1)", "LightGBM": [1, -1, 0, 0], "CatBoost": [1, -1]}),
    "interaction_cst": Effect({"XGBoost": "[[0],[1,2,3]]", "LightGBM": [[0], [1, 2, 3]]}),
    "quantile": Effect(0.2, QUANTILES, likeness=0.9),
    "huber_delta": Effect(0.1, objectives("reg:pseudohubererror", "huber"), likeness=-1),
    "tweedie_power": Effect(1.9, TWEEDIE_STUMPS, COUNTS, likeness=0.95),
    "class_weight": Effect(
        {
            "scale_pos_weight": 3,
            "class_weight": {0: 1, 1: 3},
            "class_weights": [1, 3],
            "is_unbalance": True,
            "auto_class_weights": "Balanced",
        },
        objectives("binary:logistic", "binary", "Logloss"),
        RARE,
        likeness=0.9,
    ),
}
PARAMETERS = cells_of("Parameters", first=1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("ours", "library", "name"), [x for x in PARAMETERS if x[0] in EFFECTS])
def test_a_translated_parameter_changes_the_model_as_it_does_there(ours, library, name):
    effect = EFFECTS[ours]
    value = effect.value
    value = value.get(name, value.get(library)) if isinstance(value, dict) else value
    before = BASES[library] | effect.needs.get(library, {})
    (aliases,) = (x.split() for x, _ in DIALECTS[library].names.values() if name in x.split())
    after = {key: x for key, x in before.items() if key not in aliases} | {name: value}
    theirs, found = (
        fit(library, after, effect.y) - fit(library, before, effect.y)
        for fit in (trained_natively, translated)
    )
    sizes = np.linalg.norm([theirs, found], axis=1)
    assert 0.3 < sizes[1] / sizes[0] < 3
    assert theirs @ found / sizes.prod() > effect.likeness


@cache
def names_known_to(library):
    """Those of its parameters, of its methods and attributes, and of their arguments."""
    if library.lower() in ABSENT:
        skip_for(library.lower())
    module = {"XGBoost": xgboost, "LightGBM": lightgbm, "CatBoost": catboost}[library]
    kinds = ("Classifier", "Ranker")
    classes = [type(their_estimator(library, kind, {})) for kind in kinds]
    classes += [getattr(module, name) for name in ("Booster", "XGBModel") if hasattr(module, name)]
    members = [pair for owner in (module, *classes) for pair in inspect.getmembers(owner)]
    functions = (member for _, member in members if inspect.isfunction(member))
    names = {name for function in functions for name in inspect.signature(function).parameters}
    if library == "LightGBM":
        names = names.union(*lightgbm.basic._ConfigAliases._get_all_param_aliases().values())
    if library == "XGBoost":
        ranker = xgboost.XGBRanker(n_estimators=1, n_jobs=1).fit(X, CLASSES, qid=QUERIES)
        models = [ranker.get_booster()]
        for params in ({"objective": "reg:tweedie"}, {"objective": "reg:pseudohubererror"}):
            models.append(
                xgboost.train(params | {"nthread": 1}, xgboost.DMatrix(X, COUNTS, nthread=1), 1)
            )
        names |= set(re.findall(r"\w+", json.dumps([model.save_config() for model in models])))
    return names | {name for name, _ in members} | {library.lower()}


@pytest.mark.parametrize(
    ("ours", "library", "code"),
    [
        *(cell for cell in PARAMETERS if cell[0] not in EFFECTS),
        *cells_of("Arguments of `fit`", first=1),
        *cells_of("Methods and attributes", first=1),
    ],
)
def test_a_name_in_the_guide_is_one_that_its_library_has(ours, library, code):
    names = set(re.findall(r"\w+", re.sub(r'"\w+"|\b(X|True)\b', "", code)))
    assert names <= names_known_to(library)


@pytest.mark.parametrize(
    ("library", "given", "expected"),
    [
        ("XGBoost", {"num_parallel_tree": 3}, {"n_bags": 3}),
        ("XGBoost", {"early_stopping_rounds": 7, "eval_metric": "auc"}, {"scoring": "roc_auc"}),
        ("CatBoost", {"od_wait": 7}, {"n_iter_no_change": 7, "early_stopping": True}),
        (
            "CatBoost",
            {"cat_features": [1], "thread_count": 2},
            {"categorical_features": [1], "n_jobs": 2},
        ),
        ("XGBoost", {"objective": "rank:ndcg", "ndcg_exp_gain": "false"}, {"gain": "linear"}),
        ("LightGBM", {"objective": "lambdarank", "eval_at": "3,5"}, {"ndcg_at": 3}),
        ("LightGBM", {"objective": "lambdarank", "label_gain": "0,1,5"}, {"gain": [0, 1, 5]}),
        (
            "LightGBM",
            {"eta": "5e-2", "num_leaves": "9"},
            {"learning_rate": 0.05, "max_leaf_nodes": 9},
        ),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_the_other_parameters_become_those_of_their_rows(library, given, expected):
    assert gbtrees.import_params(given, library).items() >= expected.items()


OPTIONS = {"Huber": "1", "Quantile": "0.8", "MultiQuantile": "0.2,0.8", "Tweedie": "1.3"}
TARGETS = {
    "log_loss": special.expit(2 * Y),
    "poisson": COUNTS,
    "tweedie": COUNTS,
    "MultiLogloss": np.c_[FLAGS, RARE],
    "MultiRMSE": np.c_[Y, Y * Y],
    **dict.fromkeys(["gamma", "rmsle", "mape", "cox", "aft"], AMOUNTS),
    **dict.fromkeys(["binary:logistic", "binary", "Logloss"], FLAGS),
    **dict.fromkeys(["multi:softprob", "multiclass", "MultiClass", "lambdamart"], CLASSES),
}


def their_predictions(library, kind, name, params, y):
    if name == "survival:aft":
        rows = xgboost.DMatrix(X, label_lower_bound=y, label_upper_bound=y)
        return xgboost.train(params, rows, params["n_estimators"]).inplace_predict(X)
    y = np.c_[y, y] if name == "SurvivalAft" else y
    kind = "Classifier" if name == "CrossEntropy" else kind.replace("Survival", "Regressor")
    groups = {"qid": QUERIES, "group": np.bincount(QUERIES), "group_id": QUERIES}
    key = list(groups)[LIBRARIES.index(library)]
    model = their_estimator(library, kind, params)
    found = answers(model.fit(X, y, **({key: groups[key]} if kind == "Ranker" else {})))
    if name == "RMSEWithUncertainty":  # the mean, and then the variance
        return found[:, 0]
    return found[:, 1] if name == "CrossEntropy" else found


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("estimator", "loss", "library", "name"), cells_of("Losses", first=2))
def test_a_translated_objective_learns_what_it_does_there(estimator, loss, library, name):
    kind = estimator.removeprefix("GBTrees")
    y = TARGETS.get(name, TARGETS.get(loss, Y))
    params = BASES[library] | objectives(*[name + OPTIONS.get(name.split(":")[0], "")] * 3)[library]
    params["iterations" if library == "CatBoost" else "n_estimators"] = 40
    params |= {"reg:quantileerror": {"quantile_alpha": 0.8, "n_estimators": 80}}.get(name, {})
    theirs = their_predictions(library, kind, name, params, y)
    model = our_estimator(library, kind, params)
    assert model.loss == loss
    target = np.rec.fromarrays([y > 0, y]) if kind == "Survival" else y
    found = answers(model.fit(X, target, groups=QUERIES if kind == "Ranker" else None))
    if kind in ("Ranker", "Survival"):  # their scales differ
        assert stats.spearmanr(found, theirs).statistic > 0.9
    elif loss in ("mape", "rmsle"):  # they have no link there, which slows them
        row_losses = model_of(model).task.make_loss().row_losses
        assert row_losses(y, found).mean() < row_losses(y, theirs).mean()
    else:
        assert distance(found, theirs) < 0.3 * theirs.std(axis=0).mean()


@pytest.mark.parametrize(
    ("library", "objective"), [("XGBoost", "count:poisson"), ("LightGBM", "poisson")]
)
def test_poissons_steps_are_as_long_as_there(library, objective):
    params = BASES[library] | {"objective": objective, "reg_lambda": 50, "learning_rate": 0.1}
    found, theirs = (fit(library, params, COUNTS) for fit in (translated, trained_natively))
    # From 3.5 on, XGBoost's Hessian is near ours but not a multiple of it.
    is_multiple = library != "XGBoost" or Version(xgboost.__version__) < Version("3.5")
    assert found.std() == pytest.approx(theirs.std(), rel=0.03 if is_multiple else 0.1)


@pytest.mark.parametrize("labels", [["no", "yes"], [1, 2], [-1, 1]])
def test_the_weight_of_positives_is_that_of_the_second_class(labels):
    params = BASES["LightGBM"] | {"objective": "binary", "scale_pos_weight": 3}
    model = our_estimator("LightGBM", "Classifier", params).fit(X, np.array(labels)[RARE])
    assert_array_equal(model.predict_proba(X)[:, 1], translated("LightGBM", params, RARE))


@pytest.mark.parametrize(
    ("library", "theirs"),
    [
        ("XGBoost", xgboost.XGBRFRegressor(n_estimators=20, n_jobs=1)),
        (
            "LightGBM",
            lightgbm.LGBMRegressor(
                boosting_type="rf",
                n_estimators=20,
                subsample=0.6,
                subsample_freq=1,
                verbose=-1,
                n_jobs=1,
            ),
        ),
    ],
)
def test_a_random_forest_becomes_a_bag_of_single_trees(library, theirs):
    model = our_estimator(library, "Regressor", theirs.get_params()).fit(X, Y)
    assert (model.n_trees_, model.n_iter_) == (20, 1)
    assert distance(model.predict(X), theirs.fit(X, Y).predict(X)) < 0.2 * Y.std()


def test_scikit_learns_forest_is_refused_by_name():
    with pytest.raises(ValueError, match="random forest"):
        gbtrees.import_params(RandomForestRegressor().get_params(), "sklearn")
