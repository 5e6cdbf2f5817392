"""Rate-limit permits for model requests."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

from greenroom.core.journal.protocol import Request


@dataclass(slots=True)
class Demand:
    """What one request needs. `endpoint` is a name with no secret in it. A `throttled` one has queued once already."""

    endpoint: str
    tokens: int = 0
    throttled: bool = False
    concurrent: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None


@dataclass(slots=True)
class Acquire(Request[bool]):
    """A wait for a turn. The reply is whether the endpoint is still being backed off from."""

    service = "permits"
    permit: str
    demand: Demand


@dataclass(slots=True)
class Release(Request[None]):
    """The return of a permit, or of a place in the queue. With `tokens` None, the estimate stands."""

    service = "permits"
    permit: str
    tokens: int | None
    served: bool


@dataclass(slots=True)
class Throttled(Request[None]):
    """A report that the endpoint answered 429, and is to be left alone for this long."""

    service = "permits"
    endpoint: str
    permit: str | None
    seconds: float


class Permits(Protocol):
    """A source of permits: the limiter itself, or a way to it."""

    # Endpoints that have lately answered 429. Calls to these need a permit even with no limit set.
    throttling: set[str]

    def acquire(self, request: Acquire) -> Awaitable[bool]: ...

    def report(self, request: Release | Throttled) -> None: ...


class ThrottlingNews:
    """The endpoints that are throttling, and the listeners who are told of each."""

    def __init__(self) -> None:
        self.throttling: set[str] = set()
        self._listeners: set[Callable[[str], None]] = set()

    def keep_informed(self, listener: Callable[[str], None], until: "asyncio.Future[None]") -> None:
        self._listeners.add(listener)
        until.add_done_callback(lambda _: self._listeners.discard(listener))
        for endpoint in self.throttling:
            listener(endpoint)

    def note_throttling(self, endpoint: str) -> None:
        self.throttling.add(endpoint)
        for listener in self._listeners:
            listener(endpoint)


# Set by a worker for the steps that it serves.
worker_permits: ContextVar[Permits | None] = ContextVar("greenroom_permits", default=None)
