"""Numba's objects for `gbtrees.ops.runtime.kernels`, their LLVM source, and their cache on disk.

Every use of Numba's private parts is here. Read it before raising the bound in pyproject.toml.
"""

import hashlib
import logging
import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.serialize import dumps
from numba.extending import overload

from gbtrees.ops.runtime.kernels import Compiled, Fields, Kernel, Signature
from gbtrees.ops.runtime.threads import hold_during_fork

ENTRY = "entry"  # the one function that `source_of` exports

_ARRAY_FIELDS = ("meminfo", "parent", "nitems", "itemsize", "data", "shape", "strides")
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "_nrt": False,
}
_CHECKSUM_BYTES = hashlib.sha256().digest_size

# A fork waits for any thread that compiles or loads a kernel, or the child would wait for good.
hold_during_fork(global_compiler_lock._lock)


def as_kernel(function: Compiled, digest: str) -> Any:
    """Return a dispatcher that is cached on disk, where that is possible.

    Numba's cache notices edits to a function's own file only, so its files are named by `digest`.
    """
    function.__qualname__ += f"_{digest}_checked" if numba.config.BOUNDSCHECK else f"_{digest}"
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
            for shared, final in zip(
                library._shared_module.functions, library._final_module.functions, strict=True
            ):
                if not final.is_declaration and final.linkage.name in ("external", "linkonce_odr"):
                    shared.linkage = "linkonce_odr"
                    final.linkage = "available_externally"

        if all(hasattr(library, name) for name in ("_final_module", "_shared_module")):
            library._optimize_final_module = set_aside
        return super().compile_extra(function)


_INLINE_OPTIONS = {"_nrt": False, "forceinline": True, "pipeline_class": _InlinedOnly}


def as_inlined(function: Compiled) -> Any:
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS | _INLINE_OPTIONS)(function)


def as_expanded(function: Compiled) -> Any:
    return numba.njit(inline="always", **_OPTIONS)(function)


def as_choice(dense: Compiled, other: Compiled, dtype: type | None) -> Compiled:
    def stand_in(*args: Any) -> None:
        """Numba replaces this by the type of the first argument."""

    @overload(stand_in, jit_options=_INLINE_OPTIONS, strict=False)
    def choose(table: Any, *args: Any) -> Compiled:
        if not isinstance(table, types.Array):
            return other
        return dense if dtype is None or table.dtype == numba.from_dtype(dtype) else other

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


def source_of(kernel: Kernel, number: int) -> str:
    """Return one signature in LLVM's language, behind the entry point that `shipped.c` calls."""
    logging.getLogger("gbtrees").setLevel(logging.ERROR)  # compiling is no news here
    signature = kernel.signatures[number]
    results = [numba.int64 if code == "i" else numba.float64 for code in signature.results]
    returned = numba.types.Tuple(results) if results[1:] else (results or [numba.none])[0]
    dispatcher, arguments = as_inlined(kernel.function), argument_types(signature)
    dispatcher.compile(returned(*arguments))
    compiled = dispatcher.overloads[arguments]
    _check_array_layout(compiled.target_context)
    inner = binding.parse_assembly(str(compiled.library._get_module_for_linking()))
    kind = compiled.target_context.call_conv.get_function_type(returned, arguments)
    module = binding.parse_assembly(str(_entry_point(kind, compiled.fndesc.mangled_name, inner)))
    module.link_in(inner)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != ENTRY:
            value.linkage = "internal"
    return str(module)


def _entry_point(kind: Any, name: str, inner: Any) -> ir.Module:
    """Return ``int entry(int64 *arguments, int64 *results)``.

    Numba's function takes a place for its results, one for an exception, and then its arguments
    taken apart into scalars. Each of those has a word to itself in `arguments`.
    """
    module, words = ir.Module(), ir.IntType(64).as_pointer()
    module.triple, module.data_layout = inner.triple, inner.data_layout
    entry = ir.Function(module, ir.FunctionType(kind.return_type, [words, words]), ENTRY)
    builder, (arguments, results) = ir.IRBuilder(entry.append_basic_block()), entry.args
    values = [builder.bitcast(results, kind.args[0]), builder.alloca(kind.args[1].pointee)]
    for i, scalar in enumerate(kind.args[2:]):
        word = builder.gep(arguments, [ir.IntType(32)(i)])
        values.append(builder.load(builder.bitcast(word, scalar.as_pointer())))
    builder.ret(builder.call(ir.Function(module, kind, name), values))
    return module


def _check_array_layout(context: Any) -> None:
    """With another layout the build would succeed, and the kernels would read the wrong words."""
    fields = context.data_model_manager[types.Array(types.int8, 1, "C")]._fields
    if fields != _ARRAY_FIELDS:
        raise RuntimeError(f"Numba's arrays have {fields}, and shipped.c writes {_ARRAY_FIELDS}.")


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


class KernelCache(FunctionCache):
    """A cache on disk whose worst outcome, whatever state it is in, is compiling again.

    Numba's own lists a function's entries in an index, and trusts what it reads. An empty or
    damaged file then crashes, and two processes that compile at once can each list the other's
    code. Here each entry is one file under a checksum, and is put in place in one step.

    Raises RuntimeError if no cache folder is writable.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        origin = numba.__version__, self._impl.locator.get_source_stamp()
        self._cache_file = _Entries(Path(self.cache_path), self._impl.filename_base, origin)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # such as a full disk, or a folder that has become read-only
            super().save_overload(signature, compiled)


class _Entries:
    """One kernel's files. The checksum covers their `origin` too, so a stale one fails it."""

    def __init__(self, folder: Path, name: str, origin: Any) -> None:
        self._folder = folder
        self._name = name
        self._origin = repr(origin).encode()

    def load(self, key: Any) -> Any:
        try:
            data = self._path(key).read_bytes()
        except OSError:
            return None
        content = data[_CHECKSUM_BYTES:]
        if data[:_CHECKSUM_BYTES] != self._checksum(content):
            return None
        stored_key, compiled = pickle.loads(content)
        return compiled if stored_key == key else None

    def save(self, key: Any, compiled: Any) -> None:
        content = dumps((key, compiled))
        draft = self._folder / f"{uuid.uuid4().hex}.tmp"
        try:
            draft.write_bytes(self._checksum(content) + content)
            draft.replace(self._path(key))
        finally:
            draft.unlink(missing_ok=True)

    def _path(self, key: Any) -> Path:
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return self._folder / f"{self._name}.{digest}.nbc"

    def _checksum(self, content: bytes) -> bytes:
        return hashlib.sha256(self._origin + content).digest()
