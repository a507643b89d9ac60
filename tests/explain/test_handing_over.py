"""SHAP values against a background and in probabilities, shap's plots, the report and drift."""

import math
import re
from html.parser import HTMLParser
from itertools import combinations

import matplotlib
import numpy as np
import pandas as pd
import pytest
import shap
from inside import model_of, table_of
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

import gbtrees
from gbtrees import GBTreesClassifier, GBTreesRanker, GBTreesRegressor, GBTreesSurvival
from gbtrees.features.bucketizer import Bucketizer

matplotlib.use("Agg")
RNG, N = np.random.default_rng(0), 1500
ATTACK = '<img src=x onerror="alert(1)"> $a_$'
X = pd.DataFrame(
    {
        "size": RNG.normal(size=N),
        ATTACK: RNG.choice([*"abcdefghij", ATTACK], N),
        "age": np.where(RNG.random(N) < 0.1, np.nan, RNG.normal(size=N)),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(0, 300, N), "D"),
        "note": [
            f"{word} item {i * 7 % N}"
            for i, word in enumerate(RNG.choice(["good", "bad", "fair"], N))
        ],
    }
)
IS_ODD = X[ATTACK].isin([*"aceg", ATTACK])
Y = (
    X["size"] * np.where(IS_ODD, 1, -1) + X.age.fillna(0) + X.note.str.startswith("good")
).to_numpy()
Y = Y + RNG.normal(size=N) * np.where(X[ATTACK] == ATTACK, 2, 0.2)
QUICK = {"n_estimators": 40, "n_bags": 2, "time_column": None}
CLASSES = np.array(["low", ATTACK, "top"])[np.digitize(Y, [0, 1])]


@pytest.fixture(scope="module")
def regressor():
    return GBTreesRegressor(**QUICK).fit(X[:1000], Y[:1000])


@pytest.fixture(scope="module")
def classifier():
    return GBTreesClassifier(**QUICK).fit(X, CLASSES)


def test_values_against_a_background_are_shapleys_own():
    frame = X.iloc[:, :3]
    model = GBTreesRegressor(preset="plain", n_estimators=9).fit(frame, Y)
    background, row, expected = frame[100:107], frame.iloc[0], np.zeros(3)

    def worth(columns):
        return model.predict(background.assign(**row.iloc[list(columns)])).mean()

    for j in range(3):
        for n in range(3):
            for others in combinations({0, 1, 2} - {j}, n):
                expected[j] += (worth([*others, j]) - worth(others)) / 3 / math.comb(2, n)
    result = model.shap_values(frame[:1], background=background)
    assert_allclose(result.values[0], expected, atol=1e-5)
    assert_allclose(result.base_values, worth([]))


@pytest.mark.parametrize("background", [None, X[50:60]])
@pytest.mark.parametrize(
    "y", [CLASSES, Y > 0, np.c_[Y > 0, Y > 1]], ids=["classes", "two", "labels"]
)
def test_values_in_probabilities_add_up(y, background):
    model = GBTreesClassifier(**QUICK).fit(X, y)
    result = model.shap_values(X[:30], background=background, output="probability")
    expected = model.predict_proba(X[:30])
    expected = expected[:, 1] if result.values.ndim == 2 else expected
    assert_allclose(result.base_values + result.values.sum(axis=1), expected, atol=1e-5)
    assert_allclose(
        model.shap_explainer(background, output="probability").expected_value, result.base_values[0]
    )
    raw = model.shap_values(X[:30], background=background).values
    assert np.corrcoef(raw.ravel(), result.values.ravel())[0, 1] > 0.8


def test_a_background_adds_up_with_derived_features_and_a_forecast():
    frame = (
        pd.DataFrame(RNG.normal(size=(900, 4)))
        .add_prefix("x")
        .assign(day=pd.date_range("2020", periods=900))
    )
    model = GBTreesRegressor(n_estimators=40, n_bags=1).fit(
        frame[:800], (frame.x0 * frame.x1 + np.arange(900) / 99)[:800]
    )
    result = model.shap_values(frame[790:820], background=frame[780:830:9])
    assert model.forecast_ and "*" in "".join(model.trees_to_dataframe().feature.dropna())
    assert_allclose(
        result.base_values + result.values.sum(axis=1), model.predict(frame[790:820]), atol=1e-4
    )


def test_a_regressor_has_no_probabilities(regressor):
    with pytest.raises(ValueError, match="squared_error"):
        regressor.shap_values(X[:2], output="probability")


def test_values_are_indexed_by_rows_columns_and_outputs(classifier):
    result = classifier.shap_values(X[:9])
    part = result[2:5, ["age", "size"], "top"]
    assert_array_equal(part.values, result.values[2:5][:, [2, 0], 2])
    assert_array_equal(part.data, X.loc[2:4, ["age", "size"]])
    assert part.output_names is None and part.base_values.shape == (3,)
    assert_array_equal(result[..., 1].values, result.values[..., 1])
    assert result["age"].shape == (9, 1, 3)
    with pytest.raises(KeyError, match="height"):
        result["height"]


@pytest.mark.filterwarnings("ignore")
def test_shaps_own_plots_take_the_explainer(regressor, classifier):
    explainer, rows = regressor.shap_explainer(), X[1000:1060]
    found, values = explainer(rows), explainer.shap_values(rows)
    assert_allclose(
        explainer.expected_value + values.sum(axis=1), regressor.predict(rows), atol=1e-4
    )
    found.feature_names = [name.replace("$", "") for name in found.feature_names]
    for plot, shown in [
        *(
            (plot, found)
            for plot in (shap.plots.beeswarm, shap.plots.bar, shap.plots.heatmap, shap.plots.violin)
        ),
        *((shap.plots.scatter, found[:, j]) for j in range(5)),
        (shap.plots.waterfall, found[0]),
        (shap.plots.bar, found[0]),
    ]:
        plot(shown, show=False)
        plt.gcf().canvas.draw()
        plt.close("all")
    assert "2024" in shap.plots.force(found[0]).html()
    assert classifier.shap_explainer()(rows)[..., 1].shape == (60, 5)


def test_the_terms_add_up_to_the_linear_score():
    numbers = pd.DataFrame(RNG.normal(size=(900, 9))).add_prefix("x")
    model = GBTreesRegressor(n_estimators=20, n_bags=1).fit(numbers, numbers @ np.arange(1, 10))
    terms, row = model.linear_terms().dropna(subset="up_to"), numbers.iloc[0]
    own = terms[row[terms.feature].to_numpy() <= terms.up_to].groupby("feature").term.first()
    features = model_of(model).features
    buckets = Bucketizer(features).bucketize(table_of(model, numbers[:1]), 1)[:9, 0]
    assert own.sum() == pytest.approx(
        features.blocks[-1].terms[0, features.blocks[-1].term_starts[:-1] + buckets].sum(), abs=1e-5
    )
    assert terms.groupby("feature").term.agg(np.ptp).idxmax() == "x8"
    assert GBTreesRegressor(preset="plain").fit(numbers, numbers.x0).linear_terms().empty


def test_an_effect_of_two_columns_shows_their_interaction(regressor):
    ax = regressor.plot_effect(X, ["size", ATTACK])
    means, levels = ax.images[0].get_array(), [one.get_text() for one in ax.get_yticklabels()]
    slopes = dict(zip(levels, means[:, -1] - means[:, 0], strict=True))
    assert slopes["a"] > 1 and slopes["b"] < -1
    ax.figure.canvas.draw()


def test_a_weight_in_calibration_counts_as_copies(regressor):
    weights = RNG.integers(0, 4, N)
    copies = np.repeat(np.arange(N), weights)
    weighted = regressor.plot_calibration(X, Y, sample_weight=weights)
    repeated = regressor.plot_calibration(X.iloc[copies], Y[copies])
    assert_allclose(weighted.lines[0].get_xydata(), repeated.lines[0].get_xydata())


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, text):
        self.texts.append(text)


def test_the_report_is_one_inert_page_with_true_figures(regressor, classifier, tmp_path):
    regressor.report(X[1000:], Y[1000:]).save(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    value, interval = page.texts[page.texts.index("RMSE") + 1 :][:2]
    assert float(value) == pytest.approx(
        metrics.root_mean_squared_error(Y[1000:], regressor.predict(X[1000:])), 1e-3
    )
    low, high = map(float, interval.split(" to "))
    assert low < float(value) < high < 1.5 * low
    weakest = page.texts[page.texts.index("Loss") + 1 :][:2]
    assert weakest == [ATTACK, ATTACK]
    for one in (page, Page(classifier.report(X, CLASSES).html)):
        assert one.tags.isdisjoint({"img", "script", "link"}) and one.attributes.isdisjoint(
            {"src", "href", "onerror"}
        )
        assert {"Scores", "Calibration", "Importances", "Effects", "Drift"} <= set(one.texts)
    assert "Scores" not in Page(regressor.report(X[:1])._repr_html_()).texts


@pytest.mark.parametrize(
    ("model", "y", "more", "name"),
    [
        (GBTreesClassifier(), Y > 0, {"sample_weight": RNG.random(N)}, "accuracy"),
        (GBTreesRanker(), np.digitize(Y, [0, 1]), {"groups": np.arange(N) // 10}, "NDCG@10"),
        (GBTreesSurvival(), np.c_[Y < 2, np.exp(Y)], {}, "concordance"),
        (GBTreesRegressor(loss="poisson"), np.exp(Y / 3), {"offset": RNG.random(N)}, "R²"),
    ],
)
def test_the_report_scores_every_task_as_the_model_does(model, y, more, name):
    texts = Page(model.set_params(**QUICK).fit(X, y, **more).report(X, y, **more).html).texts
    assert float(texts[texts.index(name) + 1]) == pytest.approx(model.score(X, y, **more), abs=1e-3)


def test_the_report_takes_quantiles_and_gaps():
    gapped = np.where(RNG.random((N, 2)) < 0.3, np.nan, np.c_[Y, -Y])
    for model, y in (
        (GBTreesRegressor(loss="quantile", quantile=[0.1, 0.9]), Y),
        (GBTreesRegressor(), gapped),
    ):
        html = model.set_params(**QUICK).fit(X, y).report(X, y).html
        assert "Calibration" in html and not re.search(r"\bnan\b", html)
        model.plot_calibration(X, y)


def test_drift_finds_what_moved_and_weighs_it(regressor, tmp_path):
    regressor.save(tmp_path / "m.gbt")
    model, new = gbtrees.load(tmp_path / "m.gbt"), X[1000:]
    assert model.drift(new).drift.max() < 0.1
    assert model.drift(new.sample(30, random_state=0)).drift.max() < 0.6
    moved = new.assign(
        size=new["size"] + 1, day=new.day + pd.Timedelta(days=900), note="bad", **{ATTACK: "z"}
    )
    found = model.drift(moved)
    assert (found.drift.drop(["age", "day"]) > 0.5).all() and found.drift[
        ["age", "day"]
    ].max() < 0.1
    assert found.unseen_now[ATTACK] == 1 and found.index.get_loc("day") > found.index.get_loc(
        ATTACK
    )
    assert_allclose(found.importance[list(X)], model.feature_importances_)
    assert model.drift(moved, reference=moved).drift.max() == 0
    assert model.drift(new.assign(age=np.nan)).largest_change["age"].startswith("blank")
    model.partial_fit(moved.assign(**{ATTACK: "0"}), Y[1000:])  # a new level, which moves the codes
    assert model.drift(new).drift[ATTACK] < 0.1
