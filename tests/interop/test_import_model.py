"""Each library is asked for its own predictions, which the imported model must give too."""

import json
import pickle
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import xgboost
from export_runs import run_c
from inside import adopt, model_of, table_of
from make_xgboost_files import table_for_xgboost
from numpy.testing import assert_allclose, assert_array_equal
from packaging.version import Version
from scipy import sparse, special
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import NotFittedError

import gbtrees
from gbtrees import import_model
from gbtrees.tasks.conventions import Conventions

RNG, N = np.random.default_rng(0), 3000
NUMBERS = pd.DataFrame(
    {"a": RNG.normal(size=N), "b c": RNG.normal(size=N).round(1), "full": RNG.random(N)}
)
NUMBERS.loc[RNG.random(N) < 0.1, ["a", "b c"]] = np.nan
SHOPS, TOWNS = RNG.integers(0, 400, N), RNG.integers(0, 9, N)
FRAME = NUMBERS.assign(
    shop=pd.Categorical(SHOPS * 7),
    town=pd.Categorical.from_codes(TOWNS - 1, list("hgfedcba")),
)
SIGNAL = NUMBERS.fillna(1).prod(axis=1) + np.sin(SHOPS) + TOWNS % 3 + RNG.normal(size=N) / 3
Y = SIGNAL.to_numpy()
TARGETS = {
    "amount": 1e6 + 1e4 * Y,
    "count": RNG.poisson(np.exp(Y / 2)),
    "flag": np.where(Y > 1, "yes", "no"),
    "class": np.array(["low", "mid", "high"])[np.digitize(Y, [0, 2])],
}


def lgb(kind, **settings):
    small = {"n_estimators": 25, "min_data_per_group": 3, "cat_smooth": 1, "min_child_samples": 5}
    return getattr(lightgbm, f"LGBM{kind}")(**small | settings, verbose=-1, n_jobs=1)


def xgb(kind, **settings):
    return getattr(xgboost, f"XGB{kind}")(
        **{"n_estimators": 25} | settings, enable_categorical=True, n_jobs=1
    )


def cat(kind, **settings):
    quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    return getattr(catboost, f"CatBoost{kind}")(iterations=25, **settings, **quiet)


def answers(model, X):
    return getattr(model, "predict_proba", model.predict)(X)


def hard_rows(X):
    """Blanks where training had none, and values that float32 cannot tell from training's."""
    rows = X[:600].copy()
    rows["b c"] *= 1 + 3e-8 * RNG.integers(-2, 3, len(rows))
    rows.loc[rows.index[::7], "full"] = np.nan
    return rows


def assert_same(ours, theirs, X):
    expected = answers(theirs, X)
    assert_allclose(answers(ours, X), expected, rtol=1e-5, atol=1e-5)
    assert_allclose(answers(ours, X[:3]), expected[:3], rtol=1e-5, atol=1e-5)


CODES = np.digitize(Y, [0, 2])
CASES = {
    "lightgbm": (lgb("Regressor"), FRAME, "amount"),
    "lightgbm, two classes": (lgb("Classifier", sigmoid=0.7, scale_pos_weight=2), FRAME, "flag"),
    "lightgbm, classes": (lgb("Classifier"), FRAME, "class"),
    "lightgbm, Tweedie": (lgb("Regressor", objective="tweedie"), FRAME, "count"),
    "lightgbm, Huber": (
        lgb("Regressor", objective="huber", monotone_constraints=[0, 0, 1]),
        NUMBERS,
        Y,
    ),
    "lightgbm, shares": (lgb("Regressor", objective="xentropy"), FRAME, special.expit(Y)),
    "lightgbm, forest": (
        lgb("Regressor", boosting_type="rf", subsample=0.5, subsample_freq=1),
        FRAME,
        Y,
    ),
    "lightgbm, zero as missing": (lgb("Regressor", zero_as_missing=True), FRAME, Y),
    "lightgbm, many thresholds": (lgb("Regressor", max_bin=2000, num_leaves=300), NUMBERS, Y),
    "lightgbm, ordered": (lgb("Regressor"), FRAME.assign(town=FRAME.town.cat.as_ordered()), Y),
    "xgboost": (xgb("Regressor"), FRAME, "amount"),
    "xgboost, two classes": (xgb("Classifier"), FRAME, Y > 1),
    "xgboost, classes": (xgb("Classifier"), FRAME, CODES),
    "xgboost, labels": (xgb("Classifier"), NUMBERS, np.c_[Y > 1, Y > 2].astype(int)),
    "xgboost, shares": (xgb("Regressor", objective="binary:logistic"), FRAME, special.expit(Y)),
    "xgboost, logistic labels": (xgb("Classifier", objective="reg:logistic"), NUMBERS, Y > 1),
    "lightgbm, a binary regressor": (lgb("Regressor", objective="binary"), NUMBERS, 1.0 * (Y > 1)),
    "xgboost, Poisson": (xgb("Regressor", objective="count:poisson"), FRAME, "count"),
    "xgboost, quantile": (
        xgb("Regressor", objective="reg:quantileerror", quantile_alpha=0.8),
        FRAME,
        Y,
    ),
    "xgboost, DART": (xgb("Regressor", booster="dart", rate_drop=0.3), FRAME, Y),
    "xgboost, pruned": (
        xgboost.XGBRegressor(n_estimators=9, tree_method="exact", gamma=5),
        NUMBERS,
        Y,
    ),
    "xgboost, a code for blanks": (xgb("Regressor", missing=0.3), NUMBERS, Y),
    "xgboost, vector leaves": (
        xgb("Regressor", multi_strategy="multi_output_tree"),
        NUMBERS,
        np.c_[Y, -(Y**2)],
    ),
    "catboost": (cat("Regressor", nan_mode="Max"), NUMBERS, "amount"),
    "catboost, two classes": (cat("Classifier", class_names=["yes", "no"]), NUMBERS, "flag"),
    "catboost, classes": (cat("Classifier", grow_policy="Depthwise"), NUMBERS, "class"),
    "catboost, Poisson": (cat("Regressor", loss_function="Poisson"), NUMBERS, "count"),
    "scikit-learn": (
        HistGradientBoostingRegressor(max_iter=25, loss="poisson"),
        FRAME.drop(columns="shop"),
        "count",
    ),
    "scikit-learn, classes": (
        HistGradientBoostingClassifier(max_iter=9),
        FRAME.drop(columns="shop"),
        "class",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_imported_model_predicts_the_same_saves_explains_and_learns(name, tmp_path):
    theirs, X, y = CASES[name]
    y = TARGETS[y] if isinstance(y, str) else y
    import_model(theirs.fit(X, y)).save(tmp_path / "m.gbt")
    ours, rows = gbtrees.load(tmp_path / "m.gbt"), hard_rows(X)
    if name == "catboost, two classes":
        assert_allclose(answers(ours, rows), answers(theirs, rows)[:, ::-1], atol=1e-5)
    else:
        assert_same(ours, theirs, rows)
    assert np.mean(ours.predict(rows) == theirs.predict(rows).squeeze()) > 0.99 or not hasattr(
        ours, "classes_"
    )
    shap, raw = ours.shap_values(rows[:20]), model_of(ours).raw(table_of(ours, rows[:20])).squeeze()
    assert_allclose(shap.base_values + shap.values.sum(axis=1), raw, rtol=1e-5, atol=1e-5)
    assert "imported" in ours._repr_html_()
    before, score = answers(ours, rows), ours.score(X, y)
    assert ours.partial_fit(X[:1000], y[:1000]).score(X, y) > score - 0.06
    assert (answers(ours, rows) != before).any()


@pytest.mark.parametrize("name", ["lightgbm", "lightgbm, zero as missing", "xgboost"])
def test_an_imported_model_exports(name):
    theirs, X, _ = CASES[name]
    ours = import_model(theirs.fit(X, Y), X)
    session = onnxruntime.InferenceSession(ours.to_onnx().SerializeToString())
    inputs = {c: X[[c]].to_numpy(float) for c in NUMBERS}
    inputs |= {c: np.array([[str(x)] for x in X[c].tolist()], object) for c in ("shop", "town")}
    assert_array_equal(session.run(None, inputs)[0][:, 0], ours.predict(X))


@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        ("lightgbm", "txt"),
        ("xgboost", "json"),
        ("xgboost", "ubj"),
        ("catboost", "cbm"),
        ("catboost", "json"),
    ],
)
def test_a_native_file_is_imported_and_a_cut_one_is_refused(name, suffix, tmp_path):
    theirs, X, _ = CASES[name]
    path, options = tmp_path / f"model.{suffix}", {"format": suffix} if name == "catboost" else {}
    getattr(theirs.fit(X, Y), "booster_", theirs).save_model(str(path), **options)
    assert_same(import_model(path), theirs, hard_rows(X))
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(ValueError, match="cut short"):
        import_model(path)


@pytest.mark.parametrize("theirs", [lgb("Regressor"), HistGradientBoostingRegressor(max_iter=9)])
def test_an_unseen_level_goes_where_its_library_sends_it(theirs):
    X = FRAME.drop(columns="shop")
    rows = X[:50].assign(town=pd.Categorical(["new", "a"] * 25))
    assert_same(import_model(theirs.fit(X, Y)), theirs, rows)


def test_categories_held_as_numbers_in_an_array():
    X = np.c_[TOWNS, NUMBERS]
    rows = np.r_[X[:99], [[77, 0, 0, 0], [np.nan, 0, 0, 0]]]
    for theirs in (
        lgb("Regressor").fit(X, Y, categorical_feature=[0]),
        xgb("Regressor", feature_types=list("cqqq")).fit(X, Y),
    ):
        assert_same(import_model(theirs), theirs, rows)


@pytest.mark.parametrize("theirs", [lgb("Regressor"), xgb("Regressor")])
def test_an_absent_entry_means_what_it_does_in_its_library(theirs):
    X = sparse.random(N, 6, 0.3, "csr", random_state=0)
    ours = import_model(theirs.fit(X, X @ np.arange(6) + (X[:, 0].toarray()[:, 0] == 0)))
    assert_same(ours, theirs, X)
    assert_same(ours, theirs, X.toarray())


def test_early_stopping_counts_as_it_does_in_its_library():
    stop = {"eval_set": [(NUMBERS[2000:], Y[2000:])], "verbose": False}
    theirs = xgb("Regressor", early_stopping_rounds=9).fit(NUMBERS[:2000], Y[:2000], **stop)
    assert_same(ours := import_model(theirs), theirs, NUMBERS)
    assert ours.n_trees_ < import_model(theirs.get_booster()).n_trees_


def test_a_ranker_is_a_ranker():
    theirs = lgb("Ranker").fit(FRAME, CODES, group=[30] * 100)
    ours = import_model(theirs)
    assert isinstance(ours, gbtrees.GBTreesRanker)
    assert_same(ours, theirs, FRAME)


KEEPS_WHOLE_LEVELS = Version(xgboost.__version__) >= Version("3.5")


@pytest.mark.skipif(not KEEPS_WHOLE_LEVELS, reason="this XGBoost cuts them short")
def test_xgboosts_levels_that_are_not_ascii_are_read():
    X = FRAME.assign(town=FRAME.town.cat.rename_categories(lambda name: f"{name}é"))
    theirs = xgb("Regressor").fit(X, Y)
    assert_allclose(import_model(theirs).predict(X), theirs.predict(X), atol=1e-5)


@pytest.mark.skipif(KEEPS_WHOLE_LEVELS, reason="this XGBoost keeps them whole")
def test_levels_that_xgboost_cuts_short_are_asked_for():
    X = FRAME.assign(town=FRAME.town.cat.rename_categories(lambda name: f"{name}é"))
    theirs = xgb("Regressor").fit(X, Y)
    with pytest.raises(ValueError, match=r"import_model\(model, X\)"):
        import_model(theirs)
    # Given the frame, XGBoost itself confuses such levels. The codes are what it was trained on.
    codes = np.c_[NUMBERS, X.shop.cat.codes, np.where(TOWNS, TOWNS - 1, np.nan)]
    assert_allclose(import_model(theirs, X[:5]).predict(X), theirs.predict(codes), atol=1e-5)


def test_an_imported_model_follows_a_shift_and_knows_drift_from_given_rows():
    ours = import_model(lgb("Regressor").fit(FRAME, Y), FRAME)
    later = Y + 2 * (TOWNS % 3 == 0)
    before = ours.score(FRAME[2000:], later[2000:])
    for rows in np.array_split(np.arange(2000), 10):
        ours.partial_fit(FRAME.iloc[rows], later[rows])
    assert ours.score(FRAME[2000:], later[2000:]) > max(before + 0.3, 0.6)
    assert ours.drift(FRAME.assign(a=FRAME.a + 1)).index[0] == "a"
    with pytest.raises(ValueError, match="reference"):
        import_model(lgb("Regressor").fit(FRAME, Y)).drift(FRAME)


@pytest.mark.parametrize(
    ("theirs", "y", "cause"),
    [
        (lgb("Regressor", linear_tree=True), Y, "linear_tree"),
        (lgb("Regressor", reg_sqrt=True), Y, "reg_sqrt"),
        (lgb("Classifier", objective="multiclassova"), CODES, "multiclassova"),
        (lgb("Regressor", objective=lambda y, p: (p - y, p * 0 + 1)), Y, "custom"),
        (xgboost.XGBRegressor(booster="gblinear"), Y, "gblinear"),
        (xgb("Regressor", objective="survival:cox"), Y, "survival:cox"),
        (
            xgb("Regressor", objective="reg:quantileerror", quantile_alpha=[0.1, 0.9]),
            Y,
            "quantiles",
        ),
        (xgb("Regressor", objective="binary:logitraw"), Y > 1, "logitraw"),
        (xgb("Regressor", objective="multi:softprob", num_class=3), CODES, "regressor"),
        (lgb("Regressor", objective="multiclass", num_class=3), CODES, "regressor"),
        (xgb("Classifier", objective="reg:squarederror"), Y > 1, "classifier"),
        (cat("Regressor", cat_features=[1]), Y, "categorical"),
    ],
)
def test_what_cannot_be_imported_exactly_is_refused_by_name(theirs, y, cause):
    X = pd.DataFrame({"x": NUMBERS.full, "town": TOWNS})
    with pytest.raises(ValueError, match=f"cannot be imported exactly.*{cause}"):
        import_model(theirs.fit(X, y))


def test_a_loss_that_we_lack_is_named():
    theirs = lgb("Regressor", objective="fair").fit(NUMBERS, Y)
    with pytest.warns(UserWarning, match="'fair'.*absolute_error"):
        assert_same(import_model(theirs), theirs, NUMBERS)


def test_other_things_are_refused(tmp_path):
    (tmp_path / "m.pkl").write_bytes(pickle.dumps(1))
    with pytest.raises(ValueError, match="pickle"):
        import_model(tmp_path / "m.pkl")
    with pytest.raises(TypeError, match="found dict"):
        import_model({})
    with pytest.raises(NotFittedError):
        import_model(lgb("Regressor"))


def reloaded(model, folder):
    model.save(folder / "m.gbt")
    return gbtrees.load(folder / "m.gbt")


@pytest.mark.parametrize("name", ["xgboost, Poisson", "xgboost, two classes", "xgboost, classes"])
def test_an_offset_replaces_xgboosts_base_score_as_its_margin_does(name, tmp_path):
    theirs, _, y = CASES[name]
    y = TARGETS[y] if isinstance(y, str) else y
    margin = RNG.normal(size=(N, 3) if name.endswith(", classes") else N) / 2
    ours = reloaded(import_model(theirs.fit(NUMBERS, y, base_margin=margin)), tmp_path)
    method = "predict_proba" if hasattr(ours, "classes_") else "predict"
    expected = getattr(theirs, method)(NUMBERS, base_margin=margin)
    assert_allclose(getattr(ours, method)(NUMBERS, offset=margin), expected, rtol=1e-4)
    rows = NUMBERS.join(pd.DataFrame(margin).add_prefix("offset_"))[:50]
    assert_allclose(run_c(ours, rows, offset=True)[1].squeeze(), expected[:50], rtol=1e-4)
    assert_same(ours, theirs, NUMBERS)
    plain = import_model(theirs)
    task = model_of(plain).task
    adopt(plain, model_of(plain).with_same_splits(task=task._replace(conventions=Conventions())))
    plain.partial_fit(NUMBERS, y, offset=margin - task.conventions.replaced_base)
    assert_same(ours.partial_fit(NUMBERS, y, offset=margin), plain, NUMBERS)


@pytest.mark.parametrize("names", [["no", "yes"], ["yes", "no"]])
def test_catboosts_own_threshold_decides_the_labels(names, tmp_path):
    theirs = cat("Classifier", class_names=names).fit(NUMBERS, TARGETS["flag"])
    theirs.set_probability_threshold(0.4)
    ours = reloaded(import_model(theirs), tmp_path)
    expected = theirs.predict(NUMBERS)
    assert (expected != ours.classes_[ours.predict_proba(NUMBERS).argmax(axis=1)]).any()
    assert_array_equal(ours.predict(NUMBERS), expected)
    assert_array_equal(ours.classes_[run_c(ours, NUMBERS)[0]], expected)
    ours.set_params(warm_start=True, n_estimators=26).fit(NUMBERS, TARGETS["flag"])
    assert np.mean(ours.predict(NUMBERS) == expected) > 0.95


@pytest.mark.parametrize(
    ("theirs", "X"),
    [
        (lgb("Regressor"), FRAME),
        (lgb("Regressor"), CASES["lightgbm, ordered"][1]),
        (xgb("Regressor"), FRAME),
        (xgb("Regressor", missing=-1), FRAME),
    ],
)
def test_an_array_holds_the_codes_of_a_frames_categories(theirs, X, tmp_path):
    ours = reloaded(import_model(theirs.fit(X, Y), X), tmp_path)
    codes = np.c_[NUMBERS, X.shop.cat.codes, X.town.cat.codes][:300]
    codes[:3, 4] = [np.nan, 77, 2.5]
    expected = getattr(theirs, "booster_", theirs).predict(codes)
    for rows in (codes, codes.tolist(), codes.astype(object)):
        assert_allclose(ours.predict(rows), expected, atol=1e-5)
    levels = [column.levels for column in model_of(ours).schema.columns]
    ours.partial_fit(codes, Y[:300])
    assert [column.levels for column in model_of(ours).schema.columns] == levels


def test_lightgbm_rounds_an_array_of_integers_to_float32():
    X = 2**27 + 32 * RNG.integers(0, 50, (N, 1))
    theirs = lgb("Regressor").fit(X, np.sin(X[:, 0]))
    assert_same(import_model(theirs), theirs, 2**27 + np.arange(1600)[:, None])


def test_long_codes_become_no_more_levels_than_there_are():
    X = np.c_[NUMBERS.full, 1_000_000 + 9_973 * TOWNS]
    theirs = lgb("Regressor", n_estimators=2).fit(X, Y, categorical_feature=[1])
    ours = import_model(theirs)
    assert len(model_of(ours).schema.columns[1].levels) == 9
    assert_same(ours, theirs, np.r_[X[:99], [[0.5, 17]]])


@pytest.mark.parametrize("name", ["1.7.6.json", "1.7.6.ubj", "3.5.0.json", "3.5.0.ubj"])
def test_files_of_other_releases_of_xgboost_give_what_those_predicted(name):
    folder = Path(__file__).parent / "xgboost_files"
    X = table_for_xgboost()[0]
    expected = json.loads((folder / f"{name[:5]}.predictions.json").read_text())
    ours = import_model(folder / name, X if name < "2" else None)
    assert_allclose(ours.predict_proba(X[:10]), expected, atol=1e-6)


@pytest.mark.parametrize("form", ["numbers", "sparse", "category"])
@pytest.mark.parametrize("way", ["warm start", "new trees"])
def test_further_trees_split_where_the_imported_ones_never_did(form, way):
    rng = np.random.default_rng(0)
    X = rng.integers(1, 6, size=(1000, 8)) * (rng.random((1000, 8)) < [1, 1, *[0.01] * 6])
    old = X[:, 0] > 3
    new = old + 5.0 * (X[:, 1] % 2)
    X = X.astype(float)
    if form == "sparse":
        X = sparse.csr_array(sparse.hstack([sparse.csr_array(X), sparse.csr_array((1000, 200))]))
    if form == "category":
        X = pd.DataFrame({"a": X[:, 0], "b": pd.Categorical(X[:, 1].astype(int))})
    model = import_model(lgb("Regressor", num_leaves=2).fit(X, old))
    if way == "warm start":
        model.set_params(warm_start=True, n_estimators=400).fit(X, new)
    else:
        model.partial_fit(X, new, n_new_trees=400)
    assert pickle.loads(pickle.dumps(model)).score(X, new) > 0.9
