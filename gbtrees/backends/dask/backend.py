"""A Dask cluster as a place to keep rows: opening it, and outlasting the loss of its processes."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import dask
from dask.utils import parse_timedelta
from distributed import Client, get_client

from gbtrees.backends.dask.coordinator import ClusterRows, ServedRows
from gbtrees.backends.dask.local import local_cluster
from gbtrees.backends.dask.roles import Roles, assign_roles, keeping_busy, require_alive, reserve
from gbtrees.backends.dask.sharded_leaves import ServedLeafTable
from gbtrees.backends.dask.spec import CUSTOM, ClusterError, ClusterSpec, LostError
from gbtrees.backends.dask.wire import Lines, RemoteSlices
from gbtrees.backends.leaf_table import LeafTable
from gbtrees.backends.protocol import RowData, Rows, TreeSettings
from gbtrees.backends.threads import ThreadBackend
from gbtrees.ops.arrays import Array
from gbtrees.ops.trees.ensemble import Trees
from gbtrees.tasks.losses.base import Loss

Result = TypeVar("Result")

_PATIENCE = "gbtrees.worker-timeout"  # a setting of Dask's
_MAX_FRUITLESS_ATTEMPTS = 3
_SECONDS_TO_NOTICE = 0.3  # for the scheduler, that a process has gone
_WHOLE_MACHINE = ClusterSpec(CUSTOM, worker_type=f"custom-{1 << 10}-{1 << 30}")  # the host caps it


class Session(ThreadBackend):
    """The `Backend` of one attempt. All that it keeps on the cluster goes when it is closed."""

    trains_members_at_once = False

    def __init__(self, client: Any, roles: Roles) -> None:
        self.client = client
        self.check = partial(require_alive, client, roles.addresses)
        self.lines = Lines(client, roles.addresses, uuid.uuid4().hex, self.check)
        self._reservations = reserve(client, roles.addresses, self.lines.session)
        # The items of these two are the Dask workers themselves.
        self.workers: RemoteSlices[Any] = RemoteSlices(self.lines, dict(enumerate(roles.workers)))
        self.servers: RemoteSlices[Any] = RemoteSlices(self.lines, dict(enumerate(roles.servers)))

    def rows(
        self, data: Any, loss: Loss, n_threads: int, settings: TreeSettings | None = None
    ) -> Rows:
        """`data` is slices on the workers, or else an update's rows, which stay here."""
        if isinstance(data, RowData):
            return super().rows(data, loss, n_threads, settings)
        if settings is None or not len(self.servers):
            return ClusterRows(data, loss, settings)
        return ServedRows(data, loss, settings, self.servers)

    def leaf_table(self, trees: Trees, accumulators: Array, n_threads: int) -> LeafTable:
        if not len(self.servers):
            return super().leaf_table(trees, accumulators, n_threads)
        return ServedLeafTable(self.servers, trees, accumulators)

    def close(self) -> None:
        self.lines.close()
        for future in self._reservations:
            future.release()


class Cluster:
    """An open connection to a scheduler, on which each attempt at a fit gets a `Session`."""

    def __init__(self, client: Any, spec: ClusterSpec | None) -> None:
        self._client = client
        self._spec = spec

    def run_with_retries(
        self, attempt: Callable[[Session], Result], progress: Callable[[], int] = lambda: 0
    ) -> Result:
        """Call `attempt` again, with the processes that are then there, whenever one is lost.

        This ends when several attempts in a row have not added to `progress`.
        """
        patience = parse_timedelta(dask.config.get(_PATIENCE, "20s"))
        n_fruitless = 0
        last_loss = None
        while True:
            before = progress()
            try:
                roles = assign_roles(self._client, self._spec, patience)
                with closing(Session(self._client, roles)) as session:
                    return attempt(session)
            except LostError as error:
                last_loss = error
                n_fruitless = 0 if progress() > before else n_fruitless + 1
                if n_fruitless == _MAX_FRUITLESS_ATTEMPTS:
                    raise ClusterError(
                        f"The cluster failed {n_fruitless} times in a row; the last time, {error}. "
                        "Its workers may be short of memory, or out of this process's reach."
                    ) from error
                logging.getLogger("gbtrees").warning("gbtrees is recovering, since %s.", error)
            except Exception as error:
                if last_loss is None or isinstance(error, ClusterError):
                    raise
                raise ClusterError(
                    f"The fit could not recover after {last_loss}. {type(error).__name__}: {error}"
                ) from error
            time.sleep(_SECONDS_TO_NOTICE)


@contextmanager
def open_cluster(spec: ClusterSpec | None) -> Iterator[Cluster]:
    """Return the scheduler at the address of `spec`, or in Dask's settings; else a local cluster.

    With no `spec`, Dask's current client comes first.
    """
    client = _current_client()
    address = (spec and spec.address) or dask.config.get("scheduler-address", None)
    is_usable = client is not None and (spec is None or client.scheduler.address == address)
    with ExitStack() as stack:
        if not is_usable:
            security = None
            if not address:
                address, security = stack.enter_context(local_cluster(spec or _WHOLE_MACHINE))
            client = _Client(
                address, security=security, timeout=_patience_for_scheduler(), set_as_default=False
            )
            stack.callback(client.close)
        elif client.asynchronous:
            raise ValueError(
                "A fit would block the event loop of Dask's current client, which is asynchronous. "
                "Call fit through asyncio.to_thread, or use a client that is not."
            )
        stack.enter_context(keeping_busy(client))
        yield Cluster(client, spec)


class _Client(Client):
    """A client that cleans up if it cannot connect."""

    def start(self, **options: Any) -> None:
        try:
            super().start(**options)
        except BaseException:
            self.close()
            self._loop_runner.stop()  # or one that cannot connect leaves a thread and two sockets
            raise


def _patience_for_scheduler() -> float:
    """Return the seconds to wait for it. Where workers may be slow to start, so may it."""
    names = "distributed.comm.timeouts.connect", _PATIENCE
    return float(max(parse_timedelta(dask.config.get(name, 0)) for name in names))


def _current_client() -> Any:
    with suppress(ValueError):
        if (client := get_client()).status == "running":
            return client
    return None
