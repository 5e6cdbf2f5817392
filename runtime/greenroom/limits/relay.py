"""Permits on their way from the caller's limiter, through a coordinator, to a worker."""

import asyncio
from collections.abc import Awaitable, Callable

from greenroom.core.signals import Halt
from greenroom.limits.permits import Demand, Permits, PermitSource
from greenroom.runner.wire.mailbox import Mailbox
from greenroom.runner.wire.protocol import ToWorker
from greenroom.schema.errors import Failure, GreenroomError


class PermitDesk(PermitSource):
    """Serves one connection at a time, and takes back its permits when it closes."""

    def lend_permits(self, source: PermitSource, borrower: Mailbox) -> None:
        lent: dict[str, None] = {}
        self._permit_source, self._lent = source, lent

        def take_back(_: object) -> None:
            # Newest first, or a freed place would pass to a waiter that is also gone.
            while lent:
                source.release_permit(lent.popitem()[0], None, False)

        borrower.closed.add_done_callback(take_back)

    def acquire_permit(self, permit: str, demand: Demand) -> Awaitable[bool]:
        self._lent[permit] = None
        return self._permit_source.acquire_permit(permit, demand)

    def release_permit(self, permit: str, tokens: int | None, served: bool) -> None:
        self._lent.pop(permit, None)
        self._permit_source.release_permit(permit, tokens, served)

    def report_throttling(self, endpoint: str, permit: str | None, seconds: float) -> None:
        self._permit_source.report_throttling(endpoint, permit, seconds)


class _Upstream(Permits):
    _mailbox: Mailbox

    def release_permit(self, permit: str, tokens: int | None, served: bool) -> None:
        self._tell(PermitSource.release_permit, permit, tokens, served)

    def report_throttling(self, endpoint: str, permit: str | None, seconds: float) -> None:
        self._tell(PermitSource.report_throttling, endpoint, permit, seconds)

    def _tell(self, method: Callable[..., None], *args: object) -> None:
        self._mailbox.tell(method, *args)


class CoordinatorPermits(_Upstream):
    def __init__(self, caller: Mailbox) -> None:
        self._mailbox, self.throttling = caller, set()
        self._workers: set[Mailbox] = set()

    def welcome(self, worker: Mailbox) -> None:
        self._workers.add(worker)
        worker.closed.add_done_callback(lambda _: self._workers.discard(worker))
        for endpoint in self.throttling:
            worker.tell(ToWorker.note_throttling, endpoint)

    def note_throttling(self, endpoint: str) -> None:
        self.throttling.add(endpoint)
        for worker in self._workers:
            worker.tell(ToWorker.note_throttling, endpoint)

    async def acquire_permit(self, permit: str, demand: Demand) -> bool:
        if not (throttling := await self._mailbox.ask(PermitSource.acquire_permit, permit, demand)):
            self.throttling.discard(demand.endpoint)
        return throttling


class WorkerPermits(_Upstream):
    """An effect outlives its coordinator, so it queues again with the next one."""

    def __init__(self) -> None:
        self.throttling = set()
        self._connected = asyncio.Event()

    def connect(self, coordinator: Mailbox) -> None:
        self._mailbox, self._loop = coordinator, asyncio.get_running_loop()
        self._connected.set()

    # A tool's thread may stream from a model on a loop of its own, and a mailbox belongs to the worker's.
    def acquire_permit(self, permit: str, demand: Demand) -> Awaitable[bool]:
        if asyncio.get_running_loop() is self._loop:
            return self._acquire(permit, demand)
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._acquire(permit, demand), self._loop))

    def _tell(self, method: Callable[..., None], *args: object) -> None:
        if asyncio.get_running_loop() is self._loop:
            super()._tell(method, *args)
        else:
            # Two hops, as an acquisition takes, so that this cannot overtake one.
            self._loop.call_soon_threadsafe(self._loop.call_soon, self._tell, method, *args)

    async def _acquire(self, permit: str, demand: Demand) -> bool:
        while True:
            await self._connected.wait()
            mailbox = self._mailbox
            try:
                return await mailbox.ask(PermitSource.acquire_permit, permit, demand)
            except GreenroomError as error:
                if not mailbox.closed.done():
                    raise Halt(Failure.of(error)) from None
            if mailbox is self._mailbox:
                self._connected.clear()
