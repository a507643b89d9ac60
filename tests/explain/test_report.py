"""What a reviewer reads in the report: its verdict, its decisions and its axes."""

import re
from html import unescape

import numpy as np
import pandas as pd
import pytest
from inside import model_of
from numpy.testing import assert_allclose
from sample_tasks import KINDS, task
from scipy import special, stats
from sklearn import metrics

from gbtrees import GBTreesClassifier, GBTreesRegressor
from gbtrees.cli.main import main
from gbtrees.data.schema import Column
from gbtrees.estimators.base import adopt
from gbtrees.explain.ticks import column_ticks, number_ticks
from gbtrees.model.editing import put_beneath_gate
from gbtrees.ops.trees.ensemble import RIGHT

N = 3000
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(N, 2)), columns=["a", "b"])
IS_BAD = RNG.random(N) < special.expit(2 * X["a"] - 4)
STATUS = np.where(IS_BAD, "<bad>", "good")
COSTS = {"false_positive": 2, "false_negative": 18}
QUICK = {"preset": "plain", "n_estimators": 20, "max_depth": 2, "n_jobs": 1}


def texts_of(report):
    body = re.sub(r"<(style|title)>.*?</\1>", "", report.html, flags=re.DOTALL)
    return [unescape(text).strip() for text in re.findall(r">([^<]+)<", body) if text.strip()]


def after(texts, label, n_cells=1):
    cells = texts[texts.index(label) + 1 :][:n_cells]
    return [float(cell.replace(",", "").removesuffix("%")) for cell in cells]


@pytest.fixture(scope="module")
def classifier():
    return GBTreesClassifier(**QUICK).fit(X, STATUS)


@pytest.mark.parametrize("kind", KINDS)
def test_a_good_model_is_said_to_beat_the_baseline(kind):
    model, rows, y, more = task(kind)
    report = model.fit(rows, y, **more).report(rows, y, **more)
    assert texts_of(report)[0].startswith("The model beats")


@pytest.mark.parametrize("loss", ["squared_error", "normal", "gamma"])
def test_a_model_that_loses_to_a_constant_is_said_to(loss):
    y = np.exp(X["a"].to_numpy())
    report = GBTreesRegressor(loss=loss, **QUICK).fit(X, y).report(X, y[::-1])
    assert texts_of(report)[0] == "The model is worse than a constant on these rows."


def test_the_baseline_keeps_the_exposure():
    offsets = 2 * X["a"].to_numpy()
    y = RNG.poisson(np.exp(offsets))
    model = GBTreesRegressor(loss="poisson", **QUICK).fit(X[:500], y[:500], offset=offsets[:500])
    texts = texts_of(model.report(X[500:], y[500:], offset=offsets[500:]))
    assert "beats" not in texts[0] and "a constant with the offset" in texts[0]


@pytest.mark.parametrize("weights", [None, RNG.integers(0, 4, N)], ids=["plain", "weighted"])
def test_the_decisions_are_those_at_the_threshold_of_the_costs(classifier, weights):
    report = classifier.report(X, STATUS, costs=COSTS, sample_weight=weights)
    assert report.threshold == 0.1
    risks = classifier.predict_proba(X)[:, 0]
    matrix = metrics.confusion_matrix(IS_BAD, risks > 0.1, sample_weight=weights)
    (passed, false_alarms), (misses, hits) = matrix
    texts = texts_of(report)
    assert after(texts, "Of class <bad>", 2) == [hits, misses]
    assert after(texts, "Others", 2) == [false_alarms, passed]
    cost = (2 * false_alarms + 18 * misses) / matrix.sum()
    assert after(texts, "Flag above 0.1", 4)[-1] == pytest.approx(cost, rel=1e-3)
    expected = metrics.average_precision_score(IS_BAD, risks, sample_weight=weights)
    assert after(texts, "average precision") == pytest.approx([expected], rel=1e-3)


def test_ks_and_lift_are_those_of_the_rarer_class(classifier):
    texts = texts_of(classifier.report(X, STATUS))
    risks = classifier.predict_proba(X)[:, 0]
    separation = stats.ks_2samp(risks[IS_BAD], risks[~IS_BAD]).statistic
    assert after(texts, "KS (Kolmogorov-Smirnov)") == pytest.approx([separation], rel=1e-3)
    top = IS_BAD[np.argsort(-risks)[: N // 10]]
    assert after(texts, "10%", 3)[-1] == pytest.approx(top.mean() / IS_BAD.mean(), rel=0.05)


def test_one_of_several_classes_can_be_flagged():
    y = np.digitize(X["a"] + X["b"] * RNG.normal(size=N), [0, 2])
    model = GBTreesClassifier(**QUICK).fit(X, y)
    texts = texts_of(model.report(X, y, costs=COSTS, positive=2))
    assert sum(after(texts, "Of class 2", 2)) == np.count_nonzero(y == 2)
    precision = 100 * metrics.precision_score(y, model.predict(X), average=None)[2]
    assert after(texts, "Recall", 3)[-1] == pytest.approx(precision, abs=0.06)
    with pytest.raises(ValueError, match=r"positive must name the class to flag: \[0, 1, 2\]"):
        model.report(X, y, costs=COSTS)


def test_costs_that_would_be_ignored_are_refused(classifier):
    with pytest.raises(ValueError, match="for a classifier's report, with y"):
        classifier.report(X, costs=COSTS)
    with pytest.raises(ValueError, match="costs must be a dict such as"):
        classifier.report(X, STATUS, costs=(1, 10))
    with pytest.raises(ValueError, match=r"costs\['false_positive'\] must be"):
        classifier.report(X, STATUS, costs=COSTS | {"false_positive": -1})


def test_the_command_takes_costs(classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classifier.save("m.gbt")
    X.assign(status=STATUS).to_csv("rows.csv", index=False)
    command = "report m.gbt rows.csv --target status --costs 1 3 --positive good -o page.html"
    assert main(command.split()) == 0
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "Flag above 0.25" in page and "Finding class good" in page


@pytest.mark.parametrize(
    ("low", "high", "labels"),
    [
        (0.13, 0.71, ["0.2", "0.3", "0.4", "0.5", "0.6", "0.7"]),
        (-3e5, 2.2e6, ["0", "0.5M", "1M", "1.5M", "2M"]),
        (1000.01, 1000.031, ["1000.01", "1000.02", "1000.03"]),
        (5, 5, ["5"]),
        (-1.7e308, 1.7e308, ["-1e+308", "0", "1e+308"]),
    ],
)
def test_ticks_are_round_numbers(low, high, labels):
    assert [text for _, text in number_ticks(low, high)] == labels


@pytest.mark.parametrize(
    ("first", "last", "labels"),
    [
        ("2011-02-03 04:05:06", "2019-07-01", ["2012", "2014", "2016", "2018"]),
        ("2020-01-15", "2020-11-20", ["Apr 2020", "Jul 2020", "Oct 2020"]),
        ("2020-01-15 01:00", "2020-01-18 05:00", ["16 Jan 2020", "17 Jan 2020", "18 Jan 2020"]),
        ("2020-01-15 10:02", "2020-01-15 10:50", ["10:15", "10:30", "10:45"]),
    ],
)
def test_ticks_of_dates_fall_on_the_calendar(first, last, labels):
    ends = (pd.Timestamp(text).timestamp() for text in (first, last))
    assert [text for _, text in column_ticks(Column("day", "datetime"), *ends)] == labels


@pytest.mark.parametrize("loss", ["squared_error", "negative_binomial"])
def test_the_plot_shows_whether_a_distribution_is_calibrated(loss):
    y = RNG.poisson(np.exp(X["a"]))
    model = GBTreesRegressor(loss=loss, n_bags=2, validation_fraction=0.5).fit(X[:1500], y[:1500])

    def plotted(targets):
        return model.plot_calibration(X[1500:], targets, kind="distribution").lines[0].get_data()

    levels, shares = np.array(plotted(y[1500:]), float)
    assert_allclose(shares, levels, atol=0.05)
    assert plotted(y[1500:] + 2)[1][9] < 0.2


def test_a_trees_picture_leaves_out_its_gate():
    estimator = GBTreesRegressor(**QUICK).fit(X, X["a"])
    usual = [text.get_text() for text in estimator.plot_tree().texts]
    adopt(estimator, put_beneath_gate(model_of(estimator), (1, 0, 100), RIGHT))
    assert [text.get_text() for text in estimator.plot_tree().texts] == usual
