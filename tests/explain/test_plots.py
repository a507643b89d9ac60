"""Every plot draws the model's own numbers, under the user's names."""

import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sample_tasks import task as make_task
from samples import TASKS, estimator_for, fitted, mixed_frame, numbers, target_for
from scipy import sparse, special

matplotlib.use("agg")

ODD = r"$\oops_{ $"  # matplotlib fails on it, if it reads it as TeX
X, Y = mixed_frame(400)
X = X.rename(columns={"income": ODD}).replace({"plan": {"guest": ODD}})


@pytest.fixture(scope="module")
def regressor():
    return fitted("regression", X, Y)


def names(ax):
    return [text.get_text().replace(r"\$", "$") for text in ax.get_yticklabels()]


def plots_of(model, rows, y, column, **output):
    return [
        model.plot_learning_curve,
        model.plot_importances,
        model.plot_tree,
        lambda ax: model.plot_shap_summary(rows, ax=ax),
        lambda ax: model.plot_waterfall(rows, ax=ax),
        lambda ax: model.plot_effect(rows, column, **output, ax=ax),
        lambda ax: model.plot_calibration(rows, y, ax=ax),
        lambda ax: model.plot_residuals(rows, y, **output, ax=ax),
    ]


def assert_all_draw(plots):
    figure = Figure(dpi=20)
    for plot, ax in zip(plots, figure.subplots(len(plots)), strict=True):
        assert plot(ax=ax) is ax
        assert ax.has_data() or ax.texts
    figure.draw_without_rendering()
    assert not plt.get_fignums()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("task", "column"), [*zip(TASKS, [ODD, "plan", "joined"], strict=True)])
def test_every_plot_takes_and_returns_axes(task, column):
    y = Y if task == "regression" else np.array(["_a", ODD, "c"])[target_for(task, Y)]
    model = estimator_for(task, early_stopping=True).fit(X, y)
    assert_all_draw(
        plots_of(model, X, y, column, **{"output": ODD} if task == "multiclass" else {})
    )


@pytest.mark.filterwarnings("error")
def test_a_model_without_splits_and_a_single_sparse_row_still_draw():
    rows = sparse.csr_array((20, 3))
    model = estimator_for(n_estimators=1).fit(rows, np.ones(20))
    assert_all_draw(plots_of(model, rows[:1], [1.0], 2))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "kind", ["poisson", "quantiles", "targets", "multilabel", "own binary", "ranking", "aft"]
)
def test_other_kinds_of_model_draw_what_applies_to_them(kind):
    model, rows, y, more = make_task(kind, n_rows=200, n_estimators=3)
    outputs = model.fit(rows, y, **more).shap_values(rows[:1]).output_names
    plots = plots_of(model, rows, y, "town", **{"output": outputs[1]} if outputs else {})
    if kind in ("ranking", "aft"):
        for plot in (plots.pop(), plots.pop()):
            with pytest.raises(ValueError, match=r"Use score\(X, y\)"):
                plot(ax=None)
    assert_all_draw(plots)
    assert f"{type(model).__name__}</div>" in model._repr_html_()


def test_quantiles_are_calibrated_by_their_coverage():
    model, rows, y, _ = make_task("quantiles")
    asked, found = model.fit(rows, y).plot_calibration(rows, y).lines[0].get_data()
    assert list(asked) == model.quantile
    assert_allclose(list(found), (y[:, None] <= model.predict(rows)).mean(axis=0))


def test_many_classes_are_pooled_or_asked_for():
    rows, y = numbers(300)
    y = np.argsort(np.argsort(y)) // 25
    model = estimator_for("labels", n_estimators=3).fit(rows, y)
    assert_all_draw(plots_of(model, rows, y, "x0", output=11))
    assert model.plot_shap_summary(rows).get_legend().texts[-1].get_text() == "3 others"
    with pytest.raises(ValueError, match=r"all 12 outputs\. Pass one as output=: 0, 1"):
        model.plot_effect(rows, 0)


def test_the_learning_curve_marks_the_stopping_round():
    model = fitted("binary", X, Y, early_stopping=True, n_estimators=300, n_iter_no_change=5)
    train, validation, stop = model.plot_learning_curve().lines
    assert_array_equal(train.get_ydata(), model.history_["train"])
    best = validation.get_xdata()[validation.get_ydata().argmin()]
    assert stop.get_xdata()[0] == best == model.n_iter_ < 300


def test_importance_bars_are_the_top_importances(regressor):
    ax, expected = regressor.plot_importances("split", top=3), regressor.importances("split")[:3]
    assert names(ax) == list(expected.index)
    assert_array_equal([bar.get_width() for bar in ax.patches], expected)


def test_the_summary_has_a_dot_for_each_value(regressor):
    result = regressor.shap_values(X)
    ax = regressor.plot_shap_summary(result)
    assert names(ax) == list(regressor.importances("shap", X).index)
    for name, dots in zip(names(ax), ax.collections, strict=True):
        assert_array_equal(dots.get_offsets()[:, 0], result.values[:, X.columns.get_loc(name)])


def test_the_summary_names_the_outermost_levels(regressor):
    ax = regressor.plot_shap_summary(X)
    height = names(ax).index("town")
    assert [text.get_text() for text in ax.texts if text.xy[1] == height] == ["doha", "riga"]


def test_the_first_of_two_classes_is_drawn_as_the_mirror_of_the_second():
    y, offset = np.where(Y > 2, "yes", "no"), np.linspace(0, 1, len(Y))
    model = estimator_for("binary").fit(X, y)
    chances, no = model.predict_proba(X, offset=offset)[:, 0], {"output": "no"}
    dots = model.plot_residuals(X, y, offset=offset, **no).collections[0].get_offsets()
    assert_allclose(dots, np.column_stack([chances, (y == "no") - chances]), atol=1e-12)
    effects = [model.plot_effect(X, "joined", output=label) for label in ("no", "yes")]
    assert effects[0].get_ylabel() == "probability of no"
    assert_allclose(sum(ax.lines[0].get_ydata() for ax in effects), 1)
    for rows, own in ((X, offset), (model.shap_values(X, offset=offset), None)):
        ax = model.plot_waterfall(rows, 5, offset=own, **no)
        end = ax.patches[0].get_x() + ax.patches[0].get_width()
        assert end == pytest.approx(special.logit(chances[5]), abs=1e-5)
        assert f"probability {chances[5]:.3g}" in ax.get_title()
    trees = [model.plot_tree(max_depth=1, output=label) for label in ("no", "yes")]
    assert {ax.texts[0].get_text()[5] for ax in trees} == {"+", "-"}


def test_an_effect_reaches_the_last_date_that_there_is():
    rows = pd.DataFrame({"ends": np.array(["2024-01-01", "9999-12-31"] * 10, "M8[s]")})
    model = estimator_for().fit(rows, np.arange(20) % 2)
    assert_all_draw([lambda ax: model.plot_effect(rows, "ends", ax=ax)] * 2)


def test_the_waterfall_runs_from_the_base_to_the_prediction(regressor):
    bars = regressor.plot_waterfall(X, 5, top=2).patches
    assert len(bars) == 3
    assert bars[-1].get_x() == pytest.approx(regressor.shap_values(X[:1]).base_values[0])
    assert bars[0].get_x() + bars[0].get_width() == pytest.approx(regressor.predict(X)[5], abs=1e-5)
    row = X.iloc[0].to_dict() | {"town": "unheard of", "joined": pd.Timestamp("2023-02-01")}
    shown = names(regressor.plot_waterfall(row | {"not a feature": 1}))
    assert {"town = unheard of", "joined = 2023-02-01"} < set(shown)
    assert len(shown) == len(row)


def test_an_effect_is_the_partial_dependence_by_date_and_by_level(regressor):
    def mean_with(**values):
        return regressor.predict(X.assign(**values)).mean()

    curve, missing = regressor.plot_effect(X, "joined").lines
    days, means = (data[::10] for data in curve.get_data())
    assert_allclose(means, [mean_with(joined=day) for day in days])
    assert missing.get_ydata()[0] == pytest.approx(mean_with(joined=None))
    ax = regressor.plot_effect(X, "town")
    expected = [mean_with(town=None if name == "missing" else name) for name in names(ax)]
    assert_allclose(ax.lines[0].get_xdata(), expected)


def test_the_tree_shows_its_conditions_down_to_the_depth_asked(regressor):
    texts = {text.get_text().replace(r"\$", "$") for text in regressor.plot_tree(2).texts}
    frame = regressor.trees_to_dataframe(2)
    flat = " ".join(texts).replace("\n", " ")
    assert all(condition in flat for condition in frame.loc[frame["depth"] < 2, "condition"])
    whole = regressor.plot_tree(2, max_depth=None)
    assert sum(text.get_bbox_patch() is not None for text in whole.texts) == len(frame)


def test_calibration_and_residuals_compare_with_the_target(regressor):
    dots = regressor.plot_residuals(X, Y).collections[0].get_offsets()
    assert_allclose(dots, np.column_stack([regressor.predict(X), Y - regressor.predict(X)]))
    groups = np.repeat([[0.0], [1.0]], 100, axis=0)
    labels = np.repeat(["no", "yes", "no", "yes"], [80, 20, 30, 70])
    model = estimator_for("binary", n_estimators=2).fit(groups, labels)
    predicted, observed = model.plot_calibration(groups, labels).lines[0].get_data()
    assert_allclose(list(predicted), model.predict_proba([[0.0], [1.0]])[:, 1])
    assert_allclose(list(observed), [0.2, 0.7])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.plot_effect(X, "towm"), "no column 'towm'. Did you mean 'town'"),
        (lambda m: m.plot_effect(X.assign(joined=None), "joined"), "'joined' of X has no value"),
        (lambda m: m.plot_waterfall(X, 400), "row must be a position from 0 to 399"),
        (lambda m: m.plot_waterfall(X, output="a"), "output must be one of"),
        (lambda m: m.plot_waterfall(m.shap_interaction_values(X[:1])), "X must be rows, or"),
        (lambda m: m.plot_shap_summary(m.shap_values(X)[:0]), "X must be rows, or"),
        (lambda m: m.plot_tree(None), "tree must be a position"),
        (lambda m: m.plot_importances(top=0), "top"),
        (lambda m: m.plot_residuals(X, Y[:5]), "X has 400 rows but y has 5"),
        (lambda m: m.plot_tree(ax="left"), "ax must be one matplotlib Axes"),
    ],
)
def test_a_bad_argument_is_named_and_leaves_no_figure(regressor, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(regressor)
    assert not plt.get_fignums()


def test_the_extra_is_named_when_matplotlib_is_absent(regressor, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match='"plot" extra'):
        regressor.plot_learning_curve()


@pytest.mark.parametrize("task", ["regression", "multiclass"])
def test_the_shap_packages_plots_work(task):
    import shap

    rows = mixed_frame(400)[0]
    result = fitted(task, rows, Y).shap_values(rows[:60])
    explanation = result.to_explanation()
    assert_array_equal(explanation.values, result.values)
    one = explanation if task == "regression" else explanation[:, :, "2"]
    assert "plan" in names(shap.plots.beeswarm(one, show=False))
    plt.close("all")
    assert "plan" in names(shap.plots.bar(one, show=False))
    plt.close("all")
    assert any("lima = town" in name for name in names(shap.plots.waterfall(one[1], show=False)))
    for column in ("joined", "plan"):
        ax = plt.subplots()[1]
        shap.plots.scatter(one[:, column], color=one, ax=ax, show=False)
    assert {text.get_text() for text in ax.get_xticklabels()} == {"guest", "member"}
