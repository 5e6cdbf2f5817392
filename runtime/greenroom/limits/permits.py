"""Rate-limit permits for model requests."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, TypeVarTuple

from greenroom.core.signals import Halt
from greenroom.schema.errors import Failure, GreenroomError

Args = TypeVarTuple("Args")
R = TypeVar("R")


@dataclass(slots=True)
class Demand:
    """What one request needs. `endpoint` is a name with no secret in it. A `throttled` one has queued once already."""

    endpoint: str
    tokens: int = 0
    throttled: bool = False
    concurrent: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None


class Permits(Protocol):
    """A source of permits: the limiter itself, or a way to it."""

    # Endpoints that have lately answered 429. Calls to these need a permit even with no limit set.
    throttling: set[str]

    def acquire(self, permit: str, demand: Demand) -> Awaitable[bool]:
        """Wait for a turn. The result is whether the endpoint is still being backed off from."""

    def release(self, permit: str, tokens: int | None, served: bool) -> None:
        """Give back a permit, or a place in the queue. With `tokens` None, the estimate stands."""

    def back_off(self, endpoint: str, permit: str | None, seconds: float) -> None:
        """The endpoint answered 429, and is to be left alone for this long."""


class Upstream(Protocol):
    """A worker's connection to its coordinator."""

    closed: "asyncio.Future[None]"

    async def ask(self, method: Callable[[Any, *Args], Awaitable[R]], *args: *Args) -> R: ...

    def tell(self, method: Callable[[Any, *Args], object], *args: *Args) -> None: ...


class WorkerPermits(Permits):
    """A worker's way to its coordinator's permits. An effect outlives its coordinator, and queues with the next."""

    def __init__(self) -> None:
        self.throttling = set()
        self._connected = asyncio.Event()

    def connect(self, coordinator: Upstream) -> None:
        self._coordinator, self._loop = coordinator, asyncio.get_running_loop()
        self._connected.set()

    # A tool's thread may stream from a model on a loop of its own, and a connection belongs to the worker's.
    def acquire(self, permit: str, demand: Demand) -> Awaitable[bool]:
        if asyncio.get_running_loop() is self._loop:
            return self._acquire(permit, demand)
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._acquire(permit, demand), self._loop))

    def release(self, permit: str, tokens: int | None, served: bool) -> None:
        self._tell(Permits.release, permit, tokens, served)

    def back_off(self, endpoint: str, permit: str | None, seconds: float) -> None:
        self._tell(Permits.back_off, endpoint, permit, seconds)

    def _tell(self, method: Callable[[Permits, *Args], None], *args: *Args) -> None:
        if asyncio.get_running_loop() is self._loop:
            self._coordinator.tell(method, *args)
        else:
            # Two hops, as an acquisition takes, so that this cannot overtake one.
            self._loop.call_soon_threadsafe(self._loop.call_soon, lambda: self._tell(method, *args))

    async def _acquire(self, permit: str, demand: Demand) -> bool:
        while True:
            await self._connected.wait()
            coordinator = self._coordinator
            try:
                return await coordinator.ask(Permits.acquire, permit, demand)
            except GreenroomError as error:
                if not coordinator.closed.done():
                    raise Halt(Failure.of(error)) from None
            if coordinator is self._coordinator:
                self._connected.clear()


# Set by a worker for the steps that it serves.
worker_permits: ContextVar[Permits | None] = ContextVar("greenroom_permits", default=None)
