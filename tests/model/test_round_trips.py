import copy
import datetime as dt
import errno
import os
import pickle
import pickletools
import zipfile
from decimal import Decimal
from uuid import UUID

import joblib
import numpy as np
import pandas as pd
import pytest
from inside import assert_same_model
from numpy.testing import assert_array_equal
from samples import PRESETS, TASKS, estimator_for, fitted, mixed_frame, numbers, raw, target_for
from sklearn.exceptions import NotFittedError

import gbtrees

FRAME, Y = mixed_frame(300)


@pytest.fixture(params=["file", "pickle"])
def reopen(request, tmp_path):
    def through_a_file(model):
        model.save(tmp_path / "model.gbt")
        return gbtrees.load(tmp_path / "model.gbt")

    return through_a_file if request.param == "file" else lambda m: pickle.loads(pickle.dumps(m))


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("task", TASKS)
def test_a_reopened_model_is_the_same_estimator(reopen, preset, task):
    frame = FRAME.assign(wait=FRAME["joined"] - FRAME["joined"].min(), big=FRAME["noise"] + 2**60)
    model = fitted(task, frame, Y, preset=preset, derived_features=preset == "auto")
    found, new = reopen(model), frame.assign(shop="unseen")
    assert type(found) is type(model)
    assert (found.get_params(), found.params_) == (model.get_params(), model.params_)
    assert_same_model(found, model)
    assert_array_equal(found.feature_names_in_, frame.columns)
    assert_array_equal(found.feature_importances_, model.feature_importances_)
    for table in (frame, new, new[:1]):
        assert_array_equal(raw(found, table), raw(model, table))


LABELS = {
    "bool": np.array([False, True]),
    "int8": np.array([-5, 0, 7], np.int8),
    "uint64": np.array([0, 2**64 - 2, 2**64 - 1], np.uint64),
    "float32": np.array([-1, 0, 3], np.float32),
    "text": np.array(["", "größe\n年", "nan"]),
    "bytes": np.array([b"a", b"\xff\x00b"]),
    "objects": np.array(["a", "b", "c"], object),
    "huge integers": np.array([1, 10**30], object),
    "datetime64": np.array(["2020-01-01", "2021-06-01T12"], "M8[s]"),
    "timedelta64": np.array([1, 2], "m8[ms]"),
    "dates": np.array([dt.date(2020, 1, 1), dt.date(2021, 1, 1)]),
    "decimals": np.array([Decimal(1), Decimal(2)]),
    "uuids": np.array([UUID(int=1), UUID(int=2)]),
    "zoned": pd.date_range("2020-01-01", periods=2, tz="Asia/Tokyo"),
    "intervals": pd.cut([1, 5, 9], 3),
    "categorical": pd.Categorical(["z", "a"], categories=["z", "unused", "a"]),
    "nullable": pd.array([3, 1], "Int64"),
}


@pytest.mark.parametrize("kind", LABELS)
def test_labels_of_any_type_come_back_with_their_class_weights(reopen, kind):
    codes = np.arange(120) % len(LABELS[kind])
    X, y = codes[:, None], LABELS[kind][codes]
    classes = fitted("labels", X, y).classes_
    weights = {label: 2.0 + i for i, label in enumerate(classes[::-1])}
    model = fitted("labels", X, y, class_weight=weights)
    found = reopen(model)
    assert_array_equal(found.classes_, classes, strict=True)
    assert_array_equal(found.predict(X), model.predict(X), strict=True)
    assert_same_model(found.fit(X, y), model)


@pytest.mark.parametrize(
    "options",
    [
        {"class_weight": "balanced", "max_depth": None, "random_state": None},
        {"class_weight": {}, "categorical_features": ["noise"]},
        {"class_weight": {np.int64(1): np.float32(2)}, "max_depth": np.int8(2)},
        {"categorical_features": np.arange(6) == 5, "learning_rate": np.float32(0.5)},
        {"categorical_features": pd.Index(["noise"])},
        {"categorical_features": (5,)},
    ],
    ids=lambda options: "+".join(options),
)
def test_arguments_keep_their_meaning(reopen, options):
    model = fitted("binary", FRAME, Y, **options)
    found = reopen(model)
    for name, value in options.items():
        np.testing.assert_equal(np.asarray(getattr(found, name)), np.asarray(value))


def test_a_saved_generator_becomes_the_seed_that_it_gave(tmp_path):
    model = fitted("regression", FRAME, Y, subsample=0.5, random_state=np.random.default_rng(0))
    model.save(tmp_path / "model.gbt")
    assert_same_model(gbtrees.load(tmp_path / "model.gbt").fit(FRAME, Y), model)


def test_a_reopened_model_warm_starts_as_the_original_would(reopen):
    options = {"n_bags": 2, "early_stopping": True, "subsample": 0.8}
    model = reopen(fitted("binary", FRAME, Y, n_estimators=4, warm_start=True, **options))
    model.set_params(n_estimators=10).fit(FRAME, target_for("binary", Y))
    assert_same_model(model, fitted("binary", FRAME, Y, **options))


def test_a_model_without_splits_or_names_comes_back(reopen):
    found = reopen(fitted("regression", np.zeros((4, 2)), np.array([1.0, 1, 3, 3])))
    assert set(found.predict(np.ones((50, 2)))) == {2}
    assert not hasattr(found, "feature_names_in_")


def test_copies_and_memory_maps_predict_the_same(tmp_path):
    model = fitted("regression", FRAME, Y)
    joblib.dump(model, tmp_path / "model.joblib")
    mapped = joblib.load(tmp_path / "model.joblib", mmap_mode="r")
    for found in (copy.copy(model), copy.deepcopy(model), mapped):
        assert_array_equal(found.predict(FRAME), model.predict(FRAME))


def test_an_unfitted_estimator_pickles_but_is_not_saved(tmp_path):
    model = estimator_for(max_depth=3)
    assert pickle.loads(pickle.dumps(model)).get_params() == model.get_params()
    with pytest.raises(NotFittedError):
        model.save(tmp_path / "model.gbt")
    assert not list(tmp_path.iterdir())


def test_a_pickle_names_only_the_public_class():
    data = pickle.dumps(fitted("binary", FRAME, Y), protocol=3)
    names = [argument for op, argument, _ in pickletools.genops(data) if op.name == "GLOBAL"]
    assert names == ["gbtrees GBTreesClassifier"]


def test_equal_models_give_equal_files(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    fitted("binary", FRAME, Y).save(first)
    gbtrees.load(str(first)).save(str(second))
    assert first.read_bytes() == second.read_bytes()
    with zipfile.ZipFile(first) as archive:
        assert archive.testzip() is None


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("existed", [False, True])
def test_a_failure_in_mid_write_leaves_what_was_there(tmp_path, monkeypatch, failure, existed):
    path, model = tmp_path / "model.gbt", fitted("regression", *numbers())
    if existed:
        fitted("binary", FRAME, Y).save(path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    def fail(descriptor):
        os.ftruncate(descriptor, 100)
        assert all(file.read_bytes() == data for file, data in before.items())
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        model.save(path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_saving_through_a_link_keeps_the_link_and_the_files_mode(tmp_path):
    target, link = tmp_path / "model.gbt", tmp_path / "latest"
    target.touch(0o600)
    link.symlink_to(target)
    model = fitted("regression", *numbers())
    model.save(link)
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert_same_model(gbtrees.load(target), model)


@pytest.mark.parametrize("name", ["absent/model.gbt", "."])
def test_a_path_that_cannot_be_written_is_refused(tmp_path, name):
    with pytest.raises(OSError, match="Cannot write"):
        fitted("regression", *numbers()).save(tmp_path / name)
    assert not list(tmp_path.iterdir())
