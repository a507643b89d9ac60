from drawn_fits import fit_naively, fits
from hypothesis import given, settings
from hypothesis import strategies as st
from inside import assert_same_model

from gbtrees import ClusterSpec


@settings(max_examples=6)
@given(fits(), st.integers(1, 3), st.integers(0, 2))
def test_a_cluster_gives_the_naive_boosters_model(address, fit, workers, servers):
    model, arguments = fit
    expected = fit_naively(model, arguments)
    spec = ClusterSpec("CUSTOM", workers=workers, parameter_servers=servers, address=address)
    assert_same_model(model.set_params(cluster=spec).fit(**arguments), expected, 1e-6)
