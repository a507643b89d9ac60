"""The decorators behind every compiled function, and the notice of a cold start.

Compiled code never allocates: callers hand it every array. That lets Numba drop reference
counting, whose atomic updates would otherwise cost more than the work on a small node.
"""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import event
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock

from gbtrees.ops.runtime.cache import KernelCache

Compiled = Callable[..., Any]
Scalar = Any  # a number in compiled code whose exact width matters, which Python's types cannot say

_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "_nrt": False,
}


def source_digest(folder: Path) -> str:
    """Return a hash of all the source under `folder`, which goes into every kernel's cache key.

    Numba's cache notices edits to a kernel's own file only, not to the functions that it inlines.
    """
    digest = hashlib.sha256(repr(numba.config.BOUNDSCHECK).encode())
    for path in sorted(folder.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


_DIGEST = source_digest(Path(__file__).parents[1])

if hasattr(os, "register_at_fork"):
    # A fork waits for any thread that compiles or loads a kernel, or the child would wait for good.
    os.register_at_fork(
        before=global_compiler_lock._lock.acquire,
        after_in_parent=global_compiler_lock._lock.release,
        after_in_child=global_compiler_lock._lock.release,
    )


def kernel(function: Compiled) -> Compiled:
    """Compile `function` on its first call from Python, cached on disk where that is possible."""
    function.__qualname__ += f"_{_DIGEST}"  # the cache files are named after it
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


INLINE_OPTIONS = {"_nrt": False, "forceinline": True, "pipeline_class": _InlinedOnly}


def inlined(function: Compiled) -> Compiled:
    """Compile `function` for use inside kernels only. Calling it from Python is not possible."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS | INLINE_OPTIONS)(function)


def view(function: Compiled) -> Compiled:
    """Compile a function that returns a view, which Numba itself must inline for want of counts."""
    return numba.njit(inline="always", **_OPTIONS)(function)


class _ColdStartNotice(event.Listener):
    """Says once per process why the first call is slow."""

    said = False

    def on_start(self, event: Any) -> None:
        module = event.data["dispatcher"].py_func.__module__ or ""  # it hears users' functions too
        if not self.said and module.startswith("gbtrees."):
            self.said = True
            logging.getLogger("gbtrees").warning(
                "gbtrees is compiling its kernels for this machine, which takes some seconds. "
                "They are cached for later runs if a cache folder is writable (NUMBA_CACHE_DIR)."
            )

    def on_end(self, event: Any) -> None:
        pass


event.register("numba:compile", _ColdStartNotice())
