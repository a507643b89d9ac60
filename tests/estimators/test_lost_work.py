"""A fit is not lost or mixed up with another, and a file does not choose where one runs."""

import io
import pickle
import zipfile

import dask
import dask.array as da
import numpy as np
import pytest
from inside import assert_same_model
from numpy.testing import assert_array_equal
from samples import PRESETS, estimator_for, numbers

import gbtrees
from gbtrees import ClusterSpec
from gbtrees.model.file import container


def test_a_file_neither_keeps_nor_sets_a_cluster_or_a_folder(tmp_path):
    path, folder = tmp_path / "m.gbt", tmp_path / "chosen"
    model = estimator_for().fit(*numbers())
    model.set_params(checkpoint_dir=folder, cluster=ClusterSpec("PREMIUM_1")).save(path)
    assert b"chosen" not in path.read_bytes() and b"PREMIUM" not in path.read_bytes()
    assert pickle.loads(pickle.dumps(model)).checkpoint_dir == folder

    header, arrays = container.unpack(io.BytesIO(path.read_bytes()))
    header["arguments"] |= {"checkpoint_dir": str(folder), "cluster": {"cluster": {}}}
    path.write_bytes(container.pack(header, arrays))
    assert b"chosen" in zipfile.ZipFile(path).read("header.json")
    loaded = gbtrees.load(path)
    assert (loaded.cluster, loaded.checkpoint_dir) == (None, None)


def test_a_checkpoint_that_cannot_be_written_costs_one_warning(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot be written"):
        first = estimator_for(checkpoint_dir=tmp_path / "file" / "below").fit(*numbers())
    monkeypatch.setattr("gbtrees.model.file.places.write_atomically", refuse)
    with pytest.warns(UserWarning, match="No space left") as caught:
        second = estimator_for(checkpoint_dir=tmp_path).fit(*numbers())
    assert len(caught) == 1
    for model in (first, second):
        assert_same_model(model, estimator_for().fit(*numbers()))


class Editable:
    """A loss and a scorer whose names and code stay the same when their behaviour changes."""

    def __init__(self, shortfall=1.0, curvature=1.0, power=2, n_calls=np.inf):
        vars(self).update(shortfall=shortfall, curvature=curvature, power=power, n_calls=n_calls)

    def loss(self, y, found):
        return np.where(found < y, self.shortfall, 1.0) * (found - y), self.curvature

    def score(self, model, X, y):
        self.n_calls -= 1
        if self.n_calls < 0:
            raise KeyboardInterrupt
        return -np.mean(abs(model.predict(X) - y) ** self.power)

    def fit(self, preset, folder):
        options = {"early_stopping": True, "derived_features": False, "checkpoint_dir": folder}
        model = estimator_for(preset=preset, loss=self.loss, scoring=self.score, **options)
        return model.fit(*numbers())


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("is_finished", [False, True])
def test_a_checkpoint_resumes_only_under_the_same_functions(preset, is_finished, tmp_path):
    if is_finished:
        Editable().fit(preset, tmp_path)
    else:
        with pytest.raises(KeyboardInterrupt):
            Editable(n_calls=6).fit(preset, tmp_path)
    stored = (tmp_path / "checkpoint.gbt").read_bytes()
    edits = [("loss", {"shortfall": 1.01}), ("loss", {"curvature": 2}), ("scoring", {"power": 1})]
    for name, edit in edits:
        with pytest.raises(ValueError, match=f"another {name} function"):
            Editable(**edit).fit(preset, tmp_path)
    assert (tmp_path / "checkpoint.gbt").read_bytes() == stored
    assert_same_model(Editable().fit(preset, tmp_path), Editable().fit(preset, None))


def test_dask_tells_two_fits_of_the_same_parameters_apart():
    X, y = numbers()
    models = [estimator_for().fit(X, y + shift) for shift in (0, 100)]
    assert len({dask.tokenize.tokenize(model) for model in [*models, estimator_for()]}) == 3
    ways = [
        lambda model: da.from_array(X).map_blocks(model.predict, drop_axis=1, dtype=float),
        lambda model: dask.delayed(type(model).predict, pure=True)(model, X),
        lambda model: dask.delayed(model, pure=True).predict(X),
    ]
    for lazy in ways:
        found = dask.compute(*map(lazy, models), scheduler="sync")
        assert_array_equal(found, [model.predict(X) for model in models])
