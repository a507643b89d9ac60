"""A damaged file of any task is refused, or is safe in everything that a loaded model can do."""

import copy
import json
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from inside import file_of, model_of
from numpy.testing import assert_array_equal
from sample_tasks import task
from sklearn.base import clone
from test_damaged_files import array_name, entries_of, paths_in, unpacked, with_header

import gbtrees
from gbtrees.model.file import container
from gbtrees.model.file.trees import unpack_trees
from gbtrees.model.model import Model
from gbtrees.training.checkpoints import FILE_NAME
from gbtrees.training.config import tuned

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:warm_start got other")

KINDS = ("poisson", "quantiles", "targets", "multiclass", "multilabel", "ranking", "cox", "aft")
OPTIONS = {"preset": "auto", "n_estimators": 3, "n_bags": 2, "max_depth": 3, "max_bins": 16}


@cache
def sound(kind):
    """The file of a model with encoders, extras, constraints and a stump, and its rows."""
    model, X, y, more = task(kind, 160, **OPTIONS)
    if kind in ("poisson", "cox"):
        model.set_params(monotonic_cst={"income": 1}, interaction_cst=[[0, 1], [1, 2]])
    with tuned(entities={"most_levels_by_sets": 0}):  # so that a small table gets statistics
        model.fit(X, y, **more).partial_fit(X.replace("oslo", "agra"), y, **more)
    return file_of(model), X, y, more


def assert_refused_or_safe(load, data, X, y, more):
    """Any error but a ValueError fails, and so does a result that cannot be loaded again."""
    try:
        model = load(data)
    except ValueError:
        return
    few, changed = X[:20], X.replace("bern", "baku")
    warm = {"warm_start": True, "n_estimators": model.n_iter_ + 1}
    uses = [
        lambda m: m.score(X, y, **more),
        lambda m: m.shap_values(few),
        lambda m: getattr(m, "predict_interval", m.predict)(few),
        lambda m: getattr(m, "predict_set", m.predict)(few),
        lambda m: hasattr(m, "predict_survival") and m.predict_survival(few, [1, 2]),
        lambda m: m.partial_fit(changed, y, n_new_trees=1, **more),
        lambda m: m.compress(X, y, **more),
        lambda m: m.set_params(**warm).fit(X, y, **more),
    ]
    for use in uses:
        own = copy.copy(model)
        with suppress(ValueError):
            use(own)
        if model_of(own) is not model_of(model):
            Model.from_bytes(file_of(own), "The result")


def damaged_arrays(data, rng, n_files):
    header, arrays = unpacked(data)
    names = [name for name, array in arrays.items() if array.size]
    names += [name for name in names if not name.startswith("calibration/spread")] * 2
    for name in rng.choice(names, n_files):
        array = arrays[name].copy()
        values = [-2, -1, 0, 1, 2, 3, 7, 255, 2**31 - 1]
        values += [np.nan, np.inf, 1e-44, 3e38, -3e38] if array.dtype.kind == "f" else []
        place = slice(None) if rng.random() < 0.2 else rng.integers(array.size)
        array.flat[place] = values[rng.integers(len(values))]
        if rng.random() < 0.1:
            array = np.concatenate([arrays[name]] * 2)[: len(array) + rng.choice([-1, 1])]
        yield container.pack(header, arrays | {name: array})


def damaged_headers(data, rng, n_files):
    """The constructor's arguments are left alone: they are checked as any user's are."""
    paths = paths_in(json.loads(entries_of(data)["header.json"]))
    paths = [p for p in paths if p[0] not in ("arrays", "arguments") and "levels" not in p[:-1]]
    values = [None, True, -1, 0, 1, 2, 2**31 - 1, 10**400, 1e308, 1e-320, float("nan"), "", [], {}]
    values += ["sorted", "softmax", "exp", "oblivious", "category", "number", [1.0], [[0]]]
    for i, j in rng.integers(0, [len(paths), len(values)], (n_files, 2)):
        yield with_header(data, paths[i], values[j])


@pytest.mark.parametrize("damage", [damaged_arrays, damaged_headers])
@pytest.mark.parametrize("kind", KINDS)
def test_a_fuzzed_model_is_refused_or_safe_to_use_and_train(load, kind, damage):
    data, *rows = sound(kind)
    for damaged in damage(data, np.random.default_rng(KINDS.index(kind)), 20):
        assert_refused_or_safe(load, damaged, *rows)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("trees/weights", 0),
        ("trees/weights", -1),
        ("trees/rates", 1e300),
        ("trees/accumulators", 0),
        ("trees/covers", -1),
        ("statistics/counts", -1),
        ("statistics/keys", 10**6),
        ("statistics/statistics", np.inf),
        ("survival/times", -1),
        ("survival/hazards", 0),
    ],
)
def test_a_number_that_training_could_not_have_left_is_refused(load, name, value):
    header, arrays = unpacked(sound("cox")[0])
    unpack_trees(arrays)
    arrays[array_name(header, name)].flat[-1] = value
    with pytest.raises(ValueError, match="damaged"):
        load(container.pack(header, arrays))


def test_statistics_that_do_not_fit_the_loss_are_refused(load):
    """Three quantiles share one statistic. Three targets would write three rows of buckets."""
    data = with_header(sound("quantiles")[0], ["output"], "identity")
    header, arrays = unpacked(data)
    arrays = {name: a for name, a in arrays.items() if not name.startswith("calibration/")}
    with pytest.raises(ValueError, match="statistics features do not fit"):
        load(container.pack(header, arrays))


def test_a_code_past_the_levels_is_refused(load):
    header, arrays = unpacked(sound("multiclass")[0])
    arrays[array_name(header, "indicators/codes")][-1] = 99
    with pytest.raises(ValueError, match="damaged"):
        load(container.pack(header, arrays))


def test_several_logits_cannot_pass_for_a_ranker(load):
    header, arrays = unpacked(sound("targets")[0])
    header |= {"estimator": "GBTreesRanker", "loss": "lambdamart", "arguments": {}}
    with pytest.raises(ValueError, match="do not fit a GBTreesRanker"):
        load(container.pack(header, arrays))


def test_a_small_file_cannot_declare_a_huge_array(load):
    data = sound("poisson")[0]
    labels = {"dtype": "U", "values": ["x" * 10**6, *map(str, range(10**5))]}
    changes = (["arrays", "features/edges", "shape"], [10**15, 0]), (["classes"], labels)
    for change in changes:
        with pytest.raises(ValueError, match="damaged"):
            load(with_header(data, *change))


def interrupted(kind, folder):
    """A model that has a checkpoint of an unfinished fit in `folder`, and its rows."""
    model, X, y, more = task(kind, 160, **OPTIONS, derived_features=False, checkpoint_dir=folder)
    model.fit(X, y, **more)
    header, arrays = unpacked((folder / FILE_NAME).read_bytes())
    for progress in header["progress"]:
        progress[-1] = False
    (folder / FILE_NAME).write_bytes(container.pack(header, arrays))
    return model, X, y, more


@pytest.mark.parametrize("damage", [damaged_arrays, damaged_headers])
@pytest.mark.parametrize("kind", ["multiclass", "aft"])
def test_a_fuzzed_checkpoint_is_refused_or_resumed(tmp_path, kind, damage):
    model, X, y, more = interrupted(kind, tmp_path)
    for damaged in damage((tmp_path / FILE_NAME).read_bytes(), np.random.default_rng(0), 30):
        (tmp_path / FILE_NAME).write_bytes(damaged)
        with suppress(ValueError, RuntimeError):  # the second says that the rows have changed
            assert len(clone(model).fit(X, y, **more).predict(X)) == len(X)


@pytest.mark.parametrize("other", ["columns", "logits", "members"])
def test_a_checkpoint_with_another_fits_trees_is_refused(tmp_path, other):
    model, X, y, _ = interrupted("squared_error", tmp_path)
    own = unpacked((tmp_path / FILE_NAME).read_bytes())[0]
    stranger = clone(model).set_params(checkpoint_dir=tmp_path / "other")
    stranger.set_params(n_bags=2 + (other == "members"))
    stranger.fit(
        X.assign(z=y) if other == "columns" else X, np.c_[y, y] if other == "logits" else y
    )
    header, arrays = unpacked((tmp_path / "other" / FILE_NAME).read_bytes())
    header |= {name: own[name] for name in ("checkpoint", "fingerprint")}
    (tmp_path / FILE_NAME).write_bytes(container.pack(header, arrays))
    with pytest.raises(ValueError, match="damaged"):
        model.fit(X, y)


def test_a_loaded_checkpoint_can_be_compressed_and_saved(tmp_path):
    _, X, y, _ = interrupted("squared_error", tmp_path)
    model = gbtrees.load(tmp_path / FILE_NAME).compress(X, y, size=0.05)
    assert len(model_of(model).rounds) < 6
    model.save(tmp_path / "small.gbt")
    assert_array_equal(gbtrees.load(tmp_path / "small.gbt").predict(X), model.predict(X))
