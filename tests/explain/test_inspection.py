"""Importances, leaves, the trees as a frame, and scikit-learn's inspection on raw frames."""

from inspect import signature

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from samples import TASKS, TOWNS, estimator_for, fitted, mixed_frame, raw
from sklearn.inspection import partial_dependence, permutation_importance

from gbtrees.training.config import tuned

X, Y = mixed_frame()


def operand(name, row):
    """The value of a feature, worked out from its name alone."""
    if name in row:
        return row[name]
    if name.startswith("("):
        return tuple(None if pd.isna(row[n]) else row[n] for n in name.strip("()").split(", "))
    if " of " in name:
        part, time = name.rsplit(" of ", 1)[0], row[name.rsplit(" of ", 1)[1]]
        formats = {"month and day": "%m-%d", "weekday": "%u", "day of month": "%d"}
        return time if pd.isna(time) else time.strftime(formats[part])
    left, sign, right = name.split()
    return getattr(row[left], {"-": "__sub__", "*": "__mul__", "/": "__truediv__"}[sign])(
        row[right]
    )


def goes_left(node, row):
    value, threshold = operand(node.feature, row), node.threshold
    if node.levels is not None and pd.isna(value) is True:
        return node.missing_left
    if node.levels is not None:
        return value in node.levels
    if pd.isna(value) or threshold is None:
        return node.missing_left == pd.isna(value)
    if node.feature.startswith("weekday"):
        threshold = str(pd.date_range("2024-01-01", periods=7).day_name().get_loc(threshold) + 1)
    return (int(value) if node.feature.startswith("day of") else value) <= threshold


def assert_frame_finds_the_leaves(model, rows):
    frame, leaves = model.trees_to_dataframe(), model.apply(rows)
    assert leaves.shape == (len(rows), model.n_trees_)
    for tree, part in frame.groupby("tree"):
        nodes = list(part.itertuples())
        for row, leaf in zip(rows.to_dict("records"), leaves[:, tree], strict=True):
            node = nodes[0]
            while node.left >= 0:
                node = nodes[node.left if goes_left(node, row) else node.right]
            assert node.node == leaf
    return frame


@pytest.mark.parametrize("task", TASKS)
def test_the_frame_alone_gives_the_leaves_and_the_predictions(task):
    model = fitted(task, X, 50 * Y, n_estimators=4)
    frame = assert_frame_finds_the_leaves(model, X[:150])
    values = frame.set_index(["tree", "node"]).filter(like="value")
    total = sum(values.loc[t].loc[ids].to_numpy() for t, ids in enumerate(model.apply(X).T))
    assert_allclose((frame.attrs["base"] + total).squeeze(), raw(model, X), atol=1e-4)
    pd.testing.assert_frame_equal(
        model.trees_to_dataframe(-1), frame[frame["tree"] == 3].reset_index(drop=True)
    )


def test_derived_features_are_described_in_the_users_units():
    rng = np.random.default_rng(0)
    sent = pd.Timestamp("2020-03-01") + pd.to_timedelta(rng.integers(0, 900, 900), unit="D")
    days = rng.integers(20, 60, 900)
    rows = pd.DataFrame({"sent": sent, "paid": sent + pd.to_timedelta(days, unit="D")})
    rows[["a", "b"]] = rng.integers(0, 4, (900, 2)).astype(str)
    y = np.abs(days - 40) / 5 + 2.0 * (sent.day_of_week > 4) + 3.0 * (rows["a"] == rows["b"])
    y += (sent.month == 7) + 1.0 * (sent.day > 20)
    with tuned(probes={"most_score_inputs": 0}):  # a score's name does not tell its value
        model = estimator_for(derived_features=True).fit(rows, y)
    frame = assert_frame_finds_the_leaves(model, rows[:100])
    assert "weekday of sent ≤ Friday" in set(frame["condition"])
    assert frame["condition"].str.match(r"\w+ - \w+ ≤ -?\d\d days").any()
    assert frame["condition"].str.match(r"\([ab], [ab]\) (not )?in \{\(\d, \d\)").any()


def test_large_integers_and_durations_keep_their_units():
    n = np.arange(200)
    rows = pd.DataFrame({"key": 2**60 + n % 2, "wait": pd.to_timedelta(n % 5 * 2, unit="h")})
    model = estimator_for(n_estimators=1).fit(rows, n % 2 + 3.0 * (n % 5 > 1))
    conditions = set(assert_frame_finds_the_leaves(model, rows[:10])["condition"].dropna())
    assert conditions >= {"wait ≤ 03:00:00", f"key ≤ {2**60}"}


@pytest.mark.parametrize("unit", ["ns", "us"])
def test_times_one_tick_apart_are_told_apart(unit):
    n = np.arange(60)
    waits = pd.to_timedelta(n % 4, unit=unit)
    rows = pd.DataFrame({"wait": waits, "when": pd.Timestamp("2024-01-01") + waits[n // 15]})
    model = estimator_for(n_estimators=1).fit(rows, n % 4 + 5.0 * (n // 15))
    assert set(assert_frame_finds_the_leaves(model, rows)["feature"].dropna()) == set(rows)
    assert (model.shap_values(rows).data == rows).all(axis=None)


def test_the_frame_says_where_blank_and_unseen_levels_go():
    model = fitted("regression", X[["town"]], Y + 9 * X["town"].isna(), max_depth=1)
    roots = model.trees_to_dataframe().query("node == 0")
    leaves = model.apply([{"town": None}, {"town": "new"}])
    assert_array_equal(leaves == 1, roots[["missing_left", "unseen_left"]].to_numpy(bool).T)
    assert (leaves[0] != leaves[1]).any()


def test_importances_agree_with_the_frame_and_the_values():
    model = fitted("multiclass", X, Y)
    splits = model.trees_to_dataframe().groupby("feature")["gain"]
    sizes = pd.Series(np.abs(model.shap_values(X).values).mean(axis=(0, 2)), list(X))
    for found, expected in [
        (model.importances(), splits.sum() / splits.sum().sum()),
        (model.importances("split"), splits.size()),
        (model.importances("shap", X), sizes),
    ]:
        assert found.is_monotonic_decreasing
        assert_allclose(found[list(X)], expected[list(X)], rtol=1e-6)
    assert_array_equal(model.importances()[list(X)], model.feature_importances_)


def test_bad_arguments_are_named():
    model = fitted("regression", X, Y, n_estimators=2)
    with pytest.raises(ValueError, match=r"kind .*'weight'"):
        model.importances("weight")
    with pytest.raises(ValueError, match="needs the rows X"):
        model.importances("shap")
    with pytest.raises(ValueError, match="tree must be a position from 0 to 1; found 2"):
        model.trees_to_dataframe(2)


@pytest.mark.parametrize("task", ["regression", "binary"])
@pytest.mark.skipif(
    "custom_values" not in signature(partial_dependence).parameters, reason="needs scikit-learn 1.7"
)
def test_scikit_learn_inspects_a_raw_frame(task):
    model = fitted(task, X, Y)
    predict = (
        model.predict if task == "regression" else lambda rows: model.predict_proba(rows)[:, 1]
    )
    days = pd.to_datetime(["2022-02-01", "2023-08-01"])
    for column, options in [
        ("income", {"custom_values": {"income": [-1.0, 1.0]}}),
        ("plan", {"categorical_features": ["plan"]}),
        ("shop", {"categorical_features": ["shop"]}),
        ("town", {"custom_values": {"town": TOWNS}}),
        ("joined", {"custom_values": {"joined": days}}),
    ]:
        found = partial_dependence(model, X, [column], **options)
        expected = [predict(X.assign(**{column: v})).mean() for v in found["grid_values"][0]]
        assert_allclose(found["average"][0], expected)
    y = Y if task == "regression" else model.predict(X)
    drops = permutation_importance(model, X, y, n_repeats=2, random_state=0).importances_mean
    assert set(X.columns[np.argsort(-drops)[:2]]) == {"income", "town"}
