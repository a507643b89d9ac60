"""The decorators behind every compiled function, and the register of kernels.

A *kernel* is called from Python. It runs the machine code that was shipped with the package, if
that was made from this very source and suits the processor. Otherwise Numba compiles it.

Compiled code never allocates: callers hand it every array. That lets Numba drop reference
counting, whose atomic updates would otherwise cost more than the work on a small node.
"""

import hashlib
import importlib
import os
import threading
from collections.abc import Callable
from functools import cache, cached_property, update_wrapper
from pathlib import Path
from typing import Any

from gbtrees.ops.runtime.signatures import Signature, signatures_of

Compiled = Callable[..., Any]
Scalar = Any  # a number in compiled code whose exact width matters, which Python's types cannot say

_PACKAGE = Path(__file__).parents[2]
_KERNELS: list["Kernel"] = []
_LOADING = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit half an import of Numba
    os.register_at_fork(
        before=_LOADING.acquire, after_in_parent=_LOADING.release, after_in_child=_LOADING.release
    )


class Kernel:
    """A function whose annotations give its signatures: see `gbtrees.ops.runtime.signatures`."""

    def __init__(self, function: Compiled) -> None:
        update_wrapper(self, function)
        self.function, self.name = function, f"{function.__module__}.{function.__name__}"

    def __call__(self, *arguments: Any) -> Any:
        if shipped := self.shipped:
            result = shipped_code().call(shipped, arguments)
            if result is not NotImplemented:
                return result
        return self.dispatcher(*arguments)

    def __reduce__(self) -> str:
        return self.function.__name__

    @cached_property
    def signatures(self) -> list[Signature]:
        return signatures_of(self.function)

    @cached_property
    def digest(self) -> str:
        """A hash of all the source that the kernel's machine code may depend on."""
        source = Path(self.function.__code__.co_filename).read_bytes()
        return hashlib.sha256(_ops_digest() + source).hexdigest()[:12]

    def symbol(self, number: int, instruction_set: str) -> str:
        """Return the name of the shipped code for one of the signatures."""
        name = f"{self.name}_{self.digest}_{number}_{instruction_set}"
        return name.replace(".", "_").replace("-", "_")

    @cached_property
    def shipped(self) -> list[tuple[Any, list[Any], str]]:
        """For each signature that has shipped code: that code, its arguments and its results."""
        if (code := shipped_code()) is None:
            return []
        for instruction_set in code.instruction_sets():
            found = [
                code.find(self.symbol(i, instruction_set)) for i in range(len(self.signatures))
            ]
            if all(found):
                pairs = zip(found, self.signatures, strict=True)
                return [(entry, one.arguments, one.results) for entry, one in pairs]
        return []

    @cached_property
    def dispatcher(self) -> Any:
        """Numba's, which compiles the function for whatever it is given."""
        return load_jit("compiler").as_kernel(self.function, self.digest)


class Deferred:
    """Stands for a function of compiled code, which is made when Numba first meets it."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._made = cache(make)

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError("This function exists only in compiled code.")

    @property
    def _numba_type_(self) -> Any:
        return load_jit("compiler").type_of(self._made())

    def __getattr__(self, name: str) -> Any:
        if name not in ("py_func", "targetoptions"):  # by which Numba itself inlines a function
            raise AttributeError(name)
        return getattr(self._made(), name)


def kernel(function: Compiled) -> Compiled:
    """Register `function` as a kernel."""
    _KERNELS.append(Kernel(function))
    return _KERNELS[-1]


def inlined(function: Compiled) -> Compiled:
    """Mark `function` as one for use inside kernels only."""
    return Deferred(lambda: load_jit("compiler").as_inlined(function))


def view(function: Compiled) -> Compiled:
    """As `inlined`, for a function that returns a view. Numba must inline it for want of counts."""
    return Deferred(lambda: load_jit("compiler").as_view(function))


def by_storage(dense: Compiled, sparse: Compiled) -> Compiled:
    """Return a function that is `dense` if its first argument is an array, and else `sparse`."""
    return Deferred(lambda: load_jit("compiler").as_choice(dense, sparse))


def all_kernels() -> list[Kernel]:
    """Import every module that has a kernel, and return them all."""
    for path in sorted(_PACKAGE.rglob("*.py")):
        if b"\n@kernel" in path.read_bytes():
            parts = path.relative_to(_PACKAGE.parent).with_suffix("").parts
            importlib.import_module(".".join(parts))
    return [one for one in _KERNELS if one.name.startswith("gbtrees.")]


def warm_up() -> None:
    """Compile and cache any kernel that was not shipped for this processor.

    An ordinary install has them all, so this is for a development checkout, an install that was
    built without a C compiler, or a rare processor. The cache is kept beside the package, unless
    NUMBA_CACHE_DIR names another folder.
    """
    for one in all_kernels():
        for signature in () if one.shipped else one.signatures:
            one.dispatcher.compile(load_jit("compiler").argument_types(signature))


@cache
def shipped_code() -> Any:
    """Return the extension module, or None if there is none or if indices are to be checked."""
    if os.environ.get("NUMBA_BOUNDSCHECK", "0") not in ("", "0"):
        return None
    try:
        return importlib.import_module("gbtrees.ops.runtime._shipped")
    except ModuleNotFoundError:
        return None


def load_jit(name: str) -> Any:
    """Import a module of `gbtrees.ops.runtime.jit`, and with it Numba."""
    with _LOADING:
        return importlib.import_module(f"gbtrees.ops.runtime.jit.{name}")


def source_digest(folder: Path) -> bytes:
    """Return a hash of all the source under `folder`, whose functions any kernel may inline."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*.py"), key=Path.as_posix):
        digest.update(path.read_bytes())
    return digest.digest()


@cache
def _ops_digest() -> bytes:
    return source_digest(_PACKAGE / "ops")
