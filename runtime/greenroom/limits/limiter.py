"""The keeper of every endpoint's limits. Workers reach the caller's one through their coordinator."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from weakref import WeakKeyDictionary

from greenroom.limits.endpoint_queue import EndpointQueue
from greenroom.limits.permits import Demand, Permits


class Limiter(Permits):
    def __init__(self) -> None:
        self.throttling = set()
        self._listeners: set[Callable[[str], None]] = set()
        self._queues: defaultdict[str, EndpointQueue] = defaultdict(EndpointQueue)
        self._queue_of: dict[str, EndpointQueue] = {}

    def keep_informed(self, listener: Callable[[str], None], until: "asyncio.Future[None]") -> None:
        """Name each endpoint that is throttling, now and whenever its width narrows."""
        self._listeners.add(listener)
        until.add_done_callback(lambda _: self._listeners.discard(listener))
        for endpoint in self.throttling:
            listener(endpoint)

    def acquire_permit(self, permit: str, demand: Demand) -> "asyncio.Future[bool]":
        queue = self._queue_of[permit] = self._queues[demand.endpoint]
        return queue.join(permit, demand)

    def release_permit(self, permit: str, tokens: int | None, served: bool) -> None:
        if queue := self._queue_of.pop(permit, None):
            queue.leave(permit, tokens, served)

    def report_throttling(self, endpoint: str, permit: str | None, seconds: float) -> None:
        if self._queues[endpoint].back_off(permit, seconds):
            self.throttling.add(endpoint)
            for listener in self._listeners:
                listener(endpoint)


_limiters: WeakKeyDictionary[asyncio.AbstractEventLoop, Limiter] = WeakKeyDictionary()


def loop_limiter() -> Limiter:
    """The one that all Runners, and all calls outside a Runner, share on this event loop."""
    loop = asyncio.get_running_loop()
    return _limiters.get(loop) or _limiters.setdefault(loop, Limiter())
