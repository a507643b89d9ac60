"""Four simulated devices. JAX reads their number once, so every test file imports this first."""

import os
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import jax

from gbtrees.backends.devices import backend
from gbtrees.backends.devices.state import new_state


def state_on(n_devices=4, has_matrix_unit=False, mixed_precision=False):
    assert len(jax.devices()) >= n_devices
    state = new_state(mixed_precision, jax.devices()[:n_devices])
    return replace(state, has_matrix_unit=has_matrix_unit)


def on_devices(n_devices=4, has_matrix_unit=False):
    """Within this, estimators see so many devices, and may sum as they would on a TPU."""
    return patch.object(
        backend, "new_state", lambda is_mixed: state_on(n_devices, has_matrix_unit, is_mixed)
    )


@contextmanager
def compilations():
    """Collects the name of each program that JAX compiles."""
    names = []

    def note(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
