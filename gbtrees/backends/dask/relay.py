"""Merging the workers' answers in a tree, so that no process reads more than `FAN_OUT` of them.

The first workers are the *heads*, which the coordinator and the servers ask. Every worker passes a
question on to the workers below it, and merges their answers with its own. Answers are maxima and
integer sums, so the shape of the tree changes no result.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gbtrees.backends.dask.remote import RemoteSlices
from gbtrees.backends.dask.wire import HOST, Call, Kept, Peers

FAN_OUT = 8

Answer = tuple[Any, ...]  # of numbers and arrays
_NARROW = np.iinfo(np.int32)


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
        self._lock, self._turn = threading.Lock(), -1
        self._latest: Answer = ()

    def connect(self, host: Any, below: Peers) -> None:
        if below.addresses:
            self._below = below.lines_from(host, owner=self), below.kept

    def answer(self, question: Question) -> Answer:
        """Return the merged answer of this worker and of all below it."""

        def own() -> Answer:
            return _narrowed(question.function(self._rows, *question.args))

        if self._below is None:
            return own()
        lines, kept = self._below
        call = Call(Relay.answer, (kept, question), is_plain=True)
        answers = lines.call(dict.fromkeys(range(len(lines.addresses)), call), meanwhile=own)
        return _narrowed(question.merge(answers))

    def answer_once(self, turn: int, question: Question, cells: slice) -> Answer:
        """Return an `answer` that ends with histograms, of which only `cells` are wanted.

        Every server asks in each `turn`. The first sets off the work, and the others wait for it.
        """
        with self._lock:
            if turn != self._turn:
                self._latest, self._turn = self.answer(question), turn
        *others, histograms = self._latest
        return *others, histograms[:, cells]


def heads_of(rows: RemoteSlices[Any]) -> RemoteSlices[Relay]:
    """Connect the workers that hold `rows` in a tree, and return its heads."""
    relays, addresses = rows.map(Relay), rows.addresses
    if len(relays) > FAN_OUT:
        below = (addresses[FAN_OUT * (i + 1) :][:FAN_OUT] for i in range(len(relays)))
        peers = (Peers(own, rows.lines.session, relays.kept) for own in below)
        relays.collect(Relay.connect, Kept(HOST), relays.each(peers))
    return relays.only(i < FAN_OUT for i in range(len(relays)))


def _sum(items: Sequence[Any]) -> Any:
    if not isinstance(items[0], np.ndarray):
        return sum(items)
    total = items[0].astype(np.int64)
    for item in items[1:]:
        total += item
    return total


def _narrowed(answer: Answer) -> Answer:
    """Return its arrays, which hold whole numbers, as int32 if they fit. That halves a message."""

    def narrowed(array: Any) -> Any:
        fits = _NARROW.min <= array.min(initial=0) and array.max(initial=0) <= _NARROW.max
        return array.astype(np.int32 if fits else np.int64, copy=False)

    return tuple(narrowed(item) if isinstance(item, np.ndarray) else item for item in answer)
