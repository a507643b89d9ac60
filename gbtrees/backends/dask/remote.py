"""`PerSlice` whose items are kept by the processes of a cluster."""

import weakref
from collections.abc import Callable, Iterable
from itertools import compress, count
from typing import Any, NamedTuple, TypeVar

from gbtrees.backends.dask.wire import HOST, Call, Kept, Lines
from gbtrees.data.slices import PerSlice

Item = TypeVar("Item", covariant=True)
Result = TypeVar("Result")

_KEYS = count(HOST + 1)


class Place(NamedTuple):
    """A process in one role."""

    line: int
    n_threads: int


class Key:
    """What some processes keep a value under, for as long as this object lives."""

    def __init__(self, lines: Lines, places: Iterable[Place]) -> None:
        self.kept = Kept(next(_KEYS))
        weakref.finalize(self, lines.release, [place.line for place in places], self.kept.key)


class RemoteSlices(PerSlice[Item]):
    """`items` holds only each slice's place. With no `key`, the slices are the Dask workers."""

    is_remote = True

    def __init__(self, lines: Lines, places: dict[int, Place], key: Key | None = None) -> None:
        self.lines, self.items, self._key = lines, places, key
        self.kept = Kept(HOST) if key is None else key.kept

    @property
    def addresses(self) -> list[str]:
        return [self.lines.addresses[place.line] for place in self.items.values()]

    def collect(self, function: Callable[..., Result], *args: Any) -> list[Result]:
        return self._call(Call(function, args))

    def ask(self, function: Callable[..., Result], *args: Any) -> list[Result]:
        """Return a quicker `collect`, for functions and types that every process can import."""
        return self._call(Call(function, args, is_plain=True))

    def map(self, function: Callable[..., Result], *args: Any) -> "RemoteSlices[Result]":
        key = Key(self.lines, self.items.values())
        self._call(Call(function, args, key.kept.key))
        return RemoteSlices(self.lines, self.items, key)

    def only(self, chosen: Iterable[Any]) -> "RemoteSlices[Item]":
        return RemoteSlices(self.lines, dict(compress(self.items.items(), chosen)), self._key)

    def threads(self, n_threads: int) -> PerSlice[int]:
        return self.each(place.n_threads for place in self.items.values())

    def _call(self, call: Call) -> list[Any]:
        args = tuple(
            arg.kept if isinstance(arg, RemoteSlices) else arg for arg in (self, *call.args)
        )
        calls = [call._replace(args=args)] * len(self)
        if any(isinstance(arg, PerSlice) for arg in args):
            calls = super().collect(lambda _, *own: call._replace(args=own), *args)
        lines = (place.line for place in self.items.values())
        return self.lines.call(dict(zip(lines, calls, strict=True)))
