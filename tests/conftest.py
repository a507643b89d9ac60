"""Settings for every test. Being here, this file also lets them import `samples` and `inside`."""

import os
import signal
import sys
from importlib.metadata import distributions

import pytest
from absent_peers import stand_in_for_absent_peers
from hypothesis import settings

from gbtrees.ops.runtime import kernels
from gbtrees.training.config import tuned
from gbtrees.training.tuning import ProbeSettings

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Tests spend their time compiling JAX's programs, not running them.
_XLA_FLAGS = "--xla_backend_optimization_level=0"
if any(jaxlib.version.startswith("0.10.") for jaxlib in distributions(name="jaxlib")):
    _XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false"  # a flag that other releases refuse
os.environ.setdefault("XLA_FLAGS", _XLA_FLAGS)
# A shell starts background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)
pytest.register_assert_rewrite("inside")
stand_in_for_absent_peers()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def short_probes():
    with tuned(probes={"parameters": ProbeSettings().parameters | {"n_estimators": 4}}):
        yield


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture(autouse=True)
def no_kernel_is_compiled():
    """Fail a test in which shipped code declines its arguments: users would wait for Numba."""
    yield
    declined = [one.name for one in kernels._KERNELS if "dispatcher" in vars(one) and one.shipped]
    for one in kernels._KERNELS:
        if one.name in declined:
            del one.dispatcher
    assert not declined
