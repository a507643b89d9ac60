"""Scorers, callbacks, routing, checkpoints, and other libraries' parameter names."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sklearn
from inside import assert_same_model, calibration_of, model_of
from numpy.testing import assert_allclose, assert_array_equal
from sample_tasks import task
from samples import PRESETS, estimator_for, numbers
from sklearn import metrics
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.utils.fixes import parse_version

import gbtrees
from gbtrees.training import booster, recipe
from gbtrees.training.tuning import BoostingOptions

X, Y = numbers(1000)
needs_callbacks = pytest.mark.skipif(
    not hasattr(gbtrees.GBTreesRegressor, "set_callbacks"), reason="needs scikit-learn 1.9"
)


@pytest.mark.parametrize(
    ("kind", "scoring"),
    [
        ("binary", "roc_auc"),
        ("multiclass", "f1_macro"),
        ("poisson", "neg_median_absolute_error"),
        ("cox", None),
        ("targets", lambda model, X, y: -abs(model.predict(X) - y).max()),
    ],
)
def test_a_scorer_decides_where_to_stop(kind, scoring):
    options = {"n_estimators": 120, "learning_rate": 0.5, "n_iter_no_change": 4}
    model, X, y, _ = task(kind, scoring=scoring, early_stopping=True, **options)
    model.fit(X[:200], y[:200], X_val=X[200:], y_val=y[200:])
    scores = model.history_["score"]
    assert model.n_iter_ == scores.argmax() + 1
    assert (
        len(scores) - 4
        == model.n_iter_ + model.history_["validation"][model.n_iter_ - 1 :].argmin()
    )
    assert_allclose(scores.max(), metrics.check_scoring(model, scoring)(model, X[200:], y[200:]))


def test_a_scorer_gets_a_members_own_held_out_rows_with_their_weights_and_offsets():
    def score(model, X, y, sample_weight):
        assert_array_equal(y, X[:, 0] + 1000 * (X[:, 1] > 0))
        assert_allclose(sample_weight / sample_weight.min(), 1 + (X[:, 2] > 0), rtol=1e-6)
        return -abs(model.predict(X) - y).mean()

    offset = 1000 * (X[:, 1] > 0)
    model = estimator_for(preset="auto", scoring=score, n_jobs=2)
    model.fit(X, X[:, 0] + offset, 1 + (X[:, 2] > 0), offset=offset)
    assert model.history_["score"][-1] > -0.3


HAS_ROUTED_CALLBACKS = parse_version(sklearn.__version__) >= parse_version("1.10")


class Recorder(sklearn.callback.FitCallback if HAS_ROUTED_CALLBACKS else object):
    def __init__(self, stops=lambda context: False):
        self.events, self.models, self.stops = [], [], stops

    def setup(self, estimator, context):
        self.events.append("setup")

    def teardown(self, estimator, context):
        self.events.append("teardown")

    def on_fit_task_begin(self, estimator, context):
        self.events.append(f"+{context.task_name}")

    def on_fit_task_end(self, estimator, context, *, fitted_estimator):
        self.events.append(f"-{context.task_name}")
        self.models.append(fitted_estimator)
        return self.stops(context)


@needs_callbacks
def test_callbacks_see_every_round_and_the_model_so_far():
    recorder = Recorder()
    model = estimator_for(n_estimators=3).set_callbacks(recorder).fit(X, Y)
    inner = ["+member", *["+round", "-round"] * 3, "-member"]
    assert recorder.events == ["setup", "+fit", *inner, "-fit", "teardown"]
    expected = [*model.staged_predict(X), model.predict(X), model.predict(X)]
    assert_array_equal([one.predict(X) for one in recorder.models], expected)


@needs_callbacks
def test_a_callback_stops_rounds_and_members():
    def stops(context):
        return context.task_id == {"round": 4, "member": 1}.get(context.task_name)

    model = estimator_for(preset="auto").set_callbacks(Recorder(stops)).fit(X, Y)
    assert (model.n_iter_, model.n_trees_) == (5, 10)
    assert model.score(X, Y) > 0.8 and np.isfinite(model.history_["validation"]).all()


@needs_callbacks
@pytest.mark.parametrize(("last_member", "n_trees"), [(0, 5), (2, 10)])
def test_a_callback_stops_the_later_variants_too(last_member, n_trees):
    def stops(context):
        return (context.task_name, context.task_id) == ("member", last_member)

    variants = [{}, {"max_depth": 2}, {"max_depth": 3}]
    model = estimator_for(preset="auto", variants=variants, n_bags=2, n_estimators=5, n_jobs=1)
    recorder = Recorder(stops)
    assert model.set_callbacks(recorder).fit(X, Y).n_trees_ == n_trees
    assert recorder.events.count("+member") == last_member + 1


@needs_callbacks
@pytest.mark.parametrize("routes", [False, True])
def test_scikit_learns_own_monitor_works(routes):
    scoring = {"scoring_train" if HAS_ROUTED_CALLBACKS else "scoring": "r2"}
    monitor = sklearn.callback.ScoringMonitor(**scoring)
    model = estimator_for(n_estimators=4, n_bags=2, n_jobs=2).set_callbacks(monitor)
    with sklearn.config_context(enable_metadata_routing=routes):
        model.fit(X, Y, groups=np.arange(len(Y)) // 5, X_val=X, y_val=Y)
    logs = monitor.get_logs()
    assert len(logs.train_scores if HAS_ROUTED_CALLBACKS else logs.data) == 8 + 2 + 1


def test_metadata_is_routed_to_fit_and_score():
    model, X, y, extra = task("ranking")
    params = extra | {"offset": np.linspace(0, 1, len(y))}
    with sklearn.config_context(enable_metadata_routing=True):
        model.set_fit_request(groups=True, offset=True).set_score_request(groups=True, offset=True)
        found = cross_validate(model, X, y, params=params, cv=GroupKFold(2), error_score="raise")
    train, test = next(GroupKFold(2).split(X, y, extra["groups"]))
    model.fit(X.iloc[train], y[train], **{name: v[train] for name, v in params.items()})
    score = model.score(X.iloc[test], y[test], **{name: v[test] for name, v in params.items()})
    assert found["test_score"][0] == score


@pytest.fixture
def interrupting(monkeypatch):
    """Call it with a number of trees: the next one raises Ctrl-C. It returns those grown."""
    grow = booster.grow_tree

    def after(limit):
        grown = []

        def counted(*arguments):
            grown.append(None)
            if len(grown) == limit + 1:
                raise KeyboardInterrupt
            return grow(*arguments)

        monkeypatch.setattr(booster, "grow_tree", counted)
        return grown

    return after


@pytest.mark.parametrize("kind", ["binary", "quantile", "own regression", "ranking"])
@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_an_often_interrupted_fit_ends_as_an_unbroken_one(
    kind, preset, n_jobs, interrupting, tmp_path
):
    options = {"preset": preset, "n_estimators": 25, "n_iter_no_change": 7, "subsample": 0.8}
    unbroken, X, y, extra = task(kind, derived_features=False, **options)
    unbroken.fit(X, y, **extra)
    model = sklearn.clone(unbroken).set_params(checkpoint_dir=tmp_path / "new", n_jobs=n_jobs)
    for limit in (7, 9, 5) if preset == "plain" else (1, 13, 12, 14):
        grown = interrupting(limit)
        with pytest.raises(KeyboardInterrupt):
            model.fit(X, y, **extra)
        assert len(grown) <= limit + n_jobs + 4  # the other threads stop too
    interrupting(10**6)
    model.fit(X, y, **extra)
    assert_same_model(model, unbroken)
    np.testing.assert_equal(dict(calibration_of(model)), dict(calibration_of(unbroken)))


def test_a_checkpoint_resumes_after_the_defaults_have_changed(interrupting, tmp_path, monkeypatch):
    unbroken, X, y, _ = task("binary", preset="auto", derived_features=False)
    model = sklearn.clone(unbroken).set_params(checkpoint_dir=tmp_path)
    unbroken.fit(X, y)
    interrupting(45)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    sizes = [size._replace(n_bags=3, l2_regularization=50.0) for size in recipe._SIZES]
    monkeypatch.setattr(recipe, "_SIZES", sizes)
    monkeypatch.setattr(recipe, "choose_options", lambda *_: BoostingOptions(threshold_noise=9.0))
    interrupting(10**6)
    assert_same_model(model.fit(X, y), unbroken)
    assert sklearn.clone(unbroken).fit(X, y).params_["n_bags"] == 3


KILLED = """
import os, signal, sys
from sample_tasks import task
from gbtrees.training import checkpoints
checkpoints._LEAST_INTERVAL = checkpoints._INTERVAL_PER_WRITE = 0
from gbtrees.model.file import places
writes = [places.write_atomically] * 14 + [lambda *_: os.kill(os.getpid(), signal.SIGKILL)]
places.write_atomically = lambda *arguments: writes.pop(0)(*arguments)
model, X, y, _ = task("binary", preset="auto", checkpoint_dir=sys.argv[1], random_state=None)
model.fit(X, y)
"""


def test_a_killed_process_leaves_a_checkpoint_that_predicts_and_resumes(tmp_path, interrupting):
    script = f"import sys; sys.path[:0] = {[str(p) for p in Path(__file__).parents[1:3]]}{KILLED}"
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    model, X, y, _ = task("binary", preset="auto", checkpoint_dir=tmp_path, random_state=None)
    partial = gbtrees.load(tmp_path / "checkpoint.gbt")
    assert partial.score(X, y) > 0.8
    grown = interrupting(10**6)
    model.fit(X, y)
    assert len(grown) == model.params_["n_bags"] * 8 - 14
    seed = model_of(partial).record.seed
    assert_same_model(model, task("binary", preset="auto", random_state=seed)[0].fit(X, y))


def test_a_checkpoint_of_another_fit_is_refused_and_kept(tmp_path):
    model = estimator_for(checkpoint_dir=str(tmp_path)).fit(X, Y)
    kept, changed = (tmp_path / "checkpoint.gbt").read_bytes(), X.copy()
    changed[501, 3] += 1e-9
    for arguments in ((changed, Y), (X, Y[::-1]), (X, Y, 1 + (Y > 0)), (X[1:], Y[1:])):
        with pytest.raises(ValueError, match="other data or parameters: training data"):
            model.fit(*arguments)
    for name, value in {"max_depth": 2, "random_state": 1, "loss": "huber"}.items():
        with pytest.raises(ValueError, match=f"other data or parameters: {name}"):
            sklearn.clone(model).set_params(**{name: value}).fit(X, Y)
    assert (tmp_path / "checkpoint.gbt").read_bytes() == kept
    assert model.set_params(warm_start=True, n_estimators=15).fit(X, Y).n_iter_ == 15


def test_a_checkpoint_knows_the_ranks_that_a_ranker_stopped_on(tmp_path):
    model, X, y, extra = task("ranking", checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="other data or parameters: ndcg_at"):
        model.fit(X, y, **extra).set_params(ndcg_at=3).fit(X, y, **extra)


def test_another_librarys_name_gets_ours():
    with pytest.raises(TypeError, match=r"num_leaves.*max_leaf_nodes"):
        gbtrees.GBTreesClassifier(num_leaves=31)
    with pytest.raises(ValueError, match=r"reg_lambda.*l2_regularization"):
        estimator_for().set_params(reg_lambda=1)
    with pytest.raises(TypeError, match=r"eval_set.*X_val and y_val"):
        estimator_for().fit(X, Y, eval_set=[(X, Y)])
    with pytest.raises(TypeError, match="Did you mean n_estimators"):
        gbtrees.GBTreesRanker(n_estimator=3)
