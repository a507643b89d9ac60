"""One value for each consecutive slice of the rows, wherever the slices are kept.

Code that reduces over rows sends a function to the slices and merges the answers, so it is the same
for data in memory, which is one slice, and for data on a cluster's workers.
"""

from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from gbtrees.ops.buckets import Array

Item = TypeVar("Item", covariant=True)
Result = TypeVar("Result")


class Slices(Generic[Item]):
    """Numbered slices in this process, in the order of their rows.

    A function is called with a slice's item and `args`. An argument that is itself `Slices` gives
    each call its item of the same number. Whatever else a function refers to may be sent to another
    machine, so it should refer to little.
    """

    is_remote: ClassVar[bool] = False

    def __init__(self, items: dict[int, Item]) -> None:
        self.items: dict[int, Any] = items

    @staticmethod
    def of(*items: Result) -> "Slices[Result]":
        return Slices(dict(enumerate(items)))

    def __len__(self) -> int:
        return len(self.items)

    def collect(self, function: Callable[..., Result], *args: Any) -> list[Result]:
        """Each slice's result, brought here."""
        return [
            function(item, *(arg.items[i] if isinstance(arg, Slices) else arg for arg in args))
            for i, item in self.items.items()
        ]

    def map(self, function: Callable[..., Result], *args: Any) -> "Slices[Result]":
        """Each slice's result, left where the slice is."""
        return self.each(self.collect(function, *args))

    def only(self, chosen: Iterable[Any]) -> "Slices[Item]":
        """The slices for which `chosen` is true."""
        return Slices(dict(compress(self.items.items(), chosen)))

    def threads(self, n_threads: int) -> "Slices[int]":
        """The threads that each slice may use, given those that this process may."""
        return self.each([n_threads] * len(self))

    def each(self, values: Iterable[Result]) -> "Slices[Result]":
        """An argument that gives each of these slices its own value."""
        return Slices(dict(zip(self.items, values, strict=True)))

    def join(self, function: Callable[..., Array], *args: Any, axis: int = 0) -> Array:
        """The slices' arrays end to end. They should be of bounded size."""
        arrays = self.collect(function, *args)
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)

    def fold(self, function: Callable[..., Result], value: Result, *args: Any) -> Result:
        """Pass `value` through ``function(item, value, *args)`` for each slice in turn."""
        for turn in range(len(self)):
            (value,) = self.only(i == turn for i in range(len(self))).collect(
                function, value, *args
            )
        return value
