"""Importing optional modules, and the module by which public classes are pickled."""

import importlib
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra of gbtrees brings what it lacks."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {error.name or module}, which is not installed. Install gbtrees with its "
            f'"{extra}" extra: pip install ".[{extra}]" in a checkout.'
        ) from error


def public(cls: Class) -> Class:
    """Make a class a member of `gbtrees` itself. A pickle must name a module that never moves."""
    cls.__module__ = "gbtrees"
    return cls
