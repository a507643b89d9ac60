"""A new customer gets what the other columns say, and a known one its history."""

import numpy as np
import pandas as pd
import pytest
from inside import assert_same_model, blocks_of, model_of
from numpy.testing import assert_array_equal
from sample_tasks import task
from samples import estimator_for, rmse
from scipy.special import expit
from sklearn.metrics import log_loss

import gbtrees
from gbtrees import GBTreesRanker
from gbtrees.features.kinds.codes import CodeTables

QUICK = {"preset": "auto", "n_bags": 2, "n_estimators": 150, "learning_rate": 0.15}


def subscriptions(seed, n_customers=900, most_months=15):
    """A customer has a row for each month until they leave, so few rows mean that they left."""
    rng = np.random.default_rng(seed)
    rows = []
    for customer in rng.integers(2**40, size=n_customers):
        for _ in range(rng.integers(1, most_months)):
            complaints = rng.normal()
            has_left = rng.random() < expit(complaints - np.log(most_months))
            rows.append((f"{customer:x}", complaints, has_left))
            if has_left:
                break
    X = pd.DataFrame(rows, columns=["customer", "complaints", "left"])
    return X, X.pop("left").to_numpy()


def sales(n_items=300, n_rows=3000):
    """Each item, which has a whole number for a name, sells at a level of its own."""
    rng = np.random.default_rng(0)
    item = rng.integers(n_items, size=n_rows)
    numbers = rng.choice(10**6, n_items, replace=False)
    X = pd.DataFrame({"item": numbers[item], "discount": rng.normal(size=n_rows)})
    return X, 2 * rng.normal(size=n_items)[item] + X["discount"] + 0.3 * rng.normal(size=n_rows)


@pytest.mark.parametrize(("n_customers", "most_months"), [(900, 15), (80, 15), (300, 90)])
def test_new_customers_get_an_ordinary_risk(n_customers, most_months):
    model = estimator_for("binary", **QUICK).fit(*subscriptions(0, n_customers, most_months))
    X, y = subscriptions(1, most_months=most_months)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(y.mean(), rel=0.5)


def test_a_column_of_the_groups_does_not_spoil_new_groups():
    X, y = subscriptions(0)
    new, truth = subscriptions(1)

    def loss_with(columns):
        model = estimator_for("binary", **QUICK).fit(X[columns], y, groups=X["customer"])
        return log_loss(truth, model.predict_proba(new))

    assert loss_with(["customer", "complaints"]) < 1.03 * loss_with(["complaints"])


@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.parametrize("dtype", [int, "category"])
def test_a_known_item_gets_its_history(dtype, has_groups):
    X, y = sales()
    X = X.astype({"item": dtype})
    groups = X["item"][:2400] if has_groups else None
    model = estimator_for(**QUICK).fit(X[:2400], y[:2400], groups=groups)
    assert rmse(model.predict(X[2400:]), y[2400:]) < 0.8  # 2 without the item


def test_a_category_that_many_groups_share_is_not_hidden():
    patient = np.arange(2000) // 20
    X = pd.DataFrame({"clinic": pd.Categorical(patient % 15)})
    y = np.random.default_rng(0).normal(size=15)[patient % 15]
    assert estimator_for(**QUICK).fit(X, y, groups=patient).score(X, y) > 0.99


def test_a_new_item_does_not_get_the_history_of_the_next_number():
    X, y = sales()
    model = estimator_for(**QUICK).fit(X, y)
    known = pd.DataFrame({"item": X["item"].unique(), "discount": 0.0})
    new = known.assign(item=known["item"] + 1)
    assert model.predict(new).std() < 0.3 * model.predict(known).std()


def test_whole_numbers_on_a_scale_are_not_codes():
    rng = np.random.default_rng(0)
    age = rng.integers(18, 90, (2000, 1))
    model = estimator_for(**QUICK).fit(age, np.sin(age[:, 0] / 8) + 0.1 * rng.normal(size=2000))
    assert not blocks_of(model_of(model).features, CodeTables)


def test_a_name_is_not_memorised_by_its_text_score():
    def firms(seed):
        rng = np.random.default_rng(seed)
        trade = rng.integers(3, size=300)
        stems = ["".join(rng.choice(list("abcdefgilmnorstu"), 7)) for _ in trade]
        names = np.char.add(stems, np.array([" Bank", " Mills", " Air"])[trade])
        firm = np.arange(300).repeat(4)
        X = pd.DataFrame({"name": names[firm], "trade": trade[firm], "debt": rng.normal(size=1200)})
        return X, X["trade"] + X["debt"] + rng.normal(size=300)[firm]

    X, y = firms(0)
    new, truth = firms(1)
    named = estimator_for(text_features=["name"], **QUICK).fit(X, y)
    bare = estimator_for(**QUICK).fit(X[["trade", "debt"]], y)
    assert rmse(named.predict(new), truth) < 1.1 * rmse(bare.predict(new), truth)


@pytest.mark.parametrize("layout", ["PT-{:05d}", "case {}", "2024/{}/a"])
def test_ids_that_were_given_out_class_by_class_are_not_learned(layout):
    rng = np.random.default_rng(0)
    marker = rng.normal(size=1200)
    y = marker + 0.5 * rng.normal(size=1200) > 0
    order = np.r_[np.argsort(y[:600]), 600:1200]
    X = pd.DataFrame({"marker": marker[order], "id": map(layout.format, range(1200))})
    model = estimator_for("binary", **QUICK).fit(X[:600], y[order][:600])
    assert model.score(X[600:], y[order][600:]) > 0.8


def test_measurements_in_a_text_are_not_taken_for_a_counter():
    rng = np.random.default_rng(0)
    north, east = rng.uniform(40, 60, (2, 800))
    X = pd.DataFrame({"place": map("N{:.4f}/E{:.4f}".format, north, east)})
    X["other"] = rng.normal(size=800)
    assert estimator_for(**QUICK).fit(X[:600], north[:600]).score(X[600:], north[600:]) > 0.9


def test_ids_that_repeat_later_in_a_stream_are_learned():
    X, y = sales(n_items=200, n_rows=4000)
    X["item"] = X["item"].map("k{:x}".format)
    first = X.drop_duplicates("item").index[:30]
    model = gbtrees.GBTreesRegressor(n_jobs=1).partial_fit(X.loc[first], y[first])
    for start in range(0, 3500, 500):
        model.partial_fit(X[start : start + 500], y[start : start + 500])
    assert rmse(model.predict(X[3500:]), y[3500:]) < 1.2
    assert len(model.predict(X[["discount"]])) == len(X)  # as it could after the first batch


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("has_groups", [False, True])
def test_a_warm_start_trains_on_the_same_rows_as_new(has_groups):
    X, y = sales()
    groups = X["item"] if has_groups else None
    options = {"preset": "auto", "n_bags": 2, "learning_rate": 0.1, "warm_start": True}
    model = estimator_for(n_estimators=4, **options).fit(X, y, groups=groups)
    model.set_params(n_estimators=8).fit(X, y, groups=groups)
    assert_same_model(model, estimator_for(n_estimators=8, **options).fit(X, y, groups=groups))


@pytest.mark.parametrize("kind", ["squared_error", "multiclass", "cox"])
def test_group_column_stands_for_groups(kind, tmp_path):
    model, X, y, more = task(kind, preset="auto")
    groups = np.arange(len(X)) // 5
    expected = model.fit(X, y, groups=groups, **more).predict(X)
    model.set_params(group_column="patient").fit(X.assign(patient=groups), y, **more)
    model.save(tmp_path / "model.gbt")
    assert_array_equal(model.predict(X.assign(patient=groups)), expected)
    assert_array_equal(gbtrees.load_predictor(tmp_path / "model.gbt").predict(X), expected)


def test_cross_fit_keeps_a_group_column_together():
    X, y = sales()
    model = estimator_for(group_column="item")
    expected = gbtrees.cross_fit(estimator_for(), X[["discount"]], y, groups=X["item"]).scores
    assert_array_equal(gbtrees.cross_fit(model, X, y).scores, expected)


def test_a_ranker_with_nothing_to_compare_is_refused():
    grade = np.arange(100) % 4
    with pytest.raises(ValueError, match="nothing to rank"):
        GBTreesRanker().fit(np.arange(100.0)[:, None], grade, groups=grade)
