"""A stored model of text and time predicts as it did, trains further, and is checked on loading."""

import copy
import json
from contextlib import suppress

import numpy as np
import pytest
from make_fixture import FIXTURES
from make_forecast_fixture import answers, raw_rows
from numpy.testing import assert_allclose

import gbtrees
from gbtrees.model.file import container

FILES = sorted(FIXTURES.glob("v*/forecast.gbt"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.parent.name)
def test_it_predicts_as_it_did_and_trains_further(path):
    model, (frame, y) = gbtrees.load(path), raw_rows()
    assert model.forecast_["trend"] != "none"
    assert set(model.shap_words(frame[:2])["column"]) == {"note", "tags"}
    for name, expected in json.loads(path.with_suffix(".json").read_text()).items():
        assert_allclose(answers(model, frame)[name], expected, rtol=1e-6)
    later = frame[400:], y[400:] + 20
    assert model.score(*later) < copy.copy(model).partial_fit(*later).score(*later)


def places_in(data):
    """Yield each container in `data` with each of its first few keys."""
    keys = list(data) if isinstance(data, dict) else range(min(len(data), 3))
    for key in keys:
        yield data, key
        if isinstance(data[key], dict | list):
            yield from places_in(data[key])


def test_a_damaged_header_is_refused_or_safe(tmp_path):
    with FILES[-1].open("rb") as file:
        header, arrays = container.unpack(file)
    columns, frame = header["model"]["schema"]["columns"], raw_rows()[0][::40]
    places = [
        *places_in(header["forecast"]),
        *places_in(columns[0]),
        *places_in(columns[3]),
    ]
    values = [None, -1, 0, 7, 2**40, 10**400, float("nan"), 1e308, "", "x", [], {}, [[0]]]
    n_refused = 0
    for i, k in np.random.default_rng(0).integers(0, [len(places), len(values)], (150, 2)):
        holder, key = places[i]
        sound, holder[key] = holder[key], values[k]
        with suppress(ValueError):  # NaN is no JSON
            (tmp_path / "m.gbt").write_bytes(container.pack(header, arrays))
        holder[key] = sound
        try:
            model = gbtrees.load(tmp_path / "m.gbt")
            model.predict(frame), model.shap_values(frame), model.forecast_
        except (OSError, ValueError):
            n_refused += 1
    assert 50 < n_refused < 150
