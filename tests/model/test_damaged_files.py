import io
import json
import pickle
import zipfile

import numpy as np
import pytest
from inside import file_of
from make_fixture import FIXTURES, read_rows
from numpy.testing import assert_array_equal

import gbtrees
from gbtrees.model.file import container
from gbtrees.model.file.trees import unpack_trees
from gbtrees.ops.trees.ensemble import FEATURE, HIGH, LEFT, LOW, RIGHT

FOLDER = FIXTURES / "v2"


VALUE, LOOKUP, CALENDAR, SCORE, RATIO = 0, 2, 3, 4, 7  # the kinds of feature in that version


@pytest.fixture(scope="module")
def released():
    return (FOLDER / "classifier.gbt").read_bytes()


def in_present_format(name):
    """A released model, with its trees unpacked so that they can be changed."""
    header, arrays = unpacked(file_of(gbtrees.load(FOLDER / name)))
    unpack_trees(arrays)
    return container.pack(header, arrays)


@pytest.fixture(scope="module")
def current():
    return in_present_format("classifier.gbt")


@pytest.fixture(scope="module", params=["released", "current"])
def sound(request):
    return request.getfixturevalue(request.param)


def array_name(header, name):
    """The name in a file of an array such as "values/columns", of the first block of that kind."""
    kind, _, field = name.partition("/")
    blocks = header["model"]["blocks"]
    return f"features/{blocks.index(kind)}/{field}" if kind in blocks else name


def zipped(entries, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def entries_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def with_header(data, path, value):
    """The file with one value of its header replaced, under a valid checksum."""
    entries = entries_of(data)
    parent = header = json.loads(entries["header.json"])
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    return zipped(entries | {"header.json": json.dumps(header)})


def unpacked(data):
    return container.unpack(io.BytesIO(data))


def test_rewriting_a_file_unchanged_keeps_it_sound(sound, load):
    rows = read_rows(FOLDER)
    for data in (container.pack(*unpacked(sound)), with_header(sound, ["format"], "gbtrees")):
        assert_array_equal(load(data).predict_proba(rows), load(sound).predict_proba(rows))


def test_a_file_cut_anywhere_is_refused(sound, load):
    for length in [*range(0, len(sound), len(sound) // 40), *range(len(sound) - 30, len(sound))]:
        with pytest.raises(ValueError, match=r"model\.gbt' is (empty|truncated)"):
            load(sound[:length])


@pytest.mark.parametrize(
    "data",
    [
        b"a,b\n1,2\n",
        pickle.dumps({"a": 1}),
        zipped({"other.txt": ""}),
        zipped({"header.json": "[]"}),
        zipped({"header.json": '{"format": "other"}'}),
    ],
    ids=["text", "pickle", "zip", "list", "other format"],
)
def test_a_foreign_file_is_refused(load, data):
    with pytest.raises(ValueError, match="not a gbtrees model"):
        load(data)


def test_an_oddly_compressed_or_deeply_nested_file_is_refused(sound, load):
    nested = zipped({"header.json": "[" * 100_000})
    for data in (zipped(entries_of(sound), zipfile.ZIP_BZIP2), nested):
        with pytest.raises(ValueError, match="damaged"):
            load(data)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (["version"], container.VERSION + 1),
        (["estimator"], "GBTreesOracle"),
        (["loss"], "future_loss"),
        (["arguments", "future_parameter"], 1),
    ],
    ids=str,
)
def test_a_file_from_a_newer_release_says_so(sound, load, path, value):
    with pytest.raises(ValueError, match="newer"):
        load(with_header(sound, path, value))


def test_a_pickle_is_checked_as_a_file_is(sound):
    blank = gbtrees.GBTreesClassifier.__new__(gbtrees.GBTreesClassifier)
    newer = with_header(sound, ["version"], container.VERSION + 1)
    for data, message in ((sound[:500], "truncated"), (newer, "newer")):
        with pytest.raises(ValueError, match=message):
            blank.__setstate__({"_fitted_state": data})


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (["version"], 0),
        (["version"], "1"),
        (["seed"], -1),
        (["classes"], None),
        (["classes", "values"], ["a", "b"]),
        (["resolved", "n_bags"], 3),
        (["resolved", "max_bins"], 10_000),
        (["resolved", "max_bins"], "auto"),
        (["model", "link", "base"], [0.0]),
        (["model", "link", "scale"], float("nan")),
        (["model", "link", "scale"], 0),
        (["model", "schema", "columns"], []),
        (["arrays", "trees/nodes", "shape"], [10**12, 5]),
        (["arrays", "trees/nodes", "shape"], [-1, 5]),
        (["arrays", "trees/nodes", "dtype"], "object"),
        (["arrays", "trees/nodes", "dtype"], "float32"),
    ],
    ids=str,
)
def test_a_tampered_header_is_refused(sound, load, path, value):
    with pytest.raises(ValueError, match="damaged"):
        load(with_header(sound, path, value))


@pytest.mark.parametrize("encoders", [[[99]], [[0]], []], ids=str)
def test_tampered_encoders_of_a_released_file_are_refused(released, load, encoders):
    sound = unpacked(released)[0]["model"]["encoders"]
    with pytest.raises(ValueError, match="damaged"):
        load(with_header(released, ["model", "encoders"], encoders and encoders + sound[1:]))


TAMPERINGS = {
    "child past the tree": ("trees/nodes", (0, LEFT), 10**6),
    "negative child": ("trees/nodes", (0, RIGHT), -7),
    "root as its own child": ("trees/nodes", (0, LEFT), 0),
    "cycle below the root": ("trees/nodes", (1, LEFT), 1),
    "one child twice": ("trees/nodes", (0, RIGHT), 1),
    "leaf with a child": ("trees/nodes", (-1, RIGHT), 1),
    "feature past the end": ("trees/nodes", (0, FEATURE), 10**6),
    "negative feature": ("trees/nodes", (0, FEATURE), -1),
    "bucket past the end": ("trees/nodes", (0, HIGH), 255),
    "negative bucket": ("trees/nodes", (0, LOW), -1),
    "reversed buckets": ("trees/nodes", (0, LOW), 255),
    "tree past the end": ("trees/starts", 1, 2**62),
    "tree that overflows": ("trees/starts", slice(1, 3), [2**63 - 1, -(2**63)]),
    "empty tree": ("trees/starts", 1, 0),
    "NaN leaf": ("trees/values", -1, np.nan),
    "infinite leaf": ("trees/values", -1, np.inf),
    "infinite weight": ("trees/weights", 0, np.inf),
    "round out of order": ("trees/rounds", -1, 2**31 - 1),
    "unknown member": ("trees/members", 0, 9),
    "edges out of order": ("features/edges", 0, np.inf),
    "NaN edge": ("features/edges", 0, np.nan),
    "edges past the end": ("features/edge_starts", -1, 10**6),
    "negative edge start": ("features/edge_starts", 1, -1),
}
OF_BLOCKS = {
    "unknown block": ("features/owners", 0, 99),
    "score before a column": ("features/owners", [0, -1], None),
    "column past the end": ("values/columns", 0, 99),
    "negative column": ("calendar/columns", 0, -1),
    "calendar of a number": ("calendar/columns", 0, 0),
    "unknown part of a date": ("calendar/parts", 0, 9),
    "value of a category": ("values/columns", 0, 4),
    "second column past the end": ("arithmetic/others", 0, 99),
    "ratio to a category": ("arithmetic/others", 0, 4),
    "unknown operator": ("arithmetic/operators", 0, 2),
    "input past the end": ("ridge/inputs", -1, 10**6),
    "terms past the end": ("ridge/term_starts", -1, 10**6),
    "terms of other buckets": ("ridge/term_starts", 1, 1),
    "keys out of order": ("statistics/keys", 0, 10**6),
    "negative key": ("statistics/keys", 0, -1),
}
OF_RELEASED_FEATURES = {
    "unknown kind": ("features/definitions", (0, 0), 99),
    "column past the end": ("features/definitions", 0, (VALUE, 99, 0)),
    "negative column": ("features/definitions", 0, (CALENDAR, -1, 0)),
    "second column past the end": ("features/definitions", 0, (RATIO, 0, 99)),
    "calendar of a number": ("features/definitions", 0, (CALENDAR, 0, 0)),
    "value of a category": ("features/definitions", 0, (VALUE, 4, 0)),
    "ratio to a category": ("features/definitions", 1, (RATIO, 0, 4)),
    "encoder past the end": ("features/definitions", 0, (LOOKUP, 99, 0)),
    "slot past the end": ("features/definitions", 0, (LOOKUP, 0, 99)),
    "score past the end": ("features/definitions", -1, (SCORE, 99, 0)),
    "terms past the end": ("features/term_starts", -1, 10**6),
    "keys out of order": ("encoders/0/keys", 0, 10**6),
    "negative key": ("encoders/0/keys", 0, -1),
}


@pytest.mark.parametrize("fault", TAMPERINGS)
def test_a_tampered_array_is_refused(sound, load, fault):
    (header, arrays), (name, place, value) = unpacked(sound), TAMPERINGS[fault]
    arrays[name][place] = value
    with pytest.raises(ValueError, match="damaged"):
        load(container.pack(header, arrays))


@pytest.mark.parametrize("fault", OF_BLOCKS)
def test_a_tampered_block_is_refused(load, fault):
    name, place, value = OF_BLOCKS[fault]
    holders = {"arithmetic": "regressor.gbt", "ridge": "best.gbt", "features": "best.gbt"}
    header, arrays = unpacked(in_present_format(holders.get(name.split("/")[0], "classifier.gbt")))
    array = arrays[array_name(header, name)]
    array[place] = array[place[::-1]] if value is None else value
    with pytest.raises(ValueError, match="damaged"):
        load(container.pack(header, arrays))


@pytest.mark.parametrize("fault", OF_RELEASED_FEATURES)
def test_a_tampered_feature_of_a_released_file_is_refused(released, load, fault):
    (header, arrays), (name, place, value) = unpacked(released), OF_RELEASED_FEATURES[fault]
    arrays[name][place] = value
    with pytest.raises(ValueError, match="damaged"):
        load(container.pack(header, arrays))


def test_an_absent_or_misshapen_array_is_refused(sound, load):
    header, arrays = unpacked(sound)
    for name, array in arrays.items():
        others = {key: value for key, value in arrays.items() if key != name}
        changes = [{}, {name: array[None]}]
        if array.size and not name.startswith("history/"):
            changes.append({name: array[..., :-1]})
        for change in changes:
            with pytest.raises(ValueError, match="damaged"):
                load(container.pack(header, others | change))


def test_a_flipped_bit_is_refused_or_changes_nothing(sound, load):
    rng, rows = np.random.default_rng(0), read_rows(FOLDER)
    expected = load(sound).predict_proba(rows)
    for place in [*rng.integers(0, len(sound), 100), *-rng.integers(1, 1500, 150)]:
        data = bytearray(sound)
        data[place] ^= 1 << rng.integers(8)
        try:
            model = load(data)
        except ValueError:
            continue
        assert_array_equal(model.predict_proba(rows), expected)


def assert_refused_or_usable(load, data, rows):
    try:
        model = load(data)
        *_, staged = model.staged_decision_function(rows)  # may refuse the columns, or n_jobs
    except ValueError:
        return
    logits = model.decision_function(rows)
    assert_array_equal(model.decision_function(rows[:3]), logits[:3])
    assert_array_equal(staged, logits)
    assert model.feature_importances_.shape == (model.n_features_in_,)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_fuzzed_arrays_are_refused_or_usable(sound, load):
    rng, rows, (header, arrays) = np.random.default_rng(0), read_rows(FOLDER), unpacked(sound)
    names = [name for name, array in arrays.items() if array.size]
    names += ["trees/nodes", *(name for name in names if name.startswith("features/"))] * 4
    for name in rng.choice(names, 300):
        array = arrays[name].copy()
        values = [-2, -1, 0, 1, 2, 3, 4, 7, 255, 256, 2**31 - 1, -(2**31)]
        values += [np.nan, np.inf] if array.dtype.kind == "f" else []
        array.flat[rng.integers(array.size)] = values[rng.integers(len(values))]
        assert_refused_or_usable(load, container.pack(header, arrays | {name: array}), rows)


def paths_in(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        yield (*path, key)
        if isinstance(child, dict | list):
            yield from paths_in(child, (*path, key))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_fuzzed_headers_are_refused_or_usable(sound, load):
    rng, rows = np.random.default_rng(0), read_rows(FOLDER)
    paths = list(paths_in(json.loads(entries_of(sound)["header.json"])))
    values = [None, True, -1, 0, 2, 10**400, 1e308, float("nan"), "", "auto", [], [[]], {}]
    for i, j in rng.integers(0, [len(paths), len(values)], (500, 2)):
        assert_refused_or_usable(load, with_header(sound, paths[i], values[j]), rows)
