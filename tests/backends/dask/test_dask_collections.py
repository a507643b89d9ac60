"""Reading, predicting and updating with Dask frames and arrays."""

import datetime as dt
import os
import pickle
import weakref
from functools import partial

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from inside import assert_same_model
from numpy.testing import assert_array_equal
from partitioning import assert_same_fit, cut, fit_both, from_partitions
from sample_tasks import task
from samples import estimator_for, fitted, mixed_frame, numbers, target_for
from sklearn.exceptions import NotFittedError

from gbtrees import GBTreesRegressor
from gbtrees.backends.dask import sharded_leaves, wire
from gbtrees.backends.dask.partitions import Assembly, joined
from gbtrees.data import accepts
from gbtrees.data.inputs import column_types
from gbtrees.data.inputs.reading import merge_schemas, survey
from gbtrees.data.slices import PerSlice

DAY = dt.date(2024, 3, 1)
COLUMNS = {
    "levels in one slice each": ["b", "a", "c", "d"],
    "text after blanks": [None, None, "a", "b"],
    "text after whole numbers": [3, 10, "a", "3"],
    "numbers after blanks": [None, None, 1.5, 2],
    "dates after blanks": [None, None, DAY, DAY - dt.timedelta(9)],
    "typed dates after blanks": pd.to_datetime([None, None, "2024-03-02", "2024-03-01"]),
    "durations after blanks": [None, None, dt.timedelta(1), dt.timedelta(2)],
    "large integers": np.array([5, 2**60, 2**60 + 9**9, 2**61]),
    "large integers and blanks": [None, 2**60, 2**61, 2**62],
    "many large integers": 2**60 + np.random.default_rng(0).integers(0, 2**50, 100),
    "nothing": [None] * 4,
    "vectors after blanks": [None, None, [0.5, 1], [2, 3.5]],
    "summer after winter": [
        pd.Timestamp(f"2023-0{m}-01T09:00-0{5 - m // 6}:00") for m in (1, 2, 7, 8)
    ],
}


def merged_schema(frame):
    parts = PerSlice.of(frame.iloc[: len(frame) // 2], frame.iloc[len(frame) // 2 :])
    return merge_schemas(parts.map(survey, "auto", "auto", None))


@pytest.mark.parametrize("name", COLUMNS)
def test_the_slices_schemas_merge_into_that_of_the_whole(name, monkeypatch):
    monkeypatch.setattr(column_types, "_MOST_DISTINCT", 10)
    values = COLUMNS[name]
    frame = pd.DataFrame({"c": pd.Series(values, dtype=object if type(values) is list else None)})
    assert merged_schema(frame) == survey(frame, "auto", "auto", None).schema


def test_kinds_that_clash_only_across_slices_are_refused():
    with pytest.raises(ValueError, match=r"'c' mixes kinds of value, such as 1\.5 and 2024"):
        merged_schema(pd.DataFrame({"c": [1.5, 2.5, DAY, DAY]}))


def test_partitions_of_unlike_types_give_one_model_on_any_number_of_workers(on):
    def categories(*pieces, ordered=False):
        return [pd.Categorical(piece, ordered=ordered) for piece in pieces]

    blank, large = [np.nan] * 3, 2**60 + np.arange(3)
    columns = {
        "blank categories": categories(blank, [*"aba"], [*"cbc"]),
        "ordered": categories([*"aba"], [*"cbc"], [*"ddb"], ordered=True),
        "coded by number": categories([1, 2, 1], [1, np.nan, 5], [7, 2, 2]),
        "partly coded": [*categories([*"aba"]), [*"cbc"], blank],
        "large": [large, blank, large + 9],
        "widening": [[1, 2, 3], [1.5, np.nan, 2], [True, False, True]],
    }
    parts = [pd.DataFrame({name: pieces[i] for name, pieces in columns.items()}) for i in range(3)]
    X = pd.concat([part.astype(object) for part in parts]).astype({"coded by number": "category"})
    lazy = from_partitions(parts[0], parts[1].iloc[:0], *parts[1:])
    for n_workers in 1, 2, 3:
        model = fit_both(estimator_for(), on(n_workers), {"X": X, "y": np.arange(9) ** 2}, X=lazy)
    assert_array_equal(model.predict(lazy).compute(scheduler="sync"), model.predict(X))


def test_a_slice_is_put_together_in_any_order_and_keeps_no_piece_alive():
    X = mixed_frame(30)[0].set_axis(np.arange(30)[::-1])
    X["size"] = pd.Categorical([*"sml"] * 10, [*"sml"], ordered=True)
    frames = [X[:10], X[10:25].astype({"noise": float}), X[25:]]
    for pieces in frames, [frame["income"] for frame in frames], np.split(numbers(30)[0], [10, 25]):
        assembly = Assembly(30)
        for i, first_row in (2, 25), (0, 0), (1, 10):
            piece = pieces[i].copy()
            assembly.add(first_row, piece)
            numbers_ = np.asarray(piece["income"] if pieces is frames else piece)
            kept = weakref.ref(numbers_ if numbers_.base is None else numbers_.base)
            del piece, numbers_
            assert kept() is None
        actual, expected = (pd.DataFrame(frame) for frame in (assembly.finish(), joined(pieces)))
        pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize("n_workers", [1, 2])
def test_partitions_with_other_columns_are_refused(on, n_workers):
    frame = pd.DataFrame(numbers(8, 3)[0], columns=[*"abc"])
    model = estimator_for(n_estimators=1).fit(frame, frame).set_params(cluster=on(n_workers))
    swapped = from_partitions(frame[:4], frame[4:][[*"bac"]])
    with pytest.raises(ValueError, match=r"partitions of y .* partition 1 has \['b', 'a', 'c'\]"):
        model.fit(frame, swapped)
    with pytest.raises(ValueError, match="same columns in the same order"):
        model.score(frame, swapped)
    with pytest.raises(ValueError, match="partitions of X must have the same columns"):
        model.fit(from_partitions(frame[:4], frame[4:][["a"]]), frame)


def test_the_limits_on_classes_and_rows_count_all_rows(on, monkeypatch):
    X, labels = numbers()[0], np.arange(600)
    model = estimator_for("labels", n_estimators=1, max_depth=1)
    fit_both(model, on(1), {"X": X, "y": labels % 120}, X=cut(X, 100))
    with pytest.raises(ValueError, match="400 classes in 600 rows"):
        model.set_params(cluster=on(3)).fit(cut(X, 100), labels % 400)
    monkeypatch.setattr(accepts, "MAX_ROWS", 599)
    with pytest.raises(ValueError, match="600 rows, more than the limit"):
        model.fit(cut(X, 100), labels % 2)


def test_a_blank_query_is_refused_by_row(on):
    ranker, X, y, _ = task("ranking", cluster=on(2))
    groups = pd.Series(np.arange(400) // 10, dtype="string").mask(np.arange(400) == 300)
    with pytest.raises(ValueError, match=r"groups contains NaN .* in row 300"):
        ranker.fit(X, y, groups=cut(groups, 300))


def test_a_wrapper_that_could_hold_a_collection_is_read_in_memory():
    class Wrapper(np.ndarray):  # as xarray's DataArray
        def __dask_graph__(self):
            return None

    X, y = numbers()
    model = fitted("regression", X.view(Wrapper), y)
    assert_array_equal(model.predict(X.view(Wrapper)), model.predict(X), strict=True)


def test_files_are_read_by_the_workers_of_the_current_client(client, tmp_path):
    X, y = mixed_frame()
    X["label"] = np.array(["low", "middle", "high"])[target_for("multiclass", y)]
    X = X.sort_values("label")
    for i in range(4):
        X.iloc[150 * i : 150 * i + 150].to_parquet(tmp_path / f"{i}.parquet", index=False)
    here = os.getpid()

    def elsewhere(partition):
        assert os.getpid() != here
        return partition

    lazy = dd.read_parquet(tmp_path)
    lazy = lazy.map_partitions(elsewhere, meta=lazy._meta)
    with client.as_current(), dask.config.set(scheduler=client):
        actual = estimator_for("labels", n_estimators=2).fit(lazy.drop(columns="label"), lazy.label)
    expected = estimator_for("labels", n_estimators=2).fit(X.drop(columns="label"), X["label"])
    assert_same_fit(actual, expected)
    assert list(actual.feature_names_in_) == list(X.columns[:-1])


def test_columns_of_a_shuffled_frame_stay_in_step(on):
    X, y = numbers()
    frame = dd.from_pandas(pd.DataFrame({"a": X[:, 0], "b": y, "key": np.arange(600) % 7}), 5)
    frame = frame.map_partitions(lambda part: part.sample(frac=1)).shuffle("key")
    model = estimator_for(cluster=on(3), learning_rate=0.5).fit(frame[["a"]], frame["a"] * 2)
    assert model.score(pd.DataFrame({"a": X[:, 0]}), X[:, 0] * 2) > 0.99


def test_an_array_may_be_chunked_by_columns_or_of_unknown_length(on):
    X, y = numbers()
    lazy_X, lazy_y = da.from_array(X, (170, 2)), da.from_array(y, 170)
    kept = {"X": X[y > 0], "y": y[y > 0]}
    lazy = {"X": lazy_X[lazy_y > 0], "y": lazy_y[lazy_y > 0]}
    fit_both(estimator_for(n_estimators=2), on(2), kept, **lazy)


def test_what_reaches_the_client_does_not_grow_with_the_rows(on, monkeypatch):
    def bytes_moved(n_rows):
        X = da.random.default_rng(0).normal(size=(n_rows, 2), chunks=(100_000, 2))
        options = {"n_estimators": 1, "max_depth": 2, "early_stopping": True, "cluster": on(2)}
        estimator_for(validation_fraction=0.2, **options).fit(X, X[:, 0], abs(X[:, 1]))
        return closed[-1]

    closed = []
    close = wire.Lines.close
    monkeypatch.setattr(wire.Lines, "close", lambda it: (closed.append(it.n_bytes), close(it)))
    assert bytes_moved(600_000) == pytest.approx(bytes_moved(300_000), rel=0.02)


def test_errors_name_the_row_among_all(on):
    X, y = numbers()
    model, bad = estimator_for(cluster=on(3)), np.where(np.arange(600) == 512, -1, abs(y))
    with pytest.raises(ValueError, match="holds -1 in row 512"):
        model.set_params(loss="poisson").fit(cut(X, 100), cut(bad, 300))
    with pytest.raises(ValueError, match=r"Negative values .* in row 512"):
        model.fit(cut(X, 100), abs(y), bad)
    with pytest.raises(ValueError, match="Every weight in sample_weight is zero"):
        model.fit(cut(X, 100), abs(y), 0 * y)
    with pytest.raises(ValueError, match="X has 600 rows but y has 599"):
        model.fit(cut(X, 100), cut(y[1:], 100))
    with pytest.raises(ValueError, match="requires y to be passed"):
        model.fit(cut(X, 100), None)
    with pytest.raises(ValueError, match=r"cluster must be a gbtrees\.ClusterSpec"):
        model.set_params(cluster="BASIC").fit(X, abs(y))
    assert not model.__sklearn_is_fitted__()


def test_an_error_in_the_users_tasks_is_raised_as_it_is(on, tmp_path):
    X = da.from_delayed(dask.delayed(np.load)(tmp_path / "absent.npy"), (10, 2), float)
    with pytest.raises(FileNotFoundError, match="absent"):
        estimator_for(cluster=on(1)).fit(X, np.arange(10))


def test_a_workers_warning_reaches_the_user(on):
    X, y = mixed_frame()
    X_val = X.assign(plan=X["plan"].where(X.index != 450, "new"))
    model = estimator_for(n_estimators=1, on_unseen="warn", cluster=on(2))
    with pytest.warns(UserWarning, match="'new' in row 450"):
        model.fit(X, y, X_val=cut(X_val, 10), y_val=y)


@pytest.mark.parametrize("kind", ["poisson", "binary", "multiclass", "quantiles", "ranking"])
def test_predictions_on_a_frame_are_lazy_and_the_same(kind):
    model, X, y, more = task(kind)
    model.fit(X, y, **more)
    seen = []
    lazy = cut(X, 90, 90, 300)
    lazy = lazy.map_partitions(lambda part: seen.append(len(part)) or part, meta=lazy._meta)
    for name in {"predict", "predict_proba", "decision_function"} & set(dir(model)):
        seen.clear()
        actual, expected = getattr(model, name)(lazy), getattr(model, name)(X)
        assert isinstance(actual, da.Array)
        assert not seen
        assert (actual.dtype, actual.shape[1:]) == (expected.dtype, expected.shape[1:])
        assert_array_equal(actual.compute(scheduler="sync"), expected, strict=True)


@pytest.mark.parametrize("kind", ["squared_error", "targets", "multiclass"])
def test_intervals_and_sets_are_lazy_and_the_same(kind):
    model, X, y, _ = task(kind, n_estimators=2, early_stopping=True, validation_fraction=0.3)
    model.fit(X, y)
    is_set = hasattr(model, "predict_set")
    method = partial(model.predict_set, allow_empty=False) if is_set else model.predict_interval
    actual, expected = method(cut(X, 90, 90), 0.7), method(X, 0.7)
    assert (actual.dtype, actual.shape[1:]) == (expected.dtype, expected.shape[1:])
    assert_array_equal(actual.compute(scheduler="sync"), expected, strict=True)
    with pytest.raises(ValueError, match="coverage"):
        method(cut(X, 90), coverage=2)


def test_shap_values_are_computed_by_the_workers(client, monkeypatch):
    model, X, y, _ = task("multiclass", n_estimators=2)
    model.fit(X, y)
    X = X[:60].assign(plan=X["plan"].where(X.index != 50, "new"))
    calls = [
        lambda rows, _: model.shap_interaction_values(rows),
        lambda rows, background: model.shap_values(rows, background=background),
    ]
    expected = [call(X, X[:5]) for call in calls]
    monkeypatch.setattr("gbtrees.estimators.explaining.shap_values", None)  # in this process
    for call, wanted in zip(calls, expected, strict=True):
        with dask.config.set(scheduler=client):
            actual = call(cut(X, 20, 20), cut(X[:5], 2))
        assert_array_equal(actual.values, wanted.values, strict=True)
        assert_array_equal(actual.base_values, wanted.base_values, strict=True)
        pd.testing.assert_frame_equal(actual.data, wanted.data)


def test_a_lazy_prediction_keeps_the_model_that_it_was_asked_of(client):
    X, y = numbers()
    model, lazy = fitted("regression", X, y), da.from_array(X, (250, 2))
    actual, expected = model.predict(lazy, offset=y), model.predict(X, offset=y)
    model.fit(X, -y)
    assert actual.chunks == ((250, 250, 100),)
    assert_array_equal(client.compute(actual).result(), expected)
    with pytest.raises(NotFittedError):
        estimator_for().predict(lazy)


def test_a_subclass_may_change_a_lazy_prediction_once():
    class Doubled(GBTreesRegressor):
        def predict(self, X, **options):
            return 2 * super().predict(X, **options)

    X, y = numbers()
    model = Doubled(preset="plain", n_estimators=2).fit(X, y)
    assert_array_equal(model.predict(cut(X, 100)).compute(scheduler="sync"), model.predict(X))


def test_lazy_offsets_reach_their_own_rows_or_are_refused():
    X, y = numbers()
    frame, offset = pd.DataFrame(X, columns=["chunks", *"bcde"]), pd.Series(y)
    model, unnamed = fitted("regression", frame, y), fitted("regression", X, y)
    for actual in (
        model.predict(cut(frame, 100), offset=cut(y, 100)),
        unnamed.predict(cut(X, 100), offset=cut(offset, 100)),
        unnamed.predict(cut(X, 100), offset=cut(y, 7, 300)),
        unnamed.predict(cut(X, 100), offset=offset.astype("Float64")),
    ):
        assert_array_equal(actual.compute(scheduler="sync"), model.predict(frame, offset=y))
    with pytest.raises(ValueError, match="X has 600 rows but offset has 599"):
        unnamed.predict(cut(X, 100), offset=y[1:])
    for unlike in y, cut(y, 0, 200), cut(np.r_[1, y], 1, 101):
        with pytest.raises(ValueError, match="partitioned as X is"):
            model.predict(cut(frame, 0, 100), offset=unlike).compute(scheduler="sync")


@pytest.mark.parametrize("kind", ["squared_error", "multiclass"])
def test_a_score_takes_collections(kind):
    model, X, y, _ = task(kind)
    assert model.fit(X, y).score(cut(X, 100), cut(pd.Series(y), 200)) == model.score(X, y)


@pytest.mark.parametrize(("kind", "n_servers"), [("squared_error", 2), ("multiclass", 4)])
def test_parameter_servers_update_the_leaves_as_one_process_does(on, monkeypatch, kind, n_servers):
    n_shards, retrieve = [], sharded_leaves.ServedLeafTable.retrieve
    monkeypatch.setattr(
        sharded_leaves.ServedLeafTable,
        "retrieve",
        lambda it: n_shards.append(len(it._shards)) or retrieve(it),
    )
    expected, X, y, _ = task(kind, l1_regularization=0.5)
    actual = pickle.loads(pickle.dumps(expected.fit(X, y))).set_params(cluster=on(1, n_servers))
    _, X, y, _ = task(kind, 200, seed=1)
    before = expected.predict(X)
    assert_same_model(actual.partial_fit(X, y), expected.partial_fit(X, y))
    actual.partial_fit(cut(X, 50), y, n_new_trees=1)
    assert_same_model(actual, expected.partial_fit(X, y, n_new_trees=1))
    assert set(n_shards) == {n_servers}
    assert (actual.predict(X) != before).any()
