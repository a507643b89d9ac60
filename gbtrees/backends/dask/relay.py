"""Merging the workers' answers in a tree, so that no process reads more than `FAN_OUT` of them.

The first workers are the *heads*, which the coordinator and the servers ask. Every worker passes a
question on to the workers below it, and merges their answers with its own. Answers are maxima and
integer sums, so the shape of the tree changes no result.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gbtrees.backends.dask.wire import HOST, Call, Kept, Peers, RemoteSlices
from gbtrees.ops.arrays import Array

FAN_OUT = 8

Answer = tuple[Any, ...]  # of numbers and arrays
_LARGEST_SMALL = np.iinfo(np.int32).max


class _Packed(NamedTuple):
    """An array of whole numbers in about half the bytes, since few cells need more than int32."""

    small: Array  # int32, with zeros at `places`
    places: Array  # among the flattened cells
    large: Array  # int64


def added(answers: Sequence[Answer]) -> Answer:
    """Return the sum of the answers, item by item. An array of them is int64."""
    return tuple(map(_sum, zip(*answers, strict=True)))


class Question(NamedTuple):
    """Each worker answers with ``function(its rows, *args)``."""

    function: Callable[..., Answer]
    args: tuple[Any, ...]
    merge: Callable[[Sequence[Answer]], Answer] = added


class Relay:
    """A worker's rows, and its connections to the workers below it."""

    def __init__(self, rows: Any) -> None:
        self._rows = rows
        self._below: tuple[Any, Kept] | None = None
        self._lock = threading.Lock()
        self._turn = -1
        self._latest: Answer = ()

    def connect(self, host: Any, below: Peers) -> None:
        if below.addresses:
            self._below = below.lines_from(host, owner=self), below.kept

    def answer(self, question: Question) -> Answer:
        """Return the merged answer of this worker and of all below it."""
        return tuple(map(_packed, self._merged(question)))

    def answer_once(self, turn: int, question: Question, cells: slice) -> Answer:
        """Return an `answer` that ends with histograms, of which only `cells` are wanted.

        Every server asks in each `turn`. The first sets off the work, and the others wait for it.
        """
        with self._lock:
            if turn != self._turn:
                self._latest = self._merged(question)
                self._turn = turn
        *others, histograms = self._latest
        return tuple(map(_packed, (*others, histograms[:, cells])))

    def _merged(self, question: Question) -> Answer:
        answer_here = partial(question.function, self._rows, *question.args)
        if self._below is None:
            return answer_here()
        lines, kept = self._below
        call = Call(Relay.answer, (kept, question), is_plain=True)
        calls = dict.fromkeys(range(len(lines.addresses)), call)
        return question.merge(lines.call(calls, meanwhile=answer_here))


def heads_of(rows: RemoteSlices[Any]) -> RemoteSlices[Relay]:
    """Connect the workers that hold `rows` in a tree, and return its heads."""
    relays = rows.map(Relay)
    addresses = rows.addresses
    if len(relays) > FAN_OUT:
        below = (addresses[FAN_OUT * (i + 1) :][:FAN_OUT] for i in range(len(relays)))
        peers = (Peers(children, rows.lines.session, relays.kept) for children in below)
        relays.collect(Relay.connect, Kept(HOST), relays.each(peers))
    return relays.only(i < FAN_OUT for i in range(len(relays)))


def _sum(items: Sequence[Any]) -> Any:
    if not isinstance(items[0], np.ndarray | _Packed):
        return sum(items)
    total, *rest = map(_unpacked, items)
    for array in rest:
        total += array
    return total


def _packed(item: Any) -> Any:
    if not isinstance(item, np.ndarray):
        return item
    places = np.flatnonzero(abs(item) > _LARGEST_SMALL)
    if 4 * len(places) > item.size:
        return item
    with np.errstate(invalid="ignore"):
        small = item.astype(np.int32)
    small.flat[places] = 0
    return _Packed(small, places, item.flat[places].astype(np.int64))


def _unpacked(item: Any) -> Array:
    if not isinstance(item, _Packed):
        return np.array(item, np.int64)
    array = item.small.astype(np.int64)
    array.flat[item.places] = item.large
    return array
