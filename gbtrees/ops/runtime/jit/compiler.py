"""Making Numba's objects for `gbtrees.ops.runtime.kernels`, and the notice of a cold start."""

import logging
import os
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import event
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import overload

from gbtrees.ops.runtime.jit.cache import KernelCache
from gbtrees.ops.runtime.kernels import Compiled
from gbtrees.ops.runtime.signatures import Fields, Signature

_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "_nrt": False,
}


if hasattr(os, "register_at_fork"):
    # A fork waits for any thread that compiles or loads a kernel, or the child would wait for good.
    os.register_at_fork(
        before=global_compiler_lock._lock.acquire,
        after_in_parent=global_compiler_lock._lock.release,
        after_in_child=global_compiler_lock._lock.release,
    )


def as_kernel(function: Compiled, digest: str) -> Any:
    """Return a dispatcher that is cached on disk, where that is possible.

    Numba's cache notices edits to a function's own file only, so its files are named by `digest`.
    """
    function.__qualname__ += f"_{digest}" + "_checked" * bool(numba.config.BOUNDSCHECK)
    compiled = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # no cache folder is writable
        compiled._cache = KernelCache(function)
    return compiled


class _InlinedOnly(Compiler):
    """Leaves optimising a function, and making its machine code, to the kernels that inline it.

    Numba would do both again at every level of nesting, which doubles a cold start. Should Numba
    rename what is used here, compiling is slower and nothing else changes.
    """

    def compile_extra(self, function: Compiled) -> Any:
        library = self.state.library = self.state.targetctx.codegen().create_library("inlined")

        def set_aside() -> None:
            library._shared_module = library._final_module.clone()  # what callers link to
            for kept, own in zip(
                library._shared_module.functions, library._final_module.functions, strict=True
            ):
                if not own.is_declaration and own.linkage.name in ("external", "linkonce_odr"):
                    kept.linkage, own.linkage = "linkonce_odr", "available_externally"

        if all(hasattr(library, name) for name in ("_final_module", "_shared_module")):
            library._optimize_final_module = set_aside
        return super().compile_extra(function)


_INLINE_OPTIONS = {"_nrt": False, "forceinline": True, "pipeline_class": _InlinedOnly}


def as_inlined(function: Compiled) -> Any:
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS | _INLINE_OPTIONS)(function)


def as_view(function: Compiled) -> Any:
    return numba.njit(inline="always", **_OPTIONS)(function)


def as_choice(dense: Compiled, sparse: Compiled) -> Compiled:
    def stand_in(*args: Any) -> None:
        """Numba replaces this by the type of the first argument."""

    @overload(stand_in, jit_options=_INLINE_OPTIONS, strict=False)
    def choose(table: Any, *args: Any) -> Compiled:
        return dense if isinstance(table, types.Array) else sparse

    return stand_in


def type_of(function: Any) -> Any:
    """Return Numba's type for a function, which may have been made in the midst of compiling."""
    cpu_target.typing_context.refresh()
    cpu_target.target_context.refresh()
    return cpu_target.typing_context.resolve_value_type(function)


def argument_types(signature: Signature) -> tuple[Any, ...]:
    return tuple(map(_numba_type, signature.arguments))


def _numba_type(declared: Any) -> Any:
    if isinstance(declared, Fields):
        return types.BaseTuple.from_types(list(map(_numba_type, declared)), declared.owner)
    if isinstance(declared, tuple):
        return types.Array(numba.from_dtype(declared[0]), declared[1], "C")
    return numba.from_dtype(np.dtype(np.int64 if declared is int else declared))


class _ColdStartNotice(event.Listener):
    """Says once per process why the first call is slow."""

    said = False

    def on_start(self, event: Any) -> None:
        module = event.data["dispatcher"].py_func.__module__ or ""  # it hears users' functions too
        if not self.said and module.startswith("gbtrees."):
            self.said = True
            logging.getLogger("gbtrees").warning(
                "gbtrees is compiling its kernels, which takes some seconds, since this install "
                "has none for its source and this processor. They are cached for later runs if a "
                "cache folder is writable (NUMBA_CACHE_DIR)."
            )

    def on_end(self, event: Any) -> None:
        pass


event.register("numba:compile", _ColdStartNotice())
