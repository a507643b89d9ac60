"""A source that is read in batches gives what its rows give in memory."""

import errno
import tempfile

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from inside import model_of
from samples import mixed_frame

import gbtrees
from gbtrees import GBTreesClassifier, GBTreesRanker, GBTreesRegressor
from gbtrees.data.disk import packed_texts, sources, spool
from gbtrees.data.errors import DataError

FEW = {"n_estimators": 8, "n_bags": 2, "n_jobs": 1}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch, short_probes):
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 3000)
    monkeypatch.setattr(sources, "batch_rows", lambda n_columns: 150)


@pytest.fixture
def folder(tmp_path):
    X, y = mixed_frame(900)
    X = X.assign(
        note=[f"a {'fine' if own > 1 else 'poor'} visit, number {i}" for i, own in enumerate(y)],
        price=[f"${i * 7 % 1500:,}.50" for i in range(len(y))],
        target=y,
        label=np.where(y > 1, "high", "low"),
        weight=np.arange(len(y)) % 3 + 1.0,
        query=np.arange(len(y)) // 9,
    )
    for i in range(3):
        table = pa.Table.from_pandas(X[300 * i : 300 * i + 300], preserve_index=False)
        pq.write_table(table, tmp_path / f"{i}.parquet", row_group_size=70)
    return tmp_path


@pytest.fixture(params=["pyarrow", "polars"])
def both(request, folder):
    """A source, and a frame of its rows."""
    if request.param == "pyarrow":
        return (source := ds.dataset(folder)), source.to_table()
    return (source := pl.scan_parquet(folder / "*.parquet")), source.collect()


@pytest.mark.parametrize("preset", ["plain", "auto"])
def test_a_fit_gives_the_model_of_the_rows_in_memory(both, preset):
    source, frame = both
    model = GBTreesClassifier(preset=preset, **FEW).fit(source, "label", "weight")
    expected = GBTreesClassifier(preset=preset, **FEW)
    expected.fit(frame.drop(["label", "weight"]), frame["label"], frame["weight"])
    assert model.trees_to_dataframe().equals(expected.trees_to_dataframe())
    for method in ("predict", "predict_proba", "decision_function"):
        assert np.array_equal(getattr(model, method)(source), getattr(expected, method)(frame))


def test_packed_levels_give_the_model_of_the_rows_in_memory(monkeypatch, both):
    monkeypatch.setattr(packed_texts, "FEWEST_PACKED", 2)
    source, frame = both
    model = GBTreesClassifier(**FEW).fit(source, "label")
    expected = GBTreesClassifier(**FEW).fit(frame.drop(["label"]), frame["label"])
    assert model_of(model).schema.to_dict() == model_of(expected).schema.to_dict()
    assert all(type(column.levels) is tuple for column in model_of(model).schema.columns)
    assert np.array_equal(model.predict_proba(frame), expected.predict_proba(frame))


def test_the_other_features_work_from_disk(folder):
    source, others = ds.dataset(folder), ["target", "label", "weight"]
    source = source.replace_schema(source.schema.remove(source.schema.get_field_index("label")))
    frame = source.to_table()
    X, options = frame.drop(others[::2]), {"preset": "best", "time_column": "joined"} | FEW
    model = GBTreesRegressor(**options).fit(source, "target", offset="weight")
    expected = GBTreesRegressor(**options).fit(X, frame["target"], offset=frame["weight"])
    model.partial_fit(source, "target", offset="weight")
    expected.partial_fit(X, frame["target"], offset=frame["weight"])
    found = model.predict(source, offset="weight")
    assert np.array_equal(found, expected.predict(X, offset=frame["weight"]))
    assert np.array_equal(found, model.predict(source, offset=frame["weight"]))
    model.save(folder / "model.gbt")
    served = gbtrees.load_predictor(folder / "model.gbt")
    assert np.array_equal(found, served.predict(source, offset="weight"))
    score = expected.score(X, frame["target"], offset=frame["weight"])
    assert model.score(source, "target", offset="weight") == score


def test_scoring_validation_rows_and_several_targets(both):
    source, frame = both
    names, options = ["target", "weight"], FEW | {"preset": "plain", "scoring": "r2"}
    model = GBTreesRegressor(**options).fit(source, names, X_val=source, y_val=names)
    X, y = frame.drop(names), frame.select(names)
    expected = GBTreesRegressor(**options).fit(X, y, X_val=X, y_val=y)
    assert np.array_equal(model.history_["score"], expected.history_["score"])


def test_a_ranker_takes_its_queries_from_a_column(both):
    source, frame = both
    model = GBTreesRanker(preset="plain", group_column="query", **FEW).fit(source, "weight")
    expected = GBTreesRanker(preset="plain", **FEW)
    expected.fit(frame.drop(["weight", "query"]), frame["weight"], groups=frame["query"])
    assert np.array_equal(model.predict(source), expected.predict(frame))
    assert model.score(source, "weight") == model.score(frame.drop(["weight"]), frame["weight"])


def test_errors_name_their_cause(both):
    source, _ = both
    with pytest.raises(ValueError, match="y names 'Target', but X has the columns"):
        GBTreesRegressor().fit(source, "Target")
    with pytest.raises(ValueError, match="y names 'wait'"):
        GBTreesRegressor().fit(source, ("target", "wait"))
    with pytest.raises(TypeError, match="cross_fit needs its rows in memory"):
        gbtrees.cross_fit(GBTreesRegressor(), source, "target")
    with pytest.raises(ValueError, match="X is empty"):
        GBTreesRegressor().fit(pl.LazyFrame({"a": [1], "y": [1]}).clear(), "y")
    model = GBTreesRegressor(preset="plain", **FEW).fit(
        pl.LazyFrame({"a": [1, 2], "y": [1, 2]}), "y"
    )
    with pytest.raises(DataError, match="row 400"):
        model.predict(ds.dataset(pa.table({"a": ["1"] * 400 + ["one"]})))


def test_progress_is_shown_if_asked_for(folder, monkeypatch, capsys):
    monkeypatch.setattr(sources, "_DELAY", 0)
    GBTreesRegressor(preset="plain", verbose=1, **FEW).fit(ds.dataset(folder), "target")
    assert " rows/s" in capsys.readouterr().err


def test_a_full_disk_names_the_folder(folder, monkeypatch):
    def refuse(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    with pytest.raises(OSError, match=r"No space left on device\. Set TMPDIR"):
        GBTreesRegressor().fit(ds.dataset(folder), "target")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.slices(3000) | st.lists(st.integers(0, 2999), max_size=300).map(lambda r: np.array(r, int))
)
def test_a_spooled_array_is_indexed_like_an_array(rows):
    values, file = np.arange(3000, dtype=np.int32), spool.Spool()
    file.write(b"odd")
    assert np.array_equal(spool.SpooledArray(file, values)[rows], values[rows])
