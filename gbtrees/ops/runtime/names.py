"""The names under which classes are pickled."""

from typing import TypeVar

Class = TypeVar("Class", bound=type)


def public(cls: Class) -> Class:
    """Make a class a member of `gbtrees` itself. A pickle must name a module that never moves."""
    cls.__module__ = "gbtrees"
    return cls
