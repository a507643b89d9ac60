"""Calling functions on Dask workers, over connections that stay open.

A task or an actor's method takes milliseconds, and a tree needs about ten calls in turn. So each
process gets one of Dask's own connections, with its TLS settings, to a handler that runs one call
after another. What the calls keep on a worker lasts as long as the connection that opened the
*session*, so a client that dies leaves nothing behind.
"""

import asyncio
import pickle
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import chain, compress, count
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import numpy as np
from distributed.comm import connect
from distributed.core import Status
from distributed.protocol import to_serialize

from gbtrees.backends.dask.spec import LostError
from gbtrees.data.slices import PerSlice

Item = TypeVar("Item", covariant=True)
Result = TypeVar("Result")
Message = Sequence[Any]  # a pickle, then the bytes of its large arrays

_OPERATION = "gbtrees"
_SECONDS_BETWEEN_CHECKS = 1.0
_INLINE_BYTES = 1 << 15  # more are sent as a frame of their own, which saves copies

# What each open session keeps, by key, on each Dask worker of this process.
SESSIONS: dict[tuple[str, str], dict[int, Any]] = {}
HOST = 0  # the key of the Dask worker itself
_OPENER = -1  # that of the connection that opened the session
_KEYS = count(HOST + 1)


class Kept(NamedTuple):
    """As an argument of a call, the value that the worker keeps under `key`."""

    key: int


class Call(NamedTuple):
    """One call of a function on a worker."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    key: int | None = None  # to keep the result under, instead of returning it
    is_plain: bool = False  # the standard pickle will do, both ways


class Lines:
    """Connections to some processes. `check` is called while waiting, to raise if one has gone."""

    def __init__(
        self, host: Any, addresses: Sequence[str], session: str, check: Callable[[], None]
    ) -> None:
        self.addresses = list(addresses)
        self.session = session
        self.n_round_trips = self.n_bytes = 0
        self._host = host  # a Dask client or worker
        self._check = check
        self._comms: list[Any] = []
        self._unwanted: list[deque[int]] = [deque() for _ in addresses]
        self._lock = threading.Lock()
        try:
            wait_for(host, self._connect(), check)
        except BaseException:
            self.close()
            raise

    def call(self, calls: dict[int, Call], meanwhile: Callable[[], Any] | None = None) -> list[Any]:
        """Make a call on each of the numbered lines at once, and return the results in order.

        `meanwhile` runs here while they are under way, and its result comes first.
        """
        distinct = {id(call): call for call in calls.values()}
        pickles = {same: _pack(call, call.is_plain) for same, call in distinct.items()}
        requests = {line: pickles[id(call)] for line, call in calls.items()}
        with self._lock, _running(self._host, self._exchange(requests)) as future:
            results = [] if meanwhile is None else [meanwhile()]
            replies = _result(future, self._check)
            self.n_round_trips += 1
            self.n_bytes += sum(map(len, chain(*requests.values(), *replies)))
        for has_failed, result in map(_unpack, replies):
            if has_failed:
                raise result
            results.append(result)
        return results

    def release(self, lines: Sequence[int], key: int) -> None:
        """Drop a kept value with the next call. A finalizer may call this, on any thread."""
        for line in lines:
            self._unwanted[line].append(key)

    def close(self) -> None:
        for comm in self._comms:
            self._host.loop.add_callback(comm.abort)

    async def _connect(self) -> None:
        for address in self.addresses:
            comm = await connect(address, **self._host.connection_args)
            self._comms.append(comm)
            comm.allow_offload = False  # messages are pickled already
            await comm.write({"op": _OPERATION, "session": self.session})
            await comm.read()

    async def _exchange(self, requests: dict[int, Message]) -> list[Message]:
        async def ask(line: int) -> Any:
            comm = self._comms[line]
            unwanted = self._unwanted[line]
            keys = [unwanted.popleft() for _ in range(len(unwanted))]
            await comm.write((keys, _framed(requests[line], comm)))
            return await comm.read()

        try:
            # All at once: Dask's TCP time-out breaks a connection whose reply is left waiting.
            return await asyncio.gather(*map(ask, requests))
        except BaseException:
            self.close()  # a reply that is left unread would be taken for the next call's
            raise


class Peers(NamedTuple):
    """Where some other processes of a session keep a value."""

    addresses: Sequence[str]
    session: str
    kept: Kept

    def lines_from(self, host: Any, owner: object) -> Lines:
        """Connect the Dask worker `host` to them, for as long as `owner` lives."""

        def check() -> None:
            # A session is not dropped during a call, which may be waiting for a silent process.
            opener = SESSIONS.get((self.session, host.address), {}).get(_OPENER)
            if opener is None or opener.closed():
                raise LostError("the coordinator has left")

        lines = Lines(host, self.addresses, self.session, check)
        weakref.finalize(owner, lines.close).atexit = False
        return lines


def wait_for(
    host: Any, coroutine: Coroutine[Any, Any, Result], check: Callable[[], None]
) -> Result:
    """Run `coroutine` on the event loop of a Dask client or worker, calling `check` meanwhile."""
    with _running(host, coroutine) as future:
        return _result(future, check)


@contextmanager
def _running(host: Any, coroutine: Coroutine[Any, Any, Result]) -> Iterator[Future[Result]]:
    future = asyncio.run_coroutine_threadsafe(coroutine, host.loop.asyncio_loop)
    try:
        yield future
    finally:
        future.cancel()


def _result(future: Future[Result], check: Callable[[], None]) -> Result:
    try:
        while not wait([future], _SECONDS_BETWEEN_CHECKS).done:
            check()
        return future.result()
    except OSError as error:
        raise LostError(f"a connection broke ({error})") from error


def listen(dask_worker: Any) -> None:
    """Let a Dask worker take `Lines`."""

    async def serve(comm: Any, session: str) -> Any:
        await _serve(comm, session, dask_worker)
        return Status.dont_reply

    dask_worker.handlers[_OPERATION] = serve


async def _serve(comm: Any, session: str, dask_worker: Any) -> None:
    place = session, dask_worker.address
    comm.allow_offload = False
    is_owner = place not in SESSIONS
    kept = SESSIONS.setdefault(place, {HOST: dask_worker, _OPENER: comm})
    thread = ThreadPoolExecutor(1, "gbtrees")
    loop = asyncio.get_running_loop()
    try:
        await comm.write("ready")
        while True:
            reply = await loop.run_in_executor(thread, _answer, kept, *await comm.read())
            await comm.write(_framed(reply, comm))
    except OSError:
        comm.abort()
    finally:
        thread.shutdown(wait=False)
        if is_owner:
            SESSIONS.pop(place).clear()


def _answer(kept: dict[int, Any], unwanted: Sequence[int], request: Message) -> Message:
    try:
        for key in unwanted:
            kept.pop(key, None)
        function, args, new_key, is_plain = _unpack(request)
        result = function(*(kept[arg.key] if isinstance(arg, Kept) else arg for arg in args))
        if new_key is not None:
            kept[new_key] = result
            result = None
        return _pack((False, result), is_plain)
    except Exception as error:
        error.add_note("On a worker:\n" + "".join(traceback.format_tb(error.__traceback__)))
        return _pack((True, error), is_plain=False)


def _pack(value: Any, is_plain: bool) -> Message:
    buffers = []

    def is_inline(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes > _INLINE_BYTES:
            buffers.append(buffer.raw())
        return buffer.raw().nbytes <= _INLINE_BYTES

    pickled = (pickle if is_plain else cloudpickle).dumps(value, 5, buffer_callback=is_inline)
    return [pickled, *buffers]


def _unpack(message: Message) -> Any:
    """A frame may start at any address, but kernels count on the alignment of their items."""
    arrays = [np.frombuffer(buffer, np.uint8) for buffer in message[1:]]
    sound = (a if a.flags.writeable and a.ctypes.data % 8 == 0 else a.copy() for a in arrays)
    return pickle.loads(message[0], buffers=sound)


def _framed(message: Message, comm: Any) -> list[Any]:
    if comm.peer_address.startswith("inproc:"):  # which would let both ends share the arrays
        return list(map(bytearray, message))
    return [
        part if len(part) <= _INLINE_BYTES else to_serialize(memoryview(part)) for part in message
    ]


class Place(NamedTuple):
    """A process in one role."""

    line: int
    n_threads: int


class RemoteSlices(PerSlice[Item]):
    """`PerSlice` whose items are kept by the processes of a cluster. `items` has only their places.

    By default, the slices are the Dask workers themselves.
    """

    is_remote = True

    def __init__(self, lines: Lines, places: dict[int, Place], key: int = HOST) -> None:
        self.lines = lines
        self.items = places
        self.kept = Kept(key)
        self._whole: RemoteSlices[Item] | None = None

    @property
    def addresses(self) -> list[str]:
        return [self.lines.addresses[place.line] for place in self.items.values()]

    def collect(self, function: Callable[..., Result], *args: Any) -> list[Result]:
        return self._call(Call(function, args))

    def ask(self, function: Callable[..., Result], *args: Any) -> list[Result]:
        """Return a quicker `collect`, for functions and types that every process can import."""
        return self._call(Call(function, args, is_plain=True))

    def map(self, function: Callable[..., Result], *args: Any) -> "RemoteSlices[Result]":
        """The processes keep the results for as long as the object that is returned lives."""
        key = next(_KEYS)
        results: RemoteSlices[Result] = RemoteSlices(self.lines, self.items, key)
        weakref.finalize(results, self.lines.release, self._line_numbers(), key)
        self._call(Call(function, args, key))
        return results

    def only(self, chosen: Iterable[Any]) -> "RemoteSlices[Item]":
        places = dict(compress(self.items.items(), chosen))
        subset: RemoteSlices[Item] = RemoteSlices(self.lines, places, self.kept.key)
        subset._whole = self  # which must live, or the processes would drop the items
        return subset

    def threads(self, n_threads: int) -> PerSlice[int]:
        return self.each(place.n_threads for place in self.items.values())

    def _call(self, call: Call) -> list[Any]:
        args = tuple(
            arg.kept if isinstance(arg, RemoteSlices) else arg for arg in (self, *call.args)
        )
        calls = [call._replace(args=args)] * len(self)
        if any(isinstance(arg, PerSlice) for arg in args):
            calls = super().collect(lambda _, *values: call._replace(args=values), *args)
        return self.lines.call(dict(zip(self._line_numbers(), calls, strict=True)))

    def _line_numbers(self) -> list[int]:
        return [place.line for place in self.items.values()]
