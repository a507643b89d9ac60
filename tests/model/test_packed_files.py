"""A stored model with hidden units, whose trees are packed: its answers, and its damaged forms."""

import copy
import json
import zipfile

import numpy as np
import pytest
from make_best_fixture import smooth_rows
from make_fixture import FIXTURES
from numpy.testing import assert_allclose, assert_array_equal

import gbtrees
from gbtrees.model.file import container

FILES = sorted(FIXTURES.glob("v*/best.gbt"))
X, Y = smooth_rows()


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.parent.name)
def test_it_predicts_as_it_did_and_trains_further(path):
    model, expected = gbtrees.load(path), json.loads(path.with_suffix(".json").read_text())
    assert_allclose(model.predict(X[::20]), expected, rtol=1e-6)
    assert model.score(X, Y + 1) < copy.copy(model).partial_fit(X, Y + 1).score(X, Y + 1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_fuzzed_arrays_are_refused_or_usable(load):
    with FILES[-1].open("rb") as file:
        header, arrays = container.unpack(file)
    names = [name for name in arrays if name.startswith(("trees/", "features/"))]
    names = [name for name in names if arrays[name].size] + ["trees/splits", "trees/features"] * 4
    assert any(name.endswith("/loadings") for name in names)
    rng, n_refused = np.random.default_rng(0), 0
    for name in rng.choice(names, 150):
        array, values = arrays[name].copy(), [-2, -1, 0, 1, 2, 3, 16, 255, 2**31 - 1, -(2**31)]
        array.flat[rng.integers(array.size)] = rng.choice(values)
        array = array[..., : -1 if rng.random() < 0.1 else None]
        try:
            model = load(container.pack(header, arrays | {name: array}))
        except ValueError:
            n_refused += 1
            continue
        assert_array_equal(model.predict(X[:3]), model.predict(X[:100])[:3])
        assert model.shap_values(X[:1]).values.shape == (1, 3)
    assert 40 < n_refused < 150


def test_a_flipped_bit_is_refused_or_changes_nothing(load):
    sound, rng = FILES[-1].read_bytes(), np.random.default_rng(0)
    expected = load(sound).predict(X[:9])
    for place in rng.integers(0, len(sound), 200):
        data = bytearray(sound)
        data[place] ^= 1 << rng.integers(8)
        try:
            model = load(data)
        except ValueError:
            continue
        assert_array_equal(model.predict(X[:9]), expected)


def test_a_file_that_would_swell_hugely_is_refused(tmp_path):
    (path := tmp_path / "bomb.gbt").write_bytes(FILES[-1].read_bytes())
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("more", bytes(70 << 20))
    with pytest.raises(ValueError, match="too large"):
        gbtrees.load(path)
