"""Where a Runner's coordinator and workers live. That is all a host decides."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

from greenroom.core.callbacks.handlers import Serialise
from greenroom.core.placement import Placement
from greenroom.runner.coordinator.service import Coordinator
from greenroom.runner.wire import LoopThread, Mailbox, Settings
from greenroom.runner.worker import Catalog, Worker, make_deps
from greenroom.stores.protocol import Store

OnLoad = Callable[[Mapping[str, float], int], None]


class Host(Protocol):
    """A place for a coordinator and its workers. Methods raise HostError when an actor cannot be had."""

    @property
    def serialise(self) -> Serialise | None:
        """How a run's callbacks get to workers in other processes."""

    @property
    def max_actors(self) -> int | None:
        """How many pools fit here, if workers cost enough for that to matter."""

    async def open(self, on_worker_lost: Callable[[str], None], on_load: OnLoad) -> None:
        """A host that never reports its workers' loads never has its pools grow."""

    async def start_coordinator(self, settings: Settings, mailbox: Mailbox) -> None:
        """Connect `mailbox` to a new coordinator, which replaces any earlier one and inherits its workers."""

    async def start_worker(self, name: str, placement: Placement) -> None:
        """Return once the worker has greeted the coordinator, which may still be starting."""

    async def stop_worker(self, name: str) -> None: ...

    async def close(self) -> None: ...


class LocalHost:
    """The host that needs no Ray: workers share the caller's event loop.

    The coordinator has its own thread, so leases renew even while user code blocks the caller's loop.
    """

    serialise = max_actors = None

    def __init__(self, catalog: Catalog, open_store: Callable[[], Awaitable[Store]]) -> None:
        self._catalog, self._open_store = catalog, open_store
        self._deps: Any = None
        self._thread = LoopThread("greenroom-coordinator")
        self._coordinator: asyncio.Future[Coordinator] = asyncio.get_running_loop().create_future()
        self._far_ends: set[Mailbox] = set()
        self._workers: dict[str, Worker] = {}

    async def open(self, on_worker_lost: Callable[[str], None], on_load: OnLoad) -> None:
        self._deps = await make_deps(self._catalog.deps)

    async def start_coordinator(self, settings: Settings, mailbox: Mailbox) -> None:
        far_end = await self._link(mailbox)

        async def start() -> Coordinator:
            return await Coordinator.open(settings, far_end, await self._open_store())

        self._coordinator.set_result(await asyncio.wrap_future(self._thread.submit(start())))

    async def start_worker(self, name: str, placement: Placement) -> None:
        worker = self._workers[name] = Worker(name, placement, self._catalog, self._deps)
        coordinator = await asyncio.shield(self._coordinator)
        await self._link(mailbox := Mailbox(), coordinator.admit_worker)
        await worker.connect(mailbox)

    async def stop_worker(self, name: str) -> None:
        if worker := self._workers.pop(name, None):
            if cancelled := worker.abort():
                await asyncio.wait(cancelled, timeout=0.5)
            await worker.close()

    async def close(self) -> None:
        await asyncio.gather(*map(self.stop_worker, list(self._workers)))

        async def hang_up() -> None:
            for far_end in list(self._far_ends):
                far_end.close()

        await asyncio.wrap_future(self._thread.submit(hang_up()))
        await asyncio.to_thread(self._thread.stop)

    async def _link(self, mailbox: Mailbox, admit: Callable[[Mailbox], None] = lambda _: None) -> Mailbox:
        """Connect a mailbox on this loop to a new one on the coordinator's."""
        near, far = socket.socketpair()

        async def far_end() -> Mailbox:
            admit(other := Mailbox())
            self._far_ends.add(other)
            other.closed.add_done_callback(lambda _: self._far_ends.discard(other))
            await asyncio.get_running_loop().create_unix_connection(lambda: other, sock=far)
            return other

        await asyncio.get_running_loop().create_unix_connection(lambda: mailbox, sock=near)
        return await asyncio.wrap_future(self._thread.submit(far_end()))


def cluster_address(host: str | None, address: str | None) -> str | None:
    """The Ray cluster that these settings join. None stands for this process, or for a private Ray."""
    address = address or os.environ.get("RAY_ADDRESS")
    return address if address and "local" not in (host, address) else None
