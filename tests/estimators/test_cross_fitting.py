import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sample_tasks import KINDS, task
from samples import estimator_for, mixed_frame, numbers, target_for, weights_for
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss, mean_poisson_deviance, r2_score
from sklearn.model_selection import (
    KFold,
    ParameterSampler,
    RandomizedSearchCV,
    TimeSeriesSplit,
    cross_val_predict,
    cross_val_score,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gbtrees import GBTreesRegressor, cross_fit, load, search_space


def test_folds_agree_with_scikit_learns():
    (X, y), model, cv = mixed_frame(300), estimator_for(), KFold(3, shuffle=True, random_state=1)
    result = cross_fit(model, X, y, cv=cv)
    assert_array_equal(result.oof_predictions, cross_val_predict(model, X, y, cv=cv))
    assert_array_equal(result.scores, cross_val_score(model, X, y, cv=cv))
    assert result.n_trees.tolist() == [10, 10, 10]
    assert_allclose(result.predict(X), sum(fold.predict(X) for fold in result.models) / 3)
    assert not hasattr(result, "predict_proba")
    assert not hasattr(model, "n_trees_")
    assert_array_equal(pickle.loads(pickle.dumps(result)).predict(X), result.predict(X))


def test_a_class_that_a_fold_lacks_gets_probability_zero_in_its_own_column():
    X, y = numbers(300)
    labels = np.array(["a", "c", "d"], object)[target_for("multiclass", y)]
    labels[0] = "b"
    result = cross_fit(estimator_for("labels"), X, labels, cv=KFold(3), scoring="neg_log_loss")
    assert result.classes.tolist() == ["a", "b", "c", "d"]
    assert not result.oof_predictions[:100, 1].any()
    assert_allclose(result.oof_predictions.sum(axis=1), 1)
    last = log_loss(labels[200:], result.oof_predictions[200:], labels=result.classes)
    assert result.scores[2] == pytest.approx(-last)
    assert_array_equal(result.predict(X), result.classes[result.predict_proba(X).argmax(axis=1)])


def test_groups_stay_whole_so_their_targets_cannot_be_looked_up():
    groups = np.arange(600) // 10
    X, y = groups[:, None] * 1.0, np.random.default_rng(0).normal(size=60)[groups]
    model = estimator_for(learning_rate=1.0)
    assert r2_score(y, cross_fit(model, X, y).oof_predictions) > 0.9
    assert r2_score(y, cross_fit(model, X, y, groups=groups).oof_predictions) < 0


@pytest.mark.parametrize("routes", [False, True])
def test_weights_reach_a_pipelines_last_step_and_unpredicted_rows_are_nan(routes):
    X, y = numbers(300)
    model, weights = make_pipeline(StandardScaler(), estimator_for()), weights_for(y)
    with config_context(enable_metadata_routing=routes):
        result = cross_fit(model, X, y, cv=TimeSeriesSplit(2), sample_weight=weights)
    first = clone(model).fit(X[:100], y[:100], gbtreesregressor__sample_weight=weights[:100])
    assert np.isnan(result.oof_predictions[:100]).all()
    assert_array_equal(result.oof_predictions[100:200], first.predict(X[100:200]))


def test_sparse_input_gives_the_dense_folds():
    X, y = numbers(200)
    dense, coo = (cross_fit(estimator_for(), form, y) for form in (X, sparse.coo_array(X)))
    assert_array_equal(coo.oof_predictions, dense.oof_predictions)


@pytest.mark.parametrize("kind", KINDS)
def test_every_task_gets_the_predictions_and_scores_of_its_folds(kind):
    (model, X, y, more), rows = task(kind, 200, n_estimators=3), np.arange(200)
    offset = np.cos(rows[:, None] * [1, 2, 3]) if kind == "multiclass" else np.cos(rows)
    folds = [(rows[rows % 2 != k], rows[rows % 2 == k]) for k in range(2)]
    result = cross_fit(model, X, y, cv=folds, offset=offset, **more)
    method, means = "predict_proba" if result.classes is not None else "predict", []
    for (train, test), score in zip(folds, result.scores, strict=True):
        first, second = ({k: v[part] for k, v in more.items()} for part in (train, test))
        own = clone(model).fit(X.iloc[train], y[train], offset=offset[train], **first)
        means.append(getattr(own, method)(X, offset=offset))
        assert_array_equal(result.oof_predictions[test], means[-1][test])
        assert score == own.score(X.iloc[test], y[test], offset=offset[test], **second)
    assert_allclose(getattr(result, method)(X, offset=offset), np.mean(means, axis=0))
    assert result.predict(X).shape == own.predict(X).shape
    assert len(cross_fit(model, X, y, cv=2, **more).models) == 2


def test_a_named_scorer_sees_the_offsets_through_a_pipeline():
    X, y = numbers(300)
    offset, model = y / 2, make_pipeline(StandardScaler(), estimator_for(loss="poisson"))
    options = {"cv": KFold(3), "offset": offset, "scoring": "neg_mean_poisson_deviance"}
    result = cross_fit(model, X, np.exp(offset), **options)
    expected = mean_poisson_deviance(np.exp(offset[:100]), result.oof_predictions[:100])
    assert result.scores[0] == pytest.approx(-expected)
    assert_allclose(result.oof_predictions, np.exp(offset), rtol=1e-3)


def test_a_rankers_folds_follow_its_group_column():
    model, X, y, more = task("ranking", 200)
    expected = cross_fit(model, X, y, cv=2, **more)
    with pytest.raises(ValueError, match="Pass groups"):
        cross_fit(model, X, y)
    found = cross_fit(model.set_params(group_column="groups"), X.assign(**more), y, cv=2)
    assert_array_equal(found.oof_predictions, expected.oof_predictions)
    assert_array_equal(found.scores, expected.scores)


def test_a_foreign_model_and_unnamed_scorers_are_refused():
    with pytest.raises(TypeError, match="gbtrees estimator"):
        cross_fit(Ridge(), *numbers(50))
    with pytest.raises(ValueError, match="dict of scorers by name"):
        cross_fit(estimator_for(), *numbers(50), scoring=["r2", len])


@pytest.mark.parametrize("as_dict", [False, True])
def test_each_of_several_scorers_gives_what_it_does_alone(as_dict, tmp_path):
    names = ["r2", "neg_mean_absolute_error", "loss"]
    model = estimator_for(random_state=0)
    scoring = {name: name for name in names} if as_dict else names
    cross_fit(model, *numbers(90), cv=3, scoring=scoring).save(tmp_path / "folds.gbt")
    scores = load(tmp_path / "folds.gbt").scores
    assert list(scores) == names
    for name in names:
        assert (
            scores[name].tolist()
            == cross_fit(model, *numbers(90), cv=3, scoring=name).scores.tolist()
        )


def test_the_search_space_leaves_set_parameters_alone():
    assert "n_estimators" not in search_space(GBTreesRegressor())
    space = search_space(GBTreesRegressor(preset="plain", max_depth=3))
    assert "n_estimators" in space
    assert "max_depth" not in space


def test_every_draw_from_the_search_space_fits():
    X, y = numbers(300)
    model = GBTreesRegressor(n_estimators=60, n_bags=2, derived_features=False)
    for draw in ParameterSampler(search_space(model), 10, random_state=0):
        assert clone(model).set_params(**draw).fit(X, y).score(X, y) > 0.4
    pipeline = make_pipeline(StandardScaler(), model)
    search = RandomizedSearchCV(pipeline, search_space(pipeline), n_iter=2, cv=2, random_state=0)
    assert search.set_params(error_score="raise").fit(X, y).best_score_ > 0.3
