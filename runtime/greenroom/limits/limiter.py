"""The keeper of every endpoint's limits. Each coordinator has one, which its workers ask for permits."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakKeyDictionary

from greenroom.limits.endpoint_queue import EndpointQueue
from greenroom.limits.leases import Leases
from greenroom.limits.permits import Acquire, Permits, Release, Throttled


class Limiter(Permits):
    """A queue for each endpoint. With `leases`, a request that has a limit then waits for room in the store too."""

    def __init__(self, leases: Leases | None = None) -> None:
        self.throttling = set()
        self._leases = leases
        self._queues: defaultdict[str, EndpointQueue] = defaultdict(EndpointQueue)
        self._queue_of: dict[str, EndpointQueue] = {}
        self._listeners: set[Callable[[str], None]] = set()

    def acquire(self, request: Acquire) -> Awaitable[bool]:
        queue = self._queue_of[request.permit] = self._queues[request.demand.endpoint]
        return self._admit(request, queue.join(request.permit, request.demand))

    async def _admit(self, request: Acquire, turn: Awaitable[bool]) -> bool:
        demand = request.demand
        if not (throttling := await turn):
            self.throttling.discard(demand.endpoint)
        is_limited = demand.concurrent or demand.requests_per_minute or demand.tokens_per_minute
        # The permit may have been given back since its turn came.
        if self._leases and is_limited and request.permit in self._queue_of:
            await self._leases.acquire(request)
        return throttling

    def report(self, request: Release | Throttled) -> None:
        if self._leases:
            self._leases.report(request)
        if isinstance(request, Release):
            if queue := self._queue_of.pop(request.permit, None):
                queue.leave(request.permit, request.tokens, request.served)
        elif self._queues[request.endpoint].back_off(request.permit, request.seconds):
            self.throttling.add(request.endpoint)
            for listener in self._listeners:
                listener(request.endpoint)

    def keep_informed(self, listener: Callable[[str], None], until: "asyncio.Future[None]") -> None:
        """Tell `listener` of each endpoint that is throttling, now or later."""
        self._listeners.add(listener)
        until.add_done_callback(lambda _: self._listeners.discard(listener))
        for endpoint in self.throttling:
            listener(endpoint)

    async def close(self) -> None:
        if self._leases:
            await self._leases.close()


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


_limiters: WeakKeyDictionary[asyncio.AbstractEventLoop, Limiter] = WeakKeyDictionary()


def loop_limiter() -> Limiter:
    """The one that all calls outside a Runner share on this event loop."""
    loop = asyncio.get_running_loop()
    return _limiters.get(loop) or _limiters.setdefault(loop, Limiter())
