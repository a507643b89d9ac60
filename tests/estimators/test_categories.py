"""Splits on sets of levels, statistics of residuals, ordered categories and their importances."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from inside import blocks_of, model_of
from numpy.testing import assert_allclose, assert_array_equal

import gbtrees
from gbtrees import GBTreesClassifier, GBTreesRegressor
from gbtrees.features.kinds.statistic import Statistics
from gbtrees.ops.trees.ensemble import has_sets
from gbtrees.training import recipe

RNG, N = np.random.default_rng(0), 9000
SHOP, PRICE = RNG.integers(0, 300, N), RNG.normal(size=N)
FRAME = pd.DataFrame({"shop": [f"s{i}" if i else None for i in SHOP], "price": PRICE})
SLOPES = RNG.choice([-1, 1], 300)[SHOP]
Y = SLOPES * np.sign(PRICE) + 0.2 * RNG.normal(size=N)  # every shop has the same mean
OLD, NEW = slice(8000), slice(8000, None)


def trees_of(model):
    return model_of(model).trees


@pytest.fixture(scope="module")
def model():
    return GBTreesRegressor(n_estimators=60, n_bags=2).fit(FRAME[OLD], Y[OLD])


@pytest.mark.parametrize("policy", ["depthwise", "leafwise", "oblivious"])
def test_levels_with_equal_means_are_told_apart(policy):
    settings = {"preset": "plain", "grow_policy": policy, "min_samples_leaf": 9}
    one = GBTreesRegressor(**settings, n_jobs=1).fit(FRAME[OLD], Y[OLD])
    assert one.score(FRAME[NEW], Y[NEW]) > 0.9
    assert one.trees_to_dataframe().cover.min() >= 9
    assert_array_equal(
        GBTreesRegressor(**settings, n_jobs=3).fit(FRAME[OLD], Y[OLD]).predict(FRAME),
        one.predict(FRAME),
    )


def test_noise_seldom_wins_a_set():
    model = GBTreesRegressor(preset="plain", n_estimators=20, max_depth=3).fit(
        FRAME, PRICE + RNG.normal(size=N)
    )
    gains = model_of(model).gains
    assert gains[has_sets(trees_of(model).nodes)].sum() < 0.05 * gains.sum()


def test_every_walker_takes_the_same_way(model, tmp_path):
    rows = pd.concat([FRAME[NEW][:300], pd.DataFrame({"shop": ["new"], "price": [1.0]})])
    expected = model.predict(rows)
    assert has_sets(trees_of(model).nodes).any()
    assert_array_equal([model.predict(row)[0] for row in rows.to_dict("records")], expected)
    assert_array_equal([*model.staged_predict(rows)][-1], expected)
    model.save(tmp_path / "m.gbt")
    assert_array_equal(gbtrees.load(tmp_path / "m.gbt").predict(rows), expected)
    assert_allclose(
        gbtrees.load(tmp_path / "m.gbt").set_params(backend="jax").predict(rows),
        expected,
        atol=1e-5,
    )
    shap = model.shap_values(rows)
    assert_allclose(shap.base_values + shap.values.sum(axis=1), expected, atol=1e-5)
    inputs = {
        "shop": rows[["shop"]].fillna("").to_numpy(object),
        "price": rows[["price"]].to_numpy(),
    }
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    assert_array_equal(session.run(None, inputs)[0][:, 0], expected)


def test_the_tree_table_lists_the_levels_that_go_left(model):
    table, rows = model.trees_to_dataframe(3), FRAME[:60]
    assert (table.feature == "shop").any()
    for row, leaf in zip(rows.itertuples(), model.apply(rows)[:, 3], strict=True):
        node = table.iloc[0]
        while node.left >= 0:
            level = row.shop if isinstance(row.shop, str) else None
            is_left = (
                level in node.levels if node.feature == "shop" else row.price <= node.threshold
            )
            node = table.iloc[node.left if is_left else node.right]
        assert node.node == leaf


def test_jax_grows_the_same_sets():
    settings = {"preset": "plain", "n_estimators": 5}
    ours, theirs = (GBTreesRegressor(**settings, backend=b).fit(FRAME, Y) for b in ("numba", "jax"))
    assert has_sets(trees_of(theirs).nodes).any()
    assert np.median(abs(ours.predict(FRAME) - theirs.predict(FRAME))) < 1e-3


def test_sets_outlast_new_levels_more_trees_and_compression(model, tmp_path):
    model.save(tmp_path / "m.gbt")
    model, more = gbtrees.load(tmp_path / "m.gbt"), FRAME[:90].assign(shop="a new one")
    model.partial_fit(
        pd.concat([more, FRAME[:900]]), np.r_[np.full(90, 3.0), Y[:900]], n_new_trees=2
    )
    assert model.predict(more).mean() > 2.5 and model.score(FRAME[NEW], Y[NEW]) > 0.85
    assert model.compress(FRAME[OLD], Y[OLD], size=0.6).score(FRAME[NEW], Y[NEW]) > 0.8


def test_a_levels_statistic_is_what_the_offset_and_the_other_columns_leave():
    random, region = np.random.default_rng(1), np.arange(4000) % 400
    own, usual = random.normal(size=(2, 400))
    size, offset = usual[region] + random.normal(size=4000), random.normal(size=400)[region]
    X = pd.DataFrame({"region": pd.Categorical(region), "size": size})
    y = random.poisson(np.exp(2 + 0.4 * own[region] + size / 2 + offset))
    fitted = GBTreesRegressor(loss="poisson", preset="plain", n_estimators=1).fit(
        X, y, offset=offset
    )
    order = np.array(model_of(fitted).features.schema.columns[0].levels, int)
    raw, left = (
        np.corrcoef(e.statistics[1, 1:-1], own[order])[0, 1]
        for e in blocks_of(model_of(fitted).features, Statistics)
    )
    assert raw < 0.4 and left > 0.8


@pytest.mark.parametrize(("noise", "least", "most"), [(0.01, 0, 0.02), (2, 2.5, 6)])
def test_smoothing_is_the_noise_over_the_spread_of_the_levels(noise, least, most):
    y = RNG.normal(size=300)[SHOP] + noise * RNG.normal(size=N)
    fitted = GBTreesRegressor(preset="plain", n_estimators=1).fit(FRAME[["shop"]], y)
    assert least < blocks_of(model_of(fitted).features, Statistics)[0].prior_weight < most


def test_a_level_fixes_one_of_many_classes():
    product = np.arange(1400) % 140
    X, y = pd.DataFrame({"product": pd.Categorical(product)}), product // 2
    assert GBTreesClassifier(n_bags=1, n_estimators=40).fit(X, y).score(X, y) > 0.97


def test_a_random_code_does_not_outrank_a_real_flag(tmp_path):
    X = pd.DataFrame({"flag": RNG.random(3000) < 0.15, "code": FRAME.shop[:3000]})
    GBTreesClassifier().fit(X, RNG.random(3000) < np.where(X.flag, 0.5, 0.25)).save(
        tmp_path / "m.gbt"
    )
    assert gbtrees.load(tmp_path / "m.gbt").feature_importances_[0] > 0.7


GRADES = pd.CategoricalDtype([f"grade {i}" for i in range(12)], ordered=True)


def graded(codes):
    return pd.DataFrame({"grade": pd.Categorical.from_codes(codes, dtype=GRADES)})


def test_an_ordered_level_without_rows_lies_between_its_neighbours(tmp_path):
    codes = RNG.choice([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11], 900)
    GBTreesRegressor().fit(graded(codes), 10.0 * codes).save(tmp_path / "m.gbt")
    model = gbtrees.load(tmp_path / "m.gbt")
    assert 91 < model.predict({"grade": "grade 10"})[0] < 109
    assert model.trees_to_dataframe(0).condition[0].startswith("grade ≤ grade ")
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    found = session.run(None, {"grade": np.array(GRADES.categories, object)[:, None]})[0][:, 0]
    assert_array_equal(found, model.predict(graded(range(12))))


def test_an_ordered_category_stays_monotone_in_a_stream():
    codes = RNG.integers(0, 12, 900)
    y = codes + 3 * np.sin(codes)
    model = GBTreesRegressor(monotonic_cst={"grade": 1}, n_bags=2).fit(graded(codes), y)
    for _ in range(2):
        found = model.predict(graded(range(12)))
        assert np.diff(found).min() >= 0 and found[-1] > found[0] + 5
        model.partial_fit(graded(codes), y)


def test_the_data_of_a_large_table_sets_the_size_of_the_trees(monkeypatch):
    monkeypatch.setattr(recipe, "_FEWEST_FOR_LARGE_TREES", 1000)
    X = RNG.integers(0, 4, (N, 5))
    tangled = RNG.normal(size=(4,) * 5)[tuple(X.T)]
    policies = [
        GBTreesRegressor(n_estimators=3, derived_features=False).fit(X, y).params_["grow_policy"]
        for y in (tangled, X[:, 0] + 3 * RNG.normal(size=N))
    ]
    assert policies == ["leafwise", "mixed"]


def test_a_new_level_cannot_enter_an_order_that_is_held_monotone():
    def grades(*levels):
        return pd.DataFrame({"grade": pd.Categorical(levels * 50, levels, ordered=True)})

    model = GBTreesRegressor(preset="plain", n_estimators=5, monotonic_cst={"grade": 1})
    before = model_of(model.fit(grades("low", "high"), [0, 1] * 50))
    with pytest.raises(ValueError, match="'top' has no place in the order"):
        model.partial_fit(grades("low", "high", "top"), [0, 1, -5] * 50)
    assert model_of(model) is before
