"""Vectors, atomics and stack arrays for kernels, by name. Importing them loads no Numba."""

from functools import cache

from gbtrees.ops.runtime.kernels import Compiled, Deferred, load_jit


def __getattr__(name: str) -> Compiled:
    """Return the function of that name in `jit/vectors.py` or `jit/hardware.py`."""
    if name.startswith("_"):
        raise AttributeError(name)
    return _deferred(name)


@cache
def _deferred(name: str) -> Compiled:
    return Deferred(lambda: (vars(load_jit("vectors")) | vars(load_jit("hardware")))[name])
