"""What a worker keeps open between steps, such as connections."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar, cast

from greenroom.core.futures import Background, error_of

IDLE_SECONDS = 300.0


class Resource(Protocol):
    @property
    def usable(self) -> bool: ...

    async def close(self) -> None: ...


R = TypeVar("R", bound=Resource)


@dataclass(eq=False)
class _Held:
    key: Hashable
    resource: Resource
    borrowers: int = 0
    ending: "asyncio.Future[bool] | None" = None
    idle: asyncio.TimerHandle | None = None


class Resources:
    def __init__(self) -> None:
        self._offered: dict[Hashable, _Held] = {}
        self._open: set[_Held] = set()
        self._closing = Background()

    @contextmanager
    def borrow(
        self, key: Hashable, make: Callable[[], R], until: Callable[[], Awaitable[bool]] | None = None
    ) -> Iterator[R]:
        """The resource under `key`. It is kept while it is borrowed, and until `until` ends.

        If there is no `until`, or it gives True, the resource is kept until it has been idle for a while.
        """
        held = self._offered.get(key)
        if held is None or not held.resource.usable:
            if held:
                self._review(held, wanted=False)
            held = self._offered[key] = _Held(key, make())
            self._open.add(held)
        if until and not held.ending:
            held.ending = asyncio.ensure_future(until())
            held.ending.add_done_callback(partial(self._ended, held))
        if held.idle:
            held.idle.cancel()
        held.borrowers += 1
        try:
            yield cast(R, held.resource)
        finally:
            held.borrowers -= 1
            self._review(held)

    async def close(self) -> None:
        self._offered.clear()
        for held in list(self._open):
            self._close(held)
        if self._closing:
            await asyncio.wait(self._closing)

    def _ended(self, held: _Held, ending: "asyncio.Future[bool]") -> None:
        held.ending = None
        self._review(held, wanted=not error_of(ending) and ending.result())

    def _review(self, held: _Held, wanted: bool = True) -> None:
        """A resource that is no longer offered is closed once its last borrower has left."""
        is_offered = self._offered.get(held.key) is held
        if is_offered and wanted and held.resource.usable:
            if not held.borrowers and not held.ending:
                held.idle = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._review, held, False)
            return
        if is_offered:
            del self._offered[held.key]
        if not held.borrowers and held in self._open:
            self._close(held)

    def _close(self, held: _Held) -> None:
        self._open.remove(held)
        for waiting in held.idle, held.ending:
            if waiting:
                waiting.cancel()
        self._closing.start(held.resource.close())
