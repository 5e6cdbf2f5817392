"""The keeper of every endpoint's limits. Workers reach the caller's one through their coordinator."""

import asyncio
from collections import defaultdict
from weakref import WeakKeyDictionary

from greenroom.limits.endpoint_queue import EndpointQueue
from greenroom.limits.permits import Acquire, Permits, Release, Throttled, ThrottlingNews


class Limiter(ThrottlingNews, Permits):
    """A queue for each endpoint."""

    def __init__(self) -> None:
        super().__init__()
        self._queues: defaultdict[str, EndpointQueue] = defaultdict(EndpointQueue)
        self._queue_of: dict[str, EndpointQueue] = {}

    def acquire(self, request: Acquire) -> "asyncio.Future[bool]":
        queue = self._queue_of[request.permit] = self._queues[request.demand.endpoint]
        return queue.join(request.permit, request.demand)

    def report(self, request: Release | Throttled) -> None:
        if isinstance(request, Release):
            if queue := self._queue_of.pop(request.permit, None):
                queue.leave(request.permit, request.tokens, request.served)
        elif self._queues[request.endpoint].back_off(request.permit, request.seconds):
            self.note_throttling(request.endpoint)


_limiters: WeakKeyDictionary[asyncio.AbstractEventLoop, Limiter] = WeakKeyDictionary()


def loop_limiter() -> Limiter:
    """The one that all Runners, and all calls outside a Runner, share on this event loop."""
    loop = asyncio.get_running_loop()
    return _limiters.get(loop) or _limiters.setdefault(loop, Limiter())
