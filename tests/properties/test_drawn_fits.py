"""What holds for any loss, table and parameters."""

import pickle

from drawn_fits import fit_naively, fits
from hypothesis import given, settings
from hypothesis import strategies as st
from inside import assert_same_model
from numpy.testing import assert_array_equal
from sample_tasks import KINDS
from samples import raw
from sklearn.base import clone

import gbtrees

STORABLE = [kind for kind in KINDS if not kind.startswith("own")]


@given(fits())
def test_the_kernels_give_the_naive_boosters_model(fit):
    model, arguments = fit
    assert_same_model(model.fit(**arguments), fit_naively(model, arguments), 1e-12)


@settings(max_examples=40)
@given(fits(STORABLE), st.lists(st.sampled_from(["partial_fit", "compress"]), max_size=2))
def test_a_loaded_model_predicts_and_learns_as_the_saved_one(tmp_path_factory, fit, steps):
    (model, arguments), path = fit, tmp_path_factory.getbasetemp() / "drawn.gbt"
    model.fit(**arguments)
    for step in [*steps, "partial_fit"]:
        model.save(path)
        loaded = gbtrees.load(path)
        assert_array_equal(raw(loaded, arguments["X"]), raw(model, arguments["X"]))
        assert_same_model(getattr(loaded, step)(**arguments), getattr(model, step)(**arguments))


@settings(max_examples=40)
@given(fits(STORABLE), st.integers(1, 3))
def test_a_warm_start_equals_one_long_fit(fit, n_more):
    model, arguments = fit
    longer = clone(model).set_params(n_estimators=model.n_estimators + n_more).fit(**arguments)
    model = pickle.loads(pickle.dumps(model.fit(**arguments)))
    model.set_params(n_estimators=longer.n_estimators, warm_start=True)
    assert_same_model(model.fit(**arguments), longer)
