import io
import itertools
import pickle

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import log_loss

import gbtrees
from gbtrees import GBTreesClassifier, GBTreesRanker, GBTreesRegressor
from gbtrees.estimators import base
from gbtrees.model.file import container
from gbtrees.training import config

QUICK = {"n_estimators": 25, "n_bags": 2}


def smooth_table(n_rows, seed=0):
    """A wave along a diagonal, which trees follow badly; a square; a category; a useless column."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n_rows, 6)).round(2), columns=[*"abcdef"])
    X["town"] = rng.choice([*"klmnopqrs"], n_rows)
    y = np.sin(X.a + X.b - X.c) + np.cos(X.a - X.d) + X.e**2 / 2 + (X.town < "n")
    return X, y + 0.05 * rng.normal(size=n_rows)


X, Y = smooth_table(900)
NEW, NEW_Y = smooth_table(400, seed=1)


@pytest.fixture(scope="module")
def best():
    return GBTreesRegressor(preset="best", **QUICK).fit(X, Y)


@pytest.fixture(scope="module")
def networks():
    """With no student, the networks themselves stay in the model."""
    return GBTreesRegressor(variants=[{}, {"hidden_units": 128}], **QUICK).fit(X, Y)


def error(model):
    return np.sqrt(np.mean((model.predict(NEW) - NEW_Y) ** 2))


def test_it_is_far_ahead_where_trees_are_weak(best):
    assert error(best) < 0.85 * error(GBTreesRegressor(**QUICK).fit(X, Y))


def test_it_has_under_twice_the_trees_of_the_default(best):
    usual = GBTreesRegressor(**QUICK).fit(X, Y).trees_to_dataframe()
    table = best.trees_to_dataframe()
    assert table.member.nunique() == usual.member.nunique() + 1
    assert table.tree.nunique() < 2 * usual.tree.nunique()


def test_without_a_student_the_bags_are_kept_by_their_weights(networks):
    assert error(networks) < 0.85 * error(GBTreesRegressor(**QUICK).fit(X, Y))
    assert networks.trees_to_dataframe().feature.str.startswith("hidden unit").any()


def test_its_parameters_reproduce_it_on_any_number_of_threads(best):
    again = GBTreesRegressor(**best.params_, n_jobs=1).fit(X, Y)
    assert_array_equal(again.predict(NEW), best.predict(NEW))
    assert_array_equal(pickle.loads(pickle.dumps(again)).predict(NEW), best.predict(NEW))


def test_it_is_an_ordinary_model(best, tmp_path):
    best.save(tmp_path / "best.gbt")
    expected, loaded = best.predict(NEW), gbtrees.load(tmp_path / "best.gbt")
    assert_array_equal(gbtrees.load_predictor(tmp_path / "best.gbt").predict(NEW), expected)
    assert_array_equal(loaded.predict(NEW.iloc[0].to_dict()), expected[:1])
    low, high = loaded.predict_interval(NEW).T
    assert 0.85 < NEW_Y.between(low, high).mean() < 0.99
    session = onnxruntime.InferenceSession(loaded.to_onnx().SerializeToString())
    inputs = {name: NEW[[name]].to_numpy(object if name == "town" else float) for name in NEW}
    assert_allclose(session.run(None, inputs)[0][:, 0], expected, rtol=1e-12)
    assert np.isfinite(loaded.history_["validation"]).all() and "members" in loaded._repr_html_()
    loaded.partial_fit(NEW, NEW_Y + 1, n_new_trees=2)
    assert 0.5 < (loaded.predict(NEW) - expected).mean() < 1.2


@pytest.mark.parametrize("name", ["best", "networks"])
def test_shap_values_find_the_columns_behind_the_model(request, name):
    best = request.getfixturevalue(name)
    found = best.shap_values(NEW)
    assert_allclose(found.values.sum(axis=1) + found.base_values, best.predict(NEW), atol=1e-4)
    # A unit reads every column, so some of its credit strays. By the seed, the correlation is
    # 0.94 to 0.95, and the useless column gets 0.18 to 0.33 of what the weakest other one does.
    assert np.corrcoef(found.values[:, 4], NEW.e**2)[0, 1] > 0.9
    sizes = abs(found.values).mean(axis=0)
    assert sizes[5] < 0.4 * np.delete(sizes, 5).min()


@pytest.mark.parametrize("name", ["inputs", "tables", "loadings"])
def test_damaged_units_are_refused(networks, tmp_path, name):
    networks.save(path := tmp_path / "best.gbt")
    header, arrays = container.unpack(io.BytesIO(path.read_bytes()))
    number = header["model"]["blocks"].index("hidden_units")
    arrays[f"features/{number}/{name}"].flat[-1] = 100_000
    path.write_bytes(container.pack(header, arrays))
    with pytest.raises(ValueError, match=r"hidden.units.* are bad"):
        gbtrees.load(path)


def test_classes_and_a_validation_set():
    labels, later = (np.digitize(y, [0.5, 1.5]) for y in (Y, NEW_Y))
    model = GBTreesClassifier(preset="best", **QUICK).fit(X, labels, X_val=NEW, y_val=later)
    usual = GBTreesClassifier(**QUICK).fit(X, labels)
    assert log_loss(later, model.predict_proba(NEW)) < log_loss(later, usual.predict_proba(NEW))
    assert 0.85 < model.predict_set(NEW)[np.arange(len(NEW)), later].mean() < 0.95


def test_constraints_hold_and_a_ranker_needs_no_network():
    model = GBTreesRegressor(preset="best", monotonic_cst={"e": 1}, **QUICK).fit(X, Y)
    assert (model.predict(NEW.assign(e=NEW.e + 0.5)) >= model.predict(NEW) - 1e-6).all()
    queries, grades = np.arange(len(X)) // 10, np.digitize(Y, [0.5, 1.5])
    ranker = GBTreesRanker(preset="best", **QUICK).fit(X, grades, groups=queries)
    assert ranker.score(X, grades, groups=queries) > 0.9


def with_item_codes():
    items = np.random.default_rng(0).integers(30, size=len(X))
    return X.assign(item=100 + items), Y + np.sin(items**2)


def test_a_resumed_fit_teaches_whole_numbers_as_the_codes_that_they_were(tmp_path):
    rows, y = with_item_codes()
    model = GBTreesRegressor(preset="best", checkpoint_dir=tmp_path, **QUICK)
    assert_array_equal(model.fit(rows, y).predict(rows), model.fit(rows, y).predict(rows))


def test_params_reproduce_a_fit_with_codes_whose_probes_ran_out_of_time():
    rows, y = with_item_codes()
    model = GBTreesRegressor(time_limit=1e-6, loss="huber").fit(rows, y)
    assert model.params_["derived_features"] == "calendar"
    again = clone(model).set_params(**model.params_, time_limit=None).fit(rows, y)
    assert_array_equal(again.predict(rows), model.predict(rows))
    assert again.importances().equals(model.importances())


def test_a_checkpoint_resumes_among_the_variants(best, tmp_path):
    calls = itertools.count()

    class Interrupting:
        def report(self, *_):
            pass

        def should_prune(self):
            return next(calls) == 1

    model = clone(best).set_params(checkpoint_dir=tmp_path)
    with pytest.raises(Exception, match="Pruned"):
        model.fit(X, Y, trial=Interrupting())
    for _ in range(2):  # the second time, every boosted member is finished
        assert_array_equal(model.fit(X, Y).predict(NEW), best.predict(NEW))


def test_listeners_are_told_of_a_variant_with_more_rounds(monkeypatch):
    events, variants = [], [{}, {"n_estimators": 30}]
    monkeypatch.setattr(base, "pruning_listener", lambda trial: events.append)
    GBTreesRegressor(preset="plain", n_estimators=5, variants=variants).fit(X, Y)
    assert max(one.n_rounds for one in events) == min(one.max_rounds for one in events) == 30


@pytest.mark.parametrize(
    ("preset", "limit", "n_rows", "is_dated"),
    [
        ("plain", 15, 900, False),
        ("auto", 1, 900, False),
        ("auto", 130, 900, False),
        ("auto", 60, 300, False),
        ("auto", 300, 900, True),
        ("best", 250, 900, False),
        ("best", 900, 900, False),
    ],
)
def test_a_time_limit_is_kept_and_params_reproduce_the_model(
    monkeypatch, preset, limit, n_rows, is_dated
):
    ticks = itertools.count()  # each look at the clock takes a second
    monkeypatch.setattr(config, "monotonic", lambda: next(ticks))
    rows, y = X[:n_rows], Y[:n_rows]
    if is_dated:
        rows = rows.assign(day=pd.date_range("2024-01-01", periods=n_rows))
    options = {"preset": preset, "n_estimators": 40, "n_bags": 1 + 2 * (preset != "plain")}
    model = GBTreesRegressor(**options, time_limit=limit, n_jobs=1).fit(rows, y)
    assert next(ticks) < limit + 40
    assert any("rounds" in one for one in model.params_["variants"])
    again = GBTreesRegressor(**model.params_).fit(rows, y)
    later = rows.assign(day=rows.day + pd.Timedelta(days=450)) if is_dated else rows
    assert_array_equal(again.predict(later), model.predict(later))


def test_a_limit_that_is_not_reached_changes_nothing(capsys):
    model = GBTreesRegressor(**QUICK, time_limit=1e4, verbose=1).fit(X, Y)
    assert_array_equal(model.predict(NEW), GBTreesRegressor(**QUICK).fit(X, Y).predict(NEW))
    shown = capsys.readouterr().err
    assert all(words in shown for words in ("member ", "best=", " s left"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time_limit": 0}, "time_limit"),
        ({"time_limit": 5, "checkpoint_dir": "unused"}, "cannot go with checkpoint_dir"),
        ({"variants": []}, "a list of 1 to"),
        ({"variants": [{"max_bins": 9}]}, "cannot set"),
        ({"variants": [{"hidden_units": 64}]}, "must be of trees"),
        ({"variants": [{"rounds": [3]}]}, "must be 2 numbers"),
        ({"variants": [{"rounds": [0, 0]}]}, "must have some rounds"),
        ({"variants": [{}, {"max_depth": 30}]}, "needs a max_depth"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        GBTreesRegressor(**QUICK, derived_features=False, **options).fit(X, Y)


def test_a_warm_start_is_refused_by_name(best):
    with pytest.raises(ValueError, match="weighted variants"):
        pickle.loads(pickle.dumps(best)).set_params(warm_start=True, n_estimators=30).fit(X, Y)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_classes_that_are_told_apart_get_no_odds_beyond_the_evidence(n_classes):
    X = np.random.default_rng(0).normal(size=(400, 3))
    y = np.arange(400) % n_classes
    X[:, 0] += 20 * y
    model = GBTreesClassifier(preset="best", **QUICK).fit(X, y)
    assert model.score(X, y) == 1
    assert model.predict_proba(X).min() > 1e-7
