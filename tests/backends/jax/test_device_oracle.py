from drawn_fits import fit_naively, fits
from hypothesis import given, settings
from inside import model_of
from numpy.testing import assert_allclose, assert_array_equal


@settings(max_examples=3)  # each compiles programs of its own
@given(fits(["squared_error", "targets"]))  # no `exp`, whose last bits differ on a device
def test_devices_grow_the_naive_boosters_trees(fit):
    model, arguments = fit
    expected = model_of(fit_naively(model, arguments))
    actual = model_of(model.set_params(backend="jax").fit(**arguments))
    assert_array_equal(actual.trees.nodes, expected.trees.nodes)
    assert_array_equal(actual.covers, expected.covers)
    assert_allclose(actual.trees.values, expected.trees.values, rtol=1e-4, atol=1e-5)
