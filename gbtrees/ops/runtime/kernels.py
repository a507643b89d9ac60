"""The decorators behind every compiled function, and the register of kernels.

A *kernel* is called from Python. It runs the machine code that was shipped with the package, if
that was made from this very source and suits the processor. Otherwise Numba compiles it.

Compiled code never allocates: callers hand it every array. That lets Numba drop reference
counting, whose atomic updates would otherwise cost more than the work on a small node.

A kernel's annotations give the types that it is compiled for ahead of time. A parameter is an
`int`, `float`, `bool` or NumPy float; an array such as ``Array2[np.int32]``; records, as
``Annotated[Array1[np.void], dtype]``; or a named tuple of such fields. A union gives a signature
for each of its members. Unions with the same members, whatever their numbers of axes, vary
together.
"""

import hashlib
import importlib
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, update_wrapper
from itertools import product
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

import numpy as np

from gbtrees.ops.runtime.threads import hold_during_fork

Compiled = Callable[..., Any]
Scalar = Any  # a number in compiled code whose exact width matters, which Python's types cannot say

_PACKAGE = Path(__file__).parents[2]
_HAS_SOURCE = Path(__file__).with_suffix(".py").is_file()
_KERNELS: list["Kernel"] = []
_LOADING = threading.RLock()
hold_during_fork(_LOADING)  # a child must not inherit half an import of Numba
_SCALARS = {int: int, bool: bool, float: float, np.float64: float, np.float32: np.float32}


class Fields(list[Any]):
    """The types of the fields of a named tuple."""

    def __init__(self, owner: type, types: Iterable[Any]) -> None:
        super().__init__(types)
        self.owner = owner


class Signature(NamedTuple):
    """The types of a kernel's arguments and results, as `shipped.c` reads them."""

    arguments: list[Any]  # each is a scalar type, ``(dtype, n_axes)`` or `Fields`
    results: str  # "i" for each int and "f" for each float; several make a tuple


class Kernel:
    """A function that runs as shipped machine code, or else as Numba compiles it."""

    def __init__(self, function: Compiled) -> None:
        update_wrapper(self, function)
        self.function = function
        self.name = f"{function.__module__}.{function.__name__}"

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
        """A hash of all the source that the kernel's machine code may depend on.

        It is empty in a package that has only bytecode, whose source nobody can have edited.
        """
        if not _HAS_SOURCE:
            return ""
        source = Path(self.function.__code__.co_filename).read_bytes()
        return hashlib.sha256(_ops_digest() + source).hexdigest()[:12]

    def symbol(self, number: int, instruction_set: str) -> str:
        """Return the name of the shipped code for a signature. Without a digest, how it begins."""
        name = f"{self.name}_{number}_{instruction_set}_{self.digest}"
        return name.replace(".", "_").replace("-", "_")

    @cached_property
    def shipped(self) -> list[tuple[Any, list[Any], str]]:
        """For each signature that has shipped code: that code, its arguments and its results."""
        if (code := shipped_code()) is None:
            return []
        for instruction_set in code.instruction_sets():
            entries = [
                (code.find(self.symbol(i, instruction_set)), signature.arguments, signature.results)
                for i, signature in enumerate(self.signatures)
            ]
            if all(entry for entry, _, _ in entries):
                return entries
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


def expanded(function: Compiled) -> Compiled:
    """As `inlined`, but by Numba itself: to return a view, or to take a constant count of lanes."""
    return Deferred(lambda: load_jit("compiler").as_expanded(function))


def by_storage(dense: Compiled, other: Compiled, dtype: type | None = None) -> Compiled:
    """Return a function that is `dense` if its first argument is an array, of any given `dtype`."""
    return Deferred(lambda: load_jit("compiler").as_choice(dense, other, dtype))


def all_kernels() -> list[Kernel]:
    """Import every module that has a kernel, and return them all."""
    for path in sorted(_PACKAGE.rglob("*.py")):
        if b"\n@kernel" in path.read_bytes():
            parts = path.relative_to(_PACKAGE.parent).with_suffix("").parts
            importlib.import_module(".".join(parts))
    return [kernel for kernel in _KERNELS if kernel.name.startswith("gbtrees.")]


def warm_up() -> None:
    """Compile and cache any kernel that was not shipped for this processor.

    An ordinary install has them all, so this is for a development checkout, an install that was
    built without them, or a rare processor. The cache is kept beside the package, unless
    NUMBA_CACHE_DIR names another folder.
    """
    for kernel in all_kernels():
        if not kernel.shipped:
            for signature in kernel.signatures:
                kernel.dispatcher.compile(load_jit("compiler").argument_types(signature))


@cache
def shipped_code() -> Any:
    """Return the extension module, or None if none loads or if indices are to be checked."""
    if os.environ.get("NUMBA_BOUNDSCHECK", "0") not in ("", "0"):
        return None
    try:
        return importlib.import_module("gbtrees.ops.runtime._shipped")
    except ModuleNotFoundError:
        return None
    except ImportError as error:  # it is damaged, or was built for another system or NumPy
        logging.getLogger("gbtrees").warning(
            "The compiled kernels of gbtrees do not load, so Numba takes their place. Install "
            "gbtrees again on this machine to mend that. The cause: %s",
            error,
        )
        return None


@cache
def has_avx512() -> bool:
    """Return whether the shipped code that runs here is that for AVX-512."""
    return (code := shipped_code()) is not None and "x86-64-v4" in code.instruction_sets()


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


def signatures_of(function: Callable[..., Any]) -> list[Signature]:
    """Raises TypeError if an annotation leaves a type open."""
    hints = dict(function.__annotations__)
    returned = hints.pop("return")
    results = "".join(kind.__name__[0] for kind in get_args(returned) or [returned] if kind)
    unions = list(dict.fromkeys(_unions_in(hints.values())))
    signatures = []
    for members in product(*(range(len(union)) for union in unions)):
        choices = dict(zip(unions, members, strict=True))
        signatures.append(Signature([_type_of(hint, choices) for hint in hints.values()], results))
    return signatures


def _is_union(hint: Any) -> bool:
    return get_origin(hint) in (Union, UnionType)


def _is_named_tuple(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, tuple)


def _members(union: Any) -> tuple[Any, ...]:
    """Return what tells the members apart: an array's scalar type, or else a class."""
    return tuple(
        get_args(get_args(member)[1])[0] if get_origin(member) is np.ndarray else member
        for member in get_args(union)
    )


def _unions_in(hints: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    for hint in hints:
        if _is_union(hint):
            yield _members(hint)
        elif _is_named_tuple(hint):
            yield from _unions_in(hint.__annotations__.values())


def _type_of(hint: Any, choices: dict[tuple[Any, ...], int]) -> Any:
    if _is_union(hint):
        return _type_of(get_args(hint)[choices[_members(hint)]], choices)
    if _is_named_tuple(hint):
        return Fields(hint, (_type_of(field, choices) for field in hint.__annotations__.values()))
    if get_origin(hint) is Annotated:
        array, record = get_args(hint)
        return record, _type_of(array, choices)[1]
    if get_origin(hint) is np.ndarray and ... not in get_args(get_args(hint)[0]):
        shape, dtype = get_args(hint)
        return np.dtype(get_args(dtype)[0]), len(get_args(shape))
    if hint in _SCALARS:
        return _SCALARS[hint]
    raise TypeError(f"A kernel's parameter needs an exact type, not {hint}.")
