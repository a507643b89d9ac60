import inspect

import numpy as np
import pytest
from inside import assert_same_model
from numpy.testing import assert_array_equal
from samples import PRESETS, estimator_for, fitted, mixed_frame, numbers
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gbtrees import GBTreesClassifier, GBTreesRegressor

CLASSES = (GBTreesClassifier, GBTreesRegressor)


@parametrize_with_checks([cls(preset=p, n_estimators=20) for cls in CLASSES for p in PRESETS])
def test_scikit_learns_checks_pass(estimator, check):
    check(estimator)


@pytest.mark.parametrize("cls", CLASSES)
def test_every_parameter_is_keyword_only_and_documented(cls):
    for name, parameter in inspect.signature(cls).parameters.items():
        assert parameter.kind is parameter.KEYWORD_ONLY
        assert name in cls.__doc__


def test_a_clone_is_unfitted_and_fits_the_same_model():
    X, y = mixed_frame()
    model = fitted("regression", X, y, preset="auto", categorical_features=["noise"])
    twin = clone(model)
    assert twin.get_params() == model.get_params()
    with pytest.raises(NotFittedError):
        twin.predict(X)
    assert_same_model(twin.fit(X, y), model)


def test_a_pipeline_passes_weights_and_groups_on():
    X, y = numbers()
    extras = {"sample_weight": np.arange(600) % 3, "groups": np.arange(600) // 20}
    pipeline = Pipeline([("scale", StandardScaler()), ("trees", estimator_for(preset="auto"))])
    pipeline.fit(X, y, **{f"trees__{name}": value for name, value in extras.items()})
    scaled = StandardScaler().fit_transform(X)
    expected = estimator_for(preset="auto").fit(scaled, y, **extras).predict(scaled)
    assert_array_equal(pipeline.predict(X), expected)


def test_a_grid_search_on_a_raw_frame_finds_the_better_setting():
    X, y = mixed_frame()
    model = estimator_for("binary", preset="auto", early_stopping=True)
    grid = {"learning_rate": [1e-4, 0.3]}
    search = GridSearchCV(model, grid, scoring="neg_log_loss", cv=2, error_score="raise")
    assert search.fit(X, y > 2).best_estimator_.params_["learning_rate"] == 0.3


def test_the_defaults_learn_a_raw_frame():
    X, y = mixed_frame()
    model, groups = GBTreesRegressor(n_jobs=1), np.arange(len(y)) // 10
    assert cross_val_score(model, X, y, groups=groups, cv=GroupKFold(2)).min() > 0.7
