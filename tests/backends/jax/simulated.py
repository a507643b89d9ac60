"""The four simulated devices that conftest.py asks for, and what goes on in them."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import jax
import numpy as np
from inside import model_of
from numpy.testing import assert_array_equal

from gbtrees.backends.jax import backend
from gbtrees.backends.jax.shapes import RowLayout
from gbtrees.backends.jax.state import DeviceProgram, new_state
from gbtrees.backends.jax.tables import ShardedTable


def state_on(n_devices=4, platform="cpu", mixed_precision=False):
    assert len(jax.devices()) >= n_devices
    state = new_state(mixed_precision, jax.devices()[:n_devices])
    return replace(state, platform=platform)


def on_devices(n_devices=4, platform="cpu"):
    """Within this, estimators see so many devices, which run the programs of that platform."""
    return patch.object(
        backend, "new_state", lambda is_mixed: state_on(n_devices, platform, is_mixed)
    )


_COMPILED = []


def _note(event, seconds, **details):
    if event == "/jax/core/compile/backend_compile_duration":
        _COMPILED.append(details.get("fun_name"))


jax.monitoring.register_event_duration_secs_listener(_note)


@contextmanager
def compilations():
    """Collects the name of each program that JAX compiles."""
    _COMPILED.clear()
    names = []
    yield names
    names += _COMPILED


@contextmanager
def traffic():
    """Collects the name of each program that is launched, and the bytes of all that it returns.

    An array that stays split between the devices counts only if the host collects it.
    """
    launch, collect = DeviceProgram.__call__, RowLayout.collect
    seen = SimpleNamespace(programs=[], n_bytes=0)

    def launched(program, *arguments, **options):
        results = launch(program, *arguments, **options)
        seen.programs.append(program.name)
        seen.n_bytes += sum(x.nbytes for x in jax.tree.leaves(results) if x.is_fully_replicated)
        return results

    def collected(layout, array):
        seen.n_bytes += array.nbytes
        return collect(layout, array)

    with (
        patch.object(DeviceProgram, "__call__", launched),
        patch.object(RowLayout, "collect", collected),
    ):
        yield seen


@contextmanager
def loading_of(estimator):
    """Requires that the first thing loaded within is this leaf table, in four shards."""
    model, load = model_of(estimator), ShardedTable.load
    with patch.object(ShardedTable, load.__name__, autospec=True, side_effect=load) as loads:
        yield
    shards = [call.args[1:] for call in loads.call_args_list[:4]]
    assert [shard[2:] for shard in shards] == [(4, 0), (4, 1), (4, 2), (4, 3)]
    assert_array_equal(np.vstack([shard[0] for shard in shards]), model.trees.values)
    assert_array_equal(np.vstack([shard[1] for shard in shards]), model.accumulators)
