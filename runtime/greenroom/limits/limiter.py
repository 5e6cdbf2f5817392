"""The keeper of every endpoint's limits. Each coordinator has one, which its workers ask for permits."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from weakref import WeakKeyDictionary

from greenroom.limits.endpoint_queue import EndpointQueue
from greenroom.limits.leases import Leases
from greenroom.limits.permits import Demand, Permits


class Limiter(Permits):
    """A queue for each endpoint. With `leases`, a request that has a limit then waits for room in the store too."""

    def __init__(self, leases: Leases | None = None) -> None:
        self.throttling = set()
        self._leases = leases
        self._queues: defaultdict[str, EndpointQueue] = defaultdict(EndpointQueue)
        self._queue_of: dict[str, EndpointQueue] = {}
        self._listeners: set[Callable[[str], None]] = set()

    def acquire(self, permit: str, demand: Demand) -> Awaitable[bool]:
        queue = self._queue_of[permit] = self._queues[demand.endpoint]
        return self._admit(permit, demand, queue.join(permit, demand))

    async def _admit(self, permit: str, demand: Demand, turn: Awaitable[bool]) -> bool:
        if not (throttling := await turn):
            self.throttling.discard(demand.endpoint)
        is_limited = demand.concurrent or demand.requests_per_minute or demand.tokens_per_minute
        # The permit may have been given back since its turn came.
        if self._leases and is_limited and permit in self._queue_of:
            await self._leases.acquire(permit, demand)
        return throttling

    def release(self, permit: str, tokens: int | None, served: bool) -> None:
        if self._leases:
            self._leases.release(permit, tokens)
        if queue := self._queue_of.pop(permit, None):
            queue.leave(permit, tokens, served)

    def back_off(self, endpoint: str, permit: str | None, seconds: float) -> None:
        if self._leases:
            self._leases.back_off(endpoint, seconds)
        if self._queues[endpoint].back_off(permit, seconds):
            self.throttling.add(endpoint)
            for listener in self._listeners:
                listener(endpoint)

    def keep_informed(self, listener: Callable[[str], None], until: "asyncio.Future[None]") -> None:
        """Tell `listener` of each endpoint that is throttling, now or later."""
        self._listeners.add(listener)
        until.add_done_callback(lambda _: self._listeners.discard(listener))
        for endpoint in self.throttling:
            listener(endpoint)

    async def close(self) -> None:
        if self._leases:
            await self._leases.close()


class LentPermits(Permits):
    """The permits of one connection. They are taken back when it closes."""

    def __init__(self, limiter: Limiter, closed: "asyncio.Future[None]") -> None:
        self._limiter, self.throttling = limiter, limiter.throttling
        self._lent: dict[str, None] = {}
        closed.add_done_callback(self._take_back)

    def acquire(self, permit: str, demand: Demand) -> Awaitable[bool]:
        """It acts at once, so that a release cannot overtake it."""
        self._lent[permit] = None
        return self._limiter.acquire(permit, demand)

    def release(self, permit: str, tokens: int | None, served: bool) -> None:
        self._lent.pop(permit, None)
        self._limiter.release(permit, tokens, served)

    def back_off(self, endpoint: str, permit: str | None, seconds: float) -> None:
        self._limiter.back_off(endpoint, permit, seconds)

    def _take_back(self, _: object) -> None:
        # Newest first, or a freed place would pass to a waiter that is also gone.
        while self._lent:
            self._limiter.release(self._lent.popitem()[0], None, False)


_limiters: WeakKeyDictionary[asyncio.AbstractEventLoop, Limiter] = WeakKeyDictionary()


def loop_limiter() -> Limiter:
    """The one that all calls outside a Runner share on this event loop."""
    loop = asyncio.get_running_loop()
    return _limiters.get(loop) or _limiters.setdefault(loop, Limiter())
