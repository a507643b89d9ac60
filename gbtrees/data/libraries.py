"""pandas and SciPy, imported when they are first used, and how to recognise what they make.

A model predicts without them.
"""

import importlib
import re
import sys
from functools import lru_cache
from typing import TYPE_CHECKING, Any

_STORED_INDEX = re.compile(r"__index_level_\d+__")


class _Library:
    """Stands for a module until one of its members is asked for."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, getattr(importlib.import_module(self._name), name))


if TYPE_CHECKING:
    import pandas as pd
    from scipy import ndimage as ndimage
    from scipy import optimize as optimize
    from scipy import sparse as sparse
    from scipy import special as special
    from scipy import stats as stats
    from scipy.cluster import vq as vq
    from scipy.linalg import lapack as lapack
else:
    pd = _Library("pandas")
    optimize, sparse, special = (_Library(f"scipy.{n}") for n in ("optimize", "sparse", "special"))
    ndimage = _Library("scipy.ndimage")
    stats = _Library("scipy.stats")
    vq = _Library("scipy.cluster.vq")
    lapack = _Library("scipy.linalg.lapack")


def pandas_has(*names: str) -> tuple[Any, ...]:
    """Return those members of pandas, or none while no value can be of theirs."""
    members = vars(sys.modules["pandas"]) if sys.modules.get("pandas") else {}
    return tuple(members[name] for name in names if name in members)


def is_pandas(value: Any, *classes: str) -> bool:
    return _is_class_of(value.__class__, "pandas", classes)


def is_polars(value: Any, *classes: str) -> bool:
    return _is_class_of(value.__class__, "polars", classes)


def is_arrow(value: Any, *classes: str) -> bool:
    return _is_class_of(value.__class__, "pyarrow", classes)


@lru_cache(maxsize=1024)
def _is_class_of(cls: type, library: str, classes: tuple[str, ...]) -> bool:
    """The answer never changes: a library is loaded before any value can be of its classes."""
    members = vars(sys.modules[library]) if sys.modules.get(library) else {}
    return issubclass(cls, tuple(members[name] for name in classes if name in members))


def is_stored_index(name: Any) -> bool:
    """Return whether a column is a pandas index without a name, as Arrow and Parquet keep it."""
    return isinstance(name, str) and bool(_STORED_INDEX.fullmatch(name))


def is_extension_array(value: Any) -> bool:
    return any(isinstance(value, api.extensions.ExtensionArray) for api in pandas_has("api"))


def is_sparse(value: Any) -> bool:
    return _is_class_of(value.__class__, "scipy.sparse", ("sparray", "spmatrix"))
