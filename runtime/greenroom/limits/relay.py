"""Permits on their way from the caller's limiter, through a coordinator, to a worker."""

import asyncio
from collections.abc import Awaitable
from typing import Any, Protocol

from greenroom.core.journal.protocol import Request
from greenroom.core.signals import Halt
from greenroom.limits.permits import Acquire, Permits, Release, Throttled, ThrottlingNews
from greenroom.schema.errors import Failure, GreenroomError


class Upstream(Protocol):
    """A connection to whoever is one step nearer to the limiter."""

    closed: "asyncio.Future[None]"

    async def request(self, request: Request[Any]) -> Any: ...

    def notify(self, request: Request[None]) -> None: ...


class PermitService:
    """The permits of one connection. They are taken back when it closes."""

    def __init__(self, source: Permits, closed: "asyncio.Future[None]") -> None:
        self._source = source
        self._lent: dict[str, None] = {}
        closed.add_done_callback(self._take_back)

    def serve(self, request: Acquire | Release | Throttled) -> Any:
        """It acts at once, so that a release cannot overtake its acquisition."""
        if isinstance(request, Acquire):
            self._lent[request.permit] = None
            return self._source.acquire(request)
        if isinstance(request, Release):
            self._lent.pop(request.permit, None)
        return self._source.report(request)

    def _take_back(self, _: object) -> None:
        # Newest first, or a freed place would pass to a waiter that is also gone.
        while self._lent:
            self._source.report(Release(self._lent.popitem()[0], None, False))


class CoordinatorPermits(ThrottlingNews, Permits):
    """A coordinator's way to the caller's limiter. It tells its workers which endpoints are throttling."""

    def __init__(self, caller: Upstream) -> None:
        super().__init__()
        self._caller = caller

    async def acquire(self, request: Acquire) -> bool:
        if not (throttling := bool(await self._caller.request(request))):
            self.throttling.discard(request.demand.endpoint)
        return throttling

    def report(self, request: Release | Throttled) -> None:
        self._caller.notify(request)


class WorkerPermits(Permits):
    """A worker's way to its coordinator's permits. An effect outlives its coordinator, and queues with the next."""

    def __init__(self) -> None:
        self.throttling = set()
        self._connected = asyncio.Event()

    def connect(self, coordinator: Upstream) -> None:
        self._coordinator, self._loop = coordinator, asyncio.get_running_loop()
        self._connected.set()

    # A tool's thread may stream from a model on a loop of its own, and a connection belongs to the worker's.
    def acquire(self, request: Acquire) -> Awaitable[bool]:
        if asyncio.get_running_loop() is self._loop:
            return self._acquire(request)
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._acquire(request), self._loop))

    def report(self, request: Release | Throttled) -> None:
        if asyncio.get_running_loop() is self._loop:
            self._coordinator.notify(request)
        else:
            # Two hops, as an acquisition takes, so that this cannot overtake one.
            self._loop.call_soon_threadsafe(self._loop.call_soon, self.report, request)

    async def _acquire(self, request: Acquire) -> bool:
        while True:
            await self._connected.wait()
            coordinator = self._coordinator
            try:
                return bool(await coordinator.request(request))
            except GreenroomError as error:
                if not coordinator.closed.done():
                    raise Halt(Failure.of(error)) from None
            if coordinator is self._coordinator:
                self._connected.clear()
