"""Offsets, groups, wide and censored targets, and updates mean the same however they arrive."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from inside import assert_same_model
from numpy.testing import assert_allclose, assert_array_equal
from sample_tasks import KINDS, task
from samples import numbers, raw, weights_for
from scipy import sparse
from sklearn.base import clone

from gbtrees import GBTreesRegressor

N = 150
ROWS = np.arange(N)
VECTORS = {
    "list": lambda a: a.tolist(),
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "read-only view": lambda a: np.broadcast_to(np.repeat(a, 2, axis=0)[::2], a.shape),
    "float32": lambda a: np.asfortranarray(a, np.float32),
    "object": lambda a: a.astype(object),
    "masked": np.ma.array,
    "pandas": lambda a: (pd.DataFrame if a.ndim > 1 else pd.Series)(a, index=-ROWS),
    "nullable": lambda a: (pd.DataFrame if a.ndim > 1 else pd.Series)(a).convert_dtypes(),
    "polars": lambda a: pl.DataFrame(a) if a.ndim > 1 else pl.Series(a),
    "arrow": lambda a: pa.table([*a.T], names=["a", "b"]) if a.ndim > 1 else pa.array(a),
}


def small(kind, **options):
    return task(kind, N, **{"n_estimators": 3} | options)


def lifetime(model, X, y, **more):
    """Predictions after `fit`, `partial_fit` and `compress`, with the scores."""
    model, stages = clone(model), []
    scored = {k: v for k, v in more.items() if k != "groups" or hasattr(model, "ndcg_at")}
    for step in (model.fit, model.partial_fit, model.compress):
        step(X, y, **more)
        method = getattr(model, "decision_function", model.predict)
        stages.append(np.append(method(X, offset=more.get("offset")), model.score(X, y, **scored)))
    return np.array(stages)


@pytest.mark.parametrize("kind", ["poisson", "targets", "binary", "multilabel", "ranking", "aft"])
def test_per_row_arguments_mean_the_same_in_any_container(kind):
    model, X, y, _ = small(kind)
    y = np.c_[y["event"], y["time"]] if kind == "aft" else y
    y = np.ceil(y * 4) / 4 if y.dtype.kind == "f" else y  # so that float32 holds it
    more = {"offset": ROWS % 5 / 4, "sample_weight": 1 + ROWS % 3, "groups": ROWS // 10}
    expected = lifetime(model, X, y, **more)
    for name, form in VECTORS.items():
        found = lifetime(model, X, form(y), **{k: form(v) for k, v in more.items()})
        assert_array_equal(found[:, :-1], expected[:, :-1], err_msg=name)
        assert_allclose(found[:, -1], expected[:, -1], rtol=1e-5, err_msg=name)


def test_queries_mean_the_same_in_any_coding():
    model, X, y, _ = small("ranking", early_stopping=True)
    ids = ROWS % 15
    text, days = np.array([f"q{i:02}" for i in ids]), np.datetime64("2020-01-01") + ids
    codings = [ids + 2**62, text, text.astype("S"), days, days.astype("M8[ns]"), pl.Series(text)]
    codings.append(pd.Categorical(text, ["unused", *sorted(set(text), reverse=True)]))
    expected = lifetime(model, X, y, groups=ids)
    for groups in codings:
        assert_array_equal(lifetime(model, X, y, groups=groups), expected)


def test_a_group_column_may_sit_in_any_table():
    (model, _, y, _), X = small("ranking"), np.c_[ROWS % 15, numbers(N, 3)[0]]
    expected = lifetime(model, X[:, 1:], y, groups=X[:, 0])
    frame = pd.DataFrame(X, columns=[*"qabc"])
    named = [frame, pl.DataFrame(frame), pa.table(frame), frame.to_records(index=False)]
    named.append(frame.to_dict("records"))
    unnamed = [X.tolist(), X.astype(">f8"), sparse.coo_array(X), sparse.csr_matrix(X)]
    unnamed += [X.view(np.matrix), np.ma.array(X), pd.DataFrame(X)]
    for column, tables in (("q", named), (0, named + unnamed)):
        for table in tables:
            found = lifetime(model.set_params(group_column=column), table, y)
            assert_array_equal(found, expected, err_msg=str(type(table)))


def test_new_levels_are_learned_alike_in_any_coding_and_time_unit():
    model, X, y, _ = small("squared_error")
    model.fit(X, y)
    batch = X.replace("oslo", "agra").assign(plan=np.where(ROWS % 3, X["plan"], "None"))
    backwards = {
        c: pd.CategoricalDtype(sorted(batch[c].dropna().unique())[::-1])
        for c in X[["town", "plan"]]
    }
    forms = [batch.astype(backwards), batch.astype({"joined": "M8[s]"}), batch.iloc[:, ::-1]]
    forms += [pl.DataFrame(batch), pa.table(batch), batch.to_dict("records")]
    expected = copy.copy(model).partial_fit(batch, y)
    for form in forms:
        assert_same_model(copy.copy(model).partial_fit(form, y), expected)


@pytest.mark.parametrize("factor", [2.0**-200, 2.0**200])
@pytest.mark.parametrize("kind", ["huber", "quantiles", "targets", "gamma", "tweedie", "aft"])
def test_updates_follow_the_scale_of_the_target(kind, factor):
    model, X, y, _ = small(kind)
    y, scaled = (np.c_[y["event"], y["time"] * f] if kind == "aft" else y * f for f in (1, factor))
    found, expected = lifetime(model, X, scaled), lifetime(model, X, y)
    assert_allclose(found[:, :-1] / factor, expected[:, :-1], rtol=1e-3, atol=1e-3)


def predictions_by_own_huber(factor, shift):
    def huber(y, raw):
        return (raw - y).clip(-factor, factor), 1 / np.maximum(abs(raw - y) / factor, 1)

    _, X, y, _ = small("squared_error")
    model = GBTreesRegressor(loss=huber, preset="plain", n_estimators=3, max_depth=2)
    return (model.fit(X, y * factor + shift).predict(X) - shift) / factor


@pytest.mark.parametrize("units", [(1e-40, 0), (1e40, 0), (1, 1e11)], ids=str)
def test_a_users_loss_follows_the_scale_and_offset_of_the_target(units):
    assert_allclose(predictions_by_own_huber(*units), predictions_by_own_huber(1, 0), atol=0.01)


@pytest.mark.parametrize("shift", [-500, 5000])
@pytest.mark.parametrize("kind", ["poisson", "binary", "aft", "cox", "ranking"])
def test_a_constant_added_to_the_offsets_changes_nothing(kind, shift):
    model, X, y, more = small(kind, max_depth=2)
    results = []
    for offset in (ROWS % 5 / 4, ROWS % 5 / 4 + shift):
        model.fit(X, y, offset=offset, **more)
        results.append([model.score(X, y, offset=offset, **more)])
        if kind in ("aft", "cox"):
            results[-1] += [*model.predict_survival(X, [1, 2], offset=offset).ravel()]
    assert_allclose(*results, atol=5e-3)


@pytest.mark.parametrize("kind", ["targets", "multilabel"])
def test_a_targets_columns_are_matched_by_their_names(kind):
    model, X, y, _ = small(kind)
    named = pd.DataFrame(y, columns=["a", "b"])
    results = []
    for later in (named[["b", "a"]], y):
        model = pickle.loads(pickle.dumps(clone(model).fit(X, named, X_val=X, y_val=later)))
        results.append([model.history_["validation"], model.score(X, later)])
        results[-1] += [model.partial_fit(X, later).compress(X, later).predict(X)]
    np.testing.assert_equal(*results)


def test_an_offset_that_would_drown_the_errors_of_a_users_loss_is_refused():
    model, X, y, _ = small("own regression")
    offset = 1e9 * np.cos(ROWS)
    for method in (model.fit(X, y).partial_fit, model.fit):
        with pytest.raises(ValueError, match=r"offset reaches 1e\+09"):
            method(X, y + offset, offset=offset)
    model.set_params(max_depth=2)
    expected, offset = model.fit(X, y).predict(X), offset / 1e6
    assert_allclose(model.fit(X, y + offset, offset=offset).predict(X), expected, atol=0.01)


@pytest.mark.parametrize("kind", ["poisson", "own binary", "multilabel", "aft", "cox", "ranking"])
def test_an_offset_out_of_all_scale_is_refused_by_name(kind):
    model, X, y, more = small(kind)
    offset = np.where(ROWS == 7, -1e6, 0)
    for method in (model.fit(X, y, **more).partial_fit, model.compress, model.fit):
        with pytest.raises(ValueError, match=r"offset.*row 7"):
            method(X, y, offset=offset, **more)


@pytest.mark.parametrize("kind", ["quantile", "multiclass", "cox", "ranking"])
def test_updates_ignore_the_scale_of_small_weights(kind):
    model, X, y, more = small(kind)
    weights = [weights_for(y) * 2.0**power for power in (-4, -400)]
    assert_allclose(*(lifetime(model, X, y, sample_weight=w, **more) for w in weights), rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_tiny_constant_and_one_row_tables_work_at_every_stage(kind):
    model, X, y, more = small(kind, preset="auto")
    rows = np.argsort(ROWS % 15, kind="stable")[:8]
    few = {name: values[rows] for name, values in more.items()}
    for table in (X.iloc[rows], np.ones((8, 2)), sparse.csr_array((8, 30))):
        assert np.isfinite(lifetime(model, table, y[rows], **few)).all()
    model.fit(X, y, **more).partial_fit(
        X[:1], y[:1], n_new_trees=1, **{k: v[:1] for k, v in few.items()}
    )
    model.compress(X[:1], y[:1], size=0.01, **{k: v[:1] for k, v in few.items()})
    model = pickle.loads(pickle.dumps(model))
    model.set_params(warm_start=True, n_estimators=model.n_iter_ + 2).fit(X, y, **more)
    assert np.isfinite(raw(model, X)).all()
    assert np.isfinite(model.shap_values(X[:3])).all()


@pytest.mark.parametrize("loss", ["squared_error", "huber", "quantile", "poisson", "gamma"])
def test_a_constant_target_stays_constant_beside_a_varied_one(loss):
    model, X, y, _ = small(loss, early_stopping=True)
    both = np.c_[y, np.full(N, 7.0)]
    assert_allclose(lifetime(model, X, both)[:, 1:-1:2], 7, rtol=1e-5)
    assert_allclose(model.fit(X, both).predict_interval(X)[:, 1], 7, rtol=1e-5)


def test_a_label_that_is_never_set_and_a_lone_event_are_learned():
    model, X, y, _ = small("multilabel", preset="auto")
    assert model.fit(X, np.c_[y, 0 * ROWS]).predict_proba(X)[:, 2].max() < 1e-3
    for loss in ("cox", "aft"):
        model = small(loss, preset="auto")[0].fit(X, np.c_[ROWS == 9, ROWS + 1])
        assert model.predict_survival(X, [20]).mean() > 0.9


@pytest.mark.parametrize("kind", ["tweedie", "multilabel", "ranking", "cox"])
def test_sparse_and_mapped_tables_give_the_dense_results_and_stay_untouched(kind, tmp_path):
    model, _, y, more = small(kind)
    X = sparse.random_array((N, 30), density=0.08, random_state=0).toarray()
    more |= {"offset": ROWS / N, "sample_weight": weights_for(y)}
    expected, state = lifetime(model, X, y, **more), np.random.get_state()[1].copy()  # noqa: NPY002
    mapped = {}
    for name, array in {"X": X, "y": y, **more}.items():
        np.save(tmp_path / name, array)
        mapped[name] = np.load(tmp_path / f"{name}.npy", mmap_mode="r")
    assert_array_equal(lifetime(model, **mapped), expected)
    assert_array_equal(lifetime(model, sparse.csc_array(X), y, **more), expected)
    assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


@pytest.mark.parametrize(("kind", "scoring"), [("ranking", None), ("cox", None), ("targets", "r2")])
def test_stopping_on_the_models_own_score_sees_groups_and_offsets(kind, scoring):
    model, X, y, more = small(kind, scoring=scoring, early_stopping=True, n_estimators=1)
    more["offset"] = np.cos(ROWS)
    model.fit(X, y, **more, X_val=X, y_val=y, **{f"{k}_val": v for k, v in more.items()})
    assert model.history_["score"][-1] == pytest.approx(model.score(X, y, **more))


def test_weights_in_the_place_of_classes_are_refused():
    model, X, y, _ = small("huber")
    with pytest.raises(ValueError, match="sample_weight by name"):
        model.partial_fit(X, y, weights_for(y))


def test_threads_that_update_one_model_lose_no_batch():
    model, X, y, _ = small("binary")
    expected = copy.copy(model.fit(X, y))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: model.partial_fit(X, y).shap_values(X[:2]), range(4)))
    for _ in range(4):
        expected.partial_fit(X, y)
    assert_same_model(model, expected)


def ranking_lifetime():
    model, X, y, more = task("ranking", 5000, n_estimators=2, n_jobs=2)
    return lifetime(model, X, y, **more)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_fits_updates_and_compresses():
    expected = ranking_lifetime()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(ranking_lifetime).get(120), expected)
