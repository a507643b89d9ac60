"""Counts, quantiles, several targets, ranking, survival and clusters, from files."""

import json

import numpy as np
import pandas as pd
import pytest
from commanding import refusal, run, train, write
from samples import numbers
from sklearn import metrics

from gbtrees import GBTreesClassifier, GBTreesRanker, GBTreesRegressor, GBTreesSurvival

MATRIX, QUANTITY = numbers(200, 3)
X = pd.DataFrame(MATRIX, columns=list("abc"))
PLAIN = {"preset": "plain", "n_estimators": 10, "n_jobs": 1}
GRADES, QUERIES = np.digitize(QUANTITY, [-1, 0, 2]), np.arange(200) % 20


def save(**columns):
    X.assign(**columns).to_csv("data.csv", index=False)


def assert_predicts(names, expected, flags=""):
    found = run(f"predict m.gbt data.csv {flags}").frame()
    assert list(found) == names
    np.testing.assert_array_equal(found, expected.reshape(200, -1))


def scores(flags=""):
    return json.loads(run(f"evaluate m.gbt data.csv --json {flags}").out)


def test_an_exposure_is_remembered_and_never_left_out():
    years = np.linspace(0.1, 2, 200)
    save(claims=GRADES, years=years)
    assert "log link" in refusal("train data.csv --target claims --exposure years --model m.gbt")
    train("data.csv --target claims --exposure years --set loss=poisson")
    model = GBTreesRegressor(loss="poisson", **PLAIN).fit(X, GRADES, offset=np.log(years))
    expected = model.predict(X, offset=np.log(years))
    assert_predicts(["claims"], expected)
    deviance = metrics.mean_poisson_deviance(GRADES, expected)
    assert scores()["poisson_deviance"] == pytest.approx(deviance)
    save(logs=np.log(years))
    assert "no column 'years'" in refusal("predict m.gbt data.csv")
    assert_predicts(["claims"], expected, "--offset logs")


def test_an_exposure_does_not_displace_an_offset_that_was_trained_beside_it():
    years = np.linspace(0.1, 2, 200)
    save(claims=GRADES, years=years, base=-years)
    train("data.csv --target claims --exposure years --offset base --set loss=poisson")
    assert run("predict m.gbt data.csv --exposure years").out == run("predict m.gbt data.csv").out


def test_a_target_outside_the_losss_domain_is_found_by_its_line():
    write("data.csv", "Title\nx,y\n1,2\n\n2,-3\n")
    assert "line 5" in refusal("train data.csv --target y --model m.gbt --set loss=poisson -q")


def test_each_quantile_has_a_column_and_a_score():
    save(y=QUANTITY)
    train("data.csv --target y --set loss=quantile --set quantile=[0.1,0.9]")
    model = GBTreesRegressor(loss="quantile", quantile=[0.1, 0.9], **PLAIN).fit(X, QUANTITY)
    assert_predicts(["y_q0.1", "y_q0.9"], model.predict(X))
    pinball = metrics.mean_pinball_loss(QUANTITY, model.predict(X)[:, 1], alpha=0.9)
    assert scores()["pinball_0.9"] == pytest.approx(pinball)
    assert json.loads(run("info m.gbt --json").out)["quantile"] == [0.1, 0.9]


def test_several_targets_are_quantities_or_labels():
    y = np.column_stack([QUANTITY, MATRIX[:, 1]])
    save(u=y[:, 0], v=y[:, 1])
    train("data.csv --target u --target v")
    expected = GBTreesRegressor(**PLAIN).fit(X, y).predict(X)
    assert_predicts(["u", "v"], expected)
    assert scores()["mae"] == pytest.approx(np.abs(expected - y).mean())
    assert "2 targets" in refusal("evaluate m.gbt data.csv --target u")

    save(u=y[:, 0] > 0, v=(y[:, 1] > 0) * 1)
    train("data.csv --target u --target v")
    model = GBTreesClassifier(**PLAIN).fit(X, y > 0)
    assert_predicts(["u", "v"], model.predict(X))
    assert_predicts(["u", "v"], model.predict_proba(X), "--probabilities")
    log_loss = metrics.log_loss((y > 0).ravel(), model.predict_proba(X).ravel())
    expected = {"rows": 200, "accuracy": model.score(X, y > 0), "log_loss": log_loss}
    assert scores() == pytest.approx(expected)


def test_a_ranker_is_trained_and_scored_by_query():
    save(grade=GRADES, query=QUERIES)
    assert "--groups" in refusal("train data.csv --target grade --task ranking --model m.gbt")
    train("data.csv --target grade --groups query --task ranking --validation data.csv")
    model = GBTreesRanker(group_column="query", **PLAIN).fit(X.assign(query=QUERIES), GRADES)
    assert_predicts(["score"], model.predict(X))
    expected = {"rows": 200, "ndcg@10": model.score(X.assign(query=QUERIES), GRADES)}
    assert scores() == pytest.approx(expected)
    model.save("m.gbt")
    assert scores("--target grade --groups query") == pytest.approx(expected)
    assert "not for ranking" in refusal("predict m.gbt data.csv --probabilities")


@pytest.mark.parametrize(("loss", "name"), [("cox", "log_hazard_ratio"), ("aft", "median_time")])
def test_an_event_column_means_survival(loss, name):
    y = pd.DataFrame({"died": QUERIES > 5, "days": np.exp(QUANTITY / 3)})
    save(**y)
    assert "survival" in train(f"data.csv --target days --event died --set loss={loss}").err
    model = GBTreesSurvival(loss=loss, **PLAIN).fit(X, y)
    assert_predicts([name], model.predict(X))
    names, flags = ["survival_at_0.5", "survival_at_2"], "--survival-at 0.5 --survival-at 2"
    assert_predicts(names, model.predict_survival(X, [0.5, 2]), flags)
    assert scores()["concordance"] == pytest.approx(model.score(X, y))
    assert loss in run("info m.gbt").out


def test_a_job_with_a_scale_tier_trains_the_same_model_on_a_cluster(monkeypatch):
    from gbtrees.backends.dask import backend

    specs, open_cluster = [], backend.open_cluster
    monkeypatch.setattr(backend, "open_cluster", lambda s: specs.append(s) or open_cluster(s))
    save(y=QUANTITY)
    write("job.yaml", "trainingInput:\n  scaleTier: STANDARD_1\n")
    train("data.csv --target y --config job.yaml")
    assert [spec.scale_tier for spec in specs] == ["STANDARD_1"]
    assert_predicts(["y"], GBTreesRegressor(**PLAIN).fit(X, QUANTITY).predict(X))
